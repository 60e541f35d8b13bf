"""The velocity and the diffusion of an arbitrary weak form, from the moments of its Jacobian.

On linear elements, the matrix A of v·∇u − div(D ∇u) in one cell of volume V satisfies
Σ Aᵢⱼ dᵢⱼ = v V and Σ Aᵢⱼ dᵢⱼ dᵢⱼᵀ = −2 D V, where dᵢⱼ is the vector from vertex i to vertex j.
D then includes any stabilisation, and a symmetric operator has no velocity. Other elements are
restricted to linear ones first.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.fem.carried import CarriedField, is_supported
from retrodict.fem.space import FunctionSpace
from retrodict.fem.subdivision import build_incidence
from retrodict.fem.transport import Transport, gather_inputs
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.linear import Operator

ROUND_OFF = 1e-9
CONSTANT_TOLERANCE = 1e-4  # shape functions that are defined by derivatives lose many digits


class Coupling(NamedTuple):
    """A derivative of a term that acts on one field as advection or as diffusion."""

    term_index: int
    component: int
    input_index: int
    test: Operator  # (field's unknowns, points)
    state: Operator  # (points, field's unknowns)
    tests_gradient: bool
    reads_gradient: bool


def detect_transport(
    basis: Any, fields: Mapping[str, Ints], linear: Operator, terms: Sequence[Term]
) -> Transport | None:
    """Return the oscillation test of the fields' components that have a first-order term."""
    if not (isinstance(basis, skfem.CellBasis) and basis.tind is None and sp.issparse(linear)):
        return None
    carried, estimators = {}, {}
    for label, field in _split_fields(basis, fields):
        block = sp.csr_array(linear[field.rows][:, field.rows])
        couplings = _find_couplings(terms, field)
        is_symmetric = abs(block - block.T).max() <= ROUND_OFF * abs(block).max()
        if not is_symmetric or any(c.tests_gradient != c.reads_gradient for c in couplings):
            carried[label], estimators[label] = field, MomentEstimator(field, block, couplings)
    return Transport(carried, estimators) if carried else None


def _split_fields(basis: Any, fields: Mapping[str, Ints]) -> Iterator[tuple[str, CarriedField]]:
    """Yield each scalar component that the test supports, with its label.

    A vector in a mixed basis is a velocity with a pressure, whose kinks at a corner are physical.
    """
    elements = basis.elem.elems if isinstance(basis.elem, skfem.ElementComposite) else [basis.elem]
    for (name, rows), element in zip(fields.items(), elements, strict=True):
        count = 1
        while isinstance(element, skfem.ElementVector):
            count, element = count * element.dim, element.elem
        if not is_supported(basis.mesh, element) or (count > 1 and len(fields) > 1):
            continue
        for index in range(count):
            label = name if count == 1 else f"{name}[{index}]"
            yield label, CarriedField(name, basis.mesh, element, rows[index::count])


def _is_derivative_operator(operator: Operator, constant: Floats) -> bool:
    """Return whether `operator` maps `constant`, the unknowns of the function 1, to zero."""
    return bool(np.abs(operator @ constant).max() <= CONSTANT_TOLERANCE * abs(operator).max())


def _find_couplings(terms: Sequence[Term], field: CarriedField) -> list[Coupling]:
    """Return the couplings of `field` to itself, without reactions and rates."""
    rows = field.rows
    couplings = []
    for term_index, term in enumerate(terms):
        if not term.is_sparse:
            continue
        tests = [e[rows] for e in term.test]
        states = [d[:, rows] for d in term.state[: len(term.state) - term.rate_count]]
        for (component, test), (input_index, state) in product(enumerate(tests), enumerate(states)):
            if test.nnz and state.nnz:
                kinds = (
                    _is_derivative_operator(test.T, field.constant),
                    _is_derivative_operator(state, field.constant),
                )
                if any(kinds):
                    couplings.append(
                        Coupling(term_index, component, input_index, test, state, *kinds)
                    )
    return couplings


