"""Composition of a problem's prior and likelihood with a model, into a `Posterior`."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from retrodict.evaluation.executors.cluster import Cluster
from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.solver import Solver
from retrodict.models.base import Capability, Model
from retrodict.probability.problem import Problem
from retrodict.storage.store import ArrayStore


@dataclass(frozen=True)
class PosteriorFactory:
    """Builds posteriors that solve on `workers`, and are released when `exit_stack` closes."""

    workers: int | Cluster
    exit_stack: ExitStack

    def build_posterior(
        self, problem: Problem, model: Model, store: ArrayStore | None = None, **options: Any
    ) -> Posterior:
        """Return the posterior of `problem` under `model`. `options` go to its `ModelEvaluator`.

        With a `store`, the model's states are kept on disk.
        """
        prior, likelihood = problem.joint, problem.likelihood
        solver = Solver(
            model,
            prior.layout,
            problem.schema.data.shape,
            problem.schema,
            likelihood.compute_misfit_gradient,
            likelihood.whiten_transposed,
            likelihood.is_quadratic and likelihood.has_linear_residuals,
            store,
        )
        workers = 1 if Capability.BATCHED in model.capabilities else self.workers
        evaluator = ModelEvaluator(
            solver,
            prior.invert_transform,
            workers=workers,
            min_outputs=likelihood.min_outputs,
            **options,
        )
        self.exit_stack.callback(evaluator.close)
        return Posterior(problem, evaluator)
