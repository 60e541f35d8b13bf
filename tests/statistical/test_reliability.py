"""A sample of benchmarks/reliability.py, and tests of its references, judge and runner."""

import json
import os
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from paths import ROOT
from scipy import stats

sys.path.insert(0, str(ROOT / "benchmarks"))

import reliability
from _reliability_cases import VARIANTS, build_integrand
from _reliability_families import FAMILIES, Prior, RandomProblem, get_family
from _reliability_judge import judge_summary, summarise_records
from _reliability_nist import (
    NIST_DIRECTORY,
    NIST_MODELS,
    judge_best_fit,
    load_nist_set,
    read_nist_references,
)
from _reliability_quadrature import (
    MEAN_TOLERANCE,
    QUANTILE_LEVELS,
    SD_TOLERANCE,
    compute_statistics,
    integrate_posterior,
)
from _reliability_statements import STATEMENT_FAMILIES
from _reliability_tasks import Task, run_task
from _reliability_workers import THREAD_VARIABLES, run_tasks

SAMPLE_VARIANTS = {
    18: "fast",
    19: "slow",
    20: "jax",
    21: "fast",
    22: "nuisance60",
    23: "fast",
    24: "nuisance1000",
    25: "jax",
    26: "fast",
}
QUICK_STATEMENTS = "truncation", "poisson", "censoring"
NORMAL_STATISTICS = {
    "mean": 0,
    "sd": 1,
    "kurtosis": 3,
    "quantiles": stats.norm.ppf(QUANTILE_LEVELS),
}
NORMAL_REFERENCE = {"is_converged": True, "scalars": {"a[1]": NORMAL_STATISTICS}}
requires_nist = pytest.mark.skipif(not NIST_DIRECTORY.is_dir(), reason="The NIST data are absent.")


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in THREAD_VARIABLES:  # `run_tasks` sets these, and monkeypatch restores them.
        monkeypatch.setenv(name, "1")


def build_random_task(seed, variant="fast", max_seconds=120):
    return Task("random", seed, get_family(seed), variant, seed, max_seconds)


def test_sample_covers_every_family_and_variant():
    assert set(map(get_family, SAMPLE_VARIANTS)) == set(FAMILIES)
    assert set(SAMPLE_VARIANTS.values()) == set(VARIANTS)


@pytest.mark.slow_cases("23-fast", "24-nuisance1000", "25-jax")
@pytest.mark.parametrize(("seed", "variant"), SAMPLE_VARIANTS.items())
def test_random_problem_ends_trusted_and_right(seed, variant):
    record = run_task(build_random_task(seed, variant))
    assert "crash" not in record, record.get("traceback", record["crash"])
    assert record["verdict"] == "right", reliability.format_record(record)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, id=family, marks=() if family in QUICK_STATEMENTS else pytest.mark.slow)
        for seed, family in enumerate(STATEMENT_FAMILIES)
    ],
)
def test_statement_ends_trusted_and_right(seed):
    record = run_task(Task("statements", seed, "", "fast", seed, 120))
    assert record["verdict"] == "right", record


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1], ids=["ratio", "facies"])
def test_field_problem_ends_trusted_and_right(seed):
    record = run_task(Task("fields", seed, "", "fast", seed, 600))
    assert record["verdict"] == "right", record


@requires_nist
@pytest.mark.slow
def test_best_fit_follows_a_level_valley():
    # With this seed, every descent stops where the two exponentials nearly cancel.
    assert run_task(Task("nist", "MGH17", "nist", "best_fit", 8064, 120))["verdict"] == "certified"


def build_problem(predict, priors, data, noise_sd, **options):
    return RandomProblem("", "", predict, priors, {}, np.array(data, float), noise_sd, **options)


def assert_moments_match(problem, expected_moments):
    """Compare the reference of `problem` with `expected_moments[label] = (mean, sd)`."""
    reference = integrate_posterior(build_integrand(problem))
    assert reference["is_converged"]
    for label, (mean, sd) in expected_moments.items():
        assert reference["scalars"][label]["mean"] == pytest.approx(mean, abs=MEAN_TOLERANCE * sd)
        assert reference["scalars"][label]["sd"] == pytest.approx(sd, rel=SD_TOLERANCE)
    return reference["scalars"]