class MomentEstimator(DropsCaches):
    """The coefficients of one field, whose Jacobian is `linear` plus the `couplings`."""

    advice = "Stabilise the form, as by SUPG, to keep longer cells."

    def __init__(self, field: CarriedField, linear: Operator, couplings: list[Coupling]) -> None:
        self._field, self._linear, self._couplings = field, linear, couplings
        self.is_constant = not couplings

    @cached_property
    def _cells(self) -> Operator:
        """The incidence of cells and vertices."""
        return build_incidence(self._field.mesh.t, self._field.mesh.p.shape[1])

    @cached_property
    def _pairs(self) -> tuple[Ints, Ints]:
        """The ordered pairs of distinct vertices whose embedded shape functions overlap."""
        supports = self._field.find_supports()
        first, second = sp.coo_array(supports.T @ supports).coords
        return first[first != second], second[first != second]

    @cached_property
    def _entries(self) -> tuple[Floats, list[Operator], Operator]:
        """The Jacobian on linear elements, at the `_pairs`.

        These are the entries of `linear`; for each coupling the matrix from its derivatives to its
        entries; and the matrix that divides an entry equally among the cells that share the pair,
        or else among the cells around its two vertices.
        """
        embedding, (rows, columns) = self._field.embedding, self._pairs
        constant = sp.csr_array(embedding.T @ self._linear @ embedding)[rows, columns]
        matrices = [
            sp.csr_array(embedding.T @ c.test)[rows]
            * sp.csr_array((c.state @ embedding).T)[columns]
            for c in self._couplings
        ]
        vertex_cells = sp.csr_array(self._cells.T)
        pair_cells = vertex_cells[rows] * vertex_cells[columns]
        pair_cells += sp.diags_array(1.0 * (pair_cells.sum(axis=1) == 0)) @ (
            vertex_cells[rows] + vertex_cells[columns]
        )
        return constant, matrices, pair_cells.T @ sp.diags_array(1 / pair_cells.sum(axis=1))

    @cached_property
    def _averaging(self) -> Operator:
        """From integrals over cells to means.

        Beyond 1-D the entries of neighbouring cells are mixed, so the mean is over a patch.
        """
        mesh, cells = self._field.mesh, self._cells
        patches = cells @ cells.T if mesh.dim() > 1 else sp.eye_array(mesh.nelements)
        volumes = FunctionSpace(mesh, 1, ["vertex"]).scalar_basis.dx.sum(axis=1)
        return sp.diags_array(1 / (patches @ volumes)) @ patches

    def _compute_derivatives(
        self, equations: Any, x: Floats, u: Floats, rate: Floats | None, t: float
    ) -> list[Floats]:
        """Return each coupling's derivative at the points of its term."""
        derivatives: dict[tuple[int, bool], Floats] = {}
        for coupling in self._couplings:
            index = coupling.term_index
            if (key := (index, coupling.reads_gradient)) not in derivatives:
                inputs = gather_inputs(equations, index, x, u, rate, t)
                if not coupling.reads_gradient:  # a conductivity that depends on u is no flow
                    others = (c for c in self._couplings if c.term_index == index)
                    inputs[[c.input_index for c in others if c.reads_gradient]] = 0
                values = equations.physics[index].evaluate("slopes", inputs, x)
                derivatives[key] = np.nan_to_num(values, posinf=0, neginf=0)
        return [
            derivatives[c.term_index, c.reads_gradient][c.component, c.input_index]
            for c in self._couplings
        ]

    def estimate_coefficients(
        self, equations: Any, x: Floats, u: Floats, rate: Floats | None, t: float
    ) -> tuple[Floats, Floats]:
        """Return the velocity and the diffusion tensor, with the cells on their last axis."""
        mesh, (constant, matrices, split) = self._field.mesh, self._entries
        derivatives = self._compute_derivatives(equations, x, u, rate, t)
        entries = sum((m @ d for m, d in zip(matrices, derivatives, strict=True)), constant)
        first, second = self._pairs
        offsets, dimension = mesh.p[:, second] - mesh.p[:, first], mesh.dim()
        velocity = (self._averaging @ (split @ (offsets * entries).T)).T
        moments = -0.5 * np.einsum("ip,jp,p->pij", offsets, offsets, entries)
        moments = self._averaging @ (split @ moments.reshape(-1, dimension**2))
        diffusion = moments.T.reshape(dimension, dimension, -1)
        if dimension > 1:
            # Stabilisation parameters differ by up to a factor of 2 in their measure of a cell's
            # length. So diffusion along the flow, beyond that across it, counts twice.
            direction = velocity / np.maximum(np.linalg.norm(velocity, axis=0), 1e-300)
            streamline_diffusion = np.einsum("ic,ijc,jc->c", direction, diffusion, direction)
            excess = (
                streamline_diffusion
                - (np.trace(diffusion) - streamline_diffusion) / (dimension - 1)
            ).clip(0)
            diffusion = diffusion + excess * direction * direction[:, None]
        return velocity, diffusion
