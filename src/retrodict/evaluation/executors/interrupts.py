"""Handling of a KeyboardInterrupt that occurs where Python cannot raise it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handle_lost_interrupts(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` for each unraisable KeyboardInterrupt within the context.

    Python discards an interrupt that occurs in a garbage-collection callback, and JAX has one.
    """
    previous_hook = sys.unraisablehook

    def handle_unraisable(event: Any) -> None:
        """Call `callback` if `event` is an interrupt; else pass it to the previous hook."""
        if issubclass(event.exc_type, KeyboardInterrupt):
            callback()
        else:
            previous_hook(event)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        if sys.unraisablehook is handle_unraisable:
            sys.unraisablehook = previous_hook
