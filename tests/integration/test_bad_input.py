"""Each mistake is refused before sampling, with a message that names the item."""

import dataclasses
import re
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from monte_carlo import assert_moments
from problems import make_problem
from scipy import stats

import retrodict as rd

PRIOR = {"x": rd.Normal(0, 1)}
THREE_OUTPUT_MODEL = rd.BlackBox(lambda x: np.full(3, x))


def build_valid_problem():
    return make_problem(THREE_OUTPUT_MODEL, PRIOR, [1, 2, 3], 1)


def with_noise(**noise):
    return rd.Problem(
        model=THREE_OUTPUT_MODEL, prior=PRIOR, data=[1, 2, 3], noise=rd.GaussianNoise(**noise)
    )


INVALID_CALLS = {
    "data has no value": lambda: make_problem(THREE_OUTPUT_MODEL, PRIOR, [np.nan] * 3, 1),
    "data[2] (row 3) is inf": lambda: make_problem(THREE_OUTPUT_MODEL, PRIOR, [1, 2, np.inf], 1),
    "all 3 entries are missing": lambda: make_problem(
        THREE_OUTPUT_MODEL, PRIOR, np.ma.array([1, 2, 3], mask=[1, 1, 1]), 1
    ),
    "data is empty": lambda: make_problem(THREE_OUTPUT_MODEL, PRIOR, [], 1),
    "data must be a real number": lambda: make_problem(THREE_OUTPUT_MODEL, PRIOR, ["a", "b"], 1),
    "regular array": lambda: make_problem(THREE_OUTPUT_MODEL, PRIOR, [[1, 2], [3]], 1),
    "The data are complex, but the model's outputs are real": lambda: rd.invert(
        make_problem(THREE_OUTPUT_MODEL, PRIOR, [1j, 2, 3], 1)
    ),
    "sd[1] (row 2) is 0": lambda: with_noise(sd=0.1 * np.array([2, 0, 5])),
    "sd is -1": lambda: with_noise(sd=-1),
    "sd is nan": lambda: with_noise(sd=np.nan),
    "sd has shape (2,), but the data have shape (3,)": lambda: with_noise(sd=[1, 2]),
    "cov is 2 × 2, but there are 3 data": lambda: with_noise(cov=np.eye(2)),
    "either sd= or cov=": lambda: with_noise(),
    "noise's cov is not symmetric": lambda: rd.GaussianNoise(cov=[[1, 0.8], [0.2, 1]]),
    "cov is not symmetric: [0, 1] is 0.8": lambda: rd.MultivariateNormal(0, [[1, 0.8], [0.2, 1]]),
    "not symmetric: [1, 2]": lambda: rd.MultivariateNormal(
        0, [[1e9, 0, 0], [0, 1e-9, 8e-10], [0, 0, 1e-9]]
    ),
    "eigenvalue -1": lambda: rd.MultivariateNormal([0, 0], [[1, 2], [2, 1]]),
    "mean has shape (3,), but its cov is 2 × 2": lambda: rd.MultivariateNormal(
        [0, 0, 0], np.eye(2)
    ),
    "empty range: low is 2": lambda: rd.Uniform(2, 2),
    "empty range: low[1] is 5": lambda: rd.LogUniform([1, 5], 3),
    "LogUniform's low is 0": lambda: rd.LogUniform(0, 1),
    "Uniform's high is inf": lambda: rd.Uniform(0, np.inf),
    "Normal's sd is 0": lambda: rd.Normal(0, 0),
    "LogNormal's median is -1": lambda: rd.LogNormal(-1, 1),
    "mean has shape (2,) and sd has shape (3,)": lambda: rd.Normal([0, 0], [1, 1, 1]),
    "no parameter 'X': it takes 'x'. Did you mean 'x'?": lambda: make_problem(
        THREE_OUTPUT_MODEL, {"X": PRIOR["x"]}, [1], 1
    ),
    "needs 'y'": lambda: make_problem(rd.Differentiable(lambda x, y: x), PRIOR, [1], 1),
    "The prior of 'x' is (0, 1)": lambda: make_problem(THREE_OUTPUT_MODEL, {"x": (0, 1)}, [1], 1),
    "Rename the parameter 'draw'": lambda: make_problem(
        THREE_OUTPUT_MODEL, {"draw": PRIOR["x"]}, [1], 1
    ),
    "Wrap a Python function in rd.BlackBox": lambda: make_problem(lambda x: x, PRIOR, [1], 1),
    "limit is 1,000,000": lambda: make_problem(
        THREE_OUTPUT_MODEL, {"x": rd.Normal(np.zeros(10**6 + 1), 1)}, [1], 1
    ),
    "returns 3 values, of shape (3,), but there are 2 data": lambda: rd.invert(
        make_problem(THREE_OUTPUT_MODEL, PRIOR, [1, 2], 1)
    ),
    "returns 1 values, of shape (), but there are 2": lambda: rd.invert(
        make_problem(rd.Differentiable(lambda x: x), PRIOR, [1, 2], 1)
    ),
    "of shape (3, 2), but": lambda: rd.invert(
        make_problem(rd.BlackBox(lambda x: np.full((3, 2), x)), PRIOR, np.ones((2, 3)), 1)
    ),
    "return statement": lambda: rd.invert(make_problem(rd.BlackBox(lambda x: None), PRIOR, [1], 1)),
    "identical": lambda: rd.invert(make_problem(rd.BlackBox(lambda x: 1.0), PRIOR, [1], 1)),
    "outputs are identical": lambda: rd.invert(
        make_problem(rd.Differentiable(lambda x: 0 * x), PRIOR, [1], 1)
    ),
    "rd.BlackBox instead": lambda: rd.invert(
        make_problem(rd.Differentiable(lambda x: np.exp(x)), PRIOR, [1], 1)
    ),
    "Did you mean 'nuts'?": lambda: rd.invert(build_valid_problem(), method="NUTS"),
    "needs derivatives": lambda: rd.invert(build_valid_problem(), method="nuts"),
    "needs a cheap approximation": lambda: rd.invert(
        build_valid_problem(), method="delayed-acceptance", reduced=False
    ),
    "is for a black box": lambda: rd.invert(
        build_valid_problem(), method="emulator", reduced=False
    ),
    "widths names 'y'": lambda: rd.invert(build_valid_problem(), method=rd.UniformBox({"y": 1})),
    "ess must be from 1": lambda: rd.invert(build_valid_problem(), ess=0),
    "seed must be at least 0": lambda: rd.invert(build_valid_problem(), seed=-1),
    "workers must be a whole number": lambda: rd.invert(build_valid_problem(), workers=1.5),
    "max_seconds is 0": lambda: rd.invert(build_valid_problem(), max_seconds=0),
    "start names 'y'": lambda: rd.invert(build_valid_problem(), start={"y": 0}),
    "start has x=2, outside": lambda: rd.invert(
        make_problem(THREE_OUTPUT_MODEL, {"x": rd.Uniform(0, 1)}, [1, 2, 3], 1), start={"x": 2}
    ),
    "must be an rd.Problem": lambda: rd.invert(THREE_OUTPUT_MODEL),
    "Only a model in residual form": lambda: rd.reduce(build_valid_problem()),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_mistake_is_named(message):
    with pytest.raises(rd.InputError, match=re.escape(message)):
        INVALID_CALLS[message]()


def test_errors_share_a_base():
    assert issubclass(rd.InputError, ValueError)
    for error in (rd.InputError, rd.ModelError, rd.SolveError, rd.NotConverged):
        assert issubclass(error, rd.RetrodictError)


def test_a_problem_is_frozen():
    data = np.array([1.0, 2.0, 3.0])
    problem = make_problem(THREE_OUTPUT_MODEL, PRIOR, data, 1)
    data[0] = 9
    assert problem.data[0] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.data = data
    with pytest.raises(TypeError):
        problem.prior["y"] = PRIOR["x"]


def test_an_exception_is_a_rejection():
    calls = []

    def raise_above_one(x):
        calls.append(x)
        if x > 1:
            raise ArithmeticError("too hot")
        return x

    result = rd.invert(make_problem(rd.BlackBox(raise_above_one), PRIOR, [0], 1e6), seed=0)
    exact = stats.truncnorm(-np.inf, 1)
    assert_moments(result.posterior["x"], exact.mean(), exact.var())
    failed = [x for x in calls if x > 1]
    assert (result.summary["full_solves"], result.summary["failed_solves"]) == (
        len(calls),
        len(failed),
    )
    assert f"x={failed[0]:.6g}: ArithmeticError: too hot" in result.summary["warnings"][0]


@pytest.mark.parametrize(
    "failure", [lambda: np.zeros(2), lambda: None, lambda: sys.exit("diverged")]
)
def test_other_ways_to_fail_in_a_region(failure):
    """An ODE solver that stops early returns too few values, and a script may call exit."""
    model = rd.BlackBox(lambda x: failure() if x > 1 else np.full(3, x))
    result = rd.invert(make_problem(model, PRIOR, [0, 0, 0], 1e6), seed=0)
    exact = stats.truncnorm(-np.inf, 1)
    assert_moments(result.posterior["x"], exact.mean(), exact.var())


def test_failures_far_away_are_said_to_be():
    model = rd.BlackBox(lambda x: np.nan if x < -1 else np.full(3, x))
    result = rd.invert(make_problem(model, PRIOR, [1, 1, 1], 0.01), seed=0)
    assert "None was near the posterior" in result.summary["warnings"][0]


def test_a_model_that_always_fails_stops_quickly_with_its_own_error():
    calls = []

    def raise_always(x):
        calls.append(x)
        raise FileNotFoundError("no mesh.dat")

    with pytest.raises(rd.ModelError, match=r"FileNotFoundError: no mesh\.dat"):
        rd.invert(make_problem(rd.BlackBox(raise_always), PRIOR, [0], 1))
    assert len(calls) <= 72


@pytest.mark.parametrize(
    ("fn", "message"), [(lambda x: jnp.log(-1 - x * x), "NaN"), (lambda x: {}["k"], "KeyError")]
)
def test_a_jax_function_that_always_fails(fn, message):
    with pytest.raises(rd.ModelError, match=message):
        rd.invert(make_problem(rd.Differentiable(fn), PRIOR, [0], 1))


def test_a_float32_start_of_a_loop_is_explained():
    initial_carry = jnp.ones(1) + jnp.zeros(1)
    model = rd.Differentiable(
        lambda x: lax.scan(lambda y, _: (x * y, y), initial_carry, length=3)[1]
    )
    for call in (lambda: model(x=1.0), lambda: rd.invert(make_problem(model, PRIOR, [1, 1, 1], 1))):
        with pytest.raises(rd.ModelError, match="retrodict runs in float64"):
            call()


def test_start_finds_a_model_that_works_almost_nowhere():
    model = rd.BlackBox(lambda x: x if abs(x - 1.234) < 1e-4 else np.nan)
    result = rd.invert(make_problem(model, PRIOR, [1.234], 1e-5), seed=0, start={"x": 1.23405})
    assert_moments(result.posterior["x"], 1.234, 1e-10)


def test_a_random_model_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(rd.InputError, match="different outputs twice"):
        rd.invert(
            make_problem(rd.BlackBox(lambda x: x + rng.normal(size=5)), PRIOR, np.zeros(5), 1),
            seed=0,
        )


def test_a_model_may_reuse_its_buffer_and_change_its_argument():
    buffer = np.empty(2)

    def overwrite_buffers(x):
        buffer[:] = x
        x *= 0
        return buffer

    result = rd.invert(
        make_problem(rd.BlackBox(overwrite_buffers), {"x": rd.Normal([3, 3], 1)}, [5, 5], 1), seed=0
    )
    assert_moments(result.posterior["x"][..., 1], 4, 0.5)


def compute_jacobian(x):
    return np.array([[2 * x[0], 0], [x[1], x[0]]])


@pytest.mark.parametrize(
    ("derivatives", "wrong"),
    [
        ({"adjoint": lambda s, x: compute_jacobian(x) @ s}, "adjoint is wrong"),
        ({"jacobian": lambda x: compute_jacobian(x).T}, "jacobian is wrong"),
        (
            {"jacobian": lambda x: compute_jacobian(x) * [1, 1.02]},
            r"jacobian is wrong for 'x\[1\]'",
        ),
        ({"jacobian": lambda x: np.ones(3)}, r"jacobian has shape \(3,\)"),
        (
            {
                "adjoint": lambda s, x: compute_jacobian(x).T @ s,
                "jacobian": lambda x: {"x": compute_jacobian(x)},
            },
            None,
        ),
    ],
)
def test_derivatives_are_checked(derivatives, wrong):
    model = rd.BlackBox(lambda x: [x[0] ** 2, x[0] * x[1]], **derivatives)
    problem = make_problem(model, {"x": rd.Normal([1, 2], 0.3)}, [1, 2], 0.1)
    if wrong is None:
        draws = rd.invert(problem, seed=0).posterior["x"]
        a, b = grid = np.array(np.meshgrid(np.linspace(0.6, 1.4, 101), np.linspace(1.2, 2.8, 101)))
        misfit = ((a**2 - 1) ** 2 + (a * b - 2) ** 2) / (2 * 0.1**2)
        weights = np.exp(-misfit - ((a - 1) ** 2 + (b - 2) ** 2) / (2 * 0.3**2))
        for index, values in enumerate(grid):
            mean = np.average(values, weights=weights)
            variance = np.average((values - mean) ** 2, weights=weights)
            assert_moments(draws[..., index], mean, variance)
    else:
        with pytest.raises(rd.InputError, match=wrong):
            rd.invert(problem, seed=0)
