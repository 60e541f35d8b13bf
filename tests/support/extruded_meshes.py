"""Small plans for the tests of extruded meshes."""

import numpy as np
import skfem

import retrodict as rd

WALLS = {"west": (0, 0), "east": (0, 1), "south": (1, 0), "north": (1, 1)}


def build_square_plan(shape, cell_count, length=1.0, distortion=0.0):
    """Return a square of "triangles" or "quadrilaterals", with the boundaries `WALLS`."""
    axis = np.linspace(0, 1, cell_count + 1)
    mesh_type = {"triangles": skfem.MeshTri, "quadrilaterals": skfem.MeshQuad}[shape]
    grid = mesh_type.init_tensor(axis, axis)
    points = grid.p + distortion * np.sin(np.pi * grid.p).prod(axis=0) * np.c_[[1, -0.6]]
    boundaries = {
        name: lambda x, index=index, end=end: np.isclose(x[index], end * length)
        for name, (index, end) in WALLS.items()
    }
    return rd.fem.mesh(mesh_type(length * points, grid.t), boundaries=boundaries)
