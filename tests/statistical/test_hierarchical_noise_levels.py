"""A field with an unknown length, observed by data sets that have separate noise levels."""

import numpy as np
import pytest
from hierarchical_fields import LENGTH_PRIOR
from monte_carlo import assert_moments
from scipy.special import softmax

import retrodict as rd
from retrodict.inference.hyperparameter_fit import fit_hyperparameters
from retrodict.inference.settings import Settings, open_context

LINE = np.linspace(0, 1, 20)
MATRICES = {
    "head": np.eye(len(LINE))[1::4],
    "flux": np.eye(len(LINE))[[2, 2, 7, 7, 15, 15]],
    "total": np.ones((1, len(LINE))) / len(LINE),
}
LEVEL_PRIORS = {"head": rd.LogUniform(0.01, 1), "flux": rd.LogNormal(0.2, 0.7)}
TOTAL_SD = 0.1


def predict_data(g):
    return {name: matrix @ g for name, matrix in MATRICES.items()}


def build_problem(total_noise=None, has_missing_datum=False):
    rng = np.random.default_rng(0)
    outputs = predict_data(rd.Matern(LINE, sd=1, length=0.3).sample(seed=1))
    data = {name: y + 0.1 * rng.standard_normal(len(y)) for name, y in outputs.items()}
    if has_missing_datum:
        data["head"][1] = np.nan
    noise = {name: rd.GaussianNoise(sd=prior) for name, prior in LEVEL_PRIORS.items()}
    noise["total"] = total_noise or rd.GaussianNoise(sd=TOTAL_SD)
    prior = {"g": rd.Matern(LINE, sd=1, length="length"), "length": LENGTH_PRIOR}
    return rd.Problem(rd.BlackBox(predict_data), prior, data, noise)


def compute_exact_moments(data):
    """Return the posterior mean and variance of g[5], and of the log of each scalar."""
    z, matrix = np.linspace(-4.8, 4.8, 41), np.vstack(list(MATRICES.values()))
    values = np.concatenate([data[name] for name in MATRICES])
    lengths = LENGTH_PRIOR.transform_latent(z)
    sds = np.meshgrid(*(p.transform_latent(z) for p in LEVEL_PRIORS.values()), indexing="ij")
    row_counts = [len(rows) for rows in MATRICES.values()]
    noise_sds = np.repeat(np.dstack([*sds, np.full_like(sds[0], TOTAL_SD)]), row_counts, axis=-1)
    tables = []
    for length, latent in zip(lengths, z, strict=True):
        root = rd.Matern(LINE, sd=1, length=length).apply_root(np.eye(len(LINE)))
        prior = root.T @ root
        covariance = matrix @ prior @ matrix.T + noise_sds[..., None] ** 2 * np.eye(len(values))
        precision, cross = np.linalg.inv(covariance), matrix @ prior[5]
        energy = np.linalg.slogdet(covariance)[1] + precision @ values @ values
        energy += z[:, None] ** 2 + z**2 + latent**2
        variance = prior[5, 5] - precision @ cross @ cross
        tables.append([-energy / 2, precision @ values @ cross, variance])
    log_density, means, variances = np.moveaxis(tables, 1, 0)
    weights = softmax(log_density)

    def compute_moments(values, conditional_variances=0):
        mean = np.sum(weights * values)
        return mean, np.sum(weights * ((values - mean) ** 2 + conditional_variances))

    return {
        "length": compute_moments(np.log(lengths)[:, None, None]),
        "head_noise_sd": compute_moments(np.log(sds[0])),
        "flux_noise_sd": compute_moments(np.log(sds[1])),
        "g": compute_moments(means, variances),
    }


def test_a_linear_model_is_standard_normal_given_the_length_and_the_levels():
    rng = np.random.default_rng(0)
    with open_context(build_problem(), Settings(seed=0)) as context:
        fit = fit_hyperparameters(context)
        target = fit.build_target()
        assert target.dim == context.prior.dim + 2
        y = rng.standard_normal((6, target.dim))
        y[:, target.latent_indices] = fit.laplace.reference + np.array([0, -1.5, 1])
        assert np.ptp(target.compute_misfit(y)) < 0.5


def test_the_density_is_exact_with_a_missing_datum_and_student_noise():
    problem = build_problem(rd.StudentNoise(sd=TOTAL_SD, dof=4), has_missing_datum=True)
    rng = np.random.default_rng(0)
    with open_context(problem, Settings(seed=0)) as context:
        target, dim = fit_hyperparameters(context).build_target(), context.prior.dim
        y = rng.standard_normal((3, dim + 2))
        misfit = target.compute_misfit(y)
        (z,), (data_misfit,) = target.lift_points(y[None], misfit[None], rng)
        np.testing.assert_allclose(data_misfit, context.full.compute_misfit(z), atol=1e-3)
        np.testing.assert_allclose(target.map_to_y(np.c_[z, y[:, dim:]]), y, atol=1e-7)
        outputs = context.full.evaluator.compute_outputs(context.prior.transform_latent(z))
    steps, expected = 1e-5 * np.eye(dim + 2)[:dim], []
    for row, z_row, output in zip(y, z, outputs, strict=True):
        jacobian = (target.map_to_z(row + steps) - target.map_to_z(row - steps)) / 2e-5
        priors = zip(LEVEL_PRIORS.values(), row[dim:, None], strict=True)
        levels = np.concatenate([prior.transform_latent(latent) for prior, latent in priors])
        log_density = problem.likelihood.fix_unknowns(levels).compute_log_density(output)
        log_density += np.linalg.slogdet(jacobian)[1] - (z_row @ z_row - row[:dim] @ row[:dim]) / 2
        expected.append(-log_density)
    assert np.ptp(misfit - expected) < 1e-4


@pytest.mark.slow
def test_separate_levels_match_quadrature_after_resuming(tmp_path):
    problem = build_problem()
    with pytest.raises(rd.NotConverged, match="stopped early"):
        rd.invert(problem, seed=0, out=tmp_path, max_solves=3000)
    result = rd.invert(problem, seed=0, out=tmp_path)
    assert result.summary["trusted"]
    assert result.summary["method"].startswith("partially centred")
    assert result.summary["full_solves"] < 100 * result.summary["min_ess"]
    expected = compute_exact_moments(problem.data)
    assert_moments(result.posterior["g"].values[..., 5], *expected.pop("g"))
    for name, moments in expected.items():
        assert_moments(np.log(result.posterior[name].values), *moments)
