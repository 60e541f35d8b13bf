"""A project file to a `Problem`."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from retrodict.errors import format_names
from retrodict.models.axes import LabelledArray
from retrodict.models.data_set import DEFAULT_DATA_NAME
from retrodict.probability.forecast import Forecast
from retrodict.probability.problem import Problem
from retrodict.project.data_sets import has_named_data, read_data_sets
from retrodict.project.functions import Function
from retrodict.project.models import (
    find_observed_masks,
    read_model,
    read_no_data,
    read_outputs,
    split_model_sections,
)
from retrodict.project.priors import read_parameters
from retrodict.project.sections import NUMBER, Section
from retrodict.storage.files import validate_path

ModelKey = tuple[str, ...]  # the names of the data sets that a model predicts


def read_problem(
    path: str | PathLike[str], *, failures: str | PathLike[str] | None = None
) -> Problem:
    """Return the problem of a project file or a PEST control file.

    This runs any Python file that a project file names. The problem's `notes` say how the files
    were read, and which of a control file's options are ignored.

    path: the .toml or .pst file, or a directory with a problem.toml.
    failures: where an executable's failed runs are kept.
    """
    path = validate_path(path, "path")
    failures = None if failures is None else validate_path(failures, "failures")
    if path.suffix.lower() == ".pst":
        from retrodict.project.pest.reader import read_pest_problem

        return read_pest_problem(path, failures)
    project = Section.from_file(path / "problem.toml" if path.is_dir() else path)
    project.validate_keys(
        "model",
        "parameters",
        "parameter_table",
        "grids",
        "covariance",
        "data",
        "noise",
        "forecasts",
    )
    prior = read_parameters(project)
    data_sets, is_named = read_data_sets(project), has_named_data(project)
    sections = {tuple(data_sets): project.get_section("model")}
    if is_named:
        sections = split_model_sections(project.get_section("model"), list(data_sets))
    forecasts, outputs = _read_forecasts(project.get_section("forecasts", {}), sections)
    models: Any = {
        key if key[1:] else key[0]: read_model(
            section, {name: data_sets[name] for name in key}, prior, outputs[key], failures
        )
        for key, section in sections.items()
    }
    # Equations and JAX functions predict every row, so their empty cells become missing data.
    complete_names = [
        name
        for key, model in zip(sections, models.values(), strict=True)
        if not model.is_black_box
        for name in find_observed_masks({name: data_sets[name] for name in key})
    ]
    if complete_names:
        data_sets = read_data_sets(project, complete_names)
    data = {name: LabelledArray(item.data, item.axes) for name, item in data_sets.items()}
    noise: Any = {name: observations.noise for name, observations in data_sets.items()}
    with project.locate_errors():
        return Problem(
            models if len(models) > 1 else next(iter(models.values())),
            prior,
            data if is_named else data[DEFAULT_DATA_NAME],
            noise if is_named else noise[DEFAULT_DATA_NAME],
            forecasts=forecasts,
            notes=tuple(note for item in data_sets.values() for note in item.notes),
        )


def _read_forecasts(
    section: Section, models: Mapping[ModelKey, Section]
) -> tuple[dict[str, Forecast], dict[ModelKey, dict[str, Any]]]:
    """Return the Python forecasts by name, and the readers of those in each of `models`' runs."""
    forecasts, outputs = {}, {key: dict[str, Any]() for key in models}
    for name in section.items:
        if "output" in (forecast := section.get_section(name)):
            forecast.validate_keys("output", *["model"] * (len(models) > 1))
            outputs[_select_command(forecast, models)][name] = read_outputs(forecast, "output")
        else:
            forecasts[name] = _read_forecast(forecast)
    return forecasts, outputs


def _select_command(forecast: Section, models: Mapping[ModelKey, Section]) -> ModelKey:
    """Return the key of the one of `models` whose run writes `forecast`."""
    keys = [key for key, section in models.items() if "command" in section] or list(models)[:1]
    name = forecast.get_value("model", str, default=None)
    if len(matches := [key for key in keys if name is None or name in key]) != 1:
        choices = format_names(name for key in keys for name in key)
        raise forecast.build_error(
            "model", f"name the data set whose command writes this forecast: one of {choices}."
        )
    return matches[0]


def _read_forecast(section: Section) -> Forecast:
    """Return the forecast that the Python function in `section` computes."""
    section.validate_keys("python", "at", "output", "no_data")
    function = Function(section.get_value("python", str), section.path.parent)
    at = section.get_section("at", {})
    with section.locate_errors():
        function.func  # noqa: B018  (imports it now)
        return Forecast(
            function,
            {name: at.get_value(name, *NUMBER, str, bool, list) for name in at.items},
            no_data=read_no_data(section),
        )
