"""Worker processes on this machine, each of which can die and be replaced alone."""

import os
import secrets
import signal
import threading
import time
from collections.abc import Hashable
from concurrent.futures import BrokenExecutor, Future
from contextlib import closing
from typing import Any

from retrodict.errors import InputError
from retrodict.evaluation.executors.worker import (
    WorkerLost,
    WorkerPayload,
    encode_request,
    serve_request,
)
from retrodict.numerics.heap import MAX_HEAP_BLOCK_BYTES
from retrodict.system.jobs import Job

_payload: WorkerPayload  # set once in each worker


def _initialise_worker(payload: WorkerPayload, parent_pid: int, job_name: str) -> None:
    """Store `payload` in this worker, and make the worker exit with its parent."""
    global _payload
    _payload = payload
    signal.signal(signal.SIGINT, lambda *_: None)  # on Ctrl-C the parent stops the workers
    if os.name == "nt":
        # The parent then has the only handle. If it has died, closing this kills the worker.
        with closing(Job(job_name, allows_breakaway=True)) as job:
            job.add_current_process()
    else:
        threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _build_environment() -> dict[str, str]:
    """Return the environment variables to set in each worker."""
    environment = {
        # JAX would otherwise claim most of a GPU's memory in every worker.
        "XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
        # loky takes a growth of 300 MB for a leak, and would replace the worker and its model.
        "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    }
    # An inherited threshold stops glibc from adapting its own, which `numerics.heap` relies on.
    if "MALLOC_TRIM_THRESHOLD_" in os.environ:
        environment["MALLOC_MMAP_THRESHOLD_"] = str(MAX_HEAP_BLOCK_BYTES)
        environment["MALLOC_TRIM_THRESHOLD_"] = str(2 * MAX_HEAP_BLOCK_BYTES)
    return environment


def _exit_with_parent(parent_pid: int) -> None:
    """Exit once `parent_pid` has ended, since a killed parent cannot stop its workers."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _serve_message(message: bytes) -> bytes:
    """Return this worker's reply to `message`."""
    return serve_request(_payload, message)


def _do_nothing(solver: Any, item: None) -> None:
    """Do nothing, as a task that makes a worker load its payload."""


class ProcessBackend:
    """A `WorkerBackend` with one executor for each worker, since a death breaks its executor."""

    def __init__(self, payload: WorkerPayload, worker_count: int) -> None:
        self._payload, self._worker_count = payload, worker_count
        self._executors: dict[Hashable, Any] = {}
        self._job_name = f"retrodict-{secrets.token_hex(8)}"
        self._job = Job(self._job_name, allows_breakaway=True) if os.name == "nt" else None

    def list_workers(self) -> list[Hashable]:
        """Return the index of every worker, after starting those that have no process."""
        for worker in range(self._worker_count):
            if worker not in self._executors:
                self._start_worker(worker)
        return list(range(self._worker_count))

    def _start_worker(self, worker: Hashable) -> None:
        """Start the process of `worker`, or raise `InputError`."""
        from loky import ProcessPoolExecutor

        try:
            self._executors[worker] = executor = ProcessPoolExecutor(
                1,
                initializer=_initialise_worker,
                initargs=(self._payload, os.getpid(), self._job_name),
                env=_build_environment(),
            )
            executor.submit(
                _serve_message, encode_request(_do_nothing, None)
            )  # workers load in parallel
        except OSError as error:
            raise InputError(
                f"{self._worker_count} worker processes cannot be started ({error}). Ask for fewer."
            ) from None

    def submit_task(self, worker: Hashable, message: bytes) -> Future[bytes]:
        """Send `message` to `worker`, restarted if it has died, and return the reply's future."""
        try:
            return self._executors[worker].submit(_serve_message, message)
        except BrokenExecutor:
            self._executors.pop(worker).shutdown(kill_workers=True)
            self._start_worker(worker)
            return self.submit_task(worker, message)

    def get_reply(self, future: Future[bytes]) -> bytes:
        """Return the reply of a completed `future`, or raise `WorkerLost`."""
        try:
            return future.result()
        except BrokenExecutor as error:
            raise WorkerLost("the model crashed it, or it ran out of memory") from error

    def cancel_task(self, future: Future[bytes]) -> None:
        """Do nothing: the worker already has the task, and only `close` stops it."""

    def close(self) -> None:
        """Kill the worker processes."""
        while self._executors:
            self._executors.popitem()[1].shutdown(kill_workers=True)
        if self._job is not None:
            self._job.close()
            self._job = None
