"""The operator that linear experiments share: its POD basis, and its projection onto that."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError, InsufficientSnapshots
from retrodict.models.base import Model
from retrodict.models.layout import Layout
from retrodict.models.pde.experiments.linear import LinearEquations
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Operator
from retrodict.reduction.experiments.parts import SharedOutputs, SharedSolver, SharedStateMap
from retrodict.reduction.joint.centre import CentreLinearisation
from retrodict.reduction.joint.coefficients import (
    CoefficientInterpolant,
    GalerkinSpace,
    assemble_interpolation,
)
from retrodict.reduction.joint.parameters import Decoder
from retrodict.reduction.pod import Basis, compute_pod

# A change of the state below this fraction of its size is the solver's error, and gets no mode.
MIN_RELATIVE_CHANGE = 1e-9


def can_share_basis(model: Model, layout: Layout) -> bool:
    """Return whether `model` has several experiments with one operator that is linear."""
    if not (isinstance(model, ResidualModel) and model.has_state):
        return False
    equations = model.get_equations(layout)
    if not isinstance(equations, LinearEquations):
        return False
    return equations.has_one_operator and len(equations.members) > 1


class SharedOperator:
    """The equations of `model`, for which `can_share_basis` holds, about the point `decoder(v)`."""

    def __init__(self, model: ResidualModel, layout: Layout, decoder: Decoder, v: Floats) -> None:
        self.equations = cast(LinearEquations, model.get_equations(layout))
        self.pooled_model = self.equations.build_pooled_model()
        zero = np.zeros(self.pooled_model.size)
        self.centre = CentreLinearisation(self.pooled_model, layout, decoder, zero, v)

    def assemble_matrix(self, x: Floats) -> Operator:
        """Return the Jacobian of each experiment at `x`."""
        return self.centre.equations.assemble_jacobian(self.centre.u, x)

    @cached_property
    def _centre_matrix(self) -> Operator:
        return self.assemble_matrix(self.centre.x)

    def compute_basis(self, columns: Floats, count: int | None, tolerance: float) -> Basis:
        """Return the POD of `columns`, with the modes of all fields in order of importance.

        The inner product is the operator's energy, in which Galerkin's method is optimal, if that
        is positive on the snapshots. The other arguments are those of `compute_pod`.
        """
        model, matrix = self.pooled_model, self._centre_matrix
        decompose = partial(compute_pod, columns, count, tolerance=tolerance, fields=model.blocks)
        basis = None
        with suppress(InputError):
            basis = decompose(product=(matrix + matrix.T) / 2)
        basis = basis or decompose(product=model.mass)
        if not basis.modes.shape[1]:
            raise InsufficientSnapshots(
                "The state is the same at every snapshot: there is nothing to reduce."
            )
        relative = [s[: basis.counts[name]] / s[:1] for name, s in basis.spectra.items()]
        order = np.argsort(-np.concatenate(relative), kind="stable")
        return basis._replace(modes=np.asarray(basis.modes)[:, order])

    def build_parts(
        self, offsets: Floats, modes: Floats, interpolant: CoefficientInterpolant
    ) -> tuple[SharedSolver, SharedOutputs, SharedStateMap]:
        """Return the parts of the Galerkin model with the states `offsets` + `modes` a.

        `offsets` has shape (unknowns, experiments), and `modes` (unknowns, modes).
        """
        centre, equations = self.centre, self.equations
        frame = np.hstack([offsets, modes])
        images = self._centre_matrix @ frame
        images[:, : offsets.shape[1]] += equations.split_state(equations.form.source).T
        term_columns = [stacked.experiments for stacked in equations.terms]
        for term, columns, values in zip(centre.terms, term_columns, centre.values, strict=True):
            images[:, columns] += term.integrate(values)[:, None]
        space = GalerkinSpace(offsets, modes, modes.T, term_columns, modes.T @ images)
        core, term_indices = assemble_interpolation(centre, space, interpolant)
        return (
            SharedSolver(core, tuple(map(centre.get_physics, term_indices))),
            self._project_outputs(offsets, modes),
            SharedStateMap(frame, offsets.shape[1]),
        )

    def _project_outputs(self, offsets: Floats, modes: Floats) -> SharedOutputs:
        """Return the map from the coefficients of `modes` to the data."""
        outputs, size = sp.csc_array(self.equations.form.outputs), len(modes)
        blocks = [sp.csr_array(outputs[:, i : i + size]) for i in range(0, outputs.shape[1], size)]
        read_mask = np.array([np.diff(block.indptr) > 0 for block in blocks])
        reading_count = 1 + read_mask.sum(axis=1).max()
        matrix = np.zeros((len(blocks), reading_count, modes.shape[1]))
        indices = np.full((outputs.shape[0], read_mask.sum(axis=0).max()), reading_count - 1)
        slots = read_mask.cumsum(axis=0) - 1
        for i, (block, rows) in enumerate(zip(blocks, map(np.flatnonzero, read_mask), strict=True)):
            matrix[i, : len(rows)] = block[rows] @ modes
            indices[rows, slots[i, rows]] = i * reading_count + np.arange(len(rows))
        observation = self.equations.observation
        return SharedOutputs(
            outputs @ offsets.T.ravel(),
            matrix,
            indices,
            observation=observation and replace(observation, layout=self.centre.shared_layout),
        )


def normalise_changes(model: ResidualModel, changes: Floats, reference: Floats) -> Floats:
    """Return `changes` with a unit norm for each experiment and each block of `model`.

    `changes` has shape (count, experiments, unknowns). Where it is negligible beside `reference`,
    shape (experiments, unknowns), it is set to zero.
    """
    normalised = np.zeros(changes.shape)
    for rows in model.blocks.values():
        norms = np.sqrt(np.einsum("cen,cen->e", block := changes[..., rows], block))
        floors = (
            MIN_RELATIVE_CHANGE * np.sqrt(len(changes)) * np.linalg.norm(reference[:, rows], axis=1)
        )
        normalised[..., rows] = block / np.where(norms > floors, norms, np.inf)[:, None]
    return normalised
