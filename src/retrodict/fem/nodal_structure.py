"""The lines, rigid motions and linear subspace of a scikit-fem basis, for multigrid."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.sparse.csgraph import connected_components
from skfem.quadrature import get_quadrature

from retrodict.fem.flux_checks import build_rigid_motions
from retrodict.fem.lowering import LINEAR_ELEMENTS
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.line_multigrid import Lowering
from retrodict.numerics.linear import Operator
from retrodict.numerics.lines import find_lines
from retrodict.numerics.nodal_structure import NodalStructure, Slip

QUADRATIC_LINE_NEIGHBOURS = 4  # of a vertex, on its own line
SAMPLED_CELLS, MIN_ASPECT_RATIO, MIN_THIN_FRACTION = 100, 5.0, 0.25


def prepare_nodal_structure(
    basis: Any, size: int, normal_projector: Operator
) -> Callable[[], NodalStructure] | None:
    """Return `build_nodal_structure` for `basis` as a picklable function without arguments.

    Return None for linear elements on cells that are not thin, which plain aggregation suits.
    """
    mesh = basis.mesh
    is_linear = basis.Nbfun == len(basis.nodal_dofs) * mesh.refdom.nnodes
    if is_linear and not normal_projector.nnz and not _has_thin_cells(mesh):
        return None
    bare_mesh = replace(mesh, _boundaries=None, _subdomains=None)  # without its cached arrays
    return partial(build_nodal_structure, bare_mesh, basis.elem, size, normal_projector)


def _has_thin_cells(mesh: Any) -> bool:
    """Return whether many of a sample of the cells of `mesh` are thin along one direction."""
    cell_nodes = mesh.dofs.element_dofs[:, :: 1 + mesh.nelements // SAMPLED_CELLS]
    points = mesh.doflocs[:, cell_nodes].transpose(2, 0, 1)
    extents = np.linalg.svd(points - points.mean(axis=2, keepdims=True), compute_uv=False)
    if extents.shape[1] == 1:
        return False
    return bool(np.mean(extents[:, -2] > MIN_ASPECT_RATIO * extents[:, -1]) > MIN_THIN_FRACTION)


def build_nodal_structure(
    mesh: Any, element: Any, size: int, normal_projector: Operator
) -> NodalStructure:
    """Return the structure of a state of `size`, which begins with the unknowns of `element`.

    `normal_projector` projects onto the normal at each sliding node.
    """
    lines, positions, components = np.arange(size), np.zeros(size, int), np.zeros(size, int)
    spaces: dict[type, _ScalarSpace] = {}
    motions, prolongations, vertices = [], [], []
    for scalar_element, unknowns in _iter_fields(mesh, element):
        if type(scalar_element) not in spaces:
            spaces[type(scalar_element)] = _ScalarSpace(mesh, scalar_element)
        space = spaces[type(scalar_element)]
        lines[unknowns] = space.lines + size * (1 + list(spaces).index(type(scalar_element)))
        positions[unknowns] = space.positions
        components[unknowns] = components.max() + 1 + np.arange(len(unknowns))[:, None]
        for motion in space.build_motions(len(unknowns)):
            motions.append(np.zeros(size))
            motions[-1][unknowns] = motion
        for rows in unknowns:
            embedding = sp.eye_array(size, format="csc")[:, rows]
            prolongations.append(embedding @ space.lowering.prolongation)
            vertices.append(rows[space.lowering.vertex_unknowns])
    order = np.argsort(vertex_unknowns := np.concatenate(vertices))
    lowering = Lowering(sp.hstack(prolongations, "csr")[:, order], vertex_unknowns[order])
    is_linear = len(order) == np.count_nonzero(components)
    slip = _build_slip(normal_projector, size) if normal_projector.nnz else None
    return NodalStructure(
        lines, positions, components, np.array(motions).T, None if is_linear else lowering, slip
    )


def _build_light_basis(mesh: Any, element: Any) -> Any:
    """Return a basis on the first cell alone, which has the numbering of the whole mesh."""
    return skfem.Basis(mesh, element, elements=np.array([0]), intorder=1)


def _iter_fields(mesh: Any, element: Any) -> Iterator[tuple[Any, Ints]]:
    """Yield each field's scalar element, and its unknowns in the shape (components, nodes)."""
    basis = _build_light_basis(mesh, element)
    if isinstance(element, skfem.ElementComposite):
        for part, rows in zip(element.elems, basis.split_indices(), strict=True):
            yield from ((scalar, rows[indices]) for scalar, indices in _iter_fields(mesh, part))
    elif isinstance(element, skfem.ElementVector):
        yield element.elem, np.arange(basis.N).reshape(-1, element.dim).T
    else:
        yield element, np.arange(basis.N)[None]


