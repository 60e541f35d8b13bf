"""`ModelEvaluator`: a base `ForwardModel` inside its wrappers, with a method for each request."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from retrodict.evaluation.batch_dispatcher import BatchDispatcher
from retrodict.evaluation.compiled_evaluator import CompiledEvaluator
from retrodict.evaluation.counter import SolveCounter, SolveHistory
from retrodict.evaluation.executors.cluster import Cluster
from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.executors.pool import Pool
from retrodict.evaluation.forward_model import Evaluation, ForwardModel, SolveFailure
from retrodict.evaluation.pending_solves import PendingSolveBuffer
from retrodict.evaluation.persistent_cache import PersistentSolveCache, SolveRecord
from retrodict.evaluation.probing.probes import Probes
from retrodict.evaluation.probing.verification import ModelVerifier
from retrodict.evaluation.requests import (
    FinalStateRequest,
    GradientRequest,
    ModelSizes,
    OutputRequest,
    PartRequest,
    PartSnapshotRequest,
    Request,
    SnapshotRequest,
    TrajectoryRequest,
)
from retrodict.evaluation.solutions import SolutionCollector
from retrodict.evaluation.solve_cache import CachedSolve, SolveCache
from retrodict.evaluation.solver import Solver
from retrodict.evaluation.stages import StageRunner
from retrodict.evaluation.storage_policy import StoragePolicy, build_solve_key
from retrodict.evaluation.warm_starts import Solution, WarmStarts
from retrodict.evaluation.wrappers.budget import BudgetedModel, CountingModel
from retrodict.evaluation.wrappers.caching import CachingModel
from retrodict.evaluation.wrappers.chunking import ChunkedModel, ReducingModel
from retrodict.evaluation.wrappers.fallback import FallbackModel, FullEvaluator
from retrodict.evaluation.wrappers.outage import OutageDetectingModel
from retrodict.evaluation.wrappers.replay import ReplayModel, VerifiedModel
from retrodict.evaluation.wrappers.stored_solves import (
    BufferingModel,
    ProbeSamplingModel,
    StoredSolveModel,
)
from retrodict.evaluation.wrappers.support import SupportCheckingModel
from retrodict.models.base import Capability, CompiledModel
from retrodict.models.blackbox import ExtraOutputs
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Array, Floats
from retrodict.storage.checkpoint import CheckpointStore


class ModelEvaluator:
    """A model as a function of `x`, shape (count, dim). A failed solve gives a row of NaN.

    `coordinates` maps x to the space in which the nearest warm start is found. With a `fallback`,
    this model is a surrogate, and the fallback solves wherever it fails. With `probes`, results are
    stored in their checkpoint. A solve fails if an output is below its entry of `min_outputs`.
    """

    def __init__(
        self,
        solver: Solver,
        coordinates: Callable[[Floats], Floats],
        *,
        counter: SolveCounter | None = None,
        probes: Probes | None = None,
        workers: int | Cluster = 1,
        fallback: FullEvaluator | None = None,
        min_outputs: Floats | None = None,
    ) -> None:
        solver.model.check_parameters(solver.layout)
        self._solver, self.model, self.unbound_model = solver, solver.model, solver.unbound_model
        self.layout, self.size, self.store = solver.layout, prod(solver.shape), solver.store
        self.counter, self.history = counter or SolveCounter(), SolveHistory()
        self.pool, self.warm_starts = Pool(solver, workers), WarmStarts(coordinates)
        self.checkpoint = CheckpointStore() if probes is None else probes.checkpoint
        self._policy = StoragePolicy(self.history)
        self._persistent_cache = cache = PersistentSolveCache(probes) if probes else None
        self.verifier = ModelVerifier(self, cache) if cache else None

        self.base_model: CompiledEvaluator | BatchDispatcher
        self.compiled: CompiledModel | None = None
        if Capability.TRACEABLE in self.model.capabilities:
            self.base_model = CompiledEvaluator(solver, self.counter, partial(TaskDispatcher, self))
            self.compiled = self.base_model.compiled
        else:
            self.base_model = BatchDispatcher(solver, self.pool, self.warm_starts, self.counter)
        self.has_state, self.has_jacobian = self.model.has_state, self.base_model.has_jacobian

        self._uncached_model = BudgetedModel(self.base_model, self.counter)
        model = self._wrap_in_storage(self.base_model)
        if min_outputs is not None and np.isfinite(min_outputs).any():
            assert solver.schema is not None
            model = SupportCheckingModel(model, min_outputs, solver.schema)
        self._fallback_model = FallbackModel(model, fallback)
        self.fallback_points = self._fallback_model.solved_points
        self.forward_model = CachingModel(self._wrap_in_budget(self._fallback_model), self.counter)
        self._solutions = SolutionCollector(self.forward_model, solver, self.warm_starts)
        self._stages = StageRunner(self.counter, self._policy, self.verifier)

    def _wrap_in_storage(self, base_model: CompiledEvaluator | BatchDispatcher) -> ForwardModel:
        """Return `base_model` inside the wrapper that stores its single solves."""
        cache, policy = self._persistent_cache, self._policy
        if isinstance(base_model, CompiledEvaluator):
            return ProbeSamplingModel(base_model, cache.probes, policy) if cache else base_model
        if cache is None:
            return BufferingModel(base_model, policy)
        return StoredSolveModel(base_model, self._solver, cache, policy, self.counter)

    def _wrap_in_budget(self, model: ForwardModel) -> ForwardModel:
        """Return `model` inside the wrappers that replay, count and limit its chunks."""
        counter, verifier = self.counter, self.verifier
        model = ReducingModel(model)
        if verifier is not None:
            model = ReplayModel(model, verifier.probes, self._policy, counter)
        model = CountingModel(model, counter, self.history)
        if self.compiled is None:
            model = OutageDetectingModel(model, self._uncached_model, self._solver, self.history)
        model = BudgetedModel(ChunkedModel(model, counter.check_progress), counter)
        return model if verifier is None else VerifiedModel(model, verifier)

    @property
    def model_sizes(self) -> ModelSizes:
        """The sizes from which this model's requests are built."""
        return self._solver.sizes

    @property
    def has_gradient(self) -> bool:
        """Whether the model can compute the gradient of the misfit."""
        return self.base_model.has_gradient

    @property
    def is_cheap(self) -> bool:
        """Whether solves are checkpointed by the batch instead of individually."""
        return self.base_model.is_cheap

    @property
    def is_iterative(self) -> bool:
        """Whether the model has steady equations with an iterative linear solver."""
        return self.has_state and self._solver.equations.is_iterative

    @property
    def max_extra_size(self) -> int:
        """The largest total size of one solve's forecasts so far."""
        return self.counter.max_extra_size

    @property
    def fallback(self) -> FullEvaluator | None:
        """The full model that solves wherever this one fails."""
        return self._fallback_model.full

    @fallback.setter
    def fallback(self, full: FullEvaluator | None) -> None:
        self._fallback_model.full = full

    @property
    def pending_solves(self) -> PendingSolveBuffer | None:
        """The buffer that receives the slow solves of a run without a checkpoint."""
        return self._policy.pending_solves

    @pending_solves.setter
    def pending_solves(self, buffer: PendingSolveBuffer | None) -> None:
        self._policy.pending_solves = buffer

    @property
    def stores_every_solve(self) -> bool:
        """Whether fast solves get their own records in the checkpoint too."""
        return self._policy.stores_every_solve

    @property
    def solve_cache(self) -> SolveCache | None:
        """The in-memory cache of outputs, if it is enabled."""
        return self.forward_model.cache

    @property
    def cached_solves(self) -> list[CachedSolve]:
        """The successful solves in the `solve_cache`."""
        return self.solve_cache.successes if self.solve_cache else []

    def set_caching(self, is_enabled: bool) -> None:
        """Set whether every solve of a black box is stored, in memory and in the checkpoint."""
        self._set_memory_caching(is_enabled)
        self._policy.stores_every_solve = is_enabled

    def _set_memory_caching(self, is_enabled: bool) -> None:
        """Keep or create the `solve_cache` if `is_enabled`; else discard it."""
        self.forward_model.cache = (self.solve_cache or SolveCache()) if is_enabled else None
        self._policy.has_indexed_keys = not is_enabled

    def compute_outputs(
        self, x: Floats, reduce: Callable[[Floats], Floats] | None = None
    ) -> Floats:
        """Return y, shape (count, data), or `reduce(y)`, shape (count,), computed by chunks."""
        return self._compute_rows(x, OutputRequest(self.model_sizes, reduce=reduce))

    def compute_jacobians(self, x: Floats, keep_warm_starts: bool = False) -> Floats:
        """Return y followed by dy/dx, shape (count, data, 1 + dim), at the rows of `x`."""
        return self._solutions.compute_jacobians(x, keep_warm_starts)

    def compute_gradients(self, x: Floats) -> Floats:
        """Return y followed by the gradient of the misfit in `x`, shape (count, data + dim)."""
        return self._compute_rows(x, GradientRequest(self.model_sizes))

    def compute_snapshots(self, x: Floats, sketch: bool) -> Floats:
        """Return the row of a `SnapshotRequest` at each row of `x`, with gradients if `sketch`."""
        return self._compute_rows(x, SnapshotRequest(self.model_sizes, sketch))

    def compute_trajectories(self, x: Floats) -> Floats:
        """Return the row of a `TrajectoryRequest` at each row of `x`."""
        snapshot_length = prod(self._solver.equations.snapshot_shape)
        return self._compute_rows(x, TrajectoryRequest(self.model_sizes, snapshot_length))

    def compute_part_snapshots(self, x: Floats, parts: Sequence[PartRequest]) -> list[Floats]:
        """Return y, shape (count, data), and then the rows of each of `parts`, at the rows of `x`.

        The outputs also enter any `solve_cache`.
        """
        if not parts:
            return [self.compute_outputs(x)]
        request = PartSnapshotRequest(self.model_sizes, tuple(parts), needs_extras=True)
        rows, failures, extras = self.forward_model.evaluate_batch(x, request)
        if (cache := self.solve_cache) is not None:
            for i, (point, y) in enumerate(zip(x, request.select_outputs(rows), strict=True)):
                solve = CachedSolve(point.copy(), y.copy(), extras.get(i, {}), failures.get(i))
                cache.add_solve(solve)
        lengths = [self.size, *(part.request.row_length for part in parts)]
        return np.split(rows, np.cumsum(lengths)[:-1], axis=1)

    def compute_solutions(self, x: Floats, needs_derivatives: bool = True) -> list[Solution | None]:
        """Return the solution at each row of `x`, or None on failure, and keep it as a warm start.

        Unless `needs_derivatives`, sensitivities are omitted where they are expensive.
        """
        needs_derivatives = needs_derivatives or not (self.store or self.is_iterative)
        return self._solutions.solve_states(x, needs_derivatives)[1]

    def _compute_rows(self, x: Floats, request: Request) -> Floats:
        """Return the rows of `request` at the rows of `x`."""
        return self.forward_model.evaluate_batch(x, request).rows

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation | None:
        """Return the linearisation at `x`, shape (dim,), from any state `guess`; None on failure.

        It is computed in this process, and never read from the checkpoint.
        """
        outcome = self.forward_model.linearise_model(x, guess)
        return None if isinstance(outcome, SolveFailure) else outcome

    def solve_state(self, x: Floats) -> Floats | None:
        """Return the steady or the final state at `x`, shape (dim,), or None on failure."""
        if self.has_state:
            return linearisation.state if (linearisation := self.linearise_model(x)) else None
        row = self._compute_rows(x[None], FinalStateRequest(self.model_sizes))[0]
        return row[self.size :] if np.isfinite(row[0]) else None

    def solve_uncached(self, x: Floats) -> Evaluation:
        """Return the outputs and forecasts at the rows of `x`, without any cache or fallback."""
        request = OutputRequest(self.model_sizes, needs_extras=True)
        return self._uncached_model.evaluate_batch(x, request)

    def evaluate_extras_uncached(self, x: Floats) -> list[ExtraOutputs | SolveFailure]:
        """Return a black box's forecasts, or its failure, at each row of `x`, without any cache."""
        _, failures, extras = self.solve_uncached(x)
        return [failures.get(index) or extras.get(index, {}) for index in range(len(x))]

    def repeat_solve(self, x: Floats) -> Floats:
        """Return y, shape (data,), at `x`, shape (dim,), without any cache."""
        return self.solve_uncached(x[None]).rows[0]

    def get_stored_solve(self, x: Floats) -> SolveRecord | None:
        """Return the stored solve of a slow black box at exactly `x`, shape (dim,), if any."""
        cache, request = self._persistent_cache, OutputRequest(self.model_sizes)
        return cache.get_solve(build_solve_key(request, x)) if cache else None

    def request_revalidation(self, count: int) -> None:
        """Repeat the next `count` stored solves if the model's source has changed."""
        if self._persistent_cache:
            self._persistent_cache.revalidation_count = count

    def measure_solve_time(self, x: Floats) -> None:
        """Time a black box at `x` on a single worker, whose first solve may load or compile.

        This enables the `solve_cache`, so that these solves are not repeated.
        """
        self._set_memory_caching(True)
        solve_index, self.pool.uses_single_worker = self.history.solve_index, True
        self.compute_outputs(x)
        self.history.solve_index, self.pool.uses_single_worker = solve_index, False

    def measure_request_seconds(self, request: Request, x: Floats) -> float:
        """Return the time of `request` per row of `x`. Only the solve count is updated."""
        self.counter.require_budget(len(x))
        self.counter.solves += len(x)
        return self.base_model.measure_seconds(x, request)

    def run_stage(self, key: bytes, compute: Callable[[], Sequence[Array]]) -> list[Array]:
        """Return the arrays of `compute()`, checkpointed under `key` instead of its solves."""
        return self._stages.run_stage(key, compute)

    @cached_property
    def _block_pool(self) -> Pool:
        """The workers; or, without any, as many as the processes that share a solve."""
        process_count = self._solver.equations.process_count
        is_replaced = self.pool.is_in_process and process_count > 1
        return Pool(self._solver, process_count) if is_replaced else self.pool

    def map_blocks(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Return `function(item)` for each of `items`, which refer to stored states."""
        from retrodict.evaluation.executors.block_tasks import map_blocks

        return map_blocks(
            self._block_pool, self._solver, self.counter.check_progress, function, items
        )

    def close(self) -> None:
        """Close the pools of workers."""
        self.pool.close()
        if "_block_pool" in vars(self):
            self._block_pool.close()
