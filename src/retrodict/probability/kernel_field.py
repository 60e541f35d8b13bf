"""The prior for a field whose covariance is a function of the distance."""

from collections.abc import Callable
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.fields import Field, Transform, validate_angle
from retrodict.probability.kernel_root import KernelFamily, PanelRoot, factorise_correlations
from retrodict.probability.priors import MAX_PARAMETERS
from retrodict.probability.roots import Root, RootFamily, build_rotation
from retrodict.probability.sites import build_sites, validate_zones
from retrodict.probability.variogram import Variogram
from retrodict.probability.vecchia_root import FIRST_BLOCK_SIZE, build_sparse_root
from retrodict.probability.zoned_root import ZonedFamily, ZonedRoot

MAX_DENSE_POINTS, MAX_DENSE_CELLS = 10_000, 4000  # the second is for the active cells of a `Grid`
MAX_REFACTORISED_POINTS = 1500  # with an unknown length, each solve needs a new factorisation
FINGERPRINT_DISTANCES = np.linspace(0, 3, 31)


class KernelField(Field):
    """A Gaussian field with a stated correlation function, on a grid or at up to a million points.

    where: an `rd.Grid`, a scikit-fem mesh or basis, a tuple of a grid's axes, one row for each
        point, or a table from `rd.read_points`.
    sd, mean: one number, one for each value, or a parameter's name. They describe the Gaussian
        field, before `log`, `bounds` or `transform`.
    log: True if the Gaussian field is the natural logarithm, and 10 if it is log10.
    median: in place of `mean`, the centre of the field in its own units.
    length: the distance at which the correlation is about 0.13, or the range of the spherical
        kernel; or one for each axis. Each may be a parameter's name, at up to 1,500 points.
    angle: degrees anticlockwise from the x axis to the first length's direction.
    kernel: "exponential", "gaussian", "spherical", a Matérn smoothness ν, or the correlation as a
        function of an array of distances in units of `length`.
    nugget: the fraction of the variance that is uncorrelated between points.
    zones: a label for each value, or "layers". Different zones are independent.
    bounds: (low, high), between which the field is mapped. With mean 0 and sd 1, each value is
        uniform, or log-uniform with `log`.
    transform: a pointwise function of the Gaussian field, in NumPy or jax.numpy.
    """

    _variogram: Variogram
    _rotation: Floats
    _zone_indices: list[Ints]  # the active values of each zone

    def __init__(
        self,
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
        bounds: Any = None,
        transform: Transform | None = None,
    ) -> None:
        sites = build_sites(where, "KernelField")
        self._set_attributes(sites=sites)
        self._set_marginals(sd, mean, median, log, bounds, transform)
        labels = validate_zones(sites.point_zones if zones is None else zones, sites, "KernelField")
        self._set_correlation(length, angle, kernel, nugget, labels)

    def _set_correlation(
        self, length: Any, angle: Any, kernel: Any, nugget: Any, zone_labels: Any
    ) -> None:
        """Validate and store the correlation. `zone_labels` has one for each value, or is None."""
        kind, dimension = type(self).__name__, len(self.sites.points)
        self._require_size(self.sites.size, MAX_PARAMETERS)
        zone_indices = [active := np.flatnonzero(self.sites.active_mask)]
        if zone_labels is not None:
            order = active[np.argsort(zone_labels[active], kind="stable")]
            zone_indices = np.split(order, np.unique(zone_labels[order], return_index=True)[1][1:])
        self._set_attributes(
            _rotation=build_rotation(validate_angle(kind, angle, dimension), dimension),
            _variogram=Variogram.from_arguments(kind, kernel, nugget),
            _zone_indices=zone_indices,
        )
        self._set_length(length)

    def _require_size(self, size: int, max_size: int, condition: str = "") -> None:
        """Raise `InputError` if the field's `size` exceeds `max_size`, its limit in `condition`."""
        if size > max_size:
            raise InputError(
                f"{type(self).__name__} has {size:,} points, and {condition}it is limited to "
                f"{max_size:,}." + " Use rd.Matern, which has no dense matrix." * bool(condition)
            )

    @property
    def _active_count(self) -> int:
        return sum(map(len, self._zone_indices))

    @property
    def _is_zoned(self) -> bool:
        """Whether the field has several zones, or inactive values."""
        return len(self._zone_indices[0]) < self.sites.size

    def _build_zone_root(self, points: Floats) -> tuple[Root, Floats]:
        """Return the root at the scaled `points`, and some correlations that identify it."""
        variogram, is_grid = self._variogram, self.sites.grid is not None
        max_dense_count = MAX_DENSE_CELLS if is_grid else MAX_DENSE_POINTS
        if self._active_count > max_dense_count and len(points) > FIRST_BLOCK_SIZE:
            return build_sparse_root(variogram, points), variogram.kernel(FINGERPRINT_DISTANCES)
        correlations = variogram.compute_correlations(points, is_fast=is_grid)
        sample = correlations[[0, -1]].ravel()
        return PanelRoot(factorise_correlations(correlations, variogram.owner)), sample

    def _build_root(self, lengths: Floats) -> tuple[Root, Floats]:
        anisotropy, zones = self._rotation / np.reshape(lengths, (-1, 1)), self._zone_indices
        points = (anisotropy @ self.sites.points).T
        roots, samples = zip(*(self._build_zone_root(points[zone]) for zone in zones), strict=True)
        fingerprint = np.r_[anisotropy.ravel(), np.concatenate(samples).round(9)]
        if not self._is_zoned:
            return roots[0], fingerprint
        return ZonedRoot(zones, roots), np.concatenate([fingerprint, [*map(len, zones)], *zones])

    def _build_family(self) -> tuple[RootFamily, Floats]:
        self._require_size(self._active_count, MAX_REFACTORISED_POINTS, "with an unknown length ")
        # A root at one length validates the kernel, and identifies it.
        extent = np.ptp(self.sites.points, axis=1).max() or 1.0
        fingerprint = self._build_root(np.array(extent / 2))[1]
        points, zones = (self._rotation @ self.sites.points).T, self._zone_indices
        families = [KernelFamily(self._variogram, points[zone]) for zone in zones]
        return ZonedFamily(zones, families) if self._is_zoned else families[0], fingerprint
