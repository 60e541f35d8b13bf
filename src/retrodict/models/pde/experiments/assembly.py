"""One factorisation for each distinct Jacobian among the experiments."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from retrodict.models.pde.assembly import JacobianAssembler
from retrodict.models.pde.experiments.pool import are_equal
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Factorisation, LinearSolver, Operator


class JacobianStructure(NamedTuple):
    """All that determines the Jacobian of an experiment, other than the pointwise derivatives."""

    linear: Operator
    terms: tuple[Term, ...]  # those that read the state
    solver: LinearSolver | None
    capacities: tuple[Operator, ...] = ()

    @property
    def key(self) -> tuple[int, ...]:
        """A key that is equal for equal structures from one `ExperimentPool`."""
        operators = [part for term in self.terms for part in (term.test, term.state)]
        return tuple(map(id, [self.linear, *self.capacities, *operators]))


class SharedJacobian(NamedTuple):
    """The Jacobian of the `experiments` with these indices."""

    experiments: list[int]
    structure: JacobianStructure
    derivatives: list[Floats]  # of each term, shape (components, state inputs, points)
    factor: Factorisation

    def apply_matrix(self, states: Floats) -> Floats:
        """Return the steady Jacobian times `states`, shape (unknowns, count)."""
        total = self.structure.linear @ states
        for term, derivatives in zip(self.structure.terms, self.derivatives, strict=True):
            inputs = term.interpolate_state(states)
            total += term.integrate(np.einsum("oip,ipe->ope", derivatives, inputs))
        return total


class SharedAssembler:
    """Factorises the Jacobians of experiments with these `structures`, each distinct one once."""

    def __init__(self, structures: Sequence[JacobianStructure]) -> None:
        self._structures, keys = structures, [structure.key for structure in structures]
        assemblers = {
            key: JacobianAssembler(
                structure.linear,
                structure.terms,
                structure.solver,
                structure.capacities,
                column_count=keys.count(key),
            )
            for key, structure in dict(zip(keys, structures, strict=True)).items()
        }
        self._assemblers = [assemblers[key] for key in keys]

    def factorise_jacobians(
        self, candidates: Iterable[tuple[list[int], list[Floats]]], **options: Any
    ) -> list[SharedJacobian]:
        """Return the distinct Jacobians among the `candidates`.

        Each candidate has the indices of experiments that are known to share a Jacobian, and its
        derivatives. `options` are passed to `JacobianAssembler`.
        """
        jacobians: list[SharedJacobian] = []
        for experiments, derivatives in candidates:
            assembler = self._assemblers[experiments[0]]
            for jacobian in jacobians:
                if self._assemblers[jacobian.experiments[0]] is assembler and are_equal(
                    jacobian.derivatives, derivatives
                ):
                    jacobian.experiments.extend(experiments)
                    break
            else:
                structure, factor = (
                    self._structures[experiments[0]],
                    assembler(derivatives, **options),
                )
                jacobians.append(SharedJacobian([*experiments], structure, derivatives, factor))
        return jacobians


def stack_factorisations(factors: Sequence[tuple[list[int], Factorisation]]) -> Factorisation:
    """Return the block-diagonal factorisation with each factor at its indices of experiments."""
    experiment_count = sum(len(experiments) for experiments, _ in factors)

    def solve_blocks(is_transposed: bool, rhs: Floats) -> Floats:
        """Return the solution for the vector or the columns `rhs`, with one call of each factor."""
        blocks = rhs.reshape(experiment_count, len(rhs) // experiment_count, -1)
        solution, nonzero_mask = np.zeros(blocks.shape), np.asarray(blocks.any(axis=(1, 2)))
        for experiments, factor in factors:
            if indices := [i for i in experiments if nonzero_mask[i]]:
                columns = blocks[indices].swapaxes(0, 1)
                result = factor.select_solver(is_transposed)(columns.reshape(len(columns), -1))
                solution[indices] = result.reshape(columns.shape).swapaxes(0, 1)
        return solution.reshape(rhs.shape)

    return Factorisation(partial(solve_blocks, False), partial(solve_blocks, True))
