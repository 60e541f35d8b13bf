"""A balance law traced for the whole grid, with each cell's properties evaluated once.

The *sites* are the cells, followed by the faces with fixed values. A state has shape
(unknowns, cells).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from retrodict.fvm.definitions import Values, merge_signatures
from retrodict.fvm.grid import concatenate_faces
from retrodict.fvm.law import BalanceLaw
from retrodict.models.layout import Layout
from retrodict.models.pde.unsteady.model import TIME_ARGUMENT
from retrodict.models.tracing.scalarised import map_columns, stack_columns
from retrodict.numerics.arrays import Array, Ints
from retrodict.numerics.kernel_loops import materialise_arrays, sum_rows


class _Contribution(NamedTuple):
    """`evaluate(quantities, index, context)` at each point, from the quantities at its `sites`."""

    evaluate: Callable[..., Array]
    sites: Ints  # (points, 1), or (points, 2) for the two sides of a face

    def gather_columns(self, columns: Sequence[Array]) -> list[Array]:
        """Return the sites' `columns` at the points, for one side after the other."""
        indexers = [
            slice(len(sites)) if np.array_equal(sites, np.arange(len(sites))) else sites
            for sites in self.sites.T
        ]
        return [c[indexer] if np.ndim(c) else c for indexer in indexers for c in columns]

    def evaluate_rows(self, unpack: Any, context: Values, rows: Array, index: Array) -> Array:
        """Return the value at the point `index[0]`, from its sites' flat quantities `rows`."""
        is_face = self.sites.shape[1] == 2
        quantities = jax.vmap(unpack)(rows.reshape(2, -1)) if is_face else unpack(rows)
        return self.evaluate(quantities, index[0], context)


