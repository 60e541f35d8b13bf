"""Workers, local and on a Dask cluster whose scheduler and workers are processes of their own."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from clusters import DecayModel, LoopbackCluster, make_decay_problem, read_words
from distributed import Client, Status, get_worker
from typer.testing import CliRunner

import retrodict as rd
from retrodict.cli.commands import app
from retrodict.evaluation.executors import cluster
from retrodict.inference.settings import Settings, open_context

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs signals"),
    pytest.mark.usefixtures("without_reports"),
]

ESS = 100  # the tests compare draws for equality, so short chains suffice


def invert_decay(model=None, **options):
    return rd.invert(make_decay_problem(model), seed=0, ess=ESS, **options)


@pytest.fixture(scope="module")
def serial_result():
    return invert_decay()


def assert_same_draws(result, serial_result):
    assert result.posterior.equals(serial_result.posterior)
    assert result.summary["failed_solves"] == 0


def wait_until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("The condition was still false after 30 seconds.")


def assert_no_tasks(client):
    wait_until(
        lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    )
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))


def test_a_cluster_gives_the_same_draws_and_builds_the_model_once(client, serial_result, tmp_path):
    result = invert_decay(DecayModel(tmp_path), workers=client)
    assert_same_draws(result, serial_result)
    assert result.summary["full_solves"] == serial_result.summary["full_solves"]
    workers = sorted(map(str, client.run(os.getpid).values()))
    assert (
        sorted(read_words(tmp_path / "built"))
        == sorted(set(read_words(tmp_path / "solved")))
        == workers
    )
    assert_no_tasks(client)


def run_exclusively(directory, solver, item):
    """Return `item` times the parameter count; raise if this process is running another item."""
    (marker := directory / str(os.getpid())).mkdir()
    time.sleep(0.02)
    marker.rmdir()
    if item == "bad":
        raise rd.InputError("not that one")
    return item * solver.layout.size


def test_threads_of_a_worker_take_turns_and_errors_arrive_unchanged(client, tmp_path):
    function, settings = partial(run_exclusively, tmp_path), Settings(workers=client)
    with (
        open_context(make_decay_problem(), settings) as one,
        open_context(make_decay_problem(), settings) as other,
    ):
        pools = one.full.evaluator.pool, other.full.evaluator.pool
        assert (pools[0].is_remote, pools[0].worker_count, one.worker_count) == (True, 2, 2)
        paired_replies = zip(
            *(pool.apply_function(function, range(6)) for pool in pools), strict=True
        )
        for replies in zip(*paired_replies, strict=True):
            assert dict(replies) == {i: 2 * i for i in range(6)}
        with pytest.raises(rd.InputError, match=r"^not that one$"):
            list(pools[0].apply_function(function, [1, "bad"]))
    assert_no_tasks(client)


def test_a_job_leaves_a_worker_that_dask_has_paused(client):
    """Dask pauses a worker that is low on memory. A job that has started there still finishes."""
    paused_address = min(client.nthreads())

    def set_status(status, dask_worker):
        dask_worker.status = status

    def pause_worker(solver, item):
        if (worker := get_worker()).address == paused_address:
            worker.loop.add_callback(set_status, Status.paused, worker)
        time.sleep(0.02)
        return worker.address

    with open_context(make_decay_problem(), Settings(workers=client, max_seconds=100)) as run:
        try:
            job_counts = Counter(
                address
                for _, address in run.full.evaluator.pool.apply_function(pause_worker, range(8))
            )
        finally:
            client.run(set_status, Status.running)
    assert (job_counts.total(), job_counts[paused_address]) == (8, 1)
    assert_no_tasks(client)


def test_an_interrupt_cancels_what_has_not_begun(client, tmp_path):
    def interrupt_run():
        with open_context(
            make_decay_problem(DecayModel(tmp_path)), Settings(workers=client)
        ) as run:
            for _ in run.full.evaluator.pool.apply_function(
                lambda s, k: s.model(a=1, k=k), range(100)
            ):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_run()
    assert_no_tasks(client)
    assert len(read_words(tmp_path / "solved")) <= 2


def test_a_killed_local_worker_changes_nothing(serial_result, tmp_path):
    assert_same_draws(
        invert_decay(DecayModel(tmp_path, kill_at_solve=40), workers=2),
        serial_result,
    )
    assert list(Counter(read_words(tmp_path / "built")).values()) == [1, 1, 1]


@pytest.mark.slow
def test_a_job_that_kills_every_worker_is_an_error():
    with pytest.raises(rd.InputError, match="died 3 times on the same job"):
        rd.invert(make_decay_problem(lambda a, k: os._exit(1)), seed=0, workers=2)


def test_late_workers_a_killed_one_and_a_lost_scheduler(client, serial_result, tmp_path, capsys):
    out = tmp_path / "out"
    with (
        LoopbackCluster(tmp_path) as temporary_cluster,
        closing(Client(temporary_cluster.address, set_as_default=False)) as temporary_client,
    ):
        with pytest.raises(rd.NotConverged, match="max_seconds"):
            rd.invert(
                make_decay_problem(),
                seed=0,
                workers=temporary_client,
                max_seconds=0.2,
                progress=True,
            )
        assert capsys.readouterr().err.count("Waiting for workers") == 1

        temporary_cluster.add_workers(2)
        assert_same_draws(
            invert_decay(DecayModel(tmp_path, kill_at_solve=40), workers=temporary_client),
            serial_result,
        )
        assert [worker.poll() for worker in temporary_cluster.workers].count(-9) == 1

        (directory := tmp_path / "second").mkdir()
        model = DecayModel(directory, kill_at_solve=400, target_pid=temporary_cluster.scheduler.pid)
        with pytest.raises(rd.NotConverged, match=r"scheduler .* was lost.*resumes"):
            invert_decay(model, workers=temporary_client, out=out)
    assert_resumes(client, serial_result, out)


def assert_resumes(client, serial_result, out):
    assert_same_draws(
        invert_decay(DecayModel(out), workers=client, out=out),
        serial_result,
    )
    assert len(read_words(out / "solved")) < serial_result.summary["full_solves"]


def test_a_silent_scheduler_counts_as_lost(client, nodes, monkeypatch):
    monkeypatch.setattr(cluster, "MAX_UNANSWERED_POLLS", 3)
    with open_context(make_decay_problem(), Settings(workers=client)) as run:
        nodes.scheduler.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(rd.RetrodictError, match="was lost"):
                run.full.compute_misfit(np.zeros((4, 2)))
        finally:
            nodes.scheduler.send_signal(signal.SIGCONT)
    assert_no_tasks(client)


PROJECT = """
[model]
python = "model.py:model"
[parameters]
a = { prior = "lognormal", median = 1, sigma = 1 }
k = { prior = "uniform", low = 0, high = 3 }
[data]
file = "data.csv"
observed = "y"
[noise]
sd = 0.1
"""


def test_the_command_is_killed_and_resumes(client, nodes, serial_result, tmp_path):
    (tmp_path / "model.py").write_text(
        "from pathlib import Path\nfrom clusters import DecayModel\n\n"
        "def model(a, k):\n    return DecayModel(Path(__file__).parent, block_at_solve=600)(a, k)\n"
    )
    (tmp_path / "data.csv").write_text(
        "\n".join(["y", *map(repr, make_decay_problem().data.tolist())])
    )
    (tmp_path / "problem.toml").write_text(PROJECT)
    arguments = ["run", str(tmp_path / "problem.toml"), "--out", str(tmp_path / "out")]
    arguments += ["--scheduler", nodes.address, "--ess", str(ESS)]
    with subprocess.Popen([sys.executable, "-m", "retrodict", *arguments], env=nodes.env) as first:
        try:
            wait_until((tmp_path / "held").exists)
        finally:
            first.kill()
            (tmp_path / "released").touch()
    assert_no_tasks(client)
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert_same_draws(rd.load(tmp_path / "out"), serial_result)


def test_mistakes_are_named(client, nodes, monkeypatch, tmp_path):
    def run_demo(*options):
        arguments = ["demo", "elliptic", "--out", str(tmp_path), "--scheduler", *options]
        CliRunner().invoke(app, arguments, catch_exceptions=False)

    with pytest.raises(rd.InputError, match=r"pass distributed\.Client"):
        rd.invert(make_decay_problem(), workers=nodes.address)
    with pytest.raises(rd.InputError, match="not both"):
        run_demo(nodes.address, "--workers", "2")
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        for address in (
            f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}",
            "nonsense://127.0.0.1:1",
            "",
        ):
            with pytest.raises(rd.InputError, match="No Dask scheduler answers"):
                run_demo(address)
    client.close()
    with pytest.raises(rd.InputError, match="closed"):
        rd.invert(make_decay_problem(), workers=client)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(rd.InputError, match="pip install distributed"):
        run_demo(nodes.address)


def test_a_model_that_workers_cannot_import_is_named(client, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def model(a, k):\n    return [a] * 9\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(rd.InputError, match=r"could not be loaded on a worker.*only_here"):
        rd.invert(make_decay_problem(__import__("only_here").model), workers=client)


def test_the_least_memory_of_the_workers_is_known(client):
    def set_limits(min_limit, dask_scheduler):
        for i, worker in enumerate(dask_scheduler.workers.values(), 1):
            worker.memory_limit = i * min_limit

    with open_context(make_decay_problem(), Settings(workers=client)) as run:
        assert run.posteriors.workers.get_min_memory_limit() is None
        client.run_on_scheduler(set_limits, 3e9)
        try:
            assert run.posteriors.workers.get_min_memory_limit() == 3e9
        finally:
            client.run_on_scheduler(set_limits, 0)
