"""Linear elements nested in quadratic ones, for a cheap approximation of a model."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.numerics.linear import Operator

LINEAR_ELEMENTS = {
    skfem.ElementTriP2: skfem.ElementTriP1,
    skfem.ElementTetP2: skfem.ElementTetP1,
    skfem.ElementQuad2: skfem.ElementQuad1,
    skfem.ElementHex2: skfem.ElementHex1,
}


def build_linear_basis(basis: Any) -> tuple[Any, Operator] | None:
    """Return the linear basis on the same mesh, and the prolongation from it to `basis`.

    Return None unless `basis` is scalar and quadratic, and covers a mesh with straight sides.
    """
    mesh, covers_mesh = basis.mesh, isinstance(basis, skfem.CellBasis) and basis.tind is None
    if not covers_mesh or (type(basis.elem), mesh.elem) not in LINEAR_ELEMENTS.items():
        return None
    element, dimension = mesh.elem(), mesh.dim()
    if len(mesh.t) == dimension + 1:  # gradients are constant on a simplex, so one point suffices
        centre = np.full((dimension, 1), 1 / (dimension + 1)), basis.W.sum(keepdims=True)
        coarse = skfem.Basis(mesh, element, quadrature=centre)
    else:
        coarse = skfem.Basis(mesh, element, intorder=2)
    shape_values = np.array(
        [element.lbasis(basis.elem.doflocs.T, j)[0] for j in range(len(mesh.t))]
    )
    dofs, first = np.unique(basis.element_dofs, return_index=True)
    node, cell = np.unravel_index(first, basis.element_dofs.shape)
    rows, columns = np.broadcast_arrays(dofs, coarse.element_dofs[:, cell])
    entries = shape_values[:, node].ravel(), (rows.ravel(), columns.ravel())
    prolongation = sp.csr_array(entries, shape=(basis.N, coarse.N))
    prolongation.eliminate_zeros()
    return coarse, prolongation
