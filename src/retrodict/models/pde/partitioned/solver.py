"""One process's share of a partitioned solve. All processes call the same methods in step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from retrodict.errors import SolveError
from retrodict.models.layout import Layout
from retrodict.models.pde.iterative import explain_failure
from retrodict.models.pde.partitioned.device_kernels import DeviceKernels
from retrodict.models.pde.partitioned.kernels import HostKernels, Kernels
from retrodict.models.pde.partitioned.preconditioning import (
    PartitionedJacobian,
    build_partitioned_preconditioner,
)
from retrodict.models.pde.partitioned.subdomains import Subdomain
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.homotopy import follow_homotopy
from retrodict.numerics.krylov import Krylov, solve_newton_krylov
from retrodict.numerics.linear import Solve
from retrodict.numerics.partition.collectives import Communicator
from retrodict.numerics.partition.device_space import DeviceSpace
from retrodict.numerics.partition.placement import find_device
from retrodict.numerics.partition.space import PartitionedSpace
from retrodict.storage.deferred_state import DeferredState
from retrodict.storage.store import StoredArray

StateSource = Floats | DeferredState  # this process's rows of a state, or how to read them


@dataclass
class _Solution:
    """The states at `x` that the caller refers to: u, and then any du/dx."""

    x: Floats
    states: list[Array]
    linear_solvers: dict[bool, Solve]  # at u, by whether the Jacobian is transposed


class SubdomainSolver:
    """Solves with the rows of `subdomain`, on the JAX device called `device_name` or in NumPy.

    States stay here, under keys that the caller chooses, until it releases them.
    """

    def __init__(
        self, subdomain: Subdomain, layout: Layout, device_name: str, communicator: Communicator
    ) -> None:
        form, boundaries, self._halo_width = subdomain
        assert isinstance(form.solver, Krylov)
        self._kernels: Kernels
        if (device := find_device(device_name, communicator.rank)) is None:
            self._space = PartitionedSpace(boundaries, communicator)
            self._kernels = HostKernels(form, layout)
        else:
            self._space = DeviceSpace(boundaries, communicator, device)
            self._kernels = DeviceKernels(form, layout, device)
        self._initial = self._space.convert_vector(self._remove_halos(form.initial))
        preconditioner = partial(build_partitioned_preconditioner, form.solver)
        self._krylov = replace(form.solver, preconditioner=preconditioner, _space=self._space)
        self._layout, self._transposed_outputs = layout, form.outputs.T
        self._solutions: dict[int, _Solution] = {}

    def _add_halos(self, vector: Array) -> Array:
        """Return `vector` with the halos of the neighbouring processes."""
        return self._space.add_halos(vector, self._halo_width)

    def _remove_halos(self, vector: Array) -> Array:
        """Return this process's rows of `vector`."""
        return self._space.remove_halos(vector, self._halo_width)

    def _read_state(self, source: StateSource) -> Array:
        """Return this process's rows of the state `source`."""
        if isinstance(source, DeferredState):
            source = source.read_rows(self._space.rows, self._space.find_max)
        return self._space.convert_vector(source)

    def _build_linearisation(
        self, x: Floats, offset: Array | None, u: Array
    ) -> tuple[Array, Callable[[], PartitionedJacobian]]:
        """Return R(u; x) minus any `offset`, and a function that builds the Jacobian."""
        residual, build_local = self._kernels.build_linearisation(self._add_halos(u), x)
        residual = self._remove_halos(residual)
        return (
            residual if offset is None else residual - offset,
            lambda: PartitionedJacobian(build_local(), self._space, self._halo_width),
        )

    def _compute_max_step(self, u: Array, du: Array) -> np.float64:
        """Return the fraction of `du`, at most 1, that keeps all of `u` within its bounds."""
        step = self._kernels.compute_max_step(self._add_halos(u), self._add_halos(du))
        return self._space.communicator.gather_values(step).min()

    def _run_newton(self, x: Floats, start: Array, offset: Array | None) -> tuple[Array, bool]:
        """Solve R(u; x) = `offset` from `start`. Return the state and whether it converged."""
        system: Any = _System(partial(self._build_linearisation, x, offset), self._compute_max_step)
        return solve_newton_krylov(system, start, self._krylov)

    def _iter_starting_states(self, guess: StateSource | None) -> Iterator[Array]:
        """Yield any `guess`, limited to the bounds of the state, and then the initial state."""
        if guess is not None:
            change = self._read_state(guess) - self._initial
            step = float(self._compute_max_step(self._initial, change))
            start = self._space.add_multiple(self._initial, step, change)
            del change
            yield start
        yield self._initial

    def _solve_state(self, x: Floats, guess: StateSource | None) -> Array:
        """Return the state at `x`, trying `guess`, then the initial state, then homotopy."""
        for start in self._iter_starting_states(guess):
            u, is_converged = self._run_newton(x, start, None)
            if is_converged:
                return u
        initial_residual = self._build_linearisation(x, None, self._initial)[0]
        with explain_failure(self._layout, x):
            u = follow_homotopy(partial(self._run_newton, x), self._initial, initial_residual)
            if u is None:
                raise SolveError
        return u

    def _solve_linear(
        self, solution: _Solution, rhs: Array, is_transposed: bool, tolerance: float = 0.0
    ) -> Array:
        """Return the solution for `rhs` with the Jacobian at `solution`, or with its transpose."""
        if is_transposed not in solution.linear_solvers:
            jacobian = self._build_linearisation(solution.x, None, solution.states[0])[1]()
            krylov = replace(self._krylov, tolerance=max(self._krylov.tolerance, tolerance))
            solution.linear_solvers[is_transposed] = krylov(
                jacobian.T if is_transposed else jacobian
            )
        return solution.linear_solvers[is_transposed](rhs)

    def _solve_tangent(self, solution: _Solution, v: Floats, tolerance: float = 0.0) -> Array:
        """Return the change of the state at `solution` for the change `v` of the parameters."""
        forcing = self._kernels.apply_forcing(self._add_halos(solution.states[0]), solution.x, -v)
        return self._solve_linear(solution, self._remove_halos(forcing), False, tolerance)

    def _solve_adjoint(self, solution: _Solution, weights: Floats) -> Array:
        """Return the adjoint state at `solution` for `weights` on the linear outputs."""
        rhs = self._space.convert_vector(self._transposed_outputs @ weights)
        return self._solve_linear(solution, rhs, True)

    def _compute_outputs(self, vector: Array) -> Floats:
        """Return the linear outputs of the partitioned `vector`."""
        return self._space.sum_parts(self._kernels.apply_outputs(vector))

    def release_solutions(self, keys: Iterable[int]) -> None:
        """Forget the states under `keys`."""
        for key in keys:
            self._solutions.pop(key, None)

    def solve_point(
        self, key: int, x: Floats, tangent_tolerance: float | None, guess: StateSource | None
    ) -> Floats:
        """Keep u at `x` under `key`, and with a `tangent_tolerance` du/dx too.

        Return the linear outputs of each, in columns.
        """
        solution = _Solution(x, [self._solve_state(x, guess)], {})
        if tangent_tolerance is not None:
            for index in range(len(x)):
                direction = np.eye(1, len(x), index)[0]
                solution.states.append(self._solve_tangent(solution, direction, tangent_tolerance))
            solution.linear_solvers.clear()
        self._solutions[key] = solution
        return np.column_stack([self._compute_outputs(state) for state in solution.states])

    def get_state(self, key: int, index: int) -> Floats:
        """Return this process's rows of state `index` under `key`."""
        return np.asarray(self._solutions[key].states[index])

    def write_state(self, key: int, index: int, array: StoredArray, vector_index: int) -> None:
        """Write this process's rows of state `index` under `key` as a vector of `array`."""
        array.write_rows(vector_index, self._space.rows.start, self.get_state(key, index))

    def solve_tangent(self, key: int, v: Floats) -> Floats:
        """Return this process's rows of the change of the state under `key` for the change `v`."""
        return np.asarray(self._solve_tangent(self._solutions[key], v))

    def solve_adjoint(self, key: int, weights: Floats) -> Floats:
        """Return this process's rows of the adjoint state under `key`, for output `weights`."""
        return np.asarray(self._solve_adjoint(self._solutions[key], weights))

    def apply_jacobian(self, key: int, v: Floats) -> Floats:
        """Return the change of the linear outputs under `key` for the change `v` of x."""
        return self._compute_outputs(self._solve_tangent(self._solutions[key], v))

    def apply_adjoint(self, key: int, weights: Floats) -> Floats:
        """Return the gradient in x of the linear outputs under `key`, times `weights`."""
        solution = self._solutions[key]
        adjoint = self._solve_adjoint(solution, weights)
        # With zeros in the halos, each equation counts on one process only.
        adjoint = self._space.add_halos(adjoint, self._halo_width, exchanges_values=False)
        u = self._add_halos(solution.states[0])
        return -self._space.sum_parts(
            self._kernels.apply_forcing_transposed(u, solution.x, adjoint)
        )

    def compute_relative_residual(self, x: Floats, state: StateSource) -> float:
        """Return the norm of the residual at `state`, over that of the size of its summands."""
        vectors = self._kernels.compute_residual_and_scale(
            self._add_halos(self._read_state(state)), x
        )
        residual_norm, scale_norm = (
            self._space.compute_norm(self._remove_halos(v)) for v in vectors
        )
        return float(residual_norm / (scale_norm + 1e-300))


@dataclass(frozen=True)
class _System:
    """The two functions of a `Linearisable`."""

    build_linearisation: Callable[[Array], tuple[Array, Callable[[], PartitionedJacobian]]]
    compute_max_step: Callable[[Array, Array], np.float64]
