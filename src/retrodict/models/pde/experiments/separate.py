"""The steady equations of experiments that are solved one at a time, as nonlinear ones must be."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import ModelError, SolveError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.equations import Equations
from retrodict.models.pde.experiments.assembly import stack_factorisations
from retrodict.models.pde.form import Form
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Factorisation


class SeparateEquations(Equations):
    """The stacked `form` of `members`, the models of the experiments with these `names`."""

    def __init__(
        self, form: Form, layout: Layout, members: Sequence[ResidualModel], names: Sequence[Any]
    ) -> None:
        super().__init__(form, layout)
        self.members, self._names = members, names
        self._identity = sp.eye_array(members[0].size, format="csr")
        self._member_equations: dict[int, Equations] = {}
        self.is_iterative = self.get_member_equations(0).is_iterative

    def get_member_equations(self, index: int) -> Equations:
        """Return the equations of experiment `index`, whose outputs are its whole state."""
        if index not in self._member_equations:
            member = copy(self.members[index])
            member.form = member.form._replace(outputs=self._identity, observe=None)
            self._member_equations[index] = member._build_equations(self.layout)
        return self._member_equations[index]

    @property
    def solve_bytes(self) -> int:
        return len(self.members) * self.get_member_equations(0).solve_bytes

    def split_state(self, u: Floats) -> Floats:
        """Return a view of the stacked vector `u` with one row for each experiment."""
        return u.reshape(len(self.members), -1)

    def _iter_members(self, u: Floats | None) -> Iterator[tuple[Equations, Any]]:
        """Yield each experiment's equations with its part of `u`, or with None."""
        for index in range(len(self.members)):
            yield self.get_member_equations(index), u if u is None else self.split_state(u)[index]

    def _solve_members(self, method_name: str, x: Floats, guess: Floats | None) -> list[Any]:
        """Return each experiment's result of the method `method_name`. An error names it."""
        results = []
        for name, (equations, start) in zip(self._names, self._iter_members(guess), strict=True):
            try:
                results.append(getattr(equations, method_name)(x, start))
            except (ModelError, SolveError) as error:
                raise type(error)(f"In the experiment {name!r}: {error}") from None
        return results

    def solve(self, x: Floats, guess: Floats | None = None) -> Floats:
        return np.concatenate(self._solve_members("solve", x, guess))

    def compute_tangents(self, u: Floats, x: Floats, tolerance: float = 0.0) -> Floats:
        return np.vstack([e.compute_tangents(s, x, tolerance) for e, s in self._iter_members(u)])

    def compute_residual_and_scale(self, u: Floats, x: Floats) -> tuple[Floats, Floats]:
        pairs = [e.compute_residual_and_scale(s, x) for e, s in self._iter_members(u)]
        residual, scale = np.hstack(pairs)
        return residual, scale

    def factorise_jacobian(self, u: Floats, x: Floats) -> Factorisation:
        pairs = enumerate(self._iter_members(u))
        return stack_factorisations([([i], e.factorise_jacobian(s, x)) for i, (e, s) in pairs])

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        return self._join_linearisations(x, self._solve_members("linearise_model", x, guess))

    def linearise_unchecked(self, x: Floats) -> Linearisation:
        parts = [equations.linearise_unchecked(x) for equations, _ in self._iter_members(None)]
        return self._join_linearisations(x, parts)

    def _join_linearisations(self, x: Floats, parts: Sequence[Any]) -> Linearisation:
        """Return the linearisation of the data at `x`, from that of each experiment's state."""

        def solve_adjoint(load: Floats) -> Floats:
            """Return the stacked adjoint state for the stacked `load`."""
            pairs = zip(parts, self.split_state(load), strict=True)
            return np.concatenate([part.solve_adjoint(row) for part, row in pairs])

        def apply_adjoint(load: Floats) -> Floats:
            """Return the gradient in x of the stacked state times `load`."""
            pairs = zip(parts, self.split_state(load), strict=True)
            return sum((part.apply_adjoint(row) for part, row in pairs if row.any()), 0 * x)

        state = Linearisation(
            np.concatenate([part.state for part in parts]),
            lambda v: np.concatenate([part.solve_tangent(v) for part in parts]),
            apply_adjoint,
            is_linear_solve=all(part.is_linear_solve for part in parts),
            solve_adjoint=solve_adjoint,
        )
        return self.observe_linearisation(self._apply_outputs(state), x)

    def _apply_outputs(self, state: Any) -> Linearisation:
        """Return the linearisation of the linear outputs, from that of the stacked `state`."""
        outputs, transposed = self.form.outputs, self._transposed_outputs
        return state._replace(
            y=outputs @ state.y,
            apply_jacobian=lambda v: outputs @ state.apply_jacobian(v),
            apply_adjoint=lambda weights: state.apply_adjoint(transposed @ weights),
            state=state.y,
            solve_adjoint=lambda weights: state.solve_adjoint(transposed @ weights),
            solve_tangent=state.apply_jacobian,
        )
