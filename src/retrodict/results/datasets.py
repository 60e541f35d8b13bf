"""The result's groups, with the names and shapes that ArviZ uses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from retrodict.models.axes import Axes
from retrodict.models.layout import MAX_SEPARATE_SCALARS, Layout
from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.coordinates import SAMPLE_DIMS
from retrodict.results.packing import build_packed_variables
from retrodict.sampling.driver import Trace
from retrodict.storage.scratch import ScratchAllocator

if TYPE_CHECKING:
    import xarray as xr

    from retrodict.models.pde.residual import ResidualModel


@dataclass
class DatasetSpec:
    """The contents of a dataset. xarray is imported late, as it loads slower than a small run.

    Each variable and coordinate is (axes, values) or (axes, values, attributes). A variable with
    the name of its axis is a coordinate too. With `has_index_coordinates`, the other axes get the
    coordinates 0, 1, 2, ...
    """

    variables: dict[str, tuple[Any, ...]]
    attributes: dict[str, Any] = field(default_factory=dict)
    has_index_coordinates: bool = True
    coordinates: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    @classmethod
    def from_draw_indices(cls, draw_indices: Ints) -> Self:
        """Return an empty dataset for the draws `draw_indices` of each chain."""
        return cls({}, coordinates={"draw": ("draw", draw_indices)})

    def add_variable(self, name: str, values: Any, axes: Axes) -> None:
        """Add `values`, whose last axes are the resolved `axes`, after any chain and draw."""
        dims = tuple(dimension.name for dimension in axes.dimensions)
        leading_dims = SAMPLE_DIMS if values.ndim > len(dims) else ()
        self.variables[name] = leading_dims + dims, values, dict(axes.attributes)
        for item in axes.dimensions:
            labels = np.arange(item.size) if item.labels is None else item.labels
            self.coordinates[item.name] = item.name, labels, dict(item.attributes)
        for coordinate in axes.coordinates:
            self.coordinates[coordinate.name] = (
                tuple(dims[i] for i in coordinate.axis_indices),
                coordinate.values,
                dict(coordinate.attributes),
            )

    def to_dataset(self) -> "xr.Dataset":
        """Return the contents as an xarray Dataset."""
        import xarray as xr

        dataset = xr.Dataset(self.variables, self.coordinates, self.attributes)
        unlabelled_axes = [
            axis
            for axis in dataset.sizes
            if self.has_index_coordinates and axis not in dataset.coords
        ]
        return dataset.assign_coords(
            {axis: np.arange(dataset.sizes[axis]) for axis in unlabelled_axes}
        )


# A group of a result, or a function that computes it on first use.
Group = DatasetSpec | Callable[[], DatasetSpec]


def build_parameter_group(
    *draws_by_layout: tuple[Layout, Floats], axes: Mapping[str, Axes], scratch: ScratchAllocator
) -> DatasetSpec:
    """Return a group of draws from pairs of a layout and its draws (chains, draws, dim).

    `axes` has the resolved axes of each parameter. Many named scalars are packed.
    """
    group = DatasetSpec({})
    scalar_names = [name for layout, _ in draws_by_layout for name in layout.scalar_names]
    is_packed = len(scalar_names) > MAX_SEPARATE_SCALARS
    for layout, x in draws_by_layout:
        for name, shape in layout.items:
            if shape or not is_packed:
                values = (
                    x
                    if len(layout.items) == 1
                    else scratch.concatenate_draws([x[..., layout.slices[name]]])
                )
                group.add_variable(name, values.reshape(x.shape[:2] + shape), axes[name])
    if is_packed:
        order = [name for layout, _ in draws_by_layout for name in layout.shapes]
        values, used_names = _gather_scalars(draws_by_layout, scratch), {*order, *group.coordinates}
        group.variables |= build_packed_variables(scalar_names, values, order, used_names)
    return group


def _gather_scalars(
    draws_by_layout: Sequence[tuple[Layout, Floats]], scratch: ScratchAllocator
) -> Floats:
    """Return the draws of all named scalars, shape (chains, draws, scalars)."""
    sources = [(x, layout.scalar_entries) for layout, x in draws_by_layout if layout.scalar_names]
    x, count = sources[0][0], sum(len(columns) for _, columns in sources)
    if len(sources) == 1 and count == x.shape[2]:
        return x
    values = scratch.allocate_array((*x.shape[:2], count))
    for chain, draw in np.ndindex(x.shape[:2]):
        values[chain, draw] = np.concatenate([a[chain, draw, columns] for a, columns in sources])
    return values


def build_sample_stats_group(log_density: Floats, trace: Trace) -> DatasetSpec:
    """Return the group of sampler statistics, each of shape (chains, draws)."""
    draws = trace.draws
    stats = {
        "lp": log_density,
        "misfit": draws.misfit,
        "acceptance_rate": draws.acceptance,
        "diverging": draws.diverging > 0,
    }
    is_resampled = trace.pareto_k is not None  # so that its draws are not a chain's transitions
    if not is_resampled and np.isfinite(draws.energy).any():
        stats["energy"] = draws.energy
    return DatasetSpec({name: (SAMPLE_DIMS, values) for name, values in stats.items()})


def build_forecast_group(
    draws_by_name: Mapping[str, tuple[Ints, Floats]], axes: Mapping[str, Axes]
) -> DatasetSpec:
    """Return the group of forecasts, each given as (draw indices, values), with resolved `axes`.

    A large forecast is computed at fewer draws, and is NaN at the others.
    """
    all_indices = np.unique(
        np.concatenate([draw_indices for draw_indices, _ in draws_by_name.values()])
    )
    group = DatasetSpec.from_draw_indices(all_indices)
    for name, (draw_indices, values) in draws_by_name.items():
        padded = values
        if len(draw_indices) < len(all_indices):
            padded = np.full((len(values), len(all_indices), *values.shape[2:]), np.nan)
            padded[:, np.searchsorted(all_indices, draw_indices)] = values
        group.add_variable(name, padded, axes[name])
    return group


def build_state_group(model: "ResidualModel", mean: Floats, sd: Floats) -> DatasetSpec:
    """Return the group of the state's posterior `mean` and `sd`, with the mesh if there is one."""
    variables: dict[str, tuple[Any, ...]] = {"mean": ("unknown", mean), "sd": ("unknown", sd)}
    if (geometry := model.geometry) is not None and geometry.vertex_dofs:
        variables |= {
            "points": (("axis", "vertex"), geometry.points),
            "cells": (("corner", "cell"), geometry.cells),
            "vertex_unknowns": (("name", "vertex"), np.array([*geometry.vertex_dofs.values()])),
            "name": ("name", list(geometry.vertex_dofs)),
        }
    return DatasetSpec(variables, has_index_coordinates=False)
