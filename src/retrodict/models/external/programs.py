"""What the runs of all programs share: commands in order, the timeout, and failed runs."""

import json
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from retrodict.errors import Misconfigured, ModelError, TimedOut
from retrodict.models.external.outputs import LOG
from retrodict.models.external.staging import Staging, interrupt_on_os_error
from retrodict.system.children import describe_exit_status, run_command
from retrodict.system.commands import find_program

MAX_KEPT_FAILURES = 20  # directories, for each process


class ProgramRunner(ABC):
    """The function of a model that runs commands in a directory from `staging`.

    `timeout` is in seconds for all commands together. Failed runs are moved to `failures`.
    """

    fingerprint: str  # of everything that determines the outputs

    def __init__(self, staging: Staging, timeout: float | None, failures: Path) -> None:
        self._staging, self._timeout = staging, timeout
        self._failures, self._kept_count = failures, 0

    def __call__(self, /, **parameters: Any) -> Any:
        """Return the outputs at `parameters`, repeating the run once after a timeout."""
        try:
            return self._attempt_run(parameters)
        except TimedOut:  # the machine may have been busy
            return self._attempt_run(parameters)

    @abstractmethod
    def _run_in_directory(self, directory: Path, parameters: Mapping[str, Any]) -> Any:
        """Write the inputs, run the commands and return the outputs, or raise `ValueError`."""

    def _explain_failure(self, arguments: list[str], directory: Path) -> str:
        """Return advice to append to the message of a failed command, or an empty string."""
        return ""

    def _attempt_run(self, parameters: Mapping[str, Any]) -> Any:
        """Return the outputs of one run, or raise `ModelError`."""
        with self._staging.open_directory() as directory:
            try:
                return self._run_in_directory(directory, parameters)
            except Misconfigured:
                raise
            except (ValueError, TimedOut) as error:
                is_timeout = isinstance(error, TimedOut)
                cause = (
                    f"it reached its limit of {self._timeout:g} s"
                    if is_timeout
                    else str(error).rstrip(".")
                )
                message = f"The simulator failed: {cause}.{self._keep_failed_run(directory)}"
                raise (TimedOut if is_timeout else ModelError)(message) from None

    def _run_commands(
        self, commands: Iterable[list[str]], directory: Path, working_directory: Path
    ) -> None:
        """Run `commands` in order, with the log in `directory`. A failure raises `ValueError`."""
        start_time = time.monotonic()
        with (directory / LOG).open("wb") as log:
            for name, *arguments in commands:
                program = find_program(name, [working_directory, self._staging.root])
                elapsed_seconds = time.monotonic() - start_time
                remaining_seconds = self._timeout and max(self._timeout - elapsed_seconds, 1e-3)
                try:
                    status = run_command(
                        [program, *arguments], working_directory, log, remaining_seconds
                    )
                except OSError as error:
                    advice = _explain_start_failure(name, program)
                    cause = f"{name!r} could not be started: {str(error.strerror).rstrip('.')}"
                    raise ValueError(f"{cause}. {advice}") from None
                if status:
                    exit_description = describe_exit_status(status)
                    advice = self._explain_failure(arguments, working_directory)
                    raise ValueError(f"{Path(program).name!r} ended {exit_description}{advice}")

    def _keep_failed_run(self, directory: Path) -> str:
        """Keep `directory`, and return sentences with the log's last line and the new location."""
        try:
            with (directory / LOG).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 160))
                lines = log.read().decode(errors="replace").strip().splitlines()
        except OSError:
            return ""
        log_excerpt = f" Its last line of output was {lines[-1].strip()!r}." if lines else ""
        if self._kept_count >= MAX_KEPT_FAILURES:
            return log_excerpt
        self._kept_count += 1
        with interrupt_on_os_error():
            self._failures.mkdir(parents=True, exist_ok=True)
            kept_directory = self._failures / f"{directory.name}-failed"
            try:
                directory.rename(kept_directory)
            except OSError:  # another drive, or a file that a virus scanner has open
                shutil.copytree(directory, kept_directory, symlinks=True)
        return f"{log_excerpt} Its directory and log are in {kept_directory}."


def _explain_start_failure(name: str, program: str) -> str:
    """Return advice on why `name`, which resolved to `program`, could not be started."""
    if os.path.isabs(program) and os.path.isfile(program):
        if os.name == "nt":
            return f"Name its interpreter first, as in {json.dumps(['python', name])}"
        return f'Make it executable with chmod +x, or name its interpreter: ["sh", "{name}"]'
    if " " in name:
        return f"Give each word by itself, as {name.split()}"
    return "It is neither in the project's directory nor on the PATH"