def test_quadrature_matches_linear_gaussian_posterior_with_nuisance():
    rng, noise_sd = np.random.default_rng(0), 0.05
    matrix = rng.standard_normal((8, 63)) * np.r_[1, 1, 1, 0.2 / np.arange(1, 61)]
    data = matrix @ rng.standard_normal(63)
    covariance = np.linalg.inv(np.eye(63) + matrix.T @ matrix / noise_sd**2)
    means, sds = covariance @ matrix.T @ data / noise_sd**2, np.sqrt(np.diag(covariance))
    problem = build_problem(
        lambda xp, a, b, c: xp.hstack([a, b, c]) @ matrix[:, :3].T,
        dict.fromkeys("abc", Prior("Normal", 0, 1)),
        data,
        noise_sd,
        nuisance_basis=matrix[:, 3:],
    )
    labels = ["a", "b", "c", "nuisance[0]", "nuisance[1]"]
    scalars = assert_moments_match(
        problem, {name: (means[i], sds[i]) for i, name in enumerate(labels)}
    )
    probabilities = stats.norm.cdf(scalars["a"]["quantiles"], means[0], sds[0])
    np.testing.assert_allclose(probabilities, QUANTILE_LEVELS, atol=0.01)
    assert scalars["a"]["kurtosis"] == pytest.approx(3, rel=0.1)


def test_quadrature_finds_narrow_distant_mode_that_dominates_sd():
    # The modes are at a = -0.3 and 0.3, with sd 0.0002. The prior gives the first a mass of 0.06%.
    mass = 1 / (1 + np.exp(0.6**2 / (2 * 0.156**2)))
    priors = {"a": Prior("Normal", 0.3, 0.156), "b": Prior("Uniform", -1, 1)}
    problem = build_problem(lambda xp, a, b: xp.hstack([abs(a), b]), priors, [0.3, 0.1], 2e-4)
    expected_moments = {"a": (0.3 - 0.6 * mass, 0.6 * np.sqrt(mass * (1 - mass))), "b": (0.1, 2e-4)}
    assert_moments_match(problem, expected_moments)


def test_quadrature_matches_normal_truncated_by_bound_and_failures():
    problem = build_problem(
        lambda xp, a, b: xp.hstack([a, b]),
        {"a": Prior("Uniform", 1, 50), "b": Prior("Uniform", -50, 50)},
        [0, 0],
        1.0,
        is_failure=lambda a, b: b > 0.5,
    )
    a, b = stats.truncnorm(1, 50), stats.truncnorm(-50, 0.5)
    assert_moments_match(problem, {"a": (a.mean(), a.std()), "b": (b.mean(), b.std())})


def test_quadrature_matches_student_posterior_of_unknown_noise():
    data = np.random.default_rng(0).standard_normal(6)
    problem = build_problem(
        lambda xp, level: level * xp.ones(6),
        {"level": Prior("Uniform", -100, 100)},
        data,
        1.0,
        noise_prior=Prior("LogUniform", 1e-3, 1e3),
    )
    expected = stats.t(5, data.mean(), stats.sem(data))
    assert_moments_match(problem, {"level": (expected.mean(), expected.std())})


def build_summary(sd_not_estimable=(), **changes):
    """Return a trusted summary in which `a[1]` is standard normal, except for `changes`."""
    statistics = {"mean": 0, "sd": 1, "q05": -1.645, "q50": 0, "q95": 1.645} | changes
    parameters = {"a": {name: [9, value] for name, value in statistics.items()}}
    return {"trusted": True, "parameters": parameters, "sd_not_estimable": list(sd_not_estimable)}


