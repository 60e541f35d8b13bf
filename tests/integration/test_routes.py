"""An approximation replaces the full model only after it has passed validation."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from monte_carlo import assert_gaussian, assert_marginals, assert_mean, assert_moments
from problems import make_problem, make_rod_model
from quadrature import integrate_marginals, vectorise_model
from report_parser import ReportParser
from scipy import stats
from skfem.models import laplace

import retrodict as rd
from retrodict.inference.dense_modes import search_modes
from retrodict.inference.strategies.faster_joint import FasterJointStrategy
from retrodict.inference.surrogates import projection as training
from retrodict.inference.surrogates import snapshots
from retrodict.models.pde.equations import Equations
from retrodict.numerics.backend import use_double_precision

MAX_SHIFT_SD = 0.05  # the posterior shift that a validated approximation may cause


@pytest.fixture(scope="module")
def exact_marginals(combustor):
    """The full model's posterior, on a grid along its ridge."""
    slope, y0 = 9.03, 6.7386 - 9.03 * 0.0727
    e = 0.05 + (np.arange(50) + 0.5) * 0.1 / 50
    a = y0 + slope * e[:, None] + np.linspace(-0.04, 0.04, 13)
    equations, u, y = combustor.model.get_equations(combustor.joint.layout), None, []
    with use_double_precision():
        for x in np.column_stack([a.ravel(), np.repeat(e, a.shape[1])]):
            y.append(equations.compute_outputs(u := equations.solve(x, u), x)[:, 0])
    log_density = -0.5 * np.sum(((y - combustor.data) / combustor.noise.sd) ** 2, axis=1).reshape(
        a.shape
    )
    weights = np.exp(log_density - log_density.max()) * (a < 7.25)
    assert weights[:, [0, -1]].max() < 1e-3, "the grid must hold the whole ridge"
    return {"E": (e, weights.sum(axis=1) / weights.sum())}


@pytest.fixture(scope="module")
def combustor_run(combustor):
    """The result of inverting `combustor` with default settings, and its count of solver calls."""
    calls, solve = [], Equations._solve_state
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Equations, "_solve_state", lambda *a: calls.append(1) or solve(*a))
        return rd.invert(combustor, seed=0), len(calls)


def test_default_run_on_the_combustor(combustor_run, exact_marginals):
    result, call_count = combustor_run
    assert_marginals(result, exact_marginals, MAX_SHIFT_SD)
    assert result.summary["route"] == "reduced"
    assert 0 < result.summary["model_error"] < result.summary["check"]["bound"] <= 0.05
    assert result.summary["full_solves"] == call_count
    assert call_count - result.summary["check"]["draws"] <= 80 - 16


def test_the_report_is_complete_and_self_contained(combustor_run, combustor, tmp_path):
    result, _ = combustor_run
    result.save(tmp_path)
    page = ReportParser(tmp_path / "report.html")
    figures = [attributes["alt"] for tag, attributes in page.tags if tag == "img"]
    assert figures == [
        "Marginals",
        "Pairs",
        "Traces and autocorrelation",
        "Data against prediction",
        "Field",
    ]
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert all(link.startswith("data:") for link in links)
    assert "discretisation" in result.summary["warnings"][0]  # the fixture's mesh is coarse
    assert {"Trusted, with warnings.", "lnA", "Where the time went"} <= set(page.text)
    centre = {name: estimate["q50"] for name, estimate in result.summary["parameters"].items()}
    np.testing.assert_allclose(
        rd.load(tmp_path).groups["field"]["mean"],
        combustor.model.state(**centre),
        atol=3e-3,
    )


def test_a_result_with_a_reduced_model_can_be_pickled(combustor_run):
    result, _ = combustor_run
    copy = pickle.loads(pickle.dumps(result))
    assert copy.posterior.equals(result.posterior)
    np.testing.assert_array_equal(
        copy.reduced_model(lnA=6.7, E=0.07), result.reduced_model(lnA=6.7, E=0.07)
    )


@pytest.mark.slow_cases("smc")
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("adaptive-metropolis", marks=pytest.mark.study),
        pytest.param("stretched-gaussian", marks=pytest.mark.study),
        pytest.param("nuts", marks=pytest.mark.study),
        pytest.param("delayed-acceptance", marks=pytest.mark.study),
        "smc",
    ],
)
@pytest.mark.optimised
def test_named_methods_run_on_the_reduced_model(
    combustor, combustor_grid_model, exact_marginals, method
):
    result = rd.invert(combustor, seed=0, method=method, reduced=combustor_grid_model)
    assert result.summary["method"] == method
    assert result.summary["notes"] == []
    assert_marginals(result, exact_marginals, MAX_SHIFT_SD)


