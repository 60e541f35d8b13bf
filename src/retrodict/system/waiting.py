"""Blocking calls that Ctrl-C can interrupt."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Returned = TypeVar("Returned")
POLL_SECONDS = 0.1
SIGNALS_INTERRUPT_CALLS = os.name != "nt"


def call_interruptibly(function: Callable[[], Returned]) -> Returned:
    """Return `function()`, which may block for hours.

    Windows delivers Ctrl-C only after a blocking system call returns. There `function` runs in a
    daemon thread, which the caller must unblock after a `KeyboardInterrupt`.
    """
    if SIGNALS_INTERRUPT_CALLS:
        return function()
    future: Future[Returned] = Future()

    def store_result() -> None:
        """Call the function, and put its value or its exception in the future."""
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=store_result, daemon=True).start()
    while not future.done():
        wait([future], POLL_SECONDS)
    return future.result()
