"""Assembly of a `Result` from the draws of a finished or an interrupted run."""

import time
from functools import partial
from typing import Any

import numpy as np

from retrodict._version import __version__
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.values import ForecastDraws
from retrodict.inference.model_types import has_equations, is_reduced
from retrodict.inference.outcomes import Draws
from retrodict.inference.partial_result import PartialResult
from retrodict.inference.summary import warnings as result_warnings
from retrodict.inference.summary.fit import FitAssessment
from retrodict.inference.summary.log_likelihood import (
    extend_predictions,
    prepare_log_likelihood_group,
)
from retrodict.inference.summary.noise_draws import NoiseDraws, replicate_data
from retrodict.inference.summary.precision import (
    find_heavy_tailed_forecasts,
    format_sd_warnings,
    review_sds,
)
from retrodict.inference.summary.predictions import predict_outputs
from retrodict.inference.summary.prior_draws import count_stored_draws, sample_priors
from retrodict.inference.summary.unfinished import build_unfinished_trace
from retrodict.models.axes import Axes
from retrodict.models.base import Capability, Model
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.randomised import Eigenpairs
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.lowrank_modes import PosteriorModes
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.probability.problem import Problem
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.results import datasets
from retrodict.results.coordinates import resolve_axes
from retrodict.results.data_groups import DataLayout
from retrodict.results.ensembles import build_ensemble_groups
from retrodict.results.estimates import (
    compute_estimates,
    compute_forecast_statistics,
    to_json_value,
)
from retrodict.results.fields import build_field_groups
from retrodict.results.names import FORMAT_VERSION
from retrodict.results.parameter_axes import resolve_parameter_axes
from retrodict.results.result import Result
from retrodict.results.row_names import build_summary_labels, map_row_names
from retrodict.results.scalar_overview import compare_scalars
from retrodict.sampling.diagnostics import Diagnostics, compute_diagnostics
from retrodict.sampling.driver import Trace
from retrodict.storage.scratch import iter_draw_chunks


