"""Selection of the sample rows (a mask) that determine a vector in the span of a basis."""

import numpy as np
import scipy.linalg

from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.backend import is_device_array

MASKS = ("eim", "bpim", "gappy", "none")
MAX_CANDIDATE_ROWS = 8  # whose condition number is computed exactly, for each row added
MAX_EXCHANGES = 400


def select_eim_rows(modes: Floats) -> Ints:
    """Return the rows of the empirical interpolation method (EIM), one for each of `modes`.

    Each row is where the next mode has the largest interpolation error. That is the pivot order of
    Gaussian elimination, which cannot select a row twice.
    """
    order = np.arange(len(modes))
    if modes.size:
        for i, j in enumerate(scipy.linalg.lapack.dgetrf(modes)[1]):
            order[[i, j]] = order[[j, i]]
    return order[: modes.shape[1]]


def compute_pivot_ratios(modes: Floats, pivots: Floats) -> Floats:
    """Return each row's largest ratio of its interpolation error to the pivot's, over the steps.

    `pivots` holds the modes at the selected rows. Those are the EIM rows of `modes` if no ratio
    exceeds 1.
    """
    errors = np.linalg.inv(scipy.linalg.lu(pivots)[2]).T @ modes.T
    return np.maximum(errors.max(axis=0), -errors.min(axis=0))


def select_candidate_rows(modes: Floats, fraction: float) -> Ints:
    """Return the EIM rows of a block, and a `fraction` of its rows sampled by leverage."""
    if is_device_array(modes):
        from retrodict.numerics.partition.device_blocks import find_pivot_rows

        squares, pivot_rows = (modes * modes).sum(axis=1), np.asarray(find_pivot_rows(modes))
    else:
        squares, pivot_rows = np.einsum("ij,ij->i", modes, modes), select_eim_rows(modes)
    leverage = np.cumsum(np.asarray(squares))
    count = int(np.ceil(fraction * len(modes)))
    sampled_rows = np.searchsorted(leverage, leverage[-1] * (np.arange(count) + 0.5) / count)
    return np.union1d(pivot_rows, sampled_rows)


def select_bpim_rows(modes: Floats, remainder: Floats) -> Ints:
    """Return the rows that bring interpolation closest to projection of the snapshots (BPIM).

    From the EIM rows, it makes the best exchange of one row until none gains 0.1%. `modes` are
    orthonormal, so the cost is |(Z Φ)⁻¹ Z R|², with R the `remainder` of the snapshots outside
    their span.
    """
    rows = select_eim_rows(modes)
    if not (rows.size and remainder.size):
        return rows
    # Rows where every mode is tiny could be selected only through round-off.
    leverage = np.einsum("ij,ij->i", modes, modes)
    pool = np.union1d(np.flatnonzero(leverage > 1e-3 * leverage.max()), rows)
    modes, remainder, rows = modes[pool], remainder[pool], np.searchsorted(pool, rows)
    for _ in range(MAX_EXCHANGES):
        inverse = np.linalg.inv(modes[rows])
        excess = inverse @ remainder[rows]
        error, cardinal = remainder - modes @ excess, modes @ inverse
        # Row p in place of row i adds inverse[:, i] error[p] / cardinal[p, i] to the excess.
        cardinal[np.abs(cardinal) < 1e-3] = np.inf
        squares = np.einsum("ij,ij->i", error, error)[:, None] * np.sum(inverse**2, axis=0)
        change = (2 * error @ (excess.T @ inverse) + squares / cardinal) / cardinal
        p, i = np.unravel_index(change.argmin(), change.shape)
        if change[p, i] > -1e-3 * np.sum(excess**2):
            break
        rows[i] = p
    return pool[rows]


def select_gappy_rows(modes: Floats, row_count: int) -> Ints:
    """Return the EIM rows, extended greedily to `row_count` to minimise the condition of Z Φ.

    This is the greedy mask of gappy POD and missing point estimation. Candidates are screened by
    their component along the smallest singular direction, which bounds their gain.
    """
    rows = list(select_eim_rows(modes))
    gram = modes[rows].T @ modes[rows]
    while 0 < len(rows) < min(row_count, len(modes)):
        scores = np.abs(modes @ np.linalg.eigh(gram)[1][:, 0])
        scores[rows] = -1
        candidate_count = min(MAX_CANDIDATE_ROWS, len(modes) - len(rows))
        candidates = np.argpartition(-scores, candidate_count - 1)[:candidate_count]
        grams = gram + modes[candidates, :, None] * modes[candidates, None, :]
        eigenvalues = np.linalg.eigvalsh(grams)
        best = int(np.argmax(eigenvalues[:, 0] / eigenvalues[:, -1]))
        rows.append(candidates[best])
        gram = grams[best]
    return np.array(rows, dtype=np.intp)
