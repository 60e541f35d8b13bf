"""The arrays that define a transient reduced model. Their sizes are independent of the mesh."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from retrodict.models.pde.physics import Physics
from retrodict.numerics.arrays import Array, pad_array
from retrodict.reduction.arrays import MaskedTerm, pad_linear_operator, pad_masked_term, round_up


class LinearTerm(NamedTuple):
    """A term linear in the state, whose matrices follow from its derivatives at a few points."""

    offset: Array  # (inputs, points)
    fields: Array  # (fields, points, dim)
    fit: Array  # (count, derivatives at the points)
    matrices: Array  # (count, 1 + order, modes, modes): on a, and on each time derivative


class TransientProjection(NamedTuple):
    """The equations capacity da/dt + linear a + source + Σ (linear_terms, loads, terms) = 0.

    The initial value is initial + Σ initial_terms. Equations of second order also have the term
    inertia d²a/dt², and the initial rate initial_rate + Σ initial_rate_terms.
    """

    source: Array  # (nodes, modes)
    linear: Array
    capacity: Array
    initial: Array
    weights: Array  # (modes,): factors that make a change in a relative to its field's size
    tail_mask: Array  # (modes,): the last tenth of each field's modes
    leading_weights: Array  # the distinct ones of the steps
    coefficient_index: Array  # (nodes,): indices into those
    step_weights: Array  # as in `Time`
    times: Array  # (nodes,)
    linear_terms: tuple[LinearTerm, ...]
    loads: tuple[MaskedTerm, ...]  # at the zero state
    terms: tuple[MaskedTerm, ...]
    initial_terms: tuple[MaskedTerm, ...]
    initial_rate_terms: tuple[MaskedTerm, ...] = ()
    inertia: Array = None  # None for equations of first order, as is `initial_rate`
    initial_rate: Array = None

    @property
    def term_groups(self) -> tuple[tuple[LinearTerm | MaskedTerm, ...], ...]:
        """The five groups of terms, in field order."""
        initial_groups = self.initial_terms, self.initial_rate_terms
        return self.linear_terms, self.loads, self.terms, *initial_groups

    @property
    def matrices(self) -> list[Array]:
        """The constant matrices on a and on each of its time derivatives."""
        return [self.linear, self.capacity, *[self.inertia] * (self.inertia is not None)]


class TermFunction(NamedTuple):
    """A term's pointwise function.

    Its last `rate_count` state inputs are time derivatives, and the last `acceleration_count` of
    those are of second order. If `is_time_dependent`, its last input is the time.
    """

    physics: Physics
    rate_count: int
    is_time_dependent: bool
    acceleration_count: int = 0

    @property
    def input_slices(self) -> list[slice]:
        """The state inputs whose time derivative has the order 0, 1 and 2."""
        end = self.physics.states
        first_rate, first_acceleration = end - self.rate_count, end - self.acceleration_count
        return [slice(*pair) for pair in pairwise([0, first_rate, first_acceleration, end])]


def drop_tail_modes(projection: TransientProjection) -> TransientProjection:
    """Return `projection` with the equation of each mode in `tail_mask` replaced by a = 0."""
    retained = 1.0 - projection.tail_mask

    def zero_test_rows(terms: tuple[MaskedTerm, ...]) -> tuple[MaskedTerm, ...]:
        """Return `terms` with zero test functions for the dropped modes."""
        return tuple(term._replace(test=retained[:, None, None] * term.test) for term in terms)

    if projection.inertia is not None:
        projection = projection._replace(
            inertia=retained[:, None] * projection.inertia,
            initial_rate=retained * projection.initial_rate,
            initial_rate_terms=zero_test_rows(projection.initial_rate_terms),
        )
    return projection._replace(
        source=retained * projection.source,
        linear=retained[:, None] * projection.linear + np.diag(1 - retained),
        capacity=retained[:, None] * projection.capacity,
        initial=retained * projection.initial,
        linear_terms=tuple(
            s._replace(matrices=retained[:, None] * s.matrices) for s in projection.linear_terms
        ),
        loads=zero_test_rows(projection.loads),
        terms=zero_test_rows(projection.terms),
        initial_terms=zero_test_rows(projection.initial_terms),
    )


def pad_projection(projection: TransientProjection) -> TransientProjection:
    """Return an equivalent projection with rounded sizes, so that growth seldom recompiles it."""
    mode_count = round_up(len(projection.linear), 16)
    if projection.inertia is not None:
        projection = projection._replace(
            inertia=pad_array(projection.inertia, mode_count, mode_count),
            initial_rate=pad_array(projection.initial_rate, mode_count),
            initial_rate_terms=tuple(
                pad_masked_term(term, mode_count, 1) for term in projection.initial_rate_terms
            ),
        )
    return projection._replace(
        linear=pad_linear_operator(projection.linear, mode_count),
        capacity=pad_array(projection.capacity, mode_count, mode_count),
        linear_terms=tuple(
            s._replace(matrices=pad_array(s.matrices, mode_count, mode_count))
            for s in projection.linear_terms
        ),
        source=pad_array(projection.source, mode_count),
        initial=pad_array(projection.initial, mode_count),
        weights=pad_array(projection.weights, mode_count),
        tail_mask=pad_array(projection.tail_mask, mode_count),
        loads=tuple(pad_masked_term(term, mode_count, 1) for term in projection.loads),
        terms=tuple(pad_masked_term(term, mode_count, 32) for term in projection.terms),
        initial_terms=tuple(
            pad_masked_term(term, mode_count, 1) for term in projection.initial_terms
        ),
    )
