"""Correlation functions of the distance, in units of a field's length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy
from scipy.special import gammaln, kve

from retrodict.errors import InputError, require_choice
from retrodict.numerics.arrays import Floats, validate_finite, validate_positive_number

SMOOTHNESS_BY_NAME = {"exponential": 0.5, "gaussian": np.inf}
MAX_SMOOTHNESS = 50  # above it, a Matérn kernel is the Gaussian one
JITTER = 1e-9  # added to the diagonal, since a smooth kernel's matrix is numerically singular
ZERO_DISTANCE = 1e-7  # below it, two points coincide and share the nugget
TABLE_LOG_RANGE, TABLE_SIZE = (-30.0, 6.0), 2**14  # of the distances of a tabulated kernel

Kernel = Callable[[Floats], Floats]  # from distances, in units of the length, to correlations


def compute_matern_correlation(distance: Floats, nu: float) -> Floats:
    """Return the Matérn correlation at `distance`, in units of the length √(8ν)/κ."""
    if nu == 0.5:
        return np.exp(-2 * distance)
    if nu > MAX_SMOOTHNESS:
        return np.exp(-2 * distance**2)
    r = np.sqrt(8 * nu) * distance
    with np.errstate(all="ignore"):  # the Bessel function overflows where the result is 1
        log_correlation = (
            (1 - nu) * np.log(2) - gammaln(nu) + nu * np.log(r) - r + np.log(kve(nu, r))
        )
    return np.exp(np.fmin(log_correlation, 0))


def compute_spherical_correlation(distance: Floats) -> Floats:
    """Return the spherical correlation at `distance`, in units of its range."""
    clipped = np.minimum(distance, 1)
    return 1 + clipped * (0.5 * clipped * clipped - 1.5)


@dataclass(frozen=True)
class _NuggetKernel:
    """`kernel`, with the fraction `nugget` of the variance uncorrelated between points."""

    kernel: Kernel
    nugget: float

    def __call__(self, distance: Floats) -> Floats:
        return (1 - self.nugget) * self.kernel(distance) + self.nugget * (distance < ZERO_DISTANCE)


class _TabulatedKernel:
    """A cubic spline of `kernel` in the logarithm of the distance, accurate to about 1e-12."""

    def __init__(self, kernel: Kernel) -> None:
        knots = np.arange(TABLE_SIZE + 1)
        values = kernel(np.exp(np.linspace(*TABLE_LOG_RANGE, len(knots))))
        self._coefficients = scipy.interpolate.CubicSpline(knots, values).c

    def __call__(self, distance: Floats) -> Floats:
        low, high = TABLE_LOG_RANGE
        positions = (np.log(np.maximum(distance, np.exp(low))) - low) * (TABLE_SIZE / (high - low))
        positions = np.clip(positions, 0, TABLE_SIZE - 1, out=positions)
        intervals = positions.astype(np.intp)
        positions -= intervals
        values = self._coefficients[0].take(intervals)
        for coefficients in self._coefficients[1:]:
            values *= positions
            values += coefficients.take(intervals)
        return values


@dataclass(frozen=True, eq=False)
class Variogram:
    """The validated arguments `kernel` and `nugget` of the prior `owner`."""

    owner: str
    function: Kernel  # without the nugget
    smoothness: float | None  # Matérn's ν, if the kernel is of that family
    nugget: float

    @classmethod
    def from_arguments(cls, owner: str, kernel: Any, nugget: Any) -> "Variogram":
        """Return the variogram of a name, a Matérn smoothness or a function, with `nugget`."""
        nugget = validate_finite(nugget, f"{owner}'s nugget")
        if nugget.ndim or not 0 <= nugget < 1:
            raise InputError(
                f"{owner}'s nugget is {nugget}, but must be one fraction of the variance: at "
                "least 0 and below 1."
            )
        if isinstance(kernel, str):
            require_choice("kernel", kernel.lower(), [*SMOOTHNESS_BY_NAME, "spherical"])
            kernel = SMOOTHNESS_BY_NAME.get(kernel.lower(), compute_spherical_correlation)
        elif not callable(kernel):
            kernel = validate_positive_number(kernel, f"{owner}'s kernel")
        if callable(kernel):
            return cls(owner, kernel, None, float(nugget))
        return cls(owner, partial(compute_matern_correlation, nu=kernel), kernel, float(nugget))

    def _add_nugget(self, kernel: Kernel) -> Kernel:
        """Return `kernel` with this variogram's nugget."""
        return _NuggetKernel(kernel, self.nugget) if self.nugget else kernel

    @property
    def kernel(self) -> Kernel:
        """The correlation function."""
        return self._add_nugget(self.function)

    @cached_property
    def fast_kernel(self) -> Kernel:
        """`kernel`, from a table if it needs a Bessel function."""
        nu = self.smoothness
        needs_table = nu is not None and nu != 0.5 and nu <= MAX_SMOOTHNESS
        return self._add_nugget(_TabulatedKernel(self.function)) if needs_table else self.kernel

    def compute_correlations(self, points: Floats, is_fast: bool = False) -> Floats:
        """Return the validated correlations of the rows of `points`, in units of the length.

        `is_fast` selects `fast_kernel`.
        """
        distances = scipy.spatial.distance.cdist(points, points)
        if self.smoothness is not None:
            return (self.fast_kernel if is_fast else self.kernel)(distances)
        name = f"{self.owner}'s kernel"
        values = np.array(validate_finite(self.kernel(distances), f"What {name} returns"))
        if values.shape != distances.shape or not np.allclose(values.diagonal(), 1):
            raise InputError(
                f"{name} must return a correlation for each distance in an array, and 1 at "
                "distance 0."
            )
        if not np.allclose(values, values.T):
            raise InputError(f"{name} gives a matrix that is not symmetric.")
        return values
