"""The integrals of a weak form on an extruded mesh, as cellwise terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.element import DiscreteField

from retrodict.errors import InputError, format_names
from retrodict.fem.arguments import as_list, list_argument_names
from retrodict.fem.extruded.regions import Region, build_region
from retrodict.fem.extruded.shapes import build_plan_interpolation, locate_points
from retrodict.fem.extruded.space import ExtrudedSpace
from retrodict.fem.integrals import Integral, build_parameter_space, get_field_values
from retrodict.fem.quadrature import stack_components
from retrodict.models.pde.cells import JET_SIZE, CellLayout, CellTerm, PointMap
from retrodict.models.pde.physics import get_function_name
from retrodict.models.pde.residual import ParameterSpace
from retrodict.models.pde.term import as_operator
from retrodict.numerics.arrays import Floats, validate_finite
from retrodict.numerics.linear import Operator

GEOMETRY_NAMES = ("position", "depth", "thickness", "grad_bed", "grad_surface", "normal")


class PlanData:
    """Interpolation of the parameters and constants that are given on `plan`, or on their own."""

    def __init__(self, plan: Any) -> None:
        self.plan = plan

    def interpolate_values(self, values: Any, points: Floats, name: str) -> Floats:
        """Return `values` at the vertices, the argument `name`, at `points` (2, count).

        The result has the shape (*values.shape[1:], count).
        """
        array = validate_finite(values, name)
        if array.shape[:1] != (self.plan.nvertices,):
            raise InputError(
                f"{name} has shape {array.shape}, but its first axis must hold the plan's "
                f"{self.plan.nvertices} vertices."
            )
        matrix = build_plan_interpolation(self.plan, self.plan.elem(), points, name)
        return (matrix @ array.reshape(len(array), -1)).T.reshape(*array.shape[1:], -1)

    def find_parameter_space(self, name: str, location: Any) -> ParameterSpace | None:
        """Return the space of the field `name` at `location`; None if that is a sparse matrix."""
        mesh = location.mesh if isinstance(location, skfem.AbstractBasis) else location
        mesh = mesh if isinstance(mesh, skfem.Mesh) else self.plan
        if type(mesh) not in (skfem.MeshTri1, skfem.MeshQuad1):
            raise InputError(
                f"fields[{name!r}] must be on a plan of triangles or quadrilaterals, not on a "
                f"{type(mesh).__name__}."
            )
        return build_parameter_space(name, location, mesh)

    def build_field_operator(self, name: str, location: Any, points: Floats) -> Operator:
        """Return the matrix from the values of the field `name` at `location` to `points`."""
        description = f"The mesh of the field {name!r} does not cover the plan"
        if (space := self.find_parameter_space(name, location)) is None:
            matrix = as_operator(location, f"fields[{name!r}]", (self.plan.nvertices, None))
            return self.build_field_operator(name, self.plan, points) @ matrix
        if space.zones is None:
            return build_plan_interpolation(space.mesh, space.element, points, description)
        cells, _ = locate_points(space.mesh, points, description)
        return sp.eye_array(space.zones.max() + 1, format="csr")[space.zones[cells]]


class TermBuilder:
    """Builds the terms of one model, which share its `layout`, `constants` and regions."""

    def __init__(
        self, space: ExtrudedSpace, layout: CellLayout, data: PlanData, constants: Mapping[str, Any]
    ) -> None:
        self._space, self._layout, self._data, self._constants = space, layout, data, constants
        self._regions: dict[str | None, Region] = {}
        # For each unknown, the coefficients that select its jets: (*shape, JET_SIZE, all jets)
        units = np.eye(JET_SIZE * space.component_count).reshape(
            space.component_count, JET_SIZE, -1
        )
        self._jets = {name: units[unknown.indices] for name, unknown in space.unknowns.items()}

    def get_region(self, boundary: str | None) -> Region:
        """Return the region of `boundary`, or of the volume for None, building it on first use."""
        if boundary not in self._regions:
            self._regions[boundary] = build_region(self._space, boundary)
        return self._regions[boundary]

    def build_terms(self, integral: Integral) -> list[CellTerm]:
        """Return `integral` as one term for the volume, or one for each of its boundaries."""
        names = as_list(integral.basis)
        if not (names and all(name is None or isinstance(name, str) for name in names)):
            raise InputError(
                "On an extruded mesh, the basis of an Integral is None or names of boundaries, not "
                f"{integral.basis!r:.80}."
            )
        return [self._build_term(integral, name) for name in dict.fromkeys(names)]

    def _build_term(self, integral: Integral, boundary: str | None) -> CellTerm:
        """Return the term of `integral` over `boundary`, or over the volume for None."""
        region, function_name = self.get_region(boundary), get_function_name(integral.physics)
        argument_names = list_argument_names(integral.physics, "An integral's physics")
        inputs = {
            argument: array
            for name, jets in self._jets.items()
            for argument, array in [(name, jets[..., 0, :]), (f"grad_{name}", jets[..., 1:, :])]
            if argument in argument_names
        }
        test_map, state_map = (
            self._build_map(region, arrays, is_test)
            for arrays, is_test in [([self._probe_test(integral)], True), (inputs.values(), False)]
        )
        if boundary is not None and any(
            m.coefficients[..., 1:].any() for m in (test_map, state_map)
        ):
            raise InputError(
                f"The integral of {function_name!r} over {boundary!r} uses a gradient, which an "
                "extruded mesh gives only in the volume."
            )
        geometry_names = [k for k in argument_names if k in GEOMETRY_NAMES and k not in inputs]
        for name in set(geometry_names) - region.geometry.keys():
            region_name = repr(boundary) if boundary else "the volume"
            raise InputError(
                f"{function_name!r} takes {name!r}, but the geometry of {region_name} is "
                f"{format_names(region.geometry)}."
            )
        constants = {
            name: values.reshape(*values.shape[:-2], -1)
            for name, values in region.geometry.items()
            if name in geometry_names
        }
        for name in filter(self._constants.__contains__, argument_names):
            values = self._data.interpolate_values(
                self._constants[name], region.plan_points, f"constants[{name!r}]"
            )
            constants[name] = values[..., region.plan_indices]
        fields = {
            name: self._data.build_field_operator(name, location, region.plan_points)
            for name, location in (integral.fields or {}).items()
        }
        return CellTerm(
            integral.physics,
            test_map,
            state_map,
            {name: array.shape[:-1] for name, array in inputs.items()},
            fields={name: matrix[region.plan_indices] for name, matrix in fields.items()},
            constants=constants,
            bounds=integral.bounds,
        )

    def _build_map(self, region: Region, arrays: Any, is_test: bool) -> PointMap:
        """Return the map on `region` with the coefficients in `arrays`, each (..., all jets)."""
        flat = np.concatenate([np.empty(0), *map(np.ravel, arrays)])
        coefficients = flat.reshape(-1, self._space.component_count, JET_SIZE)
        return PointMap(self._layout, region.cells, coefficients, is_test)

    def _probe_test(self, integral: Integral) -> Floats:
        """Return the coefficients of the test function of `integral`, (components, all jets)."""
        fields = [
            DiscreteField(jets[..., 0, :, None], grad=jets[..., 1:, :, None])
            for jets in self._jets.values()
        ]
        shape = JET_SIZE * self._space.component_count, 1
        try:
            values = stack_components((integral.test or get_field_values)(*fields, None), shape)
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise InputError(
                f"The test function of {get_function_name(integral.physics)!r} raised {error!r}. "
                "It takes an argument for each unknown, and then w, which is None on this mesh."
            ) from error
        return np.asarray(values, float).reshape(-1, shape[0])
