"""One run for each directory, also where file locks fail or hold only within one machine."""

import errno
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from retrodict.errors import InputError, StorageError

LEASE_FILE_NAME = ".retrodict.lock"
HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 30.0  # without a heartbeat, after which another machine's run counts as dead
POLL_SECONDS = 0.05


def is_file_locked(path: Path) -> bool | None:
    """Return whether another process has locked `path`; None if its file system has no locks.

    This creates `path`, and releases any POSIX lock that this process has on it.
    """
    if sys.platform == "win32":
        return False  # SQLite finds out by itself
    import fcntl

    with path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return True if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return False


@cache
def _get_host_identifier() -> str | None:
    """Return what a lease records for this machine and PID namespace."""
    from filelock import SoftFileLease

    with tempfile.TemporaryDirectory() as directory, SoftFileLease(Path(directory, "a")) as lease:
        return lease.owner and lease.owner.hostname


class DirectoryLock:
    """A lease on the directory of `data_file`: a file that names its owner and has a heartbeat.

    The lease of a dead process on this machine is taken at once. Any other is taken after
    `LEASE_SECONDS` without a heartbeat. Raises `InputError` if the owner is active.
    """

    def __init__(self, data_file: Path) -> None:
        from filelock import SoftFileLease

        self._directory, self._data_file = data_file.parent, data_file
        self._path = self._directory.absolute() / LEASE_FILE_NAME
        self._lease = SoftFileLease(
            self._path,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=HEARTBEAT_SECONDS,
            thread_local=False,
        )
        try:
            self._acquire_lease()
        except OSError as error:
            message = f"Cannot lock {self._directory}: {error.strerror or error}."
            raise StorageError(message, error.errno) from None
        self._verified_time = time.time()

    def _acquire_lease(self) -> None:
        """Wait until the lease is taken, or raise `InputError` at any sign of an active owner."""
        first_heartbeat, is_announced = self._read_heartbeat(), False
        start_time = time.monotonic()
        while not self._try_acquire():
            if (local_status := self._get_local_owner_status()) == "zombie":
                self._lease.force_break()  # filelock takes an unreaped process for a live one
            waited_seconds = time.monotonic() - start_time
            heartbeat = self._read_heartbeat()
            first_heartbeat = first_heartbeat or heartbeat
            is_overdue = waited_seconds > LEASE_SECONDS + 5 * HEARTBEAT_SECONDS
            # A lease may name a live process that does not hold it, as in a copy of a directory.
            # Testing the lock on `data_file` would release it if this process is the owner.
            is_locked = local_status != "current" and is_file_locked(self._data_file)
            if (
                is_locked
                or (is_locked is None and local_status not in (None, "zombie"))
                or heartbeat not in (None, first_heartbeat)
                or (is_overdue and heartbeat is None)
            ):
                owner = self._lease.owner
                # filelock appends any PID namespace to the host name.
                owner_description = (
                    f" (process {owner.pid} on {owner.hostname.split('?')[0]})" if owner else ""
                )
                raise InputError(f"Another run is using {self._directory}{owner_description}.")
            if is_overdue:  # whatever its content, a lease without a heartbeat expires
                self._lease.force_break()
            if waited_seconds > 3 * HEARTBEAT_SECONDS and not is_announced:
                is_announced = True
                message = f"Waiting up to {LEASE_SECONDS:g} s for {self._path} to expire."
                print(message, file=sys.stderr)
            time.sleep(POLL_SECONDS)

    def _try_acquire(self) -> bool:
        """Return whether the lease was taken without waiting."""
        from filelock import Timeout

        for _ in range(2):  # the first attempt may only remove a stale lease
            with suppress(Timeout):
                self._lease.acquire(blocking=False)
                return True
        return False

    def _get_local_owner_status(self) -> str | None:
        """Return psutil's status of a local owner's process, or "current" if it is this one."""
        import psutil

        owner = self._lease.owner
        with suppress(psutil.Error):
            if owner is not None and owner.hostname == _get_host_identifier():
                return "current" if owner.pid == os.getpid() else psutil.Process(owner.pid).status()
        return None

    def _read_heartbeat(self) -> int | None:
        """Return the modification time of the lease in nanoseconds, or None if it is absent."""
        # Opening the file makes an NFS client refresh its cached attributes.
        with suppress(OSError), self._path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def verify_ownership(self) -> None:
        """Raise `InputError` if another run took the lease, as it may while this is suspended."""
        if abs(time.time() - self._verified_time) < HEARTBEAT_SECONDS:
            return
        owner = self._lease.owner
        if owner.token != self._lease.token if owner else not os.path.lexists(self._path):
            raise InputError(
                f"Another run has taken over {self._directory}, or {LEASE_FILE_NAME} was deleted "
                "from it. The same call resumes once no other run is using it."
            )
        self._verified_time = time.time()

    def release(self) -> None:
        """Remove the lease. One that cannot be removed expires."""
        with suppress(OSError):
            self._lease.release()
