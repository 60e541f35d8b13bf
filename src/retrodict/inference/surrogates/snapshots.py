"""Collection of snapshots during a run, with one interface for steady and transient models."""

from abc import ABC, abstractmethod
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from retrodict.evaluation.equation_solver import replace_nonfinite
from retrodict.evaluation.requests import ModelSizes, Request, StateRequest, TrajectoryRequest
from retrodict.evaluation.warm_starts import Solution
from retrodict.inference.capacity import require_snapshots_fit
from retrodict.inference.context import InversionContext
from retrodict.inference.model_types import is_residual, is_transient
from retrodict.inference.validation import ValidationReport
from retrodict.models.base import Model
from retrodict.models.pde.residual import ResidualModel
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior
from retrodict.reduction.experiments.operator import can_share_basis
from retrodict.reduction.experiments.snapshots import SharedSnapshots
from retrodict.reduction.greedy import compute_residual_norms
from retrodict.reduction.options import ReductionOptions
from retrodict.reduction.project import Snapshots
from retrodict.reduction.unsteady.project import build_transient_model
from retrodict.reduction.unsteady.trajectories import Trajectories
from retrodict.storage.row_blocks import Matrix, delete_stored_matrix

INITIAL_MODES, MAX_MODES = 64, 128
# POD tolerances of a transient model.
PRIOR_TOLERANCE, POSTERIOR_TOLERANCE, MIN_TOLERANCE = 6e-4, 3e-5, 1e-7
SHARED_TOLERANCE = 1e-3  # the first POD tolerance of a basis that experiments share
PRIOR_WEIGHT = 0.01  # of the prior's trajectories, once the posterior's are added
REFINEMENT_DRAW_COUNT = 3  # draws of a failed validation whose trajectories are added


class Collector(ABC):
    """The full solves from which a `ProjectionBuilder` builds its models."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of successful solves."""

    @property
    @abstractmethod
    def settings(self) -> Any:
        """A value that changes whenever the same solves would give another trial model."""

    def require_capacity(  # noqa: B027
        self, solve_count: int, state_count: int = 0, modes: int | None = None
    ) -> None:
        """Raise `InputError` if the planned snapshots and a basis of `modes` would not fit.

        `solve_count` solves include any tangents, and `state_count` further ones give only a state.
        """

    @abstractmethod
    def add_snapshots(self, x: Floats) -> Floats:
        """Solve at the rows of `x` and store the snapshots. Return the outputs; NaN on failure."""

    @abstractmethod
    def add_validation_snapshots(self, report: ValidationReport) -> None:
        """Add snapshots at draws of the failed validation `report`, and allow a larger basis."""

    @abstractmethod
    def enlarge_basis(self) -> bool:
        """Raise the size limits, for a basis too small for its snapshots. Return True if raised."""

    def tighten_tolerance(self) -> None:  # noqa: B027
        """Lower the tolerance, if it is adaptive, for a model that does not cover the prior yet."""

    def prioritise_posterior(self) -> None:  # noqa: B027
        """Prepare for snapshots of the posterior."""

    @abstractmethod
    def build_trial_model(self, mask: str) -> Model:
        """Return the model of the snapshots so far, with hyper-reduction by `mask`."""

    @abstractmethod
    def estimate_errors(self, reduced: Any, x: Floats) -> Floats:
        """Return the relative error indicator at each row of `x`; NaN where `reduced` fails."""


