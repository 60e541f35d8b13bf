"""Starting points for the optimiser: discrete local minima of screened points, and random ones."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from retrodict.evaluation.audit import build_no_valid_point_error, require_response
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import compute_distances
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.laplace import compute_gauss_newton_factor
from retrodict.probability.residual_likelihood import compute_half_square

SCREENED_PER_START = 8
MAX_INITIAL_FAILURES = 64  # if the model fails at this many first points, the search stops
MIN_LOG10_SCALE = -8  # relative to the prior's width
# Of each prior; a small basin is often in a tail.
START_QUANTILES = (0.01, 0.1, 0.27, 0.6, 0.77, 0.9, 0.99)
MAX_CANDIDATES = 512  # the lowest points, among which local minima are sought


def select_initial_starts(
    posterior: Posterior, rng: np.random.Generator, count: int, initial_points: Floats
) -> Floats:
    """Return `initial_points`, at least eight space-filling points, and the best screened ones.

    Half of the screened points target narrow features under a wide prior: they lie at every scale
    about its centre, and very near its bounds.
    """
    dim, screen_count = posterior.dim, SCREENED_PER_START * count
    z = rng.standard_normal((screen_count, dim))
    z[::2] = posterior.prior.sample_sobol(screen_count // 2, rng)
    z[1::4] *= 10 ** rng.uniform(MIN_LOG10_SCALE, 0, (screen_count // 4, 1))
    shrunk = z[3::4] * 10 ** rng.uniform(MIN_LOG10_SCALE, 0, (screen_count // 4, dim))
    z[3::4] = np.where(posterior.prior.bounded_mask, np.clip(3.5 * z[3::4], -7, 7), shrunk)
    z[1] = 0
    sobol_mask = np.r_[np.zeros(len(initial_points), bool), np.arange(screen_count) % 2 == 0]
    z = np.vstack([initial_points, z])

    misfit = posterior.compute_misfit(z[:MAX_INITIAL_FAILURES])
    if np.isinf(misfit).all():
        raise build_no_valid_point_error(posterior, len(misfit))
    misfit = np.r_[misfit, posterior.compute_misfit(z[MAX_INITIAL_FAILURES:])]
    require_response(posterior, z, misfit)
    valid_indices = np.flatnonzero(np.isfinite(misfit))
    sobol_first = valid_indices[np.argsort(~sobol_mask[valid_indices], kind="stable")]
    space_filling = z[sobol_first[: max(8, count // 2)]]
    minima = find_discrete_minima(z, misfit + compute_half_square(z), count // 2, [])
    return np.unique(np.vstack([initial_points, space_filling, minima]), axis=0)


def select_minimal_starts(
    posterior: Posterior, rng: np.random.Generator, initial_points: Floats
) -> Floats:
    """Return `initial_points`, and eight valid starts: the centre and space-filling points."""
    strata = rng.permuted(np.tile(ndtri(START_QUANTILES), (posterior.dim, 1)), axis=1).T
    sobol_points = posterior.prior.sample_sobol(MAX_INITIAL_FAILURES - 8, rng)
    candidates = np.vstack([initial_points, np.zeros(posterior.dim), strata, sobol_points])
    misfit = np.empty(0)
    while (missing_count := len(initial_points) + 8 - np.isfinite(misfit).sum()) and len(
        misfit
    ) < len(candidates):
        misfit = np.r_[misfit, posterior.compute_misfit(candidates[len(misfit) :][:missing_count])]
    # The model succeeds, or responds to its parameters, in only a small part of the prior.
    if missing_count or not np.ptp(misfit[np.isfinite(misfit)]):
        return select_initial_starts(posterior, rng, 8, initial_points)
    return candidates[: len(misfit)][np.isfinite(misfit)]


def select_global_starts(
    posterior: Posterior, rng: np.random.Generator, count: int, screen_count: int
) -> Floats:
    """Return up to `count` of `screen_count` Sobol points, independently of any known mode."""
    z = posterior.prior.sample_sobol(screen_count, rng)
    energy = posterior.compute_energy(z)
    space_filling = z[np.isfinite(energy)][: count // 3]
    return np.unique(
        np.vstack([space_filling, find_discrete_minima(z, energy, count - len(space_filling), [])]),
        axis=0,
    )


def select_local_starts(
    posterior: Posterior, rng: np.random.Generator, count: int, modes: Sequence[Optimum]
) -> Floats:
    """Return starts at every scale around `modes`, on lines through two, and along single axes."""
    dim, screen_count = posterior.dim, SCREENED_PER_START * count
    mode_index = rng.integers(len(modes), size=screen_count)
    other_index = (mode_index + 1 + rng.integers(max(len(modes) - 1, 1), size=screen_count)) % len(
        modes
    )
    centres, z = np.array([mode.z for mode in modes]), rng.standard_normal((screen_count, dim))
    along_axis = np.where(
        np.arange(dim) == rng.integers(dim, size=(screen_count, 1)), z, centres[mode_index]
    )
    between = centres[mode_index] + rng.uniform(-0.5, 1.5, (screen_count, 1)) * (
        centres[other_index] - centres[mode_index]
    )
    for k in np.unique(mode_index):
        factor = compute_gauss_newton_factor(modes[k])
        scales = (2 / np.linalg.norm(factor, axis=0)) ** rng.uniform(
            size=(np.sum(mode_index == k), 1)
        )
        z[mode_index == k] = centres[k] + (z[mode_index == k] * scales) @ factor.T
    z[::3] = along_axis[::3] if dim > 1 else z[::3]
    z[1::3] = between[1::3] if len(modes) > 1 else z[1::3]
    energy = posterior.compute_energy(z)
    random_starts = z[np.isfinite(energy)][: count // 4]
    # a basin between two modes is unreachable from outside.
    midpoints = (centres[1:] + centres[:-1])[: count // 2] / 2
    return np.vstack(
        [
            random_starts,
            midpoints,
            find_discrete_minima(z, energy, count - len(random_starts), modes),
        ]
    )


def select_mirror_starts(
    posterior: Posterior, rng: np.random.Generator, count: int, modes: Sequence[Optimum]
) -> Floats:
    """Return up to `count` copies of `modes` with two parameters exchanged or one negated.

    These are common symmetries of models.
    """
    prior, screen_count = posterior.prior, SCREENED_PER_START * count
    first, second = np.triu_indices(prior.dim)
    mode_index, pair = np.divmod(
        rng.permutation(len(modes) * len(first))[:screen_count], len(first)
    )
    x = prior.transform_latent(np.array([mode.z for mode in modes]))[mode_index]
    rows, i, j = np.arange(len(x)), first[pair], second[pair]
    x[rows, i], x[rows, j] = x[rows, j], np.where(i == j, -1, 1) * x[rows, i]
    z = prior.invert_transform(x)
    z = z[
        compute_half_square(z) < 20 + prior.dim + max(compute_half_square(mode.z) for mode in modes)
    ]
    return find_discrete_minima(z, posterior.compute_energy(z), count, modes, neighbour_count=0)


def find_discrete_minima(
    z: Floats, energy: Floats, count: int, known_modes: Sequence[Optimum], neighbour_count: int = 6
) -> Floats:
    """Return up to `count` rows of `z` whose `energy` is below their neighbours', lowest first.

    Points near `known_modes` are excluded.
    """
    z, energy, dim = z[np.isfinite(energy)], energy[np.isfinite(energy)], z.shape[1]
    candidates = np.argsort(energy)[:MAX_CANDIDATES]
    for mode in known_modes:
        candidates = candidates[
            compute_half_square((z[candidates] - mode.z) @ mode.root.T) > 10 + 2 * dim
        ]
    if candidates.size:
        neighbour_count = min(neighbour_count, 2 * dim, len(z) - 1)
        order = np.argpartition(compute_distances(z[candidates], z), neighbour_count, axis=1)
        nearest = order[:, : neighbour_count + 1]
        candidates = candidates[energy[candidates] <= energy[nearest].min(axis=1)]
    return z[candidates[:count]]
