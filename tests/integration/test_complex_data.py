"""Complex data, whose parts have independent noise, with each kind of model."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from box_meshes import build_box
from complex_duct import (
    SITES,
    absorb_wave,
    build_duct,
    compute_gradient_flux,
    compute_plane_wave,
    compute_wave_source,
)
from monte_carlo import assert_marginals, assert_moments
from problems import make_problem
from quadrature import integrate_marginals

import retrodict as rd

GAINS = np.array([1 + 2j, -1j, 3])
DATA = np.array([0.5 + 1.5j, 0.3 - 0.9j, 2 + 0.4j])
SD = np.array([0.5, 0.2, 1.0])
PRIOR = {"x": rd.Normal(0, 1)}
PRECISION = 1 + np.sum(abs(GAINS / SD) ** 2)
MEAN = np.sum((GAINS.conj() * DATA).real / SD**2) / PRECISION

LINEAR_MODELS = {
    "black box": lambda: rd.BlackBox(lambda x: GAINS * x),
    "jacobian": lambda: rd.BlackBox(lambda x: GAINS * x, jacobian=lambda x: {"x": GAINS}),
    "adjoint": lambda: rd.BlackBox(
        lambda x: GAINS * x, adjoint=lambda weights, x: {"x": (GAINS.conj() @ weights).real}
    ),
    "jax": lambda: rd.Differentiable(lambda x: jnp.asarray(GAINS) * x),
    "matrices": lambda: rd.from_matrices(
        np.diag(1 / GAINS), ("x", np.ones(3)), outputs=np.eye(3), dtype=complex
    ),
}


@pytest.mark.slow_cases("jax", "matrices")
@pytest.mark.parametrize("kind", LINEAR_MODELS)
def test_the_laplace_approximation_of_a_linear_model_is_exact(kind):
    problem = make_problem(LINEAR_MODELS[kind](), PRIOR, DATA, SD)
    np.testing.assert_array_equal(replace(problem).data, DATA)
    fit = rd.best_fit(problem, seed=0)
    assert fit.parameters["x"] == pytest.approx(MEAN, 1e-4)
    np.testing.assert_allclose(fit.prediction, GAINS * MEAN, rtol=1e-4)
    if kind != "black box":
        assert rd.laplace(problem, seed=0).sd["x"] == pytest.approx(PRECISION**-0.5, 1e-4)


@pytest.mark.slow
def test_labels_order_the_outputs_and_the_noise_and_reach_the_result():
    index = pd.Index(["a", "b", "c", "missing"], name="site")
    data, sd, gains = (pd.Series([*values, np.nan], index) for values in (DATA, SD, GAINS))
    model = rd.BlackBox(lambda x: (gains.fillna(1) * x).iloc[::-1])
    result = rd.invert(make_problem(model, PRIOR, data, sd.iloc[[2, 0, 3, 1]]), seed=0)
    assert result.trusted
    assert_moments(result.posterior["x"].values, MEAN, 1 / PRECISION)
    observed = result.groups["observed_data"]["data"]
    assert observed.dims == ("site", "part")
    assert observed.sel(site="b", part="imag") == -0.9


def test_one_model_predicts_a_complex_and_a_real_data_set():
    problem = rd.Problem(
        rd.BlackBox(lambda x: {"wave": GAINS * x, "level": [x]}),
        PRIOR,
        data={"wave": DATA, "level": [2.0]},
        noise={"wave": rd.GaussianNoise(sd=SD), "level": rd.GaussianNoise(sd=0.5)},
    )
    expected = (MEAN * PRECISION + 8) / (PRECISION + 4)
    assert rd.best_fit(problem, seed=0).parameters["x"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": rd.GaussianNoise(cov=np.eye(3))}, "Complex data take rd.GaussianNoise"),
        ({"noise": rd.PoissonNoise()}, "Complex data take rd.GaussianNoise"),
        ({"noise": rd.GaussianNoise(sd=[1, 2])}, r"sd has shape \(2,\), but the complex data"),
        ({"data": abs(DATA)}, "outputs are complex, but the data are real"),
        ({"data": np.r_[DATA.real, DATA.imag]}, "outputs are complex, but the data are real"),
        ({"data": [1j, 1, complex(0, np.inf)]}, "must be a finite number"),
        (
            {"model": rd.from_matrices(("x", np.eye(6)), np.ones(6), outputs=np.eye(6))},
            "data are complex, but the model's outputs are real",
        ),
    ],
)
def test_bad_input_is_refused(changes, message):
    arguments = {"model": LINEAR_MODELS["matrices"](), "prior": PRIOR, "data": DATA}
    with pytest.raises(rd.InputError, match=message):
        rd.Problem(**arguments | {"noise": rd.GaussianNoise(sd=1)} | changes)


def build_speed_problem(model):
    noise = 0.1 * np.random.default_rng(0).standard_normal((4, 2)) @ [1, 1j]
    return make_problem(model, {"c": rd.LogNormal(1, 0.05)}, compute_plane_wave(1.03) + noise, 0.1)


def integrate_speed(problem):
    """Return the marginals of `problem` for the exact plane wave."""
    real_problem = make_problem(
        rd.BlackBox(lambda c: c), problem.prior, problem.data.view(float), problem.noise.sd
    )
    return integrate_marginals(
        lambda c: compute_plane_wave(c).view(float), real_problem, {"c": (1, 1.06)}, 400
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"reduced": False}, {"workers": 2}], ids=["full", "workers"])
def test_a_speed_of_sound_matches_quadrature(options, tmp_path):
    problem = build_speed_problem(build_duct())
    result = rd.invert(problem, seed=0, out=tmp_path, **options)
    assert result.trusted
    assert not result.summary["warnings"]
    assert_marginals(result, integrate_speed(problem), 0.05)
    resumed = rd.invert(build_speed_problem(build_duct()), seed=0, out=tmp_path, **options)
    np.testing.assert_array_equal(resumed.posterior["c"], result.posterior["c"])


@pytest.mark.slow
def test_a_saved_reduced_model_returns_complex_values(tmp_path):
    rd.reduce(build_speed_problem(build_duct()), seed=0).save(tmp_path / "duct.npz")
    functions = [compute_gradient_flux, compute_wave_source, absorb_wave]
    loaded = rd.load(tmp_path / "duct.npz", physics=functions)
    np.testing.assert_allclose(loaded(c=1.03), compute_plane_wave(1.03), atol=2e-3)
    assert loaded.many(c=[1.02, 1.03]).shape == (2, len(SITES))
    assert rd.best_fit(build_speed_problem(loaded), seed=0).parameters["c"] == pytest.approx(
        1.03, abs=0.01
    )


@pytest.mark.slow
def test_each_frequency_is_a_data_set():
    frequencies = {"low": 5.0, "high": 9.0}
    models = {
        name: build_duct(
            source=lambda u, c, omega: (omega / c) ** 2 * u,
            inflow={"x1": lambda u, c, omega: 1j * omega / c * u},
            constants={"omega": omega},
        )
        for name, omega in frequencies.items()
    }
    data = {name: (1 + 2j) * np.exp(1j * w * SITES / 1.1) for name, w in frequencies.items()}
    fit = rd.best_fit(make_problem(models, {"c": rd.Uniform(0.9, 1.3)}, data, 0.01), seed=0)
    assert fit.parameters["c"] == pytest.approx(1.1, 1e-4)


@pytest.mark.slow
def test_a_jax_function_calls_a_complex_model():
    duct = build_duct()
    model = rd.Differentiable(lambda c, delay: duct(c=c) * jnp.exp(1j * delay))
    prior = {"c": rd.Uniform(0.95, 1.1), "delay": rd.Uniform(-1, 1)}
    problem = make_problem(model, prior, compute_plane_wave(1.03) * np.exp(0.4j), 0.01)
    assert rd.best_fit(problem, seed=0).parameters == pytest.approx({"c": 1.03, "delay": 0.4}, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("names", ["a", "ab"], ids=["one model", "two models"])
def test_a_coarse_mesh_that_cannot_be_refined_gives_a_warning(names, monkeypatch):
    monkeypatch.setitem(rd.fem.subdivision.MAX_REFINED_UNKNOWNS, 1, 0)
    problem = build_speed_problem(build_duct(build_box(14), order=1))
    models, data = (dict.fromkeys(names, value) for value in (problem.model, problem.data))
    result = rd.invert(replace(problem, model=models, data=data), seed=0)
    assert any("nodes in a wavelength, and needs 10" in w for w in result.summary["warnings"])


@pytest.mark.slow
def test_several_sources_recover_a_field_of_wave_speeds():
    mesh, omega, rng = build_box(10, 10), 4.0, np.random.default_rng(0)
    model = rd.fem.pde(
        mesh,
        unknowns={"u": "complex"},
        flux=compute_gradient_flux,
        source=lambda u, c: (omega / c) ** 2 * u,
        inflow={tuple(mesh.boundaries): lambda u: 1j * omega * u},
        fields={"c": "vertices"},
        sensors=[(0.9, 0.2), (0.9, 0.8), (0.5, 0.9), (0.5, 0.1)],
        experiments=[{"points": rd.fem.PointSource((0.1, y), 1.0)} for y in (0.2, 0.5, 0.8)],
    )
    true_log = 0.08 * np.cos(3 * mesh.p[1])
    exact = model(c=np.exp(true_log))
    assert exact.shape == (3, 4)
    data = exact + 0.002 * rng.standard_normal((3, 4, 2)) @ [1, 1j]
    prior = {"c": rd.Matern(mesh, sd=0.06, length=0.6, log=True)}
    result = rd.invert(make_problem(model, prior, data, 0.002), seed=0, ess=200)
    draws = np.log(result.posterior["c"].values)
    mean, sd = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
    assert result.trusted
    assert sd.mean() < 0.8 * 0.06
    assert np.abs((mean - true_log) / sd).max() < 3
