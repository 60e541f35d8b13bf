"""Rejection of solves whose outputs lie outside the support of the likelihood."""

import numpy as np

from retrodict.evaluation.forward_model import Evaluation, ForwardModel, ModelWrapper, SolveFailure
from retrodict.evaluation.requests import Request
from retrodict.models.linearisation import Linearisation
from retrodict.models.schema import DataSchema
from retrodict.numerics.arrays import Floats


class SupportCheckingModel(ModelWrapper):
    """Makes a solve fail if any output is below its entry of `min_outputs`, shape (data,).

    The density is zero there, and as a failure the point is counted and reported.
    """

    def __init__(self, inner: ForwardModel, min_outputs: Floats, schema: DataSchema) -> None:
        super().__init__(inner)
        self._min_outputs, self._schema = min_outputs, schema

    def _describe_failure(self, y: Floats) -> SolveFailure:
        """Return the failure of a solve with the outputs `y`, which are outside the support."""
        index = int(np.argmax(y < self._min_outputs))
        bound = self._min_outputs[index]
        rule = f"be positive, and at least {bound:g}" if bound > 0 else "not be negative"
        return SolveFailure(
            f"The prediction for {self._schema.format_datum(index)} is {y[index]:.6g}, which is "
            f"outside the support of the likelihood: it must {rule}.",
            is_outside_support=True,
        )

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        evaluation = self.inner.evaluate_batch(parameters, request)
        outputs = request.select_outputs(evaluation.rows)
        for index in np.flatnonzero((outputs < self._min_outputs).any(axis=1)).tolist():
            evaluation.failures[index] = self._describe_failure(outputs[index])
            evaluation.rows[index] = np.nan
        return evaluation

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        outcome = self.inner.linearise_model(parameters, guess)
        if isinstance(outcome, SolveFailure) or not (outcome.y < self._min_outputs).any():
            return outcome
        return self._describe_failure(outcome.y)
