"""The posterior under a jointly reduced model, with the data projected once."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.wrappers.fallback import UnreliableSurrogate
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.compiling import RowLoop
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.joint.model import JointModel
from retrodict.reduction.restricted import RestrictedPosterior

MAX_BLOCK_ELEMENTS = 2**21
MAX_FALLBACK_SOLVES, MAX_FALLBACK_FRACTION = 32, 0.002


def _project_likelihood(
    likelihood: Likelihood, offset: Floats, matrix: Floats
) -> tuple[float, Floats, Floats]:
    """Return c, b and G with half the squared residual of offset + a matrix = c + a·b + a·G a/2.

    `offset` has shape (data,), and `matrix` (modes, data).
    """
    residual, whiten_transposed = likelihood.compute_residuals(offset), likelihood.whiten_transposed
    # In blocks, since a whitened copy of many outputs takes longer to allocate than to use.
    blocks = np.array_split(matrix, -(-matrix.size // MAX_BLOCK_ELEMENTS))
    gram = np.hstack(
        [matrix @ whiten_transposed(likelihood.whiten_errors(block)).T for block in blocks]
    )
    return float(compute_half_square(residual)), matrix @ whiten_transposed(residual), gram


class CompiledMisfit:
    """A problem's misfit as a compiled function of v, evaluated `lane_count` rows at a time."""

    def __init__(self, model: JointModel, likelihood: Likelihood, lane_count: int) -> None:
        self.evaluation_count, self._lane_count = 0, lane_count
        expansion = model.output_map.get_expansion()
        spherical = likelihood.spherical if expansion and likelihood.has_linear_residuals else None
        output_gain: float | None = None
        output_operands: Any = model.output_map
        if expansion and spherical:
            constant, slope, gram = _project_likelihood(likelihood, *expansion)
            output_gain, output_operands = np.sqrt(gram.trace()), (slope, (gram + gram.T) / 4)
        solver = model.solver.relax_tolerance(output_gain)

        def compute_misfit(is_robust: bool, operands: tuple[Any, ...], v: Array) -> Array:
            """Return the misfit at `v`.

            The last of `operands` holds the linear and quadratic coefficients in a if the data are
            projected, and otherwise the output map.
            """
            decoder, arrays, outputs = operands
            inputs = v if decoder is None else decoder(v)
            if not spherical:
                y = solver.predict_data(arrays, outputs, inputs, is_robust)
                return likelihood.compute_misfit(y)
            a, (linear, quadratic) = solver.solve_point(arrays, inputs, is_robust), outputs
            return spherical.compute_spherical_misfit(constant + a @ (linear + quadratic @ a))[0]

        def evaluate_row(is_robust: bool, with_gradient: bool, operands: Any, v: Array) -> Array:
            """Return the misfit at `v`, followed by its gradient if `with_gradient`."""
            if not with_gradient:
                return compute_misfit(is_robust, operands, v)[None]
            return jnp.hstack(jax.value_and_grad(compute_misfit, 2)(is_robust, operands, v))

        solver_arrays, _ = solver.build_batch_solver(model.output_map, False).operands
        operands = model.parameter_map.get_input_decoder(), solver_arrays, output_operands
        self._arrays, gradient_flags = jax.device_put(operands), (False, True)
        self._fast_functions = [
            jax.jit(jax.vmap(partial(evaluate_row, False, g), (None, 0))) for g in gradient_flags
        ]
        self._robust_functions = [
            RowLoop(partial(evaluate_row, True, g), 64 * model.rank, False) for g in gradient_flags
        ]
        self._is_iterative = solver.is_iterative

    def __call__(self, v: Floats, with_gradient: bool) -> Floats:
        """Return the misfit and any gradient at each row of `v`; not finite if a solve fails."""
        count = len(v)
        lane_count = self._lane_count
        evaluate_batch = self._fast_functions[with_gradient]
        self.evaluation_count += count
        if count == lane_count:
            rows = np.array(evaluate_batch(self._arrays, v))
        else:
            padded_v = np.resize(v, (max(1, -(-count // lane_count)), lane_count, v.shape[1]))
            rows = np.vstack([evaluate_batch(self._arrays, batch) for batch in padded_v])[:count]
        if self._is_iterative and not np.isfinite(rows.sum()):
            retry_mask = ~np.isfinite(rows).all(axis=1) & np.isfinite(v).all(axis=1)
            rows[retry_mask] = self._robust_functions[with_gradient](self._arrays, v[retry_mask])
        return rows


@dataclass(frozen=True, eq=False)
class JointTarget(RestrictedPosterior):
    """The posterior in the subspace of a joint model.

    Where the model has no solution, `fallback` or else the full model is solved.
    """

    model: JointModel
    likelihood: CompiledMisfit
    shift: Floats
    matrix: Floats | None  # v = shift + coordinates @ matrix; None for the identity
    fallback_points: list[Floats] = field(default_factory=list)  # rows of z
    fallback: "JointTarget | None" = None  # None for the full model

    @classmethod
    def from_model(
        cls,
        posterior: Posterior,
        model: JointModel,
        lane_count: int,
        error_model: Likelihood | None = None,
    ) -> Self:
        """Return the density of `posterior` under `model`.

        `error_model` replaces the posterior's likelihood, to allow for the model's error.
        """
        subspace = model.coordinates.express_in_prior(posterior.prior)
        assert subspace is not None
        basis, shift, matrix = subspace
        is_identity = np.allclose(matrix, np.eye(len(matrix)), 0, 1e-7)
        likelihood = CompiledMisfit(model, error_model or posterior.likelihood, lane_count)
        offsets = np.zeros((1, posterior.dim))
        return cls(
            posterior, basis, offsets, model, likelihood, shift, None if is_identity else matrix
        )

    def with_power(self, power: float) -> Self:
        fallback = self.fallback and self.fallback.with_power(power)
        return replace(self, posterior=self.posterior.with_power(power), fallback=fallback)

    def _evaluate_rows(self, coordinates: Floats, with_gradient: bool) -> Floats:
        """Return the tempered misfit and any gradient at each row of `coordinates`."""
        # No full solve checks the budget and Ctrl-C here.
        self.posterior.evaluator.counter.check_progress()
        v = self.shift + (coordinates if self.matrix is None else coordinates @ self.matrix)
        rows = self.likelihood(v, with_gradient)
        if with_gradient and self.matrix is not None:
            rows[:, 1:] = rows[:, 1:] @ self.matrix.T
        rows *= self.posterior.power
        if not np.isfinite(rows.sum()):
            failed_mask = ~np.isfinite(rows).all(axis=1)
            rows[failed_mask] = self._evaluate_fallback(coordinates[failed_mask], with_gradient)
        return rows

    def _evaluate_fallback(self, coordinates: Floats, with_gradient: bool) -> Floats:
        """Return the fallback's rows. Raise `UnreliableSurrogate` if it is needed too often."""
        if self.fallback is not None:
            return self.fallback._evaluate_rows(coordinates, with_gradient)
        rows = np.column_stack(
            super().compute_gradients(coordinates)
            if with_gradient
            else [super().compute_misfit(coordinates)]
        )
        self.fallback_points.extend(coordinates[np.isfinite(rows[:, 0])] @ self.basis)
        if (
            len(self.fallback_points)
            > MAX_FALLBACK_SOLVES + MAX_FALLBACK_FRACTION * self.likelihood.evaluation_count
        ):
            raise UnreliableSurrogate("it often has no solution where the full model has")
        return rows

    def compute_gradients(self, coordinates: Floats) -> tuple[Floats, Floats]:
        rows = self._evaluate_rows(coordinates, True)
        return rows[:, 0].copy(), rows[:, 1:]

    def compute_misfit(self, coordinates: Floats) -> Floats:
        """Return the misfit at each row of `coordinates`.

        Without a gradient model, the gradient is compiled anyway, and evaluating it costs less than
        a second compilation.
        """
        return self._evaluate_rows(coordinates, self.model.gradient_model is None)[:, 0].copy()
