"""A reduced model's parameters, matched to those of another problem or of a call.

`model_layout` is the layout of the problem that the model was built for. Its fixed values cannot
change. Its auxiliary parameters are those that the model does not depend on, and may be absent.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import get_backend


def _require_fixed_value(model_layout: Layout, name: str, value: Any) -> None:
    """Raise `InputError` unless `value` is that of the fixed parameter `name`."""
    if not np.array_equal(expected := model_layout.fixed[name], value):
        description = "other values" if np.ndim(expected) else f"{expected:g}"
        raise InputError(
            f"The reduced model was built with {name!r} fixed at {description}. Use the same, or "
            "build the reduced model again."
        )


def require_compatible(model_layout: Layout, layout: Layout) -> None:
    """Raise `InputError` unless `layout` has the parameters of a reduced model."""
    shapes = {}
    for name in layout.select_arguments(model_layout.argument_shapes):
        if name in model_layout.fixed:
            _require_fixed_value(model_layout, name, layout.fixed.get(name))
        else:
            shapes[name] = layout.argument_shapes[name]
    model_layout.require_names(
        dict.fromkeys(model_layout.auxiliary & model_layout.shapes.keys()) | shapes, "The prior"
    )
    for name, shape in shapes.items():
        if shape != (expected_shape := model_layout.shapes[name]):
            raise InputError(
                f"{name!r} has shape {shape}, but {expected_shape} in the reduced model."
            )


def complete_arguments(
    model_layout: Layout, parameters: Mapping[str, Any], is_batch: bool = False
) -> dict[str, Any]:
    """Return the `parameters` of a call without the fixed ones, and with any that may be absent."""
    for name in parameters.keys() & model_layout.fixed.keys():
        _require_fixed_value(model_layout, name, parameters[name])
    values = {name: value for name, value in parameters.items() if name not in model_layout.fixed}
    absent_names = (model_layout.auxiliary & model_layout.shapes.keys()) - values.keys()
    batch = np.shape(next(iter(values.values()), ()))[:1] if is_batch and absent_names else ()
    return values | {name: np.ones(batch + model_layout.shapes[name]) for name in absent_names}


def build_selector(model_layout: Layout, layout: Layout) -> Callable[[Array], Array]:
    """Return the traceable map from x in `layout` to x in `model_layout`, shape (..., dim)."""
    if model_layout.items == layout.items:
        return lambda x: x
    missing = Layout(tuple(item for item in model_layout.items if item[0] not in layout.shapes))
    values = {name: layout.fixed.get(name, np.ones(shape)) for name, shape in missing.items}
    constants = missing.pack(values, "The prior")
    entries = Layout(layout.items + missing.items).get_entries(model_layout.shapes)

    def select_values(x: Array) -> Array:
        """Return the entries of `x` and of the constants that `model_layout` has."""
        xp = get_backend(x).xp
        tail = xp.broadcast_to(constants, (*x.shape[:-1], len(constants)))
        return xp.concatenate([x, tail], axis=-1)[..., entries]

    return select_values
