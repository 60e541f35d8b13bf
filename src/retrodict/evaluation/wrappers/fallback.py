"""Solves of the full model wherever a surrogate fails."""

from typing import Protocol

import numpy as np

from retrodict.errors import RetrodictError
from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.forward_model import Evaluation, ForwardModel, ModelWrapper
from retrodict.evaluation.requests import Request
from retrodict.evaluation.warm_starts import WarmStarts
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Flags, Floats

MAX_FALLBACK_SOLVES = 32
FALLBACK_BATCH_SIZE = 4  # small, so that each batch's failures predict those of the next


class UnreliableSurrogate(RetrodictError):
    """A surrogate fails repeatedly where the full model does not."""


class FullEvaluator(Protocol):
    """The part of the full model's `ModelEvaluator` that a fallback uses."""

    layout: Layout
    counter: SolveCounter
    warm_starts: WarmStarts

    def compute_outputs(self, x: Floats) -> Floats:
        """Return y, shape (count, data), at `x`, shape (count, dim); NaN where a solve fails."""


class FallbackModel(ModelWrapper):
    """Takes the outputs from `full`, unless that is None, in the rows where `inner` fails.

    Those rows remain failures, and their derivatives remain NaN for the caller to approximate.
    Raises `UnreliableSurrogate` once `full` has succeeded at `MAX_FALLBACK_SOLVES` such points.
    """

    def __init__(self, inner: ForwardModel, full: FullEvaluator | None) -> None:
        super().__init__(inner)
        self.full = full
        self.solved_points: list[Floats] = []  # where `inner` failed and `full` succeeded

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        evaluation, full = self.inner.evaluate_batch(parameters, request), self.full
        if full is None or not evaluation.failures:
            return evaluation
        outputs, failed_rows = request.select_outputs(evaluation.rows), list(evaluation.failures)
        for start in range(0, len(failed_rows), FALLBACK_BATCH_SIZE):
            indices = np.array(failed_rows[start : start + FALLBACK_BATCH_SIZE])
            indices = indices[~self._predict_failures(full, parameters[indices])]
            outputs[indices] = full.compute_outputs(parameters[indices])
            self.solved_points.extend(parameters[indices][np.isfinite(outputs[indices, 0])])
            if len(self.solved_points) >= MAX_FALLBACK_SOLVES:
                point = full.layout.format_point(self.solved_points[0])
                raise UnreliableSurrogate(f"it fails to solve at {point}")
        return evaluation

    def _predict_failures(self, full: FullEvaluator, x: Floats) -> Flags:
        """Return a mask of the rows of `x` whose nearest point evaluated by `full` failed.

        Only solver failures and timeouts count. The masked rows are skipped: such solves are the
        most expensive, and a run whose posterior reaches them is not trusted anyway.
        """
        failed_points = [
            record.x for record in full.counter.failures if record.failure.is_solver_failure
        ]
        if not failed_points:
            return np.zeros(len(x), bool)
        return full.warm_starts.is_nearest_in(x, failed_points, self.solved_points)
