"""Maps of fields, states and forecasts."""

import numpy as np
import pytest
import skfem
import xarray as xr
from matplotlib.colors import LogNorm
from synthetic_results import add_draws, build_result, build_state_group

import retrodict as rd
from retrodict.results.plots.geometry import PlotGeometry

AXIS = np.linspace(0, 1, 5)
MESH = skfem.MeshTri.init_tensor(2 * AXIS, AXIS)
X, Y = MESH.p
SENSORS = np.array([[0.5, 1.5], [0.25, 0.75]])


def get_mapped_values(axes):
    return axes.collections[0].get_array()


def test_a_log_field_is_mapped_in_its_own_units_with_the_sensors():
    field = {
        "points": (("axis", "value"), MESH.p),
        "vertices": (("axis", "vertex"), MESH.p),
        "cells": (("corner", "cell"), MESH.t),
        "mean": ("value", X),
        "sd": ("value", Y),
    }
    result = build_result(
        {"k": np.exp(add_draws(X))},
        field_k=field,
        constant_data={"sensor_points": (("axis", "point"), SENSORS)},
    )
    result.groups["field_k"].attrs.update(log=1, on_cells=0)
    mean, sd = result.plot_field().axes
    np.testing.assert_allclose(get_mapped_values(mean), np.exp(X))
    assert isinstance(mean.collections[0].norm, LogNorm)
    assert (sd.get_title(), sd.get_box_aspect()) == ("ln k: standard deviation", 0.5)
    np.testing.assert_array_equal(sd.lines[0].get_xydata(), SENSORS.T)
    sample = get_mapped_values(result.plot_field("k", show="samples").axes[0])
    assert np.isclose(result.posterior["k"].values, sample).all(axis=-1).any()
    with pytest.raises(rd.InputError, match="no informed directions for the field 'k'"):
        result.plot_field(show="directions")


@pytest.mark.parametrize("mesh_class", [skfem.MeshTet, skfem.MeshHex])
@pytest.mark.parametrize("position", [0.0, 0.3, 0.5, 1.0])
def test_a_section_covers_the_plane_and_interpolates_linear_fields(mesh_class, position):
    mesh = mesh_class.init_tensor(2 * AXIS, AXIS, 3 * AXIS)
    plane = PlotGeometry(mesh.p, mesh.t).cut_section({"y": position})
    assert plane.axis_labels == ("x", "z")
    expected = plane.points[0] + 2 * position + 3 * plane.points[1]
    np.testing.assert_allclose(plane.interpolate_values([1, 2, 3] @ mesh.p), expected, atol=1e-12)
    x, z = plane.points[:, plane.cells]
    area = np.sum(x * np.roll(z, -1, axis=0) - z * np.roll(x, -1, axis=0)) / 2
    assert area == pytest.approx(6)


def test_a_section_outside_the_mesh_is_refused():
    mesh = skfem.MeshTet()
    result = build_result(field=build_state_group(mesh, {"u": mesh.p[0]}))
    with pytest.raises(rd.InputError, match=r"z = 2, outside \[0, 1\]"):
        result.plot_state(section={"z": 2})


def test_vector_and_complex_states_are_drawn_as_one_field_each():
    components = {"u[0]": 3 * X, "u[1]": 4 * X, "p.real (A)": 0 * X, "p.imag (A)": 1 + Y}
    result = build_result(field=build_state_group(MESH, components))
    magnitude, _ = result.plot_state("u").axes
    np.testing.assert_allclose(get_mapped_values(magnitude), 5 * X)
    arrows = magnitude.collections[1]
    np.testing.assert_allclose([arrows.U, arrows.V], [3 * arrows.X, 4 * arrows.X])
    panels = {axes.get_title(): axes for axes in result.plot_state("p (A)").axes}
    np.testing.assert_allclose(get_mapped_values(panels["p (A): amplitude"]), 1 + Y)
    np.testing.assert_allclose(get_mapped_values(panels["p (A): phase (°)"]), 90)
    assert result.plot_state("u[1]").axes[0].get_title() == "u[1]: mean"


@pytest.mark.parametrize("dims", [("x", "y"), ("y", "x")])
def test_a_forecast_on_a_grid_is_mapped_with_x_horizontal(dims):
    x, y = xr.DataArray(4 * AXIS, {"x": 4 * AXIS}), xr.DataArray([2.0, 1, 0], {"y": [2.0, 1, 0]})
    result = build_result(forecasts={"plume": add_draws((x + 10 * y).transpose(*dims), 0)})
    mean, _ = result.plot_forecast().axes
    assert (mean.get_title(), mean.get_xlabel(), mean.get_ylabel()) == ("plume: mean", "x", "y")
    centres = np.array([path.vertices[:4].mean(axis=0) for path in mean.collections[0].get_paths()])
    np.testing.assert_allclose(get_mapped_values(mean).ravel(), centres @ [1, 10])
    (transect,) = result.plot_forecast(select={"y": 1}).axes
    np.testing.assert_allclose(transect.lines[0].get_ydata(), x + 10)


def test_a_forecast_with_the_size_of_the_mesh_is_mapped_on_it():
    values = xr.DataArray([X, 2 * X], {"time": [1.0, 5.0]}, ["time", "head_dim_1"])
    result = build_result(
        forecasts={"head": add_draws(values, 0)}, field=build_state_group(MESH, {"u": Y})
    )
    mean, _ = result.plot_forecast(select={"time": 5}).axes
    assert mean.get_title() == "head, time = 5: mean"
    np.testing.assert_allclose(get_mapped_values(mean), 2 * X)
