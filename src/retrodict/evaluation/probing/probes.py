"""Detection of a changed model, by repeating a few stored solves (probes) on resuming."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from retrodict.errors import InputError
from retrodict.evaluation.probing.coverage import (
    mask_posterior_region,
    select_covering_points,
    standardise_points,
)
from retrodict.evaluation.probing.probe_sample import ProbeSample, select_tracked_columns
from retrodict.models.blackbox import ExtraOutputs
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats, select_rows
from retrodict.numerics.points import select_farthest_points
from retrodict.storage.checkpoint import CheckpointStore, compute_digest

VERSION_1_PROBE_SLOTS = 32
MAX_PROBES = 160  # that cover the posterior; twice as many for a cheap model
MAX_SELECTION_COLUMNS = 256  # coordinates of a field in which probes are spread
# A change of an output is negligible below the sum of these: a fraction of the noise's standard
# deviation, and round-off, which relative to the output itself is capped in the same units.
NOISE_TOLERANCE, RELATIVE_TOLERANCE, MAX_ROUND_OFF = 1e-3, 1e-6, 0.05

# Returns the parameters, and the outputs followed by any forecasts.
SolveLoader = Callable[[], Sequence[Floats]]


class ProbeContext(NamedTuple):
    """What probes need to know of the problem."""

    layout: Layout
    data: Floats  # flat
    noise_sd: Floats  # of each datum
    whiten_parameters: Callable[[Floats], Floats]
    compute_misfit: Callable[[Floats], float]  # of the outputs


class Probe(NamedTuple):
    """A solve of an earlier call that is to be repeated."""

    parameters: Floats
    outputs: Floats  # followed by any forecasts; empty for a solve that failed
    is_in_posterior: bool


def join_outputs(outputs: Floats, forecasts: ExtraOutputs) -> Floats:
    """Return `outputs` followed by the flattened `forecasts`, in the order of their names."""
    return np.concatenate([outputs, *(forecasts[name].ravel() for name in sorted(forecasts))])


class Probes:
    """Stores a sample of a run's solves, and selects probes among those of earlier calls.

    `source` is a hash of the model's code. `edited` says that it differs from the stored hash.
    """

    def __init__(self, checkpoint: CheckpointStore, context: ProbeContext, source: str) -> None:
        self.checkpoint, self.context, self.source = checkpoint, context, source
        self.edited = checkpoint.set_default_metadata("source", source) != source
        self.mark = source  # of the forecasts that the model returns
        self._successes = ProbeSample(checkpoint, "success", context.layout, context.data.size)
        self._failures = ProbeSample(checkpoint, "failure", context.layout, 0)
        # Solves of earlier calls, which are loaded only while they are ranked or repeated.
        self._inherited: list[SolveLoader] = [
            partial(checkpoint.read_probe, key) for key in self._successes.keys
        ]
        self._inherited_count = self._successes.solve_count
        self._failed_points = [checkpoint.read_probe(key)[0] for key in self._failures.keys]
        self._min_probe_count, self._points_without_forecasts = 0, set[bytes]()
        if checkpoint.began_as_version_1:
            self._inherit_version_1_probes()
        self.ready = bool(self._inherited)  # until a solve works, any model would pass the probes

    def _inherit_version_1_probes(self) -> None:
        """Add the probes and the failures of a version-1 checkpoint to the candidates."""
        for slot in range(VERSION_1_PROBE_SLOTS):
            if record := self.checkpoint.get_record(compute_digest(f"probe {slot}")):
                x, outputs = record[0]
                self.inherit_solve(x, outputs)
        if record := self.checkpoint.get_record(compute_digest("failures")):
            self._failed_points += record[0]
        self._min_probe_count = len(self._inherited)

    def inherit_solve(self, x: Floats, outputs: Floats, has_forecasts: bool = True) -> None:
        """Make a solve of an earlier call, which the sample lacks, a candidate for a probe.

        `has_forecasts` is False if `outputs` may lack forecasts that the model returned.
        """
        if not has_forecasts:
            self._points_without_forecasts.add(x.tobytes())
        self._inherited.append(lambda: (x, outputs))
        self._inherited_count += 1

    @property
    def candidate_count(self) -> int:
        """The number of successful solves among which probes are selected."""
        return len(self._inherited)

    @property
    def has_failures(self) -> bool:
        """Whether an earlier call stored a failed solve."""
        return bool(self._failed_points)

    @property
    def have_forecasts_changed(self) -> bool:
        """Whether a probe has returned other forecasts than the stored ones."""
        return self.mark != self.source

    def sample_solves(
        self, x: Floats, outputs: Floats, forecasts: Sequence[ExtraOutputs], is_slow: bool
    ) -> None:
        """Offer new solves, one in each row of `x` and `outputs`, to the stored sample."""
        success_mask = np.isfinite(outputs).all(axis=1)
        success_rows, failed_points = np.flatnonzero(success_mask), x[~success_mask]
        for index, key in self._successes.select_rows(select_rows(x, success_rows), is_slow):
            row = success_rows[index]
            self._successes.store_solve(key, x[row], join_outputs(outputs[row], forecasts[row]))
            self.ready = True
        if self.ready:
            for index, key in self._failures.select_rows(failed_points, is_slow):
                self._failures.store_solve(key, failed_points[index], np.empty(0))

    @property
    def inherited_count(self) -> int:
        """The number of successful solves of earlier calls."""
        return self._inherited_count

    def select_probes(self, min_count: int = 0) -> tuple[list[Probe], list[Probe]]:
        """Return the successful and the failed solves of earlier calls that are to be repeated.

        The successful ones are at least about `min_count`, if so many are stored.
        """
        if not self._inherited:
            return [], []
        context, dimension = self.context, self.context.layout.size
        tracked = select_tracked_columns(context.layout)
        spaced = np.linspace(0, dimension - 1, min(dimension, MAX_SELECTION_COLUMNS)).astype(int)
        columns = np.r_[tracked, np.setdiff1d(spaced, tracked)]

        def locate_solve(x: Floats, outputs: Floats | None = None) -> Floats:
            """Return the energy, and then the whitened coordinates in `columns`."""
            with np.errstate(all="ignore"):
                z = np.nan_to_num(context.whiten_parameters(x), posinf=9.0, neginf=-9.0)
                misfit = (
                    0 if outputs is None else context.compute_misfit(outputs[: context.data.size])
                )
                return np.r_[np.nan_to_num(z @ z / 2 + misfit, nan=1e300, posinf=1e300), z[columns]]

        def select_indices(points: Floats, energies: Floats, count: int) -> list[int]:
            """Return the indices of `count` rows of `points` that cover their range."""
            leading = points[:, : len(tracked)]
            extremes = np.column_stack([leading.argmax(axis=0), leading.argmin(axis=0)]).ravel()
            return select_covering_points(points, energies, extremes, dimension, count)

        located = np.array([locate_solve(*load()) for load in self._inherited])
        energies, points = located[:, 0], located[:, 1:]
        posterior_mask = mask_posterior_region(energies, dimension)
        posterior_points, count = points[posterior_mask], self._count_probes(len(tracked))
        count = max(count, min(2 * min_count // 3, 2 * MAX_PROBES))
        indices = select_indices(standardise_points(points, posterior_points), energies, count)
        # A change can also create mass where there was none, so further probes cover the prior.
        quantiles, successes = ndtr(points), []
        for index in [
            *indices,
            *select_farthest_points(quantiles, count // 2, quantiles[indices]).tolist(),
        ]:
            x, outputs = self._inherited[index]()
            successes.append(Probe(x, outputs, bool(posterior_mask[index])))
        if not self._failed_points:
            return successes, []
        # A failure has no misfit, so it is ranked by its distance from the posterior's centre.
        points = np.array([locate_solve(x)[1:] for x in self._failed_points])
        points = standardise_points(points, posterior_points)
        indices = select_indices(points, np.linalg.norm(points, axis=1), max(2, count // 2))
        return successes, [Probe(self._failed_points[i], np.empty(0), False) for i in indices]

    def _count_probes(self, tracked_count: int) -> int:
        """Return enough for the extremes and the bulk, but at most a third of the stored solves."""
        covering_count = 12 + 2 * tracked_count + 2 * min(self.context.layout.size, 16)
        count = min(covering_count, self._inherited_count // 3) + self._inherited_count // 100
        return int(np.clip(count, max(1, self._min_probe_count), MAX_PROBES))

    def match_outputs(self, new: Floats, old: Floats) -> bool:
        """Return whether the outputs at the start of `new` and `old` agree within the tolerance."""
        data, noise_sd = self.context.data, self.context.noise_sd
        new, old = new[: data.size], old[: data.size]
        round_off = np.minimum(RELATIVE_TOLERANCE * np.abs(old), MAX_ROUND_OFF * noise_sd)
        tolerance = NOISE_TOLERANCE * noise_sd + round_off + RELATIVE_TOLERANCE * np.abs(old - data)
        return bool((np.abs(new - old) <= tolerance).all())

    def require_same(self, new: Floats, old: Floats, x: Floats) -> None:
        """Raise `InputError` unless the `new` outputs at `x` match the `old`.

        Any forecasts follow the outputs. If only they differ, `mark` changes.
        """
        if not self.match_outputs(new, old):
            raise InputError(
                f"{self.checkpoint.directory} holds a run of another model: the outputs at "
                f"{self.context.layout.format_point(x)} are not what they were. If you changed the "
                "model, choose another folder or delete this one."
            )
        if x.tobytes() in self._points_without_forecasts:
            return
        new, old = new[self.context.data.size :], old[self.context.data.size :]
        if len(new) != len(old) or not np.allclose(new, old, RELATIVE_TOLERANCE, 0, True):
            self.mark = compute_digest(self.mark, new).hex()
