"""How much the data say about each of many named scalars."""

from typing import Any

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior
from retrodict.results.datasets import DatasetSpec

COMPARISON_GROUP = "prior_comparison"
MOST_INFORMED_COUNT = 20


def compare_scalars(prior: JointPrior, z: Floats) -> tuple[dict[str, DatasetSpec], dict[str, Any]]:
    """Return the result's groups and the summary's entries on the named scalars, if they are many.

    `z` holds draws, shape (count, dim). Each scalar is measured by the standard normal quantile
    of its prior probability, in which its prior has mean 0 and standard deviation 1.
    """
    if not prior.layout.has_many_scalars:
        return {}, {}
    names = np.array(prior.layout.scalar_names, object)
    quantiles = prior.blocks.map_priors("standardise_entries", z)
    columns = prior.layout.scalar_entries
    mean, sd = quantiles.mean(axis=0)[columns], quantiles.std(axis=0)[columns]
    # The Kullback–Leibler divergence from the prior of the normal with these moments.
    divergence = (mean**2 + sd**2 - 1) / 2 - np.log(np.maximum(sd, 1e-300))
    order = np.argsort(-divergence, kind="stable")
    variables = {"mean": ("scalar", mean), "sd": ("scalar", sd), "scalar": ("scalar", names)}
    overview = {
        "count": len(names),
        "halved_count": np.count_nonzero(sd <= 0.5),
        "most_informed": names[order[:MOST_INFORMED_COUNT]].tolist(),
    }
    return {COMPARISON_GROUP: DatasetSpec(variables)}, {"scalars": overview}
