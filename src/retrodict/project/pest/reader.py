"""A PEST control file to a `Problem`."""

from pathlib import Path

import numpy as np

from retrodict.models.external.pest.model import ParameterTable, PestModel
from retrodict.probability.problem import Problem
from retrodict.project.pest.control import read_control_file
from retrodict.project.pest.observations import build_data, list_forecasts
from retrodict.project.pest.parameters import parse_parameters
from retrodict.project.pest.priors import build_prior
from retrodict.project.pest.records import MISSING_CELLS, Records

MAX_TIMEOUT_MINUTES = 1e7  # PEST++'s default, 1e30, means no limit


def read_pest_problem(path: Path, failures: Path | None) -> Problem:
    """Return the problem of the control file `path`. Failed runs are kept in `failures`."""
    control = read_control_file(path)
    options, records = control.options, control.parameters
    _reject_cycles(records)
    _reject_cycles(control.observations)
    parameters = parse_parameters(control)
    prior = build_prior(control, parameters)
    data = build_data(control, parameters, prior.values)
    forecasts = list_forecasts(control)
    names = parameters.names
    arguments = {_format_argument_name(name): name for name in prior.priors}
    tied = np.flatnonzero(parameters.parents >= 0).tolist()
    table = ParameterTable(
        names,
        prior.values,
        records.parse_numbers("scale", 1.0),
        records.parse_numbers("offset", 0.0),
        parameters.log_mask,
        {names[index]: names[parameters.parents[index]] for index in tied},
        arguments,
    )
    minutes = options.get_positive_number("overdue_giveup_minutes") or np.inf
    model = PestModel(
        control.directory.path,
        commands=control.commands,
        templates=control.templates,
        instructions=control.instructions,
        parameters=table,
        outputs=data.outputs,
        equations=data.equations,
        forecasts=forecasts,
        unweighted=data.unweighted,
        has_point=control.has_point,
        force_decimal=options.get_flag("tpl_force_decimal"),
        fill_zeros=options.get_flag("fill_tpl_zeros"),
        delimiters=options.get_text("additional_ins_delimiters"),
        allows_unused=not options.get_flag("check_tplins", True),
        excluded=control.directory.used_paths,
        timeout=60 * minutes if minutes < MAX_TIMEOUT_MINUTES else None,
        failures=failures,
    )
    return Problem(
        model,
        {argument: prior.priors[name] for argument, name in arguments.items()},
        data.data,
        data.noise,
        notes=(*prior.notes, *data.notes, *control.notes, *model.notes),
    )


def _format_argument_name(name: str) -> str:
    """Return the PEST `name`, changed only if a result file cannot have a variable so named."""
    if "/" not in name and name not in ("chain", "draw", "."):
        return name
    # A PEST name is in lower case, so an upper-case replacement cannot equal another one.
    return name.replace("/", "_PER_") if "/" in name else f"PEST_{name}"


def _reject_cycles(records: Records) -> None:
    """Raise `InputError` if the column `cycle` of PESTPP-DA has several cycles."""
    cycles = np.array(records.list_words("cycle"), object)
    cycle_mask = np.array([cycle not in (*MISSING_CELLS, "-1", "-1.0") for cycle in cycles])
    if cycle_mask.any():
        records.reject_rows(
            cycle_mask & (cycles != cycles[cycle_mask][0]),
            lambda _: (
                "the column 'cycle' is not supported, and would change the answer. "
                "Give a model that runs the whole period, and remove the column."
            ),
        )
