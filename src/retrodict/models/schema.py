"""The labels and the scale of the data, against which a model's outputs are interpreted."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any, Self, cast

import numpy as np

from retrodict.errors import Misconfigured
from retrodict.models.labels import LabelMismatch, Labels, find_permutation, get_labels
from retrodict.models.no_data import NoData, NoDataValues, select_output_no_data
from retrodict.numerics.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class DataSchema:
    """The data, their labels if they had any, and the flat standard deviations of their noise.

    `is_inherited` means that unlabelled data have replaced the data that had these `labels`.
    If the flat `data` join several data sets, or end in a likelihood's parameters, `parts` has the
    schema of each data set. If the last axis of `data` holds the parts of complex data,
    `complex_schema` has those, with their labels.
    """

    data: Floats
    labels: Labels | None
    is_inherited: bool = False
    noise_sd: Floats | None = None
    parts: "Mapping[str, DataSchema] | None" = None
    complex_schema: "DataSchema | None" = None
    noise_labels: Mapping[str, Any] = field(default_factory=dict)  # flat, such as its groups

    @property
    def user_schema(self) -> "DataSchema":
        """The schema of the data as the user gave them, which may be complex."""
        return self.complex_schema or self

    @classmethod
    def from_parts(cls, parts: "Mapping[str, DataSchema]") -> Self:
        """Return the schema of the flat data of `parts` in turn, which must have a `noise_sd`."""
        data = np.concatenate([part.data.ravel() for part in parts.values()])
        noise_sd = np.concatenate([cast(Floats, part.noise_sd) for part in parts.values()])
        return cls(data, None, noise_sd=noise_sd, parts=parts)

    def format_datum(self, index: int) -> str:
        """Return a name such as "datum 2 of 'head'" for the flat `index`, counted from 1."""
        parts = self.parts or {}
        for name, part in parts.items() if len(parts) > 1 else ():
            if index < part.data.size:
                return f"datum {index + 1} of {name!r}"
            index -= part.data.size
        return f"datum {index + 1}"

    def select_no_data(self, no_data: NoData) -> NoDataValues:
        """Return the no-data values of a model with the setting `no_data`."""
        noise_sd = np.zeros(self.data.size) if self.noise_sd is None else self.noise_sd
        return select_output_no_data(no_data, self.data.ravel(), noise_sd)

    def find_permutation(self, labels: Labels | None, name: str) -> Ints | None:
        """Return the flat index in an array with `labels` of each datum; None to keep the order."""
        if labels is None or self.labels is None:
            return None
        if not self.is_inherited:
            return find_permutation(labels, self.labels, name)
        if _is_reordering(labels, self.labels):
            raise LabelMismatch(
                f"Unlabelled data replaced labelled data, whose labels {name} has in another "
                "order, so the order of the new data is ambiguous. Give the new data labels."
            )
        return None


def _is_reordering(labels: Labels, reference: Labels) -> bool:
    """Return whether `labels` are those of `reference` in another order."""
    with suppress(LabelMismatch):
        return find_permutation(labels, reference, "") is not None
    return False


class OutputOrder:
    """The permutation from a black box's labelled outputs to the data, cached between solves."""

    def __init__(self, schema: DataSchema) -> None:
        self.schema = schema
        self.labels: Labels | None = None  # of the latest outputs
        self.permutation: Ints | None = None  # for the latest outputs
        self._parameters: bytes | None = None  # of the latest outputs
        self._is_constant = True

    def update(self, outputs: Any, x: Floats) -> Ints | None:
        """Record the labels of the `outputs` at `x`, and return their permutation."""
        labels = get_labels(outputs)
        if not (labels.equals(self.labels) if labels and self.labels else labels is self.labels):
            self.permutation = self.schema.find_permutation(labels, "the model's output")
            self.labels = labels
            self._is_constant = self._parameters is None
        self._parameters = x.tobytes()
        return self.permutation

    def is_known_at(self, x: Floats) -> bool:
        """Return whether `labels` and `permutation` apply to the outputs at `x`."""
        if self._parameters is None:
            return False
        return self._is_constant or self._parameters == x.tobytes()

    def order_weights(self, weights: Floats) -> Floats:
        """Return an adjoint's `weights` in the order and the shape of the model's outputs."""
        if self.permutation is None or self.labels is None:
            return weights
        ordered = np.empty(weights.size)
        ordered[self.permutation] = weights.ravel()
        return ordered.reshape(self.labels.shape)

    def order_rows(self, jacobian: Floats, labels: Labels | None) -> Floats:
        """Return `jacobian` with one row for each datum, in their order.

        Without `labels`, its rows are in the order of the model's outputs.
        """
        size, shape = self.schema.data.size, jacobian.shape
        row_axes = next((n for n in range(len(shape) + 1) if prod(shape[:n]) == size), None)
        if row_axes is None:  # the caller reports the shape
            return jacobian
        rows = jacobian.reshape(size, *shape[row_axes:])
        if labels is not None:
            row_labels, name = labels.select_axes(0, row_axes), "the jacobian's rows"
            if self.labels is None or (self.labels.is_default and self.permutation is None):
                permutation = self.schema.find_permutation(row_labels, name)
            else:
                permutation = find_permutation(row_labels, self.labels, name, "the model's output")
            rows = rows if permutation is None else rows[permutation]
        return rows if self.permutation is None else rows[self.permutation]


class ForecastOrder:
    """Rejects a labelled forecast whose order changes, since a result stores it by position."""

    def __init__(self) -> None:
        self._first_labels: dict[str, Labels] = {}

    def require_constant(self, name: str, values: Any) -> None:
        """Raise `Misconfigured` if `values` reorders the first labels of the forecast `name`."""
        if (labels := get_labels(values)) is None:
            return
        if _is_reordering(labels, self._first_labels.setdefault(name, labels)):
            raise Misconfigured(
                f"The forecast {name!r} returns its labels in an order that varies with the "
                "parameters. Return them in a fixed order, or pass it through np.asarray."
            )
