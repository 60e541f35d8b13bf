"""The posterior under a regression on the runs so far, with its error as more noise."""

from functools import cached_property

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.inference.approximation.components import (
    Components,
    compute_symmetric_power,
    fit_gaussian_site,
)
from retrodict.inference.approximation.runs import RunSet
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.randomised import compute_gram_eigenpairs
from retrodict.probability.residual_likelihood import compute_half_square, replace_nan
from retrodict.reduction.regression.features import (
    multiply_rows,
    sample_rows,
    split_axis,
)
from retrodict.reduction.regression.fit import Regression, RegressionState
from retrodict.reduction.regression.kernel import compute_gaussian_kernel
from retrodict.sampling.annealing import sample_by_annealing

# The errors of an earlier batch count by this power of the ratio of their variances to the last's.
POOLING_EXPONENT = 3
MAX_SQUARE_RATIO = 10.0  # to the median, beyond which an error counts no more
SHRINKAGE = 0.3  # times the components per run: the fraction added to each error's variance
MAX_NEGLIGIBLE_VARIANCE = 0.5  # of the errors in all, in units of the noise
MIN_LOCAL_RUNS = 8
MAX_EXCESS_MISFIT = 20.0
MIN_SPAN_EIGENVALUE = 1e-9
NEIGHBOUR_COUNT, MIN_FAILED_NEIGHBOURS = 8, 7  # which failures at random seldom reach
# More particles than draws make the weights of separate modes precise, where they cost little.
MIN_PARTICLES, PARTICLES_PER_DRAW, EXTRA_PARTICLES, PARTICLE_WORK = 96, 6, 128, 4e6


