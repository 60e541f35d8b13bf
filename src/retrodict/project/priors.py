"""The parameters' priors and fixed values, as a project writes them."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Any

import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.numerics.arrays import validate_integer
from retrodict.probability.conversion import convert_prior
from retrodict.probability.distributions import PRIOR_CLASSES
from retrodict.probability.grid import Grid
from retrodict.probability.priors import MAX_PARAMETERS, Fixed, Prior
from retrodict.project.array_files import read_array_section
from retrodict.project.correlations import read_shared_covariance
from retrodict.project.covariance_files import read_covariance_section
from retrodict.project.fields import FIELDS, read_field
from retrodict.project.grids import read_grids
from retrodict.project.parameter_tables import read_parameter_tables
from retrodict.project.sections import NUMBER, REQUIRED, Section

PRIORS = {prior_class.__name__.lower(): prior_class for prior_class in PRIOR_CLASSES}
SPREAD_KEYS = {"normal": "sd", "lognormal": "sigma"}  # which a covariance may supply
EXAMPLE = '{ prior = "uniform", low = 0, high = 1 }'


def read_parameters(project: Section) -> dict[str, Prior]:
    """Return the prior of each key of the table `[parameters]` of `project`; `Fixed` for numbers.

    They may use the project's tables `[grids]` and `[covariance]`. The rows of any
    `[parameter_table]` follow them.
    """
    section = project.get_section("parameters", {} if "parameter_table" in project else REQUIRED)
    grids = read_grids(project.get_section("grids", {}))
    rows = read_parameter_tables(project, section.items)
    tables = project.get_list("covariance", dict) if "covariance" in project else []
    covariances = [read_shared_covariance(table, {**section.items, **rows}) for table in tables]
    spreads = {k: v for covariance in covariances for k, v in covariance.list_spreads().items()}
    priors = {}
    for name, value in section.items.items():
        if type(value) in (*NUMBER, list):
            with section.locate_errors(name):
                _require_numbers(value, "this")
                priors[name] = convert_prior(value, "this")
        else:
            advice = f"Give an unknown a prior, as in {EXAMPLE}, or fix it with a number."
            entry = section.get_section(name, advice=advice)
            priors[name] = _read_entry(entry, grids, spreads.get(name, {}))
    priors |= {name: _read_row(row, spreads.get(name, {})) for name, row in rows.items()}
    for table, covariance in zip(tables, covariances, strict=True):
        with table.locate_errors():
            priors = covariance.join_priors(priors)
    if all(isinstance(prior, Fixed) for prior in priors.values()):
        raise section.build_error("", f"name an unknown, as in k = {EXAMPLE}.")
    return priors


def _read_entry(section: Section, grids: Mapping[str, Grid], spreads: Mapping[str, float]) -> Prior:
    """Return the prior of one parameter's table. `spreads` has defaults for `sd` and `sigma`."""
    if "file" in section and "prior" not in section:
        with section.locate_errors():
            return convert_prior(read_array_section(section), "this")
    name = _normalise_name(str(section.items.get("prior")))
    if load_field := FIELDS.get(name):
        return read_field(section, load_field(), grids)
    return read_prior(_add_spread(section, spreads))


def _read_row(row: Section, spreads: Mapping[str, float]) -> Prior:
    """Return the prior in a `row` of a parameter table. `spreads` is as for `_read_entry`."""
    if row.items["prior"].casefold() != "fixed":
        return read_prior(_add_spread(row, spreads))
    row.validate_keys("prior", "value")
    with row.locate_errors("value"):
        return convert_prior(row.get_value("value", *NUMBER), "this")


def _add_spread(section: Section, spreads: Mapping[str, float]) -> Section:
    """Return `section`, with its prior's entry of `spreads` as a default."""
    key = SPREAD_KEYS.get(_normalise_name(str(section.items.get("prior"))), "") if spreads else ""
    if key not in spreads:
        return section
    return type(section)(section.path, section.name, {key: spreads[key], **section.items})


def _normalise_name(text: str) -> str:
    """Return the letters of a prior's name `text`, in lower case and without accents."""
    return "".join(filter(str.isalpha, text.lower().replace("é", "e")))


