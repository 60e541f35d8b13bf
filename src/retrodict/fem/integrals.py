"""An integral of a weak form as a term of the residual."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem

from retrodict.errors import InputError
from retrodict.fem.arguments import list_argument_names
from retrodict.fem.quadrature import build_quadrature_operators, reshape_operators
from retrodict.models.pde.physics import get_function_name
from retrodict.models.pde.residual import ParameterSpace
from retrodict.models.pde.term import Bounds, Term, as_operator
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator

TIME_SUFFIXES = ("", "_t", "_tt")  # of an argument, by the order of its time derivative


@dataclass(frozen=True)
class Integral:
    """The term ∫ physics · test of a weak form.

    physics: a function of one point, in `jax.numpy`. It may take by name a field (`u`), a field's
        gradient (`grad_u`, with the derivative's axis last), the `position`, and parameters.
    test: `test(v, w)`, as in a scikit-fem linear form, such as `lambda v, w: v.grad`. It has as
        many components as `physics` returns. By default, the test function of every field.
    basis: where to integrate, such as a `FacetBasis`. By default the model's basis.
    fields: {parameter: where}, for parameters that vary in space. `where` is the mesh, for values
        at its vertices; a scalar basis on it; for each cell the index of its value; or a sparse
        matrix from the parameter's values to those at the vertices.
    bounds: {argument: (low, high)}, which Newton's method never crosses.
    """

    physics: Callable[..., Any]
    _: KW_ONLY
    test: Callable[..., Any] | None = None
    basis: Any = None
    fields: Mapping[str, Any] | None = None
    bounds: Bounds | None = None


def get_field_values(*arguments: Any) -> tuple[Any, ...]:
    """Return the values of every field, given the arguments of a scikit-fem linear form."""
    return tuple(np.asarray(field) for field in arguments[:-1])


def _build_input_operators(basis: Any, indices: Ints, quantity: Callable[[Any], Any]) -> Any:
    """Return nested lists of the operators to `quantity` of each field of `basis` in `indices`."""
    operators, shape = list[Operator](), tuple[int, ...]()
    for i in np.ravel(indices):
        block, shape = build_quadrature_operators(basis, lambda *fields, i=i: quantity(fields[i]))
        operators += block
    return reshape_operators(operators, np.shape(indices) + shape)


def build_term(
    integral: Integral,
    basis: Any,
    field_indices: Mapping[str, Ints],
    is_transient: bool,
    constants: Mapping[str, Floats] | None = None,
) -> Term:
    """Return `integral` as a `Term` with an equation for every test function of `basis`.

    `field_indices` has, for each unknown, an index among the fields of `basis` or an array of them.
    """
    basis = integral.basis or basis
    argument_names = list_argument_names(integral.physics, "An integral's physics")
    suffixes = TIME_SUFFIXES if is_transient else TIME_SUFFIXES[:1]
    state, rates, accelerations = inputs = [dict[str, Any]() for _ in TIME_SUFFIXES]
    for name, indices in field_indices.items():
        quantities: dict[str, Any] = {name: np.asarray, f"grad_{name}": attrgetter("grad")}
        for argument, quantity in quantities.items():
            for operators, suffix in zip(inputs, suffixes, strict=False):
                if argument + suffix in argument_names:
                    operators[argument + suffix] = _build_input_operators(basis, indices, quantity)
    weights = basis.dx.ravel()
    try:
        tests, _ = build_quadrature_operators(basis, integral.test or get_field_values)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(
            f"The test function of {get_function_name(integral.physics)!r} raised {error!r}. "
            "Like a linear form, it takes one argument for each field, and then w."
        ) from error
    position = np.asarray(basis.global_coordinates()).reshape(-1, weights.size)
    return Term(
        integral.physics,
        test=[v.T @ sp.diags_array(weights) for v in tests],
        state=state,
        rates=rates,
        accelerations=accelerations,
        fields={
            k: build_field_operator(k, location, basis)
            for k, location in (integral.fields or {}).items()
        },
        constants={
            **(constants or {}),
            **({"position": position} if "position" in argument_names else {}),
        },
        bounds=integral.bounds,
        weights=weights,
    )


def build_parameter_space(name: str, location: Any, mesh: Any) -> ParameterSpace | None:
    """Return the space of the field `name` at `location`; None if that is a sparse matrix."""
    if sp.issparse(location):
        return None
    if isinstance(location, skfem.Mesh | skfem.AbstractBasis):
        field_mesh, element = (
            (location, location.elem())
            if isinstance(location, skfem.Mesh)
            else (location.mesh, location.elem)
        )
        if not (np.array_equal(field_mesh.t, mesh.t) and np.array_equal(field_mesh.p, mesh.p)):
            raise InputError(f"The field {name!r} is on another mesh than its integral.")
        if isinstance(element, skfem.ElementVector | skfem.ElementComposite):
            raise InputError(f"The field {name!r} must be scalar: make each component a parameter.")
        return ParameterSpace(mesh, element)
    zones = np.asarray(
        location if not isinstance(location, tuple) or np.isscalar(location[0]) else ()
    )
    if zones.shape != (mesh.nelements,) or zones.dtype.kind not in "iu" or zones.min() < 0:
        raise InputError(
            f"fields[{name!r}] must be a scikit-fem mesh or basis, or a whole number from 0 for "
            f"each of the {mesh.nelements} cells."
        )
    return ParameterSpace(mesh, zones=zones.copy())


def build_parameter_spaces(integral: Integral, mesh: Any) -> dict[str, ParameterSpace]:
    """Return the space of each field of `integral` that has one, by name."""
    fields = (integral.fields or {}).items()
    return {
        name: parameter_space
        for name, location in fields
        if (parameter_space := build_parameter_space(name, location, mesh))
    }


def with_element(basis: Any, element: Any) -> Any:
    """Return `basis` with another `element`, on the same side of its facets.

    scikit-fem's method of this name does not preserve the side.
    """
    if not isinstance(basis, skfem.FacetBasis):
        return basis.with_element(element)
    mesh, quadrature = basis.mesh, basis.quadrature
    if np.array_equal((new_basis := basis.with_element(element)).tind, basis.tind):
        return new_basis
    return skfem.FacetBasis(
        mesh, element, basis.mapping, quadrature=quadrature, facets=basis.find, side=1
    )


def build_field_operator(name: str, location: Any, basis: Any) -> Operator:
    """Return the matrix from the values of the field `name` to the quadrature points."""
    if (parameter_space := build_parameter_space(name, location, basis.mesh)) is None:
        from_vertices = build_field_operator(name, basis.mesh, basis)
        return from_vertices @ as_operator(
            location, f"fields[{name!r}]", (from_vertices.shape[1], None)
        )
    if parameter_space.zones is None:
        return build_quadrature_operators(
            with_element(basis, parameter_space.element), get_field_values
        )[0][0]
    zones = parameter_space.zones[slice(None) if basis.tind is None else basis.tind]
    return sp.eye_array(parameter_space.zones.max() + 1, format="csr")[
        np.repeat(zones, basis.dx.shape[1])
    ]


def transform_equations(term: Term, rows: Operator) -> Term:
    """Return `term` with its equations multiplied by `rows`, for a state of that many unknowns."""
    if term.unknown_count != rows.shape[1]:
        raise InputError(
            f"The term {term.name!r} has {term.unknown_count} unknowns, but the basis "
            f"{rows.shape[1]}."
        )
    transformed, truncation = copy(term), sp.eye_array(*rows.shape[::-1], format="csr")
    transformed.unknown_count = rows.shape[0]
    transformed.test = [as_operator(rows @ e, "test", (None, None)) for e in term.test]
    if transformed.unknown_count > term.unknown_count:
        transformed.state = [as_operator(d @ truncation, "state", (None, None)) for d in term.state]
    return transformed
