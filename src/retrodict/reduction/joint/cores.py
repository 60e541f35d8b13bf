"""The cores of a joint model, from the coordinates v to the coefficients a of the state or data.

No array here has the size of the mesh or of the data. Each core is differentiable in forward and
reverse mode, and returns NaN where it has no solution.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, lu_factor, lu_solve

from retrodict.models.pde.physics import Physics
from retrodict.numerics.arrays import Array
from retrodict.numerics.broyden import solve_broyden
from retrodict.numerics.newton import compute_feasible_step, solve_newton
from retrodict.reduction.joint.parameters import Decoder

OUTPUT_TOLERANCE = 0.02  # the output change, in noise units, at which a sampler's iteration stops
MIN_FLOAT32_TOLERANCE = 1e-5  # relative; single precision reaches it with a margin


class Core(Protocol):
    """A pytree of the arrays of a joint model's equations. Its functions are passed separately."""

    @property
    def decoder(self) -> Decoder:
        """The map from v to the entries of x that the core reads, the shared parameters first."""

    @property
    def mode_count(self) -> int:
        """The number of coefficients."""

    @property
    def point_count(self) -> int:
        """The number of points at which a solve evaluates the physics, or of outputs computed."""

    @property
    def is_iterative(self) -> bool:
        """Whether a solve depends on `tolerance` and `is_robust`."""

    def solve_coefficients(
        self, functions: Sequence[Any], v: Array, tolerance: float, is_robust: bool
    ) -> Array:
        """Return a, shape (modes,), at one `v` to the relative `tolerance`, or NaN."""

    def relax_accuracy(self, output_gain: float) -> tuple["Core", float]:
        """Return the fastest core and tolerance whose error in the data is `OUTPUT_TOLERANCE`.

        `output_gain` bounds the change of the whitened data per unit change of a.
        """

    def probe_function(self, function: Any, k: int, x: Array, probe_index: int) -> Array:
        """Return the values of `function` as the core's function `k`, at the decoded values `x`.

        `probe_index` selects one of a fixed sequence of states.
        """


class SamplePoints(NamedTuple):
    """A term's inputs at a few of its points."""

    centre: Array  # (state inputs, points)
    entries: Array  # (fields, points, neighbours): indices into the decoded values
    weights: Array  # (fields, points, neighbours): their interpolation weights
    constants: Array  # (constants, points)

    def compute_fixed_inputs(self, x: Array) -> Array:
        """Return the inputs that do not depend on the state, from the decoded values `x`."""
        return jnp.concatenate([(x[self.entries] * self.weights).sum(axis=-1), self.constants])

    def evaluate_physics(self, function: Physics, state: Array, x: Array) -> Array:
        """Return `function` at the state inputs `state` and the decoded values `x`."""
        w = jnp.concatenate([state, self.compute_fixed_inputs(x)])
        return function.compute_values(w, x[: function.layout.size])


class CubatureRule(NamedTuple):
    """One term under cubature. The weights are part of `test`."""

    points: SamplePoints
    state: Array  # (modes, state inputs × points)
    test: Array  # (components × points, modes)
    centre_values: Array  # (components, points): the physics at the centre
    bounds: Array  # (2, state inputs, 1)

    def compute_input_changes(self, a: Array) -> Array:
        """Return the change of the state inputs from the centre, for the coefficients `a`."""
        return _multiply_vector(a, self.state).reshape(self.points.centre.shape)


def _multiply_vector(vector: Array, matrix: Array) -> Array:
    """Return vector @ matrix in float64, computed in the precision of `matrix`.

    Reading the matrix dominates the time.
    """
    return (vector.astype(matrix.dtype) @ matrix).astype(float)


