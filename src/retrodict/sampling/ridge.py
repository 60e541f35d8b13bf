"""A proposal for a thin curved ridge, which no practical normal mixture can follow.

The *pivots* are the unknowns that the data determine once the other, *free*, unknowns are given.
Their conditional Laplace approximation defines coordinates y, in which the pivots are standardised
and the free unknowns are unchanged. The ridge is straight in y, so AMIS fits a mixture there.

The map is triangular, with a known determinant, so the proposal's density is exact even where the
approximation is poor. It takes about 15 evaluations a point, and so suits an emulator.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import (
    Flags,
    Floats,
    Ints,
    compute_triangular_factor,
    split_for_cache,
)
from retrodict.numerics.points import compute_distances
from retrodict.probability.mixture import Mixture
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.amis import AmisResult, ProposalDensity, fit_proposal
from retrodict.sampling.fitting import refit_mixture

MIN_PIVOT_PRECISION = 16.0  # relative to the prior's, given the free unknowns
OFF_RIDGE_DISTANCE = 4.0  # in conditional standard deviations, beyond a typical draw
MAX_ITERATIONS, ENERGY_TOLERANCE, MAX_STEP = 10, 0.5, 1.0  # of Gauss–Newton; the step is in z
DIFFERENCE_STEP = 0.1  # in conditional standard deviations at the best mode
DEFENSIVE_WEIGHT = 0.03  # of the prior and the modes, which bound the importance weights
FITTED_DRAW_COUNT, BUFFER_SIZE = 500, 512


def select_pivots(precision: Floats) -> Ints:
    """Return the indices that pivoted Cholesky selects from `precision`, shape (dim, dim).

    Each has a pivot of at least `MIN_PIVOT_PRECISION`, and at least one index is left free.
    """
    pivots: list[int] = []
    while len(pivots) < len(precision) - 1 and np.diag(precision).max() >= MIN_PIVOT_PRECISION:
        pivots.append(k := int(np.diag(precision).argmax()))
        precision = precision - np.outer(precision[k], precision[k] / precision[k, k])
    return np.array(pivots, np.intp)


class Conditional(NamedTuple):
    """The Laplace approximation of the pivots, at each of several values of the free unknowns."""

    means: Floats  # (count, pivots)
    roots: Floats  # (count, pivots, pivots): triangular R, with RᵀR the precision

    @property
    def log_determinants(self) -> Floats:
        """log |det R|, shape (count,)."""
        return np.log(np.abs(np.diagonal(self.roots, axis1=1, axis2=2))).sum(axis=1)


class RidgeCoordinates:
    """The map between z and y for `posterior`, and the posterior's energy in y.

    `precision` is the Gauss–Newton Hessian at the best mode. `anchors` are rows of z on the ridge,
    of which the first is that mode. `initial_fit` is its Laplace approximation in y.
    """

    is_local = False

    def __init__(
        self, posterior: Posterior, pivots: Ints, precision: Floats, anchors: Floats
    ) -> None:
        self._posterior, self._pivots, self._anchors = posterior, pivots, anchors
        self.dim = dim = posterior.dim
        self._free = free = np.setdiff1d(np.arange(dim), pivots)
        self._steps = DIFFERENCE_STEP / np.sqrt(np.diag(precision)[pivots])
        self._offsets = np.vstack([np.zeros(dim), self._steps[:, None] * np.eye(dim)[pivots]])
        # Any noise is treated as the normal one that matches it at the mode.
        (residuals,) = posterior.compute_residuals(anchors[:1])
        self._weight_residuals = posterior.build_fisher_factor(residuals) or np.asarray
        weighted, offset = posterior.build_least_squares(residuals[:, None], residuals).T
        self._shift = offset - weighted
        order = np.r_[pivots, free]
        root = np.linalg.cholesky(precision[np.ix_(order, order)]).T
        self._free_root = root[len(pivots) :, len(pivots) :]  # of the marginal precision
        mean, factor = np.zeros(dim), np.eye(dim)
        mean[free], factor[np.ix_(free, free)] = anchors[0, free], np.linalg.inv(self._free_root)
        self.initial_fit = Mixture(mean[None], factor[None], np.zeros(1))
        self._cache: tuple[bytes, Conditional] | None = None

    def _select_starts(self, points: Floats) -> Floats:
        """Return `points` with the pivots of the anchor that is nearest in the free unknowns."""
        anchors, z = self._anchors, points.copy()
        distances = compute_distances(*(a[:, self._free] @ self._free_root.T for a in (z, anchors)))
        z[:, self._pivots] = anchors[distances.argmin(axis=1)][:, self._pivots]
        return z

    def _factorise_energy(self, z: Floats) -> Floats:
        """Return [R, c] for each row of `z`: a step s of the pivots has the energy |c + R s|²/2."""
        posterior, count = self._posterior, len(self._pivots)
        points = (z[:, None] + self._offsets).reshape(-1, self.dim)
        rows = posterior.compute_residuals(points).reshape(len(z), 1 + count, -1)
        rows = self._weight_residuals(rows) + self._shift
        residuals, slopes = rows[:, 0], (rows[:, 1:] - rows[:, :1]) / self._steps[:, None]
        data_rows = np.concatenate([slopes, residuals[:, None]], axis=1).swapaxes(1, 2)
        data_rows[~np.isfinite(np.square(data_rows).sum(axis=(1, 2)))] = 0  # the prior remains
        identity = np.broadcast_to(np.eye(count), (len(z), count, count))
        prior_rows = np.concatenate([identity, z[:, self._pivots, None]], axis=2)
        factors = compute_triangular_factor(np.concatenate([data_rows, prior_rows], axis=1))
        factors = factors[:, :count]
        return factors * np.sign(np.diagonal(factors, axis1=1, axis2=2))[..., None]

    def _iterate_pivots(self, z: Floats) -> Conditional:
        """Return the result of Gauss–Newton from the rows of `z`, each of which stops by itself."""
        count, rows = len(self._pivots), np.arange(len(z))
        roots = np.empty((len(z), count, count))
        for _ in range(MAX_ITERATIONS):
            factors = self._factorise_energy(z[rows])
            roots[rows], offsets = factors[..., :count], factors[..., count]
            steps = -np.linalg.solve(roots[rows], offsets[..., None])[..., 0]
            steps /= np.maximum(1, np.abs(steps).max(axis=1, keepdims=True) / MAX_STEP)
            z[rows[:, None], self._pivots] += steps
            if not len(rows := rows[compute_half_square(offsets) > ENERGY_TOLERANCE]):
                break
        return Conditional(z[:, self._pivots], roots)

    def approximate_pivots(self, points: Floats) -> Conditional:
        """Return the approximation at the free unknowns of `points`, which are rows of z or y."""
        key = points[:, self._free].tobytes()
        if self._cache is None or self._cache[0] != key:
            z, row_size = self._select_starts(points), self._posterior.evaluator.size
            parts = [self._iterate_pivots(z[rows]) for rows in split_for_cache(len(z), row_size)]
            self._cache = key, Conditional(*map(np.concatenate, zip(*parts, strict=True)))
        return self._cache[1]

    def to_z(self, y: Floats) -> Floats:
        """Return z for the rows of `y`."""
        (means, roots), z = self.approximate_pivots(y), y.copy()
        z[:, self._pivots] = means + np.linalg.solve(roots, y[:, self._pivots, None])[..., 0]
        return z

    def to_y(self, z: Floats) -> Floats:
        """Return y for the rows of `z`."""
        (means, roots), y = self.approximate_pivots(z), z.copy()
        y[:, self._pivots] = np.einsum("nij,nj->ni", roots, z[:, self._pivots] - means)
        return y

    def compute_energy(self, y: Floats) -> Floats:
        """Return the negative log-density of the posterior in y at each row, up to a constant."""
        energy = self._posterior.compute_energy(self.to_z(y))
        return energy + self.approximate_pivots(y).log_determinants

    def find_off_ridge(self, z: Floats) -> Flags:
        """Return a mask of the rows of `z` whose pivots are far from their conditional mean."""
        distances = np.linalg.norm(self.to_y(z)[:, self._pivots], axis=1)
        return distances > np.sqrt(len(self._pivots)) + OFF_RIDGE_DISTANCE


class RidgeProposal:
    """A density in z: `straight` in the `coordinates` y, mixed with `defensive` in z.

    Draws are made `BUFFER_SIZE` at a time with their densities, since a small batch is slow to map.
    """

    def __init__(
        self, coordinates: RidgeCoordinates, straight: ProposalDensity, defensive: Mixture
    ) -> None:
        self._coordinates, self._straight, self._defensive = coordinates, straight, defensive
        # Rows of z, each followed by its log-density: those not yet returned, and the last ones.
        self._buffer = self._latest = np.empty((0, coordinates.dim + 1))

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` draws, shape (count, dim)."""
        if (missing_count := count - len(self._buffer)) > 0:
            size = max(missing_count, BUFFER_SIZE)
            is_defensive = rng.random((size, 1)) < DEFENSIVE_WEIGHT
            points = np.where(
                is_defensive, self._defensive.sample(size, rng), self._straight.sample(size, rng)
            )
            # All rows are mapped, so that their densities reuse the cached approximation.
            z = np.where(is_defensive, points, self._coordinates.to_z(points))
            self._buffer = np.vstack([self._buffer, np.c_[z, self.compute_log_density(z)]])
        self._latest, self._buffer = np.split(self._buffer, [count])
        return self._latest[:, :-1].copy()

    def compute_log_density(self, z: Floats) -> Floats:
        """Return the log-density at each row of `z`."""
        if np.array_equal(z, self._latest[:, :-1]):
            return self._latest[:, -1].copy()
        log_straight = self._straight.compute_log_density(self._coordinates.to_y(z))
        log_straight += self._coordinates.approximate_pivots(z).log_determinants
        return np.logaddexp(
            np.log1p(-DEFENSIVE_WEIGHT) + log_straight,
            np.log(DEFENSIVE_WEIGHT) + self._defensive.compute_log_density(z),
        )


def fit_ridge_proposal(
    coordinates: RidgeCoordinates,
    laplace: Mixture,
    sample_rml: Callable[[int], Floats],
    rng: np.random.Generator,
    initial_points: Floats | None = None,
) -> AmisResult:
    """Return a `RidgeProposal` in `coordinates`, with its importance samples.

    The other parameters are those of `fit_proposal`. They and the result are in z.
    """
    result = fit_proposal(
        coordinates,
        coordinates.initial_fit,
        lambda count: coordinates.to_y(sample_rml(count)),
        rng,
        initial_points=None if initial_points is None else coordinates.to_y(initial_points),
    )
    defensive = Mixture.from_mixtures(
        (1.0, laplace.with_heavy_tails(2 + laplace.dim, evenness=0.7)),
        (1.0, Mixture.build_standard_normal(laplace.dim)),
    )
    result = result._replace(
        proposal=RidgeProposal(coordinates, result.proposal, defensive),
        z=coordinates.to_z(result.z),
        rml_samples=coordinates.to_z(result.rml_samples),
    )
    draws = result.resample_draws(FITTED_DRAW_COUNT, rng)
    return result._replace(fit=refit_mixture(laplace, draws, np.ones(len(draws)), split_rounds=1))
