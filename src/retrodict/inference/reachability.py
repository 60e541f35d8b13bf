"""A test of whether a prior predictive sample can reach each datum.

That a datum lies beyond all replicates means little: with n draws it happens to 2 / (n + 1) of the
data, so to hundreds in a large data set. The test therefore scores how far each extreme lies
beyond the others, in a way that allows for heavy tails. Data simulated from the prior are
exchangeable with the replicates, so the replicates' own largest scores give a threshold whose rate
of false alarms is known, whatever the number of data and their correlation (a conformal test).
"""

from math import isqrt, log
from typing import NamedTuple

import numpy as np

from retrodict.numerics.arrays import Flags, Floats, Ints, split_for_cache
from retrodict.probability.likelihood import Likelihood

FALSE_ALARM_RATE = 0.005  # for all the data together
MIN_TESTED_DRAWS = 10
MIN_SCORE = 1.0  # the replicates' threshold is 0 if few of them hold an extreme
MIN_TAIL_INDEX = 0.05


class Reachability(NamedTuple):
    """The position of each datum among the draws. Arrays have shape (size,)."""

    quantiles: Floats  # the fraction of the draws below the datum, with ties as halves; or NaN
    unreachable_mask: Flags
    scores: Floats  # of `score_extremes`; 0 for a datum that is not beyond every draw


def score_extremes(rows: Floats) -> tuple[Ints, Floats]:
    """Return the index of the largest entry in each column of `rows`, and its score.

    The score is minus the log-probability of a Pareto tail beyond the second largest entry, with
    Hill's index from the next ones. It is exponentially distributed under such a tail, and smaller
    under a lighter one. It does not depend on the order of the rows.
    """
    tail_count = max(isqrt(len(rows)), 3)
    anchor_rank = max(min(4 * tail_count, len(rows) // 2), tail_count + 2)
    descending = np.sort(rows, axis=0)[: -anchor_rank - 2 : -1]
    # Counts have ties, whose tail is resolved to one unit.
    is_whole = (descending == np.round(descending)).all(axis=0) & (abs(descending[1]) < 2**52)
    resolution = np.where(is_whole, 1, 1e-12 * abs(descending[1]) + 1e-300)
    excesses = descending - descending[-1] + resolution
    logarithms = np.log(excesses)
    tail_index = logarithms[1 : tail_count + 1].mean(axis=0) - logarithms[tail_count + 1]
    tail_index = np.maximum(tail_index, np.maximum(resolution / excesses[1], MIN_TAIL_INDEX))
    ratios = np.nan_to_num((logarithms[0] - logarithms[1]) / tail_index)
    # The error of the estimated index gives the ratios a Lomax distribution.
    return rows.argmax(axis=0), tail_count * np.log1p(ratios / tail_count)


def assess_reachability(
    likelihood: Likelihood, data: Floats, draws: Floats, deficits: Floats
) -> Reachability:
    """Return where the flat `data` lie among the finite `draws` (count, size) of simulated data.

    A datum is NaN if it is missing. One that `draws` hold without noise has a finite entry in
    `deficits`, from `compute_density_deficits`, and is reachable if that is small.
    """
    draw_count, censoring = len(draws), likelihood.censoring
    observed = np.flatnonzero(~np.isnan(data))
    quantiles, scores = np.full(len(data), np.nan), np.zeros(len(data))
    draw_scores = np.zeros(1 + draw_count)  # the largest of each row; row 0 is the data
    for block in split_for_cache(len(observed), draw_count):
        entries = observed[block]
        rows = np.vstack([data[entries], draws[:, entries]])
        quantiles[entries] = (1 + np.sign(rows[0] - rows[1:]).mean(axis=0)) / 2
        for side in (-1, 1) if draw_count >= MIN_TESTED_DRAWS else ():
            holders, side_scores = score_extremes(side * rows)
            side_scores[censoring[entries] == -side] = 0  # the true value may lie anywhere inside
            np.maximum.at(draw_scores, holders, side_scores)
            scores[entries] += np.where(holders == 0, side_scores, 0)
    allowed_count = FALSE_ALARM_RATE * (draw_count + 1)
    threshold = np.sort(draw_scores[1:])[-max(int(allowed_count), 1)]
    # With too few draws for that rate, a margin lowers it, since the scores' tail is exponential.
    threshold = max(threshold, MIN_SCORE) + max(-log(allowed_count), 0)
    # The factor 2 covers Cauchy noise, whose deficit exceeds t with the probability exp(−t / 2).
    max_deficit = 2 * log(len(observed) / FALSE_ALARM_RATE)
    return Reachability(quantiles, (scores > threshold) & (deficits > max_deficit), scores)


def compute_density_deficits(likelihood: Likelihood, predictions: Floats, entries: slice) -> Floats:
    """Return how far the log-density of each datum in `entries` falls short at its best prediction.

    The reference is a perfect prediction. `predictions` has shape (count, size), and `likelihood`
    no unknowns. A deficit that is not defined is 0.
    """
    deficits = np.full(len(likelihood.data[entries]), np.inf)
    for block in split_for_cache(len(predictions), likelihood.size):
        perfect = predictions[block].copy()
        perfect[:, entries] = likelihood.data[entries]
        reference, actual = (
            np.asarray(likelihood.compute_pointwise_log_density(outputs))[:, entries]
            for outputs in (perfect, predictions[block])
        )
        differences = reference - np.where(np.isnan(actual), -np.inf, actual)
        deficits = np.minimum(
            deficits, np.where(np.isfinite(reference), differences, 0).min(axis=0)
        )
    return deficits
