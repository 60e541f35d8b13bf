"""Multifrontal LU against dense solves."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial import Delaunay

from retrodict.numerics.dissection import DissectionSolver


def build_random_system(is_symmetric):
    """Return an indefinite matrix on a random triangulation, and its solver."""
    rng = np.random.default_rng(0)
    points = rng.uniform(size=(90, 2))
    cells = Delaunay(points).simplices
    columns = rng.permutation(np.repeat(np.arange(90), rng.integers(0, 12, 90)))
    is_member = (cells[:, :, None] == columns).any(axis=1) * 1.0
    dense = (is_member.T @ is_member > 0) * rng.standard_normal((len(columns),) * 2)
    dense += 5 * np.eye(len(columns))
    if is_symmetric:
        dense += dense.T
    dense[:20], dense[:, 20:30] = np.eye(20, len(dense)), np.eye(len(dense), 10, -20)
    dense[20:30, 20:30] = np.eye(10)  # fixed unknowns, and unknowns that no other equation has
    dense *= 1 if is_symmetric else 10 ** rng.uniform(-6, 6, (len(columns), 1))
    return dense, DissectionSolver(
        sp.csr_array(dense), columns, cells, points[cells].mean(axis=1).T
    )


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_solutions_are_exact_if_entries_of_the_pattern_are_missing(shape, is_symmetric):
    dense, solver = build_random_system(is_symmetric)
    rng = np.random.default_rng(1)
    missing_mask = np.triu(rng.uniform(size=dense.shape) < 0.1, 1)
    dense[missing_mask | missing_mask.T] = 0
    factor, expected = solver(sp.csr_array(dense)), rng.standard_normal((len(dense), *shape))
    np.testing.assert_allclose(factor.solve(dense @ expected), expected, atol=1e-7)
    scales = np.abs(dense).max(axis=1)
    solution = factor.transposed((dense.T / scales) @ expected)
    np.testing.assert_allclose((solution.T * scales).T, expected, atol=1e-7)


def test_a_singular_matrix_or_an_entry_outside_the_pattern_gives_no_factorisation():
    dense, solver = build_random_system(False)
    assert solver(sp.csr_array(dense + 1.0)) is None
    dense[:, 70] = 0
    assert solver(sp.csr_array(dense)) is None
