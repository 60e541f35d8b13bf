"""Evaluation of posteriors and misfits, without an inversion."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from problems import make_problem

import retrodict as rd
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.posteriors import PosteriorFactory
from retrodict.inference.settings import Settings, open_context
from retrodict.numerics.backend import use_double_precision
from retrodict.probability.problem import Problem


@contextmanager
def open_posterior(problem: Problem) -> Iterator[Posterior]:
    """Yield the posterior of `problem` in double precision, with no workers or checkpoint."""
    with use_double_precision(), ExitStack() as exit_stack:
        yield PosteriorFactory(1, exit_stack).build_posterior(problem, problem.model)


def compute_misfits(model, *points):
    """Return the misfits of `model` at `points`, and the messages of the failed solves."""
    with open_context(make_problem(model, {"x": rd.Normal(0, 1)}, [0], 1), Settings(seed=0)) as run:
        misfits = run.full.compute_misfit(np.array(points, float)[:, None])
        return misfits.tolist(), [failure.failure.message for failure in run.counter.failures]
