"""A sampler's goal, with the reports that it makes to the run after each block of draws."""

from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.sampling.driver import Goal, Trace

SUMMARY_SECONDS = 2e-6  # to diagnose and summarise one scalar of one draw


def start_sampling(context: InversionContext, posterior: Posterior) -> Goal:
    """Start the sampling stage, and return the goal of `context` for draws of `posterior`."""
    context.recorder.start_stage("Sampling")

    def observe_trace(trace: Trace, expected_steps: int) -> None:
        """Record `trace`, update the progress bar, and reserve time to summarise the draws."""
        context.recorder.record_estimate(posterior, trace)
        context.recorder.progress.update(completed=trace.steps, total=expected_steps)
        context.require_time(SUMMARY_SECONDS * sum(block.z.size for block in trace.blocks))

    return Goal(context.ess, context.policy.convergence, observe_trace)
