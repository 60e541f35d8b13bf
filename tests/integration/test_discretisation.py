"""Default time steps and `discretisation_error`, against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from problems import make_problem
from scipy.special import erf
from skfem.models import laplace

import retrodict as rd
from retrodict.inference.discretisation import comparison, default_steps, reweighting
from retrodict.models.pde.refinement import MeshRefiner

TIMES = np.array([1.03, 2.51, 4.27, 6.39, 8.11, 10])
EARLY_TIMES = np.array([0.004, 0.01, 0.03, 10])
FREQUENCY = 40 * np.pi  # zero at every node of 100 and of 200 equal steps


def build_decay(time, times=EARLY_TIMES, **options):
    """Return du/dt + k u = load, with u(0) = 1."""
    return rd.from_matrices(
        ("k", np.eye(1)), outputs=np.eye(1), initial=[1.0], time=time, times=times, **options
    )


def build_decay_problem(time, **options):
    data = np.exp(-80 * EARLY_TIMES)[:, None]
    prior, noise = {"k": rd.LogNormal(50, 1)}, rd.GaussianNoise(sd=0.02)
    return rd.Problem(build_decay(time), prior, data, noise, **options)


def compute_decay_moments():
    k = np.linspace(55, 110, 2001)
    errors = (np.exp(-k[:, None] * EARLY_TIMES) - np.exp(-80 * EARLY_TIMES)) / 0.02
    weights = np.exp(-0.5 * (errors**2).sum(axis=1) - 0.5 * np.log(k / 50) ** 2) / k
    mean = np.average(k, weights=weights)
    return mean, np.sqrt(np.average((k - mean) ** 2, weights=weights))


def build_case(name):
    """Return a model with default steps, and its exact data at k = `truth`."""
    time = rd.Time(10)
    if name == "fast decay":
        return build_decay(time), np.exp(-80 * EARLY_TIMES), 80
    if name == "aliased forcing":
        load = (lambda t: FREQUENCY * jnp.sin(FREQUENCY * t), np.ones(1))
        times, phases = TIMES / 10, FREQUENCY * TIMES / 10
        forced = 2 * np.sin(phases) - FREQUENCY * (np.cos(phases) - np.exp(-2 * times))
        exact = np.exp(-2 * times) + forced * FREQUENCY / (4 + FREQUENCY**2)
        return build_decay(time, times, load=load), exact, 2
    if name == "pulse between nodes":
        load = (lambda t: jnp.exp(-(((t - 2.025) / 0.004) ** 2)) / 0.004, np.ones(1))
        pulse = np.sqrt(np.pi) * (1 + erf((TIMES - 2.025) / 0.004)) / 2
        exact = np.exp(-0.3 * TIMES) + pulse * np.exp(-0.3 * (TIMES - 2.025))
        return build_decay(time, TIMES, load=load), exact, 0.3
    stiffness = [np.array([[0, -10], [10, 0]]), ("k", np.eye(2))]
    model = rd.from_matrices(
        stiffness, outputs=[[1, 0]], initial=[1.0, 0], time=time, times=TIMES[1:3]
    )
    return model, np.exp(-0.2 * TIMES[1:3]) * np.cos(10 * TIMES[1:3]), 0.2


@pytest.mark.slow_cases("oscillation")
@pytest.mark.parametrize(
    "name", ["fast decay", "aliased forcing", "pulse between nodes", "oscillation"]
)
def test_default_steps_do_not_bias_the_laplace_approximation(name):
    model, exact, truth = build_case(name)
    assert np.abs(model(k=truth).ravel() - exact).max() > 0.1
    problem = make_problem(model, {"k": rd.LogNormal(truth, 1)}, exact[:, None], 0.05)
    gaussian = rd.laplace(problem)
    assert abs(np.log(gaussian.parameters["k"] / truth)) < 0.1 * gaussian.sd["k"]


@pytest.mark.slow
def test_refined_steps_give_the_exact_posterior_and_resume(tmp_path, monkeypatch):
    """The preliminary fit is disabled, so that the second answer needs a second checkpoint."""
    monkeypatch.setattr(default_steps, "MAX_PRELIMINARY_ROUNDS", 0)
    monkeypatch.setattr(rd.Result, "write_report", lambda *_: None)
    times = np.array([0.3, 0.5])
    data = np.exp(-0.8 * times)[:, None]
    problem = make_problem(build_decay(rd.Time(10), times), {"k": rd.LogNormal(1, 1)}, data, 0.002)
    options = {"seed": 0, "ess": 100, "reduced": False, "out": tmp_path}
    result = rd.invert(problem, **options)
    estimate = result.summary["parameters"]["k"]
    sd = 0.002 / np.linalg.norm(times * data[:, 0])
    assert abs(estimate["mean"] - 0.8) < 0.1 * sd + 4 * estimate["mcse_mean"]
    assert result.summary["discretisation_error"] < 0.1
    assert "refined from 100 to" in result.summary["notes"][0]
    assert len(list(tmp_path.glob("steps-*/checkpoint.sqlite"))) == 1
    resumed = rd.invert(problem, **options)
    np.testing.assert_array_equal(resumed.posterior["k"], result.posterior["k"])


@pytest.mark.slow
def test_early_observations_with_a_budget_and_a_forecast(tmp_path, monkeypatch):
    monkeypatch.setattr(rd.Result, "write_report", lambda *_: None)
    problem = build_decay_problem(rd.Time(10), forecasts={"final": lambda state, k: state + k})
    with pytest.raises(rd.NotConverged, match="max_solves=30"):
        rd.invert(problem, seed=0, out=tmp_path, max_solves=30)
    result, (mean, sd) = rd.invert(problem, seed=0, out=tmp_path), compute_decay_moments()
    estimate = result.summary["parameters"]["k"]
    assert abs(estimate["mean"] - mean) < 0.1 * sd + 4 * estimate["mcse_mean"]
    assert abs(estimate["sd"] / sd - 1) < 0.15
    assert not list(tmp_path.glob("steps-*"))
    assert problem.model.time.step_count == 100


def test_steps_that_cannot_be_refined_enough_are_not_trusted(monkeypatch):
    monkeypatch.setattr(comparison, "MAX_STEPS", 120)
    with pytest.raises(rd.NotConverged, match=r"default time steps.*steps="):
        rd.laplace(build_decay_problem(rd.Time(10)))


@pytest.mark.slow
def test_the_users_steps_are_kept_and_their_error_is_reported():
    times = np.array([1.0, 2, 3])
    model, data = build_decay(rd.Time(3, 30), times), np.exp(-times)[:, None]
    problem = make_problem(model, {"k": rd.LogNormal(1, 1)}, data, 0.001)
    summary = rd.invert(problem, seed=0, reduced=False).summary
    estimate = summary["parameters"]["k"]
    shift = abs(estimate["mean"] - 1) / estimate["sd"]
    assert summary["discretisation_error"] == pytest.approx(shift, rel=0.2)
    assert "Refine the time steps" in summary["warnings"][-1]
    assert "mesh was not measured" in summary["notes"][-1]


def build_rod_problem(interface, cell_count):
    """Return −u″ + k u = 0 with u(0) = 1 and u′(1) = 0, and exact data for k = 9."""
    nodes, sensors = np.linspace(0, 1, cell_count + 1), np.array([0.23, 0.52, 0.87])
    if interface == "pde":
        mesh = rd.fem.mesh(nodes, boundaries={"left": lambda x: x[0] == 0})
        parts = {"flux": lambda grad_u: -grad_u, "source": lambda u, k: -k * u}
        model = rd.fem.pde(mesh, fixed={"left": 1}, sensors=sensors[:, None], **parts)
    else:
        basis = skfem.Basis(skfem.MeshLine(nodes), skfem.ElementLineP1())
        model = rd.fem.model(
            basis,
            linear=laplace,
            terms=[rd.fem.Integral(lambda u, k: k * u)],
            fixed=[rd.fem.Fixed([0], 1.0)],
            outputs=basis.probes(sensors[None]),
        )
    data = np.cosh(3 * (1 - sensors)) / np.cosh(3)
    return make_problem(model, {"k": rd.LogNormal(9, 1)}, data, 0.0005)


@pytest.mark.slow_cases("pde")
@pytest.mark.parametrize("interface", ["pde", "model"])
def test_the_mesh_error_is_the_shift_from_the_exact_answer(interface):
    result = rd.invert(build_rod_problem(interface, 5), seed=0, reduced=False)
    estimate = result.summary["parameters"]["k"]
    shift = abs(estimate["mean"] - 9) / estimate["sd"]
    assert result.summary["discretisation_error"] == pytest.approx(shift, rel=0.2)
    assert "Refine the mesh" in result.summary["warnings"][-1]
    assert "finer discretisation shifts" in " ".join(repr(result).split())


def test_a_failure_of_the_finer_model_keeps_the_result():
    problem = build_rod_problem("pde", 100)
    problem.model.mesh_refiner = MeshRefiner(lambda: 1 / 0)
    summary = rd.invert(problem, seed=0, ess=100, reduced=False).summary
    assert (summary["discretisation_error"], summary["warnings"]) == (None, [])
    assert "ZeroDivisionError" in summary["notes"][-1]


def test_a_black_box_has_a_note_and_no_number():
    result = rd.invert(
        make_problem(rd.BlackBox(lambda a: [a]), {"a": rd.Normal(0, 1)}, [0], 1), seed=0
    )
    assert (result.summary["discretisation_error"], result.summary["warnings"]) == (None, [])
    assert "discretisation error was not measured" in repr(result)


@pytest.mark.slow
def test_the_error_of_steps_that_damp_an_oscillation_is_the_shift_by_quadrature(monkeypatch):
    monkeypatch.setattr(reweighting, "MIN_SECONDS", np.inf)
    times, rotation = np.array([2.0, 3, 4, 5]), np.array([[0, -6.0], [6, 0]])
    model = rd.from_matrices(
        ("k", rotation), outputs=[[1, 0]], time=rd.Time(5, 10), times=times, initial=[1.0, 0]
    )
    data, k = np.cos(6.16 * times), np.linspace(0.96, 1.04, 2001)
    weights = np.exp(-0.5 * (((np.cos(6 * k[:, None] * times) - data) / 0.5) ** 2).sum(axis=1))
    problem = make_problem(model, {"k": rd.Uniform(0.96, 1.04)}, data[:, None], 0.5)
    summary = rd.invert(problem, seed=0, reduced=False, ess=100).summary
    estimate = summary["parameters"]["k"]
    expected = (np.average(k, weights=weights) - estimate["mean"]) / estimate["sd"]
    assert summary["discretisation_error"] == pytest.approx(expected, rel=0.25)
    assert "Refine the time steps" in summary["warnings"][-1]


@pytest.mark.slow
def test_an_estimate_that_a_finer_mesh_moves_to_an_oscillating_solution_is_not_trusted():
    """The data are those of d = 0.01, which needs cells of 0.02. Those of 0.05 fit d = 0.025."""
    sensors = np.array([0.8, 0.85, 0.9, 0.95])
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 21)), skfem.ElementLineP1())
    model = rd.fem.model(
        basis,
        linear=skfem.BilinearForm(lambda u, v, _: u.grad[0] * v),
        terms=[rd.fem.Integral(lambda grad_u, d: d * grad_u, test=lambda v, _: v.grad)],
        fixed=[rd.fem.Fixed([0, 20], [0.0, 1.0])],
        outputs=basis.probes(sensors[None]),
    )
    problem = make_problem(
        model, {"d": rd.LogUniform(1e-3, 0.1)}, np.exp(100 * (sensors - 1)), 0.003
    )
    with pytest.raises(rd.NotConverged, match=r"a finer mesh shifts .* oscillates"):
        rd.invert(problem, seed=0, reduced=False, ess=100)


def test_default_steps_in_a_forecast_are_refined():
    later = build_decay(rd.Time(10), [0.03])
    problem = rd.Problem(
        rd.BlackBox(lambda k: k),
        {"k": rd.Normal(80, 100)},
        [80],
        rd.GaussianNoise(sd=5),
        forecasts={"level": lambda k: later(k=k)[0, 0]},
    )
    assert later(k=80)[0, 0] - np.exp(-2.4) > 0.5
    result = rd.invert(problem, seed=0, ess=50)
    expected = np.exp(-0.03 * result.posterior["k"].sel(draw=result.forecasts["draw"]).values)
    np.testing.assert_allclose(result.forecasts["level"], expected, atol=0.1 * expected.std())
    assert "in the forecast 'level' were refined" in result.summary["notes"][0]


def test_default_steps_inside_a_black_box_are_trusted_only_if_they_pass():
    def invert_wrapped(end):
        model = build_decay(rd.Time(end), [0.3])
        wrapped = rd.BlackBox(lambda k: model(k=k)[0])
        problem = make_problem(wrapped, {"k": rd.Normal(3, 0.3)}, [np.exp(-0.9)], 0.01)
        return rd.invert(problem, seed=0, ess=50).summary["parameters"]["k"]

    estimate = invert_wrapped(0.3)
    assert abs(estimate["mean"] - 3) < 0.1 * estimate["sd"] + 4 * estimate["mcse_mean"]
    with pytest.raises(rd.NotConverged, match="black box calls a model whose default time steps"):
        invert_wrapped(30)


@pytest.mark.slow
def test_a_reduced_model_has_steps_that_pass():
    times, prior = np.array([0.3, 0.5]), {"k": rd.LogNormal(1, 1)}
    model, data = build_decay(rd.Time(10), times), np.exp(-0.8 * times)[:, None]
    assert np.abs(model(k=0.8) - data).max() > 0.002
    reduced = rd.reduce(make_problem(model, prior, data, 0.002), snapshots={"k": [0.5, 1.0]})
    np.testing.assert_allclose(reduced(k=0.8), data, atol=0.1 * 0.002)
    gaussian = rd.laplace(make_problem(reduced, prior, data, 0.0001))
    assert abs(np.log(gaussian.parameters["k"] / 0.8)) < 0.1 * gaussian.sd["k"]


@pytest.mark.slow
def test_steps_that_damp_the_solution_away_are_warned_of(monkeypatch):
    """The true outputs oscillate with amplitude 1, and those on 40 steps are nearly zero."""
    monkeypatch.setattr(reweighting, "MIN_ERROR", np.inf)  # the centre alone must show it
    times, rotation = np.array([5.0, 10, 15, 20]), np.array([[0, -6.0], [6, 0]])
    model = rd.from_matrices(
        [("k", rotation)],
        np.zeros(2),
        outputs=np.eye(2)[:1],
        time=rd.Time(20, 40),
        times=times,
        initial=np.array([1.0, 0]),
    )
    data, prior = np.cos(6 * times)[:, None], {"k": rd.Uniform(0.999, 1.001)}
    problem = rd.Problem(model, prior, data, rd.GaussianNoise(sd=0.1))
    summary = rd.invert(problem, seed=0, reduced=False, ess=100).summary
    assert summary["discretisation_error"] > 0.5
    assert any("Refine the" in warning for warning in summary["warnings"])
