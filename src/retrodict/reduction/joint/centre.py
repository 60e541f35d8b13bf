"""A residual model linearised at the mean of its snapshots, and its terms at sample points."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from retrodict.models.layout import Layout
from retrodict.models.pde.physics import Physics
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.krylov import Krylov
from retrodict.numerics.linear import Operator
from retrodict.numerics.multilevel import MultilevelSolver
from retrodict.reduction.joint.cores import SamplePoints
from retrodict.reduction.joint.parameters import Decoder


class CentreLinearisation:
    """The equations linearised at the state `u` and the coordinates `v`."""

    def __init__(
        self, model: ResidualModel, layout: Layout, decoder: Decoder, u: Floats, v: Floats
    ) -> None:
        self.model = model
        self.layout = layout
        self.decoder = decoder
        self.u = u
        self.v = v
        self.equations = model.get_equations(layout)
        self.terms = model.form.terms
        self.x = decoder(v)
        self.inputs = [term.gather_inputs(layout, u, self.x) for term in self.terms]
        self.derivatives = self.equations.evaluate_terms("slopes", u, self.x)
        self.values = self.equations.evaluate_terms("values", u, self.x)
        self._scales = decoder.compute_derivatives(v)
        self._jacobian = self.equations.assemble_jacobian(u, self.x)

    def apply_jacobian(self, columns: Floats) -> Floats:
        """Return ∂R/∂u times `columns`, shape (unknowns, count)."""
        return self._jacobian @ columns

    @property
    def solver_tolerance(self) -> float:
        """The relative error of a state from an iterative solver; zero for a direct one."""
        solver = self.equations.form.solver
        return solver.tolerance if isinstance(solver, Krylov | MultilevelSolver) else 0.0

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether the Jacobian is symmetric on the free unknowns, by one random test."""
        pair = (
            np.random.default_rng(0).standard_normal((2, len(self.u))) @ self.model.free_projector
        )
        products = pair @ self.apply_jacobian(pair.T)
        return bool(np.isclose(products[0, 1], products[1, 0], 1e-8, 0))

    def compute_drift(self, k: int, latent: Floats) -> Floats:
        """Return the first-order change of term `k`'s values for the latent change `latent`."""
        term, physics, dx = self.terms[k], self.equations.physics[k], self._scales * latent
        fields = self.derivatives[k][:, len(term.state) :]
        change = np.einsum("oip,ip->op", fields, term.interpolate_fields(self.layout, dx))
        if physics.shared:
            change += physics.evaluate("push", self.inputs[k], self.x, dx)
        return change

    @cached_property
    def shared_layout(self) -> Layout:
        """The layout of the shared parameters, which some function takes as entire arrays."""
        functions = [*self.equations.physics, self.equations.observation]
        names = {name for function in functions if function is not None for name in function.shared}
        return self.layout.select_parameters([*names, *self.layout.fixed])

    def get_physics(self, k: int) -> Physics:
        """Return the function of term `k`, bound to `shared_layout`."""
        return replace(self.equations.physics[k], layout=self.shared_layout)

    def _append_fixed_fields(self) -> tuple[Decoder, dict[str, slice]]:
        """Return a decoder of x and then of the fixed fields, and the entries of each parameter."""
        fixed = self.layout.fixed.select_values([k for term in self.terms for k in term.fields])
        layout = Layout(self.layout.items + Layout.from_values(fixed).items)
        values = np.concatenate([np.empty(0), *map(np.ravel, fixed.values())])
        return self.decoder.append_constants(values) if fixed else self.decoder, layout.slices

    def sample_terms(self, point_indices: Sequence[Ints]) -> tuple[Decoder, list[SamplePoints]]:
        """Return a decoder of only the values that are needed, and each term at `point_indices`."""
        decoder, slices = self._append_fixed_fields()
        rows = [
            [
                (sp.coo_array(_extract_rows(g, indices)), slices[name].start)
                for name, g in term.fields.items()
            ]
            for term, indices in zip(self.terms, point_indices, strict=True)
        ]
        shared_entries = [
            np.arange(self.layout.size)[self.layout.slices[n]] for n in self.shared_layout.shapes
        ]
        empty = np.empty(0, np.intp)
        used_entries = np.unique(
            np.concatenate(
                [empty, *(g.col + start for term_rows in rows for g, start in term_rows)]
            )
        )
        sample_points = []
        for term, inputs, indices, term_rows in zip(
            self.terms, self.inputs, point_indices, rows, strict=True
        ):
            width = max((np.bincount(g.row).max(initial=0) for g, _ in term_rows), default=0)
            entries, weights = (
                np.zeros((len(term_rows), len(indices), width), kind) for kind in (int, float)
            )
            for i, (g, start) in enumerate(term_rows):
                slot = np.arange(g.nnz) - np.searchsorted(g.row, g.row)
                entries[i, g.row, slot] = self.shared_layout.size + np.searchsorted(
                    used_entries, g.col + start
                )
                weights[i, g.row, slot] = g.data
            centre = inputs[: len(term.state), indices]
            sample_points.append(SamplePoints(centre, entries, weights, term.constants[:, indices]))
        return decoder.select_entries(
            np.concatenate([*shared_entries, used_entries])
        ), sample_points


def _extract_rows(operator: Operator, rows: Ints) -> Operator:
    """Return the `rows` of `operator` as a sparse matrix."""
    if sp.issparse(operator):
        return operator[rows]
    selector = sp.eye_array(operator.shape[0], format="csc")[:, rows].toarray()
    return sp.csr_array((operator.T @ selector).T)
