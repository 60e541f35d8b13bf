"""The validation of a call's settings, and the opening of its `InversionContext`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from os import PathLike
from threading import Event
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.executors.cluster import Cluster, Workers, is_client
from retrodict.evaluation.executors.interrupts import handle_lost_interrupts
from retrodict.inference.capacity import (
    create_store,
    needs_disk,
    require_draws_fit,
    require_solves_fit,
)
from retrodict.inference.context import InversionContext
from retrodict.inference.cost_meter import Cost, CostMeter
from retrodict.inference.persistence.output_directory import (
    claim_checkpoint,
    create_probes,
    open_checkpoint,
)
from retrodict.inference.policy import Policy
from retrodict.inference.posteriors import PosteriorFactory
from retrodict.inference.progress import Progress
from retrodict.inference.recorder import Recorder
from retrodict.inference.streams import RandomStreams
from retrodict.numerics.arrays import Floats, validate_integer, validate_positive_number
from retrodict.numerics.backend import allow_accelerator, use_double_precision
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.problem import Problem
from retrodict.storage.scratch import ScratchAllocator

MAX_WORKERS = 512


@dataclass(frozen=True)
class Settings:
    """The arguments of `invert` that do not select a method, and what a test may supply."""

    seed: int | None = None
    ess: int = 400
    out: str | PathLike[str] | None = None
    workers: Workers = 1
    start: Mapping[str, Any] | None = None
    max_solves: int | None = None
    max_seconds: float | None = None
    progress: bool | None = None
    column_count: int | None = None  # the number of snapshot vectors, if it is known
    policy: Policy = field(default_factory=Policy)
    known_seconds: Mapping[Cost, float] = field(default_factory=dict)  # in place of measurements


@contextmanager
def open_context(problem: Problem, settings: Settings) -> Iterator[InversionContext]:
    """Yield a context in double precision, and release its workers and files on exit."""
    start_time, prior, model = time.perf_counter(), problem.joint, problem.forward_model
    with ExitStack() as exit_stack:
        exit_stack.enter_context(use_double_precision())
        ess = validate_integer(settings.ess, "ess", maximum=min(2**26, 2**32 // prior.dim))
        start_points = _transform_start(prior, settings.start)
        seed = None if settings.seed is None else validate_integer(settings.seed, "seed", minimum=0)
        recorder = Recorder(Progress(settings.progress), start_time)
        exit_stack.callback(recorder.progress.close)
        counter = _create_counter(settings, recorder, exit_stack)
        workers = _resolve_workers(settings.workers, recorder.progress, counter, exit_stack)

        checkpoint = exit_stack.enter_context(open_checkpoint(settings.out))
        require_draws_fit(ess, prior.dim, checkpoint.directory)
        seed, store = claim_checkpoint(checkpoint, problem, seed), None
        if model.has_state and needs_disk(model, prior.layout, settings.column_count):
            require_solves_fit(model, prior.layout, workers)
            store = create_store(model, prior.layout, workers, checkpoint.directory)
            exit_stack.callback(store.close)
        probes = create_probes(checkpoint, problem)
        posteriors = PosteriorFactory(workers, exit_stack)
        full = posteriors.build_posterior(problem, model, store, counter=counter, probes=probes)
        if (compiled := full.evaluator.compiled) is not None and compiled.suits_accelerator:
            exit_stack.enter_context(allow_accelerator(includes_nested_calls=True))
        if store is not None:
            store.map_items = full.evaluator.map_blocks
        yield InversionContext(
            full=full,
            ess=ess,
            seed=seed,
            start_points=start_points,
            policy=settings.policy,
            costs=CostMeter(checkpoint, settings.known_seconds),
            streams=RandomStreams.from_seed(seed),
            counter=counter,
            checkpoint=checkpoint,
            probes=probes,
            posteriors=posteriors,
            scratch=ScratchAllocator(checkpoint.directory),
            recorder=recorder,
        )


def _create_counter(settings: Settings, recorder: Recorder, exit_stack: ExitStack) -> SolveCounter:
    """Return a counter with the budget of `settings`, which reports to `recorder`."""
    interrupted = Event()
    exit_stack.enter_context(handle_lost_interrupts(interrupted.set))

    def report_progress() -> None:
        """Raise a pending Ctrl-C, or else show the solves."""
        if interrupted.is_set():
            raise KeyboardInterrupt
        recorder.record_solves(counter)

    counter = SolveCounter(on_progress=report_progress)
    if settings.max_solves is not None:
        counter.max_solves = validate_integer(settings.max_solves, "max_solves")
    if settings.max_seconds is not None:
        seconds = validate_positive_number(settings.max_seconds, "max_seconds")
        counter.deadline = recorder.start_time + seconds
    return counter


def _resolve_workers(
    workers: Workers, progress: Progress, counter: SolveCounter, exit_stack: ExitStack
) -> int | Cluster:
    """Return the validated number of processes, or a `Cluster` if `workers` is a client."""
    if is_client(workers):
        cluster = Cluster(workers, progress.print_message, counter.check_progress)
        exit_stack.callback(cluster.close)
        return cluster
    if isinstance(workers, str) or hasattr(workers, "scheduler_address"):
        raise InputError(
            f"workers must be a whole number or a distributed.Client, not {workers!r:.80}. "
            "For a Dask cluster or its address, pass distributed.Client(it)."
        )
    return validate_integer(workers, "workers", maximum=MAX_WORKERS)


def _transform_start(prior: JointPrior, start: Mapping[str, Any] | None) -> Floats:
    """Return `start` as a row of z, shape (1, dim); shape (0, dim) if it is None."""
    if start is None:
        return np.empty((0, prior.dim))
    x = prior.layout.pack(start, "start")
    z, nonpositive_mask = prior.invert_transform(x), prior.logarithmic_mask & (x <= 0)
    outside_mask = ~np.isfinite(np.where(prior.bounded_mask & np.isinf(z), 0, z))
    for index in np.flatnonzero(nonpositive_mask if nonpositive_mask.any() else outside_mask)[:1]:
        raise InputError(f"start has {prior.layout.labels[index]}={x[index]:g}, outside its prior.")
    return np.where(np.isinf(z), 5 * np.sign(z), z)[None]  # a bound maps to infinite z
