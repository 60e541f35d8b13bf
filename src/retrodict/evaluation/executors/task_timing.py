"""Timing of tasks, which decides whether they run on workers but never affects their results."""

WORKER_STARTUP_SECONDS = 1.5  # approximate time for workers to load and compile a model
MIN_TASK_SECONDS = 2e-4  # below this, transferring a task's data costs as much as the task
MIN_LOCAL_BATCH_SECONDS, MIN_REMOTE_BATCH_SECONDS = 0.01, 0.1  # several round trips


class TaskTimeEstimator:
    """The recent time per task of one kind."""

    def __init__(self, is_remote: bool) -> None:
        self._min_batch_seconds = MIN_REMOTE_BATCH_SECONDS if is_remote else MIN_LOCAL_BATCH_SECONDS
        self.seconds_per_task = self._latest_seconds = self._cumulative_seconds = 0.0

    def record_time(self, seconds: float, task_count: int) -> None:
        """Record that `task_count` tasks took `seconds` in total.

        The estimate is the smaller of the last two measurements, since either may include
        compilation.
        """
        if task_count:
            self.seconds_per_task = min(self._latest_seconds, seconds / task_count)
            self._latest_seconds = seconds / task_count
            self._cumulative_seconds += self.seconds_per_task * task_count

    def should_parallelise(self, task_count: int, setup_seconds: float = 0.0) -> bool:
        """Return whether `task_count` tasks are expected to finish sooner on workers.

        `setup_seconds` is the initialisation time of each worker. The result is False until the
        cumulative task time, including this batch, reaches `WORKER_STARTUP_SECONDS`.
        """
        batch_seconds = self.seconds_per_task * task_count
        exceeds_overhead = (
            self.seconds_per_task >= MIN_TASK_SECONDS
            and batch_seconds >= self._min_batch_seconds + 2 * setup_seconds
        )
        amortises_startup = self._cumulative_seconds + batch_seconds >= WORKER_STARTUP_SECONDS
        return task_count > 1 and exceeds_overhead and amortises_startup