class Cubature(NamedTuple):
    """The equations 0 = offset + a linear + (v − centre) drift + Σ (f − centre_values) test.

    The equations are scaled so that their Jacobian at the centre is the identity.
    """

    decoder: Decoder  # the shared parameters come first
    centre: Array
    offset: Array
    linear: Array
    drift: Array
    predictor: Array  # da/dv at the centre
    coefficient_norm: Array  # the root mean square of |a| over the snapshots
    terms: tuple[CubatureRule, ...]

    @property
    def mode_count(self) -> int:
        return len(self.offset)

    @property
    def point_count(self) -> int:
        return sum(term.points.constants.shape[1] for term in self.terms)

    @property
    def is_iterative(self) -> bool:
        return True

    def solve_coefficients(
        self, functions: Sequence[Physics], v: Array, tolerance: float, is_robust: bool
    ) -> Array:
        """Return a at `v` by Broyden's method. With `is_robust`, damped Newton is the fallback."""
        x = self.decoder(v)
        fixed_inputs = [term.points.compute_fixed_inputs(x) for term in self.terms]
        constant = self.offset + (v - self.centre) @ self.drift

        def compute_residual(a: Array) -> Array:
            """Return the scaled residual at `a`."""
            total = constant + _multiply_vector(a, self.linear)
            for function, term, term_inputs in zip(
                functions, self.terms, fixed_inputs, strict=True
            ):
                w = jnp.concatenate(
                    [term.points.centre + term.compute_input_changes(a), term_inputs]
                )
                f = function.compute_values(w, x[: function.layout.size]) - term.centre_values
                total += _multiply_vector(f.ravel(), term.test)
            return total

        def find_root(f: Callable[[Array], Array], guess: Array) -> Array:
            """Return a root of `f` from `guess` that satisfies the bounds, or NaN."""
            a = solve_broyden(f, guess, tolerance * self.coefficient_norm)
            a = jnp.where(_compute_max_step(self.terms, 0 * a, 0.9 * a) < 1, jnp.nan, a)
            if not is_robust:
                return a
            system = _CubatureSystem(self, f)
            return _replace_nonfinite(a, lambda: system.find_root(tolerance))

        def solve_linear(f: Callable[[Array], Array], b: Array) -> Array:
            """Return the solution of the linear equations f(a) = b."""
            a = solve_broyden(lambda a: f(a) - b, b, tolerance * jnp.linalg.norm(b))
            return (
                _replace_nonfinite(a, lambda: jnp.linalg.solve(jax.jacfwd(f)(b), b))
                if is_robust
                else a
            )

        return jax.lax.custom_root(
            compute_residual,
            (v - self.centre) @ self.predictor - self.offset,
            find_root,
            lambda f, b: jax.lax.custom_linear_solve(f, b, solve_linear, solve_linear),
        )

    def relax_accuracy(self, output_gain: float) -> tuple[Core, float]:
        gain = output_gain * self.coefficient_norm
        tolerance = float(np.clip(OUTPUT_TOLERANCE / gain, 1e-10, 1e-3))
        return self.to_single_precision() if tolerance >= MIN_FLOAT32_TOLERANCE else self, tolerance

    def probe_function(self, function: Physics, k: int, x: Array, probe_index: int) -> Array:
        points = self.terms[k].points
        return points.evaluate_physics(function, points.centre * (1 - probe_index / 50), x)

    def to_single_precision(self) -> "Cubature":
        """Return this core with its large matrices in float32, at an error of about 1e-6."""
        terms = tuple(
            t._replace(state=t.state.astype(np.float32), test=t.test.astype(np.float32))
            for t in self.terms
        )
        return self._replace(linear=self.linear.astype(np.float32), terms=terms)


def _replace_nonfinite(a: Array, compute_fallback: Callable[[], Array]) -> Array:
    """Return `a` if it is finite, and `compute_fallback()` otherwise."""
    return jax.lax.cond(jnp.isfinite(a.sum()), lambda: a, compute_fallback)


def _compute_max_step(terms: Sequence[CubatureRule], a: Array, da: Array) -> Array:
    """Return the fraction of `da`, at most 1, that keeps all `terms` within their bounds."""
    steps = [
        compute_feasible_step(
            t.points.centre + t.compute_input_changes(a),
            t.compute_input_changes(da),
            t.bounds[0],
            t.bounds[1],
        )
        for t in terms
        if t.bounds.size
    ]
    return jnp.min(jnp.array([1.0, *steps]))


