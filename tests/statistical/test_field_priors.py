"""Field priors have the variance and the correlation that they state."""

import pickle

import numpy as np
import pytest
import skfem
from field_cases import AXIS, COARSE_AXIS, LINE, PRIORS, TRIANGLES, build_field_model
from monte_carlo import MAX_STANDARD_ERRORS
from problems import make_problem
from scipy import special

import retrodict as rd
from retrodict.numerics import randomised


def compute_covariance(prior):
    root = prior.apply_root(np.eye(prior.sites.size))
    return root.T @ root


def compute_matern_correlation(r, nu):
    r = np.sqrt(8 * nu) * np.maximum(r, 1e-12)
    return 2 ** (1 - nu) / special.gamma(nu) * r**nu * special.kv(nu, r)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("name", PRIORS)
def test_contract(name, log):
    prior = pickle.loads(pickle.dumps(PRIORS[name](sd=0.7, mean=2.0, log=log)))
    z, v, w = np.random.default_rng(0).normal(size=(3, 2, prior.sites.size))
    x = prior.transform_latent(z)
    np.testing.assert_allclose(prior.invert_transform(x), z, atol=1e-4)
    assert np.sum(w * prior.apply_root(v)) == pytest.approx(
        np.sum(v * prior.apply_root_transposed(w))
    )
    change = (prior.transform_latent(z + 1e-5 * v) - prior.transform_latent(z - 1e-5 * v)) / 2e-5
    np.testing.assert_allclose(
        prior.compute_scales(z, x) * prior.apply_root(v), change, rtol=1e-5, atol=1e-6
    )

    draws = prior.sample(4000, seed=0)
    assert draws.shape == (4000, *prior.shape)
    last = (np.log(draws) if log else draws).reshape(4000, -1)[:, -1]
    assert abs(last.mean() - 2) < MAX_STANDARD_ERRORS * 0.7 / np.sqrt(4000)
    assert abs(last.std() / 0.7 - 1) < MAX_STANDARD_ERRORS / np.sqrt(8000)
    if name != "path":  # at the boundary too, and however long the length
        np.testing.assert_allclose(np.diag(compute_covariance(prior)), 0.49, rtol=1e-6)


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 3.5])
def test_matern_correlation_on_a_line(nu, rescale):
    covariance_row = compute_covariance(rd.Matern(LINE, sd=2, length=1.5, nu=nu, rescale=rescale))[
        100
    ]
    np.testing.assert_allclose(
        covariance_row / 4, compute_matern_correlation(np.abs(LINE - 5) / 1.5, nu), atol=0.01
    )
    assert covariance_row[130] / 4 == pytest.approx(0.137, abs=0.005)


@pytest.mark.parametrize("kind", [rd.Matern, rd.KernelField])
def test_anisotropic_correlation(kind):
    options = {"kernel": 1} if kind is rd.KernelField else {}
    prior = kind((AXIS, AXIS), sd=1, length=(1.6, 0.8), angle=30, **options)
    x, y = prior.sites.points - 2
    along, across = x * np.cos(np.pi / 6) + y / 2, y * np.cos(np.pi / 6) - x / 2
    exact = compute_matern_correlation(np.hypot(along / 1.6, across / 0.8), 1)
    np.testing.assert_allclose(compute_covariance(prior)[20 * 41 + 20], exact, atol=0.03)


def test_samples_have_the_stated_correlation_length():
    draws = rd.Matern((AXIS, AXIS), sd=1, length=1).sample(6000, seed=1)
    correlation = np.mean(draws[:, 15, 20] * draws[:, 25, 20])
    assert abs(correlation - compute_matern_correlation(1, 1)) < MAX_STANDARD_ERRORS / np.sqrt(6000)


def test_robin_boundary_hides_the_edge():
    def compute_edge_variance(**options):
        prior = rd.Matern((AXIS, AXIS), sd=1, length=1, rescale=False, **options)
        return np.diag(compute_covariance(prior))[20]

    # a Neumann boundary doubles the variance
    assert compute_edge_variance(robin=0) == pytest.approx(2, abs=0.1)
    assert compute_edge_variance() == pytest.approx(1, abs=0.15)


def test_a_large_mesh_has_its_variance_without_dense_work(monkeypatch):
    monkeypatch.setattr(randomised, "MAX_EXACT_NORM_COLUMNS", 100)
    variance = np.diag(compute_covariance(rd.Matern((AXIS, AXIS), sd=1, length=0.4)))
    assert np.abs(np.sqrt(variance) - 1).max() < MAX_STANDARD_ERRORS * 0.022


def test_brownian_covariance():
    times = np.array([1.5, 2, 4, 4.1])
    covariance = compute_covariance(rd.Brownian(times, sd=3, length=2, start=1))
    np.testing.assert_allclose(covariance, 9 * (np.minimum(times, times[:, None]) - 1) / 2)


def test_the_units_of_length_do_not_matter():
    metres, microns = (
        rd.Matern((s * COARSE_AXIS, s * COARSE_AXIS), sd=1, length=0.5 * s) for s in (1, 1e6)
    )
    np.testing.assert_allclose(compute_covariance(metres), compute_covariance(microns), atol=1e-9)


@pytest.mark.parametrize("mesh", [skfem.MeshLine, skfem.MeshTri, skfem.MeshQuad, skfem.MeshTet])
def test_sensors_on_the_boundary(mesh):
    dimension = mesh().dim()
    mesh = mesh().refined(2).scaled([0.3] * dimension)
    points = np.array([[0.0] * dimension, [0.1 + 0.2] * dimension, [0.11] * dimension])
    basis = skfem.Basis(mesh, mesh.elem())
    np.testing.assert_allclose(rd.fem.sensors(basis, points) @ mesh.p.T, points, atol=1e-8)


def test_sensors_in_map_coordinates():
    mesh = skfem.MeshQuad.init_tensor(5e5 + 100 * COARSE_AXIS, 6e6 + 100 * COARSE_AXIS)
    points = mesh.p[:, 0] + np.random.default_rng(0).uniform(0, 100, (100, 2))
    interpolated = rd.fem.sensors(skfem.Basis(mesh, mesh.elem()), points) @ mesh.p.T
    np.testing.assert_allclose(interpolated, points, rtol=1e-13)


def test_a_grid_prior_suits_its_tensor_mesh():
    problem = make_problem(
        build_field_model(TRIANGLES),
        {"k": rd.Matern((COARSE_AXIS, COARSE_AXIS), sd=1, length=1)},
        [1],
        1,
    )
    assert problem.sites["k"].shape == (7, 7)
