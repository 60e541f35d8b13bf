"""The interface through which a model supplies a version of itself on a finer mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from retrodict.errors import RetrodictError
from retrodict.numerics.linear import Operator


class RefinementUnavailable(RetrodictError):
    """No finer discretisation can be built. The message is a clause that gives the cause."""


class RefinedModel(NamedTuple):
    """A model on a uniformly refined mesh, with the same parameters and data."""

    model: Any  # a `ResidualModel`
    prolongation: Operator  # from the original state to the refined state
    convergence_order: int  # of the outputs in the cell size, for Richardson extrapolation


@dataclass(frozen=True)
class MeshRefiner:
    """Calls `build_model` on demand; without one, `unavailable_reason` gives the cause.

    `build_model` holds the user's forms, which need not be picklable and which no worker needs, so
    pickling drops it.
    """

    build_model: Callable[[], RefinedModel] | None = None
    unavailable_reason: str = "the model is given as matrices"

    def refine_mesh(self) -> RefinedModel:
        """Return the refined model, or raise `RefinementUnavailable`."""
        if self.build_model is None:
            raise RefinementUnavailable(self.unavailable_reason)
        return self.build_model()

    def __reduce__(self) -> tuple[Any, ...]:
        reason = "the model was unpickled" if self.build_model else self.unavailable_reason
        return MeshRefiner, (None, reason)

    def __deepcopy__(self, memo: Any) -> Self:
        return self
