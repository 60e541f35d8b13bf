"""Normal noise with a sparse correlation, which is factorised block by block."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy

from retrodict.numerics.arrays import factorise_covariance
from retrodict.probability.additive import AdditiveLikelihood, Covariance
from retrodict.probability.composite import CompositeLikelihood, Part
from retrodict.probability.correlated import partition_covariance
from retrodict.probability.datum_noise import Selection
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.noise import GaussianNoise


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockNoise(GaussianNoise):
    """Noise with a known `sd` for each datum, and the off-diagonal entries of sparse `covariance`.

    A censored datum is independent of the others. `description` begins an `InputError`.
    """

    covariance: Any = field(repr=False)
    description: str

    def _build_selected(self, selection: Selection) -> Likelihood:
        rows, deviations = np.flatnonzero(selection.mask), selection.select_values(self.sd)
        keep_uncensored = scipy.sparse.diags_array(1.0 * (selection.sides == 0))
        matrix = (keep_uncensored @ self.covariance[rows][:, rows] @ keep_uncensored).tocsr()
        if not (blocks := partition_covariance(matrix, self.description)):
            return super()._build_selected(selection)
        parts, independent_mask = [], np.ones(len(rows), bool)
        for indices in blocks:
            block = matrix[indices][:, indices].toarray()
            covariance = Covariance(block, factorise_covariance(block, self.description))
            likelihood = AdditiveLikelihood(selection.values[indices], covariance=covariance)
            parts.append(Part("", indices, likelihood))
            independent_mask[indices] = False
        if len(indices := np.flatnonzero(independent_mask)):
            noise = GaussianNoise(sd=deviations[indices], censoring=selection.sides[indices])
            parts.append(Part("", indices, noise.build_likelihood(selection.values[indices])))
        return CompositeLikelihood(parts, len(rows))
