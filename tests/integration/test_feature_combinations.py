"""Priors, likelihoods and kinds of model in combination with resuming, reduction and ArviZ."""

import jax.numpy as jnp
import numpy as np
import pytest
from joint_inversions import (
    NOISE_SD,
    PRIOR,
    TRUTH,
    assert_exact_posterior,
    build_steady_rod,
    build_transient_rod,
    call_model,
)
from monte_carlo import assert_marginals
from scipy import integrate, special, stats

import retrodict as rd

POSITIONS = np.linspace(0, 1, 60)
AVERAGING_MATRIX = np.kron(np.eye(4), np.full(15, 1 / 15))


def build_transformed_problem(steepness=1.0):
    """Return a problem whose field has a transform that only NumPy can evaluate."""
    field = rd.KernelField(
        POSITIONS, sd=1, length=0.4, transform=lambda g: special.expit(steepness * np.asarray(g))
    )
    model = rd.Differentiable(lambda porosity: AVERAGING_MATRIX @ porosity)
    return rd.Problem(model, {"porosity": field}, [0.3, 0.5, 0.7, 0.6], rd.GaussianNoise(sd=0.1))


def build_group_problem(scale=1.0):
    prior = {
        "theta": rd.Normal("mu", "tau", size=8),
        "mu": rd.Normal(0, 5),
        "tau": stats.halfnorm(scale=3 * scale),
    }
    model = rd.BlackBox(lambda theta: theta)
    return rd.Problem(model, prior, 3 * np.cos(np.arange(8)), rd.GaussianNoise(sd=0.1))


def build_enclosing_problem(refinement=1.0):
    """Return a problem whose JAX function calls a PDE. Its source does not show the mesh."""
    rod = build_steady_rod(int(10 / refinement))
    model = rd.Differentiable(lambda q, h, c: jnp.append(rod(q=q, h=h) + c, c))
    return rd.Problem(model, PRIOR, [1.8, 2.2, 1.4, 0.7], rd.GaussianNoise(sd=NOISE_SD))


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
@pytest.mark.parametrize(
    ("build_problem", "changed_part"),
    [
        (build_transformed_problem, "prior"),
        (build_group_problem, "prior"),
        (build_enclosing_problem, "model"),
    ],
)
def test_a_resumed_run_gives_the_same_draws_and_notices_a_change(
    build_problem, changed_part, tmp_path
):
    options = {"seed": 0, "ess": 100}
    expected = rd.invert(build_problem(), out=tmp_path / "whole", **options)
    max_solves = expected.summary["full_solves"] // 2
    with pytest.raises(rd.NotConverged, match="max_solves"):
        rd.invert(build_problem(), out=tmp_path / "run", max_solves=max_solves, **options)
    resumed = rd.invert(build_problem(), out=tmp_path / "run", **options)
    for result in (resumed, rd.load(tmp_path / "run")):
        for name, draws in expected.posterior.items():
            np.testing.assert_array_equal(result.posterior[name], draws)
    with pytest.raises(rd.InputError, match=changed_part):
        rd.invert(build_problem(2.0), out=tmp_path / "run", **options)


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_arviz_loo_of_each_data_set_matches_the_closed_form(tmp_path):
    arviz = pytest.importorskip("arviz")
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 12)
    designs = {"head": np.c_[np.ones(12), times], "flow": np.c_[times[::2], -np.ones(6)]}
    data = {k: design @ [1, -1] + rng.normal(0, 0.3, len(design)) for k, design in designs.items()}
    data["head"][3] = np.nan
    models = {
        "head": rd.BlackBox(lambda x: designs["head"] @ x),
        "flow": rd.BlackBox(lambda x: (designs["flow"] @ x).reshape(2, 3)),
    }
    shaped_data = data | {"flow": data["flow"].reshape(2, 3)}
    prior = {"x": rd.Normal(0, 1, size=2)}
    problem = rd.Problem(models, prior, shaped_data, rd.GaussianNoise(sd=0.3))
    rd.invert(problem, seed=0, ess=2000, out=tmp_path)
    tree = arviz.from_netcdf(tmp_path / "posterior.nc")

    values, matrix = np.concatenate([*data.values()]), np.vstack([*designs.values()])
    names, observed_mask = np.repeat([*data], [12, 6]), ~np.isnan(values)
    values, matrix, names = values[observed_mask], matrix[observed_mask], names[observed_mask]
    precision = np.linalg.inv(matrix @ matrix.T + 0.3**2 * np.eye(len(values)))
    variances = 1 / np.diag(precision)  # of each datum, given all others
    log_densities = stats.norm.logpdf(variances * (precision @ values), 0, np.sqrt(variances))
    for name in data:
        estimate = arviz.loo(tree, var_name=name)
        elpd = estimate.elpd_loo if arviz.__version__.startswith("0.") else estimate.elpd
        assert elpd == pytest.approx(log_densities[names == name].sum(), abs=0.15)


