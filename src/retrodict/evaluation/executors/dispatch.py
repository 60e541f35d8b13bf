"""Tasks of many solves, such as an optimisation or a chain, run on workers if they are slow.

A function is pickled with everything that it refers to, except the run's `ModelEvaluator` and its
model. A worker substitutes its own, and reports the solves that it counted. The results and the
counts therefore equal those of a run in this process.
"""

import os
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from retrodict.errors import InputError
from retrodict.evaluation.counter import SolveCounter, SolveHistory
from retrodict.evaluation.executors.pool import Pool
from retrodict.evaluation.executors.worker import CachedFunction
from retrodict.evaluation.forward_model import ForwardModel
from retrodict.evaluation.solver import Solver
from retrodict.evaluation.warm_starts import WarmStarts
from retrodict.models.base import CompiledModel, Model
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import is_on_accelerator, use_double_precision
from retrodict.numerics.threads import get_blas_thread_count, limit_blas_threads
from retrodict.storage.checkpoint import COMMIT_INTERVAL_SECONDS, CheckpointStore
from retrodict.storage.serialisation import (
    PICKLING_ERRORS,
    deserialise_value,
    serialise_value,
    to_picklable_error,
)


class TaskEvaluator(Protocol):
    """The part of a `ModelEvaluator` that tasks use."""

    model: Model
    unbound_model: Model
    compiled: CompiledModel | None
    counter: SolveCounter
    history: SolveHistory
    checkpoint: CheckpointStore
    pool: Pool
    warm_starts: WarmStarts

    @property
    def base_model(self) -> ForwardModel:
        """The model without its wrappers."""

    @property
    def fallback(self) -> object | None:
        """The full model that solves wherever this one fails."""

    def run_stage(self, key: bytes, compute: Callable[[], Sequence[Array]]) -> list[Array]:
        """Return the arrays of `compute()`, checkpointed under `key` instead of its solves."""


class _TaskRequest(NamedTuple):
    """One item for a worker, with the run's thread count and remaining budget."""

    item: Any
    threads: int  # BLAS threads, whose number affects round-off
    solves: int = 0  # completed so far
    max_solves: float = np.inf
    seconds: float = np.inf  # remaining in the budget


class _TaskReport(NamedTuple):
    """A worker's result or exception for one item, with its time and its solve counts."""

    result: Any
    error: BaseException | None
    seconds: float
    counter: SolveCounter  # of this item alone
    history: SolveHistory  # of this item alone


def _name_resident_objects(evaluator: TaskEvaluator) -> dict[str, Any]:
    """Return the objects that a worker already holds, which a pickled task therefore omits."""
    return {
        "solves": evaluator,
        "base model": evaluator.base_model,
        "unbound model": evaluator.unbound_model,
        "model": evaluator.model,
    }


class _TaskRunner:
    """A pickled function and its warm starts, which a worker unpickles on first use."""

    def __init__(self, evaluator: TaskEvaluator, function: Callable[[Any], Any]) -> None:
        self._packed = serialise_value(
            (function, evaluator.warm_starts), _name_resident_objects(evaluator)
        )
        self._evaluator_type: Callable[..., TaskEvaluator] = type(evaluator)
        self._loaded: tuple[Any, Any] | None = None

    def __call__(self, solver: Solver, request: _TaskRequest) -> _TaskReport:
        """Apply the function to `request.item` on a worker, and return the report."""
        if "worker_evaluator" not in vars(solver):  # cached on the solver, to compile once
            vars(solver)["worker_evaluator"] = self._evaluator_type(solver, np.asarray)
        evaluator: TaskEvaluator = vars(solver)["worker_evaluator"]
        self._loaded = self._loaded or deserialise_value(
            self._packed, _name_resident_objects(evaluator)
        )
        (function, warm_starts), counter = self._loaded, evaluator.counter
        start_time, result, error = time.perf_counter(), None, None
        evaluator.warm_starts.copy_from(warm_starts)
        evaluator.history.reset_position()
        counter.reset_counts(request.max_solves, start_time + request.seconds, request.solves)
        try:
            with (
                use_double_precision(),
                limit_blas_threads(min(request.threads, os.cpu_count() or 1)),
            ):
                result = function(request.item)
        except Exception as raised:  # re-raised only if the caller uses the result
            error = to_picklable_error(raised)
        seconds = time.perf_counter() - start_time
        increments = replace(counter, solves=counter.solves - request.solves)
        return _TaskReport(result, error, seconds, increments, replace(evaluator.history))


