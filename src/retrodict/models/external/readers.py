"""A run's outputs, from all its readers, matched to the data by order or by name."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, Misconfigured, ModelError, format_names
from retrodict.models.blackbox import as_outputs
from retrodict.models.external.names import (
    Entry,
    Name,
    format_name,
    match_names,
    require_readable,
    validate_output_names,
)
from retrodict.models.external.outputs import Output
from retrodict.models.external.staging import validate_relative_path
from retrodict.models.labels import get_labels
from retrodict.numerics.arrays import Flags, Floats

Readers = list[Output | Callable[[Path], Any]]


class OutputGroup(NamedTuple):
    """The `readers` of one data set's predictions, and any `names` by which those are matched."""

    readers: Readers
    names: list[Name] | None


def build_output_groups(output: Any, names: Any) -> dict[str, OutputGroup]:
    """Return the validated `output` and `names` by data set; under "" unless it is a dictionary."""
    if not isinstance(output, Mapping):
        output, names = {"": output}, {"": names}
    elif (
        not output or not isinstance(names := names or {}, Mapping) or names.keys() - output.keys()
    ):
        raise InputError(
            f"output is a dictionary with the keys {format_names(output)}. It must have some, and "
            "any names must be a dictionary with keys among them."
        )
    return {
        key: OutputGroup(
            build_readers(readers),
            None if names.get(key) is None else validate_output_names(names[key]),
        )
        for key, readers in output.items()
    }


def read_groups(
    groups: Mapping[str, OutputGroup],
    directory: Path,
    observed_masks: Mapping[str, Flags],
    is_keyed: bool,
) -> Any:
    """Return the predictions of each of `groups` by its key; or those of the key "" alone.

    `is_keyed` means that the data are a dictionary.
    """
    no_mask, keeps_dictionary = np.zeros(0, bool), is_keyed and "" in groups
    predictions = {
        key: read_predictions(
            readers, directory, names, observed_masks.get(key, no_mask), keeps_dictionary
        )
        for key, (readers, names) in groups.items()
    }
    return predictions.get("", predictions)


def read_predictions(
    readers: Readers,
    directory: Path,
    names: list[Name] | None,
    observed_mask: Flags,
    keeps_dictionary: bool = False,
) -> Any:
    """Return the predicted data. `observed_mask` selects the rows that have a datum, if any.

    Without `names`, a sole reader's pandas or xarray result keeps its labels. With
    `keeps_dictionary`, so does its dictionary, whose keys are then those of the data sets.
    """
    results = _call_readers(readers, directory, names or ())
    if names is None and len(results) == 1:
        is_kept_dictionary = keeps_dictionary and isinstance(results[0], Mapping)
        if is_kept_dictionary or get_labels(results[0]) is not None:
            return results[0]
    entries = _list_entries(readers, results)
    if names is not None:
        return as_outputs(match_names(entries, names))
    values = [value for _, value in entries]
    require_readable(
        compress(values, observed_mask) if len(observed_mask) == len(values) else values
    )
    return as_outputs(values)


def read_forecast(readers: Readers, directory: Path) -> Floats:
    """Return a forecast. One that cannot be read is NaN, and does not fail the run."""
    try:
        entries = _list_entries(readers, _call_readers(readers, directory, ()))
        return as_outputs([value for _, value in entries], "A forecast").squeeze()
    except Misconfigured:
        raise
    except ValueError:
        return np.array(np.nan)


def build_readers(output: Any) -> Readers:
    """Return a validated reader for each file name, `Output` or function in `output`."""
    items = output if isinstance(output, list | tuple) else [output]
    if not items or not all(isinstance(item, str | Output) or callable(item) for item in items):
        raise InputError(f"output must name a file, or be an rd.Output, not {output!r:.80}.")
    readers = [Output(item) if isinstance(item, str) else item for item in items]
    for reader in readers:
        if isinstance(reader, Output):
            validate_relative_path(reader.file, "output")
    return readers


def _call_readers(readers: Readers, directory: Path, names: Sequence[Name]) -> list[Any]:
    """Return the result of each of `readers` for the run in `directory`."""
    try:
        return [
            r.read(directory, names) if isinstance(r, Output) else r(directory) for r in readers
        ]
    except ValueError:
        raise
    except Exception as error:
        raise ModelError(f"reading its output raised {error!r}") from None


def _list_entries(readers: Readers, results: list[Any]) -> list[Entry]:
    """Return the named values in `results`, which has one item for each of `readers`."""
    entries: list[Entry] = []
    for reader, result in zip(readers, results, strict=True):
        if isinstance(reader, Output):
            entries += result
        elif hasattr(result, "items"):
            entries += [(format_name(name), value) for name, value in result.items()]
        else:
            entries += [("", value) for value in as_outputs(result).flat]
    return entries
