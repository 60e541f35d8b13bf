"""The runs of the model behind an approximation, and the sizes of their batches."""

import time
from collections.abc import Callable, Sequence
from itertools import compress, count, takewhile

import numpy as np

from retrodict.errors import BudgetExceeded, InputError, Interrupted, ModelError
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.requests import OutputRequest
from retrodict.inference.context import InversionContext
from retrodict.models.blackbox import ExtraOutputs
from retrodict.numerics.arrays import Floats, Ints
from retrodict.reduction.regression.features import Features, PriorRoot, select_dtype
from retrodict.storage.checkpoint import compute_digest

MIN_BATCH_SIZE, MIN_SUCCESSES = 5, 4
FIRST_BATCH_FRACTION = 0.075  # of the budget
GROWTH_DIMS, GROWTH_FRACTIONS = (5, 60), (0.2, 0.6)  # a batch's size over the runs before it
MAX_LAST_BATCH_RATIO = 2.2  # to the size that it would have if the budget went on
MAX_RESIDUAL = 1e60  # beyond it, squares and their products overflow
MAX_CALL_ELEMENTS, TIMED_CALL_COUNT = 2**25, 8


def plan_batch_size(run_count: int, budget: int, dim: int) -> int:
    """Return the size of the batch that follows `run_count` of `budget` runs in `dim` unknowns."""
    first_size = max(min(FIRST_BATCH_FRACTION * budget, 4 * dim + 8), MIN_BATCH_SIZE)
    # Among few unknowns each batch contracts the region, so more batches gain more.
    growth = np.interp(dim, GROWTH_DIMS, GROWTH_FRACTIONS)
    size, remaining = int(max(first_size, growth * run_count)), budget - run_count
    return remaining if remaining < MAX_LAST_BATCH_RATIO * size else size


class RunSet:
    """Up to `capacity` successful runs, in order, and the points at which the model failed.

    Memory is committed as runs arrive. A shallow copy keeps the runs up to that moment.
    """

    def __init__(self, posterior: Posterior, capacity: int) -> None:
        self._posterior, self.root = posterior, PriorRoot(posterior.prior)
        shape, dtype = (capacity, posterior.dim), select_dtype(posterior.dim)
        self._storage = Features(*(np.empty(shape, dtype) for _ in Features._fields))
        self.features = Features(*(array[:0] for array in self._storage))
        self.outputs = self.residuals = np.empty((0, posterior.evaluator.size))
        self.extras: list[ExtraOutputs] = []  # the forecasts that each run returned
        self.batches: list[Ints] = []  # the indices of the runs of each batch
        self.failed_z: list[Floats] = []  # the rows of each batch
        self._forgotten_count = 0

    @property
    def z(self) -> Floats:
        """The points of the runs, shape (runs, dim)."""
        return self.features.z

    @property
    def attempt_count(self) -> int:
        """The number of runs, with the failures."""
        return len(self.z) + sum(map(len, self.failed_z)) + self._forgotten_count

    @property
    def failure_fraction(self) -> float:
        """The fraction of the last batch that failed."""
        failure_count = len(self.failed_z[-1])
        return failure_count / max(failure_count + len(self.batches[-1]), 1)

    def forget_failed_points(self) -> None:
        """Keep only the number of the last batch's failures."""
        self._forgotten_count += len(self.failed_z[-1])
        self.failed_z = [*self.failed_z[:-1], self.failed_z[-1][:0]]

    def add_batch(self, z: Floats, outputs: Floats, extras: Sequence[ExtraOutputs]) -> None:
        """Append the solves at the rows of `z`. One without a finite misfit counts as failed."""
        with np.errstate(all="ignore"):
            residuals = self._posterior.whiten_outputs(outputs)
            success_mask = np.isfinite(self._posterior.compute_residual_misfit(residuals))
            success_mask &= np.abs(residuals).max(axis=1) < MAX_RESIDUAL
        start, stop = len(self.z), len(self.z) + int(success_mask.sum())
        added = Features.from_points(self.root, z[success_mask].astype(self.z.dtype, copy=False))
        for array, rows in zip(self._storage, added, strict=True):
            array[start:stop] = rows
        self.features = Features(*(array[:stop] for array in self._storage))
        self.outputs = np.vstack([self.outputs, outputs[success_mask]])
        self.residuals = np.vstack([self.residuals, residuals[success_mask]])
        self.extras = [*self.extras, *compress(extras, success_mask)]
        self.batches = [*self.batches, np.arange(start, stop)]
        self.failed_z = [*self.failed_z, z[~success_mask]]

    def select_latest(self, min_count: int) -> Ints:
        """Return the indices of the last batch, and of earlier runs if it has under `min_count`."""
        return np.arange(len(self.z))[-max(len(self.batches[-1]), min_count) :]


