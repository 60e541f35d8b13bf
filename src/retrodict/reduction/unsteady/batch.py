"""Batched integration of a transient reduced model. Trajectories step together, in lanes."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import jax
import numpy as np

from retrodict.numerics.arrays import Array, Floats, pad_array
from retrodict.reduction.output_maps import TimeSeriesOutputs
from retrodict.reduction.parts import BatchSolver
from retrodict.reduction.unsteady.arrays import TransientProjection, pad_projection
from retrodict.reduction.unsteady.online import ReducedTimeIntegrator

MAX_LANES, MAX_SERIAL_ROWS = 32, 3
MAX_LANE_ELEMENTS = 2**22  # of the trajectories that step together

Operands = tuple[TransientProjection, TimeSeriesOutputs]


@lru_cache(maxsize=16)
def _build_row_solver(integrator: ReducedTimeIntegrator, is_robust: bool, final_state: bool) -> Any:
    """Return a compiled map from rows of x to y or, with `final_state`, to the last a.

    It is cached, so that models of equal sizes share it.
    """

    def solve_row(operands: Operands, x: Array) -> Array:
        """Return the result at one `x`."""
        projection, output_map = operands
        integrate = integrator.integrate_newton if is_robust else integrator.integrate_fixed_point
        last_node = len(projection.times) - 1 if final_state else integrator.last_node
        path = integrate(projection, x, last_node)
        return path[-1] if final_state else output_map.compute_data(path, x)

    def solve_rows(operands: Operands, x: Array) -> Array:
        """Return the result at each row of `x`."""
        if len(x) == 1:
            return solve_row(operands, x[0])[None]
        return jax.vmap(solve_row, (None, 0))(operands, x)

    return jax.jit(solve_rows)


class TransientBatchSolver(BatchSolver):
    """Integrates `projection` at many points, by damped Newton where the fixed point fails.

    With `pad_arrays` the model is temporary and always solves in lanes, since compiling for a
    single row would take longer than the unused lanes do.
    """

    def __init__(
        self,
        integrator: ReducedTimeIntegrator,
        projection: TransientProjection,
        output_map: TimeSeriesOutputs,
        pad_arrays: bool,
    ) -> None:
        self._integrator, self._is_padded = integrator, pad_arrays
        self._data_count = prod(output_map.shape)
        if pad_arrays:
            projection = pad_projection(projection)
            matrix = pad_array(output_map.matrix, len(projection.linear))
            output_map = replace(output_map, matrix=matrix)
        self._operands: Operands = jax.device_put((projection, output_map))
        max_lane_count = int(np.clip(MAX_LANE_ELEMENTS // projection.source.size, 1, MAX_LANES))
        self._lane_count = max_lane_count // (1 + pad_arrays) or 1

    @property
    def operands(self) -> Operands:
        return self._operands

    def compute_outputs(self, inputs: Floats) -> Floats:
        return self._solve_rows(inputs, False)

    def solve_coefficients(self, inputs: Floats) -> Floats:
        return self._solve_rows(inputs, True)

    def _solve_rows(self, x: Floats, final_state: bool) -> Floats:
        """Return y or, with `final_state`, the last a at each row of `x`; NaN on failure."""
        projection = self._operands[0]
        solve_fast = _build_row_solver(self._integrator, False, final_state)
        lane_count = 1 if len(x) <= MAX_SERIAL_ROWS and not self._is_padded else self._lane_count
        results = np.empty((len(x), len(projection.linear) if final_state else self._data_count))
        for i in range(0, len(x), lane_count):
            batch = x[i : i + lane_count]
            padded_batch = np.resize(batch, (lane_count, x.shape[1]))
            padded_results = np.asarray(solve_fast(self._operands, padded_batch))
            results[i : i + lane_count] = padded_results[: len(batch)]
        for i in np.flatnonzero(np.isnan(results[:, 0])).tolist() if projection.terms else []:
            solve_robustly = _build_row_solver(self._integrator, True, final_state)
            results[i] = solve_robustly(self._operands, x[i, None])[0]
        return results
