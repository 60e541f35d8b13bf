"""The axes of a problem's parameters and data sets, from every source that labels them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from retrodict.errors import InputError, format_names
from retrodict.models.axes import Axes, Coordinate, Dimension, OutputDescription, are_labels_equal
from retrodict.models.data_set import DataSet
from retrodict.models.layout import Layout
from retrodict.probability.priors import Prior
from retrodict.probability.sites import FieldDiscretisation

MAX_LISTED_LABELS = 6


def collect_parameter_axes(
    priors: Mapping[str, Prior], layout: Layout, sites: Mapping[str, FieldDiscretisation]
) -> dict[str, Axes]:
    """Return the axes of each sampled parameter of `layout`.

    The labels of its prior's arguments come first, then those of its `sites`, then its parents'.
    Raises `InputError` if two of these have the same labels in different orders.
    """
    axes_by_name: dict[str, Axes] = {}

    def collect_axes(name: str) -> Axes:
        """Return the axes of the sampled or fixed parameter `name`."""
        if name not in axes_by_name:
            prior, shape = priors[name], layout.argument_shapes[name]
            sources = {"its own arguments": prior.axes}
            sources |= {"its grid or zones": sites[name].axes} if name in sites else {}
            sources |= {repr(parent): collect_axes(parent) for parent in prior.parents}
            axes = Axes.from_shape(shape)
            for source_name, source in sources.items():
                source = source and source.broadcast(shape)
                _require_same_order(axes, source, f"The prior of {name!r}", source_name)
                axes = axes.complete_with(source)
            axes_by_name[name] = axes
        return axes_by_name[name]

    scalar_axes = Axes.from_shape(())
    return {
        name: collect_axes(name) if shape or name in sites else scalar_axes
        for name, shape in layout.items
    }


def collect_data_axes(data_set: DataSet, description: OutputDescription) -> Axes:
    """Return the axes of `data_set`: its own, completed by its model's `description`.

    Raises `InputError` if the two have the same labels in different orders.
    """
    shape, own_axes = data_set.values.shape, data_set.labels and data_set.labels.axes
    axes = (own_axes and own_axes.reshape(shape)) or Axes.from_shape(shape)
    subject = f"The data set {data_set.name!r}"
    _require_same_order(axes, description.axes, subject, "the model's sensors and times")
    return axes.complete_with(description.axes)


def add_noise_labels(axes: Axes, noise_labels: Mapping[str, Any]) -> Axes:
    """Return the `axes` of a data set with those flat `noise_labels` that they do not have yet."""
    for name, labels in noise_labels.items():
        values = labels.repeat(axes.size // labels.size)  # for both parts of a complex datum
        if not any(
            are_labels_equal(values, axis_labels.values) for axis_labels in axes.list_flat_labels()
        ):
            flat_axes = Axes((Dimension(len(values)),), (Coordinate(name, (0,), values),))
            axes = axes.complete_with(flat_axes)
    return axes


def _require_same_order(axes: Axes, other: Axes | None, subject: str, other_name: str) -> None:
    """Raise `InputError` if `axes` has the labels of a dimension of `other` in another order.

    Numbers count only under the same name, since two quantities may happen to take the same ones.
    """
    if other is None or other.size != axes.size:
        return
    own_columns = axes.list_flat_labels()
    for dimension in other.drop_coordinates().list_flat_labels() if own_columns else ():
        expected = np.asarray(dimension.values)
        is_text = expected.dtype.kind in "OU"
        expected = expected.astype(str) if is_text else expected
        candidates = [
            np.asarray(column.values).astype(str) if is_text else np.asarray(column.values)
            for column in own_columns
            if is_text or (column.name is not None and column.name == dimension.name)
        ]
        matches = [c for c in candidates if set(c.tolist()) == set(expected.tolist())]
        if matches and not any(np.array_equal(match, expected) for match in matches):
            actual, required = (
                format_names([*dict.fromkeys(labels.tolist())][:MAX_LISTED_LABELS])
                for labels in (matches[0], expected)
            )
            raise InputError(
                f"{subject} has the labels of {other_name} in another order, and its values are "
                f"read by position. Reorder or transpose it: it has {actual}, for {required}."
            )
