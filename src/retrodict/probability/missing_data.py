"""The likelihood of a data set with gaps."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np

from retrodict.numerics.arrays import Flags, Floats
from retrodict.probability.composite import CompositeLikelihood, Part
from retrodict.probability.likelihood import Likelihood


class IncompleteLikelihood(CompositeLikelihood):
    """The likelihood `observed` of the outputs in `observed_mask`.

    `complete` is the same noise at every output, with placeholders in the gaps, and serves to
    simulate data there too. Where `undefined_mask` holds, the user gave no noise to simulate.
    """

    def __init__(
        self,
        observed: Likelihood,
        complete: Likelihood,
        observed_mask: Flags,
        undefined_mask: Flags,
    ) -> None:
        super().__init__([Part("", np.flatnonzero(observed_mask), observed)], complete.size)
        self._complete, self._undefined_mask = complete, undefined_mask

    @cached_property
    def scales(self) -> Floats:
        return self._complete.scales

    def sample_data(self, rng: np.random.Generator, outputs: Floats) -> Floats:
        return np.where(self._undefined_mask, np.nan, self._complete.sample_data(rng, outputs))

    def _update_parts(
        self, update: Callable[[Likelihood, Floats], Likelihood], values: Floats
    ) -> Self:
        updated = super()._update_parts(update, values)
        updated._complete = update(self._complete, values)
        return updated
