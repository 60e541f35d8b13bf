"""Replay of whole chunks from the checkpoint, once the model is verified against it."""

from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.forward_model import Evaluation, ForwardModel, ModelWrapper, SolveFailure
from retrodict.evaluation.probing.probes import Probes
from retrodict.evaluation.probing.verification import ModelVerifier
from retrodict.evaluation.requests import Request
from retrodict.evaluation.storage_policy import StoragePolicy
from retrodict.numerics.arrays import Floats
from retrodict.storage.checkpoint import compute_digest

MAX_CHECKPOINT_ELEMENTS = 2**17  # a larger chunk of cheap solves is recomputed, not stored


class VerifiedModel(ModelWrapper):
    """Has `verifier` compare the model with the checkpoint before the first batch."""

    def __init__(self, inner: ForwardModel, verifier: ModelVerifier) -> None:
        super().__init__(inner)
        self._verifier = verifier

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        self._verifier.start_verification()
        return self.inner.evaluate_batch(parameters, request)


class ReplayModel(ModelWrapper):
    """Stores each batch as one record in the checkpoint of `probes`, and replays it on resuming.

    A replayed batch adds its solves to `counter`, as the original did.
    """

    def __init__(
        self, inner: ForwardModel, probes: Probes, policy: StoragePolicy, counter: SolveCounter
    ) -> None:
        super().__init__(inner)
        self._probes, self._policy, self._counter = probes, policy, counter

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        # A record holds no forecasts, and cannot show that a solve's stored states still exist.
        if self._policy.is_in_stage or request.needs_extras or request.stores_states:
            return self.inner.evaluate_batch(parameters, request)
        row_size = 1 if request.reduce else request.row_length + parameters.shape[1]
        if len(parameters) * row_size > MAX_CHECKPOINT_ELEMENTS:
            return self.inner.evaluate_batch(parameters, request)
        probes, kind = self._probes, "reduced" if request.reduce else "chunk"
        key = compute_digest(f"{request.key} {kind} {self._policy.history.solve_index}", parameters)
        if not probes.edited and (replayed := self._replay_batch(key, parameters, request)):
            return replayed
        rows, failures, _ = evaluation = self.inner.evaluate_batch(parameters, request)
        if probes.ready:
            inputs = None if request.reduce else request.describe_inputs(parameters)
            probes.checkpoint.put_record(key, [rows], list(failures.items()), inputs=inputs)
        return evaluation

    def _replay_batch(self, key: bytes, parameters: Floats, request: Request) -> Evaluation | None:
        """Return the record of `request` at `parameters` under `key`; None if absent or outdated.

        The failed solves are repeated, since the user may have fixed the model.
        """
        if not (record := self._probes.checkpoint.get_record(key)):
            return None
        (rows,), stored_failures = record
        failures = {index: SolveFailure(*fields) for index, fields in stored_failures}
        initial_count, is_reproduced = self._counter.solves, True
        if failed_rows := list(failures):
            with self._policy.history.select_rows(failed_rows):
                repeated = self.inner.evaluate_batch(parameters[failed_rows], request)
            is_reproduced = len(repeated.failures) == len(failures)
        self._counter.solves = initial_count + is_reproduced * len(parameters)
        return Evaluation(rows, failures, {}) if is_reproduced else None
