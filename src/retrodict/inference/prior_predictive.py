"""Prior draws with their predictions and simulated data, assembled into a `PriorSample`."""

from dataclasses import replace
from typing import Any

import numpy as np

from retrodict._version import __version__
from retrodict.errors import ModelError
from retrodict.inference.context import InversionContext
from retrodict.inference.reachability import (
    MIN_TESTED_DRAWS,
    Reachability,
    assess_reachability,
    compute_density_deficits,
)
from retrodict.inference.summary.noise_draws import replicate_data
from retrodict.inference.summary.prior_draws import sample_priors
from retrodict.models.data_set import DataSet
from retrodict.numerics.arrays import Floats
from retrodict.results.data_groups import DataLayout
from retrodict.results.datasets import DatasetSpec, build_parameter_group
from retrodict.results.estimates import to_json_value
from retrodict.results.names import FORMAT_VERSION
from retrodict.results.parameter_axes import resolve_parameter_axes
from retrodict.results.prior_sample import PRIOR_KIND, PriorSample
from retrodict.results.row_names import format_data_names

MAX_LISTED_DATA = 100  # of the unreachable data of one set, in the summary
BATCH_SIZE = 512  # limits the memory of the forecasts that a black box returns with its outputs


def sample_prior_predictive(context: InversionContext, draw_count: int) -> PriorSample:
    """Return `draw_count` prior draws, with where the data lie among their simulated data.

    Raises `ModelError` if the model fails at every draw.
    """
    problem, rng = context.problem, context.streams.sampling
    draws_by_layout = sample_priors(problem, draw_count, rng)
    (_, x), (_, noise_values) = draws_by_layout
    predictions, first_failure = _predict_outputs(context, x[0])
    replicates = replicate_data(problem.likelihood, noise_values, predictions[None], rng)[0]
    likelihood = problem.likelihood.fix_unknowns(np.median(noise_values[0], axis=0))
    layout = DataLayout.from_problem(problem, context.counter.returned_axes.outputs)

    success_mask = np.isfinite(predictions).all(axis=1)
    solved, simulated = predictions[success_mask], replicates[success_mask]
    supported_mask = solved >= likelihood.min_outputs
    data, deficits = np.full(likelihood.size, np.nan), np.full(likelihood.size, np.inf)
    noiseless_names = []
    for data_set in layout.data_sets:
        entries = data_set.entries
        data[entries] = data_set.values.ravel()
        if np.isnan(simulated[:, entries]).all() and supported_mask[:, entries].any():
            noiseless_names.append(data_set.name)
            # The prediction that best fits a datum differs from it under a link function.
            data[entries] = np.where(np.isnan(data[entries]), np.nan, likelihood.data[entries])
            deficits[entries] = compute_density_deficits(likelihood, solved, entries)
    # Where there is no replicate, the prediction says on which side of the datum the draw lies.
    np.copyto(simulated, solved, where=~np.isfinite(simulated))
    reachability = assess_reachability(likelihood, data, simulated, deficits)

    is_tested = len(solved) >= MIN_TESTED_DRAWS
    summary = {
        "format_version": FORMAT_VERSION,
        "retrodict_version": __version__,
        "kind": PRIOR_KIND,
        "seed": context.seed,
        "draws": draw_count,
        "failed_solves": draw_count - len(solved),
        "first_failure": first_failure,
        "outside_support": np.count_nonzero(~supported_mask.all(axis=1)),
        "reachable": not reachability.unreachable_mask.any() if is_tested else None,
        "data": {
            data_set.name: _summarise_data_set(layout, data_set, reachability, simulated)
            | {"has_replicates": data_set.name not in noiseless_names}
            for data_set in layout.data_sets
        },
        "notes": list(problem.notes),
    }
    groups = {
        "prior": build_parameter_group(
            *draws_by_layout, axes=resolve_parameter_axes(problem), scratch=context.scratch
        ),
        "prior_predictive": layout.build_predictive_group(
            np.arange(draw_count), predictions[None], replicates[None]
        ),
        **layout.build_observed_groups(likelihood),
        "quantiles": _build_datum_group(layout, reachability.quantiles),
        "unreachable": _build_datum_group(layout, reachability.unreachable_mask),
    }
    return PriorSample(groups, to_json_value(summary))


def _predict_outputs(context: InversionContext, x: Floats) -> tuple[Floats, str | None]:
    """Return the outputs at the rows of `x`, NaN on failure, and the first failure as text.

    Outputs outside the likelihood's support are kept, since they show what is wrong.
    """
    context.recorder.start_stage("Solving at prior draws")
    context.recorder.expect_solves(len(x), context.worker_count)
    evaluator, finite_mask = context.full.evaluator, np.isfinite(x).all(axis=1)
    predictions = np.full((len(x), evaluator.size), np.nan)
    messages = dict.fromkeys(np.flatnonzero(~finite_mask).tolist(), "A parameter is not finite.")
    finite_indices = np.flatnonzero(finite_mask)
    for start in range(0, len(finite_indices), BATCH_SIZE):
        indices = finite_indices[start : start + BATCH_SIZE]
        predictions[indices], failures, _ = evaluator.solve_uncached(x[indices])
        messages |= {int(indices[i]): failure.message for i, failure in failures.items()}
    if not messages:
        return predictions, None
    description = (
        f"{context.prior.layout.format_point(x[min(messages)])}: {messages[min(messages)]:.500}"
    )
    if len(messages) == len(x):
        raise ModelError(
            f"The model failed at all {len(x):,} prior draws. The first was at {description}"
        )
    return predictions, description


def _build_datum_group(layout: DataLayout, flat_values: Any) -> DatasetSpec:
    """Return a group with each data set's part of `flat_values`, under the data set's name."""
    group = DatasetSpec({})
    for data_set in layout.data_sets:
        axes = replace(layout.axes[data_set.name], attributes={})
        group.add_variable(data_set.name, data_set.select_outputs(flat_values), axes)
    return group


def _summarise_data_set(
    layout: DataLayout, data_set: DataSet, reachability: Reachability, simulated: Floats
) -> dict[str, Any]:
    """Return the counts of `data_set` by position among `simulated`, and its worst data."""
    quantiles, unreachable_mask, scores = Reachability._make(
        a[data_set.entries] for a in reachability
    )
    indices = np.flatnonzero(unreachable_mask)
    indices = indices[np.argsort(-scores[indices], kind="stable")][:MAX_LISTED_DATA]
    names = format_data_names(data_set.name, layout.axes[data_set.name], indices.tolist())
    columns = simulated[:, data_set.entries][:, indices].T
    return {
        "count": np.count_nonzero(~np.isnan(quantiles)),
        "central_count": np.count_nonzero(abs(quantiles - 0.5) <= 0.45),
        "below_count": np.count_nonzero(quantiles == 0),
        "above_count": np.count_nonzero(quantiles == 1),
        "unreachable_count": np.count_nonzero(unreachable_mask),
        "unreachable": [
            {"name": name, "value": value, "lowest": column.min(), "highest": column.max()}
            for name, value, column in zip(
                names, data_set.values.flat[indices], columns, strict=True
            )
        ],
    }
