"""Equations of second order in time: accuracy, energy, derivatives and reduced models."""

import jax.numpy as jnp
import numpy as np
import pytest
from box_meshes import build_box, compute_rate
from monte_carlo import assert_marginals
from problems import make_problem
from quadrature import integrate_marginals
from scipy.integrate import solve_ivp

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision

TIMES = np.linspace(0.25, 2, 8)


def compute_tension(grad_u, c):
    return -(c**2) * grad_u


def compute_first_mode(position):
    return jnp.sin(jnp.pi * position[0])


def compute_initial_rate(position, a):
    return a * jnp.sin(2 * jnp.pi * position[0])


def build_string(steps=None, cells=20, **changes):
    parts = {
        "flux": compute_tension,
        "inertia": 1,
        "fixed": {("x0", "x1"): 0},
        "initial": compute_first_mode,
        "initial_rate": compute_initial_rate,
        "sensors": [0.3],
        "order": 2,
        "time": rd.Time(2, steps),
        "times": TIMES,
    }
    return rd.fem.pde(build_box(cells), **parts | changes)


def compute_exact_string(c, a):
    second_mode = np.sin(0.6 * np.pi) * np.sin(2 * np.pi * c * TIMES) / (2 * np.pi * c)
    return np.sin(0.3 * np.pi) * np.cos(np.pi * c * TIMES) + a * second_mode


def test_a_string_converges_at_second_order():
    model = build_string()
    errors = [
        model.observing(times=TIMES, time=rd.Time(2, steps))(c=1.1, a=3.0).ravel()
        - compute_exact_string(1.1, 3.0)
        for steps in (100, 200)
    ]
    assert compute_rate(*errors) == pytest.approx(2, abs=0.05)
    assert np.abs(errors[1]).max() < 2e-3


def test_a_resolved_wave_keeps_its_energy():
    period_count, steps = 50, 40
    time = rd.Time(2 * period_count, steps * period_count, breaks=[30.5])
    model = build_string(time=time, initial=0, initial_rate=compute_first_mode, times=[1])
    times = np.linspace(0, time.end, steps * period_count + 1)
    u = model.states(times, c=1.0)
    # The trapezoidal rule conserves |Δu / h|² + ω² |mean u|² over each step.
    rates, means = np.diff(u, axis=0) / times[1], (u[1:] + u[:-1]) / 2
    energies = sum(((v @ model.mass) * v).sum(axis=1) for v in (rates, np.pi * means))
    assert energies[0] == pytest.approx(0.5, rel=0.01)
    np.testing.assert_allclose(energies[2:-2:50], energies[2], rtol=2e-3)


@pytest.mark.slow
def test_a_driven_rod_radiates_through_an_absorbing_end():
    times, errors = np.linspace(0.3, 2, 18), []
    exact = np.column_stack([1 - np.cos(4 * (times - 0.25)), -8 * np.sin(4 * times)])
    for steps in (200, 400):
        model = build_string(
            steps,
            cells=200,
            fixed={"x0": lambda t: 1 - jnp.cos(4 * t)},
            inflow={"x1": lambda u_t, c: -c * u_t},
            initial=None,
            initial_rate=None,
            sensors=[(0.5,), rd.fem.Outflow("x0")],
            times=times,
        )
        errors.append(model(c=2.0) - exact)
    assert np.abs(errors[1]).max(axis=0) == pytest.approx([0, 0], abs=0.01)
    assert min(compute_rate(*pair) for pair in np.moveaxis(errors, 2, 0)) > 1.4


def build_damped_string(is_linear, initial, steps=30):
    def compute_inertia(u_tt, rho):
        return rho * u_tt

    def compute_damping(u_t, b):
        return b * u_t if is_linear else b * (u_t + u_t**3)

    return build_string(
        time=rd.Time(2, steps, breaks=[0.7]),
        flux=lambda grad_u, grad_u_t, c: -c * grad_u - 0.01 * grad_u_t,
        inertia=compute_inertia,
        storage=compute_damping,
        source=lambda t, a: a * (t < 0.7),
        initial=initial,
        fields={"rho": "vertices"},
        cells=7,
    )


@pytest.mark.slow_cases("False-steady", "True-steady", "False-<lambda>")
@pytest.mark.parametrize("initial", ["steady", lambda position, b: b * position[0] ** 2])
@pytest.mark.parametrize("is_linear", [True, False])
def test_the_tangent_and_the_adjoint_are_exact(is_linear, initial, monkeypatch):
    monkeypatch.setattr("retrodict.models.pde.unsteady.evolution.MAX_STORED_STATE_ELEMENTS", 1)
    model, rng = build_damped_string(is_linear, initial), np.random.default_rng(0)
    parameters = {"c": 1.0, "rho": 1 + rng.random(8), "b": 0.3, "a": 0.8}
    layout = Layout.from_values(parameters)
    evolution, x = model.get_equations(layout), layout.pack(parameters, "x")
    direction, weights = rng.standard_normal(len(x)), rng.standard_normal(len(TIMES))
    with use_double_precision():
        linearisation = evolution.linearise_model(x)
        tangent = linearisation.apply_jacobian(direction)
        gradient = linearisation.apply_adjoint(weights)
        high, low = (evolution.solve_outputs(x + step * direction) for step in (1e-4, -1e-4))
    np.testing.assert_allclose(tangent, (high - low) / 2e-4, atol=1e-5)
    assert gradient @ direction == pytest.approx(weights @ tangent, rel=1e-9)


