"""`retrodict check`: one evaluation of a problem's model, which verifies its set-up."""

import time
from contextlib import closing

import numpy as np

from retrodict.errors import InputError, ModelError, format_names
from retrodict.evaluation.derivative_checks import run_derivative_tests
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.inference.context import InversionContext
from retrodict.inference.costs import (
    compute_slow_threshold,
    estimate_emulator_solves,
    is_emulator_preferred,
)
from retrodict.inference.forecasts.values import iter_sources
from retrodict.inference.settings import Settings, open_context
from retrodict.models.no_data import describe_no_data, find_forecast_no_data
from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.problem import Problem
from retrodict.results.names import format_duration

MAX_SHOWN_VALUES = 5
LIMIT_PREFIXES = {-1: "<", 0: "", 1: ">"}  # by censoring
MAX_SIZE_RATIO = 1000  # the ratio of predictions to data that suggests different units


def _format_cost(context: InversionContext, seconds: float) -> list[str]:
    """Return a line with the expected cost, if `seconds` per solve would select the emulator."""
    problem, dim = context.problem, context.prior.dim
    if not is_emulator_preferred(
        problem, context.policy.planning
    ) or seconds < compute_slow_threshold(context.policy, dim, context.ess):
        return []
    run_count = float(f"{estimate_emulator_solves(dim, context.ess, context.policy.planning):.1g}")
    return [
        f"At that speed, expect roughly {run_count:,.0f} runs, which take "
        f"{format_duration(run_count * seconds)}."
    ]


def _format_forecasts(context: InversionContext, x: Floats) -> list[str]:
    """Return lines with the forecasts at `x`. Raises `ModelError` if one fails or is all NaN."""
    lines = []
    for source in iter_sources(context):
        with closing(source):
            (forecasts,) = source.compute_exact(x[None])
        if isinstance(forecasts, SolveFailure):
            raise ModelError(
                f"The forecast {format_names(source.forecasts)} failed at the prior's centre. "
                f"{forecasts.message}"
            )
        for name, values in forecasts.items():
            if np.isnan(values).all():
                raise ModelError(
                    f"The forecast {name!r} is NaN at the prior's centre, or cannot be read."
                )
            listed = ", ".join(f"{value:.6g}" for value in values.ravel()[:MAX_SHOWN_VALUES])
            lines.append(
                f"The forecast {name!r} there is "
                f"{listed}{', ...' * (values.size > MAX_SHOWN_VALUES)}"
            )
            no_data, row = source.get_no_data(name), values.reshape(1, -1)
            if (
                matches := row[find_forecast_no_data(no_data, row, context.problem.schema.data)]
            ).size:
                lines.append(f"It has {describe_no_data(matches[0], no_data)}.")
    return lines


def _find_datum_name(problem: Problem, index: int) -> str:
    """Return the text that labels the datum `index`, if the data are one vector, or else ""."""
    dimensions = [item for axes in problem.data_axes.values() for item in axes.dimensions]
    if len(dimensions) > 1 or (labels := dimensions[0].labels) is None:
        return ""
    return label if isinstance(label := labels[index], str) else ""


def _format_fit(problem: Problem, y: Floats, indices: Ints) -> list[str]:
    """Return lines that compare the flat outputs `y` with the data at the observed `indices`."""
    likelihood, data, predicted = (
        problem.likelihood,
        problem.schema.data.ravel()[indices],
        y[indices],
    )
    errors = predicted - data if likelihood.levels else likelihood.compute_residuals(y)[indices]
    sides = likelihood.censoring[indices]
    errors = np.where(sides * errors > 0, 0, errors)  # the prediction is beyond the limit
    observed = [
        f"{LIMIT_PREFIXES[side]}{datum:.6g}"
        for side, datum in zip(sides[:MAX_SHOWN_VALUES], data, strict=False)
    ]
    lines = [
        f"Its residuals there are {np.sqrt(np.mean(errors**2)):.3g}"
        f"{' on average' if likelihood.levels else ' times the noise'}.",
        f"{'datum':>8}{'observed':>14}{'predicted':>14}",
        *(
            f"{i + 1:>8}{text:>14}{y[i]:>14.6g}  {_find_datum_name(problem, i)}".rstrip()
            for i, text in zip(indices, observed, strict=False)
        ),
    ]
    norms = np.linalg.norm([predicted, data], axis=1)
    if predicted @ data < -0.7 * norms.prod() or norms.max() > MAX_SIZE_RATIO * norms.min():
        lines.append(
            "The predictions and the data differ in sign or in size. If their units differ, "
            "set a scale."
        )
    return lines


def run_model_check(problem: Problem) -> list[str]:
    """Return the lines that report one solve at the prior's centre, and any derivative tests."""
    with open_context(problem, Settings(seed=0, progress=False)) as context:
        layout, z = context.prior.layout, np.zeros(context.prior.dim)
        x, start_time = context.prior.transform_latent(z), time.perf_counter()
        context.full.evaluator.set_caching(problem.forward_model.is_black_box)
        (y,) = context.full.evaluator.compute_outputs(x[None])
        seconds = time.perf_counter() - start_time
        if context.counter.failures:
            raise ModelError(
                f"The model failed at the prior's centre, {layout.format_point(x)}. "
                + context.counter.failures[0].failure.message
            )
        observed_indices = np.flatnonzero(problem.likelihood.observed_mask)
        lines = [
            f"Unknowns: {layout.size:,}. Data: {len(observed_indices):,}.",
            *problem.notes,
            f"At the prior's centre ({layout.format_point(x)}), the model took "
            f"{format_duration(seconds)}.",
            *_format_cost(context, seconds),
            *_format_fit(problem, y, observed_indices),
        ]
        lines += _format_forecasts(context, x)
        if not context.full.has_gradient:
            return [*lines, "The model has no derivatives, so finite differences will be used."]
        # Symmetry can hide an error in the derivatives at the centre.
        nearby_point = 0.1 * context.streams.modes.standard_normal(len(z))
        if (
            linearisation := PointLinearisation.from_point(context.full, nearby_point)
            or PointLinearisation.from_point(context.full, z)
        ) is None:
            raise ModelError(
                "The model succeeded at the prior's centre, but failed when run again."
            )
        if not (report := run_derivative_tests(linearisation, context.streams.modes)):
            raise InputError(f"{report.failure_message}.")
        return [*lines, str(report)]
