"""The program of one process of a `ProcessGroup`: member.py DESCRIPTOR PORT RANK COUNT."""

import os
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from retrodict.errors import RetrodictError
from retrodict.models.pde.partitioned.solver import SubdomainSolver
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.partition.collectives import Communicator, connect_processes
from retrodict.numerics.threads import use_single_thread
from retrodict.storage.serialisation import deserialise_value, serialise_value, to_picklable_error


def _exit_with_caller() -> None:
    """Exit when standard input closes, even if the main thread is inside a collective."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def serve_requests(connection: Connection, communicator: Communicator) -> None:
    """Build a solver from the first message, and reply to each later one with a method's result."""
    solver = None
    while True:
        reply: tuple[Any, BaseException | None] = None, None
        try:
            message = deserialise_value(connection.recv_bytes())
            if solver is None:
                subdomain, layout, device_name = message
                solver = SubdomainSolver(subdomain, layout, device_name, communicator)
            else:
                reply = getattr(solver, message[0])(*message[1]), None
        except EOFError:
            os._exit(0)  # JAX's shutdown would wait for the other processes
        except Exception as error:
            if not isinstance(error, RetrodictError):
                error.add_note(f"In process {communicator.rank + 1}: {traceback.format_exc()}")
            reply = None, to_picklable_error(error)
        connection.send_bytes(serialise_value(reply))


if __name__ == "__main__":
    descriptor, port, rank, process_count = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    collectives = connect_processes(port, rank, process_count)
    with use_double_precision(), use_single_thread():
        serve_requests(Connection(descriptor), collectives)
