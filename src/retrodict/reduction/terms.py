"""Masked projection of one term, which approximates its integral from values at a few points."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.reduction import masks
from retrodict.reduction.options import OVERSAMPLING, ReductionOptions
from retrodict.reduction.pod import choose_mode_counts, compute_mode_weights
from retrodict.storage.row_blocks import (
    Matrix,
    RowBlockMatrix,
    apply_operator,
    compute_stacked_r_factor,
    map_row_blocks,
    multiply_block,
    multiply_transposed,
    read_rows,
    select_block_rows,
)

MAX_EXACT_POINTS = 64  # a term with at most this many points is not masked
MAX_POOL_ROWS = 20_000  # candidate rows for a mask, in each sweep over a matrix on disk
MAX_SWEEPS = 6
REMAINDER_CUTOFF = 1e-2  # for the singular values beyond the modes, relative to their largest


class Mask(NamedTuple):
    """A term's sample points, their test tensor, its spectrum and any note on its size."""

    points: Ints
    test: Floats  # (modes, components, points): integrates the values there against each mode
    spectrum: Floats
    note: str


def sample_state_inputs(term: Term, points: Ints, modes: Matrix) -> Floats:
    """Return D Φ at `points`, shape (state inputs, points, modes)."""
    rows = [
        d[points] @ modes
        if sp.issparse(d) and not isinstance(modes, RowBlockMatrix)
        else read_rows(apply_operator(d, modes), points)
        for d in term.state
    ]
    return np.reshape(rows, (len(term.state), len(points), modes.shape[1]))


def apply_derivatives(derivatives: Floats, inputs: Floats) -> Floats:
    """Return S v, shape (components, points, count).

    `derivatives` S has shape (components, inputs, points), and the state `inputs` v have shape
    (state inputs, points, count).
    """
    return np.einsum("oip,ipk->opk", derivatives[:, : len(inputs)], inputs)


def build_test_matrices(term: Term, modes: Matrix) -> list[Matrix]:
    """Return Eᵀ V for each component, shape (points, modes), where V is `modes`."""
    return [apply_operator(e, modes) for e in term.transposed_test]


def build_test_tensor(term: Term, modes: Matrix) -> Floats:
    """Return Vᵀ E at every point, shape (modes, components, points), where V is `modes`."""
    return np.stack([np.asarray(matrix).T for matrix in build_test_matrices(term, modes)], axis=1)


@dataclass(frozen=True)
class _TermModes:
    """A term's modes as combinations of its snapshots, scaled to be orthonormal."""

    term: Term
    component_norms: Floats
    weights: Floats  # (snapshots, columns): `mode_count` modes, then any remainder
    mode_count: int

    def compute_scale(self, rows: slice | Ints) -> Floats:
        """Return the scale of the values at `rows`, shape (components, points or 1, 1)."""
        return _compute_root_weights(self.term, rows) / self.component_norms[:, None, None]

    def __call__(self, rows: slice, values: Floats) -> Floats:
        """Return the scaled combinations of `values`, shape (components, points, columns)."""
        components = _split_components(values, len(self.component_norms))
        products = [multiply_block(component, self.weights) for component in components]
        block = get_backend(values).xp.stack(products) if len(products) > 1 else products[0][None]
        block *= self.compute_scale(rows)
        return block

    def flatten_modes(self, block: Floats) -> Floats:
        """Return the modes in `block`, shape (components × points, modes)."""
        return block.reshape(-1, block.shape[2])[:, : self.mode_count]

    def sample_block(
        self, fraction: float, rows: slice, values: Floats, *tests: Floats
    ) -> tuple[Ints, Floats, Floats]:
        """Return a `fraction` of a block's points, the modes there, and the block's integrals."""
        block, scale = self(rows, values), self.compute_scale(rows)
        components = zip(tests, block[..., : self.mode_count], scale, strict=True)
        integrals = sum(
            multiply_transposed(t if len(s) == 1 else t / s, f) / (s if len(s) == 1 else 1)
            for t, f, s in components
        )
        points = np.arange(block.shape[1])
        if fraction < 1:
            points = np.unique(
                masks.select_candidate_rows(self.flatten_modes(block), fraction) % len(points)
            )
            block = _select_points(block, points)
        return rows.start + points, block, np.array(integrals)

    def find_pivot_candidates(
        self, pivots: Floats, fraction: float, rows: slice, values: Floats
    ) -> tuple[Ints, Floats, float]:
        """Return the points closest to replacing one of `pivots`, and the modes there.

        The third result is the block's largest pivot ratio.
        """
        block = self(rows, values)
        ratios = (
            masks.compute_pivot_ratios(self.flatten_modes(block), pivots)
            .reshape(len(block), -1)
            .max(axis=0)
        )
        candidates = np.flatnonzero(ratios > 0.8)
        max_points = 1 + int(8 * fraction * len(ratios))
        points = candidates[np.argsort(-ratios[candidates], kind="stable")[:max_points]]
        return rows.start + points, _select_points(block, points), ratios.max()


def _split_components(values: Floats, component_count: int) -> list[Floats]:
    """Return the columns of `values` for each of `component_count` components."""
    width = values.shape[1] // component_count
    return [values[:, i * width : (i + 1) * width] for i in range(component_count)]


