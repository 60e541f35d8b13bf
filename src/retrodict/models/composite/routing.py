"""Which parameters reach each of a problem's models, and which outputs each computes."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.models.base import Capability, Model
from retrodict.models.composite.complex_outputs import match_complex_data
from retrodict.models.composite.joined import JoinedFunction
from retrodict.models.composite.keyed import KeyedCalls, KeyedTracedFunction, Schemas
from retrodict.models.composite.parts import ParameterPart, Part, Target
from retrodict.models.layout import ArgumentMap, Layout
from retrodict.models.schema import DataSchema, OutputOrder

# One model for all data sets; or one for each name, or for each tuple of names.
ModelSource = Model | Mapping[str | tuple[str, ...], Model]


class OutputBlock(NamedTuple):
    """The data of `schema` at `entries`, and then the `parameter_names` that their noise takes."""

    schema: DataSchema
    entries: slice
    parameter_names: Collection[str] = ()


@dataclass(frozen=True)
class OutputStructure:
    """The `size` flat outputs of a problem with the parameters `layout`: `blocks`, by data set.

    `is_keyed` means that the data are a dictionary. The user's models receive a parameter that has
    one of the `maps` as that map's array.
    """

    layout: Layout
    blocks: Mapping[str, OutputBlock]
    size: int
    is_keyed: bool
    maps: Mapping[str, ArgumentMap]

    def maps_arguments(self, model: Model) -> bool:
        """Return whether `model` may need `maps`. A reduced or emulated one takes x as sampled."""
        return bool(self.maps) and not (
            model.is_reduced or Capability.BATCHED in model.capabilities
        )

    def list_parameter_parts(self) -> list[Part]:
        """Return a part for each likelihood that takes sampled parameters."""
        parts: list[Part] = []
        for _, entries, names in self.blocks.values():
            if count := self.layout.select_parameters(names).size:
                parts.append(ParameterPart(self.layout, names, entries.stop + np.arange(count)))
        return parts


class RoutedModel(NamedTuple):
    """A `model` whose flat outputs are those of `target`. `layout` gives it only what it takes."""

    model: Model
    layout: Layout
    target: Target


def route_models(source: ModelSource, structure: OutputStructure) -> list[RoutedModel]:
    """Return the models of `source` for `structure`.

    Raises `InputError` if a model lacks a parameter or does not suit its data, or if nothing uses
    a parameter.
    """
    if isinstance(source, Mapping):
        routed_models = [_route_model(model, key, structure) for key, model in source.items()]
    elif _is_lowered(source, structure):
        source.check_parameters(structure.layout)
        schema = DataSchema(np.zeros(structure.size), None)
        return [
            RoutedModel(source, structure.layout, Target("", schema, np.arange(structure.size)))
        ]
    else:
        key = tuple(structure.blocks) if structure.is_keyed else None
        routed_models = [_route_model(source, key, structure)]
    _require_used(routed_models, structure)
    return routed_models


def order_data_sets(model: Model, names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `names` of the data sets of `model`, in the order of its flat outputs."""
    experiment_names = tuple(getattr(model.get_full_model(), "experiment_names", ()))
    return experiment_names if set(names) == set(experiment_names) else names


def _replace_models(models: Mapping[Any, Model], changes: Mapping[Any, Any]) -> dict[Any, Model]:
    """Return `models` with `changes`. A reduced model keeps the output order of its full one."""
    replaced = {}
    for key, model in {**models, **changes}.items():
        is_reduced = isinstance(model, Model) and model.is_reduced
        has_order = is_reduced and isinstance(key, tuple) and key in models
        replaced[order_data_sets(models[key], key) if has_order else key] = model
    return replaced


def substitute_models(
    models: Mapping[Any, Model], surrogate: Any, structure: OutputStructure
) -> ModelSource:
    """Return `models` with the entries that `surrogate` replaces; or it alone, if it has all."""
    if isinstance(surrogate, Mapping):
        return _replace_models(models, surrogate)
    if not (isinstance(surrogate, Model) and surrogate.is_reduced) or _is_lowered(
        surrogate, structure
    ):
        return surrogate
    keys = [key for key, model in models.items() if model is surrogate.get_full_model()]
    keys = keys or [key for key, model in models.items() if model.has_equations]
    if len(keys) != 1:
        raise InputError(
            "reduced does not predict every data set. Name the one that it is for, as in "
            f"reduced={{{next(iter(keys or models))!r}: model}}."
        )
    return _replace_models(models, {keys[0]: surrogate})


def _is_lowered(model: Any, structure: OutputStructure) -> bool:
    """Return whether `model` is, or was reduced from, the composite model of such a structure."""
    if model.is_reduced:
        is_composite = structure.is_keyed or bool(structure.list_parameter_parts())
        return is_composite and model.shape == (structure.size,)
    return model.has_equations and isinstance(model.form.observe, JoinedFunction)


