"""Draws from an emulated posterior, each with a rule that predicts the model's values there."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from retrodict.inference.approximation.components import compute_symmetric_power
from retrodict.inference.approximation.emulated_posterior import EmulatedPosterior
from retrodict.inference.approximation.runs import RunSet
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.randomised import compute_gram_eigenpairs
from retrodict.reduction.regression.features import multiply_rows, split_axis

CHORD_ITERATIONS = 3
# Of the regression's error at a draw to that at the last runs. In between, the noise is the limit.
VARIANCE_RATIO_LIMITS = 16.0, 1e6
MIN_KEPT_FRACTION = 0.1  # of the draws; if fewer pass a test, none is left out
MAX_SAMPLE_FACTOR = 3  # on the number of draws, to make up for those near failed runs
MIN_EIGENVALUE = 1e-4  # of the Gauss–Newton Hessian, for a direction in which members move


class Ensemble(NamedTuple):
    """Equally weighted draws."""

    z: Floats  # (draws, dim)
    # From any values of the runs (runs, count) to those at the draws (draws, count).
    transfer_values: Callable[[Floats], Floats]
    nearest_runs: Ints  # (draws,): for values that are not smooth
    # The number of the data's components that a regression among the draws had to account for.
    regressed_count: float = 0.0
    extrapolated_fraction: float = (
        0.0  # of the draws that were left out, for want of runs near them
    )

    @classmethod
    def from_runs(cls, runs: RunSet, indices: Ints) -> "Ensemble":
        """Return the runs with these `indices`, as they are."""
        return cls(runs.z[indices], lambda values: values[indices], indices)


def sample_ensemble(
    emulated: EmulatedPosterior, runs: RunSet, count: int, rng: np.random.Generator
) -> Ensemble:
    """Return about `count` new draws, whose values are the regression's plus one run's error.

    Each error is then conditioned on the data, by the share of the residuals that it explains.
    """
    coordinates, nearest_runs = _sample_feasible(emulated, runs, count, rng)
    z, regression = emulated.complete_points(coordinates, rng), emulated.regression
    weights, errors, covariance = emulated.error_weights, emulated.errors, emulated.error_covariance
    covariances, error_variance = regression.compute_covariances(z), np.trace(covariance)
    ratios = regression.compute_variance_ratios(covariances)
    # Far from its runs, a regression can fit the data by chance.
    kept_mask = ratios < np.clip(1 / (error_variance + 1e-300), *VARIANCE_RATIO_LIMITS)
    extrapolated_fraction = 1 - float(kept_mask.mean())
    if MIN_KEPT_FRACTION <= kept_mask.mean() < 1:
        z, coordinates, nearest_runs = z[kept_mask], coordinates[kept_mask], nearest_runs[kept_mask]
        covariances = covariances._replace(with_runs=covariances.with_runs[kept_mask])
    donors = rng.choice(len(weights), len(z), p=weights)
    residuals = emulated.predict_values(coordinates) + errors[donors]
    residuals += rng.standard_normal(residuals.shape)
    gains = np.linalg.solve(np.eye(len(covariance)) + covariance, residuals.T).T

    def transfer_values(values: Floats) -> Floats:
        """Return the runs' `values` at the draws."""
        value_errors = regression.compute_errors(values)
        corrections = value_errors[donors] - gains @ ((errors.T * weights) @ value_errors)
        return regression.predict_values(covariances.with_runs, values) + corrections

    return Ensemble(z, transfer_values, nearest_runs, extrapolated_fraction=extrapolated_fraction)


def _sample_feasible(
    emulated: EmulatedPosterior, runs: RunSet, count: int, rng: np.random.Generator
) -> tuple[Floats, Ints]:
    """Return up to `count` draws' coordinates whose nearest run succeeded, and those runs."""
    failure_ratio = len(runs.failed_z[-1]) / max(len(runs.batches[-1]), 1)
    sample_count = int(count * min(1 + 1.2 * failure_ratio, MAX_SAMPLE_FACTOR))
    coordinates = emulated.sample_coordinates(sample_count, rng)
    nearness = _measure_nearness(emulated, coordinates)
    feasible_mask = nearness.argmax(axis=1) < len(runs.z)
    if (
        feasible_mask.mean() < MIN_KEPT_FRACTION
    ):  # the runs cannot locate the region where the model works
        feasible_mask[:] = True
    nearest_runs = nearness[:, : len(runs.z)].argmax(axis=1)
    return coordinates[feasible_mask][:count], nearest_runs[feasible_mask][:count]


