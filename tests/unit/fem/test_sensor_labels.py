"""The names and positions that a model's sensors, times and zones give to a result."""

import numpy as np
import pandas as pd
import pytest
import skfem

import retrodict as rd

MESH = rd.fem.mesh(
    skfem.MeshTri().refined(2),
    boundaries={"west": lambda x: x[0] == 0, "east": lambda x: x[0] == 1},
    zones={"sand": lambda x: x[0] < 0.5, "clay": lambda x: x[0] > 0.5},
)
SENSORS = {"near": (0.25, 0.5), "river": rd.fem.Outflow("east"), "far": (0.75, 0.1)}
ZONE_PRIOR = rd.LogNormal(1, 0.5, size=2)


def build_model(sensors=SENSORS, **arguments):
    defaults = {"fixed": {"west": 1, "east": 0}, "fields": {"k": ["sand", "clay"]}}
    return rd.fem.pde(
        MESH, flux=lambda grad_u, k: -k * grad_u, sensors=sensors, **defaults | arguments
    )


def build_problem(model, data, prior=ZONE_PRIOR):
    return rd.Problem(model, {"k": prior}, data, rd.GaussianNoise(sd=0.1))


def get_flat_labels(model):
    return {c.name: list(c.values) for c in model.describe_outputs().axes.list_flat_labels()}


def test_named_sensors_and_zones_select_their_values():
    sample = rd.sample_prior(build_problem(build_model(), np.ones(3)), 3, seed=0)
    sand, clay = (sample.prior["k"].sel(zone=name).values for name in ("sand", "clay"))
    flow, prediction = 2 / (1 / sand + 1 / clay), sample.prior_predictive["prediction"]
    np.testing.assert_allclose(prediction.sel(sensor="river"), flow)
    np.testing.assert_allclose(prediction.sel(sensor="far"), 0.25 * flow / clay)
    np.testing.assert_array_equal(prediction["x"], [0.25, np.nan, 0.75])
    assert prediction["quantity"].values.tolist() == ["u", "outflow of u", "u"]
    points = sample.groups["constant_data"]["sensor_points"]
    np.testing.assert_array_equal(points, [[0.25, 0.75], [0.5, 0.1]])


def test_sensors_without_keys_are_named_by_their_tables_and_regions():
    wells = pd.DataFrame({"x": [0.2, 0.4], "y": 0.5}, ["A", "B"])
    sensors = [rd.fem.Points(wells), (0.1, 0.1), rd.fem.Difference("sand", "clay")]
    expected = ["A", "B", "2", "average sand - average clay"]
    assert get_flat_labels(build_model(sensors))["sensor"] == expected


def test_each_component_of_a_vector_has_a_label():
    model = rd.fem.pde(
        MESH,
        unknowns={"u": "vector"},
        flux=lambda grad_u, k: -k * grad_u,
        fixed={"west": (0, 0)},
        sensors=[(0.5, 0.5), (1, 0.5), rd.fem.Average("east", component=1)],
    )
    labels = get_flat_labels(model)
    assert labels["quantity"] == ["u x", "u y", "u x", "u y", "u y"]
    assert labels["x"][:4] == [0.5, 0.5, 1, 1]


def test_a_transient_model_labels_its_times():
    arguments = {"time": rd.Time(1, steps=8), "initial": 0}
    model = build_model(times=[0.5, 1], **arguments)
    dimensions = build_problem(model, np.ones((2, 3))).data_axes["data"].dimensions
    assert [(item.name, list(item.labels)) for item in dimensions] == [
        ("time", [0.5, 1]),
        ("sensor", list(SENSORS)),
    ]
    dated = pd.DataFrame(np.ones((2, 3)), pd.date_range("2024", periods=2, name="date"))
    axes = build_problem(model, dated).data_axes["data"]
    assert [item.name for item in axes.dimensions] == ["date", "sensor"]
    assert list(axes.coordinates[-1].values) == [0.5, 1]
    labels = get_flat_labels(build_model(times=[[0.2, 0.4], [1], [0.3]], **arguments))
    assert labels["sensor"] == ["near", "near", "river", "far"]
    assert labels["time"] == [0.2, 0.4, 1, 0.3]


def test_experiments_come_before_their_sensors():
    model = build_model(experiments={"low": {}, "high": {"fixed": {"west": 2}}})
    dimensions = build_problem(model, np.ones((2, 3))).data_axes["data"].dimensions
    assert [item.name for item in dimensions] == ["experiment", "sensor"]


def test_labels_in_another_order_than_the_models_are_refused():
    model, data = build_model(), pd.Series(1.0, list(SENSORS))
    prior = rd.LogNormal(pd.Series({"clay": 1, "sand": 9}), 1)
    assert build_problem(model, data).data_axes["data"].dimensions[0].name == "sensor"
    with pytest.raises(rd.InputError, match="it has 'far', 'river', 'near', for 'near'"):
        build_problem(model, data[::-1])
    with pytest.raises(rd.InputError, match="prior of 'k' has the labels of its grid or zones"):
        build_problem(model, data, prior)
