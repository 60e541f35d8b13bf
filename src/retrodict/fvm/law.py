"""A balance law on a grid: d/dt (volume × storage) + Σ area × flux = sources, in each cell.

Every method evaluates one point and is traceable. `u` holds one cell's unknowns, and `context` the
model's parameters and any time `t`. A cell's *quantities* are its unknowns, properties, fields,
`position` and `volume`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.fvm.definitions import (
    Definitions,
    PointwiseFunction,
    Values,
    merge_signatures,
    remove_names,
    require_identifier,
)
from retrodict.fvm.grid import Faces, Grid
from retrodict.fvm.sources import LocatedSource, locate_source
from retrodict.models.base import Signature
from retrodict.models.layout import Layout
from retrodict.models.pde.term import Bounds, parse_bounds
from retrodict.models.pde.unsteady.model import TIME_ARGUMENT
from retrodict.numerics.arrays import Array

CELL_GEOMETRY, FACE_GEOMETRY = ("position", "volume"), ("distance", "distances", "normal")


class FixedBoundary(NamedTuple):
    """The `values` of unknowns on `faces`. An unknown without one has that of the face's cell."""

    faces: Faces
    values: Definitions


class BalanceLaw:
    """The validated arguments of `build_model` that define the equations."""

    def __init__(
        self,
        grid: Grid,
        *,
        unknowns: Any,
        storage: Any,
        flux: Any,
        sources: Any,
        fixed: Any,
        properties: Any,
        fields: Any,
        bounds: Bounds | None,
        limiter: Any,
    ) -> None:
        self.grid = grid
        self.unknowns = _validate_names(unknowns, "unknowns")
        self.fields = _validate_names(fields, "fields")
        if not self.unknowns:
            raise InputError("unknowns must name at least one unknown.")
        self.properties = Definitions(properties, grid.shape, "properties")
        self._require_distinct_names()
        self.quantity_names = {*self.unknowns, *self.fields, *self.properties.names, *CELL_GEOMETRY}
        self.flux = PointwiseFunction(flux, "flux")
        self.storage = None if storage is None else PointwiseFunction(storage, "storage")
        self.limiter = None if limiter is None else PointwiseFunction(limiter, "limiter")
        sources = sources if isinstance(sources, list | tuple) else [sources]
        self.sources = [locate_source(s, grid, f"sources[{i}]") for i, s in enumerate(sources)]
        if not isinstance(fixed := {} if fixed is None else fixed, Mapping):
            raise InputError(f"fixed must be a dictionary by boundary, not {fixed!r:.80}.")
        self.boundaries = [self._build_boundary(name, values) for name, values in fixed.items()]
        self._require_distinct_faces(list(fixed))
        if not isinstance(bounds := {} if bounds is None else bounds, Mapping):
            raise InputError(f"bounds must be a dictionary by unknown, not {bounds!r:.80}.")
        self.bounds = bounds
        self.lower, self.upper = parse_bounds(bounds, Layout(tuple((k, ()) for k in self.unknowns)))
        self._require_valid_arguments()

    def _require_distinct_names(self) -> None:
        """Raise `InputError` if a name has two meanings."""
        meanings = dict.fromkeys((*CELL_GEOMETRY, *FACE_GEOMETRY, TIME_ARGUMENT), "is built in")
        for label, names in [
            ("unknowns", self.unknowns),
            ("fields", self.fields),
            ("properties", self.properties.names),
        ]:
            for name in filter(meanings.__contains__, names):
                raise InputError(f"{label} has the name {name!r}, which {meanings[name]}.")
            meanings |= dict.fromkeys(self.unknowns, "is an unknown")

    def _require_valid_arguments(self) -> None:
        """Raise `InputError` if a function asks for an argument that it cannot have."""
        cell_signatures = [Signature(self.properties.names, (), False)]
        cell_signatures += [self.storage.signature] if self.storage else []
        if TIME_ARGUMENT in self.find_context(merge_signatures(cell_signatures)).names:
            raise InputError(
                "storage and the model's properties cannot depend on t. It is an argument of flux, "
                "of fixed values, and of a source and its own properties."
            )
        if self.limiter and not self.storage:
            raise InputError("limiter= needs storage=, even in a steady model.")
        if self.limiter and (extra := remove_names(self.limiter.signature, self.unknowns).required):
            raise InputError(f"limiter takes {format_names(extra)}, but can have only unknowns.")

    def _build_boundary(self, name: str, values: Any) -> FixedBoundary:
        """Return the boundary `name` with the user's fixed `values`."""
        faces = self.grid.get_boundary(name)
        return FixedBoundary(
            faces, self.define_state(values, faces.areas.shape, f"fixed[{name!r}]")
        )

    def _require_distinct_faces(self, names: Sequence[str]) -> None:
        """Raise `InputError` if the fixed boundaries, called `names`, share a face."""
        owners: dict[bytes, str] = {}
        for name, (faces, _) in zip(names, self.boundaries, strict=True):
            if not faces.centres.size:
                continue
            for row in np.column_stack([faces.cells, faces.centres]):
                if (owner := owners.setdefault(row.tobytes(), name)) != name:
                    raise InputError(
                        f"The fixed boundaries {owner!r} and {name!r} share a face of the cell "
                        f"{row[0]:.0f}."
                    )

    def define_state(self, values: Any, point_shape: tuple[int, ...], label: str) -> Definitions:
        """Return the user's `values` of unknowns. Any other entry must be an argument of one."""
        if len(self.unknowns) == 1 and not isinstance(values, Mapping):
            values = {self.unknowns[0]: values}
        definitions = Definitions(values, point_shape, label)
        used_names = definitions.sort_dependencies(self.unknowns)
        for name in set(definitions.names).difference(used_names):
            raise InputError(
                f"{label} has {name!r}, but the unknowns are {format_names(self.unknowns)}."
                + format_suggestion(name, self.unknowns)
            )
        if not used_names:
            raise InputError(f"{label} has no value for any of {format_names(self.unknowns)}.")
        return definitions

    @property
    def fingerprint(self) -> str:
        """The hashes of the source of the user's functions."""
        parts: list[Any] = [self.properties, self.flux, self.storage]
        parts += [part for source in self.sources for part in (source.rate, source.properties)]
        parts += [boundary.values for boundary in self.boundaries]
        return "".join(part.fingerprint for part in parts if part)

    def find_context(self, signature: Signature) -> Signature:
        """Return the parameters, and any `t`, that the arguments in `signature` depend on."""
        return remove_names(self.properties.find_inputs(signature), self.unknowns + CELL_GEOMETRY)

    def depends_on_unknowns(self, name: str) -> bool:
        """Return whether the quantity `name` is an unknown, or follows from one."""
        inputs = self.properties.find_inputs(Signature((name,), (), False))
        return not set(inputs.names).isdisjoint(self.unknowns)

    def find_state_inputs(self, values: Definitions) -> Signature:
        """Return the arguments from which the `values` of the unknowns follow."""
        return values.find_inputs(Signature(self.unknowns, (), False))

    def check_fields(self, layout: Layout) -> None:
        """Raise `InputError` unless each field in `layout` has one value for each cell."""
        for name in self.fields:
            if name not in layout.argument_shapes:
                raise InputError(f"fields has {name!r}, which is not a parameter of the model.")
            if (shape := layout.argument_shapes[name]) not in (
                self.grid.shape,
                self.grid.volumes.shape,
            ):
                raise InputError(
                    f"The field {name!r} has shape {shape}, but the grid's is {self.grid.shape}."
                )

    def _gather_inputs(self, u: Array, cell: Array, position: Array, context: Values) -> Values:
        """Return `context` and the quantities of `cell` other than its properties."""
        inputs = dict(context)
        inputs |= {k: jnp.ravel(context[k])[cell] for k in self.fields if k in context}
        inputs |= {name: u[i] for i, name in enumerate(self.unknowns)}
        return inputs | {"position": position, "volume": jnp.asarray(self.grid.volumes)[cell]}

    def evaluate_cell(
        self, names: Iterable[str], u: Array, cell: Array, context: Values, position: Array = None
    ) -> dict[str, Any]:
        """Return the quantities among `names` in `cell`. `position` is by default its centre."""
        position = jnp.asarray(self.grid.centres)[cell] if position is None else position
        inputs = self._gather_inputs(u, cell, position, context)
        values = self.properties.evaluate_names(names, inputs, cell)
        return {name: values[name] for name in names if name in self.quantity_names}

    def compute_state(
        self,
        values: Definitions,
        index: Array,
        u: Array,
        cell: Array,
        position: Array,
        context: Values,
    ) -> Array:
        """Return the unknowns that `values` define at their point `index`, and else those of `u`.

        That point is at `position`, and belongs to `cell`.
        """
        names = self.find_state_inputs(values).names
        inputs = {**context, **self.evaluate_cell(names, u, cell, context, position)}
        state = values.evaluate_names(self.unknowns, inputs, index)
        for name in filter(lambda name: jnp.size(state[name]) != 1, self.unknowns):
            raise InputError(
                f"{values.description}[{name!r}] has shape {jnp.shape(state[name])} at a point, "
                "but must be one number. Name a parameter with a value for each cell in fields=."
            )
        return jnp.stack([jnp.asarray(state[name], float).reshape(()) for name in self.unknowns])

    def compute_boundary_state(
        self, boundary: FixedBoundary, index: Array, u: Array, context: Values
    ) -> Array:
        """Return the unknowns on the face `index` of `boundary`, whose cell has those of `u`."""
        faces = boundary.faces
        cell, position = jnp.asarray(faces.cells)[index, 0], jnp.asarray(faces.centres)[index]
        return self.compute_state(boundary.values, index, u, cell, position, context)

    def compute_storage(self, quantities: Values, cell: Array, context: Values) -> Array:
        """Return the amount of each conserved quantity in `cell`."""
        assert self.storage is not None
        density = self.storage.evaluate_vector({**context, **quantities}, len(self.unknowns))
        return jnp.asarray(self.grid.volumes)[cell] * density

    def compute_flow(self, pairs: Values, faces: Faces, index: Array, context: Values) -> Array:
        """Return the flow out of the first cell of the face `index` of `faces`.

        `pairs` holds the quantities of its two sides, on a leading axis.
        """
        distances = jnp.asarray(faces.distances)[index]
        geometry = {
            "distance": jnp.asarray(faces.distances.sum(axis=1))[index],
            "distances": distances,
            "normal": jnp.asarray(faces.normals)[index],
        }
        flux = self.flux.evaluate_vector({**context, **pairs, **geometry}, len(self.unknowns))
        return jnp.asarray(faces.areas)[index] * flux

    def compute_inflow(
        self, source: LocatedSource, quantities: Values, index: Array, context: Values
    ) -> Array:
        """Return the total rate at the point `index` of `source`, whose cell has `quantities`."""
        inputs = {**context, **quantities, "position": jnp.asarray(source.positions)[index]}
        values = source.properties.evaluate_names(source.rate.signature.names, inputs, index)
        rate = source.rate.evaluate_vector(values, len(self.unknowns))
        return jnp.asarray(source.weights)[index] * rate

    def apply_update(self, u: Array, du: Array) -> Array:
        """Return `u` + `du` after the limiter and the bounds. For a zero `du` that is `u`."""
        proposed = u + du
        if self.limiter:
            pairs = {name: jnp.stack([u[i], proposed[i]]) for i, name in enumerate(self.unknowns)}
            proposed = self.limiter.evaluate_vector(pairs, len(self.unknowns))
        if self.bounds:
            proposed = jnp.clip(proposed, self.lower[:, 0], self.upper[:, 0])
        return jnp.where((du == 0).all(), u, proposed)


def _validate_names(value: Any, label: str) -> tuple[str, ...]:
    """Return `value`, one name or a list of distinct ones, as a tuple."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple):
        raise InputError(f"{label} must be a list of names, not {value!r:.80}.")
    for i, name in enumerate(names):
        require_identifier(name, f"{label}[{i}]")
        if name in names[:i]:
            raise InputError(f"{label} has the name {name!r} twice.")
    return tuple(names)
