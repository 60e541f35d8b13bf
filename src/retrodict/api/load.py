"""`rd.load`, which reads a saved result or reduced model."""

import zipfile
from collections.abc import Callable, Sequence
from importlib import import_module
from os import PathLike
from typing import Any

from retrodict.errors import InputError
from retrodict.models.base import Capability
from retrodict.models.composite.joined import list_models
from retrodict.probability.problem import Problem
from retrodict.results.names import POSTERIOR_FILE, PRIOR_FILE, RESULT_FILES
from retrodict.results.prior_sample import PRIOR_KIND, PriorSample
from retrodict.results.result import Result
from retrodict.results.tree import read_tree
from retrodict.storage.files import validate_path


def load(
    path: str | PathLike[str],
    *,
    physics: Callable[..., Any] | Sequence[Callable[..., Any]] | Problem = (),
) -> Any:
    """Return a saved `Result` or `PriorSample`, or a `ReducedModel`.

    `path` is a file, or a directory of results. If that holds both, the `Result` is returned.

    A file holds no code. Unless a model is built in, pass its pointwise functions as `physics`.
    They must give the values that they gave when it was saved. For a model that joins several data
    sets, or has the parameters of an `rd.Likelihood`, pass the `Problem` instead.
    """
    path = validate_path(path, "path")
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir() and (path / PRIOR_FILE).exists() and not (path / POSTERIOR_FILE).exists():
        path /= PRIOR_FILE
    if path.is_dir() or (path.name in RESULT_FILES and not zipfile.is_zipfile(path)):
        return Result.read_file((path if path.is_dir() else path.parent) / POSTERIOR_FILE)
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            groups, summary = read_tree(path)
            return (PriorSample if summary.get("kind") == PRIOR_KIND else Result)(groups, summary)
    from retrodict.reduction import loading

    functions = [physics] if callable(physics) else physics
    if isinstance(physics, Problem):
        functions = _list_functions(physics.forward_model)
    if not isinstance(functions, Sequence) or not all(map(callable, functions)):
        raise InputError(f"physics must be a function or a list of them, not {physics!r:.80}.")
    # The examples are built on this layer, so they are looked up by name, and only here.
    return loading.load_model(path, functions, import_module("retrodict.examples").PHYSICS)


def _list_functions(model: Any) -> list[Callable[..., Any]]:
    """Return the functions that the file of a model reduced from `model` needs."""
    if Capability.EQUATION_PARTS in model.capabilities:
        equations = [m for m in list_models(model.parts) if m.has_equations]
        return [function for m in equations for function in _list_functions(m)]
    if not model.has_equations:
        return [model.fn] if Capability.OUTPUT_SELECTION in model.capabilities else []
    return [*(term.fn for term in model.all_terms), *filter(None, [model.form.observe])]
