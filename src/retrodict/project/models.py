"""The `[model]` of a project, or the model of each of its data sets."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.models.base import Model, Signature
from retrodict.models.blackbox import BlackBox
from retrodict.models.external.executable import Executable
from retrodict.models.external.outputs import Output
from retrodict.models.external.subset import Subset, select_observed_entries
from retrodict.models.external.umbridge import UMBridge
from retrodict.models.no_data import NoData, validate_no_data
from retrodict.numerics.arrays import Flags
from retrodict.project.functions import Function
from retrodict.project.observations import Observations
from retrodict.project.sections import NUMBER, Section

DataSets = Mapping[str, Observations]  # that one model predicts

MODEL_KEYS = {
    "python": ("differentiable",),
    "command": ("files", "templates", "arrays", "output", "timeout"),
    "umbridge": ("name", "config", "timeout"),
}
OUTPUT_KEYS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("column", "name"), (int, str, list)),
    **dict.fromkeys(("after", "until", "on", "key", "variable", "delimiter", "decimal"), (str,)),
    **dict.fromkeys(("last", "day_first", "year_first"), (bool,)),
    "index": (int, list),
    "first_year": (int,),
}


def read_no_data(section: Section) -> NoData:
    """Return the validated key `no_data` of `section`."""
    value = section.get_value("no_data", *NUMBER, list, str, default="auto")
    with section.locate_errors("no_data"):
        return validate_no_data(value)


def split_model_sections(section: Section, names: list[str]) -> dict[tuple[str, ...], Section]:
    """Return the section of each model, by the `names` of the data sets that it predicts.

    `[model.NAME]` is one data set's own, and the other keys of `section` are for all the rest.
    """
    shared_keys = [k for kind, keys in MODEL_KEYS.items() if kind in section for k in (kind, *keys)]
    own_names = [name for name in names if name in section and name not in shared_keys]
    sections: dict[tuple[str, ...], Section] = {(k,): section.get_section(k) for k in own_names}
    other_names = tuple(name for name in names if name not in own_names)
    if shared_keys and not other_names:
        raise section.build_error(shared_keys[0], "every data set has its own model, so omit this.")
    if shared_keys:
        items = {key: value for key, value in section.items.items() if key not in own_names}
        return sections | {other_names: Section(section.path, section.name, items)}
    section.validate_keys(*names, *MODEL_KEYS)
    for name in other_names:
        section.get_section(name, advice=f"Write [model.{name}], or one [model] for all data sets.")
    return sections


def _merge_inputs(section: Section, data_sets: DataSets) -> dict[str, Any]:
    """Return the inputs of all `data_sets`, which must agree where they share a name."""
    inputs: dict[str, Any] = {}
    for name, observations in data_sets.items():
        for key, values in observations.inputs.items():
            if not np.array_equal(inputs.setdefault(key, values), values):
                raise section.build_error(
                    "",
                    f"two data sets give it different values of {key!r}. Rename one, as in "
                    f'inputs = {{ {name}_{key} = "its heading" }}, or give each its own model.',
                )
    return inputs


def read_model(
    section: Section,
    data_sets: DataSets,
    prior: dict[str, Any],
    outputs: dict[str, Any],
    failures: Any,
) -> Model:
    """Return the model of `data_sets`. `outputs` has the readers of an executable's forecasts."""
    if len(kinds := [kind for kind in MODEL_KEYS if kind in section]) != 1:
        section.validate_keys(
            *MODEL_KEYS, "no_data", *(key for keys in MODEL_KEYS.values() for key in keys)
        )
        raise section.build_error("", f"give exactly one of {format_names(MODEL_KEYS)}.")
    section.validate_keys(*kinds, *MODEL_KEYS[kinds[0]], "no_data")
    inputs = _merge_inputs(section, data_sets)
    if inputs and kinds != ["python"]:
        raise section.build_error(
            "", "only a Python model receives the data's inputs and constants."
        )
    if any(item.names for item in data_sets.values()) and kinds != ["command"]:
        raise section.build_error("", "only a command's outputs are matched to the data by name.")
    if outputs and kinds != ["command"]:
        raise section.build_error("", "only a command has an output from which to read a forecast.")
    model: Model
    with section.locate_errors():
        if kinds == ["python"]:
            model = _read_python_model(section, inputs, prior)
        elif kinds == ["command"]:
            model = _read_executable(section, data_sets, outputs, failures)
        else:
            name, config = (
                section.get_value("name", str, default="forward"),
                section.get_section("config", {}),
            )
            model = UMBridge(
                section.get_value("umbridge", str),
                name,
                config.items,
                timeout=section.get_value("timeout", *NUMBER, default=None),
                no_data=read_no_data(section),
            )
    return _select_observed_rows(section, model, data_sets)


