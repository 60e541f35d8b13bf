"""Slabs of a tensor-product mesh, small enough for a term's values to fit in the CPU cache."""

from collections.abc import Collection, Iterator
from math import lcm

from retrodict.numerics.kronecker import Kronecker, split_into_slabs
from retrodict.numerics.linear import Operator
from retrodict.storage.row_blocks import get_row_alignment, supports_row_slices

SLAB_POINT_COUNT = 2**15  # each point needs about ten floats


def iter_slab_slices(
    operators: list[Operator], fields: Collection[Operator]
) -> Iterator[tuple[slice, slice]]:
    """Yield each slab's slice of points, and the slice of unknowns that `operators` read there.

    Nothing is yielded unless all `operators` are Kronecker products and all `fields` can be sliced
    by rows.
    """
    if not (
        all(isinstance(d, Kronecker) for d in operators) and all(map(supports_row_slices, fields))
    ):
        return
    grain, plane = (
        lcm(*map(get_row_alignment, [*operators, *fields])),
        lcm(*(d.plane_shape[1] for d in operators)),
    )
    for points in split_into_slabs(operators[0].shape[0], grain, SLAB_POINT_COUNT):
        column_ranges = [d.find_column_range(points) for d in operators]
        first, last = min(r.start for r in column_ranges), max(r.stop for r in column_ranges)
        yield points, slice(first - first % plane, last + -last % plane)
