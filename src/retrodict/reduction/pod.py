"""Proper orthogonal decomposition in a given inner product, of snapshots in memory or on disk."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator
from retrodict.storage.column_blocks import compute_inner_products
from retrodict.storage.row_blocks import (
    Matrix,
    apply_operator,
    build_mapped_matrix,
    compute_stacked_r_factor,
    find_column_peaks,
    get_local_indices,
    map_row_blocks,
    multiply_transposed,
    sum_row_blocks,
)

ROUND_OFF = 1e-12  # singular values below this fraction of the snapshots' norm are dropped

Fields = Mapping[str, Ints | None]  # rows in increasing order; None is all of them


class Basis(NamedTuple):
    """A POD basis, with the spectrum and the number of modes of each field."""

    modes: Matrix  # (rows, count), orthonormal in the product
    spectra: dict[str, Floats]  # for each field, all its singular values above round-off
    counts: dict[str, int]  # for each field, the modes kept
    note: str  # why there are fewer modes than were asked for


def compute_mode_weights(r: Floats, min_scale: float = 0.0) -> tuple[Floats, Floats]:
    """Return the matrix that maps snapshots to their modes, and their singular values.

    `r` is the snapshots' R factor. Values below `ROUND_OFF` times the largest, or times `min_scale`
    if that is larger, are dropped.
    """
    _, values, right = np.linalg.svd(r, full_matrices=False)
    rank = int(np.sum(values > ROUND_OFF * values.max(initial=min_scale)))
    return right[:rank].T / values[:rank], values[:rank]


def choose_mode_counts(
    spectra: Mapping[str, Floats], count: int | None, tolerance: float
) -> tuple[dict[str, int], str]:
    """Return the number of modes of each field, and a note if there are fewer than `count`.

    The fields compete by singular values relative to their own largest, down to `tolerance`.
    """
    relative = {name: values / values[:1] for name, values in spectra.items()}
    ranked = np.sort(np.concatenate(list(relative.values())))[::-1]
    cutoff = max(tolerance, ranked[count - 1] if count and count <= len(ranked) else 0.0)
    note = f"{count} modes were asked for, but the snapshots span only {len(ranked)}."
    counts = {name: int(np.sum(values >= cutoff)) for name, values in relative.items()}
    return counts, note * (count is not None and count > len(ranked))


def compute_pod(
    snapshots: Matrix,
    count: int | None = None,
    *,
    tolerance: float = 0.0,
    product: Operator | None = None,
    fields: Fields | None = None,
    offset: Matrix | None = None,
) -> Basis:
    """Return at most `count` modes of the columns of `snapshots`, down to a relative `tolerance`.

    Each of `fields` is scaled by its own size and gets its own modes, at least one if it varies at
    all. `offset` is the column that has been subtracted from the snapshots.

    One sweep finds the Euclidean modes by QR. They are well conditioned, so a second can change to
    the product through their Gram matrix.
    """
    groups: Fields = fields or {"": None}

    def factorise_block(rows: slice, block: Floats, *mean: Floats) -> list[tuple[Floats, Any]]:
        """Return each field's R factor of `block`, and its sum of squares of `mean`."""
        field_rows = (_get_field_rows(index, rows) for index in groups.values())
        return [
            (compute_stacked_r_factor(block[local]), sum((m[local] ** 2).sum() for m in mean))
            for local in field_rows
        ]

    euclidean_pods = []
    for blocks in zip(
        *map_row_blocks(factorise_block, snapshots, *[offset] * (offset is not None)), strict=True
    ):
        r_factors, squares = zip(*blocks, strict=True)
        offset_scale = 10 * np.sqrt(sum(squares) * snapshots.shape[1])
        euclidean_pods.append(
            compute_mode_weights(compute_stacked_r_factor(*r_factors), offset_scale)
        )
    ranks = [len(values) for _, values in euclidean_pods]
    euclidean_modes = _separate_fields(
        snapshots @ np.hstack([weights for weights, _ in euclidean_pods]), groups, ranks
    )
    if product is None:
        gram = sum_row_blocks(lambda _, u: multiply_transposed(u, u), euclidean_modes)
    else:
        gram = compute_inner_products(
            euclidean_modes,
            apply_operator(product, euclidean_modes),
        )

    spectra, rotations = {}, []
    for name, columns, (_, values) in zip(
        groups, _build_column_slices(ranks), euclidean_pods, strict=True
    ):
        try:
            root = scipy.linalg.cholesky(gram[columns, columns])
        except np.linalg.LinAlgError:
            raise InputError("The model's mass matrix is not positive definite.") from None
        left, spectra[name], _ = np.linalg.svd(root * values)
        rotations.append(scipy.linalg.solve_triangular(root, left))
    counts, note = choose_mode_counts(spectra, count, tolerance)
    rotation = scipy.linalg.block_diag(
        *(t[:, :n] for t, n in zip(rotations, counts.values(), strict=True))
    )
    return Basis(
        euclidean_modes @ rotation.reshape(sum(ranks), sum(counts.values())), spectra, counts, note
    )


def _get_field_rows(index: Ints | None, rows: slice) -> Ints | slice:
    """Return a field's `index` relative to the block `rows`, as a slice if it covers them."""
    local = slice(None) if index is None else get_local_indices(index, rows)
    return local if isinstance(local, slice) or len(local) < rows.stop - rows.start else slice(None)


def _build_column_slices(counts: list[int]) -> list[slice]:
    """Return consecutive slices with the lengths `counts`."""
    return [slice(end - n, end) for n, end in zip(counts, np.cumsum(counts), strict=True)]


def _separate_fields(columns: Matrix, fields: Fields, counts: list[int]) -> Matrix:
    """Return `columns`, with each field's `counts` columns zero in the other fields' rows."""
    if len(fields) == 1:
        return columns

    def separate_block(rows: slice, block: Floats) -> Floats:
        """Return `block` with only each field's rows of its own columns."""
        separated = np.zeros_like(block)
        for index, field_columns in zip(fields.values(), _build_column_slices(counts), strict=True):
            field_rows = _get_field_rows(index, rows)
            separated[field_rows, field_columns] = block[field_rows, field_columns]
        return separated

    return build_mapped_matrix(separate_block, sum(counts), columns)


def compute_dual_basis(
    basis: Basis, fields: Fields, product: Operator, states: Matrix
) -> tuple[Matrix, Floats]:
    """Return the dual basis, and weights that make coefficients relative to `states`.

    The transpose of the dual basis maps a state to its coefficients.
    """
    counts = list(basis.counts.values())

    def find_block_maxima(rows: slice, modes: Floats, states: Floats) -> Floats:
        """Return the largest magnitude in a block of each mode, and of the states in its field."""
        sizes = [
            find_column_peaks(states[_get_field_rows(index, rows)]).max(initial=1e-300)
            for index in fields.values()
        ]
        return np.array([find_column_peaks(modes), np.repeat(sizes, counts)])

    peaks, sizes = np.max(map_row_blocks(find_block_maxima, basis.modes, states), axis=0)
    return _separate_fields(apply_operator(product, basis.modes), fields, counts), peaks / sizes
