"""The progress display of a run: a bar on a terminal, and plain lines elsewhere."""

import logging
import sys
from typing import Any

log = logging.getLogger("retrodict")


class Progress:
    """Writes to standard error if `show` is true or, where it is None, if that is a terminal."""

    def __init__(self, show: bool | None) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._is_shown = is_terminal if show is None else show
        self._bar: Any = None
        if self._is_shown and is_terminal:
            from rich import progress as columns
            from rich.console import Console

            self._bar = columns.Progress(
                columns.TextColumn("{task.description:<28}", markup=False),
                columns.BarColumn(bar_width=24),
                columns.TextColumn("{task.fields[solves]:,} full solves"),
                columns.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("Starting", total=None, solves=0)
            self._bar.start()

    def print_message(self, text: str) -> None:
        """Log `text`, and print it if progress is shown."""
        log.info(text)
        if self._bar is not None:
            self._bar.console.print(text, markup=False, highlight=False)
        elif self._is_shown:
            print(text, file=sys.stderr, flush=True)

    def start_stage(self, name: str) -> None:
        """Reset the bar, and label it `name`."""
        if self._bar is not None:
            self._bar.tasks[0].total = None  # pulse, until the stage knows its length
            self._bar.update(self._task, description=name, completed=0, refresh=True)

    def update(self, **fields: float) -> None:
        """Set any of `solves`, `completed` and `total`."""
        if self._bar is not None:
            self._bar.update(self._task, **fields)

    def close(self) -> None:
        """Stop and remove the bar."""
        if self._bar is not None:
            self._bar.stop()
