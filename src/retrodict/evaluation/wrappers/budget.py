"""The budget of solves, and the counts of failures and of linear solves."""

from retrodict.evaluation.counter import SolveCounter, SolveHistory
from retrodict.evaluation.forward_model import Evaluation, ForwardModel, ModelWrapper, SolveFailure
from retrodict.evaluation.requests import Request
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Floats


class BudgetedModel(ModelWrapper):
    """Raises `BudgetExceeded` before a call that would exceed the budget of `counter`."""

    def __init__(self, inner: ForwardModel, counter: SolveCounter) -> None:
        super().__init__(inner)
        self._counter = counter

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        self._counter.require_budget(len(parameters))
        return self.inner.evaluate_batch(parameters, request)

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        self._counter.require_budget(1)
        return self.inner.linearise_model(parameters, guess)


class CountingModel(ModelWrapper):
    """Records failures and linear solves in `counter`, and advances the index of `history`.

    The solves themselves are counted where they run or are read, so an interrupt loses none.
    """

    def __init__(self, inner: ForwardModel, counter: SolveCounter, history: SolveHistory) -> None:
        super().__init__(inner)
        self._counter, self._history = counter, history

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        evaluation = self.inner.evaluate_batch(parameters, request)
        self._history.solve_index += len(parameters)
        for index, failure in sorted(evaluation.failures.items()):
            self._counter.record_failure(parameters[index], failure)
        success_count = len(parameters) - len(evaluation.failures)
        self._counter.linear_solves += success_count * request.linear_solve_count
        return evaluation

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        outcome = self.inner.linearise_model(parameters, guess)
        if isinstance(outcome, SolveFailure):
            self._counter.record_failure(parameters, outcome)
        return outcome
