"""A JAX function restricted to some outputs has the same values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from retrodict.examples.atmosphere import occultation
from retrodict.models.tracing.restriction import restrict_outputs
from retrodict.numerics.backend import use_double_precision

DIM = 6
RNG = np.random.default_rng(0)
T, A, X = np.linspace(-1, 2, 600), RNG.normal(size=(600, DIM)), RNG.uniform(0.5, 1.5, (2, DIM))
GATHER_INDICES = RNG.integers(0, 600, 400)


@pytest.fixture(autouse=True)
def _float64():
    with use_double_precision():
        yield


def compute_wave(x):
    return jnp.sin(A @ x)


@jax.custom_jvp
def round_with_custom_jvp(y):
    return jnp.round(y)


round_with_custom_jvp.defjvp(lambda y, dy: (round_with_custom_jvp(y[0]), jnp.cos(y[0]) * dy[0]))


@jax.custom_jvp
def scale_with_mixing_jvp(y):
    return 2 * y


scale_with_mixing_jvp.defjvp(lambda y, dy: (scale_with_mixing_jvp(y[0]), dy[0][::-1]))


def rearrange_outputs(x):
    y = compute_wave(x).reshape(20, 30).T[::-1, 2:17:2]
    y = jnp.concatenate([jnp.pad(y, 1, constant_values=x[0]), np.ones((32, 2))], axis=1)
    first, second = jnp.split(jnp.tile(y, (2, 1)), 2)
    return jnp.stack([first, jnp.roll(second, 3)])


def compute_masked_log(x):
    positive_mask = T > 0
    return jnp.where(positive_mask, jnp.log(jnp.where(positive_mask, T * x[:, None], 1.0)), 0.0)


def apply_reductions(x):
    y = (A * x).reshape(3, 200, DIM)
    return y.max(axis=(0, 2)) + y.prod(axis=2).sum(axis=0) + y[1].argmin(axis=1)


def contract_batches(x):
    y = compute_wave(x)
    return jnp.einsum("kbi,jbk->ibj", y.reshape(3, 10, 20), jnp.exp(y).reshape(20, 10, 3))


def compute_gravity(x):
    def compute_attraction(station, mass):
        return mass[0] * mass[2] / jnp.linalg.norm(station[:2] - mass[1:]) ** 3

    return jax.vmap(lambda s: jax.vmap(compute_attraction, (None, 0))(s, x.reshape(2, 3)).sum())(A)


def compute_scan(x):
    path = jax.lax.scan(lambda p, step: (jnp.sin(p + step),) * 2, 0.0, x)[1]
    return jnp.exp(-path[:, None] * T)


SHRINKING = {
    "peaks": lambda x: jnp.exp(-((T[:, None] - x[:3]) ** 2) / x[3:]) @ x[:3],
    "layers": lambda x: jnp.tanh(jnp.tanh(A * x) @ A[:DIM]) @ x,
    "moves": rearrange_outputs,
    "gather and scatter": lambda x: compute_wave(x).at[10:40:3].set(x[0])[GATHER_INDICES],
    "stencil": lambda x: jnp.diff(compute_wave(x), 2) / compute_wave(x)[77],
    "guarded": compute_masked_log,
    "reductions": apply_reductions,
    "batched": contract_batches,
    "gravity": compute_gravity,
    "scanned": compute_scan,
    "complex": lambda x: jnp.abs(1 / (x[0] + 1j * jax.checkpoint(compute_wave)(x))),
    "custom": lambda x: (
        round_with_custom_jvp(3 * compute_wave(x)) * jax.nn.softplus(A @ x) + jax.nn.relu(T - x[0])
    ),
}
NON_SHRINKING = {
    "identity": lambda x: x,
    "constant": lambda x: jnp.sin(T),
    "custom that mixes": lambda x: scale_with_mixing_jvp(compute_wave(x)),
    "whole operations": lambda x: (
        jnp.cumsum(compute_wave(x)) + jnp.fft.fft(compute_wave(x)).real / compute_wave(x).std()
    ),
    "moving index": lambda x: compute_wave(x)[(GATHER_INDICES * x[0] / 2).astype(int)],
    "out of bounds": lambda x: (
        compute_wave(x).at[2 * GATHER_INDICES].get(mode="fill", fill_value=7.0)
    ),
    "random": lambda x: x[0] * jax.random.normal(jax.random.key(0), (600,)),
    "side effect": lambda x: (jax.debug.callback(lambda _: None, x), compute_wave(x))[1],
}


def build_restricted_and_full(function, count=12):
    def compute_flat_outputs(x):
        return function(x).ravel()

    size = jax.eval_shape(compute_flat_outputs, X[0]).size
    output_indices = np.random.default_rng(1).integers(-size, size, count)
    return restrict_outputs(
        compute_flat_outputs, DIM, output_indices
    ), lambda x: compute_flat_outputs(x)[output_indices]


def count_intermediate_elements(function, x=X[0]):
    """Return the total number of elements that the equations of `function`'s jaxpr produce."""

    def count_elements(jaxpr):
        inner = sum(map(count_elements, jax.extend.core.subjaxprs(jaxpr)))
        return inner + sum(v.aval.size for eqn in jaxpr.eqns for v in eqn.outvars)

    return count_elements(jax.make_jaxpr(function)(x))


