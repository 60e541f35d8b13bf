"""A scikit-fem basis as sparse operators between its unknowns and its quadrature points."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from skfem.assembly.form.form import FormExtraParams

from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Operator


def build_quadrature_operators(
    basis: Any, quantity: Callable[..., Any]
) -> tuple[list[Operator], tuple[int, ...]]:
    """Return the operators from the unknowns to a linear `quantity` at every quadrature point.

    `quantity(*fields, w)` has the arguments of a scikit-fem linear form. The result is the list of
    operators, one for each component, and the shape of the components.
    """
    w = FormExtraParams(basis.default_parameters())
    local_values = np.array(
        [stack_components(quantity(*functions, w), basis.dx.shape) for functions in basis.basis]
    )
    rows = np.arange(basis.dx.size).reshape(basis.dx.shape)
    rows, columns = np.broadcast_arrays(rows, basis.element_dofs[:, :, None])
    operators = []
    for component in np.moveaxis(
        local_values.reshape(len(local_values), -1, *basis.dx.shape), 1, 0
    ):
        entries = (component.ravel(), (rows.ravel(), columns.ravel()))
        operators.append(sp.csr_array(entries, shape=(basis.dx.size, basis.N)))
        operators[-1].eliminate_zeros()
    return operators, local_values.shape[1:-2]


def reshape_operators(operators: list[Operator], shape: tuple[int, ...]) -> Any:
    """Return the flat list `operators` as nested lists of `shape`."""
    if not shape:
        return operators[0]
    size = len(operators) // shape[0]
    return [
        reshape_operators(operators[i : i + size], shape[1:])
        for i in range(0, len(operators), size)
    ]


def stack_components(value: Any, shape: tuple[int, int]) -> Floats:
    """Return an array or a tuple of arrays as one array of shape (*components, *shape)."""
    if isinstance(value, Sequence):
        return np.concatenate([stack_components(item, shape).reshape(-1, *shape) for item in value])
    return np.broadcast_to(value, (*np.shape(value)[:-2], *shape))
