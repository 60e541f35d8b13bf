"""Interception of the calls that a user's function makes to models with default time steps.

A forecast or a black box hides the model that it calls, so only a context can reach its steps.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar, cast

from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats

if TYPE_CHECKING:
    from retrodict.models.pde.unsteady.grid import Time


class SteppedModel(Protocol):
    """A model with a time grid."""

    time: "Time"


ModelT = TypeVar("ModelT", bound=SteppedModel)


class ModelCall(NamedTuple, Generic[ModelT]):
    """One call of `model` at the parameters `x`."""

    model: ModelT
    layout: Layout
    x: Floats
    times: Floats  # at which the call reads the solution


StepSelector = Callable[[ModelCall[ModelT]], "Time"]
_SELECTOR = ContextVar[StepSelector[SteppedModel] | None]("step_selector", default=None)


@contextmanager
def intercept_calls(selector: StepSelector[ModelT]) -> Iterator[None]:
    """Within the context, each call of a model with default steps takes those of `selector`."""
    token = _SELECTOR.set(cast(StepSelector[SteppedModel], selector))
    try:
        yield
    finally:
        _SELECTOR.reset(token)


@contextmanager
def record_calls() -> Iterator[list[ModelCall[SteppedModel]]]:
    """Yield a list that receives the first call, in this process, of a model with default steps."""
    calls: list[ModelCall[SteppedModel]] = []

    def record_call(call: ModelCall[SteppedModel]) -> "Time":
        """Record `call` if it is the first, and return its own time steps."""
        calls[:] = calls or [call]
        return call.model.time

    with intercept_calls(record_call):
        yield calls


def select_steps(call: ModelCall[SteppedModel]) -> "Time":
    """Return the steps that `call` must take."""
    selector = _SELECTOR.get()
    return selector(call) if selector and call.model.time.is_default else call.model.time
