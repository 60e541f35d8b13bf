"""The regression's covariance between runs, and its hyperparameters by maximum posterior density.

The covariance is a constant, plus two linear terms in all the unknowns, plus a Gaussian term in a
few directions, plus a nugget that grows with a run's distance from the data. The outputs share it,
and their own covariance is estimated, so no output's unit matters.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats

CONSTANT_VARIANCE = 100.0  # relative to the nugget
MIN_RELATIVE_NUGGET = 1e-13  # of the largest variance, so that the matrix stays definite
MAX_TUNED_RUNS = 600  # the latest, since each step of the search costs their cube
MAX_EVALUATIONS, MAX_EVALUATION_WORK = 40, 12 * MAX_TUNED_RUNS**3


class Hyperparameters(NamedTuple):
    """Logarithms of variances relative to the nugget, and exponents."""

    deviation_variance: float
    smoothed_variance: float
    gaussian_variance: float
    mode_scale: float  # of the sum of the inverse squared lengths along the prior's modes
    mode_exponent: float  # by which those follow the modes' eigenvalues
    informed_scale: float  # the same two, along the directions that the data inform
    informed_exponent: float
    nugget_exponent: float


INITIAL_HYPERPARAMETERS = Hyperparameters(2, 2, 4, -2, 0.7, -2, 0.5, 1)
# The prior of `gaussian_variance` is for its ratio to the two linear variances.
PRIOR_MEANS = np.array(Hyperparameters(3, 3, 2, -2, 0.7, -2, 0.5, 1))
PRIOR_SDS = np.array(Hyperparameters(3, 3, 1.5, 1, 0.4, 1, 0.4, 0.7))
BOUNDS = [(-8, 24)] * 3 + [(-9, 5), (0, 2)] * 2 + [(0, 4)]


def compute_gaussian_kernel(left: Floats, right: Floats) -> Floats:
    """Return exp(−|a − b|²/2) for each row a of `left` and b of `right`."""
    exponents = left @ right.T
    exponents -= np.square(left).sum(axis=1)[:, None] / 2
    exponents -= np.square(right).sum(axis=1) / 2
    return np.exp(np.minimum(exponents, 0, out=exponents), out=exponents)


def factorise_covariance(matrix: Floats) -> Floats:
    """Return the lower Cholesky factor of the positive semi-definite `matrix`, with a jitter."""
    jitter = MIN_RELATIVE_NUGGET * matrix.diagonal().max()
    while True:
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += jitter
        factor, status = scipy.linalg.lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
        if not status:
            return factor
        jitter *= 100


def invert_factor(factor: Floats) -> Floats:
    """Return the inverse of the matrix that has the lower Cholesky `factor`."""
    inverse = scipy.linalg.lapack.dpotri(factor, lower=True)[0]
    inverse += np.tril(inverse, -1).T
    return inverse.T


@dataclass(frozen=True, eq=False)
class RunKernel:
    """What the covariance of some runs depends on, apart from its hyperparameters."""

    grams: tuple[Floats, Floats]  # (runs, runs): of the deviations and of the smoothed ones
    coordinates: Floats  # (runs, directions): along the modes, and then the informed directions
    log_eigenvalues: tuple[Floats, Floats]  # of those two sets of directions
    remoteness: Floats  # (runs,): the log of the misfit over that of a typical latest run

    def _compute_shares(self, theta: Hyperparameters) -> list[Floats]:
        """Return each direction's share of the inverse squared lengths, for each set."""
        exponents = theta.mode_exponent, theta.informed_exponent
        pairs = zip(exponents, self.log_eigenvalues, strict=True)
        return [scipy.special.softmax(exponent * values) for exponent, values in pairs]

    def compute_inverse_lengths(self, theta: Hyperparameters) -> Floats:
        """Return the inverse length of the Gaussian term along each of the directions."""
        modes, informed = self._compute_shares(theta)
        squares = np.r_[np.exp(theta.mode_scale) * modes, np.exp(theta.informed_scale) * informed]
        return np.sqrt(squares)

    def build_matrices(self, theta: Hyperparameters) -> tuple[Floats, Floats]:
        """Return the covariance of the runs, and its Gaussian term."""
        points = self.coordinates * self.compute_inverse_lengths(theta)
        gaussian = compute_gaussian_kernel(points, points)
        gaussian *= np.exp(theta.gaussian_variance)
        covariance = gaussian + CONSTANT_VARIANCE
        for log_variance, gram in zip(theta, self.grams, strict=False):
            covariance += np.exp(log_variance) * gram
        covariance.flat[:: len(points) + 1] += np.exp(theta.nugget_exponent * self.remoteness)
        return covariance, gaussian

    def _compute_energy(self, values: Floats, outputs: Floats) -> tuple[float, Floats]:
        """Return twice the negative log-density for each output, and its gradient in `values`."""
        theta, (run_count, output_count) = Hyperparameters(*values), outputs.shape
        covariance, gaussian = self.build_matrices(theta)
        factor = factorise_covariance(covariance)
        weights, energy = invert_factor(factor), 2 * float(np.log(factor.diagonal()).sum())
        whitened, log_determinant = whiten_coefficients(weights, outputs)
        energy += run_count / output_count * log_determinant
        weights -= whitened.T @ whitened / output_count

        gaussian *= weights
        points, row_sums = self.coordinates * self.compute_inverse_lengths(theta), gaussian.sum(1)
        by_direction = (points * (gaussian @ points)).sum(axis=0) - row_sums @ np.square(points)
        gradient = [
            np.exp(t) * np.vdot(weights, g) for t, g in zip(theta, self.grams, strict=False)
        ]
        gradient.append(row_sums.sum())
        for terms, shares, logarithms in zip(
            np.split(by_direction, [len(self.log_eigenvalues[0])]),
            self._compute_shares(theta),
            self.log_eigenvalues,
            strict=True,
        ):
            gradient += [terms.sum(), terms @ (logarithms - shares @ logarithms)]
        nuggets = np.exp(theta.nugget_exponent * self.remoteness)
        gradient.append(weights.diagonal() @ (nuggets * self.remoteness))

        # The outputs are far from independent evidence, so they count as their number's root.
        prior_energy, prior_gradient = _compute_prior_energy(values)
        prior_weight = 2 / np.sqrt(output_count)
        return energy + prior_weight * prior_energy, gradient + prior_weight * prior_gradient

    def tune_hyperparameters(self, outputs: Floats, start: Hyperparameters) -> Hyperparameters:
        """Return the most probable hyperparameters near `start`, for `outputs` (runs, count)."""
        latest = slice(-MAX_TUNED_RUNS, None)
        first, second = (gram[latest, latest].copy() for gram in self.grams)
        kernel = RunKernel(
            (first, second), self.coordinates[latest], self.log_eigenvalues, self.remoteness[latest]
        )
        outputs, scale = outputs[latest], 20 / len(first)  # which makes a first step about 1

        def compute_scaled_energy(values: Floats) -> tuple[float, Floats]:
            """Return the energy and its gradient at `values`, times `scale`."""
            energy, gradient = kernel._compute_energy(values, outputs)
            return scale * energy, scale * gradient

        evaluation_count = min(MAX_EVALUATIONS, MAX_EVALUATION_WORK // len(outputs) ** 3)
        optimum = scipy.optimize.minimize(
            compute_scaled_energy,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=BOUNDS,
            options={"maxfun": evaluation_count, "ftol": 1e-4},
        )
        return Hyperparameters(*optimum.x)


def whiten_coefficients(precision: Floats, outputs: Floats) -> tuple[Floats, float]:
    """Return (`precision` `outputs`)ᵀ, whitened by the outputs' estimated covariance.

    The second value is the log determinant of that covariance.
    """
    coefficients = precision @ outputs
    values, vectors = np.linalg.eigh(outputs.T @ coefficients / len(outputs))
    values = np.maximum(values, 1e-14 * abs(values[-1]) + 1e-300)
    return (coefficients @ (vectors / np.sqrt(values))).T, float(np.log(values).sum())


def _compute_prior_energy(values: Floats) -> tuple[float, Floats]:
    """Return the negative log prior density of the hyperparameters `values`, and its gradient."""
    offsets = values - PRIOR_MEANS
    offsets[2] -= np.logaddexp(*values[:2])
    gradient = offsets / PRIOR_SDS**2
    energy = offsets @ gradient / 2
    gradient[:2] -= gradient[2] * scipy.special.softmax(values[:2])
    return energy, gradient
