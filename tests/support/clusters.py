"""A Dask scheduler and its workers, as separate processes that listen on loopback only.

Also a model for them, here because a worker imports the module that defines it.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import retrodict as rd

# `dask scheduler` and `dask worker` would also open HTTP ports, for a dashboard and for metrics.
NODE_SCRIPT = """
import asyncio, os, sys, threading
from distributed import Scheduler, Worker
from distributed.node import ServerNode

class Unserved:
    port = 0
    def stop(self): pass

def without_http(self, *args, **options):
    self.http_server = Unserved()

ServerNode.start_http_server = without_http

async def main():
    where = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if len(sys.argv) > 1:
        node = Worker(sys.argv[1], nthreads=2, memory_limit=0, local_directory=".", **where)
    else:
        node = Scheduler(port=0, **where)
    async with node:
        print(node.address, flush=True)
        await node.finished()

# The pipe closes if the tests are killed.
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
asyncio.run(main())
"""

# With Dask's default monitoring intervals, three idle nodes use 10% of a core.
MONITORING_ENVIRONMENT = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
}


class LoopbackCluster:
    """A scheduler at `address`, to which `add_workers` connects workers with two threads each."""

    def __init__(self, directory):
        self._directory, self.workers = directory, []
        paths = [str(Path(path).resolve()) for path in sys.path]
        self.env = os.environ | MONITORING_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)}
        self.scheduler = self._start_node()
        self.address = self.scheduler.stdout.readline().strip()
        assert self.address.startswith("tcp://127.0.0.1:")

    def _start_node(self, *arguments):
        return subprocess.Popen(
            [sys.executable, "-c", NODE_SCRIPT, *arguments],
            cwd=self._directory,
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def add_workers(self, count=1):
        self.workers += [self._start_node(self.address) for _ in range(count)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.workers, self.scheduler]:
            with process:
                process.kill()


def read_words(path):
    return path.read_text().split()


class DecayModel:
    """An exponential decay that logs in `directory` each process that unpickles or solves it.

    Once, at about solve number `kill_at_solve`, it kills `target_pid`, or by default its own
    process. From solve number `block_at_solve` it blocks until the file `released` exists.
    """

    def __init__(
        self, directory=None, kill_at_solve=np.inf, target_pid=None, block_at_solve=np.inf
    ):
        self.directory, self.kill_at_solve, self.target_pid, self.block_at_solve = (
            directory,
            kill_at_solve,
            target_pid,
            block_at_solve,
        )

    def __setstate__(self, state):
        vars(self).update(state)
        self._record_event("built")

    def _record_event(self, name):
        """Append the process ID to the log `name`, and return the number of entries."""
        if self.directory is None:
            return 0
        with (self.directory / name).open("a") as file:
            return file.write(f"{os.getpid():9} ") and file.tell() // 10

    def __call__(self, a, k):
        count = self._record_event("solved")
        if count >= self.kill_at_solve and self._create_marker("killed"):
            os.kill(self.target_pid or os.getpid(), 9)
        while count >= self.block_at_solve and not (self.directory / "released").exists():
            self._create_marker("held")
            time.sleep(0.01)
        return a * np.exp(-k * np.linspace(0, 4, 9))

    def _create_marker(self, name):
        try:
            (self.directory / name).mkdir()
        except FileExistsError:
            return False
        return True


def make_decay_problem(model=None):
    prior = {"a": rd.LogNormal(1, 1), "k": rd.Uniform(0, 3)}
    return rd.Problem(
        rd.BlackBox(model or DecayModel()), prior, DecayModel()(2, 1), rd.GaussianNoise(sd=0.1)
    )
