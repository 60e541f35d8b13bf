"""One non-linear or parameter-dependent term, E f(D u, G x), of a residual."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from retrodict.errors import InputError, format_names
from retrodict.models.base import Signature
from retrodict.models.layout import Layout
from retrodict.models.pde.matrixfiles import is_path, load_array
from retrodict.models.pde.physics import Physics, get_function_name
from retrodict.models.pde.slabs import iter_slab_slices
from retrodict.models.realvalues import reject_complex
from retrodict.numerics.arrays import Floats, Ints, validate_finite
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.linear import Operator
from retrodict.numerics.newton import compute_feasible_step
from retrodict.storage.row_blocks import slice_operator

ALL = slice(None)

Bounds = Mapping[str, tuple[float | None, float | None]]


def as_operator(value: Any, name: str, shape: tuple[int | None, int | None]) -> Operator:
    """Return `value` as a CSR matrix or a LinearOperator of `shape` (None matches any length)."""
    value = load_array(value, name)
    if not (sp.issparse(value) or isinstance(value, LinearOperator)):
        value = validate_finite(value, name)
    if value.ndim != 2:
        raise InputError(f"{name} must be a matrix, but its shape is {value.shape}.")
    if np.dtype(value.dtype).kind == "c":
        raise InputError(f"{name} is complex, which needs dtype=complex in rd.from_matrices.")
    if not isinstance(value, LinearOperator):
        value = _to_canonical_csr(value)
        if not np.isfinite(value.data).all():
            raise InputError(f"{name} has entries that are NaN or infinite.")
    if any(n not in (None, length) for n, length in zip(shape, value.shape, strict=True)):
        expected_shape = ", ".join("any" if n is None else str(n) for n in shape)
        raise InputError(f"{name} has shape {value.shape}, but should have ({expected_shape}).")
    return value


def _to_canonical_csr(matrix: Any) -> Operator:
    """Return `matrix` as CSR with sorted indices and no duplicates.

    SciPy may otherwise sort it in place later, which corrupts any matrix that shares its arrays.
    """
    csr = sp.csr_array(matrix, dtype=float)
    if not csr.has_canonical_format:
        (csr := csr.copy()).sum_duplicates()
    if max(csr.nnz, *csr.shape) < 2**31:  # products are limited by memory traffic
        csr.indices, csr.indptr = sp.safely_cast_index_arrays(csr)
    return csr


def _flatten_operators(value: Any) -> tuple[list[Any], tuple[int, ...]]:
    """Return the operators in `value`, one operator or nested lists, and the shape of the lists."""
    if not isinstance(value, list | tuple) or not value or _is_row(value[0]):
        return [value], ()
    children = [_flatten_operators(item) for item in value]
    return [operator for flat, _ in children for operator in flat], (len(value), *children[0][1])


def _is_row(value: Any) -> bool:
    """Return whether `value` is a row of numbers, as in a matrix written as nested lists."""
    if isinstance(value, list | tuple):
        return not value or (np.isscalar(value[0]) and not is_path(value[0]))
    return not is_path(value) and len(getattr(value, "shape", ())) < 2


class Slab(NamedTuple):
    """A term restricted to a contiguous range of points, and the unknowns that it involves."""

    unknowns: slice
    term: "Term"  # with operators restricted to those unknowns


class Term(DropsCaches):
    """E f(D u, G x), where f is `physics`: a function of one point, written in `jax.numpy`.

    `physics` takes its arguments by name. Those in `state`, `fields` and `constants` hold their
    values at the point. Every other argument without a default is a parameter, passed whole.

    test: E, shape (unknowns, points), which integrates. A list for a vector-valued `physics`.
    state: {argument: D}, each (points, unknowns). Lists give a vector or a tensor.
    rates, accelerations: the same for du/dt and for d²u/dt², in a model in time.
    fields: {parameter: G}, each (points, parameter's size), for parameters that vary in space.
    constants: {argument: array}, with points on the last axis.
    bounds: {state argument: (low, high)}, which Newton's method never crosses. None is no bound.
    weights: the points' quadrature weights, which define the L² product of f.
    """

    is_cellwise = False  # whether it is a `CellTerm`, whose Jacobian is assembled cell by cell

    def __init__(
        self,
        physics: Callable[..., Any],
        *,
        test: Any,
        state: Mapping[str, Any] | None = None,
        rates: Mapping[str, Any] | None = None,
        accelerations: Mapping[str, Any] | None = None,
        fields: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        bounds: Bounds | None = None,
        weights: Any = None,
    ) -> None:
        signature = Signature.from_function(physics, "A term's physics")
        self.fn, self.name = physics, get_function_name(physics)
        first, *others = _flatten_operators(test)[0]
        first = as_operator(first, "test", (None, None))
        self.unknown_count, self.point_count = first.shape
        self.test = [first, *(as_operator(e, "test", first.shape) for e in others)]

        items: list[tuple[str, tuple[int, ...]]] = []
        self.state: list[Operator] = []
        self.derivative_orders: tuple[int, ...] = ()  # in time, of each state input
        for order, arguments in enumerate([state, rates, accelerations]):
            for name, value in (arguments or {}).items():
                operators, shape = _flatten_operators(value)
                self.state += [
                    as_operator(d, f"state[{name!r}]", first.shape[::-1]) for d in operators
                ]
                self.derivative_orders += (order,) * len(operators)
                items.append((name, shape))
        # The last `rate_count` state inputs are time derivatives. The time is the last input.
        self.rate_count = len(self.state) - self.derivative_orders.count(0)
        self.complex_inputs: tuple[str, ...] = ()
        self.is_complex = False
        self.time_argument: str | None = None
        self.lower, self.upper = parse_bounds(bounds or {}, Layout(tuple(items)))
        if np.isfinite([self.lower, self.upper])[:, len(self.state) - self.rate_count :].any():
            raise InputError("A rate cannot have bounds.")
        self.fields = {
            name: as_operator(g, f"fields[{name!r}]", (self.point_count, None))
            for name, g in (fields or {}).items()
        }
        items += [(name, ()) for name in self.fields]
        rows = [np.empty((0, self.point_count))]
        for name, value in (constants or {}).items():
            array = self._validate_point_array(value, f"constants[{name!r}]")
            items.append((name, array.shape[:-1]))
            rows.append(array.reshape(-1, self.point_count))
        self.constants = np.concatenate(rows)
        self.weights = (
            None if weights is None else np.abs(self._validate_point_array(weights, "weights"))
        )

        self.is_sparse = all(map(sp.issparse, [*self.test, *self.state, *self.fields.values()]))
        self.inputs = Layout(tuple(items))
        self._check_arguments(signature)
        self.required = tuple(n for n in signature.required if n not in self.inputs.shapes)
        self.optional = tuple(n for n in signature.optional if n not in self.inputs.shapes)

    def with_time_argument(self, name: str) -> "Term":
        """Return the term with its argument `name` as the time, or itself if it has none."""
        if name not in self.required + self.optional:
            return self
        term = copy(self)
        term.time_argument, term.inputs = name, Layout((*self.inputs.items, (name, ())))
        term.constants = np.vstack([self.constants, np.zeros(self.point_count)])
        term.required, term.optional = (
            tuple(n for n in names if n != name) for names in (self.required, self.optional)
        )
        return term

    def with_complex_values(self, complex_names: Collection[str], is_complex: bool) -> "Term":
        """Return the term with the inputs in `complex_names` complex, and so too any values.

        The first axis of such an input holds its real and imaginary parts. With `is_complex`, the
        first half of `test` integrates the real parts of the values, and the second the imaginary.
        """
        term = copy(self)
        term.complex_inputs = tuple(name for name in self.inputs.shapes if name in complex_names)
        term.is_complex = is_complex
        return term

    @property
    def slabs(self) -> list[Slab]:
        """The slabs whose sum is the term. Most terms have only one."""
        return self._slabs or [Slab(ALL, self)]

    @cached_property
    def _slabs(self) -> list[Slab]:
        operators = [*self.state, *(e.T for e in self.test)]
        return [
            self._build_slab(*slices)
            for slices in iter_slab_slices(operators, self.fields.values())
        ]

    def _build_slab(self, points: slice, unknowns: slice) -> Slab:
        """Return the term restricted to `points`, which involve only `unknowns`."""
        term = copy(self)
        term.unknown_count, term.point_count = (
            unknowns.stop - unknowns.start,
            points.stop - points.start,
        )
        term.state = [d.slice_block(points, unknowns) for d in self.state]
        term.test = [e.T.slice_block(points, unknowns).T for e in self.test]
        term.fields = {
            name: slice_operator(g, points, slice(0, g.shape[1])) for name, g in self.fields.items()
        }
        term.constants = self.constants[:, points]
        return Slab(unknowns, term)

    def _validate_point_array(self, value: Any, name: str) -> Floats:
        """Return `value` as a finite array whose last axis has one entry for each point."""
        array = validate_finite(value, name)
        if array.shape[-1:] != (self.point_count,):
            raise InputError(
                f"{name} has shape {array.shape}, but its last axis must hold the term's "
                f"{self.point_count} points."
            )
        return array

    def _check_arguments(self, signature: Signature) -> None:
        """Raise `InputError` if an input is named twice or is not in `signature`."""
        accepted_names = signature.required + signature.optional
        for name, following in pairwise([*sorted(name for name, _ in self.inputs.items), None]):
            if name == following:
                raise InputError(f"{name!r} is given twice among state, fields and constants.")
            if name not in accepted_names and not signature.has_var_keyword:
                raise InputError(
                    f"The pointwise function {self.name!r} has no argument {name!r}: "
                    f"it takes {format_names(accepted_names)}."
                )

    def build_physics(self, layout: Layout) -> Physics:
        """Return the pointwise function, bound to the parameters in `layout`."""
        shared = tuple(name for name in self.required + self.optional if name in layout.shapes)
        varying = len(self.state) + len(self.fields)
        return Physics(
            self.fn,
            self.inputs,
            varying,
            len(self.test),
            shared,
            layout,
            len(self.state),
            self.complex_inputs,
            self.is_complex,
        )

    def interpolate_state(self, u: Floats) -> Floats:
        """Return D u, shape (state inputs, points, ...), for `u` of shape (unknowns, ...)."""
        if not u.any():  # the usual initial state of a linear equation
            return np.zeros((len(self.state), self.point_count, *u.shape[1:]))
        if len(self.state) == 1:
            return (self.state[0] @ u)[None]
        return np.array([d @ u for d in self.state]).reshape(-1, self.point_count, *u.shape[1:])

    def interpolate_fields(
        self, layout: Layout, x: Floats, point_indices: slice | Ints = ALL, is_change: bool = True
    ) -> Floats:
        """Return G x, shape (fields, points, ...), for `x` of shape (dim, ...).

        A fixed field is zero if `x` `is_change`, and otherwise has its value.
        """
        count, rows = self.constants[:0, point_indices].shape[1], []
        for name, g in self.fields.items():
            if name not in layout.fixed:
                field_values = x[layout.slices[name]]
            elif is_change:
                field_values = np.zeros((g.shape[1], *x.shape[1:]))
            else:
                field_values = np.asarray(layout.fixed[name], float).ravel()
            rows.append(
                g[point_indices] @ field_values
                if sp.issparse(g) and count < self.point_count
                else (g @ field_values)[point_indices]
            )
        return np.array(rows).reshape(len(rows), count, *x.shape[1:])

    def gather_inputs(self, layout: Layout, u: Floats, x: Floats) -> Floats:
        """Return the inputs w of the pointwise function, shape (inputs, points)."""
        fields = self.interpolate_fields(layout, x, is_change=False)
        return np.concatenate([self.interpolate_state(u), fields, self.constants])

    def require_within_bounds(self, initial: Floats) -> None:
        """Raise `InputError` if the state `initial` violates the bounds of the term."""
        inputs = (term.interpolate_state(initial[rows]) for rows, term in self.slabs)
        if any(((w < self.lower) | (w > self.upper)).any() for w in inputs):
            raise InputError(
                f"The initial state violates the bounds of the term {self.name!r}. "
                "Pass initial= with a state inside them."
            )

    def compute_max_step(self, u: Floats, du: Floats) -> np.float64:
        """Return the fraction of `du`, at most 1, that keeps `u` within the bounds."""
        if not np.isfinite([self.lower, self.upper]).any():
            return np.float64(1)
        input_steps = (
            (term.interpolate_state(u[rows]), term.interpolate_state(du[rows]))
            for rows, term in self.slabs
        )
        return np.min(
            [compute_feasible_step(w, dw, self.lower, self.upper) for w, dw in input_steps]
        )

    def compute_parameter_derivatives(self, physics: Physics, u: Floats, x: Floats) -> Floats:
        """Return ∂f/∂x at the fixed state `u`, shape (components, points, dim)."""
        field_tangents = self.interpolate_fields(physics.layout, np.eye(len(x)))
        return physics.compute_tangents(
            self.gather_inputs(physics.layout, u, x), x, field_tangents, np.eye(len(x))
        )

    def replace_state(self, inputs: Floats, u: Floats) -> Floats:
        """Return a copy of `inputs` whose state rows are computed from `u`."""
        inputs = inputs.copy()
        for row, d in zip(inputs, self.state, strict=False):
            row[:] = d @ u
        return inputs

    @cached_property
    def largest_weight(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.max())

    @cached_property
    def transposed_fields(self) -> dict[str, Operator]:
        return {name: _transpose_operator(g) for name, g in self.fields.items()}

    @cached_property
    def transposed_test(self) -> list[Operator]:
        return [_transpose_operator(e) for e in self.test]

    def evaluate_test_functions(self, adjoint: Floats) -> Floats:
        """Return Eᵀ `adjoint`, shape (components, points)."""
        return np.array([e @ adjoint for e in self.transposed_test])

    def integrate(self, f: Floats) -> Floats:
        """Return E f, for `f` of shape (components, points, ...)."""
        if not f.flat[-1] and not f.any():
            return np.zeros((self.unknown_count, *f.shape[2:]))
        return sum(
            (e @ component for e, component in zip(self.test[1:], f[1:], strict=True)),
            self.test[0] @ f[0],
        )


def _transpose_operator(operator: Operator) -> Operator:
    """Return the transpose of `operator`, in CSR format if it is sparse."""
    return sp.csr_array(operator.T) if sp.issparse(operator) else operator.T


def parse_bounds(bounds: Bounds, state: Layout) -> tuple[Floats, Floats]:
    """Return the lower and the upper bound of each state input, each of shape (inputs, 1)."""
    lower, upper = np.full((state.size, 1), -np.inf), np.full((state.size, 1), np.inf)
    for name, pair in bounds.items():
        if name not in state.shapes:
            raise InputError(
                f"bounds names {name!r}, but the term's state inputs are "
                f"{format_names(state.shapes)}."
            )
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"The bounds of {name!r} must be a pair (low, high), not {pair!r}.")
        reject_complex(pair, f"A bound of {name!r}")
        low, high = -np.inf if pair[0] is None else pair[0], np.inf if pair[1] is None else pair[1]
        if not low < high:
            raise InputError(f"The bounds of {name!r} are an empty range: {pair}.")
        lower[state.slices[name]], upper[state.slices[name]] = low, high
    return lower, upper


def as_terms(terms: Sequence[Term], unknown_count: int) -> tuple[Term, ...]:
    """Return `terms` as a tuple, checking that each has `unknown_count` unknowns."""
    if not isinstance(terms, Sequence) or not terms or not all(isinstance(t, Term) for t in terms):
        raise InputError("terms must be a list of at least one rd.Term.")
    for term in terms:
        if term.unknown_count != unknown_count:
            raise InputError(
                f"The term {term.name!r} has {term.unknown_count} unknowns, but the model "
                f"{unknown_count}."
            )
    return tuple(terms)
