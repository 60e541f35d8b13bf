"""Saving of a run's slow solves and partial result, when an exception stops it."""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from retrodict.errors import (
    NotConverged,
    NotConvergedOutOfMemory,
    RetrodictError,
    StorageError,
    translate_exception,
)
from retrodict.evaluation.pending_solves import PendingSolveBuffer
from retrodict.inference.context import InversionContext
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.persistence.output_directory import create_probes
from retrodict.inference.persistence.saving import save_result
from retrodict.inference.summary.assemble import assemble_result
from retrodict.results.result import Result
from retrodict.storage.checkpoint import CheckpointStore

MIN_RECOVERY_SECONDS = 30.0  # the run time from which work is saved without `out`


def save_recovery_checkpoint(context: InversionContext) -> Path | None:
    """Save the run's slow solves in a temporary directory, from which it can resume.

    Returns the directory; None if the run has a checkpoint already, is short, or cannot be saved.
    """
    if (
        context.checkpoint.directory is not None
        or time.perf_counter() - context.recorder.start_time < MIN_RECOVERY_SECONDS
    ):
        return None
    directory = None
    with suppress(OSError, RetrodictError):
        directory = Path(tempfile.mkdtemp(prefix="retrodict_run_"))
        with closing(CheckpointStore(directory)) as checkpoint:
            for name, value in context.checkpoint.unsaved_metadata.items():
                checkpoint.set_default_metadata(name, value)
            probes = create_probes(checkpoint, context.problem)
            assert probes is not None
            if pending_solves := context.full.evaluator.pending_solves:
                pending_solves.save(probes)
        return directory
    if directory is not None:
        shutil.rmtree(directory, ignore_errors=True)
    return None


def format_resume_advice(directory: Path) -> str:
    """Return the clause that tells the user how to resume from `directory`."""
    return f"with out={str(directory)!r}, the same call resumes from the saved solves"


@contextmanager
def save_on_failure(partial_result: PartialResult) -> Iterator[None]:
    """On Ctrl-C or an error, save the slow solves and the partial result, and print their path.

    An unexpected exception becomes `NotConverged` if a partial result can be made.
    """
    context = partial_result.context
    if context.checkpoint.directory is None and context.full.evaluator.store is None:
        context.full.evaluator.pending_solves = PendingSolveBuffer()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        context = partial_result.context
        context.checkpoint.is_optional = True
        context.checkpoint.commit()
        raised = _translate_failure(error)
        reason = f"the run was stopped by {type(error).__name__}"
        if directory := save_recovery_checkpoint(context):
            text = (
                f"The run's work is kept: {format_resume_advice(directory)}."
                if context.full.evaluator.pending_solves
                else f"The partial result goes to {directory}. Only out= keeps this model's solves."
            )
            # Printed now, in case a second Ctrl-C interrupts the saving of the result.
            print(text, file=sys.stderr)
            error.add_note(text)
        if raised is None:
            if directory and (result := _assemble_partial_result(partial_result, reason)):
                with suppress(RetrodictError):  # the first error is the one to report
                    result.save(directory)
            elif context.checkpoint.directory and isinstance(error, KeyboardInterrupt):
                _save_fallback(partial_result, reason)
            raise
        if raised.result is None:
            reason = f"{reason}. {str(raised).rstrip('.')}"
            raised.result = _assemble_partial_result(partial_result, reason)
            if raised.result is not None:
                with suppress(RetrodictError):
                    raised.result.save(directory) if directory else save_result(
                        context, raised.result
                    )
        if raised is error:
            raise
        if raised.result is not None and not isinstance(raised, StorageError):
            error_type = (
                NotConvergedOutOfMemory if isinstance(raised, MemoryError) else NotConverged
            )
            raised = error_type(f"The answer is not trusted: {reason}.", raised.result)
        for note in getattr(error, "__notes__", ()):
            raised.add_note(note)
        raise raised from error


def _save_fallback(partial_result: PartialResult, reason: str) -> None:
    """Save in `out` the approximate answer of an interrupted run, if it has one."""
    counter = partial_result.context.counter
    counter.max_solves, counter.on_progress = 0, lambda: None
    with suppress(Exception):  # the interrupt is what to report
        if fallback := partial_result.build_fallback():
            save_result(fallback.context, assemble_result(fallback, reason))


def _translate_failure(error: BaseException) -> RetrodictError | None:
    """Return the error that carries a partial result; None for Ctrl-C and for faults of input."""
    if isinstance(error, RetrodictError):
        return error if isinstance(error, OSError | MemoryError) else None
    if isinstance(error, Exception) and not isinstance(error, Warning):
        return translate_exception(error)
    return None


def _assemble_partial_result(partial_result: PartialResult, reason: str) -> Result | None:
    """Return an untrusted result, made without further full solves; None if that fails too."""
    counter = partial_result.context.counter
    counter.max_solves, counter.on_progress = 0, lambda: None
    with suppress(Exception):
        return assemble_result(partial_result, reason)
    return None
