"""Finite-volume models with inversion, workers, reduction and forecasts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from volume_models import build_rod

import retrodict as rd
from retrodict.inference.method import Method
from retrodict.inference.pipeline import run_inversion
from retrodict.inference.settings import Settings
from retrodict.numerics.backend import use_double_precision

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_reports")]
Sensor, NOISE_SD = rd.fvm.Sensor, 0.01
IN_TIME = {"storage": lambda u: u, "time": rd.Time(1, 3), "times": [0.2, 0.5, 1]}
PRIOR = {"k": rd.LogNormal(1, 0.3), "heating": rd.Normal(1, 0.3)}


def build_problem(model):
    return rd.Problem(model, PRIOR, model(k=1.2, heating=0.9), rd.GaussianNoise(sd=NOISE_SD))


def assert_conjugate_posterior(result, responses, data):
    """Compare the draws of `heating` with its posterior, for data `heating` × `responses`."""
    variance = 1 / (1 / 0.3**2 + (responses**2).sum() / NOISE_SD**2)
    mean = variance * (1 / 0.3**2 + (responses * data).sum() / NOISE_SD**2)
    draws = result.posterior["heating"].values
    # At 400 effective draws, these are four standard errors.
    assert draws.mean() == pytest.approx(mean, abs=0.2 * np.sqrt(variance))
    assert draws.std() == pytest.approx(np.sqrt(variance), rel=0.15)


def test_data_sets_forecast_and_workers_give_the_conjugate_posterior():
    sensors = {"total": Sensor("u", integrate=True), "end": Sensor("u", cells=9, times=[0.3, 1])}
    model = build_rod(**IN_TIME, sensors=sensors, properties={"conductivity": 1})
    later = model.observing(Sensor("u", cells=9), times=2, time=rd.Time(2, 2))
    responses = model(heating=1.0)
    data = {name: 0.8 * responses[name] for name in ("end", "total")}
    problem = rd.Problem(
        model,
        {"heating": PRIOR["heating"]},
        data,
        dict.fromkeys(data, rd.GaussianNoise(sd=NOISE_SD)),
        forecasts={"later": lambda heating: later(heating=heating)},
    )
    result = rd.invert(problem, ess=400, seed=0, workers=2, reduced=False, progress=False)
    flat = np.concatenate([values.ravel() for values in responses.values()])
    assert_conjugate_posterior(result, flat, 0.8 * flat)
    expected = result.posterior["heating"].mean().item() * later(heating=1.0)[0]
    assert result.forecasts["later"].mean().item() == pytest.approx(expected, rel=0.01)


def test_default_backward_euler_steps_are_refined_to_the_exact_solution():
    model = rd.fvm.build_model(
        rd.fvm.build_grid(volumes=[1]),
        storage=lambda u: u,
        flux=lambda: 0,
        sources=[lambda u, heating: 2 * heating - u],
        sensors=Sensor("u", times=[1, 2]),
        time=rd.Time(2),
    )
    responses = 2 * (1 - np.exp(-np.array([[1.0], [2]])))
    problem = rd.Problem(model, {"heating": PRIOR["heating"]}, responses, rd.GaussianNoise(sd=0.03))
    sd = 0.03 / np.linalg.norm(responses)
    assert abs(np.vdot(model(heating=1.0) - responses, responses)) * sd > 0.15 * 0.03**2
    assert rd.best_fit(problem).parameters["heating"] == pytest.approx(1, abs=0.1 * sd)


@pytest.mark.parametrize("arguments", [{}, IN_TIME], ids=["steady", "transient"])
def test_reduced_model_matches_and_can_be_saved(arguments, tmp_path):
    properties = {"conductivity": lambda k, u: k * (1 + u)}
    problem = build_problem(model := build_rod(40, properties=properties, **arguments))
    reduced = rd.reduce(problem, snapshots="grid", count=4, progress=False)
    expected = model(k=0.9, heating=1.1).ravel()
    np.testing.assert_allclose(reduced(k=0.9, heating=1.1).ravel(), expected, atol=0.1 * NOISE_SD)
    reduced.save(tmp_path / "reduced.npz")
    loaded = rd.load(tmp_path / "reduced.npz", physics=problem)
    np.testing.assert_allclose(loaded(k=0.9, heating=1.1), reduced(k=0.9, heating=1.1))


@pytest.mark.parametrize("method", ["auto", "joint"])
def test_field_on_the_grid_gives_the_conjugate_posterior(method):
    model = build_rod(60, properties={"conductivity": 1}, fields="heating")
    field = rd.Matern(model.grid.axes, sd=1, length=0.5)
    data = model(heating=field.sample(seed=1))
    problem = rd.Problem(model, {"heating": field}, data, rd.GaussianNoise(sd=NOISE_SD))
    result = rd.invert(problem, method=method, ess=400, seed=0, progress=False)
    root = (problem.joint.transform_latent(np.eye(60))).T
    jacobian = np.array([model(heating=column) for column in root.T]).T
    gain = root @ jacobian.T @ np.linalg.inv(jacobian @ jacobian.T + NOISE_SD**2 * np.eye(3))
    sd = np.sqrt(np.diag(root @ root.T - gain @ jacobian @ root.T))
    mean = result.posterior["heating"].mean(("chain", "draw")).values
    np.testing.assert_array_less(np.abs(mean - gain @ data), 0.25 * sd)


def test_model_can_be_differentiated_inside_a_jax_function():
    model = build_rod(**IN_TIME)
    with use_double_precision():
        derivative = jax.grad(lambda heating: jnp.sum(model(k=2.0, heating=heating)))(3.0)
    assert float(derivative) == pytest.approx(model(k=2.0, heating=1.0).sum())


def test_transposed_data_are_refused():
    model = build_rod(**IN_TIME | {"times": [0.5, 1]})
    with pytest.raises(rd.InputError, match=r"of shape \(2, 3\)"):
        rd.Problem(model, PRIOR, np.ones((3, 2)), rd.GaussianNoise(sd=1))


def test_equations_with_kinks_are_emulated_and_never_projected(monkeypatch):
    monkeypatch.delattr("retrodict.inference.surrogates.projection.ProjectionBuilder")
    model = build_rod(**IN_TIME, properties={"conductivity": 1}, limiter=lambda u: u[1])
    responses = model(heating=1.0)
    problem = rd.Problem(
        model,
        {"heating": PRIOR["heating"]},
        0.8 * responses,
        rd.GaussianNoise(sd=NOISE_SD),
        forecasts={"peak": lambda state: state.max()},
    )
    slow_settings = Settings(seed=0, progress=False, known_seconds={"solve": 0.02})
    for result in (
        run_inversion(problem, Method(), slow_settings),
        rd.invert(problem, method="reduced", seed=0, progress=False),
    ):
        assert result.summary["route"] == "emulator"
        assert_conjugate_posterior(result, responses, 0.8 * responses)
        expected = result.posterior["heating"].mean().item() * model.state(heating=1.0).max()
        assert result.forecasts["peak"].mean().item() == pytest.approx(expected, rel=0.01)