def _select_points(block: Floats, points: Ints) -> Floats:
    """Return `block`, shape (components, points, columns), at `points`, as a NumPy array."""
    return np.array([select_block_rows(component, points) for component in block])


def _compute_root_weights(term: Term, rows: slice | Ints) -> Floats:
    """Return the square roots of the relative quadrature weights at `rows`, as a column."""
    if term.weights is None:
        return np.ones((1, 1))
    return np.sqrt(np.maximum(term.weights[rows] / term.largest_weight, 1e-12))[:, None]


def _compute_r_factors(term: Term, rows: slice, values: Floats) -> list[Floats]:
    """Return the R factor of each component of the weighted `values` at `rows`."""
    weighted = values if term.weights is None else values * _compute_root_weights(term, rows)
    return [
        compute_stacked_r_factor(component)
        for component in _split_components(weighted, len(term.test))
    ]


def choose_mask(term: Term, values: Matrix, modes: Matrix, options: ReductionOptions) -> Mask:
    """Return the mask of `term`, tested against `modes`, by the method in `options`.

    `values` holds the term's snapshots, shape (points, components × count).
    """
    component_count = len(term.test)
    factors = [
        compute_stacked_r_factor(*blocks)
        for blocks in zip(*map_row_blocks(partial(_compute_r_factors, term), values), strict=True)
    ]
    norms = np.array([np.linalg.norm(r) or 1.0 for r in factors])
    weights, spectrum = compute_mode_weights(
        compute_stacked_r_factor(*map(np.divide, factors, norms))
    )
    requested_count = options.term_modes or (
        options.points and int(np.ceil(options.points / OVERSAMPLING))
    )
    counts, note = choose_mode_counts(
        {"": spectrum}, requested_count, options.get_cutoff(requested_count)
    )
    mode_count = counts[""]

    if options.mask == "none" or term.point_count <= max(requested_count or 0, MAX_EXACT_POINTS):
        return Mask(np.arange(term.point_count), build_test_tensor(term, modes), spectrum, "")
    if mode_count == 0:  # the term vanishes at every snapshot
        return Mask(np.arange(1), np.zeros((modes.shape[1], component_count, 1)), spectrum, note)
    tail = spectrum[mode_count:]
    remainder = (weights * spectrum)[:, mode_count:][:, tail > REMAINDER_CUTOFF * tail[:1]]
    weights = np.hstack([weights[:, :mode_count], *[remainder] * (options.mask == "bpim")])
    term_modes = _TermModes(term, norms, weights, mode_count)
    pool, pool_modes, integrals = _collect_candidates(term_modes, values, modes, options)
    if options.mask == "gappy":
        rows = masks.select_gappy_rows(
            term_modes.flatten_modes(pool_modes),
            options.points or int(np.ceil(OVERSAMPLING * mode_count)),
        )
    elif options.mask == "bpim":
        rows = masks.select_bpim_rows(
            term_modes.flatten_modes(pool_modes), np.concatenate(pool_modes)[:, mode_count:]
        )
    else:
        rows = masks.select_eim_rows(term_modes.flatten_modes(pool_modes))
    selected = np.unique(rows % len(pool))  # a point gives all its components at once
    sampled_modes = term_modes.flatten_modes(pool_modes[:, selected])
    fit = np.linalg.pinv(sampled_modes).reshape(mode_count, component_count, -1)
    test = np.tensordot(integrals, fit * term_modes.compute_scale(pool[selected])[..., 0], 1)
    return Mask(pool[selected], test, spectrum, note)


def _collect_candidates(
    term_modes: _TermModes, values: Matrix, modes: Matrix, options: ReductionOptions
) -> tuple[Ints, Floats, Floats]:
    """Return the candidate points, the term's modes there, and their integrals against `modes`.

    In memory all points are candidates. On disk they are a sample of each block. For the EIM,
    further sweeps add any point that would replace a pivot, so that the mask equals the one among
    all points.
    """
    pool_fraction = max(MAX_POOL_ROWS, 4 * (options.points or 0)) / (
        len(values) * len(term_modes.component_norms)
    )
    fraction = min(pool_fraction, 1.0) if isinstance(values, RowBlockMatrix) else 1.0
    points, blocks, integrals = zip(
        *map_row_blocks(
            partial(term_modes.sample_block, fraction),
            values,
            *build_test_matrices(term_modes.term, modes),
        ),
        strict=True,
    )
    pool, pool_modes = np.concatenate(points), np.concatenate(blocks, axis=1)
    for _ in range(MAX_SWEEPS if fraction < 1 and options.mask == "eim" else 0):
        pivots = term_modes.flatten_modes(pool_modes)[
            masks.select_eim_rows(term_modes.flatten_modes(pool_modes))
        ]
        points, blocks, max_ratios = zip(
            *map_row_blocks(partial(term_modes.find_pivot_candidates, pivots, fraction), values),
            strict=True,
        )
        if max(max_ratios) < 1 + 1e-6:
            break
        pool, unique_indices = np.unique(np.concatenate([pool, *points]), return_index=True)
        pool_modes = np.concatenate([pool_modes, *blocks], axis=1)[:, unique_indices]
    return pool, pool_modes, np.sum(integrals, axis=0)
