"""Kills and a full disk, in real processes, which are forked to import the library once."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork")

DRIVER_SCRIPT = """
import glob, json, os, random, resource, signal, sqlite3, sys, time
from pathlib import Path

import numpy as np

import retrodict as rd
import retrodict.evaluation.probing.probes
import retrodict.results.report

retrodict.evaluation.probing.probes.MAX_PROBES = 1  # so that any other repeated solve is a lost one
invert, t = rd.invert, np.linspace(0, 4, 9)


def predict_decay(a, k):
    time.sleep(0.011)
    with open("calls", "a") as calls:
        calls.write(".")
    return a * np.exp(-k * t), {"half_life": np.log(2) / k}


prior = {"a": rd.LogNormal(1, 1), "k": rd.Uniform(0, 3)}
noise = rd.GaussianNoise(sd=rd.LogUniform(0.01, 1))
data = 2 * np.exp(-t) + 0.05 * np.cos(9 * t)
problem = rd.Problem(rd.BlackBox(predict_decay), prior, data, noise)


def run_attempt(before, until=lambda: False):
    '''The exit status of one call, which is killed when `until` holds.'''
    if not (child := os.fork()):
        try:
            before()
            invert(problem, seed=0, out="out")
        except rd.RetrodictError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(2)
        os._exit(0)
    while not (status := os.waitpid(child, os.WNOHANG))[0]:
        if until():
            os.kill(child, signal.SIGKILL)
        time.sleep(0.001)
    for path in Path("out").glob("*"):
        if path.suffix == ".nc":
            rd.load("out")
        elif path.suffix == ".json":
            json.loads(path.read_text())
        elif path.suffix == ".html":
            assert path.read_text().strip().endswith("</html>")
        elif path.suffix == ".sqlite":
            db = sqlite3.connect(path)
            assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            db.close()
    return os.waitstatus_to_exitcode(status[1])


def count_calls():
    return os.path.getsize("calls")


expected, random_ = invert(problem, seed=0), random.Random(0)
run_call_count, statuses = count_calls(), []
if sys.argv[1] == "kill":
    for fraction in sorted(random_.random() for _ in range(16)):
        delay = random_.uniform(0, 0.012)
        call_limit = (1 + fraction) * run_call_count
        reached = lambda: count_calls() >= call_limit and (time.sleep(delay) or True)
        statuses.append(run_attempt(lambda: None, reached))
    # While each is written.
    for name in ("posterior", "estimates", "report", "summary"):
        writing = lambda: glob.glob(f"out/.*.part/new/{name}*")
        statuses.append(run_attempt(lambda: None, writing))
else:
    for size in (4000, 25_000, 45_000, 200_000):
        limit_file_size = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        statuses.append(run_attempt(limit_file_size))
resumed = invert(problem, seed=0, out="out")
same = all(resumed.groups[name].identical(expected.groups[name]) for name in expected.groups)
print(json.dumps([statuses, same, count_calls() - 2 * run_call_count, sorted(os.listdir("out"))]))
"""
EXPECTED_FILES = [
    "checkpoint.sqlite",
    "estimates.csv",
    "forecasts.csv",
    "posterior.nc",
    "report.html",
    "summary.json",
]


def run_driver(directory, kind):
    (directory / "driver.py").write_text(DRIVER_SCRIPT)
    process = subprocess.run(
        [sys.executable, "driver.py", kind], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    statuses, is_identical, extra_call_count, files = json.loads(process.stdout)
    assert is_identical
    assert [name for name in files if name != "checkpoint.sqlite-journal"] == EXPECTED_FILES
    # Each resume repeats the interrupted solve, one probe, and the determinism check.
    assert extra_call_count <= 3 * (len(statuses) + 1)
    return statuses, process.stderr


@pytest.mark.slow
def test_twenty_kills_lose_nothing(tmp_path):
    statuses, _ = run_driver(tmp_path, "kill")
    assert len(statuses) == 20
    assert statuses.count(-9) >= 19


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    statuses, errors = run_driver(tmp_path, "disk")
    assert statuses == [2] * 4
    assert "Traceback" not in errors
    assert "checkpoint.sqlite" in errors
    assert "Cannot write" in errors