@pytest.mark.slow
def test_a_poor_reduced_model_is_caught(combustor, exact_marginals):
    coarse_model = rd.reduce(combustor, snapshots="grid", count=5, modes=5, term_modes=20)
    result = rd.invert(dataclasses.replace(combustor, model=coarse_model), seed=0)
    assert "you gave failed the check" in result.summary["notes"][0]
    assert result.reduced_model is not coarse_model
    assert_marginals(result, exact_marginals, MAX_SHIFT_SD)


@pytest.mark.slow
def test_a_loaded_model_alone_is_not_trusted(tmp_path, combustor, combustor_grid_model):
    combustor_grid_model.save(tmp_path / "model")
    problem = dataclasses.replace(combustor, model=rd.load(tmp_path / "model"))
    with pytest.raises(rd.NotConverged, match="could not be checked") as caught:
        rd.invert(problem, seed=0)
    assert caught.value.result.summary["model_error"] is None


def compute_cubic_term(u, k):
    return k * u**3


def build_rod_problem(physics=compute_cubic_term, prior=None, sd=0.02):
    return make_problem(
        make_rod_model(physics),
        {"k": prior or rd.LogUniform(1, 1000)},
        make_rod_model(compute_cubic_term)(k=30.0),
        sd,
    )


def integrate_rod_marginals(problem, low=5, high=90):
    return integrate_marginals(vectorise_model(problem.model), problem, {"k": (low, high)}, 340)


@pytest.mark.slow_cases("adaptive-metropolis", "auto", "nuts")
@pytest.mark.parametrize("method", ["auto", "adaptive-metropolis", "nuts"])
def test_a_reduced_model_that_fails_on_part_of_the_posterior_is_caught(method):
    problem = build_rod_problem()
    model = rd.reduce(problem, snapshots="grid", count=8)
    broken = dataclasses.replace(
        model.solver.physics[0],
        fn=lambda u, k: jnp.where(k > 33, jnp.nan, compute_cubic_term(u, k)),
    )
    solver = dataclasses.replace(model.solver, physics=(broken,))
    result = rd.invert(
        problem, seed=0, method=method, reduced=dataclasses.replace(model, solver=solver)
    )
    assert "fails to solve at k=" in result.summary["notes"][0]
    assert result.summary["failed_solves"] == 0
    assert_marginals(result, integrate_rod_marginals(problem), MAX_SHIFT_SD)


@pytest.mark.slow
def test_a_model_that_fails_the_check_is_enriched(monkeypatch):
    """Here the first snapshots lie far from the posterior."""
    monkeypatch.setattr(
        training.ProjectionBuilder,
        "_cover_prior",
        lambda self: self._add_snapshots(np.array([[-2.0]])) is None or 0.0,
    )
    monkeypatch.setattr(
        training.ProjectionBuilder,
        "_find_modes",
        lambda self: search_modes(self._context, self._get_posterior()),
    )
    monkeypatch.setattr(training.ProjectionBuilder, "_cover_posterior", lambda self, modes: None)
    problem = build_rod_problem()
    result = rd.invert(problem, seed=0)
    assert "failed the check" in result.summary["notes"][0]
    assert result.summary["route"] == "reduced"
    assert_marginals(result, integrate_rod_marginals(problem), MAX_SHIFT_SD)


@pytest.mark.slow
def test_a_model_that_cannot_be_improved_leads_to_an_exact_route(monkeypatch):
    monkeypatch.setattr(snapshots, "INITIAL_MODES", 1)
    monkeypatch.setattr(snapshots, "MAX_MODES", 1)
    problem = build_rod_problem(sd=0.005)
    result = rd.invert(problem, seed=0)
    assert (result.summary["route"], result.summary["model_error"]) == ("full", 0)
    assert_marginals(result, integrate_rod_marginals(problem, 20, 45))


@pytest.mark.slow
def test_a_model_that_is_too_small_for_its_snapshots_grows_before_its_check(monkeypatch):
    monkeypatch.setattr(snapshots, "INITIAL_MODES", 1)
    problem = build_rod_problem(sd=0.005)
    result = rd.invert(problem, seed=0)
    assert (result.summary["notes"], result.reduced_model.modes > 1) == ([], True)
    assert_marginals(result, integrate_rod_marginals(problem, 20, 45), MAX_SHIFT_SD)


