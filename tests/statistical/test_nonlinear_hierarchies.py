"""Nonlinear models of a field with unknown hyperparameters, against importance sampling."""

import numpy as np
import pytest
import skfem
from monte_carlo import assert_moments
from scipy import stats
from scipy.special import softmax

import retrodict as rd
from retrodict.inference.hyperparameter_fit import fit_hyperparameters
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.transport_choice import project_rows, run_transport_pilots
from retrodict.sampling import mcmc
from retrodict.sampling.corrected_transport import CorrectedTarget, find_fixed_points

LINE = np.linspace(0, 1, 15)
AVERAGES = np.kron(np.eye(3), np.ones(5) / 5)
HEADS, NITRATE, NITRATE_SIGMA = np.array([0.7, 1.6, 1.1]), np.array([0.55, 0.6]), 0.1
PRIORS = {
    "recharge": stats.truncnorm(-2, np.inf, 1, 0.5),
    "porosity": stats.beta(4, 12),
    "length": stats.lognorm(0.5, scale=0.5),
}
LEVEL_PRIOR = stats.loguniform(0.003, 0.3)


@pytest.fixture(autouse=True)
def skip_refinement(monkeypatch):
    """The sds of log-normal values would otherwise make each run several times as long."""
    monkeypatch.setattr(mcmc, "MAX_EXTENSION", 1)


def predict_nitrate(porosity, first_value):
    return first_value[..., None] ** 0.2 * (1 - np.exp(-np.array([0.2, 0.3]) / porosity[..., None]))


def simulate_aquifer(recharge, porosity, k):
    nitrate = predict_nitrate(np.asarray(porosity), np.asarray(k[0]))
    return {"head": recharge / np.exp(AVERAGES @ np.log(k)), "nitrate": nitrate}


def build_problem(model=None):
    return rd.Problem(
        model or rd.BlackBox(simulate_aquifer),
        PRIORS | {"k": rd.KernelField(LINE, sd=1, length="length", log=True)},
        {"head": HEADS, "nitrate": NITRATE},
        {"head": rd.GaussianNoise(sd=LEVEL_PRIOR), "nitrate": rd.LogNormalNoise(NITRATE_SIGMA)},
    )


def assert_matches_reference(result):
    """Draw the exact heads about the data. With the recharge, they give the field's averages."""
    rng, count = np.random.default_rng(0), 200_000
    values = {name: prior.rvs(count, random_state=rng) for name, prior in PRIORS.items()}
    values["head_noise_sd"] = LEVEL_PRIOR.rvs(count, random_state=rng)
    heads = HEADS + values["head_noise_sd"][:, None] * rng.standard_normal((count, 3))
    log_heads, functionals = np.log(np.maximum(heads, 1e-12)), np.vstack([AVERAGES, LINE == 0])
    lags = np.abs(np.subtract.outer(*[np.arange(len(LINE))] * 2))
    lag_matrices = [functionals @ (lags == lag) @ functionals.T for lag in range(len(LINE))]
    correlations = np.exp(-2 * LINE / values["length"][:, None])
    factors = np.linalg.cholesky(np.tensordot(correlations, lag_matrices, 1))
    averages = np.log(values["recharge"])[:, None] - log_heads
    scores = np.linalg.solve(factors[:, :3, :3], averages[..., None])[..., 0]
    first = np.exp((factors[:, 3] * np.c_[scores, rng.standard_normal(count)]).sum(axis=1))
    errors = np.log(predict_nitrate(values["porosity"], first) / NITRATE) / NITRATE_SIGMA
    log_weights = -np.log(np.einsum("cii->ci", factors)[:, :3]).sum(axis=1) - log_heads.sum(axis=1)
    weights = softmax(log_weights - ((scores**2).sum(axis=1) + (errors**2).sum(axis=1)) / 2)
    pairs = [(result.posterior[name].values, values[name]) for name in values]
    for draws, reference in [*pairs, (result.posterior["k"].values[..., 0], first)]:
        mean = weights @ np.log(reference)
        variance = weights @ (np.log(reference) - mean) ** 2
        assert_moments(np.log(draws), mean, variance, slack=3 * np.linalg.norm(weights))


def test_the_correction_is_an_invertible_shear_that_removes_the_error():
    rng = np.random.default_rng(0)
    with open_context(build_problem(), Settings(seed=0)) as context, np.errstate(all="ignore"):
        fit, dim = fit_hyperparameters(context), context.prior.dim
        latent = fit.laplace.reference - np.array([[0, 1.0]])  # with less noise
        linear, corrected = run_transport_pilots(fit, fit.posterior, latent, rng)
        assert linear.spread > 20 * corrected.spread

        target = CorrectedTarget(fit.posterior, fit.laplace, project_rows(fit, np.arange(3)))
        y, steps = corrected.y[:3], 1e-6 * np.eye(target.dim)[:dim]
        z = target.map_to_z(y)
        assert np.abs(z - linear.target.map_to_z(y)).max() > 0.05
        np.testing.assert_allclose(target.map_to_y(np.c_[z, y[:, dim:]]), y, atol=1e-6)
        log_determinants = [
            np.linalg.slogdet(t.map_to_z(y[0] + steps) - t.map_to_z(y[0] - steps))[1]
            for t in (target, linear.target)
        ]
    assert log_determinants[0] == pytest.approx(log_determinants[1], abs=1e-3)


