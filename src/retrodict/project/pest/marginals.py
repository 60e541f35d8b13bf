"""What the sources of a control file's prior share: each parameter's transform and bounds."""

from typing import NamedTuple

import numpy as np

from retrodict.models.external.pest.case import format_name_sample
from retrodict.numerics.arrays import Flags, Floats
from retrodict.probability.distributions import LogNormal, Normal
from retrodict.probability.priors import Prior
from retrodict.project.pest.control import ControlFile
from retrodict.project.pest.options import Option
from retrodict.project.pest.parameters import Parameters

LOG_TEN = np.log(10)


class ParameterPrior(NamedTuple):
    """The `priors` of the unknowns by PEST name, the `values` of all parameters, and `notes`.

    `values` are PARVAL1, except where an ensemble gives a parameter another constant value.
    """

    priors: dict[str, Prior]
    values: Floats
    notes: list[str]


class Marginals(NamedTuple):
    """The parameters `names`, and their bounds, which hold if `is_bounded`."""

    names: list[str]
    log_mask: Flags
    lows: Floats
    highs: Floats
    is_bounded: bool

    def transform_values(self, values: Floats) -> Floats:
        """Return `values` (..., names), with natural logarithms for the log parameters."""
        return np.log(values, out=np.array(values, float), where=self.log_mask)

    def convert_deviations(self, deviations: Floats) -> Floats:
        """Return PEST's standard `deviations`, which are of log10, for natural logarithms."""
        return deviations * np.where(self.log_mask, LOG_TEN, 1.0)

    def build_priors(self, centres: Floats, deviations: Floats) -> dict[str, Prior]:
        """Return the priors with these untransformed `centres` and transformed `deviations`."""
        bounds = [self.lows.tolist(), self.highs.tolist()]
        if not self.is_bounded:
            bounds = [[None] * len(self.names)] * 2
        rows = zip(
            self.log_mask.tolist(), centres.tolist(), deviations.tolist(), *bounds, strict=True
        )
        return {
            name: (LogNormal if is_log else Normal)(centre, deviation, low=low, high=high)
            for name, (is_log, centre, deviation, low, high) in zip(self.names, rows, strict=True)
        }

    def describe_bounds(self) -> str:
        """Return a sentence on whether the bounds hold."""
        return f"The bounds are {'' if self.is_bounded else 'not '}enforced."


def select_marginals(control: ControlFile, parameters: Parameters, mask: Flags) -> Marginals:
    """Return the parameters in `mask`, with the bounds that the options of `control` imply."""
    lows, highs = parameters.lows, parameters.highs
    if control.options.get_flag("enforce_tied_bounds"):
        lows, highs = parameters.compute_tied_bounds()
    return Marginals(
        parameters.select_names(mask),
        parameters.log_mask[mask],
        lows[mask],
        highs[mask],
        control.options.get_flag("ies_enforce_bounds", True),
    )


def require_names(names: list[str], available_names: list[str], option: Option) -> None:
    """Raise `InputError` unless the file of `option`, with `available_names`, has all `names`."""
    available = set(available_names)
    if missing := [name for name in names if name not in available]:
        raise option.line.build_error(
            f"{option.value} lacks the adjustable parameter {format_name_sample(missing)}. It has "
            f"{format_name_sample(available_names):.1000}."
        )
