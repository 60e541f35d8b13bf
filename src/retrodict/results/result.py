"""The result of an inversion, in memory and on disk."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from retrodict.errors import InputError, convert_errors
from retrodict.results.datasets import DatasetSpec, Group
from retrodict.results.ensembles import ENSEMBLE_FILES, build_ensemble_writers
from retrodict.results.names import (
    POSTERIOR_FILE,
    REPORT_FILE,
    RESULT_FILES,
    SUMMARY_FILE,
)
from retrodict.results.netcdf import open_netcdf, write_netcdf
from retrodict.results.plot_methods import PlotMethods
from retrodict.results.summary_json import format_json
from retrodict.results.tables import build_table_writers
from retrodict.results.text import format_summary
from retrodict.results.tree import GroupTree, build_datatree, read_tree
from retrodict.results.vtk import build_vtk_writers, list_vtk_files
from retrodict.storage.files import validate_path, write_atomically
from retrodict.storage.fileset import Writer, replace_files

if TYPE_CHECKING:
    import xarray as xr


class Result(GroupTree, PlotMethods):
    """Equally weighted posterior draws, and whether to trust them.

    `summary` is the dictionary of `summary.json`.
    `reduced_model` and `subspace` are the ones that were sampled, if any; they are not saved.
    """

    def __init__(
        self,
        groups: Mapping[str, "Group | xr.Dataset"],
        summary: dict[str, Any],
        reduced_model: Any = None,
        subspace: Any = None,
    ) -> None:
        super().__init__(groups, summary)
        self.reduced_model, self.subspace = reduced_model, subspace

    @property
    def posterior(self) -> "xr.Dataset":
        """The parameters in the user's units, with dimensions (chain, draw, ...)."""
        return self._get_group("posterior")

    @property
    def forecasts(self) -> "xr.Dataset":
        """The forecasts at evenly spaced draws, whose indices are the `draw` coordinate."""
        has_forecasts = "forecasts" in self._groups
        return self._get_group("forecasts") if has_forecasts else DatasetSpec({}).to_dataset()

    @property
    def trusted(self) -> bool:
        """Whether the result passed every check."""
        return bool(self.summary["trusted"])

    def _format_summary(self, encoding: str) -> str:
        return format_summary(self.summary, encoding)

    @convert_errors
    def save(self, folder: str | PathLike[str]) -> None:
        """Write `posterior.nc`, `summary.json`, `report.html`, CSV tables and any VTK files.

        They replace an earlier result's files together, or not at all.
        """
        directory = validate_path(folder, "folder")
        groups, summary_json = self._pack_groups(), format_json(self.summary)
        writers: dict[str, Writer] = {
            POSTERIOR_FILE: partial(write_netcdf, build_datatree(groups, summary_json)),
            **build_table_writers(self.summary),
            **build_ensemble_writers(groups),
            **build_vtk_writers(groups, self.summary),
            REPORT_FILE: partial(self._write_page, groups),
            SUMMARY_FILE: partial(_write_text, summary_json),  # last: it marks a complete set
        }
        ensemble_files = ENSEMBLE_FILES if writers.keys() & ENSEMBLE_FILES else ()
        old_names = [*RESULT_FILES, *ensemble_files, *_list_stored_vtk_files(directory)]
        replace_files(directory, writers, old_names)

    @convert_errors
    def write_vtk(self, folder: str | PathLike[str]) -> list[Path]:
        """Write NAME.vtu for each field, and state.vtu for a model on a mesh. Returns the paths."""
        directory = validate_path(folder, "folder")
        if not (writers := build_vtk_writers(self._pack_groups(), self.summary)):
            raise InputError("The result has no parameter that is a field on a mesh or at points.")
        replace_files(directory, writers)
        return [directory / name for name in writers]

    @convert_errors
    def write_report(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        with write_atomically(validate_path(path, "path")) as temporary_path:
            self._write_page(self._pack_groups(), temporary_path)

    def _write_page(self, groups: Mapping[str, "xr.Dataset"], path: Path) -> None:
        """Write the HTML report of the packed `groups` to `path`."""
        from retrodict.results.report import render_report

        _write_text(render_report(groups, self.summary), path)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Return the result in `path`, a `posterior.nc`, which also holds the summary."""
        return cls(*read_tree(path))


def _write_text(text: str, path: Path) -> None:
    """Write `text` to `path` as UTF-8."""
    path.write_text(text, encoding="utf-8")


def _list_stored_vtk_files(directory: Path) -> list[str]:
    """Return the names of the VTK files of any result that is saved in `directory`."""
    if any(directory.glob("*.vtu")):
        with (
            suppress(OSError, ValueError, KeyError, RuntimeError),
            open_netcdf(directory / POSTERIOR_FILE) as tree,
        ):
            return list_vtk_files({name: node.to_dataset() for name, node in tree.children.items()})
    return []
