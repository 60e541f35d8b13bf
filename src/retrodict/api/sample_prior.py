"""`rd.sample_prior`: the prior predictive check."""

from retrodict.errors import InputError
from retrodict.evaluation.executors.cluster import Workers
from retrodict.inference.prior_predictive import sample_prior_predictive
from retrodict.inference.settings import Settings, open_context
from retrodict.numerics.arrays import validate_integer
from retrodict.probability.problem import Problem, require_problem
from retrodict.results.prior_sample import PriorSample

MAX_ELEMENTS = 2**27  # draws times the sum of the unknowns and twice the data


def sample_prior(
    problem: Problem,
    draw_count: int = 200,
    *,
    seed: int | None = None,
    workers: Workers = 1,
    progress: bool | None = None,
) -> PriorSample:
    """Return prior draws with their predictions and simulated data, and where the data lie.

    Print the result for its verdict on whether the model can reach the data at all.

    draw_count: the number of draws, each of which takes one solve. A failed solve is counted.
    seed: the same seed gives the same draws, with any number of workers.
    workers, progress: as for `invert`.
    """
    require_problem(problem)
    draw_count = validate_integer(draw_count, "draw_count")
    dim, data_size = problem.joint.dim, problem.schema.data.size
    if draw_count > (max_count := MAX_ELEMENTS // (dim + 2 * data_size)):
        raise InputError(
            f"draw_count is {draw_count:,}, and with {dim:,} unknowns and {data_size:,} data the "
            f"limit is {max_count:,}."
        )
    settings = Settings(seed=seed, ess=1, workers=workers, progress=progress)
    with open_context(problem, settings) as context:
        return sample_prior_predictive(context, draw_count)
