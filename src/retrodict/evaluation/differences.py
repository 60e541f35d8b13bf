"""Finite differences with steps adapted to the posterior's scale, for any prior width."""

from collections.abc import Callable

import numpy as np

from retrodict.numerics.arrays import Floats, split_for_cache

INITIAL_STEP = 1e-5  # in prior standard deviations
MAX_STEP, MAX_STEP_IF_ROUNDED = 1e-2, 1e-1
ROUNDING_MARGIN = (
    100  # the minimum target change of the residuals, as a multiple of their rounding error
)
TARGET_RELATIVE_CHANGE = (
    1e-3  # as a fraction of the residuals' norm or of the noise, whichever is larger
)
MAX_ATTEMPTS = 6


def compute_forward_differences(
    compute_residuals: Callable[[Floats], Floats],
    z: Floats,
    base_residuals: Floats,
    steps: Floats,
    rounding_error: Floats | float = 0.0,
    relative_change: float = TARGET_RELATIVE_CHANGE,
    transform: Callable[[Floats], Floats] = np.asarray,
) -> tuple[Floats, Floats]:
    """Return the Jacobians at the rows of `z`, shape (count, data, dim), and improved `steps`.

    `base_residuals` equals `compute_residuals(z)`. A step is repeated with another size if it
    changes the residuals far too much or too little, and with the opposite sign if the model fails.
    A column whose every attempt fails is zero. The change must far exceed `rounding_error`, the
    norm of the residuals' rounding at each point. The derivatives are with respect to
    `transform(z)`, an elementwise map.
    """
    columns, steps = np.zeros((*z.shape, base_residuals.shape[1])), steps.copy()
    target_change = np.maximum(
        relative_change * np.maximum(1.0, np.linalg.norm(base_residuals, axis=1)),
        ROUNDING_MARGIN * rounding_error,
    )
    min_ratio = np.maximum(1e-6, 0.1 * ROUNDING_MARGIN * rounding_error / target_change)
    max_step = np.where(min_ratio > 1e-6, MAX_STEP_IF_ROUNDED, MAX_STEP)
    point, axis = np.indices(z.shape).reshape(2, -1)
    for _ in range(MAX_ATTEMPTS):
        if not point.size:
            break
        perturbed, rows = z[point], np.arange(point.size)
        perturbed[rows, axis] += steps[point, axis]
        step = transform(perturbed)[rows, axis] - transform(z)[point, axis]
        perturbed_residuals, change_ratio = compute_residuals(perturbed), np.empty(point.size)
        for block in split_for_cache(*perturbed_residuals.shape):
            change = perturbed_residuals[block] - base_residuals[point[block]]
            change_ratio[block] = np.linalg.norm(change, axis=1) / target_change[point[block]]
            valid_mask = np.isfinite(change_ratio[block]) & (step[block] != 0)
            columns[point[block][valid_mask], axis[block][valid_mask]] = (
                change[valid_mask] / step[block][valid_mask, None]
            )

        previous_steps = steps[point, axis]
        factor = np.where(np.isfinite(change_ratio), np.clip(1 / change_ratio, 1e-4, 1e2), -0.1)
        steps[point, axis] = np.clip(previous_steps * factor, -max_step[point], max_step[point])
        retry_mask = ~(change_ratio < 30) | (
            (change_ratio < min_ratio[point]) & (np.abs(previous_steps) < max_step[point])
        )
        point, axis = point[retry_mask], axis[retry_mask]
    return columns.swapaxes(1, 2), steps
