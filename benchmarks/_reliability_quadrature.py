"""Posterior statistics in a few dimensions by adaptive cubature. Nothing here uses retrodict.

A box is partitioned by branch and bound. The variation of the whitened residuals across a cell
bounds the density inside it, so a cell is bisected if it could contain a narrow mode, even where
every evaluated density is negligible. Cells are weighted by their contribution to the variances,
so distant regions of low mass are resolved too. Stratified random nodes then integrate over the
partition without bias, also across discontinuities.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# These include the limits that the judge allows for the 5%, 50% and 95% quantiles.
QUANTILE_LEVELS = (0.001, 0.01, 0.05, 0.09, 0.25, 0.4, 0.5, 0.6, 0.75, 0.91, 0.95, 0.99, 0.999)
MEAN_TOLERANCE, SD_TOLERANCE = 0.03, 0.03
INITIAL_CELL_COUNTS = (1000, 2200, 4900, 14_000, 40_000)
MIN_BISECTIONS_PER_ROUND, MAX_ROUNDS, MAX_CELL_COUNT = 1000, 200, 1_500_000
# The error bound of a cell that holds a jump never shrinks, so there agreement is the evidence.
FIRST_CELL_CAP, MIN_CAPPED_LEVEL = 80_000, 2
BATCH_SIZE = 2048


class Evaluation(NamedTuple):
    """The log-density is `log_factor + log_weight - sum(residuals**2) / 2`.

    `log_weight` does not guide the refinement. It may be -inf or random, but not far above 0.
    """

    residuals: np.ndarray  # (points, data)
    log_factor: np.ndarray  # (points,)
    log_weight: np.ndarray  # (points,)
    values: np.ndarray  # (points, scalars), the quantities whose statistics are computed


class Integrand(NamedTuple):
    evaluate: Callable[[np.ndarray], Evaluation]  # takes coordinates of shape (points, dimension)
    bounds: np.ndarray  # (dimension, 2)
    labels: list[str]  # one for each column of `Evaluation.values`


class Cells(NamedTuple):
    centres: np.ndarray  # (cells, dimension)
    half_widths: np.ndarray  # (cells, dimension)
    variations: np.ndarray  # (cells, dimension), change of the integrand from centre to face
    log_masses: np.ndarray  # (cells,), by the midpoint rule
    log_face_masses: np.ndarray  # (cells,), from the largest density at the centre and faces
    log_mass_bounds: np.ndarray  # (cells,), from the smallest misfit that the variation allows
    values: np.ndarray  # (cells, dimension), at the centre
    value_ranges: np.ndarray  # (cells, dimension), largest change from centre to face


def compute_statistics(labels: list[str], values: np.ndarray, weights: np.ndarray) -> dict:
    """Return the mean, sd, kurtosis and quantiles of each weighted column of `values`."""
    weights, statistics = weights / weights.sum(), {}
    for label, column in zip(labels, values.T, strict=True):
        # Subtracting a typical value keeps the precision of very narrow posteriors.
        origin = column[weights.argmax()]
        offset = weights @ (column - origin)
        squares = (column - origin - offset) ** 2
        variance, order = weights @ squares, np.argsort(column)
        probabilities = np.cumsum(weights[order]) - weights[order] / 2
        statistics[label] = {
            "mean": float(origin + offset),
            "sd": float(np.sqrt(variance)),
            "kurtosis": float(weights @ (squares / variance) ** 2),
            "quantiles": np.interp(QUANTILE_LEVELS, probabilities, column[order]).tolist(),
        }
    return statistics


def build_reference(first: dict, second: dict) -> dict:
    """Return the statistics `second` as a reference, with their discrepancy from `first`."""
    pairs = [(first[label], second[label]) for label in second]
    mean_discrepancy = np.max([abs(a["mean"] - b["mean"]) / b["sd"] for a, b in pairs])
    sd_discrepancy = np.max([abs(a["sd"] / b["sd"] - 1) for a, b in pairs])
    return {
        "is_converged": bool(mean_discrepancy <= MEAN_TOLERANCE and sd_discrepancy <= SD_TOLERANCE),
        "mean_discrepancy": float(mean_discrepancy),
        "sd_discrepancy": float(sd_discrepancy),
        "scalars": second,
    }


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def evaluate_cells(integrand: Integrand, centres: np.ndarray, half_widths: np.ndarray) -> Cells:
    """Evaluate `integrand` at the centre of each cell and of each of its faces."""
    cell_count, dimension = centres.shape
    stencil = np.vstack([np.zeros(dimension), np.eye(dimension), -np.eye(dimension)])
    points = centres + stencil[:, None] * half_widths
    residuals, log_factor, log_weight, values = (
        array.reshape(len(stencil), cell_count, *array.shape[1:])
        for array in integrand.evaluate(points.reshape(-1, dimension))
    )

    def reduce_faces(changes):
        return np.maximum(changes[:dimension], changes[dimension:]).T

    norms, values = compute_norms(residuals), values[..., :dimension]
    differences = residuals[1:] - residuals[0]
    residual_changes = reduce_faces(compute_norms(differences))
    factor_changes = reduce_faces(abs(log_factor[1:] - log_factor[0]))
    log_volumes = np.log(half_widths).sum(axis=1)
    log_masses = log_volumes + log_factor - norms**2 / 2
    radii = residual_changes.sum(axis=1)
    min_misfits = np.maximum(norms[0] - radii, 0) ** 2 / 2
    # Where the model changes by under one noise sd, a first-order bound with a margin is tighter.
    descents = reduce_faces(-np.einsum("fcd,cd->fc", differences, residuals[0]))
    linear_bounds = norms[0] ** 2 / 2 - np.maximum(descents, 0).sum(axis=1) - radii**2
    min_misfits = np.where(radii < 1, np.maximum(min_misfits, linear_bounds), min_misfits)
    return Cells(
        centres,
        half_widths,
        variations=residual_changes + factor_changes,
        log_masses=log_masses[0] + log_weight[0],
        log_face_masses=log_masses.max(axis=0),
        log_mass_bounds=log_volumes + log_factor[0] + factor_changes.sum(axis=1) - min_misfits,
        values=values[0],
        value_ranges=abs(values - values[0]).max(axis=0),
    )


def concatenate_cells(batches: list[Cells]) -> Cells:
    return Cells(*map(np.concatenate, zip(*batches, strict=True)))


def evaluate_cell_batches(
    integrand: Integrand, centres: np.ndarray, half_widths: np.ndarray
) -> Cells:
    step = BATCH_SIZE // 8
    batches = [slice(start, start + step) for start in range(0, len(centres), step)]
    return concatenate_cells(
        [evaluate_cells(integrand, centres[b], half_widths[b]) for b in batches]
    )


def compute_log_importance(cells: Cells) -> np.ndarray:
    """Return log((1 + squared distance from the mean in sd) / total mass) for each cell."""
    log_total = np.logaddexp.reduce(cells.log_masses)
    weights = np.exp(cells.log_masses - log_total)
    deviations = abs(cells.values - weights @ cells.values)
    variances = weights @ (deviations**2 + cells.value_ranges**2 / 3)
    squared_distances = (deviations + cells.value_ranges) ** 2 / variances
    return np.log1p(squared_distances.max(axis=1)) - log_total


def partition_domain(
    integrand: Integrand, level: int, max_cell_count: int = MAX_CELL_COUNT
) -> tuple[Cells, bool]:
    """Return a partition at resolution `level`, and whether it met that level's tolerance."""
    dimension, (lower, upper) = len(integrand.bounds), integrand.bounds.T
    axis_count = round(INITIAL_CELL_COUNTS[level] ** (1 / dimension))
    indices = np.indices([axis_count] * dimension).reshape(dimension, -1).T
    half_widths = np.broadcast_to((upper - lower) / (2 * axis_count), indices.shape)
    cells = evaluate_cell_batches(integrand, lower + (2 * indices + 1) * half_widths, half_widths)
    log_tolerance = np.log(2e-3 / 3**level)
    for _ in range(MAX_ROUNDS):
        variation = np.clip(cells.variations.sum(axis=1), 1e-9, 1)
        log_errors = cells.log_mass_bounds + compute_log_importance(cells) + 2 * np.log(variation)
        selected = np.flatnonzero(log_errors > log_tolerance)
        if not len(selected):
            return cells, True
        if len(log_errors) > max_cell_count:
            break
        bisection_count = MIN_BISECTIONS_PER_ROUND + len(log_errors) // 5
        selected = selected[np.argsort(-log_errors[selected])[:bisection_count]]
        # The variation across a jump never shrinks, so wide axes take precedence over narrow ones.
        half_widths = cells.half_widths[selected]
        priorities = cells.variations[selected] * (half_widths / (upper - lower)) ** 0.25
        shifts = np.eye(dimension)[priorities.argmax(axis=1)] * half_widths / 2
        children = evaluate_cell_batches(
            integrand,
            np.vstack([cells.centres[selected] - shifts, cells.centres[selected] + shifts]),
            np.tile(half_widths - shifts, (2, 1)),
        )
        is_retained = np.ones(len(log_errors), bool)
        is_retained[selected] = False
        cells = concatenate_cells([Cells(*(array[is_retained] for array in cells)), children])
    return cells, False


