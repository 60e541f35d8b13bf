"""Meshes of the unit box with named sides, and convergence rates on them."""

import numpy as np
import skfem

import retrodict as rd

MESH_TYPES = {1: skfem.MeshLine1, 2: skfem.MeshTri, 3: skfem.MeshTet}


def build_box(*cell_counts, mesh_type=None, **options):
    """Return the unit box with these cells along each axis. Its sides are "x0", "x1", "y0", ..."""
    axes = [np.linspace(0, 1, count + 1) for count in cell_counts]
    sides = {
        f"{name}{end}": lambda x, axis=axis, end=end: np.isclose(x[axis], end)
        for axis, name in enumerate("xyz"[: len(axes)])
        for end in (0, 1)
    }
    source = (mesh_type or MESH_TYPES[len(axes)]).init_tensor(*axes) if axes[1:] else axes[0]
    return rd.fem.mesh(source, boundaries=sides, **options)


def compute_rate(coarse_errors, fine_errors):
    """Return the order of convergence from errors at one cell or step size and at half of it."""
    return np.log2(np.linalg.norm(coarse_errors) / np.linalg.norm(fine_errors))
