"""Partially centred coordinates with a shear that corrects for the model's nonlinearity.

Strong data confine the posterior to a thin shell around a curved surface, and the linear transport
follows only its tangent plane. Let t be the linearised residuals of the strongly informed rows of
B. The *anchor* of a point is that point with t at its conditional mean, so it depends only on the
other coordinates. From the anchor, a few steps of Broyden's method on the full model find the
change of t that returns to the surface, and the point receives the same change.

That is a shear: it preserves volume and has an explicit inverse, whether or not the steps converge.
It needs no derivatives.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats, Ints
from retrodict.optimisation.conditional_laplace import ConditionalLaplace, ConditionalUpdate
from retrodict.sampling.transport import TransportedTarget

MAX_BROYDEN_STEPS = 8
# In units of the noise. A smaller residual is followed by one last step, which needs no solve.
STEP_TOLERANCE = 3.0
MAX_STEP_NORM = 4.0  # in prior standard deviations


class StrongRows(NamedTuple):
    """Rows of B g − d for the full model: `offset` + its residuals @ `projection`."""

    indices: Ints  # among the rows of B
    projection: Floats  # (data, rows)
    offset: Floats  # (rows,)


class CorrectedTarget(TransportedTarget):
    """The `Target` of y, with a shear along `rows`. It has no gradient.

    Every map between y and z solves the model. `laplace` must not be diagonal.
    """

    def __init__(self, posterior: Posterior, laplace: ConditionalLaplace, rows: StrongRows) -> None:
        super().__init__(posterior, laplace)
        self._rows = rows
        self._matrix, self._data = laplace.matrix[rows.indices], laplace.data[rows.indices]
        self._selection = np.eye(len(laplace.matrix))[:, rows.indices]

    def _compute_correction(self, update: ConditionalUpdate, values: Floats) -> Floats:
        indices, selection = self._rows.indices, self._selection
        sds = update.noise_sds[:, indices]
        columns = update.solve_innovation(np.broadcast_to(selection, (len(sds), *selection.shape)))
        gain = columns / update.noise_sds[:, :, None]

        def apply_gain(errors: Floats) -> Floats:
            """Return the change of g that offsets `errors` of the rows, in units of the noise."""
            return self._laplace.compute_shift(update, -(gain @ errors[..., None])[..., 0])

        def compute_linear_rows(g: Floats) -> Floats:
            """Return t at `g`."""
            return g @ self._matrix.T - self._data

        means = ((update.offset / update.noise_sds)[:, None] @ columns)[:, 0]
        deviations = compute_linear_rows(values) / sds - means
        # The margin keeps this invertible where the noise is so large that the data have no effect.
        covariance = (1 + 1e-13) * np.eye(len(indices)) - columns[:, indices]
        anchors = values + apply_gain(np.linalg.solve(covariance, deviations[..., None])[..., 0])

        def compute_errors(errors: Floats, rows: Ints) -> Floats:
            """Return the linearisation's errors at the anchors `rows`, moved to offset `errors`."""
            g = (anchors + apply_gain(errors) if errors.any() else anchors)[rows]
            full = self._centred.compute_residuals(g) @ self._rows.projection + self._rows.offset
            return (full - compute_linear_rows(g)) / sds[rows]

        prior_sds = np.sqrt((update.factor[:, indices] ** 2).sum(axis=2))
        return apply_gain(find_fixed_points(compute_errors, prior_sds))


def find_fixed_points(function: Callable[[Floats, Ints], Floats], scales: Floats) -> Floats:
    """Return an estimate of x = `function`(x) for each row of `scales`, by Broyden's method.

    `function(x, rows)` returns its values for the indices `rows` of x, and NaN where it fails.
    `scales`, shape (count, size), are the units in which steps are limited and secants compared.
    A row that does not converge gets its iterate with the smallest residual.
    """
    count, size = scales.shape
    x, best, last_step = np.zeros((3, count, size))
    min_norms, best_residuals = np.full(count, np.inf), np.zeros((count, size))
    inverses, rows = np.tile(np.eye(size), (count, 1, 1)), np.arange(count)
    for index in range(MAX_BROYDEN_STEPS):
        residuals = np.full((count, size), np.nan)
        residuals[rows] = x[rows] - function(x, rows)
        norms = np.sqrt((residuals**2).sum(axis=1))
        if index:
            predicted = (inverses @ (residuals - best_residuals)[..., None])[..., 0]
            direction = last_step / scales**2
            denominators = (direction * predicted).sum(axis=1, keepdims=True)
            change = ((last_step - predicted) / denominators)[:, :, None]
            change = change * (direction[:, None] @ inverses)
            inverses += np.where(np.isfinite(change), change, 0)
        improved_mask = norms < min_norms
        best = np.where(improved_mask[:, None], x, best)
        best_residuals = np.where(improved_mask[:, None], residuals, best_residuals)
        min_norms = np.fmin(min_norms, norms)
        step = -(inverses @ best_residuals[..., None])[..., 0]
        max_norms = np.where(
            improved_mask, MAX_STEP_NORM, np.linalg.norm(last_step / scales, axis=1) / 2
        )
        step *= np.fmin(1, max_norms / np.linalg.norm(step / scales, axis=1))[:, None]
        x[rows], last_step = (best + step)[rows], step
        rows = rows[(min_norms[rows] > STEP_TOLERANCE) & np.isfinite(min_norms[rows])]
        if not len(rows):
            break
    x[rows] = best[rows]
    return x
