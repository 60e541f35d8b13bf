"""All the priors of a problem as one map between flat vectors."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import erf, erfinv, ndtri

from retrodict.errors import InputError
from retrodict.models.layout import FixedValues, Layout
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.probability.blocks import PriorBlocks
from retrodict.probability.hierarchy import Hierarchy, bind_priors
from retrodict.probability.priors import Fixed, Prior
from retrodict.probability.sobol import generate_sobol

MAX_DENSE_JACOBIAN_DIM, MAX_DENSE_ROOT_DIM = 64, 256
FLAT_BOUND = 3**0.5  # the half-width of a bounded prior in the coordinates of `to_flat`


class TransformLinearisation(NamedTuple):
    """The derivative diag(`scales`) R of a map from z, at points of shape (..., dim).

    Its functions take rows that broadcast against those points, and may have more leading axes.
    """

    scales: Array
    apply_root: Callable[[Array], Array]  # R
    apply_root_transposed: Callable[[Array], Array]

    def apply_jacobian(self, rows: Array) -> Array:
        """Return the derivative applied to each of `rows`, which are changes of z."""
        return self.scales * self.apply_root(rows)

    def apply_adjoint(self, rows: Array) -> Array:
        """Return the gradients with respect to z, for `rows` of gradients of the map's values."""
        return self.apply_root_transposed(self.scales * rows)


