"""Fixed parameters and parents reach exactly the models and forecasts that take them."""

import sys
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import umbridge_server
from monte_carlo import assert_moments
from scipy import stats

import retrodict as rd
from retrodict.evaluation.solver import Solver
from retrodict.probability.conversion import convert_priors
from retrodict.probability.joint_prior import JointPrior

T = np.array([1.0, 2.0, 3.0])
PRIOR = {"power": 2, "slope": rd.Normal("centre", 1), "centre": rd.Normal(0, 1), "shift": T / 2}
NOISE = rd.GaussianNoise(sd=10.0)


def predict_from_keywords(**parameters):
    assert parameters.keys() == {"power", "slope", "shift"}
    assert type(parameters["power"]) is int
    return parameters["slope"] * T ** parameters["power"] + parameters["shift"]


def build_problem(model, prior=PRIOR, **options):
    return rd.Problem(model, prior, 3 * T**2 + T / 2, NOISE, **options)


@pytest.mark.parametrize(
    "model_class", [rd.BlackBox, pytest.param(rd.Differentiable, marks=pytest.mark.slow)]
)
def test_a_function_receives_fixed_values_and_no_unnamed_parent(model_class):
    forecasts = {"total": lambda centre, power, shift: centre * power + shift}
    problem = build_problem(model_class(predict_from_keywords), forecasts=forecasts)
    result = rd.invert(problem, seed=0)
    precision = 1 / 2 + np.sum(T**4) / 100
    assert_moments(result.posterior["slope"], 3 * np.sum(T**4) / 100 / precision, 1 / precision)
    assert set(result.posterior) == {"slope", "centre"}
    assert result.summary["fixed"] == {"power": 2, "shift": [0.5, 1, 1.5]}
    assert "power" in str(result)
    total = result.forecasts["total"]
    centre = result.posterior["centre"].sel(draw=total.draw)
    np.testing.assert_allclose(total, 2 * centre.values[..., None] + T / 2)


@pytest.mark.parametrize(
    "derivatives",
    [
        {"jacobian": lambda **_: {"slope": T**2}},
        {"jacobian": lambda **_: {"slope": T**2, "shift": np.eye(3)}},
        {"jacobian": lambda **_: T**2},
        {"jacobian": lambda **_: np.column_stack([0 * T, T**2, np.eye(3)])},
        {"adjoint": lambda weights, power, slope, shift: {"slope": weights @ T**power}},
    ],
)
def test_a_users_derivatives_may_omit_the_fixed_parameters(derivatives):
    assert rd.check_derivatives(build_problem(rd.BlackBox(predict_from_keywords, **derivatives)))


def test_an_unused_fixed_value_and_a_start_for_one_are_refused():
    with pytest.raises(rd.InputError, match="no parameter 'powr'"):
        build_problem(rd.BlackBox(lambda slope, power=1: T), {"slope": rd.Normal(0, 1), "powr": 2})
    problem = build_problem(rd.BlackBox(predict_from_keywords))
    with pytest.raises(rd.InputError, match="'power', which is fixed"):
        rd.best_fit(problem, start={"slope": 0, "centre": 0, "power": 3})


def test_resuming_notices_every_change_of_the_prior(tmp_path):
    prior = PRIOR | {"centre": stats.gamma(2), "power": 2}
    problem = build_problem(rd.BlackBox(lambda slope, power, shift: slope * T**power), prior)
    with pytest.raises(rd.NotConverged):
        rd.invert(problem, seed=0, out=tmp_path, max_solves=5)
    for change in [
        {"power": 3},
        {"centre": stats.gamma(2.01)},
        {"centre": stats.invgamma(2)},
        {"slope": rd.Normal(1, "centre")},
        {"slope": rd.Normal("centre", 1, low=0)},
    ]:
        with pytest.raises(rd.InputError, match="different prior"):
            rd.invert(replace(problem, prior=problem.prior | change), seed=0, out=tmp_path)


def solve_at_ones(model, prior, shape):
    layout = JointPrior(convert_priors(prior)).layout
    model.check_parameters(layout)
    return Solver(model, layout, shape).linearise_model(np.ones(layout.size), None)


def test_an_executable_receives_fixed_values(tmp_path):
    command = [sys.executable, "-c", "open('y', 'w').write(str(sum(range({{count}})) + {{slope}}))"]
    model = rd.Executable(command, output="y", folder=tmp_path)
    prior = {"count": 4, "slope": rd.Normal("centre", 1), "centre": rd.Normal(0, 1)}
    assert solve_at_ones(model, prior, (1,)).y == [7]


@pytest.mark.parametrize(("size", "expected"), [(2, [4, 1]), (3, [4, 1, 1])])
def test_a_server_receives_fixed_values_in_the_order_of_the_prior(monkeypatch, size, expected):
    monkeypatch.setitem(umbridge_server.SERVER_INFO, "inputSizes", [size])
    prior = {"count": 4, "slope": rd.Normal("centre", 1), "centre": rd.Normal(0, 1)}
    with umbridge_server.serve_replies(umbridge_server.SUCCESS_REPLY) as (model, inputs):
        solve_at_ones(model, prior, (1,))
    assert inputs == [[expected]]


