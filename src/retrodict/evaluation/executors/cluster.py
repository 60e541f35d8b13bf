"""Workers on a Dask cluster.

Every call to Dask is a coroutine on the client's event loop, so that the caller never blocks on a
lost scheduler. A model is ordinary Dask data, which the cluster frees when its client releases it
or is killed.
"""

import sys
import time
import uuid
from collections.abc import Callable, Coroutine, Hashable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar, Union

from retrodict.errors import InputError, Interrupted
from retrodict.evaluation.executors.worker import (
    WorkerLost,
    WorkerPaused,
    WorkerPayload,
    serve_request,
)

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")
Workers: TypeAlias = Union[int, "Client"]

CONNECT_TIMEOUT_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.25  # between requests for the scheduler's list of workers
MAX_UNANSWERED_POLLS = 240  # after this many intervals without a reply, the scheduler is lost
WORKER_LOST_CAUSES = (
    "the model crashed it, it ran out of memory, it lacks retrodict, or a solve held Python's "
    "lock for longer than Dask's worker-ttl"
)


def is_client(workers: object) -> TypeGuard["Client"]:
    """Return whether `workers` is a Dask client, without importing Dask."""
    return "distributed" in sys.modules and isinstance(workers, sys.modules["distributed"].Client)


@contextmanager
def connect_client(address: str) -> Iterator["Client"]:
    """Yield a client of the scheduler at `address`, and close it on exit."""
    try:
        from distributed import Client
        from distributed.comm import get_address_host_port
    except ImportError:
        raise InputError("A scheduler needs Dask: pip install distributed.") from None
    try:
        get_address_host_port(address, strict=False)  # Client hangs on some malformed addresses
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r} ({error}). Give the address that it "
            "printed when it started, such as tcp://127.0.0.1:8786."
        ) from None
    try:
        yield client
    finally:
        with suppress(OSError):  # the scheduler may be unreachable
            client.close(timeout=2)


class Cluster:
    """A user's Dask client and its current list of workers.

    While a run waits, `notify` receives status messages and `check_progress` may raise to stop it.
    """

    def __init__(
        self, client: "Client", notify: Callable[[str], None], check_progress: Callable[[], None]
    ) -> None:
        if client.asynchronous:
            raise InputError("workers must be a blocking Client, not one with asynchronous=True.")
        if client.status != "running" or client.scheduler is None:
            raise InputError(f"workers is a Dask client that is {client.status}. Make a new one.")
        self.client, self._notify, self._check_progress = client, notify, check_progress
        self._address, self._scheduler = client.scheduler.address, client.scheduler
        self._workers: list[Hashable] = []
        # Dask starts no task on a worker that is short of memory or retiring, possibly permanently.
        self.paused_workers: set[Hashable] = set()
        self._pending_poll: Future[tuple[list[Hashable], set[Hashable]]] | None = None
        self._last_poll_time = -POLL_INTERVAL_SECONDS
        self._unanswered_polls = 0
        self._is_waiting = False
        self._poll_workers()
        wait([self._pending_poll] if self._pending_poll else [], CONNECT_TIMEOUT_SECONDS)

    @property
    def worker_count(self) -> int:
        """The number of workers at the latest poll, and at least 1."""
        with suppress(Interrupted):
            self._poll_workers()
        return max(len(self._workers), 1)

    def list_workers(self) -> list[Hashable]:
        """Return the workers that accept tasks. Raises on a lost scheduler or a spent budget."""
        self._poll_workers()
        if not self._workers and not self._is_waiting:
            reason = " Those there are short of memory, or retiring." * bool(self.paused_workers)
            self._notify(f"Waiting for workers to join the scheduler at {self._address}.{reason}")
        self._is_waiting = not self._workers
        self._check_progress()
        return self._workers

    def get_min_memory_limit(self) -> float | None:
        """Return the smallest memory limit of any worker in bytes, or None if none is known."""
        future = self.start_coroutine(self._fetch_memory_limits())
        while not wait([future], POLL_INTERVAL_SECONDS).done:
            self._poll_workers()
        return None if future.exception() else min(filter(None, future.result()), default=None)

    async def _fetch_memory_limits(self) -> list[float | None]:
        """Return each worker's memory limit from the scheduler."""
        identity = await self._scheduler.identity(n_workers=-1)
        return [worker["memory_limit"] for worker in identity["workers"].values()]

    def remove_worker(self, worker: Hashable) -> None:
        """Remove `worker` from the list until the scheduler reports it again."""
        self._workers = [other for other in self._workers if other != worker]

    def start_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedule `coroutine` on the client's event loop, and return its future."""
        import asyncio  # imported late, so that a run without Dask does not load it

        try:
            self._require_scheduler()
        except Interrupted:
            coroutine.close()
            raise
        return asyncio.run_coroutine_threadsafe(coroutine, self.client.loop.asyncio_loop)  # type: ignore[union-attr]

    def _require_scheduler(self) -> None:
        """Raise `Interrupted` if the connection to the scheduler is lost."""
        if self.client.status != "running" or self._unanswered_polls >= MAX_UNANSWERED_POLLS:
            raise Interrupted(f"the connection to the Dask scheduler at {self._address} was lost")

    def _poll_workers(self) -> None:
        """Collect the result of a finished poll, and start another if one is due. Never blocks."""
        if self._pending_poll is not None and self._pending_poll.done():
            poll, self._pending_poll = self._pending_poll, None
            try:
                (self._workers, self.paused_workers), self._unanswered_polls = poll.result(), 0
            except (OSError, RuntimeError, CancelledError):
                self._unanswered_polls += 1
        self._require_scheduler()
        if (now := time.perf_counter()) > self._last_poll_time + POLL_INTERVAL_SECONDS:
            # Count intervals, not seconds: this process may itself have been busy or suspended.
            self._last_poll_time = now
            self._unanswered_polls = self._unanswered_polls + (self._pending_poll is not None)
            self._pending_poll = self._pending_poll or self.start_coroutine(self._fetch_addresses())

    async def _fetch_addresses(self) -> tuple[list[Hashable], set[Hashable]]:
        """Return the addresses of the running workers and of the paused workers."""
        running = await self._scheduler.ncores_running()
        return sorted(running), {*await self._scheduler.ncores()} - {*running}

    def close(self) -> None:
        """Cancel any pending poll. The client stays open."""
        if self._pending_poll is not None:
            _cancel_future(self._pending_poll)


