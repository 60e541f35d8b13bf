"""The data and the noise of a control file: its observations and its prior information."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from retrodict.errors import InputError, format_suggestion
from retrodict.models.axes import Axes, Coordinate, Dimension, LabelledArray
from retrodict.models.external.pest.case import format_name_sample
from retrodict.numerics.arrays import Flags, Floats
from retrodict.probability.block_noise import BlockNoise
from retrodict.probability.correlated import validate_covariance
from retrodict.probability.noise import GaussianNoise
from retrodict.project.pest.control import ControlFile
from retrodict.project.pest.covariances import read_covariance
from retrodict.project.pest.equations import parse_equation
from retrodict.project.pest.parameters import Parameters
from retrodict.project.pest.records import MISSING_CELLS, Records

UPPER_LIMIT_PREFIXES, LOWER_LIMIT_PREFIXES = ("l_", "less", ">@"), ("g_", "greater", "<@")
REGULARISATION_PREFIX = "regul"


class Datum(NamedTuple):
    """The `value` of the output `name`, with noise `sd`; both are NaN for a zero weight.

    `side` is -1 if the value is an upper limit, +1 if it is a lower limit, and otherwise 0.
    """

    name: str
    group: str
    value: float
    sd: float
    side: int


class CaseData(NamedTuple):
    """The `data` and their `noise`, and what the model must return for them.

    outputs: the observation or the equation of each datum.
    unweighted: the observations that have no datum.
    """

    data: LabelledArray
    noise: GaussianNoise
    outputs: list[str]
    equations: dict[str, dict[str, float]]
    unweighted: list[str]
    notes: list[str]


def build_data(control: ControlFile, parameters: Parameters, values: Floats) -> CaseData:
    """Return the data of `control`, whose fixed `parameters` have `values`.

    The observations come first in their order, then the upper limits of ranges, then equations.
    """
    records, notes = control.observations, list[str]()
    names = list(records.index_names("obsnme", "observation"))
    deviations = _parse_deviations(records)
    _reject_violation_flags(records)
    covariance = _read_noise_covariance(control, names, deviations, notes)
    observations = _list_observations(records, names, deviations, notes)
    equation_data, equations = _list_equations(control, parameters, values, notes)
    all_data = observations + equation_data
    outputs, groups, data_values, noise_sd, sides = map(list, zip(*all_data, strict=True))
    if np.isnan(noise_sd).all():
        raise records.lines[0].build_error("every observation has zero weight: there are no data.")
    _reject_group_covariances(control, {item.group for item in all_data if item.sd > 0})
    # The labels of a dimension must be distinct, and a range has two data.
    labels = names + [f"{item.name} (upper limit)" for item in observations[len(names) :]]
    axes = Axes(
        (Dimension(len(all_data), "obsnme", np.array([*labels, *equations], object)),),
        (Coordinate("obgnme", (0,), np.array(groups, object)),),
    )
    sd, censoring = np.array(noise_sd), np.array(sides) if any(sides) else None
    if covariance is None:
        noise = GaussianNoise(sd=sd, censoring=censoring)
    else:
        covariance.resize((len(all_data),) * 2)
        description = control.options.get_text("obscov")
        noise = BlockNoise(
            sd=sd, censoring=censoring, covariance=covariance, description=description
        )
    unweighted = [item.name for item in observations if np.isnan(item.sd)]
    data = LabelledArray(np.array(data_values), axes)
    return CaseData(data, noise, outputs, equations, unweighted, notes)


def list_forecasts(control: ControlFile) -> list[str]:
    """Return the observations that `forecasts` names, directly or in a file."""
    if not (option := control.options.get_option("forecasts")):
        return []
    known_names = dict.fromkeys(control.observations.list_words("obsnme"))
    names = option.value.lower().replace(",", " ").split()
    if option.value.lower() not in known_names and control.directory.find_file(option.value):
        names = control.directory.read_names(option.value, option.line)
    for name in names:
        if name not in known_names:
            raise option.line.build_error(
                f"{option.name} names {name!r:.210}, which is no observation and no file."
                + format_suggestion(name[:200], known_names)
            )
    return list(dict.fromkeys(names))


def _parse_deviations(records: Records) -> Floats:
    """Return each row's positive standard_deviation or else 1 / weight; NaN for a zero weight."""
    weights = records.parse_numbers("weight")
    records.reject_rows(
        weights < 0, lambda i: f"WEIGHT must not be negative, but is {weights[i]:g}."
    )
    given = records.parse_numbers("standard_deviation", np.nan)
    with np.errstate(divide="ignore", over="ignore"):
        inverses = 1 / weights
    return np.where(np.isinf(inverses), np.nan, np.where(given > 0, given, inverses))


def _select_side(group: str) -> int:
    """Return the `Datum.side` of the observations in `group`."""
    return group.startswith(LOWER_LIMIT_PREFIXES) - group.startswith(UPPER_LIMIT_PREFIXES)


