"""Noise models for counts."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from retrodict.numerics.arrays import Floats, Ints, require_all, validate_positive_number
from retrodict.probability.conversion import is_distribution
from retrodict.probability.counts import DISPERSION_NAME, CountLikelihood
from retrodict.probability.datum_noise import (
    DatumNoise,
    Selection,
    convert_noise_prior,
    require_element_limit,
)
from retrodict.probability.groups import GroupQuadrature
from retrodict.probability.priors import Prior

MAX_COUNT = 2**53  # above it, float64 cannot tell whole numbers apart
MAX_CENSORED_COUNT = 10**6  # up to which JAX's tail probabilities are accurate


@dataclass(frozen=True, eq=False)
class CountNoise(DatumNoise):
    """The validation that the models of counts share."""

    def _validate_data(self, data: Floats, sides: Ints) -> None:
        counts = np.nan_to_num(data)
        for valid_mask, rule in [
            (counts >= 0, "a count cannot be negative. Use NaN for a missing count"),
            (counts <= MAX_COUNT, f"a count must be at most {MAX_COUNT:.1e}"),
            (counts % 1 == 0, "a count must be a whole number. Scale the model, and not the data"),
            ((sides >= 0) | (counts > 0), "its censoring is −1, and no count lies below 0"),
            (
                (sides == 0) | (counts <= MAX_CENSORED_COUNT),
                f"a censored count must be at most {MAX_CENSORED_COUNT:,}",
            ),
        ]:
            require_all(valid_mask, data, "data", rule)


@dataclass(frozen=True, eq=False)
class PoissonNoise(CountNoise):
    """Counts whose mean and variance are both the model's prediction.

    censoring: for each datum, −1 if the true count is less than it, +1 if greater, and else 0.
    """

    def _build_selected(self, selection: Selection) -> CountLikelihood:
        return CountLikelihood(selection.values, sides=selection.sides, groups=selection.groups)


@dataclass(frozen=True, eq=False)
class NegativeBinomialNoise(CountNoise):
    """Counts whose mean is the model's prediction, with the variance mean + mean² / `dispersion`.

    dispersion: a number, or a prior. An unknown one is reported as `noise_dispersion`. The larger
        it is, the closer the counts are to Poisson's.
    groups: a label for each datum, as for `GaussianNoise`. Each has its own unknown dispersion.
    censoring: as for `PoissonNoise`.
    """

    dispersion: Any
    _: KW_ONLY
    groups: Any = None

    _PER_DATUM_ARGUMENTS = ("censoring", "groups")

    def _validate_arguments(self) -> None:
        self._set_attribute(
            "dispersion",
            convert_noise_prior(self.dispersion, DISPERSION_NAME)
            if is_distribution(self.dispersion)
            else validate_positive_number(self.dispersion, "The noise's dispersion"),
        )
        self._validate_groups("dispersion")

    def _build_selected(self, selection: Selection) -> CountLikelihood:
        *_, counts, groups, sides = selection
        dispersion, quadrature = self.dispersion, None
        if isinstance(dispersion, Prior):
            quadrature = GroupQuadrature(dispersion, groups, sides == 0)
            dispersion = dispersion.transform_latent(np.zeros(1))[0]
        likelihood = CountLikelihood(
            counts,
            sides=sides,
            groups=groups,
            dispersion=np.full(groups.count, dispersion),
            quadrature=quadrature,
        )
        require_element_limit(
            likelihood.elements_per_row, len(counts), "Give its dispersion as a number."
        )
        return likelihood
