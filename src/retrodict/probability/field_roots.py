"""A field's correlation root for each row of a batch, from NumPy or JAX."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.numerics.host_derivatives import call_on_host, trace_with_tangent
from retrodict.probability.roots import DifferentiableRoot, Root, RootFamily, apply_to_rows

MAX_STACK_SIZE = 64  # rows whose roots are applied in one call


class RowRoots(Protocol):
    """The root S that applies to each row of an array (..., size)."""

    def apply_operation(self, name: str, rows: Array) -> Array:
        """Return the result of the method `name` of `Root` for each of `rows`."""

    def compute_log_determinants(self) -> Array:
        """Return log |det S| up to a constant: a number, or shape (..., 1)."""


@dataclass(frozen=True)
class SharedRoot:
    """One `root` for all rows."""

    root: Root

    def apply_operation(self, name: str, rows: Array) -> Array:
        return apply_to_rows(getattr(self.root, name), rows)

    def compute_log_determinants(self) -> float:
        return 0.0


@dataclass(frozen=True, eq=False)
class BatchRoots:
    """The roots of `family` at `lengths` (..., length count), whose leading axes broadcast.

    Inside a JAX trace the roots are dense matrices of order `size`, which the host computes.
    """

    family: RootFamily
    lengths: Array
    size: int

    def _iter_stacks(self) -> Iterator[tuple[slice, DifferentiableRoot | None]]:
        """Yield consecutive slices of the flattened batch, each with its stacked root or None."""
        lengths = self.lengths.reshape(-1, self.lengths.shape[-1])
        for start in range(0, len(lengths), MAX_STACK_SIZE):
            rows = slice(start, start + MAX_STACK_SIZE)
            is_varied = len(set(lengths[rows, 0].tolist())) > max(len(lengths[rows]) // 4, 1)
            yield rows, self.family.stack_roots(lengths[rows]) if is_varied else None

    @cached_property
    def _single_stack(self) -> list[tuple[slice, DifferentiableRoot | None]]:
        """The result of `_iter_stacks` for a small batch, whose factors are worth keeping."""
        return list(self._iter_stacks())

    def _get_stacks(self) -> Iterable[tuple[slice, DifferentiableRoot | None]]:
        """Return the result of `_iter_stacks`."""
        is_small = self.lengths[..., 0].size <= MAX_STACK_SIZE
        return self._single_stack if is_small else self._iter_stacks()

    def _map_rows(self, function: Callable[..., Floats], count: int, *arrays: Floats) -> Floats:
        """Return `function(root, *columns)` for the rows of `arrays`, shape (count, ..., size).

        `function` returns the shape (count, size, columns).
        """
        batch = self.lengths.shape[:-1]
        if any(array.shape[:-1] != batch for array in arrays):
            shape = np.broadcast_shapes((*batch, self.size), *(array.shape for array in arrays))
            lengths = np.broadcast_to(self.lengths, (*shape[:-1], self.lengths.shape[-1]))
            arrays = tuple(np.broadcast_to(array, shape) for array in arrays)
            return self._map_groups(function, count, lengths, *arrays)
        lengths = self.lengths.reshape(-1, self.lengths.shape[-1])
        results = np.empty((count, len(lengths), self.size))
        arrays = tuple(array.reshape(-1, self.size) for array in arrays)
        for rows, root in self._get_stacks():
            blocks = [array[rows] for array in arrays]
            results[:, rows] = (
                self._map_groups(function, count, lengths[rows], *blocks)
                if root is None
                else function(root, *(block.T for block in blocks)).swapaxes(1, 2)
            )
        return results.reshape(count, *batch, self.size)

    def _map_groups(
        self, function: Callable[..., Floats], count: int, lengths: Floats, *arrays: Floats
    ) -> Floats:
        """Return `_map_rows` for arrays with the batch shape of `lengths`, by distinct lengths."""
        batch, rows = lengths.shape[:-1], [array.reshape(-1, self.size) for array in arrays]
        lengths, groups = lengths.reshape(-1, lengths.shape[-1]), dict[bytes, list[int]]()
        for index, row in enumerate(lengths):
            groups.setdefault(row.tobytes(), []).append(index)
        results = np.empty((count, len(lengths), self.size))
        for indices in groups.values():
            root = self.family.get_root(lengths[indices[0]])
            results[:, indices] = function(root, *(a[indices].T for a in rows)).swapaxes(1, 2)
        return results.reshape(count, *batch, self.size)

    def _trace_arrays(
        self, function: Callable[[DifferentiableRoot], Floats], lengths: Array, *shape: int
    ) -> Array:
        """Return `function` of the root at each row of `lengths`, shape (..., *shape)."""

        def evaluate_rows(lengths: Floats) -> Floats:
            """Return the results for NumPy `lengths`."""
            rows = lengths.reshape(-1, lengths.shape[-1])
            results = [function(self.family.get_root(row)) for row in rows]
            return np.reshape(results, (*lengths.shape[:-1], *shape))

        if isinstance(lengths, np.ndarray):
            return evaluate_rows(lengths)
        return call_on_host(evaluate_rows, lengths, (*lengths.shape[:-1], *shape))

    def _trace_derivatives(self, lengths: Array) -> Array:
        """Return dS/d log(length) at `lengths`, shape (..., length count, size, size)."""
        identity = np.eye(self.size)
        return self._trace_arrays(
            lambda root: root.apply_derivatives(identity, root.apply_matrix(identity)),
            lengths,
            lengths.shape[-1],
            *identity.shape,
        )

    def apply_operation(self, name: str, rows: Array) -> Array:
        if isinstance(rows, np.ndarray):
            if self.lengths.ndim == 1:
                return apply_to_rows(getattr(self.family.get_root(self.lengths), name), rows)
            return self._map_rows(lambda root, a: getattr(root, name)(a)[None], 1, rows)[0]
        xp, identity = get_backend(rows).xp, np.eye(self.size)

        def compute_matrices(lengths: Array) -> Array:
            """Return the operation's matrix at each row of `lengths`."""
            return self._trace_arrays(
                lambda root: getattr(root, name)(identity), lengths, *identity.shape
            )

        def compute_tangents(lengths: Array, changes: Array) -> Array:
            """Return the change of S for these `changes` of `lengths`."""
            derivatives = self._trace_derivatives(lengths)
            return xp.einsum("...kij,...k->...ij", derivatives, changes / lengths)

        # Samplers differentiate only the transform itself.
        matrices = (
            trace_with_tangent(compute_matrices, compute_tangents, self.lengths)
            if name == "apply_matrix"
            else compute_matrices(self.lengths)
        )
        return (matrices @ rows[..., None])[..., 0]

    def apply_derivatives(self, rows: Array, products: Array) -> Array:
        """Return dS/d log(length) applied to `rows`, shape (length count, ..., size).

        `products` is S applied to `rows`.
        """
        if isinstance(rows, np.ndarray):
            return self._map_rows(
                lambda root, *columns: root.apply_derivatives(*columns),
                self.lengths.shape[-1],
                rows,
                products,
            )
        derivatives = self._trace_derivatives(self.lengths)
        return get_backend(rows).xp.einsum("...kij,...j->k...i", derivatives, rows)

    def compute_log_determinants(self) -> Array:
        def compute_each(lengths: Array) -> Array:
            """Return the result for `lengths`, from one root for each row."""
            return self._trace_arrays(lambda root: np.array([root.log_determinant]), lengths, 1)

        if not isinstance(self.lengths, np.ndarray):
            return compute_each(self.lengths)
        lengths = self.lengths.reshape(-1, self.lengths.shape[-1])
        results = np.empty(len(lengths))
        for rows, root in self._get_stacks():
            results[rows] = (
                compute_each(lengths[rows])[:, 0] if root is None else root.log_determinant
            )
        return results.reshape(*self.lengths.shape[:-1], 1)
