"""`rd.sample_prior`: its draws, and the calibration and the power of its verdict."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from command_line import invoke_cli
from monte_carlo import assert_moments
from scipy import stats
from typer.testing import CliRunner

import retrodict as rd
from retrodict.cli.commands import app
from retrodict.inference.reachability import FALSE_ALARM_RATE, assess_reachability

TIMES = pd.Index(np.linspace(1, 8, 8), name="time")
DECAY = pd.Series(np.exp(-0.3 * TIMES.values), TIMES)


def compute_decay(rate):
    return np.exp(-rate * TIMES.values)


def build_problem(data=DECAY, noise=None, model=compute_decay):
    noise = noise or rd.GaussianNoise(sd=0.02)
    return rd.Problem(rd.BlackBox(model), {"rate": rd.LogNormal(0.3, 1)}, data, noise)


def replace_datum(value, data=DECAY):
    return data.where(data.index != 4, value)


def list_unreachable(sample, name="data"):
    return [datum["name"] for datum in sample.summary["data"][name]["unreachable"]]


def test_draws_and_quantiles_match_a_normal_prior_predictive():
    prior = {"centre": rd.Normal(1, 2), "x": rd.Normal("centre", 1), "slope": 3.0}
    model = rd.BlackBox(lambda x, slope: [x, slope * x])
    problem = rd.Problem(model, prior, [3.0, -4], rd.GaussianNoise(sd=2))
    sample = rd.sample_prior(problem, 4000, seed=0)
    mean, variance = np.array([1, 3]), np.array([5, 45]) + 4
    assert_moments(sample.prior["x"].values, 1, 5)
    np.testing.assert_allclose(sample.prior_predictive["prediction"][..., 1], 3 * sample.prior["x"])
    assert_moments(sample.prior_predictive["data"].values[..., 0], mean[0], variance[0])
    expected = stats.norm.cdf([3, -4], mean, np.sqrt(variance))
    errors = np.sqrt(expected * (1 - expected) / 4000)
    np.testing.assert_array_less(abs(sample.quantiles["data"] - expected), 4.5 * errors)
    assert sample.reachable
    assert str(sample).startswith("The model can reach the data")


def test_each_draw_has_its_own_noise_level():
    sample = rd.sample_prior(
        build_problem(noise=rd.GaussianNoise(sd=rd.LogUniform(0.001, 10))), 400, seed=0
    )
    errors = sample.prior_predictive["data"] - sample.prior_predictive["prediction"]
    assert_moments((errors / sample.prior["noise_sd"]).values.reshape(1, -1), 0, 1)


SIMULATORS = {
    "one datum": lambda rng, n: rng.normal(size=(n, 1)),
    "many data": lambda rng, n: rng.normal(size=(n, 100)),
    "heavy tails": lambda rng, n: np.exp(3 * rng.normal(size=(n, 1))) + rng.standard_t(1, (n, 10)),
    "rare counts": lambda rng, n: 1.0 * rng.poisson(0.01 * rng.lognormal(size=(n, 1)), (n, 20)),
}


@pytest.mark.parametrize("draw_count", [20, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("simulate", SIMULATORS.values(), ids=SIMULATORS)
def test_data_from_the_prior_rarely_raise_an_alarm(simulate, draw_count):
    rng, trial_count, alarm_count = np.random.default_rng(0), 500, 0
    size = simulate(rng, 1).size
    likelihood = rd.GaussianNoise(sd=1).build_likelihood(np.zeros(size))
    for _ in range(trial_count):
        rows = simulate(rng, 1 + draw_count)
        outcome = assess_reachability(likelihood, rows[0], rows[1:], np.full(size, np.inf))
        alarm_count += outcome.unreachable_mask.any()
    assert alarm_count <= stats.binom.isf(1e-4, trial_count, FALSE_ALARM_RATE)


@pytest.mark.parametrize("value", [-0.3, 2.0])
def test_a_datum_beyond_the_range_of_the_model_is_named(value):
    sample = rd.sample_prior(build_problem(replace_datum(value)), seed=0)
    assert sample.reachable is False
    assert list_unreachable(sample) == ["data[time=4]"]
    assert sample.unreachable["data"].to_series().to_dict() == {t: t == 4 for t in TIMES}
    assert "CANNOT REACH 1 of the 8 data" in str(sample)


def test_a_wrong_sign_is_found_under_a_prior_of_many_decades():
    problem = build_problem(-DECAY, model=lambda rate: (rate / 0.3) ** 3 * DECAY.values)
    assert rd.sample_prior(problem, seed=0).reachable is False


@pytest.mark.parametrize(("side", "is_reachable"), [(-1, True), (1, False)])
def test_a_censored_datum_is_tested_on_one_side(side, is_reachable):
    noise = rd.GaussianNoise(sd=0.02, censoring=side * (TIMES == 4))
    assert rd.sample_prior(build_problem(replace_datum(5), noise), seed=0).reachable is is_reachable


def test_a_missing_datum_is_left_out():
    sample = rd.sample_prior(build_problem(replace_datum(np.nan)), seed=0)
    assert sample.reachable
    assert sample.summary["data"]["data"]["count"] == 7
    assert sample.quantiles["data"].isnull().values.tolist() == list(TIMES == 4)


def test_predictions_outside_the_support_are_counted():
    problem = build_problem(np.ones(8), rd.PoissonNoise(), lambda rate: np.full(8, 9 * rate - 2))
    sample = rd.sample_prior(problem, seed=0)
    assert sample.summary["outside_support"] == (9 * sample.prior["rate"] < 2).sum() > 0
    assert sample.reachable


@pytest.mark.parametrize(("value", "expected"), [(-0.04, []), (-2, ["data[time=4]"])])
def test_a_likelihood_without_a_simulator_is_judged_by_its_density(value, expected):
    noise = rd.Likelihood(lambda predicted, data: -abs(predicted - data) / 0.02 - np.log(0.04))
    sample = rd.sample_prior(build_problem(replace_datum(value), noise), seed=0)
    assert list(sample.prior_predictive) == ["prediction"]
    assert list_unreachable(sample) == expected
    assert "cannot simulate" in str(sample)


def test_failed_solves_are_counted_and_left_out():
    def fail_above(limit):
        def compute_outputs(rate):
            if rate > limit:
                raise RuntimeError("diverged")
            return compute_decay(rate)

        return build_problem(model=compute_outputs)

    sample = rd.sample_prior(fail_above(0.5), seed=0)
    failed_mask = sample.prior["rate"] > 0.5
    assert sample.summary["failed_solves"] == failed_mask.sum() > 0
    assert (sample.prior_predictive["data"].isnull() == failed_mask).all()
    assert sample.reachable
    assert "diverged" in str(sample)
    with pytest.raises(rd.ModelError, match=r"all 200 prior draws.*diverged"):
        rd.sample_prior(fail_above(0), seed=0)


def test_a_few_draws_give_no_verdict():
    sample = rd.sample_prior(build_problem(replace_datum(9)), 1, seed=0)
    assert sample.reachable is None
    assert str(sample).startswith("NO VERDICT")


@pytest.mark.parametrize("draw_count", [0, 2.5, "many", 10**9])
def test_an_invalid_draw_count_is_refused(draw_count):
    with pytest.raises(rd.InputError, match="draw_count"):
        rd.sample_prior(build_problem(), draw_count)


@pytest.mark.slow
def test_workers_and_a_file_give_the_same_sample(tmp_path):
    problem = build_problem(replace_datum(2), model=lambda rate: DECAY ** (rate / 0.3))
    sample = rd.sample_prior(problem, 40, seed=3)
    rd.sample_prior(problem, 40, seed=3, workers=2).save(tmp_path)
    for path in (tmp_path, tmp_path / "prior.nc"):
        loaded = rd.load(path)
        xr.testing.assert_identical(loaded.to_datatree(), sample.to_datatree())
        assert str(loaded) == str(sample)
    assert (tmp_path / "prior.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_reports_the_verdict_in_its_status(tmp_path):
    invoke_cli("init", tmp_path)
    assert "can reach the data" in invoke_cli("check", tmp_path, "--prior")
    path = tmp_path / "problem.toml"
    path.write_text(path.read_text().replace("[data]", "[data]\nscale = -10"))
    outcome = CliRunner().invoke(app, ["check", str(path), "--prior", "--draws", "100"])
    assert outcome.exit_code == 3
    assert "CANNOT REACH" in outcome.output
    assert "time=" in outcome.output
    with pytest.raises(rd.InputError, match="--prior"):
        invoke_cli("check", path, "--draws", "100")
