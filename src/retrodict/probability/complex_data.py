"""Complex data and their noise, as real ones with a last axis for the real and imaginary part."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.axes import Axes, Dimension
from retrodict.models.complex_values import PART_NAMES, split_parts
from retrodict.models.labels import Labels
from retrodict.models.schema import DataSchema
from retrodict.numerics.arrays import Array, validate_observations
from retrodict.probability.likelihood import NoiseModel
from retrodict.probability.noise import Noise

PART_DIMENSION = Dimension(2, "part", np.array(PART_NAMES))


def read_complex_values(data: Any, name: str) -> Array | None:
    """Return `data` as a read-only complex array, or None unless it has an imaginary part.

    A missing datum is NaN in both parts.
    """
    try:
        array = np.ma.asarray(data)
    except (TypeError, ValueError):  # not an array, which the reader of real data reports
        return None
    if array.dtype.kind != "c":
        return None
    values = np.atleast_1d(np.ma.filled(array.astype(complex), np.nan))
    values[np.isnan(values)] = complex(np.nan, np.nan)
    if not np.nan_to_num(values.imag).any():
        return None
    for part in (values.real, values.imag):
        validate_observations(part, name)
    values.flags.writeable = False
    return values


def split_schema(complex_schema: DataSchema) -> DataSchema:
    """Return the schema of the parts of the data of `complex_schema`, which it refers to."""
    parts, labels = split_parts(complex_schema.data), complex_schema.labels
    parts.flags.writeable = False
    axes = (labels and labels.axes) or Axes.from_shape(complex_schema.data.shape)
    axes = replace(axes, dimensions=(*axes.dimensions, PART_DIMENSION))
    return DataSchema(parts, Labels(parts.shape, (), axes=axes), complex_schema=complex_schema)


def split_noise(noise: NoiseModel, schema: DataSchema) -> NoiseModel:
    """Return `noise` for the data of `schema`. Each part of a complex datum has that datum's."""
    if schema.complex_schema is None:
        return noise
    shape = schema.complex_schema.data.shape
    if not isinstance(noise, Noise) or any(
        value is not None for value in (noise.cov, noise.times, noise.censoring)
    ):
        raise InputError(
            "Complex data take rd.GaussianNoise or rd.StudentNoise, without cov=, times= or "
            "censoring=. For other noise, give real data with the two parts on a last axis."
        )
    changes: dict[str, Any] = {}
    for name in ("sd", "scale", "groups"):
        if not isinstance(array := getattr(noise, name), np.ndarray):
            continue
        is_complete = array.size == prod(shape) and 1 in (array.ndim, len(shape))
        try:
            by_datum = array.reshape(shape) if is_complete else np.broadcast_to(array, shape)
        except ValueError:
            raise InputError(
                f"The noise's {name} has shape {array.shape}, but the complex data have {shape}."
            ) from None
        changes[name] = np.stack([by_datum, by_datum], axis=-1)
    return replace(noise, **changes, _labelled={})
