"""`rd.approximate_posterior`, which returns the best answer within a number of runs."""

from os import PathLike

from retrodict.errors import InputError, require_choice
from retrodict.evaluation.executors.cluster import Workers
from retrodict.inference.approximation.stage import METHODS
from retrodict.inference.pipeline import run_approximation
from retrodict.inference.settings import Settings
from retrodict.probability.problem import Problem, require_problem
from retrodict.results.result import Result


def approximate_posterior(
    problem: Problem,
    *,
    max_solves: int | None = None,
    seed: int | None = None,
    ess: int = 1000,
    method: str = "auto",
    out: str | PathLike[str] | None = None,
    workers: Workers = 1,
    max_seconds: float | None = None,
    progress: bool | None = None,
) -> Result:
    """Return the best posterior within `max_solves` runs of the model, with its likely error.

    It needs no derivatives. The result is never trusted, and `summary["approximation"]` says how
    far it may be from the posterior.

    max_solves: the budget, at least 20; by default 1,000. At most 5,000 runs are made.
    ess: the run ends early once its error is about that of so many independent draws.
    method: "auto", or "ensemble" for an ensemble smoother, whose draws are runs of the model.
    out: a directory for the result files and a checkpoint. The same call resumes from it, and one
        with a larger budget adds to its runs, as does `invert`.
    seed, workers, max_seconds, progress: as for `invert`.

    Raises `NotConverged` only if `max_seconds` ends the first batch of runs.
    """
    require_problem(problem)
    if not isinstance(method, str):
        raise InputError(f"method must be a name, not {method!r:.80}.")
    require_choice("method", method, METHODS)
    settings = Settings(seed, ess, out, workers, None, max_solves, max_seconds, progress)
    return run_approximation(problem, method, settings)
