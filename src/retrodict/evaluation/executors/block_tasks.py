"""Tasks on stored snapshots, sent to workers without the model that they already hold."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from retrodict.evaluation.executors.pool import Pool
from retrodict.evaluation.solver import Solver
from retrodict.numerics.threads import use_single_thread
from retrodict.storage.serialisation import deserialise_value, serialise_value


def _name_model_objects(solver: Solver) -> dict[str, Any]:
    """Return the components of a residual model, under names that are equal in every process."""
    model: Any = solver.model
    equations, form = model.get_equations(solver.layout), model.form
    objects = [model, equations, *equations.physics, form.linear, form.outputs, model.mass]
    for term in form.terms:
        objects += [term, *term.state, *term.transposed_test]
    return {str(i): value for i, value in enumerate([*objects, *model.blocks.values()])}


def _unpack_and_call(packed: bytes, solver: Solver, item: Any) -> Any:
    """Unpack a function on a worker, using the worker's own model, and apply it to `item`."""
    return _call_single_threaded(
        deserialise_value(packed, _name_model_objects(solver)), solver, item
    )


def _call_single_threaded(function: Callable[[Any], Any], _: Solver, item: Any) -> Any:
    """Return `function(item)`, computed with one BLAS thread."""
    with use_single_thread():
        return function(item)


def map_blocks(
    pool: Pool,
    solver: Solver,
    check_progress: Callable[[], None],
    function: Callable[[Any], Any],
    items: Iterable[Any],
) -> list[Any]:
    """Return `function(item)` for each of `items` in order, computed by `pool`.

    `check_progress` is called after each result, and may raise to stop the work.
    """
    task = partial(_call_single_threaded, function)
    if not pool.is_in_process:
        task = partial(_unpack_and_call, serialise_value(function, _name_model_objects(solver)))
    results = {}
    for i, result in pool.apply_function(task, items):
        results[i] = result
        check_progress()
    return [results[i] for i in range(len(results))]
