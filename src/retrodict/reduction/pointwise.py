"""Evaluation of a term at its points, computed on demand from the snapshots' states."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.pde.physics import Physics
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.numerics.partition.device_blocks import get_column, join_columns
from retrodict.reduction.terms import apply_derivatives, build_test_matrices
from retrodict.storage.row_blocks import (
    Matrix,
    apply_operator,
    build_mapped_matrix,
    create_empty_matrix,
    multiply_transposed,
    sum_row_blocks,
)


class SnapshotLocation(NamedTuple):
    """A snapshot's parameters, its tangent directions and its position in the snapshot matrix.

    Its columns are the state, followed by the state's change along each of `steps`.
    """

    x: Floats
    steps: Floats  # (dim, tangents)
    state_column: int


@dataclass(frozen=True)
class TermEvaluator:
    """A term with its pointwise function, evaluated on snapshot matrices by row blocks."""

    term: Term
    physics: Physics

    def gather_state_inputs(self, columns: Matrix) -> list[Matrix]:
        """Return each state input of the term for `columns`, shape (points, columns)."""
        return [apply_operator(d, columns) for d in self.term.state]

    def assemble_inputs(self, points: slice | Ints, states: Sequence[Floats], x: Floats) -> Floats:
        """Return the inputs w at `points`, from the state inputs `states` there and `x`."""
        fields = self.term.interpolate_fields(self.physics.layout, x, points, is_change=False)
        xp = get_backend(states[0]).xp if len(states) else np
        return xp.vstack([*states, fields, self.term.constants[:, points]])

    def compute_derivatives(
        self, points: slice | Ints, states: Sequence[Floats], x: Floats
    ) -> Floats:
        """Return ∂f/∂(state inputs) at `points`, with zero for any that is not finite."""
        derivatives = self.physics.evaluate("slopes", self.assemble_inputs(points, states, x), x)
        return get_backend(derivatives).xp.nan_to_num(
            derivatives[:, : len(states)], posinf=0, neginf=0
        )

    def compute_snapshots(
        self,
        columns: Matrix,
        locations: Sequence[SnapshotLocation],
        centre: SnapshotLocation | None,
    ) -> Matrix:
        """Return f and its tangents at `locations`, shape (points, components × columns).

        If `centre` is not None, the linear part at that snapshot is subtracted.
        """
        term, physics, column_count = self.term, self.physics, columns.shape[1]

        def evaluate_block(rows: slice, empty_block: Floats, *state_inputs: Floats) -> Floats:
            """Return the snapshots at the points `rows`, from the `state_inputs` there."""
            if isinstance(empty_block, jax.Array):
                return self._evaluate_on_device(
                    rows, state_inputs, locations, centre, empty_block.device
                )
            values = np.empty((len(term.test), column_count, rows.stop - rows.start))
            for x, steps, column in locations:
                w = self.assemble_inputs(rows, [d[:, column] for d in state_inputs], x)
                values[:, column] = physics.evaluate("values", w, x)
                if steps.size:
                    tangents = slice(column + 1, column + 1 + steps.shape[1])
                    fields = term.interpolate_fields(physics.layout, steps, rows)
                    input_changes = np.concatenate(
                        [*(d[None, :, tangents] for d in state_inputs), fields]
                    )
                    changes = physics.compute_tangents(w, x, input_changes, steps)
                    values[:, tangents] = changes.swapaxes(1, 2)
                    if not np.isfinite(values[:, tangents].sum()):  # a derivative may not exist
                        np.nan_to_num(values[:, tangents], copy=False, posinf=0, neginf=0)
            if centre is not None and state_inputs:
                derivatives = self.compute_derivatives(
                    rows, [d[:, centre.state_column] for d in state_inputs], centre.x
                )
                values -= apply_derivatives(derivatives, np.array(state_inputs)).swapaxes(1, 2)
            return values.reshape(-1, values.shape[2]).T

        return build_mapped_matrix(
            evaluate_block,
            len(term.test) * column_count,
            create_empty_matrix(term.point_count, columns),
            *self.gather_state_inputs(columns),
        )

    def _evaluate_on_device(
        self,
        rows: slice,
        state_inputs: Sequence[Array],
        locations: Sequence[SnapshotLocation],
        centre: SnapshotLocation | None,
        device: Any,
    ) -> Array:
        """Return the block `rows` of `compute_snapshots`, from `state_inputs` on `device`."""
        physics, columns = self.physics, list[Array]()

        def get_states(column: int) -> list[Array]:
            """Return each state input of the snapshot matrix's `column`."""
            return [get_column(d, column) for d in state_inputs]

        for x, steps, column in locations:
            w = jax.device_put(self.assemble_inputs(rows, get_states(column), x), device)
            stacked = physics.evaluate("both", w, x)
            columns.append(stacked[:, 0])
            for tangent_column, step in enumerate(steps.T, column + 1):
                fields = self.term.interpolate_fields(physics.layout, step, rows)
                input_changes = jnp.vstack([*get_states(tangent_column), fields])
                change = physics.evaluate("push", w, x, step) + (
                    stacked[:, 1:] * input_changes
                ).sum(1)
                columns.append(jnp.nan_to_num(change, posinf=0, neginf=0))
        if centre is not None and state_inputs:
            derivatives = self.compute_derivatives(rows, get_states(centre.state_column), centre.x)
            for column, values in enumerate(columns):
                columns[column] = values - (derivatives * jnp.vstack(get_states(column))).sum(1)
        return join_columns([values[i] for i in range(physics.components) for values in columns])

    def project_linearisation(self, state: Matrix, x: Floats, frame: Matrix) -> Floats:
        """Return frameᵀ E S D frame, with the derivatives S at `state` and `x`."""
        input_count = len(self.term.state)

        def project_block(rows: slice, *blocks: Floats) -> Floats:
            """Return the contribution of the points `rows`."""
            state_inputs = blocks[:input_count]
            frame_inputs = blocks[input_count : 2 * input_count]
            tests = blocks[2 * input_count :]
            derivatives = self.compute_derivatives(rows, [d[:, 0] for d in state_inputs], x)
            changes = (reduce(add, map(mul, row[..., None], frame_inputs)) for row in derivatives)
            return np.sum(
                [multiply_transposed(t, f) for t, f in zip(tests, changes, strict=True)], axis=0
            )

        if not input_count:
            return np.zeros((frame.shape[1],) * 2)
        return sum_row_blocks(
            project_block,
            *self.gather_state_inputs(state),
            *self.gather_state_inputs(frame),
            *build_test_matrices(self.term, frame),
        )
