"""A state that is computed from stored columns, by the processes that need its rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.guesses import extrapolate_state
from retrodict.storage.row_blocks import RowBlockMatrix, read_row_range


@dataclass(frozen=True, eq=False)
class DeferredState:
    """The state `columns` @ `weights`, extrapolated by any `columns` @ `change_weights`."""

    columns: RowBlockMatrix
    weights: Floats
    change_weights: Floats | None = None

    def read_rows(self, rows: slice, find_max: Callable[[Array], float] = float) -> Array:
        """Return the state at `rows`. `find_max` reduces a number over the readers of all rows."""
        if self.change_weights is None:
            return read_row_range(self.columns @ self.weights[:, None], rows)[:, 0]
        weights = np.column_stack([self.weights, self.change_weights])
        u, change = read_row_range(self.columns @ weights, rows).T
        return extrapolate_state(u, change, find_max)

    def __call__(self) -> Floats:
        """Return the whole state."""
        return np.asarray(self.read_rows(slice(0, len(self.columns))))
