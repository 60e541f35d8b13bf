"""The base of the priors for fields: x = link(mean + sd · S z), where S Sᵀ is a correlation."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from math import prod
from numbers import Real
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError
from retrodict.models.labels import align_values
from retrodict.numerics.arrays import Array, Floats, validate_finite, validate_positive
from retrodict.numerics.backend import get_backend
from retrodict.probability.field_roots import BatchRoots, RowRoots, SharedRoot
from retrodict.probability.links import (
    ExponentialLink,
    IdentityLink,
    Link,
    PowerOfTenLink,
    build_bounded_link,
)
from retrodict.probability.priors import Fixed, Prior, require_positive_parent
from retrodict.probability.roots import Root, RootFamily
from retrodict.probability.sites import FieldDiscretisation
from retrodict.probability.transform_link import TransformLink

MAX_BOUNDED_MEAN = 4.0  # in sds beyond the first; the field then lies at one of its bounds

# One length, or one for each axis. If any is a parameter's name, they are a tuple.
Lengths = Floats | tuple[float | str, ...]
Transform = Callable[[Any], Any]


class Field(Prior):
    """Base of the field priors. `mean` and `sd` describe the Gaussian field g, before `link`.

    `mean`, `sd` and any entry of `length` may be the name of a parent.
    """

    is_separable = False

    sites: FieldDiscretisation
    mean: Floats | str
    sd: Floats | str
    length: Lengths
    log: bool
    link: Link
    family: RootFamily | None  # the correlation at any length, if the length is unknown
    _correlation_fingerprint: Floats  # numbers that identify the correlation
    # The values in effect. For a parent, `condition` sets them.
    _mean_values: Array  # (..., 1) or (..., size)
    _sd_values: Array
    _roots: RowRoots

    def _set_attributes(self, **attributes: Any) -> None:
        """Set `attributes`, bypassing the `__setattr__` that makes the prior immutable."""
        self.__dict__.update(attributes)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A prior is frozen: make another {type(self).__name__}.")

    def _replace_attributes(self, **attributes: Any) -> Self:
        """Return a copy with `attributes`."""
        field = copy(self)
        field._set_attributes(**attributes)
        return field

    @abstractmethod
    def _build_root(self, lengths: Floats) -> tuple[Root, Floats]:
        """Return the root at the known `lengths`, and numbers that identify the correlation."""

    @abstractmethod
    def _build_family(self) -> tuple[RootFamily, Floats]:
        """Return the roots at any lengths, and numbers that identify the correlation."""

    # Validation of the arguments.

    def _set_marginals(
        self, sd: Any, mean: Any, median: Any, log: Any, bounds: Any, transform: Any
    ) -> None:
        """Validate and store the arguments that give each value its distribution."""
        kind, name = type(self).__name__, "mean" if median is None else "median"
        if median is not None and not (isinstance(mean, float) and mean == 0):
            raise InputError(f"{kind} takes mean= or median=, not both.")
        if median is not None and not (bounds is None and transform is None):
            raise InputError(
                f"{kind} takes median= without bounds= or transform=. With those, give the mean of "
                "the Gaussian field."
            )
        centre = mean if median is None else median
        self.record_axes(self.shape, centre, sd)
        if not (isinstance(centre, str) or isinstance(sd, str)):
            sd = align_values(sd, centre, f"{kind}'s sd", f"its {name}")
        if (grid := self.sites.grid) is not None:
            centre, sd = (
                value if isinstance(value, str) else grid.fill_inactive(value, f"{kind}'s {key}")
                for key, value in [(name, centre), ("sd", sd)]
            )
        self._set_moments(centre if median is None else self._convert_median(centre, log), sd)
        self._set_link(log, bounds, transform)

    def _convert_median(self, median: Any, log: Any) -> Floats:
        """Return the mean of the Gaussian field for the arguments `median` and `log`."""
        kind, link = type(self).__name__, self._build_log_link(log)
        validate = validate_finite if link.is_identity else validate_positive
        return np.asarray(link.invert_values(validate(median, f"{kind}'s median")))

    def _build_log_link(self, log: Any) -> Link:
        """Return the link that the argument `log` selects."""
        if isinstance(log, bool | np.bool_):
            return ExponentialLink() if log else IdentityLink()
        if not (isinstance(log, Real) and log == 10):
            raise InputError(
                f"{type(self).__name__}'s log must be True or False, or 10 for log10, not "
                f"{log!r:.80}."
            )
        return PowerOfTenLink()

    def _set_moments(self, mean: Any, sd: Any) -> None:
        """Validate and store `mean` and `sd`."""
        kind = type(self).__name__
        if not (isinstance(mean, str) or isinstance(sd, str)):
            sd = align_values(sd, mean, f"{kind}'s sd", "its mean")
        self.record_axes(self.shape, mean, sd)
        for name, value, validate in [
            ("mean", mean, validate_finite),
            ("sd", sd, validate_positive),
        ]:
            if not isinstance(value, str):
                value = validate(value, f"{kind}'s {name}")
                if value.shape not in ((), self.shape):
                    raise InputError(
                        f"{kind}'s {name} has shape {value.shape}, but the field has shape "
                        f"{self.shape}. Give one number, or one for each of its values."
                    )
                self._set_attributes(**{f"_{name}_values": value.ravel()})
            self._set_attributes(**{name: value})

    def _set_link(self, log: Any, bounds: Any, transform: Any) -> None:
        """Validate `log`, `bounds` and `transform`, and store the link that they describe."""
        kind, link = type(self).__name__, self._build_log_link(log)
        if bounds is not None and isinstance(link, PowerOfTenLink):
            raise InputError(
                f"{kind} takes bounds= without log=10, since its mean and sd then describe no "
                "logarithm. With log=True, mean=0 and sd=1 make each value log-uniform."
            )
        moments = None
        if not (isinstance(self.mean, str) or isinstance(self.sd, str)):
            moments = self.mean, self.sd
        if transform is not None:
            if log or bounds is not None:
                raise InputError(
                    f"{kind} takes transform= without log= or bounds=. Apply the exponential or "
                    "the bounds inside the transform."
                )
            link = TransformLink(kind, transform, self.shape, moments)
        elif bounds is not None:
            link = build_bounded_link(kind, bounds, bool(log), self.shape)
            if moments and np.isfinite(link.support).all():
                _require_inside_bounds(kind, *moments)
        self._set_attributes(log=bool(log), link=link)

    def _set_length(self, length: Any) -> None:
        """Validate and store `length`, with the root or the family of roots that it needs."""
        kind, dimension = type(self).__name__, len(self.sites.points)
        entries = length if isinstance(length, list | tuple) else [length]
        if is_unknown := any(isinstance(entry, str) for entry in entries):
            numbers = [1.0 if isinstance(entry, str) else entry for entry in entries]
            length = numbers if entries is length else 1.0
        lengths = validate_positive(length, f"{kind}'s length")
        if lengths.shape not in ((), (dimension,)):
            raise InputError(
                f"{kind}'s length must be one number, or one for each of the {dimension} axes, but "
                f"has shape {lengths.shape}."
            )
        if is_unknown:
            terms = tuple(entry if isinstance(entry, str) else float(entry) for entry in entries)
            if self.__dict__.get("family") is None:
                family, fingerprint = self._build_family()
                self._set_attributes(family=family, _correlation_fingerprint=fingerprint)
            self._set_attributes(length=terms)
        else:
            root, fingerprint = self._build_root(lengths)
            self._set_attributes(length=lengths, family=None, _roots=SharedRoot(root))
            self._set_attributes(_correlation_fingerprint=fingerprint)
            self._set_attributes(checkpoint_namespace=root.checkpoint_namespace)

    # Description.

    @property
    def logarithmic(self) -> bool:
        return self.log

    @property
    def is_affine(self) -> bool:
        return self.link.is_affine and not self.parents

    @property
    def has_jumps(self) -> bool:
        return self.link.has_jumps

    @property
    def support(self) -> tuple[Floats | float, Floats | float]:
        return self.link.support

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sites.shape

    @property
    def volumes(self) -> Floats:
        if (grid := self.sites.grid) is not None:
            return grid.volumes.ravel()
        if (basis := self.sites.basis) is None:
            return super().volumes
        node_volumes = np.broadcast_to(basis.dx.sum(axis=1) / basis.Nbfun, basis.element_dofs.shape)
        return np.bincount(basis.element_dofs.ravel(), node_volumes.ravel()).astype(float)

    @property
    def _length_terms(self) -> tuple[float | str, ...]:
        """The entries of an unknown length; none for a known one."""
        return self.length if isinstance(self.length, tuple) else ()

    @property
    def kind(self) -> str:
        names = [term if isinstance(term, str) else None for term in (self.mean, self.sd)]
        return super().kind + f" {names} {self._length_terms}" * bool(self.parents)

    @property
    def arguments(self) -> dict[str, Floats]:
        arrays = {"points": self.sites.points, "mean": self.mean, "sd": self.sd}
        return {name: array for name, array in arrays.items() if not isinstance(array, str)} | {
            "log": np.array(float(self.log)),
            "correlation": self._correlation_fingerprint,
            **self.link.arguments,
        }

    def __repr__(self) -> str:
        def format_range(values: Lengths | str) -> str:
            """Return a name, a scalar, or the range of an array, as text."""
            if isinstance(values, str | tuple):
                return repr(values[0] if len(values) == 1 else values)
            return f"{values:g}" if values.ndim == 0 else f"{values.min():g} to {values.max():g}"

        is_natural = self.log and not isinstance(self.link, PowerOfTenLink)
        return (
            f"{type(self).__name__}(<{' × '.join(map(str, self.shape))} values>, "
            f"sd={format_range(self.sd)}, length={format_range(self.length)}, "
            f"mean={format_range(self.mean)}{', log=True' * is_natural}{self.link.description})"
        )

    # Parents.

    @property
    def parents(self) -> tuple[str, ...]:
        terms = (self.mean, self.sd, *self._length_terms)
        return tuple(dict.fromkeys(term for term in terms if isinstance(term, str)))

    def bind_parents(self, parents: Mapping[str, Prior]) -> Self:
        field = copy(self)
        mean, sd = (self._bind_argument(k, getattr(self, k), parents) for k in ("mean", "sd"))
        field._set_moments(mean, sd)
        if terms := [self._bind_argument("length", term, parents) for term in self._length_terms]:
            field._set_length(terms if len(terms) > 1 else terms[0])
        return field

    def _bind_argument(self, argument: str, value: Any, parents: Mapping[str, Prior]) -> Any:
        """Return `value`, or the value of the `Fixed` parent that it names, after validation."""
        if not isinstance(value, str):
            return value
        parent, description = parents[value], f"{type(self).__name__}'s {argument}"
        if isinstance(parent, Fixed):
            return parent.value
        if argument != "mean":
            require_positive_parent(value, parent, description)
        if prod(parent.shape) > 1 and argument == "length":
            raise InputError(
                f"{description} is {value!r}, which has shape {parent.shape} but must be one "
                "number. Name a parameter for each axis, as in length=('along', 'across')."
            )
        if prod(parent.shape) > 1 and parent.shape != self.shape:
            raise InputError(
                f"{description} is {value!r}, which has shape {parent.shape}, but the field has "
                f"shape {self.shape}. It must be one number, or one for each of the field's values."
            )
        return value

    def get_moments(self, values: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the mean and the sd of g, each (..., 1) or (..., size), at parents' `values`."""
        return (
            values[self.mean] if isinstance(self.mean, str) else self._mean_values,
            values[self.sd] if isinstance(self.sd, str) else self._sd_values,
        )

    def get_lengths(self, values: Mapping[str, Array]) -> Array:
        """Return the unknown length, shape (..., 1) or (..., dimension), at parents' `values`."""
        template = next(values[term] for term in self._length_terms if isinstance(term, str))
        columns = [
            values[t] if isinstance(t, str) else t + 0 * template for t in self._length_terms
        ]
        return get_backend(template).xp.concatenate(columns, axis=-1)

    def condition(self, values: Mapping[str, Array]) -> Self:
        mean, sd = self.get_moments(values)
        field = self._replace_attributes(_mean_values=mean, _sd_values=sd)
        if self.family is not None:
            roots = BatchRoots(self.family, self.get_lengths(values), self.sites.size)
            field._set_attributes(_roots=roots)
        return field

    def freeze_parents(self, values: Mapping[str, Floats], lengths: Floats | None = None) -> Self:
        """Return the field without parents that equals this one at their flat `values`.

        `lengths` replaces an unknown length.
        """
        field = copy(self)
        field._set_moments(
            *(a.reshape(self.shape if a.size > 1 else ()) for a in self.get_moments(values))
        )
        if self.family is not None:
            lengths = self.get_lengths(values) if lengths is None else lengths
            roots = SharedRoot(self.family.get_root(lengths))
            field._set_attributes(length=lengths, family=None, _roots=roots)
        return field

    def compute_parent_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        mean, sd, roots = self._mean_values, self._sd_values, self._roots
        standardised = (
            (x - mean) / sd if self.link.is_identity else roots.apply_operation("apply_matrix", z)
        )
        terms: list[tuple[Any, Array]] = [(self.mean, 1.0), (self.sd, standardised)]
        if isinstance(roots, BatchRoots):
            derivatives = roots.apply_derivatives(z, standardised)
            terms += [
                (term, sd / roots.lengths[..., index, None] * derivatives[index])
                for index, term in enumerate(self._length_terms)
            ]
        scales = self.link.compute_scales(x, lambda: mean + sd * standardised)
        return {
            parent: scales * sum(a for term, a in terms if isinstance(term, str) and term == parent)
            for parent in self.parents
        }

    # The transform.

    def with_link(self, link: Link) -> Self:
        """Return the same Gaussian field under `link`."""
        return self._replace_attributes(link=link, log=False)

    def to_invertible(self) -> Self:
        return self if self.link.is_invertible else self.with_link(IdentityLink())

    def apply_root(self, rows: Array) -> Array:
        return self._sd_values * self._roots.apply_operation("apply_matrix", rows)

    def apply_root_transposed(self, rows: Array) -> Array:
        return self._roots.apply_operation("apply_transpose", rows * self._sd_values)

    def solve_root(self, rows: Array) -> Array:
        """Return the inverse of `apply_root` applied to each of `rows`."""
        return self._roots.apply_operation("solve_matrix", rows / self._sd_values)

    def solve_root_transposed(self, rows: Floats) -> Floats:
        return self._roots.apply_operation("solve_transpose", rows) / self._sd_values

    def compute_gaussian(self, z: Array) -> Array:
        """Return the Gaussian field g for the standard normal `z`."""
        return self._mean_values + self.apply_root(z)

    def transform_latent(self, z: Array) -> Array:
        return self.link(self.compute_gaussian(z))

    def invert_transform(self, x: Array) -> Array:
        """Return z for `x`. If the link is not invertible, it is one of the z that give `x`."""
        return self.solve_root(self.link.invert_values(x) - self._mean_values)

    def compute_log_derivative(self, z: Array) -> Array:
        """Return the log of the diagonal of dx/dz, without the terms that are constant."""
        terms = 0 * z + self._roots.compute_log_determinants() / self.sites.size
        if isinstance(self.sd, str):
            terms = terms + get_backend(z).xp.log(self._sd_values)
        if self.link.is_identity or not self.link.is_invertible:
            return terms
        return terms + self.link.compute_log_derivative(self.compute_gaussian(z))

    def compute_scales(self, z: Floats, x: Floats) -> Floats:
        return self.link.compute_scales(x, lambda: self.compute_gaussian(z))

    def apply_adjoint(self, z: Array, rows: Array) -> Array:
        if not self.link.is_identity:
            rows = rows * self.link.compute_derivative(self.compute_gaussian(z))[..., None, :]
        return self.apply_root_transposed(rows)

    def sample(self, count: int | None = None, seed: int | None = None) -> Floats:
        """Return one draw from the prior, or `count` draws along a first axis."""
        if self.parents:
            raise InputError(
                f"This {type(self).__name__} depends on the parameter {self.parents[0]!r}, so it "
                "has no draws of its own. Use rd.sample_prior(problem), or a field with numbers."
            )
        leading_shape = () if count is None else (count,)
        z = np.random.default_rng(seed).standard_normal((*leading_shape, self.sites.size))
        return self.transform_latent(z).reshape(leading_shape + self.shape)


def _require_inside_bounds(kind: str, mean: Floats, sd: Floats) -> None:
    """Raise `InputError` if a bounded field with this `mean` and `sd` lies at one bound."""
    if (np.abs(mean) > MAX_BOUNDED_MEAN + sd).all():
        raise InputError(
            f"{kind}'s mean is {mean.flat[0]:g}, which puts the whole field at one of its bounds. "
            "With bounds=, mean and sd describe a Gaussian field that is then mapped into the "
            "bounds: mean=0 and sd=1 make each value uniform between them."
        )


def validate_angle(kind: str, angle: Any, dimension: int) -> Floats:
    """Return the argument `angle` of the prior `kind`, for a field with `dimension` axes."""
    angle = validate_finite(angle, f"{kind}'s angle")
    if angle.ndim or (angle and dimension == 1):
        raise InputError(f"{kind}'s angle must be one number of degrees, on two or three axes.")
    return angle
