"""Execution of tasks on a solver, in this process or on workers that each hold a copy of it."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from retrodict.errors import ModelError
from retrodict.evaluation.executors.cluster import Cluster, DaskBackend
from retrodict.evaluation.executors.processes import ProcessBackend
from retrodict.evaluation.executors.task_timing import TaskTimeEstimator
from retrodict.evaluation.executors.worker import (
    CACHE_MISS_REPLY,
    WorkerLost,
    WorkerPaused,
    WorkerPayload,
    decode_reply,
    encode_request,
)
from retrodict.evaluation.forward_model import SolveOutcome
from retrodict.evaluation.requests import Request
from retrodict.evaluation.solver import Solver
from retrodict.evaluation.warm_starts import Guess
from retrodict.numerics.arrays import Floats
from retrodict.numerics.backend import use_double_precision

Item = TypeVar("Item")
T = TypeVar("T")
Job = tuple[Floats, Guess]
SECONDS_PER_MESSAGE = 0.02  # cheap solves are sent in groups of about this duration
POLL_SECONDS = 0.1
MAX_WORKER_DEATHS = 3  # while processing one item


class WorkerBackend(Protocol):
    """Workers that each hold the same `WorkerPayload`."""

    def list_workers(self) -> list[Hashable]:
        """Return the workers that can accept a request. This is polled while waiting."""

    def submit_task(self, worker: Hashable, message: bytes) -> Future[bytes]:
        """Send `message` to `worker`, and return the future of its reply."""

    def get_reply(self, future: Future[bytes]) -> bytes:
        """Return the reply of a completed `future`, or raise `WorkerLost`."""

    def cancel_task(self, future: Future[bytes]) -> None:
        """Cancel `future`, if that is still possible."""

    def close(self) -> None:
        """Release the workers."""


@dataclass(frozen=True)
class _SolveTask:
    """The task of solving `request` for a group of jobs."""

    request: Request

    def __call__(self, solver: Solver, jobs: Sequence[Job]) -> list[SolveOutcome]:
        """Return the outcome of each of `jobs`, from the worker's `solver`."""
        return list(solver.run_solves(self.request, jobs))


