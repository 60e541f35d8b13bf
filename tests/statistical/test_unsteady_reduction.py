"""Reduced models in time and their posteriors, against the full model and published fits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from monte_carlo import assert_marginals, assert_moments
from paths import DATA_DIRECTORY, needs_reference_data
from problems import make_problem
from quadrature import integrate_marginals, vectorise_model
from scipy.special import exp1
from stored_physics import flux, heating, inlet, squared, storing
from transient_rod import (
    SENSOR_POSITIONS,
    TIMES,
    build_line_basis,
    build_rod_problem,
    compute_initial_state,
    compute_linear_flux,
)

import retrodict as rd
from retrodict.numerics.backend import use_double_precision


@pytest.mark.slow_cases("storing")
@pytest.mark.parametrize("kind", ["linear", "storing"])
def test_it_follows_the_full_model_with_its_derivatives_and_is_saved(kind, tmp_path):
    problem, point = build_rod_problem(kind), {"k": 0.33, "q": 2.4}
    rd.reduce(problem, snapshots="grid", count=3).save(tmp_path / "rod.npz")
    physics = [flux, compute_linear_flux, storing, heating, inlet, compute_initial_state, squared]
    model, full = rd.load(tmp_path / "rod.npz", physics=physics), problem.model
    np.testing.assert_allclose(model(**point), full(**point), atol=1e-4)
    np.testing.assert_allclose(model.state(**point), full.state(**point), atol=1e-4)
    with use_double_precision():
        compiled = model.compile_model(model.layout)
        gradient = jax.jit(jax.grad(lambda x: compiled.function(compiled.arrays, x).sum()))(
            np.array([0.33, 2.4])
        )
    np.testing.assert_allclose(
        gradient, [item.sum() for item in full.sensitivities(**point).values()], 1e-3
    )
    with pytest.raises(rd.InputError, match="'heating'"):
        rd.load(tmp_path / "rod.npz", physics=[item for item in physics if item is not heating])


@pytest.mark.slow_cases("auto")
@pytest.mark.parametrize(
    "method", ["auto", pytest.param("delayed-acceptance", marks=pytest.mark.study)]
)
def test_the_posterior_and_a_forecast_of_the_state(method, tmp_path):
    problem = replace(build_rod_problem("linear"), forecasts={"end": lambda state: state[-1]})
    result = rd.invert(problem, seed=0, method=method, out=tmp_path)
    assert result.summary["route"] == ("reduced" if method == "auto" else "full")
    assert method != "auto" or result.summary["full_solves"] < 300
    predict = vectorise_model(lambda **x: problem.model(**x).ravel())
    flat_problem = make_problem(rd.BlackBox(predict), problem.prior, problem.data.ravel(), 0.02)
    assert_marginals(
        result,
        integrate_marginals(predict, flat_problem, {"k": (0.33, 0.47), "q": (2.05, 2.35)}, 24),
        0.05,
    )
    first_draw = {name: float(draws[0, 0]) for name, draws in result.posterior.items()}
    assert abs(result.forecasts["end"][0, 0] - problem.model.state(**first_draw)[-1]) < 1e-3
    assert result.groups["field"]["mean"].shape == (41,)


@pytest.mark.study
def test_the_unsteady_combustor():
    problem = rd.examples.combustor_unsteady(cells=(18, 4), steps=10)
    result = rd.invert(problem, seed=0)
    assert result.summary["route"] == "reduced"
    for name, truth in rd.examples.combustor.TRUTH.items():
        estimate = result.summary["parameters"][name]
        assert abs(estimate["mean"] - truth) < 3.5 * estimate["sd"] < 0.2 * truth


@pytest.mark.slow
def test_a_trajectory_that_blows_up_is_never_returned():
    """u_t = k u² diverges at t = 1/k. The full model is used where the reduced one fails."""
    term = rd.Term(lambda u, k: -k * u**2, test=np.eye(2), state={"u": np.eye(2)})
    model = rd.UnsteadyModel(
        terms=[term], outputs=np.eye(2), initial=[1, 0.5], time=rd.Time(1, 40), times=[1]
    )
    problem = make_problem(model, {"k": rd.Uniform(0, 1.5)}, model(k=0.5), 0.1)
    reduced = rd.reduce(problem, snapshots={"k": [0.2, 0.6]})
    with pytest.raises(rd.SolveError, match="no solution"):
        reduced(k=1.4)
    assert np.isnan(reduced.many(k=[0.5, 1.4])[:, 0]).tolist() == [False, True]

    growth = rd.Term(lambda u, k: -k * u, test=np.eye(2), state={"u": np.eye(2)})
    model = rd.UnsteadyModel(
        terms=[growth], outputs=np.eye(2), initial=[1, 0.5], time=rd.Time(1, 40), times=[1]
    )
    problem = make_problem(model, {"k": rd.Uniform(0, 10)}, model(k=9.0), 100)
    reduced = rd.reduce(problem, snapshots={"k": [0.1, 0.2]})
    assert np.isnan(reduced.many(k=[9.0])).all()
    slope = np.linalg.norm(model.sensitivities(k=9.0)["k"]) / 100
    assert_moments(rd.invert(problem, seed=0, reduced=reduced).posterior["k"], 9, slope**-2, 0.05)


@pytest.mark.slow
def test_joint_reduction_of_a_field(tmp_path):
    basis = build_line_basis(60)

    def compute_darcy_flux(grad_u, m):
        return jnp.exp(m) * grad_u

    model = rd.fem.model(
        basis,
        terms=[
            rd.fem.Integral(compute_darcy_flux, test=lambda v, _: v.grad, fields={"m": basis.mesh})
        ],
        fixed=[rd.fem.Fixed([0], 1.0)],
        outputs=rd.fem.sensors(basis, SENSOR_POSITIONS),
        time=rd.Time(1, 12),
        times=TIMES,
    )
    field = rd.Matern(basis.mesh, mean=-1, sd=0.4, length=0.7)
    problem = make_problem(model, {"m": field}, model(m=field.sample(seed=0)), 0.03)
    result = rd.invert(problem, seed=0, method="joint")
    exact = rd.invert(problem, seed=0).summary
    assert (result.summary["route"], exact["route"]) == ("joint", "full")
    estimate = exact["parameters"]["m"]
    for i in (10, 50):
        assert_moments(
            result.posterior["m"][..., i], estimate["mean"][i], estimate["sd"][i] ** 2, 0.15
        )
    result.reduced_model.save(tmp_path / "joint.npz")
    loaded, m = (
        rd.load(tmp_path / "joint.npz", physics=compute_darcy_flux),
        np.array(estimate["mean"]),
    )
    np.testing.assert_allclose(loaded(m=m), result.reduced_model(m=m))
    np.testing.assert_allclose(loaded.state(m=m), model.state(m=m), atol=1e-3)


def test_the_aquifer_drains_to_the_river():
    problem = rd.examples.aquifer(spacing=150)
    point = {"log_k": np.full(problem.prior["log_k"].shape, np.log(20)), "storage": 1e-4}
    transect = [(1000.0, y) for y in np.linspace(0, 1200, 241)]
    mean = rd.fem.sensors(problem.model, transect) @ problem.model.observing(
        times=[99], time=rd.Time(99)
    ).state(**point)
    # At rest, the mean drawdown across the aquifer is that of flow in one dimension.
    expected = (900 * 700 + (600 + 750) * 1000) / (20 * 20 * 1200)
    assert abs(np.trapezoid(mean, dx=1 / 240) / expected - 1) < 0.01
    assert (np.diff(problem.forecasts["drawdown"](point)) > -1e-3).all()


@needs_reference_data
@pytest.mark.study
def test_sioux_flats_as_a_radial_pde_gives_the_posterior_of_theis():
    radii, rate, thickness = [30.48, 60.96, 121.92], 6605.754, 15.24
    tables = [
        np.loadtxt(DATA_DIRECTORY / "pumping_tests" / f"sioux{feet}.txt")
        for feet in (100, 200, 400)
    ]
    times, data = (
        [table[:, 0] for table in tables],
        -np.concatenate([table[:, 1] for table in tables]),
    )
    model = rd.fem.pde(
        rd.fem.mesh(
            skfem.MeshLine(np.geomspace(0.1524, 5000, 61)),
            boundaries={"well": lambda x: x[0] < 0.16},
        ),
        flux=lambda grad_u, position, k: -2 * np.pi * position[0] * thickness * k * grad_u,
        storage=lambda u_t, position, storage: 2 * np.pi * position[0] * thickness * storage * u_t,
        inflow={"well": rate},
        sensors=np.array(radii)[:, None],
        order=2,
        time=rd.Time(1.5, 400, first=2e-6),
        times=times,
    )
    prior = {"k": rd.LogNormal(200, 1), "storage": rd.LogUniform(1e-4, 1e-1)}
    problem, t, r = (
        make_problem(model, prior, data, 0.004),
        np.concatenate(times),
        np.repeat(radii, list(map(len, times))),
    )

    def predict_theis(k, storage):
        return rate / (4 * np.pi * k * thickness) * exp1(r**2 * storage / (4 * k * t))

    result = rd.invert(problem, seed=0)
    assert result.summary["route"] == "reduced"
    assert_marginals(
        result,
        integrate_marginals(
            predict_theis, problem, {"k": (276, 290), "storage": (4e-3, 4.4e-3)}, 200
        ),
        0.05,
    )


@needs_reference_data
@pytest.mark.study
def test_the_tritium_column_as_two_fields():
    pore_volumes, data = np.loadtxt(
        DATA_DIRECTORY / "tracer_column" / "glendale_tritium.csv",
        delimiter=",",
        skiprows=1,
    ).T
    model = rd.fem.pde(
        rd.fem.mesh(
            skfem.MeshLine(np.linspace(0, 1.5, 46)), boundaries={"inlet": lambda x: x[0] == 0}
        ),
        unknowns=["c", "s"],
        flux={"c": lambda grad_c, D: -D / (37.5 * 30) * grad_c},
        source={
            "c": lambda c, s, grad_c, omega: -grad_c[0] - omega * (c - s),
            "s": lambda c, s, omega: omega * (c - s),
        },
        storage={"c": lambda c_t, beta: beta * c_t, "s": lambda s_t, beta: (1 - beta) * s_t},
        fixed={"c": {"inlet": lambda t: 1.0 * (t < 3.102)}},
        sensors=[rd.fem.Points([[1.0]], unknown="c")],
        order=2,
        time=rd.Time(7.5, 400, breaks=[3.102]),
        times=pore_volumes,
    )
    prior = {
        "D": rd.LogUniform(3, 100),
        "beta": rd.Uniform(0.5, 0.99),
        "omega": rd.LogUniform(0.05, 5),
    }
    noise = rd.GaussianNoise(sd=rd.LogUniform(1e-3, 0.1))
    summary = rd.invert(rd.Problem(model, prior, data, noise), seed=0).summary
    for name, published in {"D": 15.57, "beta": 0.8227, "omega": 0.8705, "noise_sd": 0.014}.items():
        assert summary["parameters"][name]["q05"] < published < summary["parameters"][name]["q95"]


def build_pulse(start):
    def compute_pulse(t, q):
        return -q * (abs(t - start - 0.0005) < 0.0004)

    return compute_pulse


def test_a_pulse_of_one_step_is_kept_and_a_moved_one_is_not_loaded(tmp_path):
    def compute_decay(u, k):
        return k * u

    eye, pulse = np.eye(2), build_pulse(0.3005)
    model = rd.UnsteadyModel(
        terms=[rd.Term(compute_decay, test=eye, state={"u": eye}), rd.Term(pulse, test=eye[:, :1])],
        outputs=eye,
        initial=[0, 1],
        time=rd.Time(1, 1000),
        times=[1],
    )
    prior, point = {"k": rd.Uniform(0.5, 2), "q": rd.Uniform(500, 2000)}, {"k": 1.0, "q": 1000.0}
    rd.reduce(make_problem(model, prior, model(**point), 0.1), snapshots="grid", count=2).save(
        tmp_path / "a.npz"
    )
    reduced = rd.load(tmp_path / "a.npz", physics=[compute_decay, pulse])
    np.testing.assert_allclose(reduced(**point), [np.exp([-0.7, -1])], 2e-3)
    with pytest.raises(rd.InputError, match="'compute_pulse'"):
        rd.load(tmp_path / "a.npz", physics=[compute_decay, build_pulse(0.3015)])


def test_the_first_steps_of_many_are_in_the_basis():
    mesh = rd.fem.mesh(build_line_basis(200).mesh, boundaries={"end": lambda x: x[0] == 0})
    model = rd.fem.pde(
        mesh,
        flux=lambda grad_u, k: -k * grad_u,
        fixed={"end": 1},
        sensors=[[0.01], [0.03]],
        time=rd.Time(1, 1500),
        times=[0.001, 0.002, 1],
    )
    problem = make_problem(model, {"k": rd.Uniform(0.5, 0.6)}, model(k=0.55), 0.01)
    np.testing.assert_allclose(
        rd.reduce(problem, snapshots="grid", count=2)(k=0.55), problem.data, atol=1e-4
    )
