"""The models, the peer and the scoring of benchmarks/ensemble.py."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from paths import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))

from _ensemble_models import Solution
from _ensemble_peer import PeerSettings, compute_taper, run_peer
from _ensemble_problems import PROBLEM_BUILDERS, Case, build_case
from _ensemble_reference import compute_errors, compute_moments, load_or_compute, pool_references
from ensemble import compare_with_peer, judge_stated_errors

import retrodict as rd


class IdentityModel:
    """Observes and forecasts its two unknowns, and counts its runs."""

    data_positions = np.array([[0.0, 0.0], [1.0, 0.0]])

    def __init__(self):
        self.parameter_positions, self.run_count = {"x": self.data_positions}, 0

    def solve(self, x):
        self.run_count += 1
        return Solution(predicted=x)

    def compute_forecasts(self, solution):
        return dict(zip("ab", solution.predicted, strict=True))


@pytest.fixture
def identity_case():
    prior = {"x": rd.Normal(1, 2, size=2)}
    return Case("identity", 0, IdentityModel(), prior, np.ones(2), np.array([3.0, 0]), np.zeros(2))


@pytest.mark.parametrize("name", PROBLEM_BUILDERS)
def test_the_adjoint_matches_differences_of_the_black_box(name):
    case, generator = build_case(name, 0), np.random.default_rng(0)
    weights = generator.standard_normal(len(case.data))
    step = 1e-5 * generator.standard_normal(len(case.truth))
    gradients = case.build_adjoint_problem().model.adjoint(weights, **case.split_row(case.truth))
    gradient = np.concatenate([np.ravel(gradients[key]) for key in case.prior])
    (upper, lower), _ = case.run_batch([case.truth + step, case.truth - step])
    assert gradient @ step == pytest.approx(weights @ (upper - lower) / 2, rel=1e-5)


def test_uniform_conductivity_gives_linear_heads():
    case = build_case("darcy", 0)
    heads, forecasts = case.run_model(log_k=np.full((40, 40), np.log(3)))
    np.testing.assert_allclose(heads, 1 - case.model.data_positions[:, 0])
    assert forecasts["outflow"] == pytest.approx(3)


@pytest.mark.parametrize("localisation", ["none", "adaptive", 0.5])
def test_the_peer_matches_a_conjugate_posterior_within_its_budget(identity_case, localisation):
    pytest.importorskip("iterative_ensemble_smoother")
    settings = PeerSettings(step_count=3, inflation_ratio=30, localisation=localisation)
    moments = run_peer(identity_case, 8000, settings)
    assert identity_case.model.run_count == 8000
    # The estimated gain adds about as much variance as the 2,000 members' own sampling.
    expected_sd = np.sqrt(0.8)
    tolerance = 4 * expected_sd * np.sqrt(2 / 2000)
    np.testing.assert_allclose(moments["forecast_mean"], [2.6, 0.2], atol=tolerance)
    np.testing.assert_allclose(moments["forecast_sd"], expected_sd, atol=tolerance)


@pytest.mark.parametrize(("radius", "expected"), [(0.5, 0), (1, 0), (2, 5 / 24)])
def test_the_taper_has_the_published_values(identity_case, radius, expected):
    taper = compute_taper(identity_case, radius)
    np.testing.assert_allclose(taper, [[1, expected], [expected, 1]], atol=1e-12)


def test_pooled_references_have_the_moments_of_all_draws():
    draws = np.random.default_rng(0).standard_normal((4000, 2))
    draws[:1000] += 1

    def summarise_draws(rows):
        mcse = np.full(2, len(rows) ** -0.5)
        details = {"draw_count": len(rows), "cpu_seconds": 0, "trusted": len(rows) < 2000}
        return compute_moments(rows, rows) | details | {"mean_mcse": mcse, "sd_mcse": mcse}

    pooled = pool_references(summarise_draws(draws[:1000]), summarise_draws(draws[1000:]))
    for key, expected in summarise_draws(draws).items():
        np.testing.assert_allclose(pooled[key], expected, rtol=1e-3)


def test_a_cache_entry_is_replaced_only_if_the_data_change(identity_case, tmp_path):
    path, changed_case = tmp_path / "entry.json", replace(identity_case, data=np.ones(2))
    assert load_or_compute(path, identity_case, lambda: {"value": 1})["value"] == 1
    assert load_or_compute(path, identity_case, lambda: {"value": 2})["value"] == 1
    assert load_or_compute(path, changed_case, lambda: {"value": 3})["value"] == 3


def test_errors_are_in_reference_sds():
    parameters = {"parameter_mean": [0], "parameter_sd": [4]}
    reference = parameters | {"forecast_mean": [0, 0], "forecast_sd": [1, 10]}
    moments = {"forecast_mean": [0.1, -1], "forecast_sd": [1.7, 3], "parameter_mean": [1]}
    assert compute_errors(parameters | moments, reference) == pytest.approx(
        {"error": 0.5, "mean_error": 0.1, "sd_error": 0.7, "field_error": 0.25, "field_sd_error": 0}
    )


def test_ratios_pair_each_case_with_the_peer():
    errors = {("a", 0): (1, 2), ("a", 1): (2, 8), ("b", 0): (4, 2)}
    rows = [
        {"problem": problem, "data_index": index, "budget": 500, "side": side, "error": error}
        for (problem, index), pair in errors.items()
        for side, error in zip(("ours", "esmda"), pair, strict=True)
    ]
    expected = {"median": 2, "worst_problem": 0.5, "by_problem": {"a": 3, "b": 0.5}}
    assert compare_with_peer(rows, "ours", 500) == expected


def test_a_case_without_a_stated_error_is_counted_separately():
    errors = dict.fromkeys(("error", "mean_error", "sd_error", "field_error"), 0.1)
    rows = [
        errors | {"field_sd_error": 1, "stated_mean_error": mean, "stated_sd_error": sd}
        for mean, sd in [(0.2, 0.2), (0.2, 0.05), (None, None)]
    ]
    figures = judge_stated_errors(rows)
    assert (figures["within"], figures["parameters_within"]) == (0.5, 0)
    assert (figures["stated_count"], figures["cannot_tell_count"]) == (2, 1)
    assert figures["stated_over_true"] == pytest.approx({"mean": 2, "sd": 1.25})
