"""The last steps of `invert` in its output directory: the final probes, and saving the result."""

import json
from pathlib import Path

from retrodict.errors import InputError, RetrodictError, StorageError
from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.sources import invalidate_stored_forecasts
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.summary.assemble import assemble_result
from retrodict.results.names import POSTERIOR_FILE, SUMMARY_FILE
from retrodict.results.result import Result
from retrodict.results.tree import read_summary


def complete_verification(context: InversionContext) -> None:
    """Repeat any outstanding probes, and discard stored forecasts if the model's have changed."""
    if (verifier := context.full.evaluator.verifier) and context.probes:
        verifier.complete_verification()
        if context.probes.have_forecasts_changed:
            invalidate_stored_forecasts(context)


def assemble_and_save(partial_result: PartialResult, reason: str) -> Result:
    """Return the result of `partial_result`, untrusted if there is a `reason`, saved in any `out`.

    If saving fails, the exception has the result as its attribute `result`.
    """
    context = partial_result.context
    context.checkpoint.is_optional = True  # the draws matter more than the checkpoint
    context.checkpoint.commit()
    result = assemble_result(partial_result, reason)
    try:
        if save_result(context, result) and partial_result.forecasts:
            invalidate_stored_forecasts(context)
    except RetrodictError as error:
        error.result = result
        error.add_note("The result is this exception's .result: call its .save(directory).")
        raise
    return result


def save_result(context: InversionContext, result: Result) -> bool:
    """Return whether `result` was saved in `out`. It never replaces one that is plainly better."""
    if (directory := context.checkpoint.directory) is None:
        return False
    if not result.trusted and (earlier_result := read_trusted_result(directory)):
        if not (directory / SUMMARY_FILE).exists():  # its save was killed
            earlier_result.save(directory)
        note = f"This result is not saved: {directory} keeps its earlier, trusted one."
        result.summary["notes"].append(note)
        return False
    if _has_better_approximation(directory, result):
        note = f"This result is not saved: {directory} keeps an approximation from more runs."
        result.summary["notes"].append(note)
        return False
    result.save(directory)
    if context.checkpoint.has_version_1_result:
        context.checkpoint.set_default_metadata("result_replaced", True)
    return True


def _has_better_approximation(directory: Path, result: Result) -> bool:
    """Return whether `directory` holds an approximation that `result` would only make worse."""
    if result.trusted or result.summary["min_ess"]:
        return False
    try:
        stored = json.loads((directory / SUMMARY_FILE).read_bytes()).get("approximation")
    except (OSError, ValueError):
        return False
    if not (stored and (current := result.summary["approximation"])):
        return bool(stored)
    is_requested_change = "ensemble" in {stored["method"]} ^ {current["method"]}
    return not is_requested_change and stored["runs"] > current["runs"]


def read_trusted_result(directory: Path) -> Result | None:
    """Return the result saved in `directory`, or None unless there is a trusted one."""
    path = directory / POSTERIOR_FILE
    try:
        return Result.read_file(path) if read_summary(path)["trusted"] else None
    except StorageError:
        raise  # the file may hold a trusted result
    except InputError:
        return None
