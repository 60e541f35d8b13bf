"""The data sets of a project, each with its `[data]` and its `[noise]`."""

from collections.abc import Collection
from typing import Any

from retrodict.errors import InputError
from retrodict.models.axes import Axes, Dimension
from retrodict.models.data_set import DEFAULT_DATA_NAME
from retrodict.probability.user.noise import Likelihood
from retrodict.project.functions import Function
from retrodict.project.observations import Observations, read_observations, read_observations_from
from retrodict.project.sections import Section

NOISE_PREFIX = "noise."  # of a likelihood's inputs, while they are read with the model's


def has_named_data(project: Section) -> bool:
    """Return whether `project` has `[data.NAME]` or `[[data.NAME]]` in place of `[data]`."""
    data = project.items.get("data")
    values = (
        data.values() if isinstance(data, dict) and not isinstance(data.get("file"), str) else ()
    )
    tables = [table for value in values for table in (value if type(value) is list else [value])]
    return any(isinstance(table, dict) and {"file", "observed"} & table.keys() for table in tables)


def _has_named_noise(noise: Section) -> bool:
    """Return whether `noise` has a table that is neither a prior nor a column."""
    tables = [v for key, v in noise.items.items() if isinstance(v, dict) and key != "inputs"]
    return any(not {"prior", "column"} & table.keys() for table in tables)


def read_data_sets(
    project: Section, complete_names: Collection[str] = ()
) -> dict[str, Observations]:
    """Return the observations of each data set of `project`, by name.

    The data sets in `complete_names` keep their rows without an observation, as NaN.
    """
    if not has_named_data(project):
        keeps_missing = DEFAULT_DATA_NAME in complete_names
        noise_items = project.items.get("noise")
        if not (isinstance(noise_items, dict) and "python" in noise_items):
            return {DEFAULT_DATA_NAME: read_observations(project, keeps_missing)}
        tables, noise = project.get_list("data", dict), project.get_section("noise")
        return {DEFAULT_DATA_NAME: _read_data_set(tables, noise, keeps_missing)}
    data = project.get_section("data")
    advice = f"Write [noise.{next(iter(data.items))}] and so on, or one [noise] for all data sets."
    noise = project.get_section("noise", advice=advice)
    if is_named := _has_named_noise(noise):
        noise.validate_keys(*data.items)
    return {
        name: _read_data_set(
            data.get_list(name, dict),
            noise.get_section(name, advice=f"Write [noise.{name}].") if is_named else noise,
            name in complete_names,
        )
        for name in data.items
    }


def _read_data_set(tables: list[Section], noise: Section, keeps_missing: bool) -> Observations:
    """Return the observations in `tables`, with the noise model of the section `noise`."""
    if "python" not in noise:
        return read_observations_from(tables, noise, keeps_missing)
    noise.validate_keys("python", "inputs")
    noise_inputs = _get_input_columns(noise, NOISE_PREFIX)
    extended_tables = [
        Section(t.path, t.name, {**t.items, "inputs": _get_input_columns(t) | noise_inputs})
        for t in tables
    ]
    placeholder = Section(noise.path, noise.name, {"sd": 1})
    observations = read_observations_from(extended_tables, placeholder, keeps_missing)
    inputs = dict(observations.inputs)
    bound = {name: inputs.pop(NOISE_PREFIX + name) for name in _get_input_columns(noise)}
    with noise.locate_errors("python"):
        if observations.noise.build_likelihood(observations.data).censoring.any():
            raise InputError(
                "the data have limits such as <0.01, which a function cannot see. Give the limit "
                "as the value, and mark those rows in a column that is one of its inputs."
            )
        function = Function(noise.get_value("python", str), noise.path.parent, bound)
        function.func  # noqa: B018  (imports it now)
        likelihood: Any = Likelihood(function)
    coordinates = [c for c in observations.axes.coordinates if not c.name.startswith(NOISE_PREFIX)]
    (dimension,) = observations.axes.dimensions
    if str(dimension.name).startswith(NOISE_PREFIX):
        dimension = Dimension(dimension.size)
    axes = Axes((dimension,), tuple(coordinates), observations.axes.attributes)
    return observations._replace(noise=likelihood, inputs=inputs, axes=axes)


def _get_input_columns(section: Section, prefix: str = "") -> dict[str, Any]:
    """Return the key `inputs` of `section` as a table, with `prefix` before each input's name."""
    inputs = section.get_value("inputs", list, dict, str, default={})
    if not isinstance(inputs, dict):
        inputs = {name: name for name in section.get_list("inputs", str)} if inputs else {}
    return {prefix + name: column for name, column in inputs.items()}