class SnapshotCollector(Collector):
    """The snapshots of a steady `model`, and the options with which `invert` reduces them.

    `prior` has the model's parameters. `add_snapshots` applies only if the model is the full one
    of `context`. For a part of that, the caller solves `build_request` and calls `add_row`.
    """

    def __init__(
        self, context: InversionContext, model: ResidualModel, prior: JointPrior, tangents: bool
    ) -> None:
        self.context, self.model, self.prior = context, model, prior
        self.snapshot_set: Any = Snapshots(model, prior, tangents)
        self.options = ReductionOptions(
            modes=INITIAL_MODES, term_modes=INITIAL_MODES, tolerance=1e-9
        )
        self._has_tangents = tangents
        self._stored_bases: list[Matrix] = []  # the bases on disk

    def __len__(self) -> int:
        return len(self.snapshot_set)

    @property
    def x(self) -> Floats:
        """The parameters of the snapshots, as rows."""
        return self.snapshot_set.x

    @property
    def settings(self) -> ReductionOptions:
        return self.options

    def require_capacity(
        self, solve_count: int, state_count: int = 0, modes: int | None = None
    ) -> None:
        if (store := self.context.full.evaluator.store) is not None:
            column_count = solve_count * (1 + self._has_tangents * self.prior.dim) + state_count
            require_snapshots_fit(self.model, store, column_count, modes or MAX_MODES)

    def build_request(self, output_count: int) -> Request:
        """Return the request for one snapshot of the model, which has `output_count` outputs."""
        sizes = ModelSizes(output_count, self.prior.dim, self.model.state_size, is_steady=True)
        return StateRequest(sizes, self._has_tangents)

    def add_row(self, x: Floats, row: Floats) -> None:
        """Add the snapshot in the `row` of a successful solve of `build_request` at `x`."""
        columns = replace_nonfinite(row).reshape(-1, 1 + self._has_tangents * self.prior.dim)
        outputs, states = np.split(columns, [-self.model.state_size])
        self.snapshot_set.add_solution(Solution.from_columns(x, outputs, states))

    def add_snapshots(self, x: Floats) -> Floats:
        solutions = self.context.full.evaluator.compute_solutions(x, self._has_tangents)
        for solution in filter(None, solutions):
            self.snapshot_set.add_solution(solution)
        nan_outputs = np.full(self.context.problem.schema.data.size, np.nan)
        return np.array([nan_outputs if solution is None else solution.y for solution in solutions])

    def add_validation_snapshots(self, report: ValidationReport) -> None:
        for solution in report.solutions:
            self.snapshot_set.add_solution(solution)
        self.raise_accuracy()

    def raise_accuracy(self) -> None:
        """Allow a larger basis, after a failed validation."""
        self.enlarge_basis()

    def enlarge_basis(self) -> bool:
        previous = self.options
        self.options = replace(self.options, modes=MAX_MODES, term_modes=MAX_MODES)
        return self.options != previous

    def build_trial_model(self, mask: str) -> Model:
        model = self.build_reduced_model(replace(self.options, mask=mask), pad_arrays=True)
        return replace(model, notes=())  # the requested sizes are only limits

    def build_reduced_model(self, options: ReductionOptions, pad_arrays: bool = False) -> Any:
        """Return the reduced model of the snapshots, and delete stored bases that are not in use.

        An iterative solver of the full model then starts from the new model's states.
        """
        evaluator, latest = self.context.full.evaluator, self.context.recorder.latest_posterior
        # A partial result may still need the states of the latest model that was sampled.
        active_model: Any = latest.evaluator.model if latest else self.model
        active_basis = (
            active_model.frame if self._stored_bases and active_model.is_reduced else None
        )
        for basis in self._stored_bases:
            if basis is not active_basis:
                delete_stored_matrix(basis)
        evaluator.warm_starts.predict = None
        model = self.snapshot_set.build_model(options, pad_arrays)
        self._stored_bases += [model.frame] if evaluator.store else []
        if evaluator.is_iterative:
            evaluator.warm_starts.predict = model.build_initial_guesses
        return model

    def estimate_errors(self, reduced: Any, x: Floats) -> Floats:
        return compute_residual_norms(self.model, reduced, x)


class SharedSnapshotCollector(SnapshotCollector):
    """The snapshots of experiments that share a basis, whose size follows from a tolerance.

    That basis is larger than one experiment's, and the cost of a solve grows with its cube.
    """

    def __init__(
        self, context: InversionContext, model: ResidualModel, prior: JointPrior, tangents: bool
    ) -> None:
        super().__init__(context, model, prior, tangents)
        self.snapshot_set = SharedSnapshots(model, prior, tangents)
        self.options = ReductionOptions(tolerance=SHARED_TOLERANCE)

    def enlarge_basis(self) -> bool:
        previous = self.options.tolerance or SHARED_TOLERANCE
        self.options = ReductionOptions(tolerance=max(previous / 10, MIN_TOLERANCE))
        return previous > MIN_TOLERANCE


