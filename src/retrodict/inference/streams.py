"""The random streams of a run, one for each stage."""

from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator


class RandomStreams(NamedTuple):
    """Independent generators, so that a change in one stage leaves the others' numbers alone."""

    modes: Generator
    sampling: Generator
    surrogate: Generator
    validation: Generator
    second_method: Generator
    noise: Generator
    summary: Generator
    children: Generator  # only for the seeds of other streams

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        """Return the streams of the run with this `seed`.

        `modes` has the plain seed, which gives the first points of a version-1 checkpoint.
        """
        others = np.random.default_rng([seed, 0xFFFF]).spawn(len(cls._fields) - 1)
        return cls(np.random.default_rng(seed), *others)

    def spawn_streams(self) -> Self:
        """Return new streams, for work that must not advance these."""
        return self.from_seed(int(self.children.integers(2**63)))
