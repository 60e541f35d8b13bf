"""Uniform refinement of a mesh, and the transfer of bases, fields and functionals to it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.errors import InputError
from retrodict.fem.integrals import build_parameter_space
from retrodict.fem.probes import build_probe_matrix
from retrodict.fem.space import QUADRATIC_ELEMENTS
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.models.pde.term import as_operator
from retrodict.numerics.arrays import Ints
from retrodict.numerics.linear import Operator

# By dimension: the refined size up to which set-up and one solve take a few seconds.
MAX_REFINED_UNKNOWNS = {1: 500_000, 2: 150_000, 3: 20_000}
TOLERANCE = 1e-9  # of a shape function's value


def get_lagrange_order(mesh: Any, element: Any) -> int | None:
    """Return 1 or 2 for a scalar Lagrange `element` on a mesh of straight cells, or else None."""
    if mesh.elem not in QUADRATIC_ELEMENTS:
        return None
    return {mesh.elem: 1, QUADRATIC_ELEMENTS[mesh.elem]: 2}.get(type(element))


def split_components(basis: Any) -> list[tuple[Any, Ints]]:
    """Return the scalar bases of `basis`, each with its indices among the degrees of freedom."""
    if not isinstance(basis.elem, skfem.ElementComposite | skfem.ElementVector):
        return [(basis, np.arange(basis.N))]
    return [
        (scalar_basis, rows[scalar_rows])
        for field_basis, rows in zip(basis.split_bases(), basis.split_indices(), strict=True)
        for scalar_basis, scalar_rows in split_components(field_basis)
    ]


def build_interpolation(source: Any, target: Any, parent_cells: Ints) -> Operator:
    """Return the matrix from the unknowns of the scalar basis `source` to those of `target`.

    `parent_cells` has, for each cell of `target`, the cell of `source` that contains it.
    """
    _, first = np.unique(target.element_dofs, return_index=True)
    cells = parent_cells[first % target.element_dofs.shape[1]]
    local_points = source.mapping.invF(target.doflocs[:, :, None], tind=cells)[..., 0]
    values = np.array([source.elem.lbasis(local_points, j)[0] for j in range(source.Nbfun)])
    rows, columns = np.broadcast_arrays(np.arange(target.N), source.element_dofs[:, cells])
    nonzero = np.abs(values) > TOLERANCE
    entries = values[nonzero], (rows[nonzero], columns[nonzero])
    return sp.csr_array(entries, shape=(target.N, source.N))


def build_incidence(entities: Ints, column_count: int) -> Operator:
    """Return a matrix with a row for each column of `entities`, and a 1 at each index in it."""
    rows = np.broadcast_to(np.arange(entities.shape[1]), entities.shape)
    entries = np.ones(entities.size), (rows.ravel(), entities.ravel())
    return sp.csr_array(entries, shape=(entities.shape[1], column_count))


class Subdivision:
    """The mesh of `basis` with every edge bisected, and the same elements on it.

    Raises `RefinementUnavailable` for other elements than Lagrange's of order 1 or 2, and if the
    refined basis would exceed `MAX_REFINED_UNKNOWNS`.
    """

    def __init__(self, basis: Any) -> None:
        mesh, dimension = basis.mesh, basis.mesh.dim()
        if not isinstance(basis, skfem.CellBasis) or basis.tind is not None:
            raise RefinementUnavailable("the basis covers only part of its mesh")
        if (size := basis.N * 2**dimension) > MAX_REFINED_UNKNOWNS[dimension]:
            raise RefinementUnavailable(f"a finer mesh would have about {size:,} unknowns")
        self._components = split_components(basis)
        orders = [get_lagrange_order(mesh, scalar.elem) for scalar, _ in self._components]
        if None in orders:
            raise RefinementUnavailable("its elements are not linear or quadratic Lagrange ones")
        self.convergence_order = 1 + min(filter(None, orders))
        self.basis, self.mesh = basis, mesh
        self.fine_mesh = replace(mesh, _boundaries=None, _subdomains=None).refined()

    @cached_property
    def fine_basis(self) -> Any:
        return skfem.Basis(self.fine_mesh, self.basis.elem, quadrature=self.basis.quadrature)

    @cached_property
    def vertex_prolongation(self) -> Operator:
        """The matrix from values at the vertices to values at the refined vertices."""
        mesh, dimension = self.mesh, self.mesh.dim()
        # scikit-fem appends the midpoints of these entities to the vertices, in this order.
        entities = [*([mesh.edges] if dimension == 3 else []), *[mesh.facets] * (dimension > 1)]
        is_simplex = dimension > 1 and len(mesh.t) == dimension + 1
        entities = entities[:1] if is_simplex else [*entities, mesh.t]
        count = mesh.p.shape[1]
        midpoints = [build_incidence(vertices, count) / len(vertices) for vertices in entities]
        return sp.csr_array(sp.vstack([sp.eye_array(count), *midpoints]))

    def _find_parents(self, fine_entities: Ints, entities: Ints) -> Ints:
        """Return for each fine cell or facet the one of `entities` that contains it, or -1."""
        fine_count, count = self.vertex_prolongation.shape
        support = (build_incidence(fine_entities, fine_count) @ self.vertex_prolongation).sign()
        overlap = (support @ build_incidence(entities, count).T).tocoo()
        is_parent = overlap.data == support.sum(axis=1)[overlap.row]
        parents = np.full(fine_entities.shape[1], -1)
        parents[overlap.row[is_parent]] = overlap.col[is_parent]
        return parents

    @cached_property
    def parent_cells(self) -> Ints:
        """For each refined cell, the index of the original cell that contains it."""
        return self._find_parents(self.fine_mesh.t, self.mesh.t)

    @cached_property
    def _parent_facets(self) -> Ints:
        return self._find_parents(self.fine_mesh.facets, self.mesh.facets)

    def refine_cells(self, cells: Ints) -> Ints:
        """Return the indices of the refined cells within `cells`."""
        return np.flatnonzero(np.isin(self.parent_cells, cells))

    def refine_facets(self, facets: Ints) -> Ints:
        """Return the indices of the refined facets within `facets`."""
        return np.flatnonzero(np.isin(self._parent_facets, facets))

    @cached_property
    def _fine_components(self) -> list[tuple[Any, Ints]]:
        return split_components(self.fine_basis)

    @cached_property
    def prolongation(self) -> Operator:
        """The matrix from the unknowns of `basis` to those of `fine_basis`."""
        matrix = sp.csr_array((self.fine_basis.N, self.basis.N))
        pairs = zip(self._components, self._fine_components, strict=True)
        for (scalar, rows), (fine_scalar, fine_rows) in pairs:
            block = build_interpolation(scalar, fine_scalar, self.parent_cells).tocoo()
            entries = block.data, (fine_rows[block.row], rows[block.col])
            matrix += sp.csr_array(entries, shape=matrix.shape)
        return matrix

    @cached_property
    def injection(self) -> Ints:
        """For each degree of freedom, the index of the refined one at the same location."""
        entries = self.prolongation.tocoo()
        coincident = np.abs(entries.data - 1) < TOLERANCE
        indices = np.empty(self.basis.N, np.intp)
        indices[entries.col[coincident]] = entries.row[coincident]
        return indices

    def refine_dofs(self, dofs: Ints) -> Ints:
        """Return the refined degrees of freedom at `dofs`, and on the facets that they cover."""
        mesh, fine_dofs = self.mesh, [self.injection[dofs]]
        on_boundary = np.isin(mesh.facets, mesh.boundary_nodes()).all(axis=0)
        is_chord = on_boundary & (mesh.f2t[1] >= 0)  # joins two boundaries through the interior
        pairs = zip(self._components, self._fine_components, strict=True)
        for (scalar, rows), (fine_scalar, fine_rows) in pairs:
            is_listed = np.isin(rows[scalar.nodal_dofs[0]], dofs)
            facets = np.flatnonzero(is_listed[mesh.facets].all(axis=0) & ~is_chord)
            if facets.size:
                fine_dofs.append(fine_rows[fine_scalar.get_dofs(self.refine_facets(facets)).all()])
        return np.unique(np.concatenate(fine_dofs))

    def refine_field(self, name: str, location: Any) -> Any:
        """Return the `fields` entry that gives the same function of the same parameter values."""
        if (parameter_space := build_parameter_space(name, location, self.mesh)) is None:
            return self.vertex_prolongation @ as_operator(location, name, (None, None))
        if parameter_space.zones is not None:
            return parameter_space.zones[self.parent_cells]
        if get_lagrange_order(self.mesh, parameter_space.element) == 1:
            return self.vertex_prolongation
        if parameter_space.element.maxdeg == 0:
            return self.parent_cells
        raise RefinementUnavailable(f"the field {name!r} is neither linear nor constant in a cell")

    def refine_outputs(self, outputs: Operator) -> Operator:
        """Return the matrix `outputs` for the refined unknowns.

        A row that is a point value is evaluated at the same point. Any other row reads the refined
        solution at the original nodes, which omits the error of interpolation between those.
        """
        fine_size, row_count = self.fine_basis.N, outputs.shape[0]
        refined = outputs @ build_incidence(self.injection[None], fine_size)
        pairs = zip(self._components, self._fine_components, strict=True)
        for (scalar, rows), (fine_scalar, fine_rows) in pairs:
            block, entry_counts = sp.csr_array(outputs[:, rows]), np.diff(outputs.indptr)
            sums = block.sum(axis=1)
            is_local = (entry_counts <= scalar.Nbfun) & (entry_counts == np.diff(block.indptr))
            candidates = np.flatnonzero(is_local & (np.abs(sums) > 1e-3 * abs(block).sum(axis=1)))
            if not candidates.size:
                continue
            weights = sp.diags_array(1 / sums[candidates]) @ block[candidates]
            points = weights @ scalar.doflocs.T
            try:
                is_point = abs(build_probe_matrix(scalar, points) - weights).sum(axis=1) < 1e-6
                values = build_probe_matrix(fine_scalar, points) @ build_incidence(
                    fine_rows[None], fine_size
                )
            except InputError:  # a weighted mean of nodes can lie outside the mesh
                continue
            scatter = build_incidence(candidates[None], row_count).T @ sp.diags_array(
                1.0 * is_point
            )
            refined += scatter @ (sp.diags_array(sums[candidates]) @ values - refined[candidates])
        return sp.csr_array(refined)
