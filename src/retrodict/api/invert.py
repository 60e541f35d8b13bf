"""`rd.invert`, which samples a posterior and returns the validated result."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from retrodict.errors import NotConverged
from retrodict.evaluation.executors.cluster import Workers
from retrodict.inference.method import MethodArgument, parse_method
from retrodict.inference.pipeline import run_approximation, run_inversion
from retrodict.inference.settings import Settings
from retrodict.models.base import Model
from retrodict.models.composite.routing import ModelSource
from retrodict.probability.problem import Problem, require_problem
from retrodict.results.result import Result


def invert(
    problem: Problem,
    *,
    seed: int | None = None,
    ess: int = 400,
    method: MethodArgument = "auto",
    reduced: ModelSource | bool = True,
    out: str | PathLike[str] | None = None,
    workers: Workers = 1,
    start: Mapping[str, Any] | None = None,
    max_solves: int | None = None,
    max_seconds: float | None = None,
    progress: bool | None = None,
) -> Result:
    """Sample the posterior until every parameter has `ess` effective draws, and check the answer.

    seed: the same seed gives the same draws, with any number of workers and across a resume.
    method: "auto" takes the cheapest trusted route. Or a route: "exact", "reduced", "emulator",
        "joint", "delayed-acceptance", "importance", or an `rd.Joint`. Or a sampler. Few unknowns:
        "independence", "adaptive-metropolis", "uniform-box", "stretched-gaussian", "nuts", "smc",
        `rd.UniformBox` or `rd.StretchedGaussian`. For any number: "split-hmc", "pcn",
        "random-walk", "mala", "adaptive-mala", "hessian-langevin", "dili", "li-prior",
        "li-langevin", "mgli-prior", "mgli-langevin", "subspace", "subspace-averaged", or an
        `rd.InSubspace`. Or "ensemble", an ensemble smoother, whose answer is never trusted.
    reduced: True builds a reduced model or an emulator if that is faster; False never does; a model
        is tried first as the approximation. Each is checked against the full model. With a field,
        any but a `JointModel` only supplies the sampler's gradients, and the answer is exact.
        For a dictionary of models, a dictionary gives the approximations of some of them.
    out: a directory for the result files and a checkpoint. The same call resumes from it.
    workers: a number of processes or a `distributed.Client`, for solves, Hessians and slow chains.
    start: {name: value}, one more point from which to search for modes.
    max_solves, max_seconds: the budget, in full solves and in the time of this call.
    progress: whether to write to standard error. By default, if that is a terminal.

    Raises `NotConverged`, which holds the partial result, if the answer cannot be trusted. For a
    slow model, that result is an approximation with forecasts.
    """
    require_problem(problem)
    if any(model.get_full_model() is not model for model in problem.models):
        reduced = problem.model if reduced is True else reduced
        problem = replace(problem, model=_get_full_models(problem.model))
    if isinstance(reduced, Model | Mapping):
        reduced = problem.bind_surrogate(reduced)
    settings = Settings(seed, ess, out, workers, start, max_solves, max_seconds, progress)
    if isinstance(method, str) and method == "ensemble":
        result = run_approximation(problem, method, settings)
        raise NotConverged(f"The answer is not trusted: {result.summary['reason']}.", result)
    return run_inversion(
        problem, parse_method(problem, method, reduced, settings.policy.planning), settings
    )


def _get_full_models(source: ModelSource) -> ModelSource:
    """Return `source` with each reduced model replaced by its full one, where that is known."""
    if isinstance(source, Mapping):
        return {key: model.get_full_model() for key, model in source.items()}
    return source.get_full_model()