def test_a_project_file_states_every_kind_of_prior(tmp_path):
    (tmp_path / "model.py").write_text("def predict(theta, rate, depth): return theta * depth\n")
    (tmp_path / "data.csv").write_text("y\n1\n2\n3\n")
    text = """
        model.python = "model.py:predict"
        data = { file = "data.csv", observed = "y" }
        noise.sd = 1
        [parameters]
        theta = { prior = "normal", mean = "mu", sd = "tau", low = 0, size = 3 }
        mu = [1, 2, 3]
        tau = { prior = "half-Cauchy", scale = 5 }
        rate = { prior = "beta", a = 4, b = 12, size = 2 }
        depth = 30
    """
    (tmp_path / "problem.toml").write_text(text)
    joint = rd.read_problem(tmp_path).joint
    values = joint.layout.build_arguments(joint.transform_latent(np.zeros(joint.dim)))
    mu = np.arange(1, 4)
    np.testing.assert_allclose(values["theta"], stats.truncnorm.median(-mu / 5, np.inf, mu, 5))
    np.testing.assert_allclose(values["rate"], [stats.beta.median(4, 12)] * 2)
    assert values["depth"] == 30
    for old, new, message in [
        ("beta", "poisson", "rate.prior: poisson is discrete"),
        ("a = 4, ", "", "rate.a: this key is missing"),
        ("a = 4", "a = -4", "rate: .*outside their domain"),
        ('"tau"', '"taw"', "names 'taw'.*Did you mean 'tau'"),
        ("[1, 2, 3]", '[1, "2", 3]', "mu: this must hold numbers"),
    ]:
        (tmp_path / "problem.toml").write_text(text.replace(old, new))
        with pytest.raises(rd.InputError, match=message):
            rd.read_problem(tmp_path)


NODES = np.linspace(0, 1, 41)
FIXED = {"heat": 1 + NODES, "decay": 0.5, "gain": np.array([1.0, 2.0, 3.0])}


def compute_flux(grad_u, k):
    return -k * grad_u


def compute_source(u, heat, decay):
    return heat - decay * u


def apply_gain(y, gain):
    return jnp.asarray(y) * gain


def build_rod(is_field=False, **options):
    mesh = rd.fem.mesh(NODES, boundaries={"left": lambda x: x[0] == 0})
    return rd.fem.pde(
        mesh,
        flux=compute_flux,
        source=compute_source,
        fields={"heat": "vertices"} | ({"k": "vertices"} if is_field else {}),
        fixed={"left": 0.0},
        sensors=[[0.3], [0.6], [1.0]],
        observe=apply_gain,
        **options,
    )


def build_rod_problem(model, prior, k=1.5):
    return rd.Problem(model, prior, model(k=k, **FIXED), rd.GaussianNoise(sd=0.02))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"time": rd.Time(1.0, steps=10), "times": [0.5, 1.0]}])
def test_equations_and_their_saved_reduced_model_keep_fixed_values(options, tmp_path):
    model = build_rod(**options)
    prior = FIXED | {"k": rd.LogNormal("typical", 0.2), "typical": stats.gamma(30, scale=0.05)}
    problem = build_rod_problem(model, prior)
    assert rd.check_derivatives(problem)
    reduced = rd.reduce(problem, snapshots="grid", count=3)
    reduced.save(tmp_path / "rod.npz")
    loaded = rd.load(tmp_path / "rod.npz", physics=[compute_flux, compute_source, apply_gain])
    np.testing.assert_allclose(loaded(k=1.5), problem.data, rtol=1e-4)
    np.testing.assert_allclose(loaded(k=1.5, **FIXED), problem.data, rtol=1e-4)
    with pytest.raises(rd.InputError, match=r"'decay' fixed at 0\.5"):
        rd.invert(replace(problem, prior=prior | {"decay": 0.6}), reduced=loaded)


@pytest.mark.slow
def test_a_reduced_model_receives_a_parameter_that_is_now_fixed():
    prior = FIXED | {"k": rd.Uniform(1, 2), "decay": rd.Uniform(0.3, 0.7)}
    problem = build_rod_problem(build_rod(), prior)
    reduced = rd.reduce(problem, snapshots="grid", count=3)
    fixed = replace(
        problem, prior=prior | {"decay": 0.5}, forecasts={"end": lambda state: state[-1]}
    )
    result = rd.invert(fixed, seed=0, reduced=reduced, max_solves=500)
    assert result.summary["route"] == "reduced"
    assert result.posterior["k"].mean() == pytest.approx(1.5, abs=0.01)
    assert result.forecasts["end"].mean() == pytest.approx(problem.data[-1] / 3, rel=0.01)


@pytest.mark.slow
def test_joint_reduction_keeps_fixed_values_and_refuses_other_priors(tmp_path):
    prior = FIXED | {"k": rd.KernelField(NODES, sd=0.1, length=1, log=True, kernel="gaussian")}
    problem = build_rod_problem(build_rod(is_field=True), prior, k=1 + 0 * NODES)
    rd.reduce(problem, joint=True, seed=0).save(tmp_path / "rod.npz")
    loaded = rd.load(tmp_path / "rod.npz", physics=[compute_flux, compute_source, apply_gain])
    np.testing.assert_allclose(loaded(k=1 + 0 * NODES), problem.data, atol=0.005)
    with pytest.raises(rd.InputError, match="prior of 'decay' is expon"):
        rd.invert(replace(problem, prior=prior | {"decay": stats.expon()}), method="joint")