def assemble_result(partial_result: PartialResult, reason: str = "") -> Result:
    """Return the `Result` of `partial_result`, or of the run's latest estimate if it is empty.

    A non-empty `reason` marks the result as untrusted.
    """
    if not partial_result.draws:
        partial_result = partial_result.build_fallback() or partial_result
    context = partial_result.context
    context.recorder.start_stage("Summarising")
    problem, prior, counter = context.problem, context.prior, context.counter
    draws = partial_result.draws
    if draws:
        trace, posterior = draws.trace, draws.posterior
    else:
        trace = build_unfinished_trace(context, context.streams.summary)
        posterior = context.recorder.latest_posterior or context.full
    max_sd_error = context.policy.convergence.max_sd_error
    block, limits = trace.draws, context.policy.warnings
    x = trace.get_values(prior)
    z = trace.select_draws(result_warnings.MAX_EXAMINED_ELEMENTS // prior.dim)
    diagnostics = trace.diagnostics or compute_diagnostics(x)
    draw_indices, predictions, state_moments, pointwise_outputs = _collect_predictions(
        partial_result, posterior, x
    )

    prediction_rows, thin = (
        predictions.reshape(-1, problem.schema.data.size),
        trace.thin * trace.stride,
    )
    noise = NoiseDraws(context, partial_result.noise_draws, prediction_rows, x.shape[:2])
    parameter_axes = resolve_parameter_axes(problem)
    labels = build_summary_labels(
        {name: axes for name, axes in parameter_axes.items() if name not in problem.field_names}
    )
    parameters, not_estimable = review_sds(
        prior.layout,
        compute_estimates(prior.layout, x, diagnostics, thin, trace.are_independent),
        max_sd_error,
        trace.tails,
    )
    if noise.layout.size:
        has_noise_draws = partial_result.noise_draws is not None
        noise_diagnostics = compute_diagnostics(
            0 * noise.values if trace.are_independent or not has_noise_draws else noise.values
        )
        review = review_sds(
            noise.layout,
            compute_estimates(noise.layout, noise.values, noise_diagnostics, thin),
            max_sd_error,
        )
        parameters = parameters | review.estimates
        not_estimable = not_estimable + review.not_estimable
        diagnostics = Diagnostics(
            *map(np.concatenate, zip(diagnostics, noise_diagnostics, strict=True))
        )

    row_names = map_row_names(prior.layout.shapes | noise.layout.shapes, labels)
    not_estimable = [row_names.get(name, name) for name in not_estimable]
    uninformed = result_warnings.find_uninformed_parameters(problem, z, limits) if draws else []
    data_layout = DataLayout.from_problem(problem, counter.returned_axes.outputs)
    finite_predictions = prediction_rows[np.isfinite(prediction_rows).all(axis=1)]
    fit = FitAssessment(data_layout, noise.fitted_likelihood, finite_predictions)

    warnings = result_warnings.collect_failure_warnings(problem, context.full.evaluator, z)
    if draws:
        min_misfit = block.misfit.min() if posterior.likelihood.is_quadratic else np.nan
        # An approximation of unknown error may fit poorly through no fault of the model.
        if not (partial_result.approximation or {}).get("obstacle"):
            warnings += fit.collect_warnings(min_misfit, limits)
        warnings += result_warnings.collect_prior_warnings(problem.prior, z, limits, row_names)
        warnings += noise.warnings
        warnings += [
            *draws.warnings,
            *result_warnings.collect_forecast_warnings(partial_result.forecasts),
            *partial_result.warnings,
        ]
        forecasts = {name: forecast.values for name, forecast in partial_result.forecasts.items()}
        not_estimable += find_heavy_tailed_forecasts(forecasts, diagnostics.min_ess, context.policy)
        warnings += format_sd_warnings(not_estimable, max_sd_error)
        if draws.modes is not None:
            warnings += result_warnings.collect_mode_warnings(posterior, draws.modes.laplace, z)
    model = posterior.evaluator.model
    joint_model = draws.joint_model if draws else None
    reduced_model = joint_model or (model if is_reduced(model) else None)
    subspace = draws.subspace if draws else None
    is_exact = (
        posterior.evaluator is context.full.evaluator
        and not is_reduced(model)
        and not trace.is_approximate
        and not partial_result.approximation
    )
    report = draws.validation if draws else None
    route = "full" if is_exact else "joint" if joint_model else _get_approximate_route(trace, model)
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "retrodict_version": __version__,
        "method": trace.method,
        "route": "approximate" if partial_result.approximation else route,
        "approximation": partial_result.approximation,
        "choice": draws and draws.choice and draws.choice._asdict(),
        "trusted": not reason,
        "reason": reason or None,
        "warnings": warnings,
        "notes": [*problem.notes, *context.recorder.notes],
        "seed": context.seed,
        "full_solves": counter.solves,
        "linear_solves": counter.linear_solves,
        "failed_solves": counter.failure_count,
        "timed_out_solves": counter.timeout_count,
        "model_error": 0.0 if is_exact else report and report.error,
        "discretisation_error": partial_result.discretisation_error,
        "check": report
        and {
            "draws": len(report.draw_errors),
            "bound": report.bound,
            "tail_deviation": np.abs(report.deviations).max(),
            "jitter": report.jitter,
        },
        "reduced_model": reduced_model and reduced_model.sizes,
        "chains": x.shape[0],
        "draws": x.shape[1],
        "thin": thin,
        "acceptance": block.acceptance.mean(),
        "min_ess": diagnostics.min_ess,
        "max_rhat": diagnostics.rhat.max(),
        "pareto_k": trace.pareto_k,
        "seconds": None,
        "timings": None,
        "priors": {
            name: repr(distribution)
            for name, distribution in {**problem.prior, **problem.likelihood.unknowns}.items()
        },
        "parameters": parameters,
        "sd_not_estimable": not_estimable if draws else [],
        "uninformed": [row_names.get(name, name) for name in uninformed],
        "fit": fit.compute_statistics(),
        "best_fit": _get_best_fit(partial_result, z),
        "fields": problem.field_names,
        "fixed": dict(prior.layout.fixed),
        "labels": {"parameters": labels},
    }
    replicates = replicate_data(
        problem.likelihood, noise.values[:, draw_indices], predictions, context.streams.summary
    )
    log_density = -block.misfit - np.hstack(
        [
            compute_half_square(chunk) + prior.compute_log_determinant(chunk)
            for chunk in iter_draw_chunks(block.z)
        ]
    )
    moments = subspace.compute_moments(iter_draw_chunks(block.z)) if subspace else None
    prior_draws = sample_priors(problem, count_stored_draws(problem), context.streams.summary)
    if partial_result.prior_runs is not None:
        prior_x, prior_outputs = partial_result.prior_runs
        prior_draws[0][1][0, : len(prior_x)] = prior_x
    comparison_groups, overview = compare_scalars(prior, z)
    summary |= overview
    build_parameter_group = partial(
        datasets.build_parameter_group, axes=parameter_axes, scratch=context.scratch
    )
    groups: dict[str, datasets.Group] = {
        "posterior": build_parameter_group((prior.layout, x), (noise.layout, noise.values)),
        "prior": build_parameter_group(*prior_draws),
        "sample_stats": datasets.build_sample_stats_group(log_density, trace),
        **data_layout.build_observed_groups(noise.fitted_likelihood),
        "posterior_predictive": data_layout.build_predictive_group(
            draw_indices, predictions, replicates
        ),
        **build_field_groups(problem, x, _get_informed_directions(context, draws), moments),
        **comparison_groups,
        **build_ensemble_groups(problem),
    }
    if partial_result.prior_runs is not None and len(prior_x):
        noise_values, outputs = prior_draws[1][1][:, : len(prior_x)], prior_outputs[None]
        replicates = replicate_data(
            problem.likelihood, noise_values, outputs, context.streams.summary
        )
        groups["prior_predictive"] = data_layout.build_predictive_group(
            np.arange(len(prior_x)), outputs, replicates
        )
    if pointwise_outputs:
        groups["log_likelihood"] = prepare_log_likelihood_group(
            data_layout, problem.likelihood, noise.values, *pointwise_outputs
        )
    if has_equations(problem.forward_model) and state_moments is not None:
        groups["field"] = datasets.build_state_group(problem.forward_model, *state_moments)
    if partial_result.forecasts:
        groups["forecasts"], summary["forecasts"], summary["labels"]["forecasts"] = (
            _summarise_forecasts(problem, partial_result.forecasts)
        )
    context.recorder.start_stage("Saving")
    summary |= {
        "seconds": time.perf_counter() - context.recorder.start_time,
        "timings": dict(context.recorder.timings),
    }
    return Result(groups, to_json_value(summary), reduced_model, subspace)


