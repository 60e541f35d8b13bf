"""The full solves for a jointly reduced model, and the parameter and state bases built on them.

This is the iteration of Cui, Marzouk and Willcox (2016). Solves at unprojected draws give Hessians
for the parameter basis, and solves at projected draws give snapshots for the state basis. If the
draws come from a reduced posterior, both are importance-weighted towards the full posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.inference.context import InversionContext
from retrodict.inference.model_types import is_transient
from retrodict.inference.surrogates.joint.options import MAX_MODES, MAX_POINTS, MAX_RANK, Joint
from retrodict.inference.surrogates.joint.solves import SolveBatch, solve_batch
from retrodict.inference.surrogates.joint.transient import TrajectorySnapshots
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.numerics import randomised
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.subspace import Subspace, compute_kl_bounds
from retrodict.reduction.experiments import joint as shared_build
from retrodict.reduction.experiments.operator import can_share_basis
from retrodict.reduction.joint import build
from retrodict.reduction.joint.model import JointModel
from retrodict.reduction.joint.parameters import Coordinates
from retrodict.reduction.joint.training import SizeTarget, TrainingSet
from retrodict.reduction.state_maps import NO_STATE
from retrodict.storage.row_blocks import read_rows, stack_columns
from retrodict.storage.store import ArrayStore

VALIDATION_STRIDE = 5  # one solve in this many is held out to estimate errors
# Fractions of the tolerance, whose squares add to 1.
ERROR_FRACTIONS = {"rank": 0.3, "modes": 0.75, "points": 0.59}
INITIAL_SKETCHES, MAX_SKETCHES, INITIAL_SNAPSHOTS = 24, 128, 64
ERROR_DECAY_EXPONENT = 2.5  # the error falls as about this power of the number of snapshots
# A model whose modes times points exceed the first value gets a smaller gradient model.
MAX_DIRECT_GRADIENT_SIZE, GRADIENT_MODEL_ERROR = 80_000, 0.2
INITIAL_TRAJECTORIES, DERIVATIVE_DRAW_COUNT = 40, 512
MAX_SNAPSHOT_ELEMENTS = 2**26  # of the snapshots in memory
MAX_IN_MEMORY_STATE_SIZE = 40_000  # the snapshots of a larger model go to disk


# Maps a count to rows of z, and to any approximate misfit at them.
DrawFunction = Callable[[int], tuple[Floats, Floats | None]]


class ReducedBases(NamedTuple):
    """The parameter and state bases with their errors, before hyper-reduction.

    `build_model` completes the model, if those errors justify its cost.
    """

    subspace: Subspace
    snapshot_count: int
    error: float  # that the state or output basis adds
    build_model: Callable[[], JointModel]


@dataclass
class JointTrainer:
    """Builds joint models from all solves so far, which it stores oldest first.

    `tolerance` is the `model_error` from which the sizes are chosen.
    """

    context: InversionContext
    options: Joint
    tolerance: float
    hessians: list[SolveBatch] = field(default_factory=list)
    snapshots: list[SolveBatch] = field(default_factory=list)
    # Whether the latest draws are near the posterior, so that their gradients are informative.
    is_on_posterior: bool = False
    snapshot_budget: int = 2 * MAX_MODES  # beyond it, exact sampling would be faster
    # Whether cubature may be of the remainder, which is less robust.
    allows_local_cubature: bool = True
    trajectories: TrajectorySnapshots | None = None
    _cached_coordinates: tuple[Subspace, Coordinates] | None = None  # cached, because it is large

    def _get_size_target(self, name: str, max_size: int) -> SizeTarget:
        """Return the requested value, the tolerance and the limit of the size `name`."""
        return SizeTarget(
            getattr(self.options, name), ERROR_FRACTIONS[name] * self.tolerance, max_size
        )

    @property
    def _shares_basis(self) -> bool:
        """Whether the model's experiments get one basis, which is computed in memory."""
        model, layout = self.context.problem.forward_model, self.context.prior.layout
        return self.options.hyper != "cubature" and can_share_basis(model, layout)

    @cached_property
    def _store(self) -> ArrayStore | None:
        """The store of the snapshots, or None if they stay in memory."""
        context, model = self.context, self.context.problem.forward_model
        if (
            not model.has_state
            or model.state_size <= MAX_IN_MEMORY_STATE_SIZE
            or self._shares_basis
        ):
            return None
        return context.full.evaluator.store or ArrayStore(context.checkpoint.directory)

    @property
    def max_snapshots(self) -> int:
        """The number of snapshots that the memory limit and `snapshot_budget` allow."""
        if self._store is not None:
            return self.snapshot_budget
        model = self.context.problem.forward_model
        width = 3 * model.state_size if model.has_state else self.context.problem.schema.data.size
        return int(np.clip(MAX_SNAPSHOT_ELEMENTS // width, 64, self.snapshot_budget))

    def _fit_subspace(self) -> Subspace:
        """Return the parameter subspace of the stored Hessian sketches.

        Twice its bound is the variance that the complement adds to the log-likelihood.
        """
        self.context.recorder.start_stage("Finding the subspace")
        batches = [batch for batch in self.hessians if len(batch.z)]
        if not batches:
            raise InsufficientSnapshots("The model fails wherever it was solved.")
        rows = [batch.sketches * np.sqrt(batch.weights)[:, None, None] for batch in batches]
        rows = _rescale_batches(
            [block[:, (not self.is_on_posterior or block is not rows[-1]) :] for block in rows]
        )
        dim = self.context.prior.dim
        validation_mask = np.arange(len(rows[-1])) % VALIDATION_STRIDE == 0
        validation_rows = rows[-1][validation_mask].reshape(-1, dim)
        rows[-1] = rows[-1][~validation_mask]
        training_rows = np.vstack([block.reshape(-1, dim) for block in rows])
        floor = min(1e-6 * self.tolerance**2, 1e-3 * float(np.mean(training_rows**2)))
        spectrum = randomised.compute_gram_eigenpairs(
            training_rows / np.sqrt(len(training_rows)), floor
        )
        values, vectors = spectrum.take_leading(MAX_RANK)
        if not len(values):
            raise InsufficientSnapshots("The model's derivatives are zero at the points tried.")
        subspace = Subspace(
            len(values),
            values,
            compute_kl_bounds(vectors, validation_rows),
            False,
            vectors,
            self.context.prior,
        )
        if self.options.rank is not None:
            return subspace.with_rank(min(self.options.rank, len(values)))
        return subspace.within(compute_kl_tolerance(self.tolerance))

    def build_subspace(self, draw: DrawFunction, max_sketches: int = MAX_SKETCHES) -> Subspace:
        """Return the parameter subspace, from up to `max_sketches` new Hessian sketches at `draw`.

        Sketches are added while their number may be what limits the subspace's accuracy.
        """
        sketch_count = 0
        while True:
            self.context.recorder.start_stage("Solving for snapshots")
            z, misfit = draw(batch_size := max(INITIAL_SKETCHES, sketch_count))
            self.hessians.append(solve_batch(self.context.full, z, True, misfit, store=self._store))
            subspace, sketch_count = self._fit_subspace(), sketch_count + batch_size
            needs_more_sketches = len(subspace.vectors) < min(
                1.25 * (self.options.rank or subspace.rank), self.context.prior.dim, MAX_RANK
            )
            if not needs_more_sketches or 2 * sketch_count > max_sketches:
                return subspace

    def build_bases(
        self, subspace: Subspace, draw: DrawFunction, snapshot_count: int | None = None
    ) -> ReducedBases:
        """Return the bases after `snapshot_count` new snapshots, which may evict the oldest."""
        context, options, basis = self.context, self.options, subspace.basis
        if is_transient(model := context.problem.forward_model):
            return self._build_transient_bases(
                model, subspace, draw, snapshot_count or INITIAL_TRAJECTORIES
            )
        if snapshot_count is None:
            snapshot_count = (
                INITIAL_SNAPSHOTS
                if context.problem.forward_model.has_state
                else 32 + 3 * subspace.rank // 2
            )
            snapshot_count = max(snapshot_count, 2 * (options.modes or 0))
        context.recorder.start_stage("Solving for snapshots")
        z, misfit = draw(min(snapshot_count, self.max_snapshots))
        self.snapshots.append(
            solve_batch(
                context.full,
                z @ basis.T @ basis,
                False,
                misfit,
                use_random_adjoints=options.reference == "prior",
                store=self._store,
            )
        )
        while sum(len(batch.z) for batch in self.snapshots) > self.max_snapshots:
            del self.snapshots[0]
        context.recorder.start_stage("Building the reduced model")
        if self._cached_coordinates is None or self._cached_coordinates[0] is not subspace:
            self._cached_coordinates = subspace, Coordinates.from_prior(context.prior, basis)
        coordinates, training = self._cached_coordinates[1], self._build_training_set()
        size = self._get_size_target("modes", MAX_MODES)
        if not context.problem.forward_model.has_state:
            size = SizeTarget(
                size.requested_size or options.points, 0.93 * self.tolerance, size.max_size
            )
            output_model = _add_subspace_diagnostics(
                build.reduce_outputs(context.problem, coordinates, training, size), subspace
            )
            return ReducedBases(
                subspace, len(training.z), output_model.errors["modes"], lambda: output_model
            )
        reducer: Any = shared_build if self._shares_basis else build
        state = reducer.reduce_state(context.problem, coordinates, training, size)

        def hyper_reduce(state: tuple[Any, Any], points: SizeTarget) -> JointModel:
            """Return the hyper-reduced model on the basis `state`, sized by `points`."""
            context.counter.check_progress()
            # More points than the basis's accuracy warrants would only slow the model.
            points = points._replace(max_error=max(points.max_error, 0.6 * state[1].error))
            hyper_options = build.HyperReductionOptions(
                points, options.hyper, self.allows_local_cubature and options.reference != "prior"
            )
            return reducer.reduce_equations(
                context.problem,
                coordinates,
                training,
                state,
                hyper_options,
                lambda count: draw(count)[0],
                context.streams.surrogate,
            )

        def build_model() -> JointModel:
            """Return the complete model, with a smaller gradient model if it is large."""
            model = hyper_reduce(state, self._get_size_target("points", MAX_POINTS))
            if (
                model.modes * model.points > MAX_DIRECT_GRADIENT_SIZE
                and model.errors["modes"] < GRADIENT_MODEL_ERROR / 3
            ):
                coarse_size = SizeTarget(None, GRADIENT_MODEL_ERROR, model.modes)
                gradient_model = hyper_reduce(
                    reducer.reduce_state(context.problem, coordinates, training, coarse_size),
                    coarse_size._replace(max_size=model.points),
                )
                model = replace(
                    model,
                    gradient_model=replace(gradient_model, state_map=NO_STATE),
                )
            return _add_subspace_diagnostics(model, subspace)

        return ReducedBases(subspace, len(training.z), state[1].error, build_model)

    def _build_transient_bases(
        self, model: UnsteadyModel, subspace: Subspace, draw: DrawFunction, trajectory_count: int
    ) -> ReducedBases:
        """Return the bases of a transient `model`, after `trajectory_count` new trajectories."""
        self.trajectories = self.trajectories or TrajectorySnapshots(
            self.context, model, self.options
        )
        self.context.recorder.start_stage("Solving for snapshots")
        z, derivative_draws = draw(trajectory_count)[0], draw(DERIVATIVE_DRAW_COUNT)[0]
        target_error = (
            np.hypot(ERROR_FRACTIONS["modes"], ERROR_FRACTIONS["points"]) * self.tolerance
        )
        joint_model = _add_subspace_diagnostics(
            self.trajectories.build_model(subspace.basis, z, derivative_draws, target_error),
            subspace,
        )
        error = (
            joint_model.errors["modes"] * ERROR_FRACTIONS["modes"] * self.tolerance / target_error
        )
        return ReducedBases(subspace, len(self.trajectories.snapshots), error, lambda: joint_model)

    def estimate_snapshot_count(self, bases: ReducedBases, tolerance: float) -> float:
        """Return the snapshots that the state basis needs to meet its fraction of `tolerance`."""
        error_ratio = max(bases.error / (ERROR_FRACTIONS["modes"] * tolerance), 1)
        return bases.snapshot_count * error_ratio ** (1 / ERROR_DECAY_EXPONENT)

    def build_model(self, bases: ReducedBases, draw: DrawFunction) -> JointModel:
        """Return the model of `bases`, after more snapshots while they are needed and help."""
        while (
            self.options.modes is None
            and bases.error > 1.15 * ERROR_FRACTIONS["modes"] * self.tolerance
        ):
            shortfall = np.clip(
                self.estimate_snapshot_count(bases, self.tolerance) - bases.snapshot_count,
                32,
                1.5 * bases.snapshot_count,
            )
            if (added_count := int(min(shortfall, self.max_snapshots - bases.snapshot_count))) < 32:
                break
            subspace, previous_error = bases.subspace, bases.error
            del bases  # with its copy of the snapshots
            bases = self.build_bases(subspace, draw, added_count)
            if bases.snapshot_count > 256 and bases.error > 0.9 * previous_error:
                break
        return bases.build_model()

    def _build_training_set(self) -> TrainingSet:
        """Return the stored snapshots with their weights and their validation mask."""
        batches, has_state = self.snapshots, self.context.problem.forward_model.has_state
        if not batches or len(batches[-1].z) < 2 * VALIDATION_STRIDE:
            raise InsufficientSnapshots(
                "The model fails at too many of the points where it was solved."
            )
        batches = [batch for batch in batches if len(batch.z)]
        values = [batch.states if has_state else batch.y.T for batch in batches]
        # Draws from a poor initial model are outliers, and would dominate the later ones.
        entries = np.arange(0, len(values[0]), max(1, len(values[0]) // 2000))
        samples = [read_rows(columns, entries) for columns in values]
        centre = samples[-1].mean(axis=1, keepdims=True)
        squared_distances = [((sample - centre) ** 2).sum(axis=0) + 1e-300 for sample in samples]
        reference_distance = np.quantile(squared_distances[-1], 0.95)
        weight_factors = [
            np.minimum(1, reference_distance / distances) ** 2
            for distances in squared_distances[:-1]
        ] + [1.0]
        weights = np.concatenate(
            [batch.weights * factor for batch, factor in zip(batches, weight_factors, strict=True)]
        )
        validation_mask = np.arange(len(weights))[::-1] < np.clip(
            len(weights) // VALIDATION_STRIDE, 6, len(batches[-1].z) * 0.75
        )
        return TrainingSet(
            np.vstack([batch.z for batch in batches]),
            stack_columns(values),
            stack_columns([batch.adjoints for batch in batches]),
            weights,
            validation_mask,
        )


def compute_kl_tolerance(tolerance: float) -> float:
    """Return the subspace's fraction of the model error `tolerance`, as a KL divergence."""
    return (ERROR_FRACTIONS["rank"] * tolerance) ** 2 / 2


def _add_subspace_diagnostics(model: JointModel, subspace: Subspace) -> JointModel:
    """Return `model` with the spectrum and the error of its parameter `subspace`."""
    return replace(
        model,
        spectra={"parameters": np.sqrt(subspace.eigenvalues), **model.spectra},
        errors={"rank": float(np.sqrt(2 * subspace.bound)), **model.errors},
    )


def _rescale_batches(batches: list[Floats]) -> list[Floats]:
    """Return `batches`, scaled so that no earlier one has a larger RMS than the last."""
    rms_values = [np.sqrt(np.mean(rows**2)) + 1e-300 for rows in batches]
    return [
        rows * min(1, rms_values[-1] / rms) for rows, rms in zip(batches, rms_values, strict=True)
    ]
