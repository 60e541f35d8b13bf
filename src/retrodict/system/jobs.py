"""Windows job objects. A job holds every descendant of its processes, even an orphan."""

import ctypes
import sys
import time
from ctypes import c_int32, c_int64, c_size_t, c_uint32, c_void_p, c_wchar_p
from functools import cache
from typing import Any

CREATE_SUSPENDED, CREATE_NEW_PROCESS_GROUP = 0x4, 0x200
DIE_ON_UNHANDLED_EXCEPTION, BREAKAWAY_OK, KILL_ON_JOB_CLOSE = 0x400, 0x800, 0x2000
ACCOUNTING_CLASS, EXTENDED_LIMITS_CLASS = 1, 9
CURRENT_PROCESS_HANDLE = -1
EXIT_TIMEOUT_SECONDS = 5.0
ARGUMENT_TYPES = {
    "CreateJobObjectW": [c_void_p, c_wchar_p],
    "SetInformationJobObject": [c_void_p, c_int32, c_void_p, c_uint32],
    "QueryInformationJobObject": [c_void_p, c_int32, c_void_p, c_uint32, c_void_p],
    "AssignProcessToJobObject": [c_void_p, c_void_p],
    "TerminateJobObject": [c_void_p, c_uint32],
    "CloseHandle": [c_void_p],
}


class ExtendedLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with the unused members merged."""

    _fields_ = (
        ("time_limits", c_int64 * 2),
        ("flags", c_uint32),
        ("working_set_limits", c_size_t * 2),
        ("process_limit", c_uint32),
        ("affinity", c_size_t),
        ("priorities", c_uint32 * 2),
        ("io_counters", c_int64 * 6),
        ("memory_limits", c_size_t * 4),
    )


class Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION, with the unused members merged."""

    _fields_ = (
        ("times", c_int64 * 4),
        ("totals", c_uint32 * 2),
        ("active_process_count", c_uint32),
        ("terminated_process_count", c_uint32),
    )


@cache
def _load_library(name: str) -> Any:
    """Return the Windows library `name`."""
    if sys.platform == "win32":
        return ctypes.WinDLL(name, use_last_error=True)
    raise NotImplementedError("job objects exist only on Windows")


def _call_kernel(name: str, *arguments: Any) -> int:
    """Call a function of kernel32, and raise `OSError` if it returns zero."""
    function = getattr(_load_library("kernel32"), name)
    function.argtypes = ARGUMENT_TYPES[name]
    function.restype = c_void_p if name == "CreateJobObjectW" else c_int32
    result = function(*arguments)
    if sys.platform == "win32" and not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return int(result)


class Job:
    """Windows kills its processes when its last handle closes, as it does if the owner is killed.

    Jobs with the same `name` are handles to one job. If `allows_breakaway`, a process may ask to
    start outside it, as a worker's guard does.
    """

    def __init__(self, name: str | None = None, allows_breakaway: bool = False) -> None:
        self._handle = _call_kernel("CreateJobObjectW", None, name)
        # Without the second flag, a crashed simulator would wait behind an error dialog.
        limits = ExtendedLimits(flags=KILL_ON_JOB_CLOSE | DIE_ON_UNHANDLED_EXCEPTION)
        limits.flags |= BREAKAWAY_OK * allows_breakaway
        buffer = ctypes.byref(limits), ctypes.sizeof(limits)
        _call_kernel("SetInformationJobObject", self._handle, EXTENDED_LIMITS_CLASS, *buffer)

    def add_current_process(self) -> None:
        """Put this process in the job."""
        _call_kernel("AssignProcessToJobObject", self._handle, CURRENT_PROCESS_HANDLE)

    def add_suspended_process(self, process_handle: int) -> None:
        """Add a process that was created with `CREATE_SUSPENDED`, and resume it."""
        _call_kernel("AssignProcessToJobObject", self._handle, process_handle)
        if status := _load_library("ntdll").NtResumeProcess(c_void_p(process_handle)):
            raise OSError(0, f"NtResumeProcess returned {status & 0xFFFFFFFF:#x}")

    def kill_processes(self) -> None:
        """Kill every process, and wait until they have exited."""
        _call_kernel("TerminateJobObject", self._handle, 1)
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        while self._count_processes() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _count_processes(self) -> int:
        """Return the number of the job's processes that are running."""
        accounting = Accounting()
        buffer = ctypes.byref(accounting), ctypes.sizeof(accounting)
        _call_kernel("QueryInformationJobObject", self._handle, ACCOUNTING_CLASS, *buffer, None)
        return int(accounting.active_process_count)

    def close(self) -> None:
        handle, self._handle = self._handle, 0  # Windows may reuse the number at once
        _call_kernel("CloseHandle", handle)
