"""A scalar component of a field on any continuous element, as the oscillation test reads it."""

from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.assembly import Dofs

from retrodict.fem.quadrature import build_quadrature_operators
from retrodict.fem.space import FunctionSpace
from retrodict.fem.subdivision import build_incidence
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.linear import Operator

MAX_ORDER = 10
TOLERANCE = 1e-6  # of a fitted polynomial, whose values are at most about 1
STRAIGHT_MESHES = {
    skfem.MeshTri2: skfem.MeshTri1,
    skfem.MeshQuad2: skfem.MeshQuad1,
    skfem.MeshTet2: skfem.MeshTet1,
    skfem.MeshHex2: skfem.MeshHex1,
}


def is_supported(mesh: Any, element: Any) -> bool:
    """Return whether `element` is scalar and shares unknowns between the cells of `mesh`.

    A discontinuous element is stabilised by its fluxes, which vanish on continuous functions.
    """
    is_scalar = isinstance(element, skfem.ElementH1 | skfem.ElementGlobal)
    is_periodic = not mesh.elem.nodal_dofs
    return is_scalar and not is_periodic and bool(element.nodal_dofs or element.facet_dofs)


class CarriedField(DropsCaches):
    """One component of the field `name`, with the state's indices `rows`, on a scalar `element`."""

    def __init__(self, name: str, mesh: Any, element: Any, rows: Ints) -> None:
        self.name, self.rows = name, rows
        self._exact_mesh, self._element = mesh, copy(element)  # some elements cache their points

    @cached_property
    def mesh(self) -> Any:
        """The mesh with straight cells."""
        mesh = self._exact_mesh
        if (straight := STRAIGHT_MESHES.get(type(mesh))) is None:
            return mesh
        return straight(mesh.p[:, : mesh.nvertices], mesh.t, sort_t=False)

    def _build_basis(self, points: Floats, cells: Ints | None = None) -> Any:
        """Return the basis on `cells` whose quadrature points are the reference `points`."""
        quadrature = points, np.ones(points.shape[1])
        return skfem.Basis(self._exact_mesh, self._element, elements=cells, quadrature=quadrature)

    @cached_property
    def _samples(self) -> tuple[Floats, Floats]:
        """Points of the reference cell, and the shape functions there, (cells, points, functions).

        One cell stands for all if the element is mapped from the reference cell.
        """
        corners, count = self.mesh.refdom.p, 3 * len(self._cell_dofs) + MAX_ORDER
        points = corners @ np.random.default_rng(0).dirichlet([0.3] * corners.shape[1], count).T
        is_mapped = not isinstance(self._element, skfem.ElementGlobal)
        basis = self._build_basis(points, np.array([0]) if is_mapped else None)
        return points, np.stack([np.asarray(functions[0]) for functions in basis.basis], axis=-1)

    @cached_property
    def _cell_dofs(self) -> Ints:
        return Dofs(self._exact_mesh, self._element).element_dofs

    @cached_property
    def order(self) -> int:
        """The degree up to which the element holds every polynomial."""
        points, values = self._samples
        coordinate = np.sqrt([2, 3, 5][: len(points)]) @ points
        coordinate = 2 * (coordinate - coordinate.min()) / np.ptp(coordinate) - 1
        polynomials = np.polynomial.chebyshev.chebvander(coordinate, MAX_ORDER)
        span = np.linalg.qr(values[0])[0]
        errors = np.abs(polynomials - span @ (span.T @ polynomials)).max(axis=0)
        return max(1, int(np.cumprod(errors < TOLERANCE).sum()) - 1)

    @cached_property
    def embedding(self) -> Operator:
        """From values at the vertices to the unknowns. It is exact for a linear function.

        Each cell fits the linear elements' shape functions. Where cells disagree, as about a
        derivative that they share, the mean is taken.
        """
        (points, values), cells, dofs = self._samples, self.mesh.t, self._cell_dofs
        linear_values = np.array(
            [self.mesh.elem().lbasis(points, j)[0] for j in range(len(cells))]
        ).T
        scales = np.linalg.norm(values, axis=1, keepdims=True)
        scaled = np.linalg.pinv(values / scales) @ linear_values
        local = np.where(np.abs(scaled) > TOLERANCE, scaled, 0) / scales.transpose(0, 2, 1)
        weights = local / np.bincount(dofs.ravel())[dofs.T][:, :, None]
        rows, columns = np.broadcast_arrays(dofs.T[:, :, None], cells.T[:, None, :])
        is_used = weights != 0
        entries = weights[is_used], (rows[is_used], columns[is_used])
        return sp.csr_array(entries, shape=(len(self.rows), self.mesh.p.shape[1]))

    def find_supports(self) -> Operator:
        """Return a matrix, (cells, vertices), that is positive on each embedded shape function."""
        return build_incidence(self._cell_dofs, len(self.rows)) @ abs(self.embedding)

    @cached_property
    def constant(self) -> Floats:
        """The unknowns of the function that is 1 everywhere."""
        return self.embedding.sum(axis=1)

    @cached_property
    def value_rows(self) -> Ints:
        """The state's indices of values, as opposed to derivatives or the weights of bubbles."""
        return self.rows[self.constant > 0.5]

    @cached_property
    def _node_space(self) -> FunctionSpace:
        return FunctionSpace(self.mesh, min(self.order, 2), [self.name])

    @cached_property
    def _gradients(self) -> list[Operator]:
        """From the unknowns to each component of the gradient, at each cell's nodes."""
        nodes, node_mean = self._node_space.nodal_averaging
        basis = self._build_basis(nodes.X)
        if self._element.nodal_dofs <= 1:
            return build_quadrature_operators(basis, lambda v, _: v.grad)[0]
        # Cells that share a derivative have no kink, but the quadratic interpolant does.
        interpolation = node_mean @ build_quadrature_operators(basis, lambda v, _: v)[0][0]
        return [
            gradient @ interpolation
            for gradient in build_quadrature_operators(nodes, lambda v, _: v.grad)[0]
        ]

    def compute_kinks(self, u: Floats) -> Floats:
        """Return the gradient minus its mean around each node, shape (dimension, cells, nodes)."""
        dofs, node_mean = (
            self._node_space.scalar_basis.element_dofs.T,
            self._node_space.nodal_averaging[1],
        )
        gradients = [operator @ u[self.rows] for operator in self._gradients]
        kinks = np.array([g.reshape(dofs.shape) - (node_mean @ g)[dofs] for g in gradients])
        # On linear elements the mean cancels a smooth bend, and leaves a zigzag.
        return kinks.mean(axis=2, keepdims=True) if self.order == 1 else kinks
