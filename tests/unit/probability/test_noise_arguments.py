"""Groups, censoring and missing data as users give them, and the likelihoods in extreme cases."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import integrate, stats

import retrodict as rd
from retrodict.probability.standard_errors import StandardErrors

LEVEL, PRIOR = rd.LogNormal(1, 1), {"x": rd.Normal(1, 1)}
TABLE = xr.DataArray(
    [[1.0, 2.0], [3.0, 4.0]],
    {"species": ["lynx", "hare"], "year": [1900, 1901], "method": ("year", ["trap", "count"])},
    ("species", "year"),
)


def build_problem(data, noise):
    return rd.Problem(rd.BlackBox(lambda x: np.full(np.shape(data), x)), PRIOR, data, noise)


@pytest.mark.parametrize(
    ("data", "groups", "expected"),
    [
        (TABLE, "species", {"lynx": [0, 1], "hare": [2, 3]}),
        (TABLE, "method", {"trap": [0, 2], "count": [1, 3]}),
        (TABLE, TABLE["species"][::-1], {"lynx": [0, 1], "hare": [2, 3]}),
        (TABLE.to_series(), "year", {1900: [0, 2], 1901: [1, 3]}),
        (TABLE.to_pandas(), "year", {1900: [0, 2], 1901: [1, 3]}),
        (TABLE.values, ["b", "a"], {"b": [0, 2], "a": [1, 3]}),
        (TABLE.values, [[7], [3]], {3: [2, 3], 7: [0, 1]}),
        (pd.Series([1, 2], ["p", "q"]), pd.Series(["v", "u"], ["q", "p"]), {"u": [0], "v": [1]}),
        ([1, np.nan, 2], pd.Categorical(["a", None, "a"]), {"a": [0, 2]}),
        ([1, np.nan, 2], ["a", "b", "a"], {"a": [0, 2], "b": []}),
    ],
)
def test_each_label_has_a_level_for_its_data(data, groups, expected):
    problem = build_problem(data, rd.LogNormalNoise(sigma=LEVEL, groups=groups))
    for likelihood in (problem.likelihood, replace(problem, notes=()).likelihood):
        assert likelihood.unknown_labels["noise_sigma"].values == tuple(expected)
        assert [level.entries.tolist() for level in likelihood.levels] == list(expected.values())


@pytest.mark.parametrize(
    ("data", "build_noise", "message"),
    [
        ([1, -2], rd.PoissonNoise, r"data\[1\] \(row 2\) is -2, but a count cannot be negative"),
        ([1.5, 2], lambda: rd.NegativeBinomialNoise(3), "is 1.5, but a count must be a whole"),
        ([0, 2], lambda: rd.PoissonNoise(censoring=[-1, 0]), "no count lies below 0"),
        ([1, 2], lambda: rd.NegativeBinomialNoise(0), "dispersion is 0"),
        ([1, 0], lambda: rd.LogNormalNoise(0.1), "is 0, but log-normal data must be positive"),
        ([1, 2], lambda: rd.LogNormalNoise([1, 2, 3]), r"sigma has shape \(3,\)"),
        ([1, 2], lambda: rd.LogNormalNoise(stats.norm()), "noise_sigma .* one positive number"),
        ([1, 2], lambda: rd.GaussianNoise(sd=1, groups=[0, 1]), "sd must be a prior"),
        ([1, 2], lambda: rd.GaussianNoise(sd=LEVEL, groups=[0, 1, 2]), r"groups has shape \(3,\)"),
        ([1, 2], lambda: rd.GaussianNoise(sd=LEVEL, groups=["a", None]), r"groups\[1\] is missing"),
        ([1, 2], lambda: rd.GaussianNoise(sd=LEVEL, groups="site"), "no named one"),
        (TABLE, lambda: rd.GaussianNoise(sd=LEVEL, groups="specie"), "Did you mean 'species'"),
        ([1, 2], lambda: rd.GaussianNoise(sd=1, censoring=[0, 2]), r"censoring\[1\] .* is 2"),
        ([1, 2], lambda: rd.GaussianNoise(sd=1, censoring=[True, False]), "no direction"),
        ([1, 2], lambda: rd.GaussianNoise(cov=np.eye(2), censoring=[0, 1]), "independent noise"),
        ([1, 2], lambda: rd.GaussianNoise(sd=[1, np.nan]), "is nan, but that datum is not missing"),
        ([np.nan, np.nan], rd.PoissonNoise, "all 2 entries are missing"),
    ],
)
def test_invalid_data_and_arguments_are_named(data, build_noise, message):
    with pytest.raises(rd.InputError, match=message):
        build_problem(data, build_noise())


@pytest.mark.parametrize(
    "data",
    [
        [1, None, 3],
        [1, pd.NA, 3],
        np.ma.array([1, -999, 3], mask=[0, 1, 0]),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.DataFrame({"a": pd.array([1], "Int64"), "b": pd.array([None], "Float64"), "c": [3.0]}),
    ],
)
@pytest.mark.parametrize(
    "noise",
    [rd.GaussianNoise(sd=[1, np.nan, 2]), rd.GaussianNoise(cov=np.diag([1, np.nan, 4]))],
)
def test_every_kind_of_gap_leaves_a_quadratic_misfit(data, noise):
    likelihood = build_problem(data, noise).likelihood
    assert likelihood.is_quadratic
    assert likelihood.compute_misfit(np.array([2, np.nan, 1.0])) == 1


def test_a_best_fit_ignores_nan_at_a_missing_datum():
    model = rd.BlackBox(lambda x: np.array([x, np.nan]), no_data=[])
    fit = rd.best_fit(rd.Problem(model, PRIOR, [3, np.nan], rd.GaussianNoise(sd=1)), seed=0)
    np.testing.assert_allclose(fit.prediction, [2, np.nan], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, -9999], ids=["nan", "no data"])
@pytest.mark.parametrize("kind", ["numpy", "jax"])
def test_a_model_needs_no_result_at_a_missing_datum(kind, value, tmp_path):
    model_class, xp = (rd.Differentiable, jnp) if kind == "jax" else (rd.BlackBox, np)
    model = model_class(lambda x: xp.array([x, value, 2 * x, x]))
    problem = rd.Problem(model, PRIOR, [1, np.nan, np.nan, 1], rd.GaussianNoise(sd=1))
    result = rd.invert(problem, seed=0, out=tmp_path)
    assert not result.summary["failed_solves"]
    assert result.summary["fit"]["data"]["count"] == 2
    predictive = result.groups["posterior_predictive"]
    for name in ("prediction", "data"):
        assert np.isnan(predictive[name]).any(("chain", "draw")).values.tolist() == [0, 1, 0, 0]
    np.testing.assert_array_equal(
        predictive["prediction"][..., 2], 2 * predictive["prediction"][..., 0]
    )
    assert rd.invert(problem, seed=0, out=tmp_path).posterior.equals(result.posterior)
    with pytest.raises(rd.InputError, match="different noise"):
        rd.invert(
            replace(problem, noise=rd.GaussianNoise(sd=1, censoring=[1, 0, 0, 0])), out=tmp_path
        )


@pytest.mark.parametrize("dispersion", [1e-2, 5.0, 1e9, 1e30])
def test_a_huge_count_keeps_its_precision(dispersion):
    """The reference integrates the misfit's derivative, which has no cancellation."""
    count, variance = 1e9, 1e9 + 1e18 / dispersion
    likelihood = rd.NegativeBinomialNoise(dispersion).build_likelihood(np.array([count]))
    change = min(variance**0.5, count)
    expected, _ = integrate.quad(
        lambda e: e / (count + e) / (1 + (count + e) / dispersion), 0, change
    )
    assert likelihood.compute_misfit(np.array([count + change])) == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize(
    ("noise", "datum", "is_zero_valid"),
    [
        (rd.PoissonNoise(), 0, True),
        (rd.PoissonNoise(), 1, False),
        (rd.NegativeBinomialNoise(LEVEL), 0, True),
        (rd.PoissonNoise(censoring=-1), 3, True),
        (rd.PoissonNoise(censoring=1), 0, False),
        (rd.LogNormalNoise(0.1), 1, False),
        (rd.LogNormalNoise(0.1, censoring=-1), 1, True),
    ],
)
def test_a_prediction_of_zero_is_certain_or_impossible(noise, datum, is_zero_valid):
    likelihood, outputs = (
        noise.build_likelihood(np.array([datum], float)),
        np.array([[0.0], [-0.1]]),
    )
    expected = [0 if is_zero_valid else np.inf, np.inf]
    with np.errstate(all="ignore"):
        residuals = likelihood.compute_residuals(outputs)
        np.testing.assert_allclose(likelihood.compute_misfit(outputs), expected, atol=1e-9)
        np.testing.assert_allclose(
            likelihood.compute_residual_misfit(residuals), expected, atol=1e-9
        )
        assert not is_zero_valid or np.isfinite(likelihood.compute_gradient(outputs[0])).all()


@pytest.mark.parametrize("dof", [0.5, 4, 300, 1e6, np.inf])
def test_the_log_cdf_is_accurate_far_into_the_tail(dof):
    errors, x = StandardErrors(dof), np.array([-30, -5, -0.3, 0, 2, 9.0])
    np.testing.assert_allclose(errors.compute_log_cdf(x), stats.t.logcdf(x, dof), 1e-6, 1e-7)
    far = -np.geomspace(30, 1e30, 100)
    assert (np.diff(errors.compute_log_cdf(far)) < 0).all()
    assert (errors.compute_cdf_slopes(far) > 0).all()


def test_a_student_series_has_normalised_conditional_densities():
    noise = rd.StudentNoise(sd=1, dof=3, correlation_time=2, times=[0, 1, 3])
    grid = np.sinh(np.linspace(-4, 4, 81))
    densities = [
        np.exp(
            noise.build_likelihood(np.array([0.5, value, 4])).compute_pointwise_log_density(
                np.zeros(3)
            )[1]
        )
        for value in grid
    ]
    assert integrate.simpson(densities, x=grid) == pytest.approx(1, abs=2e-3)
