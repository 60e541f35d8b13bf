"""Enforcement of `max_seconds` before dense factorisations, which cannot be interrupted."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from retrodict.inference.context import InversionContext

MIN_TIMED_SIZE = 400  # below it, the cube of the size does not dominate the time
MARGIN = 1.5


@dataclass
class CubicStepTimer:
    """Predicts the time of a step as `coefficient` × size³, from the last step that was large."""

    coefficient: float  # in seconds

    @contextmanager
    def time_step(self, context: InversionContext, size: int) -> Iterator[None]:
        """Time the block, or raise `BudgetExceeded` if it would end well after the deadline."""
        context.require_time(self.coefficient * size**3)
        start_time = time.perf_counter()
        yield
        if size >= MIN_TIMED_SIZE:
            self.coefficient = MARGIN * (time.perf_counter() - start_time) / size**3
