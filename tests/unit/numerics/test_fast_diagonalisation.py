"""`rd.FastDiagonalisation` against dense solves, in NumPy and compiled."""

import pickle
from functools import reduce

import jax
import numpy as np
import pytest

import retrodict as rd
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.partition.collectives import Communicator
from retrodict.numerics.partition.device_space import DeviceSpace


def build_separable_system(sizes, bandwidth, scale=1.0):
    """Return a fast diagonalisation with random banded factors, and the matrix that it inverts."""
    rng = np.random.default_rng(0)

    def draw_banded(size):
        return np.triu(np.tril(rng.normal(size=(size, size)), bandwidth), -bandwidth)

    def draw_definite(size):
        matrix = draw_banded(size)
        return matrix + matrix.T + 8 * bandwidth * np.eye(size)

    operators, masses = ([scale * draw_definite(n) for n in sizes] for _ in range(2))
    operators[0] = operators[0] + scale * draw_banded(sizes[0])
    products = [[*masses[:i], a, *masses[i + 1 :]] for i, a in enumerate(operators)]
    matrix = sum(reduce(np.kron, p) for p in products) + 0.7 * reduce(np.kron, masses)
    return rd.FastDiagonalisation(operators, masses).with_shift(0.7), matrix


@pytest.mark.parametrize(
    ("sizes", "bandwidth", "scale"),
    [((9,), 1, 1.0), ((11, 4), 2, 1e-12), ((10, 3, 4), 3, 1e9), ((1, 2, 3, 2), 1, 1.0)],
)
def test_it_inverts_a_separable_operator_and_its_transpose(sizes, bandwidth, scale):
    inverse, matrix = build_separable_system(sizes, bandwidth, scale)
    inverse, u = pickle.loads(pickle.dumps(inverse)), np.cos(np.arange(len(matrix)))
    np.testing.assert_allclose(inverse(matrix @ u), u, atol=2e-5)
    np.testing.assert_allclose(inverse.transposed(u @ matrix), u, atol=2e-5)
    assert not inverse(0 * u).any()


def test_the_compiled_inverse_handles_padded_blocks():
    inverse, matrix = build_separable_system((7, 3), bandwidth=2)
    u = np.cos(np.arange(len(matrix)))
    with use_double_precision():
        space = DeviceSpace((0, len(u)), Communicator(), jax.devices("cpu")[0])
        solution = inverse._restrict_to_space(space)(space.convert_vector(matrix @ u))
    np.testing.assert_allclose(solution, u, atol=2e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rd.FastDiagonalisation(np.eye(2)), "must be a list of matrices"),
        (lambda: rd.FastDiagonalisation([np.eye(2)], []), "a list of 1 matrices"),
        (lambda: rd.FastDiagonalisation([np.eye(2)], [np.eye(3)]), r"has shape \(2, 2\) and"),
        (lambda: rd.FastDiagonalisation([np.eye(2), np.tri(2)]), r"operators\[1\] is not symm"),
        (lambda: rd.FastDiagonalisation([[[1]]] * 2, [[[1]], [[-1]]]), "not positive definite"),
        (lambda: rd.FastDiagonalisation([np.eye(2)], shift=[1, 2]), "shift must be one number"),
        (lambda: rd.FastDiagonalisation([np.eye(2)])(np.ones(3)), "a vector of 2 entries"),
        (lambda: rd.FastDiagonalisation([np.tri(40)])(np.ones(40)), "39 columns from the diagonal"),
    ],
)
def test_a_bad_factor_names_its_cause(call, message):
    with pytest.raises(rd.InputError, match=message):
        call()