class TaskDispatcher:
    """Runs `function(item)` locally or on workers. Tasks of one `kind` take similar times.

    The function and the warm starts are sent to each worker once, as they are when first needed.
    The function may solve the model, but must not change the warm starts.
    """

    def __init__(self, evaluator: TaskEvaluator, kind: str, function: Callable[[Any], Any]) -> None:
        self._evaluator, self._function = evaluator, function
        self._time_estimator = evaluator.pool.get_time_estimator(kind)

    @cached_property
    def _runner(self) -> CachedFunction | None:
        """The function for the workers, or None if it must run in this process."""
        evaluator = self._evaluator
        # A reduced solve is faster than a message, and its round-off depends on the batching.
        if evaluator.model.is_reduced or evaluator.fallback is not None:
            return None
        if evaluator.compiled is not None and is_on_accelerator():
            return None
        try:
            evaluator.pool.start_workers()
            return CachedFunction(_TaskRunner(evaluator, self._function))
        except (InputError, *PICKLING_ERRORS):
            return None

    def _should_dispatch(self, task_count: int, setup_seconds: float = 0.0) -> bool:
        """Return whether `task_count` tasks can run on workers and are expected to gain by it."""
        is_faster = (
            self._time_estimator.should_parallelise(task_count, setup_seconds)
            and self._evaluator.pool.worker_count > 1
        )
        return is_faster and self._runner is not None

    def _run_locally(self, item: Any, task_count: int) -> Any:
        """Return `function(item)` from this process, recording its time as `task_count` tasks."""
        start_time = time.perf_counter()
        result = self._function(item)
        self._time_estimator.record_time(time.perf_counter() - start_time, task_count)
        return result

    def map_slices(
        self,
        task_count: int,
        build_item: Callable[[slice], Any],
        setup_seconds: float = 0.0,
        is_uneven: bool = False,
    ) -> list[Any]:
        """Return `function(build_item(s))` for consecutive slices s of `task_count` tasks.

        There is one slice in this process, one for each worker, or one for each task if
        `is_uneven`. `setup_seconds` is each worker's initialisation time. The caller counts the
        solves.
        """
        if not self._should_dispatch(task_count, setup_seconds):
            return [self._run_locally(build_item(slice(0, task_count)), task_count)]
        assert self._runner is not None
        pool, threads = self._evaluator.pool, get_blas_thread_count()
        slice_count = task_count if is_uneven else min(task_count, pool.worker_count)
        boundaries = np.linspace(0, task_count, 1 + slice_count).astype(int)
        requests = (
            _TaskRequest(build_item(slice(*pair)), threads)
            for pair in pairwise(boundaries.tolist())
        )
        reports = dict(pool.apply_function(self._runner, requests))
        self._time_estimator.record_time(
            sum(report.seconds for report in reports.values()), task_count
        )
        return [_get_result(reports[i]) for i in range(len(reports))]

    def evaluate_rows(self, x: Floats) -> tuple[Floats, float]:
        """Return the function's rows for the rows of `x`, and their time in a single process."""
        start_time, blocks = time.perf_counter(), self.map_slices(len(x), x.__getitem__)
        if len(blocks) == 1:
            return blocks[0], time.perf_counter() - start_time
        return np.concatenate(blocks), self._time_estimator.seconds_per_task * len(x)

    def iter_stages(
        self, keys: Sequence[bytes], items: Sequence[Any], is_portable: bool = True
    ) -> Generator[list[Array], None, None]:
        """Yield the arrays for each of `items`, checkpointed as a stage under its entry in `keys`.

        Workers, used only if `is_portable`, compute ahead of the caller. Results that the caller
        never consumes are not counted.
        """
        evaluator, reports = self._evaluator, dict[int, _TaskReport]()
        report_stream: Generator[tuple[int, _TaskReport], None, None] | None = None
        uncommitted_seconds = 0.0  # worker time, which accumulates faster than elapsed time
        # One thread per worker avoids oversubscription. A black box keeps the user's setting.
        threads = get_blas_thread_count() if evaluator.model.is_black_box else 1

        def compute_arrays() -> Sequence[Array]:
            """Return the arrays of item `i`, from this process or from a worker's report."""
            nonlocal report_stream, uncommitted_seconds
            if report_stream is None and is_portable and self._should_dispatch(len(items) - i):
                report_stream = self._iter_reports(items, i, threads)
            if report_stream is None:
                with limit_blas_threads(threads):
                    return self._run_locally(items[i], 1)
            while i not in reports:
                reports.update([next(report_stream)])
            uncommitted_seconds += reports[i].seconds
            return self._merge_report(reports.pop(i))

        try:
            for i in range(len(keys)):
                arrays = evaluator.run_stage(keys[i], compute_arrays)
                if uncommitted_seconds > COMMIT_INTERVAL_SECONDS:
                    evaluator.checkpoint.commit()
                    uncommitted_seconds = 0.0
                yield arrays
        finally:
            if report_stream is not None:
                report_stream.close()

    def _iter_reports(
        self, items: Sequence[Any], start_index: int, threads: int
    ) -> Generator[tuple[int, _TaskReport], None, None]:
        """Yield (index, report) for `items[start_index:]`, in the order of completion."""
        assert self._runner is not None
        counter = self._evaluator.counter

        def build_request(item: Any) -> _TaskRequest:
            """Return the request for `item`, with the budget that remains now."""
            remaining_seconds = counter.deadline - time.perf_counter()
            return _TaskRequest(
                item, threads, counter.solves, counter.max_solves, remaining_seconds
            )

        with closing(
            self._evaluator.pool.apply_function(
                self._runner, map(build_request, items[start_index:])
            )
        ) as reports:
            yield from ((start_index + i, report) for i, report in reports)

    def _merge_report(self, report: _TaskReport) -> Any:
        """Add the time and the solve counts of `report` to the run, and return its result."""
        self._time_estimator.record_time(report.seconds, 1)
        self._evaluator.counter.merge_counts(report.counter)
        self._evaluator.history.append_history(report.history)
        return _get_result(report)


def _get_result(report: _TaskReport) -> Any:
    """Return the result in `report`, or raise its exception."""
    if report.error is not None:
        raise report.error
    return report.result
