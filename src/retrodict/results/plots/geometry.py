"""The locations of mapped values: on a mesh, on a grid, or at scattered points."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from retrodict.errors import InputError, require_choice
from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.sites import connect_lattice

AXIS_NAMES = ("x", "y", "z")
MIN_ASPECT, MAX_ASPECT = 0.15, 1.6  # beyond these, a map is stretched
SENSOR_SLAB_FRACTION = 0.05  # of the extent; sensors this near a section are drawn in it


def compute_cell_edges(centres: Floats, is_log: bool = False) -> Floats:
    """Return the edges of cells around the increasing `centres`, halfway on the axis's scale."""
    if is_log:
        return np.exp(compute_cell_edges(np.log(centres)))
    if len(centres) == 1:
        return centres + np.array([-0.5, 0.5])
    middles = (centres[1:] + centres[:-1]) / 2
    return np.r_[2 * centres[0] - middles[0], middles, 2 * centres[-1] - middles[-1]]


@dataclass(frozen=True, eq=False)
class PlotGeometry:
    """Values at `points` (dimension, count), or on the `cells` (corners, count) between them."""

    points: Floats
    cells: Ints | None = None
    is_cellwise: bool = False
    # Each point or cell shows the sum over the last axis of `weights * values[sources]`.
    sources: Ints | None = None
    weights: Floats | float = 1.0
    sensors: Floats | None = None  # (dimension, count)
    axis_labels: tuple[str, ...] = AXIS_NAMES
    is_isotropic: bool = True  # whether the axes have the same units
    subtitle: str = ""
    grid_shape: tuple[int, ...] | None = None  # of the cells, if they form a rectilinear grid

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Return the geometry in the group of a field or of the state."""
        if "cells" not in dataset:
            return cls(dataset["points"].values)
        vertices = dataset["vertices" if "vertices" in dataset else "points"].values
        cells = dataset["cells"].values
        if "zones" in dataset:
            return cls(vertices, cells, True, dataset["zones"].values[:, None])
        geometry = cls(vertices, cells, bool(dataset.attrs.get("on_cells")))
        if "grid_shape" in dataset.attrs:
            geometry = replace(geometry, grid_shape=tuple(map(int, dataset.attrs["grid_shape"])))
        if "active" in dataset:  # NaN leaves the inactive cells blank
            weights = np.where(dataset["active"].values, 1.0, np.nan)[:, None]
            geometry = replace(geometry, sources=np.arange(len(weights))[:, None], weights=weights)
        return geometry

    @classmethod
    def from_grid(cls, x: Floats, y: Floats, **options: Any) -> Self:
        """Return a geometry with a cell around each point of the grid, shape (len(x), len(y))."""
        points = np.array(np.meshgrid(compute_cell_edges(x), compute_cell_edges(y), indexing="ij"))
        index = np.arange(points[0].size).reshape(points[0].shape)
        corners = [index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]]
        cells = np.reshape(corners, (4, -1))
        return cls(points.reshape(2, -1), cells, True, grid_shape=(len(x), len(y)), **options)

    @property
    def dimension(self) -> int:
        return len(self.points)

    @property
    def aspect(self) -> float:
        """The height of a map over its width."""
        width, height = np.ptp(self.points[:2], axis=1)
        if not (self.is_isotropic and width > 0 and height > 0):
            return 0.8
        return float(np.clip(height / width, MIN_ASPECT, MAX_ASPECT))

    @property
    def locations(self) -> Floats:
        """The location of each plotted value, shape (dimension, count)."""
        return self.points[:, self.cells].mean(axis=1) if self.is_cellwise else self.points

    @property
    def layer_elevations(self) -> Floats:
        """The z of the middle of each layer of a three-dimensional grid; none for any other."""
        if self.grid_shape is None or self.dimension < 3:
            return np.empty(0)
        edges = self.points[2].reshape(self.grid_shape[0] + 1, -1)[:, 0]
        return (edges[1:] + edges[:-1]) / 2

    def interpolate_values(self, values: Floats) -> Floats:
        """Return the flat `values` at `locations`."""
        if self.sources is not None:
            return np.sum(self.weights * values[self.sources], axis=-1)
        return values if self.is_cellwise else values[: self.points.shape[1]]

    def draw_values(self, axes: Axes, values: Floats, **colour_options: Any) -> Any:
        """Draw the flat `values` of this two-dimensional geometry, and return the artist."""
        values = self.interpolate_values(values)
        if self.cells is None:
            size = np.clip(5000 * min(self.aspect, 1) / len(values), 3, 60)
            axes.margins(0.06)
            outline = {"edgecolors": "0.3", "linewidths": 0.4 * (size > 15), "rasterized": size < 4}
            x, y = self.points
            return axes.scatter(x, y, size, values, **outline, **colour_options)
        axes.margins(0)
        colour_options["rasterized"] = True
        if self.grid_shape is not None:
            x, y = self.points.reshape(2, self.grid_shape[0] + 1, -1)
            return axes.pcolormesh(x, y, values.reshape(self.grid_shape), **colour_options)
        if self.is_cellwise:
            polygons = self.points[:, self.cells].T
            seams: dict[str, Any] = {"edgecolors": "face", "linewidths": 0.3, "antialiased": False}
            image = axes.add_collection(
                PolyCollection(polygons, array=values, **seams, **colour_options)  # type: ignore[arg-type]
            )
            axes.autoscale_view()
            return image
        fans = [self.cells[[0, i, i + 1]].T for i in range(1, len(self.cells) - 1)]
        triangles = np.vstack(fans)
        mask = ~np.isfinite(values)[triangles].all(axis=1)
        x, y = self.points
        return axes.tripcolor(
            x, y, values, triangles=triangles, mask=mask, shading="gouraud", **colour_options
        )

    def cut_section(self, section: Any = None) -> Self:
        """Return the plane `section`, {axis name: position}, of a three-dimensional geometry.

        The default is the middle along z, or the surface of columns between uneven elevations. A
        geometry of lower dimension is returned unchanged.
        """
        if self.dimension < 3:
            return self
        if section is None and (surface := self._select_surface()) is not None:
            return surface
        axis, position = self._parse_section(section)
        offsets, kept_axes = self.points[axis] - position, [i for i in range(3) if i != axis]
        sensors = self.sensors
        if sensors is not None:
            is_near = np.abs(sensors[axis] - position) <= SENSOR_SLAB_FRACTION * np.ptp(offsets)
            sensors = sensors[kept_axes][:, is_near]
        plane = replace(
            self,
            sensors=sensors,
            grid_shape=None,
            axis_labels=tuple(self.axis_labels[i] for i in kept_axes),
            subtitle=f"{AXIS_NAMES[axis]} {'≈' if self.cells is None else '='} {position:.4g}",
        )
        if self.cells is None:
            distances = np.abs(offsets)
            slab = np.flatnonzero(distances <= np.quantile(distances, len(offsets) ** (-1 / 3)))
            return replace(plane, points=self.points[kept_axes][:, slab], sources=slab[:, None])
        if self.grid_shape is not None and axis == 2:
            return self._select_layer(plane, offsets)
        cell_indices, sources, weights = _intersect_cells(self.cells, offsets)
        points = np.sum(weights * self.points[kept_axes][:, sources], axis=-1)  # (2, cells, edges)
        centred = points - points.mean(axis=2, keepdims=True)
        order = np.argsort(np.arctan2(centred[1], centred[0]))
        polygons = order + order.shape[1] * np.arange(len(order))[:, None]
        plane = replace(plane, points=points.reshape(2, -1), cells=polygons.T)
        if not self.is_cellwise:
            return replace(plane, sources=sources.reshape(-1, 2), weights=weights.reshape(-1, 2))
        return self._select_cells(plane, cell_indices)

    def _select_surface(self) -> Self | None:
        """Return the top of a mesh from `rd.fem.extrude`; None if it is a box, or another mesh."""
        level_count = int((self.points[:2] != self.points[:2, :1]).any(axis=0).argmax())
        if self.cells is None or self.is_cellwise or level_count < 2:
            return None
        if len(self.cells) not in (6, 8) or self.points.shape[1] % level_count:
            return None
        columns = self.points.reshape(3, -1, level_count)
        is_layered = not np.ptp(columns[:2], axis=2).any() and (np.diff(columns[2]) > 0).all()
        if not (is_layered and np.ptp(columns[2], axis=0).any()):
            return None
        top_mask = self.cells % level_count == level_count - 1
        corners = self.cells.T[top_mask.T].reshape(-1, len(self.cells) // 2) // level_count
        points = columns[:2, :, -1]
        centred = points[:, corners] - points[:, corners].mean(axis=2, keepdims=True)
        polygons = np.take_along_axis(corners, np.argsort(np.arctan2(*centred)), axis=1)
        sources = np.arange(level_count - 1, self.points.shape[1], level_count)[:, None]
        sensors = None if self.sensors is None else self.sensors[:2]
        changes = {"points": points, "cells": polygons.T, "sources": sources, "sensors": sensors}
        return replace(self, subtitle="surface", **changes)  # type: ignore[arg-type]

    def _select_cells(self, plane: Self, cell_indices: Ints) -> Self:
        """Return `plane`, whose cells show the values of the cells `cell_indices`."""
        sources = cell_indices[:, None] if self.sources is None else self.sources[cell_indices]
        weights = np.take(self.weights, sources) if np.ndim(self.weights) else self.weights
        return replace(plane, sources=sources, weights=weights)

    def _select_layer(self, plane: Self, offsets: Floats) -> Self:
        """Return `plane` with the layer of this grid in which the vertices' `offsets` pass zero."""
        assert self.grid_shape is not None
        layer_count, *shape = self.grid_shape
        layer = int((offsets.reshape(layer_count + 1, -1)[1:-1, 0] > 0).sum())
        points = self.points[:2].reshape(2, layer_count + 1, -1)[:, 0]
        cells = connect_lattice((shape[0] + 1, shape[1] + 1))
        plane = replace(
            plane,
            points=points,
            cells=cells,
            grid_shape=tuple(shape),
            subtitle=f"layer {layer + 1}",
        )
        return self._select_cells(plane, layer * cells.shape[1] + np.arange(cells.shape[1]))

    def _parse_section(self, section: Any) -> tuple[int, float]:
        """Return the index of the axis that is normal to `section`, and the position along it."""
        if section is None:
            return 2, float(self.points[2].min() + self.points[2].max()) / 2
        if not (isinstance(section, dict) and len(section) == 1):
            raise InputError(f"section must be like {{'z': 0.5}}, not {section!r:.80}.")
        ((name, position),) = section.items()
        require_choice("axis of section", name, AXIS_NAMES)
        axis = AXIS_NAMES.index(name)
        low, high = self.points[axis].min(), self.points[axis].max()
        if not (isinstance(position, int | float | np.number) and low <= position <= high):
            raise InputError(f"section has {name} = {position!r:.80}, outside [{low:g}, {high:g}].")
        return axis, float(position)


def _intersect_cells(cells: Ints, offsets: Floats) -> tuple[Ints, Ints, Floats]:
    """Return the solid `cells` that the plane `offsets == 0` cuts, and the points on their edges.

    A point is given by two vertices and two weights, each array of shape (cells, edges, 2). An edge
    that is not cut repeats the point of another edge.
    """
    from skfem.refdom import RefHex, RefTet, RefWedge

    edges = np.array({4: RefTet, 6: RefWedge, 8: RefHex}[len(cells)].edges)
    above_mask = offsets > 0 if offsets.max() > 0 else offsets >= 0
    cell_indices = np.flatnonzero(above_mask[cells].any(axis=0) & ~above_mask[cells].all(axis=0))
    if not len(cell_indices):
        raise InputError("The section passes between the mesh's cells. Give another section=.")
    ends = cells.T[cell_indices][:, edges]
    cut_mask = above_mask[ends[..., 0]] != above_mask[ends[..., 1]]
    first_cut = ends[np.arange(len(ends)), cut_mask.argmax(axis=1)]
    ends = np.where(cut_mask[..., None], ends, first_cut[:, None])
    distances = np.abs(offsets[ends])
    return cell_indices, ends, distances[..., ::-1] / distances.sum(axis=-1, keepdims=True)