def _list_observations(
    records: Records, names: list[str], deviations: Floats, notes: list[str]
) -> list[Datum]:
    """Return a datum for each of `records`, and then one for the upper limit of each range."""
    groups, weighted_mask = records.list_words("obgnme"), deviations > 0
    sides = np.array(list(map(_select_side, groups))) * weighted_mask
    lows, highs = (
        np.where(weighted_mask & (sides == 0), records.parse_numbers(heading, np.nan), np.nan)
        for heading in ("greater_than", "less_than")
    )
    records.reject_rows(
        lows >= highs,
        lambda i: f"greater_than, {lows[i]:g}, must be below less_than, {highs[i]:g}.",
    )
    limit_masks: list[Flags] = [~np.isnan(lows), ~np.isnan(highs)]
    values = np.select(
        [*limit_masks, weighted_mask],
        [lows, highs, records.parse_numbers("obsval", np.nan)],
        np.nan,
    )
    records.reject_rows(
        weighted_mask & np.isnan(values), lambda i: f"{names[i]!r} has a weight, but no OBSVAL."
    )
    sides = np.select(limit_masks, [1, -1], sides)
    data = list(map(Datum, names, groups, values.tolist(), deviations.tolist(), sides.tolist()))
    data += [data[i]._replace(value=highs[i], side=-1) for i in np.flatnonzero(lows < highs)]
    if limit_count := np.count_nonzero(sides):
        notes.append(f"Inequalities, which are used as censored data: {limit_count:,}.")
    weighted_groups = dict.fromkeys(item.group for item in data if item.sd > 0)
    if regularising := [g for g in weighted_groups if g.startswith(REGULARISATION_PREFIX)]:
        notes.append(
            f"The observations of {format_name_sample(regularising)} are used as data, with their "
            "weights as given. If they only restate the prior, give them zero weight."
        )
    return data


def _list_equations(
    control: ControlFile, parameters: Parameters, values: Floats, notes: list[str]
) -> tuple[list[Datum], dict[str, dict[str, float]]]:
    """Return the data and the factors of the weighted equations outside regularisation groups."""
    records, data, equations, omitted_groups = control.equations, [], {}, []
    observation_names = set(control.observations.list_words("obsnme"))
    for label, text, group, sd, line in zip(
        records.index_names("pilbl", "prior information"),
        records.get_cells("equation"),
        records.list_words("obgnme"),
        _parse_deviations(records).tolist(),
        records.lines,
        strict=True,
    ):
        if sd > 0 and group.startswith(REGULARISATION_PREFIX):
            omitted_groups.append(group)
        elif sd > 0 and (equation := parse_equation(text, line, parameters, values)).factors:
            if label in observation_names:
                raise line.build_error(f"an observation already has the name {label!r}.")
            equations[label] = equation.factors
            data.append(Datum(label, group, equation.value, sd, _select_side(group)))
    if omitted_groups:
        notes.append(
            f"Regularisation equations that are not used, as in PESTPP-IES: {len(omitted_groups):,}"
            f", in {format_name_sample(list(dict.fromkeys(omitted_groups)))}. They stand in for a "
            "prior, which would count twice. To use them, give their group a name without 'regul'."
        )
    if data:
        notes.append(
            f"Prior information equations that are used as data, on top of the prior: {len(data):,}"
            ". PESTPP-IES would ignore them. If they only restate the prior, give them zero weight."
        )
    return data, equations


def _read_noise_covariance(
    control: ControlFile, names: list[str], deviations: Floats, notes: list[str]
) -> Any:
    """Return the sparse covariance of `names` from any `obscov`, and update their `deviations`."""
    if not (option := control.options.get_option("obscov")):
        if (control.observations.parse_numbers("standard_deviation", 0) * deviations > 0).any():
            notes.append("The noise is the standard_deviation column where given, not 1/weight.")
        return None
    advice = f"Supply it, or remove {option.name} to take the noise from the weights."
    path = control.directory.require_file(option.value, option.line, advice)
    weighted = {names[index]: index for index in np.flatnonzero(deviations > 0).tolist()}
    covariance = read_covariance(path, option.value, control.directory, list(weighted))
    available = set(covariance.names)
    if not (covered := [name for name in weighted if name in available]):
        raise option.line.build_error(f"{option.value} has none of the weighted observations.")
    notes.append(f"The noise has the covariance in {option.value}, and not 1/weight.")
    if missing := [name for name in weighted if name not in available]:
        notes.append(
            f"{option.value} lacks {format_name_sample(missing)}, which therefore have zero "
            "weight, as in PESTPP-IES."
        )
    matrix, indices = covariance.select_entries(covered), np.array([weighted[n] for n in covered])
    validate_covariance(matrix, covered, option.value)
    deviations[:] = np.nan
    deviations[indices] = np.sqrt(matrix.diagonal())
    entries = matrix.tocoo()
    coordinates = indices[entries.row], indices[entries.col]
    return scipy.sparse.csr_array((entries.data, coordinates), (len(names),) * 2)


def _reject_violation_flags(records: Records) -> None:
    """Raise `InputError` if an observation asks to drop the realisations that violate it."""
    cells = records.list_words("drop_violations")
    records.reject_rows(
        np.array([cell not in (*MISSING_CELLS, "false", "0", "0.0") for cell in cells]),
        lambda _: (
            "drop_violations is not supported, and would change the answer. Remove the "
            "column, and give the inequality a large weight."
        ),
    )


def _reject_group_covariances(control: ControlFile, used_groups: set[str]) -> None:
    """Raise `InputError` if one of `used_groups` names a covariance file."""
    records = control.observation_groups
    for group, file_name, line in zip(
        records.list_words("obgnme"), records.get_cells("covfle"), records.lines, strict=True
    ):
        if group in used_groups and file_name:
            raise InputError(
                f"{line.location}: a group's covariance file (COVFLE, {file_name:.200}) is not "
                "supported, as in PEST++. Give the covariance of all observations as obscov."
            )
