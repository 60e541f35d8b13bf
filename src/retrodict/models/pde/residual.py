"""A steady model in residual form: R(u; x) = b + A u + Σ E f(D u, G x) = 0, y = g(C u, x)."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError, format_names, require_choice
from retrodict.models.axes import Axes, Dimension, OutputDescription
from retrodict.models.base import Capability, Model, Signature, hash_source
from retrodict.models.complex_values import PART_NAMES
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.equations import Equations
from retrodict.models.pde.form import Form, compress_for_pickling
from retrodict.models.pde.iterative import IterativeEquations
from retrodict.models.pde.matrixfiles import as_vector
from retrodict.models.pde.multilevel import MultilevelEquations
from retrodict.models.pde.partitioned.selection import (
    build_partitioned_equations,
    require_default_placement,
)
from retrodict.models.pde.refinement import MeshRefiner, RefinedModel
from retrodict.models.pde.solver_selection import (
    compare_with_factorisation,
    has_zero_diagonal,
    list_field_sizes,
)
from retrodict.models.pde.term import Term, as_operator, as_terms
from retrodict.models.pde.traced_call import trace_solve
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.backend import is_tracing, use_double_precision
from retrodict.numerics.krylov import Krylov
from retrodict.numerics.linear import Operator, SolverChoice
from retrodict.numerics.multilevel import MultilevelSolver
from retrodict.numerics.nodal_structure import NodalStructure


class Geometry(NamedTuple):
    """The mesh of a state, for plots."""

    points: Floats  # (dimension, vertices)
    cells: Ints  # (corners, cells)
    vertex_dofs: dict[str, Ints]  # for each field, its entry of u at every vertex


class ParameterSpace(NamedTuple):
    """The discretisation of a parameter that varies in space."""

    mesh: Any  # a scikit-fem mesh; `element` is a scikit-fem element
    element: Any = None
    zones: Ints | None = None  # instead of an element: for each cell, the index of its value
    zone_names: tuple[str, ...] = ()  # for each value, if the zones have names


class ResidualModel(Model):
    """The model R(u; x) = source + linear u + Σ terms = 0, with data `outputs` u.

    Jacobians, sensitivities and reduced models are derived from the terms' pointwise functions.
    Every matrix may be a SciPy `LinearOperator` instead, if `solver` is given.

    observe: `observe(y, **parameters)`, in `jax.numpy`, turns y = outputs u into the data.
    fields: {name: indices into u}. Each field is scaled and reduced on its own.
    fixed: indices into u whose equations set boundary values.
    mass: the matrix of the L² product, in which POD works. By default the identity.
    initial: where Newton's method starts when it has no better guess. By default zero.
    solver: `solver(jacobian)` returns a function that solves for one right-hand side. Adjoints
        use that function's attribute `transposed` if it has one, and else `solver(jacobian.T)`.
        An `rd.Krylov` is one. By default a large 3-D mesh gets multigrid, unless it is "direct".
    """

    capabilities = frozenset({Capability.STEADY})
    transport: Any = None  # a `StateValidator` of `rd.fem`, which rejects an unresolved state
    parameter_spaces: dict[str, ParameterSpace]
    coarse: "ResidualModel | None" = None  # a cheap approximation for a sampler's gradients
    mesh_refiner = MeshRefiner()
    near_null_space: Floats | None = None  # (unknowns, count): the rigid motions, for multigrid
    # Set if a mesh has thin cells, sliding, several fields or elements that are not linear.
    describe_nodes: Callable[[], NodalStructure] | None = None
    sensor_description = OutputDescription()  # of the readings `outputs` u, as a vector

    def __init__(
        self,
        *,
        terms: Sequence[Term],
        outputs: Any,
        linear: Any = None,
        source: Any = None,
        observe: Callable[..., Any] | None = None,
        fields: Mapping[str, Any] | None = None,
        fixed: Any = (),
        mass: Any = None,
        initial: Any = None,
        solver: SolverChoice = None,
        geometry: Geometry | None = None,
    ) -> None:
        outputs = as_operator(outputs, "outputs", (None, None))
        size = self.size = outputs.shape[1]
        square = (size, size)
        if fields:
            self.fields = _validate_partition(fields, size)
        self.fixed = as_indices(fixed, "fixed", size)
        self.mass = as_operator(sp.eye_array(size) if mass is None else mass, "mass", square)
        self.geometry, self.parameter_spaces = geometry, {}
        self._is_direct = isinstance(solver, str)
        if isinstance(solver, str):
            require_choice("solver", solver, ["direct"])
            solver = None
        elif not (solver is None or callable(solver)):
            raise InputError(f"solver must be a function or an rd.Krylov, not {solver!r:.80}.")
        elif isinstance(solver, Krylov) and (fields or self.fixed.size):
            solver = self._attach_blocks(solver)
        self.form = Form(
            source=broadcast_vector(source, "source", size),
            linear=as_operator(
                sp.csr_array(square) if linear is None else linear, "linear", square
            ),
            terms=as_terms(terms, size),
            outputs=outputs,
            observe=observe,
            fields=tuple(self.fields.values()) if fields else (slice(None),),
            initial=broadcast_vector(initial, "initial", size),
            solver=solver,
        )
        if solver is None and not self.form.is_assembled:
            raise InputError("A model with a LinearOperator needs a linear solver: pass solver=.")
        terms = self.all_terms
        if self.is_transient and isinstance(solver, Krylov):
            require_default_placement(solver)
        if not self.is_transient and any(term.rate_count for term in terms):
            raise InputError(
                "A term has rates, so the model needs a span of time: use rd.UnsteadyModel."
            )
        required = [name for term in terms for name in (*term.required, *term.fields)]
        optional = [name for term in terms for name in term.optional]
        if observe is not None:
            signature = Signature.from_function(observe, "observe")
            required += signature.required[1:]
            optional += signature.optional
        self._signature = Signature(tuple(dict.fromkeys(required)), tuple(optional), False)
        self._equations: dict[Layout, Equations] = {}

    def describe_outputs(self) -> OutputDescription:
        axes, points = self.sensor_description
        if axes is not None and self.form.is_complex:
            parts = Dimension(2, "part", np.array(PART_NAMES))
            axes = Axes((*axes.dimensions, parts), axes.coordinates)
        return OutputDescription(axes if self.form.observe is None else None, points)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without compiled equations and with sparse vectors."""
        state = self.__dict__ | {"_equations": {}, "form": compress_for_pickling(self.form)}
        if isinstance(self.form.fields[0], slice):
            state.pop("fields", None)
        state.pop("blocks", None)
        return state

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(self.__dict__ | {"_equations": {}})
        return duplicate

    @cached_property
    def fields(self) -> dict[str, Ints]:
        """The indices into u of each field; by default one field, "u"."""
        return {"u": np.arange(self.size)}

    @cached_property
    def free_projector(self) -> Operator:
        """The projector onto the unknowns that no boundary condition sets."""
        return sp.diags_array(1.0 - np.isin(np.arange(self.size), self.fixed))

    @property
    def state_size(self) -> int:
        return self.size

    def hash_functions(self) -> str:
        hashes = [hash_source(term.fn) for term in self.all_terms]
        return "".join(hashes) + getattr(self.form.observe, "fingerprint", "")

    @property
    def all_terms(self) -> tuple[Term, ...]:
        """Every term whose pointwise function takes parameters of the model."""
        return self.form.terms

    @cached_property
    def blocks(self) -> dict[str, Ints]:
        """The indices of each field, split into free values and boundary values.

        The two are separate blocks because their equations are of different kinds.
        """
        blocks: dict[str, Ints] = {}
        for name, rows in self.fields.items():
            fixed_mask = np.isin(rows, self.fixed)
            blocks |= {name: rows[~fixed_mask], f"{name} on the boundary": rows[fixed_mask]}
        return {name: rows for name, rows in blocks.items() if rows.size}

    @property
    def argument_names(self) -> tuple[str, ...]:
        return self._signature.names

    def check_parameters(self, layout: Layout) -> None:
        shapes = layout.argument_shapes
        try:
            self._signature.check_names(self.select_arguments(layout))
        except InputError as error:
            missing = [name for name in self._signature.required if name not in shapes]
            advice = dict.fromkeys(map(self._suggest_argument, missing))
            raise InputError(f"{error}{''.join(advice)}") from None
        for term in self.all_terms:
            for name, g in term.fields.items():
                if not shapes[name] or prod(shapes[name]) != g.shape[1]:
                    raise InputError(
                        f"The field {name!r} has shape {shapes[name]}, but the term "
                        f"{term.name!r} needs {g.shape[1]} values."
                    )

    def _suggest_argument(self, name: str) -> str:
        """Return a hint on what the unfilled argument `name` may have meant, or an empty string."""
        if not self.is_transient and name.removeprefix("grad_") in [
            "t",
            *(f"{k}_{suffix}" for k in self.fields for suffix in ("t", "tt")),
        ]:
            return " A steady model has no time and no rates: give time=rd.Time(...) and times=."
        if self.geometry is None:
            return ""
        if name in ("x", "y", "z"):
            return " For a point's coordinates, ask for position."
        if name.startswith("grad_") or name.endswith("_t") or len(name) == 1:
            unknowns = format_names(k for k in self.fields if k.isidentifier())
            return f" The unknowns are named {unknowns}, and any other argument is a parameter."
        return ""

    def get_equations(self, layout: Layout) -> Equations:
        """Return the equations for the parameters in `layout`, building them on first use."""
        if layout not in self._equations:
            self.check_parameters(layout)
            self._equations[layout] = self._build_equations(layout)
        return self._equations[layout]

    def refine_mesh(self) -> RefinedModel:
        """Return the same model on a finer mesh, or raise `RefinementUnavailable`."""
        return self.mesh_refiner.refine_mesh()

    def _build_equations(self, layout: Layout) -> Any:
        """Return new equations for `layout`, with a direct or an iterative solver."""
        if isinstance(self.form.solver, Krylov):
            if partitioned := build_partitioned_equations(self.form, layout):
                return partitioned
            if form := self._select_multilevel_form():
                return MultilevelEquations(form, layout)
            solver = replace(self.form.solver, _near_null_space=self.near_null_space)
            return IterativeEquations(self.form._replace(solver=solver), layout)
        direct = Equations(self.form, layout)
        if self._is_direct:
            return direct
        is_solid = self.geometry is not None and len(self.geometry.points) == 3
        comparison = compare_with_factorisation(direct, is_solid and bool(self.describe_nodes))
        if comparison.is_faster:
            form = self._build_multilevel_form(Krylov.tolerance, comparison.has_fallback)
            return MultilevelEquations(form, layout, direct if comparison.has_fallback else None)
        if not self.form.is_cellwise and direct.should_use_multigrid:
            solver = self._attach_blocks(
                Krylov(_is_tentative=True, _near_null_space=self.near_null_space)
            )
            return IterativeEquations(self.form._replace(solver=solver), layout, direct)
        return direct

    def _select_multilevel_form(self) -> Form | None:
        """Return `form` with the multilevel solver, if its `Krylov` needs more than aggregation."""
        form, solver = self.form, self.form.solver
        if not (isinstance(solver, Krylov) and solver.preconditioner is None and form.is_assembled):
            return None
        if self.describe_nodes or len(list_field_sizes(form)) > 1 or has_zero_diagonal(form):
            return self._build_multilevel_form(solver.tolerance)
        return None

    def _build_multilevel_form(self, tolerance: float, is_tentative: bool = False) -> Form:
        """Return `form` with a `MultilevelSolver` that has these two arguments."""
        structure = self.describe_nodes() if self.describe_nodes else None
        solver = MultilevelSolver(self.form.fields, tolerance, structure, self.mass, is_tentative)
        return self.form._replace(solver=solver)

    def _attach_blocks(self, solver: Krylov) -> Krylov:
        """Return `solver` with `blocks` as the fields that it scales separately.

        Boundary values count as a field because they have different units in an adjoint solve.
        """
        return replace(solver, _fields=tuple(self.blocks.values()))

    def _bind_parameters(self, parameters: Mapping[str, Any]) -> tuple[Any, Floats]:
        """Return the equations for `parameters`, and their flat vector x."""
        layout = Layout.from_values(parameters)
        return self.get_equations(layout), layout.pack(parameters, "the call")

    def has_complex_outputs(self, layout: Layout) -> bool:
        if not self.form.is_complex:
            return False
        observation = self.get_equations(layout).observation
        return observation is not None and observation.has_complex_values(
            self.form.outputs.shape[0]
        )

    @property
    def linear_output_shape(self) -> tuple[int, ...]:
        """The shape of the outputs before any `observe` function."""
        return self.form.outputs.shape[:1]

    def linearise_call(self, layout: Layout, x: Floats) -> Linearisation:
        """Return the linearisation of the flat outputs of a call at `x`."""
        return self.get_equations(layout).linearise_model(x)

    def __call__(self, /, **parameters: Any) -> Floats:
        if is_tracing():
            return self._join_complex_outputs(*trace_solve(self, parameters))
        equations, x = self._bind_parameters(parameters)
        with use_double_precision():
            outputs = equations.solve_point(x)[0][:, 0]
        return self._join_complex_outputs(outputs, equations.layout)

    def _with_state_outputs(self) -> Self:
        """Return a copy whose outputs are the whole state."""
        model = copy(self)
        model.form = self.form._replace(
            outputs=sp.eye_array(self.size).tocsr(), observe=None, is_complex=False
        )
        return model

    def state(self, /, **parameters: Any) -> Floats:
        """Return the solution u."""
        if is_tracing():
            return trace_solve(self._with_state_outputs(), parameters)[0]
        equations, x = self._bind_parameters(parameters)
        with use_double_precision():
            return equations.solve(x)

    def sensitivities(self, /, **parameters: Any) -> dict[str, Floats]:
        """Return the derivative of the data by each parameter, shape (data, *parameter's shape)."""
        equations, x = self._bind_parameters(parameters)
        with use_double_precision():
            jacobian = equations.solve_point(x, tangent_tolerance=0.0)[0][:, 1:]
        by_name = equations.layout.unpack(self._join_complex_outputs(jacobian.T, equations.layout))
        return {name: np.moveaxis(value, -1, 0) for name, value in by_name.items()}


