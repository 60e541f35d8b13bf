"""Limits on the memory of a batch: chunks, and the reduction of each row to one value."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from retrodict.evaluation.forward_model import Evaluation, ForwardModel, ModelWrapper
from retrodict.evaluation.requests import Request
from retrodict.numerics.arrays import Floats

# The chunks of a batch determine its checkpoint keys, so these must not change.
MAX_CHUNK_ELEMENTS = 2**20
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 16, 4096


class ChunkedModel(ModelWrapper):
    """Evaluates a batch by chunks. `check_progress` follows each, and may raise to stop."""

    def __init__(self, inner: ForwardModel, check_progress: Callable[[], None]) -> None:
        super().__init__(inner)
        self._check_progress = check_progress

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        chunks = self._iter_chunks(parameters, request)
        return Evaluation.join_chunks(request, len(parameters), chunks)

    def _iter_chunks(self, parameters: Floats, request: Request) -> Iterator[Evaluation]:
        """Yield `request` for consecutive chunks of `parameters`, shape (count, dim)."""
        size = min(max(MAX_CHUNK_ELEMENTS // request.row_length, MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)
        for start in range(0, len(parameters), size):
            yield self.inner.evaluate_batch(parameters[start : start + size], request)
            self._check_progress()


class ReducingModel(ModelWrapper):
    """Applies a request's `reduce`, so that `inner` is only asked for whole rows."""

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        if request.reduce is None:
            return self.inner.evaluate_batch(parameters, request)
        evaluation = self.inner.evaluate_batch(parameters, replace(request, reduce=None))
        return Evaluation(request.reduce(evaluation.rows), evaluation.failures, evaluation.extras)