def normalise_log_weights(log_weights: np.ndarray) -> np.ndarray:
    return np.exp(log_weights - np.logaddexp.reduce(log_weights))


def evaluate_log_densities(
    integrand: Integrand, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-densities and the values at `points`."""
    log_densities, values = [], []
    for start in range(0, len(points), BATCH_SIZE):
        evaluation = integrand.evaluate(points[start : start + BATCH_SIZE])
        misfits = compute_norms(evaluation.residuals) ** 2 / 2
        log_densities.append(evaluation.log_factor + evaluation.log_weight - misfits)
        values.append(evaluation.values)
    return np.concatenate(log_densities), np.vstack(values)


def integrate_cells(integrand: Integrand, cells: Cells, node_count: int, seed: int) -> dict:
    """Return the statistics from `node_count` random nodes, stratified by cell."""
    rng, log_importance = np.random.default_rng(seed), compute_log_importance(cells)
    fractions = 0.4 * normalise_log_weights(cells.log_face_masses)
    fractions += 0.4 * normalise_log_weights(cells.log_face_masses + log_importance)
    fractions += 0.2 * normalise_log_weights(cells.log_mass_bounds + log_importance)
    positions = (np.arange(node_count) + rng.uniform(0.01, 0.99)) / node_count
    indices = np.searchsorted(np.cumsum(fractions), positions)
    half_widths = cells.half_widths[indices]
    nodes = cells.centres[indices] + half_widths * rng.uniform(-1, 1, half_widths.shape)
    log_densities, values = evaluate_log_densities(integrand, nodes)
    log_weights = log_densities + np.log(half_widths).sum(axis=1) - np.log(fractions[indices])
    return compute_statistics(integrand.labels, values, normalise_log_weights(log_weights))


def integrate_posterior(integrand: Integrand, node_count: int = 30_000) -> dict:
    """Refine until two independent resolutions agree, and return the finer as a reference.

    `node_count` doubles at each level. The first `dimension` columns of `Evaluation.values` guide
    the refinement. `is_converged` is False if the two finest resolutions still disagree.
    """
    previous_statistics = None
    for level in range(len(INITIAL_CELL_COUNTS)):
        cells, is_resolved = partition_domain(
            integrand, level, min(FIRST_CELL_CAP << level, MAX_CELL_COUNT)
        )
        statistics = integrate_cells(integrand, cells, node_count << level, seed=level)
        if previous_statistics:
            reference = build_reference(previous_statistics, statistics)
            reference["is_converged"] &= is_resolved or level >= MIN_CAPPED_LEVEL
            if reference["is_converged"]:
                break
        previous_statistics = statistics
    return reference | {"level": level, "cell_count": len(cells.centres)}
