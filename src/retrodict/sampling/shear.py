"""A volume-preserving change of coordinates that straightens a curved ridge.

The ridge runs along a few of the parameters, and the shear shifts the others by a function of
those. Like the reference, it is fitted to the energy's gradients, which reveal curvature better
than draws do.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.numerics.randomised import compute_gram_eigenpairs
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.refit import compute_remainder, refit_reference

# The remainder's mean square along a direction, above which it is significant.
MIN_REMAINDER_VARIANCE = 0.05
MAX_CURVED_DIRECTIONS, MAX_SHEAR_AXES, MAX_DRAWS = 12, 4, 400
ALTERNATIONS = 3
DAMPING = 1e-6
MAX_BOUNDED_Z = 2.0  # beyond this, a polynomial in the flat coordinate would grow exponentially
MAX_RIDGE_ASPECT = 2.0  # the square of a ridge's length over its thickness, in z
MAX_AXIS_RATIO = 0.85  # of the remainder after adding a parameter to that before
DEGREES, MAX_DEGREE_RATIO, DRAWS_PER_TERM = (3, 4), 0.6, 15  # likewise for a degree above 2


class Axes(NamedTuple):
    """Selected parameters: the `rows` that extract their z, and a mask of the bounded priors."""

    rows: Floats
    bounded_mask: Flags

    def select_axes(self, selection: Ints | Flags | list[int]) -> "Axes":
        """Return the axes at `selection`, which is indices or a mask."""
        return Axes(self.rows[selection], self.bounded_mask[selection])

    def to_flat(self, y: Floats) -> tuple[Floats, Floats]:
        """Return the parameters' flat coordinates at `y`, and their derivatives in z.

        A bounded prior is uniform on (−1, 1) in its flat coordinate.
        """
        (xp, special, _), s = get_backend(y), y @ self.rows.T
        derivatives = xp.where(self.bounded_mask, np.sqrt(2 / np.pi) * xp.exp(-(s**2) / 2), 1)
        return xp.where(self.bounded_mask, special.erf(s / np.sqrt(2)), s), derivatives

    def needs_shear(self, reference: LowRankGaussian) -> bool:
        """Return whether `reference` has a long thin ridge along a bounded parameter.

        Whitening curves such a ridge.
        """
        rows = self.rows[self.bounded_mask]
        widths = np.linalg.norm(reference.scale_rows(rows, reference.scales), axis=1)
        return bool(
            (widths**2 * np.sqrt(reference.compute_squared_distance(rows)) > MAX_RIDGE_ASPECT).any()
        )


@dataclass(frozen=True, eq=False)
class Shear:
    """The map z = y + f `shift_directions`, where f depends only on `axes`, which it preserves.

    f is affine in their z, plus a polynomial in their flat coordinates. Radial basis functions
    would fit the draws as well, but extrapolate badly in the tails, and trap a chain there.
    """

    axes: Axes
    shift_directions: Floats  # (shifts, dim)
    centre: Floats  # (axes,)
    powers: Ints  # (monomials, axes)
    weights: Floats  # (monomials + axes + 1, shifts)

    def compute_offset(self, y: Floats) -> Floats:
        """Return z − y. The argument may be y or z, since they agree along `axes`."""
        return self._compute_features(y) @ self.weights @ self.shift_directions

    def transform_gradient(self, y: Floats, gradient: Floats) -> Floats:
        """Return the gradient with respect to `y`, given the `gradient` with respect to z."""
        feature_gradient = gradient @ self.shift_directions.T @ self.weights.T
        return (
            gradient
            + (feature_gradient[:, None] @ self._differentiate_features(y))[:, 0] @ self.axes.rows
        )

    def fit_reference(
        self, reference: LowRankGaussian, z: Floats, gradients: Floats
    ) -> tuple[LowRankGaussian, float]:
        """Return `reference` refitted in y, and the sum of squares of its remainder."""
        y, y_gradients = z - self.compute_offset(z), self.transform_gradient(z, gradients)
        reference = _refit_twice(reference, y, y_gradients)
        return reference, float(np.sum(compute_remainder(reference, y, y_gradients) ** 2))

    def _compute_features(self, y: Floats) -> Floats:
        """Return the monomials, the linear terms and a constant, shape (rows, features)."""
        monomials = ((self.axes.to_flat(y)[0] - self.centre)[:, None] ** self.powers).prod(axis=-1)
        return get_backend(y).xp.hstack([monomials, y @ self.axes.rows.T, np.ones((len(y), 1))])

    def _differentiate_features(self, y: Floats) -> Floats:
        """Return the features' derivatives in the z of `axes`, shape (rows, features, axes)."""
        (flat, flat_derivatives), axis_count = self.axes.to_flat(y), self.powers.shape[1]
        lowered = np.maximum(self.powers[:, None] - np.eye(axis_count, dtype=int), 0)
        monomials = ((flat - self.centre)[:, None, None] ** lowered).prod(axis=-1)
        affine = np.eye(axis_count + 1, axis_count)[None].repeat(len(y), axis=0)
        return get_backend(y).xp.concatenate(
            [monomials * (self.powers * flat_derivatives[:, None]), affine], axis=1
        )

    @classmethod
    def from_draws(
        cls, axes: Axes, z: Floats, gradients: Floats, degree: int
    ) -> tuple[Self, float]:
        """Return the shear of `degree` along `axes`, and its remainder's sum of squares.

        `z` and `gradients` must be in a few, approximately whitened coordinates.
        """
        axis_count, dim = axes.rows.shape
        powers = np.array(list(product(range(degree + 1), repeat=axis_count)))
        affine_mask = powers.sum(axis=1) <= 1
        powers = powers[
            (powers.sum(axis=1) <= degree) & (~affine_mask | (powers @ axes.bounded_mask > 0))
        ]
        monomial_count, directions = len(powers), np.linalg.svd(axes.rows)[2][axis_count:]
        weights = np.zeros((monomial_count + axis_count + 1, len(directions)))
        shear = cls(axes, directions, axes.to_flat(z)[0].mean(axis=0), powers, weights)
        monomials, affine = np.hsplit(features := shear._compute_features(z), [monomial_count])
        # Removes the monomials' affine trend.
        detrending = np.vstack([np.eye(monomial_count), -np.linalg.lstsq(affine, monomials)[0]])
        values = features @ detrending
        derivatives = detrending.T @ shear._differentiate_features(z) @ axes.rows
        reference = LowRankGaussian(z.mean(axis=0), np.eye(dim), np.ones(dim))
        for _ in range(ALTERNATIONS):  # given the reference, the remainder is linear in the weights
            scaled_derivatives = reference.scale_rows(derivatives, reference.scales)
            design = np.einsum("rfd,ro->ford", scaled_derivatives, gradients @ directions.T)
            scaled_directions = reference.scale_rows(directions, 1 / reference.scales)
            design += np.einsum("rf,od->ford", values, scaled_directions)
            design = design.reshape(monomial_count * len(directions), -1)
            gram = design @ design.T
            target = -design @ compute_remainder(reference, z, gradients).ravel()
            weights = np.linalg.solve(gram + np.diag(DAMPING * gram.diagonal() + 1e-300), target)
            shear = replace(shear, weights=detrending @ weights.reshape(monomial_count, -1))
            reference, remainder_squares = shear.fit_reference(reference, z, gradients)
        return shear, remainder_squares


