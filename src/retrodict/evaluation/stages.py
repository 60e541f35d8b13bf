"""Stages: computations of many solves, checkpointed by their result instead of by their solves."""

from collections.abc import Callable, Sequence

import numpy as np

from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.probing.verification import ModelVerifier
from retrodict.evaluation.storage_policy import StoragePolicy
from retrodict.numerics.arrays import Array
from retrodict.storage.checkpoint import compute_digest

MAX_STAGE_ELEMENTS = 2**25


class StageRunner:
    """Runs stages, and stores them with their counts in the checkpoint of any `verifier`."""

    def __init__(
        self, counter: SolveCounter, policy: StoragePolicy, verifier: ModelVerifier | None
    ) -> None:
        self._counter, self._policy, self._verifier = counter, policy, verifier

    def run_stage(self, key: bytes, compute: Callable[[], Sequence[Array]]) -> list[Array]:
        """Return the float arrays of `compute()`, or those that are stored under `key`.

        A stage in which a solve failed is not stored, since the user may yet fix the model.
        """
        counter, policy, history = self._counter, self._policy, self._policy.history
        if self._verifier is None or policy.is_in_stage:
            return [np.asarray(array, float) for array in compute()]
        self._verifier.start_verification()
        probes = self._verifier.probes
        key = compute_digest(f"stage {key.hex()} {history.solve_index}")
        if record := probes.checkpoint.get_record(key):
            arrays, (solve_count, linear_solve_count, history.solve_index) = record
            counter.require_budget(solve_count)
            counter.solves += solve_count
            counter.linear_solves += linear_solve_count
            return arrays
        initial_solves, initial_linear_solves = counter.solves, counter.linear_solves
        initial_failure_count, policy.is_in_stage = counter.failure_count, True
        try:
            arrays = [np.asarray(array, float) for array in compute()]
        finally:
            policy.is_in_stage = False
        is_small = sum(array.size for array in arrays) <= MAX_STAGE_ELEMENTS
        if probes.ready and is_small and counter.failure_count == initial_failure_count:
            counts = [
                counter.solves - initial_solves,
                counter.linear_solves - initial_linear_solves,
                history.solve_index,
            ]
            probes.checkpoint.put_record(key, arrays, counts)
        return arrays
