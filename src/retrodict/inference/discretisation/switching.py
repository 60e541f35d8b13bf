"""Replacement of the full model by the same equations on other time steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.persistence.output_directory import claim_checkpoint, create_probes
from retrodict.models.base import Model
from retrodict.storage.checkpoint import CheckpointStore, compute_digest

if TYPE_CHECKING:
    from retrodict.models.pde.unsteady.grid import Time
    from retrodict.models.pde.unsteady.model import UnsteadyModel


@contextmanager
def evaluate_separately(context: InversionContext, model: Model) -> Iterator[Posterior]:
    """Yield the posterior under `model`, another discretisation of the full model.

    Its solves count against the budget. They are not stored, and leave no failures or timings.
    """
    factory = replace(context.posteriors, workers=1)
    try:
        yield factory.build_posterior(context.problem, model, counter=context.counter)
    finally:
        context.counter.clear_history()


def switch_time_steps(
    context: InversionContext, model: "UnsteadyModel", previous: "Time"
) -> InversionContext:
    """Return a context with `model` in place of the same equations on the `previous` steps.

    The checkpoint belongs to the first steps that are sampled. Any others get their own, in a
    subdirectory, so that no stored solve or probe is ever taken for another grid's.
    """
    checkpoint = context.checkpoint
    name, previous_name = (
        compute_digest("", steps.nodes).hex()[:12] for steps in (model.time, previous)
    )
    first_name = checkpoint.unsaved_metadata.get("time steps", name)
    owner_name = checkpoint.set_default_metadata(
        "time steps", first_name if checkpoint.is_empty else previous_name
    )
    if name == previous_name == owner_name:
        return context
    problem, previous_evaluator = context.problem.with_model(model), context.full.evaluator
    previous_evaluator.close()
    if name != owner_name and checkpoint.directory is not None:
        checkpoint = CheckpointStore(checkpoint.directory / f"steps-{name}")
        context.posteriors.exit_stack.enter_context(checkpoint)
        claim_checkpoint(checkpoint, problem, context.seed)
    probes = create_probes(checkpoint, problem)
    full = context.posteriors.build_posterior(
        problem, model, counter=context.counter, probes=probes
    )
    full.evaluator.pending_solves = (
        previous_evaluator.pending_solves if name == owner_name else None
    )
    context.counter.clear_history()
    counts = f"from {previous.step_count:,} to {model.time.step_count:,}"
    context.recorder.record_restart(
        f"The default time steps were refined {counts}." if name != previous_name else ""
    )
    return replace(context, full=full, probes=probes, stage_cache={})