@pytest.mark.slow
def test_dozens_of_unknowns_that_exceed_a_small_model_are_sampled_by_adjoints(monkeypatch):
    """−u'' = f, with a value of f at each of 20 points, is linear."""
    monkeypatch.setattr(snapshots, "INITIAL_MODES", 2)
    # Joint reduction nearly ties here, so the clock would decide whether it runs.
    monkeypatch.setattr(FasterJointStrategy, "estimate_cost", lambda *_: None)
    matrix, identity = 50 * (2 * np.eye(20) - np.eye(20, k=1) - np.eye(20, k=-1)), np.eye(20)
    load = rd.Term(lambda f: -f, test=identity, fields={"f": identity})
    model = rd.ResidualModel(linear=matrix, terms=[load], outputs=identity[::4])
    jacobian, data = np.linalg.inv(matrix)[::4] / 0.01, np.linspace(0.1, 0.3, 5)
    result = rd.invert(make_problem(model, {"f": rd.Normal(np.zeros(20), 1)}, data, 0.01), seed=0)
    assert result.summary["method"] == "split-hmc"
    covariance = np.linalg.inv(identity + jacobian.T @ jacobian)
    assert_gaussian(result.posterior["f"], covariance @ jacobian.T @ data / 0.01, covariance)


@pytest.mark.slow
def test_the_full_models_failures_cut_the_posterior():
    """A reduced model built without the failures must not add draws in the failure region."""
    problem = build_rod_problem(lambda u, k: jnp.where(k > 33, jnp.nan, compute_cubic_term(u, k)))
    unaware_model = rd.reduce(build_rod_problem(), snapshots="grid", count=8)
    result = rd.invert(problem, seed=0, reduced=unaware_model)
    assert "the full model fails in part of the posterior" in result.summary["notes"][0]
    assert result.posterior["k"].max() <= 33
    assert_marginals(result, integrate_rod_marginals(problem, 5, 33), MAX_SHIFT_SD)


@pytest.mark.slow
def test_our_own_failures_in_the_posterior_are_not_trusted(monkeypatch):
    solve = Equations.solve

    def solve_below_threshold(self, x, guess=None):
        if x[0] > 33:
            raise rd.SolveError("Newton's method did not converge.")
        return solve(self, x, guess)

    problem = build_rod_problem()
    monkeypatch.setattr(Equations, "solve", solve_below_threshold)
    with pytest.raises(
        rd.NotConverged, match="built-in solver failed inside the posterior, at k = 33"
    ):
        rd.invert(problem, seed=0)


@pytest.mark.slow
def test_two_modes_of_a_pde_are_both_found():
    problem = build_rod_problem(lambda u, k: k**2 * u**3, rd.Normal(1, 5))
    result = rd.invert(problem, seed=0, ess=1500)
    assert result.summary["route"] == "reduced"
    assert_marginals(result, integrate_rod_marginals(problem, -10, 10), MAX_SHIFT_SD)


@pytest.mark.slow_cases("2", "5")
@pytest.mark.parametrize("seed", [2, 5])
def test_a_strong_parameter_does_not_hide_a_mode_of_the_weak_ones(seed):
    """The sensors lie on a plate's axis of symmetry, so the heater may be on either side."""
    basis = skfem.Basis(
        skfem.MeshQuad.init_tensor(*[np.linspace(0, 1, 21)] * 2), skfem.ElementQuad1()
    )

    def compute_heat_source(position, a, c):
        return (
            -jnp.exp(-((position[0] - a) ** 2 + (position[1] - c) ** 2) / (2 * 0.04**2)) / 0.04**2
        )

    model = rd.fem.model(
        basis,
        linear=laplace,
        terms=[rd.fem.Integral(compute_heat_source)],
        fixed=[rd.fem.Fixed(basis.get_dofs(), lambda wall: wall)],
        outputs=basis.probes(np.array([[0.5] * 6, [0, 0.15, 0.3, 0.5, 0.7, 0.85]])),
    )
    prior = {"wall": rd.Uniform(0, 100), "a": rd.Uniform(0, 1), "c": rd.Uniform(0, 1)}
    result = rd.invert(make_problem(model, prior, model(wall=40, a=0.35, c=0.6), 0.01), seed=seed)
    assert_mean(result.posterior["a"] < 0.5, 0.5)