def test_fixed_points_are_independent_between_rows_and_finite_without_a_solution():
    def compute_values(x, rows):
        values = [100 - 1.5 * x[0] + x[0] ** 2 / 500, np.full(2, np.nan), x[2] + 10 + x[2] ** 2]
        return np.array(values)[rows]

    scales = np.full((3, 2), 50.0)
    with np.errstate(all="ignore"):
        x = find_fixed_points(compute_values, scales)
        alone = find_fixed_points(lambda x, _: compute_values(np.tile(x, (3, 1)), [0]), scales[:1])
    np.testing.assert_allclose(x[0], 625 - np.sqrt(625**2 - 50_000), atol=0.1)
    np.testing.assert_allclose(alone[0], x[0])
    np.testing.assert_array_equal(x[1:], 0)


@pytest.mark.slow
def test_a_black_box_matches_the_reference_after_resuming_on_workers(tmp_path):
    options = {"seed": 0, "out": tmp_path, "reduced": False}
    with pytest.raises(rd.NotConverged, match="stopped early"):
        rd.invert(build_problem(), max_solves=4000, workers=2, **options)
    result = rd.invert(build_problem(), **options)
    assert result.summary["method"] == "partially centred pcn"
    assert result.summary["full_solves"] < 100 * result.summary["min_ess"]
    assert_matches_reference(result)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "is_accurate"), [(1.05, True), (3.0, False)])
def test_a_given_approximation_makes_the_proposals_if_it_is_accurate(factor, is_accurate):
    def simulate_roughly(recharge, porosity, k):
        outputs = simulate_aquifer(recharge, porosity, k)
        return outputs | {"nitrate": factor * outputs["nitrate"]}

    result = rd.invert(build_problem(), seed=0, reduced=rd.BlackBox(simulate_roughly))
    summary = result.summary
    assert summary["method"].endswith("delayed acceptance") == is_accurate
    assert any("approximation has an error" in note for note in summary["notes"]) != is_accurate
    assert (summary["full_solves"] < 20 * summary["min_ess"]) == is_accurate
    assert_matches_reference(result)


@pytest.mark.slow
def test_darcy_flow_matches_importance_sampling():
    """On a line, the head is the integral of the flux over the conductivity of each cell."""
    nodes, data, noise_sd = np.linspace(0, 1, 13), np.array([0.5, 0.9, 1.7]), 0.06
    ends = {"left": lambda x: x[0] < 1e-9, "right": lambda x: x[0] > 1 - 1e-9}
    model = rd.fem.pde(
        rd.fem.mesh(skfem.MeshLine(nodes), boundaries=ends),
        flux=lambda grad_u, k: -k * grad_u,
        fields={"k": "cells"},
        fixed={"left": 0.0},
        inflow={"right": 1.0},
        sensors=nodes[4::4, None],
    )
    priors = {"s": rd.LogNormal(0.8, 0.3), "length": rd.LogNormal(0.5, 0.4)}
    field = rd.KernelField((nodes[1:] + nodes[:-1]) / 2, sd="s", length="length", log=True)
    problem = rd.Problem(model, {"k": field, **priors}, data, rd.GaussianNoise(sd=noise_sd))
    result = rd.invert(problem, seed=0)
    assert result.summary["method"].startswith("partially centred")

    rng, count = np.random.default_rng(0), 3_000_000
    sd, length = 0.8 * rng.lognormal(0, 0.3, count), 0.5 * rng.lognormal(0, 0.4, count)
    correlation, g = np.exp(-2 * nodes[1] / length), sd * rng.standard_normal(count)
    first, heads, energy = g, np.zeros(count), np.zeros(count)
    for cell in range(len(nodes) - 1):
        heads += nodes[1] * np.exp(-g)
        energy += (cell % 4 == 3) * (heads - data[cell // 4]) ** 2 / (2 * noise_sd**2)
        g = correlation * g + sd * np.sqrt(1 - correlation**2) * rng.standard_normal(count)
    weights, posterior = softmax(-energy), result.posterior
    for draws, reference in [
        (posterior["s"], np.log(sd)),
        (posterior["length"], np.log(length)),
        (posterior["k"][..., 0], first),
    ]:
        mean, slack = weights @ reference, 3 * np.linalg.norm(weights)
        assert_moments(np.log(draws.values), mean, weights @ (reference - mean) ** 2, slack)
