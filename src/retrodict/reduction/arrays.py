"""The arrays that define a steady reduced model. Their sizes are independent of the mesh."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from retrodict.numerics.arrays import Array, pad_array
from retrodict.reduction.archive import KeyTable

MASKED_TERM_KEYS: KeyTable = {
    "offset": "offset",
    "state": "state",
    "fields": "fields",
    "test": "test",
    "lower": "lower",
    "upper": "upper",
}


class MaskedTerm(NamedTuple):
    """A term E f(w, x) on a few points, where w = offset + [state a; fields x; 0]."""

    offset: Array  # (inputs, points)
    state: Array  # (state inputs, points, modes)
    fields: Array  # (fields, points, dim)
    test: Array  # (modes, components, points)
    lower: Array  # (state inputs, 1)
    upper: Array

    def compute_jacobian(self, derivatives: Array) -> Array:
        """Return E S D, the term's contribution to the Jacobian, shape (modes, modes).

        `derivatives` is S, shape (components, state inputs, points).
        """
        value_changes = (derivatives[..., None] * self.state).sum(axis=1)
        return self.test.reshape(len(self.test), -1) @ value_changes.reshape(-1, len(self.test))


class Projection(NamedTuple):
    """The equations source + linear a + Σ terms = 0.

    Anchors are the parameter points at which the coefficients a and their derivative are stored.
    The nearest is found in the coordinates t = x / scale, with log x in place of x where
    `logarithmic_mask` is set.
    """

    source: Array  # (modes,)
    linear: Array  # (modes, modes)
    weights: Array  # factors that make a change in a relative to its field's size
    anchor_x: Array  # (anchors, dim)
    anchor_a: Array  # (anchors, modes)
    anchor_da: Array  # (anchors, modes, dim): da/dx
    logarithmic_mask: Array  # (dim,)
    scale: Array  # (dim,)
    terms: tuple[MaskedTerm, ...]


def round_up(count: int, multiple: int) -> int:
    """Return `count` rounded up to a multiple of `multiple`."""
    return multiple * -(-count // multiple)


def pad_linear_operator(linear: Array, mode_count: int) -> Array:
    """Return `linear` extended to `mode_count` modes, with the equation a = 0 for each new one."""
    return block_diag(linear, np.eye(mode_count - len(linear)))


def pad_masked_term(term: MaskedTerm, mode_count: int, point_multiple: int) -> MaskedTerm:
    """Return `term` padded to `mode_count` modes and a multiple of `point_multiple` points.

    The added points repeat the last one, with zero weight.
    """
    point_count = round_up(term.offset.shape[1], point_multiple)
    state = pad_array(pad_array(term.state, mode_count).swapaxes(1, 2), point_count, mode="edge")
    return term._replace(
        offset=pad_array(term.offset, point_count, mode="edge"),
        state=state.swapaxes(1, 2),
        fields=pad_array(term.fields, point_count, term.fields.shape[2], mode="edge"),
        test=pad_array(term.test, mode_count, term.test.shape[1], point_count),
    )


def pad_projection(projection: Projection) -> Projection:
    """Return an equivalent projection with rounded sizes, so that growth seldom recompiles it."""
    mode_count = round_up(len(projection.source), 64)
    return projection._replace(
        source=pad_array(projection.source, mode_count),
        linear=pad_linear_operator(projection.linear, mode_count),
        weights=pad_array(projection.weights, mode_count),
        anchor_a=pad_array(projection.anchor_a, mode_count),
        anchor_da=pad_array(projection.anchor_da, mode_count, len(projection.scale)),
        terms=tuple(pad_masked_term(term, mode_count, 96) for term in projection.terms),
    )
