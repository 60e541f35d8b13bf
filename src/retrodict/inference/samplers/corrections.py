"""Exact draws from chains on a surrogate, corrected by the full model."""

from collections.abc import Callable

import numpy as np

from retrodict.errors import InferenceFailure
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import estimate_required_ess
from retrodict.inference.samplers.observer import start_sampling
from retrodict.numerics.arrays import Floats
from retrodict.sampling.chains import Chains
from retrodict.sampling.driver import Trace
from retrodict.sampling.importance import sample_importance
from retrodict.sampling.mcmc import sample_chains
from retrodict.sampling.runners.delayed_acceptance import DelayedAcceptance
from retrodict.sampling.runners.staged import ChainMixture

CORRECTIONS = ("delayed-acceptance", "importance")
LENGTH_FRACTIONS = np.array([1.0] * 7 + [0.3])
MAX_TAU = 2000.0  # the autocorrelation time above which corrected trajectories count as stalled


def estimate_correction_runs(context: InversionContext, error: float) -> float:
    """Return the full runs that delayed acceptance needs with an emulator of this `error`.

    The steps shrink as 1/`error`, so the chains diffuse and the cost is quadratic in it.
    """
    return estimate_required_ess(context.prior.dim, context.ess) * (2.2 + 8 * error**2)


def correct_surrogate_chains(
    context: InversionContext,
    full: Posterior,
    method: str,
    surrogate_chains: Chains,
    z: Floats,
    step_count: int,
    mode: Floats,
    max_tau: float = DelayedAcceptance.max_tau,
) -> Trace:
    """Return exact draws of `full` by `method`, "importance" or "delayed-acceptance".

    Each full solve follows `step_count` steps of `surrogate_chains`. Chains start at the rows of
    `z`. In delayed acceptance they start at `mode` instead where the model fails. `max_tau` limits
    its autocorrelation time.
    """
    rng = context.streams.sampling
    if method == "importance":
        goal, state = start_sampling(context, full), surrogate_chains.initialise_state(z)
        return sample_importance(
            full, surrogate_chains, state, step_count, goal, rng, context.scratch
        )
    chains = DelayedAcceptance(full, surrogate_chains, step_count, max_tau=max_tau)
    state = chains.initialise_state(z)
    success_mask = np.isfinite(state.misfit)
    state = (
        state
        if success_mask.all()
        else chains.initialise_state(np.where(success_mask[:, None], z, mode))
    )
    state, _ = chains.advance_chains(state, 10, rng)
    trace = Trace(chains.name, scratch=context.scratch)
    return sample_chains(chains, state, context.prior, start_sampling(context, full), rng, trace)


def correct_trajectories(
    context: InversionContext,
    full: Posterior,
    method: str,
    build_chains: Callable[[float], Chains],
    z: Floats,
    step_count: int,
    mode: Floats,
    error: float,
) -> Trace:
    """Return `correct_surrogate_chains` for HMC on an emulator, with lengths that suit `error`.

    `build_chains` returns the chains whose trajectories have a given fraction of their length.
    """
    max_full_error = context.policy.validation.max_full_trajectory_error
    if method == "importance" and not error < max_full_error:
        raise InferenceFailure(f"the emulator's error stays at {error:.2g}")
    context.recorder.expect_solves(estimate_correction_runs(context, error), context.worker_count)
    fractions = LENGTH_FRACTIONS * min(1.0, max_full_error / error)
    # Where the emulator's density is far too low, every long step away is rejected, and a chain
    # of fixed length would stall. A shortened proposal is a single trajectory.
    chains = ChainMixture(
        [
            (build_chains(fraction), None if fraction == 1 else 1)
            for fraction in fractions[: 1 if method == "importance" else None]
        ]
    )
    return correct_surrogate_chains(context, full, method, chains, z, step_count, mode, MAX_TAU)