def compute_robertson_rates(y, k1):
    first, second, third = k1 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
    return [third - first, first - second - third, second]


@pytest.mark.slow
@pytest.mark.optimised
def test_stiff_equations_on_diffrax_match_quadrature_on_scipy():
    diffrax, times = pytest.importorskip("diffrax"), np.geomspace(0.1, 1000, 6)

    def simulate_reactions(k1):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.array(compute_robertson_rates(y, k1))),
            diffrax.Kvaerno5(),
            t0=0,
            t1=1000,
            dt0=None,
            y0=jnp.array([1.0, 0, 0]),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-10),
            adjoint=diffrax.ForwardMode(),
            max_steps=2000,
            throw=False,
        ).ys[:, :2]

    def solve_with_scipy(k1):
        options = {"t_eval": times, "rtol": 1e-8, "atol": 1e-13}
        rates = lambda t, y: compute_robertson_rates(y, k1)  # noqa: E731
        return integrate.solve_ivp(rates, (0, 1000), [1, 0, 0], "LSODA", **options).y[:2].T

    data, prior = solve_with_scipy(0.04), {"k1": rd.LogNormal(0.1, 1)}
    model, noise = rd.Differentiable(simulate_reactions), rd.LogNormalNoise(sigma=0.05)
    result = rd.invert(rd.Problem(model, prior, data, noise), seed=0)
    k1 = np.linspace(0.03, 0.05, 41)
    misfits = [np.sum(np.log(solve_with_scipy(value) / data) ** 2) / 0.005 for value in k1]
    weights = special.softmax(stats.lognorm.logpdf(k1, 1, scale=0.1) - misfits)
    assert_marginals(result, {"k1": (k1, weights)})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["likelihood-informed", "active"])
def test_a_subspace_of_a_field_with_a_numpy_transform(kind):
    options = {"kind": kind, "reference": "prior", "rank": 4}
    problem = build_transformed_problem()
    field = rd.KernelField(POSITIONS, sd=1, length=0.4, transform=lambda g: 1 / (1 + jnp.exp(-g)))
    traced = rd.Problem(problem.model, {"porosity": field}, problem.data, problem.noise)
    subspace, expected = (rd.parameter_subspace(p, **options) for p in (problem, traced))
    np.testing.assert_allclose(subspace.eigenvalues[:4], expected.eigenvalues[:4], rtol=1e-4)
    np.testing.assert_allclose(abs(subspace.basis @ expected.basis.T), np.eye(4), atol=1e-3)


@pytest.mark.slow
def test_a_posterior_subspace_of_a_field_with_a_numpy_transform():
    subspace = rd.parameter_subspace(build_transformed_problem())
    assert 3 <= subspace.rank <= 8  # there are four data
    assert subspace.bound <= 0.1


def compute_normal_density(y, data):
    return stats.norm.logpdf(data, y, NOISE_SD)


def compute_biased_density(y, data, c):
    return stats.norm.logpdf(data, y + c * NOISE_SD, NOISE_SD)


def compute_traced_biased_density(y, data, c):
    return -(((data - y) / NOISE_SD - c) ** 2) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_rod", "density", "options"),
    [
        (build_steady_rod, compute_normal_density, {}),
        (build_steady_rod, compute_biased_density, {}),
        (build_steady_rod, compute_traced_biased_density, {"joint": True}),
        (build_transient_rod, compute_biased_density, {"snapshots": "grid", "count": 2}),
    ],
)
def test_reduce_with_a_users_likelihood(build_rod, density, options, tmp_path):
    rod, has_bias = build_rod(), density is not compute_normal_density
    prior = {name: PRIOR[name] for name in ("qhc" if has_bias else "qh")}
    problem = rd.Problem(rod, prior, call_model(rod, TRUTH), rd.Likelihood(density))
    rd.reduce(problem, seed=0, **options).save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=problem)
    result = rd.invert(problem, seed=0, reduced=loaded)
    biased_rod = rd.BlackBox(lambda q, h, c=0: rod(q=q, h=h) + c * NOISE_SD)
    equivalent = rd.Problem({"data": biased_rod}, prior, {"data": problem.data}, problem.noise)
    assert_exact_posterior(equivalent, result)
    assert result.summary["route"] == ("joint" if "joint" in options else "reduced")
    assert not any("that you gave" in note for note in result.summary["notes"])
