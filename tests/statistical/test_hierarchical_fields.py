"""Fields with an unknown sd and length, against quadrature and importance sampling."""

import numpy as np
import pytest
from hierarchical_fields import LENGTH_PRIOR, SD_PRIOR, build_linear_model, compute_exact_moments
from monte_carlo import assert_moments
from scipy.special import ndtr, softmax

import retrodict as rd
from retrodict.errors import InferenceFailure
from retrodict.inference.hyperparameter_fit import fit_hyperparameters
from retrodict.inference.second_method.hyperparameter_check import check_hierarchical_draws
from retrodict.inference.settings import Settings, open_context
from retrodict.optimisation import conditional_laplace
from retrodict.probability.joint_prior import JointPrior
from retrodict.results.text import describe_evidence
from retrodict.sampling.chains import Block
from retrodict.sampling.driver import Trace

LINE = np.linspace(0, 1, 60)
MATRIX = np.eye(len(LINE))[2::4]
HYPERPRIORS = {"s": SD_PRIOR, "length": LENGTH_PRIOR}


def simulate_data(noise_sd):
    truth = rd.Matern(LINE, sd=1.5, length=0.3).sample(seed=1)
    return MATRIX @ truth + noise_sd * np.random.default_rng(0).standard_normal(len(MATRIX))


def build_linear_problem(noise_sd, noise=None, field_class=rd.Matern, has_adjoint=True):
    prior = {"g": field_class(LINE, sd="s", length="length"), **HYPERPRIORS}
    model = build_linear_model(MATRIX, has_adjoint)
    return rd.Problem(model, prior, simulate_data(noise_sd), rd.GaussianNoise(sd=noise or noise_sd))


def build_nonlinear_problem():
    """Return a problem with two fields, a shared sd that the model also takes, and a mean."""

    def predict_data(k, path, s, offset):
        return np.r_[MATRIX @ k, path[::2] * s] + offset

    def apply_adjoint(weights, k, path, s, offset):
        path_weights = np.zeros(len(path))
        path_weights[::2] = weights[len(MATRIX) :]
        return {
            "k": weights[: len(MATRIX)] @ MATRIX,
            "path": s * path_weights,
            "s": path_weights @ path,
            "offset": weights.sum(),
        }

    prior = {
        "k": rd.Matern(LINE, sd="s", length="length", mean="m", log=True),
        "offset": rd.Normal(0, 0.3),
        "path": rd.Brownian(np.arange(1.0, 7), sd="s"),
        "m": rd.Normal(0, 0.5),
        **HYPERPRIORS,
    }
    data = np.r_[np.exp(simulate_data(0) / 3), 0.5, -0.4, 1]
    model = rd.BlackBox(predict_data, adjoint=apply_adjoint)
    return rd.Problem(model, prior, data, rd.GaussianNoise(sd=rd.LogNormal(0.1, 0.5)))


@pytest.mark.parametrize("max_dense_rank", [400, 2])
def test_the_partially_centred_density_is_exact(monkeypatch, max_dense_rank):
    monkeypatch.setattr(conditional_laplace, "MAX_DENSE_RANK", max_dense_rank)
    rng = np.random.default_rng(0)
    with open_context(build_nonlinear_problem(), Settings(seed=0)) as context:
        fit = fit_hyperparameters(context)
        target, dim = fit.build_target(), context.prior.dim
        y = rng.standard_normal((2, target.dim))
        y[:, target.latent_indices] = fit.laplace.reference + 0.3 * y[:, target.latent_indices]
        misfit, gradient = target.compute_gradients(y)
        steps = 1e-5 * np.eye(target.dim)
        differences = target.compute_misfit(y[0] + steps) - target.compute_misfit(y[0] - steps)
        np.testing.assert_allclose(gradient[0], differences / 2e-5, rtol=1e-3, atol=1e-3)

        z, data_misfit = target.lift_points(y[None], misfit[None], rng)
        np.testing.assert_allclose(data_misfit[0], fit.posterior.compute_misfit(z[0]), rtol=1e-6)
        np.testing.assert_allclose(target.map_to_y(np.c_[z[0], y[:, dim:]]), y, atol=1e-7)
        # The misfit in y has the map's log-determinant, which the line above has removed.
        jacobian = (
            target.map_to_z(y[0] + steps[:dim]) - target.map_to_z(y[0] - steps[:dim])
        ) / 2e-5
        latent = y[:1, target.latent_indices]
        update = fit.laplace.build_update(latent, *fit.laplace.transform_latent(latent))
        assert np.linalg.slogdet(jacobian)[1] == pytest.approx(-update.log_determinant[0], abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"length": "a"}, {"length": ("a", "b"), "angle": 30, "robin": 2.0, "nu": 3}]
)
def test_a_batch_of_lengths_gives_the_same_results_as_each_row(options):
    priors = {"a": LENGTH_PRIOR, "b": LENGTH_PRIOR}
    priors["g"] = rd.Matern((LINE[::12], LINE[::15]), sd=1, rescale=False, **options)
    joint = JointPrior(priors)
    z, rows = np.random.default_rng(0).standard_normal((2, 70, joint.dim))

    def compute_results(z, rows):
        x, gradient = joint.transform_latent(z), joint.linearise_transform(z).apply_adjoint(rows)
        log_determinant = joint.compute_log_determinant(z)[..., None]
        return np.concatenate([x, gradient, joint.invert_transform(x), log_determinant], axis=-1)

    expected = [compute_results(z[index], rows[index]) for index in (0, 9, 69)]
    np.testing.assert_allclose(compute_results(z, rows)[[0, 9, 69]], expected, rtol=1e-7, atol=1e-9)


