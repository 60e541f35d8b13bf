"""The prior for values at pilot points, from which the model receives a kriged field."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from retrodict.errors import InputError, convert_errors, require_choice
from retrodict.numerics.arrays import (
    Floats,
    Ints,
    validate_finite,
    validate_integer,
    validate_positive_number,
)
from retrodict.numerics.resource_limits import require_allocation
from retrodict.probability.kernel_field import KernelField
from retrodict.probability.kriging_map import KrigingMap, compute_kriging_weights
from retrodict.probability.sites import (
    FieldDiscretisation,
    build_sites,
    describe_points,
    is_point_table,
    validate_zones,
)

MAX_SEARCH_POINTS = 500
BYTES_PER_WEIGHT = 48  # with the indices and distances from which it is computed


class PilotPoints(KernelField):
    """Unknown values at pilot points. Models and forecasts receive the field kriged from them.

    points: one row for each pilot point, or a table from `rd.read_points`.
    where: the sites of the kriged field: an `rd.Grid`, or as for `KernelField`.
    sd, length, log, angle, kernel, nugget, bounds: as for `KernelField`. They define both the prior
        of the pilot values and the kriging, which interpolates the Gaussian field. `length` must be
        known.
    mean, median: one number, or one for each pilot point. If there is one for each site of `where`,
        the differences from it are kriged.
    zones: a label for each site of `where`, or "layers". A site takes only the pilot points of its
        zone. Their zones are in the table's column "zone", or else are those of their sites.
    kriging: "ordinary", or "simple", which tends to the mean far from the pilot points.
    max_points: the number of nearest pilot points from which a site is kriged.
    search_radius: the greatest distance to those points, in the direction of the first length.
    """

    _kriging_map: KrigingMap
    _kriging_arguments: dict[str, Floats]  # they identify the map in a checkpoint

    def __init__(
        self,
        points: Any,
        where: Any,
        *,
        sd: Any,
        length: Any,
        mean: Any = 0.0,
        log: bool | int = False,
        median: Any = None,
        angle: float = 0.0,
        kernel: str | float | Callable[[Floats], Floats] = "exponential",
        nugget: float = 0.0,
        zones: Any = None,
        kriging: str = "ordinary",
        max_points: int = 20,
        search_radius: float | None = None,
        bounds: Any = None,
    ) -> None:
        require_choice("kriging", kriging, ("ordinary", "simple"))
        max_points = validate_integer(max_points, "max_points", maximum=MAX_SEARCH_POINTS)
        radius = np.inf
        if search_radius is not None:
            radius = validate_positive_number(search_radius, "PilotPoints's search_radius")
        sites, target = _build_named_sites(points), _build_named_sites(where)
        site_indices = _locate_points(sites, target)
        self._set_attributes(sites=replace(sites, axes=sites.axes or describe_points(sites.points)))
        trend = _validate_trend(mean if median is None else median, sites, target)
        if trend is not None and median is None:
            mean = trend[site_indices].reshape(sites.shape)
        elif trend is not None:
            median = trend[site_indices].reshape(sites.shape)
        self._set_marginals(sd, mean, median, log, bounds, None)
        if trend is not None and median is not None:
            trend = self._convert_median(trend, log)
        self._require_krigeable(length, is_constant=kriging == "simple" and trend is None)
        point_zones, site_zones = _resolve_zones(zones, sites, target, site_indices)
        self._set_correlation(length, angle, kernel, nugget, point_zones)
        is_ordinary = kriging == "ordinary"
        weights = self._build_weights(
            target, point_zones, site_zones, max_points, radius, is_ordinary
        )
        if trend is None:
            centre = 0.0 if isinstance(self.mean, str) else self.mean.mean()
            offsets = centre * (1 - weights.sum(axis=1))
        else:
            offsets = trend - weights @ trend[site_indices]
        arguments = {
            "sites": target.points,
            "neighbours": np.r_[weights.indptr, weights.indices, is_ordinary].astype(float),
            "trend": np.empty(0) if trend is None else trend,
        }
        kriging_map = KrigingMap(target, weights, offsets, self.link)
        self._set_attributes(_kriging_map=kriging_map, _kriging_arguments=arguments)

    def _require_krigeable(self, length: Any, is_constant: bool) -> None:
        """Raise `InputError` unless the kriging is known. `is_constant` requires one known mean."""
        terms = length if isinstance(length, list | tuple) else [length]
        if any(isinstance(term, str) for term in terms):
            raise InputError(
                f"PilotPoints's length is {length!r:.60}, but the kriging weights need numbers. To "
                "infer a length, use rd.KernelField or rd.Matern."
            )
        if is_constant and (isinstance(self.mean, str) or np.ptp(self.mean)):
            raise InputError(
                'With kriging="simple", PilotPoints needs the mean between the pilot points: one '
                'number, or one for each site of the field. Or use kriging="ordinary".'
            )
        if any(np.size(bound) > 1 for bound in self.link.support):
            raise InputError("PilotPoints's bounds must be two numbers, for the whole field.")

    def _build_weights(
        self,
        target: FieldDiscretisation,
        point_zones: Any,
        site_zones: Any,
        max_points: int,
        radius: float,
        is_ordinary: bool,
    ) -> "scipy.sparse.csr_array":
        """Return the kriging weights, shape (sites of `target`, pilot points)."""
        lengths, count = np.reshape(self.length, (-1, 1)), min(max_points, self.sites.size)
        require_allocation(
            BYTES_PER_WEIGHT * count * target.size, "Kriging", "Use a smaller max_points."
        )
        points = (self._rotation / lengths @ self.sites.points).T
        targets = (self._rotation / lengths @ target.points[: points.shape[1]]).T
        neighbours = np.full((target.size, count), -1)
        for zone in self._zone_indices:
            rows = np.flatnonzero(target.active_mask & (site_zones == point_zones[zone[0]]))
            nearest = scipy.spatial.KDTree(points[zone]).query(
                targets[rows],
                np.arange(count) + 1,
                distance_upper_bound=radius / lengths[0, 0] * (1 + 1e-12),
            )[1]
            neighbours[rows] = np.append(zone, -1)[nearest]
        reached_mask = neighbours[:, 0] >= 0
        if is_ordinary and (unreached := np.flatnonzero(target.active_mask & ~reached_mask)).size:
            index = unreached[0]
            cause = f"none is within search_radius={radius:g}"
            if site_zones[index] not in point_zones:
                cause = f"its zone {site_zones[index]} has none"
            raise InputError(
                f"{len(unreached):,} sites have no pilot point to be kriged from. The first is "
                f"{[*map(int, np.unravel_index(index, target.shape))]}, at "
                f"{target.points[:, index].round(6).tolist()}: {cause}. Add points, or use "
                'kriging="simple", which gives such sites the mean.'
            )
        rows, kernel = np.flatnonzero(reached_mask), self._variogram.fast_kernel
        neighbours = neighbours[rows]
        weights = compute_kriging_weights(kernel, points, targets[rows], neighbours, is_ordinary)
        present_mask = neighbours >= 0
        entries = np.repeat(rows, present_mask.sum(axis=1)), neighbours[present_mask]
        return scipy.sparse.csr_array((weights[present_mask], entries), (target.size, len(points)))

    @property
    def argument_map(self) -> KrigingMap:
        return self._kriging_map

    @property
    def arguments(self) -> dict[str, Floats]:
        return super().arguments | self._kriging_arguments

    @convert_errors
    def interpolate(self, values: Any) -> Floats:
        """Return the kriged field for pilot `values`, which may have leading axes, as draws do."""
        values, axis_count = validate_finite(values, "values"), len(self.shape)
        if values.shape[-axis_count:] != self.shape:
            raise InputError(
                f"values has shape {values.shape}, but the pilot points have shape {self.shape}."
            )
        leading_shape, (low, high) = values.shape[:-axis_count], self._kriging_map.link.support
        if ((values < low) | (values > high)).any():
            raise InputError(
                f"values range from {values.min():g} to {values.max():g}, outside the prior's "
                "support. Give the parameter itself, not its logarithm."
            )
        field = self._kriging_map.map_values(values.reshape(*leading_shape, -1))
        return field.reshape(leading_shape + self._kriging_map.shape)


def _build_named_sites(where: Any) -> FieldDiscretisation:
    """Return the sites of `where`. A table's coordinates are read by name, in any order."""
    is_table = is_point_table(where)
    return build_sites(where[sorted(where.columns, key=str)] if is_table else where, "PilotPoints")


