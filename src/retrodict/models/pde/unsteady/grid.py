"""A time grid, its weights in the second-order backward difference (BDF2), and interpolation."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.models.pde.unsteady.schemes import SCHEMES
from retrodict.models.realvalues import reject_complex
from retrodict.numerics.arrays import (
    Floats,
    Ints,
    validate_finite,
    validate_integer,
    validate_positive_number,
)
from retrodict.numerics.linear import Operator

DEFAULT_STEPS = 100
MAX_STEP_COUNT = 10**6
MAX_STEP_RATIO = 2.4  # of consecutive steps, beyond which BDF2 is not zero-stable
TIME_TOLERANCE = 1e-9  # as a fraction of a step or of the span


class Time:
    """The time grid from `start` to `end`.

    steps: their number, or the increasing times at which they end. By default 100, which an
        inversion refines until they do not bias it.
    first: the length of the first step; later ones double at intervals. By default all are equal.
    breaks: times at which a source or a boundary value jumps. The scheme restarts at each.
    """

    scheme = SCHEMES[1]
    convergence_order = 2
    _max_step_ratio = MAX_STEP_RATIO  # beyond which a step is backward Euler

    def __init__(
        self,
        end: float,
        steps: Any = None,
        *,
        start: float = 0.0,
        first: float | None = None,
        breaks: Sequence[float] = (),
    ) -> None:
        self.start, self.end = (
            _validate_time(v, name) for v, name in [(start, "start"), (end, "end")]
        )
        if not self.start < self.end:
            raise InputError(
                f"The time's end, {self.end:g}, must be after its start, {self.start:g}."
            )
        break_times = (
            np.unique(validate_finite(breaks, "breaks")) if np.size(breaks) else np.empty(0)
        )
        edges = np.r_[
            self.start, break_times[(self.start < break_times) & (break_times < self.end)], self.end
        ]
        self.edges, self.is_default = edges, steps is None
        reject_complex(steps, "steps")
        steps = max(DEFAULT_STEPS, len(edges) - 1) if steps is None else steps
        if np.ndim(steps):
            if first is not None:
                raise InputError("Give first= with a number of steps, and not with their times.")
            nodes = _validate_nodes(validate_finite(steps, "steps").ravel(), edges)
        else:
            count = validate_integer(steps, "steps", len(edges) - 1, MAX_STEP_COUNT)
            nodes = _build_nodes(
                edges, count, first if first is None else validate_positive_number(first, "first")
            )
        self._set_nodes(nodes)

    def _set_nodes(self, nodes: Floats) -> None:
        """Set `nodes`, and the weights and evaluation times that follow from them."""
        self.nodes = nodes
        # Equal steps must have equal weights to the last digit, to share a factorisation.
        mantissas, exponents = np.frexp(np.diff(self.nodes))
        sizes = np.ldexp(mantissas.round(10), exponents)
        edge_mask = np.isin(self.nodes, self.edges)
        step_ratios = sizes / np.r_[np.inf, sizes[:-1]]
        step_ratios[edge_mask[:-1] | (step_ratios > self._max_step_ratio)] = 0  # a restart
        self.step_weights = self._build_step_weights(sizes, step_ratios)
        # The `t` that pointwise functions receive, which at a break is just before the node.
        self.evaluation_times: Floats = (
            self.nodes - TIME_TOLERANCE * edge_mask * np.r_[sizes[0], sizes]
        )
        self.evaluation_times = np.where(
            edge_mask,
            np.minimum(self.evaluation_times, np.nextafter(self.nodes, -np.inf)),
            self.evaluation_times,
        )
        self._quadratic_mask = np.r_[False, False, (step_ratios[1:] > 0) & ~edge_mask[:-2]]
        self.padded_length = len(self.nodes)  # of compiled arrays with an entry for each node

    def _build_step_weights(self, sizes: Floats, step_ratios: Floats) -> Floats:
        """Return the `weights` of `scheme` at each node. A ratio of 0 gives backward Euler."""
        rows = [
            (1 + 2 * step_ratios) / (1 + step_ratios),
            -1 - step_ratios,
            step_ratios**2 / (1 + step_ratios),
        ]
        return np.vstack([np.zeros(3), (rows / sizes).T])

    def compute_weights(self, size: float, previous_size: float) -> Floats:
        """Return the weights of a step of `size`. An infinite `previous_size` is a restart."""
        ratio = size / previous_size
        ratio *= ratio <= self._max_step_ratio
        return self._build_step_weights(np.array([size]), np.array([ratio]))[1]

    def __repr__(self) -> str:
        return f"<Time: {self.step_count:,} steps from {self.start:g} to {self.end:g}>"

    @property
    def step_count(self) -> int:
        return len(self.nodes) - 1

    def split_steps(self, counts: Ints) -> "Time":
        """Return the grid with step n split into `counts[n]` equal steps.

        Further steps are bisected until none grows too fast for the second-order formula.
        """
        nodes = _split_intervals(self.nodes, counts)
        while True:
            sizes = np.diff(nodes)
            too_long_mask = (sizes > MAX_STEP_RATIO * np.r_[np.inf, sizes[:-1]]) & ~np.isin(
                nodes[:-1], self.edges
            )
            if not too_long_mask.any():
                break
            nodes = _split_intervals(nodes, 1 + too_long_mask)
        return self.with_nodes(nodes)

    def with_nodes(self, nodes: Floats) -> "Time":
        """Return the grid with the same span and breaks, and these `nodes`."""
        refined = type(self)(self.end, nodes, start=self.start, breaks=self.edges.tolist())
        refined.is_default = self.is_default
        # Successive refinements then share their compiled functions.
        refined.padded_length = 4 ** ((len(nodes).bit_length() + 1) // 2)
        return refined

    def refine_uniformly(self, factor: int, end: float) -> "Time":
        """Return the grid with each step that starts before `end` split into `factor` steps."""
        return self.split_steps(np.where(self.nodes[:-1] < end, factor, 1))

    def build_interpolation(self, times: Floats, name: str = "times") -> Operator:
        """Return the matrix that interpolates values at the nodes to `times`.

        It is quadratic, but linear just after a break. `name` identifies `times` in errors.
        """
        tolerance = TIME_TOLERANCE * (self.end - self.start)
        for i in np.flatnonzero((times < self.start - tolerance) | (times > self.end + tolerance))[
            :1
        ]:
            raise InputError(
                f"{name} has {times[i]:g}, outside the span from {self.start:g} to {self.end:g}. "
                "Lengthen the span, or check that both are in the same unit."
            )
        upper_nodes = np.clip(
            np.searchsorted(self.nodes, times - tolerance / len(self.nodes)), 1, len(self.nodes) - 1
        )
        index = np.maximum(upper_nodes - np.arange(3)[:, None], 0)
        c, b, a = self.nodes[index]
        fraction = (times - b) / (c - b)
        quadratic_term = np.where(
            self._quadratic_mask[upper_nodes], (times - b) * (times - c) / (c - a), 0
        )
        previous_size = np.where(self._quadratic_mask[upper_nodes], b - a, 1)
        weights = [
            fraction + quadratic_term / (c - b),
            1 - fraction - quadratic_term / (c - b) - quadratic_term / previous_size,
            quadratic_term / previous_size,
        ]
        rows = np.tile(np.arange(len(times)), 3)
        matrix = sp.csr_array(
            (np.ravel(weights), (rows, index.ravel())), (len(times), len(self.nodes))
        )
        matrix.eliminate_zeros()
        return matrix


class BackwardEulerTime(Time):
    """A grid on which every step is backward Euler, and interpolation is linear."""

    convergence_order, _max_step_ratio = 1, 0.0

    @classmethod
    def from_grid(cls, grid: Time) -> Time:
        """Return the grid with the nodes and breaks of `grid`, which is itself if it is one."""
        if isinstance(grid, cls):
            return grid
        converted = cls(grid.end, grid.nodes, start=grid.start, breaks=grid.edges.tolist())
        converted.is_default = grid.is_default
        return converted


def _split_intervals(nodes: Floats, counts: Ints) -> Floats:
    """Return `nodes` with interval i split into `counts[i]` equal intervals."""
    indices = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
    return np.r_[nodes[indices] + offsets * (np.diff(nodes) / counts)[indices], nodes[-1]]


def _validate_time(value: Any, name: str) -> float:
    """Return `value` as a float, or raise `InputError` about the argument `name`."""
    if (array := validate_finite(value, f"The time's {name}")).ndim:
        raise InputError(f"The time's {name} must be one number. Give the steps' times as steps=.")
    return float(array)


def _validate_nodes(times: Floats, edges: Floats) -> Floats:
    """Return the union of the user's step `times` and `edges`, without near duplicates."""
    if (np.diff(times) <= 0).any() or len(times) > MAX_STEP_COUNT:
        raise InputError(f"The times in steps= must increase, and be at most {MAX_STEP_COUNT:,}.")
    tolerance = TIME_TOLERANCE * np.ptp(edges)
    if times[0] < edges[0] - tolerance or times[-1] > edges[-1] + tolerance:
        raise InputError(f"The times in steps= must lie from {edges[0]:g} to {edges[-1]:g}.")
    nearest = np.searchsorted((edges[1:] + edges[:-1]) / 2, times)
    return np.union1d(times[np.abs(times - edges[nearest]) > tolerance], edges)


