"""The link for a field's `transform=`: a user's pointwise function, which may have jumps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.host_derivatives import call_on_host, trace_with_tangent
from retrodict.probability.links import Link

COARSE_LEVEL_COUNT, MAX_SUBDIVISIONS = 33, 32  # of the table of the function's values
MAX_TABLE_ELEMENTS = 2**22
# An interval has a jump if this fraction of its change remains after these bisections.
JUMP_BISECTIONS, MIN_JUMP_FRACTION = 12, 0.05
INVERSE_BISECTIONS = 50
MAX_STEP_JUMPS = 16  # of a function that is tabulated as piecewise constant
DIFFERENCE_STEP = 3e-6  # relative to the spread of g
ROUND_OFF = 1e-9  # relative to the function's values
PLAUSIBLE_SDS, TABULATED_SDS = 6.0, 9.0  # the range of g, to each side of its mean
# The range of |g| that is tabulated if its mean or its sd is unknown.
MIN_UNKNOWN_SCALE, MAX_UNKNOWN_SCALE = 1e-3, 1e3


class _Jumps(NamedTuple):
    """The discontinuities of a function. Each field has the shape (count, 1) or (count, size)."""

    locations: Floats  # in g
    sizes: Floats  # zero at a value that has no jump in this row
    half_widths: Floats  # of the interval that contains each


class TransformLink(Link):
    """x = function(g), for a field of `shape`. `function` receives arrays (..., *shape).

    `moments` are the mean and the sd of g, or None if either is unknown. They select the range
    in which the function is examined. `kind` is the prior's name, for error messages.
    """

    def __init__(
        self,
        kind: str,
        function: Callable[[Any], Any],
        shape: tuple[int, ...],
        moments: tuple[Floats, Floats] | None,
    ) -> None:
        if not callable(function):
            raise InputError(f"{kind}'s transform must be a function, not {function!r:.80}.")
        self._name, self._function, self._shape = f"{kind}'s transform", function, shape
        mean, sd = moments or (np.zeros(1), np.ones(1))
        self._centre = float(mean.min() + mean.max()) / 2
        self._spread = float(sd.max() + np.ptp(mean) / (2 * PLAUSIBLE_SDS))
        self._has_moments = moments is not None
        self._is_traceable = self._validate_function()
        self._levels = self._select_levels(COARSE_LEVEL_COUNT)
        self._level_values = self._tabulate_function(self._levels)
        subdivisions = np.clip(MAX_TABLE_ELEMENTS // self._level_values.size, 1, MAX_SUBDIVISIONS)
        levels = self._select_levels((COARSE_LEVEL_COUNT - 1) * subdivisions + 1)
        values = self._tabulate_function(levels)
        self._jumps = self._find_jumps(levels, values)
        self._range = np.fmin.reduce(values), np.fmax.reduce(values)
        steps = np.diff(
            values[abs(levels[:, 0] - self._centre) < PLAUSIBLE_SDS * self._spread], axis=0
        )
        is_monotonic = bool(((steps > 0).all(axis=0) | (steps < 0).all(axis=0)).all())
        self._is_invertible = is_monotonic and self._has_moments and not self.has_jumps
        # Single precision hides the round-off that differs between machines.
        with np.errstate(over="ignore"):
            samples = np.r_[values.mean(axis=1), values[len(values) // 3]]
            self._fingerprint = np.r_[samples, self._jumps.locations.ravel()].astype(np.float32)

    @property
    def is_invertible(self) -> bool:
        return self._is_invertible

    @property
    def has_jumps(self) -> bool:
        return bool(len(self._jumps.sizes))

    @property
    def arguments(self) -> dict[str, Floats]:
        return {"transform": np.nan_to_num(self._fingerprint).astype(float)}

    @property
    def description(self) -> str:
        return f", transform={getattr(self._function, '__name__', 'function')}"

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0 if (self._range[0] > 0).all() else -np.inf, np.inf

    def _call_function(self, g: Floats) -> Any:
        """Return the function's own result for `g`, shape (..., size)."""
        with use_double_precision():  # the copy protects `g` from an in-place function
            return self._function(g.reshape(*g.shape[:-1], *self._shape).copy())

    def _evaluate_rows(self, g: Floats) -> Floats:
        """Return x for the NumPy array `g`, in its shape."""
        return np.array(self._call_function(g), float).reshape(g.shape)

    def _validate_function(self) -> bool:
        """Return whether the function uses JAX. Raises `InputError` unless it is pointwise."""
        rng = np.random.default_rng(0)
        g, other = self._centre + self._spread * rng.normal(size=(2, 3, np.prod(self._shape)))
        try:
            result = self._call_function(g)
        except Exception as error:
            raise InputError(
                f"{self._name} raised {type(error).__name__}: {str(error).rstrip('.')}. It gets an "
                f"array of shape (..., {', '.join(map(str, self._shape))}), so use numpy in place "
                "of math, and np.where in place of `if`."
            ) from error
        values = np.asarray(result)
        if values.shape != (3, *self._shape) or values.dtype.kind not in "biuf":
            raise InputError(
                f"{self._name} must return one real number for each value, but for an array of "
                f"shape {(3, *self._shape)} it returned {values.dtype} of shape {values.shape}."
            )
        x, retained_mask = self._evaluate_rows(g), rng.random(g.shape) < 0.5
        if self._has_moments and not np.isfinite(x).all():
            raise InputError(
                f"{self._name} returned {x[~np.isfinite(x)][0]} for {g[~np.isfinite(x)][0]:g}. It "
                "must be finite for every value of the Gaussian field."
            )
        changed = self._evaluate_rows(np.where(retained_mask, g, other))
        if not np.allclose(changed[retained_mask], x[retained_mask], ROUND_OFF, 0, equal_nan=True):
            raise InputError(
                f"{self._name} must be pointwise, but its result at one value depends on the "
                "others, or is random. Do such a computation in the model."
            )
        return type(result).__module__.startswith("jax")

    def _select_levels(self, count: int) -> Floats:
        """Return `count` rising values of g that cover its range, shape (count, 1)."""
        fractions = np.linspace(-1, 1, count)[:, None]
        if self._has_moments:
            return self._centre + TABULATED_SDS * self._spread * fractions
        return MIN_UNKNOWN_SCALE * np.sinh(
            np.arcsinh(MAX_UNKNOWN_SCALE / MIN_UNKNOWN_SCALE) * fractions
        )

    def _tabulate_function(self, levels: Floats) -> Floats:
        """Return x at `levels`, shape (count, 1 or size); one column if position has no effect."""
        size = int(np.prod(self._shape))
        blocks = []
        for block in np.array_split(levels, -(-len(levels) * size // MAX_TABLE_ELEMENTS)):
            values = self._evaluate_rows(np.broadcast_to(block, (len(block), size)))
            is_uniform = ((values == values[:, :1]) | np.isnan(values)).all()
            blocks.append(values[:, :1].copy() if is_uniform else values)
        width = max(block.shape[1] for block in blocks)
        return np.vstack([np.broadcast_to(block, (len(block), width)) for block in blocks])

    def _find_jumps(self, levels: Floats, values: Floats) -> _Jumps:
        """Return the jumps between `levels`, by bisection towards the larger change of `values`."""
        low, high, low_values, high_values = levels[:-1], levels[1:], values[:-1], values[1:]
        with np.errstate(all="ignore"):
            magnitudes = np.maximum(abs(low_values), abs(high_values))
            round_off = ROUND_OFF * (magnitudes + np.median(np.nan_to_num(magnitudes), axis=0))
            min_sizes = np.maximum(MIN_JUMP_FRACTION * abs(high_values - low_values), round_off)
            for _ in range(JUMP_BISECTIONS):
                active_mask = (abs(high_values - low_values) > min_sizes).any(axis=1)
                low, high, low_values, high_values, min_sizes = (
                    array[active_mask] for array in (low, high, low_values, high_values, min_sizes)
                )
                if not len(low):
                    break
                middle = (low + high) / 2
                middle_values = self._tabulate_function(middle)
                is_lower = abs(middle_values - low_values) > abs(high_values - middle_values)
                low, high = np.where(is_lower, low, middle), np.where(is_lower, middle, high)
                low_values = np.where(is_lower, low_values, middle_values)
                high_values = np.where(is_lower, middle_values, high_values)
            sizes = high_values - low_values
            sizes = np.where((abs(sizes) > min_sizes) & np.isfinite(sizes), sizes, 0.0)
        jumps = np.broadcast_arrays((low + high) / 2, sizes, (high - low) / 2)
        return _Jumps(*(array[sizes.any(axis=1)] for array in jumps))

    def __call__(self, g: Array) -> Array:
        if isinstance(g, np.ndarray):
            return self._evaluate_rows(g)
        if self._is_traceable:
            return self._function(g.reshape(*g.shape[:-1], *self._shape)).reshape(g.shape) + 0 * g
        return trace_with_tangent(
            lambda g: call_on_host(self._evaluate_rows, g, g.shape),
            lambda g, change: self.compute_derivative(g) * change,
            g,
        )

    def compute_derivative(self, g: Array) -> Array:
        """Return dx/dg at `g` by central differences, without the contribution of any jump."""
        step = DIFFERENCE_STEP * self._spread
        if not isinstance(g, np.ndarray):
            if self._is_traceable:
                return (self(g + step) - self(g - step)) / (2 * step)
            return call_on_host(self.compute_derivative, g, g.shape)
        derivative = (self(g + step) - self(g - step)) / (2 * step)
        for location, half_width in zip(
            self._jumps.locations, self._jumps.half_widths, strict=True
        ):
            derivative[abs(g - location) <= half_width + step] = 0
        return derivative

    def invert_values(self, x: Array) -> Array:
        """Return a typical g at which the function is nearest to `x`; NaN outside its range."""
        if not isinstance(x, np.ndarray):
            return call_on_host(self.invert_values, x, x.shape)
        levels, values = self._levels[:, 0], self._level_values
        # Among the intervals that contain x, prefer the one nearest to a quartile of g.
        offsets = abs(abs((levels[:-1] + levels[1:]) / 2 - self._centre) - 0.67 * self._spread)
        indices, min_gaps = np.zeros(x.shape, int), np.full(x.shape, np.inf)
        with np.errstate(all="ignore"):
            for index in np.argsort(offsets, kind="stable"):
                ends = values[index : index + 2]
                gaps = abs(x - np.clip(x, ends.min(axis=0), ends.max(axis=0)))
                indices[gaps < min_gaps], min_gaps = index, np.fmin(gaps, min_gaps)
            low, high = levels[indices], levels[indices + 1]
            low_sign = np.sign(self(low) - x)
            for _ in range(INVERSE_BISECTIONS):
                middle = (low + high) / 2
                is_above = np.sign(self(middle) - x) * low_sign > 0
                low, high = np.where(is_above, middle, low), np.where(is_above, high, middle)
            margin = 1e-6 * abs(x)
            is_inside = (x >= self._range[0] - margin) & (x <= self._range[1] + margin)
        return np.where(is_inside, high, np.nan)

    def tabulate_steps(self) -> tuple[Floats, Floats] | None:
        """Return the edges in g and the x of the intervals on which the function is constant.

        The shapes are (intervals + 1, size) and (intervals, size). A value with fewer intervals
        repeats its last edge, which is infinite. Returns None unless the function is piecewise
        constant, with few jumps.
        """
        (locations, sizes, half_widths), size = self._jumps, int(np.prod(self._shape))
        count = int((sizes != 0).sum(axis=0).max(initial=0))
        if not 0 < count <= MAX_STEP_JUMPS:
            return None
        order = np.argsort(sizes == 0, axis=0, kind="stable")[:count]
        low, high, sizes = (
            np.broadcast_to(np.take_along_axis(array, order, 0), (count, size))
            for array in (locations - half_widths, locations + half_widths, sizes)
        )
        below, above = self(low), self(high)
        for _ in range(INVERSE_BISECTIONS):
            middle = (low + high) / 2
            is_below = self(middle) == below
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        infinite = np.full((1, size), np.inf)
        edges = np.vstack([-infinite, np.where(sizes != 0, low, np.inf), infinite])
        values = np.vstack([below[:1], np.where(sizes != 0, above, below[:1])])
        levels = self._select_levels(4 * COARSE_LEVEL_COUNT)
        intervals = (levels[:, None] > edges[1:-1]).sum(axis=1)
        is_constant = (
            np.take_along_axis(values, intervals, 0) == self._tabulate_function(levels)
        ).all()
        return (edges, values) if is_constant else None

    def smooth_jumps(self, width: float) -> Link:
        return _SmoothedLink(self, self._jumps, width) if self.has_jumps else self


@dataclass(frozen=True, eq=False)
class _SmoothedLink(Link):
    """`sharp`, with each of its `jumps` replaced by a normal distribution function of `width`."""

    sharp: Link
    jumps: _Jumps
    width: float

    @property
    def is_invertible(self) -> bool:
        return False

    def __call__(self, g: Floats) -> Floats:
        # A jump's location is known only to within an interval, so move g out of that interval.
        for location, _, half_width in zip(*self.jumps, strict=True):
            g = np.where(abs(g - location) <= half_width, location - 1.01 * half_width, g)
        x = self.sharp(g)
        for location, size, _ in zip(*self.jumps, strict=True):
            x += size * (ndtr((g - location) / self.width) - (g > location))
        return x

    def invert_values(self, x: Array) -> Array:
        return self.sharp.invert_values(x)

    def compute_derivative(self, g: Floats) -> Floats:
        derivative = self.sharp.compute_derivative(g)
        for location, size, _ in zip(*self.jumps, strict=True):
            density = np.exp(-0.5 * ((g - location) / self.width) ** 2) / np.sqrt(2 * np.pi)
            derivative = derivative + size / self.width * density
        return derivative
