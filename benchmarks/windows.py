"""Checks of what differs on Windows. Run it with any Windows Python that has retrodict, or in Wine.

    python benchmarks/windows.py [CHECK ...]

The last line is JSON, with true or an error for each check. Other systems skip every check.

Wine 8 needs a Python without `_wmi.pyd`, a bcryptprimitives.dll that forwards ProcessPrng to
advapi32.SystemFunction036, and Microsoft's runtime in place of its own:

    WINEDLLOVERRIDES="ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1=n,b"
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

import retrodict as rd
from retrodict.system.guard import remove_directory

# It records its process id in the directory that its argument names.
SLEEPER = """
import os, sys, time
open("started", "w").close()
open(os.path.join(sys.argv[1], f"{os.getpid()}.pid"), "w").close()
time.sleep(600)
"""
# It leaves a sleeper without a parent.
LAUNCHER = """
import subprocess, sys
subprocess.Popen([sys.executable, "-S", "sleeper.py", sys.argv[1]])
"""
CALLER = """
import subprocess, sys
import retrodict as rd

directory, kind, workers = sys.argv[1:]
command = [sys.executable, "-S", directory + "/sleeper.py", directory]
if kind == "executable":
    model = rd.Executable([*command, "{{x}}"], output="y")
else:
    model = rd.BlackBox(lambda x: subprocess.call(command))
problem = rd.Problem(model, {"x": rd.Normal(0, 1)}, [0], rd.GaussianNoise(sd=1))
rd.invert(problem, seed=0, workers=int(workers), out=directory + "/out")
"""
SECOND_RUN = """
import retrodict as rd

model, noise = rd.BlackBox(lambda x: x), rd.GaussianNoise(sd=1)
rd.invert(rd.Problem(model, {"x": rd.Normal(0, 1)}, [0], noise), out="out")
"""
# Ctrl-C sets the same flag as `interrupt_main`, and neither ends a blocking call.
INTERRUPTED_CALLER = """
import _thread, socket, sys, threading
import retrodict as rd

