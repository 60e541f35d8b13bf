"""Saving of an approximate answer while a long run goes on, in case its process is killed."""

import time
from contextlib import suppress
from dataclasses import replace

from retrodict.errors import RetrodictError
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.persistence.saving import save_result
from retrodict.inference.streams import RandomStreams
from retrodict.inference.summary.assemble import assemble_result

INTERIM_REASON = "it is an approximation, which was saved while the run went on"


class InterimSaver:
    """Saves the fallback of `partial_result` in `out`. That changes nothing else in the run.

    Saves are at least `interval_seconds` apart.
    """

    def __init__(self, partial_result: PartialResult, interval_seconds: float) -> None:
        self._partial_result, self._interval_seconds = partial_result, interval_seconds
        self._limits = partial_result.context.policy.approximation
        self._due_time = partial_result.context.recorder.start_time + interval_seconds

    def watch_solves(self) -> None:
        """Call `save_if_due` whenever the run reports its progress, until it has draws."""
        counter = self._partial_result.context.counter
        report_progress = counter.on_progress

        def report_and_save() -> None:
            """Report the progress, and save the answer if it is due."""
            report_progress()
            if self._partial_result.draws is None:
                self.save_if_due()

        counter.on_progress = report_and_save

    def save_if_due(self) -> None:
        """Call `save_answer` if enough time has passed to make its cost small."""
        if time.perf_counter() >= self._due_time:
            self.save_answer()

    def save_answer(self) -> None:
        """Save the current answer, if there is one and the run has an output directory."""
        start_time, self._due_time = time.perf_counter(), float("inf")
        if self._partial_result.context.checkpoint.directory is None:
            return
        recorder = self._partial_result.context.recorder
        # The final save reports a fault of the disk.
        with recorder.enter_stage("Saving an approximate answer"), suppress(RetrodictError):
            if answer := self._partial_result.build_fallback():
                context = replace(answer.context, streams=RandomStreams.from_seed(0))
                result = assemble_result(replace(answer, context=context), INTERIM_REASON)
                if save_result(context, result):
                    recorder.progress.print_message(
                        f"An approximate answer is saved in {context.checkpoint.directory}."
                    )
        now = time.perf_counter()
        interval = (now - start_time) / self._limits.max_save_fraction
        self._due_time = now + max(interval, self._interval_seconds)