def broadcast_vector(value: Any, name: str, size: int) -> Floats:
    """Return `value`, a number, a vector or None for zero, as a vector of length `size`."""
    array = as_vector(0.0 if value is None else value, name)
    if array.shape not in ((), (size,)):
        raise InputError(f"{name} has shape {array.shape}, but the model has {size} unknowns.")
    return np.full(size, array) if array.any() else np.zeros(size)


def as_indices(value: Any, name: str, size: int) -> Ints:
    """Return indices, a slice or a boolean mask as an array of indices into `size` unknowns."""
    try:
        if not isinstance(value, slice) and np.size(value := np.asarray(value)) == 0:
            return np.empty(0, np.intp)
        return np.arange(size)[value].ravel()
    except IndexError as error:
        raise InputError(f"{name} does not index the model's {size} unknowns: {error}.") from None


def _validate_partition(fields: Mapping[str, Any], size: int) -> dict[str, Ints]:
    """Return the sorted indices of each field, checking that each unknown is in exactly one."""
    indices = {name: as_indices(rows, f"fields[{name!r}]", size) for name, rows in fields.items()}
    counts = np.bincount(np.concatenate(list(indices.values())), minlength=size)
    if (counts != 1).any():
        first = int(np.argmax(counts != 1))
        raise InputError(f"Unknown {first} is in {counts[first]} fields, but must be in just one.")
    return {name: np.sort(rows) for name, rows in indices.items()}
