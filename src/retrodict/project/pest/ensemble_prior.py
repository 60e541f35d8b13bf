"""The prior with the moments of a parameter ensemble."""

import numpy as np

from retrodict.errors import InputError
from retrodict.models.external.pest.case import format_name_sample
from retrodict.numerics.arrays import Floats
from retrodict.numerics.truncated_moments import fit_truncated_normal
from retrodict.probability.correlated import (
    correlate_by_ensemble,
)
from retrodict.project.pest.control import ControlFile
from retrodict.project.pest.marginals import ParameterPrior, require_names, select_marginals
from retrodict.project.pest.matrices import read_matrix
from retrodict.project.pest.options import Option
from retrodict.project.pest.parameters import Parameters

ENSEMBLE_ROUNDING = 1e-5  # relative; PEST++ writes six digits


def _read_ensemble(control: ControlFile, parameters: Parameters, option: Option) -> Floats:
    """Return the realisations in the file of `option`, shape (realisations, all parameters).

    A fixed parameter that the file lacks, and each tied one, has its initial value.
    """
    path = control.directory.require_file(option.value, option.line)
    matrix = read_matrix(path, option.value)
    rows, row_names, names = matrix.build_dense(option.value), *matrix[1:]
    if path.suffix.lower() == ".csv" and not control.options.get_flag("ies_csv_by_reals", True):
        rows, row_names, names = rows.T, names, row_names
    require_names(parameters.select_names(parameters.adjustable_mask), names, option)
    if len(rows := rows[[name != "base" for name in row_names]]) < 2:
        raise InputError(f"{option.value} needs at least 2 realisations besides 'base'.")
    targets = np.array([parameters.indices.get(name, -1) for name in names])
    used_mask = (targets >= 0) & (parameters.parents[targets] < 0)
    ensemble = np.tile(parameters.values, (len(rows), 1))
    ensemble[:, targets[used_mask]] = rows[:, used_mask]
    return ensemble


def read_ensemble_prior(
    control: ControlFile, parameters: Parameters, option: Option
) -> ParameterPrior:
    """Return the prior with the means, variances and correlations of the ensemble of `option`."""
    ensemble, file_name = _read_ensemble(control, parameters, option), option.value
    adjustable_mask = parameters.adjustable_mask
    bounds = select_marginals(control, parameters, adjustable_mask)
    if bounds.is_bounded:
        ensemble[:, adjustable_mask] = ensemble[:, adjustable_mask].clip(bounds.lows, bounds.highs)
    varying_mask = np.ptp(ensemble, axis=0) > 0
    changed_mask = ~np.isclose(ensemble[0], parameters.values, ENSEMBLE_ROUNDING, 0) & ~varying_mask
    for invalid_mask, problem in [
        (varying_mask & parameters.fixed_mask, "varies the fixed parameter {}. Make it adjustable"),
        (parameters.log_mask & (ensemble <= 0).any(axis=0), "has a value <= 0 for the log of {}"),
        (np.full(len(varying_mask), not varying_mask.any()), "varies none of {}"),
    ]:
        if names := parameters.select_names(invalid_mask):
            raise InputError(f"{file_name} {problem.format(format_name_sample(names))}.")
    values = np.where(changed_mask, ensemble[0], parameters.values)
    tied = np.flatnonzero((parameters.parents >= 0) & changed_mask[parameters.parents])
    values[tied] *= values[parameters.parents[tied]] / parameters.values[parameters.parents[tied]]

    marginals = select_marginals(control, parameters, varying_mask)
    rows = marginals.transform_values(ensemble[:, varying_mask])
    means, deviations = rows.mean(axis=0), rows.std(axis=0, ddof=1)
    if marginals.is_bounded:  # the ensemble's moments already show the effect of the bounds
        limits = marginals.transform_values(np.array([marginals.lows, marginals.highs]))
        means, deviations = fit_truncated_normal(means, deviations, *limits)
    priors = marginals.build_priors(np.exp(means, out=means, where=marginals.log_mask), deviations)
    unused = " parcov is not used." if control.options.get_option("parcov") else ""
    notes = [
        f"The prior is normal (in log10 for a log parameter), with the means and the covariance of "
        f"the {len(rows):,} realisations in {file_name}. "
        f"{marginals.describe_bounds()}{unused}"
    ]
    if len(rows) <= len(priors):
        notes.append(
            f"That covariance spans only {len(rows) - 1:,} of {len(priors):,} directions, so the "
            f"posterior may be too narrow. Prefer parcov, without {option.name}."
        )
    if names := parameters.select_names(changed_mask | (adjustable_mask & ~varying_mask)):
        notes.append(f"Fixed at their one value in {file_name}: {format_name_sample(names)}.")
    return ParameterPrior(correlate_by_ensemble(priors, rows, file_name), values, notes)
