"""Partially centred coordinates y for fields with unknown hyperparameters.

y gives a prior draw, which the conditional Laplace approximation then updates by the data. So
directions that the data determine are centred, and the others are not. For a linear model, y is
standard normal and independent of the hyperparameters, however strong the data are. The map has a
known determinant, so sampling in y is exact for any model.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats, Ints
from retrodict.optimisation.conditional_laplace import ConditionalLaplace, ConditionalUpdate
from retrodict.optimisation.noise_estimation import with_known_noise
from retrodict.probability.fields import Field
from retrodict.probability.residual_likelihood import compute_half_square, replace_nan
from retrodict.storage.checkpoint import compute_digest

DIFFERENCE_STEP = 1e-7  # in the hyperparameters, for the update's own small matrices


class TransportedPoints(NamedTuple):
    """The images of rows of y. The arrays have the shape (count, dim), unless stated."""

    update: ConditionalUpdate
    fields: dict[str, Field]  # the Gaussian fields at their hyperparameters
    prior_values: Floats  # g before the update
    residuals: Floats  # (count, rank), before the update
    values: Floats  # g
    z: Floats


class TransportedTarget:
    """The `Target` of y, where z has the density `posterior`, whose likelihood is `laplace`'s.

    y ends in the whitened value of each of `laplace.levels`. `compute_gradients` requires that
    there is none, or that one scales all the data.
    """

    def __init__(self, posterior: Posterior, laplace: ConditionalLaplace) -> None:
        hierarchy, self._laplace, self._size = laplace.hierarchy, laplace, posterior.dim
        self.dim = posterior.dim + len(laplace.levels)
        self.latent_indices = np.r_[hierarchy.hyperparameter_indices, self._size : self.dim]
        limits = np.full(self._size, posterior.max_abs_z)
        self._max_latent = np.append(limits, [np.inf] * len(laplace.levels))[self.latent_indices]
        limits[hierarchy.field_indices] = np.inf
        self._centred = replace(posterior.with_priors(hierarchy.centre_fields()), max_abs_z=limits)
        self._spherical = posterior.likelihood.spherical if laplace.levels else None
        self._conditional = self._centred  # with each of the levels fixed at its reference
        if laplace.levels:
            reference_sds = np.array([level.reference_sd for level in laplace.levels])
            self._conditional = with_known_noise(self._centred, reference_sds)

    def _condition_rows(self, rows: Floats) -> tuple[ConditionalUpdate, dict[str, Field]]:
        """Return the update and the Gaussian fields at the hyperparameters in `rows` of y or z."""
        laplace, latent = self._laplace, rows[:, self.latent_indices]
        values, variances = laplace.transform_latent(latent)
        parents = laplace.hierarchy.split_values(values)
        fields = {k: p.condition(parents) for k, p in laplace.hierarchy.gaussian_fields.items()}
        return laplace.build_update(latent, values, variances), fields

    def _map_fields(self, method_name: str, fields: dict[str, Field], rows: Floats) -> Floats:
        """Return `rows` without any levels, after `method_name` of each field on its entries."""
        mapped = rows[:, : self._size].copy()
        for name, entries in self._laplace.hierarchy.field_slices.items():
            mapped[:, entries] = getattr(fields[name], method_name)(rows[:, entries])
        return mapped

    def _compute_correction(self, update: ConditionalUpdate, values: Floats) -> Floats | float:
        """Return any further change of the updated `values`.

        It must preserve volume, and have the same value before and after it is applied.
        """
        return 0.0

    def _map_points(self, y: Floats) -> TransportedPoints:
        """Return the images of the rows of `y`."""
        laplace, (update, fields) = self._laplace, self._condition_rows(y)
        prior_values = self._map_fields("transform_latent", fields, y)
        residuals = prior_values @ laplace.matrix.T - laplace.data
        shift = laplace.compute_shift(update, update.compute_coefficients(residuals))
        shift += self._compute_correction(update, prior_values + shift)
        z = y[:, : self._size] + self._map_fields("solve_root", fields, shift)
        return TransportedPoints(update, fields, prior_values, residuals, prior_values + shift, z)

    def map_to_z(self, y: Floats) -> Floats:
        """Return z for the rows of `y`."""
        return np.vstack([self._map_points(y[b]).z for b in self._laplace.split_batches(len(y))])

    def map_to_y(self, z: Floats) -> Floats:
        """Return y for the rows of `z`, which end in any whitened noise levels, as y does."""
        laplace, y = self._laplace, z.copy()
        for batch in laplace.split_batches(len(z)):
            update, fields = self._condition_rows(z[batch])
            values = self._map_fields("transform_latent", fields, z[batch])
            correction = self._compute_correction(update, values)
            updated = (values - correction) @ laplace.matrix.T - laplace.data
            coefficients = update.compute_coefficients(update.recover_residuals(updated))
            shift = laplace.compute_shift(update, coefficients) + correction
            y[batch, : self._size] -= self._map_fields("solve_root", fields, shift)
        return y

    def _compute_offsets(self, y: Floats, points: TransportedPoints) -> Floats:
        """Return the misfit in y minus that of the data, for the rows `y` with these `points`."""
        rows, z = y[:, : self._size], points.z
        return ((z - rows) * (z + rows)).sum(axis=1) / 2 + points.update.log_determinant

    def _compute_data_misfit(self, residuals: Floats, variances: Floats) -> Floats:
        """Return the misfit of the rows of `residuals`, at these `variances` of the levels."""
        scaled = residuals.copy()
        for index, level in enumerate(self._laplace.levels):
            scaled[:, level.entries] /= np.sqrt(variances[:, index, None])
        log_normalisers = self._laplace.compute_noise_misfit(0, variances)
        return self._conditional.compute_residual_misfit(scaled) + log_normalisers

    def _compute_total_misfit(
        self, y: Floats, points: TransportedPoints, residuals: Floats
    ) -> Floats:
        """Return the misfit at the rows `y`, which have these `points` and data `residuals`."""
        data_misfit = self._compute_data_misfit(residuals, points.update.variances)
        return replace_nan(data_misfit + self._compute_offsets(y, points))

    def compare_residuals(self, y: Floats, residuals: Floats, baseline: Floats) -> Floats:
        """Return the misfit of `residuals` minus that of `baseline`, at the noise levels in `y`."""
        compute, (_, variances) = (
            self._compute_data_misfit,
            self._laplace.transform_latent(y[:, self.latent_indices]),
        )
        return compute(residuals, variances) - compute(baseline, variances)

    def _iter_valid_points(self, y: Floats) -> Iterator[tuple[Ints, TransportedPoints]]:
        """Yield indices and images of the finite rows of `y` that are inside the prior's tails."""
        inside_mask = (np.abs(y[:, self.latent_indices]) < self._max_latent).all(axis=1)
        indices = np.flatnonzero(inside_mask & np.isfinite(y.sum(axis=1)))
        for batch in self._laplace.split_batches(len(indices)):
            yield indices[batch], self._map_points(y[indices[batch]])

    def evaluate_points(self, y: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the misfit, z and the data's residuals at the rows of `y`."""
        misfit, z = np.full(len(y), np.inf), np.full((len(y), self._size), np.nan)
        residuals = np.full((len(y), self._centred.likelihood.size), np.nan)
        for rows, points in self._iter_valid_points(y):
            z[rows], residuals[rows] = points.z, self._centred.compute_residuals(points.values)
            misfit[rows] = self._compute_total_misfit(y[rows], points, residuals[rows])
        return misfit, z, residuals

    def compute_misfit(self, y: Floats) -> Floats:
        return self.evaluate_points(y)[0]

    def compute_gradients(self, y: Floats) -> tuple[Floats, Floats]:
        misfit, gradient = np.full(len(y), np.inf), np.full(y.shape, np.nan)
        for rows, points in self._iter_valid_points(y):
            residuals, data_gradients = self._centred.compute_residuals_and_gradients(points.values)
            misfit[rows] = self._compute_total_misfit(y[rows], points, residuals)
            half_squares = np.zeros((len(rows), 1))
            if self._spherical is not None:  # the gradients are those of the marginal likelihood
                half_squares = np.nan_to_num(compute_half_square(residuals))[:, None]
                slopes = self._spherical.compute_spherical_misfit(half_squares)[1]
                data_gradients = data_gradients / (slopes * points.update.variances)
            gradient[rows] = self._pull_back(y[rows], points, data_gradients, half_squares)
        return misfit, gradient

    def _pull_back(
        self, y: Floats, points: TransportedPoints, data_gradients: Floats, half_squares: Floats
    ) -> Floats:
        """Return the misfit's gradients at the rows `y`, from `data_gradients` with respect to g.

        `half_squares` are those of the residuals, and matter only if the noise level is unknown.
        """
        laplace, hierarchy, fields = self._laplace, self._laplace.hierarchy, points.fields
        prior_gradients = self._map_fields("solve_root_transposed", fields, points.z)  # of |z|²/2
        total = data_gradients + prior_gradients
        project = laplace.build_projection(total)
        adjoints = total + points.update.apply_adjoint(project(points.update)) @ laplace.matrix
        gradient = y.copy()
        gradient[:, : self._size] = self._map_fields("apply_root_transposed", fields, adjoints)
        value_gradients = np.zeros((len(y), hierarchy.hyperprior.dim))
        parent_gradients = hierarchy.split_values(value_gradients)
        for name, entries in hierarchy.field_slices.items():
            before, after = (
                fields[name].compute_parent_derivatives(z[:, entries], values[:, entries])
                for z, values in [(y, points.prior_values), (points.z, points.values)]
            )
            for parent in before:
                terms = adjoints[:, entries] * before[parent]
                terms -= prior_gradients[:, entries] * after[parent]
                is_scalar = parent_gradients[parent].shape[1] == 1
                parent_gradients[parent] += terms.sum(axis=1, keepdims=True) if is_scalar else terms

        def compute_update_terms(update: ConditionalUpdate) -> Floats:
            """Return the part of the linearised energy that depends on `update`."""
            noise_misfit = laplace.compute_noise_misfit(half_squares, update.variances)
            shift_terms = project(update) * update.compute_coefficients(points.residuals)
            return shift_terms.sum(axis=1) + update.log_determinant + noise_misfit

        # Any deterministic force keeps HMC exact, so differences suffice for these few terms.
        steps = DIFFERENCE_STEP * np.eye(len(self.latent_indices) + 1)[:, None, :-1]
        latent = y[:, self.latent_indices] + steps
        values, variances = laplace.transform_latent(latent)
        updates = map(laplace.build_update, latent[:-1], values[:-1], variances[:-1])
        changes = np.array(list(map(compute_update_terms, updates)))
        changes += ((values[:-1] - values[-1]) * value_gradients).sum(axis=-1)
        changes -= compute_update_terms(points.update)
        gradient[:, self.latent_indices] += changes.T / DIFFERENCE_STEP
        return gradient - y

    def lift_points(
        self, y: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        rows, misfits = y.reshape(-1, self.dim), misfit.ravel()
        batches = self._laplace.split_batches(len(rows))
        z, data_misfit = zip(*(self._lift_rows(rows[b], misfits[b]) for b in batches), strict=True)
        return np.vstack(z).reshape(*misfit.shape, -1), np.hstack(data_misfit).reshape(misfit.shape)

    def _lift_rows(self, y: Floats, misfit: Floats) -> tuple[Floats, Floats]:
        """Return z for the rows of `y`, and the data's misfit with any levels integrated out."""
        points = self._map_points(y)
        data_misfit, variances = misfit - self._compute_offsets(y, points), points.update.variances
        if self._spherical is not None:
            half_squares = data_misfit - self._laplace.compute_noise_misfit(0, variances)
            data_misfit = self._spherical.compute_spherical_misfit(half_squares * variances[:, 0])[
                0
            ]
        elif self._laplace.levels:  # the sum of the data sets' misfits does not determine each
            (data_misfit,) = self._centred.evaluator.run_stage(
                compute_digest("marginal misfit", points.values),
                lambda: [self._centred.compute_misfit(points.values)],
            )
        return points.z, data_misfit