class Pool:
    """Runs a solver's jobs. The results do not depend on the number of workers."""

    def __init__(self, solver: Solver, workers: int | Cluster) -> None:
        self._solver, self._workers = solver, workers
        self._backend: WorkerBackend | None = None
        self._seconds_per_solve = SECONDS_PER_MESSAGE
        self._time_estimators: dict[str, TaskTimeEstimator] = {}
        self.uses_single_worker = False  # whether one worker does a whole batch

    @property
    def is_remote(self) -> bool:
        """Whether the workers are a Dask cluster's."""
        return isinstance(self._workers, Cluster)

    @property
    def is_in_process(self) -> bool:
        """Whether the work is done in this process."""
        return self._workers == 1

    @property
    def worker_count(self) -> int:
        """The number of workers, at least 1. That of a cluster may change at any time."""
        return self._workers.worker_count if isinstance(self._workers, Cluster) else self._workers

    def apply_function(
        self, function: Callable[[Solver, Item], T], items: Iterable[Item]
    ) -> Generator[tuple[int, T], None, None]:
        """Yield each item's index and `function(solver, item)`, in order of completion.

        A worker has one item at a time, and `items` is consumed only as workers become idle. An
        item whose worker dies is run again, so `function` must be idempotent.
        """
        if not self.is_in_process:
            yield from _distribute_items(self.start_workers(), function, items)
            return
        for i, item in enumerate(items):
            with use_double_precision():
                result = function(self._solver, item)
            yield i, result

    def map_solves(
        self, request: Request, jobs: Sequence[Job]
    ) -> Iterator[tuple[int, SolveOutcome]]:
        """Yield the index and outcome of `request` for each of `jobs`, in order of completion."""
        if self.is_in_process:
            return enumerate(self._solver.run_solves(request, jobs))
        return self._map_on_workers(request, jobs)

    def _map_on_workers(
        self, request: Request, jobs: Sequence[Job]
    ) -> Iterator[tuple[int, SolveOutcome]]:
        """Send `jobs` to the workers in groups, and yield each index and outcome of `request`."""
        if not jobs:
            return
        jobs_per_message = int(SECONDS_PER_MESSAGE / self._seconds_per_solve)
        jobs_per_worker = -(-len(jobs) // self.worker_count)
        group_size = max(1, min(jobs_per_message, jobs_per_worker))
        group_size = max(group_size, len(jobs) * self.uses_single_worker)
        groups = (jobs[i : i + group_size] for i in range(0, len(jobs), group_size))
        for i, outcomes in self.apply_function(_SolveTask(request), groups):
            self._seconds_per_solve = max(
                sum(outcome.seconds for outcome in outcomes) / len(outcomes), 1e-6
            )
            yield from enumerate(outcomes, i * group_size)

    def get_time_estimator(self, kind: str) -> TaskTimeEstimator:
        """Return the estimator for one `kind` of task that may run locally or on workers."""
        return self._time_estimators.setdefault(kind, TaskTimeEstimator(self.is_remote))

    def start_workers(self) -> WorkerBackend:
        """Return the backend, started if necessary. An unpicklable model raises `InputError`."""
        if self._backend is None:
            payload, workers = WorkerPayload(self._solver), self._workers
            self._backend = (
                DaskBackend(payload, workers)
                if isinstance(workers, Cluster)
                else ProcessBackend(payload, workers)
            )
        return self._backend

    def close(self) -> None:
        """Stop any workers. A later task starts them again."""
        if self._backend is not None:
            self._backend.close()
            self._backend = None


def _distribute_items(
    backend: WorkerBackend, function: Callable[[Solver, Any], Any], items: Iterable[Any]
) -> Iterator[tuple[int, Any]]:
    """Yield each item's index and result, keeping every worker busy with one item."""
    unread_items, death_counts = enumerate(items), Counter[int]()
    queued_items = deque[tuple[int, Any]]()
    running: dict[Future[bytes], tuple[Hashable, int, Any]] = {}

    def has_work() -> bool:
        """Return whether an item is queued, after reading the next one if necessary."""
        if not queued_items and (next_item := next(unread_items, None)):
            queued_items.append(next_item)
        return bool(queued_items)

    def submit_item(worker: Hashable, i: int, item: Any, includes_function: bool = False) -> None:
        """Send `item`, whose index is `i`, to `worker`."""
        future = backend.submit_task(worker, encode_request(function, item, includes_function))
        running[future] = worker, i, item

    def collect_result(future: Future[bytes]) -> Iterator[tuple[int, Any]]:
        """Yield the index and result of `future`, or arrange for its item to be repeated."""
        worker, i, item = running.pop(future)
        try:
            reply = backend.get_reply(future)
        except WorkerLost as error:
            death_counts[i] += not isinstance(error, WorkerPaused)
            if death_counts[i] == MAX_WORKER_DEATHS:
                raise ModelError(
                    f"A worker process died {MAX_WORKER_DEATHS} times on the same job: {error}. "
                    "Run with workers=1 to see the model's own error."
                ) from error
            queued_items.appendleft((i, item))
            return
        if reply == CACHE_MISS_REPLY:
            submit_item(worker, i, item, includes_function=True)
        else:
            yield i, decode_reply(reply)

    try:
        while running or has_work():
            busy_workers = {worker for worker, _, _ in running.values()}
            for worker in backend.list_workers():
                if worker not in busy_workers and has_work():
                    submit_item(worker, *queued_items.popleft())
            if not running:
                time.sleep(POLL_SECONDS)
            wait(running, POLL_SECONDS, FIRST_COMPLETED)
            for future in [future for future in running if future.done()]:
                yield from collect_result(future)
    finally:
        for future in running:
            backend.cancel_task(future)
