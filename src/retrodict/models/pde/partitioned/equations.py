"""Equations whose solves run on several processes or on a device, as their caller sees them."""

import weakref
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.form import Form
from retrodict.models.pde.iterative import IterativeEquations
from retrodict.models.pde.partitioned.groups import LocalGroup, ProcessGroup, SolverGroup
from retrodict.models.pde.partitioned.subdomains import build_subdomain, choose_partition
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.guesses import Guess
from retrodict.numerics.partition.placement import find_device
from retrodict.numerics.resource_limits import require_memory
from retrodict.storage.deferred_state import DeferredState
from retrodict.storage.store import StoredArray


class _ResidentSolution:
    """The states that `group` holds under `key`, for as long as this object exists."""

    def __init__(self, group: SolverGroup, key: int, process_count: int) -> None:
        self._group, self._key, self._process_count = group, key, process_count

    def call_method(self, name: str, *arguments: Any) -> list[Any]:
        """Return each process's result of its solver's method `name` for these states."""
        return self._group.call_method(name, [(self._key, *arguments)] * self._process_count)


class _ResidentState:
    """State `index` of `solution`, which has `size` entries. It is a `WritableVector`."""

    def __init__(self, solution: _ResidentSolution, index: int, size: int) -> None:
        self.solution, self._index, self._size = solution, index, size

    def __len__(self) -> int:
        return self._size

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        return np.concatenate(self.solution.call_method("get_state", self._index))

    def write_vector(self, array: StoredArray, vector_index: int) -> None:
        """Have each process write its rows, as the vector `vector_index` of `array`."""
        self.solution.call_method("write_state", self._index, array, vector_index)


class PartitionedEquations(IterativeEquations):
    """Equations that are solved by `form.solver.processes` processes, on the device `device_name`.

    A whole state comes to this process only from `solve` and `linearise_model`. The inherited
    methods that take a whole state compute here, in NumPy.
    """

    def __init__(self, form: Form, layout: Layout, device_name: str) -> None:
        super().__init__(form, layout)
        self.process_count, self._device_name = self.krylov.processes, device_name
        device = find_device(device_name)
        self.device = device if self.process_count == 1 else None
        self._boundaries, self._halo_width = choose_partition(form, self.process_count)
        self._group: SolverGroup | None = None
        self._keys, self._released_keys = count(), list[int]()

    def _start_group(self) -> SolverGroup:
        """Return a new group of solvers."""
        if self._device_name == "cpu":
            require_memory(self.solve_bytes, "A solve of this model", "Use a coarser mesh.")
        subdomains = (
            build_subdomain(self.form, self._boundaries, self._halo_width, rank)
            for rank in range(self.process_count)
        )
        if self.process_count == 1:
            return LocalGroup(next(subdomains), self.layout, self._device_name)
        return ProcessGroup(subdomains, self.layout, self._device_name, self.process_count)

    def _get_group(self) -> SolverGroup:
        """Return a running group, in which the states that nothing refers to are released."""
        if self._group is None or not self._group.is_running:
            if self._group is not None:
                self._group.close()
            self._group = self._start_group()
        keys = [self._released_keys.pop() for _ in range(len(self._released_keys))]
        if keys:
            self._group.call_method("release_solutions", [(keys,)] * self.process_count)
        return self._group

    def _scatter_state(self, state: Guess) -> list[Any]:
        """Return what each process needs of `state`: its own rows, or how to read them."""
        if state is None or isinstance(state, DeferredState):
            return [state] * self.process_count
        whole = np.asarray(state() if callable(state) else state)
        if whole.shape != self.form.initial.shape:
            raise InputError(f"A state has shape {whole.shape}, not {self.form.initial.shape}.")
        return [whole[start:stop] for start, stop in pairwise(self._boundaries)]

    def _solve_linear_outputs(
        self, x: Floats, guess: Guess, tangent_tolerance: float | None
    ) -> tuple[Floats, list[_ResidentState]]:
        """Return the linear outputs of u and any du/dx, in columns, and those states."""
        group, key, x = self._get_group(), next(self._keys), np.array(x, float)
        arguments = [(key, x, tangent_tolerance, part) for part in self._scatter_state(guess)]
        columns = group.call_method("solve_point", arguments)[0]
        solution = _ResidentSolution(group, key, self.process_count)
        weakref.finalize(solution, self._released_keys.append, key)
        size = len(self.form.initial)
        return columns, [_ResidentState(solution, i, size) for i in range(columns.shape[1])]

    def solve_point(
        self, x: Floats, guess: Guess = None, tangent_tolerance: float | None = None
    ) -> tuple[Floats, Sequence[Any]]:
        columns, states = self._solve_linear_outputs(x, guess, tangent_tolerance)
        dy = None if tangent_tolerance is None else columns[:, 1:]
        return self.observe_outputs(columns[:, 0], x, dy), states

    def solve(self, x: Floats, guess: Floats | None = None) -> Floats:
        return np.asarray(self._solve_linear_outputs(x, guess, None)[1][0])

    def compute_relative_residual(
        self, state: Guess, x: Floats, fixed: Ints, blocks: Sequence[Ints | slice]
    ) -> float:
        arguments = [(x, part) for part in self._scatter_state(state)]
        return self._get_group().call_method("compute_relative_residual", arguments)[0]

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        columns, (state,) = self._solve_linear_outputs(x, guess, None)
        call_method = state.solution.call_method
        linear = Linearisation(
            columns[:, 0],
            lambda v: call_method("apply_jacobian", np.asarray(v, float))[0],
            lambda weights: call_method("apply_adjoint", np.asarray(weights, float))[0],
            np.asarray(state),
            solve_adjoint=lambda weights: np.concatenate(call_method("solve_adjoint", weights)),
            solve_tangent=lambda v: np.concatenate(call_method("solve_tangent", v)),
        )
        return self.observe_linearisation(linear, x)