def _locate_points(sites: FieldDiscretisation, target: FieldDiscretisation) -> Ints:
    """Return the index in `target` of each pilot point of `sites`: its cell, or the nearest."""
    dimension, target_dimension = len(sites.points), len(target.points)
    if dimension != target_dimension and (dimension, target_dimension) != (2, 3):
        raise InputError(
            f"PilotPoints's points have {dimension} coordinates, but the field has "
            f"{target_dimension} axes."
        )
    margins = np.ptp(target.points[:dimension], axis=1).max() or np.inf
    if (np.abs(sites.points.T - target.points[:dimension].mean(axis=1)) > margins).any(1).all():
        raise InputError(
            f"No pilot point is near the field: the first is at {sites.points[:, 0].tolist()}, and "
            f"the field's centre at {target.points.mean(axis=1).round(6).tolist()}. Check the "
            "grid's origin and units."
        )
    if target.grid is not None:
        return target.grid.locate_points(sites.points.T)
    return scipy.spatial.KDTree(target.points[:dimension].T).query(sites.points.T)[1]


def _validate_trend(
    centre: Any, sites: FieldDiscretisation, target: FieldDiscretisation
) -> Floats | None:
    """Return the flat mean or median `centre` if it is given on `target`, and otherwise None."""
    name = "PilotPoints's mean or median"
    if isinstance(centre, str) or np.shape(np.asarray(centre, object)) in ((), sites.shape):
        return None
    if target.grid is not None:
        return target.grid.fill_inactive(centre, name).ravel()
    if (trend := validate_finite(centre, name)).shape != target.shape:
        raise InputError(
            f"{name} has shape {trend.shape}, but the pilot points have shape {sites.shape} and "
            f"the field {target.shape}."
        )
    return trend.ravel()


def _resolve_zones(
    zones: Any, sites: FieldDiscretisation, target: FieldDiscretisation, site_indices: Ints
) -> tuple[Any, Any]:
    """Return the zone of each pilot point of `sites`, and of each site of `target`."""
    point_zones = validate_zones(sites.point_zones, sites, "PilotPoints")
    site_zones = validate_zones(
        target.point_zones if zones is None else zones, target, "PilotPoints"
    )
    if site_zones is not None:
        return site_zones[site_indices] if point_zones is None else point_zones, site_zones
    if point_zones is not None and (count := len(np.unique(point_zones))) > 1:
        raise InputError(
            f"The pilot points are in {count} zones, so PilotPoints needs zones, with the zone of "
            "each site of the field."
        )
    return np.zeros(sites.size, int), np.zeros(target.size, int)
