"""`rd.reduce`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from os import PathLike
from typing import Any

import numpy as np

from retrodict.errors import (
    InferenceFailure,
    InputError,
    InsufficientSnapshots,
    ModelError,
    NotConverged,
    require_choice,
)
from retrodict.evaluation.executors.cluster import Workers
from retrodict.inference.context import InversionContext
from retrodict.inference.discretisation.stages import refine_default_steps
from retrodict.inference.outcomes import Draws
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.surrogates.joint.options import (
    Joint,
    is_reducible,
    require_decodable_prior,
    require_reducible,
)
from retrodict.inference.surrogates.joint.standalone import build_joint_model
from retrodict.inference.surrogates.loop import Fallback, run_surrogate_loop
from retrodict.inference.surrogates.projection import ProjectionBuilder
from retrodict.inference.surrogates.snapshots import SnapshotCollector, create_snapshot_collector
from retrodict.models.base import Capability
from retrodict.numerics.arrays import Floats, validate_integer, validate_positive_number
from retrodict.numerics.points import select_farthest_points
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.problem import (
    MAX_DENSE_UNKNOWNS,
    Problem,
    require_dense_size,
    require_problem,
)
from retrodict.probability.sub_problems import select_sub_problem
from retrodict.reduction import greedy
from retrodict.reduction.options import ReductionOptions
from retrodict.storage.files import validate_path

MAX_SNAPSHOTS = 5000
GRID_SIZE = 200  # the approximate default number of points
GRID_HALF_WIDTH = 3.0  # standard deviations of a prior without bounds
TEST_POINT_COUNT = 64  # at which a finished model is tested
BATCH_SIZE = 8  # solves that share their warm starts
# The options of a reduced model that only supplies initial guesses.
WARM_START_OPTIONS = ReductionOptions(modes=40, term_modes=60, tolerance=1e-8)
CANDIDATE_COUNT, GREEDY_SNAPSHOTS, GREEDY_RESIDUAL = 256, 60, 1e-3


def reduce(
    problem: Problem,
    *,
    joint: Joint | bool | None = None,
    snapshots: str | Mapping[str, Any] = "posterior",
    count: int | None = None,
    residual: float | None = None,
    tangents: bool = True,
    modes: int | None = None,
    term_modes: int | None = None,
    points: int | None = None,
    mask: str = "gappy",
    tolerance: float | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    workers: Workers = 1,
    progress: bool | None = None,
) -> Any:
    """Return a reusable reduced model: a `ReducedModel`, `ReducedTrajectory` or `JointModel`.

    joint: True or an `rd.Joint` reduces the parameters too, and the next nine arguments do not
        apply. That is the default for over 1,000 unknowns, and for an `rd.Differentiable`.

    snapshots: where to solve the full model.
        "posterior": where this problem's posterior is, until they pass `invert`'s check.
        "grid": on `count` values of each parameter, across the prior.
        "greedy": where the relative residual is largest, until it is below `residual` across
            the prior; or, given only `count`, that many times.
        {name: values}: at these points.
    tangents: whether each solve's sensitivities are snapshots too.
    modes, term_modes: the sizes n and m of the POD bases of the state and of each term.
    tolerance: the relative singular value at which a basis ends; 1e-8 if it has no size.
    mask: "eim", "bpim", "gappy" (with `points` points, by default 1.5 m), or "none" for
        Galerkin projection alone.
    out: a directory for a checkpoint, and for snapshots that are too large for memory. The same
        call resumes from it.

    If the problem's models are solved in turn, as a PDE beside a program, it returns a dictionary
    for `reduced=`, with each PDE reduced on its own data sets. No other model runs.
    """
    require_problem(problem)
    if Capability.EQUATION_PARTS in problem.forward_model.capabilities and isinstance(
        problem.model, Mapping
    ):
        reduce_part = partial(
            reduce,
            joint=joint,
            count=count,
            residual=residual,
            tangents=tangents,
            modes=modes,
            term_modes=term_modes,
            points=points,
            mask=mask,
            tolerance=tolerance,
            seed=seed,
            workers=workers,
            progress=progress,
        )
        return _reduce_parts(problem, reduce_part, snapshots, out)
    model, options = (
        problem.forward_model,
        ReductionOptions(modes, term_modes, points, mask, tolerance),
    )
    settings = Settings(seed=seed, out=out, workers=workers, progress=progress)
    if not isinstance(joint, Joint | bool | None):
        raise InputError(f"joint must be True, False or an rd.Joint, not {joint!r:.80}.")
    if joint is None:
        joint = problem.joint.dim > MAX_DENSE_UNKNOWNS or (
            is_reducible(model) and not model.has_equations
        )
    if joint:
        has_default_snapshots = isinstance(snapshots, str) and snapshots == "posterior" and tangents
        if not (
            has_default_snapshots
            and count is None
            and residual is None
            and options == ReductionOptions()
        ):
            raise InputError(
                "This model is reduced jointly, so give its sizes as in joint=rd.Joint(modes=50), "
                "and none of the arguments from snapshots= to tolerance=."
            )
        require_reducible(model)
        require_decodable_prior(problem.joint)
        with open_context(problem, settings) as context:
            return build_joint_model(
                refine_default_steps(context), joint if isinstance(joint, Joint) else Joint()
            )
    require_dense_size(problem, "rd.reduce with joint=False", "Leave joint= out.")
    if not model.has_equations:
        raise InputError(
            "Only a model in residual form can be reduced, and this one is solved as a black box "
            "or a JAX function. Build it with rd.fem.pde, rd.fem.model or rd.ResidualModel, and "
            "give it as the problem's model, not inside a function."
        )
    kind = "given" if isinstance(snapshots, Mapping) else snapshots
    if not isinstance(snapshots, Mapping):
        require_choice("snapshots", snapshots, ["posterior", "grid", "greedy"])
    for name, is_set, kinds in [
        ("count", count is not None, ["grid", "greedy"]),
        ("residual", residual is not None, ["greedy"]),
        ("tangents=False", not tangents, ["grid", "greedy", "given"]),
    ]:
        if is_set and kind not in kinds:
            raise InputError(f"{name} has no meaning for {kind} snapshots.")
    count = count if count is None else validate_integer(count, "count", 2, MAX_SNAPSHOTS)

    x: Floats = np.empty((0, problem.joint.dim))
    if isinstance(snapshots, Mapping):
        x = problem.joint.layout.pack(snapshots, "snapshots", is_batch=True)
    elif kind == "grid":
        x = _build_grid(problem.joint, count)
    _validate_snapshot_count(len(x))
    solve_count = len(x) or count or GREEDY_SNAPSHOTS
    column_count = (
        None if kind == "posterior" else solve_count * (1 + tangents * min(x.shape[1], 8))
    )
    with open_context(problem, replace(settings, column_count=column_count)) as opened:
        context = refine_default_steps(opened)
        if kind == "posterior":
            return _reduce_on_posterior(context, options)
        collector = create_snapshot_collector(context, tangents)
        collector.require_capacity(solve_count, modes=options.modes)
        if kind == "greedy":
            return _reduce_greedily(context, collector, options, count, residual)
        (_collect_in_rounds if context.full.evaluator.is_iterative else _collect_snapshots)(
            context, collector, x
        )
        return _build_final_model(context, collector, options)


def _reduce_parts(
    problem: Problem,
    reduce_part: Callable[..., Any],
    snapshots: str | Mapping[str, Any],
    out: str | PathLike[str] | None,
) -> dict[str | tuple[str, ...], Any]:
    """Return `reduce_part` of the sub-problem of each PDE in `problem.model`, by its key."""
    assert isinstance(problem.model, Mapping)
    if isinstance(snapshots, Mapping):  # it may name the other models' parameters too
        problem.joint.layout.require_names(
            {**problem.joint.layout.shapes, **snapshots}, "snapshots"
        )
    models = {}
    for index, (key, model) in enumerate(problem.model.items()):
        part = problem.forward_model.parts[index]
        if not (model.has_equations and part.layout.size):
            continue
        with part.target.name_errors():
            sub_problem = select_sub_problem(problem, key, part.layout.argument_shapes)
            if sub_problem.schema.data.size != len(part.entries):
                raise InputError(
                    "Its rd.Likelihood takes parameters, so its model cannot be reduced on its own "
                    "data. Leave the reduction to rd.invert, or reduce it with another noise."
                )
            part_snapshots = snapshots
            if isinstance(snapshots, Mapping):
                part_snapshots = {k: v for k, v in snapshots.items() if k in sub_problem.prior}
            part_out = None if out is None else validate_path(out, "out") / f"model-{index}"
            models[key] = reduce_part(sub_problem, snapshots=part_snapshots, out=part_out)
    return models


def _collect_snapshots(
    context: InversionContext, collector: SnapshotCollector, x: Floats, batch_size: int = BATCH_SIZE
) -> bool:
    """Add snapshots at the rows of `x`, and return whether every solve succeeded."""
    context.recorder.start_stage("Solving for snapshots")
    initial_failure_count = context.counter.failure_count
    for start in range(0, len(x), batch_size):
        collector.add_snapshots(x[start : start + batch_size])
        context.recorder.progress.update(completed=start + batch_size, total=len(x))
    return context.counter.failure_count == initial_failure_count


def _collect_in_rounds(context: InversionContext, collector: SnapshotCollector, x: Floats) -> None:
    """Add snapshots at `x`, coarse to fine, with initial guesses from the earlier rounds' model."""
    scaled_points = (x - x.min(axis=0)) / np.maximum(np.ptp(x, axis=0), 1e-300)
    x, solved_count = x[select_farthest_points(scaled_points, len(x), scaled_points[:0])], 0
    while solved_count < len(x):
        if len(collector) > 1:
            context.recorder.start_stage("Building the reduced model")
            with suppress(InsufficientSnapshots):
                collector.build_reduced_model(WARM_START_OPTIONS, pad_arrays=True)
        round_size = max(solved_count, BATCH_SIZE)
        if solved_count and len(x) < 2 * (
            solved_count + round_size
        ):  # another model would cost more than it saves
            round_size = len(x) - solved_count
        _collect_snapshots(
            context,
            collector,
            x[solved_count : (solved_count := solved_count + round_size)],
            round_size,
        )


