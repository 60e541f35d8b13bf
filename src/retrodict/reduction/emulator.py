"""An emulator that interpolates a black box's outputs between its runs around each mode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.models.base import Capability
from retrodict.models.blackbox import BatchedModel
from retrodict.models.gaps import UNDEFINED_OUTPUT
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.kriging import Interpolant
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.mixture import Mixture
from retrodict.probability.problem import Problem

GAP_COLUMN_SIZE = 1e-9  # in units of the residuals


def find_nearest_modes(laplace: Mixture, z: Floats) -> Ints:
    """Return the index of the mode nearest to each row of `z`, by Mahalanobis distance."""
    if len(laplace) == 1:
        return np.zeros(len(z), np.intp)
    return np.linalg.norm(laplace.standardise_points(z), axis=1).argmin(axis=0)


class GapEncoding(NamedTuple):
    """The outputs at the missing data `indices`, as columns that an interpolant fits well.

    They have no residual, so they are interpolated beside the residuals. The columns are too small
    to affect the tuning of the fit, which is linear in each.
    """

    indices: Ints
    undefined_mask: Flags  # over `indices`: the model does not always give an output there
    log_mask: Flags  # over `indices`: the output is positive, and its logarithm is interpolated
    scales: Floats

    @classmethod
    def from_runs(cls, likelihood: Likelihood, outputs: Floats) -> Self:
        """Return the encoding that suits the `outputs` (runs, data) of successful runs."""
        indices = np.flatnonzero(~likelihood.observed_mask)
        values = outputs[:, indices]
        log_mask = np.all(values > 0, axis=0) & (not likelihood.has_linear_residuals)
        unscaled = cls(
            indices, np.any(np.equal(values, UNDEFINED_OUTPUT), axis=0), log_mask, np.ones(1)
        )
        sizes = np.abs(unscaled.encode_outputs(outputs)).max(axis=0, initial=1e-100)
        return unscaled._replace(scales=GAP_COLUMN_SIZE / sizes)

    def encode_outputs(self, outputs: Floats) -> Floats:
        """Return the columns for `outputs` (count, data), shape (count, gaps)."""
        values = outputs[:, self.indices]
        return self.scales * np.log(values, out=values, where=self.log_mask)

    def decode_columns(self, columns: Floats) -> Floats:
        """Return the outputs at the gaps, shape (count, gaps), from their `columns`."""
        values = columns / self.scales
        np.exp(np.minimum(values, 700), out=values, where=self.log_mask)
        return np.where(self.undefined_mask, UNDEFINED_OUTPUT, values)


class Emulator(BatchedModel):
    """One interpolant for each mode of `laplace`, used where that mode is the nearest.

    Each of the `patches` maps the prior's flat coordinates to the whitened residuals, followed by
    the columns of `gaps`.
    """

    capabilities = BatchedModel.capabilities | {Capability.EMULATOR}

    def __init__(
        self, problem: Problem, laplace: Mixture, patches: Sequence[Interpolant], gaps: GapEncoding
    ) -> None:
        super().__init__(problem.joint.layout)
        self._problem, self.laplace, self.patches = problem, laplace, patches
        self.gaps = gaps

    def evaluate_rows(self, x: Floats) -> Floats:
        problem = self._problem
        z = np.clip(problem.joint.invert_transform(x), -1e100, 1e100)
        flat, mode_indices = problem.joint.to_flat(z), find_nearest_modes(self.laplace, z)
        size = problem.likelihood.size
        values = np.empty((len(x), size + len(self.gaps.indices)))
        for k in np.unique(mode_indices):
            values[mode_indices == k] = self.patches[k](flat[mode_indices == k])
        outputs = problem.likelihood.compute_outputs(values[:, :size])
        outputs[:, self.gaps.indices] = self.gaps.decode_columns(values[:, size:])
        return outputs


@dataclass(frozen=True)
class EmulatedPosterior:
    """The posterior under an emulator, as a `Target` with gradients."""

    posterior: Posterior
    emulator: Emulator

    @property
    def dim(self) -> int:
        """The number of parameters."""
        return self.posterior.dim

    def with_power(self, power: float) -> Self:
        """Return this density with the likelihood tempered by `power`."""
        return replace(self, posterior=self.posterior.with_power(power))

    def compute_misfit(self, z: Floats) -> Floats:
        """Return the emulated misfit at each row of `z`."""
        return self.compute_gradients(z)[0]

    def compute_gradients(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the misfit and its gradient at each row of `z`."""
        posterior = self.posterior
        prior = self.posterior.prior
        sqrt_power, size = posterior.power**0.5, posterior.likelihood.size
        # No full solve checks the budget and Ctrl-C here.
        posterior.evaluator.counter.check_progress()
        flat, mode_indices = prior.to_flat(z), find_nearest_modes(self.emulator.laplace, z)
        misfit, gradient = np.empty(len(z)), np.empty(z.shape)
        for k, patch in enumerate(self.emulator.patches):
            if (mode_mask := mode_indices == k).any():
                values = (point := patch.evaluate_at(flat[mode_mask])).values
                residuals, weights = sqrt_power * values[:, :size], np.zeros(values.shape)
                misfit[mode_mask] = posterior.compute_residual_misfit(residuals)
                weights[:, :size] = sqrt_power * posterior.compute_residual_gradient(residuals)
                gradient[mode_mask] = point.apply_adjoint(weights)
        misfit[~(np.abs(z) < posterior.max_abs_z).all(axis=1)] = np.inf
        return misfit, gradient * prior.compute_flat_derivatives(z)

    def lift_points(
        self, z: Floats, misfit: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Return `z` and `misfit` unchanged, since this density is in the full space."""
        return z, misfit
