"""The sample of a run's solves from which a resumed run selects its probes."""

from collections.abc import Iterator
from math import prod

import numpy as np

from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats, Ints
from retrodict.storage.checkpoint import CheckpointStore, compute_digest

MAX_TRACKED_PARAMETERS = 32
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 8, 256
# Stored each time that the number of solves grows by a factor e.
SAMPLE_ELEMENTS, SLOW_SAMPLE_ELEMENTS = 2**17, 2**21


def select_tracked_columns(layout: Layout) -> Ints:
    """Return the entries of x whose extremes are stored: those of the smallest parameters.

    Many named scalars count as one long vector.
    """
    columns: list[int] = []
    items = [item for item in layout.items if item[1] or not layout.has_many_scalars]
    for name, shape in sorted(items, key=lambda item: prod(item[1])):
        if len(columns) + prod(shape) <= MAX_TRACKED_PARAMETERS:
            columns += range(layout.slices[name].start, layout.slices[name].stop)
    return np.array(columns, np.intp)


class ProbeSample:
    """Solves of one `kind` in `checkpoint`: a thinned sequence, and the extremes of each parameter.

    The n-th solve is stored with frequency min(1, rate / n), so the sample grows as log(n) and
    represents every stage of a run. `solve_count` is n, over all calls.
    """

    def __init__(
        self, checkpoint: CheckpointStore, kind: str, layout: Layout, output_count: int
    ) -> None:
        self._checkpoint, self._kind = checkpoint, kind
        self._columns = select_tracked_columns(layout)
        rates = SAMPLE_ELEMENTS // (layout.size + output_count), SLOW_SAMPLE_ELEMENTS // layout.size
        self._rate, self._slow_rate = np.clip(rates, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE).tolist()
        self._maxima = np.full(2 * len(self._columns), -np.inf)  # of x, and then of -x
        self.solve_count, self.keys = 0, list[bytes]()
        for key, x, solve_count in checkpoint.list_probes(kind):
            self.keys.append(key)
            self.solve_count = max(self.solve_count, solve_count)
            self._maxima = np.maximum(self._maxima, self._stack_signed_columns(x))

    def _stack_signed_columns(self, x: Floats) -> Floats:
        """Return the tracked columns of `x`, shape (..., dim), followed by their negatives."""
        return np.concatenate([x[..., self._columns], -x[..., self._columns]], axis=-1)

    def select_rows(self, x: Floats, is_slow: bool) -> Iterator[tuple[int, bytes]]:
        """Count the solves at the rows of `x`, and yield (row index, key) for those to store.

        A model that `is_slow` has few solves, and is sampled at a higher rate.
        """
        if not len(x):
            return
        rate = self._slow_rate if is_slow else self._rate
        counts = self.solve_count + np.arange(len(x) + 1)
        levels = np.minimum(counts, rate) + (rate * np.log(np.maximum(counts / rate, 1))).astype(
            int
        )
        self.solve_count += len(x)
        sampled_rows = np.flatnonzero(np.diff(levels))
        for row in sampled_rows:
            yield int(row), compute_digest(f"{self._kind} sample", x[row])
        signed = self._stack_signed_columns(x)
        for column in np.flatnonzero(signed.max(axis=0) > self._maxima):
            row = signed[:, column].argmax()
            self._maxima[column] = signed[row, column]
            if row not in sampled_rows:
                yield int(row), compute_digest(f"{self._kind} extreme {column}")

    def store_solve(self, key: bytes, x: Floats, outputs: Floats) -> None:
        """Store the flat `outputs` of the solve at `x`, shape (dim,), under `key`."""
        self._checkpoint.record_probe(key, self._kind, x, outputs, self.solve_count)