def _collect_predictions(
    partial_result: PartialResult, posterior: Posterior, x: Floats
) -> tuple[Ints, Floats, Floats | None, tuple[Ints, Floats] | None]:
    """Return the results of `predict_outputs`, and that of `extend_predictions` if it applies."""
    context, draws = partial_result.context, partial_result.draws
    if (predictions := partial_result.predictions) is not None:
        draw_indices = np.arange(predictions.shape[1])
        return draw_indices, predictions, None, (draw_indices, predictions)
    draw_indices, predictions, state_moments = predict_outputs(context, posterior, x, draws)
    lacks_noise_draws = partial_result.noise_draws is None and context.problem.likelihood.unknowns
    if not draws or lacks_noise_draws:
        return draw_indices, predictions, state_moments, None
    pointwise_outputs = extend_predictions(context, posterior, x, draw_indices, predictions)
    return draw_indices, predictions, state_moments, pointwise_outputs


def _get_approximate_route(trace: Trace, model: Model) -> str:
    """Return the summary's name of the approximate route that gave `trace` from `model`."""
    if trace.is_approximate:
        return "subspace"
    return "emulator" if Capability.EMULATOR in model.capabilities else "reduced"


def _summarise_forecasts(
    problem: Problem, forecasts: dict[str, ForecastDraws]
) -> tuple[datasets.DatasetSpec, dict[str, Any], dict[str, Any]]:
    """Return the dataset of the `forecasts`, their entries in the summary, and their row labels."""
    axes, summary = {}, {}
    for name, forecast in forecasts.items():
        shape = forecast.values.shape[2:]
        summary[name] = {**compute_forecast_statistics(forecast.values), "error": forecast.error}
        axes[name] = Axes.from_shape(shape).complete_with(forecast.axes)
        if name in problem.forecasts:
            axes[name] = axes[name].complete_with(problem.forecasts[name].build_axes(shape))
            if axis := problem.forecasts[name].find_axis(shape):
                summary[name] |= {"axis": axis[0], "at": axis[1]}
    axes, arrays = resolve_axes(axes, ()), {name: value[:2] for name, value in forecasts.items()}
    labelled = {
        name: axes[name] for name in axes if forecasts[name].axes or "axis" not in summary[name]
    }
    return datasets.build_forecast_group(arrays, axes), summary, build_summary_labels(labelled)


def _get_best_fit(partial_result: PartialResult, draws: Floats) -> dict[str, Any] | None:
    """Return the parameters at the best fit so far; None if there is none, or the run finished.

    Before any search, it is the mean of an approximation's `draws`, which are rows of z.
    """
    context, is_approximate = partial_result.context, bool(partial_result.approximation)
    best = context.recorder.laplace
    if best is None and is_approximate:
        best = LowRankGaussian(draws.mean(axis=0), draws[:0], np.empty(0))
    if best is None or (partial_result.draws and not is_approximate):
        return None
    z = (
        best.z
        if isinstance(best, Optimum)
        else best.means[0]
        if isinstance(best, Mixture)
        else best.mean
    )
    return context.prior.layout.unpack(context.prior.transform_latent(z))


def _get_informed_directions(context: InversionContext, draws: Draws | None) -> Eigenpairs | None:
    """Return the data-informed directions, if the strategy found them or the report needs them."""
    if draws is None:
        return None
    if draws.modes is not None and context.problem.field_names:
        return PosteriorModes.from_dense(draws.modes).significant[0].hessian
    return draws.informed_directions
