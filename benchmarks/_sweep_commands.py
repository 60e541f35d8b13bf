"""The sweep's cases that start from a project's files, on the command line and in Python."""

import atexit
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from _sweep_python import prepare_inversion, register_case
from _untuned import build_pellet, build_synthetic_problem, sum_lorentzians

import retrodict as rd

HERE, COMMAND = Path(__file__).resolve().parent, [sys.executable, "-m", "retrodict"]
UNKNOWNS = """
[parameters]
height = { prior = "loguniform", low = 0.3, high = 10, size = 2 }
centre = { prior = "uniform", low = [0, 1], high = [1, 2] }
width = { prior = "lognormal", median = 0.2, sigma = 0.5, size = 2 }
[noise]
sd = 0.1
[data]
file = "spectrum.csv"
observed = "counts"
"""
FUNCTION = """
def lines(height, centre, width, channel):
    return height @ (1 / (1 + ((channel - centre[:, None]) / width[:, None]) ** 2))
"""
PELLET = """
[model]
python = "pellet.py:model"
[parameters]
d = { prior = "lognormal", median = 1, sigma = 0.3, size = 3 }
rate = { prior = "loguniform", low = 2, high = 20 }
inhibition = { prior = "uniform", low = 0, high = 1.5 }
transfer = { prior = "lognormal", median = 8, sigma = 0.5 }
[noise]
sd = 0.01
[data]
file = "pellet.csv"
observed = "u"
"""


def prepare_command(*arguments):
    return partial(subprocess.run, [*COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)


def write_project(rows):
    channel = np.linspace(0, 2, rows)
    counts = sum_lorentzians(*np.array([[2, 1.5], [0.6, 1.4], [0.2, 0.25]]), channel)
    counts += 0.1 * np.random.default_rng(0).standard_normal(rows)
    np.savetxt("spectrum.csv", np.c_[channel, counts], "%.8g", ";", header="channel;counts")
    Path("spectrum.csv").write_text(Path("spectrum.csv").read_text().removeprefix("# "))
    Path("lines.py").write_text(FUNCTION)
    model = 'inputs = ["channel"]\n[model]\npython = "lines.py:lines"\n'
    Path("problem.toml").write_text(UNKNOWNS + model)
    return "problem.toml"


register_case("nothing", 0, "command_help")(lambda _: prepare_command("--help"))
register_case("nothing", 0, "command_init")(lambda _: prepare_command("init", "new"))
register_case("nothing", 0, "import")(
    lambda _: partial(subprocess.run, [sys.executable, "-c", "import retrodict"], check=True)
)
register_case("data", 10_000, "read_problem")(lambda n: partial(rd.read_problem, write_project(n)))
register_case("data", 10_000, "command_check")(lambda n: prepare_command("check", write_project(n)))
register_case("data", 10_000, "command_run")(
    lambda n: prepare_command("run", write_project(n), "--seed", "0")
)


@register_case("draws", 10_000)
def prepare_command_run_draws(n):
    return prepare_command("run", write_project(200), "--seed", "0", "--ess", str(n))


@register_case("mesh", 2000)
def prepare_command_run_pde(n):
    np.savetxt("pellet.csv", build_pellet(n).data, header="u", comments="")
    source = f"import sys\nsys.path.append({str(HERE)!r})\nfrom _untuned import build_pellet\n"
    Path("pellet.py").write_text(f"{source}model = build_pellet({n}).model\n")
    Path("problem.toml").write_text(PELLET)
    return prepare_command("run", "problem.toml", "--seed", "0")


@register_case("data", 10_000)
def prepare_command_report(n):
    prepare_inversion(rd.read_problem(write_project(n)), out="out")()
    return prepare_command("report", "out")


@register_case("mesh", 3456)
def prepare_command_demo(n):
    across = 3 * round((n / 24) ** 0.5)
    return prepare_command(
        "demo", "combustor-2d", "--cells", f"{8 * across // 3},{across}", "--seed", "0"
    )


@register_case("data", 1000)
def prepare_executable(n):
    script = 'BEGIN { for (i = 0; i < %; i++) print i, {{top}} * i / (i + % * {{half}}) > "out" }'
    Path("uptake.tpl").write_text(script.replace("%", str(n)))
    model = rd.Executable(
        ["awk", "-f", "uptake.awk"],
        templates={"uptake.awk": "uptake.tpl"},
        output=rd.Output("out", column=2),
    )
    prior = {"top": rd.LogNormal(3, 1), "half": rd.LogNormal(0.3, 1)}
    return prepare_inversion(build_synthetic_problem(model, prior, {"top": 2, "half": 0.2}, 0.2))


@register_case("draws", 200)
def prepare_command_serve(n):
    """Return a function that inverts a served model through `rd.UMBridge`."""
    problem = build_pellet(300, bent=False)
    rd.reduce(problem, seed=0).save("pellet.npz")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    physics = [
        f"--physics={HERE}/_untuned.py:{name}"
        for name in ("compute_diffusion", "compute_langmuir_rate", "compute_film_transfer")
    ]
    server = subprocess.Popen([*COMMAND, "serve", "pellet.npz", f"--port={port}", *physics])
    atexit.register(server.kill)
    while server.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                break
        time.sleep(0.1)
    served = rd.UMBridge(f"http://127.0.0.1:{port}")
    return prepare_inversion(rd.Problem(served, problem.prior, problem.data, problem.noise), ess=n)
