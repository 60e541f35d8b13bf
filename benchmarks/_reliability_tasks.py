"""Run one case of the suite in this process, and return its record."""

import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import _flame
import numpy as np
from _reliability_cases import SLOW_SOLVE_SECONDS, Case, build_case
from _reliability_fields import build_field_case
from _reliability_judge import judge_summary
from _reliability_nist import judge_best_fit, load_nist_set, read_nist_references
from _reliability_statements import build_statement_case

import retrodict as rd

MAX_OVERRUN_SECONDS = 2.0
# Upper limits on the time of one solve, for the variants where it is not negligible.
SOLVE_SECONDS = {"slow": SLOW_SOLVE_SECONDS, "equations": 1.0, "program": 2.0}


class Task(NamedTuple):
    part: str  # a key of `TASK_RUNNERS`
    problem: int | str  # a seed or a name
    family: str
    variant: str
    seed: int  # passed to the library
    max_seconds: float


def run_inversion(case: Case, task: Task) -> dict:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    try:
        summary = rd.invert(case.problem, seed=task.seed, max_seconds=task.max_seconds).summary
    except rd.NotConverged as error:
        summary = getattr(error.result, "summary", {}) | {"trusted": False, "reason": str(error)}
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    record = {"description": case.description, "seconds": seconds, "cpu_seconds": cpu_seconds}
    record |= {key: summary.get(key) for key in ("full_solves", "route", "method", "min_ess")}
    overrun_seconds = seconds - task.max_seconds
    if overrun_seconds > MAX_OVERRUN_SECONDS + SOLVE_SECONDS.get(task.variant, 0):
        record["crash"] = f"Exceeded max_seconds={task.max_seconds:g} by {overrun_seconds:.1f} s."
    return record | judge_summary(summary, case.reference)


def run_random_task(task: Task) -> dict:
    return run_inversion(build_case(task.problem, task.variant), task)


def run_field_task(task: Task) -> dict:
    return run_inversion(build_field_case(task.problem, task.variant), task)


def run_statement_task(task: Task) -> dict:
    return run_inversion(build_statement_case(task.problem, task.variant), task)


def build_nist_case(name: str) -> Case:
    nist_set = load_nist_set(name)
    labels = nist_set.labels
    problem = rd.Problem(
        rd.BlackBox(lambda **values: nist_set.compute_outputs([values[label] for label in labels])),
        {label: rd.Uniform(*bounds) for label, bounds in zip(labels, nist_set.bounds, strict=True)},
        nist_set.data,
        rd.GaussianNoise(sd=nist_set.noise_sd),
    )
    description = f"{len(labels)} parameters, {len(nist_set.data)} data"
    return Case(problem, read_nist_references().get(name), description)


def run_nist_task(task: Task) -> dict:
    case = build_nist_case(task.problem)
    if task.variant == "invert":
        return run_inversion(case, task)
    start_time = time.perf_counter()
    fit = rd.best_fit(case.problem, seed=task.seed)
    record = {"seconds": time.perf_counter() - start_time, "full_solves": int(fit.full_solves)}
    values = np.array([fit.parameters[label] for label in case.problem.prior], float)
    record |= judge_best_fit(load_nist_set(task.problem), values)
    return record | {"description": case.description}


def run_combustor_task(task: Task) -> dict:
    """Count the full solves. combustor_accuracy.py and black_box.py measure the accuracy."""
    problem = rd.examples.combustor_2d()
    with tempfile.TemporaryDirectory() as directory_name:
        if task.variant == "program":
            directory = Path(directory_name)
            _flame.export_matrices(problem.model, directory / "matrices")
            (directory / "in.txt").write_text("{{lnA}} {{E}}\n")
            program = rd.Executable(
                [sys.executable, _flame.__file__, str(directory / "matrices"), "in.txt", "out.txt"],
                templates={"in.txt": "in.txt"},
                output="out.txt",
                folder=directory,
            )
            problem = replace(problem, model=program)
        return run_inversion(Case(problem, None, "2-D combustor"), task)


TASK_RUNNERS = {
    "random": run_random_task,
    "statements": run_statement_task,
    "fields": run_field_task,
    "nist": run_nist_task,
    "combustor": run_combustor_task,
}


def build_crash_record(task: Task, message: str, seconds: float) -> dict:
    return task._asdict() | {"verdict": "crashed", "crash": message, "seconds": seconds}


def run_task(task: Task) -> dict:
    """Return the record of `task`. It has the key `crash` after an exception or an overrun."""
    start_time = time.perf_counter()
    try:
        return task._asdict() | TASK_RUNNERS[task.part](task)
    except Exception as error:
        record = build_crash_record(task, repr(error), time.perf_counter() - start_time)
        return record | {"traceback": traceback.format_exc()}
