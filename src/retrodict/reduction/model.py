"""The public class of a steady reduced model."""

from collections.abc import Callable
from dataclasses import dataclass

from retrodict.evaluation.warm_starts import Guess
from retrodict.models.base import Model
from retrodict.numerics.arrays import Floats
from retrodict.reduction.base import ReducedModelBase
from retrodict.reduction.state_maps import FrameStateMap
from retrodict.storage.row_blocks import Matrix


@dataclass(frozen=True, eq=False, repr=False)
class ReducedModel(ReducedModelBase):
    """The result of `rd.reduce`. The full state is approximated by `mean + basis @ a`.

    `spectra` holds the snapshots' singular values, for each field and term. Experiments
    with one linear operator share the basis, and `a` has a column for each.
    """

    state_map: FrameStateMap

    @property
    def frame(self) -> Matrix:
        """The mean followed by the basis, shape (unknowns, 1 + modes); possibly on disk."""
        return self.state_map.frame

    def get_guess_function(self, full: Model) -> Callable[[Floats], list[Guess]] | None:
        return self.build_initial_guesses if self.state_map.size == full.state_size else None
