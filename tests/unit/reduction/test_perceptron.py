"""The network's products against differences, and its emulator's error model."""

import numpy as np

from retrodict.reduction.network.emulator import NetworkEmulator
from retrodict.reduction.network.perceptron import Perceptron
from retrodict.reduction.network.quadratic import Quadratic


def build_emulator(rng):
    network = Perceptron.from_sizes(4, 3, rng)
    arrays = [array + 0.1 * rng.standard_normal(array.shape) for array in network.to_arrays()]
    centre, offset, responses, encoder, decoder = map(
        rng.standard_normal, [5, 6, (5, 6), (5, 4), (3, 6)]
    )
    network = Perceptron.from_arrays(arrays)
    quadratic = Quadratic.from_examples(*map(rng.standard_normal, [(9, 4), (9, 3), (9, 3, 4)]))
    return NetworkEmulator(centre, offset, responses, encoder / 4, quadratic, network, decoder)


def test_both_products_match_differences():
    rng = np.random.default_rng(0)
    network = build_emulator(rng).network
    x, tangents, weights = map(rng.standard_normal, [(7, 4), (7, 4), (7, 3)])
    above, below = (network.evaluate_rows(x + h * tangents)[0] for h in (1e-6, -1e-6))
    slopes, expected = network.evaluate_rows(x)[1], (above - below) / 2e-6
    np.testing.assert_allclose(network.apply_jacobian(slopes, tangents), expected, atol=1e-6)
    products = (network.apply_adjoint(slopes, weights) * tangents).sum(axis=1)
    np.testing.assert_allclose(products, (weights * expected).sum(axis=1), atol=1e-6)


def test_the_emulators_adjoint_matches_differences():
    rng = np.random.default_rng(1)
    emulator = build_emulator(rng)
    z, tangents, weights = map(rng.standard_normal, [(7, 5), (7, 5), (7, 6)])
    above, below = (emulator.compute_residuals(z + h * tangents)[0] for h in (1e-2, -1e-2))
    gradients = emulator.compute_residuals(z)[1](weights)
    expected = (weights * (above - below)).sum(axis=1) / 2e-2
    np.testing.assert_allclose((gradients * tangents).sum(axis=1), expected, atol=0.02)


def test_errors_are_added_to_the_covariance_of_the_noise():
    rng = np.random.default_rng(2)
    emulator, z, errors = build_emulator(rng), *map(rng.standard_normal, [(7, 5), (4, 6)])
    residuals = emulator.compute_residuals(z)[0]
    precision = np.linalg.inv(np.eye(6) + errors.T @ errors / len(errors))
    whitened = emulator.add_to_noise(errors).compute_residuals(z)[0]
    np.testing.assert_allclose(
        (whitened**2).sum(axis=1), (residuals @ precision * residuals).sum(1)
    )


def test_a_quadratic_is_recovered_from_fewer_points_than_it_has_coefficients():
    rng = np.random.default_rng(3)
    matrices, x = rng.standard_normal((2, 30, 30)), 0.3 + rng.standard_normal((160, 30))
    outputs = 5 + np.einsum("ni,kij,nj->nk", x, matrices, x) + x[:, :2]
    jacobians = np.einsum("ni,kij->nkj", x, matrices + matrices.swapaxes(1, 2)) + np.eye(2, 30)
    fit = Quadratic.from_examples(x[:120], outputs[:120], jacobians[:120])
    # The ridge shrinks the Hessians by about one part in the number of points.
    assert np.abs(fit.evaluate_rows(x[120:])[0] - outputs[120:]).max() < 0.06 * outputs.std()
