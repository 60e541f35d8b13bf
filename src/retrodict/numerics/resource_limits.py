"""Checks of required memory and disk space against their limits."""

import errno
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from retrodict.errors import OutOfMemoryError, StorageError

CGROUP_ROOT, PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: the prefix of a process's group, their directory, and the limit file.
CGROUP_LIMIT_FILES = ((":memory:/", "memory", "memory.limit_in_bytes"), ("0::/", "", "memory.max"))
MIN_CHECKED_BYTES = 2**26  # a smaller allocation does not repay importing psutil


def get_memory_limit() -> int:
    """Return the bytes that this machine has, or that its container or batch job may use."""
    import psutil

    limits, memberships = [psutil.virtual_memory().total], ""
    with suppress(OSError):
        memberships = PROCESS_CGROUP_FILE.read_text("utf-8", "surrogateescape")
    for prefix, root, name in CGROUP_LIMIT_FILES:
        process_group = Path(memberships.partition(prefix)[2].partition("\n")[0])
        for group in (process_group, *process_group.parents):
            with suppress(OSError, ValueError):  # "max" means no limit
                limits.append(int((CGROUP_ROOT / root / group / name).read_bytes()))
    return min(limits)


def get_address_space_limit() -> float:
    """Return the bytes that one process may allocate under `ulimit -v`, or infinity."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return float("inf") if limit == resource.RLIM_INFINITY else limit


def require_allocation(byte_count: float, description: str, advice: str) -> None:
    """Raise `OutOfMemoryError` if this process cannot hold `byte_count` bytes."""
    if byte_count > MIN_CHECKED_BYTES:
        require_memory(byte_count, description, advice)
        require_memory(byte_count, description, advice, get_address_space_limit(), "this process")


def require_memory(
    required_bytes: float,
    description: str,
    advice: str,
    available_bytes: float | None = None,
    owner: str = "this machine",
) -> None:
    """Raise `OutOfMemoryError` above `available_bytes`, by default this machine's limit."""
    if required_bytes > (available_bytes := available_bytes or get_memory_limit()):
        raise OutOfMemoryError(
            f"{description} needs about {required_bytes / 1e9:.3g} GB of memory, and {owner} has "
            f"{available_bytes / 1e9:.3g} GB. {advice}"
        )


def require_disk(required_bytes: float, directory: Path, description: str, advice: str) -> None:
    """Raise `StorageError` unless `required_bytes`, including stored chunks, fit in `directory`."""
    used_bytes = sum(path.stat().st_size for path in directory.glob("[!.]*/c/*/*"))
    if required_bytes > (available_bytes := used_bytes + shutil.disk_usage(directory).free):
        raise StorageError(
            f"{description} needs about {required_bytes / 1e9:.3g} GB in {directory}, which has "
            f"room for {available_bytes / 1e9:.3g} GB. {advice}",
            errno.ENOSPC,
        )
