"""The `[noise]` of a project."""

import re
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, format_names, require_choice
from retrodict.numerics.arrays import Floats, Ints, validate_finite
from retrodict.probability.count_noise import NegativeBinomialNoise, PoissonNoise
from retrodict.probability.likelihood import NoiseModel
from retrodict.probability.noise import GaussianNoise, LogNormalNoise, StudentNoise
from retrodict.probability.priors import Prior
from retrodict.project.priors import read_prior
from retrodict.project.sections import NUMBER, Section, get_column_key
from retrodict.tabular.layout import Key

CORRELATION_KEYS = ("correlation_time", "time", "series")
# The keys of each distribution, besides `distribution` and `censoring`. The first is its level.
DISTRIBUTION_KEYS = {
    "normal": ("sd", "relative", "groups", *CORRELATION_KEYS),
    "student": ("sd", "relative", "dof", "groups", *CORRELATION_KEYS),
    "lognormal": ("sigma", "groups", *CORRELATION_KEYS),
    "negativebinomial": ("dispersion", "groups"),
    "poisson": (),
}
IMPLYING_KEYS = {"sigma": "lognormal", "dispersion": "negativebinomial", "dof": "student"}


class NoiseColumns(NamedTuple):
    """What the data files say of the noise, with one entry for each datum."""

    scale: Floats
    times: Floats
    series: Ints  # of rows whose noise is correlated
    groups: Any  # labels
    censoring: Ints


def _read_distribution(section: Section) -> str:
    """Return the distribution that `section` names or implies, after checking its keys."""
    known_keys = dict.fromkeys(key for keys in DISTRIBUTION_KEYS.values() for key in keys)
    section.validate_keys("distribution", *known_keys, "censoring")
    implied = next((name for key, name in IMPLYING_KEYS.items() if key in section), "normal")
    text = section.get_value("distribution", str, default=implied)
    name = "".join(filter(str.isalpha, text.lower())).replace("gaussian", "normal")
    with section.locate_errors("distribution"):
        require_choice("distribution", name, DISTRIBUTION_KEYS)
    keys = DISTRIBUTION_KEYS[name]
    for key in section.items:
        if key in known_keys and key not in keys:
            raise section.build_error(
                key, f"{name} noise has no such key. It takes {format_names([*keys, 'censoring'])}."
            )
    if keys and keys[0] not in section and "relative" not in section:
        column = "" if keys[0] == "dispersion" else ", a column's heading"
        raise section.build_error(
            keys[0], f"this key is missing. It takes a number{column} or a prior."
        )
    return name


def _validate_numbers(section: Section) -> None:
    """Raise `InputError` if a number in `section` is negative, or was written as text."""
    for key, value in section.items.items():
        if type(value) in NUMBER:
            with section.locate_errors(key):
                if validate_finite(value, "this") < 0:
                    raise InputError(f"this is {value}, but must be positive.")
        elif key in ("sd", "relative", "sigma") and re.fullmatch(
            r"\d*[.,]?\d+\s*%|\d*\.\d+", str(value)
        ):
            example = (
                "sigma = 0.05"
                if key == "sigma"
                else "sd = 0.3 in the data's units, or relative = 0.05"
            )
            raise section.build_error(
                key, f"{value!r} is text. Write a number without quotes: {example} for 5%."
            )


def _read_number_or_prior(section: Section, key: str) -> Any:
    """Return the number or the prior under `key`."""
    value = section.get_value(key, *NUMBER, dict)
    return read_prior(section.get_section(key)) if isinstance(value, dict) else value


class NoiseOptions(NamedTuple):
    """A datum's scale is the hypotenuse of `sd` or its `column`, and of `relative` times itself.

    For log-normal noise `sd` is sigma. An unknown `level` multiplies the scale. `time`, `series`,
    `groups` and `censoring` are columns, or names of inputs.
    """

    section: Section
    distribution: str
    sd: float
    column: Key | None
    relative: float
    level: Prior | None
    time: Key | None
    series: Key | None
    groups: Key | None
    censoring: Key | None

    @classmethod
    def from_section(cls, section: Section) -> "NoiseOptions":
        """Return the validated options of the `[noise]` table `section`."""
        distribution = _read_distribution(section)
        _validate_numbers(section)
        level_key = "sigma" if distribution == "lognormal" else "sd"
        sd, relative = (
            section.get_value(
                level_key, *NUMBER, str, dict, default=int("relative" not in section)
            ),
            section.get_value("relative", *NUMBER, dict, default=0),
        )
        if not isinstance(relative, dict) and relative >= 1:
            raise section.build_error(
                "relative",
                f"this is a fraction of each value, so {relative:g} would be {100 * relative:g}%. "
                f"For {relative:g}%, write {relative / 100:g}.",
            )
        column, level = get_column_key(section, level_key) if isinstance(sd, str) else None, None
        if isinstance(sd, dict):
            sd_section = section.get_section(level_key)
            if sd_section.items.keys() != {"column"}:
                level = read_prior(sd_section, "column")
            column = get_column_key(sd_section, "column") if "column" in sd_section else None
        if isinstance(relative, dict):
            level = read_prior(section.get_section("relative"))
        if level is not None and "sd" in section and "relative" in section:
            raise section.build_error(
                "", "where the level is unknown, give sd or relative, and not both."
            )
        for key in ("time", "series"):
            if key in section and "correlation_time" not in section:
                raise section.build_error(
                    key, "this is for correlated noise, so give a correlation_time too."
                )
        # `groups = true` names no column: each observed column is a group.
        keys = section.items.keys() - ({"groups"} if section.items.get("groups") is True else set())
        columns = (
            get_column_key(section, key) if key in keys else None
            for key in ("time", "series", "groups", "censoring")
        )
        sd, relative = (value if type(value) in NUMBER else 1 for value in (sd, relative))
        return cls(section, distribution, sd, column, relative, level, *columns)

    @property
    def is_for_counts(self) -> bool:
        return self.distribution in ("poisson", "negativebinomial")

    def build_noise(self, columns: NoiseColumns) -> NoiseModel:
        """Return the noise model of the data that `columns` describe."""
        section, options = self.section, dict[str, Any]()
        if columns.censoring.any():
            options["censoring"] = columns.censoring
        if "groups" in section:
            options["groups"] = columns.groups
        if "correlation_time" in section:
            time = _read_number_or_prior(section, "correlation_time")
            options |= {"correlation_time": time, "times": columns.times, "series": columns.series}
        scale, level = columns.scale, self.level
        if level is not None and (scale != 1).any():
            options["scale"] = scale
        size = (scale[0] if np.ptp(scale) == 0 else scale) if level is None else level
        with section.locate_errors():
            match self.distribution:
                case "poisson":
                    return PoissonNoise(**options)
                case "negativebinomial":
                    dispersion = _read_number_or_prior(section, "dispersion")
                    return NegativeBinomialNoise(dispersion, **options)
                case "lognormal":
                    return LogNormalNoise(size, **options)
                case "student":
                    options |= (
                        {"dof": section.get_value("dof", *NUMBER)} if "dof" in section else {}
                    )
                    return StudentNoise(size, **options)
            return GaussianNoise(size, **options)