@pytest.mark.parametrize(
    ("changes", "expected_verdict", "expected_strict_count"),
    [
        ({"mean": 0.2, "sd": 0.85}, "right", 0),
        ({"mean": -0.3}, "wrong", 1),
        ({"mean": None}, "wrong", 1),
        ({"sd": 0.75}, "wrong", 1),
        ({"sd": np.nan}, "wrong", 1),
        ({"sd": 1.25, "sd_not_estimable": ["a[0]"]}, "wrong", 1),
        ({"sd": 1.25, "sd_not_estimable": ["a[1]"]}, "right", 1),
        ({"mean": 0.3, "sd_not_estimable": ["a[1]"]}, "wrong", 1),
        ({"q95": 1.2, "sd_not_estimable": ["a[1]"]}, "wrong", 1),
        ({"q05": -5.0, "sd_not_estimable": ["a[1]"]}, "wrong", 1),
    ],
)
def test_judge_flags_shifted_answers(changes, expected_verdict, expected_strict_count):
    judgement = judge_summary(build_summary(**changes), NORMAL_REFERENCE)
    assert judgement["verdict"] == expected_verdict
    figures = summarise_records([build_random_task(0)._asdict() | judgement | {"seconds": 1}])
    assert figures["wrong_trusted"] == (expected_verdict == "wrong")
    assert figures["wrong_trusted_strict"] == expected_strict_count


@pytest.mark.parametrize("reference", [None, NORMAL_REFERENCE | {"is_converged": False}])
def test_result_without_converged_reference_is_unchecked(reference):
    assert judge_summary(build_summary(), reference)["verdict"] == "unchecked"


def test_every_nist_set_has_converged_reference():
    references = read_nist_references()
    assert [name for name in NIST_MODELS if not references[name]["is_converged"]] == []


@requires_nist
@pytest.mark.parametrize("name", NIST_MODELS)
def test_nist_model_reproduces_certified_fit(name):
    nist_set = load_nist_set(name)
    values = nist_set.certified_values
    shifted_values = values + nist_set.certified_sds * 10
    assert judge_best_fit(nist_set, shifted_values)["verdict"] == "missed"
    if name == "Lanczos1":  # Rounding its values to 11 digits dominates its residuals of 1e-13.
        nist_set = replace(
            nist_set, data=nist_set.compute_outputs(values) + nist_set.noise_sd * 0.866
        )
    for indices in nist_set.list_symmetries():
        assert judge_best_fit(nist_set, values[indices])["verdict"] == "certified"


@requires_nist
def test_stored_nist_reference_matches_uniform_grid():
    nist_set = load_nist_set("BoxBOD")
    axes = [np.linspace(lower, upper, 801)[1::2] for lower, upper in nist_set.bounds]
    points = np.reshape(np.meshgrid(*axes), (2, -1))
    residuals = (nist_set.compute_outputs(points[..., None]) - nist_set.data) / nist_set.noise_sd
    weights = np.exp(-np.sum(residuals**2, axis=1) / 2)
    for label, expected in compute_statistics(nist_set.labels, points.T, weights).items():
        stored = read_nist_references()["BoxBOD"]["scalars"][label]
        assert stored["mean"] == pytest.approx(
            expected["mean"], abs=MEAN_TOLERANCE * expected["sd"]
        )
        assert stored["sd"] == pytest.approx(expected["sd"], rel=SD_TOLERANCE)


def run_mock_task(task):
    if task.variant == "exit":
        os._exit(7)
    if task.variant == "hang":
        time.sleep(600)
    return task._asdict() | {"verdict": "right", "seconds": 0}


@pytest.mark.slow
def test_runner_counts_dead_and_hung_workers_as_crashes():
    variants = {"exit": 120, "fast": 120, "hang": 0.2}
    tasks = [build_random_task(0, variant, timeout) for variant, timeout in variants.items()]
    records = list(run_tasks(tasks, 1, run_mock_task, timeout_margin=0))
    assert [record["verdict"] for record in records] == ["crashed", "right", "crashed"]
    assert "exit code 7" in records[0]["crash"]
    assert summarise_records(records)["crashes"] == 2


def test_runner_resumes_from_truncated_results_file(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(reliability, "run_tasks", lambda tasks, _: map(run_mock_task, tasks))
    path = tmp_path / "results.jsonl"
    arguments = ["--parts", "random", "--count", "1", "--results", str(path)]
    reliability.run_suite(arguments)
    path.write_text(path.read_text()[:-10])
    capsys.readouterr()
    reliability.run_suite(arguments)
    *case_lines, figures_line = capsys.readouterr().out.splitlines()
    assert len(case_lines) == 1
    assert json.loads(figures_line)["inversions"] == len(reliability.read_records(path)) == 5
