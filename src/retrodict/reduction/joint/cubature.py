"""Empirical cubature: a few points with positive weights (Farhat et al. 2014).

The weights reproduce the snapshots' integrals against the adjoints, and so keep the error of the
log-likelihood small. Fitted to the whole physics, the reduced equations stay monotone if the full
ones are, and so can be solved anywhere. Fitted to the remainder after an exact linearisation about
the centre, they need far fewer points, but hold only near it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import matmul

import numpy as np

from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, Ints
from retrodict.reduction.joint.centre import CentreLinearisation
from retrodict.reduction.joint.cores import Cubature, CubatureRule
from retrodict.reduction.joint.states import StateReduction
from retrodict.reduction.joint.training import SizeTarget, TrainingSet
from retrodict.reduction.joint.weights import fit_positive_weights
from retrodict.storage.column_blocks import (
    compute_inner_products,
    iter_column_blocks,
    map_columns,
    read_columns,
    split_into_blocks,
    take_columns,
)
from retrodict.storage.row_blocks import Matrix, materialise_matrix

TARGET_ROWS, MAX_MATRIX_ELEMENTS = 5000, 2**25  # of the least-squares problem
VALIDATION_ADJOINTS = 4  # adjoints against which each held-out snapshot is tested
# A term with at most the first number of points is integrated exactly. So is one with at most the
# second, if it has at most a tenth of all points.
MAX_EXACT_POINTS, MAX_MINOR_TERM_POINTS = 32, 512


def build_cubature(
    centre: CentreLinearisation,
    states: StateReduction,
    training: TrainingSet,
    latent: Floats,
    size_target: SizeTarget,
    fit_remainder: bool,
    rng: np.random.Generator,
) -> tuple[Cubature, list[int], float]:
    """Return the cubature core, the indices of the terms that it contains, and its error.

    `latent` holds g − origin for each snapshot. With `fit_remainder`, only the remainder after
    linearisation about `centre` is approximated.
    """
    terms = centre.terms
    integrands = _Integrands(centre, states, training, latent, fit_remainder)
    counts = np.array([term.point_count for term in terms])
    max_exact = min(
        max(MAX_EXACT_POINTS, min(MAX_MINOR_TERM_POINTS, counts.sum() / 10)),
        (size_target.requested_size or np.inf) / 2,
    )
    exact_mask = np.repeat(counts <= max_exact, counts)
    fit_indices = np.flatnonzero(~training.validation_mask)
    test_count = -(-TARGET_ROWS // len(fit_indices))
    tests = rng.permuted(np.tile(fit_indices, (len(fit_indices), 1)), axis=1)[:, :test_count]
    tests[:, 0] = fit_indices

    def iter_fit_rows() -> Iterator[Floats]:
        """Yield each fitted snapshot's weighted rows of the least-squares matrix."""
        for i, adjoint_indices in zip(fit_indices, tests, strict=True):
            yield np.sqrt(training.weights[i]) * integrands(i, adjoint_indices)[:, ~exact_mask]

    weights, error = 1.0 * exact_mask, 0.0
    if not exact_mask.all():
        pool = _sample_candidates(
            iter_fit_rows, int((~exact_mask).sum()), MAX_MATRIX_ELEMENTS // tests.size, rng
        )
        validation_indices = np.flatnonzero(training.validation_mask)
        validation_rows = (
            integrands(i, np.roll(validation_indices, -k)[:VALIDATION_ADJOINTS])[:, ~exact_mask]
            for k, i in enumerate(validation_indices)
        )
        validation_matrix, validation_target = map(
            np.array, zip(*((rows[:, pool], rows.sum(1)) for rows in validation_rows), strict=True)
        )
        columns, target = np.empty((len(pool), *tests.shape)), np.empty(tests.shape)
        for i, rows in enumerate(iter_fit_rows()):
            columns[:, i], target[i] = rows.T[pool], rows.sum(axis=1)
        min_points = 0 if fit_remainder else 2 * len(states.bases.jacobian)
        size_target = size_target._replace(
            requested_size=size_target.requested_size
            and max(1, size_target.requested_size - int(exact_mask.sum()))
        )
        pool_weights, error = fit_positive_weights(
            columns.reshape(len(pool), -1),
            target.ravel(),
            size_target,
            min_points,
            lambda w: training.compute_validation_rms(
                np.sqrt(np.mean((validation_matrix @ w - validation_target) ** 2, axis=1))
            ),
        )
        weights[np.flatnonzero(~exact_mask)[pool]] = pool_weights
    term_weights = np.split(weights, counts.cumsum()[:-1])
    coefficient_norm = float(np.sqrt(training.compute_mean((states.coefficients**2).sum(axis=1))))
    return *_assemble_core(centre, states, term_weights, fit_remainder, coefficient_norm), error


