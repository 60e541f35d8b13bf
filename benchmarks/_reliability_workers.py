"""Long-lived worker processes that run the suite's tasks under a hard timeout."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import wait

import psutil
from _reliability_tasks import Task, build_crash_record, run_task

import retrodict as rd

# Compiled programs accumulate, so a worker is replaced once it exceeds either limit.
MAX_TASKS_PER_WORKER, MAX_WORKER_BYTES = 100, 2.5e9
# Added to `max_seconds` for the hard timeout. It covers start-up and the reference.
TIMEOUT_MARGIN_SECONDS = 120.0
# NPROC sets the size of XLA's thread pool.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NPROC")


def initialise_libraries() -> None:
    """Import retrodict's lazy modules and start JAX, so that no case's time includes either."""
    rd.Differentiable(lambda value: 2 * value)(value=1.0)
    rd.invert  # noqa: B018


def serve_tasks(connection, temporary_directory: str, run_function: Callable) -> None:
    # A run that exhausts its budget leaves a recovery checkpoint in the temporary directory.
    tempfile.tempdir = temporary_directory
    initialise_libraries()
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            connection.send(run_function(connection.recv()))


class Worker:
    def __init__(self, run_function: Callable):
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        arguments = child_connection, self.directory.name, run_function
        self.process = context.Process(target=serve_tasks, args=arguments)
        self.process.start()
        child_connection.close()
        self.task_count = 0

    def submit_task(self, task: Task, timeout_margin: float) -> None:
        self.task, self.start_time = task, time.monotonic()
        self.deadline = self.start_time + task.max_seconds + timeout_margin
        self.task_count += 1
        self.connection.send(task)

    def poll_record(self) -> dict | None:
        """Return the task's record, or None while it runs. A dead or hung worker is terminated."""
        seconds = time.monotonic() - self.start_time
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, OSError):
            self.process.join(1)
            message = f"The worker died with exit code {self.process.exitcode}."
        else:
            if time.monotonic() < self.deadline:
                return None
            message = f"The worker was killed after {seconds:.0f} s without a result."
        self.terminate_process()
        return build_crash_record(self.task, message, seconds)

    def is_reusable(self) -> bool:
        return (
            self.process.is_alive()
            and self.task_count < MAX_TASKS_PER_WORKER
            and psutil.Process(self.process.pid).memory_info().rss < MAX_WORKER_BYTES
        )

    def terminate_process(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()
        self.directory.cleanup()


def run_tasks(
    tasks: Iterable[Task],
    process_count: int,
    run_function: Callable = run_task,
    timeout_margin: float = TIMEOUT_MARGIN_SECONDS,
) -> Iterator[dict]:
    """Start `tasks` in order on `process_count` workers, and yield each record as it completes."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    pending_tasks, workers = deque(tasks), []
    try:
        while pending_tasks or workers:
            while pending_tasks and len(workers) < process_count:
                workers.append(Worker(run_function))
                workers[-1].submit_task(pending_tasks.popleft(), timeout_margin)
            timeout = min(worker.deadline for worker in workers) - time.monotonic()
            wait([worker.connection for worker in workers], max(timeout, 0))
            for worker in list(workers):
                if (record := worker.poll_record()) is None:
                    continue
                yield record
                if pending_tasks and worker.is_reusable():
                    worker.submit_task(pending_tasks.popleft(), timeout_margin)
                else:
                    worker.terminate_process()
                    workers.remove(worker)
    finally:
        for worker in workers:
            worker.terminate_process()
