"""The timing of the black boxes among several models, and the form of model that it selects.

In residual form, equations are reduced and the black boxes beside them run at every reduced solve.
That is the faster form only if they are fast.
"""

import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from retrodict.errors import ModelError
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import compute_slow_threshold
from retrodict.inference.method import Method
from retrodict.models.base import Model
from retrodict.models.composite.parts import BlackBoxPart, Part
from retrodict.models.pde.unsteady.calls import record_calls

TIMED_CALL_COUNT, MAX_TIMED_POINTS = 2, 16


class PartTiming(NamedTuple):
    """The least time of a black box, and whether it cannot run inside a residual form."""

    seconds: float
    # It is random, returns forecasts, calls a model on default time steps, or mostly fails.
    needs_own_solves: bool


def select_model_form(context: InversionContext, method: Method) -> InversionContext:
    """Return `context`, or one whose whole model is a black box if its black boxes need that.

    They do if they are slow or random, return forecasts, or call a model on default time steps.
    """
    problem, layout = context.problem, context.prior.layout
    if (black_box := problem.forward_model.black_box_form) is None:
        return context
    timings = [_recall_timing(context, p) for p in black_box.parts if isinstance(p, BlackBoxPart)]
    is_slow = _is_slow(context, "slow part", sum(timing.seconds for timing in timings))
    needs_own_solves = any(timing.needs_own_solves for timing in timings)
    needs_equations = method.strategy is not None or any(
        forecast.needs_state(layout) for forecast in problem.forecasts.values()
    )
    if needs_equations and needs_own_solves:
        context.recorder.add_note(
            "The black boxes ran beside the equations, so any forecasts that they return are left "
            "out, and the time steps of any model that they call were not checked."
        )
    may_emulate = method.name in ("auto", "reduced")
    if needs_equations or not (needs_own_solves or (is_slow and may_emulate)):
        return context
    reason = "needs runs of its own" if needs_own_solves else "is slow"
    context.recorder.add_note(
        f"The models were solved in turn, and not as one system of equations, because one {reason}."
    )
    context.full.evaluator.close()
    full = context.posteriors.build_posterior(
        problem.with_model(black_box), black_box, counter=context.counter, probes=context.probes
    )
    return replace(context, full=full)


def is_slow_part(context: InversionContext, part: Part) -> bool:
    """Return whether `part` is one of the full model's black boxes, and too slow to sample."""
    if not isinstance(part, BlackBoxPart):
        return False
    full_parts = list_parts(context.problem.forward_model)
    if part.fingerprint not in [p.fingerprint for p in full_parts if isinstance(p, BlackBoxPart)]:
        return False
    key = f"slow part {part.entries[0]}"
    return part.is_external or _is_slow(context, key, _recall_timing(context, part).seconds)


def list_parts(model: Model) -> list[Part]:
    """Return the parts of `model` as they are solved in turn; none if it is a single model."""
    return list((model.black_box_form or model).parts)


def _is_slow(context: InversionContext, key: str, seconds: float) -> bool:
    """Return whether black boxes that take `seconds` are worth emulating, recorded under `key`."""
    threshold = compute_slow_threshold(context.policy, context.prior.dim, context.ess)
    return context.costs.is_at_least(key, "part", seconds, threshold)


def _recall_timing(context: InversionContext, part: BlackBoxPart) -> PartTiming:
    """Return the timing of `part`, which is measured once."""
    return context.recall_stage(f"timing {part.fingerprint}", lambda: _time_part(context, part))


def _time_part(context: InversionContext, part: BlackBoxPart) -> PartTiming:
    """Return the timing of `part`, from a few calls across the prior."""
    dim, timings = context.prior.dim, list[float]()
    prior_draws = np.random.default_rng(0).standard_normal((MAX_TIMED_POINTS, dim))
    points = np.vstack([context.start_points, np.zeros(dim), prior_draws])
    with record_calls() as calls:
        for x in context.prior.transform_latent(points)[:, part.indices]:
            start_time = time.perf_counter()
            with suppress(ModelError):
                solve = part.call_model(x)
                timings.append(time.perf_counter() - start_time)
                if len(timings) == TIMED_CALL_COUNT:  # the first may load or compile
                    is_random = not np.allclose(solve.y, part.call_model(x).y, 1e-6, 0, True)
                    return PartTiming(min(timings), bool(is_random or calls or solve.forecasts))
    return PartTiming(min(timings, default=0.0), True)  # the messages of its failures matter