class _Integrands:
    """Each point's contribution to a snapshot's residual, tested against adjoints."""

    def __init__(
        self,
        centre: CentreLinearisation,
        states: StateReduction,
        training: TrainingSet,
        latent: Floats,
        fit_remainder: bool,
    ) -> None:
        self._centre, self._fit_remainder, self._latent = centre, fit_remainder, latent
        self._deviations = _combine_columns(states.bases.trial, states.coefficients)
        adjoints = states.adjoint_coefficients
        # The adjoints alone would leave some modes without any stiffness.
        if not fit_remainder:
            deviations = states.coefficients
            adjoints = np.vstack([adjoints, deviations * np.std(adjoints) / np.std(deviations)])
        self._adjoints = _combine_columns(states.bases.test, adjoints)
        self._snapshot_count = len(latent)

    def __call__(self, i: np.intp, adjoint_indices: Ints) -> Floats:
        """Return the contributions for snapshot `i`, shape (adjoint indices, points)."""
        centre, blocks = self._centre, []
        u = centre.u + read_columns(self._deviations, slice(i, i + 1))[:, 0]
        snapshot_decoder = centre.decoder._replace(origin=centre.decoder.origin + self._latent[i])
        x = snapshot_decoder(0 * centre.v)
        latent = self._latent[i] - centre.v @ centre.decoder.directions
        # For the whole physics, every second test is a state, stored after the adjoints.
        offsets = self._snapshot_count * (np.arange(len(adjoint_indices)) % 2)
        adjoint_indices = adjoint_indices + offsets * (not self._fit_remainder)
        adjoints = take_columns(self._adjoints, adjoint_indices)
        for k, term in enumerate(centre.terms):
            w = term.gather_inputs(centre.layout, u, x)
            f = centre.equations.physics[k].evaluate("values", w, x)
            if self._fit_remainder:
                input_changes = (w - centre.inputs[k])[: len(term.state)]
                f = f - centre.values[k] - centre.compute_drift(k, latent)
                f -= np.einsum(
                    "oip,ip->op", centre.derivatives[k][:, : len(input_changes)], input_changes
                )
            else:
                f = f - centre.values[k]
            tested = map(term.evaluate_test_functions, iter_column_blocks(adjoints, f.size))
            blocks.append(np.vstack([np.einsum("opj,op->jp", block, f) for block in tested]))
        return np.nan_to_num(np.hstack(blocks), posinf=0, neginf=0)


def _combine_columns(basis: Matrix, coefficients: Floats) -> Matrix:
    """Return a column of `basis` times each row of `coefficients`, each contiguous in memory."""
    if isinstance(basis, np.ndarray):
        return (coefficients @ basis.T).T
    return materialise_matrix(basis @ coefficients.T)


def _sample_candidates(
    iter_rows: Callable[[], Iterator[Floats]],
    point_count: int,
    max_points: int,
    rng: np.random.Generator,
) -> Ints:
    """Return at most `max_points` point indices, sampled by their column norms in `iter_rows`."""
    if point_count <= max_points:
        return np.arange(point_count)
    squares = sum((block**2).sum(axis=0) for block in iter_rows())
    return np.sort(np.argsort(rng.exponential(size=point_count) / np.sqrt(squares))[:max_points])


