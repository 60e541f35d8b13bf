"""The default method: each batch is drawn from the posterior under a regression on all runs."""

from copy import copy

import numpy as np

from retrodict.inference.approximation.base import Estimate
from retrodict.inference.approximation.emulated_posterior import EmulatedPosterior
from retrodict.inference.approximation.ensembles import sample_ensemble, transport_members
from retrodict.inference.approximation.runs import (
    MIN_SUCCESSES,
    BatchRunner,
    RunSet,
    create_generator,
    plan_batch_size,
)
from retrodict.inference.context import InversionContext
from retrodict.numerics.arrays import Floats
from retrodict.reduction.regression.features import sample_rows
from retrodict.reduction.regression.fit import RegressionState

METHOD_NAME = "emulated-ensemble"
MIN_MEMBERS = 100  # below it, new draws of the regression are better than the batch's own runs
MAX_DRAW_ELEMENTS, MIN_DRAWS = 2**25, 100
MAX_REFERENCE_ELEMENTS, MIN_REFERENCE_DRAWS, MAX_REFERENCE_DRAWS = 2**24, 100, 2000
# The regression does not know where the model fails. Beyond this fraction of a batch, it neither
# calibrates the members nor, among more unknowns than these, replaces them.
MAX_IGNORED_FAILURE_FRACTION, MAX_LOCATED_DIM, MIN_SURVIVORS = 0.05, 4, 20
MAX_INITIAL_FAILURES = 25
MIN_PARTIAL_FRACTION = 0.5  # of the previous batch, for a batch that is cut short to be used
SINGLE_BATCH_OBSTACLE = "no runs were made at its draws"


def count_draws(context: InversionContext) -> int:
    """Return the number of new draws in an answer: `context.ess`, as far as memory allows."""
    return max(MIN_DRAWS, min(context.ess, MAX_DRAW_ELEMENTS // context.prior.dim))


def count_reference_draws(dim: int) -> int:
    """Return the number of draws against which an ensemble in `dim` unknowns is compared."""
    return int(np.clip(MAX_REFERENCE_ELEMENTS // dim, MIN_REFERENCE_DRAWS, MAX_REFERENCE_DRAWS))


def fit_without_history(
    context: InversionContext, runs: RunSet, rng: np.random.Generator
) -> EmulatedPosterior:
    """Return the emulated posterior of `runs`. A first fit finds the informed directions."""
    first = EmulatedPosterior(context.full, runs, RegressionState.from_prior(runs.root), rng)
    return EmulatedPosterior(context.full, runs, first.next_state, rng)


class EmulatedEnsemble:
    """An `ApproximationMethod` that spends `budget` runs in batches of growing size."""

    def __init__(self, context: InversionContext, budget: int) -> None:
        self._context, self._runner = context, BatchRunner(context, METHOD_NAME, budget)
        self._runs = self._runner.runs  # as `_emulated` knows them
        self._emulated: EmulatedPosterior | None = None
        self._proposal: EmulatedPosterior | None = None  # from which the last batch was drawn

    def _design_points(self, rng: np.random.Generator) -> Floats:
        """Return the points of the next batch, shape (count, dim)."""
        runner, dim = self._runner, self._context.prior.dim
        count = plan_batch_size(runner.runs.attempt_count, runner.budget, dim)
        if self._emulated is None:
            return sample_rows(count, dim, rng)
        return self._emulated.complete_points(self._emulated.sample_coordinates(count, rng), rng)

    def advance_batch(self) -> bool:
        runner, runs, context = self._runner, self._runner.runs, self._context
        is_whole = runner.run_batch(self._design_points)
        has_more = is_whole and runner.remaining_count > 0
        if self._emulated is None:
            has_prospect = len(runs.z) or runs.attempt_count < MAX_INITIAL_FAILURES
            if len(runs.z) < MIN_SUCCESSES and has_prospect and has_more:
                return True
            runner.require_usable_runs()
        elif not is_whole and len(runs.batches[-1]) < MIN_PARTIAL_FRACTION * len(runs.batches[-2]):
            return False
        context.recorder.start_stage("Building the emulator")
        previous, rng = self._emulated, create_generator(context.seed, len(runs.batches), "fit")
        state = previous.next_state if previous else RegressionState.from_prior(runs.root)
        emulated = EmulatedPosterior(context.full, runs, state, rng)
        self._emulated, self._proposal, self._runs = emulated, previous, copy(runs)
        return has_more

    @property
    def _has_failures(self) -> bool:
        """Whether so much of the last batch failed that it may cut the posterior."""
        return self._runs.failure_fraction > MAX_IGNORED_FAILURE_FRACTION

    @property
    def may_be_accurate(self) -> bool:
        is_repeated = self._proposal is not None and not self._runner.has_stored_batch()
        is_accurate = self._emulated is not None and self._emulated.is_accurate
        return is_repeated and is_accurate and not self._has_failures

    def build_estimate(self) -> Estimate | None:
        if (emulated := self._emulated) is None:
            return None
        runs, context = self._runs, self._context
        rng = create_generator(context.seed, len(runs.batches), "answer")
        member_count = len(runs.batches[-1])
        needs_members = not emulated.is_accurate and member_count >= MIN_MEMBERS
        if self._has_failures and context.prior.dim > MAX_LOCATED_DIM:
            needs_members = member_count >= MIN_SURVIVORS
        if self._proposal is None or not needs_members:
            ensemble = sample_ensemble(emulated, runs, count_draws(context), rng)
            obstacle = SINGLE_BATCH_OBSTACLE if self._proposal is None else ""
            return Estimate(METHOD_NAME, runs, ensemble, emulated, obstacle=obstacle)
        ensemble = transport_members(self._proposal, emulated, runs, rng)
        reference = sample_ensemble(emulated, runs, count_reference_draws(context.prior.dim), rng)
        is_calibrated = len(reference.z) > member_count and not self._has_failures
        return Estimate(METHOD_NAME, runs, ensemble, emulated, reference, is_calibrated)
