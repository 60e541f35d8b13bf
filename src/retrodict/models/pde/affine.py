"""A model from matrices with scalar factors, such as M(x) du/dt + A(x) u + Σ terms = b(x, t)."""

import re
from collections.abc import Callable, Sequence
from inspect import Parameter
from inspect import Signature as CallSignature
from numbers import Complex, Real
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from retrodict.errors import InputError, format_suggestion
from retrodict.models.base import Signature, hash_source
from retrodict.models.complex_values import is_complex_dtype
from retrodict.models.pde.complex_matrices import (
    as_complex_matrix,
    build_complex_model,
    build_complex_term,
)
from retrodict.models.pde.matrixfiles import as_vector, is_path
from retrodict.models.pde.physics import get_function_name
from retrodict.models.pde.residual import ResidualModel, as_indices
from retrodict.models.pde.term import Term, as_operator, as_terms
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.models.realvalues import reject_complex
from retrodict.numerics.arrays import Flags
from retrodict.numerics.linear import Operator

SCALED_ARGUMENT = "scaled_"  # the argument that a factor multiplies
ROW_SUM_TOLERANCE = 1e-14  # a row sum below this fraction of the absolute sum counts as zero
OTHER_ARGUMENTS = ["observe", "fields", "fixed", "solver", "geometry"]
REPLACED_ARGUMENTS = {"capacity": "mass", "linear": "stiffness", "source": "load"}


class Factor:
    """The scalar factor of a matrix or a load, as the pointwise function that `rd.load` takes.

    factor: a parameter's name, such as "k" or "k[2]"; or a function of parameters and of `t`.
    """

    def __init__(self, factor: str | Callable[..., Any]) -> None:
        self.factor, self._index = factor, None
        if not isinstance(factor, str):
            self.__name__, signature = (
                get_function_name(factor),
                Signature.from_function(factor, "A factor"),
            )
        elif match := re.fullmatch(r"([^\W\d]\w*)(?:\[(\d+)\])?", factor):
            self.__name__, signature = factor, Signature((match[1],), (), False)
            self._index = None if match[2] is None else int(match[2])
        else:
            raise InputError(
                f"The factor {factor!r} is no parameter's name. Give a name such as 'k' or 'k[0]', "
                "or a function, and then the matrix: ('k', 'A1.mtx')."
            )
        self.fingerprint = factor if isinstance(factor, str) else hash_source(factor)
        kind = Parameter.KEYWORD_ONLY
        self.__signature__ = CallSignature(
            [Parameter(name, kind) for name in signature.required]
            + [
                Parameter(name, kind, default=None)
                for name in (*signature.optional, SCALED_ARGUMENT)
            ]
        )

    def __call__(self, /, **arguments: Any) -> Any:
        scaled = arguments.pop(SCALED_ARGUMENT, 1.0)
        if callable(self.factor):
            value = self.factor(**arguments)
        else:
            (value,) = arguments.values()
            if self._index is not None:
                if np.ndim(value) != 1 or self._index >= len(value):  # JAX clamps an index
                    raise InputError(f"There is no {self.factor}: its shape is {np.shape(value)}.")
                value = value[self._index]
        if np.size(value) != 1:
            raise InputError(f"The factor {self.__name__!r} is {np.size(value)} numbers, not one.")
        return value * scaled