def test_the_second_method_finds_hyperparameters_that_the_draws_lack():
    rng = np.random.default_rng(0)
    with open_context(build_linear_problem(0.01), Settings(seed=0)) as context:
        fit = fit_hyperparameters(context)
        target = fit.build_target()
        y = rng.standard_normal((400, target.dim))
        y[:, target.latent_indices] = fit.laplace.reference + 0.05 * y[:, target.latent_indices]
        z, misfit = target.lift_points(y, target.compute_misfit(y).reshape(4, -1), rng)
        trace = Trace("stuck", [Block(z, misfit, 0 * misfit, 0 * misfit)])
        with pytest.raises(InferenceFailure, match=r"sampler \(stuck\) has no draws, near .*s ?="):
            check_hierarchical_draws(context, fit, target, trace)


def test_a_partial_result_with_few_draws_claims_no_effective_sample_size():
    with pytest.raises(rd.NotConverged) as failure:
        rd.invert(build_linear_problem(0.5), seed=0, method="pcn", max_solves=100)
    summary = failure.value.result.summary
    summary |= {"method": "pcn", "min_ess": 0.0, "max_rhat": None}
    assert "too short, or moved too little" in describe_evidence(summary)[0]


def test_the_best_fit_and_the_laplace_centre_are_near_the_marginal_mode():
    problem = build_linear_problem(1e-3)
    exact = compute_exact_moments(
        lambda length: rd.Matern(LINE, sd=1, length=length), MATRIX, problem.data, 1e-3
    )
    for parameters in rd.best_fit(problem, seed=0).parameters, rd.laplace(problem).parameters:
        for name in HYPERPRIORS:
            assert (np.log(parameters[name]) - exact[name].mean) ** 2 < exact[name].variance / 4
        np.testing.assert_allclose(MATRIX @ parameters["g"], problem.data, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise_sd", "noise", "field_class", "has_adjoint", "max_solves_per_draw"),
    [
        pytest.param(2.0, None, rd.Matern, True, 15, id="weak"),
        pytest.param(1e-4, None, rd.Matern, True, 15, id="strong"),
        pytest.param(0.2, rd.LogNormal(0.2, 0.7), rd.KernelField, True, 25, id="unknown noise"),
        pytest.param(0.01, None, rd.Matern, False, 100, id="no derivatives"),
    ],
)
def test_a_linear_problem_matches_quadrature(
    noise_sd, noise, field_class, has_adjoint, max_solves_per_draw
):
    problem = build_linear_problem(noise_sd, noise, field_class, has_adjoint)
    result = rd.invert(problem, seed=0)
    assert result.summary["method"].startswith("partially centred")
    assert result.summary["full_solves"] < max_solves_per_draw * result.summary["min_ess"]
    exact = compute_exact_moments(
        lambda length: field_class(LINE, sd=1, length=length),
        MATRIX,
        problem.data,
        noise or noise_sd,
    )
    assert_moments(result.posterior["g"].values.mean(axis=-1), *exact["g"])
    for name in [*HYPERPRIORS, *["noise_sd"] * bool(noise)]:
        assert_moments(np.log(result.posterior[name].values), *exact[name])


@pytest.mark.slow
def test_a_nonlinear_problem_matches_importance_sampling_and_resumes(tmp_path):
    points, data, noise_sd = np.linspace(0, 1, 14), np.array([1.4, 3.0]), 0.25
    matrix = np.kron(np.eye(2), np.ones(7) / 7)
    field = rd.KernelField(points, sd="s", length="length", bounds=(0, 4))
    problem = rd.Problem(
        build_linear_model(matrix), {"g": field, **HYPERPRIORS}, data, rd.GaussianNoise(sd=noise_sd)
    )
    with pytest.raises(rd.NotConverged, match="stopped early"):
        rd.invert(problem, seed=0, out=tmp_path, max_solves=2000)
    result = rd.invert(problem, seed=0, out=tmp_path)

    # An exponential kernel on a line is an autoregression.
    rng, count = np.random.default_rng(0), 1_000_000
    sd, length = (
        prior.transform_latent(rng.standard_normal(count)) for prior in HYPERPRIORS.values()
    )
    correlation, values = np.exp(-2 * points[1] / length), [rng.standard_normal(count)]
    for _ in points[1:]:
        innovation = np.sqrt(1 - correlation**2) * rng.standard_normal(count)
        values.append(correlation * values[-1] + innovation)
    g = sd * np.array(values)
    weights = softmax(-(((matrix @ (4 * ndtr(g))).T - data) ** 2).sum(axis=1) / (2 * noise_sd**2))
    posterior = result.posterior
    for draws, reference in [
        (np.log(posterior["s"]), np.log(sd)),
        (np.log(posterior["length"]), np.log(length)),
        (posterior["g"][..., 9], 4 * ndtr(g[9])),
    ]:
        mean, slack = weights @ reference, 4 * np.linalg.norm(weights)
        assert_moments(draws.values, mean, weights @ (reference - mean) ** 2, slack)
