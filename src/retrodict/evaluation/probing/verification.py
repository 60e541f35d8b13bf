"""The repetition of probes on resuming, and what it decides about the stored results."""

import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.executors.pool import Pool
from retrodict.evaluation.forward_model import Evaluation, SolveFailure
from retrodict.evaluation.persistent_cache import PersistentSolveCache
from retrodict.evaluation.probing.probes import Probe, join_outputs
from retrodict.evaluation.solve_cache import SolveCache
from retrodict.models.base import CompiledModel
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats
from retrodict.storage.checkpoint import compute_digest

# Probes stop after this fraction of the time left, so that calls with a short `max_seconds`
# still make progress. The others are repeated before a result is trusted.
INITIAL_TIME_FRACTION = 0.25
# A cheap model gets this many probes before a result is trusted. They may take the larger of a
# constant time and a fraction of the earlier solves.
CHEAP_PROBES, CHEAP_SECONDS, CHEAP_FRACTION = 450, 0.5, 0.1
CHEAP_BATCH_SIZE = 32


def hash_program(compiled: CompiledModel, dimension: int) -> str:
    """Return a hash of the lowered program, which includes every constant that it captures."""
    import jax

    argument = jax.ShapeDtypeStruct((dimension,), float)
    text = jax.jit(compiled.function).lower(compiled.arrays, argument).as_text()
    return compute_digest(text, *jax.tree.leaves(compiled.arrays)).hex()


class ProbeEvaluator(Protocol):
    """The part of a `ModelEvaluator` that repeats solves."""

    compiled: CompiledModel | None
    layout: Layout
    counter: SolveCounter
    pool: Pool
    has_state: bool

    @property
    def solve_cache(self) -> SolveCache | None:
        """The in-memory cache of outputs, if it is enabled."""

    @property
    def stores_every_solve(self) -> bool:
        """Whether fast solves get their own records in the checkpoint too."""

    @property
    def is_cheap(self) -> bool:
        """Whether solves are checkpointed by the batch instead of individually."""

    def solve_uncached(self, x: Floats) -> Evaluation:
        """Return the outputs and forecasts at `x`, shape (count, dim), without any cache."""