def from_matrices(
    stiffness: Any,
    load: Any = (),
    *,
    outputs: Any,
    mass: Any = None,
    inertia: Any = None,
    damping: Any = None,
    terms: Sequence[Term] = (),
    time: Time | None = None,
    times: Any = None,
    initial: Any = None,
    initial_rate: Any = None,
    dtype: Any = float,
    **residual_arguments: Any,
) -> ResidualModel:
    """Return the model mass du/dt + stiffness u + Σ terms = load, with data `outputs` u.

    For second order in time, inertia d²u/dt² + damping du/dt replaces mass du/dt. With
    `dtype=complex`, the arrays, factors and data of a steady model may be complex.

    Each of those matrices, and `load`, is an array, a file, or a list of summands. A summand is
    an array or a file, or a pair of a factor and one of those. The arguments `observe`, `fields`,
    `fixed`, `solver` and `geometry` are those of `ResidualModel`.
    """
    for name in (name for name in residual_arguments if name not in OTHER_ARGUMENTS):
        replacement = REPLACED_ARGUMENTS.get(name)
        arguments = [*CallSignature.from_callable(from_matrices).parameters][:-1] + OTHER_ARGUMENTS
        advice = (
            f" Give it as {replacement}=." if replacement else format_suggestion(name, arguments)
        )
        raise InputError(f"rd.from_matrices has no argument {name}=.{advice}")
    if time is None and (mass is not None or times is not None):
        raise InputError("mass= and times= are for a model in time, so give time=rd.Time(...).")
    if inertia is None and (damping is not None or initial_rate is not None):
        raise InputError("damping= and initial_rate= are for second order in time: give inertia=.")
    if inertia is not None and (time is None or mass is not None):
        raise InputError("inertia= needs time=rd.Time(...), and takes damping= in place of mass=.")
    is_complex = is_complex_dtype(dtype)
    if is_complex and (time is not None or terms or initial is not None):
        raise InputError("A model with dtype=complex is steady: it has no time, terms or initial.")
    initial = _parse_initial(initial, "initial", time is not None)
    initial_rate = _parse_initial(initial_rate, "initial_rate", True)
    if not (summands := _parse_summands(stiffness, "stiffness", is_complex)):
        raise InputError("stiffness must hold at least one matrix.")
    as_matrix = as_complex_matrix if is_complex else as_operator
    factor, first, name = summands[0]
    summands[0] = factor, (first := as_matrix(first, name, (None, None))), name
    size = first.shape[0]
    model_terms = list(as_terms(terms, size)) if terms else []
    linear, stiffness_terms, magnitudes = _assemble_summands(summands, size, "state", is_complex)
    source, load_terms = _assemble_load(load, size, is_complex)
    model_terms += stiffness_terms + load_terms

    capacities, has_mass = {}, np.zeros(size, bool)
    if time is not None:
        fixed = as_indices(residual_arguments.get("fixed", ()), "fixed", size)
        first_order = ("mass", sp.eye_array(size) if mass is None else mass)
        for key, kind, (name, value) in [
            ("capacity", "rates", first_order if inertia is None else ("damping", damping)),
            ("inertia", "accelerations", ("inertia", inertia)),
        ]:
            if value is not None:
                capacities[key], mass_terms, mass_magnitudes = _assemble_summands(
                    _parse_summands(value, name), size, kind, fixed=fixed
                )
                model_terms += mass_terms
                has_mass |= mass_magnitudes.sum(axis=1) > 0
    for value in (initial, initial_rate):
        if not model_terms and isinstance(value, Term):  # a model has at least one term
            model_terms.append(Term(value.fn, test=sp.csr_array((size, 1))))
    if not model_terms:
        raise InputError("Nothing depends on a parameter. Give a part a factor: ('k', matrix).")
    starts_steady = isinstance(initial, str) and initial == "steady"
    if (time is None or starts_steady) and not (terms or is_complex):
        _require_unique_solution(linear, stiffness_terms, magnitudes)

    settings: dict[str, Any] = residual_arguments | {
        "terms": model_terms,
        "outputs": as_matrix(outputs, "outputs", (None, size)),
        "linear": linear,
        "source": source,
        "initial": initial,
    }
    if "fixed" not in settings:
        settings["fixed"] = _find_boundary_rows(linear, magnitudes, terms, has_mass)
    if time is None:
        return build_complex_model(**settings) if is_complex else ResidualModel(**settings)
    return UnsteadyModel(
        time=time, times=times, initial_rate=initial_rate, **capacities, **settings
    )


def _parse_initial(value: Any, name: str, is_transient: bool) -> Any:
    """Return an initial `value` as the model takes it, if it is a file or has a factor."""
    if is_path(value) and value != "steady":
        return as_vector(value, name)
    if not isinstance(value, tuple) or len(value) != 2 or isinstance(value[1], Real | Term):
        return value
    if not is_transient:
        raise InputError("A steady model's initial state is numbers, with no factor.")
    ((factor, array, _),) = _parse_summands(value, name)
    vector = as_vector(array, name)
    return Term(factor, test=vector.reshape(-1, 1)) if callable(factor) else factor * vector


def _find_boundary_rows(
    linear: Operator, magnitudes: Operator, terms: Sequence[Term], has_mass: Flags
) -> Flags:
    """Return a mask of the rows that hold only their diagonal, and so set a boundary value.

    `magnitudes` is the sum of |A| over the stiffness, and `linear` the sum of its constant parts.
    """
    coupled_mask = (magnitudes - sp.diags_array(magnitudes.diagonal())).sum(axis=1) > 0
    for test in (e for term in terms for e in term.test):
        coupled_mask |= abs(test).sum(axis=1) > 0 if sp.issparse(test) else True
    ambiguous_mask = ~coupled_mask & coupled_mask.any() & has_mass & (linear.diagonal() != 0)
    if ambiguous_mask.any():
        raise InputError(
            f"Row {ambiguous_mask.argmax()} of stiffness holds only its diagonal, as a boundary "
            "value does, but its row of mass is not zero. List the boundary values' rows in "
            "fixed=, or give fixed=[] if there are none."
        )
    coupled_mask |= has_mass
    return ~coupled_mask & coupled_mask.any()


def _parse_summands(
    argument: Any, argument_name: str, is_complex: bool = False
) -> list[tuple[Any, Any, str]]:
    """Return, for each summand of `argument`, its factor, its array or file, and its name."""
    is_list = isinstance(argument, list) or (isinstance(argument, tuple) and not argument)
    summands = []
    for i, summand in enumerate(argument if is_list else [argument]):
        name = f"{argument_name}[{i}]" if is_list else argument_name
        if not isinstance(summand, tuple):
            summand = 1.0, summand
        if len(summand) != 2 or isinstance(summand[1], Complex):
            raise InputError(
                f"{name} must be an array, a file or a pair (factor, either), not "
                f"{summand[-1]!r:.80}."
            )
        factor, value = summand
        if not is_complex:
            reject_complex(factor, f"The factor of {name}")
        is_parsed = isinstance(factor, Complex | Factor)
        summands.append((factor if is_parsed else Factor(factor), value, name))
    return summands


