"""A solution is refused where its mesh has too few nodes in a wavelength.

The measure is the Rayleigh quotient ∫ |h ∇u|² / ∫ |u|², which for a plane wave is (wavenumber ×
cell length)², with the length taken along the wave. So long, thin cells pass if the solution varies
only across them.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.errors import OscillationError
from retrodict.fem.meshes import format_centroid
from retrodict.fem.quadrature import build_quadrature_operators
from retrodict.fem.space import FunctionSpace, get_positive_quadrature
from retrodict.fem.transport import BalanceTerm, average_derivatives, gather_inputs
from retrodict.fem.unknowns import Unknown
from retrodict.fem.validators import StateValidator
from retrodict.models.pde.unsteady.evolution import Evolution, Node
from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.linear import Operator

MIN_NODE_COUNT = 4.0  # in a wavelength
ACCURATE_NODE_COUNTS = {1: 10.0, 2: 6.0}  # by order: the wave's speed is then within about 1.5%
MIN_RELATIVE_AMPLITUDE = 0.05  # of the unresolved cells; a weaker wave there is accepted
MAX_SAMPLED_NODES = 16  # of a trajectory
ROUND_OFF = 1e-7  # of the initial state, below which a change from it is not tested


@dataclass(frozen=True, eq=False)
class _WaveValidator(StateValidator, DropsCaches):
    """The test of one `unknown`, which needs `min_node_count` nodes in a wavelength."""

    space: FunctionSpace
    unknown: Unknown
    terms: list[BalanceTerm]
    min_node_count: float = MIN_NODE_COUNT

    def build_strict_validator(self) -> Self:
        return replace(self, min_node_count=ACCURATE_NODE_COUNTS[self.space.order])

    @property
    def _max_phase(self) -> float:
        """The limit on wavenumber × cell length."""
        return 2 * np.pi * self.space.order / self.min_node_count

    @cached_property
    def _cell_axes(self) -> Floats:
        """Each cell's principal axes as rows, (cells, dim, dim). A regular cell's equal an edge."""
        mesh = self.space.mesh
        offsets = (corners := mesh.p[:, mesh.t]) - corners.mean(axis=1, keepdims=True)
        factor = 2 if self.space.is_simplex else 4 / len(mesh.t)
        squares, axes = np.linalg.eigh(factor * np.einsum("ikc,jkc->cij", offsets, offsets))
        return np.sqrt(squares.clip(0))[:, :, None] * axes.transpose(0, 2, 1)

    @cached_property
    def _operators(self) -> list[Operator]:
        """From one component to its values, and its change along each axis, at quadrature points.

        The rows are ordered by cell, and scaled so that their squares sum to an integral.
        """
        space = self.space
        quadrature = get_positive_quadrature(space.mesh.refdom, 2 * space.order)
        basis = skfem.Basis(space.mesh, space.scalar_basis.elem, quadrature=quadrature)
        operators, _ = build_quadrature_operators(
            basis, lambda v, _: (np.asarray(v), np.einsum("cij,jcq->icq", self._cell_axes, v.grad))
        )
        return [sp.diags_array(np.sqrt(basis.dx.ravel())) @ operator for operator in operators]

    @cached_property
    def _dofs(self) -> Ints:
        """The unknown's indices in the state, shape (nodes, components)."""
        return np.column_stack([self.space.dofs_by_component[k] for k in self.unknown.labels])

    def _raise_error(self, context: str, phase: float, cell_length: float) -> None:
        """Raise the `OscillationError` of a wave that advances by `phase` in `cell_length`."""
        order = self.space.order
        node_count = 2 * np.pi * order / phase
        max_length = cell_length * node_count / ACCURATE_NODE_COUNTS[order]
        raise OscillationError(
            f"The mesh does not resolve the waves of {self.unknown.name!r} {context}: it has "
            f"{node_count:.2g} nodes in a wavelength, and needs {ACCURATE_NODE_COUNTS[order]:g}. "
            f"Make the cells at most {max_length:.3g} long"
            + (", or use order=2." if order == 1 else ".")
        )


