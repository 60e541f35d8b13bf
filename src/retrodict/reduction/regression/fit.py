"""The regression on a set of runs, as a linear map from their values to values at other points."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.randomised import Eigenpairs, compute_gram_eigenpairs
from retrodict.reduction.regression.features import (
    Features,
    PriorRoot,
    compute_cross_gram,
    find_leading_modes,
    multiply_rows,
    split_axis,
)
from retrodict.reduction.regression.kernel import (
    CONSTANT_VARIANCE,
    INITIAL_HYPERPARAMETERS,
    Hyperparameters,
    RunKernel,
    compute_gaussian_kernel,
    factorise_covariance,
    invert_factor,
    whiten_coefficients,
)

MAX_TUNED_OUTPUTS, RUNS_PER_TUNED_OUTPUT = 30, 8
MIN_TUNED_VARIANCE = 1e-8  # of an output, relative to the largest
MAX_INFORMED_DIRECTIONS = 24
MAX_UPDATED_MODE_DIM = 30_000  # beyond it, the first regression's modes serve all later ones
MAX_EXACT_LEVERAGE_WORK = 2e9  # beyond it, every unknown is given the mean leverage


class RegressionState(NamedTuple):
    """What one regression passes on to the next, which has more runs."""

    hyperparameters: Hyperparameters
    relevances: Floats  # (dim,): the weights of the unknowns in the first linear term
    modes: Eigenpairs | None = None
    jacobian: Floats | None = None  # (outputs, dim)

    @classmethod
    def from_prior(cls, root: PriorRoot) -> "RegressionState":
        """Return the state before any run."""
        return cls(INITIAL_HYPERPARAMETERS, root.initial_relevances)


class Covariances(NamedTuple):
    """The prior covariances of some points."""

    with_runs: Floats  # (points, runs)
    own: Floats  # (points,)


class Regression:
    """A Gaussian process on the runs at `features`, tuned to their `outputs` (runs, count).

    The outputs are principal components of the residuals, the largest first. The regression is
    most accurate near the runs with the indices `local`.
    """

    def __init__(
        self,
        root: PriorRoot,
        features: Features,
        outputs: Floats,
        local: Ints,
        state: RegressionState,
    ) -> None:
        self._root, self._features, self._state, self._local = root, features, state, local
        self.centre = Features(*(rows[local].mean(axis=0) for rows in features))
        remoteness = compute_remoteness(outputs, local)
        self._mean_weights = np.exp(-remoteness) / np.exp(-remoteness).sum()
        centred = outputs - self._mean_weights @ outputs
        variances = self._mean_weights @ centred**2 + 1e-300
        count = min(MAX_TUNED_OUTPUTS, max(len(outputs) // RUNS_PER_TUNED_OUTPUT, 1))
        tuned = np.flatnonzero(variances >= MIN_TUNED_VARIANCE * variances.max())[:count]
        self._tuned_outputs = centred[:, tuned] / np.sqrt(variances[tuned])

        if state.modes is not None and root.dim > MAX_UPDATED_MODE_DIM:
            self._modes = state.modes
        else:
            start = None if state.modes is None else state.modes.vectors
            self._modes = find_leading_modes(self._apply_metric, root.dim, start)
        informed = self._modes.take_leading(1)
        if state.jacobian is not None and state.jacobian.any():
            informed = compute_gram_eigenpairs(state.jacobian, max_rank=MAX_INFORMED_DIRECTIONS)
        directions = np.vstack([self._modes.vectors, informed.vectors])
        kernel = RunKernel(
            self._compute_grams(features),
            multiply_rows(directions, features.z.T).T - directions @ self.centre.z,
            (np.log(self._modes.values), np.log(informed.values)),
            remoteness,
        )
        theta = kernel.tune_hyperparameters(self._tuned_outputs, state.hyperparameters)
        self.hyperparameters, inverse_lengths = theta, kernel.compute_inverse_lengths(theta)
        # The Gaussian term is a function of `projection` (z − centre), with these run `points`.
        self.projection = directions * inverse_lengths[:, None]
        self.points = kernel.coordinates * inverse_lengths
        self._factor = factorise_covariance(kernel.build_matrices(theta)[0])
        self._precision = invert_factor(self._factor)

    def _apply_metric(self, rows: Floats) -> Floats:
        """Return the matrix of the linear terms, as a form in z, applied to each of `rows`."""
        deviations, theta = self._root.apply_root(rows), self._state.hyperparameters
        return self._root.combine_gradients(
            np.exp(theta.deviation_variance) * self._state.relevances * deviations,
            np.exp(theta.smoothed_variance) * self._root.smooth_deviations(deviations),
        )

    def _compute_grams(self, features: Features) -> tuple[Floats, Floats]:
        """Return the two linear terms, without their variances, between `features` and the runs."""
        runs, centre, relevances = self._features, self.centre, self._state.relevances
        return (
            compute_cross_gram(features.deviations, runs.deviations, centre.deviations, relevances),
            compute_cross_gram(features.smoothed, runs.smoothed, centre.smoothed),
        )

    def _solve_centred(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the mean of the runs' `values` (runs, count), and the coefficients of the rest."""
        mean = self._mean_weights @ values
        return mean, scipy.linalg.cho_solve((self._factor, True), values - mean, check_finite=False)

    def compute_errors(self, values: Floats) -> Floats:
        """Return each run's `values` (runs, count) minus their prediction from the other runs."""
        return self._solve_centred(values)[1] / self._precision.diagonal()[:, None]

    def compute_covariances(self, z: Floats) -> Covariances:
        """Return the covariances of the rows of `z` with the runs, and their own variances."""
        theta, centre, blocks = self.hyperparameters, self.centre, []
        for chunk in split_axis(len(z), self._root.dim // 8):
            features = Features.from_points(self._root, z[chunk].astype(centre.z.dtype, copy=False))
            points = multiply_rows(self.projection, features.z.T).T - self.projection @ centre.z
            squares = (
                np.square(features.deviations - centre.deviations) * self._state.relevances,
                np.square(features.smoothed - centre.smoothed),
            )
            # The last column is each point's covariance with itself.
            terms = [
                np.column_stack([gram, square.mean(axis=1)])
                for gram, square in zip(self._compute_grams(features), squares, strict=True)
            ]
            gaussian = compute_gaussian_kernel(points, self.points)
            terms.append(np.column_stack([gaussian, np.ones(len(points))]))
            blocks.append(CONSTANT_VARIANCE + np.tensordot(np.exp(theta[:3]), terms, 1))
        covariances = np.vstack(blocks)
        return Covariances(covariances[:, :-1], covariances[:, -1])

    def compute_covariance_changes(self, z: Floats, shifts: Floats, directions: Floats) -> Floats:
        """Return the change of the covariances with the runs, for z + `shifts` `directions`."""
        theta, centre = self.hyperparameters, self.centre
        steps = Features.from_points(self._root, directions.astype(centre.z.dtype))
        slopes = self._compute_grams(Features(*map(np.add, steps, centre)))
        points = multiply_rows(self.projection, z.T).T - self.projection @ centre.z
        moved = points + shifts @ (directions @ self.projection.T)
        before, after = (compute_gaussian_kernel(rows, self.points) for rows in (points, moved))
        linear_changes = shifts @ np.tensordot(np.exp(theta[:2]), slopes, 1)
        return linear_changes + np.exp(theta.gaussian_variance) * (after - before)

    def compute_variance_ratios(self, covariances: Covariances) -> Floats:
        """Return the variance of each point's error over that of a typical local run."""
        whitened = scipy.linalg.solve_triangular(self._factor, covariances.with_runs.T, lower=True)
        variances = 1 + covariances.own - np.square(whitened).sum(axis=0)
        return variances * np.median(self._precision.diagonal()[self._local])

    def predict_values(self, covariances: Floats, values: Floats) -> Floats:
        """Return the prediction of the runs' `values` at points with these `covariances`."""
        mean, coefficients = self._solve_centred(values)
        return mean + covariances @ coefficients

    def predict_changes(self, covariance_changes: Floats, values: Floats) -> Floats:
        """Return the change of `predict_values` for these changes of the covariances."""
        return covariance_changes @ self._solve_centred(values)[1]

    def expand_values(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the prediction of `values` (runs, count) as a constant, J and coefficients.

        At z it is the constant + J (z − centre) + the Gaussian kernel times the coefficients.
        """
        theta, runs, centre = self.hyperparameters, self._features, self.centre
        mean, coefficients = self._solve_centred(values)
        sums = coefficients.sum(axis=0)
        deviations = multiply_rows(coefficients.T, runs.deviations)
        deviations -= np.outer(sums, centre.deviations)
        smoothed = multiply_rows(coefficients.T, runs.smoothed) - np.outer(sums, centre.smoothed)
        jacobian = self._root.combine_gradients(
            np.exp(theta.deviation_variance) * self._state.relevances * deviations,
            np.exp(theta.smoothed_variance) * smoothed,
        )
        return (
            mean + CONSTANT_VARIANCE * sums,
            jacobian / self._root.dim,
            np.exp(theta.gaussian_variance) * coefficients,
        )

    @cached_property
    def _next_relevances(self) -> Floats:
        """The relevances after one step of MacKay's update, shrunk by its sampling error."""
        whitened = whiten_coefficients(self._precision, self._tuned_outputs)[0]
        deviations, centre = self._features.deviations, self.centre.deviations
        (run_count, dim), ratios = deviations.shape, np.empty(len(centre))
        for columns in split_axis(dim, run_count):
            centred = deviations[:, columns] - centre[columns]
            ratios[columns] = np.square(multiply_rows(whitened, centred)).mean(axis=0)
            if run_count**2 * dim <= MAX_EXACT_LEVERAGE_WORK or 4 * dim < run_count:
                leverages = (multiply_rows(self._precision, centred) * centred).sum(axis=0)
                ratios[columns] /= np.maximum(leverages, 1e-300)
        if not 0 < ratios.mean() < np.inf:
            return self._state.relevances
        ratios /= ratios.mean()
        noise_fraction = 2 / len(whitened) / max(ratios.var(), 1e-9) if 4 * dim > run_count else 0
        relevances = self._state.relevances * (1 + (ratios - 1) * max(1 - noise_fraction, 0))
        return np.maximum(relevances / relevances.mean(), 1e-6)

    def build_next_state(self, jacobian: Floats) -> RegressionState:
        """Return the state for the next regression, given the outputs' mean `jacobian` in z."""
        return RegressionState(self.hyperparameters, self._next_relevances, self._modes, jacobian)


def compute_remoteness(residuals: Floats, local: Ints) -> Floats:
    """Return the log of each run's squared `residuals` over those typical of the runs `local`.

    It levels off at log ½ for the runs nearest the data.
    """
    squares = np.square(residuals).sum(axis=1)
    return np.log((1 + squares / max(np.median(squares[local]), 1e-300)) / 2).clip(max=40)
