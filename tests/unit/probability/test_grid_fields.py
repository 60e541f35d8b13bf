"""Grids of cells, and the covariance that a field on them realises."""

import pickle

import numpy as np
import pytest
import xarray as xr
from scipy.spatial.distance import cdist

import retrodict as rd
from retrodict.probability.variogram import Variogram, compute_matern_correlation
from retrodict.probability.vecchia_root import VecchiaRoot

KERNELS = {
    "exponential": lambda d: np.exp(-2 * d),
    "gaussian": lambda d: np.exp(-2 * d**2),
    "spherical": lambda d: np.where(d < 1, 1 - 1.5 * d + 0.5 * d**3, 0),
    1.5: lambda d: (1 + 12**0.5 * d) * np.exp(-(12**0.5) * d),
}


def compute_covariance_rows(prior, indices):
    unit_rows = np.zeros((len(indices), prior.sites.size))
    unit_rows[np.arange(len(indices)), indices] = 1
    return prior.apply_root(prior.apply_root_transposed(unit_rows))


def scale_points(points, lengths, angle):
    """Return the rows of `points` along the directions of the lengths, in their units."""
    turned = (points[:, 0] + 1j * points[:, 1]) * np.exp(-1j * np.radians(angle))
    return np.column_stack([turned.real, turned.imag, points[:, 2:]]) / lengths


def test_the_first_row_is_north_and_layers_run_downwards():
    grid = rd.Grid(delr=[10, 20, 40], delc=[2, 6], delv=[1, 3], origin=(100, 200, 50))
    assert grid.shape == (2, 2, 3)
    x, y, z = grid.centres
    np.testing.assert_allclose(x[0, 0], [105, 120, 150])
    np.testing.assert_allclose(y[0, :, 0], [207, 203])
    np.testing.assert_allclose(z[:, 0, 0], [49.5, 47.5])
    assert grid.volumes[1, 0, 2] == 3 * 2 * 40
    flipped = rd.Grid((2, 3), spacing=(1, 4), first_row="south")
    np.testing.assert_allclose(flipped.centres[1, :, 0], [2, 6])


def test_a_grid_turns_anticlockwise_about_its_origin():
    grid = rd.Grid((2, 3), spacing=10, origin=(5, 7), rotation=90)
    np.testing.assert_allclose(grid.centres[:, 1, 2], [0, 32], atol=1e-12)
    points = grid.centres.reshape(2, -1).T + 4.9
    assert grid.locate_points(points).tolist() == list(range(6))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_small_grid_has_the_stated_covariance(kernel):
    grid = rd.Grid(delr=[1, 2, 4, 2, 1], delc=[3, 1, 1, 2], rotation=20)
    prior = rd.KernelField(grid, sd=2, length=(9, 3), angle=50, kernel=kernel, nugget=0.2)
    points = scale_points(grid.centres.reshape(2, -1).T, (9, 3), 50)
    expected = 4 * (0.8 * KERNELS[kernel](cdist(points, points)) + 0.2 * np.eye(20))
    np.testing.assert_allclose(compute_covariance_rows(prior, range(20)), expected, atol=1e-7)


@pytest.mark.parametrize("nu", [0.3, 1, 2.5])
def test_a_tabulated_kernel_equals_the_bessel_function(nu):
    distances = np.r_[0, np.geomspace(1e-9, 1e3, 200)]
    tabulated = Variogram.from_arguments("A prior", nu, 0).fast_kernel(distances)
    np.testing.assert_allclose(tabulated, compute_matern_correlation(distances, nu), atol=1e-7)


def test_inactive_cells_keep_the_median_and_zones_are_independent():
    active, zones = np.array([[1, 1, 0], [1, -1, 1]]), np.array([[1, 2, 0], [1, 2, 2]])
    median = np.array([[10, 20, -9999], [30, 40, 50]])
    grid = rd.Grid((2, 3), spacing=1, active=active)
    prior = rd.KernelField(grid, sd=0.5, length=4, median=median, log=10, zones=zones)
    np.testing.assert_allclose(prior.transform_latent(np.zeros(6)), [10, 20, 30, 30, 40, 50])
    np.testing.assert_allclose(prior.sample(5, seed=0)[:, 0, 2], 30, rtol=1e-5)
    points = grid.centres.reshape(2, -1).T
    is_related = (zones.ravel() == zones.reshape(-1, 1)) & (active.ravel() != 0)
    logs = np.log10(prior.transform_latent(np.eye(6)) / prior.transform_latent(np.zeros(6)))
    expected = 0.25 * np.exp(-cdist(points, points) / 2) * is_related
    np.testing.assert_allclose(logs.T @ logs, expected, atol=1e-8)


def test_an_unknown_length_respects_the_mask_and_the_layers():
    grid = rd.Grid((2, 2, 3), spacing=1, active=[[1, 1, 0], [1, 1, 1]])
    options = {"sd": 1, "mean": [3, 5], "zones": "layers", "kernel": "spherical"}
    priors = {"k": rd.KernelField(grid, length="scale", **options), "scale": rd.LogNormal(4, 0.3)}
    joint = rd.Problem(
        rd.BlackBox(lambda k: k[0, 0]), priors, np.ones(3), rd.GaussianNoise(1)
    ).joint
    z, step = np.r_[np.random.default_rng(0).standard_normal(12), 0], 1e-5 * np.eye(13)[-1]
    expected = rd.KernelField(grid, length=4, **options).transform_latent(z[:12])
    np.testing.assert_allclose(joint.transform_latent(z)[:12], expected)
    difference = (joint.transform_latent(z + step) - joint.transform_latent(z - step)) / 2e-5
    np.testing.assert_allclose(joint.compute_jacobian(z)[:, -1], difference, atol=1e-6)


