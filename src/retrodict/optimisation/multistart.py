"""The multistart loop: rounds of descents, each from starts that the earlier rounds inform."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import numpy as np

SIGNIFICANT_LOG_MASS = np.log(2e-3)  # of a mode that a sampler must cover
ENERGY_BARRIER = 2.0  # an increase of the energy that a chain rarely crosses

StartsT = TypeVar("StartsT")


class MultistartSearch(ABC, Generic[StartsT]):
    """The minima that one search has found, and its decisions. `round_index` counts from 0."""

    max_rounds: int

    @abstractmethod
    def select_first_starts(self) -> StartsT:
        """Return the starts of the first round."""

    @abstractmethod
    def descend_from(self, starts: StartsT, round_index: int) -> None:
        """Record the minima reached from `starts`. Raise if the search has no valid point."""

    @abstractmethod
    def assess_round(self, round_index: int) -> bool:
        """Record what the round `round_index` has found, and return whether another is needed."""

    @abstractmethod
    def select_next_starts(self, round_index: int) -> StartsT:
        """Return the starts of the round that follows `round_index`."""


def run_rounds(search: MultistartSearch[Any]) -> bool:
    """Advance `search` in place, and return whether it stopped itself within its `max_rounds`."""
    starts = search.select_first_starts()
    for round_index in range(search.max_rounds):
        search.descend_from(starts, round_index)
        if not search.assess_round(round_index):
            return True
        starts = search.select_next_starts(round_index)
    return False
