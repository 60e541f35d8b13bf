"""Block Lanczos against matrices with known spectra."""

import numpy as np
import pytest

from retrodict.numerics import randomised

DIM, FLOOR = 200, 1e-3
SPECTRA = {
    "decaying": 1e4 / np.arange(1, DIM + 1) ** 4,
    "repeated beyond the block size": np.repeat([50.0, 0.02, 0.0], [20, 30, 150]),
    "low rank": np.r_[1e9, 3.0, 0.5, np.zeros(DIM - 3)],
    "full rank": np.linspace(2, 1, DIM),
    "zero": np.zeros(DIM),
}


def build_matrix(spectrum):
    vectors = np.linalg.qr(np.random.default_rng(1).standard_normal((DIM, DIM)))[0]
    return vectors * spectrum @ vectors.T


def compute_counted(method, matrix, relative_error=0.0, max_rank=DIM):
    """Return the eigenpairs of `matrix` by `method`, and the number of products."""
    rng, counts = np.random.default_rng(0), []

    def apply_matrix(rows):
        counts.append(len(rows))
        image = rows @ matrix
        errors = rng.standard_normal(image.shape) / np.sqrt(DIM)
        return image + relative_error * np.linalg.norm(image, axis=1, keepdims=True) * errors

    return method(apply_matrix, DIM, rng, FLOOR, max_rank), sum(counts)


def compute_covariance_error(pairs, matrix):
    """Return the largest relative error of any variance in the inverse of I + `matrix`."""
    values, vectors = np.linalg.eigh(np.eye(DIM) + matrix)
    whitening = vectors / np.sqrt(values)
    return np.linalg.norm(whitening.T @ (pairs.root.T @ pairs.root - matrix) @ whitening, 2)


@pytest.mark.parametrize("name", SPECTRA)
def test_lanczos_resolves_the_spectrum_above_the_floor(name):
    matrix = build_matrix(SPECTRA[name])
    pairs, _ = compute_counted(randomised.compute_lanczos_eigenpairs, matrix)
    assert compute_covariance_error(pairs, matrix) < 2 * FLOOR
    np.testing.assert_allclose(
        pairs.vectors @ pairs.vectors.T, np.eye(len(pairs.values)), atol=1e-9
    )


def test_lanczos_needs_fewer_products_than_two_passes_and_tolerates_their_error():
    matrix = build_matrix(SPECTRA["decaying"])
    pairs, count = compute_counted(randomised.compute_lanczos_eigenpairs, matrix, 1e-5)
    assert compute_covariance_error(pairs, matrix) < 0.01
    assert count < 0.75 * compute_counted(randomised.compute_eigenpairs, matrix)[1]


def test_lanczos_returns_the_leading_pairs_of_a_limited_rank():
    matrix = build_matrix(SPECTRA["decaying"])
    pairs, _ = compute_counted(randomised.compute_lanczos_eigenpairs, matrix, max_rank=20)
    np.testing.assert_allclose(pairs.values, SPECTRA["decaying"][:20], rtol=0.01)
