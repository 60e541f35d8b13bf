"""The processes of a partitioned solve, as their caller sees them.

The caller is not one of them, because JAX aborts every member when another is lost.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, Protocol

from retrodict.errors import InputError, Interrupted, ModelError, SolveError
from retrodict.models.layout import Layout
from retrodict.models.pde.partitioned.solver import SubdomainSolver
from retrodict.models.pde.partitioned.subdomains import Subdomain
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.partition.collectives import LOOPBACK_HOST, Communicator
from retrodict.numerics.threads import use_single_thread
from retrodict.storage.serialisation import PICKLING_ERRORS, deserialise_value, serialise_value

MEMBER_MODULE = "retrodict.models.pde.partitioned.member"
ERROR_TIMEOUT_SECONDS = 3.0  # for the other replies, once one process has reported an error
MAX_LOG_CHARACTERS = 300  # of a lost process's output, in the message


class SolverGroup(Protocol):
    """One `SubdomainSolver` for each process."""

    @property
    def is_running(self) -> bool:
        """Whether every solver can be called."""

    def call_method(self, name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Return each solver's result of the method `name`, with its own tuple of `arguments`."""

    def close(self) -> None:
        """End any processes."""


class LocalGroup:
    """A `SolverGroup` of one solver in this process."""

    is_running = True

    def __init__(self, subdomain: Subdomain, layout: Layout, device_name: str) -> None:
        with use_double_precision():
            self._solver = SubdomainSolver(subdomain, layout, device_name, Communicator())

    def call_method(self, name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        with use_double_precision(), use_single_thread():
            return [getattr(self._solver, name)(*arguments[0])]

    def close(self) -> None:
        pass


class _Member(NamedTuple):
    """A process of a group. It exits when its standard input closes."""

    process: subprocess.Popen[bytes]
    connection: Connection
    log_file: Any


class ProcessGroup:
    """A `SolverGroup` of new processes on this machine, which end with the group or its caller."""

    def __init__(
        self, subdomains: Iterable[Subdomain], layout: Layout, device_name: str, count: int
    ) -> None:
        if os.name == "nt":
            raise InputError(f"processes={count} needs Linux or macOS, for JAX's collectives.")
        self._members: list[_Member] = []
        self._finalizer = weakref.finalize(self, _kill_members, self._members, os.getpid())
        port = _find_free_port()
        try:
            for rank in range(count):
                self._members.append(_start_member(port, rank, count, device_name))
        except OSError as error:
            self.close()
            raise InputError(f"{count} processes cannot be started ({error}). Use fewer.") from None
        self._exchange_messages((subdomain, layout, device_name) for subdomain in subdomains)

    @property
    def is_running(self) -> bool:
        return self._finalizer.alive and all(m.process.poll() is None for m in self._members)

    def call_method(self, name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not self._finalizer.alive:
            raise Interrupted("the processes that held this state have ended")
        return self._exchange_messages((name, own_arguments) for own_arguments in arguments)

    def _exchange_messages(self, messages: Iterable[Any]) -> list[Any]:
        """Send each process its message, and return their results or raise the first error.

        Unless all processes are known to be idle afterwards, the group is closed.
        """
        try:
            for rank, message in enumerate(messages):
                self._send_message(rank, message)
            results, errors = self._receive_replies()
        except BaseException:
            self.close()
            raise
        if not errors:
            return [results[rank] for rank in range(len(results))]
        are_solve_failures = all(isinstance(error, SolveError | ModelError) for error in errors)
        if len(errors) < len(self._members) or not are_solve_failures:
            self.close()
        raise errors[0]

    def _send_message(self, rank: int, message: Any) -> None:
        """Send `message` to process `rank`."""
        try:
            packed = serialise_value(message)
        except PICKLING_ERRORS as error:
            raise InputError(
                f"The model cannot be sent to other processes ({error}). Use processes=1."
            ) from None
        try:
            self._members[rank].connection.send_bytes(packed)
        except OSError:
            raise self._build_loss_error(rank) from None

    def _receive_replies(self) -> tuple[dict[int, Any], list[BaseException]]:
        """Return the results by rank, and the errors. Raise `Interrupted` if a process ends.

        A process that fails alone leaves the others in a collective, so they get a timeout.
        """
        pending: dict[Any, int] = {m.connection: rank for rank, m in enumerate(self._members)}
        results, errors = {}, list[BaseException]()
        deadline: float | None = None
        while pending:
            timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
            if not (ready := wait(list(pending), timeout)):
                break
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    packed = self._members[rank].connection.recv_bytes()
                except (EOFError, OSError):
                    raise self._build_loss_error(rank) from None
                results[rank], error = deserialise_value(packed)
                if error is not None:
                    errors.append(error)
                    deadline = deadline or time.monotonic() + ERROR_TIMEOUT_SECONDS
        return results, errors

    def _build_loss_error(self, rank: int) -> Interrupted:
        """Return the error for the end of process `rank`, with its status and its last output."""
        process, _, log_file = self._members[rank]
        with suppress(subprocess.TimeoutExpired):
            process.wait(ERROR_TIMEOUT_SECONDS)
        if process.returncode == -9:
            cause = "it was killed, possibly for lack of memory"
        else:
            log_file.seek(0)
            last_line = log_file.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"exit status {process.returncode}, after {last_line[-MAX_LOG_CHARACTERS:]!r}"
        return Interrupted(
            f"process {rank + 1} of the {len(self._members)} that share a solve was lost ({cause})"
        )

    def close(self) -> None:
        self._finalizer()


def _find_free_port() -> int:
    """Return a loopback port that is free now."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK_HOST, 0))
        return probe.getsockname()[1]


def _start_member(port: int, rank: int, count: int, device_name: str) -> _Member:
    """Start process `rank` of `count`, whose coordinator listens at `port`."""
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # processes may share a GPU
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "JAX_DEFAULT_DEVICE": "cpu",
        "no_grpc_proxy": LOOPBACK_HOST,
        **({} if device_name.startswith("gpu") else {"JAX_PLATFORMS": "cpu"}),
    }
    connection, member_connection = Pipe()
    log_file = tempfile.TemporaryFile()  # noqa: SIM115  (`_kill_members` closes it)
    with member_connection:
        arguments = map(str, (member_connection.fileno(), port, rank, count))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", MEMBER_MODULE, *arguments],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=environment,
            pass_fds=[member_connection.fileno()],
            start_new_session=True,  # Ctrl-C reaches only the caller, which closes the group
        )
    return _Member(process, connection, log_file)


def _kill_members(members: list[_Member], owner_pid: int) -> None:
    """Kill `members` and close their files, unless this process is a fork of `owner_pid`."""
    if os.getpid() != owner_pid:
        return
    for member in members:
        member.process.kill()
    for process, connection, log_file in members:
        with process, connection, log_file:  # leaving a process's context waits for it
            pass
