"""Detection of degenerate, non-convex and inverted cells."""

from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints

MIN_RELATIVE_VOLUME = 1e-12  # of a cell, relative to the cube of its diameter


def format_centroid(corners: Floats) -> str:
    """Return the mean of the columns of `corners`, formatted for an error message."""
    return "(" + ", ".join(f"{c:.8g}" for c in corners.mean(axis=1)) + ")"


def validate_cells(mesh: Any) -> None:
    """Raise `InputError` if a cell of `mesh` is degenerate, non-convex or inverted.

    Either orientation is valid, so an inverted cell is detected by its overlap with a neighbour.
    """
    element, dimension, corners = mesh.elem(), mesh.dim(), mesh.p[:, mesh.t]
    relative_corners = corners - corners[:, :1]
    reference_points = element.doflocs[: 1 if len(mesh.t) == dimension + 1 else None].T
    gradients = np.array([element.lbasis(reference_points, j)[1] for j in range(len(mesh.t))])
    volumes = _compute_determinants(
        np.einsum("ijc,jkq->ikqc", relative_corners, gradients, optimize=True)
    )
    min_volumes = MIN_RELATIVE_VOLUME * np.ptp(relative_corners, axis=1).max(axis=0) ** dimension

    def reject_cells(cells: Ints, defect: str) -> None:
        """Raise `InputError`, naming `defect`, unless the indices `cells` are empty."""
        if len(cells):
            raise InputError(
                f"Cell {cells[0]} of the mesh, at {format_centroid(corners[..., cells[0]])}, "
                f"{defect} ({len(np.unique(cells))} in all). Move its vertices, or mesh that part "
                "again."
            )

    reject_cells(
        np.flatnonzero((np.abs(volumes) <= min_volumes).any(axis=0)), "is degenerate: it is flat"
    )
    reject_cells(
        np.flatnonzero(np.ptp(np.sign(volumes), axis=0)), "is inverted: twisted or not convex"
    )
    facets = mesh.p[:, mesh.facets]
    edges = (facets[:, 1:dimension] - facets[:, :1])[..., mesh.t2f]
    inwards = corners.mean(axis=1)[:, None] - facets.mean(axis=1)[:, mesh.t2f]
    is_positive_side = _compute_determinants(np.concatenate([edges, inwards[:, None]], axis=1)) > 0
    side_indices = 2 * mesh.t2f + is_positive_side
    overlap_counts = (np.bincount(side_indices.ravel())[side_indices] > 1).sum(axis=0)
    order = np.argsort(-overlap_counts, kind="stable")
    reject_cells(order[overlap_counts[order] > 0], "is inverted, or overlaps a neighbour")


def _compute_determinants(matrices: Floats) -> Floats:
    """Return the determinants of `matrices`, of shape (n, n, ...) with n <= 3, by cofactors."""
    if len(matrices) == 1:
        return matrices[0, 0]
    if len(matrices) == 2:
        return matrices[0, 0] * matrices[1, 1] - matrices[0, 1] * matrices[1, 0]
    return (matrices[0] * np.cross(matrices[1], matrices[2], axis=0)).sum(axis=0)
