"""The deterministic parts of the search for missing posterior mass."""

import numpy as np
from problems import make_problem

import retrodict as rd
from retrodict.inference.second_method import prior_survey
from retrodict.inference.second_method.marginal_axes import select_axes
from retrodict.inference.settings import Settings, open_context
from retrodict.numerics.spline import Spline
from retrodict.optimisation.dense_search import are_connected
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.nonlinearity import find_nonlinear_coordinates
from retrodict.reduction.collapsed import Collapse, FactoredJacobian


def test_bisection_finds_products_and_jumps():
    def predict_outputs(x):
        return np.array([x.sum(), x[3] * x[17], x[40] > 0.1])

    problem = make_problem(
        rd.BlackBox(predict_outputs), {"x": rd.Normal(np.zeros(64), 1)}, np.zeros(3), 1
    )
    with open_context(problem, Settings(seed=0)) as run:
        bases = run.streams.sampling.standard_normal((16, 64))
        indices = find_nonlinear_coordinates(
            run.full, bases, [np.arange(64)], 3, run.streams.sampling
        )
        assert indices.tolist() == [3, 17, 40]
        assert (
            find_nonlinear_coordinates(run.full, bases, [np.arange(64)], 2, run.streams.sampling)
            is None
        )


def test_spline_errors_are_large_only_where_the_function_is_unresolved():
    def compute_values(points):
        return np.sin(points[:, :1] + 180 * np.maximum(points[:, :1] - 0.5, 0) ** 2) + points[:, 1:]

    rng = np.random.default_rng(0)
    sites, points = rng.uniform(-1, 1, (150, 2)), rng.uniform(-1, 1, (2000, 2))
    values, errors = Spline.fit(sites, compute_values(sites), np.ones(2)).predict(points)
    assert np.mean(abs(values - compute_values(points))[:, 0] < 3 * errors) > 0.95
    assert np.median(errors[points[:, 0] < 0]) < 0.02 * np.median(errors[points[:, 0] > 0.7])


def test_minima_on_a_failure_boundary_share_a_basin():
    def predict_outputs(x):
        return np.array([x[0] if x[0] > 0.2 else np.nan, x[1] ** 2])

    problem = make_problem(
        rd.BlackBox(predict_outputs), {"x": rd.Normal(np.zeros(2), 1)}, [0, 1], 0.1
    )
    with open_context(problem, Settings(0)) as run:
        z = np.array([[0.201, 1.0], [0.201, 1.3], [0.201, -1.0]])
        known_optimum, stalled_optimum, separate_optimum = (
            Optimum(point, energy, 10 * np.eye(2), 1, True)
            for point, energy in zip(z, run.full.compute_energy(z), strict=True)
        )
        assert are_connected(run.full, [stalled_optimum], [known_optimum])
        assert not are_connected(run.full, [stalled_optimum, separate_optimum], [known_optimum])


def test_each_narrow_nonlinear_scalar_is_in_a_survey():
    indices = np.arange(5, 40, 5)

    def predict_outputs(x):
        return np.where(np.isin(np.arange(40), indices), np.sin(3 * x), x)

    prior = {"x": rd.Normal(np.zeros(40), 1)}
    problem = make_problem(rd.BlackBox(predict_outputs), prior, np.zeros(40), 0.1)
    with open_context(problem, Settings(0)) as run:
        z = run.streams.sampling.standard_normal((100, 40))
        z[:, indices] *= 0.01
        linearised = Collapse(run.full, z[:0], z[0], FactoredJacobian.from_matrix(np.eye(40)))
        batches = select_axes(run, linearised, z, max_surveys=4)
    assert [len(axes) for axes in batches] == [3, 2, 2]
    assert sorted(np.vstack(batches).argmax(axis=1)) == indices.tolist()


def test_the_emulator_of_the_prior_keeps_the_best_of_many_runs(monkeypatch):
    """A space-filling subset omits the best run, without which no region can seem to fit well."""
    monkeypatch.setattr(prior_survey, "MAX_CACHED_RUNS", 5)
    problem = make_problem(
        rd.BlackBox(lambda x: np.array([x])), {"x": rd.Normal(0, 1)}, [0.3], 0.01
    )
    with open_context(problem, Settings(0)) as run:
        run.full.evaluator.set_caching(True)
        run.full.compute_misfit(np.linspace(-2, 2, 41)[:, None])
        z, residuals = prior_survey.PriorSurvey(run)._collect_runs()
    assert len(z) == 5
    assert abs(residuals).min() < 1e-9
