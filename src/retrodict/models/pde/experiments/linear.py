"""The steady equations of experiments that are linear in the state, with shared factorisations."""

from collections.abc import Sequence
from copy import copy
from functools import cache, cached_property, partial
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np

from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.equations import LINEAR_TOLERANCE, Equations
from retrodict.models.pde.experiments.assembly import (
    JacobianStructure,
    SharedAssembler,
    SharedJacobian,
    stack_factorisations,
)
from retrodict.models.pde.experiments.forcing import AffineForcing, AffineFunction, AffineTerm
from retrodict.models.pde.experiments.sensors import (
    OutputFactors,
    SensorBasis,
    SensorJacobian,
    build_sensor_basis,
    express_in_loads,
)
from retrodict.models.pde.experiments.separate import SeparateEquations
from retrodict.models.pde.experiments.terms import StackedTerm
from retrodict.models.pde.form import Form
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Factorisation
from retrodict.numerics.newton import ROUND_OFF
from retrodict.numerics.threads import use_single_thread

# A Cholesky factor without a smaller relative pivot needs no test of its solutions.
MIN_TRUSTED_PIVOT = 1e-4


class _Solution(NamedTuple):
    """The stacked state `u` at `x`, with what its derivatives need."""

    x: Floats
    u: Floats
    states: Floats  # the same, with a column for each experiment
    factor: Factorisation
    forcing: AffineForcing
    jacobians: list[SharedJacobian]
    has_term_loads: bool  # whether a term is nonzero at the zero state


