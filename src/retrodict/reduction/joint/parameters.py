"""The parameters as a function of a few coordinates v, without the prior that chose them.

A prior is Gaussian in latent values g: the parameters, their logarithms, or for a bounded or a
tabulated one the normal quantile. The coordinates are linear in g.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from retrodict.numerics.arrays import Array, Flags, Floats, Ints, pad_array
from retrodict.numerics.backend import get_backend
from retrodict.probability.joint_prior import JointPrior
from retrodict.reduction.joint.marginals import Marginals, find_tabulated_entries


class Decoder(NamedTuple):
    """Maps v to entries of x, through g = origin + v directions. Its arrays may be traced."""

    origin: Array  # (entries,)
    directions: Array  # (rank, entries)
    logarithmic_mask: Array  # (entries,)
    bounds: Array  # (2, entries): each natural range, zeros if unbounded; (0, entries) if all are
    marginals: Marginals | None = None  # of the entries whose prior is tabulated

    def select_entries(self, entries: Ints) -> Self:
        """Return the decoder of the `entries` of x alone."""
        bounds = self.bounds[:, entries]
        marginals = self.marginals and self.marginals.select_entries(entries)
        return type(self)(
            self.origin[entries],
            np.ascontiguousarray(self.directions[:, entries]),
            self.logarithmic_mask[entries],
            bounds if bounds.any() else bounds[:0],
            marginals if marginals and len(marginals.entries) else None,
        )

    def append_constants(self, values: Floats) -> Self:
        """Return the decoder of x followed by the constant `values`."""
        size = len(self.origin) + len(values)
        padded = {
            name: pad_array(getattr(self, name), size)
            for name in ("directions", "logarithmic_mask", "bounds")
        }
        return self._replace(origin=np.r_[self.origin, values], **padded)

    def __call__(self, v: Array) -> Array:
        """Return x for the coordinates `v`, shape (..., rank)."""
        xp, special, _ = get_backend(v)
        g = self.origin + v @ self.directions
        if len(self.bounds):
            low, high = self.bounds
            g = xp.where(high > low, low + (high - low) * special.ndtr(g), g)
        g = self.marginals.transform_latent(g) if self.marginals else g
        return xp.where(self.logarithmic_mask, xp.exp(xp.where(self.logarithmic_mask, g, 0)), g)

    def compute_latent(self, x: Array) -> Array:
        """Return g − origin for the parameters `x`."""
        xp, special, _ = get_backend(x)
        g = xp.where(self.logarithmic_mask, xp.log(xp.where(self.logarithmic_mask, x, 1)), x)
        if len(self.bounds):
            (low, high), bounded_mask = self.bounds, self.bounds[1] > self.bounds[0]
            fraction = xp.where(
                bounded_mask, (g - low) / xp.where(bounded_mask, high - low, 1), 0.5
            )
            g = xp.where(bounded_mask, xp.clip(special.ndtri(fraction), -9, 9), g)
        return (self.marginals.invert_transform(g) if self.marginals else g) - self.origin

    def compute_derivatives(self, v: Floats) -> Floats:
        """Return dx/dg for each entry, at the coordinates `v`."""
        derivatives = np.where(self.logarithmic_mask, self(v), 1.0)
        g = self.origin + v @ self.directions
        if self.marginals:
            derivatives *= self.marginals.compute_slopes(g)
        if len(self.bounds):
            width = self.bounds[1] - self.bounds[0]
            derivatives *= np.where(width > 0, width * np.exp(-(g**2) / 2) / np.sqrt(2 * np.pi), 1)
        return derivatives


def _find_quantile_entries(prior: JointPrior) -> Flags:
    """Return the mask of the entries whose latent value is the normal quantile."""
    return prior.bounded_mask | find_tabulated_entries(prior)


def _compute_scales(prior: JointPrior) -> Floats:
    """Return the scales in g = origin + scales · S z, where S is the prior's colouring."""
    scales = prior.compute_natural_scales(np.zeros(prior.dim))
    return np.where(_find_quantile_entries(prior), 1, scales)


def _build_decoder(prior: JointPrior, basis: Floats) -> Decoder:
    """Return the decoder of `prior` along the whitened rows of `basis`, without any tables."""
    centre, *ends = (
        prior.to_natural(prior.transform_latent(np.where(prior.bounded_mask, z, 0.0)))
        for z in (0, *ndtri([0, 1]))
    )
    return Decoder(
        np.where(_find_quantile_entries(prior), 0, centre),
        _compute_scales(prior) * prior.apply_root(basis),
        prior.logarithmic_mask,
        np.where(prior.bounded_mask, ends, 0),
    ).select_entries(np.arange(prior.dim))


class Coordinates(NamedTuple):
    """The map v = duals (g − origin) from the parameters, and the `decoder` back to them."""

    decoder: Decoder
    duals: Array  # (rank, dim)

    @classmethod
    def from_prior(cls, prior: JointPrior, basis: Floats) -> Self:
        """Return the coordinates v = basis z, for orthonormal rows in the whitened `prior`."""
        marginals = Marginals.from_prior(prior) if find_tabulated_entries(prior).any() else None
        return cls(
            _build_decoder(prior, basis)._replace(marginals=marginals),
            prior.solve_root_transposed(basis) / _compute_scales(prior),
        )

    def __call__(self, x: Array) -> Array:
        """Return v for the parameters `x`, shape (..., dim)."""
        return self.decoder.compute_latent(x) @ self.duals.T

    def reorder_entries(self, entries: Ints) -> Self:
        """Return the coordinates for parameters permuted by `entries`."""
        return type(self)(self.decoder.select_entries(entries), self.duals[:, entries])

    def express_in_prior(self, prior: JointPrior) -> tuple[Floats, Floats, Floats] | None:
        """Return `basis, offset, matrix` with v = offset + (basis z) matrix under `prior`.

        The rows of `basis` are orthonormal. Return None if `prior` has other bounds, tables or
        logarithmic entries, so that v is not linear in its z.
        """
        decoder = self.decoder
        prior_decoder = _build_decoder(prior, np.empty((0, prior.dim)))
        if not all(map(np.array_equal, decoder[2:4], prior_decoder[2:4])):
            return None
        marginals = decoder.marginals
        if not (marginals.matches_prior(prior) if marginals else prior.is_affine):
            return None
        q, r = np.linalg.qr(prior.apply_root_transposed(_compute_scales(prior) * self.duals).T)
        signs = np.where(r.diagonal() < 0, -1.0, 1.0)[:, None]
        return signs * q.T, self.duals @ (prior_decoder.origin - decoder.origin), signs * r
