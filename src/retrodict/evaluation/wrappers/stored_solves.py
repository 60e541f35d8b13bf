"""Storage of single solves: as records, as candidates for probes, or in a buffer."""

import numpy as np

from retrodict.evaluation.batch_dispatcher import compute_slow_threshold
from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.forward_model import (
    NOT_FINITE,
    Evaluation,
    ForwardModel,
    ModelWrapper,
    SolveFailure,
    SolveOutcome,
    StreamingModel,
)
from retrodict.evaluation.persistent_cache import PersistentSolveCache, SolveRecord
from retrodict.evaluation.probing.probes import Probes
from retrodict.evaluation.requests import Request
from retrodict.evaluation.solver import Solver
from retrodict.evaluation.storage_policy import StoragePolicy
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Floats, select_rows


class ProbeSamplingModel(ModelWrapper):
    """Offers each batch of a compiled model to `probes`, which store a sample of the solves."""

    def __init__(self, inner: ForwardModel, probes: Probes, policy: StoragePolicy) -> None:
        super().__init__(inner)
        self._probes, self._policy = probes, policy

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        evaluation = self.inner.evaluate_batch(parameters, request)
        outputs, is_slow = request.select_outputs(evaluation.rows), self._policy.stores_every_solve
        self._probes.sample_solves(parameters, outputs, [{}] * len(parameters), is_slow)
        return evaluation


class StoredSolveModel(ModelWrapper):
    """Stores each slow solve of `solver` in `cache` on completion, and reuses it on resuming.

    Every new solve is offered to the cache's probes. A reused solve is added to `counter`.
    """

    inner: StreamingModel

    def __init__(
        self,
        inner: StreamingModel,
        solver: Solver,
        cache: PersistentSolveCache,
        policy: StoragePolicy,
        counter: SolveCounter,
    ) -> None:
        super().__init__(inner)
        self._solver, self._cache, self._probes = solver, cache, cache.probes
        self._policy, self._counter = policy, counter

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        evaluation = Evaluation.allocate_rows(request, len(parameters))
        keys = [self._policy.build_row_key(request, parameters, i) for i in range(len(parameters))]
        pending, expected_outputs = self._read_solves(parameters, keys, request, evaluation)
        outputs = request.select_outputs(evaluation.rows)
        slow_seconds = compute_slow_threshold(request)
        stores_every_solve = self._policy.stores_every_solve or request.stores_states
        unstored = []
        pending_points = select_rows(parameters, pending)
        for pending_index, outcome in self.inner.iter_solves(pending_points, request):
            index, is_slow = pending[pending_index], outcome.seconds > slow_seconds
            evaluation.set_outcome(index, outcome)
            if index in expected_outputs:
                expected = expected_outputs[index]
                self._probes.require_same(outputs[index], expected, parameters[index])
            if is_slow or stores_every_solve:
                self._store_solve(parameters, keys[index], request, evaluation, index, is_slow)
            else:
                unstored.append(index)
        if unstored:
            self._sample_rows(parameters, request, evaluation, sorted(unstored))
        return evaluation.mark_nonfinite_rows(request)

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        outcome = self.inner.linearise_model(parameters, guess)
        if self._solver.model.has_equations and not isinstance(outcome, SolveFailure):
            is_slow = self._policy.stores_every_solve
            self._probes.sample_solves(parameters[None], outcome.y[None], [{}], is_slow)
        return outcome

    def _read_solves(
        self, parameters: Floats, keys: list[bytes], request: Request, evaluation: Evaluation
    ) -> tuple[list[int], dict[int, Floats]]:
        """Enter the reusable solves of `request` at `parameters`, by `keys`, in `evaluation`.

        Return the indices of the rows to solve, and the stored outputs of those to revalidate.
        """
        pending, expected_outputs = [], {}
        for index, (x, key) in enumerate(zip(parameters, keys, strict=True)):
            record = self._cache.get_solve(key)
            if record is None or self._lacks_states(record, x, request):
                pending.append(index)
            elif not record.failure and self._cache.should_revalidate():
                expected_outputs[index] = request.select_outputs(record.row[None])[0]
                pending.append(index)
            else:
                self._cache.upgrade_record(key, request.describe_inputs(x[None]), record)
                outcome = SolveOutcome(record.failure or record.row, 0.0, record.extras)
                evaluation.set_outcome(index, outcome)
                self._counter.solves += 1
                self._counter.record_extras(record.extras)
        return pending, expected_outputs

    def _lacks_states(self, record: SolveRecord, x: Floats, request: Request) -> bool:
        """Return whether the states that `record` of `request` at `x` refers to are incomplete."""
        has_states = request.stores_states and not record.failure
        return has_states and not self._solver.open_stored_states(x, record.row).is_complete

    def _store_solve(
        self,
        parameters: Floats,
        key: bytes,
        request: Request,
        evaluation: Evaluation,
        index: int,
        should_commit: bool,
    ) -> None:
        """Offer row `index` of `evaluation` to the probes, and store it if they are ready."""
        self._sample_rows(parameters, request, evaluation, [index])
        if not self._probes.ready:
            return
        row = evaluation.rows[index]
        is_finite = np.isfinite(request.select_outputs(row[None])).all()
        failure = None if is_finite else evaluation.failures.get(index, NOT_FINITE)
        self._cache.store_solve(
            key,
            request.describe_inputs(parameters[index, None]),
            SolveRecord(row, failure, evaluation.extras.get(index, {})),
            should_commit,
        )

    def _sample_rows(
        self, parameters: Floats, request: Request, evaluation: Evaluation, indices: list[int]
    ) -> None:
        """Offer the rows `indices` of `evaluation`, of `request` at `parameters`, to the probes."""
        self._probes.sample_solves(
            select_rows(parameters, indices),
            request.select_outputs(evaluation.rows)[indices],
            [evaluation.extras.get(index, {}) for index in indices],
            self._policy.stores_every_solve,
        )


class BufferingModel(ModelWrapper):
    """Adds each slow, successful solve to the `pending_solves` of `policy`, unless that is None."""

    inner: StreamingModel

    def __init__(self, inner: StreamingModel, policy: StoragePolicy) -> None:
        super().__init__(inner)
        self._policy = policy

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        if (buffer := self._policy.pending_solves) is None:
            return self.inner.evaluate_batch(parameters, request)
        evaluation = Evaluation.allocate_rows(request, len(parameters))
        outputs = request.select_outputs(evaluation.rows)
        slow_seconds = compute_slow_threshold(request)
        for index, outcome in self.inner.iter_solves(parameters, request):
            evaluation.set_outcome(index, outcome)
            if outcome.seconds > slow_seconds and np.isfinite(outputs[index]).all():
                buffer.add_solve(
                    self._policy.build_row_key(request, parameters, index),
                    request.describe_inputs(parameters[index, None]),
                    SolveRecord(evaluation.rows[index].copy(), None, outcome.extras),
                )
        return evaluation.mark_nonfinite_rows(request)