def read_prior(section: Section, *extra_keys: str) -> Prior:
    """Return the prior that `section` describes. It may also have the keys `extra_keys`."""
    if "prior" not in section:
        keys = dict.fromkeys(f.name for k in PRIOR_CLASSES for f in fields(k))
        if section.items.keys().isdisjoint(["loc", "scale"]):
            section.validate_keys("prior", *extra_keys, *keys)
    text = section.get_value("prior", str)
    if (name := _normalise_name(text)) not in PRIORS:
        return _read_scipy_prior(section, text, extra_keys)
    if name == "lognormal" and (invalid_keys := [key for key in ("mean", "sd") if key in section]):
        raise section.build_error(
            invalid_keys[0],
            "there is no such key. Give the median, in the parameter's units, and sigma, the sd "
            "of its natural logarithm: 0.1 is about 10%, and 0.7 a factor of 2.",
        )
    is_required = {field.name: field.default is MISSING for field in fields(PRIORS[name])}
    section.validate_keys("prior", *extra_keys, *is_required)
    with section.locate_errors():
        arguments = _read_arguments(section, is_required)
        return PRIORS[name](**arguments)


def _read_scipy_prior(section: Section, text: str, extra_keys: tuple[str, ...]) -> Prior:
    """Return the prior in `section`, whose key `prior` is the name `text` from `scipy.stats`."""
    import scipy.stats

    families = {
        name.replace("_", ""): family
        for name, family in vars(scipy.stats).items()
        if isinstance(family, scipy.stats.rv_continuous | scipy.stats.rv_discrete)
    }
    name = "".join(filter(str.isalnum, text.lower().removeprefix("scipy.stats.")))
    if name not in families:
        raise section.build_error(
            "prior",
            f"Unknown prior {text!r:.60}. Choose from {format_names(PRIORS | FIELDS)}, or name a "
            "continuous distribution of scipy.stats, such as 'beta' or 'halfcauchy'."
            + format_suggestion(name, [*PRIORS, *FIELDS, *families]),
        )
    family = families[name]
    if isinstance(family, scipy.stats.rv_discrete):
        raise section.build_error("prior", f"{name} is discrete, but a prior must be continuous.")
    is_required = dict.fromkeys((family.shapes or "").replace(",", " ").split(), True)
    is_required |= dict.fromkeys(["loc", "scale", "size"], False)
    section.validate_keys("prior", *extra_keys, *is_required)
    with section.locate_errors():
        arguments = _read_arguments(section, is_required)
        size = arguments.pop("size", None)
        try:
            arrays = {k: np.array(v) for k, v in arguments.items() if isinstance(v, list)}
            distribution = family(**arguments | arrays)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} does not take these values ({error}).") from None
        prior = convert_prior(distribution, "this prior")
        return prior if size is None else replace(prior, size=size)  # type: ignore[call-arg]


def _read_arguments(section: Section, is_required: dict[str, bool]) -> dict[str, Any]:
    """Return the numbers, arrays and parents' names under the keys of `is_required`."""
    arguments = {
        key: _read_argument(section, key)
        for key in is_required
        if is_required[key] or key in section
    }
    for key, value in arguments.items():
        if isinstance(value, str) and re.fullmatch(r"[-+\s]*[.,]?\d[\d.,eE+\-\s%]*", value):
            raise section.build_error(
                key,
                f"this must be a number or a list, or a parameter's name, not {value!r}. Write a "
                "number without quotes.",
            )
        if not isinstance(value, str):
            _require_numbers(value, key)
    if isinstance(size := arguments.get("size"), int):
        validate_integer(size, "size", maximum=MAX_PARAMETERS)
        lists = [value for value in arguments.values() if isinstance(value, list)]
        if any(len(value) != size for value in lists):
            raise InputError(f"size is {size}, so each list must have as many numbers.")
    return arguments


def _read_argument(section: Section, key: str) -> Any:
    """Return the value of a prior's argument `key`, which may be in a file."""
    if key == "size":
        return section.get_value(key, int, list)
    if not isinstance(section.items.get(key), dict):
        return section.get_value(key, *NUMBER, list, str)
    table = section.get_section(key)
    return read_covariance_section(table).to_array() if key == "cov" else read_array_section(table)


def _require_numbers(value: Any, name: str) -> None:
    """Raise `InputError` if the nested list `value` has an item that is not a number."""
    for item in value if isinstance(value, list) else ():
        if type(item) not in (*NUMBER, list):
            raise InputError(f"{name} must hold numbers, not {item!r:.60}.")
        _require_numbers(item, name)