def _validate_snapshot_count(count: int) -> None:
    """Raise `InputError` if `count` exceeds `MAX_SNAPSHOTS`."""
    if count > MAX_SNAPSHOTS:
        raise InputError(
            f"That is {count:,} snapshots, and the limit is {MAX_SNAPSHOTS:,}. "
            "Use snapshots='greedy' or 'posterior'."
        )


def _require_snapshots(context: InversionContext, collector: SnapshotCollector) -> None:
    """Raise `ModelError` if `collector` is empty."""
    if not len(collector):
        message = context.counter.failures[0].failure.message
        raise ModelError(f"The full model failed at every snapshot. {message}")


def _build_final_model(
    context: InversionContext, collector: SnapshotCollector, options: ReductionOptions
) -> Any:
    """Return the reduced model, with notes on any failed full or reduced solves."""
    _require_snapshots(context, collector)
    context.recorder.start_stage("Building the reduced model")
    model, notes = collector.build_reduced_model(options), []
    if failures := context.counter.failures:
        notes.append(
            f"{len(failures)} full solves failed, and were left out. {failures[0].failure.message}"
        )
    x = collector.x[:: -(-len(collector) // TEST_POINT_COUNT)]
    x = np.vstack([x, (x + x[context.streams.surrogate.permutation(len(x))]) / 2])
    if failure_count := int(
        np.isnan(
            context.build_surrogate_posterior(model, use_fallback=False).evaluator.compute_outputs(
                x
            )[:, 0]
        ).sum()
    ):
        notes.append(
            f"It has no solution at {failure_count} of {len(x)} points among its snapshots."
        )
    return replace(model, notes=(*model.notes, *notes)) if notes else model


def _build_grid(prior: JointPrior, count: int | None) -> Floats:
    """Return a grid of x that includes the bounds, evenly spaced in x, or log x for a log prior."""
    from scipy.special import ndtri

    count = count or max(2, int(GRID_SIZE ** (1 / prior.dim)))
    _validate_snapshot_count(count**prior.dim)
    fractions = np.array(list(product(np.linspace(0, 1, count), repeat=prior.dim)))
    return prior.transform_latent(
        np.where(prior.bounded_mask, ndtri(fractions), GRID_HALF_WIDTH * (2 * fractions - 1))
    )


def _reduce_on_posterior(context: InversionContext, options: ReductionOptions) -> Any:
    """Return a model trained on the posterior, or raise `NotConverged` if none is validated."""
    trainer = ProjectionBuilder(context, options.mask)
    try:
        outcome = run_surrogate_loop(context, [trainer], Fallback.ABANDON)
    except InferenceFailure as reason:
        outcome = None
        context.recorder.add_note(f"The posterior could not be sampled: {reason}.")
    reduced = _build_final_model(context, trainer.snapshots, options)
    if not isinstance(outcome, Draws):
        raise NotConverged(
            " ".join(["No reduced model passed the check.", *context.recorder.notes[-1:]]), reduced
        )
    if options == ReductionOptions(mask=options.mask):  # the same model that was validated
        return replace(trainer.model, pad_arrays=False, notes=reduced.notes)
    z = outcome.trace.draws.z.reshape(-1, context.prior.dim)
    z = z[:: -(-len(z) // TEST_POINT_COUNT)]
    error = np.std(
        context.build_surrogate_posterior(reduced, use_fallback=False).compute_misfit(z)
        - outcome.posterior.compute_misfit(z)
    )
    if not error < context.policy.validation.max_error:
        note = f"At the sizes asked for it would fail the check: its model_error is {error:.2g}."
        return replace(reduced, notes=(*reduced.notes, note))
    return reduced


def _reduce_greedily(
    context: InversionContext,
    collector: SnapshotCollector,
    options: ReductionOptions,
    count: int | None,
    residual: float | None,
) -> Any:
    """Return a model from greedy snapshots, or raise `NotConverged` if it misses `residual`."""
    prior = context.prior
    z = prior.sample_sobol(CANDIDATE_COUNT, context.streams.surrogate)
    x = prior.transform_latent(
        np.vstack([np.zeros(prior.dim), np.where(prior.bounded_mask, 1.5 * z, z)])
    )
    for start in range(0, 64, 2):
        if len(collector) < 2:
            _collect_snapshots(context, collector, x[start : start + 2])
    _require_snapshots(context, collector)
    target_residual = (
        GREEDY_RESIDUAL if residual is None else validate_positive_number(residual, "residual")
    )
    outcome = greedy.run_greedy_search(
        lambda: collector.estimate_errors(
            collector.build_reduced_model(options, pad_arrays=True), x
        ),
        lambda i: _collect_snapshots(context, collector, x[i, None]),
        0.0 if count and residual is None else target_residual,
        max(0, (count or GREEDY_SNAPSHOTS) - len(collector)),
    )
    model = _build_final_model(context, collector, options)
    if not outcome.is_converged and (
        count is None or residual is not None or np.isnan(outcome.estimate)
    ):
        cause = (
            "has no solution"
            if np.isnan(outcome.estimate)
            else f"leaves a residual of {outcome.estimate:.2g}"
        )
        raise NotConverged(
            f"After {len(collector)} snapshots, the reduced model {cause} at "
            f"{prior.layout.format_point(x[outcome.worst_index])}. Raise count=, the sizes "
            "or residual=.",
            model,
        )
    return model
