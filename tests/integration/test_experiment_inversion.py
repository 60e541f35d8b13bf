"""Inversion and reduction of a model with `experiments`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from experiment_cases import (
    WELLS,
    build_model,
    build_problem,
    build_square,
    conduction,
    list_well_experiments,
    nonlinear_conduction,
    recharge,
)
from monte_carlo import assert_gaussian, assert_moments

import retrodict as rd

PRIOR, TRUTH = {"k": rd.LogNormal([1, 1], 0.5)}, {"k": [0.7, 2.0]}
slow = pytest.mark.slow


def compute_level(position, q):
    return q * position[1]


def take_logarithm(y):
    return jnp.log(y)


def take_modulus(y):
    return jnp.abs(y)


def test_shared_basis_reproduces_the_full_model_and_its_file(tmp_path):
    experiments = [
        *list_well_experiments(),
        {"source": recharge, "sensors": [rd.fem.Outflow("left")]},
        {"fixed": {"left": compute_level}},
    ]
    model, point = build_model(3, experiments=experiments), {"k": [1.3, 0.6], "q": 0.8}
    problem = build_problem(model, PRIOR | {"q": rd.Normal(1, 0.3)}, TRUTH | {"q": 1.0})
    reduced = rd.reduce(problem, snapshots="grid", count=2, seed=0)
    assert reduced.basis.shape == (model.size // len(experiments), reduced.modes)
    assert reduced.modes < build_square(3).nvertices / 2
    np.testing.assert_allclose(reduced(**point), model(**point), atol=1e-5, strict=True)
    np.testing.assert_allclose(reduced.state(**point), model.state(**point), atol=1e-4)
    reduced.save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=[conduction, recharge, compute_level])
    np.testing.assert_array_equal(loaded(**point), reduced(**point))
    np.testing.assert_array_equal(loaded.state(**point), reduced.state(**point))


@slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"observe": take_logarithm},
        {"flux": nonlinear_conduction},
        {"experiments": [{"source": 1}, {"fixed": {"right": 1}}]},
        {"time": rd.Time(1, steps=10), "times": [0.5, 1]},
        {"unknowns": {"u": "complex"}, "source": lambda u: (1 + 2j) * u, "observe": take_modulus},
    ],
    ids=["observe", "nonlinear", "two operators", "transient", "complex"],
)
def test_greedy_reduction_matches_the_full_model(arguments, tmp_path):
    model, point = (
        build_model(3, **{"experiments": list_well_experiments()} | arguments),
        [1.3, 0.6],
    )
    reduced = rd.reduce(build_problem(model, PRIOR, TRUTH), snapshots="greedy", count=6, seed=0)
    np.testing.assert_allclose(reduced(k=point), model(k=point), rtol=2e-3, strict=True)
    reduced.save(tmp_path / "model.npz")
    functions = [conduction, *filter(callable, arguments.values())]
    loaded = rd.load(tmp_path / "model.npz", physics=functions)
    np.testing.assert_allclose(loaded(k=point), reduced(k=point), rtol=1e-9, strict=True)


@slow
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_posterior_of_a_conductivity_is_the_analytic_one(method):
    """With the conductivity 1 / r, the outputs are r times those at r = 1."""
    wells = dict(zip("abc", list_well_experiments(), strict=True))
    model = build_model(flux=lambda grad_u, r: -grad_u / r, fields=None, experiments=wells)
    probe = rd.fem.sensors(model, [WELLS[0]])
    forecasts = {"head": lambda state: probe @ state}
    problem = build_problem(model, {"r": rd.Normal(2, 0.2)}, {"r": 2.1}, 0.1, forecasts=forecasts)
    slopes = model(r=1.0).ravel()
    variance = 1 / (1 / 0.2**2 + slopes @ slopes / 0.1**2)
    mean = variance * (2 / 0.2**2 + slopes @ problem.data.ravel() / 0.1**2)
    result = rd.invert(problem, method=method, seed=0)
    assert_moments(result.posterior["r"].values, mean, variance)
    gain = (probe @ model.state(r=1.0))[1]
    assert_moments(result.forecasts["head"].values[..., 1], gain * mean, gain**2 * variance)
    assert result.summary["discretisation_error"] > 0
    assert list(result.groups["observed_data"]["experiment"].values) == list(wells)


@slow
def test_fixed_field_and_second_data_set_keep_the_equations():
    model = build_model(source=recharge, experiments=list_well_experiments())
    problem = rd.Problem(
        {"head": model, "rain": rd.Differentiable(lambda q: jnp.atleast_1d(2 * q))},
        {"k": np.array(TRUTH["k"]), "q": rd.Normal(1, 0.5)},
        {"head": model(**TRUTH, q=1.2), "rain": [2.4]},
        {"head": rd.GaussianNoise(sd=0.1), "rain": rd.GaussianNoise(sd=0.5)},
    )
    slopes = (model(**TRUTH, q=1.0) - model(**TRUTH, q=0.0)).ravel()
    data_precision = slopes @ slopes / 0.1**2 + 2**2 / 0.5**2
    variance = 1 / (data_precision + 1 / 0.5**2)
    draws = rd.invert(problem, seed=0).posterior["q"].values
    assert_moments(draws, variance * (1.2 * data_precision + 1 / 0.5**2), variance)


@slow
def test_model_is_differentiated_inside_a_jax_function():
    model, k = build_model(experiments=list_well_experiments()), np.array(TRUTH["k"])
    with jax.enable_x64():
        gradient = np.asarray(jax.grad(lambda k: model(k=k)[1].sum())(k))
    expected = model.sensitivities(k=k)["k"].reshape(3, -1, 2)[1].sum(axis=0)
    np.testing.assert_allclose(gradient, expected, rtol=1e-9)


@slow
def test_complex_data_of_many_sources_are_fitted():
    model = build_model(
        unknowns={"u": "complex"},
        source=lambda u: (1 + 2j) * u,
        experiments=list_well_experiments(),
    )
    problem = rd.Problem(model, PRIOR, model(**TRUTH), rd.GaussianNoise(sd=1e-5))
    np.testing.assert_allclose(rd.best_fit(problem).parameters["k"], TRUTH["k"], rtol=1e-4)
    reduced = rd.reduce(problem, snapshots="grid", count=3)
    np.testing.assert_allclose(reduced(**TRUTH), model(**TRUTH), rtol=1e-4, strict=True)


def build_field_problem(**arguments):
    mesh = build_square(3)
    sensors = np.random.default_rng(1).uniform(0.1, 0.9, (8, 2))
    model = build_model(
        3,
        fields={"k": "vertices"},
        sensors=sensors,
        experiments=list_well_experiments(),
        **arguments,
    )
    prior = {"k": rd.Matern(mesh, sd=0.3, length=1.5, log=True)}
    return build_problem(model, prior, {"k": np.exp(0.4 * mesh.p[0] - 0.3 * mesh.p[1])}, 0.03)


@slow
@pytest.mark.parametrize("hyper", ["auto", "cubature"])
def test_joint_reduction_matches_the_full_likelihood(hyper, tmp_path):
    problem = build_field_problem()
    reduced = rd.reduce(problem, joint=rd.Joint(hyper=hyper), seed=0)
    experiment_count = 3 if hyper == "auto" else 1
    assert reduced.basis.shape == (problem.model.size // experiment_count, reduced.modes)
    draws = rd.invert(problem, method="exact", seed=0).posterior["k"].values[:, ::40]
    draws = draws.reshape(-1, draws.shape[-1])
    misfits = [
        [np.sum((model(k=k) - problem.data) ** 2) / (2 * 0.03**2) for k in draws]
        for model in (reduced, problem.model)
    ]
    assert np.std(np.subtract(*misfits)) < 0.1
    reduced.save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=conduction)
    np.testing.assert_array_equal(loaded(k=draws[0]), reduced(k=draws[0]))
    assert rd.invert(problem, reduced=loaded, seed=0).summary["model_error"] < 0.1


@slow
def test_posterior_of_a_source_field_is_the_analytic_one():
    mesh = build_square(3)
    model = build_model(
        3,
        flux=lambda grad_u: -grad_u,
        source=lambda heat, position, angle: heat * jnp.cos(angle * position[0]),
        fields={"heat": "vertices"},
        experiments=[{"constants": {"angle": angle}} for angle in (0, 3, 6)],
    )
    prior = rd.Matern(mesh, sd=1, length=0.7)
    problem = build_problem(model, {"heat": prior}, {"heat": mesh.p[1]})
    root = prior.transform_latent(np.eye(mesh.nvertices)).T
    design = np.column_stack([model(heat=column).ravel() for column in root.T]) / 0.01
    covariance = np.linalg.inv(np.eye(len(root)) + design.T @ design)
    mean = root @ covariance @ design.T @ problem.data.ravel() / 0.01
    for method in ("auto", "joint"):
        draws = rd.invert(problem, method=method, seed=0).posterior["heat"].values
        assert_gaussian(draws, mean, root @ covariance @ root.T, slack=0.05)


@slow
def test_workers_and_resuming_give_the_same_draws(tmp_path):
    problem, options = build_field_problem(), {"method": "exact", "seed": 0, "ess": 100}
    expected = rd.invert(problem, **options).posterior["k"].values
    with pytest.raises(rd.NotConverged):
        rd.invert(problem, **options, out=tmp_path, max_solves=400, workers=2)
    changed = replace(problem, model=build_field_problem(source=0.1).model)
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(changed, **options, out=tmp_path)
    resumed = rd.invert(problem, **options, out=tmp_path)
    np.testing.assert_allclose(resumed.posterior["k"].values, expected, rtol=1e-6)
