"""What one process computes on its own rows and their halos, and how it does so in NumPy."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from retrodict.models.pde.forcing import EvaluatedTerm, Forcing
from retrodict.models.pde.iterative import IterativeEquations
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.linear import Operator


class Kernels(Protocol):
    """The operations of a subdomain's form, which need no communication. Vectors have halos."""

    def build_linearisation(self, u: Array, x: Floats) -> tuple[Array, Callable[[], Operator]]:
        """Return R(u), and a function that builds ∂R/∂u, which has `@` and `.T`."""

    def compute_residual_and_scale(self, u: Array, x: Floats) -> tuple[Array, Array]:
        """Return R(u), and the sum of the absolute values of its summands in each row."""

    def compute_max_step(self, u: Array, du: Array) -> Array:
        """Return the fraction of `du`, at most 1, that keeps `u` within the bounds."""

    def apply_forcing(self, u: Array, x: Floats, v: Floats) -> Array:
        """Return (∂R/∂x) `v`."""

    def apply_forcing_transposed(self, u: Array, x: Floats, adjoint: Array) -> Floats:
        """Return (∂R/∂x)ᵀ `adjoint`, shape (dim,)."""

    def apply_outputs(self, own_rows: Array) -> Floats:
        """Return this process's summand of the linear outputs, from a vector without halos."""


class HostKernels(IterativeEquations):
    """`Kernels` in NumPy, by cache-sized slabs."""

    def compute_max_step(self, u: Floats, du: Floats) -> np.float64:
        return np.min([1.0, *(term.compute_max_step(u, du) for term in self.form.terms)])

    def apply_forcing(self, u: Floats, x: Floats, v: Floats) -> Floats:
        total = np.zeros(len(u))
        for (rows, term), physics in self.slabs:
            inputs = term.gather_inputs(self.layout, u[rows], x)
            field_changes = term.interpolate_fields(self.layout, v[:, None])
            changes = physics.compute_tangents(inputs, x, field_changes, v[:, None])
            total[rows] += term.integrate(changes[..., 0])
        return total

    def apply_forcing_transposed(self, u: Floats, x: Floats, adjoint: Floats) -> Floats:
        total = np.zeros(len(x))
        for (rows, term), physics in self.slabs:
            inputs = term.gather_inputs(self.layout, u[rows], x)
            stacked = physics.evaluate("both", inputs, x)
            entry = EvaluatedTerm(term, physics, inputs, stacked[:, 0], stacked[:, 1:])
            total += Forcing([entry], self.layout, x).apply_adjoint(adjoint[rows])
        return total

    def apply_outputs(self, own_rows: Floats) -> Floats:
        return self.form.outputs @ own_rows
