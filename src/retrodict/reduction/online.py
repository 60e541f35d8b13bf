"""The Newton iterations of a steady reduced model.

About an anchor, write each term as its linearisation S v in the state inputs v, plus a remainder
h. Eliminating the coefficients offline leaves v = v₀ − K h(v, x): Newton's method with the
anchor's Jacobian, at one matrix product a step. Where that does not contract, damped Newton
takes over. Both run to a tolerance, so the outputs depend on x alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import comb
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.pde.physics import Physics
from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import get_backend
from retrodict.numerics.newton import compute_feasible_step, solve_newton
from retrodict.reduction.arrays import MaskedTerm, Projection

TOLERANCE = 1e-9
MAX_STEPS = 40
MAX_MONOMIALS = 36
MAX_CONTRACTION_RATE = 0.7


class Anchors(NamedTuple):
    """The frozen-Jacobian iteration about each anchor.

    Every array has a first axis over the anchors, which the shapes below omit.
    """

    t: Array  # (dim,): its coordinates
    a: Array  # (modes,)
    v: Array  # (inputs, monomials): predicts v from the offset in t
    radius: Array  # beyond this offset, only the linear part of that prediction is used
    derivatives: tuple[Array, ...]  # for each term, S: (components, state inputs, points)
    to_v: Array | None  # (inputs, outputs): K, unless its factors D and `to_a` are smaller
    v0: Array
    to_a: Array  # (modes, outputs): a = a₀ − to_a h
    a0: Array


class OnlineArrays(NamedTuple):
    """All the arrays that a reduced solve reads."""

    projection: Projection
    centres: Array  # (dim, anchors)
    predictors: Array  # (anchors, modes, 1 + dim): a, then da/dt
    frozen: Anchors | None
    input_matrix: Array  # (inputs, modes): D, which takes a change in a to one in v
    weights: Array  # (inputs,): factors that make a change in v relative
    tolerance: Array


def to_anchor_coordinates(projection: Projection, x: Array) -> Array:
    """Return the coordinates t in which anchors are found and extrapolated, for `x` (..., dim)."""
    xp = get_backend(x).xp
    return (
        xp.where(projection.logarithmic_mask, xp.log(xp.maximum(x, 1e-300)), x) / projection.scale
    )


def compute_monomials(offset: Array, max_count: int = MAX_MONOMIALS) -> Array:
    """Return the monomials of the rows of `offset` (dim, count), in order of degree.

    Degrees 0 and 1 are always included, and complete higher degrees up to 7 while the total is at
    most `max_count`.
    """
    dim, degree = len(offset), 1
    while degree < 7 and comb(dim + degree + 1, dim) <= max_count:
        degree += 1
    xp = get_backend(offset).xp
    # Multiplying the last degree's products that begin at or after row i by row i gives the next.
    degrees, starts = [xp.ones_like(offset[:1])], [0] * dim
    for _ in range(degree):
        blocks = [offset[i] * degrees[-1][start:] for i, start in enumerate(starts)]
        starts = list(accumulate(map(len, blocks[:-1]), initial=0))
        degrees.append(xp.concatenate(blocks))
    return xp.concatenate(degrees)


def assemble_inputs(term: MaskedTerm, v: Array, x: Array) -> Array:
    """Return w, shape (inputs, points), from `x` and `v`, shape (state inputs, points)."""
    varying_count = len(v) + len(term.fields)
    fields = term.fields @ x + term.offset[len(v) : varying_count]  # which has any fixed fields
    return get_backend(v).xp.concatenate([v, fields, term.offset[varying_count:]])


def compute_state_inputs(term: MaskedTerm, a: Array) -> Array:
    """Return the state inputs v for the coefficients `a`, shape (state inputs, points)."""
    return term.offset[: len(term.state)] + term.state @ a


@dataclass(frozen=True)
class _ReducedSystem:
    """The reduced equations at one `x`, as a Newton `System`."""

    projection: Projection
    physics: tuple[Physics, ...]
    x: Array

    def _gather_term_inputs(self, a: Array) -> list[tuple[MaskedTerm, Physics, Array]]:
        """Return each term with its function and its inputs w at `a`."""
        pairs = zip(self.projection.terms, self.physics, strict=True)
        return [
            (term, function, assemble_inputs(term, compute_state_inputs(term, a), self.x))
            for term, function in pairs
        ]

    def compute_residual(self, a: Array) -> Array:
        terms = (
            jnp.tensordot(term.test, function.compute_values(w, self.x))
            for term, function, w in self._gather_term_inputs(a)
        )
        return sum(terms, self.projection.source + self.projection.linear @ a)

    def factorise_jacobian(self, a: Array) -> Callable[[Array], Array]:
        terms = (
            term.compute_jacobian(function.compute_derivatives(w, self.x)[:, : len(term.state)])
            for term, function, w in self._gather_term_inputs(a)
            if len(term.state)
        )
        return partial(
            jax.scipy.linalg.lu_solve,
            jax.scipy.linalg.lu_factor(sum(terms, self.projection.linear)),
        )

    def compute_max_step(self, a: Array, da: Array) -> Array:
        steps = [
            compute_feasible_step(compute_state_inputs(t, a), t.state @ da, t.lower, t.upper)
            for t in self.projection.terms
        ]
        return jnp.min(jnp.array(steps))

    def compute_weights(self, a: Array, da: Array) -> Array:
        return self.projection.weights * np.sqrt(len(a))


@dataclass(frozen=True)
class AnchoredNewton:
    """The traceable solves of any reduced model with these pointwise functions."""

    physics: tuple[Physics, ...]

    def find_nearest_anchor(self, online: OnlineArrays, x: Array) -> Array:
        """Return the index of the anchor nearest to `x`."""
        t = to_anchor_coordinates(online.projection, x)
        distances = ((online.centres - t[:, None]) ** 2).sum(axis=0)
        # Two plain reductions vectorise, and argmin does not.
        return jnp.where(distances == distances.min(), jnp.arange(len(distances)), 0).max()

    def solve_frozen(self, online: OnlineArrays, index: Array, x: Array) -> Array:
        """Return a at each column of `x` (dim, lanes), by iteration about the anchor `index`.

        A column is NaN if the iteration does not converge, or if it ends outside the bounds.
        """
        projection, lane_count = online.projection, x.shape[1]
        anchor: Anchors = jax.tree.map(lambda array: array[index], online.frozen)
        input_ends = np.cumsum([term.state[..., 0].size for term in projection.terms])

        def split_inputs(v: Array) -> list[Array]:
            """Return `v` split by term, each with shape (state inputs, points, lanes)."""
            pairs = zip(jnp.split(v, input_ends[:-1]), projection.terms, strict=True)
            return [block.reshape(*term.state.shape[:2], lane_count) for block, term in pairs]

        def compute_remainder(v: Array) -> Array:
            """Return h = f(v) − S v for all terms, shape (outputs, lanes)."""
            remainders = []
            for term, function, derivatives, term_inputs in zip(
                projection.terms, self.physics, anchor.derivatives, split_inputs(v), strict=True
            ):
                evaluate = jax.vmap(
                    lambda v, x: function.compute_values(assemble_inputs(term, v, x), x),  # noqa: B023
                    -1,
                    -1,
                )
                f = evaluate(term_inputs, x)
                remainders.append(
                    (f - (derivatives[..., None] * term_inputs).sum(axis=1)).reshape(-1, lane_count)
                )
            return jnp.concatenate(remainders)

        def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            """Return the loop state after one iteration."""
            v, _, change, _, count = state
            h = compute_remainder(v)
            correction = (
                online.input_matrix @ (anchor.to_a @ h) if anchor.to_v is None else anchor.to_v @ h
            )
            new_v = anchor.v0[:, None] - correction
            new_change = (jnp.abs(new_v - v) * online.weights[:, None]).sum(axis=0) / max(len(v), 1)
            return new_v, h, new_change, change, count + 1

        def should_continue(state: tuple[Array, ...]) -> Array:
            """Return whether steps remain and some unconverged lane is still contracting."""
            _, _, change, previous_change, count = state
            is_contracting = (count < 3) | (change < MAX_CONTRACTION_RATE * previous_change)
            return ((change > online.tolerance) & is_contracting).any() & (count < MAX_STEPS)

        offset = (to_anchor_coordinates(projection, x.T) - anchor.t).T
        features = compute_monomials(offset, anchor.v.shape[1])
        is_linear = np.arange(len(features))[:, None] <= len(offset)
        v = anchor.v @ jnp.where(
            is_linear | ((offset**2).sum(axis=0) < anchor.radius**2), features, 0
        )
        h = jnp.zeros((anchor.to_a.shape[1], lane_count))
        infinity = jnp.full(lane_count, jnp.inf)
        v, h, change, _, _ = jax.lax.while_loop(
            should_continue, take_step, (v, h, infinity, infinity, 0)
        )
        success_mask = change <= online.tolerance
        for term, term_inputs in zip(projection.terms, split_inputs(v), strict=True):
            success_mask &= (
                (term_inputs >= term.lower[..., None]) & (term_inputs <= term.upper[..., None])
            ).all(axis=(0, 1))
        return jnp.where(success_mask, anchor.a0[:, None] - anchor.to_a @ h, jnp.nan)

    def solve_damped(self, online: OnlineArrays, x: Array) -> Array:
        """Return a at `x` by damped Newton, or NaN.

        The initial guesses are, in turn, the nearest anchor's prediction, the anchor and the mean.
        """
        index = self.find_nearest_anchor(online, x)
        system = _ReducedSystem(online.projection, self.physics, x)
        a, da_dt = online.predictors[index, :, 0], online.predictors[index, :, 1:]
        da = da_dt @ (to_anchor_coordinates(online.projection, x) - online.centres[:, index])
        guesses, mean = jnp.stack([a + da, a, 0 * a]), 0 * a

        def try_guess(state: tuple[Array, ...]) -> tuple[Array, ...]:
            """Return the solution from the next guess, whether it converged, and the next index."""
            guess = guesses[state[2]]
            # A projected state may violate bounds that the mean satisfies.
            guess *= system.compute_max_step(mean, guess)
            return *solve_newton(system, guess, online.tolerance), state[2] + 1

        initial_state = (a, jnp.asarray(False), 0)
        a, is_converged, _ = jax.lax.while_loop(
            lambda s: ~s[1] & (s[2] < len(guesses)), try_guess, initial_state
        )
        return jnp.where(is_converged, a, jnp.nan)

    def solve_coefficients(self, online: OnlineArrays, x: Array) -> Array:
        """Return a at one `x`, by damped Newton if the frozen iteration fails, or NaN."""
        if online.frozen is None:
            return self.solve_damped(online, x)
        a = self.solve_frozen(online, self.find_nearest_anchor(online, x), x[:, None])[:, 0]
        return jax.lax.cond(jnp.isnan(a[0]), lambda: self.solve_damped(online, x), lambda: a)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_differentiably(solver: AnchoredNewton, online: OnlineArrays, x: Array) -> Array:
    """Return a at `x`, with the derivative rule `_compute_tangent`."""
    return solver.solve_coefficients(online, x)


@solve_differentiably.defjvp
def _compute_tangent(
    solver: AnchoredNewton, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    """Return a and its directional derivative in x, by the implicit function theorem."""
    online, x = primals
    a = solver.solve_coefficients(online, x)
    system = partial(_ReducedSystem, online.projection, solver.physics)
    da_dx = -system(x).factorise_jacobian(a)(jax.jacfwd(lambda x: system(x).compute_residual(a))(x))
    return a, da_dx @ tangents[1]
