"""Monotone cubic splines from a standard normal z to the quantiles of other distributions.

A link function maps the support to the real line. There a quantile grows at most like z² for
power-law tails, so a few hundred knots give about eight digits in both tails.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Flags, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.numerics.hermite import limit_slopes
from retrodict.numerics.truncated_normal import compute_log_density

_POSITIVE_KNOTS = np.r_[np.arange(0.5, 9, 0.5), 9:14, 14:37:2]
INITIAL_KNOTS = np.r_[-_POSITIVE_KNOTS[::-1], 0, _POSITIVE_KNOTS]
FINAL_KNOT = 128.0  # the spline is linear beyond it
# Errors in z: of the spline for |z| below 8.5 and above, and of a usable quantile.
TOLERANCE, TAIL_TOLERANCE, MAX_QUANTILE_ERROR = 1e-7, 1e-5, 1e-4
MIN_RESOLVED_Z = 4.0  # up to it, the distribution's quantiles must be usable
MAX_BISECTIONS, MAX_KNOTS, MAX_TABLE_ELEMENTS = 20, 4000, 2**22
MAX_EXPONENT = 690.0
NEWTON_STEPS = 6
MAX_COMPARISONS = 2**14  # up to this, comparing z with every knot is faster than a compiled search


class DistributionFunctions(NamedTuple):
    """Several distributions, whose functions map (rows, 1) or (rows, count) to (rows, count)."""

    quantile: Callable[[Floats], Floats]
    upper_quantile: Callable[[Floats], Floats]  # at the probability above it
    cdf: Callable[[Floats], Floats]
    survival: Callable[[Floats], Floats]
    log_density: Callable[[Floats], Floats]
    low: Floats  # (count,): the support
    high: Floats


@dataclass(frozen=True, eq=False)
class Link:
    """An increasing map y(x) from the support to the real line. The arrays broadcast against x.

    It is log(x − low) − log(high − x), without the term of an absent bound. With neither bound it
    is asinh((x − centre) / scale).
    """

    low: Floats
    high: Floats
    centre: Floats
    scale: Floats

    @cached_property
    def _cases(self) -> tuple[Ints, list[int], list[Floats]]:
        """Each entry's index among the four cases, the indices that occur, and finite bounds."""
        index = np.isfinite(self.low) + 2 * np.isfinite(self.high)
        bounds = [np.where(np.isfinite(bound), bound, 0) for bound in (self.low, self.high)]
        return index, np.unique(index).tolist(), bounds

    def _select_case(self, xp: Array, *cases: Callable[[Floats, Floats], Array]) -> Array:
        """Return by entry the function of the bounds for: neither, low, high, and both."""
        index, (first, *others), bounds = self._cases
        values = cases[first](*bounds)
        for case in others:
            values = xp.where(index == case, cases[case](*bounds), values)
        return values

    @np.errstate(divide="ignore", invalid="ignore")
    def apply_link(self, x: Array) -> Array:
        """Return y for `x`; NaN outside the support."""
        xp = get_backend(x).xp
        return self._select_case(
            xp,
            lambda low, high: xp.arcsinh((x - self.centre) / self.scale),
            lambda low, high: xp.log(x - low),
            lambda low, high: -xp.log(high - x),
            lambda low, high: xp.log(x - low) - xp.log(high - x),
        )

    def invert_link(self, y: Array) -> Array:
        """Return x for `y`, which is finite however large `y` is."""
        xp, special, _ = get_backend(y)
        y = xp.clip(y, -MAX_EXPONENT, MAX_EXPONENT)
        return self._select_case(
            xp,
            lambda low, high: self.centre + self.scale * xp.sinh(y),
            lambda low, high: low + xp.exp(y),
            lambda low, high: high - xp.exp(-y),
            lambda low, high: xp.where(
                y < 0,
                low + (high - low) * special.expit(y),
                high - (high - low) * special.expit(-y),
            ),
        )

    def compute_log_derivative(self, y: Array) -> Array:
        """Return log dx/dy."""
        xp = get_backend(y).xp
        return self._select_case(
            xp,
            lambda low, high: np.log(self.scale / 2) + xp.logaddexp(y, -y),
            lambda low, high: y,
            lambda low, high: -y,
            lambda low, high: xp.log(high - low) - 2 * xp.logaddexp(y / 2, -y / 2),
        )


class _Nodes(NamedTuple):
    """The link's values at some z. Other than `z`, the arrays have shape (nodes, count)."""

    z: Floats
    y: Floats
    slopes: Floats  # dy/dz
    errors: Floats  # in z, from the distribution's own functions; infinite if they fail

    def merge_nodes(self, other: "_Nodes") -> "_Nodes":
        """Return the nodes of both, in the order of z."""
        order = np.argsort(np.r_[self.z, other.z])
        return _Nodes(*(np.concatenate(pair)[order] for pair in zip(self, other, strict=True)))


