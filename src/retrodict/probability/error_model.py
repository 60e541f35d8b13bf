"""A surrogate's error as part of the noise (Kaipio and Somersalo 2007; Cui et al. 2019)."""

import numpy as np

from retrodict.numerics.arrays import Flags, Floats
from retrodict.probability.likelihood import Likelihood

MIN_DRAW_COUNT = 8


def select_error_model(
    likelihood: Likelihood, full_outputs: Floats, surrogate_outputs: Floats
) -> Likelihood:
    """Return the likelihood under which a surrogate best matches the full model's `likelihood`.

    Both output arrays have shape (draws, data). Two-fold cross-validation selects between
    `likelihood` itself and its `build_error_models`.
    """
    finite_mask = np.isfinite(full_outputs + surrogate_outputs).all(axis=1)
    full_outputs, surrogate_outputs = full_outputs[finite_mask], surrogate_outputs[finite_mask]
    if len(full_outputs) < MIN_DRAW_COUNT:
        return likelihood
    errors, even_mask = full_outputs - surrogate_outputs, np.arange(len(full_outputs)) % 2 == 0

    def compute_variances(training_mask: Flags) -> list[float]:
        """Return each candidate's variance of the misfit error, outside `training_mask`."""
        full_misfit = likelihood.compute_misfit(full_outputs[~training_mask])
        return [
            np.var(candidate.compute_misfit(surrogate_outputs[~training_mask]) - full_misfit)
            for candidate in [likelihood, *likelihood.build_error_models(errors[training_mask])]
        ]

    best_index = np.add(compute_variances(even_mask), compute_variances(~even_mask)).argmin()
    return likelihood.build_error_models(errors)[best_index - 1] if best_index else likelihood
