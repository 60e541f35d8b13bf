"""Experiments in time, which are stepped together on one grid."""

from collections.abc import Mapping, Sequence
from copy import copy
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.models.layout import Layout
from retrodict.models.pde.experiments.assembly import (
    JacobianStructure,
    SharedAssembler,
    stack_factorisations,
)
from retrodict.models.pde.experiments.model import ExperimentModel, stack_matrices
from retrodict.models.pde.experiments.terms import StackedTerm, stack_terms
from retrodict.models.pde.unsteady.grid import Time
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.numerics.arrays import Floats
from retrodict.numerics.linear import Factorisation


class _ExperimentTimes(NamedTuple):
    """The `times` argument of each experiment."""

    arguments: tuple[Any, ...]


class _StackedAssembler:
    """Factorises the Jacobian of a step of `model`, with one factorisation for equal blocks."""

    def __init__(self, model: "TransientExperiments") -> None:
        stacked = cast(tuple[StackedTerm, ...], model.form.terms)
        term_indices = {term.term: k for k, term in enumerate(stacked)}
        structures, self._blocks = [], []
        for index, member in enumerate(model.members):
            terms = tuple(term for term in member.form.terms if term.state)
            form = member.form
            structures.append(JacobianStructure(form.linear, terms, form.solver, member.capacities))
            self._blocks.append(
                [(k := term_indices[t], stacked[k].find_points(index), len(t.state)) for t in terms]
            )
        self._assembler = SharedAssembler(structures)

    def __call__(self, derivatives: Sequence[Floats], **options: Any) -> Factorisation:
        """Return the factorisation for the arguments of `JacobianAssembler`."""
        candidates = (
            ([index], [derivatives[k][:, :count, points] for k, points, count in blocks])
            for index, blocks in enumerate(self._blocks)
        )
        jacobians = self._assembler.factorise_jacobians(candidates, **options)
        return stack_factorisations([(j.experiments, j.factor) for j in jacobians])


class TransientExperiments(ExperimentModel, UnsteadyModel):
    """Experiments in time. Their data follow each other, each in the order of its own model."""

    members: tuple[UnsteadyModel, ...]

    def __init__(self, members: Mapping[Any, UnsteadyModel]) -> None:
        models = list(members.values())
        if len({model.from_steady for model in models}) > 1:
            raise InputError('initial must be "steady" in all experiments or in none.')
        if len({len(model.capacities) for model in models}) > 1:
            raise InputError("The experiments must all be of first order in time, or of second.")
        capacities = map(stack_matrices, zip(*(model.capacities for model in models), strict=True))
        super().__init__(
            members,
            time=models[0].time,
            times=_ExperimentTimes(tuple(model._times for model in models)),
            **dict(zip(("capacity", "inertia"), capacities, strict=False)),
        )
        self.from_steady = models[0].from_steady
        self.initial_terms = tuple(stack_terms([model.initial_terms for model in models]))
        self.initial_rate_terms = tuple(stack_terms([model.initial_rate_terms for model in models]))
        self.initial_rate = np.concatenate([model.initial_rate for model in models])
        self._sensor_outputs = self.form.outputs  # which `observing` may replace

    def _get_reading_shape(self, member: Any) -> tuple[int, ...]:
        return member.sampled_shape

    def _set_observation_times(self, time: Time, times: Any) -> None:
        if not isinstance(times, _ExperimentTimes):
            is_by_output = isinstance(times, list | tuple) and len(times) and np.ndim(times[0])
            if is_by_output or self.form.outputs is not self._sensor_outputs:
                super()._set_observation_times(time, times)
                return
            times = _ExperimentTimes((times,) * len(self.members))
        views = [copy(member) for member in self.members]
        output_count, blocks, offset = self.form.outputs.shape[0], [], 0
        for view, own_times in zip(views, times.arguments, strict=True):
            view._set_observation_times(time, own_times)
            count = view.form.outputs.shape[0]
            node_count = view.sampling.shape[1] // count
            embedding = sp.kron(
                sp.eye_array(node_count), sp.eye_array(count, output_count, k=offset), "csr"
            )
            blocks.append(view.sampling @ embedding)
            offset += count
        self.time, self._times = views[0].time, _ExperimentTimes(tuple(v._times for v in views))
        self.sampling = sp.csr_array(sp.vstack(blocks))
        if (shapes := [view.sampled_shape for view in views]) != self._reading_shapes:
            self._reading_shapes = shapes
            self.form = self.form._replace(observe=self._stack_observations())
        is_uniform = len(set(shapes)) == 1
        self.sampled_shape = (len(shapes), *shapes[0]) if is_uniform else (sum(map(prod, shapes)),)

    @property
    def data_shape(self) -> tuple[int, ...]:
        if isinstance(self._times, _ExperimentTimes):
            return super().data_shape
        return self.sampled_shape if self.form.observe is None else (-1,)

    @property
    def observation_times(self) -> Floats:
        if not isinstance(self._times, _ExperimentTimes):
            return super().observation_times
        return np.unique(np.hstack([np.hstack(times) for times in self._times.arguments]))

    def validate_outflow_times(self) -> None:
        view, identity = copy(self), sp.eye_array(self.members[0].size)
        if sp.issparse(outputs := self.form.outputs):  # sum them onto the state of one experiment
            summation = sp.vstack([identity] * len(self.members), "csr")
            view.form = self.form._replace(outputs=abs(outputs) @ summation)
        UnsteadyModel.validate_outflow_times(view)

    def _build_equations(self, layout: Layout) -> Any:
        evolution: Any = super()._build_equations(layout)
        evolution.assembly = _StackedAssembler(self)
        return evolution
