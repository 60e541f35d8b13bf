"""The prior of a control file's parameters: from their bounds, a covariance or an ensemble."""

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats
from retrodict.probability.correlated import (
    correlate_priors,
    validate_covariance,
)
from retrodict.probability.priors import Prior
from retrodict.project.pest.control import ControlFile
from retrodict.project.pest.covariances import read_covariance
from retrodict.project.pest.ensemble_prior import read_ensemble_prior
from retrodict.project.pest.marginals import (
    Marginals,
    ParameterPrior,
    require_names,
    select_marginals,
)
from retrodict.project.pest.options import Option
from retrodict.project.pest.parameters import Parameters

DEFAULT_SIGMA_RANGE = 4.0
NUGGET = 1e-6  # of each variance; a covariance that was rounded to eight digits may be indefinite


def build_prior(control: ControlFile, parameters: Parameters) -> ParameterPrior:
    """Return the prior from an ensemble that exists, else from `parcov`, else from the bounds."""
    options, notes = control.options, []
    if ensemble := options.get_option("ies_parameter_ensemble"):
        if control.directory.find_file(ensemble.value):
            return read_ensemble_prior(control, parameters, ensemble)
        notes.append(
            f"{ensemble.line.location}: the prior ensemble {ensemble.value} does not exist, so "
            f"{ensemble.name} is NOT used, nor any correlation in it. To use it, put it in "
            f"{control.directory.path}."
        )
    mask, records = parameters.adjustable_mask, parameters.records
    marginals = select_marginals(control, parameters, mask)
    means = records.parse_numbers("mean", np.nan)
    records.reject_rows(
        mask & ((means < parameters.lows) | (means > parameters.highs)),
        lambda i: f"the mean of {parameters.names[i]!r}, {means[i]:g}, is outside its bounds.",
    )
    centres = np.where(np.isnan(means), parameters.values, means)[mask]
    if parcov := options.get_option("parcov"):
        priors = _read_covariance_priors(control, marginals, centres, parcov)
        source = f"the covariance in {parcov.value}"
    else:
        deviations, source = _compute_deviations(control, parameters, marginals)
        priors = marginals.build_priors(centres, deviations)
    centre = "initial value" if np.isnan(means[mask]).all() else "mean or initial value"
    notes.append(
        f"The prior is normal about each {centre} (in log10 for a log parameter), with {source}. "
        + marginals.describe_bounds()
    )
    return ParameterPrior(priors, parameters.values, notes)


def _compute_deviations(
    control: ControlFile, parameters: Parameters, marginals: Marginals
) -> tuple[Floats, str]:
    """Return the transformed standard deviations without a covariance, and a phrase for them."""
    mask = parameters.adjustable_mask
    sigma_range = control.options.get_positive_number("par_sigma_range") or DEFAULT_SIGMA_RANGE
    lows, highs = marginals.transform_values(np.array([parameters.lows, parameters.highs])[:, mask])
    given = parameters.records.parse_numbers("standard_deviation", np.nan)[mask]
    deviations = np.where(
        given > 0, marginals.convert_deviations(given), highs / sigma_range - lows / sigma_range
    )
    sources = ["the standard_deviation column"] * bool((given > 0).any())
    sources += [f"bounds that span {sigma_range:g} standard deviations"] * (not (given > 0).all())
    return deviations, f"{' or else '.join(sources)}, and no correlation"


def _read_covariance_priors(
    control: ControlFile, marginals: Marginals, centres: Floats, option: Option
) -> dict[str, Prior]:
    """Return the priors about `centres`, with the covariance in the file of `option`."""
    advice = f"Supply it, or remove {option.name} to take the prior from the bounds."
    path = control.directory.require_file(option.value, option.line, advice)
    covariance = read_covariance(path, option.value, control.directory, marginals.names)
    require_names(marginals.names, covariance.names, option)
    matrix = covariance.select_entries(marginals.names)
    validate_covariance(matrix, marginals.names, option.value)
    variances = matrix.diagonal()
    priors = marginals.build_priors(centres, marginals.convert_deviations(np.sqrt(variances)))
    regular_matrix = matrix + scipy.sparse.diags_array(NUGGET * variances)
    return correlate_priors(priors, regular_matrix, option.value)
