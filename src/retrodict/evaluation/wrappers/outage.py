"""Detection of an outage, such as a full disk or a lost licence, which fails every solve."""

from retrodict.errors import ModelError
from retrodict.evaluation.counter import SolveHistory
from retrodict.evaluation.forward_model import Evaluation, ForwardModel, ModelWrapper, SolveFailure
from retrodict.evaluation.requests import OutputRequest, Request
from retrodict.evaluation.solver import Solver
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Floats

MAX_CONSECUTIVE_FAILURES = 64  # then the last successful solve is repeated as a test


class OutageDetectingModel(ModelWrapper):
    """Raises `ModelError` if, after many failures, the last successful point fails too.

    `uncached_model` evaluates `solver` again at that point, which `history` tracks.
    """

    def __init__(
        self,
        inner: ForwardModel,
        uncached_model: ForwardModel,
        solver: Solver,
        history: SolveHistory,
    ) -> None:
        super().__init__(inner)
        self._uncached_model, self._solver, self._history = uncached_model, solver, history

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        evaluation = self.inner.evaluate_batch(parameters, request)
        self._detect_outage(parameters, evaluation.failures)
        return evaluation

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        outcome = self.inner.linearise_model(parameters, guess)
        failures = {0: outcome} if isinstance(outcome, SolveFailure) else {}
        self._detect_outage(parameters[None], failures)
        return outcome

    def _detect_outage(self, parameters: Floats, failures: dict[int, SolveFailure]) -> None:
        """Record the solves at `parameters`, shape (count, dim), with `failures` by row index."""
        history = self._history
        history.record_solves(parameters, failures)
        if history.consecutive_failures < MAX_CONSECUTIVE_FAILURES or history.last_success is None:
            return
        history.consecutive_failures, x = 0, history.last_success
        repeated = self._uncached_model.evaluate_batch(x[None], OutputRequest(self._solver.sizes))
        if repeated.failures and not (failure := failures[len(parameters) - 1]).is_solver_failure:
            raise ModelError(
                "The model has stopped working, even where it worked before, at "
                f"{self._solver.layout.format_point(x)}. {failure.message}"
            )
