"""The result of `rd.sample_prior`: in memory, as text and on disk."""

import json
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retrodict.errors import convert_errors
from retrodict.results.names import PRIOR_FIGURE_FILE, PRIOR_FILE
from retrodict.results.netcdf import write_netcdf
from retrodict.results.plot_methods import DEFAULT_MAX_PANELS, Names, Selection
from retrodict.results.text import align_columns, wrap_paragraphs
from retrodict.results.tree import GroupTree, build_datatree
from retrodict.storage.files import validate_path
from retrodict.storage.fileset import Writer, replace_files

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

PRIOR_KIND = "prior"  # the summary's `kind`, which tells its file from a posterior's
MAX_PRINTED_DATA = 10  # of the unreachable data of each set
COUNT_HEADINGS = {
    "count": "data",
    "central_count": "in the 90% band",
    "below_count": "below all",
    "above_count": "above all",
    "unreachable_count": "out of reach",
}


class PriorSample(GroupTree):
    """Prior draws with their predictions, and whether these can reach the data.

    Each dataset has the labels of the problem. `summary` has the verdict and its counts.
    """

    @property
    def prior(self) -> "xr.Dataset":
        """The parameters and the noise's unknowns, with dimensions (chain, draw, ...)."""
        return self._get_group("prior")

    @property
    def prior_predictive(self) -> "xr.Dataset":
        """Each data set's prediction and simulated data; NaN at a draw where the model failed."""
        return self._get_group("prior_predictive")

    @property
    def quantiles(self) -> "xr.Dataset":
        """For each datum, the fraction of the simulated data that lie below it."""
        return self._get_group("quantiles")

    @property
    def unreachable(self) -> "xr.Dataset":
        """For each datum, whether it lies farther beyond the simulated data than chance allows."""
        return self._get_group("unreachable")

    @property
    def reachable(self) -> bool | None:
        """Whether every datum is within reach. None if too few solves succeeded to tell."""
        return self.summary["reachable"]

    @convert_errors
    def plot(
        self,
        names: Names = None,
        *,
        select: Selection = None,
        x: str | None = None,
        max_panels: int = DEFAULT_MAX_PANELS,
    ) -> "Figure":
        """Return the data against the prior's bands. The arguments are those of `plot_fit`."""
        from retrodict.results.plots.fit import plot_prior_predictive

        return plot_prior_predictive(self._pack_groups(), names, select, x, max_panels)

    @convert_errors
    def save(self, folder: str | PathLike[str]) -> None:
        """Write `prior.nc`, which `rd.load` reads, and the figure `prior.png`."""
        tree = build_datatree(self._pack_groups(), json.dumps(self.summary))
        writers: dict[str, Writer] = {
            PRIOR_FILE: partial(write_netcdf, tree),
            PRIOR_FIGURE_FILE: self._write_figure,
        }
        replace_files(validate_path(folder, "folder"), writers)

    def _write_figure(self, path: Path) -> None:
        """Write the figure of `plot` to `path` as PNG."""
        from retrodict.results.plots.figures import render_png

        path.write_bytes(render_png(self.plot()))

    def _format_summary(self, encoding: str) -> str:
        summary, entries = self.summary, self.summary["data"]
        counts = [[name, *(f"{entries[name][k]:,}" for k in COUNT_HEADINGS)] for name in entries]
        unreachable = [
            [datum["name"], *(f"{datum[key]:.4g}" for key in ("value", "lowest", "highest"))]
            for entry in entries.values()
            for datum in entry["unreachable"][:MAX_PRINTED_DATA]
        ]
        lines = align_columns([["out of reach", "observed", "lowest", "highest"], *unreachable])
        if omitted_count := _sum_counts(summary, "unreachable_count") - len(unreachable):
            lines.append(f"... and {omitted_count:,} more.")
        tables = [align_columns([["data set", *COUNT_HEADINGS.values()], *counts]), lines]
        verdict, *remarks = wrap_paragraphs([_format_verdict(summary), *_list_remarks(summary)])
        return "\n\n".join([verdict, *filter(None, map("\n".join, tables)), *remarks])


def _sum_counts(summary: Mapping[str, Any], key: str) -> int:
    """Return the sum of the count `key` over the data sets of `summary`."""
    return sum(entry[key] for entry in summary["data"].values())


def _format_verdict(summary: Mapping[str, Any]) -> str:
    """Return the paragraph that says whether the model can reach the data."""
    draw_count = summary["draws"] - summary["failed_solves"]
    if summary["reachable"] is None:
        return (
            f"NO VERDICT: {draw_count:,} solved prior draws are too few to tell whether the model "
            "can reach the data. Draw more."
        )
    if summary["reachable"]:
        return (
            f"The model can reach the data: no datum lies farther beyond {draw_count:,} prior "
            "draws than chance allows. That does not show that one set of parameters fits them all."
        )
    return (
        f"The model CANNOT REACH {_sum_counts(summary, 'unreachable_count'):,} of the "
        f"{_sum_counts(summary, 'count'):,} data: they lie far beyond all {draw_count:,} prior "
        "draws. Check their units and signs, and the model; or widen the priors or the noise."
    )


def _list_remarks(summary: Mapping[str, Any]) -> list[str]:
    """Return the warnings and the notes of `summary`."""
    remarks, draw_count = [], summary["draws"]
    if failed_count := summary["failed_solves"]:
        remarks.append(
            f"Warning: {failed_count:,} of {draw_count:,} solves failed, and the verdict leaves "
            f"them out. The first was at {summary['first_failure']}"
        )
    if outside_count := summary["outside_support"]:
        remarks.append(
            f"Warning: {outside_count:,} of {draw_count:,} draws have a prediction that the noise "
            "does not allow, such as a negative mean of counts. An inversion rejects such draws."
        )
    remarks += [
        f"Note: The likelihood of {name!r} cannot simulate data, so those data are compared with "
        "the predictions. One is out of reach only if its density is tiny at all of them."
        for name, entry in summary["data"].items()
        if not entry["has_replicates"]
    ]
    return remarks + [f"Note: {note}" for note in summary["notes"]]