def _assemble_load(load: Any, size: int, is_complex: bool) -> tuple[Any, list[Term]]:
    """Return minus the sum of the constant summands of `load`, and a term for each other."""
    source, terms = np.zeros(size), []
    for factor, value, name in _parse_summands(load, "load", is_complex):
        if (vector := as_vector(value, name, is_complex)).shape != (size,):
            raise InputError(f"{name} has shape {vector.shape}, but there are {size} unknowns.")
        if not isinstance(factor, Factor):
            source = source - factor * vector
        elif is_complex:
            terms.append(build_complex_term(factor, sp.csr_array(-vector[:, None]), {}))
        else:
            terms.append(Term(factor, test=-vector[:, None]))
    return source, terms


def _assemble_summands(
    summands: list[tuple[Any, Any, str]],
    size: int,
    input_kind: str,
    is_complex: bool = False,
    fixed: Any = None,
) -> tuple[Operator, list[Term], Operator]:
    """Return the sum of the constant `summands`, a term for each other, and the sum of all |A|.

    `input_kind` is the `Term` argument, such as "state" or "rates". The rows `fixed` are zeroed.
    """
    constant, terms, magnitudes = sp.csr_array((size, size)), [], sp.csr_array((size, size))
    as_matrix = as_complex_matrix if is_complex else as_operator
    for factor, value, name in summands:
        if not sp.issparse(matrix := as_matrix(value, name, (size, size))):
            raise InputError(f"{name} is a LinearOperator, which needs rd.ResidualModel.")
        if fixed is not None:
            matrix = sp.csr_array(sp.diags_array(1.0 - np.isin(np.arange(size), fixed)) @ matrix)
        magnitudes = magnitudes + abs(matrix)
        if not isinstance(factor, Factor):
            constant = constant + factor * matrix
            continue
        if not matrix.count_nonzero():
            raise InputError(f"{name} is zero everywhere.")
        test, differences = _decompose_by_edges(matrix)
        inputs: dict[str, Any] = {input_kind: {SCALED_ARGUMENT: differences}}
        terms.append(
            build_complex_term(factor, test, **inputs)
            if is_complex
            else Term(factor, test=test, weights=abs(test).sum(axis=0), **inputs)
        )
    return constant, terms, magnitudes


def _decompose_by_edges(matrix: Operator) -> tuple[Operator, Operator]:
    """Return E and D with E D = `matrix`.

    D gives uⱼ − uᵢ on each edge of the matrix's graph, and uᵢ where row i has a nonzero sum. These
    take the role of quadrature points. E diag(s) D is symmetric if `matrix` is, which keeps the
    faster solver; and a mask interpolates differences, whose errors E does not amplify.
    """
    size, row_sums = matrix.shape[0], matrix.sum(axis=1)
    i, j = sp.triu(abs(matrix) + abs(matrix.T), 1, "coo").coords
    nonzero_sum_rows = np.flatnonzero(
        np.abs(row_sums) > ROW_SUM_TOLERANCE * abs(matrix).sum(axis=1)
    )
    edges = np.arange(len(i))
    coordinates = (
        np.r_[i, j, nonzero_sum_rows],
        np.r_[edges, edges, len(i) + np.arange(len(nonzero_sum_rows))],
    )
    upper_entries, lower_entries = (
        matrix[a, b] if len(i) else np.empty(0) for a, b in [(i, j), (j, i)]
    )
    signs = np.r_[-np.ones(len(i)), np.ones(len(i) + len(nonzero_sum_rows))]
    shape = size, len(i) + len(nonzero_sum_rows)
    test = sp.csr_array(
        (np.r_[upper_entries, -lower_entries, row_sums[nonzero_sum_rows]], coordinates), shape=shape
    )
    test.eliminate_zeros()
    return test, sp.csr_array((signs, coordinates), shape=shape).T


def _require_unique_solution(linear: Operator, terms: list[Term], magnitudes: Operator) -> None:
    """Raise `InputError` if the stiffness annihilates a constant on a connected component."""
    ones = np.ones(magnitudes.shape[0])
    has_nonzero_sum = abs(linear @ ones) > ROW_SUM_TOLERANCE * (abs(linear) @ ones)
    for term in terms:
        has_nonzero_sum |= term.test[0] @ (term.state[0] @ ones) != 0
    components = connected_components(magnitudes, directed=False)[1]
    if (floating_mask := ~np.isin(components, components[has_nonzero_sum])).any():
        raise InputError(
            f"Nothing fixes the level of unknown {floating_mask.argmax()} and those linked to it: "
            "their rows of stiffness sum to zero. Export the matrices with their boundary "
            "conditions."
        )
