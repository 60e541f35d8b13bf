"""The solves behind a `NetworkEmulator`, and the subspaces that the first of them determine."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import (
    Eigenpairs,
    compute_gram_eigenpairs,
    compute_mean_eigenpairs,
)
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.reduction.network.emulator import NetworkEmulator, NetworkTarget
from retrodict.reduction.network.perceptron import Perceptron
from retrodict.reduction.network.quadratic import Quadratic
from retrodict.reduction.network.training import TrainingSet, train_perceptron
from retrodict.storage.checkpoint import compute_digest

MAX_LINEAR_RANK, MAX_INPUTS, MAX_OUTPUTS = 160, 96, 32
MIN_EIGENVALUE = 1e-4  # of the Hessian, for a direction of the linear part
MAX_TRUNCATION_ERROR = 0.2  # of each of the network's two subspaces, in units of the noise
MIN_METRIC_VARIANCE = 0.01  # along any direction, since a curved posterior is wider than Laplace's
INPUT_SCALE_EXPONENT, OUTPUT_SCALE_EXPONENT = 0.4, 0.25  # of the eigenvalues
POINTS_PER_TASK = 4


class LinearModel(NamedTuple):
    """The residuals `offset` + (z − `centre`) `basis`ᵀ `responses`."""

    centre: Floats  # (dim,)
    offset: Floats  # (data,)
    basis: Floats  # (rank, dim)
    responses: Floats  # (rank, data)

    @classmethod
    def from_point(cls, posterior: Posterior, z: Floats) -> Self:
        """Return the linearisation of `posterior` at `z`, where its model must succeed."""

        def compute_arrays() -> list[Floats]:
            """Return the fields after `centre`."""
            point = PointLinearisation.from_point(posterior, z)
            assert point is not None
            rng = np.random.default_rng(0)
            basis = point.compute_eigenpairs(rng, MIN_EIGENVALUE, MAX_LINEAR_RANK).vectors
            return [point.residuals, basis, point.apply_jacobian(basis)]

        key = compute_digest("linear model", z)
        return cls(z, *posterior.evaluator.run_stage(key, compute_arrays))

    def compute_remainders(self, z: Floats, residuals: Floats) -> Floats:
        """Return the `residuals` at the rows of `z`, minus this model's."""
        return residuals - self.offset - (z - self.centre) @ self.basis.T @ self.responses


def limit_outliers(rows: Floats, max_ratio: float = 2.0) -> Floats:
    """Return `rows`, each shrunk to at most `max_ratio` times their median norm."""
    norms = np.linalg.norm(rows.reshape(len(rows), -1), axis=1)
    factors = np.minimum(max_ratio * np.median(norms) / np.maximum(norms, 1e-300), 1)
    return (rows.T * factors).T


def _truncate_pairs(pairs: Eigenpairs, max_rank: int) -> tuple[Eigenpairs, float]:
    """Return the leading `pairs`, and the root of the sum of the other eigenvalues."""
    errors = np.sqrt(np.r_[np.cumsum(pairs.values[::-1])[::-1], 0])
    rank = min(max(int((errors > MAX_TRUNCATION_ERROR).sum()), 1), max_rank, len(pairs.values))
    return pairs.take_leading(rank), float(errors[rank])


def find_output_subspace(remainders: Floats) -> tuple[Eigenpairs, float]:
    """Return the principal components of the rows of `remainders`, and the norm of the rest."""
    rows = limit_outliers(remainders) / len(remainders) ** 0.5
    return _truncate_pairs(compute_gram_eigenpairs(rows), MAX_OUTPUTS)


def _linearise_points(
    posterior: Posterior, weights: Floats, basis: Floats | None, z: Floats
) -> list[Floats]:
    """Return the results of `linearise_points`, computed in this process."""
    residuals = np.full((len(z), weights.shape[1]), np.nan)
    jacobians = np.zeros((len(z), len(weights), z.shape[1] if basis is None else len(basis)))
    for index, row in enumerate(z):
        if point := PointLinearisation.from_point(posterior, row):
            residuals[index], gradients = point.residuals, point.apply_adjoint(weights)
            jacobians[index] = gradients if basis is None else gradients @ basis.T
    return [residuals, jacobians]