def _cancel_future(future: Future[Any]) -> None:
    """Cancel `future`, even if its event loop has closed."""
    with suppress(RuntimeError):  # the client's loop has closed
        future.cancel()


class DaskBackend:
    """A worker backend on a cluster. Each task is pinned to a worker with its own model copy.

    By default Dask would run one task for each thread of a worker, and drop idle copies.
    """

    def __init__(self, payload: WorkerPayload, cluster: Cluster) -> None:
        self._payload, self._cluster = payload, cluster
        self._copies: dict[Hashable, Any] = {}  # the future of each worker's payload
        self._worker_by_future: dict[Future[bytes], Hashable] = {}

    def list_workers(self) -> list[Hashable]:
        """Return the available workers, and cancel the tasks of workers that have left."""
        workers = self._cluster.list_workers()
        for future, worker in self._worker_by_future.items():
            if worker not in workers and worker not in self._cluster.paused_workers:
                _cancel_future(future)
        return workers

    def submit_task(self, worker: Hashable, message: bytes) -> Future[bytes]:
        """Send `message` to `worker`, and return the future of its reply."""
        future = self._cluster.start_coroutine(self._run_request(worker, message))
        self._worker_by_future[future] = worker
        return future

    async def _run_request(self, worker: Hashable, message: bytes) -> bytes:
        """Return the reply of `worker` to `message`, sending it the payload first if necessary."""
        import asyncio

        client: Any = self._cluster.client
        if worker not in self._copies or self._copies[worker].status != "finished":
            transfer = client.scatter(self._payload, [worker], hash=False, asynchronous=True)
            # A cancelled transfer would leave a copy with no future by which to release it.
            self._copies[worker] = await asyncio.shield(transfer)
        key = f"retrodict-{uuid.uuid4().hex}"
        task = client.submit(
            serve_request, self._copies[worker], message, key=key, workers=[worker]
        )
        get_reply = asyncio.ensure_future(task)
        try:
            while not (await asyncio.wait([get_reply], timeout=POLL_INTERVAL_SECONDS))[0]:
                if worker in self._cluster.paused_workers and await self._is_unstarted(task):
                    raise WorkerPaused
            return get_reply.result()
        finally:
            get_reply.cancel()
            task.release()

    async def _is_unstarted(self, task: Any) -> bool:
        """Return whether `task` has not started, in which case a paused worker will not run it."""
        with suppress(KeyError):  # the scheduler has not received the task yet
            return not await self._cluster.client.call_stack(keys=[task.key]) and not task.done()
        return False

    def get_reply(self, future: Future[bytes]) -> bytes:
        """Return the result of a finished `future`, or raise `WorkerLost`."""
        worker = self._worker_by_future.pop(future)
        try:
            return future.result()
        except WorkerPaused:
            raise
        except Exception as error:  # from Dask; the function's exceptions are in the reply
            self._cluster.remove_worker(worker)
            if (copy := self._copies.pop(worker, None)) is not None:
                copy.release()
            self._cluster.list_workers()  # raises if the cause is a lost scheduler
            raise WorkerLost(WORKER_LOST_CAUSES) from error

    def cancel_task(self, future: Future[bytes]) -> None:
        """Cancel `future`, and stop tracking it."""
        self._worker_by_future.pop(future, None)
        _cancel_future(future)

    def close(self) -> None:
        """Cancel all tasks, and release every worker's payload."""
        for future in list(self._worker_by_future):
            self.cancel_task(future)
        while self._copies:
            self._copies.popitem()[1].release()