def _measure_nearness(emulated: EmulatedPosterior, coordinates: Floats) -> Floats:
    """Return scores (draws, attempts) that are highest for the nearest of `emulated.attempts`."""
    mean, sds = coordinates.mean(axis=0), coordinates.std(axis=0) + 1e-12
    points = (emulated.attempts - mean) / sds
    return ((coordinates - mean) / sds) @ points.T - np.square(points).sum(axis=1) / 2


def predict_at_points(emulated: EmulatedPosterior, runs: RunSet, z: Floats) -> Ensemble:
    """Return the given draws `z`, whose values are the regression's."""
    regression = emulated.regression
    nearness = _measure_nearness(emulated, emulated.project_points(z))
    nearest_runs = nearness[:, : len(runs.z)].argmax(axis=1)
    transfer_values = partial(
        regression.predict_values, regression.compute_covariances(z).with_runs
    )
    return Ensemble(z, transfer_values, nearest_runs)


def transport_members(
    proposal: EmulatedPosterior, emulated: EmulatedPosterior, runs: RunSet, rng: np.random.Generator
) -> Ensemble:
    """Return the last batch of `runs`, drawn from `proposal`, moved to allow for its own errors.

    The proposal took each run's error as noise. Now that it is known, the run moves in the
    informed directions to offset it. What those cannot offset is removed by a Kalman update within
    the batch. Both moves are exact for a linear model, so that a rerun fits the data.
    """
    members = runs.batches[-1]
    z, values = runs.z[members], proposal.convert_residuals(runs.residuals[members])
    eigenvalues, directions = compute_gram_eigenpairs(proposal.jacobian, MIN_EIGENVALUE)
    slopes = proposal.jacobian @ directions.T
    coordinates, informed = proposal.project_points(z), multiply_rows(directions, z.T).T
    predicted = proposal.predict_values(coordinates)
    intercepts = predicted - informed @ slopes.T
    innovations = _map_innovations(informed, intercepts, slopes, proposal.error_covariance)

    mixing, regressed_count = _build_kalman_mixing(intercepts, values - predicted, slopes, rng)
    coordinates, informed, values = (a + mixing @ a for a in (coordinates, informed, values))
    errors = values - proposal.predict_values(coordinates)
    gain = slopes / (1 + eigenvalues)
    shifts, projection = np.zeros(informed.shape), directions @ proposal.basis.T
    for _ in range(CHORD_ITERATIONS):
        values = proposal.predict_values(coordinates + shifts @ projection) + errors
        shifts = innovations - (values - (informed + shifts) @ slopes.T) @ gain - informed

    for columns in split_axis(z.shape[1], len(z)):
        z[:, columns] += multiply_rows(mixing, z[:, columns])
    regression = emulated.regression
    covariance_changes = regression.compute_covariance_changes(z, shifts, directions)
    for columns in split_axis(z.shape[1], len(z)):
        z[:, columns] += shifts @ directions[:, columns]

    def transfer_values(values: Floats) -> Floats:
        """Return the runs' `values` at the moved members."""
        changes = regression.predict_changes(covariance_changes, values)
        return values[members] + mixing @ values[members] + changes

    return Ensemble(z, transfer_values, members, regressed_count)


def _map_innovations(
    informed: Floats, intercepts: Floats, slopes: Floats, error_covariance: Floats
) -> Floats:
    """Return each row's deviation from its conditional mean, as it would be without the errors.

    The values are `intercepts` + `informed` `slopes`ᵀ. The map between the two normal
    distributions is the one that moves the rows least.
    """
    if not (count := slopes.shape[1]):
        return informed
    weighted = np.linalg.solve(np.eye(len(slopes)) + error_covariance, slopes)
    wide = np.linalg.inv(np.eye(count) + slopes.T @ weighted)
    narrow_root = np.diag((1 + np.square(slopes).sum(axis=0)) ** -0.5)
    middle = compute_symmetric_power(narrow_root @ wide @ narrow_root, -0.5)
    return (informed + intercepts @ weighted @ wide) @ narrow_root @ middle @ narrow_root


def _build_kalman_mixing(
    intercepts: Floats, errors: Floats, slopes: Floats, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Return the matrix M for which rows + M rows conditions the members' `errors` on the data.

    The informed directions are integrated out. The second value is the update's effective rank.
    """
    noise = np.eye(len(slopes)) + slopes @ slopes.T
    deviations = errors - errors.mean(axis=0)
    covariance = deviations.T @ deviations / len(errors)
    perturbations = rng.standard_normal(errors.shape) @ compute_symmetric_power(noise, 0.5)
    residuals = intercepts.mean(axis=0) + errors + perturbations - perturbations.mean(axis=0)
    gains = np.linalg.solve(noise + covariance, deviations.T) / len(errors)
    return -residuals @ gains, float(np.vdot(gains, deviations.T))
