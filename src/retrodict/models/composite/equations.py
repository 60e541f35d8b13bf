"""Equations with other parts beside them, as one residual form whose observation has all outputs.

The result is an ordinary model of equations, so it has warm starts, reduced models, forecasts
from its state and a measured discretisation error.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from retrodict.models.base import Signature
from retrodict.models.composite.joined import (
    JoinedFunction,
    hash_parts,
    is_argument_name,
    join_blocks,
    pack_arguments,
)
from retrodict.models.composite.parts import EquationPart, HostPart, Part
from retrodict.models.composite.stacked import StackedModel
from retrodict.models.layout import Layout
from retrodict.models.pde.form import build_observation
from retrodict.models.pde.physics import Observation
from retrodict.models.pde.refinement import MeshRefiner, RefinedModel
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class RelayingObservation(Observation):
    """An observation that calls black boxes. Outside a reduced model, their errors are raised."""

    fn: "JoinedObservation"

    def _call_relayed(self, function: Callable[..., Any], is_new_solve: bool, *arrays: Any) -> Any:
        """Return the NumPy results of the compiled `function` of `arrays`."""
        with ExitStack() as stack:
            for part in self.fn.host_parts:
                if is_new_solve:
                    part.host_function.clear_cache()
                stack.enter_context(part.host_function.relay_context())
            return jax.device_get(function(*arrays))

    @cached_property
    def _compiled(self) -> Observation:
        return Observation(self.fn, self.shared, self.layout)

    @cached_property
    def propagate_tangents(self) -> Callable[[Array, Array, Array], tuple[Array, Array]]:
        return partial(self._call_relayed, self._compiled.propagate_tangents, True)

    @cached_property
    def products(self) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
        observe, jvp, vjp = self._compiled.products
        relay = self._call_relayed
        return partial(relay, observe, True), partial(relay, jvp, False), partial(relay, vjp, False)


class JoinedObservation(JoinedFunction):
    """All flat outputs, from the linear outputs y of `equations` and from the other `parts`."""

    def __init__(self, equations: Sequence[EquationPart], parts: Sequence[Part]) -> None:
        super().__init__(parts)
        self.fingerprint += hash_parts(equations)
        self.host_parts = [part for part in parts if isinstance(part, HostPart)]
        self.observation_class = RelayingObservation if self.host_parts else Observation
        # Only these reach a worker or a reduced model, and not the matrices.
        self._segments, start = [], 0
        for part in equations:
            form, observation = part.model.form, build_observation(part.model.form, part.layout)
            if observation is not None:
                layout = part.layout.select_parameters([*observation.shared, *part.layout.fixed])
                observation = build_observation(form, layout)
                self._names += layout.shapes
            rows = slice(start, start := start + form.outputs.shape[0])
            self._segments.append((rows if equations[1:] else ..., observation, part.target))

    @property
    def __signature__(self) -> inspect.Signature:
        outputs = inspect.Parameter("_outputs", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return inspect.Signature([outputs, *self._list_arguments()])

    def __call__(self, y: Array, /, **parameters: Array) -> Array:  # type: ignore[override]
        blocks = []
        for rows, observation, target in self._segments:
            blocks.append(jnp.asarray(y[rows]))
            if observation is not None:
                x = pack_arguments(observation.layout, parameters, jnp)
                blocks[-1] = observation.compute_values(blocks[-1], x)
            target.require_shape(blocks[-1].shape)
        entries = [target.entries for *_, target in self._segments] + [
            p.entries for p in self.parts
        ]
        return join_blocks(
            [block.ravel() for block in blocks] + self.trace_parts(parameters), entries
        )


def can_join_equations(equations: Sequence[EquationPart], layout: Layout) -> bool:
    """Return whether `equations` make one residual form: a single model, or sparse steady ones."""
    models = [part.model for part in equations]
    if not all(map(is_argument_name, layout.shapes)):
        return False
    return len(models) == 1 or all(m.has_state and m.form.is_sparse for m in models)


def join_equations(
    equations: Sequence[EquationPart], parts: Sequence[Part], layout: Layout
) -> ResidualModel:
    """Return the model for `layout` that solves `equations`, and also predicts `parts`."""
    models = [part.model for part in equations]
    if len(models) == 1:
        model = copy(models[0])
    else:
        names = [part.target.name or str(index) for index, part in enumerate(equations)]
        members = [(part.model, part.full_layout) for part in equations]
        model = StackedModel(dict(zip(names, members, strict=True)))
    entries = np.concatenate([part.target.entries for part in equations])
    is_linear = not any(build_observation(part.model.form, part.layout) for part in equations)
    if parts or not is_linear or len(models) == 1 or (np.diff(entries) != 1).any():
        model.form = model.form._replace(
            observe=JoinedObservation(equations, parts), is_complex=False
        )
    else:  # the outputs stay linear, which a joint model exploits
        for part in equations:
            part.target.require_shape(part.model.form.outputs.shape[:1])
    model._signature = Signature((), tuple(layout.argument_shapes), has_var_keyword=False)

    def join_variants(variants: Sequence[ResidualModel]) -> ResidualModel:
        """Return the same composite of other discretisations of the `equations`."""
        pairs = zip(variants, equations, strict=True)
        return join_equations(
            [EquationPart(m, p.full_layout, p.target) for m, p in pairs], parts, layout
        )

    model.mesh_refiner = MeshRefiner(partial(_refine_meshes, models, join_variants))
    model.coarse = None
    if any(m.coarse is not None for m in models):
        model.coarse = join_variants([m.coarse or m for m in models])
    return model


def _refine_meshes(
    models: Sequence[ResidualModel], join: Callable[[Sequence[ResidualModel]], ResidualModel]
) -> RefinedModel:
    """Return the `join` of `models` on finer meshes, or raise `RefinementUnavailable`."""
    fine, prolongations, orders = zip(*(model.refine_mesh() for model in models), strict=True)
    prolongation = sp.block_diag(prolongations, "csr") if models[1:] else prolongations[0]
    return RefinedModel(join(fine), prolongation, int(np.min(orders)))


def wrap_observe_function(
    source: ResidualModel, wrap: Callable[[Any], Callable[..., Any]]
) -> ResidualModel:
    """Return a copy of `source` in which `wrap` is applied to `observe`, on any mesh."""
    model = copy(source)
    model.form = source.form._replace(observe=wrap(source.form.observe))
    model.coarse = source.coarse and wrap_observe_function(source.coarse, wrap)
    model.mesh_refiner = MeshRefiner(
        partial(_refine_meshes, [source], lambda fine: wrap_observe_function(fine[0], wrap))
    )
    return model
