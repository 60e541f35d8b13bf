"""The parameters of a control file: which are adjustable, and within which bounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.errors import format_names, format_suggestion
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.project.pest.control import ControlFile
from retrodict.project.pest.records import Records

TRANSFORMS = ("none", "log", "fixed", "tied")


@dataclass(frozen=True, eq=False)
class Parameters:
    """Every parameter of `records`, in their order. Each array has one entry for each.

    indices: the row of each lower-case name.
    values, lows, highs: PARVAL1, PARLBND and PARUBND.
    log_mask: the log-transformed parameters, and those that are tied to one.
    parents: the row of each tied parameter's parent, and -1 for any other.
    """

    records: Records
    indices: dict[str, int]
    values: Floats
    lows: Floats
    highs: Floats
    log_mask: Flags
    adjustable_mask: Flags
    parents: Ints

    @cached_property
    def names(self) -> list[str]:
        return list(self.indices)

    @property
    def fixed_mask(self) -> Flags:
        return ~self.adjustable_mask & (self.parents < 0)

    def select_names(self, mask: Flags) -> list[str]:
        """Return the names in `mask`."""
        return [self.names[index] for index in np.flatnonzero(mask).tolist()]

    def compute_tied_bounds(self) -> tuple[Floats, Floats]:
        """Return the lows and the highs within which every tied parameter keeps its own bounds."""
        lows, highs, tied = self.lows.copy(), self.highs.copy(), np.flatnonzero(self.parents >= 0)
        tied = tied[self.values[tied] != 0]
        parents = self.parents[tied]
        ratios = self.values[parents] / self.values[tied]
        limits = np.sort([self.lows[tied] * ratios, self.highs[tied] * ratios], axis=0)
        np.maximum.at(lows, parents, limits[0])
        np.minimum.at(highs, parents, limits[1])
        self.records.reject_rows(
            self.adjustable_mask & (lows >= highs),
            lambda i: (
                f"with enforce_tied_bounds, no value of {self.names[i]!r} keeps the "
                "parameters that are tied to it within their bounds."
            ),
        )
        return lows, highs


def parse_parameters(control: ControlFile) -> Parameters:
    """Return the validated parameters of `control`."""
    records = control.parameters
    indices = records.index_names("parnme", "parameter")
    names, transforms = list(indices), np.array(records.list_words("partrans"), object)
    records.reject_rows(
        np.array([transform not in TRANSFORMS for transform in transforms]),
        lambda i: f"PARTRANS must be one of {format_names(TRANSFORMS)}, not {transforms[i]!r:.80}.",
    )
    values, lows, highs = map(records.parse_numbers, ("parval1", "parlbnd", "parubnd"))
    log_mask = transforms == "log"
    adjustable_mask = log_mask | (transforms == "none")
    if not adjustable_mask.any():
        raise records.lines[0].build_error("every parameter is fixed or tied, so none is unknown.")
    for invalid_mask, rule in [
        (lows >= highs, "PARLBND must be below PARUBND"),
        (log_mask & (lows <= 0), "the bounds of a log-transformed parameter must be positive"),
        ((values < lows) | (values > highs), "PARVAL1 must be within the bounds"),
    ]:
        for index in np.flatnonzero(adjustable_mask & invalid_mask)[:1]:
            raise records.lines[index].build_error(
                f"{names[index]!r} has the initial value {values[index]:.12g} and the bounds "
                f"{lows[index]:.12g} and {highs[index]:.12g}, but {rule}."
            )
    parents = _find_parents(records, indices, transforms == "tied")
    if control.options.get_flag("tie_by_group"):
        _tie_groups(records.list_words("pargp"), adjustable_mask, parents)
    tied_mask = parents >= 0
    adjustable_mask &= ~tied_mask
    for invalid_mask, problem in [
        (~adjustable_mask[parents], "which is itself fixed or tied"),
        (values[parents] == 0, "whose initial value is 0, so their ratio is undefined"),
    ]:
        for index in np.flatnonzero(tied_mask & invalid_mask)[:1]:
            raise records.lines[index].build_error(
                f"{names[index]!r} is tied to {names[parents[index]]!r}, {problem}."
            )
    log_mask = np.where(tied_mask, log_mask[parents] & (values > 0), log_mask)
    return Parameters(records, indices, values, lows, highs, log_mask, adjustable_mask, parents)


def _find_parents(records: Records, indices: dict[str, int], tied_mask: Flags) -> Ints:
    """Return the row that the column `partied` names for each of `tied_mask`, and else -1."""
    names, typed_parents = list(indices), records.list_words("partied")
    parents = np.where(tied_mask, [indices.get(name, -1) for name in typed_parents], -1)

    def describe_problem(index: int) -> str:
        """Return why the tied parameter `index` has no parent."""
        if not (parent := typed_parents[index]):
            return f"{names[index]!r} is tied, but no PARTIED names its parent."
        suggestion = format_suggestion(parent[:200], names)
        return f"{names[index]!r} is tied to {parent!r:.210}, which is no parameter.{suggestion}"

    records.reject_rows(tied_mask & (parents < 0), describe_problem)
    return parents


def _tie_groups(groups: list[str], adjustable_mask: Flags, parents: Ints) -> None:
    """Update `parents`, to tie each adjustable parameter to the first one of its group.

    One that is already a parent takes no part.
    """
    free_mask, first_rows = adjustable_mask.copy(), dict[str, int]()
    free_mask[parents[parents >= 0]] = False
    for index in np.flatnonzero(free_mask).tolist():
        if (first_row := first_rows.setdefault(groups[index], index)) != index:
            parents[index] = first_row
