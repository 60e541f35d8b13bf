"""Every Gauss–Newton method against analytic minima. All priors are N(0, I), so z equals x."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from posteriors import open_posterior
from problems import make_problem

import retrodict as rd
from retrodict.optimisation import secant
from retrodict.optimisation.newton_cg import minimise_newton_cg
from retrodict.optimisation.secant import find_minima_by_secants
from retrodict.optimisation.trust_region import find_minima

TOLERANCE = 1e-4  # on the energy, for the methods that accept one
MATRIX, LINEAR_DATA, NOISE_SD = np.array([[1, 0.5], [-0.3, 2], [1, 1]]), np.array([1, -2, 0.5]), 0.1


class DescentEnd(NamedTuple):
    z: np.ndarray
    energy: float
    is_converged: bool


def descend_by_trust_region(posterior, start):
    optima = find_minima(posterior, start[None], tolerance=TOLERANCE)
    return DescentEnd(optima[0].z, optima[0].energy, optima[0].is_converged) if optima else None


def descend_by_secants(posterior, start):
    optima = find_minima_by_secants(posterior, start[None])
    return DescentEnd(optima[0].z, optima[0].energy, optima[0].is_converged) if optima else None


def descend_by_newton_cg(posterior, start):
    if (result := minimise_newton_cg(posterior, start, TOLERANCE)) is None:
        return None
    point, is_converged = result
    return DescentEnd(point.z, point.misfit + point.z @ point.z / 2, is_converged)


class Method(NamedTuple):
    descend: Callable
    tolerance: float  # on the predicted decrease of the energy, for two unknowns


METHODS = {
    "trust region": Method(descend_by_trust_region, TOLERANCE),
    "secant": Method(descend_by_secants, 1.2 * secant.ENERGY_TOLERANCE),
    "newton-cg": Method(descend_by_newton_cg, TOLERANCE),
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
each_mergeable_method = pytest.mark.parametrize("minimise", [find_minima, find_minima_by_secants])


def build_problem(predict_outputs, compute_jacobian, data):
    model = rd.BlackBox(predict_outputs, adjoint=lambda weights, x: weights @ compute_jacobian(x))
    return make_problem(model, {"x": rd.Normal(np.zeros(2), 1)}, data, NOISE_SD)


def build_linear_problem():
    return build_problem(lambda x: MATRIX @ x, lambda x: MATRIX, LINEAR_DATA)


def build_problem_with_minimum(predict_outputs, compute_jacobian, minimum):
    """Return a problem whose data make the energy's gradient vanish at `minimum`."""
    residuals = -(NOISE_SD**2) * np.linalg.solve(compute_jacobian(minimum).T, minimum)
    return build_problem(predict_outputs, compute_jacobian, predict_outputs(minimum) - residuals)


def build_valley_problem(minimum):
    """Return Rosenbrock's valley, whose floor is the parabola x[1] = x[0]²."""
    return build_problem_with_minimum(
        lambda x: np.array([10 * (x[1] - x[0] ** 2), x[0]]),
        lambda x: np.array([[-20 * x[0], 10], [1, 0]]),
        minimum,
    )


def build_failing_problem(minimum, failed_points):
    """Return a problem whose model fails for x[0] > 1.2, and records it in `failed_points`."""

    def predict_outputs(x):
        if x[0] > 1.2:
            failed_points.append(x.copy())
            return np.full(2, np.nan)
        return np.array([np.exp(2 * x[0]), x[1]])

    return build_problem_with_minimum(
        predict_outputs, lambda x: np.diag([2 * np.exp(2 * x[0]), 1]), minimum
    )


def build_bimodal_problem():
    """Return a problem with minima at x[0] = ±1 to within 0.002; the positive one is lower."""
    return build_problem(
        lambda x: np.array([x[0] ** 2, x[1], 0.1 * x[0]]),
        lambda x: np.array([[2 * x[0], 0], [0, 1], [0.1, 0]]),
        [1, 0, 0.1],
    )


def assert_reaches_minimum(method, problem, start, expected_z):
    """Assert that `method` converges from `start` to the energy at `expected_z`."""
    with open_posterior(problem) as posterior:
        end = method.descend(posterior, np.array(start, float))
        actual_energy, expected_energy = posterior.compute_energy(np.array([end.z, expected_z]))
    assert end.is_converged
    assert end.energy == pytest.approx(actual_energy)
    # The stop test bounds a predicted decrease; the factor 2 allows for the prediction's error.
    assert -1e-9 < actual_energy - expected_energy < 2 * method.tolerance


@each_method
@pytest.mark.parametrize("start", [(0, 0), (-3, 3)])
def test_descent_reaches_linear_gaussian_mean(method, start):
    precision = MATRIX.T @ MATRIX / NOISE_SD**2 + np.eye(2)
    expected_z = np.linalg.solve(precision, MATRIX.T @ LINEAR_DATA / NOISE_SD**2)
    assert_reaches_minimum(method, build_linear_problem(), start, expected_z)


@each_method
def test_descent_follows_curved_valley(method):
    expected_z = np.array([1.0, 1.0])
    assert_reaches_minimum(method, build_valley_problem(expected_z), (-1.2, 1), expected_z)


@each_method
def test_descent_recovers_from_failed_step(method):
    expected_z, failed_points = np.array([1.0, 0.5]), []
    problem = build_failing_problem(expected_z, failed_points)
    assert_reaches_minimum(method, problem, (0, 0.5), expected_z)
    assert failed_points


@each_method
def test_failed_start_gives_no_result(method):
    with open_posterior(build_failing_problem(np.array([1.0, 0.5]), [])) as posterior:
        assert method.descend(posterior, np.array([2.0, 0.0])) is None


@each_method
def test_start_at_minimum_is_not_moved(method):
    expected_z = np.array([1.0, 1.0])
    with open_posterior(build_valley_problem(expected_z)) as posterior:
        end = method.descend(posterior, expected_z.copy())
    assert end.is_converged
    np.testing.assert_array_equal(end.z, expected_z)


@each_mergeable_method
def test_duplicates_are_merged_with_their_hit_weights(minimise):
    starts = np.array([[-1.5, 1], [0.6, -1], [-0.7, 0], [1.4, 0.5], [2, 2]])
    with open_posterior(build_bimodal_problem()) as posterior:
        optima = minimise(posterior, starts, hit_weights=np.array([1, 2, 4, 8, 0]))
    # Half of the posterior's largest standard deviation.
    np.testing.assert_allclose([o.z for o in optima], [[1, 0], [-1, 0]], atol=NOISE_SD / 2)
    assert [optimum.hit_count for optimum in optima] == [10, 5]


@each_mergeable_method
def test_previous_optimum_absorbs_later_descents(minimise):
    with open_posterior(build_linear_problem()) as posterior:
        (previous,) = minimise(posterior, np.zeros((1, 2)))
        (optimum,) = minimise(posterior, 2 * np.eye(2), previous_optima=[previous])
        assert minimise(posterior, np.empty((0, 2)), previous_optima=[previous]) == [previous]
    assert optimum is previous
    assert optimum.hit_count == 3


@each_mergeable_method
def test_callback_receives_decreasing_energies(minimise):
    energies = []
    with open_posterior(build_valley_problem(np.ones(2))) as posterior:
        optima = minimise(
            posterior, np.array([[-1.2, 1]]), on_best=lambda best: energies.append(best.energy)
        )
    assert energies == sorted(energies, reverse=True)
    assert energies[0] > energies[-1] == optima[0].energy
