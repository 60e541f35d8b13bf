"""The interface of a prior: a map from independent standard normal variables z to a parameter."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any, ClassVar

import numpy as np

from retrodict.errors import InputError
from retrodict.models.axes import Axes, find_axes
from retrodict.models.layout import ArgumentMap
from retrodict.numerics.arrays import (
    Array,
    Floats,
)
from retrodict.numerics.backend import get_backend

MAX_PARAMETERS = 10**6


@dataclass(frozen=True, eq=False, repr=False)
class Prior(ABC):
    """Base of every prior. Its methods take flat arrays (..., size), from NumPy or JAX.

    A prior with `parents` is a distribution only after `bind_parents` and then `condition`.
    """

    # Separates stored values of z from those for another map to the same distribution.
    checkpoint_namespace = ""
    # Whether the parameter, or its logarithm, is uniform between two bounds.
    bounded: ClassVar[bool] = False
    # Whether each entry of the parameter depends on its own entry of z alone, given the parents.
    is_separable: ClassVar[bool] = True

    @property
    def axes(self) -> Axes | None:
        """The labels of the prior's pandas or xarray arguments, if it has any."""
        return vars(self).get("_axes")

    def record_axes(self, shape: tuple[int, ...], *arguments: Any) -> None:
        """Keep as `axes` the labels of the first of `arguments` that has some for `shape`."""
        vars(self)["_axes"] = self.axes or find_axes(shape, *arguments)

    @property
    def logarithmic(self) -> bool:
        """Whether the parameter's natural coordinate is its logarithm."""
        return False

    @property
    def is_affine(self) -> bool:
        """Whether the natural coordinate is affine in z or, if `bounded`, in its probability."""
        return not self.parents

    @property
    def has_jumps(self) -> bool:
        """Whether the parameter is a discontinuous function of z, so that z has no gradient."""
        return False

    def to_invertible(self) -> "Prior":
        """Return this prior if the parameter determines z; otherwise a variant in which it does."""
        return self

    @property
    def support(self) -> tuple[Floats | float, Floats | float]:
        """A lower and an upper bound of the parameter: numbers, or arrays of shape (size,)."""
        return 0.0 if self.logarithmic else -np.inf, np.inf

    @property
    def kind(self) -> str:
        """The text that, with `shape` and `arguments`, identifies the prior in a checkpoint."""
        return type(self).__name__

    @property
    def parents(self) -> tuple[str, ...]:
        """The names of the parameters whose values are arguments of this prior."""
        return ()

    @property
    def argument_map(self) -> ArgumentMap | None:
        """The map from the parameter to what models receive in its place; None if they take it."""
        return None

    @property
    def stack_key(self) -> Hashable | None:
        """A value that is equal for priors that `stack_priors` can join; None if it cannot."""
        return None

    def stack_priors(self, priors: Sequence["Prior"]) -> "Prior":
        """Return one vector prior with the entries of `priors`, which have this `stack_key`."""
        raise NotImplementedError

    def bind_parents(self, parents: Mapping[str, "Prior"]) -> "Prior":
        """Return the prior with its final shape, and with the values of any `Fixed` parents.

        `parents` has the bound prior of each. Raises `InputError` if one is unsuitable.
        """
        return self

    def condition(self, values: Mapping[str, Array]) -> "Prior":
        """Return the prior given the `values` of its parents, each (..., 1) or (..., size).

        The leading axes broadcast against those of the arrays that the result's methods take.
        """
        return self

    def compute_parent_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        """Return by parent the derivative of each entry of `x` at fixed `z`, shape (..., size)."""
        return {}

    @property
    def arguments(self) -> dict[str, Floats]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.arguments.values())).shape

    @property
    def volumes(self) -> Floats:
        """The weight of each entry in an integral over the parameter's domain."""
        return np.ones(prod(self.shape))

    @abstractmethod
    def transform_latent(self, z: Array) -> Array:
        """Return the parameter x for the standard normal `z`."""

    @abstractmethod
    def invert_transform(self, x: Array) -> Array:
        """Return z for `x`: the inverse of `transform_latent`, not finite outside the support."""

    @abstractmethod
    def compute_log_derivative(self, z: Array) -> Array:
        """Return the log of the diagonal of dx/dz, which is triangular."""

    def apply_adjoint(self, z: Array, rows: Array) -> Array:
        """Return rows · dx/dz, for `rows` of shape (..., count, size)."""
        return rows * get_backend(z).xp.exp(self.compute_log_derivative(z))[..., None, :]

    def apply_root(self, rows: Floats) -> Floats:
        """Return S applied to each of `rows`, where dx/dz = diag(compute_scales(z, x)) S."""
        return rows

    def apply_root_transposed(self, rows: Floats) -> Floats:
        """Return Sᵀ applied to each of `rows`."""
        return rows

    def solve_root_transposed(self, rows: Floats) -> Floats:
        """Return S⁻ᵀ applied to each of `rows`."""
        return rows

    def standardise_entries(self, z: Floats) -> Floats:
        """Return the standard normal quantile of each entry's marginal prior probability at `z`.

        A field does not provide it.
        """
        return z

    def compute_scales(self, z: Floats, x: Floats) -> Floats:
        """Return the diagonal factor of dx/dz, at `x` = transform_latent(`z`)."""
        return get_backend(z).xp.exp(self.compute_log_derivative(z))

    def __repr__(self) -> str:
        descriptions = (f"{name}={format_argument(a)}" for name, a in self.arguments.items())
        return f"{type(self).__name__}({', '.join(descriptions)})"


def format_argument(value: Floats | str) -> str:
    """Return a number, a parent's name, or the shape of an array, as text."""
    if isinstance(value, str):
        return repr(value)
    return f"{value:g}" if value.ndim == 0 else f"<{' × '.join(map(str, value.shape))}>"


@dataclass(frozen=True, eq=False, repr=False)
class Fixed(Prior):
    """A parameter with a known `value`, which has no entries in z."""

    value: Any  # a whole number keeps its type, since a model may use it as a count

    @property
    def arguments(self) -> dict[str, Floats]:
        return {"value": np.asarray(self.value, float)}

    @property
    def support(self) -> tuple[Floats, Floats]:
        return (self.arguments["value"].ravel(),) * 2

    def transform_latent(self, z: Array) -> Array:
        return self.support[0] + 0 * z

    def invert_transform(self, x: Array) -> Array:
        return get_backend(x).xp.where(x == self.support[0], 0.0, np.nan)

    def compute_log_derivative(self, z: Array) -> Array:
        return 0 * z - np.inf


def require_positive_parent(name: str, parent: Prior, description: str) -> None:
    """Raise `InputError` if the parameter `name`, the argument `description`, can be negative."""
    if np.any(parent.support[0] < np.float64(0)):
        raise InputError(
            f"{description} is {name!r}, which must be positive, but its prior {parent!r} allows "
            "negative values. Give it a prior such as rd.LogNormal, or rd.Normal with low=0."
        )