executable, umbridge = rd.Executable, rd.UMBridge
listener = socket.create_server(("127.0.0.1", 0))
command = [sys.executable, "-S", "-c", "import time; time.sleep(600)", "{{x}}"]
for call in (
    lambda: executable(command, output="y")(x=1),
    lambda: umbridge(f"http://127.0.0.1:{listener.getsockname()[1]}"),
):
    threading.Timer(3, _thread.interrupt_main).start()
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted")
"""


def wait_until(condition, timeout=600):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.1)


def list_sleepers(directory):
    return [int(path.stem) for path in directory.glob("*.pid")]


def run_in_shell(line, directory, encoding="cp1252"):
    """Run `line` in cmd.exe, where the PATH has `retrodict` and no Python."""
    scripts = directory / "scripts"
    scripts.mkdir(exist_ok=True)
    (scripts / "retrodict.bat").write_text(f'@"{sys.executable}" -m retrodict %*\n', "oem")
    entries = [entry for entry in os.get_exec_path() if not any(Path(entry).glob("python*.exe"))]
    variables = {"PATH": os.pathsep.join([str(scripts), *entries]), "PYTHONIOENCODING": encoding}
    return subprocess.run(
        line,
        shell=True,
        cwd=directory,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding=encoding,
        timeout=1800,
    )


def build_problem(datum, name="κ"):
    model = rd.BlackBox(lambda **parameters: parameters[name])
    return rd.Problem(model, {name: rd.Normal(0, 1)}, [datum], rd.GaussianNoise(sd=1))


def check_program_lookup(directory):
    shutil.copy(os.environ["COMSPEC"], directory / "flow.exe")
    (directory / "flow").write_text("a build for another system", "ascii")
    (directory / "my model.cmd").write_text("@echo %~2\n", "ascii")
    options = {"output": "retrodict.log", "folder": directory}
    for name in ("./flow", ".\\flow", "flow", "flow.exe"):
        assert rd.Executable([name, "/c", "echo {{k}}"], files=["flow.exe"], **options)(k=2) == 2
    for files in ([], ["my model"]):
        assert rd.Executable(["./my model", "a&b c", "{{k}}"], files=files, **options)(k=3) == 3


def check_timeout(directory):
    (directory / "sleeper.py").write_text(SLEEPER, "ascii")
    (directory / "launcher.py").write_text(LAUNCHER, "ascii")
    lines = [f'@"{sys.executable}" -S {name}.py %1\n' for name in ("launcher", "sleeper")]
    (directory / "model.bat").write_text("".join(lines), "oem")
    model = rd.Executable(
        ["model.bat", str(directory), "{{k}}"],
        files=["model.bat", "sleeper.py", "launcher.py"],
        output="y",
        timeout=6,
        folder=directory,
        failures=directory / "failed",
    )
    try:
        model(k=1)
    except rd.ModelError as error:
        message = str(error)
    assert "limit of 6 s" in message
    assert len(list_sleepers(directory)) == 4  # two in each of two attempts
    assert not any(map(psutil.pid_exists, list_sleepers(directory)))


def check_killed_caller(directory):
    for kind, workers in [("executable", "2"), ("function", "2"), ("executable", "1")]:
        print(f"Killing a caller: {kind}, workers={workers}", flush=True)
        (project := directory / f"{kind}-{workers}").mkdir()
        (temporary := project / "temporary").mkdir()
        (project / "sleeper.py").write_text(SLEEPER, "ascii")
        command = [sys.executable, "-c", CALLER, project, kind, workers]
        environment = os.environ | {"TMPDIR": str(temporary)}
        with subprocess.Popen(command, cwd=project, env=environment) as caller:
            try:
                wait_until(lambda project=project: list_sleepers(project))
                descendants = psutil.Process(caller.pid).children(recursive=True)
            finally:
                caller.kill()
        pids = [*list_sleepers(project), *(process.pid for process in descendants)]
        wait_until(lambda pids=pids: not any(map(psutil.pid_exists, pids)), 30)
        wait_until(lambda temporary=temporary: not any(temporary.glob("*/started")), 30)
    assert rd.invert(build_problem(0, "x"), seed=0, out=project / "out").trusted


def check_interrupt(directory):
    command = [sys.executable, "-c", INTERRUPTED_CALLER]
    output = subprocess.check_output(command, cwd=directory, timeout=120)
    assert output.split() == [b"interrupted"] * 2


def check_read_only_input(directory):
    (directory / "grid").write_text("1", "ascii")
    (directory / "grid").chmod(0o444)
    run_directories = []
    model = rd.Executable(
        ["cmd", "/c", "echo {{k}}"],
        files=["grid"],
        output=lambda path: run_directories.append(path) or [1.0],
        folder=directory,
    )
    assert model(k=1) == 1
    assert not run_directories[0].exists()


def check_open_files(directory):
    old, new = (rd.invert(build_problem(datum), seed=0) for datum in (1, 2))
    old.save(directory)
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    for number, path in enumerate(contents, 1):
        message = ""
        with path.open("rb"):  # like Excel, Python denies others the right to rename it
            try:
                new.save(directory)
            except rd.StorageError as error:
                message = str(error)
        assert str(path) in message
        assert {path: path.read_bytes() for path in contents} == contents
        assert rd.load(directory / f"new-result-{number}").posterior.equals(new.posterior)
    new.save(directory)
    assert rd.load(directory).posterior.equals(new.posterior)


def check_two_runs(directory):
    messages = []

    def start_second_run(x):
        if not messages:
            process = subprocess.run(
                [sys.executable, "-c", SECOND_RUN], cwd=directory, capture_output=True
            )
            messages.append(process.stderr.decode(errors="replace"))
        return x

    model, noise = rd.BlackBox(start_second_run), rd.GaussianNoise(sd=1)
    rd.invert(rd.Problem(model, {"x": rd.Normal(0, 1)}, [0], noise), out=directory / "out")
    assert "Another run is using" in messages[0], messages


def check_encodings(directory):
    rd.invert(build_problem(1), seed=0, out=directory / "résultat κ")
    for encoding in ("cp1252", "cp437"):
        script = "import retrodict as rd; print(rd.load('résultat κ'))"
        environment = os.environ | {"PYTHONIOENCODING": encoding}
        output = subprocess.check_output(
            [sys.executable, "-c", script], cwd=directory, env=environment
        )
        assert output.startswith(b"Trusted")
    process = run_in_shell('retrodict report "résultat κ"', directory, "cp437")
    assert process.returncode == 0, process.stderr


def check_starter(directory):
    output = run_in_shell('retrodict init --executable "R&D (my) project"', directory).stdout
    check_line, run_line = re.findall(r"^  (retrodict .*)", output, re.MULTILINE)
    for line, expected_status in [
        (check_line, 0),
        (f"{run_line} --workers 2 --max-solves 20", 3),
        (f"{run_line} --workers 2", 0),
        ("retrodict report out", 0),
    ]:
        process = run_in_shell(line, directory)
        assert process.returncode == expected_status, (line, process.stdout, process.stderr)
    assert abs(rd.load(directory / "out").summary["parameters"]["start"]["mean"] - 655) < 20


def check_jax(_):
    model, noise = rd.Differentiable(lambda x: 2 * x), rd.GaussianNoise(sd=1)
    assert rd.invert(rd.Problem(model, {"x": rd.Normal(0, 1)}, [1], noise), seed=0, ess=100).trusted


def main():
    checks = {
        name.removeprefix("check_"): function
        for name, function in globals().items()
        if name.startswith("check_")
    }
    outcomes = {}
    for name in (sys.argv[1:] or checks) if os.name == "nt" else ():
        directory = Path(tempfile.mkdtemp(prefix="windows check "))
        start_time = time.monotonic()
        try:
            checks[name](directory)
            outcomes[name] = True
        except Exception as error:
            traceback.print_exc()
            outcomes[name] = f"{type(error).__name__}: {error!s:.200}"
        remove_directory(directory)
        print(f"{name}: {outcomes[name]!a}, {time.monotonic() - start_time:.0f} s", flush=True)
    print(json.dumps({"platform": sys.platform, "checks": outcomes}))
    sys.exit(any(outcome is not True for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