class EmulatedPosterior:
    """A `CurvedTarget` in the coordinates along `basis`, which alone the regression depends on.

    Its *values* are the components of the data, as residuals with unit normal noise.
    """

    def __init__(
        self, full: Posterior, runs: RunSet, state: RegressionState, rng: np.random.Generator
    ) -> None:
        self._full, root, local = full, runs.root, runs.select_latest(MIN_LOCAL_RUNS)
        self.local = local
        self.components = Components.from_runs(runs.residuals, local, root.dim)
        components = runs.residuals @ self.components.basis.T
        self.regression = regression = Regression(root, runs.features, components, local, state)
        constant, linear, self._coefficients = regression.expand_values(components)
        errors, points = regression.compute_errors(components), regression.points[local]
        self.error_weights = _pool_batches(errors, runs.batches, local)
        covariance = (errors.T * self.error_weights) @ errors
        shrinkage = SHRINKAGE * len(covariance) * (self.error_weights @ self.error_weights)
        covariance += min(float(shrinkage), 1.0) * np.diag(covariance.diagonal())
        jacobian = linear + self._compute_gaussian_slope(points) @ regression.projection
        self.next_state = regression.build_next_state(jacobian)

        centre = np.asarray(regression.centre.z, float)
        # The components' mean and covariance under the prior, by the linearisation.
        self._prior_offset = -jacobian @ centre
        self._prior_covariance = jacobian @ jacobian.T + covariance
        prior_moments = components[local].mean(axis=0) + self._prior_offset, self._prior_covariance
        site = fit_gaussian_site(full, self.components, *prior_moments, components[local], rng)
        self.site = site
        self.errors = errors @ site.factor  # (runs, values), each from the other runs
        self.error_covariance = site.factor.T @ covariance @ site.factor
        self.jacobian = site.factor.T @ jacobian  # (values, dim): the mean over the last batch
        identity = np.eye(len(covariance))
        self._deflation = compute_symmetric_power(identity + self.error_covariance, -0.5)
        # Where the errors are negligible, the likelihood itself is used instead of its site.
        self.is_accurate = bool(np.trace(self.error_covariance) < MAX_NEGLIGIBLE_VARIANCE)

        spans = [rows / _compute_norm(rows) for rows in (linear, regression.projection)]
        self.basis: Floats = compute_gram_eigenpairs(np.vstack(spans), MIN_SPAN_EIGENVALUE).vectors
        if 2 * len(self.basis) > root.dim:
            self.basis = np.eye(root.dim)
        self.dim, self._centre, self._constant = len(self.basis), self.basis @ centre, constant
        self._linear, self._projection = linear @ self.basis.T, regression.projection @ self.basis.T
        # The coordinates of the successful runs, and then of the failed ones.
        self.attempts = np.vstack([self.project_points(z) for z in (runs.z, *runs.failed_z)])

    def _compute_gaussian_slope(self, points: Floats) -> Floats:
        """Return the mean derivative of the components' Gaussian term at the rows of `points`."""
        run_points = self.regression.points
        kernel = compute_gaussian_kernel(points, run_points)
        differences = kernel.sum(axis=0)[:, None] * run_points - kernel.T @ points
        return self._coefficients.T @ differences / len(points)

    def _predict_components(self, coordinates: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the components at the rows of `coordinates`, and the Gaussian kernel's inputs."""
        offsets = coordinates - self._centre
        points = offsets @ self._projection.T
        kernel = compute_gaussian_kernel(points, self.regression.points)
        components = self._constant + offsets @ self._linear.T + kernel @ self._coefficients
        return components, points, kernel

    def linearise_prior_residuals(self, centre: Floats) -> tuple[Floats, Floats]:
        """Return the residuals' prior means and variances, linearised where they are `centre`."""
        basis = self.components.basis
        variances = (self._prior_covariance @ basis * basis).sum(axis=0)
        return centre + self._prior_offset @ basis, variances

    def project_points(self, z: Floats) -> Floats:
        """Return the coordinates of the rows of `z`."""
        return multiply_rows(self.basis, z.T).T

    def convert_residuals(self, residuals: Floats) -> Floats:
        """Return the values of the rows of `residuals`."""
        return self.site.whiten_values(residuals @ self.components.basis.T)

    def predict_values(self, coordinates: Floats) -> Floats:
        """Return the values at the rows of `coordinates`."""
        return self.site.whiten_values(self._predict_components(coordinates)[0])

    @cached_property
    def _weighted_factor(self) -> Floats:
        """The map from components to residuals whose noise includes the errors."""
        return self.site.factor @ self._deflation

    def compute_component_misfit(self, components: Floats) -> tuple[Floats, Floats]:
        """Return the misfit at the rows of `components`, and its gradient."""
        full = self._full
        if full.likelihood.is_quadratic or not self.is_accurate:
            residuals: Floats = (components - self.site.target) @ self._weighted_factor
            return compute_half_square(residuals), residuals @ self._weighted_factor.T
        residuals = self.components.compute_residuals(components)
        with np.errstate(all="ignore"):
            misfit = replace_nan(full.compute_residual_misfit(residuals))
            return misfit, full.compute_residual_gradient(residuals) @ self.components.basis.T

    def compute_gradients(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the misfit and its gradient at each row of the coordinates `z`."""
        components, points, kernel = self._predict_components(z)
        misfit, slopes = self.compute_component_misfit(components)
        kernel *= slopes @ self._coefficients.T
        gaussian_part = kernel @ self.regression.points - kernel.sum(axis=1)[:, None] * points
        return misfit, slopes @ self._linear + gaussian_part @ self._projection

    def find_feasible_points(self, z: Floats) -> Flags:
        """Return the mask of the coordinates `z` that are not surrounded by failed runs."""
        run_count = len(self.regression.points)
        if len(self.attempts) - run_count < MIN_FAILED_NEIGHBOURS:
            return np.ones(len(z), bool)
        distances = np.square(self.attempts).sum(axis=1) / 2 - z @ self.attempts.T
        neighbours = np.argpartition(distances, NEIGHBOUR_COUNT - 1, axis=1)[:, :NEIGHBOUR_COUNT]
        return (neighbours >= run_count).sum(axis=1) < MIN_FAILED_NEIGHBOURS

    def compute_mean_hessian(self, z: Floats) -> Floats:
        """Return the mean Gauss–Newton Hessian over the rows of the coordinates `z`."""
        hessian = np.zeros((self.dim, self.dim))
        for point in (z - self._centre) @ self._projection.T:
            jacobian = self._linear + self._compute_gaussian_slope(point[None]) @ self._projection
            weighted = self._weighted_factor.T @ jacobian
            hessian += weighted.T @ weighted / len(z)
        return hessian

    def compute_misfit_errors(self, residuals: Floats) -> Floats:
        """Return the model's misfit minus the sampled one at the runs `local`, of all `residuals`.

        Each run is predicted from the others. One that both misfits rule out is omitted.
        """
        residuals, errors = residuals[self.local], self.errors[self.local]
        predicted = residuals @ self.components.basis.T
        predicted -= np.linalg.solve(self.site.factor.T, errors.T).T
        sampled_misfit = self.compute_component_misfit(predicted)[0]
        misfit = self._full.compute_residual_misfit(residuals)
        lower = np.fmin(misfit, sampled_misfit)
        return (misfit - sampled_misfit)[lower <= np.median(lower) + MAX_EXCESS_MISFIT]

    def compute_site_errors(self, coordinates: Floats) -> Floats:
        """Return the likelihood's misfit minus the one that is sampled, without regression errors.

        It is evaluated where those errors would put the draws at the rows of `coordinates`.
        """
        if self._full.likelihood.is_quadratic or self.is_accurate:
            return np.zeros(len(coordinates))
        values = self.predict_values(coordinates) @ self._deflation
        components = self.site.target + np.linalg.solve(self.site.factor.T, values.T).T
        with np.errstate(all="ignore"):
            residuals = self.components.compute_residuals(components)
            return self._full.compute_residual_misfit(residuals) - compute_half_square(values)

    def sample_coordinates(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` draws, shape (count, dim)."""
        work = len(self.regression.points) * (self.dim + len(self._constant))
        # Any other likelihood may be a user's function, which is differenced row by row.
        ratio = PARTICLES_PER_DRAW if self._full.likelihood.is_quadratic else 1
        max_count = ratio * count + EXTRA_PARTICLES
        particle_count = int(np.clip(PARTICLE_WORK // work, MIN_PARTICLES, max_count))
        return sample_by_annealing(self, count, particle_count, rng)

    def complete_points(self, coordinates: Floats, rng: np.random.Generator) -> Floats:
        """Return rows of z that have these `coordinates`, and are otherwise prior draws."""
        z = sample_rows(len(coordinates), self.basis.shape[1], rng)
        for chunk in split_axis(*z.shape):
            z[chunk] += (coordinates[chunk] - z[chunk] @ self.basis.T) @ self.basis
        return z


def _compute_norm(rows: Floats) -> float:
    """Return the largest norm among `rows`, or a tiny number if all are zero."""
    return float(np.linalg.norm(rows, axis=1).max()) + 1e-300


def _pool_batches(errors: Floats, batches: list[Ints], local: Ints) -> Floats:
    """Return weights, of sum 1, of the runs whose `errors` resemble those of the runs `local`."""
    scales = np.sqrt(1 + np.square(errors[local]).mean(axis=0))
    squares, weights = np.square(errors / scales).sum(axis=1) + 1e-300, np.zeros(len(errors))
    for batch in filter(len, batches):
        weights[batch] = min(np.median(squares[local]) / np.median(squares[batch]), 1)
    weights[local] = 1
    max_square = MAX_SQUARE_RATIO * np.median(squares[local])
    weights = weights**POOLING_EXPONENT * np.minimum(max_square / squares, 1)
    return weights / weights.sum()
