"""The weak form of inertia + storage + div flux = source, assembled term by term."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.sparse.csgraph import connected_components

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.fem.arguments import list_argument_names
from retrodict.fem.bridge import OutflowEquation
from retrodict.fem.carried import CarriedField
from retrodict.fem.coefficients import resolve_constant, resolve_field_location
from retrodict.fem.conditions import Fixed, FixedComponents
from retrodict.fem.flux_checks import has_free_rotation, ignores_rotation, is_antidiffusive
from retrodict.fem.instruments import Outflow
from retrodict.fem.integrals import TIME_SUFFIXES, Integral, build_field_operator, build_term
from retrodict.fem.meshes import format_centroid, get_named_facets
from retrodict.fem.neumann import Total, find_ground_vertex, require_balanced
from retrodict.fem.space import FunctionSpace
from retrodict.fem.transport import BalanceEstimator, BalanceTerm, Transport
from retrodict.fem.unknowns import ComponentValue, Unknown, split_complex_constants
from retrodict.fem.validators import StateValidator, combine_validators
from retrodict.fem.waves import HarmonicWaveValidator, TransientWaveValidator
from retrodict.models.pde.physics import get_function_name
from retrodict.models.pde.term import Bounds, Term
from retrodict.numerics.arrays import Array, Flags, Floats, Ints, validate_finite
from retrodict.numerics.linear import Operator

STORAGE_NAMES = {1: "storage", 2: "inertia"}  # by the order of their time derivative


class WeakForm:
    """inertia u_tt + capacity u_t + Σ terms = source, with its boundary and initial conditions.

    In the `add_*` methods, `cells` is None for the whole mesh, and `value` is as in
    `Unknown.split_value`.
    """

    def __init__(
        self,
        space: FunctionSpace,
        is_transient: bool,
        fields: Mapping[str, Any],
        constants: Mapping[str, Any],
        bounds: Bounds,
    ) -> None:
        self.space, self.is_transient, self.bounds, size = (
            space,
            is_transient,
            bounds,
            space.basis.N,
        )
        self.fields = {
            k: resolve_field_location(space.mesh, k, location) for k, location in fields.items()
        }
        self.constants = {
            k: resolve_constant(space.mesh, k, value, bool(space.complex_names))
            for k, value in constants.items()
        }
        # The identities of the arguments, which the experiments that share one have in common.
        self._input_ids = [{k: id(v) for k, v in d.items()} for d in (fields, constants, bounds)]
        self.terms: list[Term] = []
        self._initial_terms: list[Term] = []
        self.fixed: list[Fixed] = []
        self.source = np.zeros(size)
        self.capacities = {1: sp.csr_array((size, size))}  # by the order of their time derivative
        self._anchored_mask = np.zeros(size, bool)  # equations that fix the additive constant
        self._fixed_facets = {label: np.empty(0, int) for label in space.labels}
        self._grounded_labels: list[str] = []
        self._balance_terms: dict[str, list[BalanceTerm]] = {k: [] for k in space.names}
        self._inflows: dict[str, list[tuple[Ints, ComponentValue]]] = {k: [] for k in space.names}

    def _evaluate_constants(
        self, fn: Any, build_operator: Callable[[str, Any], Operator]
    ) -> dict[str, Array]:
        """Return the constants that `fn` takes, interpolated by `build_operator`."""
        return {
            name: (build_operator(name, location) @ values.reshape(len(values), -1)).T.reshape(
                *values.shape[1:], -1
            )
            for name, (location, values) in self.constants.items()
            if name in list_argument_names(fn)
        }

    def _build_term(
        self, unknown: Unknown, part: ComponentValue, basis: Any, test: Callable[[Any, Any], Any]
    ) -> Term:
        """Return the term that integrates the function of `part` on `basis`.

        Each of its components is integrated against `test(v, w)`, as in a linear form.
        """
        space, (indices, fn) = self.space, part
        argument_names = list_argument_names(fn)
        constants, complex_names = split_complex_constants(
            self._evaluate_constants(fn, partial(build_field_operator, basis=basis))
        )
        if unknown.shape and "normal" in argument_names and isinstance(basis, skfem.FacetBasis):
            constants["normal"] = np.reshape(basis.normals, (*unknown.shape, -1))
        integral = Integral(
            fn,
            test=lambda *v: tuple(test(v[i], v[-1]) for i in indices),
            fields={k: location for k, location in self.fields.items() if k in argument_names},
            bounds={k: pair for k, pair in self.bounds.items() if k in argument_names},
        )
        field_indices = {name: item.indices for name, item in space.unknowns.items()}
        term = build_term(integral, basis, field_indices, self.is_transient, constants)
        return term.with_complex_values(space.complex_inputs + complex_names, unknown.is_complex)

    def _build_load(self, unknown: Unknown, part: ComponentValue, basis: Any) -> Term | Floats:
        """Return the term of a source or an inflow, or its load vector if `part` holds numbers."""
        if callable(part.value):
            return self._build_term(unknown, part, basis, lambda v, _: -v)
        pairs = zip(part.indices, part.value, strict=True)
        return np.sum([a * self.space.integrate_test_functions(i, basis) for i, a in pairs], axis=0)

    def add_load(self, load: Term | Floats) -> None:
        """Add a term to the equations, or a load vector to the source."""
        if not isinstance(load, Term):
            self.source += load
            return
        self.terms.append(load)
        if len(load.state) > load.rate_count:
            self._anchored_mask |= _find_nonzero_rows(load.test)

    def add_flux(self, unknown: Unknown, cells: Ints | None, fn: Any) -> None:
        """Add the flux `fn` of `unknown` in `cells`."""
        argument_names = list_argument_names(fn, "flux")
        space, name, (part,) = self.space, unknown.name, unknown.split_value(fn, "flux")
        basis = space.build_cell_basis(cells, 2 * space.order - 2)
        self._balance_terms[name].append(BalanceTerm(len(self.terms), cells, True, part.indices))
        inputs = tuple(ids.get(k) for ids in self._input_ids for k in argument_names)
        build = partial(self._build_term, unknown, part, basis, lambda v, _: -v.grad)
        self.terms.append(space.build_once(("flux", name, id(fn), basis, inputs), build))
        if len(space.names) == 1 and is_antidiffusive(self.terms[-1], f"grad_{name}"):
            example = "a solid's is -stress" if unknown.shape else f"conduction is -k * grad_{name}"
            raise InputError(
                f"The flux {get_function_name(fn)!r} runs up the gradient. The equation "
                f"is storage + div flux = source, so {example}."
            )

    def add_source(self, unknown: Unknown, cells: Ints | None, value: Any) -> None:
        """Add a source of `unknown` in `cells`."""
        space, name = self.space, unknown.name
        varying_names = {"position", *self.fields, *self.constants}
        varying_names.update(map("".join, product(("", "grad_"), space.names, TIME_SUFFIXES)))
        if isinstance(value, Total):
            value = value.compute_density(unknown, space.build_cell_basis(cells))
        for part in unknown.split_value(value, "source"):
            argument_names = list_argument_names(part.value) if callable(part.value) else ()
            degree = None if varying_names.intersection(argument_names) else space.order
            if name in argument_names or f"grad_{name}" in argument_names:
                term = BalanceTerm(len(self.terms), cells, False, part.indices)
                self._balance_terms[name].append(term)
            self.add_load(self._build_load(unknown, part, space.build_cell_basis(cells, degree)))

    def add_storage(self, order: int, unknown: Unknown, cells: Ints | None, value: Any) -> None:
        """Add a function of the time derivative of `order`, or a number times that derivative."""
        basis, argument_name = self.space.build_cell_basis(cells), STORAGE_NAMES[order]
        if not callable(value):
            if (factor := validate_finite(value, argument_name)).ndim:
                raise InputError(f"{argument_name} must be one number or a function, not an array.")
            count, indices = len(self.space.labels), unknown.indices.ravel()
            form = skfem.BilinearForm(lambda *v: sum(v[i] * v[i + count] for i in indices))
            matrix = float(factor) * sp.csr_array(form.assemble(basis))
            self.capacities[order] = self.capacities.get(order, 0) + matrix
            return
        (part,) = unknown.split_value(value, argument_name)
        self.terms.append(self._build_term(unknown, part, basis, lambda v, _: v))
        if max(self.terms[-1].derivative_orders, default=0) < order:
            request, factor_name = [("a rate", "capacity"), ("an acceleration", "density")][
                order - 1
            ]
            raise InputError(
                f"The {argument_name} {get_function_name(value)!r} must ask for {request}, and "
                f"return the whole term, such as {factor_name} * "
                f"{unknown.name}{TIME_SUFFIXES[order]}."
            )

    def add_inflow(self, unknown: Unknown, facets: Ints, value: Any) -> None:
        """Add an inflow of `unknown` through `facets`."""
        basis = self.space.build_facet_basis(facets)
        value = value.compute_density(unknown, basis) if isinstance(value, Total) else value
        for part in unknown.split_value(value, "inflow"):
            self.add_load(self._build_load(unknown, part, basis))
            self._inflows[unknown.name].append((facets, part))

    def add_fixed(self, unknown: Unknown, facets: Ints, value: Any) -> None:
        """Add a Dirichlet condition for `unknown`, or for some of its components, on `facets`."""
        for indices, part_value in unknown.split_value(value, "fixed"):
            labels = [self.space.labels[i] for i in indices]
            dofs = np.sort([self.space.get_facet_dofs(label, facets) for label in labels])
            if not callable(part_value):
                self.fixed += map(Fixed, dofs, part_value)
            elif invalid_names := [
                k for k in list_argument_names(part_value) if k in self.fields | self.constants
            ]:
                raise InputError(
                    f"A fixed value cannot read {invalid_names[0]!r}, which is in fields or "
                    "constants. Write it as a function of position and of other parameters."
                )
            else:
                self.fixed.append(FixedComponents(dofs, part_value, unknown.is_complex))
            self._anchored_mask[dofs] = True
            for label in labels:
                self._fixed_facets[label] = np.union1d(self._fixed_facets[label], facets)

    def add_ground(self, unknown: Unknown, point: Any, is_steady: bool) -> None:
        """Set to 0 near `point` each component of `unknown` whose level nothing else fixes."""
        space, anchored_mask = self.space, self._find_anchored_rows(is_steady)
        vertex = find_ground_vertex(space.mesh, point)
        labels = [
            label
            for label in unknown.labels
            if not anchored_mask[space.dofs_by_component[label]].any()
            or (is_steady and not self._has_value_dependence(label))
        ]
        if not labels:
            raise InputError(
                f"ground= is for an unknown whose level is free, but the equations of "
                f"{unknown.name!r} already fix it. Leave ground= out."
            )
        flux_count = sum(t.is_flux for terms in self._balance_terms.values() for t in terms)
        for label in labels:
            rows = space.dofs_by_component[label]
            if len(self.terms) == flux_count:  # all loads are then numbers
                require_balanced(self.source[rows], label)
            self.fixed.append(Fixed(dofs := rows[space.scalar_basis.nodal_dofs[:, vertex]]))
            self._anchored_mask[dofs] = True
        self._grounded_labels += labels

    def build_initial(self, unknown: Unknown, value: Any, argument_name: str) -> dict[str, Any]:
        """Return numbers or terms, by component, for the initial `value` or rate of `unknown`."""
        if unknown.is_real_scalar and not callable(value):  # it may have a value for each node
            return {unknown.name: value}
        values: dict[str, Any] = {}
        for indices, part_value in unknown.split_value(value, argument_name):
            labels = [self.space.labels[i] for i in indices]
            if not callable(part_value):
                values.update(zip(labels, part_value, strict=True))
            elif self.is_transient:
                values[labels[0]] = self._build_initial_term(labels, part_value)
                self._initial_terms.append(values[labels[0]])
            else:
                raise InputError("A steady model's initial state is numbers, not a function.")
        return values

    def _build_initial_term(self, labels: list[str], fn: Any) -> Term:
        """Return the term that sets the components `labels` to `fn` at the nodes.

        There, a cellwise field is its mean by volume.
        """
        space, argument_names = self.space, list_argument_names(fn)
        corners, nodal_mean = space.nodal_averaging

        def build_nodal_operator(name: str, location: Any) -> Operator:
            """Return the operator from the field `name` at `location` to values at the nodes."""
            return nodal_mean @ build_field_operator(name, location, corners)

        position = {"position": space.scalar_basis.doflocs} if "position" in argument_names else {}
        identity = sp.eye_array(space.basis.N, format="csc")
        return Term(
            fn,
            test=[identity[:, space.dofs_by_component[label]] for label in labels],
            fields={
                k: build_nodal_operator(k, location)
                for k, location in self.fields.items()
                if k in argument_names
            },
            constants=self._evaluate_constants(fn, build_nodal_operator) | position,
        )

    def build_validator(self) -> StateValidator | None:
        """Return the tests of advected unknowns and of waves, or None if there are none."""
        waves = map(self._build_wave_validator, self.space.unknowns.values())
        return combine_validators([self._build_transport(), *waves])

    def _select_readers(self, name: str, argument: str, is_flux: bool) -> list[BalanceTerm]:
        """Return the fluxes, or the sources, of the unknown `name` that take `argument`."""
        return [
            term
            for term in self._balance_terms[name]
            if term.is_flux == is_flux and argument in self.terms[term.term_index].inputs.shapes
        ]

    def _build_transport(self) -> Transport | None:
        """Return the oscillation test of the advected unknowns, or None if there are none.

        An unknown is advected if its flux reads its value, or its source reads its gradient.
        """
        space, fields, estimators = self.space, {}, {}
        for name, unknown in space.unknowns.items():
            sources = self._select_readers(name, f"grad_{name}", is_flux=False)
            if not (sources or self._select_readers(name, name, is_flux=True)):
                continue
            terms = [term for term in self._balance_terms[name] if term.is_flux] + sources
            for label in unknown.labels:
                rows = space.dofs_by_component[label]
                fields[label] = CarriedField(name, space.mesh, space.scalar_basis.elem, rows)
                estimators[label] = BalanceEstimator(space, label, terms)
        return Transport(fields, estimators) if fields else None

    def _build_wave_validator(self, unknown: Unknown) -> StateValidator | None:
        """Return the test that the mesh resolves the waves of `unknown`; None if it has none."""
        space, name = self.space, unknown.name
        arguments = space, unknown, self._balance_terms[name]
        if not self._select_readers(name, f"grad_{name}", is_flux=True):
            return None
        if self.is_transient:
            has_inertia = self._find_stored_rows(2)[space.dofs_by_unknown[name]].any()
            return TransientWaveValidator(*arguments) if has_inertia else None
        has_waves = self._select_readers(name, name, is_flux=False) and not unknown.is_real_scalar
        return HarmonicWaveValidator(*arguments) if has_waves else None

    def _find_stored_rows(self, min_order: int) -> Flags:
        """Return a mask of the equations with a time derivative of at least `min_order`."""
        operators = [matrix for order, matrix in self.capacities.items() if order >= min_order]
        for term in self.terms:
            operators += term.test * (max(term.derivative_orders, default=0) >= min_order)
        return _find_nonzero_rows([sp.csr_array((self.space.basis.N, 1)), *operators])

    def require_consistent(self) -> None:
        """Raise `InputError` for a name that no function takes, or a fixed facet with an inflow."""
        space, terms = self.space, self.terms + self._initial_terms
        argument_names = sorted({name for term in terms for name in list_argument_names(term.fn)})
        for name in [*self.fields, *self.constants, *self.bounds]:
            if name not in argument_names:
                raise InputError(
                    f"No function asks for {name!r}: they take {format_names(argument_names)}."
                    + format_suggestion(name, argument_names)
                )
        for name in self.bounds.keys() & space.complex_inputs:
            raise InputError(f"bounds names {name!r}, but a complex value cannot have bounds.")
        for name, inflows in self._inflows.items():
            for facets, (indices, value) in inflows:
                fixed_facets = [self._fixed_facets[space.labels[i]] for i in indices]
                is_omitted = space.unknowns[name].shape and not (callable(value) or value.any())
                if (
                    not is_omitted
                    and (overlap := reduce(np.intersect1d, fixed_facets, facets)).size
                ):
                    location = format_centroid(space.mesh.p[:, space.mesh.facets[:, overlap[0]]])
                    raise InputError(
                        f"{name!r} is both fixed and given an inflow at {location}. Keep one of "
                        "the two."
                    )

    def _find_anchored_rows(self, is_steady: bool) -> Flags:
        """Return a mask of the equations that fix an additive constant, as storage does too."""
        return self._anchored_mask | (False if is_steady else self._find_stored_rows(1))

    def _has_value_dependence(self, label: str) -> bool:
        """Return whether a condition or a term reads the value of the component `label`."""
        name = self.space.get_owner(label).name
        is_fixed = self._fixed_facets[label].size > 0 or label in self._grounded_labels
        return is_fixed or any(name in term.inputs.shapes for term in self.terms)

    def require_unique_solution(self, is_steady: bool) -> None:
        """Raise `InputError` if an unknown has a free constant on a connected part of the mesh."""
        space, dofs = self.space, self.space.scalar_basis.element_dofs
        anchored_mask = self._find_anchored_rows(is_steady)
        edges = (np.ones(dofs.size), (dofs.ravel(), np.tile(dofs[0], len(dofs))))
        part_count, parts = connected_components(
            sp.coo_array(edges, shape=(space.scalar_basis.N,) * 2), False
        )
        for label, rows in space.dofs_by_component.items():
            name = space.get_owner(label).name
            floating_mask = ~np.isin(parts, parts[anchored_mask[rows]])
            if floating_mask.any() or (is_steady and not self._has_value_dependence(label)):
                location = format_centroid(space.scalar_basis.doflocs[:, [floating_mask.argmax()]])
                raise InputError(
                    f"Nothing fixes the level of {label!r}"
                    + f" in the separate part of the mesh at {location}" * (part_count > 1)
                    + ", so the equations have no single solution. Give it a fixed= value, "
                    f"or an inflow or source that depends on {name}; or if only its differences "
                    "matter, give ground=, a point at which it is 0. The boundaries are "
                    f"{format_names(space.mesh.boundaries)}."
                )
        for unknown in space.unknowns.values():
            self._require_fixed_rotation(unknown, anchored_mask)

    def _require_fixed_rotation(self, unknown: Unknown, anchored_mask: Flags) -> None:
        """Raise `InputError` if `unknown` is the displacement of a solid that is free to rotate."""
        space, name, dimension = self.space, unknown.name, self.space.mesh.dim()
        if not unknown.shape or unknown.is_complex:
            return
        fixed_mask = anchored_mask[space.dofs_by_unknown[name]].reshape(dimension, -1)
        fluxes = [self.terms[t.term_index] for t in self._balance_terms[name] if t.is_flux]
        if has_free_rotation(space.scalar_basis.doflocs, fixed_mask) and all(
            ignores_rotation(term, f"grad_{name}", dimension) for term in fluxes
        ):
            raise InputError(
                f"The fixed values of {name!r} leave it free to rotate, so the equations have no "
                "single solution. Fix another of its components."
            )

    def build_outflow_equation(self, outflow: Outflow) -> OutflowEquation:
        """Return the equation of the extra unknown that holds `outflow`.

        The flow through fixed facets is the residual of their equations, which conserves exactly. A
        test function that is 1 on them extends to neighbouring fixed facets. There it is weighted,
        and the integral of the normal flux corrects the difference.
        """
        space, label = self.space, str(outflow.unknown)
        unknown, rows = space.get_owner(label), space.dofs_by_component[label]
        facets = get_named_facets(space.mesh, outflow.through)
        fixed_facets, ones = self._fixed_facets[label], np.zeros(space.basis.N)
        ones[rows] = 1
        interior_mask = space.mesh.f2t[1] >= 0
        if outflow.towards is not None:
            return OutflowEquation(
                0 * ones, self._build_interior_flux(unknown, facets, outflow.towards, ones), 0.0
            )
        if interior_mask[np.setdiff1d(facets, fixed_facets)].any():
            raise InputError(
                f"{format_names(outflow.through)} lies inside the mesh, so say which way "
                "counts as out, as in Outflow(name, towards=(1, 0, 0))."
            )
        outflow_facets, other_facets = (
            np.intersect1d(facets, fixed_facets),
            np.setdiff1d(fixed_facets, facets),
        )
        terms, constant = [], 0.0
        outflow_squares, other_squares = (
            space.integrate_facet_squares(label, group) for group in (outflow_facets, other_facets)
        )
        weights = outflow_squares / np.where(
            outflow_squares > 0, outflow_squares + other_squares, 1
        )
        corners = np.flatnonzero(((outflow_squares > 0) & (other_squares > 0))[rows])
        corner_facet_mask = np.isin(space.mesh.facets, corners).any(axis=0) & ~interior_mask
        for group, test_weights in [(outflow_facets, ones - weights), (other_facets, -weights)]:
            terms += [
                (term, -test_weights)
                for term in self._build_normal_flux(unknown, group[corner_facet_mask[group]])
            ]
        for inflow_facets, part in self._inflows[unknown.name]:
            if (overlap := np.intersect1d(inflow_facets, facets)).size:
                load = self._build_load(unknown, part, space.build_facet_basis(overlap))
                if isinstance(load, Term):
                    terms.append((load, -ones))
                else:
                    constant -= load[rows].sum()
        return OutflowEquation(weights, terms, constant)

    def _build_interior_flux(
        self, unknown: Unknown, facets: Ints, towards: Any, ones: Floats
    ) -> list[tuple[Term, Floats]]:
        """Return the terms, with test weights, of the mean flux on the two sides of `facets`."""
        mesh = self.space.mesh
        if len(towards) != mesh.dim() or (mesh.f2t[1, facets] < 0).any():
            raise InputError(
                f"towards= is for a surface inside the mesh, and has {mesh.dim()} components."
            )
        normal_components = np.tensordot(towards, self.space.build_facet_basis(facets).normals, 1)
        if np.abs(normal_components).min() <= 1e-6 * np.linalg.norm(towards):
            raise InputError("towards= must point across the surface, not along it.")
        sides = (self._build_normal_flux(unknown, facets, side, towards) for side in (0, 1))
        return [(term, -ones / 2) for terms in sides for term in terms]

    def _build_normal_flux(
        self, unknown: Unknown, facets: Ints, side: int = 0, towards: Any = None
    ) -> list[Term]:
        """Return the terms ∫ v flux · n on one `side` of `facets`, with n oriented by `towards`."""
        terms = []

        def compute_test_function(v: Any, w: Any) -> Floats:
            """Return the test function `v` times the oriented normal in `w`."""
            normal = np.asarray(w.n)
            sign = 1 if towards is None else np.sign(np.tensordot(towards, normal, 1))
            return np.asarray(v) * normal * sign

        adjacent_cells = self.space.mesh.f2t[side, facets]
        for term_index, cells, is_flux, indices in self._balance_terms[unknown.name]:
            term_facets = facets if cells is None else facets[np.isin(adjacent_cells, cells)]
            if is_flux and term_facets.size:
                part = ComponentValue(indices, self.terms[term_index].fn)
                basis = self.space.build_facet_basis(term_facets, side)
                terms.append(self._build_term(unknown, part, basis, compute_test_function))
        return terms


def _find_nonzero_rows(operators: list[Operator]) -> Flags:
    """Return a mask of the rows in which any of `operators` has a nonzero entry."""
    return np.any([abs(operator).sum(axis=1) > 0 for operator in operators], axis=0)