class HarmonicWaveValidator(_WaveValidator):
    """The test of a steady equation. It reads only cells that are too long for their wavenumber."""

    def _compute_wavenumbers(self, equations: Any, x: Floats, u: Floats) -> Floats:
        """Return each cell's largest Re √(reaction / diffusion), over components and directions."""
        unknown, mesh = self.unknown, self.space.mesh
        axes, dimension = unknown.indices_by_axis, mesh.dim()
        reaction: Array = np.zeros((len(axes), 1, mesh.nelements), complex)
        diffusion: Array = np.zeros((len(axes), dimension, mesh.nelements), complex)
        for term in self.terms:
            slices = equations.form.terms[term.term_index].inputs.slices
            if not (rows := slices.get("grad_" * term.is_flux + unknown.name)):
                continue
            inputs = gather_inputs(equations, term.term_index, x, u, None, 0.0)
            derivatives = average_derivatives(equations, term, inputs, x, mesh.nelements)[:, rows]
            total, width = (diffusion, dimension) if term.is_flux else (reaction, 1)
            cells = slice(None) if term.cells is None else term.cells
            for axis, indices in enumerate(axes):
                for index, unit in zip(indices, (1, 1j), strict=False):
                    if index in term.indices:
                        outputs = width * term.indices.index(index) + np.arange(width)
                        columns = width * axis + np.arange(width)
                        total[axis][:, cells] += unit * derivatives[outputs, columns]
        squares = -reaction / np.where(diffusion == 0, np.inf, diffusion)
        return np.sqrt(squares).real.max(axis=(0, 1))

    def validate_state(self, equations: Any, x: Floats, u: Floats) -> None:
        lengths = np.linalg.norm(self._cell_axes[:, -1], axis=1)
        phases = self._compute_wavenumbers(equations, x, u) * lengths
        if not (cells := np.flatnonzero(phases > self._max_phase)).size:
            return
        mesh, values = self.space.mesh, u[self._dofs]
        nodal_amplitudes = np.linalg.norm(values, axis=1)
        amplitudes = nodal_amplitudes[self.space.scalar_basis.element_dofs[:, cells]].max(axis=0)
        cells = cells[amplitudes > MIN_RELATIVE_AMPLITUDE * nodal_amplitudes.max()]
        squares, *changes = (
            np.square((operator @ values).reshape(mesh.nelements, -1)[cells]).sum()
            for operator in self._operators
        )
        if sum(changes) > self._max_phase**2 * squares:
            cell = cells[phases[cells].argmax()]
            location = format_centroid(mesh.p[:, mesh.t[:, cell]])
            context = f"near {location}, at {equations.layout.format_point(x)}"
            self._raise_error(context, phases[cell], lengths[cell])


class TransientWaveValidator(_WaveValidator):
    """The test of an equation with inertia, on the change from its initial state.

    The integrals are also over time, since a point source at first moves only its own cells.
    """

    @cached_property
    def _gram_matrices(self) -> tuple[Operator, Operator]:
        """The matrices of ∫ u² and of ∫ |h ∇u|² for one component."""
        squares, *changes = (operator.T @ operator for operator in self._operators)
        return squares, sum(changes)

    def iter_validated_nodes(
        self, evolution: Evolution, x: Floats, nodes: Iterator[Node], read_nodes: Collection[int]
    ) -> Iterator[Node]:
        last_node, samples = evolution.last_node, []
        times = evolution.time.nodes[: last_node + 1]
        sample_times = np.linspace(times[0], times[-1], MAX_SAMPLED_NODES + 1)
        sampled_nodes = set(np.searchsorted(times, sample_times).tolist())
        for node in nodes:
            if node.n in sampled_nodes:
                samples.append(node.u[self._dofs])
            if node.n == last_node:
                self._validate_samples(np.stack(samples, axis=-1), evolution, x)
            yield node

    def _validate_samples(self, samples: Floats, evolution: Evolution, x: Floats) -> None:
        """Test `samples` of a trajectory, shape (nodes, components, times), from its start."""
        initial, (mass, stiffness) = samples[..., 0], self._gram_matrices
        changes = (samples - samples[..., :1]).reshape(len(samples), -1)
        squares = np.vdot(changes, mass @ changes) + ROUND_OFF**2 * np.vdot(initial, mass @ initial)
        if (roughness := np.vdot(changes, stiffness @ changes)) > self._max_phase**2 * squares:
            length = float(np.median(np.linalg.norm(self._cell_axes[:, -1], axis=1)))
            context = f"at {evolution.layout.format_point(x)}"
            self._raise_error(context, np.sqrt(roughness / squares), length)
