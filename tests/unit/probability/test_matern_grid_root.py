"""The Matérn root by fast diagonalisation, against the sparse finite element root."""

import pickle

import numpy as np
import pytest

import retrodict as rd
from retrodict.inference.persistence.output_directory import claim_checkpoint, open_checkpoint
from retrodict.probability import matern_grid_root

X, Y, Z = np.array([0, 0.1, 0.3, 0.4, 0.8]), np.array([2, 1.7, 1.6, 1]), np.array([0, 0.2, 0.5])
ROTATED_GRID = rd.Grid(delr=[1, 2, 1, 3], delc=[2, 1, 1], origin=(50, 400), rotation=30)
CASES = [
    *[((X,), {"length": 0.5, "nu": nu}) for nu in (0.5, 1.5, 2.5, 3.5)],
    *[((X, Y), {"length": (0.5, 0.9), "nu": nu}) for nu in (1, 2, 3)],
    *[((X, Y, Z), {"length": (0.5, 0.9, 0.3), "nu": nu}) for nu in (0.5, 1.5, 2.5)],
    ((X, Y), {"length": (0.5, 0.9), "angle": 90}),
    (ROTATED_GRID, {"length": (6, 3), "angle": 30}),
    (rd.Grid((2, 3, 4), spacing=(1, 2, 0.5)), {"length": (4, 5, 1)}),
]


def is_grid_root(field):
    return isinstance(field._roots.root, matern_grid_root.MaternGridRoot)


@pytest.mark.parametrize(("where", "arguments"), CASES)
@pytest.mark.parametrize("options", [{}, {"robin": 2, "rescale": False}])
def test_covariance_equals_that_of_the_sparse_root(monkeypatch, where, arguments, options):
    expected = rd.Matern(where, sd=2, **arguments, **options)
    monkeypatch.setattr(matern_grid_root, "MIN_GRID_NODES", 0)
    monkeypatch.setattr(matern_grid_root, "MIN_SPLIT_NODES", 0)
    field = pickle.loads(pickle.dumps(rd.Matern(where, sd=2, **arguments, **options)))
    assert is_grid_root(field)
    assert not is_grid_root(expected)
    identity = np.eye(field.sites.size)
    rows, expected_rows = field.apply_root(identity), expected.apply_root(identity)
    np.testing.assert_allclose(rows.T @ rows, expected_rows.T @ expected_rows, atol=1e-7)
    np.testing.assert_allclose(field.apply_root_transposed(identity), rows.T, atol=1e-12)
    np.testing.assert_allclose(field.solve_root(rows), identity, atol=1e-8)
    np.testing.assert_allclose(field.solve_root_transposed(rows.T), identity, atol=1e-8)


@pytest.mark.parametrize(
    ("where", "arguments"),
    [
        ((X, Y), {"length": (0.5, 0.9), "angle": 30}),
        (ROTATED_GRID, {"length": (6, 3)}),
        ((np.r_[-1e-8, X], Y), {"length": 0.5}),
        (np.arange(1025.0), {"length": 50}),
    ],
)
def test_unsuitable_grid_keeps_the_sparse_root(monkeypatch, where, arguments):
    monkeypatch.setattr(matern_grid_root, "MIN_GRID_NODES", 0)
    assert not is_grid_root(rd.Matern(where, sd=1, **arguments))


def test_large_grid_has_a_local_root_and_exact_variances():
    field = rd.Matern((np.arange(150.0), np.arange(140.0)), sd=2, length=10)
    indices = [0, 75, 10_570]
    unit_rows = (np.arange(field.sites.size) == np.c_[indices]).astype(float)
    rows = field.apply_root_transposed(unit_rows)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 2, rtol=1e-10)
    peaks = field.sites.points[:, rows.argmax(axis=1)]
    np.testing.assert_allclose(peaks, field.sites.points[:, indices], atol=1)


def test_checkpoint_of_the_sparse_root_opens_without_its_whitened_states(monkeypatch, tmp_path):
    def build_problem():
        prior = {"k": rd.Matern((X,), sd=1, length=0.5)}
        return rd.Problem(
            rd.BlackBox(lambda k: k),
            prior=prior,
            data=np.zeros(len(X)),
            noise=rd.GaussianNoise(sd=0.1),
        )

    checkpoint = open_checkpoint(tmp_path)
    claim_checkpoint(checkpoint, build_problem(), 1)
    checkpoint.put_record(b"state", [np.zeros(len(X))], None)
    monkeypatch.setattr(matern_grid_root, "MIN_GRID_NODES", 0)
    assert checkpoint.get_record(b"state") is not None
    assert claim_checkpoint(checkpoint, build_problem(), None) == 1
    assert checkpoint.get_record(b"state") is None
    checkpoint.close()


def test_lattice_volumes_are_trapezoidal_weights():
    weights = [np.convolve(np.abs(np.diff(axis)), [0.5, 0.5]) for axis in (X, Y, Z)]
    volumes = rd.Matern((X, Y, Z), sd=1, length=1).volumes
    np.testing.assert_allclose(volumes, np.einsum("i,j,k", *weights).ravel())
