"""Child processes that never outlive their run, even if this process is killed."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from retrodict.errors import TimedOut
from retrodict.system import guard, jobs
from retrodict.system.commands import build_command_line
from retrodict.system.waiting import call_interruptibly

ProcessTree = tuple[subprocess.Popen[bytes], Callable[[], None]]  # the root, and what kills all


@cache
def _start_guard(pid: int) -> int:
    """Return the descriptor of the pipe to the guard of process `pid`, which is this one."""
    read_end, write_end = os.pipe()
    null, command = subprocess.DEVNULL, [sys.executable, "-I", "-S", guard.__file__]
    flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    subprocess.run(
        command,
        stdin=read_end,
        stdout=null,
        stderr=null,
        start_new_session=True,
        creationflags=flags,
    )
    os.close(read_end)
    return write_end


def _notify_guard(pipe: int, pid: int | None, directory: Path) -> None:
    """Tell the guard that the run of `pid` in `directory` has started or ended."""
    with suppress(OSError):
        os.write(pipe, (json.dumps([pid, str(directory)]) + "\n").encode())


def toggle_guarded_directory(directory: Path) -> None:
    """Have the guard remove `directory` when this process ends. A second call cancels that."""
    _notify_guard(_start_guard(os.getpid()), None, directory)


@contextmanager
def _start_in_session(command: Sequence[str], **options: Any) -> Iterator[ProcessTree]:
    """Start `command` in a new POSIX session, and yield its process tree."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    yield process, partial(guard.kill_session, process.pid)


@contextmanager
def _start_in_job(command: Sequence[str], **options: Any) -> Iterator[ProcessTree]:
    """Start `command` in a new Windows job, and yield its process tree."""
    # Suspended, it can start no child outside the job. In its own group it ignores Ctrl-C, whose
    # exit status a worker would report as a failed solve.
    flags = jobs.CREATE_SUSPENDED | jobs.CREATE_NEW_PROCESS_GROUP
    with closing(jobs.Job()) as job:
        process = subprocess.Popen(build_command_line(command), creationflags=flags, **options)
        try:
            job.add_suspended_process(process._handle)  # type: ignore[attr-defined]
        except BaseException:
            process.kill()
            raise
        yield process, job.kill_processes


def run_command(
    command: Sequence[str], directory: Path, log: IO[bytes], timeout: float | None
) -> int:
    """Return the exit status, or raise `TimedOut`. Every descendant ends with the command."""
    pipe, timed_out = _start_guard(os.getpid()), threading.Event()
    with (_start_in_job if os.name == "nt" else _start_in_session)(
        command,
        cwd=directory,
        env=os.environ | {"PWD": str(directory)},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
    ) as (process, kill_tree):

        def handle_timeout() -> None:
            """Record the timeout, and end the process tree."""
            timed_out.set()
            with suppress(OSError):
                kill_tree()

        # `Popen.wait` with a timeout would poll.
        timer = threading.Timer(min(timeout or 0, threading.TIMEOUT_MAX), handle_timeout)
        try:
            _notify_guard(pipe, process.pid, directory)
            if timeout is not None:
                timer.start()
            status = call_interruptibly(process.wait)
        finally:
            timer.cancel()
            kill_tree()
            process.wait()
            _notify_guard(pipe, process.pid, directory)
    if timed_out.is_set():
        raise TimedOut
    return status


def describe_exit_status(status: int) -> str:
    """Return the words that follow "ended". Windows documents its crash codes in hexadecimal."""
    if status < 0:
        return f"by signal {-status}"
    return f"with status 0x{status:X}" if status >> 31 else f"with status {status}"