@pytest.mark.slow_cases("False", "True")
@pytest.mark.parametrize("reduced", [True, False])
def test_warm_starts_do_not_change_the_model(reduced):
    """Two solution branches cross at k = 1, and a warm start stays on its initial branch."""
    term = rd.Term(lambda u, k: (u - k) * (u + k - 2), test=np.eye(1), state={"u": np.eye(1)})
    model = rd.ResidualModel(terms=[term], outputs=np.eye(1), initial=5.0)  # gives max(k, 2 − k)
    problem = make_problem(model, {"k": rd.Normal(1.6, 0.5)}, [0.9], 0.1)
    result = rd.invert(problem, seed=0, reduced=reduced, ess=150)
    assert_marginals(
        result, integrate_marginals(lambda k: np.maximum(k, 2 - k), problem, {"k": (0, 2)}, 2000)
    )


@pytest.mark.slow
def test_a_model_that_is_all_flux_is_reduced():
    """Flow through three layers in series, whose heads follow from their resistances."""
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 91)), skfem.ElementLineP1())

    def compute_flux(grad_u, position, a, b):
        return jnp.array([a, b, 1.0])[(3 * position[0]).astype(int)] * grad_u

    def predict_heads(a, b):
        return np.hstack([1 / a, 1 / a + 1 / b]) / (1 / a + 1 / b + 1)

    model = rd.fem.model(
        basis,
        terms=[rd.fem.Integral(compute_flux, test=lambda v, w: v.grad)],
        fixed=[rd.fem.Fixed([0], 0.0), rd.fem.Fixed([90], 1.0)],
        outputs=basis.probes(np.array([[1 / 3, 2 / 3]])),
    )
    problem = make_problem(
        model, dict.fromkeys("ab", rd.LogNormal(1, 1)), predict_heads(2.0, 0.5), 0.01
    )
    result = rd.invert(problem, seed=0)
    assert (result.summary["route"], result.summary["notes"]) == ("reduced", [])
    assert_marginals(
        result,
        integrate_marginals(predict_heads, problem, {"a": (1.2, 3.2), "b": (0.38, 0.65)}, 200),
        MAX_SHIFT_SD,
    )
    reduced = rd.reduce(problem, snapshots="grid", count=3)
    np.testing.assert_allclose(reduced(a=0.3, b=4.0), predict_heads(0.3, 4.0), atol=1e-8)


@pytest.mark.slow
def test_parameters_that_only_scale_the_outputs():
    model = make_rod_model(lambda u: u**3, observe=lambda y, gain: gain * y)
    shape = model(gain=1.0)
    result = rd.invert(make_problem(model, {"gain": rd.Normal(0, 1)}, 2 * shape, 1), seed=0)
    precision = 1 + shape @ shape
    assert_moments(result.posterior["gain"], 2 * shape @ shape / precision, 1 / precision)


def invert_with_approximation(approximation, fn=lambda x: x, **options):
    problem = make_problem(rd.BlackBox(fn), {"x": rd.Normal(0, 10)}, [0], 1)
    return rd.invert(problem, seed=0, reduced=rd.BlackBox(approximation), **options)


@pytest.mark.parametrize(
    ("bias", "route"), [(0.01, "reduced"), (0.1, "full"), (0.5, "full"), (5, "full")]
)
def test_model_error_measures_the_shift_of_the_mean(bias, route):
    result = invert_with_approximation(lambda x: x + bias)
    assert result.summary["route"] == route
    assert_moments(result.posterior["x"], 0, 100 / 101, MAX_SHIFT_SD * (route == "reduced"))
    if route == "reduced":
        assert result.summary["check"]["draws"] == 200
        assert result.summary["model_error"] == pytest.approx(bias, rel=4 / np.sqrt(400))
    else:  # with the bias corrected, the approximation is exact
        assert result.summary["method"] == "delayed-acceptance"
        assert result.summary["acceptance"] > 0.95


@pytest.mark.slow_cases("delayed-acceptance")
@pytest.mark.parametrize("method", ["delayed-acceptance", "importance"])
def test_a_correction_learns_an_error_that_varies(method):
    result = invert_with_approximation(lambda x: 1.4 * x + 5, method=method, ess=1500)
    assert result.summary["route"] == "full"
    assert_moments(result.posterior["x"], 0, 100 / 101)


def test_an_approximation_that_hides_a_mode_is_caught():
    def predict_double_well(x):
        return min(abs(x), abs(x - 12))

    result = invert_with_approximation(lambda x: x, predict_double_well)
    assert result.summary["route"] == "full"
    weights = stats.norm.pdf([0, 12], scale=np.sqrt(101))
    assert_mean(result.posterior["x"] > 6, weights[1] / weights.sum())
    with pytest.raises(rd.NotConverged, match=r"too far from the full one|misses"):
        invert_with_approximation(lambda x: x, predict_double_well, method="delayed-acceptance")
