"""Many named scalars as one variable of a group, which is how they are saved and plotted.

xarray and HDF5 take time for each variable, and xarray more for each lookup among many.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.models.layout import MAX_SEPARATE_SCALARS
from retrodict.numerics.arrays import Floats
from retrodict.results.coordinates import SAMPLE_DIMS

if TYPE_CHECKING:
    import xarray as xr

PARAMETER_GROUPS = ("posterior", "prior")  # the groups that may be packed
# It marks the packed variable, and lists where the others stand among the unpacked variables.
POSITIONS_ATTRIBUTE = "other_positions"


def build_packed_variables(
    scalar_names: Sequence[str], values: Floats, order: Iterable[str], used_names: Collection[Any]
) -> dict[str, tuple[Any, ...]]:
    """Return the variable for `values` (chains, draws, scalars), and its coordinate of names.

    `order` has the names of all unpacked variables. The new names are not among `used_names`.
    """
    name, dimension, packed = "scalars", "scalar", set(scalar_names)
    while name in used_names or dimension in used_names:
        name, dimension = f"{name}_", f"{dimension}_"
    positions = [position for position, key in enumerate(order) if key not in packed]
    return {
        name: ((*SAMPLE_DIMS, dimension), values, {POSITIONS_ATTRIBUTE: json.dumps(positions)}),
        dimension: (dimension, np.array(scalar_names, object)),
    }


def find_packed_name(dataset: "xr.Dataset") -> str | None:
    """Return the name of the variable of `dataset` that holds many scalars, if there is one."""
    names = (k for k, v in dataset.variables.items() if POSITIONS_ATTRIBUTE in v.attrs)
    return None if (name := next(names, None)) is None else str(name)


def list_packed_scalars(dataset: "xr.Dataset") -> list[str]:
    """Return the names of the scalars that are packed in `dataset`."""
    if (name := find_packed_name(dataset)) is None:
        return []
    return list(dataset.variables[dataset.variables[name].dims[-1]].values.tolist())


def pack_scalars(dataset: "xr.Dataset") -> "xr.Dataset":
    """Return `dataset` with its plain scalars in one variable, if it has many of them."""
    variables = {str(name): dataset.variables[name] for name in dataset.data_vars}
    names = [
        name
        for name, variable in variables.items()
        if variable.dims == SAMPLE_DIMS and variable.dtype == float and not variable.attrs
    ]
    if len(names) <= MAX_SEPARATE_SCALARS:
        return dataset
    values = np.moveaxis(np.array([variables[name].values for name in names]), 0, -1)
    used_names = {*dataset.variables, *dataset.dims}
    packed = build_packed_variables(names, values, variables, used_names)
    return dataset.drop_vars(names).assign(packed)


def read_arrays(dataset: "xr.Dataset") -> dict[str, Floats]:
    """Return the values of each variable, and of each packed scalar, in their original order."""
    arrays = {str(name): dataset.variables[name].values for name in dataset.data_vars}
    if (packed_name := find_packed_name(dataset)) is None:
        return arrays
    columns = np.moveaxis(arrays.pop(packed_name), -1, 0)
    items = list(zip(list_packed_scalars(dataset), columns, strict=True))
    positions = json.loads(dataset.variables[packed_name].attrs[POSITIONS_ATTRIBUTE])
    for position, item in zip(positions, arrays.items(), strict=False):
        items.insert(position, item)
    return dict(items) | arrays


def unpack_scalars(dataset: "xr.Dataset", names: Collection[str] | None = None) -> "xr.Dataset":
    """Return the inverse of `pack_scalars`, with only the packed scalars in any `names`.

    The new variables are views of the packed one.
    """
    import xarray as xr

    if (packed_name := find_packed_name(dataset)) is None:
        return dataset
    others = dataset.drop_dims([dataset.variables[packed_name].dims[-1]])
    variables: Mapping[Any, Any] = others.variables
    unpacked = {
        name: variables[name] if name in variables else xr.Variable(SAMPLE_DIMS, values)
        for name, values in read_arrays(dataset).items()
        if names is None or name in names or name in variables
    }
    return xr.Dataset(unpacked, others.coords, others.attrs)
