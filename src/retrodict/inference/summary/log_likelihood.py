"""The log-likelihood of each datum at the posterior draws, for leave-one-out cross-validation."""

from contextlib import suppress
from functools import partial

import numpy as np

from retrodict.errors import BudgetExceeded
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import is_quick, is_solve_cheap
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.backend import use_double_precision
from retrodict.probability.likelihood import Likelihood
from retrodict.results.data_groups import DataLayout
from retrodict.results.datasets import DatasetSpec, Group
from retrodict.storage.scratch import MAX_CHUNK_ELEMENTS

MAX_ELEMENTS = 2**23  # draws times data
MAX_DOUBLE_PRECISION_ELEMENTS = 2**21  # a larger array is float32
MAX_DRAW_COUNT = 20_000
MIN_DRAW_COUNT = 25  # Pareto smoothing fits a fifth of the draws, and needs five
# The limits on further solves, as fractions of those that the run has made of the same model.
QUICK_SOLVE_FRACTION, CHEAP_SOLVE_FRACTION = 0.25, 0.1


def prepare_log_likelihood_group(
    layout: DataLayout,
    likelihood: Likelihood,
    noise_values: Floats,
    draw_indices: Ints,
    outputs: Floats,
) -> Group:
    """Return the group `log_likelihood` for `outputs` (chains, indices, size) at `draw_indices`.

    `noise_values` are all draws of the noise's unknowns. These need a loop over the draws, which is
    deferred unless it calls a user's function, since that could change in the meantime.
    """
    build_group = partial(
        _build_group, layout, likelihood, noise_values[:, draw_indices], draw_indices, outputs
    )
    families = {likelihood.select_part(data_set.name).family for data_set in layout.data_sets}
    return build_group if likelihood.unknowns and "custom" not in families else build_group()


def _build_group(
    layout: DataLayout,
    likelihood: Likelihood,
    noise_values: Floats,
    draw_indices: Ints,
    outputs: Floats,
) -> DatasetSpec:
    """Return the group for `outputs`, each draw of which has its own `noise_values`."""
    is_large = outputs.size > MAX_DOUBLE_PRECISION_ELEMENTS
    log_densities = np.empty(outputs.shape, np.float32 if is_large else float)
    with use_double_precision():
        for index in np.ndindex(outputs.shape[: 2 if likelihood.unknowns else 1]):
            fixed = likelihood.fix_unknowns(noise_values[index]) if index[1:] else likelihood
            log_densities[index] = fixed.compute_pointwise_log_density(outputs[index])
    return layout.build_log_likelihood_group(draw_indices, log_densities)


def extend_predictions(
    context: InversionContext,
    posterior: Posterior,
    x: Floats,
    known_indices: Ints,
    known_outputs: Floats,
) -> tuple[Ints, Floats] | None:
    """Return as many draw indices as cost little, and their outputs (chains, indices, size).

    `x` (chains, draws, dim) are draws of `posterior`, with `known_outputs` at `known_indices`.
    The outputs come from the model that was sampled, so that the draws and their densities belong
    to one posterior. The result is None if fewer than `MIN_DRAW_COUNT` draws have outputs.
    """
    (chain_count, _, dim), size = x.shape, known_outputs.shape[2]
    new_indices = _select_further_draws(context, posterior, x, known_indices)
    draw_indices = np.union1d(known_indices, new_indices)
    outputs = np.full((chain_count, len(draw_indices), size), np.nan)
    outputs[:, np.searchsorted(draw_indices, known_indices)] = known_outputs
    chunk_length = max(1, MAX_CHUNK_ELEMENTS // (4 * chain_count * max(size, dim)))
    with suppress(BudgetExceeded):
        for start in range(0, len(new_indices), chunk_length):
            indices = new_indices[start : start + chunk_length]
            points = x[:, indices].reshape(-1, dim)
            moved_mask = np.r_[True, (points[1:] != points[:-1]).any(axis=1)]
            rows = posterior.evaluator.compute_outputs(points[moved_mask])
            outputs[:, np.searchsorted(draw_indices, indices)] = rows[
                np.cumsum(moved_mask) - 1
            ].reshape(chain_count, -1, size)
    valid_mask = np.isfinite(outputs).all(axis=(0, 2))
    if chain_count * valid_mask.sum() < MIN_DRAW_COUNT:
        return None
    return draw_indices[valid_mask], outputs if valid_mask.all() else outputs[:, valid_mask]


def _select_further_draws(
    context: InversionContext, posterior: Posterior, x: Floats, known_indices: Ints
) -> Ints:
    """Return evenly spaced draw indices, beyond `known_indices`, whose outputs cost little."""
    evaluator, (chain_count, draw_count, _) = posterior.evaluator, x.shape
    max_count = min(MAX_DRAW_COUNT, MAX_ELEMENTS // evaluator.size) // chain_count
    candidates = np.setdiff1d(np.arange(draw_count), known_indices)
    count = max_count - len(known_indices)
    if (cache := evaluator.solve_cache) is not None and evaluator.stores_every_solve:
        candidates = _select_evenly(candidates, count)
        return candidates[np.array([all(map(cache.get_solve, x[:, i])) for i in candidates], bool)]
    counter, is_full = evaluator.counter, evaluator is context.full.evaluator
    if is_quick(context, posterior):
        solve_count = QUICK_SOLVE_FRACTION * counter.solves if is_full else MAX_DRAW_COUNT
    elif is_full and not is_solve_cheap(context):
        solve_count = 0
    else:
        solve_count = CHEAP_SOLVE_FRACTION * counter.solves
    solve_count = min(solve_count, counter.max_solves - counter.solves)
    return _select_evenly(candidates, min(count, int(solve_count) // chain_count))


def _select_evenly(indices: Ints, count: int) -> Ints:
    """Return at most `count` evenly spaced entries of `indices`."""
    count = max(0, min(count, len(indices)))
    return indices[np.linspace(0, len(indices) - 1, count).round().astype(int)]
