"""Warnings about a result's fit, priors and modes, and the checks that make it untrusted."""

import time
from collections.abc import Mapping, Sequence
from itertools import compress, permutations
from types import MappingProxyType
from typing import cast

import numpy as np
from scipy.special import ndtr

from retrodict.errors import InferenceFailure
from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.evaluation.posterior import Posterior
from retrodict.inference.failures import find_nearby_failures, format_failure_region
from retrodict.inference.forecasts.values import ForecastDraws
from retrodict.inference.policy import WarningPolicy
from retrodict.models.base import Capability, Traceable
from retrodict.models.no_data import describe_no_data
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.lowrank_modes import PosteriorMode
from retrodict.optimisation.modes import Modes
from retrodict.probability.distributions import Uniform
from retrodict.probability.fields import Field
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.mixture import Mixture
from retrodict.probability.priors import Prior
from retrodict.probability.problem import Problem
from retrodict.sampling.driver import Trace

MAX_EXAMINED_ELEMENTS = 2**24  # the limit on the array elements of the draws that are examined
MAX_REPEATED_FAILURES = 32  # of a compiled model, to tell no-data values from NaN


def require_global_mode(problem: Problem, modes: Modes) -> None:
    """Raise `InferenceFailure` if the search for `modes` may have missed the global optimum."""
    if modes.search_incomplete:
        best_fit = problem.joint.layout.format_point(
            problem.joint.transform_latent(modes.optima[0].z)
        )
        raise InferenceFailure(
            f"the search found {len(modes.optima)} local best fits, and may have missed the "
            f"global one. The best so far is {best_fit}. Narrow the priors, or pass start= with a "
            "point near the fit that you expect"
        )


def collect_failure_warnings(problem: Problem, evaluator: ModelEvaluator, z: Floats) -> list[str]:
    """Return a warning that counts the failed solves and locates them relative to the draws `z`."""
    if not (counter := evaluator.counter).failure_count:
        return []
    prior, (x, first_failure) = problem.joint, counter.failures[0]
    nearby_failures = find_nearby_failures(prior, counter.failures, z)
    effect = (
        f"They cut the posterior at {format_failure_region(prior, nearby_failures, z)}."
        if nearby_failures
        else "None was near the posterior: they lie at "
        f"{format_failure_region(prior, counter.failures, z)}."
    )
    message, cause_sentences = first_failure.message, ""
    if Capability.TRACEABLE in problem.forward_model.capabilities:
        message, cause_sentences = _classify_compiled_failures(problem, evaluator)
    elif counter.no_data_count:
        cause_sentences = f"{counter.no_data_count:,} of them returned a no-data value. "
    causes = [record.failure for record in counter.failures]
    if count := sum(cause.is_solver_failure and not cause.timed_out for cause in causes):
        cause_sentences += f"{count:,} of them were failures of the built-in solver. "
    # Compiled chains do not tell why a solve failed, and not every failure is recorded.
    if count := sum(cause.is_outside_support for cause in causes):
        cause_sentences += (
            f"{'At least ' * (count < counter.failure_count)}{count:,} of them predicted a value "
            "outside the support of the likelihood. "
        )
    return [
        f"{counter.failure_count:,} of {counter.solves:,} solves failed, and their parameter "
        f"values were given zero probability. {effect} {cause_sentences}The first was at "
        f"{prior.layout.format_point(x)}: {message:.500}"
    ]


