"""Many named scalars against one vector of the same size, from the prior to the saved result.

    python benchmarks/named_scalars.py [SIZE ...]    by default 1,200, 8,175 and 100,000

Each figure is the CPU time of a fresh process that makes 1,000 runs of a trivial model.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from _common import print_figures

SIZES = (1200, 8175, 100_000)
MAX_COMMAND_LINE_SIZE = 10_000
DATA_COUNT, SOLVE_COUNT = 40, 1000
ARGUMENTS = {"median": 1.0, "sigma": 1.0, "low": 0.1, "high": 10.0}

MODEL = f"""
import numpy as np

def predict_vector(k):
    indices = np.linspace(1, len(k) - 1, {DATA_COUNT}).astype(int)
    return np.log(k[indices]) + 0.2 * k[indices - 1]

def predict_scalars(**parameters):
    return predict_vector(np.fromiter(parameters.values(), float, len(parameters)))
"""
SCRIPT = f"""
import sys
import model, numpy as np, retrodict as rd

form, size = sys.argv[1], int(sys.argv[2])
if form == "vector":
    prior = {{"k": rd.LogNormal(**{ARGUMENTS}, size=size)}}
else:
    prior = {{f"k_{{index}}": rd.LogNormal(**{ARGUMENTS}) for index in range(size)}}
data, function = np.loadtxt("data.csv", skiprows=1), getattr(model, f"predict_{{form}}")
problem = rd.Problem(rd.BlackBox(function), prior, data, rd.GaussianNoise(sd=0.1))
print(rd.approximate_posterior(problem, max_solves={SOLVE_COUNT}, seed=0, out="out"))
"""


def write_project(directory, form, size):
    """Write the model, the data, the Python script and the project of one case."""
    (directory / "model.py").write_text(MODEL)
    (directory / "script.py").write_text(SCRIPT)
    data = np.random.default_rng(0).normal(0.3, 0.5, DATA_COUNT)
    np.savetxt(directory / "data.csv", data, header="head", comments="")
    keys = ", ".join(f"{key} = {value}" for key, value in ARGUMENTS.items())
    parameters = f'[parameters]\nk = {{ prior = "lognormal", size = {size}, {keys} }}'
    if form == "scalars":
        cells = ",".join(map(str, ARGUMENTS.values()))
        rows = [f"k_{index},lognormal,{cells}" for index in range(size)]
        (directory / "priors.csv").write_text(
            "\n".join([f"name,prior,{','.join(ARGUMENTS)}", *rows])
        )
        parameters = '[parameter_table]\nfile = "priors.csv"'
    (directory / "problem.toml").write_text(
        f'[model]\npython = "model.py:predict_{form}"\n{parameters}\n'
        '[data]\nfile = "data.csv"\nobserved = "head"\n[noise]\nsd = 0.1\n'
    )


def measure_seconds(interface, form, size):
    """Return the CPU seconds of one case, in "python" or on the "command_line"."""
    arguments = ["script.py", form, str(size)]
    if interface == "command_line":
        arguments = (
            f"-m retrodict run problem.toml --approximate --max-solves {SOLVE_COUNT}".split()
        )
        arguments += ["--seed", "0", "--out", "out"]
    with tempfile.TemporaryDirectory() as directory:
        write_project(Path(directory), form, size)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL, check=True
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(interface, form, size, f"{seconds:.1f} s", flush=True)
    return seconds


def main():
    figures = {"python": {}, "command_line": {}}
    for size in map(int, sys.argv[1:] or SIZES):
        for interface in list(figures)[: 2 if size <= MAX_COMMAND_LINE_SIZE else 1]:
            seconds = {f: measure_seconds(interface, f, size) for f in ("vector", "scalars")}
            figures[interface][str(size)] = seconds | {
                "ratio": seconds["scalars"] / seconds["vector"]
            }
    print_figures(**figures)


if __name__ == "__main__":
    main()
