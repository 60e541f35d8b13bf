"""The peak memory of a process with its workers, and the peak size of a directory."""

import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.25  # seconds


def _measure_memory():
    total = 0
    for process in [parent := psutil.Process(), *parent.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def read_peak_memory_gb(process):
    """Return the peak resident memory of the running `process`, which Linux records."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def _measure_directory_size(directory):
    total = 0
    with suppress(OSError):  # a deleted file ends this scan early
        for path in Path(directory).rglob("*"):
            total += path.stat().st_size
    return total


@contextmanager
def track_peak_usage(directory):
    """Yield a dictionary that holds the peak `memory_gb` and `disk_gb` after the block ends."""
    usage, stop_event = {"memory_gb": 0.0, "disk_gb": 0.0}, threading.Event()

    def poll_usage():
        poll_count = 0
        while not stop_event.wait(POLL_SECONDS):
            usage["memory_gb"] = max(usage["memory_gb"], _measure_memory() / 1e9)
            if (poll_count := poll_count + 1) % 40 == 0:
                usage["disk_gb"] = max(usage["disk_gb"], _measure_directory_size(directory) / 1e9)

    (thread := threading.Thread(target=poll_usage, daemon=True)).start()
    try:
        yield usage
    finally:
        stop_event.set()
        thread.join()
        usage["disk_gb"] = max(usage["disk_gb"], _measure_directory_size(directory) / 1e9)