def _refit_twice(reference: LowRankGaussian, z: Floats, gradients: Floats) -> LowRankGaussian:
    """Return `reference` refitted twice, since each refit retains part of a possibly poor one."""
    return refit_reference(
        refit_reference(reference, z, gradients).reference, z, gradients
    ).reference


def _select_shear(
    candidates: Axes, z: Floats, gradients: Floats, min_squares: float
) -> Shear | None:
    """Return the best shear along some of `candidates`, or None if none reduces the remainder.

    Axes are added greedily, and then the degree is raised, while each step sufficiently reduces
    `min_squares`, the remainder's smallest sum of squares so far.
    """
    best: Shear | None = None
    selected: list[int] = []
    remaining = list(range(len(candidates.rows)))
    while remaining and len(selected) + 1 < z.shape[1]:
        fits = {
            i: Shear.from_draws(candidates.select_axes([*selected, i]), z, gradients, 2)
            for i in remaining
        }
        i = min(fits, key=lambda i: fits[i][1])
        if not fits[i][1] < MAX_AXIS_RATIO * min_squares:
            break
        (best, min_squares), selected = fits[i], [*selected, i]
        remaining.remove(i)
    for degree in DEGREES if selected and len(z) >= DRAWS_PER_TERM * 3 ** len(selected) else ():
        shear, squares = Shear.from_draws(candidates.select_axes(selected), z, gradients, degree)
        if not squares < MAX_DEGREE_RATIO * min_squares:
            break
        best, min_squares = shear, squares
    return best


def fit_shear(
    axes: Axes, reference: LowRankGaussian, z: Floats, gradients: Floats, max_fraction: float
) -> tuple[Shear, LowRankGaussian] | None:
    """Return a shear along some of `axes` and its reference, fitted to `z` and `gradients`.

    `gradients` are the energy's. The result is None unless the remainder's sum of squares falls
    below `max_fraction` of its value without a shear.
    """
    z, gradients = (rows[:: -(-len(z) // MAX_DRAWS)] for rows in (z, gradients))
    reference = _refit_twice(reference, z, gradients)  # so this gain is not attributed to the shear
    residual = compute_remainder(reference, z, gradients)
    curved_directions = compute_gram_eigenpairs(
        residual, MIN_REMAINDER_VARIANCE * len(z), MAX_CURVED_DIRECTIONS
    ).vectors
    if len(curved_directions) < 2:  # curvature appears both along the ridge and across it
        return None
    axis_scores = np.linalg.norm(
        reference.scale_rows(residual, 1 / reference.scales) @ axes.rows.T, axis=0
    )
    axes = axes.select_axes(
        np.argsort(-axis_scores * (z @ axes.rows.T).std(axis=0))[:MAX_SHEAR_AXES]
    )
    axes = axes._replace(
        bounded_mask=axes.bounded_mask & (np.abs(z.mean(axis=0) @ axes.rows.T) < MAX_BOUNDED_Z)
    )
    scaled_axes = reference.scale_rows(axes.rows, reference.scales)
    basis = np.linalg.qr(np.vstack([scaled_axes, curved_directions]).T)[0].T
    restriction, prolongation = (
        reference.scale_rows(basis, reference.scales**power) for power in (-1, 1)
    )
    reduced_axes = axes._replace(rows=scaled_axes @ basis.T)
    reduced_shear = _select_shear(
        reduced_axes,
        z @ restriction.T,
        gradients @ prolongation.T,
        np.sum((residual @ basis.T) ** 2),
    )
    if reduced_shear is None:
        return None
    shear_axes = reduced_shear.axes._replace(rows=reduced_shear.axes.rows @ restriction)
    shear = replace(
        reduced_shear,
        axes=shear_axes,
        shift_directions=reduced_shear.shift_directions @ prolongation,
    )
    reference, remainder_squares = shear.fit_reference(reference, z, gradients)
    return (shear, reference) if remainder_squares < max_fraction * np.sum(residual**2) else None
