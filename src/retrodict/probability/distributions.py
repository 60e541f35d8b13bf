"""The normal, log-normal, uniform, log-uniform and multivariate normal priors."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.labels import align_covariance, find_permutation, get_labels
from retrodict.numerics.arrays import (
    Array,
    Floats,
    factorise_covariance,
    validate_finite,
)
from retrodict.numerics.backend import get_backend
from retrodict.numerics.truncated_normal import TruncatedNormal
from retrodict.probability.elementwise import ElementwisePrior, TruncatablePrior
from retrodict.probability.priors import Prior

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


@dataclass(frozen=True, eq=False, repr=False)
class Normal(TruncatablePrior):
    """Normal with this mean and standard deviation. Arrays give independent entries.

    low, high: bounds at which the distribution is truncated.
    size: the number of entries, or their shape. The other arguments are broadcast to it.

    A string as the mean, the sd or a bound is the value of the parameter with that name.
    """

    mean: Any
    sd: Any
    _: KW_ONLY
    low: Any = None
    high: Any = None
    size: Any = None

    ARGUMENT_NAMES = ("mean", "sd", "low", "high")
    POSITIVE_NAMES = ("sd",)

    def _build_truncation(self) -> TruncatedNormal:
        mean, sd = self._values["mean"], self._values["sd"]
        return TruncatedNormal.from_bounds(mean, sd, *self._get_bounds())

    def transform_latent(self, z: Array) -> Array:
        if self.is_truncated:
            return self._get_truncation().transform_latent(z)
        return self._values["mean"] + self._values["sd"] * z

    def invert_transform(self, x: Array) -> Array:
        if self.is_truncated:
            return self._get_truncation().invert_transform(x)
        return (x - self._values["mean"]) / self._values["sd"]

    def compute_log_derivative(self, z: Array) -> Array:
        if self.is_truncated:
            return self._get_truncation().compute_log_derivative(z)
        return _compute_log(self._values["sd"]) + 0 * z

    def _compute_argument_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        if not self.is_truncated:
            return {"mean": 1 + 0 * z, "sd": z}
        derivatives = self._get_truncation().compute_argument_derivatives(z)
        return dict(zip(self.ARGUMENT_NAMES, derivatives, strict=True))


def _compute_log(values: Array) -> Array:
    """Return the natural logarithm of `values`, on their own backend."""
    return get_backend(values).xp.log(values)


@dataclass(frozen=True, eq=False, repr=False)
class LogNormal(TruncatablePrior):
    """Positive, with this median; `sigma` is the standard deviation of its natural logarithm.

    low, high, size, and strings as arguments: as for `Normal`. The bounds are in the parameter's
    units, and `median` and `sigma` describe the distribution before truncation.
    """

    median: Any
    sigma: Any
    _: KW_ONLY
    low: Any = None
    high: Any = None
    size: Any = None

    logarithmic = True
    ARGUMENT_NAMES = ("median", "sigma", "low", "high")
    POSITIVE_NAMES = ARGUMENT_NAMES

    def _build_truncation(self) -> TruncatedNormal:
        median, sigma = self._values["median"], self._values["sigma"]
        low, high = self._get_bounds()
        log_bounds = []
        for bound, absent in [(low, -np.inf), (high, np.inf)]:
            xp = get_backend(bound + median).xp
            is_present = (bound > 0) & (bound < np.inf)
            log_bounds.append(xp.where(is_present, xp.log(xp.where(is_present, bound, 1)), absent))
        return TruncatedNormal.from_bounds(_compute_log(median), sigma, *log_bounds)

    def transform_latent(self, z: Array) -> Array:
        xp = get_backend(z).xp
        if self.is_truncated:
            return xp.clip(xp.exp(self._get_truncation().transform_latent(z)), *self._get_bounds())
        return self._values["median"] * xp.exp(self._values["sigma"] * z)

    def invert_transform(self, x: Array) -> Array:
        if self.is_truncated:
            return self._get_truncation().invert_transform(_compute_log(x))
        return _compute_log(x / self._values["median"]) / self._values["sigma"]

    def compute_log_derivative(self, z: Array) -> Array:
        if self.is_truncated:
            normal = self._get_truncation()
            return normal.compute_log_derivative(z) + normal.transform_latent(z)
        median, sigma = self._values["median"], self._values["sigma"]
        return _compute_log(median * sigma) + sigma * z

    def _compute_argument_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        natural: tuple[Array, ...] = (1, z)
        if self.is_truncated:
            natural = self._get_truncation().compute_argument_derivatives(z)
        return {
            name: x * derivative / (1 if name == "sigma" else self._values[name])
            for name, derivative in zip(self.ARGUMENT_NAMES, natural, strict=False)
            if name in self._parent_names
        }


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(ElementwisePrior):
    """Any value between `low` and `high`, all equally likely.

    size, and strings as arguments: as for `Normal`.
    """

    low: Any
    high: Any
    _: KW_ONLY
    size: Any = None

    bounded = True
    ARGUMENT_NAMES = ("low", "high")

    def _get_bounds(self) -> tuple[Array, Array]:
        """Return the bounds of the natural coordinate."""
        return self._values["low"], self._values["high"]

    def transform_latent(self, z: Array) -> Array:
        # Offsets from the nearest of the bounds and the midpoint keep x precise in a very wide
        # range.
        xp, special, _ = get_backend(z)
        low, high = self._get_bounds()
        half_width = high / 2 - low / 2
        tail = half_width * special.erfc(xp.abs(z) * np.sqrt(0.5))
        middle = low / 2 + high / 2 + half_width * special.erf(z * np.sqrt(0.5))
        return xp.where(z < -1, low + tail, xp.where(z > 1, high - tail, middle))

    def invert_transform(self, x: Array) -> Array:
        xp, special, _ = get_backend(x)
        low, high = self._get_bounds()
        below, above = (x - low) / (high - low), (high - x) / (high - low)
        return xp.where(below < above, special.ndtri(below), -special.ndtri(above))

    def compute_log_derivative(self, z: Array) -> Array:
        low, high = self._get_bounds()
        return _compute_log(high - low) - _LOG_ROOT_TWO_PI - z**2 / 2

    def _compute_argument_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        special = get_backend(z).special
        return {"low": special.ndtr(-z), "high": special.ndtr(z)}


@dataclass(frozen=True, eq=False, repr=False)
class LogUniform(Uniform):
    """Between `low` and `high`, both positive, with every order of magnitude equally likely.

    size, and strings as arguments: as for `Normal`.
    """

    logarithmic = True
    POSITIVE_NAMES = Uniform.ARGUMENT_NAMES

    def _get_bounds(self) -> tuple[Array, Array]:
        return _compute_log(self._values["low"]), _compute_log(self._values["high"])

    def transform_latent(self, z: Array) -> Array:
        xp = get_backend(z).xp
        return xp.clip(xp.exp(super().transform_latent(z)), *super()._get_bounds())

    def invert_transform(self, x: Array) -> Array:
        return super().invert_transform(_compute_log(x))

    def compute_log_derivative(self, z: Array) -> Array:
        return super().compute_log_derivative(z) + super().transform_latent(z)

    def _compute_argument_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        natural = super()._compute_argument_derivatives(z, x)
        return {name: x * derivative / self._values[name] for name, derivative in natural.items()}


@dataclass(frozen=True, eq=False, repr=False)
class MultivariateNormal(Prior):
    """A normal vector with this mean (a vector, or one number for all entries) and covariance."""

    mean: Any
    cov: Any

    is_separable = False

    def __post_init__(self) -> None:
        name = "MultivariateNormal's cov"
        cov, cov_labels = align_covariance(self.cov, name)
        if cov_labels and (mean_labels := get_labels(self.mean)):
            order = find_permutation(cov_labels, mean_labels, name, "its mean")
            cov = cov if order is None else np.asarray(cov)[np.ix_(order, order)]
        if cov_labels or get_labels(self.mean):  # the order is the mean's, or else the rows'
            is_table = cov_labels and not isinstance(self.cov, list | tuple)
            first_column = getattr(self.cov, "iloc", self.cov)[:, 0] if is_table else None
            self.record_axes(np.shape(cov)[:1], self.mean, first_column)
        object.__setattr__(self, "cov", validate_finite(cov, name))
        mean, size = validate_finite(self.mean, "MultivariateNormal's mean"), len(self._factor)
        if mean.shape not in ((), (size,)):
            raise InputError(
                f"MultivariateNormal's mean has shape {mean.shape}, but its cov is {size} × {size}."
            )
        object.__setattr__(self, "mean", validate_finite(np.full(size, mean), "mean"))

    @cached_property
    def _factor(self) -> Floats:
        return factorise_covariance(self.cov, "MultivariateNormal's cov")

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.inv(self._factor)

    def transform_latent(self, z: Array) -> Array:
        return self.mean + z @ self._factor.T

    def invert_transform(self, x: Array) -> Array:
        return (x - self.mean) @ self._inverse.T

    def compute_log_derivative(self, z: Array) -> Array:
        return np.log(np.diag(self._factor)) + 0 * z

    def apply_adjoint(self, z: Array, rows: Array) -> Array:
        return rows @ self._factor

    def apply_root(self, rows: Floats) -> Floats:
        return rows @ self._factor.T

    def apply_root_transposed(self, rows: Floats) -> Floats:
        return rows @ self._factor

    def solve_root_transposed(self, rows: Floats) -> Floats:
        return rows @ self._inverse

    def standardise_entries(self, z: Floats) -> Floats:
        return self.apply_root(z) / np.sqrt(np.diag(self.cov))

    def compute_scales(self, z: Floats, x: Floats) -> Floats:
        return np.ones(z.shape)


PRIOR_CLASSES = (
    Normal,
    LogNormal,
    Uniform,
    LogUniform,
    MultivariateNormal,
)  # available in project files
