"""Links: the pointwise maps from a field's Gaussian values g to the parameter x."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.probability.distributions import LogUniform, Uniform

LOG_TEN = float(np.log(10))


class Link(ABC):
    """A pointwise map. Its methods take arrays (..., size), from NumPy or JAX."""

    is_identity: ClassVar[bool] = False
    is_affine: ClassVar[bool] = False  # whether g is x, or its logarithm

    @property
    def is_invertible(self) -> bool:
        return True

    @property
    def has_jumps(self) -> bool:
        return False

    @property
    def arguments(self) -> dict[str, Floats]:
        """The arrays that identify the link in a checkpoint."""
        return {}

    @property
    def description(self) -> str:
        """The argument that selected the link, after a comma, for a field's `repr`."""
        return ""

    @property
    def support(self) -> tuple[Any, Any]:
        """The lowest and the highest x."""
        return -np.inf, np.inf

    @abstractmethod
    def __call__(self, g: Array) -> Array:
        """Return x for `g`."""

    @abstractmethod
    def invert_values(self, x: Array) -> Array:
        """Return a g that maps to `x`; not finite outside the support."""

    @abstractmethod
    def compute_derivative(self, g: Array) -> Array:
        """Return dx/dg at `g`."""

    def compute_log_derivative(self, g: Array) -> Array:
        """Return log |dx/dg| at `g`; zero if the link is not invertible, so x has no density."""
        xp = get_backend(g).xp
        return xp.log(xp.abs(self.compute_derivative(g))) if self.is_invertible else 0 * g

    def compute_scales(self, x: Floats, compute_gaussian: Callable[[], Floats]) -> Floats:
        """Return dx/dg at `x`. `compute_gaussian` returns g, and is called only if necessary."""
        return self.compute_derivative(compute_gaussian())

    def smooth_jumps(self, width: float) -> "Link":
        """Return the link with each jump spread over about ± `width` in g."""
        return self


class IdentityLink(Link):
    """x = g."""

    is_identity = is_affine = True

    def __call__(self, g: Array) -> Array:
        return g

    def invert_values(self, x: Array) -> Array:
        return x

    def compute_derivative(self, g: Array) -> Array:
        return get_backend(g).xp.ones(g.shape)

    def compute_scales(self, x: Floats, compute_gaussian: Callable[[], Floats]) -> Floats:
        return get_backend(x).xp.ones(x.shape)


class ExponentialLink(Link):
    """x = exp(g)."""

    is_affine = True

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, np.inf

    def __call__(self, g: Array) -> Array:
        return get_backend(g).xp.exp(g)

    def invert_values(self, x: Array) -> Array:
        return get_backend(x).xp.log(x)

    def compute_derivative(self, g: Array) -> Array:
        return self(g)

    def compute_log_derivative(self, g: Array) -> Array:
        return g

    def compute_scales(self, x: Floats, compute_gaussian: Callable[[], Floats]) -> Floats:
        return x


class PowerOfTenLink(ExponentialLink):
    """x = 10^g."""

    @property
    def arguments(self) -> dict[str, Floats]:
        return {"base": np.array(10.0)}

    @property
    def description(self) -> str:
        return ", log=10"

    def __call__(self, g: Array) -> Array:
        return super().__call__(LOG_TEN * g)

    def invert_values(self, x: Array) -> Array:
        return get_backend(x).xp.log10(x)

    def compute_derivative(self, g: Array) -> Array:
        return LOG_TEN * self(g)

    def compute_log_derivative(self, g: Array) -> Array:
        return np.log(LOG_TEN) + LOG_TEN * g

    def compute_scales(self, x: Floats, compute_gaussian: Callable[[], Floats]) -> Floats:
        return LOG_TEN * x


@dataclass(frozen=True, eq=False)
class _BoundedLink(Link):
    """Base of the links that `bounds` selects. `low` and `high` have the shape (1,) or (size,)."""

    low: Floats
    high: Floats

    @property
    def arguments(self) -> dict[str, Floats]:
        return {"low": self.low, "high": self.high}

    @property
    def description(self) -> str:
        return f", bounds=({self.low.min():g}, {self.high.max():g})"

    @property
    def support(self) -> tuple[Any, Any]:
        return self.low, self.high


@dataclass(frozen=True, eq=False)
class IntervalLink(_BoundedLink):
    """x is the quantile of `marginal` at Φ(g), so a standard normal g gives that distribution."""

    marginal: Uniform

    def __call__(self, g: Array) -> Array:
        return self.marginal.transform_latent(g)

    def invert_values(self, x: Array) -> Array:
        # Rounding maps a large g to the bound itself.
        return get_backend(x).xp.clip(self.marginal.invert_transform(x), -38, 38)

    def compute_derivative(self, g: Array) -> Array:
        return get_backend(g).xp.exp(self.compute_log_derivative(g))

    def compute_log_derivative(self, g: Array) -> Array:
        return self.marginal.compute_log_derivative(g)


class HalfLineLink(_BoundedLink):
    """x = low + exp(g) if `high` is infinite, and otherwise x = high − exp(−g)."""

    def _get_origin(self) -> tuple[Floats, int]:
        """Return the finite bound, and the sign of x minus that bound."""
        return (self.low, 1) if np.isinf(self.high[0]) else (self.high, -1)

    def __call__(self, g: Array) -> Array:
        bound, sign = self._get_origin()
        return bound + sign * self.compute_derivative(g)

    def invert_values(self, x: Array) -> Array:
        bound, sign = self._get_origin()
        return sign * get_backend(x).xp.log(sign * (x - bound))

    def compute_derivative(self, g: Array) -> Array:
        return get_backend(g).xp.exp(self._get_origin()[1] * g)


def build_bounded_link(kind: str, bounds: Any, log: bool, shape: tuple[int, ...]) -> Link:
    """Return the link for the argument `bounds` of a field of `shape`, after validating it.

    `kind` is the prior's name, for error messages.
    """
    try:
        low, high = bounds
        low = np.array(-np.inf if low is None else low, float)
        high = np.array(np.inf if high is None else high, float)
    except (TypeError, ValueError):
        raise InputError(
            f"{kind}'s bounds must be a pair of numbers (low, high), not {bounds!r:.80}."
        ) from None
    if not {low.shape, high.shape} <= {(), shape}:
        raise InputError(
            f"{kind}'s bounds have the shapes {low.shape} and {high.shape}, but the field has "
            f"shape {shape}. Give one number for each bound, or one for each of its values."
        )
    low, high = (bound.ravel() for bound in np.broadcast_arrays(low, high))
    for index in np.flatnonzero(~(low < high))[:1]:
        raise InputError(
            f"{kind}'s bounds are an empty range: low is {low[index]:g}, which is not below "
            f"high, {high[index]:g}."
        )
    is_interval = np.isfinite([low, high]).all()
    if log and not (is_interval and low.min() > 0):
        raise InputError(
            f"With log=True, {kind}'s bounds must be positive and finite, not "
            f"({low.min():g}, {high.max():g}). They bound the field itself, not its logarithm."
        )
    if is_interval:
        return IntervalLink(low, high, (LogUniform if log else Uniform)(low, high))
    if np.isinf([low, high]).all():
        return IdentityLink()
    if (
        not np.isinf([low, high]).all(axis=1).any()
        or not np.isfinite([low, high]).all(axis=1).any()
    ):
        raise InputError(f"Each of {kind}'s bounds must be finite at every value, or at none.")
    return HalfLineLink(low, high)
