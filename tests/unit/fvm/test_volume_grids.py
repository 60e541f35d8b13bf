"""The geometry of finite-volume grids."""

import numpy as np
import pytest

import retrodict as rd

CHAIN = {"volumes": [1, 2, 3], "connections": [(0, 1), (1, 2)], "areas": 2, "distances": [1, 3]}


def compute_outflows(grid, compute_velocity):
    """Return the flow out of each cell of the velocity at the faces' centres."""
    total = np.zeros(grid.cell_count)
    for faces in (grid.connections, *grid.boundaries.values()):
        flows = faces.areas * (compute_velocity(faces.centres) * faces.normals).sum(axis=1)
        np.add.at(total, faces.cells[:, 0], flows)
        if faces is grid.connections:
            np.add.at(total, faces.cells[:, 1], -flows)
    return total


@pytest.mark.parametrize(
    ("axes", "volume", "divergence"),
    [
        ({"x": [0, 1, 3]}, 3, 1),
        ({"x": [0, 1, 3], "y": 5, "z": [-4, -1, 0]}, 60, 2),
        ({"x": [0, 1, 3], "y": [1, 2, 4, 8], "z": [0, 1]}, 21, 3),
        ({"r": [0, 1, 3], "z": 2}, 18 * np.pi, 2),
        ({"r": [1, 2, 4], "theta": np.pi, "z": [0, 1, 3]}, 22.5 * np.pi, 3),
    ],
)
def test_cells_satisfy_the_divergence_theorem(axes, volume, divergence):
    grid = rd.fvm.build_grid(**axes)
    assert grid.volumes.sum() == pytest.approx(volume)
    np.testing.assert_allclose(compute_outflows(grid, lambda x: x), divergence * grid.volumes)
    first, second = grid.centres[grid.connections.cells.T]
    lengths = np.linalg.norm(second - first, axis=1)
    np.testing.assert_allclose(grid.connections.distances.sum(axis=1), lengths)


def test_full_circle_is_periodic():
    grid = rd.fvm.build_grid(r=[1, 3], theta=np.linspace(0, 2 * np.pi, 5), z=5)
    assert list(grid.boundaries) == ["r_min", "r_max"]
    assert grid.connections.cells.tolist() == [[0, 1], [1, 2], [2, 3], [3, 0]]
    np.testing.assert_allclose(grid.connections.areas, 10)
    np.testing.assert_allclose(grid.connections.distances, np.pi / 2)


def test_points_are_located_and_interpolated():
    grid = rd.fvm.build_grid(x=[0, 1, 3, 7], z=[-4, -1, 0])
    assert grid.find_cells([(0, -4), (1, -2), (7, 0)]).tolist() == [0, 2, 5]
    x, z = grid.centres.T
    interpolated = grid.build_interpolation([(2.5, -1), (0.1, -4)]) @ (x * z + x)
    np.testing.assert_allclose(interpolated, [0, 0.5 * -2.5 + 0.5], atol=1e-14)
    with pytest.raises(rd.InputError, match=r"z of points.* is 2, but the grid spans -4 to 0"):
        grid.find_cells([1, 2])


def test_function_selects_a_boundary():
    grid = rd.fvm.build_grid(
        x=[0, 1, 2], y=[0, 1, 2], boundaries={"inlet": lambda x: (x[0] == 0) & (x[1] > 1)}
    )
    assert grid.boundaries["inlet"].cells.tolist() == [[1, 1]]


def test_list_of_cells_has_normals_and_nearest_cells():
    outlet = {"cells": [2], "areas": 2, "distances": 1, "centres": {"z": [-5]}}
    grid = rd.fvm.build_grid(**CHAIN, centres={"z": [0, -1, -4]}, boundaries={"outlet": outlet})
    assert grid.connections.distances.tolist() == [[0.5, 0.5], [1.5, 1.5]]
    assert grid.connections.normals.tolist() == [[-1], [-1]]
    assert grid.boundaries["outlet"].normals.tolist() == [[-1]]
    assert grid.find_cells([-3, 0.2]).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": 3}, "edges along an axis"),
        ({"x": [0, 2, 1]}, r"x\[2\].*must increase"),
        ({"x": [0, 1], "r": [0, 1]}, "The axes are"),
        ({"r": [-1, 1]}, "radius cannot be negative"),
        ({"r": [0, 1], "theta": [0, 360]}, "radians"),
        (dict.fromkeys("xyz", np.arange(1e5)), "The grid"),
        ({"x": [0, 1], "boundaries": {"top": lambda x: x[0] > 9}}, "True for at least one"),
        (CHAIN | {"x": [0, 1]}, "not both"),
        (CHAIN | {"connections": [(0, 1), (1, 3)]}, "from 0 to 2"),
        (CHAIN | {"connections": [(0, 1), (1, 1)]}, "connect to itself"),
        (CHAIN | {"areas": [1, 2, 3]}, "there are 2 faces"),
        (CHAIN | {"volumes": [1, 0, 1]}, "must be positive"),
        (CHAIN | {"boundaries": {"outlet": {"cells": [2]}}}, "'cells', 'areas', 'distances'"),
    ],
)
def test_invalid_grid_is_refused(arguments, message):
    with pytest.raises(rd.InputError, match=message):
        rd.fvm.build_grid(**arguments)