def linearise_points(
    posterior: Posterior, z: Floats, weights: Floats, basis: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return the residuals at the rows of `z`, which are NaN on failure, and some derivatives.

    Those are of `weights` times the residuals, shape (count, len(weights), dim or len(basis)).
    """
    blocks = np.split(z, range(POINTS_PER_TASK, len(z), POINTS_PER_TASK))
    subspaces = compute_digest("subspaces", weights, () if basis is None else basis).hex()
    keys = [compute_digest(f"linearise {subspaces}", block) for block in blocks]
    dispatcher = TaskDispatcher(
        posterior.evaluator, "linearisations", partial(_linearise_points, posterior, weights, basis)
    )
    stages = dispatcher.iter_stages(keys, blocks, posterior.is_portable)
    residuals, jacobians = map(np.concatenate, zip(*stages, strict=True))
    return residuals, jacobians


@dataclass
class NetworkDesign:
    """Solves with derivatives, as examples for a network from `inputs` to `outputs`."""

    posterior: Posterior
    linear: LinearModel
    inputs: Eigenpairs  # the directions of z along which the Jacobian varies most
    outputs: Eigenpairs  # the principal components of the linear model's error
    rng: np.random.Generator

    def __post_init__(self) -> None:
        directions = self.inputs.vectors
        self._basis = compute_gram_eigenpairs(np.vstack([self.linear.basis, directions]), 1e-8)[1]
        self._input_basis = np.linalg.qr(directions.T)[0].T
        scales = (self.inputs.values / self.inputs.values[0]) ** INPUT_SCALE_EXPONENT
        # Maps the coordinates along `_input_basis` to the network's inputs.
        self._input_map = self._input_basis @ directions.T * (2 * scales / np.linalg.norm(scales))
        variances = self.outputs.values
        self._output_scales = (variances / variances[0]) ** OUTPUT_SCALE_EXPONENT * variances[
            0
        ] ** 0.5
        self._network = Perceptron.from_sizes(len(scales), len(variances), self.rng)
        self._examples: list[TrainingSet] = []

    @classmethod
    def from_points(
        cls,
        posterior: Posterior,
        linear: LinearModel,
        outputs: Eigenpairs,
        laplace: LowRankGaussian,
        z: Floats,
        rng: np.random.Generator,
    ) -> Self:
        """Return the design with solves at the rows of `z`.

        A change of the Jacobian counts in proportion to the width of `laplace` in its direction.
        """
        residuals, jacobians = linearise_points(posterior, z, outputs.vectors)
        if (solved_mask := np.isfinite(residuals).all(axis=1)).mean() < 0.5:
            raise InferenceFailure("the model fails at most points near the best fit")
        widths = np.sqrt(laplace.scales**2 + MIN_METRIC_VARIANCE * (1 - laplace.scales**2))
        central = outputs.vectors @ linear.responses.T @ linear.basis
        changes = limit_outliers(laplace.scale_rows(jacobians[solved_mask] - central, widths))
        pairs = compute_mean_eigenpairs(changes, len(changes), 0.0, 3 * MAX_INPUTS)
        pairs = _truncate_pairs(pairs, MAX_INPUTS)[0]
        inputs = pairs._replace(vectors=laplace.scale_rows(pairs.vectors, 1 / widths))
        design = cls(posterior, linear, inputs, outputs, rng)
        design._add_examples(z, residuals, jacobians @ design._input_basis.T)
        return design

    @property
    def point_count(self) -> int:
        """The number of successful solves."""
        return sum(len(examples.inputs) for examples in self._examples)

    def add_points(self, z: Floats) -> Floats:
        """Solve at the rows of `z`, and return their residuals, which are NaN on failure."""
        residuals, jacobians = linearise_points(
            self.posterior, z, self.outputs.vectors, self._input_basis
        )
        self._add_examples(z, residuals, jacobians)
        return residuals

    def _add_examples(self, z: Floats, residuals: Floats, jacobians: Floats) -> None:
        """Keep the successful solves, whose `jacobians` are along the input basis."""
        linear, weights, mask = (
            self.linear,
            self.outputs.vectors,
            np.isfinite(residuals).all(axis=1),
        )
        linear_jacobian = weights @ linear.responses.T @ (linear.basis @ self._input_basis.T)
        self._examples.append(
            TrainingSet(
                (z[mask] - linear.centre) @ self._input_basis.T @ self._input_map,
                linear.compute_remainders(z[mask], residuals[mask]) @ weights.T,
                (jacobians[mask] - linear_jacobian) @ np.linalg.inv(self._input_map).T,
            )
        )

    def fit_target(self, step_count: int) -> NetworkTarget:
        """Return the posterior under a new quadratic, after `step_count` steps on its error."""
        inputs, outputs, jacobians = map(np.concatenate, zip(*self._examples, strict=True))
        scales = self._output_scales
        quadratic = Quadratic.from_examples(inputs, outputs / scales, jacobians / scales[:, None])
        fitted, fitted_jacobians = quadratic.evaluate_rows(inputs)
        examples = TrainingSet(
            inputs, outputs - fitted * scales, jacobians - fitted_jacobians * scales[:, None]
        )
        evaluator, seed = self.posterior.evaluator, int(self.rng.integers(2**63))
        arrays = evaluator.run_stage(
            compute_digest(f"network {seed} {step_count}", inputs, outputs),
            lambda: train_perceptron(
                self._network,
                examples,
                scales,
                step_count,
                np.random.default_rng(seed),
                evaluator.counter.check_progress,
            ).to_arrays(),
        )
        self._network, basis, linear = Perceptron.from_arrays(arrays), self._basis, self.linear
        emulator = NetworkEmulator(
            basis @ linear.centre,
            linear.offset,
            basis @ linear.basis.T @ linear.responses,
            basis @ self._input_basis.T @ self._input_map,
            quadratic,
            self._network,
            scales[:, None] * self.outputs.vectors,
        )
        return NetworkTarget(self.posterior, basis, np.zeros((1, basis.shape[1])), emulator)
