"""The `experiments` argument of `pde`: the arguments of each experiment, and their joint model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.fem.arguments import as_list, list_argument_names
from retrodict.fem.wells import PointSource
from retrodict.models.pde.experiments.model import ExperimentModel, SteadyExperiments
from retrodict.models.pde.experiments.pool import ExperimentPool
from retrodict.models.pde.experiments.transient import TransientExperiments

MAX_EXPERIMENTS = 1000
# The arguments that define the state, the time steps and the solver, and so cannot differ.
COMMON_ARGUMENTS = ("mesh", "unknowns", "order", "time", "solver", "experiments")
NAMED_INPUTS = ("fields", "constants", "bounds")  # whose keys some function must take
BOUNDARY_ALTERNATIVES = {"fixed": "inflow", "inflow": "fixed"}

Arguments = dict[str, Any]


def name_experiments(argument: Any) -> dict[Any, Any]:
    """Return the `argument` `experiments` as a dictionary by name, or by index for a list."""
    experiments = dict(enumerate(argument)) if isinstance(argument, list | tuple) else argument
    if not isinstance(experiments, Mapping) or not experiments:
        raise InputError(
            "experiments must be a list of at least one dictionary of arguments, or a dictionary "
            f"of them by name, not {argument!r:.80}."
        )
    if len(experiments) > MAX_EXPERIMENTS:
        raise InputError(
            f"There are {len(experiments):,} experiments, and the limit is {MAX_EXPERIMENTS:,}."
        )
    if len(set(map(str, experiments))) < len(experiments):
        raise InputError(
            f"The names of experiments must differ as text: {list(experiments)!r:.80}."
        )
    return dict(experiments)


def list_experiments(arguments: Mapping[str, Any]) -> dict[Any, Arguments]:
    """Return by name the complete arguments of each experiment, from the `arguments` of `pde`."""
    experiments = name_experiments(arguments["experiments"])
    shared = {**arguments, "experiments": None}
    merged = {
        name: _merge_arguments(shared, overrides, name) for name, overrides in experiments.items()
    }
    _remove_unused_inputs(list(merged.values()))
    return merged


def _merge_arguments(shared: Arguments, overrides: Any, name: Any) -> Arguments:
    """Return the `shared` arguments, updated by the `overrides` of the experiment `name`."""
    if not isinstance(overrides, Mapping):
        raise InputError(
            f"experiments[{name!r}] must be a dictionary of arguments of rd.fem.pde, such as "
            f"{{'points': ..., 'sensors': ...}}, not {overrides!r:.80}."
        )
    accepted_names = [key for key in shared if key not in COMMON_ARGUMENTS]
    merged = dict(shared)
    for key, value in overrides.items():
        if key in COMMON_ARGUMENTS:
            raise InputError(
                f"experiments[{name!r}] has {key!r}, which all experiments share. Pass it to "
                "rd.fem.pde itself."
            )
        if key not in accepted_names:
            raise InputError(
                f"experiments[{name!r}] has the key {key!r}, but may have only "
                f"{format_names(accepted_names)}.{format_suggestion(str(key), accepted_names)}"
            )
        if alternative := BOUNDARY_ALTERNATIVES.get(key):
            merged[alternative] = _remove_entries(shared[alternative], value)
    for key, value in overrides.items():
        merged[key] = _merge_values(merged[key], value)
    merged["points"], merged["outflows"] = merged["points"] or (), merged["outflows"] or ()
    return merged


def _merge_values(shared: Any, overrides: Any) -> Any:
    """Return `overrides`; or for a dictionary, `shared` updated by it. None removes an entry."""
    if not isinstance(overrides, Mapping):
        return overrides
    merged = dict(shared) if isinstance(shared, Mapping) else {}
    for key, value in overrides.items():
        merged[key] = _merge_values(merged.get(key), value)
    return {key: value for key, value in merged.items() if value is not None}


def _remove_entries(shared: Any, overrides: Any) -> Any:
    """Return the nested dictionary `shared` without the entries that `overrides` sets."""
    if not (isinstance(shared, Mapping) and isinstance(overrides, Mapping)):
        return shared
    return {
        key: _remove_entries(value, overrides.get(key))
        for key, value in shared.items()
        if isinstance(value, Mapping) or overrides.get(key) is None
    }


def _iter_functions(value: Any) -> Iterator[Callable[..., Any]]:
    """Yield the pointwise functions in an argument `value`, at any depth."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_functions(item)
    elif callable(function := value.rate if isinstance(value, PointSource) else value):
        yield function


def _remove_unused_inputs(experiments: list[Arguments]) -> None:
    """Remove from each experiment the `NAMED_INPUTS` that only other experiments take."""
    ignored_keys = (*COMMON_ARGUMENTS, *NAMED_INPUTS, "sensors", "observe", "times", "points")
    used_names = []
    for arguments in experiments:
        values = [value for key, value in arguments.items() if key not in ignored_keys]
        functions = _iter_functions([values, as_list(arguments["points"])])
        used_names.append({name for fn in functions for name in list_argument_names(fn)})
    all_names = set().union(*used_names)
    for arguments, names in zip(experiments, used_names, strict=True):
        for key in NAMED_INPUTS:
            if isinstance(inputs := arguments[key], Mapping):
                arguments[key] = {k: v for k, v in inputs.items() if k not in all_names - names}


def map_experiments(
    function: Callable[[Arguments], Any], experiments: Mapping[Any, Arguments]
) -> dict[Any, Any]:
    """Return `function` of each experiment's arguments. An `InputError` names the experiment."""
    results = {}
    for name, arguments in experiments.items():
        try:
            results[name] = function(arguments)
        except InputError as error:
            raise InputError(f"In experiments[{name!r}]: {error}") from None
    return results


def combine_experiments(
    build_member: Callable[[Arguments], Any], experiments: Mapping[Any, Arguments]
) -> ExperimentModel:
    """Return the model of all `experiments`, each of which `build_member` builds."""
    pool = ExperimentPool()
    members = map_experiments(
        lambda arguments: pool.intern_model(build_member(arguments)), experiments
    )
    is_transient = next(iter(members.values())).is_transient
    return TransientExperiments(members) if is_transient else SteadyExperiments(members)
