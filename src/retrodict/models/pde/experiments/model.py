"""The model of several experiments, and its steady variant."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError, format_names
from retrodict.models.axes import Axes, Coordinate, Dimension, OutputDescription
from retrodict.models.base import Signature, check_shape
from retrodict.models.labels import LabelMismatch
from retrodict.models.layout import Layout
from retrodict.models.pde.experiments.linear import LinearEquations
from retrodict.models.pde.experiments.observation import StackedObservation
from retrodict.models.pde.experiments.pool import are_equal
from retrodict.models.pde.experiments.separate import SeparateEquations
from retrodict.models.pde.experiments.terms import StackedTerm, stack_terms
from retrodict.models.pde.experiments.validator import StackedValidator
from retrodict.models.pde.residual import ResidualModel
from retrodict.models.pde.term import Term
from retrodict.models.schema import OutputOrder
from retrodict.models.tracing.structure import is_affine
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator

EXPERIMENT_DIMENSION = "experiment"


def stack_matrices(matrices: Sequence[Operator]) -> Operator:
    """Return the block-diagonal CSR matrix of `matrices`."""
    return sp.csr_array(sp.block_diag(matrices, "csr"))


class ExperimentModel(ResidualModel):
    """The `members`, whose states have one size, as one model. Its state holds theirs in turn.

    `members` maps each experiment's name to its model, from one `ExperimentPool`. `arguments` are
    further ones of the next base class.
    """

    def __init__(self, members: Mapping[Any, ResidualModel], **arguments: Any) -> None:
        self.experiment_names, self.members = tuple(members), tuple(members.values())
        first, forms = self.members[0], [member.form for member in self.members]
        if len({form.is_complex for form in forms}) > 1:
            raise InputError("The sensors must read complex values in all experiments or in none.")
        self._reading_shapes = [self._get_reading_shape(member) for member in self.members]
        super().__init__(
            terms=stack_terms([form.terms for form in forms]),
            outputs=stack_matrices([form.outputs for form in forms]),
            linear=stack_matrices([form.linear for form in forms]),
            source=np.concatenate([form.source for form in forms]),
            observe=self._stack_observations(),
            fields={
                name: self._stack_indices([rows] * len(forms))
                for name, rows in first.fields.items()
            },
            fixed=self._stack_indices([member.fixed for member in self.members]),
            **arguments,
        )
        del self.mass  # the property builds it on first use
        self.form = self.form._replace(
            # Newton's method measures each experiment's fields by their own sizes.
            fields=tuple(
                rows + i * first.size for i in range(len(forms)) for rows in first.fields.values()
            ),
            initial=np.concatenate([form.initial for form in forms]),
            solver=first.form.solver,
            is_complex=first.form.is_complex,
        )
        # The signature also covers the terms of an initial state, which a subclass adds.
        signatures = [member._signature for member in self.members]
        required = dict.fromkeys(name for s in signatures for name in s.required)
        optional = dict.fromkeys(n for s in signatures for n in s.optional if n not in required)
        self._signature = Signature(tuple(required), tuple(optional), False)
        self.transport = StackedValidator.from_members(self.members)
        for member in self.members:
            self.parameter_spaces |= member.parameter_spaces
        if first.geometry is not None:
            vertex_dofs = {
                f"{name} ({label})": dofs + i * first.size
                for i, label in enumerate(self.experiment_names)
                for name, dofs in first.geometry.vertex_dofs.items()
            }
            self.geometry = first.geometry._replace(vertex_dofs=vertex_dofs)

    def _stack_indices(self, indices: Sequence[Ints]) -> Ints:
        """Return the indices in the stacked state of each experiment's `indices`."""
        return np.concatenate([rows + i * self.members[0].size for i, rows in enumerate(indices)])

    def _get_reading_shape(self, member: Any) -> tuple[int, ...]:
        """Return the shape of the readings of `member`, before any `observe` function."""
        return (member.form.outputs.shape[0] // (1 + member.form.is_complex),)

    def _stack_observations(self) -> StackedObservation | None:
        """Return the `observe` function of all readings, or None if no experiment has one."""
        functions = [member.form.observe for member in self.members]
        return StackedObservation(functions, self._reading_shapes) if any(functions) else None

    @cached_property
    def mass(self) -> Operator:
        return stack_matrices([member.mass for member in self.members])

    @cached_property
    def free_projector(self) -> Operator:
        return stack_matrices([member.free_projector for member in self.members])

    @property
    def data_shape(self) -> tuple[int, ...]:
        """The shape of the data, with −1 for a length that `observe` decides.

        It has a first axis of experiments if their data have one shape, and else is flat.
        """
        shapes, observe = self._reading_shapes, self.members[0].form.observe
        if not isinstance(self.form.observe, StackedObservation | None):  # a problem replaced it
            return (-1,)
        if len(set(shapes)) > 1 or any(m.form.observe is not observe for m in self.members):
            return (-1,)
        return len(shapes), *(shapes[0] if observe is None else (-1,))

    def describe_outputs(self) -> OutputDescription:
        names = np.array([n if np.isscalar(n) else str(n) for n in self.experiment_names])
        if self.form.observe is not None or self.form.is_complex:
            return OutputDescription()
        if -1 in self.data_shape:
            labels = np.repeat(names, [*map(prod, self._reading_shapes)])
            coordinate = Coordinate(EXPERIMENT_DIMENSION, (0,), labels)
            return OutputDescription(Axes((Dimension(len(labels)),), (coordinate,)))
        axes, sensor_points = self.members[0].describe_outputs()
        for other_axes, other_points in (member.describe_outputs() for member in self.members[1:]):
            axes = axes if axes and other_axes and axes.equals(other_axes) else None
            sensor_points = sensor_points if are_equal(sensor_points, other_points) else None
        axes = axes or Axes.from_shape(self._reading_shapes[0])
        dimension = Dimension(len(names), EXPERIMENT_DIMENSION, names)
        return OutputDescription(axes.prepend_dimension(dimension), sensor_points)

    def check_data(self, shape: tuple[int, ...]) -> None:
        if self.form.observe is None and not self.form.is_complex:
            size = sum(map(prod, self._reading_shapes))
            check_shape((size,) if -1 in self.data_shape else self.data_shape, shape)

    def __call__(self, /, **parameters: Any) -> Floats:
        return super().__call__(**parameters).reshape(self.data_shape)

    def bind_data(self, order: OutputOrder) -> Self:
        """Return this model, unless the data are labelled by its experiments in another order."""
        if (labels := order.schema.labels) is None:
            return self
        names = [str(name) for name in self.experiment_names]
        is_numbered = self.experiment_names == tuple(range(len(names)))
        levels = [
            (level, level_names)
            for level in (*labels.levels, *labels.auxiliary)
            if set(level_names := [str(label) for label in level.values]) == set(names)
            and (level.name == EXPERIMENT_DIMENSION or not (is_numbered or level.is_default))
        ]
        # Sensors may have the same names, so only one level need be that of the experiments.
        levels = [pair for pair in levels if pair[0].name == EXPERIMENT_DIMENSION] or levels
        if levels and not any(
            level_names == sorted(level_names, key=names.index)
            and prod(labels.shape[: level.axis]) == 1
            for level, level_names in levels
        ):
            raise LabelMismatch(
                "The data must hold one experiment after another, along their first axis and in "
                f"the model's order: {format_names(names)}. Axis {levels[0][0].axis} of the data "
                f"has {format_names(dict.fromkeys(levels[0][1]))}."
            )
        return self


class SteadyExperiments(ExperimentModel):
    """Steady experiments, which share their factorisations if they are linear in the state."""

    @property
    def all_terms(self) -> tuple[Term, ...]:
        """The distinct terms of the experiments, each on the state of one."""
        return tuple(t.term if isinstance(t, StackedTerm) else t for t in self.form.terms)

    def _build_equations(self, layout: Layout) -> Any:
        is_linear = all(is_affine(term, term.build_physics(layout)) for term in self.all_terms)
        build = LinearEquations if is_linear else SeparateEquations
        return build(self.form, layout, (self.transport or self).members, self.experiment_names)
