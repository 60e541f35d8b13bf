"""An output directory on a file system whose locks fail, or hold only within one machine."""

import errno
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from problems import make_problem

import retrodict as rd
from retrodict.storage.checkpoint import CheckpointStore
from retrodict.system import lock

fcntl = pytest.importorskip("fcntl")
# Until its input ends, it holds the lease under the host name that it is given.
OWNER = """
import socket, sys
from pathlib import Path
from retrodict.system import lock

socket.gethostname = lambda: sys.argv[2]
lock.LEASE_SECONDS, lock.HEARTBEAT_SECONDS = float(sys.argv[3]), 0.02
held_lock = lock.DirectoryLock(Path(sys.argv[1], "checkpoint.sqlite"))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def shorten_heartbeat(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)


def start_process(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    return process


def disable_locks(monkeypatch, code):
    def raise_error(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", raise_error)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_the_checkpoint_takes_no_file_lock_where_they_fail(tmp_path, monkeypatch, code):
    disable_locks(monkeypatch, code)
    directory = tmp_path / "50% of it?"
    with CheckpointStore(directory) as checkpoint:
        checkpoint.set_default_metadata("answer", 42)
        with closing(sqlite3.connect(directory / "checkpoint.sqlite", timeout=0)) as reader:
            assert ("answer", "42") in reader.execute("SELECT * FROM notes").fetchall()
        with pytest.raises(rd.InputError, match=f"Another run .*process {os.getpid()}"):
            CheckpointStore(directory)
    assert os.listdir(directory) == ["checkpoint.sqlite"]


@pytest.mark.usefixtures("without_reports")
def test_a_run_resumes_and_loads_without_file_locks(tmp_path, monkeypatch):
    disable_locks(monkeypatch, errno.ENOLCK)
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, [1], 1)
    with pytest.raises(rd.NotConverged):
        rd.invert(problem, seed=0, ess=100, out=tmp_path, max_solves=100)
    result = rd.invert(problem, seed=0, ess=100, out=tmp_path)
    with (tmp_path / "posterior.nc").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # which makes any lock of HDF5's fail
        assert rd.load(tmp_path).posterior.equals(result.posterior)


@pytest.mark.parametrize(("host", "lease_seconds"), [(socket.gethostname(), 30), ("node-7", 0.6)])
def test_a_live_owner_is_respected_and_a_killed_one_is_not(
    tmp_path, monkeypatch, host, lease_seconds
):
    monkeypatch.setattr(lock, "LEASE_SECONDS", lease_seconds)
    with start_process(OWNER, tmp_path, host, lease_seconds) as owner:
        with pytest.raises(rd.InputError, match=f"process {owner.pid} on {host}"):
            CheckpointStore(tmp_path)
        owner.kill()
        while psutil.Process(owner.pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.005)
        assert (tmp_path / lock.LEASE_FILE_NAME).exists()
        start_time = time.monotonic()
        with CheckpointStore(tmp_path):
            assert time.monotonic() - start_time < 20


def test_a_copy_of_a_running_directory_can_be_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    with CheckpointStore(tmp_path / "original"):
        shutil.copytree(tmp_path / "original", tmp_path / "copy")
        CheckpointStore(tmp_path / "copy").close()


@pytest.mark.parametrize("content", [b"", b"\0" * 90], ids=["empty", "zeros"])
def test_a_corrupt_lease_expires(tmp_path, monkeypatch, content):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    (tmp_path / lock.LEASE_FILE_NAME).write_bytes(content)
    CheckpointStore(tmp_path).close()


def test_a_run_of_an_earlier_release_is_respected(tmp_path):
    script = (
        "import sqlite3, sys; database = sqlite3.connect(sys.argv[1]);"
        "database.execute('BEGIN EXCLUSIVE'); print(flush=True); sys.stdin.read()"
    )
    with (
        start_process(script, tmp_path / "checkpoint.sqlite"),
        pytest.raises(rd.InputError, match="Another run is using"),
    ):
        CheckpointStore(tmp_path)
    assert not (tmp_path / lock.LEASE_FILE_NAME).exists()


def test_a_run_that_has_lost_its_lease_writes_nothing_more(tmp_path):
    checkpoint = CheckpointStore(tmp_path)
    (tmp_path / lock.LEASE_FILE_NAME).unlink()
    time.sleep(2 * lock.HEARTBEAT_SECONDS)
    for write in (
        lambda: checkpoint.put_record(b"key", [[1.0]], should_commit=True),
        checkpoint.close,
    ):
        with pytest.raises(rd.InputError, match="has taken over"):
            write()
    with CheckpointStore(tmp_path) as checkpoint:
        assert checkpoint.is_empty