def _assemble_core(
    centre: CentreLinearisation,
    states: StateReduction,
    weights: list[Floats],
    fit_remainder: bool,
    coefficient_norm: float,
) -> tuple[Cubature, list[int]]:
    """Return the core for each term's cubature `weights`, and the indices of its terms."""
    bases, terms, directions = states.bases, centre.terms, centre.decoder.directions
    point_indices = [np.flatnonzero(term_weights) for term_weights in weights]
    decoder, points = centre.sample_terms(point_indices)
    linear, drift = bases.jacobian, np.zeros((len(directions), len(bases.jacobian)))
    if not fit_remainder:
        linear = compute_inner_products(
            bases.test, map_columns(partial(matmul, centre.model.form.linear), bases.trial)
        )
    jacobian, total_drift, tensors = linear.copy(), drift.copy(), []
    for k, (term, indices) in enumerate(zip(terms, point_indices, strict=True)):
        state = _sample_modes(term.interpolate_state, bases.trial, indices, term.point_count)
        test = (
            _sample_modes(term.evaluate_test_functions, bases.test, indices, term.point_count)
            * weights[k][indices, None]
        )
        derivatives = centre.derivatives[k][:, : len(state), indices]
        change = np.einsum("oip,ipn->opn", derivatives, state)
        sampled_jacobian = np.tensordot(test, change, ((0, 1), (0, 1)))
        sampled_drift = exact_drift = 0 * drift
        if term.fields or centre.equations.physics[k].shared:
            sampled_drift, exact_drift = drift.copy(), drift.copy()
            for block in split_into_blocks(len(directions), term.point_count):
                drifts = np.array(
                    [centre.compute_drift(k, direction) for direction in directions[block]]
                )
                sampled_drift[block] = np.tensordot(drifts[..., indices], test)
                if fit_remainder:
                    loads = term.integrate(np.moveaxis(drifts, 0, -1))
                    exact_drift[block] = compute_inner_products(loads, bases.test)
        if fit_remainder:
            linear, drift = linear - sampled_jacobian, drift + exact_drift - sampled_drift
            total_drift += exact_drift
        else:
            jacobian += sampled_jacobian
            total_drift += sampled_drift
        tensors.append((state, test))
    scaling = np.linalg.pinv(jacobian).T
    term_indices = [k for k, indices in enumerate(point_indices) if indices.size]
    rules = tuple(
        CubatureRule(
            points[k],
            np.ascontiguousarray(tensors[k][0].reshape(-1, len(scaling)).T),
            tensors[k][1].reshape(-1, len(scaling)) @ scaling,
            centre.values[k][:, point_indices[k]],
            _get_bounds(terms[k]),
        )
        for k in term_indices
    )
    residual = centre.equations.compute_residual(centre.u, centre.x)
    offset = compute_inner_products(residual[:, None], bases.test)[0] @ scaling
    arrays = (
        offset,
        linear.T @ scaling,
        drift @ scaling,
        -total_drift @ scaling,
        np.array(coefficient_norm),
    )
    return Cubature(decoder, centre.v, *arrays, rules), term_indices


def _sample_modes(
    to_points: Callable[[Floats], Floats], modes: Matrix, indices: Ints, point_count: int
) -> Floats:
    """Return `to_points` of each of `modes` at the point `indices`, with modes on the last axis."""
    return np.dstack(
        [to_points(block)[:, indices] for block in iter_column_blocks(modes, point_count)]
    )


def _get_bounds(term: Term) -> Floats:
    """Return the bounds of the term's state inputs, or an empty array if none is finite."""
    bounds = np.array([term.lower, term.upper])
    return bounds if np.isfinite(bounds).any() else bounds[:0]
