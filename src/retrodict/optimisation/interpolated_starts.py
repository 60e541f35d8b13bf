"""Further starts for a slow black box, from an interpolant of all its runs across the prior."""

from collections.abc import Sequence

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics import kriging
from retrodict.numerics.arrays import Floats
from retrodict.numerics.points import select_farthest_points
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.probability.residual_likelihood import compute_half_square

MAX_DIM, MAX_OUTPUTS, MAX_SITES = 8, 24, 200
MAX_MISFIT = 1e30  # of a run that is interpolated; products of larger residuals overflow
START_COUNT, ITERATION_COUNT, MAX_NEW_STARTS = 64, 25, 2
MIN_SEPARATION = 0.1  # in prior standard deviations; the interpolant cannot resolve closer minima
MAX_EXCESS_FRACTION = 0.02  # of the median misfit, by which a minimum may exceed the best


def select_surrogate_starts(
    posterior: Posterior, rng: np.random.Generator, modes: Sequence[Optimum]
) -> Floats:
    """Return the interpolant's low minima that are separate from `modes`, without any solve."""
    prior, cached_solves, dim = posterior.prior, posterior.evaluator.cached_solves, posterior.dim
    if dim > MAX_DIM or len(cached_solves) < 4 * dim + 4:
        return np.empty((0, dim))
    sites = prior.to_flat(
        np.clip(prior.invert_transform(np.array([solve.x for solve in cached_solves])), -9, 9)
    )
    selected = select_farthest_points(sites, MAX_SITES, sites[:0])
    residuals = posterior.whiten_outputs(np.array([cached_solves[i].y for i in selected]))
    misfits = compute_half_square(residuals)
    is_usable = misfits < MAX_MISFIT
    if is_usable.sum() < 4 * dim + 4:
        return np.empty((0, dim))
    selected = selected[is_usable]
    residuals = residuals[is_usable]
    median_misfit = np.median(misfits[is_usable])
    residuals = residuals @ np.linalg.svd(residuals, full_matrices=False)[2][:MAX_OUTPUTS].T
    interpolant = kriging.fit_interpolant(
        sites[selected], residuals, np.ones(len(selected), bool)
    ).interpolant

    def compute_energy(z: Floats) -> Floats:
        """Return the interpolated energy at the rows of `z`."""
        return compute_half_square(interpolant(prior.to_flat(z))) + compute_half_square(z)

    z = 1.3 * prior.sample_sobol(START_COUNT, rng)
    damping = np.full(START_COUNT, 1e-3)
    identity = np.eye(dim)
    for _ in range(ITERATION_COUNT):
        point = interpolant.evaluate_at(prior.to_flat(z))
        flat_derivatives = prior.compute_flat_derivatives(z)
        jacobians = np.stack(
            [
                point.apply_adjoint(np.tile(e, (START_COUNT, 1))) * flat_derivatives
                for e in np.eye(residuals.shape[1])
            ],
            1,
        )
        hessian = jacobians.swapaxes(1, 2) @ jacobians + identity
        hessian += damping[:, None, None] * np.trace(hessian, 0, 1, 2)[:, None, None] * identity
        gradient = np.einsum("nij,ni->nj", jacobians, point.values) + z
        trial = np.clip(z - np.linalg.solve(hessian, gradient[..., None])[..., 0], -3.5, 3.5)
        improved_mask = compute_energy(trial) < compute_energy(z)
        z[improved_mask] = trial[improved_mask]
        damping = np.clip(damping * np.where(improved_mask, 0.1, 8), 1e-12, 1e3)
    centres, energies = np.array([mode.z for mode in modes]), compute_energy(z)
    order = np.argsort(energies)
    minima = list(centres)
    max_energy = compute_energy(centres).min() + 20 + MAX_EXCESS_FRACTION * median_misfit
    for end in z[order[energies[order] < max_energy]]:
        # A point is in a new basin only if a barrier separates it from every known minimum.
        segments = [end + np.linspace(0, 1, 9)[:, None] * (other - end) for other in minima]
        if all(
            np.linalg.norm(segment[-1] - segment[0]) > MIN_SEPARATION
            and (e := compute_energy(segment)).max() > e[[0, -1]].max() + 3
            for segment in segments
        ):
            minima.append(end)
    return np.reshape(minima[len(centres) :][:MAX_NEW_STARTS], (-1, dim))
