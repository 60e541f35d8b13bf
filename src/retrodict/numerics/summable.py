"""The method `sum` of a sparse matrix, for the operators that a preconditioner receives."""

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from retrodict.numerics.linear import Operator


class _SummableOperator(LinearOperator):
    """`operator`, with all its attributes and the method `sum`."""

    def __init__(self, operator: LinearOperator) -> None:
        self._operator = operator
        super().__init__(operator.dtype, operator.shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_operator"), name)

    def _matvec(self, v: Any) -> Any:
        """Return the product with the vector `v`."""
        return self._operator.matvec(v)

    def _rmatvec(self, v: Any) -> Any:
        """Return the product of the transpose with the vector `v`."""
        return self._operator.rmatvec(v)

    def sum(self) -> float:
        """Return the sum of all entries."""
        return self._operator.matvec(np.ones(self.shape[1])).sum()


def add_sum_method(matrix: Operator) -> Operator:
    """Return `matrix`, wrapped if it is a `LinearOperator` without the method `sum`."""
    needs_method = isinstance(matrix, LinearOperator) and not hasattr(matrix, "sum")
    return _SummableOperator(matrix) if needs_method else matrix
