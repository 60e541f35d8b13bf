import numpy as np
import pytest
from problems import make_problem
from scipy.optimize import lsq_linear

import retrodict as rd

A = np.random.default_rng(0).normal(size=(8, 3))


@pytest.mark.parametrize("truth", [[0.3, 0.5, 0.7], [0.3, 1.4, 0.5], [-1, 2, 0.5]])
def test_bounded_least_squares(kind, truth):
    data = A @ truth + 0.05 * np.random.default_rng(1).normal(size=8)
    fit = rd.best_fit(
        make_problem(kind[0](lambda x: A @ x), {"x": rd.Uniform(np.zeros(3), 1)}, data, 0.05),
        seed=0,
    )
    exact = lsq_linear(A / 0.05, data / 0.05, bounds=(0, 1), method="bvls")
    np.testing.assert_allclose(fit.parameters["x"], exact.x, atol=1e-6)
    assert fit.misfit == pytest.approx(exact.cost, rel=1e-6)
    np.testing.assert_allclose(fit.prediction, A @ fit.parameters["x"])


def test_a_normal_prior_regularises_and_a_log_uniform_one_only_bounds():
    prior = {"x": rd.Normal(3, 1), "y": rd.LogUniform(0.01, 100)}
    fit = rd.best_fit(make_problem(rd.BlackBox(lambda x, y: [x, y]), prior, [5, 2], 1), seed=0)
    assert fit.parameters == pytest.approx({"x": 4, "y": 2}, abs=1e-5)


@pytest.mark.slow
def test_exact_combustor_data_give_the_truth(combustor):
    truth = {"lnA": 6.2, "E": 0.11}
    problem = make_problem(
        combustor.model, combustor.prior, combustor.model(**truth), combustor.noise.sd
    )
    assert rd.best_fit(problem, seed=0).parameters == pytest.approx(truth, rel=1e-5)


def test_the_misfit_under_heavy_tails_is_students():
    data = np.array([0.9, 1.0, 1.2, 9.0])
    model, noise = rd.BlackBox(lambda x: np.full(4, x)), rd.StudentNoise(sd=0.1, dof=4)
    fit = rd.best_fit(rd.Problem(model, {"x": rd.Uniform(0, 5)}, data, noise), seed=0)
    t = (data - fit.parameters["x"]) / 0.1
    assert fit.misfit == pytest.approx(2.5 * np.log1p(t**2 / 4).sum())
