"""The one model that computes a problem's flat outputs, with the best capabilities of its parts."""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np

from retrodict.models.base import Capability, Model
from retrodict.models.composite.joined import JoinedBlackBox, JoinedFunction, JoinedTraceable
from retrodict.models.composite.parts import (
    BlackBoxPart,
    EquationPart,
    FunctionPart,
    ModelPart,
    Part,
    TracedPart,
)
from retrodict.models.composite.routing import OutputStructure, RoutedModel
from retrodict.models.layout import Layout
from retrodict.numerics.central_differences import TypicalRange

# Up to this many unknowns, a program is emulated or differenced as a whole, by adaptive steps.
MAX_PROGRAM_DIFFERENCE_DIM = 48


def lower_models(
    routed_models: Sequence[RoutedModel],
    structure: OutputStructure,
    get_ranges: Callable[[], TypicalRange],
) -> Model:
    """Return the model of the flat outputs of `structure`. `get_ranges()` describes the prior.

    It is traceable if all `routed_models` are. Otherwise it is in residual form if any is and the
    others can join it, and else a black box with whatever derivatives they allow.
    """
    layout, first = structure.layout, routed_models[0]
    has_all_outputs = np.array_equal(first.target.entries, np.arange(structure.size))
    if has_all_outputs and first.layout == layout and not first.target.name:
        return first.model.bind_layout(layout)
    parts = [_build_part(routed, get_ranges) for routed in routed_models]
    all_parts = [*parts, *structure.list_parameter_parts()]
    if all(isinstance(part, TracedPart) for part in parts):
        return _join_traceable(parts, all_parts, layout)
    black_box = JoinedBlackBox(all_parts, layout, _should_offer_derivatives(parts, layout))
    equations = [part for part in parts if isinstance(part, EquationPart)]
    boxes = [part for part in parts if isinstance(part, BlackBoxPart)]
    if not equations or any(box.is_external for box in boxes):
        return black_box
    from retrodict.models.composite.equations import can_join_equations, join_equations

    if not can_join_equations(equations, layout):
        return black_box
    model = join_equations(equations, [part for part in all_parts if part not in equations], layout)
    model.black_box_form = black_box if boxes else None
    return model


def _build_part(routed: RoutedModel, get_ranges: Callable[[], TypicalRange]) -> ModelPart:
    """Return the kind of part that suits the model of `routed`."""
    model, layout, target = routed
    with target.name_errors():
        model = model.bind_layout(layout)
    if model.has_equations:
        return EquationPart(model, layout, target)
    if model.is_black_box:
        return BlackBoxPart(model, layout, target, get_ranges())
    is_function = Capability.OUTPUT_SELECTION in model.capabilities
    return (FunctionPart if is_function else TracedPart)(model, layout, target)


def _join_traceable(parts: Sequence[ModelPart], all_parts: Sequence[Part], layout: Layout) -> Model:
    """Return one JAX function of `all_parts`, if the models of `parts` are alike functions."""
    settings = {part.model.no_data for part in parts}
    if not all(isinstance(p, FunctionPart) for p in parts) or settings not in ({"auto"}, {()}):
        return JoinedTraceable(all_parts, layout)
    from retrodict.models.differentiable import Differentiable

    for part in parts:  # the whole function is searched for no-data values instead
        part.model = copy(part.model)
        part.model.no_data = ()
    return Differentiable(JoinedFunction(all_parts), no_data=settings.pop())


def _should_offer_derivatives(parts: Sequence[ModelPart], layout: Layout) -> bool:
    """Return whether differencing the parts without derivatives beats differencing the whole."""
    differenced = [part for part in parts if part.model.lacks_derivatives]
    is_printed = any(Capability.TEXT_OUTPUTS in p.model.capabilities for p in differenced)
    if len(differenced) == len(parts) or (is_printed and layout.size <= MAX_PROGRAM_DIFFERENCE_DIM):
        return False
    return all(2 * part.layout.size <= layout.size for part in differenced)
