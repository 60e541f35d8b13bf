"""The root of a field whose zones are independent, and whose inactive values hardly vary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.roots import DifferentiableRoot, RootFamily

INACTIVE_SD = 1e-6  # relative; it is not zero, so that the field still determines z


@dataclass(frozen=True, eq=False)
class ZonedRoot(DifferentiableRoot):
    """A block-diagonal S with `roots[i]` at the indices `zones[i]`, and `INACTIVE_SD` elsewhere.

    It is differentiable if `roots` are.
    """

    zones: Sequence[Ints]
    roots: Sequence[Any]

    def _apply_operation(self, name: str, columns: Floats, inactive_factor: float) -> Floats:
        """Return the method `name` of each root, applied to its rows of `columns`."""
        result = inactive_factor * columns
        for indices, root in zip(self.zones, self.roots, strict=True):
            result.T[:, indices] = getattr(root, name)(columns.T.take(indices, axis=1).T).T
        return result

    def apply_matrix(self, columns: Floats) -> Floats:
        return self._apply_operation("apply_matrix", columns, INACTIVE_SD)

    def apply_transpose(self, columns: Floats) -> Floats:
        return self._apply_operation("apply_transpose", columns, INACTIVE_SD)

    def solve_matrix(self, columns: Floats) -> Floats:
        return self._apply_operation("solve_matrix", columns, 1 / INACTIVE_SD)

    def solve_transpose(self, columns: Floats) -> Floats:
        return self._apply_operation("solve_transpose", columns, 1 / INACTIVE_SD)

    @property
    def log_determinant(self) -> float:
        return sum(root.log_determinant for root in self.roots)

    def apply_derivatives(self, columns: Floats, product: Floats) -> Floats:
        blocks = [
            root.apply_derivatives(columns[indices], product[indices])
            for indices, root in zip(self.zones, self.roots, strict=True)
        ]
        derivatives = np.zeros((len(blocks[0]), *columns.shape))
        derivatives[:, np.concatenate(self.zones)] = np.concatenate(blocks, axis=1)
        return derivatives


class ZonedFamily(RootFamily):
    """The roots at any lengths, with those of `families[i]` at the indices `zones[i]`."""

    def __init__(self, zones: Sequence[Ints], families: Sequence[RootFamily]) -> None:
        self._zones, self._families = zones, families

    @property
    def factor_elements(self) -> int:
        return sum(family.factor_elements for family in self._families)

    @property
    def max_spectral_slope(self) -> float:
        return self._families[0].max_spectral_slope

    def _build_root(self, lengths: Floats) -> DifferentiableRoot:
        return ZonedRoot(self._zones, [family._build_root(lengths) for family in self._families])