class LinearEquations(SeparateEquations):
    """Solves all experiments that have the same Jacobian as the columns of one system.

    Where that fails they are solved separately, which either succeeds or explains the failure.
    """

    def __init__(
        self, form: Form, layout: Layout, members: Sequence[ResidualModel], names: Sequence[Any]
    ) -> None:
        super().__init__(form, layout, members, names)
        self.terms = cast(tuple[StackedTerm, ...], form.terms)
        term_indices = {stacked.term: k for k, stacked in enumerate(self.terms)}
        # The experiments of each operator, by its matrix and the indices of its terms.
        self._operators: dict[tuple[int, ...], list[int]] = {}
        structures, first_by_operator = [], dict[tuple[int, ...], JacobianStructure]()
        for index, member in enumerate(members):
            terms = tuple(term for term in member.form.terms if term.state)
            key = id(member.form.linear), *(term_indices[term] for term in terms)
            if key not in self._operators:
                solver = self.get_member_equations(index).form.solver
                first_by_operator[key] = JacobianStructure(member.form.linear, terms, solver)
            self._operators.setdefault(key, []).append(index)
            structures.append(first_by_operator[key])
        functions = {physics: AffineFunction(physics) for physics in self.physics}
        self._functions = [functions[physics] for physics in self.physics]
        self._assembler = SharedAssembler(structures)
        self._latest_solution: _Solution | None = None  # of `solve`, for `compute_tangents`

    @property
    def has_one_operator(self) -> bool:
        """Whether the experiments differ only in their loads, boundary values and sensors."""
        return len(self._operators) == 1

    def build_pooled_model(self) -> ResidualModel:
        """Return a model on the state of one experiment, with the distinct terms of all.

        If `has_one_operator`, it has their Jacobian. Its observation is that of all the data.
        """
        model = copy(self.members[0])
        terms = tuple(stacked.term for stacked in self.terms)
        model.form = model.form._replace(terms=terms, observe=self.form.observe)
        model._equations[self.layout] = Equations(model.form, self.layout)
        return model

    @property
    def solve_bytes(self) -> int:
        input_count = sum(t.point_count * (len(t.term.state) + 1) for t in self.terms)
        stacked_bytes = 8 * (input_count + 6 * len(self.form.source))
        return self.get_member_equations(0).solve_bytes + stacked_bytes

    def _solve_together(self, x: Floats, is_checked: bool = True) -> _Solution | None:
        """Return the solution at `x`; or None, if `is_checked` and it is not accurate."""
        loads, zero = -self.split_state(self.form.source), np.zeros(self.members[0].size)
        terms, derivatives = [], []
        has_term_loads = False
        for stacked, function in zip(self.terms, self._functions, strict=True):
            physics = function.physics
            inputs = stacked.term.gather_inputs(self.layout, zero, x)
            coefficients = physics.evaluate("both", inputs, x)
            if coefficients[:, 0].any():
                loads[stacked.experiments] -= stacked.term.integrate(coefficients[:, 0])
                has_term_loads = True
            terms.append(AffineTerm(stacked, function, inputs))
            derivatives.append(coefficients[:, 1 : 1 + physics.states])
        candidates = (
            (experiments, [derivatives[k] for k in term_indices])
            for (_, *term_indices), experiments in self._operators.items()
        )
        jacobians = self._assembler.factorise_jacobians(candidates, verify=False)
        states = np.empty(loads.shape[::-1])
        for jacobian in jacobians:
            columns = loads[jacobian.experiments].T
            solution = jacobian.factor.solve(columns)
            if is_checked and not self._refine_solution(jacobian, columns, solution):
                return None
            states[:, jacobian.experiments] = solution
        factor = stack_factorisations([(j.experiments, j.factor) for j in jacobians])
        u = states.T.ravel()
        if is_checked:
            self._validate_states(u, x)
        if self.is_iterative:
            factor = self._add_fallback(factor, u, x)
        return _Solution(
            x, u, states, factor, AffineForcing(terms, states, x), jacobians, has_term_loads
        )

    def _refine_solution(self, jacobian: SharedJacobian, loads: Floats, states: Floats) -> bool:
        """Refine the solution `states` for `loads` in place, and return whether it is accurate.

        One combination of the columns is tested first, which usually suffices.
        """
        if jacobian.factor.min_pivot >= MIN_TRUSTED_PIVOT:
            return bool(np.isfinite(states.sum()))
        scales = np.abs(states).max(axis=0)
        if self.is_iterative or not np.isfinite(scales.sum()):  # a Krylov solver tests its own
            return bool(np.isfinite(scales.sum()))
        weights = np.divide(1, scales, out=0 * scales, where=scales > 0)
        combination = (weights * np.cos(np.arange(len(weights)) ** 2.0))[:, None]
        residual = loads @ combination - jacobian.apply_matrix(states @ combination)
        if np.abs(jacobian.factor.solve(residual[:, 0])).max() <= LINEAR_TOLERANCE:
            return True
        correction = jacobian.factor.solve(loads - jacobian.apply_matrix(states))
        states += correction
        # A factorisation that leaves more than round-off could not serve the adjoint.
        return bool(np.abs(correction * weights).max() <= ROUND_OFF)

    def _validate_states(self, u: Floats, x: Floats) -> None:
        """Raise `SolveError` if the mesh does not resolve an experiment's part of `u`."""
        for index, member in enumerate(self.members):
            if member.transport is not None:
                equations = self.get_member_equations(index)
                member.transport.validate_state(equations, x, self.split_state(u)[index])

    def _add_fallback(self, factor: Factorisation, u: Floats, x: Floats) -> Factorisation:
        """Return the iterative `factor`, with each experiment's own solver after a failure."""
        get_separate_factor = cache(partial(self.factorise_jacobian, u, x))

        def solve_with_fallback(is_transposed: bool, rhs: Floats) -> Floats:
            """Return the solution for `rhs`."""
            solution = factor.select_solver(is_transposed)(rhs)
            if np.isfinite(solution.sum()):
                return solution
            return get_separate_factor().select_solver(is_transposed)(rhs)

        return Factorisation(
            partial(solve_with_fallback, False), partial(solve_with_fallback, True)
        )

    def solve(self, x: Floats, guess: Floats | None = None) -> Floats:
        self._latest_solution = None
        with use_single_thread():
            self._latest_solution = solution = self._solve_together(x.copy())
        return super().solve(x, guess) if solution is None else solution.u

    def compute_tangents(self, u: Floats, x: Floats, tolerance: float = 0.0) -> Floats:
        solution = self._latest_solution
        with use_single_thread():
            if solution is None or not np.array_equal(solution.x, x):
                solution = self._solve_together(x)
            if solution is None:
                return super().compute_tangents(u, x, tolerance)
            forcing = np.column_stack([*map(solution.forcing.apply_jacobian, np.eye(len(x)))])
            return -solution.factor.solve(forcing)

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        with use_single_thread():
            solution = self._solve_together(x)
        if solution is None:
            return super().linearise_model(x, guess)
        return self._linearise_solution(solution)

    def linearise_unchecked(self, x: Floats) -> Linearisation:
        return self._linearise_solution(cast(_Solution, self._solve_together(x, is_checked=False)))

    @cached_property
    def _sensor_basis(self) -> SensorBasis | None:
        """The independent sensors, or None if their adjoint states would cost too much."""
        if self.is_iterative:
            return None
        return build_sensor_basis(self.form.outputs, self.terms, self.physics)

    @cached_property
    def _reciprocity(self) -> OutputFactors | None:
        """The sensors as combinations of the loads, if they are and no term is a load."""
        member = self.members[0]
        if len(member.fields) > 1 or not all(stacked.term.state for stacked in self.terms):
            return None
        loads = -self.split_state(self.form.source)
        return express_in_loads(self.form.outputs, loads, member.fixed)

    def _linearise_solution(self, solution: _Solution) -> Linearisation:
        """Return the linearisation of the data at `solution`.

        A gradient needs one product. Later ones use the sensors' adjoint states, if those are few.
        """
        x, u, states, factor, forcing, jacobians, has_term_loads = solution
        state = Linearisation(
            u,
            lambda v: -factor.solve(forcing.apply_jacobian(v)),
            lambda load: -forcing.apply_adjoint(self.split_state(factor.transposed(load)).T),
            is_linear_solve=True,
            solve_adjoint=factor.transposed,
        )
        is_symmetric = len(jacobians) == 1 and jacobians[0].factor.min_pivot > 0
        linear: Any = self._apply_outputs(state)
        product_counter, sensor_jacobians = count(), list[SensorJacobian]()

        def select_products() -> Any:
            """Count one product, and return the object that should compute it."""
            if next(product_counter) == 1 and len(jacobians) == 1 and self._sensor_basis:
                shared_factor = jacobians[0].factor
                sensor_jacobians.append(SensorJacobian(self._sensor_basis, shared_factor, forcing))
            return sensor_jacobians[0] if sensor_jacobians else linear

        def apply_jacobian(v: Floats) -> Floats:
            """Return the change of the linear outputs for the change `v` of the parameters."""
            return select_products().apply_jacobian(v)

        def apply_adjoint(weights: Floats) -> Floats:
            """Return the gradient in x of the linear outputs times `weights`."""
            products = select_products()
            if products is linear and is_symmetric and not has_term_loads and self._reciprocity:
                return -forcing.apply_adjoint(states @ self._reciprocity.gather_weights(weights))
            return products.apply_adjoint(weights)

        products = linear._replace(apply_jacobian=apply_jacobian, apply_adjoint=apply_adjoint)
        return self.observe_linearisation(products, x)
