"""Recompute the posterior statistics in _reliability_nist.json. Nothing here uses retrodict.

Usage: _reliability_nist_reference.py [set ...]. By default, all.

The linear parameters are integrated out, which leaves one to five nonlinear ones. Cubature over
their whole prior gives most references. For Thurber, which has poles, and Lanczos3, which has six
thin curved modes, the error bound needs too many cells, so two partitions of limited size must
agree. Six sets have nearly normal modes that are too narrow for a partition. They use importance
sampling around every symmetric image of the certified fit, and a multistart search for other modes.
"""

import json
import sys

import numpy as np
from _reliability_nist import (
    NIST_MODELS,
    REFERENCE_PATH,
    NistSet,
    load_nist_set,
    read_nist_references,
)
from _reliability_quadrature import (
    Evaluation,
    Integrand,
    build_reference,
    compute_norms,
    compute_statistics,
    evaluate_log_densities,
    integrate_cells,
    integrate_posterior,
    normalise_log_weights,
    partition_domain,
)
from scipy import optimize, special, stats

CUBATURE_NODE_COUNT, IMPORTANCE_SAMPLE_COUNT = 100_000, 200_000
CELL_COUNT_LIMITS = {"Lanczos3": (550_000, 700_000), "Thurber": (150_000, 500_000)}
IMPORTANCE_SAMPLED_SETS = ("Gauss1", "Gauss2", "Gauss3", "Hahn1", "Lanczos1", "Lanczos2")
MIN_IMPORTANCE_ESS, START_COUNT = 3000, 100
# A local optimum over this many certified sd from the certified fit is another mode. It must
# exceed the certified chi-square by `MIN_CHI_SQUARE_GAP`.
MIN_MODE_DISTANCE, MIN_CHI_SQUARE_GAP = 20, 100


def orthogonalise_columns(columns: np.ndarray) -> np.ndarray:
    """Apply modified Gram-Schmidt in place to `columns`, (columns, points, rows), and return R.

    The last column is not normalised, and becomes the least-squares residual. R has the shape
    (columns - 1, columns, points).
    """
    triangle = np.zeros((len(columns) - 1, *columns.shape[:2]))
    for index, column in enumerate(columns[:-1]):
        triangle[index, index] = compute_norms(column)
        column /= triangle[index, index, :, None]
        for later in range(index + 1, len(columns)):
            triangle[index, later] = np.einsum("pr,pr->p", column, columns[later])
            columns[later] -= triangle[index, later, :, None] * column
    return triangle


