"""Empirical interpolation of long vectors, with as few entries as held-out vectors allow."""

from typing import NamedTuple

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.numerics.arrays import Floats, Ints
from retrodict.reduction import masks
from retrodict.reduction.joint.training import SizeTarget, TrainingSet, decompose_gram

MIN_CANDIDATES, LEVERAGE_PROBES = 4000, 16


class EmpiricalInterpolant(NamedTuple):
    """The approximation vector ≈ vector[indices] @ functions, with its spectrum and error."""

    indices: Ints
    functions: Floats
    spectrum: Floats
    error: float


def fit_empirical_interpolant(
    rows: Floats, training: TrainingSet, target: SizeTarget, effects: Floats | None = None
) -> EmpiricalInterpolant:
    """Return the interpolant of the snapshot `rows`, weighted and held out as in `training`.

    A held-out error is measured by its product with a row of `effects`, or else by its norm. The
    pivot search and the choice of size need no pass over all the entries.
    """
    gram, validation_mask = rows @ rows.T, training.validation_mask
    root_weights = np.sqrt(training.weights * ~validation_mask / training.weights.sum())
    sigma, mode_weights = decompose_gram(gram * root_weights * root_weights[:, None])
    if not len(sigma):
        raise InsufficientSnapshots("The snapshots do not vary, so there is nothing to reduce.")
    mode_weights = mode_weights[: target.requested_size or target.max_size] * root_weights
    # The pivots are sought in a sample of the entries, drawn by their leverage.
    rng = np.random.default_rng(0)
    leverage = (
        (rng.standard_normal((LEVERAGE_PROBES, len(mode_weights))) @ mode_weights @ rows) ** 2
    ).sum(axis=0)
    keys = rng.exponential(size=len(leverage)) / (leverage + 1e-300)
    pool = np.sort(np.argsort(keys)[: max(MIN_CANDIDATES, 8 * len(mode_weights))])
    modes = mode_weights @ rows[:, pool]
    pivots = masks.select_eim_rows(modes.T)
    indices = pool[pivots]
    modes = modes[:, pivots]
    values = rows[:, pool[pivots]][validation_mask]
    products = gram[:, validation_mask].T if effects is None else effects @ rows.T
    exact = products[:, validation_mask].diagonal()
    mode_products = products @ mode_weights.T

    def compute_error(count: int) -> float:
        """Return the held-out error of interpolation with `count` modes."""
        coefficients = np.linalg.solve(modes[:count, :count].T, values[:, :count].T).T
        if effects is not None:
            return training.compute_validation_rms(
                exact - (coefficients * mode_products[:, :count]).sum(axis=1)
            )
        squares = exact + (coefficients * (coefficients - 2 * mode_products[:, :count])).sum(axis=1)
        return training.compute_validation_rms(np.sqrt(np.abs(squares)))

    count, error = target.choose_size(len(mode_weights), compute_error)
    functions = np.linalg.solve(modes[:count, :count], mode_weights[:count]) @ rows
    return EmpiricalInterpolant(indices[:count], functions, sigma, error)
