"""The time grid of equations that are of second order in time."""

import numpy as np

from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.schemes import SCHEMES, build_alpha_weights
from retrodict.numerics.arrays import Flags, Floats, Ints

# Short backward Euler steps follow the start and each break. They find a consistent acceleration,
# even after a jump in a boundary value, and are too short to damp a resolved wave.
START_STEP_COUNT, START_STEP_FRACTION = 3, 1 / 32


class SecondOrderTime(Time):
    """The steps of `grid` for the generalised-α method, with start-up nodes after each edge."""

    scheme = SCHEMES[2]

    def __init__(self, grid: Time) -> None:
        self.grid, self.start, self.end = grid, grid.start, grid.end
        self.edges, self.is_default = grid.edges, grid.is_default
        restarts = np.searchsorted(grid.nodes, grid.edges[:-1])[:, None]
        fractions = START_STEP_FRACTION * np.arange(1, START_STEP_COUNT + 1)
        start_nodes = grid.nodes[restarts] + fractions * np.diff(grid.nodes)[restarts]
        self._set_nodes(np.union1d(grid.nodes, start_nodes))
        self.padded_length = max(self.padded_length, grid.padded_length)

    def _build_step_weights(self, sizes: Floats, step_ratios: Floats) -> Floats:
        euler_mask = self._find_start_nodes(self.nodes)[1:]
        return build_alpha_weights(sizes, euler_mask, step_ratios == 0)

    def _find_start_nodes(self, nodes: Floats) -> Flags:
        """Return a mask of the start-up nodes among `nodes`."""
        restarts = np.searchsorted(nodes, self.edges[:-1])[:, None]
        return np.isin(np.arange(len(nodes)), restarts + np.arange(1, START_STEP_COUNT + 1))

    def split_steps(self, counts: Ints) -> Time:
        """Return the grid with each step of `grid` split by the largest of its `counts`."""
        first_steps = np.searchsorted(self.nodes, self.grid.nodes[:-1])
        return SecondOrderTime(self.grid.split_steps(np.maximum.reduceat(counts, first_steps)))

    def with_nodes(self, nodes: Floats) -> Time:
        """Return the grid with these `nodes`, which include the start-up nodes."""
        return SecondOrderTime(self.grid.with_nodes(nodes[~self._find_start_nodes(nodes)]))


def adapt_grid(time: Time, order: int) -> Time:
    """Return `time` as a grid for equations with time derivatives up to `order`."""
    if time.scheme.order == order:
        return time
    return time.grid if isinstance(time, SecondOrderTime) else SecondOrderTime(time)
