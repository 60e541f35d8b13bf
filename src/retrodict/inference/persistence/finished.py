"""The finished result of a version-1 directory, which a replay may not reproduce."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.evaluation.probing.coverage import select_covering_points, standardise_points
from retrodict.evaluation.probing.probes import Probes, join_outputs
from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.sources import invalidate_stored_forecasts
from retrodict.inference.forecasts.values import iter_sources
from retrodict.inference.method import Method
from retrodict.models.data_set import format_variable_name
from retrodict.models.gaps import UNDEFINED_OUTPUT
from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.names import POSTERIOR_FILE, REPORT_FILE, SUMMARY_FILE
from retrodict.results.result import Result

PROBE_DRAWS = 8  # at which a surrogate's predictions, or the forecasts, are compared
SURROGATE_TOLERANCE = 0.3  # of an approximate value, in standard deviations
EXACT_TOLERANCE = 1e-3  # of an exact forecast, in its standard deviations
MAX_LOOKUP_DRAWS = 50_000
ROUTES_BY_METHOD = {
    "exact": ("full",),
    "reduced": ("reduced", "emulator"),
    "emulator": ("emulator",),
    "joint": ("joint",),
    "subspace": ("subspace",),
}


def load_finished_result(context: InversionContext, method: Method) -> Result | None:
    """Return the trusted result that an earlier release left in `out`, if it answers this call.

    Raises `InputError` if the probes show that the model has changed. Returns None if the result
    does not satisfy `context.ess` and `method`, or a failure or a forecast has changed.
    """
    directory, verifier = context.checkpoint.directory, context.full.evaluator.verifier
    if directory is None or verifier is None or not context.checkpoint.has_version_1_result:
        return None
    try:
        result = Result.read_file(directory / POSTERIOR_FILE)
    except InputError:
        return None
    if not _satisfies_request(result.summary, context, method):
        return None
    assert context.probes is not None
    is_covered = _inherit_posterior_solves(context, context.probes, result)
    verifier.complete_verification()
    if not verifier.is_checkpoint_intact:
        return None
    if not (is_covered or _match_predictions(context, result)):
        # The stored solves may be another model's, and no exact probe lies where it differs.
        context.checkpoint.is_reuse_enabled = False
        return None
    if not _match_forecasts(context, result):
        return None
    if not all((directory / name).exists() for name in (SUMMARY_FILE, REPORT_FILE)):
        result.save(directory)
    context.recorder.progress.print_message(
        f"The model is unchanged, so the finished result in {directory} is returned."
    )
    return result


def _satisfies_request(
    summary: Mapping[str, Any], context: InversionContext, method: Method
) -> bool:
    """Return whether `summary` is trusted, and matches the seed, the ESS and `method`."""
    if (
        not summary["trusted"]
        or summary["seed"] != context.seed
        or summary["min_ess"] < context.ess
    ):
        return False
    if method.reduced is False and summary["route"] in ("reduced", "emulator", "joint"):
        return False
    if method.name in ROUTES_BY_METHOD:
        return summary["route"] in ROUTES_BY_METHOD[method.name]
    stored_name = {"reweighting": "importance"}.get(summary["method"], summary["method"])
    return method.name in ("auto", stored_name)


def _read_draws(context: InversionContext, result: Result, draw_indices: Ints) -> Floats:
    """Return the parameters at `draw_indices` of each chain, shape (chains * draws, dimension)."""
    arrays = (
        result.posterior[name].values[:, draw_indices] for name in context.prior.layout.shapes
    )
    return np.hstack([array.reshape(len(array) * len(draw_indices), -1) for array in arrays])


def _read_predictions(context: InversionContext, result: Result) -> tuple[Floats, Floats]:
    """Return the parameters and the outputs of the finite posterior predictions, as rows.

    Outputs that belong to no data set are not stored, and are NaN.
    """
    group, problem = result.groups["posterior_predictive"], context.problem
    outputs = np.full(
        (group.sizes["chain"] * group.sizes["draw"], problem.schema.data.size), np.nan
    )
    if not len(outputs):
        return np.empty((0, context.prior.dim)), outputs
    for data_set in problem.data_sets:
        values = group[format_variable_name(data_set.name, "prediction")].values
        outputs[:, data_set.entries] = values.reshape(len(outputs), -1)
    outputs[np.isnan(outputs) & np.isnan(problem.schema.data.ravel())] = UNDEFINED_OUTPUT
    finite_mask = np.isfinite(outputs[:, problem.likelihood.observed_mask]).all(axis=1)
    return _read_draws(context, result, group["draw"].values)[finite_mask], outputs[finite_mask]


def _inherit_posterior_solves(context: InversionContext, probes: Probes, result: Result) -> bool:
    """Offer the full model's solves at posterior draws as probes. Return whether there are enough.

    They are the predictions on the full route, and a slow black box's solves for the check.
    """
    candidate_count = probes.candidate_count
    if result.summary["route"] == "full":
        for x, outputs in zip(*_read_predictions(context, result), strict=True):
            if np.isfinite(outputs).all():
                probes.inherit_solve(x, outputs, has_forecasts=False)
    elif result.summary["route"] == "emulator":
        sizes = result.posterior.sizes
        draw_indices = np.arange(min(sizes["draw"], MAX_LOOKUP_DRAWS // sizes["chain"]))
        for x in np.unique(_read_draws(context, result, draw_indices), axis=0):
            if (stored := context.full.evaluator.get_stored_solve(x)) and not stored.failure:
                probes.inherit_solve(
                    x, join_outputs(stored.row, stored.extras), bool(stored.extras)
                )
    return probes.candidate_count - candidate_count >= PROBE_DRAWS


def _select_draws(x: Floats) -> list[int]:
    """Return the indices of at most `PROBE_DRAWS` rows of `x` that cover its tails and bulk."""
    points = standardise_points(x, x)
    leading = points[:, : PROBE_DRAWS // 3]
    extremes = np.r_[leading.argmax(axis=0), leading.argmin(axis=0)]
    return select_covering_points(points, np.zeros(len(x)), extremes, x.shape[1], PROBE_DRAWS)


def _match_predictions(context: InversionContext, result: Result) -> bool:
    """Return whether the full model reproduces the stored predictions of a surrogate."""
    x, predictions = _read_predictions(context, result)
    if not len(x):
        return True
    indices = _select_draws(x)
    errors = context.full.evaluator.solve_uncached(x[indices])[0] - predictions[indices]
    constant, observed_mask = (
        result.groups["constant_data"],
        context.problem.likelihood.observed_mask,
    )
    noise_sd = np.full(len(observed_mask), np.nan)
    for data_set in context.problem.data_sets:
        stored = constant[format_variable_name(data_set.name, "noise_sd")]
        noise_sd[data_set.entries] = stored.values.ravel()
    return bool((np.abs(errors) <= SURROGATE_TOLERANCE * noise_sd)[:, observed_mask].all())


def _match_forecasts(context: InversionContext, result: Result) -> bool:
    """Return whether the problem has the forecasts of `result`, with the same values."""
    stored, matched_names = result.forecasts, set[str]()
    if not stored:
        return not (context.problem.forecasts or context.full.evaluator.max_extra_size)
    x = _read_draws(context, result, stored["draw"].values)
    rows = {str(name): array.values.reshape(len(x), -1) for name, array in stored.items()}
    complete_mask = np.all([np.isfinite(values).any(axis=1) for values in rows.values()], axis=0)
    if not complete_mask.any():
        return False
    indices = np.flatnonzero(complete_mask)[_select_draws(x[complete_mask])]
    try:
        for source in iter_sources(context):
            with closing(source):
                evaluated = source.compute_exact(x[indices])
            for index, forecasts in zip(indices, evaluated, strict=True):
                if isinstance(forecasts, SolveFailure) or not forecasts.keys() <= rows.keys():
                    return False
                for name, values in forecasts.items():
                    is_exact = not result.summary["forecasts"][name]["error"]
                    if not _match_values(values.ravel(), rows[name], index, is_exact):
                        return False
                matched_names |= forecasts.keys()
    finally:
        invalidate_stored_forecasts(
            context
        )  # or the next call would compare stored values with stored values
    return matched_names == rows.keys()


def _match_values(values: Floats, stored_rows: Floats, index: int, is_exact: bool) -> bool:
    """Return whether `values` equal row `index` of `stored_rows`, within a fraction of their sd."""
    if values.shape != stored_rows[index].shape:
        return False
    spread = np.ma.masked_invalid(stored_rows).std(axis=0).filled(0)
    tolerance = (EXACT_TOLERANCE if is_exact else SURROGATE_TOLERANCE) * spread
    return bool(np.allclose(values, stored_rows[index], 1e-6, tolerance, equal_nan=True))
