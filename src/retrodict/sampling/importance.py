"""Draws from an approximation, reweighted by the full model and resampled."""

from dataclasses import dataclass

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Ints
from retrodict.sampling.chains import Block, Chains, State
from retrodict.sampling.diagnostics import Diagnostics, estimate_pareto_k
from retrodict.sampling.driver import MIN_INITIAL_STEPS, DrawSource, Goal, Trace, run_to_convergence
from retrodict.sampling.weights import (
    compute_kish_ess,
    compute_max_pareto_k,
    compute_resampled_diagnostics,
    resample_indices,
)
from retrodict.storage import scratch as disk

MAX_DRAWS_PER_ESS, MAX_UNRELIABLE_DRAWS_PER_ESS = 100, 8
# Of the draws, in one extension. One large weight lowers the ESS most while the draws are few, so
# a long run needs less than its ESS suggests.
MAX_GROWTH, MAX_LATE_GROWTH, LATE_DRAWS_PER_ESS = 4, 1.3, 10
BLOCK_STEPS = 16  # between checks of the budget


def append_resampled(draws: Block, indices: Ints, trace: Trace) -> None:
    """Append the steps `indices` of each chain of `draws` to `trace`, in blocks to limit memory."""
    chains = np.arange(len(indices))[:, None]
    block_steps = max(1, disk.MAX_CHUNK_ELEMENTS // draws.z[:, 0].size)
    for start in range(0, indices.shape[1], block_steps):
        trace.append_block(
            Block(*(array[chains, indices[:, start : start + block_steps]] for array in draws))
        )
        disk.release_pages(draws.z)


@dataclass
class _ImportanceSource(DrawSource):
    """Accumulates weighted draws, and resamples all. The fields are `sample_importance`'s."""

    full: Posterior
    inner: Chains
    state: State
    stride: int
    goal: Goal
    rng: np.random.Generator
    scratch: disk.ScratchAllocator

    def __post_init__(self) -> None:
        self._weighted = Trace("weighted", scratch=self.scratch)
        self._log_weights = np.empty((len(self.state.z), 0))
        self._weight_ess, self._pareto_k = 0.0, np.inf

    def _append_weighted(self, steps: int) -> None:
        """Append `steps` draws of each chain, and their log weights."""
        stride = self.stride
        self.state, block = self.inner.advance_chains(self.state, steps * stride, self.rng)
        block = Block(*(array[:, stride - 1 :: stride] for array in block))
        misfit = self.full.compute_misfit(block.z.reshape(-1, self.full.dim)).reshape(-1, steps)
        self._log_weights = np.hstack([self._log_weights, block.misfit - misfit])
        self._weighted.append_block(block._replace(misfit=misfit))

    def _describe_weights(self) -> str:
        """Return the weights' ESS and Pareto k, for an error message."""
        return (
            f"their effective sample size is {self._weight_ess:,.0f} of "
            f"{self._log_weights.size:,} draws, and Pareto k is {self._pareto_k:.2f}"
        )

    def extend_trace(self, steps: int) -> Trace:
        while (count := min(BLOCK_STEPS, steps - self._weighted.steps)) > 0:
            self._append_weighted(count)
        log_weights = self._log_weights
        self._weight_ess = sum(map(compute_kish_ess, log_weights))
        has_finite_weights = np.isfinite(log_weights).any(axis=1).all()
        self._pareto_k = estimate_pareto_k(log_weights.ravel()) if has_finite_weights else np.inf
        min_ess = self.goal.limits.min_weight_efficiency * log_weights.size
        if not has_finite_weights or self._weight_ess < min_ess:
            raise InferenceFailure(
                f"the importance weights have collapsed: {self._describe_weights()}"
            )
        trace = Trace(
            "reweighting", pareto_k=self._pareto_k, stride=self.stride, scratch=self.scratch
        )
        indices = np.array([resample_indices(row, steps, self.rng) for row in log_weights])
        append_resampled(self._weighted.draws, indices, trace)
        return trace

    def diagnose_trace(self, trace: Trace) -> Diagnostics:
        return compute_resampled_diagnostics(
            trace.get_monitored_values(self.full.prior), self._weight_ess
        )

    def is_reliable(self, trace: Trace) -> bool:
        return self._pareto_k < compute_max_pareto_k(self._log_weights.size)

    def plan_extension(self, trace: Trace, diagnostics: Diagnostics) -> int:
        ess = self.goal.ess
        draws_per_ess = self._log_weights.size / max(ess, 400)
        limit = MAX_DRAWS_PER_ESS if self.is_reliable(trace) else MAX_UNRELIABLE_DRAWS_PER_ESS
        if draws_per_ess > limit:
            raise InferenceFailure(
                f"the importance weights cannot be relied on: {self._describe_weights()}"
            )
        max_growth = MAX_LATE_GROWTH if draws_per_ess > LATE_DRAWS_PER_ESS else MAX_GROWTH
        growth = np.clip(1.1 * ess / max(diagnostics.min_ess, 1), 1.25, max_growth)
        return int(trace.steps * growth)


def sample_importance(
    full: Posterior,
    inner: Chains,
    state: State,
    stride: int,
    goal: Goal,
    rng: np.random.Generator,
    scratch: disk.ScratchAllocator,
) -> Trace:
    """Return a trace of every `stride`-th draw of `inner`, weighted by `full` and resampled.

    Each chain is resampled independently. Copies of a draw are adjacent, so the chains' ESS
    accounts for them. The ESS is also capped at that of the weights.
    """
    source = _ImportanceSource(full, inner, state, stride, goal, rng, scratch)
    steps = max(MIN_INITIAL_STEPS, int(1.3 * goal.ess / len(state.z)))
    return run_to_convergence(source, steps, goal)
