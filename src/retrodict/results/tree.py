"""Named datasets with a summary: what one netCDF file holds."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from retrodict.errors import InputError
from retrodict.results.coordinates import decode_time_zones, encode_time_zones
from retrodict.results.datasets import DatasetSpec, Group
from retrodict.results.names import FORMAT_VERSION, PACKED_FORMAT_VERSION
from retrodict.results.netcdf import open_netcdf
from retrodict.results.packing import (
    PARAMETER_GROUPS,
    find_packed_name,
    pack_scalars,
    unpack_scalars,
)
from retrodict.storage import scratch as disk
from retrodict.storage.files import require_format

if TYPE_CHECKING:
    import xarray as xr


class GroupTree:
    """Groups that become xarray datasets on first use, and a `summary` that JSON can hold."""

    def __init__(self, groups: Mapping[str, "Group | xr.Dataset"], summary: dict[str, Any]) -> None:
        self._groups, self.summary = dict(groups), summary

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, in which no group is deferred."""
        groups = {name: _resolve_group(group) for name, group in self._groups.items()}
        return vars(self) | {"_groups": groups}

    def __repr__(self) -> str:
        """Return the summary as text, with escapes for what `sys.stdout` cannot encode."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return self._format_summary(encoding).encode(encoding, "backslashreplace").decode(encoding)

    def _format_summary(self, encoding: str) -> str:
        """Return the summary as text for a terminal that has this `encoding`."""
        raise NotImplementedError

    def _convert_group(self, name: str) -> "xr.Dataset":
        """Return the group `name`, packed or not, which is converted on first use."""
        group = _resolve_group(self._groups[name])
        dataset = self._groups[name] = (
            group.to_dataset() if isinstance(group, DatasetSpec) else group
        )
        return dataset

    def _get_group(self, name: str) -> "xr.Dataset":
        """Return the group `name` for the user, with a variable for each named scalar."""
        dataset = self._groups[name] = unpack_scalars(self._convert_group(name))
        return dataset

    @cached_property
    def groups(self) -> dict[str, "xr.Dataset"]:
        """The datasets of the netCDF file, by name."""
        return {name: self._get_group(name) for name in self._groups}

    def _pack_groups(self) -> dict[str, "xr.Dataset"]:
        """Return `groups`, with any changes by the user, in which many scalars are one variable."""
        groups = vars(self).get("groups") or {k: self._convert_group(k) for k in self._groups}
        return {k: pack_scalars(v) if k in PARAMETER_GROUPS else v for k, v in groups.items()}

    def to_datatree(self) -> "xr.DataTree":
        """Return all groups in the form that ArviZ accepts, with any time zone as an attribute."""
        return build_datatree(self.groups, json.dumps(self.summary))


def build_datatree(groups: Mapping[str, "xr.Dataset"], summary_json: str) -> "xr.DataTree":
    """Return the tree of a netCDF file with these `groups`, and the summary `summary_json`."""
    import xarray as xr

    is_packed = any(find_packed_name(groups[name]) for name in PARAMETER_GROUPS if name in groups)
    version = PACKED_FORMAT_VERSION if is_packed else FORMAT_VERSION
    root = xr.Dataset(attrs={"format_version": version, "summary": summary_json})
    children = {name: encode_time_zones(group) for name, group in groups.items()}
    return xr.DataTree.from_dict({"/": root, **children})


def _resolve_group(group: "Group | xr.Dataset") -> "DatasetSpec | xr.Dataset":
    """Return `group`, computing it if it is deferred."""
    return group() if callable(group) else group


@contextmanager
def _open_tree(path: Path) -> Iterator["xr.DataTree"]:
    """Yield the lazily loaded netCDF file `path`. A failure to read it raises `InputError`."""
    if not path.is_file():
        raise InputError(f"{path.parent} holds no result: it has no {path.name}.")
    try:
        with open_netcdf(path) as tree:
            version = tree.attrs.get("format_version")
            version = version if version is None else int(version)
            require_format(path, version, PACKED_FORMAT_VERSION)
            yield tree
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not a whole result or reduced model: {error}") from None


def read_tree(path: Path) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
    """Return the groups and the summary in the netCDF file `path`."""
    with _open_tree(path) as tree:
        groups = {name: _load_dataset(node.to_dataset()) for name, node in tree.children.items()}
        return groups, json.loads(tree.attrs["summary"])


def read_summary(path: Path) -> dict[str, Any]:
    """Return the summary in the netCDF file `path`, without loading any draws."""
    with _open_tree(path) as tree:
        return dict(json.loads(tree.attrs["summary"]))


def _load_dataset(dataset: "xr.Dataset") -> "xr.Dataset":
    """Return `dataset` detached from its file. Very large draws go to a scratch file."""
    for variable in dataset.variables.values():
        if variable.size > disk.MAX_IN_MEMORY_ELEMENTS and variable.dims[:2] == ("chain", "draw"):
            variable.data = disk.ScratchAllocator().concatenate_draws([cast(Any, variable)])
    return decode_time_zones(dataset.load())