class ModelVerifier:
    """Tests that the model of `evaluator` made the checkpoint that `persistent_cache` reads."""

    def __init__(self, evaluator: ProbeEvaluator, persistent_cache: PersistentSolveCache) -> None:
        self._evaluator, self._persistent_cache = evaluator, persistent_cache
        self.probes = persistent_cache.probes
        self._has_started = False
        self._pending: list[Probe] = []
        self._repeated: set[bytes] = set()
        self._ranked_count = 0  # candidates among which `_pending` was selected
        self._is_inconclusive = self._has_resolved_failures = False

    @property
    def is_checkpoint_intact(self) -> bool:
        """Whether the probes found every stored failure and forecast unchanged too."""
        has_changed = self._has_resolved_failures or self.probes.have_forecasts_changed
        return not (self._is_inconclusive or has_changed)

    def start_verification(self) -> None:
        """Repeat the probes, once, and decide which stored results may be used."""
        if self._has_started:
            return
        evaluator, probes, checkpoint = self._evaluator, self.probes, self.probes.checkpoint
        program = ""
        if evaluator.compiled is not None:
            program = hash_program(evaluator.compiled, evaluator.layout.size)
            probes.edited |= checkpoint.set_default_metadata("program", program) != program
        now = time.perf_counter()
        self._pending, failures = probes.select_probes()
        self._ranked_count = probes.candidate_count
        self._repeat_pending(now + INITIAL_TIME_FRACTION * (evaluator.counter.deadline - now))
        self._has_resolved_failures = not all(
            failure for _, _, failure in self._solve_probes(failures)
        )
        self._persistent_cache.reuses_failures = not (probes.edited or self._has_resolved_failures)
        if evaluator.is_cheap and probes.edited:
            # Probes cannot find every change, so cheap work is redone under keys of its own.
            checkpoint.namespace += f"edited {probes.source} {program}"
            probes.edited = False
        # A compiled chain is stored with its failures, which cannot be repeated one by one.
        has_stored_failures = evaluator.compiled is not None and probes.has_failures
        if evaluator.is_cheap and (self._is_inconclusive or has_stored_failures):
            checkpoint.is_reuse_enabled = False
        probes.edited |= self._is_inconclusive
        self._has_started = True

    def complete_verification(self) -> None:
        """Repeat the probes that were deferred, and those among solves inherited since."""
        self.start_verification()
        probes, mark = self.probes, self.probes.mark
        if probes.candidate_count > self._ranked_count:
            self._pending, self._ranked_count = probes.select_probes()[0], probes.candidate_count
        self._repeat_pending(np.inf)
        self._repeat_cheap_probes()
        if probes.mark != mark and self._evaluator.solve_cache is not None:
            for solve in self._evaluator.solve_cache.successes:
                solve.extras.clear()

    def _repeat_cheap_probes(self) -> None:
        """Repeat enough further probes to find a change in 1% of the posterior's mass.

        They take at most half of the remaining solves. A compiled model's hash shows any change,
        and a surrogate's few solves are too sparse to show a narrow one.
        """
        evaluator, counter, probes = self._evaluator, self._evaluator.counter, self.probes
        if evaluator.compiled is not None or evaluator.stores_every_solve or not evaluator.is_cheap:
            return
        budgeted_count = max(
            CHEAP_SECONDS / max(counter.min_seconds, 1e-9), CHEAP_FRACTION * probes.inherited_count
        )
        remaining = (counter.max_solves - counter.solves) / 2
        count = int(min(CHEAP_PROBES, budgeted_count, probes.inherited_count / 2, remaining))
        if count > len(self._repeated) and not probes.checkpoint.began_as_version_1:
            selected, now = probes.select_probes(count)[0], time.perf_counter()
            selected = [p for p in selected if p.parameters.tobytes() not in self._repeated]
            self._pending = selected[: count - len(self._repeated)]
            deadline = now + INITIAL_TIME_FRACTION * (counter.deadline - now)
            self._repeat_pending(deadline, CHEAP_BATCH_SIZE)

    def _repeat_pending(self, deadline: float, min_batch_size: int = 1) -> None:
        """Repeat and compare the pending probes, until the `perf_counter` time `deadline`."""
        pending = [p for p in self._pending if p.parameters.tobytes() not in self._repeated]
        for probe, outputs, failure in self._solve_probes(pending, min_batch_size):
            self._compare_outputs(probe, outputs, failure)
            self._repeated.add(probe.parameters.tobytes())
            if time.perf_counter() > deadline and self._evaluator.compiled is None:
                break

    def _compare_outputs(self, probe: Probe, outputs: Floats, failure: SolveFailure | None) -> None:
        """Raise `InputError` if the new `outputs` or `failure` show that the model has changed."""
        # Outside the posterior, a timeout does not show a change. Nor does Newton's method, if
        # without its original warm start it diverges or reaches another solution.
        if not probe.is_in_posterior:
            if failure and failure.is_solver_failure:
                return
            if self._evaluator.has_state and not self.probes.match_outputs(outputs, probe.outputs):
                self._is_inconclusive = True
                return
        self.probes.require_same(outputs, probe.outputs, probe.parameters)

    def _solve_probes(
        self, probes: Sequence[Probe], min_batch_size: int = 1
    ) -> Iterator[tuple[Probe, Floats, SolveFailure | None]]:
        """Yield each probe with its new outputs and any failure, solving one batch at a time."""
        evaluator = self._evaluator
        batch_size = max(
            min_batch_size,
            evaluator.pool.worker_count if evaluator.compiled is None else len(probes),
        )
        for start in range(0, len(probes), batch_size):
            batch = probes[start : start + batch_size]
            rows, failure_by_index, forecasts = evaluator.solve_uncached(
                np.array([probe.parameters for probe in batch])
            )
            for index, probe in enumerate(batch):
                yield (
                    probe,
                    join_outputs(rows[index], forecasts.get(index, {})),
                    failure_by_index.get(index),
                )