def _evaluate_nodes(functions: DistributionFunctions, link: Link, z: Floats) -> _Nodes:
    """Return the nodes at `z`, each from the tail in which its probability is precise."""
    x, errors = np.full((2, len(z), len(link.low)), np.nan)
    tails = [(functions.quantile, functions.cdf), (functions.upper_quantile, functions.survival)]
    for tail_mask, (quantile, probability) in zip((z <= 0, z > 0), tails, strict=True):
        # A distribution may raise in a far tail, which must not affect the other nodes.
        for start, stop in pairwise([0, 5, 7, 9, np.inf]):
            mask = tail_mask & (np.abs(z) >= start) & (np.abs(z) < stop)
            tail_z = -np.abs(z[mask, None])
            try:
                if mask.any():
                    x[mask] = quantile(ndtr(tail_z))
                    errors[mask] = np.abs(ndtri(probability(x[mask])) - tail_z)
            except (ArithmeticError, ValueError, RuntimeError):
                break
    y, is_inside = link.apply_link(x), (x > link.low) & (x < link.high)
    log_density = functions.log_density(np.where(is_inside, x, link.centre))
    slopes = np.exp(compute_log_density(z[:, None]) - log_density - link.compute_log_derivative(y))
    is_central = np.abs(z[:, None]) <= MIN_RESOLVED_Z  # where a density may be 0 or infinite
    is_usable = is_inside & np.isfinite(y + errors) & (is_central | np.isfinite(np.log(slopes)))
    return _Nodes(z, y, slopes, np.where(is_usable, errors, np.inf))


def _find_usable(nodes: _Nodes) -> Flags:
    """Return which `nodes` are accurate, and connected to the median by accurate nodes."""
    usable_mask, middle = nodes.errors < MAX_QUANTILE_ERROR, np.searchsorted(nodes.z, 0)
    for half in (usable_mask[middle:], usable_mask[middle::-1]):
        half[:] = np.logical_and.accumulate(half)
    return usable_mask