class TransientSnapshotCollector(SnapshotCollector):
    """The snapshots of a transient model, which are compressed trajectories."""

    def __init__(self, context: InversionContext, model: UnsteadyModel, prior: JointPrior) -> None:
        self.context, self.model, self.prior = context, model, prior
        self.snapshot_set = Trajectories(model, prior)
        self.options = ReductionOptions(MAX_MODES, 2 * MAX_MODES, tolerance=PRIOR_TOLERANCE)

    @property
    def _tolerance(self) -> float:
        """The current POD tolerance."""
        return self.options.tolerance or PRIOR_TOLERANCE

    @property
    def _snapshot_length(self) -> int:
        """The number of entries in the snapshots of one trajectory."""
        return prod(self.snapshot_set.evolution.snapshot_shape)

    def build_request(self, output_count: int) -> Request:
        sizes = ModelSizes(output_count, self.prior.dim, self.model.state_size)
        return TrajectoryRequest(sizes, self._snapshot_length)

    def add_row(self, x: Floats, row: Floats) -> None:
        if np.isfinite(row).all():
            snapshots = self.snapshot_set.evolution.unpack_snapshots(row[-self._snapshot_length :])
            self.snapshot_set.add_trajectory(x, *snapshots)

    def add_snapshots(self, x: Floats) -> Floats:
        evaluator, outputs = self.context.full.evaluator, []
        for start in range(0, len(x), self.context.worker_count):
            batch = x[start : start + self.context.worker_count]
            for point, row in zip(batch, evaluator.compute_trajectories(batch), strict=True):
                outputs.append(row[: evaluator.size].copy())
                self.add_row(point, row)
        return np.reshape(outputs, (len(x), evaluator.size))

    def add_validation_snapshots(self, report: ValidationReport) -> None:
        """Lower the tolerance and add the worst draws, since either may cause the error."""
        self.raise_accuracy()
        z = select_worst_draws(report, REFINEMENT_DRAW_COUNT)
        self.add_snapshots(self.prior.transform_latent(z))

    def raise_accuracy(self) -> None:
        tolerance = max(0.15 * self._tolerance, MIN_TOLERANCE)
        self.options = replace(self.options, tolerance=tolerance)

    def enlarge_basis(self) -> bool:
        """Return True, because the tolerance sets the size, and `tighten_tolerance` lowers it."""
        return True

    def tighten_tolerance(self) -> None:
        self.options = replace(
            self.options, tolerance=max(self._tolerance / 2, 2 * POSTERIOR_TOLERANCE)
        )

    def prioritise_posterior(self) -> None:
        """Down-weight the prior's trajectories, which would otherwise take most of the modes."""
        if self._tolerance > POSTERIOR_TOLERANCE:
            self.snapshot_set.scale_snapshots(PRIOR_WEIGHT)
            self.options = replace(self.options, tolerance=POSTERIOR_TOLERANCE)

    def build_reduced_model(self, options: ReductionOptions, pad_arrays: bool = False) -> Any:
        return build_transient_model(self.snapshot_set, options, pad_arrays)

    def estimate_errors(self, reduced: Any, x: Floats) -> Floats:
        return reduced.estimate_truncation_errors(x)


def select_worst_draws(report: ValidationReport, count: int) -> Floats:
    """Return the `count` rows of `report.z` whose error is farthest from the median."""
    errors = np.nan_to_num(np.abs(report.draw_errors - np.median(report.draw_errors)), posinf=0)
    return report.z[np.argsort(-errors)[:count]]


def create_snapshot_collector(
    context: InversionContext, tangents: bool = True
) -> SnapshotCollector:
    """Return an empty collector for the full model. `tangents` applies only to a steady one."""
    return create_model_collector(context, context.problem.forward_model, context.prior, tangents)


def create_model_collector(
    context: InversionContext, model: Model, prior: JointPrior, tangents: bool = True
) -> SnapshotCollector:
    """Return an empty collector for the equations `model`, whose parameters have `prior`."""
    if is_transient(model):
        return TransientSnapshotCollector(context, model, prior)
    assert is_residual(model)
    if can_share_basis(model, prior.layout):
        return SharedSnapshotCollector(context, model, prior, tangents)
    return SnapshotCollector(context, model, prior, tangents)