def assert_same(transform, functions):
    options = {"xla_backend_optimization_level": 0}
    run = jax.jit(
        lambda x: [jax.vmap(transform(f))(x) for f in functions], compiler_options=options
    )
    restricted, full = run(X)
    for actual, exact in zip(jax.tree.leaves(restricted), jax.tree.leaves(full), strict=True):
        np.testing.assert_allclose(actual, exact, rtol=1e-10, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("name", [*SHRINKING, *NON_SHRINKING])
def test_values_and_gradients_are_those_of_the_whole(name):
    def with_gradient(function):
        return jax.grad(lambda x: (np.arange(1, 13) @ (y := function(x)), y), has_aux=True)

    restricted, full = build_restricted_and_full((SHRINKING | NON_SHRINKING)[name])
    assert_same(with_gradient, [restricted, full])
    if name in SHRINKING:
        assert count_intermediate_elements(restricted) < count_intermediate_elements(full) / 3


def test_second_derivatives_follow_a_custom_rule():
    assert_same(jax.hessian, build_restricted_and_full(lambda x: round_with_custom_jvp(A @ x) ** 2))


def test_a_custom_rule_that_differentiates_tanh_stays_pointwise():
    function = jax.custom_jvp(jnp.tanh)
    function.defjvp(lambda y, dy: jax.jvp(jnp.tanh, y, dy))
    restricted, full = build_restricted_and_full(lambda x: function(compute_wave(x)))
    assert count_intermediate_elements(restricted) < count_intermediate_elements(full) / 3


def test_a_scatter_that_applies_a_function_is_not_a_move():
    assert_same(
        lambda f: f,
        build_restricted_and_full(lambda x: compute_wave(x).at[np.arange(300)].apply(jnp.square)),
    )


def test_nothing_may_be_chosen():
    assert build_restricted_and_full(compute_wave, count=0)[0](X[0]).shape == (0,)


def test_a_long_chain_with_shared_values_stays_as_long():
    def apply_long_chain(x):
        y = compute_wave(x)
        for _ in range(400):
            y = jax.lax.add(jax.lax.sin(y), jax.lax.neg(y))
        return y

    assert (
        count_intermediate_elements(build_restricted_and_full(apply_long_chain)[0]) < 2 * 1200 * 12
    )


def test_occultation_loses_its_large_arrays():
    problem = occultation()
    layout, output_indices = problem.joint.layout, np.random.default_rng(2).choice(70_800, 250)
    x = problem.joint.transform_latent(np.zeros(layout.size))

    def compute_full_outputs(x):
        return problem.model.fn(**layout.unpack(x)).ravel()

    restricted = restrict_outputs(compute_full_outputs, layout.size, output_indices)
    np.testing.assert_allclose(
        jax.jit(restricted)(x), jax.jit(compute_full_outputs)(x)[output_indices], rtol=1e-10
    )
    assert (
        count_intermediate_elements(restricted, x)
        < count_intermediate_elements(compute_full_outputs, x) / 20
    )
    assert max(c.size for c in jax.make_jaxpr(restricted)(x).consts) <= 50 * 50
