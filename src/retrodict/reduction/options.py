"""The basis sizes and the hyper-reduction method of a reduced model."""

from dataclasses import dataclass

from retrodict.errors import InputError, require_choice
from retrodict.numerics.arrays import validate_integer, validate_positive_number
from retrodict.reduction import masks

OVERSAMPLING = 1.5
DEFAULT_TOLERANCE = 1e-8


@dataclass(frozen=True)
class ReductionOptions:
    """The options of `rd.reduce` that set the sizes of a reduced model, validated."""

    modes: int | None = None
    term_modes: int | None = None
    points: int | None = None
    mask: str = "gappy"
    tolerance: float | None = None

    def __post_init__(self) -> None:
        require_choice("mask", self.mask, masks.MASKS)
        if (
            self.tolerance is not None
            and validate_positive_number(self.tolerance, "tolerance") >= 1
        ):
            raise InputError(f"tolerance is relative, so it must be below 1, not {self.tolerance}.")
        for name in ("modes", "term_modes", "points"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_integer(value, name))
        if self.points is not None and self.mask != "gappy":
            raise InputError(
                f"points= is for mask='gappy'. With {self.mask!r}, term_modes= sets the size."
            )
        if self.points is not None and self.points < (self.term_modes or 0):
            raise InputError(f"points={self.points} is fewer than term_modes={self.term_modes}.")

    def get_cutoff(self, max_modes: int | None) -> float:
        """Return the relative singular value at which a basis of at most `max_modes` ends."""
        return self.tolerance or (0.0 if max_modes else DEFAULT_TOLERANCE)
