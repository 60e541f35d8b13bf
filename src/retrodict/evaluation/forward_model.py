"""The interface through which a model is evaluated, and the results that it returns."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from retrodict.evaluation.requests import Request
from retrodict.models.base import Capability
from retrodict.models.blackbox import ExtraOutputs
from retrodict.models.linearisation import Linearisation
from retrodict.models.returned_axes import ReturnedAxes
from retrodict.numerics.arrays import Floats


class SolveFailure(NamedTuple):
    """The cause of a failed solve. Checkpoints store the fields in this order."""

    message: str
    is_solver_failure: bool = False
    has_wrong_shape: bool = False  # as from a solver that stopped early, or from a bug
    timed_out: bool = False  # the user's time limit, which does not imply zero density
    is_no_data: bool = False  # an output was a no-data value
    is_outside_support: bool = False  # of the likelihood, such as a negative mean count


NOT_FINITE = SolveFailure("The model returned NaN or infinity.")


class SolveOutcome(NamedTuple):
    """The flat row or the failure of one solve, with its time and its forecasts."""

    row: Floats | SolveFailure
    seconds: float
    extras: ExtraOutputs
    axes: ReturnedAxes | None = None  # of a black box's labelled values, at a few of its solves


class Evaluation(NamedTuple):
    """The results of a batch of solves. `failures` and `extras` are keyed by row index.

    The row of a failed solve is NaN, unless a fallback supplied its outputs. `extras` may be
    incomplete unless the request has `needs_extras`.
    """

    rows: Floats  # (count, request.row_length); (count,) if the request has `reduce`
    failures: dict[int, SolveFailure]
    extras: dict[int, ExtraOutputs]  # the forecasts that a black box returned

    @classmethod
    def allocate_rows(cls, request: Request, row_count: int) -> Self:
        """Return `row_count` rows of NaN in the layout of `request`, for `set_outcome` to fill."""
        return cls(np.full((row_count, request.row_length), np.nan), {}, {})

    @classmethod
    def join_chunks(cls, request: Request, row_count: int, chunks: Iterable["Evaluation"]) -> Self:
        """Return the consecutive `chunks` of `request`, which have `row_count` rows in total."""
        shape = (row_count,) if request.reduce else (row_count, request.row_length)
        joined, start = cls(np.empty(shape), {}, {}), 0
        for rows, failures, extras in chunks:
            joined.rows[start : start + len(rows)] = rows
            for index, failure in failures.items():
                joined.failures[start + index] = failure
            if request.needs_extras:
                joined.extras.update((start + index, values) for index, values in extras.items())
            start += len(rows)
        return joined

    def set_outcome(self, index: int, outcome: SolveOutcome) -> None:
        """Enter `outcome` as the solve of row `index`."""
        row, extras = outcome.row, outcome.extras
        if isinstance(row, SolveFailure):
            self.failures[index] = row
        else:
            self.rows[index] = row
        if extras:
            self.extras[index] = extras

    def mark_nonfinite_rows(self, request: Request) -> Self:
        """Make each row of `request` with a non-finite output a failure, and return `self`."""
        finite_mask = np.isfinite(request.select_outputs(self.rows))
        if not finite_mask.all():
            for index in np.flatnonzero(~finite_mask.all(axis=1)).tolist():
                self.rows[index] = np.nan
                self.failures.setdefault(index, NOT_FINITE)
        return self


class ForwardModel(Protocol):
    """A model as a function of flat parameter vectors. A failed solve is a value, not an error."""

    capabilities: frozenset[Capability]

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        """Return what `request` asks for at each row of `parameters`, shape (count, dim)."""

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        """Return the linearisation at `parameters`, shape (dim,), or the cause of its failure.

        It is computed in this process. `guess` is an initial state, shape (state_size,).
        """


class StreamingModel(ForwardModel, Protocol):
    """A forward model that also reports each solve on completion, so that it can be stored."""

    def iter_solves(
        self, parameters: Floats, request: Request
    ) -> Iterator[tuple[int, SolveOutcome]]:
        """Yield (row index, outcome) for `parameters`, shape (count, dim), as solves complete."""


class ModelWrapper:
    """A `ForwardModel` that forwards to `inner`. Each subclass adds one behaviour."""

    def __init__(self, inner: ForwardModel) -> None:
        self.inner, self.capabilities = inner, inner.capabilities

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        """Return what `request` asks for at each row of `parameters`, shape (count, dim)."""
        return self.inner.evaluate_batch(parameters, request)

    def linearise_model(
        self, parameters: Floats, guess: Floats | None = None
    ) -> Linearisation | SolveFailure:
        """Return the linearisation at `parameters`, shape (dim,), from the state `guess`."""
        return self.inner.linearise_model(parameters, guess)
