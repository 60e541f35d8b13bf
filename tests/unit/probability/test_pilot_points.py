"""Kriging from pilot points, and what each kind of model receives."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import skfem
from scipy.spatial.distance import cdist

import retrodict as rd

GRID = rd.Grid((6, 8), spacing=10)
CENTRES = GRID.centres.reshape(2, -1).T
POINTS = np.random.default_rng(0).uniform(0, 60, (9, 2))
VALUES = np.random.default_rng(1).uniform(1, 100, 9)


def krige_site(site, points, values, mean):
    """Return the textbook estimate at `site`: by ordinary kriging if `mean` is None."""
    matrix, vector = (
        np.exp(-2 * cdist(points / (60, 30), p / (60, 30))) for p in (points, site[None])
    )
    if mean is not None:
        return mean + (values - mean) @ np.linalg.solve(matrix, vector)[:, 0]
    bordered = np.pad(matrix, (0, 1), constant_values=1)
    bordered[-1, -1] = 0
    return values @ np.linalg.solve(bordered, np.append(vector, 1))[:-1]


@pytest.mark.parametrize("kriging", ["ordinary", "simple"])
@pytest.mark.parametrize("max_points", [4, 20])
def test_the_logarithm_is_kriged_from_the_nearest_points(kriging, max_points):
    prior = rd.PilotPoints(
        POINTS,
        GRID,
        sd=1,
        length=(60, 30),
        median=5,
        log=10,
        kriging=kriging,
        max_points=max_points,
    )
    nearest = np.argsort(cdist(CENTRES / (60, 30), POINTS / (60, 30)))[:, :max_points]
    mean = np.log10(5) if kriging == "simple" else None
    expected = [
        krige_site(site, POINTS[rows], np.log10(VALUES[rows]), mean)
        for site, rows in zip(CENTRES, nearest, strict=True)
    ]
    np.testing.assert_allclose(np.log10(prior.interpolate(VALUES)).ravel(), expected, atol=1e-7)


@pytest.mark.slow
def test_ordinary_kriging_equals_that_of_pyemu():
    geostats = pytest.importorskip("pyemu").geostats
    table = pd.DataFrame(
        {"name": [f"p{i}" for i in range(9)], "x": POINTS[:, 0], "y": POINTS[:, 1]}
    )
    variogram = geostats.ExpVario(contribution=1, a=30, anisotropy=3, bearing=70)
    factors = geostats.OrdinaryKrige(geostats.GeoStruct(variograms=variogram), table).calc_factors(
        *CENTRES.T, remove_negative_factors=False
    )
    expected = [
        np.dot(weights, VALUES[[int(name[1:]) for name in names]])
        for names, weights in zip(factors["inames"], factors["ifacts"], strict=True)
    ]
    prior = rd.PilotPoints(POINTS, GRID, sd=1, length=(2 * 30, 2 * 30 / 3), angle=90 - 70)
    np.testing.assert_allclose(prior.interpolate(VALUES).ravel(), expected, rtol=1e-6)


def test_a_cell_takes_only_the_points_of_its_zone():
    zones = np.tile([1, 1, 1, 7, 7, 7, 7, 7], (6, 1))
    prior = rd.PilotPoints(POINTS, GRID, sd=1, length=50, zones=zones)
    is_western = POINTS[:, 0] < 30
    np.testing.assert_allclose(prior.interpolate(np.where(is_western, 1, 7)), zones)
    covariance = prior.apply_root(prior.apply_root_transposed(np.eye(9)))
    expected = np.exp(-cdist(POINTS, POINTS) / 25) * (is_western == is_western[:, None])
    np.testing.assert_allclose(covariance, expected, atol=1e-8)


def test_the_columns_of_a_table_are_read_by_name():
    table = pd.DataFrame({"y": POINTS[:, 1], "x": POINTS[:, 0]})
    expected = rd.PilotPoints(POINTS, GRID, sd=1, length=50).interpolate(VALUES)
    for points in (table, table.assign(name=list("abcdefghi"), zone=1, parval1=1.0)):
        prior = rd.PilotPoints(points, GRID, sd=1, length=50)
        np.testing.assert_array_equal(prior.interpolate(VALUES), expected)


def test_a_median_on_the_grid_is_multiplied_in_every_layer():
    active = np.ones((2, 6, 8))
    active[0, 0] = 0
    median = np.random.default_rng(2).uniform(1, 9, active.shape) * active
    grid = rd.Grid(active.shape, spacing=10, active=active)
    prior = rd.PilotPoints(POINTS, grid, sd=1, length=50, median=median, log=True)
    field = prior.interpolate(3 * prior.transform_latent(np.zeros(9)))
    np.testing.assert_allclose(field[active > 0], 3 * median[active > 0])
    assert (field > 0).all()


def test_simple_kriging_gives_the_mean_beyond_the_search_radius():
    prior = rd.PilotPoints(
        [[5, 5]], GRID, sd=1, length=50, mean=2, kriging="simple", search_radius=10
    )
    field = prior.interpolate([[3], [4]])
    np.testing.assert_allclose(field[1, -1, :3], [4, 2 + 2 * np.exp(-0.4), 2])
    assert (field[0] != 2).sum() == 3


def test_the_kriged_field_keeps_within_the_bounds():
    prior = rd.PilotPoints(POINTS, GRID, sd=2, length=90, kernel="gaussian", bounds=(0.1, 0.3))
    field = prior.interpolate(prior.sample(20, seed=0))
    assert field.min() >= 0.1
    assert field.max() <= 0.3


def predict_sums(k, scale):
    return scale * k.sum(axis=1)


def differentiate_sums(k, scale):
    return {"k": scale * np.eye(6)[:, :, None] * np.ones(8), "scale": k.sum(axis=1)}


def apply_sums_adjoint(weights, k, scale):
    return {"k": scale * weights[:, None] * np.ones(8), "scale": weights @ k.sum(axis=1)}


def build_rod():
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 48)), skfem.ElementLineP1())
    return rd.fem.model(
        basis,
        terms=[
            rd.fem.Integral(
                lambda grad_u, k: k * grad_u, test=lambda v, w: v.grad, fields={"k": basis}
            ),
            rd.fem.Integral(lambda scale: -scale),
        ],
        fixed=[rd.fem.Fixed(basis.get_dofs().all(), 0.0)],
        outputs=rd.fem.sensors(basis, np.linspace(0.1, 0.9, 6)[:, None]),
    )


MODELS = {
    "jacobian": lambda: rd.BlackBox(predict_sums, jacobian=differentiate_sums),
    "adjoint": lambda: rd.BlackBox(predict_sums, adjoint=apply_sums_adjoint),
    "jax": lambda: rd.Differentiable(predict_sums),
    "keyed": lambda: rd.BlackBox(
        lambda k, scale: {"sums": predict_sums(k, scale)},
        jacobian=lambda k, scale: {"sums": differentiate_sums(k, scale)},
    ),
    "joined": lambda: {
        "sums": rd.BlackBox(predict_sums, adjoint=apply_sums_adjoint),
        "scale": rd.BlackBox(lambda scale: scale, jacobian=lambda scale: {"scale": 1.0}),
    },
}


@pytest.mark.slow_cases("jax")
@pytest.mark.parametrize("kind", MODELS)
def test_derivatives_on_the_grid_are_chained_through_the_kriging(kind):
    priors = {
        "scale": rd.Normal(2, 0.1),
        "k": rd.PilotPoints(POINTS, GRID, sd=1, length=50, log=10),
    }
    data = {"keyed": {"sums": np.ones(6)}, "joined": {"sums": np.ones(6), "scale": np.ones(1)}}
    problem = rd.Problem(MODELS[kind](), priors, data.get(kind, np.ones(6)), rd.GaussianNoise(1))
    assert rd.check_derivatives(problem).passed
    sample = rd.sample_prior(problem, 3, seed=0)
    fields = priors["k"].interpolate(sample.prior["k"])
    predictions = sample.prior_predictive["sums_prediction" if kind in data else "prediction"]
    expected = sample.prior["scale"].values[..., None] * fields.sum(axis=-1)
    np.testing.assert_allclose(predictions, expected)


@pytest.mark.slow
def test_equations_take_pilot_points_through_a_function():
    rod, nodes = build_rod(), np.linspace(0, 1, 48)
    prior = rd.PilotPoints([0.1, 0.5, 0.8], nodes, sd=0.3, length=1, log=10)
    arguments = {"k": prior, "scale": rd.Normal(2, 0.1)}, np.ones(6), rd.GaussianNoise(1)
    with pytest.raises(rd.InputError, match="call it from a function"):
        rd.Problem(rod, *arguments)
    problem = rd.Problem(rd.Differentiable(lambda k, scale: rod(k=k, scale=scale)), *arguments)
    assert rd.check_derivatives(problem).passed
    expected = rod(k=prior.interpolate(VALUES[:3]), scale=2)
    np.testing.assert_allclose(problem.forward_model(k=VALUES[:3], scale=2), expected)


def test_the_kriging_is_part_of_the_fingerprint():
    variants = [{}, {"kriging": "simple"}, {"max_points": 3}, {"search_radius": 45}, {"log": 10}]
    arguments = [rd.PilotPoints(POINTS, GRID, sd=1, length=50, **v).arguments for v in variants]
    assert len({b"".join(a.tobytes() for a in item.values()) for item in arguments}) == len(
        variants
    )


def test_forecasts_likelihoods_and_surrogates_receive_the_grid():
    prior, model = rd.PilotPoints(POINTS, GRID, sd=1, length=50), rd.BlackBox(lambda k: k[2])
    noise = rd.Likelihood(lambda predicted, data, k: -((predicted - data - k[3]) ** 2) / 2)
    problem = rd.Problem(model, {"k": prior}, np.ones(8), noise, forecasts={"row": lambda k: k[4]})
    field = prior.interpolate(VALUES)
    np.testing.assert_allclose(replace(problem).forecasts["row"]({"k": VALUES}), field[4])
    outputs = [problem.forward_model(k=values) for values in (VALUES, 0 * VALUES)]
    misfits = problem.likelihood.compute_misfit(np.array(outputs))
    assert misfits[0] - misfits[1] == pytest.approx(((field[2] - 1 - field[3]) ** 2 - 1).sum() / 2)
    problem = replace(problem, noise=rd.GaussianNoise(1))
    np.testing.assert_allclose(problem.bind_surrogate(model)(k=VALUES), field[2])


@pytest.mark.parametrize(
    ("points", "arguments", "message"),
    [
        (POINTS, {"search_radius": 5}, r"no pilot point .* \[0, 0\].* search_radius=5"),
        (POINTS, {"zones": np.tile([1] * 7 + [2], (6, 1))}, "its zone 2 has none"),
        (POINTS, {"length": "range"}, "need numbers"),
        (POINTS, {"mean": np.arange(9), "kriging": "simple"}, "mean between"),
        (POINTS, {"mean": np.ones((8, 6))}, r"shape \(8, 6\)"),
        (POINTS + 5e5, {}, "origin and units"),
        (np.ones((2, 3)), {}, "3 coordinates"),
        (pd.DataFrame({"x": [1, 2], "y": [1, 2], "zone": [1, 2]}), {}, "2 zones"),
    ],
)
def test_invalid_pilot_points_are_refused(points, arguments, message):
    with pytest.raises(rd.InputError, match=message):
        rd.PilotPoints(points, GRID, **{"sd": 1, "length": 50} | arguments)
