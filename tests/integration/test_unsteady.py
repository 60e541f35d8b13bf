"""Equations in time: orders against manufactured solutions, and derivatives against differences."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from problems import make_problem
from skfem.models import laplace
from transient_rod import SENSOR_POSITIONS, TIMES, build_line_basis

import retrodict as rd
from retrodict.models.pde.unsteady import evolution


def compute_exact_solution(x, t, xp=np):
    return xp.exp(-t) * xp.cos(3 * x) + x * xp.sin(2 * t)


def build_manufactured_model(basis, time, cube):
    """Return a model of (2 + cube u²) u_t − k u″ + cube u³ = source, exact for k = 1."""

    def compute_balance(u, u_t, position, t):
        x = position[0]
        solution, rate = (
            compute_exact_solution(x, t, jnp),
            -jnp.exp(-t) * jnp.cos(3 * x) + 2 * x * jnp.cos(2 * t),
        )
        source = 2 * rate + 9 * jnp.exp(-t) * jnp.cos(3 * x)
        return (
            2 * u_t - source + (u**2 * u_t + u**3 - solution**2 * rate - solution**3 if cube else 0)
        )

    return rd.fem.model(
        basis,
        terms=[
            rd.fem.Integral(compute_balance),
            rd.fem.Integral(lambda grad_u, k: k * grad_u, test=lambda v, _: v.grad),
        ],
        fixed=[
            rd.fem.Fixed(
                basis.get_dofs().all(),
                lambda position, t: compute_exact_solution(position[0], t, jnp),
            )
        ],
        initial=lambda position: compute_exact_solution(position[0], 0, jnp),
        outputs=rd.fem.sensors(basis, SENSOR_POSITIONS),
        time=time,
        times=TIMES,
    )


def estimate_order(models):
    errors = [
        np.abs(
            model(k=1.0) - compute_exact_solution(np.array(SENSOR_POSITIONS), TIMES[:, None])
        ).max()
        for model in models
    ]
    return np.log(errors[0] / errors[1]) / np.log(4)


@pytest.mark.parametrize("cube", [False, True])
def test_second_order_in_time(cube):
    basis = build_line_basis(64, skfem.ElementLineP2)
    models = [build_manufactured_model(basis, rd.Time(1, steps), cube) for steps in (30, 120)]
    assert 1.85 < estimate_order(models) < 2.2
    assert all(models[0]._bind_parameters({"k": 1})[0].affine_mask) != cube


@pytest.mark.parametrize(
    "time",
    [lambda n: rd.Time(1, n, first=0.2 / n), lambda n: rd.Time(1, np.linspace(0, 1, n + 1) ** 1.5)],
    ids=["doubling", "given"],
)
def test_second_order_with_unequal_steps(time):
    basis = build_line_basis(64, skfem.ElementLineP2)
    assert (
        1.8
        < estimate_order([build_manufactured_model(basis, time(n), False) for n in (30, 120)])
        < 2.3
    )


@pytest.mark.parametrize(
    ("element", "expected"), [(skfem.ElementLineP1, 2), (skfem.ElementLineP2, 3)]
)
def test_the_orders_in_space(element, expected):
    x, errors = np.linspace(0, 1, 201), []
    for cells in (4, 16):
        basis = build_line_basis(cells, element)
        model = build_manufactured_model(basis, rd.Time(1, 1500), False)
        errors.append(
            np.abs(
                rd.fem.sensors(basis, x) @ model.state(k=1.0) - compute_exact_solution(x, 1)
            ).max()
        )
    assert abs(np.log(errors[0] / errors[1]) / np.log(4) - expected) < 0.2


def build_tank_model(time, times):
    """Return a model of u_t = −k u + s, where s is 1 until t = 1 and then 0."""
    term = rd.Term(
        lambda u, k, t: k * u - jnp.where(t < 1, 1.0, 0.0), test=[[1]], state={"u": [[1]]}
    )
    return rd.UnsteadyModel(terms=[term], outputs=[[1]], time=time, times=times)


def test_a_break_keeps_the_order_across_a_jump():
    t = np.linspace(0, 3, 3001)
    truth = (1 - np.exp(-2 * np.minimum(t, 1))) / 2 * np.exp(-2 * np.maximum(t - 1, 0))
    errors = [
        np.abs(build_tank_model(rd.Time(3, n, breaks=[1]), t)(k=2)[:, 0] - truth).max()
        for n in (100, 400)
    ]
    assert errors[1] < errors[0] / 13 < 1e-4


def test_a_steady_start_and_other_times():
    term = rd.Term(
        lambda u, k, t: k * u - jnp.where(t < 0, 3.0, 1.0), test=[[1]], state={"u": [[1]]}
    )
    model = rd.UnsteadyModel(
        terms=[term],
        outputs=[[1], [2]],
        initial="steady",
        time=rd.Time(1, 400),
        times=[[0, 1], [0.5]],
    )
    np.testing.assert_allclose(model(k=2), [1.5, 0.5 + np.exp(-2), 1 + 2 * np.exp(-1)], 1e-4)
    extended_model = model.observing([[1]], times=[3], time=rd.Time(3, 600))
    np.testing.assert_allclose(extended_model(k=2), [[0.5 + np.exp(-6)]], 1e-4)
    np.testing.assert_allclose(model.states([0, 1], k=2)[:, 0], model(k=2)[:2])


def build_general_problem(is_nonlinear, steady=False, steps=12, cells=10):
    """Return a problem that has every kind of unknown, and an output function.

    The unknowns enter the flux, storage, source, boundary value and initial state.
    """
    basis = build_line_basis(cells)
    mesh = basis.mesh

    def compute_flux(u, grad_u, m):
        return jnp.exp(m) * grad_u * (1 + u**2 if is_nonlinear else 1)

    def compute_storage(u, u_t, s):
        return s * u_t * (1 + u**2 if is_nonlinear else 1)

    def compute_source(q, f, t):
        return -q * jnp.exp(f * jnp.cos(t))

    model = rd.fem.model(
        basis,
        terms=[
            rd.fem.Integral(compute_flux, test=lambda v, _: v.grad, fields={"m": mesh}),
            rd.fem.Integral(compute_storage),
            rd.fem.Integral(compute_source, fields={"f": np.arange(cells) % 2}),
        ],
        fixed=[rd.fem.Fixed([0], lambda top, t: top * (1 + t))],
        initial="steady" if steady else lambda position, top: top * jnp.cos(position[0]),
        capacity=0.1 * laplace.assemble(basis),
        outputs=rd.fem.sensors(basis, SENSOR_POSITIONS),
        observe=lambda y, s: s * y[1:] ** 2,
        time=rd.Time(1.2, steps, first=0.4 / steps, breaks=[0.6]),
        times=TIMES,
    )
    prior = {
        "m": rd.Normal(np.zeros(cells + 1), 0.3),
        "s": rd.LogNormal(1, 0.3),
        "q": rd.Normal(1, 0.3),
        "f": rd.Normal(np.zeros(2), 0.3),
        "top": rd.Uniform(0.5, 1),
    }
    return make_problem(model, prior, np.ones(9), 0.1)


@pytest.mark.slow_cases(
    "False-False-True", "False-True-False", "True-False-False", "True-True-False", "True-True-True"
)
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize("is_nonlinear", [False, True])
def test_the_adjoint_passes_dot_product_and_taylor_tests(
    is_nonlinear, steady, checkpoints, monkeypatch
):
    monkeypatch.setattr(evolution, "MAX_STORED_STATE_ELEMENTS", 0 if checkpoints else 10**6)
    check = rd.check_derivatives(build_general_problem(is_nonlinear, steady))
    assert check.passed, check
    assert check.dot_product < 1e-8
    assert max(test.error for test in check.tests) < 1e-6
    assert np.nanmax([abs(test.order - 2) for test in check.tests]) < 0.1


def test_sensitivities():
    model, point = (
        build_general_problem(False).model,
        {"m": np.zeros(11), "s": 1.0, "q": 1.0, "f": np.ones(2)},
    )
    upper_outputs, lower_outputs = (model(**point, top=0.7 + step) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(
        model.sensitivities(**point, top=0.7)["top"], (upper_outputs - lower_outputs) / 2e-5, 1e-6
    )


def test_the_adjoints_memory_grows_as_the_root_of_the_steps():
    basis, peak_bytes = build_line_basis(3000), []
    for steps in (100, 1000):
        model = rd.fem.model(
            basis,
            terms=[rd.fem.Integral(lambda grad_u, k: k * grad_u, test=lambda v, _: v.grad)],
            fixed=[rd.fem.Fixed([0], 1.0)],
            outputs=rd.fem.sensors(basis, SENSOR_POSITIONS),
            time=rd.Time(1, steps),
            times=TIMES,
        )
        equations, x = model._bind_parameters({"k": 1.0})
        equations.linearise_model(x).apply_adjoint(np.ones(12))
        tracemalloc.start()
        equations.linearise_model(x).apply_adjoint(np.ones(12))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 4 * peak_bytes[0] < 4 * 8 * 3000 * 1000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: build_tank_model(rd.Time(1), [0.5, 60]),
            "times has 60, outside the span from 0 to 1",
        ),
        (lambda: build_tank_model(1.0, [0.5]), "time must be an rd.Time"),
        (lambda: build_tank_model(rd.Time(1), [[0.5], [1]]), "2 lists, but there are 1 outputs"),
        (lambda: rd.Time(0), "must be after its start"),
        (lambda: rd.Time(1, [0.5, 0.2]), "must increase"),
        (lambda: rd.Time(1, 5, first=1e-9), "cannot grow"),
        (lambda: rd.Time(1, 10**9), "from 1 to 1,000,000"),
        (
            lambda: make_problem(
                build_tank_model(rd.Time(1), TIMES), {"k": rd.Normal(0, 1)}, [1, 2], 1
            ),
            "returns 4",
        ),
        (
            lambda: rd.ResidualModel(
                terms=[rd.Term(lambda r: r, test=[[1]], rates={"r": [[1]]})], outputs=[[1]]
            ),
            "needs a span of time",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(rd.InputError, match=message):
        call()


def test_a_solution_that_blows_up_names_the_time():
    term = rd.Term(lambda u, k: -k * u**2, test=[[1]], state={"u": [[1]]})
    model = rd.UnsteadyModel(terms=[term], outputs=[[1]], initial=[1.0], time=rd.Time(2), times=[2])
    with pytest.raises(rd.SolveError, match=r"step to t = 0\.9\d* and k=1 .*more steps"):
        model(k=1)


def build_heating_model(physics, time, **term_options):
    term = rd.Term(physics, test=np.eye(1), state={"u": np.eye(1)}, **term_options)
    return rd.UnsteadyModel(terms=[term], outputs=np.eye(1), time=time, times=[time.end])


@pytest.mark.parametrize(
    "heating",
    [
        lambda u, q: -jnp.where(u > 1, 2 * q, q),
        lambda u, q: -q - q * (u > 1),
        lambda u, q: -q * (3 + jnp.sign(u - 1)) / 2,
    ],
)
def test_a_switch_on_the_state_is_not_taken_for_linear(heating):
    """u rises at q up to 1, and then at 2 q."""
    assert abs(build_heating_model(heating, rd.Time(2, 201))(q=1.0).item() - 3) < 0.02


def test_the_bounds_of_a_linear_term_hold():
    model = build_heating_model(lambda u, q: u - q, rd.Time(5, 20), bounds={"u": (-1, 1)})
    assert abs(model(q=0.5).item() - 0.5) < 0.01
    with pytest.raises(rd.SolveError):
        model(q=2.0)


def test_an_initial_state_with_a_factor_is_told_the_way():
    def build_decay_model(initial):
        term = rd.Term(lambda u, k: k * u, test=np.eye(2), state={"u": np.eye(2)})
        timing = {"time": rd.Time(1, 50), "times": [1]}
        return rd.UnsteadyModel(terms=[term], outputs=np.eye(2), initial=initial, **timing)

    vector = np.array([1.0, 2])
    with pytest.raises(rd.InputError, match=r"initial takes no factors.*rd\.Term"):
        build_decay_model(("a", vector))
    model = build_decay_model(rd.Term(lambda a: a, test=vector[:, None]))
    np.testing.assert_allclose(model(k=1, a=3)[0], 3 * vector / np.e, 1e-3)
