"""Standard deviations are precise or declared not estimable; and fits reach their optimum."""

import numpy as np
import pytest
from monte_carlo import MAX_STANDARD_ERRORS
from problems import make_problem
from scipy import stats

import retrodict as rd
from retrodict.errors import BudgetExceeded
from retrodict.inference.policy import ConvergencePolicy
from retrodict.inference.settings import Settings, open_context

MAX_SD_ERROR = ConvergencePolicy().max_sd_error


def build_uninformed_problem(sigma):
    """The posterior of `scale` is its log-normal prior."""
    model = rd.BlackBox(lambda level, scale: np.array([level]))
    return make_problem(model, {"level": rd.Normal(0, 1), "scale": rd.LogNormal(1, sigma)}, [0], 1)


def test_heavy_tails_get_the_draws_that_their_sd_needs():
    """At sigma = 0.7 the kurtosis is 21, and 400 effective draws would leave an error of 11%."""
    expected = np.sqrt(np.exp(0.49) * np.expm1(0.49))
    summaries = [rd.invert(build_uninformed_problem(0.7), seed=seed).summary for seed in range(10)]
    errors = np.array(
        [summary["parameters"]["scale"]["sd"] / expected - 1 for summary in summaries]
    )
    assert (
        np.sqrt(np.mean(errors**2)) < MAX_SD_ERROR * (1 + MAX_STANDARD_ERRORS / np.sqrt(20)) * 0.75
    )
    assert sum(bool(summary["sd_not_estimable"]) for summary in summaries) <= 3


def test_an_sd_that_no_run_within_the_limits_could_estimate_is_declared():
    """At sigma = 2.5 the kurtosis is 7e10."""
    summary = rd.invert(build_uninformed_problem(2.5), seed=0).summary
    assert summary["sd_not_estimable"] == ["scale"]
    assert any("scale is not estimable" in warning for warning in summary["warnings"])
    estimates = summary["parameters"]["scale"]
    assert abs(estimates["q50"] - 1) < MAX_STANDARD_ERRORS * estimates["mcse_q50"]


def test_a_step_that_would_overrun_the_deadline_is_not_started():
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, [0], 1)
    with open_context(problem, Settings(max_seconds=1000)) as context:
        context.require_time(10)
        with pytest.raises(BudgetExceeded, match="max_seconds"):
            context.require_time(2000)


def test_best_fit_is_found_where_the_prior_has_little_mass():
    """Each true value is within 1% of its lower or upper bound, at the end of a flat valley."""
    times = np.arange(0.0, 300, 10)

    def predict_outputs(first, second, slow, fast):
        return first * np.exp(-slow * times) - second * np.exp(-fast * times)

    truth = {"first": 2.0, "second": 1.5, "slow": 0.012, "fast": 0.025}
    prior = {name: rd.Uniform(value / 3, 200 * value) for name, value in truth.items()}
    fit = rd.best_fit(
        make_problem(rd.BlackBox(predict_outputs), prior, predict_outputs(**truth), 1e-3), seed=0
    )
    np.testing.assert_allclose(list(fit.parameters.values()), list(truth.values()), rtol=1e-3)


def test_a_forecast_with_heavy_tails_is_declared():
    forecasts = {"growth": lambda level: np.exp(3 * level), "shifted": lambda level: level + 1}
    model, noise = rd.BlackBox(lambda level: np.array([level])), rd.GaussianNoise(sd=1)
    problem = rd.Problem(model, {"level": rd.Normal(0, 1)}, [0], noise, forecasts=forecasts)
    assert rd.invert(problem, seed=0).summary["sd_not_estimable"] == ["growth"]


@pytest.mark.slow
def test_reported_errors_match_the_spread_between_seeds():
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(3, 1)}, [5], 1)
    exact = stats.norm(4, np.sqrt(0.5))
    truth = {"mean": 4, "sd": exact.std(), "q05": exact.ppf(0.05), "q50": 4, "q95": exact.ppf(0.95)}
    runs = [rd.invert(problem, seed=seed).summary["parameters"]["x"] for seed in range(100)]
    for key, value in truth.items():
        spread = np.sqrt(np.mean([(run[key] - value) ** 2 for run in runs]))
        reported = np.sqrt(np.mean([run[f"mcse_{key}"] ** 2 for run in runs]))
        assert spread / reported == pytest.approx(1, abs=4 / np.sqrt(2 * len(runs)))
