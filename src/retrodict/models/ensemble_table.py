"""How a model's arguments and outputs map to the columns of ensemble files."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from retrodict.numerics.arrays import Floats, Ints


class EnsembleTable(NamedTuple):
    """The columns of a parameter ensemble and of an observation ensemble.

    A parameter's value is its factor times its source. That is an entry of the concatenated
    `arguments`, or the constant 1 if the index is -1.
    """

    arguments: Sequence[str]
    parameter_names: Sequence[str]
    sources: Ints
    factors: Floats
    observation_names: Sequence[str]  # of each flat output; empty for one that has no column


@runtime_checkable
class _EnsembleSource(Protocol):
    """A model whose results are also written as ensembles."""

    def describe_ensembles(self) -> EnsembleTable:
        """Return the columns of the ensembles."""


def find_ensemble_table(model: object) -> EnsembleTable | None:
    """Return the columns of the ensembles of `model`, or None if it defines none."""
    return model.describe_ensembles() if isinstance(model, _EnsembleSource) else None
