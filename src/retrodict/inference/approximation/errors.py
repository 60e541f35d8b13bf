"""How far an approximation may be from the posterior, and whether its ensemble has collapsed."""

from typing import NamedTuple

import numpy as np

from retrodict.inference.approximation.base import Estimate
from retrodict.inference.approximation.values import TransferredValues, transfer_columns
from retrodict.inference.policy import ApproximationPolicy
from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import compute_gram_eigenpairs
from retrodict.reduction.regression.features import multiply_rows

MIN_INFORMED_EIGENVALUE = 0.25
MAX_COMPARED_UNKNOWNS, MAX_COMPARED_COMPONENTS = 2000, 10
DRIFT_WEIGHT, SITE_WEIGHT, FAILURE_WEIGHT = 0.5, 0.5, 1.0


class Indicators(NamedTuple):
    """Measured quantities that an error grows with. Shifts are in posterior sds."""

    draw_count: int
    local_count: int  # of the runs on which the regression's error was measured
    regressed_count: float  # of the data's components, by a regression among the draws
    unresolved_count: float  # of the components in which the regression's error exceeds the noise
    misfit_error: float  # the sd of the error in the log-likelihood
    site_error: float  # the part of that from a normal form of the likelihood
    drift: float  # of the posterior from the last batch, in the informed directions
    mean_gap: float  # between the draws and the reference, in forecasts
    sd_gap: float
    forecast_error: float  # of one regressed forecast
    tail_factor: float  # the forecasts' sampling error of an sd, over that of a mean
    extrapolated_fraction: float
    failure_fraction: float  # of the last batch
    spread_ratio: float  # of the draws' sds to the reference's, for a typical unknown
    scatter: float  # of the last runs' predictions, in units of the noise


class ErrorEstimate(NamedTuple):
    """Bounds on root-mean-square errors, which hold in about nine cases of ten; or None."""

    mean_error: float | None  # of means, in posterior standard deviations
    sd_error: float | None  # of standard deviations, relative
    is_collapsed: bool
    obstacle: str = ""  # why there are no bounds


def _compute_rms(values: Floats) -> float:
    """Return the root mean square of the finite `values`, or 0 if there is none."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.square(finite).sum() / max(finite.size, 1)))


def _average_forecasts(indicators: list[Floats]) -> float:
    """Return the root mean square of `indicators`, in which each forecast counts equally."""
    return _compute_rms(np.array([_compute_rms(a) for a in indicators if np.isfinite(a).any()]))


def _measure_tails(values: Floats) -> Floats:
    """Return each column's relative standard error of an sd, times the root of the row count."""
    with np.errstate(all="ignore"):
        scores = (values - values.mean(axis=0)) / values.std(axis=0)
        return np.sqrt((scores**4).mean(axis=0) - 1) / 2


def measure_indicators(estimate: Estimate, forecasts: list[TransferredValues]) -> Indicators:
    """Return the indicators of `estimate`, whose returned forecasts are `forecasts`."""
    emulated, runs, z = estimate.emulated, estimate.runs, estimate.ensemble.z
    reference = estimate.reference or estimate.ensemble
    directions = compute_gram_eigenpairs(emulated.jacobian, MIN_INFORMED_EIGENVALUE).vectors
    local, informed = (
        multiply_rows(directions, rows.T).T for rows in (runs.z[emulated.local], reference.z)
    )
    values = emulated.convert_residuals(runs.residuals)
    # Without forecasts, the data's leading components stand in for them.
    forecasts = forecasts or [transfer_columns(estimate, values[:, :MAX_COMPARED_COMPONENTS])]
    errors = [part.regression_errors.clip(max=1) for part in forecasts]
    columns = slice(None, None, -(-z.shape[1] // MAX_COMPARED_UNKNOWNS))
    variances = np.linalg.eigvalsh(emulated.error_covariance).clip(0)
    return Indicators(
        draw_count=len(z),
        local_count=len(emulated.local),
        regressed_count=estimate.ensemble.regressed_count,
        unresolved_count=float((variances / (1 + variances)).sum()),
        misfit_error=float(np.std(emulated.compute_misfit_errors(runs.residuals))),
        site_error=float(np.std(emulated.compute_site_errors(emulated.project_points(z[:200])))),
        drift=_compute_rms((np.median(local, 0) - np.median(informed, 0)) / informed.std(0)),
        mean_gap=_average_forecasts([part.mean_gaps for part in forecasts]),
        sd_gap=_average_forecasts([part.sd_gaps for part in forecasts]),
        forecast_error=_average_forecasts(errors),
        tail_factor=max(_average_forecasts([_measure_tails(p.values) for p in forecasts]), 1),
        extrapolated_fraction=reference.extrapolated_fraction,
        failure_fraction=runs.failure_fraction,
        spread_ratio=float(np.median(z[:, columns].std(0) / reference.z[:, columns].std(0))),
        scatter=_compute_rms(values[emulated.local].std(axis=0)),
    )


def estimate_errors(
    estimate: Estimate, indicators: Indicators, limits: ApproximationPolicy
) -> ErrorEstimate:
    """Return the bounds on the errors of `estimate` that its `indicators` support."""
    if indicators.spread_ratio < limits.min_spread_ratio:
        return ErrorEstimate(None, None, True, "the ensemble has collapsed")
    if estimate.obstacle:
        return ErrorEstimate(None, None, False, estimate.obstacle)
    variances = np.array([1, indicators.tail_factor**2]) + indicators.regressed_count
    variances /= indicators.draw_count
    if indicators.extrapolated_fraction <= limits.max_extrapolated_fraction:
        variances += _estimate_regression_variances(indicators)
    elif estimate.is_regressed:
        return ErrorEstimate(None, None, False, "the emulator also fits the data far from any run")
    elif indicators.scatter > limits.max_scatter:
        return ErrorEstimate(None, None, False, "the members do not fit the data alike")
    mean_error, sd_error = limits.error_factor * np.sqrt(variances)
    if not mean_error <= limits.max_stated_error:
        return ErrorEstimate(None, None, False, "the runs are too few to resolve the posterior")
    return ErrorEstimate(float(mean_error), float(sd_error), False)


def _estimate_regression_variances(indicators: Indicators) -> Floats:
    """Return the squared errors of means and of sds that come from the regression."""
    drift_error = DRIFT_WEIGHT * indicators.drift
    # The error of the log-likelihood limits a shift, however that error arises.
    shift = min(
        indicators.misfit_error * (1 + indicators.drift),
        np.hypot(np.sqrt(indicators.unresolved_count / indicators.local_count), drift_error),
    )
    common = shift**2 + (SITE_WEIGHT * indicators.site_error) ** 2
    common += FAILURE_WEIGHT * indicators.failure_fraction / indicators.local_count
    forecast_errors = indicators.forecast_error * np.array([1, indicators.tail_factor])
    return (
        common
        + forecast_errors**2 / indicators.local_count
        + np.square([indicators.mean_gap, indicators.sd_gap])
    )