def _narrow_layout(model: Model, layout: Layout) -> Layout:
    """Return `layout` if `model` accepts it, and else one that gives it only what it names."""
    try:
        model.check_parameters(layout)
    except InputError as error:
        if not model.argument_names:  # it takes whatever it is given, and so that is at fault
            raise
        narrowed = layout.with_auxiliary(layout.argument_shapes)
        with suppress(InputError):
            model.check_parameters(narrowed)
            return narrowed
        # A misspelt name is both unknown and missing, and only the first error suggests the other.
        if "Did you mean" not in str(error):
            model.check_parameters(narrowed)
        raise
    return layout


def _build_layout(model: Model, structure: OutputStructure) -> Layout:
    """Return the layout for `model`, with the maps of the parameters that it takes.

    Raises `InputError` if equations would need one.
    """
    maps = structure.maps
    for name in maps if model.get_full_model().has_equations else ():
        if name in model.argument_names:
            raise InputError(
                f"A model of equations cannot take {name!r}, which is kriged from pilot points. "
                "Give it a field prior on its own mesh, or call it from a function, as in "
                f"rd.Differentiable(lambda {name}: model({name}={name}))."
            )
    if not structure.maps_arguments(model):
        return _narrow_layout(model, structure.layout)
    layout = _narrow_layout(model, structure.layout.with_maps(maps))
    return layout.with_maps({k: maps[k] for k in model.select_arguments(layout) if k in maps})


def _route_model(
    model: Model, key: str | tuple[str, ...] | None, structure: OutputStructure
) -> RoutedModel:
    """Return `model` for the data set `key`; or for a tuple of them; or for the only data."""
    key = order_data_sets(model, key) if isinstance(key, tuple) else key
    names = [key] if isinstance(key, str) else key or structure.blocks
    schemas = {name: structure.blocks[name].schema for name in names}
    entries = np.r_[*(structure.blocks[name].entries for name in names)]
    if isinstance(key, tuple):
        target = Target("", DataSchema.from_parts(schemas), entries)
    else:
        target = Target(key or "", next(iter(schemas.values())), entries)
    with target.name_errors():
        layout = _build_layout(model, structure)
        model = match_complex_data(model, schemas, layout, is_keyed=isinstance(key, tuple))
        if isinstance(key, tuple):
            model = _flatten_keyed(model, schemas, layout)
        model.check_data(target.schema.data.shape)
        if model.has_equations:  # which may check the data's labels
            model.bind_data(OutputOrder(target.schema))
    return RoutedModel(model, layout, target)


def _flatten_keyed(model: Any, schemas: Schemas, layout: Layout) -> Model:
    """Return a copy of `model`, which predicts the data sets of `schemas`, with flat outputs."""
    flat = copy(model)
    if model.is_black_box:
        names = model.select_arguments(layout)
        calls = KeyedCalls(model, schemas, layout.argument_layout.select_parameters(names))
        flat.fn = calls
        flat.jacobian = model.jacobian and calls.compute_jacobian
        flat.adjoint = model.adjoint and calls.apply_adjoint
    elif Capability.OUTPUT_SELECTION in model.capabilities:
        flat.fn = KeyedTracedFunction(model.fn, schemas, accepts_vector=False)
    elif model.has_equations and model.form.observe is not None:
        from retrodict.models.composite.equations import wrap_observe_function

        return wrap_observe_function(model, lambda fn: KeyedTracedFunction(fn, schemas, True))
    elif len(schemas) == 1:
        model.check_data(next(iter(schemas.values())).data.shape)
    else:
        shape = model.sampled_shape if model.is_transient else getattr(model, "shape", ())
        if sum(length > 1 for length in shape) > 1:
            raise InputError(
                f"The model's outputs have shape {shape}, and cannot be divided among the data "
                f"sets {format_names(schemas)}. Give it an observe= that returns a dictionary."
            )
    return flat


def _require_used(routed_models: Sequence[RoutedModel], structure: OutputStructure) -> None:
    """Raise `InputError` if no model, prior or likelihood takes one of the parameters."""
    layout, models = structure.layout, [routed.model for routed in routed_models]
    used = {
        name
        for model, model_layout, _ in routed_models
        for name in model.select_arguments(model_layout)
    }
    used.update(layout.auxiliary, *(block.parameter_names for block in structure.blocks.values()))
    for name in [name for name in layout.argument_shapes if name not in used][:1]:
        if len(models) == 1:
            models[0].check_parameters(layout.with_auxiliary(used))
        accepted = dict.fromkeys(name for model in models for name in model.argument_names)
        raise InputError(
            f"No model has a parameter {name!r}: they take {format_names(accepted)}."
            + format_suggestion(name, accepted)
        )