class _ScalarSpace:
    """The nodes of `element` on `mesh`. Only continuous Lagrange elements have lines."""

    def __init__(self, mesh: Any, element: Any) -> None:
        basis = _build_light_basis(mesh, element)
        self._dofs, self._size = basis.dofs.element_dofs, basis.N
        self.lines, self.positions = np.arange(basis.N), np.zeros(basis.N, int)
        self.lowering = Lowering(sp.eye_array(basis.N, format="csr"), np.arange(basis.N))
        self._points: Floats | None = None
        if not (isinstance(element, skfem.ElementH1) and element.nodal_dofs == 1):
            return
        centre = mesh.refdom.p.mean(axis=1)  # for a bubble function, which has no node
        nodes = np.where(np.isnan(element.doflocs), centre, element.doflocs)
        cell_points = basis.mapping.F(nodes.T)
        self._points = np.empty((len(cell_points), basis.N))
        self._points[:, self._dofs.T] = cell_points
        self.lines, self.positions = find_lines(
            self._compute_closeness(cell_points), QUADRATIC_LINE_NEIGHBOURS
        )
        for linear in LINEAR_ELEMENTS.values():
            if linear.refdom is mesh.refdom and len(self._dofs) > mesh.refdom.nnodes:
                self.lowering = self._build_lowering(element, linear())

    def _compute_closeness(self, cell_points: Floats) -> Operator:
        """Return the inverse square distances between nodes, measured within each cell."""
        squares = np.sum([(x[:, :, None] - x[:, None, :]) ** 2 for x in cell_points], axis=0)
        rows, columns = np.broadcast_arrays(self._dofs.T[:, :, None], self._dofs.T[:, None, :])
        mask = squares > 0
        coordinates, shape = (rows[mask], columns[mask]), (self._size, self._size)
        closeness = sp.csr_array((1 / squares[mask], coordinates), shape)
        closeness.data /= sp.csr_array((np.ones(mask.sum()), coordinates), shape).data
        return closeness

    def _build_lowering(self, element: Any, linear: Any) -> Lowering:
        """Return the prolongation from the `linear` element, whose functions `element` spans."""
        points = get_quadrature(element.refdom, min(2 * element.maxdeg, 8))[0]
        vertex_count = element.refdom.nnodes
        fine, coarse = (
            np.array([e.lbasis(points, i)[0] for i in range(count)]).T
            for e, count in [(element, len(self._dofs)), (linear, vertex_count)]
        )
        coefficients = np.linalg.lstsq(fine, coarse)[0].round(12)
        vertices, cell_vertices = np.unique(self._dofs[:vertex_count], return_inverse=True)
        dofs, first = np.unique(self._dofs, return_index=True)
        node, cell = np.unravel_index(first, self._dofs.shape)
        rows, columns = np.broadcast_arrays(dofs, cell_vertices.reshape(vertex_count, -1)[:, cell])
        entries = coefficients[node].T.ravel(), (rows.ravel(), columns.ravel())
        prolongation = sp.csr_array(entries, shape=(self._size, len(vertices)))
        prolongation.eliminate_zeros()
        return Lowering(prolongation, vertices)

    def build_motions(self, component_count: int) -> Floats:
        """Return a field's constants and any rotations, shape (motions, components, nodes)."""
        if self._points is None or not 1 < component_count <= len(self._points):
            return np.repeat(np.eye(component_count)[:, :, None], self._size, axis=2)
        return build_rigid_motions(self._points[:component_count])


def _build_slip(normal_projector: Operator, size: int) -> Slip:
    """Return the Householder reflections that turn each normal onto its nearest axis."""
    projector = sp.csr_array(normal_projector, copy=True)
    projector.resize((size, size))
    projector.eliminate_zeros()
    nodes, squares = connected_components(projector, False)[1], projector.diagonal()
    order = np.argsort(-squares, kind="stable")[: np.count_nonzero(squares)]
    axes = order[np.unique(nodes[order], return_index=True)[1]]
    cosines = np.sqrt(squares[axes])
    vectors = sp.diags_array(1 / cosines) @ projector[axes] + sp.eye_array(size, format="csr")[axes]
    reflection = sp.eye_array(size) - vectors.T @ sp.diags_array(1 / (1 + cosines)) @ vectors
    return Slip(sp.csr_array(reflection), axes)