@pytest.mark.slow
def test_a_vibrating_solid_is_coupled_to_an_unknown_of_first_order():
    model = rd.fem.pde(
        build_box(1, 1),
        unknowns={"u": "vector", "q": "scalar"},
        flux={"u": lambda grad_u: -grad_u, "q": lambda grad_q: -grad_q},
        inertia={"u": 2},
        source={"u": lambda u, q, k: q - k * u, "q": lambda u_t, q: -u_t[0] - 30 * q},
        initial={"u": (1, 0), "q": 1},
        initial_rate={"u": (0, lambda k: k)},
        sensors=[rd.fem.Average(unknown="u"), rd.fem.Average(unknown="q")],
        time=rd.Time(2, 400),
        times=TIMES,
    )

    def compute_slopes(_, y):
        return [*y[3:], -y[3] - 30 * y[2], *(y[2] - 5 * y[:2]) / 2]

    exact = solve_ivp(compute_slopes, (0, 2), [1, 0, 1, 0, 5], t_eval=TIMES, rtol=1e-9).y[:3]
    np.testing.assert_allclose(model(k=5.0), exact.T, atol=3e-4)


def test_only_an_unresolved_wave_is_refused():
    model = build_string(
        400,
        order=1,
        initial=None,
        initial_rate=None,
        points=rd.fem.PointSource(0.5, lambda t: jnp.sin(20 * t) * jnp.exp(-9 * (t - 1) ** 2)),
    )
    assert np.isfinite(model(c=1.0)).all()
    with pytest.raises(rd.SolveError, match=r"does not resolve the waves of 'u' at c=0\.4"):
        model(c=0.4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inertia": None}, "initial_rate= is for a model of second order"),
        ({"inertia": lambda u_t: u_t}, r"must ask for an acceleration.*density \* u_tt"),
        ({"inertia": [1, 2]}, "inertia must be one number"),
        ({"time": None, "times": None}, "inertia= and initial_rate= are for a model in time"),
        ({"initial_rate": np.ones(3)}, r"initial_rate has shape \(3,\)"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(rd.InputError, match=message):
        build_string(**changes)


def build_string_problem(model):
    prior = {"c": rd.LogNormal(1, 0.05), "a": rd.Normal(3, 0.5)}
    noise = 0.01 * np.random.default_rng(0).standard_normal(len(TIMES))
    return make_problem(model, prior, compute_exact_string(1.04, 3.2) + noise, 0.01)


@pytest.mark.slow
def test_a_wave_speed_on_default_steps_matches_quadrature(tmp_path):
    problem = build_string_problem(build_string())
    result = rd.invert(problem, seed=0, out=tmp_path)
    ranges = {"c": (1.03, 1.05), "a": (2.9, 3.5)}
    assert result.trusted
    assert any("steps" in note and "refined" in note for note in result.summary["notes"])
    assert_marginals(result, integrate_marginals(compute_exact_string, problem, ranges, 200), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("is_linear", [True, False])
def test_a_saved_reduced_model_is_accurate_and_differentiable(is_linear, tmp_path):
    def compute_inertia(u_tt, u, c):
        return c * u_tt * (1 if is_linear else 1 + 0.1 * u**2)

    time = rd.Time(100, 4000) if is_linear else rd.Time(4, 100)
    model = build_string(inertia=compute_inertia, time=time, times=TIMES * time.end / 2, cells=6)
    reduced = rd.reduce(build_string_problem(model), snapshots="grid", count=2, seed=0)
    reduced.save(tmp_path / "string.npz")
    functions = [compute_tension, compute_inertia, compute_initial_rate]
    loaded = rd.load(tmp_path / "string.npz", physics=functions)
    np.testing.assert_allclose(loaded(c=1.02, a=2.8), model(c=1.02, a=2.8), atol=1e-3)
    assert rd.check_derivatives(build_string_problem(loaded), seed=0).passed


def test_matrices_give_a_damped_oscillator():
    one = np.eye(1)
    model = rd.from_matrices(
        ("k", one),
        inertia=("m", one),
        damping=0.8 * one,
        initial=[1.0],
        initial_rate=("v", [1.0]),
        outputs=one,
        time=rd.Time(2, 400),
        times=TIMES,
    )
    omega = np.sqrt(9 - 0.2**2)
    exact = np.exp(-0.2 * TIMES) * (np.cos(omega * TIMES) + 2.2 / omega * np.sin(omega * TIMES))
    np.testing.assert_allclose(model(k=18.0, m=2.0, v=2.0).ravel(), exact, atol=2e-4)
    with pytest.raises(rd.InputError, match="takes damping= in place of mass="):
        rd.from_matrices(("k", one), inertia=one, mass=one, outputs=one, time=rd.Time(1), times=1)
