"""The Jacobian of a partitioned solve, and a user's preconditioner adapted to its vectors."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from scipy.sparse.linalg import LinearOperator

from retrodict.errors import InputError, Misconfigured
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.krylov import Krylov
from retrodict.numerics.linear import Operator, Solve
from retrodict.numerics.partition.space import PartitionedSpace


@dataclass(frozen=True)
class PartitionedJacobian:
    """∂R/∂u on this process's rows, from the `local` operator on those rows and their halos."""

    local: Operator
    space: PartitionedSpace
    halo_width: int
    is_transposed: bool = False

    @property
    def T(self) -> "PartitionedJacobian":
        """The transposed operator."""
        return replace(self, local=self.local.T, is_transposed=not self.is_transposed)

    def __matmul__(self, v: Array) -> Array:
        product = self.local @ self.space.add_halos(v, self.halo_width)
        return self.space.remove_halos(product, self.halo_width)


class _WholeJacobian(LinearOperator):
    """A `PartitionedJacobian` as a user's preconditioner receives it, with the whole shape."""

    def __init__(self, jacobian: PartitionedJacobian) -> None:
        self._jacobian, self._space = jacobian, jacobian.space
        super().__init__(float, (self._space.boundaries[-1],) * 2)

    def sum(self) -> float:
        """Return the sum of all entries."""
        ones = self._space.create_vector(self._space.row_count, 1.0)
        return float(self._space.sum_parts((self._jacobian @ ones).sum()))

    def _matvec(self, v: Floats) -> Floats:
        """Return the product with the whole vector `v`, which only a single process can hold."""
        if self._space.process_count > 1:
            raise Misconfigured(
                "The preconditioner multiplies the Jacobian by a whole vector, which no process "
                f"holds with processes={self._space.process_count}. It may use jacobian.sum()."
            )
        return np.array(self._jacobian @ self._space.convert_vector(v.ravel()))

    def _adjoint(self) -> "_WholeJacobian":
        """Return the transposed operator."""
        return _WholeJacobian(self._jacobian.T)

    _transpose = _adjoint


def build_partitioned_preconditioner(settings: Krylov, jacobian: PartitionedJacobian) -> Solve:
    """Return the preconditioner of `settings` for `jacobian`, on this process's rows."""
    function: Any = None
    if jacobian.is_transposed:
        untransposed = settings.build_preconditioner(_WholeJacobian(jacobian.T))
        function = getattr(untransposed, "transposed", None)
    function, space = (
        function or settings.build_preconditioner(_WholeJacobian(jacobian)),
        jacobian.space,
    )
    if restrict := getattr(function, "_restrict_to_space", None):
        return restrict(space)
    tracing_error = _find_tracing_error(function, space.boundaries[-1])
    if space.process_count == 1:
        return (lambda rhs: function(np.array(rhs))) if tracing_error else function
    if tracing_error:
        raise Misconfigured(
            f"With processes={space.process_count}, the preconditioner must return an "
            "rd.FastDiagonalisation or a function in jax.numpy, but JAX cannot trace it "
            f"({tracing_error})."
        )
    if len(row_counts := np.unique(np.diff(space.boundaries))) > 1:
        raise Misconfigured(
            f"A preconditioner in jax.numpy needs equal shards, and the processes have from "
            f"{row_counts[0]:,} to {row_counts[-1]:,} rows. Choose processes= to divide the cells "
            "along the first axis."
        )
    communicator = space.communicator
    return lambda rhs: communicator.get_shard(function(communicator.shard_vector(rhs)))


def _find_tracing_error(function: Solve, size: int) -> str:
    """Return why JAX cannot trace `function` on a vector of `size` entries; "" if it can."""
    try:
        shape = jax.eval_shape(
            lambda rhs: function(rhs), jax.ShapeDtypeStruct((size,), float)
        ).shape
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
    if shape != (size,):
        raise InputError(f"The preconditioner returns shape {shape} for a vector of {size}.")
    return ""
