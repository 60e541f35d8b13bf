from itertools import combinations

import numpy as np
import pytest

from retrodict.reduction import greedy, masks
from retrodict.reduction.pod import compute_pod

X = np.linspace(0, 1, 50)
RANK_TWO = np.column_stack([k + k**2 * X for k in range(1, 6)])
BUMPS = np.exp(-(((X[:, None] - np.linspace(0.1, 0.9, 30)) / np.linspace(0.1, 0.3, 30)) ** 2))


def test_pod_stops_at_the_rank():
    basis = compute_pod(RANK_TWO, 4)
    np.testing.assert_allclose(basis.modes.T @ basis.modes, np.eye(2), atol=1e-14)
    assert "span only 2" in basis.note


def test_interpolation_stops_at_the_rank():
    modes = compute_pod(RANK_TWO, 5).modes
    rows = masks.select_eim_rows(modes)
    assert len(set(rows)) == len(rows) == 2
    np.testing.assert_allclose(
        modes @ np.linalg.solve(modes[rows], RANK_TWO[rows]), RANK_TWO, rtol=1e-13
    )


def test_more_snapshots_than_unknowns():
    basis = compute_pod(np.array([[1.0, 0, 1, 2, 1], [0, 1, 1, 1, -1]]))
    assert basis.modes.shape == (2, 2)
    np.testing.assert_allclose(basis.spectra[""], np.sqrt([8, 3]))


def test_a_small_field_keeps_its_mode():
    snapshots = np.array([[1e5, 1e5], [1e-3, -1e-3]])
    basis = compute_pod(
        snapshots, tolerance=1e-4, fields={"large": np.array([0]), "small": np.array([1])}
    )
    assert basis.counts == {"large": 1, "small": 1}
    np.testing.assert_allclose(basis.modes @ basis.modes.T @ snapshots, snapshots, rtol=1e-14)


def test_pod_is_optimal_in_its_product():
    root = np.triu(np.random.default_rng(0).normal(size=(50, 50))) / 10 + np.diag(1 + 5 * X)
    mass = root.T @ root
    modes, values = (
        compute_pod(BUMPS, 6, product=mass).modes,
        np.linalg.svd(root @ BUMPS, compute_uv=False),
    )
    np.testing.assert_allclose(modes.T @ mass @ modes, np.eye(6), atol=1e-13)
    error = root @ (BUMPS - modes @ modes.T @ mass @ BUMPS)
    assert np.linalg.norm(error) == pytest.approx(np.linalg.norm(values[6:]))


def test_small_singular_values_survive():
    rng, values = np.random.default_rng(0), np.logspace(0, -11, 12)
    left, right = (np.linalg.qr(rng.normal(size=(n, 12)))[0] for n in (50, 20))
    np.testing.assert_allclose(compute_pod(left * values @ right.T).spectra[""], values, rtol=1e-4)


def test_eim_follows_the_papers_recursion():
    modes, rows = compute_pod(BUMPS, 8).modes, []
    for i in range(8):
        error = modes[:, i] - modes[:, :i] @ np.linalg.solve(modes[rows, :i], modes[rows, i])
        rows.append(int(np.abs(error).argmax()))
    assert list(masks.select_eim_rows(modes)) == rows


def test_best_points_against_exhaustive_search():
    snapshots = BUMPS[::2]
    modes = compute_pod(snapshots, 3).modes

    def compute_error(rows):
        return np.linalg.norm(modes.T @ snapshots - np.linalg.solve(modes[rows], snapshots[rows]))

    min_error = min(compute_error(list(rows)) for rows in combinations(range(len(modes)), 3))
    bpim_error = compute_error(
        masks.select_bpim_rows(modes, snapshots - modes @ (modes.T @ snapshots))
    )
    assert bpim_error < 0.8 * compute_error(masks.select_eim_rows(modes))
    assert bpim_error < 1.25 * min_error


def test_oversampling_lowers_the_condition_number():
    modes, rng = compute_pod(BUMPS, 8).modes, np.random.default_rng(0)
    rows, eim_rows = masks.select_gappy_rows(modes, 14), masks.select_eim_rows(modes)
    assert len(set(rows)) == 14
    remaining_rows = np.setdiff1d(np.arange(50), eim_rows)
    random_conditions = [
        np.linalg.cond(modes[np.r_[eim_rows, rng.choice(remaining_rows, 6, False)]])
        for _ in range(200)
    ]
    assert np.linalg.cond(modes[rows]) < min(
        np.linalg.cond(modes[eim_rows]), np.quantile(random_conditions, 0.1)
    )


def test_greedy_search_does_not_pass_an_invalid_estimate():
    solved_indices = []
    outcome = greedy.run_greedy_search(
        lambda: [0.001, np.nan, 0.002],
        lambda i: solved_indices.append(i) or True,
        0.01,
        max_snapshots=1,
    )
    assert (outcome.is_converged, outcome.worst_index, solved_indices) == (False, 1, [1])


def test_greedy_search_leaves_out_what_the_full_model_cannot_solve():
    assert greedy.run_greedy_search(
        lambda: [0.001, np.nan, 0.002], lambda i: False, 0.01, max_snapshots=5
    ).is_converged