def draw_truncated_normal(
    rng, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return N(0, 1) draws within [`lower`, `upper`], and each interval's log-probability."""
    signs = np.where(lower + upper > 0, -1, 1)  # The lower tail has the better precision.
    low, high = np.sort([signs * lower, signs * upper], axis=0)
    start, probability = special.ndtr(low), special.ndtr(high) - special.ndtr(low)
    draws = special.ndtri(start + probability * rng.random(len(low)))
    return signs * np.clip(draws, low, high), np.log(probability + 1e-300)


def build_marginal_integrand(nist_set: NistSet) -> Integrand:
    """Return the posterior over the logarithms of the nonlinear parameters' magnitudes.

    A wide normal pseudo-prior on the linear parameters keeps the marginal finite where columns
    coincide. They are drawn within their bounds by the Geweke-Hajivassiliou-Keane simulator, whose
    weight also divides the pseudo-prior out.
    """
    model, nonlinear = nist_set.model, nist_set.nonlinear_indices
    linear, data_count = list(model.linear_indices), len(nist_set.data)
    signs, rng = np.sign(nist_set.certified_values[nonlinear]), np.random.default_rng(0)
    lower, upper = nist_set.bounds[linear].T
    centres, widths = (lower + upper) / 2, upper - lower

    def evaluate_posterior(coordinates):
        values = signs * np.exp(coordinates)
        arguments = nist_set.x, *values.T[..., None]
        columns = np.zeros((len(linear) + 1, len(values), data_count + len(linear)))
        with np.errstate(over="ignore"):
            for index, column in enumerate(model.compute_columns(*arguments)):
                columns[index, :, :data_count] = np.clip(column, -1e100, 1e100) / nist_set.noise_sd
                columns[index, :, data_count + index] = 1 / widths[index]
        target = nist_set.data - model.compute_offset(*arguments)
        columns[-1, :, :data_count] = target / nist_set.noise_sd
        columns[-1, :, data_count:] = centres / widths
        triangle = orthogonalise_columns(columns)
        draws, log_factor = np.zeros((len(linear), len(values))), coordinates.sum(axis=1)
        log_weight = np.zeros(len(values))
        for index in reversed(range(len(linear))):
            sd = 1 / triangle[index, index]
            mean = sd * (triangle[index, -1] - (triangle[index, :-1] * draws).sum(axis=0))
            deviates, log_probability = draw_truncated_normal(
                rng, (lower[index] - mean) / sd, (upper[index] - mean) / sd
            )
            draws[index] = np.clip(mean + sd * deviates, lower[index], upper[index])
            log_factor += np.log(sd)
            log_weight += (
                log_probability + ((draws[index] - centres[index]) / widths[index]) ** 2 / 2
            )
        return Evaluation(columns[-1], log_factor, log_weight, np.hstack([values, draws.T]))

    bounds = np.sort(np.log(abs(nist_set.bounds[nonlinear])), axis=1)
    return Integrand(evaluate_posterior, bounds, [nist_set.labels[i] for i in nonlinear + linear])


def sample_symmetric_modes(nist_set: NistSet, scale: float, seed: int) -> tuple[dict, float]:
    """Return statistics and their ESS, from Student's t proposals `scale` times the modes' size."""
    integrand, rng = build_marginal_integrand(nist_set), np.random.default_rng(seed)
    (lower, upper), modes = integrand.bounds.T, []
    for indices in nist_set.list_symmetries():
        indices = indices[nist_set.nonlinear_indices]
        centre = np.log(abs(nist_set.certified_values[indices]))
        steps = np.diag(nist_set.certified_sds[indices] / nist_set.certified_values[indices]) / 10
        residuals = integrand.evaluate(centre + np.vstack([steps, -steps])).residuals
        differences = np.subtract(*np.split(residuals, 2)) / 2
        factor = scale * steps @ np.linalg.inv(np.linalg.qr(differences.T, mode="r"))
        modes.append((centre, factor))
    standard = stats.multivariate_t(np.zeros(len(lower)), df=4, seed=rng)
    count = IMPORTANCE_SAMPLE_COUNT // len(modes)
    points = np.vstack([centre + standard.rvs(count) @ factor.T for centre, factor in modes])
    points = points[((points > lower) & (points < upper)).all(axis=1)]
    log_proposals = [
        standard.logpdf(np.linalg.solve(factor, (points - centre).T).T)
        - np.linalg.slogdet(factor)[1]
        for centre, factor in modes
    ]
    log_densities, values = evaluate_log_densities(integrand, points)
    weights = normalise_log_weights(log_densities - np.logaddexp.reduce(log_proposals))
    return compute_statistics(integrand.labels, values, weights), float(1 / (weights @ weights))


def compute_chi_square_gap(nist_set: NistSet) -> float:
    """Return the excess chi-square of the best other optimum that `START_COUNT` fits find."""
    rng, (lower, upper) = np.random.default_rng(0), nist_set.bounds.T
    gaps = [1e300]  # JSON has no infinity
    for start in lower * (upper / lower) ** rng.random((START_COUNT, len(lower))):
        fit = optimize.least_squares(
            lambda values: nist_set.compute_outputs(values) - nist_set.data,
            start,
            bounds=(lower, upper),
            x_scale="jac",
            gtol=None,
            max_nfev=100,
        )
        images = np.array([fit.x[indices] for indices in nist_set.list_symmetries()])
        distance = (abs(images - nist_set.certified_values) / nist_set.certified_sds).max(1).min()
        if fit.success and distance > MIN_MODE_DISTANCE:
            gaps.append((2 * fit.cost - nist_set.certified_rss) / nist_set.noise_sd**2)
    return float(min(gaps))


def compute_nist_reference(name: str) -> dict:
    nist_set = load_nist_set(name)
    if name in CELL_COUNT_LIMITS:
        integrand, estimates = build_marginal_integrand(nist_set), []
        for level, max_cell_count in enumerate(CELL_COUNT_LIMITS[name]):
            cells, _ = partition_domain(integrand, level, max_cell_count)
            estimates.append(integrate_cells(integrand, cells, 4 * CUBATURE_NODE_COUNT, level))
        return {"method": "cubature of limited size"} | build_reference(*estimates)
    if name not in IMPORTANCE_SAMPLED_SETS:
        reference = integrate_posterior(build_marginal_integrand(nist_set), CUBATURE_NODE_COUNT)
        return {"method": "cubature"} | reference
    wide_statistics, wide_ess = sample_symmetric_modes(nist_set, scale=2.0, seed=0)
    statistics, ess = sample_symmetric_modes(nist_set, scale=1.2, seed=1)
    reference, gap = build_reference(wide_statistics, statistics), compute_chi_square_gap(nist_set)
    min_ess = min(wide_ess, ess)
    reference["is_converged"] &= min_ess >= MIN_IMPORTANCE_ESS and gap >= MIN_CHI_SQUARE_GAP
    return {"method": "importance sampling", "ess": min_ess, "chi_square_gap": gap} | reference


def round_statistics(statistics: dict) -> dict:
    """Round the statistics of one scalar to 0.0001 of the smallest gap between its quantiles."""
    quantiles = statistics["quantiles"]
    decimals = 4 - int(np.floor(np.log10(np.diff(quantiles).min())))
    return {
        "mean": round(statistics["mean"], decimals),
        "sd": round(statistics["sd"], decimals),
        "kurtosis": round(statistics["kurtosis"], 2),
        "quantiles": [round(quantile, decimals) for quantile in quantiles],
    }


def update_references(names: list[str]) -> None:
    references = read_nist_references()
    for name in names:
        reference = compute_nist_reference(name)
        scalars = reference.pop("scalars")
        print(name, reference, flush=True)
        rounded = {label: round_statistics(scalars[label]) for label in sorted(scalars)}
        references[name] = reference | {"scalars": rounded}
        lines = [f'"{key}": {json.dumps(value)}' for key, value in sorted(references.items())]
        REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    update_references(sys.argv[1:] or list(NIST_MODELS))
