"""Randomised linear algebra on operators that are available only through their products."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats

Product = Callable[[Floats], Floats]

OVERSAMPLING = 10
MIN_BLOCK_ROWS = 40
LANCZOS_BLOCK_ROWS = 8
MAX_EXACT_NORM_COLUMNS = 6000
DEFLATION_RANK, MIN_PROBES, MAX_PROBES, NORM_ERROR = 128, 64, 1024, 0.01
MAX_BLOCK_ELEMENTS = 2**22
ROUND_OFF = 1e-13  # of an eigenvalue found from a Gram matrix, relative to the largest


class Eigenpairs(NamedTuple):
    """The leading eigenvalues and eigenvectors of a positive semi-definite matrix."""

    values: Floats  # (rank,), descending
    vectors: Floats  # (rank, dim), orthonormal rows

    def take_leading(self, rank: int) -> Self:
        """Return the first `rank` eigenpairs."""
        return type(self)(self.values[:rank], self.vectors[:rank])

    def take_above(self, floor: float) -> Self:
        """Return the eigenpairs whose eigenvalues exceed `floor`."""
        return self.take_leading(int((self.values > floor).sum()))

    @property
    def root(self) -> Floats:
        """The rows F for which FᵀF is this matrix."""
        return np.sqrt(self.values)[:, None] * self.vectors


def compute_gram_eigenpairs(
    rows: Floats, floor: float = 0.0, max_rank: int | None = None
) -> Eigenpairs:
    """Return at most `max_rank` eigenpairs of rowsᵀ rows that exceed `floor` and round-off."""
    if not rows.size:
        return Eigenpairs(np.empty(0), rows[:0])
    is_wide = len(rows) < rows.shape[1]
    values, vectors = scipy.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows, driver="evd")
    pairs = Eigenpairs(values[::-1], vectors.T[::-1]).take_leading(
        len(values) if max_rank is None else max_rank
    )
    min_value = floor if max_rank is None else max(floor, pairs.values.min(initial=np.inf))
    if min_value < 1e3 * ROUND_OFF * values[-1]:  # the Gram matrix cannot resolve these
        _, sigma, right = np.linalg.svd(rows, full_matrices=False)
        pairs = Eigenpairs(sigma**2, right).take_leading(len(pairs.values))
        return pairs.take_above(max(floor, (ROUND_OFF * sigma[0]) ** 2))
    pairs = pairs.take_above(floor)
    if not is_wide:
        return pairs._replace(vectors=pairs.vectors.copy())
    vectors = pairs.vectors @ rows / np.sqrt(pairs.values)[:, None]
    return pairs._replace(vectors=1.5 * vectors - 0.5 * (vectors @ vectors.T) @ vectors)


def compute_mean_eigenpairs(
    factors: Iterable[Floats], count: int, floor: float, max_rank: int
) -> Eigenpairs:
    """Return at most `max_rank` eigenpairs above `floor` of the mean of FᵀF.

    The mean is over the `count` matrices F in `factors`. About twice `max_rank` rows are in memory
    at a time.
    """
    buffer: list[Floats] = []
    for rows in factors:
        buffer.append(rows / np.sqrt(count))
        if sum(map(len, buffer)) > 2 * max_rank:
            buffer = [
                compute_gram_eigenpairs(np.vstack(buffer), floor / 10).take_leading(max_rank).root
            ]
    return compute_gram_eigenpairs(np.vstack(buffer), floor).take_leading(max_rank)


def compute_eigenpairs(
    product: Product,
    dim: int,
    rng: np.random.Generator,
    floor: float,
    max_rank: int,
    max_deflations: int = 3,
) -> Eigenpairs:
    """Return at most `max_rank` eigenpairs above `floor` of the matrix that `product` applies.

    `product` maps rows of length `dim` to rows. The method has two passes (Halko et al. 2011): the
    range is sketched in growing blocks until its smallest values are below the floor. The second
    pass also serves as Nyström's approximation.
    """
    basis, image = np.empty((0, dim)), np.empty((0, dim))
    max_basis_size = min(dim, max_rank + max(OVERSAMPLING, max_rank // 4))
    while True:
        count = min(max(MIN_BLOCK_ROWS, len(basis) // 2), max_basis_size - len(basis))
        sketch = product(rng.standard_normal((count, dim)))
        new_rows = scipy.linalg.qr(np.vstack([basis, sketch]).T, mode="economic")[0].T[len(basis) :]
        basis, image = np.vstack([basis, new_rows]), np.vstack([image, product(new_rows)])
        values, vectors = scipy.linalg.eigh(basis @ image.T)
        if len(basis) == max_basis_size or (values < floor / 3).sum() >= OVERSAMPLING:
            break
    resolved_mask = values > ROUND_OFF * max(values[-1], 1e-300)
    pairs = compute_gram_eigenpairs(
        (vectors[:, resolved_mask] / np.sqrt(values[resolved_mask])).T @ image, floor
    ).take_leading(max_rank)
    if not 0 < floor < 100 * ROUND_OFF * values[-1] or not max_deflations:
        return pairs
    # Round-off in the largest values hides some above `floor`, so deflate the largest and repeat.
    dominant = pairs.take_above(1e-6 * values[-1])
    if len(dominant.values) == max_rank:
        return dominant

    def apply_deflated(rows: Floats) -> Floats:
        """Return the product with `rows`, with the dominant eigenvectors projected out."""
        return _project_out(product(_project_out(rows, dominant.vectors)), dominant.vectors)

    remaining = compute_eigenpairs(
        apply_deflated, dim, rng, floor, max_rank - len(dominant.values), max_deflations - 1
    )
    return compute_gram_eigenpairs(np.vstack([dominant.root, remaining.root]), floor)


def compute_lanczos_eigenpairs(
    product: Product, dim: int, rng: np.random.Generator, floor: float, max_rank: int
) -> Eigenpairs:
    """Return the result of `compute_eigenpairs` by block Lanczos, from fewer products.

    Each product both extends the basis and gives a block of the projected matrix. The blocks are
    smaller and sequential, so this suits only expensive products, which may be inexact.
    """
    max_basis_size = min(dim, max_rank + max(3 * LANCZOS_BLOCK_ROWS, max_rank // 2))
    basis, projected = np.empty((0, dim)), np.empty((0, 0))
    while len(basis) < max_basis_size:
        # A Krylov sequence finds no more equal eigenvalues than its block has rows, so new random
        # probes test the complement of the basis.
        image = _project_out(product(rng.standard_normal((LANCZOS_BLOCK_ROWS, dim))), basis)
        if len(basis) and np.linalg.norm(image, 2) < 3 * floor * np.sqrt(LANCZOS_BLOCK_ROWS):
            break
        initial_size, largest_value = len(basis), np.inf
        while len(basis) < max_basis_size and largest_value > floor:
            rows = _extend_basis(basis, image[: max_basis_size - len(basis)], rng)
            basis, image = np.vstack([basis, rows]), product(rows)
            # Only the lower triangle is set: the later product has the smaller absolute error.
            projected = np.vstack([np.pad(projected, [(0, 0), (0, len(rows))]), image @ basis.T])
            largest_value = np.linalg.eigvalsh(image @ rows.T)[-1]
        if len(basis) - initial_size <= LANCZOS_BLOCK_ROWS:
            break
    values, vectors = np.linalg.eigh(projected)
    pairs = Eigenpairs(values[::-1], vectors.T[::-1]).take_leading(max_rank)
    pairs = pairs.take_above(max(floor, ROUND_OFF * values[-1]))
    return pairs._replace(vectors=pairs.vectors @ basis)


def _project_out(rows: Floats, basis: Floats) -> Floats:
    """Return `rows` without their components along the orthonormal rows of `basis`."""
    return rows - rows @ basis.T @ basis


def _extend_basis(basis: Floats, rows: Floats, rng: np.random.Generator) -> Floats:
    """Return as many orthonormal rows as `rows`, which add their span to that of `basis`.

    Random directions replace any that `rows` lack.
    """
    rows = rows + (1e-14 * np.abs(rows).max() or 1.0) * rng.standard_normal(rows.shape)
    for _ in range(2):
        rows = np.linalg.qr(_project_out(_project_out(rows, basis), basis).T)[0].T
    return rows


def estimate_row_norms(product: Product, transposed: Product, size: int) -> Floats:
    """Return the norm of each row of a square matrix with `size` rows.

    `product` and `transposed` apply the matrix and its transpose to columns. The result is exact
    for a small matrix. For a large one it is exact on the leading directions and estimated on the
    rest, to a standard error of 1% if `MAX_PROBES` allows, and of at most 2.2%.
    """
    block_size = max(1, MAX_BLOCK_ELEMENTS // size)

    def sum_squares(columns: Iterable[Floats]) -> Floats:
        """Return each row's sum of squares of the products with the blocks in `columns`."""
        return np.sum([np.sum(product(block) ** 2, axis=1) for block in columns], axis=0)

    if size <= MAX_EXACT_NORM_COLUMNS:
        identity_blocks = (
            np.eye(size, min(block_size, size - i), -i) for i in range(0, size, block_size)
        )
        return np.sqrt(sum_squares(identity_blocks))
    rng = np.random.default_rng(0)
    leading = scipy.linalg.qr(
        transposed(rng.standard_normal((size, DEFLATION_RANK))), mode="economic"
    )[0]

    def sum_probe_squares(probe_count: int) -> Floats:
        """Return `sum_squares` of `probe_count` Gaussian probes orthogonal to `leading`."""
        probes = (
            rng.standard_normal((size, n))
            for n in np.diff(np.r_[0:probe_count:block_size, probe_count])
        )
        return sum_squares(probe - leading @ (leading.T @ probe) for probe in probes)

    exact, sampled = sum_squares([leading]), sum_probe_squares(MIN_PROBES)
    sampled_fraction = np.quantile(sampled / np.maximum(MIN_PROBES * exact + sampled, 1e-300), 0.99)
    probe_count = int(np.clip((sampled_fraction / NORM_ERROR) ** 2 / 2, MIN_PROBES + 1, MAX_PROBES))
    return np.sqrt(exact + (sampled + sum_probe_squares(probe_count - MIN_PROBES)) / probe_count)
