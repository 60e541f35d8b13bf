"""An in-memory cache of a black box's solves, which avoids repeats and can train an emulator."""

from typing import NamedTuple

import numpy as np

from retrodict.evaluation.forward_model import SolveFailure
from retrodict.models.blackbox import ExtraOutputs
from retrodict.numerics.arrays import Floats

MAX_CACHE_ELEMENTS = 2**26
OVERHEAD_ELEMENTS = 100  # memory overhead of one entry


class CachedSolve(NamedTuple):
    """The parameters, outputs and forecasts of one solve. `y` is NaN if the model failed."""

    x: Floats
    y: Floats
    extras: ExtraOutputs
    failure: SolveFailure | None

    @property
    def element_count(self) -> int:
        """The approximate memory use, in floats."""
        return (
            OVERHEAD_ELEMENTS
            + self.x.size
            + self.y.size
            + sum(v.size for v in self.extras.values())
        )


class SolveCache:
    """Solves by their parameters. The oldest are evicted above `MAX_CACHE_ELEMENTS`."""

    def __init__(self) -> None:
        self._solves: dict[bytes, CachedSolve] = {}
        self._element_count = 0

    def get_solve(self, x: Floats) -> CachedSolve | None:
        """Return the solve at exactly `x`, or None."""
        return self.get_keyed_solve(x.tobytes())

    def get_keyed_solve(self, key: bytes) -> CachedSolve | None:
        """Return the solve whose parameters have the bytes `key`, or None."""
        return self._solves.get(key)

    def add_solve(self, solve: CachedSolve, key: bytes | None = None) -> None:
        """Add `solve` unless it is cached. `key` is the bytes of `solve.x`, if that views them."""
        if self._solves.setdefault(key or solve.x.tobytes(), solve) is solve:
            self._element_count += solve.element_count
        while self._element_count > MAX_CACHE_ELEMENTS and len(self._solves) > 1:
            self._element_count -= self._solves.pop(next(iter(self._solves))).element_count

    @property
    def successes(self) -> list[CachedSolve]:
        """The solves that have outputs, oldest first."""
        return [solve for solve in self._solves.values() if not np.isnan(solve.y[0])]
