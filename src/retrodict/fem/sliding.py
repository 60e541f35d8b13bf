"""Boundaries that a flow may slide along, but not cross."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.helpers import dot

from retrodict.errors import InputError
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.linear import Operator


@dataclass(frozen=True)
class Sliding:
    """u · n = 0 on these `facets`, for the basis's first vector field. `Fixed` takes precedence."""

    facets: Any


def compute_nodal_normals(fluxes: Floats, squared: Floats) -> Floats:
    """Return unit normals from ∫ φ n and ∫ φ² n, each of shape (dimension, nodes).

    A node's normal is along ∫ φ n, so that no mass crosses the boundary (Engelman et al. 1982).
    """
    # No flux belongs to the corners of a quadratic triangle, so any normal conserves mass there.
    zero_flux_mask = np.linalg.norm(fluxes, axis=0) < 1e-8 * np.linalg.norm(squared, axis=0)
    normals = np.where(zero_flux_mask, squared, fluxes)
    return normals / np.linalg.norm(normals, axis=0)


def build_normal_projector(basis: Any, conditions: list[Sliding], is_fixed: Flags) -> Operator:
    """Return the projector onto the normal at each sliding node."""
    is_composite = isinstance(basis.elem, skfem.ElementComposite)
    field_bases = (
        zip(basis.split_bases(), basis.split_indices(), strict=True) if is_composite else []
    )
    vector_bases = [
        (field_basis, rows)
        for field_basis, rows in [*field_bases, (basis, np.arange(basis.N))]
        if isinstance(field_basis.elem, skfem.ElementVector)
        and field_basis.elem.dim == basis.mesh.dim()
    ]
    if not vector_bases:
        raise InputError("Sliding needs a basis with a vector field, a skfem.ElementVector.")
    (field_basis, rows), mesh = vector_bases[0], basis.mesh
    try:
        facets = np.unique(
            np.concatenate(
                [np.arange(mesh.nfacets)[mesh.normalize_facets(c.facets)] for c in conditions]
            )
        )
    except (ValueError, TypeError, IndexError, NotImplementedError) as error:
        raise InputError(f"Sliding's facets are not facets of the mesh: {error}") from None
    if not facets.size or not np.isin(facets, mesh.boundary_facets()).all():
        raise InputError("Sliding needs one facet or more, and all on the mesh's boundary.")
    boundary, nodes = field_basis.boundary(facets), np.array(field_basis.split_indices())
    normals, squared = (
        skfem.LinearForm(lambda v, w, p=p: dot(v**p, w.n)).assemble(boundary)[nodes] for p in (1, 2)
    )
    sliding_mask = np.isin(nodes[0], field_basis.get_dofs(facets).all())
    nodes = rows[nodes[:, sliding_mask]]
    normals = compute_nodal_normals(normals[:, sliding_mask], squared[:, sliding_mask])
    normals = np.where(is_fixed[nodes], 0, normals)
    lengths = np.linalg.norm(normals, axis=0)
    normals /= np.where(lengths > 1e-8, lengths, np.inf)
    node_indices = np.broadcast_to(np.arange(nodes.shape[1]), nodes.shape)
    columns = sp.csr_array(
        (normals.ravel(), (nodes.ravel(), node_indices.ravel())), shape=(basis.N, nodes.shape[1])
    )
    return columns @ columns.T
