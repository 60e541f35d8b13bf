"""The priors and the problem that concern one of several models."""

from collections.abc import Collection, Mapping

from retrodict.models.composite.routing import order_data_sets
from retrodict.probability.priors import Prior
from retrodict.probability.problem import Problem


def select_priors(priors: Mapping[str, Prior], names: Collection[str]) -> dict[str, Prior]:
    """Return the `priors` of the parameters `names` and of all their ancestors, in order."""
    selected_names, pending_names = set[str](), list(names)
    while pending_names:
        if (name := pending_names.pop()) not in selected_names:
            selected_names.add(name)
            pending_names += priors[name].parents
    return {name: prior for name, prior in priors.items() if name in selected_names}


def select_sub_problem(
    problem: Problem, key: str | tuple[str, ...], parameter_names: Collection[str]
) -> Problem:
    """Return the problem of only `problem.model[key]`, its data sets and its `parameter_names`."""
    assert isinstance(problem.model, Mapping)
    noise_by_name = {
        name: problem.noise[name] if isinstance(problem.noise, Mapping) else problem.noise
        for name in ([key] if isinstance(key, str) else key)
    }
    noise_arguments = {name for noise in noise_by_name.values() for name in noise.argument_names}
    prior = select_priors(problem.prior, {*parameter_names, *noise_arguments} & {*problem.prior})
    model, schema = problem.model[key], problem.schema
    if isinstance(key, str):
        assert schema.parts is not None
        return Problem(
            model, prior, problem.data[key], noise_by_name[key], _schema=schema.parts[key]
        )
    data = {name: problem.data[name] for name in order_data_sets(model, key)}
    return Problem(model, prior, data, noise_by_name, _schema=schema)
