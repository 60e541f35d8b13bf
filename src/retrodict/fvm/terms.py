"""A balance law as the terms of a residual form, which reduction and steady adjoints work on.

A term's only constant is the index of its point. Its function looks up everything else.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from retrodict.fvm.definitions import Definitions, Values, merge_signatures, remove_names
from retrodict.fvm.law import FACE_GEOMETRY, BalanceLaw, FixedBoundary
from retrodict.fvm.sources import LocatedSource
from retrodict.models.base import Signature
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Array, Ints
from retrodict.numerics.linear import Operator

INDEX, RATES = "_index", "_rates"


def build_python_signature(signature: Signature, *leading_names: str) -> inspect.Signature:
    """Return the signature of a function that takes `leading_names`, and then `signature`."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = [inspect.Parameter(name, kind) for name in (*leading_names, *signature.required)]
    optional = [inspect.Parameter(name, kind, default=None) for name in signature.optional]
    return inspect.Signature(required + optional)


class _TermFunction:
    """`evaluate(law, u, index, context)` as a function of `inputs` and of `context` by name."""

    def __init__(
        self,
        name: str,
        evaluate: Callable[..., Array],
        law: BalanceLaw,
        inputs: Sequence[str],
        context: Signature,
        fingerprint: str,
    ) -> None:
        self.__name__, self.fingerprint = name, fingerprint
        self._evaluate, self._law = evaluate, law
        self.__signature__ = build_python_signature(context, *inputs, INDEX)

    def __call__(self, /, **arguments: Any) -> Array:
        law, index = self._law, arguments.pop(INDEX).astype(int)
        # A term without a state reads no unknown.
        u = jnp.stack([arguments.pop(name, jnp.nan) for name in law.unknowns], axis=-1)
        return self._evaluate(law, u, index, arguments)


def _evaluate_storage_rate(law: BalanceLaw, u: Array, cell: Array, context: Values) -> Array:
    """Return the rate of change of the amounts in `cell`, by the chain rule."""

    def compute_storage(u: Array) -> Array:
        """Return the amounts in `cell` for the unknowns `u`."""
        assert law.storage is not None
        quantities = law.evaluate_cell(law.storage.signature.names, u, cell, context)
        return law.compute_storage(quantities, cell, context)

    return jax.jvp(compute_storage, (u,), (context[RATES],))[1]


def _evaluate_interior_flow(law: BalanceLaw, u: Array, index: Array, context: Values) -> Array:
    """Return the flow through the connection `index`, for `u` of shape (2, unknowns)."""
    faces, names = law.grid.connections, law.flux.signature.names
    evaluate_side = partial(law.evaluate_cell, names, context=context)
    pairs = jax.vmap(evaluate_side)(u, jnp.asarray(faces.cells)[index])
    return law.compute_flow(pairs, faces, index, context)


def _evaluate_boundary_flow(
    boundary: FixedBoundary, law: BalanceLaw, u: Array, index: Array, context: Values
) -> Array:
    """Return the flow out through the face `index` of `boundary`."""
    faces, names = boundary.faces, law.flux.signature.names
    cell = jnp.asarray(faces.cells)[index, 0]
    states = jnp.stack([u, law.compute_boundary_state(boundary, index, u, context)])
    positions = jnp.asarray(np.stack([law.grid.centres[faces.cells[:, 0]], faces.centres], 1))
    pairs = jax.vmap(lambda u, position: law.evaluate_cell(names, u, cell, context, position))(
        states, positions[index]
    )
    return law.compute_flow(pairs, faces, index, context)


def _evaluate_sink(
    source: LocatedSource, law: BalanceLaw, u: Array, index: Array, context: Values
) -> Array:
    """Return minus the inflow at the point `index` of `source`."""
    cell = jnp.asarray(source.cells)[index]
    quantities = law.evaluate_cell(source.signature.names, u, cell, context)
    return -law.compute_inflow(source, quantities, index, context)


def evaluate_initial_state(
    values: Definitions, law: BalanceLaw, u: Array, cell: Array, context: Values
) -> Array:
    """Return the unknowns that the initial `values` define in `cell`."""
    return law.compute_state(values, cell, u, cell, jnp.asarray(law.grid.centres)[cell], context)


def build_selections(law: BalanceLaw, cells: Ints) -> list[Operator]:
    """Return, for each unknown, the matrix that selects its values in `cells` from the state."""
    count, rows = law.grid.cell_count, np.arange(len(cells))
    shape = len(cells), count * len(law.unknowns)
    return [
        sp.csr_array((np.ones(len(cells)), (rows, k * count + cells)), shape)
        for k in range(len(law.unknowns))
    ]


def _build_term(
    law: BalanceLaw,
    name: str,
    evaluate: Callable[..., Array],
    arguments: Signature,
    cells: Ints,
    **options: Any,
) -> Term:
    """Return the term of `evaluate`, whose user's functions take `arguments`.

    It reads and adds to `cells`, unless `options` for `Term` replace its `state` or its `test`.
    """
    selections = build_selections(law, cells)
    defaults = {
        "test": [selection.T for selection in selections],
        "state": dict(zip(law.unknowns, selections, strict=True)),
        "constants": {INDEX: np.arange(len(cells))},
    }
    fingerprint, options = options.pop("fingerprint", law.fingerprint), defaults | options
    inputs = [*options["state"], *options.get("rates", ())]
    context = law.find_context(arguments)
    return Term(_TermFunction(name, evaluate, law, inputs, context, fingerprint), **options)


def build_terms(law: BalanceLaw, is_transient: bool) -> list[Term]:
    """Return the terms of `law`. Those of a steady model have its bounds, and no storage."""
    flux_arguments, terms = remove_names(law.flux.signature, FACE_GEOMETRY), []
    add_term = lambda *args, **options: terms.append(  # noqa: E731
        _build_term(law, *args, bounds=None if is_transient else law.bounds, **options)
    )
    if is_transient:
        assert law.storage is not None
        cells = np.arange(law.grid.cell_count)
        rates = {RATES: build_selections(law, cells)}
        add_term("storage", _evaluate_storage_rate, law.storage.signature, cells, rates=rates)
    if len(pairs := law.grid.connections.cells):
        sides = list(zip(*(build_selections(law, cells) for cells in pairs.T), strict=True))
        state = dict(zip(law.unknowns, sides, strict=True))
        test = [(first - second).T for first, second in sides]
        add_term(
            "flux", _evaluate_interior_flow, flux_arguments, pairs[:, 0], state=state, test=test
        )
    for boundary in law.boundaries:
        arguments = merge_signatures([flux_arguments, law.find_state_inputs(boundary.values)])
        evaluate = partial(_evaluate_boundary_flow, boundary)
        add_term(boundary.values.description, evaluate, arguments, boundary.faces.cells[:, 0])
    for i, source in enumerate(law.sources):
        add_term(f"sources[{i}]", partial(_evaluate_sink, source), source.signature, source.cells)
    return terms


def build_initial_term(law: BalanceLaw, values: Definitions) -> Term:
    """Return the term whose sum is the state that the initial `values` define."""
    evaluate, arguments = partial(evaluate_initial_state, values), law.find_state_inputs(values)
    cells = np.arange(law.grid.cell_count)
    return _build_term(
        law, "initial", evaluate, arguments, cells, state={}, fingerprint=values.fingerprint
    )
