"""The record of a run: its stages, its notes, and its latest estimate for a partial result."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.progress import Progress
from retrodict.models.base import Capability
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.results.names import format_duration
from retrodict.sampling.amis import AmisResult
from retrodict.sampling.driver import Trace

MAX_COMPILATION_SECONDS = 30
PosteriorEstimate = Trace | AmisResult | Mixture | Optimum | LowRankGaussian


class Recorder:
    """Receives what the stages report. The display and the result read it, and no strategy does."""

    def __init__(self, progress: Progress, start_time: float) -> None:
        self.progress, self.start_time = progress, start_time
        self.timings: dict[str, float] = defaultdict(float)
        self.notes: list[str] = []
        self.latest_estimate: PosteriorEstimate | None = None
        self.latest_posterior: Posterior | None = None  # of that estimate; None for the full one
        self.laplace: Optimum | Mixture | LowRankGaussian | None = None
        self._stage_name, self._stage_start_time = "Setting up", start_time
        self._permanent_note_count = 0
        self._expected_solve_count, self._worker_count = 0.0, 1

    def start_stage(self, name: str) -> None:
        """Attribute the time from now on to the stage `name`, and show it as progress."""
        now = time.perf_counter()
        self.timings[self._stage_name] += now - self._stage_start_time
        self._stage_name, self._stage_start_time = name, now
        self.progress.start_stage(name)

    @contextmanager
    def enter_stage(self, name: str) -> Iterator[None]:
        """Start the stage `name`, and return to the current one on exit."""
        current_name = self._stage_name
        self.start_stage(name)
        try:
            yield
        finally:
            self.start_stage(current_name)

    def add_note(self, text: str) -> None:
        """Add `text` to the result's notes, and show it as progress."""
        self.notes.append(text)
        self.progress.print_message(text)

    def record_estimate(self, posterior: Posterior, estimate: PosteriorEstimate) -> None:
        """Record `estimate` of `posterior`, for use in a partial result.

        An emulator's draws are meaningless until validated, so only its best fit is recorded.
        """
        if Capability.BATCHED not in posterior.evaluator.model.capabilities:
            self.latest_estimate, self.latest_posterior = estimate, posterior
        if isinstance(estimate, Optimum | Mixture | LowRankGaussian):
            self.laplace = estimate

    def record_restart(self, note: str = "") -> None:
        """Discard the draws and notes of a replaced full model, and add a permanent `note`."""
        self.latest_estimate, self.latest_posterior = self.laplace, None
        del self.notes[self._permanent_note_count :]
        if note:
            self.add_note(note)
        self._permanent_note_count = len(self.notes)

    def expect_solves(self, solve_count: float, worker_count: int) -> None:
        """Show the time of `solve_count` full solves on these workers, once a solve is timed."""
        self._expected_solve_count, self._worker_count = solve_count, worker_count

    def record_solves(self, counter: SolveCounter) -> None:
        """Show the solves of `counter`, and any expected cost that is yet to be shown."""
        self.progress.update(solves=counter.solves)
        # The first solve's time may include compilation.
        is_timed = counter.timed_count > 2 or counter.seconds > MAX_COMPILATION_SECONDS
        if self._expected_solve_count and is_timed:
            solve_count, self._expected_solve_count = self._expected_solve_count, 0
            solve_seconds = min(counter.seconds / counter.timed_count, 1.5 * counter.min_seconds)
            self.progress.print_message(
                f"A full solve takes about {format_duration(solve_seconds)}. Expect roughly "
                f"{float(f'{solve_count:.1g}'):,.0f} of them, which take "
                f"{format_duration(solve_seconds * solve_count / self._worker_count)}."
            )