def _classify_compiled_failures(problem: Problem, evaluator: ModelEvaluator) -> tuple[str, str]:
    """Return the first failure's message, and a sentence that counts the no-data values.

    Compiled code reports both NaN and a no-data value as NaN, so a sample is solved again.
    """
    counter, compiled = evaluator.counter, evaluator.compiled
    model, message = cast(Traceable, problem.forward_model), counter.failures[0].failure.message
    if not model.no_data or time.perf_counter() > counter.deadline:
        return message, ""
    sample = counter.failures[:: -(-len(counter.failures) // MAX_REPEATED_FAILURES)]
    if (solve_rows := compiled and compiled.unmasked_outputs) is None:
        solve_rows = model.compile_model(problem.joint.layout).outputs
    outputs = solve_rows(np.array([failure.x for failure in sample]))
    mask = problem.schema.select_no_data(model.no_data).find_entries(outputs)
    if mask[0].any():
        message = f"The model returned {describe_no_data(outputs[0, mask[0]][0], model.no_data)}."
    if not (count := mask.any(axis=1).sum()):
        return message, ""
    return message, f"Of {len(sample)} that were repeated, {count} returned a no-data value. "


def find_uninformed_parameters(problem: Problem, z: Floats, limits: WarningPolicy) -> list[str]:
    """Return the labels of the non-field scalars whose marginal posterior is nearly the prior."""
    blocks, z = problem.joint.blocks, z[:: -(-len(z) // 4000)]
    uninformed_mask, uninformed_names = np.zeros(problem.joint.dim, bool), set[str]()
    for name, prior in blocks.priors.items():
        # The data inform a parameter through its parents too.
        if isinstance(prior, Field) or not uninformed_names.issuperset(prior.parents):
            continue
        draws = prior.standardise_entries(blocks.select_entries(z, name))
        cdf_gap = np.abs(
            ndtr(np.sort(draws, axis=0)) - (np.arange(len(draws))[:, None] + 0.5) / len(draws)
        )
        block_mask = (cdf_gap.max(axis=0) < limits.max_uninformed_cdf_gap) & (
            draws.std(axis=0) > 1 - 1.2 * limits.max_uninformed_cdf_gap
        )
        uninformed_mask[blocks.entries[name]] = block_mask
        if block_mask.all():
            uninformed_names.add(name)
    return list(compress(problem.joint.layout.labels, uninformed_mask))


def collect_forecast_warnings(forecasts: Mapping[str, ForecastDraws]) -> list[str]:
    """Return warnings about `forecasts` that are no-data values, NaN or infinite at some draws."""
    warnings = []
    for name, forecast in forecasts.items():
        entry_axes = tuple(range(2, forecast.values.ndim))
        failed_mask = np.isnan(forecast.values).any(axis=entry_axes)
        if forecast.no_data_count:
            warnings.append(
                f"At {forecast.no_data_count:,} of {failed_mask.size:,} draws, which its bands "
                f"leave out, the forecast {name!r} is {forecast.no_data_description}."
            )
        if failed_count := failed_mask.sum() - forecast.no_data_count:
            warnings.append(
                f"The forecast {name!r} failed or was NaN at {failed_count:,} of "
                f"{failed_mask.size:,} draws, which its bands leave out. "
                f"{forecast.failure:.300}".strip()
            )
        if (infinite_mask := np.isinf(forecast.values).any(axis=entry_axes)).any():
            warnings.append(
                f"The forecast {name!r} is infinite at {infinite_mask.sum():,} of "
                f"{infinite_mask.size:,} draws."
            )
    return warnings


def collect_prior_warnings(
    priors: Mapping[str, Prior],
    z: Floats,
    limits: WarningPolicy,
    row_names: Mapping[str, str] = MappingProxyType({}),
) -> list[str]:
    """Return warnings about draws `z` that lie far in a prior's tail, or at one of its bounds.

    `row_names` replaces a scalar's name, such as `k[0]`, by one with its labels.
    """
    joint = JointPrior(priors)
    warnings, blocks = [], joint.blocks
    all_labels = np.array([row_names.get(label, label) for label in joint.layout.labels], object)
    for name in filter(blocks.priors.__contains__, joint.priors):
        prior, labels = blocks.priors[name], all_labels[blocks.entries[name]]
        draws = blocks.select_entries(z, name)
        if isinstance(prior, Field):
            if joint.hierarchy and prior.parents:
                prior = joint.hierarchy.condition_priors(joint.transform_latent(z.mean(0)))[name]
            prior_draws = prior.apply_root(
                np.random.default_rng(0).standard_normal((64, draws.shape[1]))
            )
            shifts = np.abs(prior.apply_root(draws.mean(axis=0))) / prior_draws.std(axis=0)
            if shifts.max() > limits.max_prior_shift + 1:
                warnings.append(
                    f"The data put {labels[shifts.argmax()]} about {shifts.max():.0f} standard "
                    "deviations from the centre of its prior. Check that prior."
                )
            continue
        if prior.parents or not isinstance(prior, Uniform):
            shifts = np.abs(prior.standardise_entries(draws.mean(axis=0)))
            for i in np.flatnonzero(shifts > limits.max_prior_shift)[:3]:
                warnings.append(
                    f"The data put {labels[i]} {shifts[i]:.1f} standard deviations "
                    "from the centre of its prior. Check that prior."
                )
            continue
        for side, bound in [("lower", prior.low.ravel()), ("upper", prior.high.ravel())]:
            x = prior.transform_latent(draws)
            distances = np.abs(np.log(x / bound) if prior.logarithmic else x - bound)
            distances /= np.maximum(distances.max(axis=0), 1e-300)
            # The ratio of these quantiles is 0.1 if the bound truncates the posterior.
            low_quantile, high_quantile = np.quantile(distances, [0.02, 0.2], axis=0)
            truncated_mask = (
                distances.mean(axis=0) <= limits.max_bound_distance * distances.std(axis=0)
            ) & (low_quantile <= high_quantile / 4)
            for i in np.flatnonzero(truncated_mask)[:3]:
                warnings.append(
                    f"{labels[i]} is concentrated at its {side} bound, {bound[i]:g}: the answer "
                    "depends on that bound."
                )
    return warnings


def _measure_separation(positions: Floats) -> float:
    """Return a score that is positive if the density is low between peaks at 0 and 1.

    `positions` are the draws' coordinates on the line through the two peaks.
    """
    counts = np.histogram(positions, 7, (-1 / 12, 13 / 12))[0]
    return float(0.15 * min(counts[0], counts[-1]) - counts.min())


def collect_mode_warnings(posterior: Posterior, laplace: Mixture, z: Floats) -> list[str]:
    """Return a warning if several separate modes of `laplace` hold 1% of the draws `z` each."""
    if len(laplace) == 1:
        return []
    z = z[:: -(-len(z) // 4000)]
    offsets = laplace.standardise_points(z)
    mode_indices = np.linalg.norm(offsets, axis=1).argmin(axis=0)
    fractions = np.bincount(mode_indices, minlength=len(laplace)) / len(z)
    mean_offsets, group = laplace.standardise_points(laplace.means), np.arange(len(laplace))
    for k, j in permutations(np.flatnonzero(fractions), 2):
        if group[k] != group[j]:
            direction = mean_offsets[k, :, j]
            positions = (
                direction
                @ offsets[k][:, (mode_indices == k) | (mode_indices == j)]
                / (direction @ direction)
            )
            if _measure_separation(positions) < 0:
                group[group == group[k]] = group[j]
    peaks = [
        (fractions[group == g].sum(), np.argmax(fractions * (group == g))) for g in np.unique(group)
    ]
    peaks = sorted((peak for peak in peaks if peak[0] >= 0.01), reverse=True)
    if len(peaks) < 2:
        return []
    prior = posterior.prior
    descriptions = [
        f"{fraction:.0%} near {prior.layout.format_point(prior.transform_latent(laplace.means[k]))}"
        for fraction, k in peaks[:4]
    ]
    return [
        f"The posterior has {len(peaks)} separate peaks ({'; '.join(descriptions)}), so a mean and "
        "standard deviation describe it badly. Look at the plots."
    ]


def collect_low_rank_mode_warnings(modes: Sequence[PosteriorMode], trace: Trace) -> tuple[str, ...]:
    """Return a warning if a mode that is separate from the best holds 1% to 99% of the draws."""
    z, best, fractions = trace.select_draws(2000), modes[0].laplace, []
    for mode in modes[1:]:
        direction = best.scale_rows(mode.z - best.mean, best.scales**-2)
        positions = (z - best.mean) @ direction / ((mode.z - best.mean) @ direction)
        if _measure_separation(positions) > 0:
            fractions.append(np.mean(positions > 0.5))
    if not any(0.01 <= fraction <= 0.99 for fraction in fractions):
        return ()
    return (
        "The posterior has separate peaks, so a mean and standard deviation describe it badly. "
        "Look at the draws.",
    )