def _build_nodes(edges: Floats, count: int, first: float | None) -> Floats:
    """Return the nodes of `count` steps through `edges`, equal or doubling from `first`."""
    spans = np.diff(edges)
    span_weights = spans if first is None else np.log1p(spans / first)
    ends = np.round(np.cumsum(span_weights) / span_weights.sum() * (count - len(spans))).astype(int)
    node_blocks = [edges[:1]]
    for (low, high), span_step_count in zip(
        pairwise(edges), 1 + np.diff(ends, prepend=0), strict=True
    ):
        sizes = (
            np.ones(span_step_count)
            if first is None
            else _compute_doubling_sizes(span_step_count, (high - low) / first)
        )
        node_blocks += [low + (high - low) * np.cumsum(sizes)[:-1] / sizes.sum(), np.array([high])]
    return np.concatenate(node_blocks)


def _compute_doubling_sizes(count: int, total: float) -> Floats:
    """Return `count` powers of two from 1, in runs of similar length, that sum to about `total`."""

    def compute_sizes(rate: float) -> Floats:
        """Return relative step sizes that double `rate` times in each step."""
        return 2.0 ** np.floor(np.minimum(rate * np.arange(count), 900))

    if compute_sizes(1).sum() < total:
        raise InputError(
            f"{count} steps cannot grow from first= to cover their span. Give more, or a longer "
            f"first."
        )
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if compute_sizes(middle).sum() < total else (low, middle)
    return compute_sizes(high)
