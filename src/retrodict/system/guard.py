"""Cleanup after a simulator's run. As a script, it cleans up for a parent that has been killed.

It imports only the standard library, so that it starts at once.
"""

import json
import os
import shutil
import signal
import stat
import sys
import time
from contextlib import suppress

REMOVAL_DELAYS_SECONDS = (0.0, 0.05, 0.5)  # Windows closes a killed process's files late


def kill_session(leader_pid: int) -> None:
    """Kill a POSIX process group, and the other groups of its session if /proc lists them."""
    if sys.platform == "win32":
        return
    with suppress(OSError):
        os.killpg(leader_pid, signal.SIGKILL)
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError):
            if os.getsid(int(pid)) == leader_pid:
                os.kill(int(pid), signal.SIGKILL)


def remove_directory(directory: str | os.PathLike[str]) -> None:
    """Remove `directory`, including read-only entries. Ignore what cannot be removed."""
    shutil.rmtree(directory, ignore_errors=True)
    for delay in REMOVAL_DELAYS_SECONDS:
        if not os.path.exists(directory):
            return
        time.sleep(delay)
        for parent, subdirectories, files in os.walk(directory):
            # Only on Windows does a file's own mode prevent its removal.
            for name in subdirectories + files * (sys.platform == "win32"):
                if not os.path.islink(path := os.path.join(parent, name)):
                    with suppress(OSError):
                        os.chmod(path, stat.S_IRWXU)
        shutil.rmtree(directory, ignore_errors=True)


def leave_process_tree() -> None:
    """Continue as an orphan, so that killing the parent's descendants spares this process."""
    if sys.platform != "win32":
        if os.fork():
            os._exit(0)
    elif sys.argv[1:] != ["detached"]:
        import subprocess

        command = [sys.executable, "-I", "-S", __file__, "detached"]
        for flag in (subprocess.CREATE_BREAKAWAY_FROM_JOB, 0):
            with suppress(PermissionError):  # the enclosing job may forbid a breakaway
                flags = flag | subprocess.CREATE_NO_WINDOW
                subprocess.Popen(command, stdin=sys.stdin, creationflags=flags)
                break
        os._exit(0)


def watch_runs() -> None:
    """Read a line as each run starts and ends. At the end of input, clean up unfinished runs."""
    active_runs: set[tuple[int | None, str]] = set()  # a directory may have no process
    for line in sys.stdin:
        active_runs ^= {tuple(json.loads(line))}
    for leader_pid, _ in active_runs:
        if leader_pid is not None:
            kill_session(leader_pid)
    for _, directory in active_runs:
        remove_directory(directory)


if __name__ == "__main__":
    leave_process_tree()
    watch_runs()
