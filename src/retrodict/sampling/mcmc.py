"""Markov chains as a `DrawSource`."""

from dataclasses import dataclass, replace

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.probability.joint_prior import JointPrior
from retrodict.sampling.chains import Chains, State
from retrodict.sampling.diagnostics import Diagnostics, compute_diagnostics, estimate_sd_errors
from retrodict.sampling.driver import MIN_INITIAL_STEPS, DrawSource, Goal, Trace, run_to_convergence

MAX_EXTENSION = 4  # of the chains' length at convergence, for precise standard deviations
# Larger traces are thinned, if their autocorrelation makes that lossless.
MAX_UNTHINNED_ELEMENTS = 2**22


class Diverged(InferenceFailure):
    """Trajectories diverged, so the step is too long for part of the posterior."""


class Stalled(InferenceFailure):
    """The chains are not converging with more steps."""

    def __init__(self, reason: str, trace: Trace, state: State) -> None:
        super().__init__(reason)
        self.trace, self.state = trace, state


@dataclass
class _ChainSource(DrawSource):
    """Appends the draws of `chains` to `trace`. The fields are those of `sample_chains`."""

    chains: Chains
    state: State
    prior: JointPrior
    goal: Goal
    rng: np.random.Generator
    trace: Trace
    max_divergent_fraction: float
    expected_tau: float
    _divergent_count: int = 0
    _expected_steps: int = 0
    _max_steps: int = 0

    def extend_trace(self, steps: int) -> Trace:
        chains, trace = self.chains, self.trace
        while trace.steps < steps:
            count = chains.block_steps
            count = min(count, steps - trace.steps) if count > 64 else count
            self.state, block = chains.advance_chains(self.state, count, self.rng)
            trace.append_block(block)
            self.goal.report_trace(trace, max(steps, self._expected_steps))
            self._divergent_count += int(np.count_nonzero(block.diverging))
            draw_count = len(block.z) * trace.steps
            if self._divergent_count > self.max_divergent_fraction * max(draw_count, 400):
                raise Diverged(f"{chains.name} has divergent trajectories")
        return trace

    def diagnose_trace(self, trace: Trace) -> Diagnostics:
        return compute_diagnostics(trace.get_monitored_values(self.prior))

    def plan_refinement(self, trace: Trace) -> int:
        """Return the length that makes every sd precise that can be within `MAX_EXTENSION`."""
        self._max_steps = self._max_steps or MAX_EXTENSION * trace.steps
        errors = estimate_sd_errors(trace.get_monitored_values(self.prior))
        steps = trace.steps * (errors / self.goal.limits.max_sd_error) ** 2
        steps = steps[(steps > trace.steps) & (steps <= self._max_steps)]
        return int(1.2 * steps.max()) if steps.size else 0

    def plan_extension(self, trace: Trace, diagnostics: Diagnostics) -> int:
        """Return the next length, and thin `trace` if it would be too large; or raise `Stalled`."""
        chain_count, ess, max_tau = len(self.state.z), self.goal.ess, self.chains.max_tau
        draw_count = chain_count * trace.steps
        tau = draw_count / max(diagnostics.min_ess, 1.0)
        is_too_slow = draw_count > 30 * max_tau and tau > max_tau
        is_too_slow |= tau > self.expected_tau and 3 * diagnostics.min_ess < ess
        if is_too_slow or diagnostics.min_ess > 50 * max(ess, 400):  # R-hat should have converged
            raise Stalled(_describe_stall(trace, diagnostics, self.prior), trace, self.state)
        self._expected_steps = int(
            max(1.08 * tau * max(ess, 200) / chain_count, 1.25 * trace.steps)
        )
        max_growth = 8 if diagnostics.is_rhat_within(self.goal.limits) else 3
        steps = min(self._expected_steps, max_growth * trace.steps)
        while (
            chain_count * steps * self.prior.dim > MAX_UNTHINNED_ELEMENTS * trace.thin
            and min(tau, trace.steps / 50) > 8 * trace.thin
        ):
            trace.thin_draws()
        return steps


def sample_chains(
    chains: Chains,
    state: State,
    prior: JointPrior,
    goal: Goal,
    rng: np.random.Generator,
    trace: Trace | None = None,
    *,
    min_draws: int = 0,
    max_divergent_fraction: float = 0.0,
    expected_tau: float = np.inf,
) -> Trace:
    """Return a trace of `chains` from `state` that meets `goal`, with at least `min_draws` draws.

    An empty `trace` may be passed to be filled. `Diverged` is raised if over
    `max_divergent_fraction` of the trajectories diverge. `Stalled` is raised if the chains do not
    converge, and also if their autocorrelation time exceeds `expected_tau` while most of the steps
    remain.
    """
    trace, chain_count = trace or Trace(chains.name), len(state.z)
    source = _ChainSource(
        chains, state, prior, goal, rng, trace, max_divergent_fraction, expected_tau
    )
    steps = max(
        MIN_INITIAL_STEPS, min_draws // chain_count, min(int(1.3 * goal.ess / chain_count), 4000)
    )
    run_to_convergence(source, steps, goal)
    trace.extend = lambda ess: sample_chains(
        chains, source.state, prior, replace(goal, ess=ess), rng, trace
    )
    return trace


def _describe_stall(trace: Trace, diagnostics: Diagnostics, prior: JointPrior) -> str:
    """Return the reason for `Stalled`, which names the scalar with the largest R-hat."""
    worst_index = int(np.argmax(diagnostics.rhat))
    label = prior.layout.labels[worst_index]
    if np.isinf(diagnostics.rhat[worst_index]):
        return f"a chain of {trace.method} never moves in {label!r}"
    return (
        f"the chains of {trace.method} are not mixing: after {trace.steps * trace.stride:,} steps "
        f"each, R-hat of {label!r} is {diagnostics.rhat[worst_index]:.3f} and there are "
        f"{int(diagnostics.min_ess)} effective draws"
    )
