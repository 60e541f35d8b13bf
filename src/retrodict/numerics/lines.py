"""Detection of lines: chains of nodes that are coupled far more strongly than any others."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator

MAX_LINE_NODES = 128
MIN_LINK_RATIO = 2.1  # of a link's strength to that of a coupling across lines
SAMPLED_ROWS, MIN_DOMINANCE = 100, 3.5  # bilinear and trilinear thin cells have a ratio of about 4


def find_lines(strength: Operator, line_neighbour_count: int = 2) -> tuple[Ints, Ints]:
    """Return each node's line and its position along it. A node without links is its own line.

    `strength` is a square sparse matrix, whose positive off-diagonal entries are the couplings. Two
    nodes are linked if each is among the other's two strongest, and dominates its couplings across
    lines. At most `line_neighbour_count` of a node's neighbours lie on its own line.
    """
    size = strength.shape[0]
    neighbours, values = _find_strongest(sp.csr_array(strength), line_neighbour_count + 1)
    ranks, nodes = np.nonzero(values[:2] > MIN_LINK_RATIO * values[-1])
    links = sp.csr_array((np.ones(len(nodes)), (nodes, neighbours[ranks, nodes])), (size, size))
    links = sp.csr_array(links.multiply(links.T))
    chains = connected_components(links, False)[1]
    order = reverse_cuthill_mckee(links, True)  # which follows each chain from one of its ends
    order = order[np.argsort(chains[order], kind="stable")]
    offsets = np.arange(size) - np.searchsorted(chains[order], chains[order])
    lines, positions = np.empty((2, size), int)
    positions[order] = offsets % MAX_LINE_NODES
    lines[order] = np.cumsum(positions[order] == 0) - 1
    return lines, positions


def has_lines(matrix: Operator) -> bool:
    """Return whether most of a sample of rows of the CSR `matrix` have two dominant couplings."""
    rows = np.arange(0, matrix.shape[0], 1 + matrix.shape[0] // SAMPLED_ROWS)
    couplings = -matrix[rows]
    largest = np.zeros((len(rows), 3))
    for values, row in zip(largest, np.split(couplings.data, couplings.indptr[1:-1]), strict=True):
        values[:] = np.sort(np.r_[0, 0, 0, row])[-3:]
    return bool(np.mean(largest[:, 1] > MIN_DOMINANCE * largest[:, 0]) > 0.5)


def _find_strongest(strength: Operator, count: int) -> tuple[Ints, Floats]:
    """Return the columns and values, (count, rows), of each row's largest off-diagonal entries.

    The value is zero where a row has fewer than `count` positive entries.
    """
    strength = strength.copy()
    strength.data = np.fmax(strength.data, 0)
    strength = strength + sp.eye_array(strength.shape[0])  # so that no row is empty
    starts, lengths = strength.indptr[:-1], np.diff(strength.indptr)
    rows = np.repeat(np.arange(len(starts)), lengths)
    remaining = np.where(strength.indices == rows, 0, strength.data)
    columns, values = [], []
    for _ in range(count):
        values.append(np.maximum.reduceat(remaining, starts))
        maxima = np.flatnonzero(remaining == np.repeat(values[-1], lengths))
        entries = maxima[np.searchsorted(maxima, starts)]
        columns.append(strength.indices[entries])
        remaining[entries] = 0
    return np.array(columns), np.array(values)
