"""Batched reduced solves. Points that share an anchor iterate together, by matrix products."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.numerics.arrays import Array, Floats, Ints, pad_array
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.compiling import RowLoop
from retrodict.numerics.threads import use_single_thread
from retrodict.reduction.online import (
    AnchoredNewton,
    OnlineArrays,
    compute_monomials,
    to_anchor_coordinates,
)
from retrodict.reduction.parts import BatchSolver, OutputMap

DEFAULT_LANE_COUNT = 64
MAX_BATCH_POINTS = 2**16
MAX_DISTANCE_ELEMENTS = 2**16  # so that they stay in the processor's cache
FIT_POINTS_PER_COEFFICIENT = 3  # of a predictor

Operands = tuple[OnlineArrays, OutputMap]


@lru_cache(maxsize=8)
def _build_row_loops(
    solver: AnchoredNewton, width: int, lane_count: int
) -> tuple[RowLoop, RowLoop]:
    """Return the frozen-Jacobian loop and the damped Newton loop, which give y followed by a.

    The loops are cached, so that models of equal sizes share their compiled code.
    """

    def solve_tile(operands: Operands, rows: Array) -> Array:
        """Return [y, a] for `rows` of [anchor index, x] that share one anchor."""
        (online, output_map), x = operands, rows[:, 1:]
        a = solver.solve_frozen(online, rows[0, 0].astype(int), x.T)
        return jnp.hstack([jax.vmap(output_map.compute_data, (1, 0))(a, x), a.T])

    def solve_damped(operands: Operands, x: Array) -> Array:
        """Return [y, a] at `x` by damped Newton."""
        online, output_map = operands
        a = solver.solve_damped(online, x)
        return jnp.concatenate([output_map.compute_data(a, x), a])

    return RowLoop(solve_tile, width * lane_count // 4), RowLoop(
        solve_damped, width, optimise_runtime=False
    )


class AnchoredBatchSolver(BatchSolver):
    """Solves one reduced model, with the arrays `host_arrays`, at many points.

    `output_map` gives the data. A tile holds `lane_count` points of one anchor.
    """

    def __init__(
        self,
        solver: AnchoredNewton,
        host_arrays: OnlineArrays,
        output_map: OutputMap,
        lane_count: int = DEFAULT_LANE_COUNT,
    ) -> None:
        self.host_arrays, self._output_map, self._lane_count = host_arrays, output_map, lane_count
        self._data_count = prod(output_map.shape)
        self._tile_loop, self._damped_loop = _build_row_loops(
            solver, self._data_count + len(host_arrays.projection.source), lane_count
        )

    @cached_property
    def operands(self) -> Operands:
        with use_double_precision():
            return jax.device_put((self.host_arrays, self._output_map))

    def compile_loops(self) -> None:
        """Compile both loops concurrently, since XLA uses one core for each."""
        x, arrays = self.host_arrays.projection.anchor_x[:1], self.operands

        def compile_damped_loop() -> None:
            """Compile the damped Newton loop by calling it with no rows."""
            with use_double_precision():
                self._damped_loop(arrays, x[:0])

        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(compile_damped_loop)
            if self.host_arrays.frozen is not None:
                self._solve_frozen(x, np.zeros(1, np.intp), slice(1))
            future.result()

    def compute_outputs(self, inputs: Floats) -> Floats:
        with use_single_thread():
            return self._solve_rows(inputs, slice(self._data_count))

    def solve_coefficients(self, inputs: Floats) -> Floats:
        return self._solve_rows(inputs, slice(self._data_count, None))

    def _solve_rows(self, x: Floats, columns: slice) -> Floats:
        """Return the `columns` of [y, a], by damped Newton where the frozen iteration fails."""
        if self.host_arrays.frozen is None or not len(x):
            return self._damped_loop(self.operands, x)[:, columns]
        chunks = [x[i : i + MAX_BATCH_POINTS] for i in range(0, len(x), MAX_BATCH_POINTS)]
        results = [
            self._solve_frozen(chunk, self._find_nearest_anchors(chunk), columns)
            for chunk in chunks
        ]
        result = results[0] if len(results) == 1 else np.concatenate(results)
        if (failed_mask := np.isnan(result[:, 0])).any():
            result[failed_mask] = self._damped_loop(self.operands, x[failed_mask])[:, columns]
        return result

    def _find_nearest_anchors(self, x: Floats) -> Ints:
        """Return the index of the nearest anchor to each row of `x`."""
        mean_centre = self.host_arrays.centres.mean(axis=1)
        centres = self.host_arrays.centres - mean_centre[:, None]
        planes = np.vstack([centres, -(centres**2).sum(axis=0) / 2])
        t = np.column_stack(
            [to_anchor_coordinates(self.host_arrays.projection, x) - mean_centre, np.ones(len(x))]
        )
        block_size = max(1, MAX_DISTANCE_ELEMENTS // planes.shape[1])
        return np.concatenate(
            [(t[i : i + block_size] @ planes).argmax(axis=1) for i in range(0, len(t), block_size)]
        )

    def _solve_frozen(self, x: Floats, anchor_indices: Ints, columns: slice) -> Floats:
        """Return the `columns` of [y, a] by the frozen iteration about each row's anchor."""
        # Each anchor's points fill whole tiles; its last point is repeated in the spare lanes.
        order = np.argsort(anchor_indices.astype(np.int16), kind="stable")
        counts = np.bincount(anchor_indices)
        slot_counts = self._lane_count * -(-counts // self._lane_count)
        slot_anchors = np.repeat(np.arange(len(counts)), slot_counts)
        ranks = np.arange(len(slot_anchors)) - (np.cumsum(slot_counts) - slot_counts)[slot_anchors]
        group_starts = (np.cumsum(counts) - counts)[slot_anchors]
        slot_points = order[group_starts + np.minimum(ranks, counts[slot_anchors] - 1)]
        slots = np.column_stack([slot_anchors, x.take(slot_points, axis=0)])
        tiles = slots.reshape(-1, self._lane_count, 1 + x.shape[1])
        result, done_count = None, 0
        for chunk in self._tile_loop.iter_results(self.operands, tiles):
            rows = chunk.reshape(-1, chunk.shape[-1])[:, columns]
            result = np.empty((len(x), rows.shape[1])) if result is None else result
            result[slot_points[done_count : (done_count := done_count + len(rows))]] = rows
        assert result is not None
        return result

    def fit_predictors(self) -> None:
        """Replace each anchor's linear prediction by a polynomial fitted to solves around it.

        That halves the steps of a later solve, and changes nothing else.
        """
        projection, anchors = self.host_arrays.projection, self.host_arrays.frozen
        dim, monomial_count = (
            len(projection.scale),
            len(compute_monomials(self.host_arrays.centres)),
        )
        if anchors is None or (anchor_count := len(anchors.t)) < 2 or monomial_count == 1 + dim:
            return
        # Pad the predictor to its final size first, so that the loop is compiled once.
        anchors = anchors._replace(v=pad_array(anchors.v, monomial_count))
        self.host_arrays = self.host_arrays._replace(frozen=anchors)
        distances = np.linalg.norm(anchors.t[:, None] - anchors.t, axis=-1)
        distances[distances == 0] = np.inf
        fit_radii = np.minimum(distances.min(axis=1) * np.sqrt(dim) / 2, 1.0)
        offsets = np.random.default_rng(0).standard_normal(
            (FIT_POINTS_PER_COEFFICIENT * monomial_count, dim)
        )
        radii = np.linspace(0, 1, len(offsets))[:, None] ** (0.5 / dim)
        offsets *= radii / np.linalg.norm(offsets, axis=1, keepdims=True)
        fit_points = anchors.t[:, None] + fit_radii[:, None, None] * offsets
        t = fit_points.reshape(-1, dim) * projection.scale
        x = np.where(projection.logarithmic_mask, np.exp(t), t)
        a = self._solve_frozen(
            x, np.repeat(np.arange(anchor_count), len(offsets)), slice(self._data_count, None)
        )
        a = a.reshape(anchor_count, len(offsets), -1) - anchors.a[:, None]
        success_mask = np.isfinite(a).all(axis=(1, 2))
        input_matrix = self.host_arrays.input_matrix
        coefficients = (
            np.linalg.pinv(compute_monomials(offsets.T).T) @ a[success_mask] @ input_matrix.T
        ).swapaxes(1, 2)
        coefficients /= compute_monomials(np.outer(np.ones(dim), fit_radii[success_mask])).T[
            :, None
        ]
        coefficients[..., 0] += anchors.v[success_mask, :, 0]
        v = anchors.v.copy()
        v[success_mask] = coefficients
        self.host_arrays = self.host_arrays._replace(
            frozen=anchors._replace(v=v, radius=np.where(success_mask, 1.2 * fit_radii, 0))
        )
        del self.operands
