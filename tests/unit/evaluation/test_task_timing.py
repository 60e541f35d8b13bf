"""The decision to parallelise a task, from its measured times."""

from retrodict.evaluation.executors import task_timing


def test_only_repeatedly_expensive_tasks_are_parallelised():
    estimator = task_timing.TaskTimeEstimator(is_remote=False)
    estimator.record_time(30, 4)  # compiling
    assert not estimator.should_parallelise(4)
    estimator.record_time(4, 4)
    assert estimator.should_parallelise(4)
    assert not estimator.should_parallelise(1)
    assert not estimator.should_parallelise(4, setup_seconds=3)
    estimator.record_time(1e-3, 4)
    assert not estimator.should_parallelise(4)
