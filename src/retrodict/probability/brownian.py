"""The prior for a Brownian path: a cumulative sum of independent increments."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, validate_finite, validate_positive_number
from retrodict.probability.fields import Field, Transform
from retrodict.probability.roots import DifferentiableRoot, Root, RootFamily
from retrodict.probability.sites import FieldDiscretisation, describe_grid


@dataclass(frozen=True, eq=False)
class _BrownianRoot(DifferentiableRoot):
    """S z is the cumulative sum of `increment_sds` × z."""

    increment_sds: Floats  # (size, 1)

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.increment_sds).sum())

    def apply_matrix(self, columns: Floats) -> Floats:
        return np.cumsum(self.increment_sds * columns, axis=0)

    def apply_transpose(self, columns: Floats) -> Floats:
        return self.increment_sds * np.cumsum(columns[::-1], axis=0)[::-1]

    def solve_matrix(self, columns: Floats) -> Floats:
        return np.diff(columns, axis=0, prepend=0) / self.increment_sds

    def solve_transpose(self, columns: Floats) -> Floats:
        return -np.diff(columns / self.increment_sds, axis=0, append=0)

    def apply_derivatives(self, columns: Floats, product: Floats) -> Floats:
        return -product[None] / 2


class _BrownianFamily(RootFamily):
    """The roots of a path with these `intervals` between its times, shape (size,)."""

    def __init__(self, intervals: Floats) -> None:
        self._intervals = intervals

    @property
    def factor_elements(self) -> int:
        return len(self._intervals)

    @property
    def max_spectral_slope(self) -> float:
        return 1.0

    def _build_root(self, lengths: Floats) -> _BrownianRoot:
        return _BrownianRoot(np.sqrt(self._intervals / lengths)[:, None])


class Brownian(Field):
    """A Brownian path at `times`. It equals `mean` at the time `start`, which precedes them all.

    Over any interval of this `length`, it changes with the standard deviation `sd`. All of this
    describes the path before `log`, `bounds` or `transform`, which are as for `Matern`. `sd`,
    `length` and `mean` may be the names of parameters.
    """

    _start: Floats
    _intervals: Floats

    def __init__(
        self,
        times: Any,
        *,
        sd: Any = 1.0,
        length: float | str = 1.0,
        mean: Any = 0.0,
        log: bool = False,
        start: float = 0.0,
        bounds: Any = None,
        transform: Transform | None = None,
    ) -> None:
        given_times, times = times, validate_finite(times, "Brownian's times")
        origin = validate_finite(start, "Brownian's start")
        if times.ndim != 1 or origin.ndim:
            raise InputError("Brownian's times must be a vector, and its start one number.")
        intervals = np.diff(times, prepend=origin)
        for i in np.flatnonzero(intervals <= 0)[:1]:
            raise InputError(
                f"Brownian's times must rise, but times[{i}] is {times[i]:g}, which is not after "
                + (
                    f"{times[i - 1]:g}."
                    if i
                    else f"start={origin:g}. The path is known at its start: leave that time out."
                )
            )
        sites = FieldDiscretisation(
            times[None], times.shape, axes=describe_grid([given_times], ["time"])
        )
        self._set_attributes(sites=sites, _start=origin, _intervals=intervals)
        self._set_moments(mean, sd)
        self._set_link(log, bounds, transform)
        if not isinstance(length, str):
            length = validate_positive_number(length, "Brownian's length")
        self._set_length(length)

    @property
    def volumes(self) -> Floats:
        return self._intervals

    def _build_root(self, lengths: Floats) -> tuple[Root, Floats]:
        root = _BrownianFamily(self._intervals)._build_root(lengths)
        return root, np.r_[lengths, self._start]

    def _build_family(self) -> tuple[RootFamily, Floats]:
        return _BrownianFamily(self._intervals), self._start
