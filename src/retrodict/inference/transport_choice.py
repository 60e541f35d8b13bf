"""The choice between the linear and the corrected transport, from a few draws of each."""

from typing import NamedTuple

import numpy as np

from retrodict.evaluation.differences import INITIAL_STEP, compute_forward_differences
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.hyperparameter_fit import HyperparameterFit, partition_data
from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.corrected_transport import CorrectedTarget, StrongRows
from retrodict.sampling.transport import TransportedTarget

PILOT_DRAW_COUNT = 32
# The correction is worth its solves if the linear transport's spread exceeds the first, and it
# leaves at most the second as a fraction.
MAX_LINEAR_SPREAD, MAX_SPREAD_FRACTION = 0.3, 0.9
# A row is strong if its eigenvalue exceeds the first, and the second times the root of the largest.
# The fluctuation of a weaker row would cause an error that the correction cannot remove.
MIN_STRONG_EIGENVALUE, STRONG_ROOT_FRACTION = 20.0, 0.12
LOW_NOISE_QUANTILE = 0.1  # of an unknown level, at which the eigenvalues are taken


class TransportPilot(NamedTuple):
    """A transport, and its error at draws of the linearised posterior."""

    target: TransportedTarget
    spread: float  # of the log-density's error, from its 10% to its 80% quantile
    y: Floats  # the draws at which the model succeeds, with the smallest error first


def run_transport_pilots(
    fit: HyperparameterFit, posterior: Posterior, latent: Floats, rng: np.random.Generator
) -> list[TransportPilot]:
    """Return the pilot of the linear transport, and then that of the corrected one if it is better.

    `posterior` is that of `fit`, or a surrogate's. `latent` are draws of the approximate marginal.
    """
    laplace, linear = fit.laplace, TransportedTarget(posterior, fit.laplace)
    y = rng.standard_normal((PILOT_DRAW_COUNT, linear.dim))
    y[:, linear.latent_indices] = rng.choice(latent, len(y))
    expected = compute_half_square(laplace.compute_marginal_residuals(y[:, linear.latent_indices]))

    def run_pilot(target: TransportedTarget) -> TransportPilot:
        """Return the pilot of `target`."""
        errors = target.compute_misfit(y) - expected
        order = np.argsort(errors)[: np.isfinite(errors).sum()]
        spread = np.ptp(np.quantile(errors[order], [0.1, 0.8])) if len(order) > 3 else np.inf
        return TransportPilot(target, float(spread), y[order])

    pilot = run_pilot(linear)
    if pilot.spread <= MAX_LINEAR_SPREAD or not len(indices := _select_strong_rows(fit, latent)):
        return [pilot]
    corrected = run_pilot(CorrectedTarget(posterior, laplace, project_rows(fit, indices)))
    return [pilot, corrected] if corrected.spread < MAX_SPREAD_FRACTION * pilot.spread else [pilot]


def _select_strong_rows(fit: HyperparameterFit, latent: Floats) -> Ints:
    """Return the indices of the rows of B to correct, for the marginal's draws `latent`."""
    laplace = fit.laplace
    if laplace.is_diagonal:
        return np.empty(0, int)
    variances = np.quantile(laplace.transform_latent(latent)[1], LOW_NOISE_QUANTILE, axis=0)
    eigenvalues = laplace.reference_gram / np.append(variances, 1)[laplace.misfit_indices]
    threshold = max(MIN_STRONG_EIGENVALUE, STRONG_ROOT_FRACTION * np.sqrt(eigenvalues.max()))
    return np.flatnonzero(eigenvalues > threshold)


def project_rows(fit: HyperparameterFit, indices: Ints) -> StrongRows:
    """Return the full model's counterpart of the rows `indices` of the linearisation of `fit`."""
    laplace, frozen, mode = fit.laplace, fit.frozen, fit.frozen_mode
    norms = np.linalg.norm(laplace.root, axis=1)
    directions, residuals = laplace.root / norms[:, None], frozen.compute_residuals(mode[None])
    (derivatives,), _ = compute_forward_differences(
        lambda steps: frozen.compute_residuals(mode + steps @ directions),
        np.zeros((1, len(norms))),
        residuals,
        np.full((1, len(norms)), INITIAL_STEP),
        frozen.estimate_rounding_error(residuals),
    )
    factor = frozen.build_fisher_factor(residuals[0])
    weighted = factor(derivatives.T) if factor else derivatives.T  # (rank, data)
    all_entries = [np.arange(weighted.shape[1])]
    projection = np.zeros(weighted.shape)
    for index, entries in enumerate(
        partition_data(laplace.likelihood) if fit.has_separate_levels else all_entries
    ):
        rows = np.flatnonzero(laplace.misfit_indices == index)
        block, cosines = np.ix_(rows, entries), directions[rows] @ directions[rows].T
        projection[block] = np.linalg.lstsq(cosines, weighted[block])[0] / norms[rows, None]
    projection = (factor.apply_transpose(projection) if factor else projection)[indices].T
    offset = laplace.mode_residuals[indices] - residuals[0] @ projection
    return StrongRows(indices, projection, offset)
