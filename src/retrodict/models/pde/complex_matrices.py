"""Complex linear equations as real ones, whose unknowns are real and imaginary parts in turn."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.models.complex_values import PART_NAMES, split_parts, split_rows, validate_complex
from retrodict.models.pde.matrixfiles import load_array
from retrodict.models.pde.residual import ResidualModel, as_indices
from retrodict.models.pde.term import Term, as_operator
from retrodict.numerics.complex_lu import choose_complex_solver
from retrodict.numerics.linear import Operator


def as_complex_matrix(value: Any, name: str, shape: tuple[int | None, int | None]) -> Operator:
    """Return `as_operator(value, name, shape)` for a `value` that may be complex."""
    matrix = load_array(value, name, allow_complex=True)
    matrix = matrix if sp.issparse(matrix) else validate_complex(matrix, name)
    real, imaginary = (as_operator(part, name, shape) for part in (matrix.real, matrix.imag))
    return real + 1j * imaginary


def build_complex_term(fn: Callable[..., Any], test: Operator, state: Mapping[str, Any]) -> Term:
    """Return the term with the complex matrix `test`, for real `state` operators on complex u."""
    operators = {
        name: [sp.kron(d, selector[None]) for selector in np.eye(2)] for name, d in state.items()
    }
    tests = [split_rows(test), split_rows(1j * test)]
    weights = abs(test).sum(axis=0) if state else None
    return Term(fn, test=tests, state=operators, weights=weights).with_complex_values(state, True)


def build_complex_model(
    *, linear: Operator, source: Any, outputs: Operator, fixed: Any, **arguments: Any
) -> ResidualModel:
    """Return the model for complex arguments of `ResidualModel`, and terms that are real."""
    size = linear.shape[0]

    def split_indices(indices: Any, name: str) -> Any:
        """Return the indices of the two parts of each unknown in `indices`, (unknowns, 2)."""
        return 2 * as_indices(indices, name, size)[:, None] + np.arange(2)

    if fields := arguments.get("fields"):
        arguments["fields"] = {k: split_indices(v, f"fields[{k!r}]") for k, v in fields.items()}
    if geometry := arguments.get("geometry"):
        vertex_dofs = {
            f"{name}.{part}": indices
            for name, dofs in geometry.vertex_dofs.items()
            for part, indices in zip(PART_NAMES, split_indices(dofs, "geometry").T, strict=True)
        }
        arguments["geometry"] = geometry._replace(vertex_dofs=vertex_dofs)
    real_linear, real_outputs = (split_rows(sp.kron(m, [[1, 1j]])) for m in (linear, outputs))
    default_solver = choose_complex_solver(np.tile([False, True], size))
    arguments["solver"] = arguments.get("solver") or default_solver
    model = ResidualModel(
        linear=real_linear,
        source=split_parts(source).ravel(),
        outputs=real_outputs,
        fixed=split_indices(fixed, "fixed"),
        **arguments,
    )
    model.form = model.form._replace(is_complex=True)
    return model