class JointPrior:
    """x = transform_latent(z) with z ~ N(0, I). Arrays have shape (..., dim), from NumPy or JAX.

    A parameter depends on its own entries of z and on its parents, so dx/dz is block triangular.
    Parents, and the parameters named in `auxiliary`, need not be arguments of the model.
    """

    def __init__(self, priors: Mapping[str, Prior], auxiliary: Collection[str] = ()) -> None:
        bound = bind_priors(priors)
        fixed = FixedValues({k: p.value for k, p in bound.items() if isinstance(p, Fixed)})
        # The priors of the sampled parameters, in the order of `layout`.
        self.priors = {name: bound[name] for name in priors if name not in fixed}
        parent_names = {parent for prior in priors.values() for parent in prior.parents}
        self.layout = Layout(
            tuple((name, prior.shape) for name, prior in self.priors.items()),
            fixed,
            frozenset(auxiliary) | parent_names,
            tuple(priors),
        )
        # Only a user's function receives their arrays. Internal models take x as it is sampled.
        self.maps = {k: p.argument_map for k, p in self.priors.items() if p.argument_map}
        self.dim = self.layout.size
        self.blocks = PriorBlocks(
            {name: prior for name, prior in bound.items() if name in self.priors},
            {name: entries.start for name, entries in self.layout.slices.items()},
            parent_names,
        )
        self.bounded_mask = self.blocks.collect_values("bounded")
        self.logarithmic_mask = self.blocks.collect_values("logarithmic")
        sampled = self.blocks.priors.values()
        self.is_affine = all(prior.is_affine for prior in sampled)
        self.has_jumps = any(prior.has_jumps for prior in sampled)
        self.is_invertible = all(prior.to_invertible() is prior for prior in sampled)
        self.hierarchy = Hierarchy(self.blocks) if any(p.parents for p in sampled) else None

    def with_priors(self, changes: Mapping[str, Prior]) -> "JointPrior":
        """Return the joint prior with other priors for some parameters, and the same layout."""
        layout = self.layout
        priors = {k: Fixed(value) for k, value in layout.fixed.items()} | {**self.priors, **changes}
        return JointPrior({name: priors[name] for name in layout.order}, layout.auxiliary)

    def to_invertible(self) -> "JointPrior":
        """Return this prior, with the Gaussian field in place of any that does not determine z."""
        if self.is_invertible:
            return self
        return self.with_priors({k: prior.to_invertible() for k, prior in self.priors.items()})

    def require_invertible(self, feature: str, advice: str) -> None:
        """Raise `InputError`, naming `feature` and ending in `advice`, unless `is_invertible`."""
        for name, prior in self.priors.items():
            if prior.to_invertible() is not prior:
                raise InputError(
                    f"{feature} needs a field's values to determine its Gaussian field, but the "
                    f"transform of {name!r} is not strictly monotonic, or has a jump. {advice}"
                )

    def _map_priors(self, method_name: str, *arrays: Array, x: Array | None = None) -> Array:
        """Call `method_name` of each block's prior on its entries of `arrays`; join the results.

        A hierarchy needs `x`, for the values of the parents.
        """
        priors = None if self.hierarchy is None else self.hierarchy.condition_priors(x)
        return self.blocks.map_priors(method_name, *arrays, priors=priors)

    def transform_latent(self, z: Array) -> Array:
        """Return the parameters x for the whitened coordinates `z`."""
        if self.hierarchy is not None:
            return self.hierarchy.transform_latent(z)
        return self._map_priors("transform_latent", z)

    def invert_transform(self, x: Array) -> Array:
        """Return z for the parameters `x`; not finite outside the support.

        Unless `is_invertible`, it is only one of the z that give `x`.
        """
        return self._map_priors("invert_transform", x, x=x)

    def linearise_transform(self, z: Array, x: Array | None = None) -> TransformLinearisation:
        """Return dx/dz at `z`. `x` is transform_latent(`z`), if it is known."""
        x = self.transform_latent(z) if x is None else x
        if self.hierarchy is not None:
            jacobian = self.hierarchy.linearise_transform(z, x)
            return TransformLinearisation(1.0, jacobian.apply_jacobian, jacobian.apply_adjoint)
        return TransformLinearisation(
            self.compute_scales(z, x), self.apply_root, self.apply_root_transposed
        )

    def linearise_natural(self, z: Floats) -> TransformLinearisation:
        """Return the derivative of `to_natural` with respect to `z`."""
        x = self.transform_latent(z)
        linearisation = self.linearise_transform(z, x)
        scales = linearisation.scales / np.where(self.logarithmic_mask, x, 1)
        return linearisation._replace(scales=scales)

    def compute_log_determinant(self, z: Array) -> Array:
        """Return log det dx/dz."""
        x = self.hierarchy and self.hierarchy.transform_parents(z)
        return self._map_priors("compute_log_derivative", z, x=x).sum(axis=-1)

    def apply_adjoint(self, z: Array, rows: Array) -> Array:
        """Return rows · dx/dz, for `rows` of shape (..., count, dim)."""
        # One matrix product is faster here.
        if self.dim <= MAX_DENSE_JACOBIAN_DIM and rows.shape[-2] > 8 * self.dim:
            return rows @ self.compute_jacobian(z)
        if self.hierarchy is not None:
            xp = get_backend(z).xp
            gradients = self.linearise_transform(z).apply_adjoint(xp.moveaxis(rows, -2, 0))
            return xp.moveaxis(gradients, 0, -2)
        return self._map_priors("apply_adjoint", z, rows)

    @cached_property
    def _dense_root(self) -> Floats | None:
        """Sᵀ if one small product is faster than a call to each prior, else None."""
        is_small = len(self.blocks.priors) > 2 and self.dim <= MAX_DENSE_ROOT_DIM
        return self._map_priors("apply_root", np.eye(self.dim)) if is_small else None

    def apply_root(self, rows: Floats) -> Floats:
        """Return S applied to each of `rows`, where dx/dz = diag(compute_scales(z, x)) S.

        There is a constant S only without a `hierarchy`. `linearise_transform` always applies.
        """
        return (
            self._map_priors("apply_root", rows)
            if self._dense_root is None
            else rows @ self._dense_root
        )

    def apply_root_transposed(self, rows: Floats) -> Floats:
        """Return Sᵀ applied to each of `rows`."""
        return (
            self._map_priors("apply_root_transposed", rows)
            if self._dense_root is None
            else rows @ self._dense_root.T
        )

    def solve_root_transposed(self, rows: Floats) -> Floats:
        """Return S⁻ᵀ applied to each of `rows`."""
        return self._map_priors("solve_root_transposed", rows)

    def compute_scales(self, z: Floats, x: Floats) -> Floats:
        """Return the diagonal factor of dx/dz, at `x` = transform_latent(`z`)."""
        return self._map_priors("compute_scales", z, x, x=x)

    def to_natural(self, x: Floats) -> Floats:
        """Return `x`, with its logarithm in the entries whose prior is logarithmic."""
        return np.log(x, out=x.copy(), where=self.logarithmic_mask)

    def to_flat(self, z: Floats) -> Floats:
        """Return coordinates of unit variance, in which `to_natural` is affine if `is_affine`.

        A bounded prior is uniform in them, and models are smoother in them than in z.
        """
        return np.where(self.bounded_mask, FLAT_BOUND * erf(z / np.sqrt(2)), z)

    def compute_flat_derivatives(self, z: Floats) -> Floats:
        """Return the elementwise derivative of `to_flat` at `z`."""
        return np.where(self.bounded_mask, FLAT_BOUND * np.sqrt(2 / np.pi) * np.exp(-(z**2) / 2), 1)

    def from_flat(self, flat: Floats) -> Floats:
        """Return z for the coordinates `flat`: the inverse of `to_flat`."""
        return np.where(self.bounded_mask, np.sqrt(2) * erfinv(flat / FLAT_BOUND), flat)

    def compute_natural_scales(self, z: Floats) -> Floats:
        """Return the diagonal factor of the derivative of `to_natural` with respect to `z`."""
        x = self.transform_latent(z)
        return self._map_priors("compute_scales", z, x, x=x) / np.where(self.logarithmic_mask, x, 1)

    @property
    def volumes(self) -> Floats:
        """The weight of each entry in an integral over its field."""
        return self.blocks.collect_values("volumes")

    def compute_jacobian(self, z: Array) -> Array:
        """Return dx/dz, shape (..., dim, dim)."""
        xp = get_backend(z).xp
        return self.apply_adjoint(z, xp.broadcast_to(xp.eye(self.dim), (*z.shape, self.dim)))

    def sample_sobol(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` rows of z, of which every prefix covers the prior evenly."""
        return ndtri(np.clip(generate_sobol(self.dim, count, rng), 1e-9, 1 - 1e-9))