@dataclass(frozen=True)
class _CubatureSystem:
    """The residual `function` of a cubature core, as a Newton `System`."""

    core: Cubature
    function: Callable[[Array], Array]

    def find_root(self, tolerance: float) -> Array:
        """Return the root by damped Newton from zero, or NaN."""
        a, is_converged = solve_newton(self, jnp.zeros(len(self.core.offset)), tolerance)
        return jnp.where(is_converged, a, jnp.nan)

    def compute_residual(self, u: Array) -> Array:
        return self.function(u)

    def factorise_jacobian(self, u: Array) -> Callable[[Array], Array]:
        factors = lu_factor(jax.jacfwd(self.function)(u))
        return lambda rhs: lu_solve(factors, rhs)

    def compute_max_step(self, u: Array, du: Array) -> Array:
        return _compute_max_step(self.core.terms, u, du)

    def compute_weights(self, u: Array, du: Array) -> Array:
        return np.sqrt(len(u)) / jnp.maximum(self.core.coefficient_norm, jnp.linalg.norm(u + du))


class CoefficientSample(NamedTuple):
    """One term's coefficients at a few points: its value and derivatives at the zero state."""

    points: SamplePoints
    indices: Array  # into (components, 1 + state inputs, points), flattened


class Interpolation(NamedTuple):
    """Equations that are linear in the state: [b, A] = Σ coefficient × tensor, and A a + b = 0.

    With several right-hand sides, a and b have a column for each.
    """

    decoder: Decoder
    tensors: Array  # (1 + coefficients, modes, right-hand sides + modes)
    definite_flag: Array  # has size 1 if the operator is positive definite, and 0 otherwise
    terms: tuple[CoefficientSample, ...]

    @property
    def mode_count(self) -> int:
        return self.tensors.shape[1]

    @property
    def point_count(self) -> int:
        return sum(term.points.constants.shape[1] for term in self.terms)

    @property
    def is_iterative(self) -> bool:
        return False

    def solve_coefficients(
        self, functions: Sequence[Physics], v: Array, tolerance: float, is_robust: bool
    ) -> Array:
        """Return a at `v` by a direct solve, which ignores `tolerance` and `is_robust`."""
        x, coefficients = self.decoder(v), [jnp.ones(1)]
        for function, (points, indices) in zip(functions, self.terms, strict=True):
            both = function.compute_values_and_derivatives(
                jnp.concatenate([points.centre, points.compute_fixed_inputs(x)]),
                x[: function.layout.size],
            )
            coefficients.append(both[:, : 1 + len(points.centre)].ravel()[indices])
        system = jnp.tensordot(jnp.concatenate(coefficients), self.tensors, 1)
        matrix, load = system[:, -len(system) :], -system[:, : -len(system)]
        load = load[:, 0] if load.shape[1] == 1 else load
        if not self.definite_flag.size:
            return jnp.linalg.solve(matrix, load)
        # An interpolated coefficient can be negative. Cholesky then gives NaN, not a wrong value.
        factor = jnp.linalg.cholesky(jax.lax.stop_gradient(matrix))
        return jax.lax.custom_linear_solve(
            lambda a: matrix @ a, load, lambda _, b: cho_solve((factor, True), b), symmetric=True
        )

    def relax_accuracy(self, output_gain: float) -> tuple[Core, float]:
        return self, 0.0

    def probe_function(self, function: Physics, k: int, x: Array, probe_index: int) -> Array:
        points = self.terms[k].points
        state = points.centre * (1 - probe_index / 50) + probe_index  # the centre is zero
        return points.evaluate_physics(function, state, x)


class Selection(NamedTuple):
    """The outputs of a function at `indices`, minus their `mean`.

    Its one pointwise function computes only those outputs.
    """

    decoder: Decoder
    indices: Array
    mean: Array

    @property
    def mode_count(self) -> int:
        return len(self.indices)

    @property
    def point_count(self) -> int:
        return len(self.indices)

    @property
    def is_iterative(self) -> bool:
        return False

    def solve_coefficients(
        self, functions: Sequence[Any], v: Array, tolerance: float, is_robust: bool
    ) -> Array:
        """Return the centred outputs at `v`. `tolerance` and `is_robust` are ignored."""
        return functions[0].function(self.decoder(v)) - self.mean

    def relax_accuracy(self, output_gain: float) -> tuple[Core, float]:
        return self, 0.0

    def probe_function(self, function: Any, k: int, x: Array, probe_index: int) -> Array:
        return function.function(x)
