"""Full disks, read-only directories, failed allocations and unexpected exceptions."""

import errno
import os
import pickle
import sqlite3
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from problems import make_problem

import retrodict as rd
from retrodict.errors import NotConvergedOutOfMemory
from retrodict.numerics import resource_limits
from retrodict.storage import scratch

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs resource limits and user ids"),
    pytest.mark.usefixtures("without_reports"),
]
UNPRIVILEGED_USER_ID = 65534


def build_problem(points, size=1):
    """Return a problem whose model appends its argument to `points`."""
    model = rd.BlackBox(lambda x: points.append(x) or x)
    return make_problem(model, {"x": rd.Normal(np.zeros(size), 1)}, np.ones(size), 1)


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` fail, as on a full disk. Python ignores SIGXFSZ."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def drop_privileges():
    """Make permission bits apply, which root ignores."""
    user_id = os.geteuid()
    os.seteuid(user_id or UNPRIVILEGED_USER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


def test_a_failed_save_raises_and_keeps_the_earlier_files(tmp_path):
    result = rd.invert(build_problem([]), seed=0, out=tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for byte_count in np.linspace(0, len(contents[tmp_path / "posterior.nc"]) - 1, 4):
        with pytest.raises(rd.StorageError) as caught, limit_file_size(int(byte_count)):
            result.save(tmp_path)
        assert isinstance(caught.value, OSError)
        assert caught.value.errno == errno.EFBIG
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents
    assert rd.load(tmp_path).posterior.identical(result.posterior)


def test_a_trusted_result_that_cannot_be_saved_is_on_the_exception(tmp_path, monkeypatch):
    full_disk = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr("retrodict.results.result.write_netcdf", Mock(side_effect=full_disk))
    with pytest.raises(rd.StorageError, match="No space left") as caught:
        rd.invert(build_problem([]), seed=0, out=tmp_path)
    assert caught.value.result.trusted
    assert caught.value.result.posterior.equals(rd.invert(build_problem([]), seed=0).posterior)
    assert pickle.loads(pickle.dumps(caught.value)).result.trusted


def test_a_scratch_array_on_a_full_disk_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "MAX_IN_MEMORY_ELEMENTS", 10)
    for _ in ("with posix_fallocate", "without"):
        with pytest.raises(rd.StorageError, match="The draws need"), limit_file_size(1000):
            scratch.ScratchAllocator(tmp_path).allocate_array((4, 1000))
        assert scratch.ScratchAllocator(tmp_path).allocate_array((4, 1000)).sum() == 0
        monkeypatch.delattr(os, "posix_fallocate", raising=False)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_read_only_directory_is_refused_before_any_solve(has_checkpoint):
    points = []
    problem = build_problem(points)
    with tempfile.TemporaryDirectory() as directory:
        rd.invert(problem, seed=0, out=directory if has_checkpoint else None)
        Path(directory).chmod(0o555)
        points.clear()
        with pytest.raises(rd.StorageError, match="Permission denied"), drop_privileges():
            rd.invert(problem, seed=0, out=directory)
    assert not points


@pytest.mark.parametrize("name", ["file", "file/below"])
def test_an_output_directory_that_is_a_file_is_refused(tmp_path, name):
    (tmp_path / "file").write_text("content")
    with pytest.raises(rd.StorageError, match="Cannot use"):
        rd.invert(build_problem([]), out=tmp_path / name)
    assert (tmp_path / "file").read_text() == "content"


def test_an_ess_that_cannot_fit_is_refused_before_any_solve(monkeypatch):
    points = []
    monkeypatch.setattr(resource_limits, "get_memory_limit", lambda: 10**9)
    with pytest.raises(rd.OutOfMemoryError, match="ess=50,000,000"):
        rd.invert(build_problem(points), ess=5 * 10**7)
    monkeypatch.setattr("shutil.disk_usage", lambda _: Mock(free=10**9))
    with pytest.raises(rd.StorageError, match="ess=1,000,000"):
        rd.invert(build_problem(points, size=1000), ess=10**6)
    assert not points


@pytest.mark.parametrize(
    "cause", [np.linalg.LinAlgError("singular"), MemoryError(), sqlite3.DatabaseError("corrupt")]
)
@pytest.mark.usefixtures("without_cheap_probes")
def test_an_unexpected_exception_leaves_a_partial_result_and_the_solves(
    tmp_path, monkeypatch, cause
):
    points = []
    # Only a run that ends solves again for `log_likelihood`, so those solves are not repeats.
    for name in ("QUICK_SOLVE_FRACTION", "CHEAP_SOLVE_FRACTION"):
        monkeypatch.setattr(f"retrodict.inference.summary.log_likelihood.{name}", 0)
    with monkeypatch.context() as patch:
        patch.setattr("retrodict.inference.pipeline.compute_forecasts", Mock(side_effect=cause))
        with pytest.raises(rd.NotConverged, match=type(cause).__name__) as caught:
            rd.invert(build_problem(points), seed=0, out=tmp_path)
    assert caught.value.__cause__ is cause
    assert isinstance(caught.value, MemoryError) == isinstance(cause, MemoryError)
    assert not rd.load(tmp_path).trusted
    first_count = len(points)
    resumed = rd.invert(build_problem(points), seed=0, out=tmp_path)
    assert resumed.posterior.equals(caught.value.result.posterior)
    assert len(points) - first_count < first_count / 4


@pytest.mark.parametrize(
    ("cause", "expected_types"),
    [
        (MemoryError(), (rd.OutOfMemoryError, MemoryError)),
        (RuntimeError("RESOURCE_EXHAUSTED: 8 TB"), (rd.OutOfMemoryError, MemoryError)),
        (OSError(errno.EIO, "Input/output error"), (rd.StorageError, OSError)),
        (np.linalg.LinAlgError("singular"), (rd.UnexpectedError, rd.RetrodictError)),
    ],
)
@pytest.mark.parametrize(
    "name", ["invert", "best_fit", "laplace", "parameter_subspace", "check_derivatives"]
)
def test_public_functions_raise_only_retrodict_errors(monkeypatch, name, cause, expected_types):
    monkeypatch.setattr("retrodict.inference.settings.open_checkpoint", Mock(side_effect=cause))
    with pytest.raises(expected_types[0]) as caught:
        getattr(rd, name)(build_problem([]))
    assert isinstance(caught.value, expected_types[1])
    assert caught.value.__cause__ is cause


@pytest.mark.parametrize(
    "error",
    [
        rd.StorageError("message", errno.ENOSPC),
        rd.OutOfMemoryError("message"),
        rd.UnexpectedError("message"),
        NotConvergedOutOfMemory("message", 5),
    ],
)
def test_errors_can_return_from_a_worker(error):
    """Dask replaces the pickling of exceptions with tblib's."""
    pytest.importorskip("tblib.pickling_support").install(error)
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), restored.result) == (
        type(error),
        "message",
        error.result,
    )


def test_public_functions_can_be_pickled_and_reject_unknown_arguments():
    assert pickle.loads(pickle.dumps(rd.invert)) is rd.invert
    with pytest.raises(TypeError, match="sead"):
        rd.invert(build_problem([]), sead=0)


def test_the_command_reports_a_failed_allocation_without_a_traceback(monkeypatch, capsys):
    from retrodict.cli import commands

    monkeypatch.setattr(commands, "app", Mock(side_effect=MemoryError))
    monkeypatch.setattr(sys, "argv", ["retrodict"])
    with pytest.raises(SystemExit, match="2"):
        commands.main()
    assert capsys.readouterr().err.startswith("Error: Out of memory")