def _refine_nodes(functions: DistributionFunctions, link: Link) -> _Nodes:
    """Return nodes whose intervals are bisected until the spline predicts their midpoints."""
    nodes = _evaluate_nodes(functions, link, INITIAL_KNOTS)
    max_knots = min(MAX_KNOTS, MAX_TABLE_ELEMENTS // len(link.low))
    starts = INITIAL_KNOTS[:-1]
    for _ in range(MAX_BISECTIONS):
        usable_mask, left = _find_usable(nodes), np.searchsorted(nodes.z, starts)
        left = left[(usable_mask[left] & usable_mask[left + 1]).any(axis=1)]
        if not left.size or len(nodes.z) + left.size > max_knots:
            break
        z, y, right = nodes.z, np.where(usable_mask, nodes.y, np.nan), left + 1
        slopes, widths = limit_slopes(z, y, nodes.slopes), (z[right] - z[left])[:, None]
        middle = _evaluate_nodes(functions, link, (z[left] + z[right]) / 2)
        predicted = (y[left] + y[right]) / 2 + widths * (slopes[left] - slopes[right]) / 8
        tolerance = np.where(np.abs(middle.z[:, None]) < 8.5, TOLERANCE, TAIL_TOLERANCE)
        tolerance = tolerance + 4 * (nodes.errors[left] + nodes.errors[right] + middle.errors)
        errors = np.abs(predicted - middle.y) * widths / (y[right] - y[left])
        inaccurate_mask = (errors > tolerance).any(axis=1)
        starts = np.r_[z[left[inaccurate_mask]], middle.z[inaccurate_mask]]
        nodes = nodes.merge_nodes(middle)
    return nodes


def _extrapolate_upper_tail(z: Floats, y: Floats, slopes: Floats, usable_mask: Flags) -> None:
    """Overwrite `y` and `slopes` beyond the last usable node, with a convex parabola."""
    last, columns = len(z) - 1 - usable_mask[::-1].argmax(axis=0), np.arange(y.shape[1])
    previous = np.searchsorted(z, z[last] - 0.5, side="right") - 1
    slope, distance = slopes[last, columns], z[:, None] - z[last]
    curvature = np.fmax((slope - slopes[previous, columns]) / (z[last] - z[previous]), 0)
    curvature *= usable_mask[previous, columns]
    parabola = y[last, columns] + distance * (slope + curvature * distance / 2)
    np.copyto(y, parabola, where=distance > 0)
    np.copyto(slopes, slope + curvature * distance, where=distance > 0)


@dataclass(frozen=True, eq=False)
class QuantileTable:
    """The quantile functions of the entries of a vector. Methods take (..., size), and trace."""

    knots: Floats  # (intervals + 1,) in z
    coefficients: Floats  # (intervals, count, 4): of y, in ascending powers of z − knot
    columns: Ints  # (size,) or (1,): the distribution of each entry
    link: Link  # of each entry

    @classmethod
    def from_functions(cls, functions: DistributionFunctions, columns: Ints) -> Self:
        """Return the table for entries that have the distributions `columns` of `functions`.

        Raises `InputError` if the functions are too inaccurate.
        """
        lower, median, upper = functions.quantile(np.array([[0.25], [0.5], [0.75]]))
        link = Link(functions.low, functions.high, median, upper - lower)
        nodes = _refine_nodes(functions, link)
        usable_mask = _find_usable(nodes)
        _require_resolved(nodes, usable_mask, link)
        z = np.r_[-FINAL_KNOT, nodes.z, FINAL_KNOT]
        padding = [(1, 1), (0, 0)]
        usable_mask = np.pad(usable_mask, padding)
        y, slopes = np.pad(nodes.y, padding), np.pad(nodes.slopes, padding)
        y[~usable_mask] = np.nan
        slopes = limit_slopes(z, y, slopes)
        for _ in range(2):  # each tail in turn, by reflection
            _extrapolate_upper_tail(z, y, slopes, usable_mask)
            z, y, slopes, usable_mask = -z[::-1], -y[::-1], slopes[::-1], usable_mask[::-1]
        widths = np.diff(z)[:, None]
        secants, left, right = np.diff(y, axis=0) / widths, slopes[:-1], slopes[1:]
        quadratic = (3 * secants - 2 * left - right) / widths
        cubic = (left + right - 2 * secants) / widths**2
        coefficients = np.stack([y[:-1], left, quadratic, cubic], axis=-1)
        return cls(z, coefficients, np.arange(len(median)), link).select_entries(columns)

    def select_entries(self, entries: Ints) -> Self:
        """Return the table of the vector that has these `entries` of the present one."""
        link = Link(*(array[entries] for array in astuple(self.link)))
        return replace(self, columns=self.columns[entries], link=link)

    def _evaluate_cubic(self, interval: Array, offset: Array) -> tuple[Array, Array]:
        """Return y and dy/dz at `offset` from the start of each `interval`."""
        rows = get_backend(offset).xp.asarray(self.coefficients)[interval, self.columns]
        a, b, c, d = (rows[..., power] for power in range(4))
        return a + offset * (b + offset * (c + offset * d)), b + offset * (2 * c + 3 * offset * d)

    def _evaluate_spline(self, z: Array) -> tuple[Array, Array]:
        """Return y and dy/dz at `z`."""
        xp = get_backend(z).xp
        clipped = xp.clip(z, -FINAL_KNOT, FINAL_KNOT)
        is_small = z.size * len(self.knots) <= MAX_COMPARISONS
        options = {} if xp is np else {"method": "compare_all" if is_small else "scan"}
        interval = xp.searchsorted(self.knots[1:-1], clipped, **options)
        y, slope = self._evaluate_cubic(interval, clipped - xp.asarray(self.knots)[interval])
        return y + slope * (z - clipped), slope

    def transform_latent(self, z: Array) -> Array:
        """Return the quantiles x at the cumulative probabilities of the standard normal `z`."""
        return self.link.invert_link(self._evaluate_spline(z)[0])

    def compute_log_derivative(self, z: Array) -> Array:
        """Return log dx/dz."""
        y, slope = self._evaluate_spline(z)
        return get_backend(z).xp.log(slope) + self.link.compute_log_derivative(y)

    def invert_transform(self, x: Array) -> Array:
        """Return z for `x`; infinite at a bound, and NaN beyond it."""
        xp, y, count = get_backend(x).xp, self.link.apply_link(x), len(self.coefficients)
        starts, interval = xp.asarray(self.coefficients[..., 0]), xp.zeros(y.shape, int)
        for power in reversed(range(count.bit_length())):
            candidate = xp.minimum(interval + 2**power, count - 1)
            interval = xp.where(starts[candidate, self.columns] <= y, candidate, interval)
        width = xp.asarray(np.diff(self.knots))[interval]
        offset = width / 2
        for _ in range(NEWTON_STEPS):
            value, slope = self._evaluate_cubic(interval, offset)
            offset = xp.clip(offset + (y - value) / slope, 0, width)
        return xp.where(xp.isfinite(y), xp.asarray(self.knots)[interval] + offset, y)


def _require_resolved(nodes: _Nodes, usable_mask: Flags, link: Link) -> None:
    """Raise `InputError` if the usable `nodes` leave out mass, other than next to a bound."""
    for sign, bound in [(-1, link.low), (1, link.high)]:
        rows = np.flatnonzero(sign * nodes.z >= 0)[::sign]
        last = rows[np.maximum(usable_mask[rows].sum(axis=0) - 1, 0)]
        x = link.invert_link(nodes.y[last, np.arange(len(bound))])
        # The quantiles of a density that is infinite at a bound soon round to that bound.
        is_at_bound = (np.abs(x - bound) < 1e-4 * link.scale) & (nodes.z[last] != 0)
        if (invalid_mask := (np.abs(nodes.z[last]) < MIN_RESOLVED_Z) & ~is_at_bound).any():
            probability = ndtr(nodes.z[last][invalid_mask][0])
            raise InputError(
                f"its quantiles do not invert its distribution function beyond the probability "
                f"{probability:.3g}"
            )