def create_generator(seed: int, batch_index: int, purpose: str) -> np.random.Generator:
    """Return the random stream for `purpose` at one batch, which no other stage shares."""
    return np.random.default_rng([seed, batch_index, *purpose.encode()])


def _build_batch_key(label: str, batch_index: int) -> bytes:
    """Return the checkpoint's key of the points of one batch of the method `label`."""
    return compute_digest(f"{label} batch {batch_index}")


def count_stored_runs(context: InversionContext, label: str) -> int:
    """Return the number of points in the batches that the checkpoint holds under `label`."""
    records = (context.checkpoint.get_record(_build_batch_key(label, i)) for i in count())
    return sum(len(record[0][0]) for record in takewhile(bool, records) if record)


class BatchRunner:
    """Runs batches within `budget` and the context's own, and adds them to `runs`.

    The checkpoint holds each batch's points under `label`. A later call runs those again, which
    finds their stored solves whatever its budget, machine or release.
    """

    def __init__(self, context: InversionContext, label: str, budget: int) -> None:
        self.context, self.budget, self._label = context, budget, label
        self.runs = RunSet(context.full, budget)

    @property
    def remaining_count(self) -> int:
        """The number of further runs that the budgets allow."""
        counter = self.context.counter
        own_count = self.budget - self.runs.attempt_count
        return int(max(min(own_count, counter.max_solves - counter.solves), 0))

    def _build_key(self) -> bytes:
        """Return the checkpoint's key of the next batch's points."""
        return _build_batch_key(self._label, len(self.runs.batches))

    def has_stored_batch(self) -> bool:
        """Return whether an earlier call has already chosen the next batch."""
        return self.context.checkpoint.get_record(self._build_key()) is not None

    def run_batch(self, design_points: Callable[[np.random.Generator], Floats]) -> bool:
        """Run the model at the next stored points, or else at those of `design_points`.

        Returns whether the budget allowed the whole batch.
        """
        context, dtype = self.context, self.runs.z.dtype
        if record := context.checkpoint.get_record(self._build_key()):
            z = record[0][0].view(dtype)[:, : context.prior.dim]
        else:
            z = np.asarray(
                design_points(create_generator(context.seed, len(self.runs.batches), "design")),
                dtype,
            )
            if context.checkpoint.directory is not None:
                # A record holds doubles, so single precision is stored as pairs.
                padded = np.pad(z, [(0, 0), (0, z.shape[1] % 2 * (z.itemsize == 4))])
                context.checkpoint.put_record(self._build_key(), [padded.view(float)], None, True)
        run_count = min(len(z), self.remaining_count)
        context.recorder.start_stage("Running the model")
        outputs, extras = self._solve_points(z[:run_count])
        run_count = len(outputs)
        if record:
            self._restore_forecasts(z[:run_count], outputs, extras)
        self.runs.add_batch(z[:run_count], outputs, extras)
        if run_count and len(self.runs.z) and not len(self.runs.batches[-1]):
            self._diagnose_failed_batch()
        return run_count == len(z)

    def _solve_points(self, z: Floats) -> tuple[Floats, list[ExtraOutputs]]:
        """Return the outputs, NaN on failure, and the returned forecasts at the rows of `z`.

        If the deadline passes, they are those of the first rows, unless too few are finished.
        """
        context, evaluator, prior = self.context, self.context.full.evaluator, self.context.prior
        request = OutputRequest(evaluator.model_sizes, needs_extras=True)
        outputs = np.full((len(z), evaluator.size), np.nan)
        extras: list[ExtraOutputs] = [{}] * len(z)
        size = max(MAX_CALL_ELEMENTS // prior.dim, 1)
        if np.isfinite(context.counter.deadline):  # a call that it ends returns nothing
            size = min(size, max(2 * context.worker_count, len(z) // TIMED_CALL_COUNT))
        for start in range(0, len(z), size):
            x = prior.transform_latent(np.asarray(z[start : start + size], float))
            finite_mask = np.isfinite(x).all(axis=1)
            indices, x = (
                start + np.flatnonzero(finite_mask),
                x if finite_mask.all() else x[finite_mask],
            )
            try:
                outputs[indices], _, returned = evaluator.forward_model.evaluate_batch(x, request)
            except BudgetExceeded:
                is_late = time.perf_counter() > context.counter.deadline
                if not is_late or np.isfinite(outputs[:, 0]).sum() < MIN_SUCCESSES:
                    raise
                return outputs[:start], extras[:start]
            for index, values in returned.items():
                extras[indices[index]] = values
        return outputs, extras

    def _diagnose_failed_batch(self) -> None:
        """Raise `Interrupted` if the model has stopped working.

        Unless a second run at one of the batch's points fails again, their failures locate nothing.
        """
        context, runs, is_located = self.context, self.runs, False
        if self.remaining_count > 2:
            z = np.array([runs.z[-1], runs.failed_z[-1][0]], float)
            failures = context.full.evaluator.solve_uncached(context.prior.transform_latent(z))[1]
            if 0 in failures:
                raise Interrupted(
                    "a whole batch of runs failed, and so did a point that had worked "
                    f"({failures[0].message.rstrip('.'):.300})"
                )
            is_located = 1 in failures
        if not is_located:
            runs.forget_failed_points()

    def _restore_forecasts(self, z: Floats, outputs: Floats, extras: list[ExtraOutputs]) -> None:
        """Fill the `extras` that stored solves have lost, because the model's forecasts changed."""
        context = self.context
        indices = [
            i for i, values in enumerate(extras) if not values and np.isfinite(outputs[i, 0])
        ]
        if not (indices and context.counter.max_extra_size):
            return
        checkpoint, caching_model = context.checkpoint, context.full.evaluator.forward_model
        settings = checkpoint.is_reuse_enabled, caching_model.cache
        checkpoint.is_reuse_enabled, caching_model.cache = False, None
        context.counter.solves -= len(indices)  # each point counts once
        try:
            repeated = self._solve_points(z[indices])[1]
        finally:
            checkpoint.is_reuse_enabled, caching_model.cache = settings
        for index, values in zip(indices, repeated, strict=False):
            extras[index] = values

    def require_usable_runs(self) -> None:
        """Raise `InputError` if too few runs have succeeded, or all have the same outputs."""
        runs = self.runs
        if len(runs.z) < MIN_SUCCESSES:
            count, layout = runs.attempt_count, self.context.prior.layout
            causes = [
                f" The first was {layout.format_point(x)}: {failure.message.rstrip('.')}."
                for x, failure in self.context.counter.failures[:1]
            ]
            raise ModelError(
                f"The model failed at {count - len(runs.z) if len(runs.z) else 'all'} of the "
                f"{count:,} prior draws tried.{''.join(causes)} Correct it, or narrow the priors "
                "to where it works."
            )
        if not np.ptp(runs.residuals, axis=0).any():
            raise InputError(
                f"The model's outputs are identical at all {len(runs.z)} points tried across the "
                "prior, so the data say nothing about the parameters. Check that the model uses "
                "them."
            )