def find_observed_masks(data_sets: DataSets) -> dict[str, Flags]:
    """Return the observed rows of each data set with empty cells that its model cannot detect."""
    return {
        name: item.observed_mask
        for name, item in data_sets.items()
        if not (item.observed_mask.all() or item.inputs or item.names)
    }


def _select_observed_rows(section: Section, model: Model, data_sets: DataSets) -> Model:
    """Return a black box `model` without its outputs for empty cells; any other unchanged."""
    if not (model.is_black_box and (masks := find_observed_masks(data_sets))):
        return model
    if len(data_sets) > 1 and model.lacks_derivatives and "umbridge" not in section:
        return select_observed_entries(cast(BlackBox, model), masks)
    mask = np.concatenate([item.observed_mask for item in data_sets.values()])
    return Subset(cast(BlackBox, model), mask)


def _read_python_model(section: Section, inputs: dict[str, Any], prior: dict[str, Any]) -> Model:
    """Return the Python model in `section`, with the data's `inputs` bound to its function."""
    function = Function(section.get_value("python", str), section.path.parent, inputs)
    if isinstance(function.func, Model):
        if inputs:
            raise InputError("this is a finished model, so it cannot take inputs or constants.")
        if "no_data" in section:
            raise InputError("this is a finished model, so give no_data= where it is built.")
        return function.func
    signature = Signature.from_function(function.func, "The model")
    argument_names = signature.required + signature.optional
    for name in inputs:
        if name in prior:
            raise InputError(f"{name!r} is both a parameter and one of the data's inputs.")
        if name not in argument_names and not signature.has_var_keyword:
            raise InputError(
                f"the data give it {name!r}, but it takes {format_names(argument_names)}."
                f"{format_suggestion(name, argument_names)} To rename a column, write "
                'inputs = { argument = "heading" }.'
            )
    missing = [name for name in signature.required if name not in prior | inputs]
    parents = {parent for distribution in prior.values() for parent in distribution.parents}
    if missing and set(prior) - parents <= set(argument_names):
        raise InputError(
            f"the function needs {missing[0]!r}. List it in [parameters] if it is unknown. If it "
            f'is a column, add inputs = {{ {missing[0]} = "its heading" }} to [data].'
        )
    if section.get_value("differentiable", bool, default=False):
        from retrodict.models.differentiable import Differentiable

        return Differentiable(function, no_data=read_no_data(section))
    return BlackBox(function, no_data=read_no_data(section))


def read_outputs(section: Section, key: str) -> list[Any]:
    """Return the readers of an executable's output under `key`."""
    return [_read_output(item) for item in section.get_list(key, str, dict)]


def _read_output(entry: str | Section) -> Any:
    """Return the file name, `Output` or Python function that `entry` describes."""
    if isinstance(entry, str):
        return entry
    if "python" in entry:
        entry.validate_keys("python")
        function = Function(entry.get_value("python", str), entry.path.parent)
        with entry.locate_errors("python"):
            function.func  # noqa: B018  (imports it now)
        return function
    entry.validate_keys("file", "python", *OUTPUT_KEYS)
    options = {
        key: entry.get_value(key, *kinds) for key, kinds in OUTPUT_KEYS.items() if key in entry
    }
    with entry.locate_errors():
        return Output(entry.get_value("file", str), **options)


def _read_executable(
    section: Section, data_sets: DataSets, forecasts: dict[str, Any], failures: Any
) -> Executable:
    """Return the executable in `section`, whose outputs are matched to any names of the data."""
    output: Any
    names: Any = next(iter(data_sets.values())).names
    if len(data_sets) > 1:
        example = f'output.{next(iter(data_sets))} = "its file"'
        outputs = section.get_section("output", advice=f"Give each data set its own, as {example}.")
        outputs.validate_keys(*data_sets)
        output = {name: read_outputs(outputs, name) for name in data_sets}
        names = {name: item.names for name, item in data_sets.items() if item.names}
    else:
        output = read_outputs(section, "output")
    templates = section.get_section("templates", {})
    for key, value in templates.items.items():
        if isinstance(value, dict):  # TOML reads input.txt as two keys
            raise templates.build_error(
                key, 'put the name in quotes, as in "input.txt" = "input.tpl".'
            )
    arrays = section.get_section("arrays", {})
    for key, value in arrays.items.items():
        if isinstance(value, dict) and value.keys().isdisjoint(["parameter", "keyword"]):
            raise arrays.build_error(key, 'put the name in quotes, as in "k.txt" = "k".')
    return Executable(
        section.get_value("command", list, str),
        output=output,
        files=section.get_list("files", str) if section.items.get("files") else (),
        templates={key: templates.get_value(key, str) for key in templates.items},
        arrays=arrays.items,
        names=names,
        forecasts=forecasts,
        timeout=section.get_value("timeout", *NUMBER, default=None),
        folder=section.path.parent,
        failures=failures,
        no_data=read_no_data(section),
    )
