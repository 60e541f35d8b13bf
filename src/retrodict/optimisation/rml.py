"""Randomised maximum likelihood (RML): fits to perturbed data (Oliver et al. 1996).

RML samples are exact posterior draws only for a linear model. But they cover the whole of a thin
curved ridge, where neither importance sampling nor a random walk would detect the parts that it
misses.
"""

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.gauss_newton import run_descents
from retrodict.optimisation.trust_region import TrustRegionBatch
from retrodict.probability.mixture import Mixture

MAX_ITERATIONS = 25
MIN_ACTIVE_FRACTION = 0.03  # of the descents; smaller batches are not worth their overhead
ENERGY_TOLERANCE = 0.05
MAX_BATCH_ELEMENTS = 2**22


def sample_rml(
    posterior: Posterior, laplace: Mixture, count: int, rng: np.random.Generator
) -> Floats:
    """Return z, shape (up to `count`, dim), slightly overdispersed relative to `posterior`.

    `laplace` supplies starts, and `rng` the perturbations. A start that fails gives no row.
    """
    dim, data_count = posterior.dim, posterior.evaluator.size
    inflation = 1 + 0.5 / np.sqrt(dim)
    batch_size = max(1, MAX_BATCH_ELEMENTS // (data_count + dim * dim))
    batches = []
    fisher_factor = (
        None
        if posterior.likelihood.is_quadratic
        else posterior.build_fisher_factor(posterior.compute_residuals(laplace.means[:1])[0])
    )
    for size in map(len, np.array_split(np.arange(count), -(-count // batch_size))):
        centres = inflation * rng.standard_normal((size, dim))
        shifts = inflation * rng.standard_normal((size, data_count))
        shifts = fisher_factor.simulate_errors(shifts) if fisher_factor else shifts
        shifts *= posterior.likelihood.observed_mask
        starts = laplace.with_heavy_tails(30, evenness=0.5).sample(size, rng)
        # Descents converge slowly along a curved ridge, so half start from the prior, and half take
        # a forced step along the ridge's tangent.
        if not posterior.is_local:
            starts[::2] = centres[::2]
        descents = TrustRegionBatch(
            posterior, starts, ENERGY_TOLERANCE, centres=centres, shifts=shifts
        )
        descents.force_steps(np.arange(1, size, 2))
        run_descents(descents, MAX_ITERATIONS, min_active_fraction=MIN_ACTIVE_FRACTION)
        batches.append(descents.z[np.isfinite(descents.energy)])
    return np.concatenate(batches)