def test_matern_takes_a_grid_of_cells():
    grid = rd.Grid((16, 20), spacing=1, rotation=30)
    prior = rd.Matern(grid, sd=1, length=(8, 5), angle=70, median=2, log=True)
    points = scale_points(grid.centres.reshape(2, -1).T, (8, 5), 70)
    expected = compute_matern_correlation(cdist(points[[170]], points), 1)
    # Linear elements at five cells to a length are accurate to about this.
    np.testing.assert_allclose(compute_covariance_rows(prior, [170]), expected, atol=0.06)


def test_the_sparse_root_has_consistent_operations():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 5, (1300, 2))
    points[-1] = points[0]
    root = VecchiaRoot(Variogram.from_arguments("A prior", "exponential", 0), points, 30)
    root, (a, b) = pickle.loads(pickle.dumps(root)), rng.standard_normal((2, 1300, 70))
    np.testing.assert_allclose(b.T @ root.apply_matrix(a), root.apply_transpose(b).T @ a, atol=1e-9)
    np.testing.assert_allclose(root.solve_matrix(root.apply_matrix(a)), a, atol=1e-8)
    np.testing.assert_allclose(root.solve_transpose(root.apply_transpose(a)), a, atol=1e-8)
    realised = root.apply_matrix(root.apply_transpose(np.eye(1300, 70)))
    np.testing.assert_allclose(realised, np.exp(-2 * cdist(points, points[:70])), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("layout", ["masked", "layered", "clustered"])
def test_a_large_field_has_the_stated_covariance(layout, kernel):
    rng, lengths = np.random.default_rng(1), (40, 15)
    if layout == "clustered":
        where = points = 30 * rng.standard_normal((10_500, 2)) * rng.uniform(0.1, 1, (10_500, 1))
        active = np.arange(len(points))
    else:
        mask = np.hypot(*np.indices((90, 80)) - 40) < 45
        where = rd.Grid(delr=np.geomspace(0.5, 4, 80), delc=np.full(90, 2), active=mask)
        if layout == "layered":
            where, lengths = rd.Grid((5, 30, 40), spacing=(4, 4, 1)), (40, 15, 4)
        points, active = where.centres.reshape(len(lengths), -1).T, np.flatnonzero(where.active)
    prior = rd.KernelField(where, sd=1, length=lengths, angle=30, kernel=kernel)
    points, probes = scale_points(points, lengths, 30), rng.choice(active, 200)
    errors = compute_covariance_rows(prior, probes) - KERNELS[kernel](cdist(points[probes], points))
    assert np.abs(errors[:, active]).max() < 0.06
    assert np.abs(errors[np.arange(200), probes]).max() < 0.02


def test_a_labelled_mean_in_another_order_is_refused():
    grid = rd.Grid((2, 2), spacing=2)
    mean = xr.DataArray(np.eye(2), {"y": [1.0, 3.0], "x": [1.0, 3.0]})
    prior = {"k": rd.KernelField(grid, sd=1, length=3, mean=mean)}
    with pytest.raises(rd.InputError, match="another order"):
        rd.Problem(rd.BlackBox(lambda k: k[0]), prior, np.ones(2), rd.GaussianNoise(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (2, 3)}, "needs spacing or delr"),
        ({"delr": 2, "delc": [1, 2]}, "needs its shape"),
        ({"shape": (2, 3), "delr": [1, 2], "delc": 1}, r"delr has shape \(2,\).* 3 columns"),
        ({"shape": (2, 3), "spacing": 1, "delv": 2}, "no layers"),
        ({"shape": (2, 3), "spacing": -1}, "must be positive"),
        ({"shape": (10**5, 10**5), "spacing": 1}, "at most 10,000,000 cells"),
        ({"shape": (2, 3), "spacing": 1, "active": np.ones((3, 2))}, r"active has shape \(3, 2\)"),
        ({"shape": (2, 3), "spacing": 1, "active": np.zeros((2, 3))}, "zero in every cell"),
        ({"shape": (2, 3), "spacing": 1, "first_row": "top"}, "first_row"),
    ],
)
def test_an_invalid_grid_is_refused(arguments, message):
    with pytest.raises(rd.InputError, match=message):
        rd.Grid(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mean": 1, "median": 2}, "not both"),
        ({"median": [[1, 0, 1]] * 2, "log": 10}, r"median\[0, 1\] is 0"),
        ({"mean": [[1, np.nan, 1]] * 2}, r"mean\[0, 1\] is nan"),
        ({"log": 2}, "10 for log10"),
        ({"log": 10, "bounds": (1, 2)}, "without log=10"),
        ({"nugget": 1}, "fraction of the variance"),
        ({"zones": "layers"}, "three axes"),
        ({"zones": [[1, 1.5, 2]] * 2}, "whole number"),
    ],
)
def test_an_invalid_field_on_a_grid_is_refused(arguments, message):
    with pytest.raises(rd.InputError, match=message):
        rd.KernelField(rd.Grid((2, 3), spacing=1), sd=1, length=2, **arguments)
