"""What multigrid knows of a state's nodes: given by a mesh, or inferred from a matrix."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.line_multigrid import Level, Lowering, build_indicator
from retrodict.numerics.linear import Operator
from retrodict.numerics.lines import find_lines

# A component's constant is a null vector if most row sums are below this fraction of the diagonal.
MAX_ROW_SUM = 1e-6


class Slip(NamedTuple):
    """Equations that set a vector's normal component, and are mixed with its tangential ones."""

    reflection: Operator  # symmetric and orthogonal; it turns each normal onto an axis
    normal_unknowns: Ints  # the unknowns of those axes

    def separate_equations(self, matrix: Operator) -> Operator:
        """Return `matrix` in reflected coordinates, with an identity row for each normal."""
        is_normal = np.zeros(matrix.shape[0])
        is_normal[self.normal_unknowns] = 1
        tangents = sp.diags_array(1 - is_normal) @ self.reflection
        return sp.csr_array(tangents @ matrix @ self.reflection + sp.diags_array(is_normal))


class NodalStructure(NamedTuple):
    """The nodes of a state. Each array has a row for each unknown."""

    lines: Ints  # the chain of close nodes, such as a column of thin cells, that it belongs to
    positions: Ints  # of its node along that line
    components: Ints  # the index of its scalar component, among those of all fields
    rigid_motions: Floats | None = None  # (unknowns, count), including the translations
    lowering: Lowering | None = None
    slip: Slip | None = None

    def describe_level(
        self, matrix: Operator, unknowns: Ints, dependent: Ints
    ) -> tuple[Level, Lowering | None]:
        """Return the description of `unknowns` for multigrid, and any prolongation onto them.

        The rows of `matrix` at `dependent` give those unknowns in terms of the others.
        """
        translations = build_indicator(self.components).toarray()
        modes, lowering = translations, self.lowering
        if self.rigid_motions is not None:
            modes = translations * ~self.rigid_motions.any(axis=1, keepdims=True)
            modes = np.hstack([self.rigid_motions, modes])
        if self.slip is not None:
            reflection = self.slip.reflection
            translations, modes = reflection @ translations, reflection @ modes
            if lowering is not None:
                prolongation, vertices = lowering
                coarse_reflection = reflection[vertices][:, vertices]
                lowering = Lowering(reflection @ prolongation @ coarse_reflection, vertices)
        translations, modes = (
            a[unknowns][:, a[unknowns].any(axis=0)] for a in (translations, modes)
        )
        level = Level(self.lines[unknowns], self.positions[unknowns], translations, modes)
        return level, lowering and _restrict_lowering(lowering, matrix, unknowns, dependent)


def _restrict_lowering(
    lowering: Lowering, matrix: Operator, unknowns: Ints, dependent: Ints
) -> Lowering | None:
    """Return `lowering` between the vertex values among `unknowns` and all of those, if fewer."""
    prolongation, vertices = sp.csr_array(lowering.prolongation)[unknowns], lowering.vertex_unknowns
    kept, constrained = (np.flatnonzero(np.isin(vertices, rows)) for rows in (unknowns, dependent))
    if len(kept) == len(unknowns):
        return None
    # A vertex value that follows from others by a constraint is interpolated too.
    constraints = matrix[vertices[constrained]][:, vertices[kept]]
    coefficients = sp.diags_array(-1 / matrix.diagonal()[vertices[constrained]]) @ constraints
    prolongation = prolongation[:, kept] + prolongation[:, constrained] @ coefficients
    return Lowering(sp.csr_array(prolongation), np.searchsorted(unknowns, vertices[kept]))


def infer_nodal_structure(matrix: Operator, fields: list[Ints]) -> NodalStructure:
    """Return the components and lines of `fields`, from the entries of the CSR `matrix`."""
    size = matrix.shape[0]
    lines, positions, components = np.zeros((3, size), int)
    for rows in fields:
        block = matrix[rows][:, rows]
        field_components, nodes = _infer_components(block)
        couplings = sp.coo_array(block)
        mask = field_components[couplings.row] == field_components[couplings.col]
        coordinates = nodes[couplings.row[mask]], nodes[couplings.col[mask]]
        strength = sp.csr_array((-couplings.data[mask], coordinates), (nodes.max() + 1,) * 2)
        node_lines, node_positions = find_lines(strength)
        lines[rows], positions[rows] = lines.max() + 1 + node_lines[nodes], node_positions[nodes]
        components[rows] = components.max() + 1 + field_components
    return NodalStructure(lines, positions, components)


def _infer_components(block: Operator) -> tuple[Ints, Ints]:
    """Return the component and the node of each unknown of one field's `block`.

    The field is a vector, stored by nodes or by components, if the constant of each component is a
    null vector away from the boundary. Otherwise it is a scalar.
    """
    indices, limits = np.arange(size := block.shape[0]), MAX_ROW_SUM * np.abs(block.diagonal())
    coupled_mask = np.diff(block.indptr) > 1
    for count in (count for count in (3, 2) if size % count == 0):
        for components, nodes in [
            np.divmod(indices, count)[::-1],
            np.divmod(indices, size // count),
        ]:
            null_mask = np.abs(block @ build_indicator(components).toarray()).max(axis=1) <= limits
            if null_mask[coupled_mask].sum() > coupled_mask.sum() / 2 and _couples_nodes(
                block, nodes
            ):
                return components, nodes
    return 0 * indices, indices


def _couples_nodes(block: Operator, nodes: Ints) -> bool:
    """Return whether the unknowns of each of `nodes` have much the same neighbouring nodes.

    The halves of a scalar field also have zero row sums, but fail this test.
    """
    indicator = build_indicator(nodes)
    neighbours = abs(block) @ indicator
    return bool((indicator.T @ neighbours).nnz <= 0.75 * neighbours.nnz)