class BalanceAssembler:
    """Traces M and F of `law` for the parameters in `layout`. `law` must have storage.

    The Jacobian is a list of blocks, which couple the cells `block_rows` to `block_columns`.
    """

    def __init__(self, law: BalanceLaw, layout: Layout) -> None:
        self._law, self._layout, self._field_count = law, layout, len(law.unknowns)
        grid, boundary_faces = law.grid, [boundary.faces for boundary in law.boundaries]
        cells = np.arange(grid.cell_count)
        faces = concatenate_faces([grid.connections, *boundary_faces])
        interior, interior_count = grid.connections.cells, len(grid.connections.areas)
        self._cell_count, self._interior_count = len(cells), interior_count
        self._site_cells = np.r_[cells, faces.cells[interior_count:, 0]]
        self._site_positions = np.vstack([grid.centres, faces.centres[interior_count:]])
        face_sites = faces.cells.copy()
        face_sites[interior_count:, 1] = np.arange(len(cells), len(self._site_cells))
        contributions = [
            _Contribution(law.compute_storage, cells[:, None]),
            _Contribution(lambda q, i, context: law.compute_flow(q, faces, i, context), face_sites),
            *(_Contribution(partial(law.compute_inflow, s), s.cells[:, None]) for s in law.sources),
        ]
        self._contributions = [item for item in contributions if len(item.sites)]
        assert law.storage is not None
        parts: list[Any] = [law.storage, law.flux, *law.sources]
        self._names = merge_signatures(part.signature for part in parts).names
        source_cells = [source.cells for source in law.sources]
        # A flow enters the equation of its first cell, and with the opposite sign that of a second.
        self._flow_rows = np.concatenate([faces.cells[:, 0], interior[:, 1], *source_cells])
        face_rows = np.repeat(np.r_[faces.cells[:, 0], interior[:, 1]], 2)
        face_columns = np.vstack([faces.cells, interior]).ravel()
        self.block_rows, self.block_columns = (
            np.concatenate([cells, indices, *source_cells]) for indices in (face_rows, face_columns)
        )

    def _build_context(self, x: Array, t: Array) -> Values:
        """Return the parameters in `x` by name, and the time."""
        return {TIME_ARGUMENT: t} | self._layout.unpack_arguments(x, self._layout.argument_shapes)

    def _compute_boundary_states(self, context: Values, u: Array) -> Array:
        """Return the unknowns on the faces with fixed values, shape (unknowns, faces)."""
        law, states = self._law, [jnp.empty((self._field_count, 0))]
        for boundary in law.boundaries:
            cells = boundary.faces.cells[:, 0]
            compute_state = partial(law.compute_boundary_state, boundary, context=context)
            states.append(jax.vmap(compute_state, (0, 1), 1)(np.arange(len(cells)), u[:, cells]))
        return jnp.hstack(states)

    def _evaluate_sites(
        self, context: Values, states: Array, with_derivatives: bool
    ) -> tuple[list[Array], Callable[[Array], Values]]:
        """Return the columns of the quantities at the sites, and the function that unpacks a row.

        Any derivatives by one unknown after another follow the quantities.
        """
        law, unpackers, masks = self._law, [], []

        def evaluate_site(u: Array, cell: Array, position: Array) -> Array:
            """Return the flat quantities at one site."""
            quantities = law.evaluate_cell(self._names, u, cell, context, position)
            row, unpack = ravel_pytree(quantities)
            unpackers.append(lambda values: unpack(values.astype(row.dtype)))
            for name in sorted(quantities):  # which is the order of the row
                size = sum(map(np.size, jax.tree.leaves(quantities[name])))
                masks.extend([law.depends_on_unknowns(name)] * size)
            return row.astype(float)

        def differentiate_site(u: Array, *location: Array) -> Array:
            """Return the flat quantities at one site, and their derivatives."""
            seeds = np.eye(self._field_count)
            return _push_directions(lambda u: evaluate_site(u, *location), u, seeds).ravel()

        # `map_columns` would be slower here, since properties are often read from tables.
        rows = jax.vmap(differentiate_site if with_derivatives else evaluate_site)(
            states.T, self._site_cells, self._site_positions
        )
        if not with_derivatives:
            return rows, unpackers[0]
        nonzero_mask = [True] * len(masks) + masks * self._field_count
        pairs = zip(materialise_arrays(rows).T, nonzero_mask, strict=True)
        return [column if is_nonzero else np.float64(0) for column, is_nonzero in pairs], unpackers[
            0
        ]

    def _list_outflows(self, flows: Sequence[Array]) -> list[Array]:
        """Return the values `flows` of the faces and the sources, signed for `_flow_rows`."""
        outflows = []
        for item, values in zip(self._contributions[1:], flows, strict=True):
            is_face = item.sites.shape[1] == 2
            outflows += [values, -values[: self._interior_count]] if is_face else [-values]
        return outflows

    def _concatenate_outflows(self, flows: Sequence[Array]) -> Array:
        """Return the outflow of each of `_flow_rows`, shape (rows, equations)."""
        return jnp.concatenate([jnp.empty((0, self._field_count)), *self._list_outflows(flows)])

    def apply_update(self, u: Array, du: Array) -> Array:
        """Return the state `u` + `du`, after the limiter and the bounds."""
        columns = map_columns(self._law.apply_update, list(u), list(du))
        return materialise_arrays(stack_columns(columns, self._cell_count))

    def compute_balance(self, x: Array, t: Array, u: Array) -> Array:
        """Return M and F, shape (2, equations, cells). This is differentiable in `x`."""
        context = self._build_context(x, t)
        states = jnp.hstack([u, self._compute_boundary_states(context, u)])
        rows, unpack = self._evaluate_sites(context, states, False)
        values = [
            jax.vmap(partial(item.evaluate_rows, unpack, context))(
                rows[item.sites].reshape(len(item.sites), -1), np.arange(len(item.sites))[:, None]
            )
            for item in self._contributions
        ]
        outflows = self._concatenate_outflows(values[1:])
        flow = jax.ops.segment_sum(outflows, self._flow_rows, self._cell_count)
        return jnp.stack([values[0].T, flow.T])

    def linearise_balance(
        self, x: Array, t: Array, u: Array, weight: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return M, F, ∂M/∂u and the blocks of the Jacobian of `weight` M + F.

        M and F have the shape of `u`, ∂M/∂u has (equations, unknowns, cells), and the blocks have
        (blocks, equations, unknowns).
        """
        context, count = self._build_context(x, t), self._field_count
        # A site depends on one cell, so one tangent for each unknown gives all derivatives.
        seeds = np.broadcast_to(np.eye(count)[..., None], (count, *u.shape))
        boundary = _push_directions(partial(self._compute_boundary_states, context), u, seeds)
        states = materialise_arrays(jnp.hstack([u, boundary[0]]))
        quantities, unpack = self._evaluate_sites(context, states, True)
        values, blocks = [], []
        for item in self._contributions:
            (point_count, side_count), evaluate = (
                item.sites.shape,
                partial(item.evaluate_rows, unpack, context),
            )
            columns = map_columns(
                partial(_differentiate_point, evaluate, side_count, count),
                item.gather_columns(quantities),
                [np.arange(point_count)],
            )
            columns = _materialise_columns(columns)
            values.append(stack_columns(columns[:count], point_count, 1))
            derivatives = stack_columns(columns[count:], point_count, 1)
            derivatives = derivatives.reshape(point_count, side_count, count, count)
            if side_count == 2:
                derivatives = self._chain_boundary_states(derivatives, boundary[1:])
            blocks.append(derivatives)
        flow = sum_rows(self._concatenate_outflows(values[1:]), self._flow_rows, self._cell_count)
        parts = [weight * blocks[0], *self._list_outflows(blocks[1:])]
        jacobian = jnp.concatenate([part.reshape(-1, count, count) for part in parts])
        return values[0].T, flow.T, blocks[0][:, 0].transpose(1, 2, 0), jacobian

    def _chain_boundary_states(self, derivatives: Array, state_derivatives: Array) -> Array:
        """Return the faces' `derivatives`, with those by a boundary's state made its cell's.

        `state_derivatives` has shape (unknowns of the cell, unknowns on the face, boundary faces).
        """
        factors = state_derivatives.T[:, None]
        products = derivatives[self._interior_count :, 1, :, :, None] * factors
        chained = jnp.where(factors == 0, 0, products).sum(axis=2)
        start = self._interior_count, 1, 0, 0
        return jax.lax.dynamic_update_slice(derivatives, chained[:, None], start)


def _materialise_columns(columns: Sequence[Array]) -> list[Array]:
    """Return `columns`, with each traced vector stored once."""
    traced = {id(c): c for c in columns if isinstance(c, jax.Array) and c.ndim}
    stored = dict(zip(traced, materialise_arrays(list(traced.values())), strict=True))
    return [stored.get(id(column), column) for column in columns]


def _push_directions(function: Callable[[Array], Array], point: Array, directions: Array) -> Array:
    """Return `function(point)` and its derivative along each of `directions`, stacked."""
    value, derivatives = jax.vmap(
        lambda direction: jax.jvp(function, (point,), (direction,)), out_axes=(None, 0)
    )(directions)
    return jnp.concatenate([value[None], derivatives])


def _differentiate_point(
    evaluate: Callable[[Array, Array], Array],
    side_count: int,
    field_count: int,
    quantities: Array,
    index: Array,
) -> Array:
    """Return `evaluate(rows, index)`, followed by its derivatives (sides, equations, unknowns).

    For each side, the flat `quantities` hold the row and then its derivative by each unknown.
    """
    quantities = quantities.reshape(side_count, 1 + field_count, -1)
    side_mask = np.eye(side_count, dtype=bool)[:, None, :, None]
    directions = jnp.where(side_mask, quantities[:, 1:, None], 0)
    results = _push_directions(
        lambda rows: evaluate(rows.ravel(), index),
        quantities[:, 0],
        directions.reshape(side_count * field_count, side_count, -1),
    )
    derivatives = results[1:].reshape(side_count, field_count, field_count).swapaxes(1, 2)
    return jnp.concatenate([results[0], derivatives.ravel()])
