"""The data that the prior cannot reach, by the first batch of runs and by the regression."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from retrodict.inference.approximation.base import Estimate
from retrodict.inference.context import InversionContext
from retrodict.inference.reachability import FALSE_ALARM_RATE
from retrodict.results.data_groups import DataLayout
from retrodict.results.row_names import format_data_names

MIN_SCORE = 4.0  # in standard deviations of the prior's predictions, with the noise
MIN_GAP = 2.0  # between a datum and the nearest prediction, in units of the noise
MAX_LISTED_DATA = 100


class UnreachableDatum(NamedTuple):
    """A datum, and the range of the predictions at draws of the prior."""

    name: str
    value: float
    lowest: float
    highest: float


def find_unreachable_data(context: InversionContext, estimate: Estimate) -> list[UnreachableDatum]:
    """Return the worst data that lie beyond every prior run, and far out by the regression.

    A few dozen runs say little about the prior's tails. So a datum must also be improbable under
    the model's linearisation in the posterior, where the runs have come as near to it as they can.
    """
    runs, emulated, likelihood = estimate.runs, estimate.emulated, context.problem.likelihood
    if not (estimate.has_prior_batch and len(prior_indices := runs.batches[0])):
        return []
    centre = runs.residuals[emulated.local].mean(axis=0)
    noise_sds = np.abs(likelihood.build_residual_factor(centre).simulate_errors(1 + 0 * centre))
    noise_sds = np.ones(len(centre)) if likelihood.is_quadratic else noise_sds
    means, variances = emulated.linearise_prior_residuals(centre)
    scores = means / np.sqrt(variances + noise_sds**2)
    sides = np.sign(scores)
    gaps = (sides * runs.residuals[prior_indices]).min(axis=0) / noise_sds
    min_score = max(MIN_SCORE, -ndtri(FALSE_ALARM_RATE / 2 / likelihood.observed_count))
    mask = (abs(scores) > min_score) & (gaps > MIN_GAP) & (likelihood.censoring != sides)
    mask &= likelihood.observed_mask

    layout = DataLayout.from_problem(context.problem, context.counter.returned_axes.outputs)
    outputs = runs.outputs[prior_indices]
    found: list[UnreachableDatum] = []
    for data_set in layout.data_sets:
        indices = np.flatnonzero(mask[data_set.entries])
        indices = indices[np.argsort(-abs(scores[data_set.entries][indices]))][:MAX_LISTED_DATA]
        names = format_data_names(data_set.name, layout.axes[data_set.name], indices.tolist())
        columns = outputs[:, data_set.entries][:, indices]
        values = data_set.values.flat[indices]
        found += map(UnreachableDatum, names, values, columns.min(axis=0), columns.max(axis=0))
    return found
