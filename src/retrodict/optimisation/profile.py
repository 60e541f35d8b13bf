"""The marginal density of one scalar, by a Laplace approximation in all the other unknowns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import scipy

from retrodict.numerics import randomised
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.lowrank_modes import MIN_EIGENVALUE, PosteriorMode
from retrodict.optimisation.multistart import ENERGY_BARRIER

MAX_STEP, MAX_Z = 0.6, 3.3  # in prior standard deviations
MAX_ENERGY_INCREASE, MAX_LOG_DENSITY_DROP = 15.0, 30.0  # in one step, and below the maximum so far
MAX_FITS, MAX_REFINEMENTS = 60, 4


@dataclass(frozen=True, eq=False)
class ProfilePoint:
    """The best fit with the coordinate `axis` fixed."""

    fit: PosteriorMode
    axis: int

    @property
    def coordinate(self) -> float:
        """The fixed entry of z."""
        return float(self.fit.z[self.axis])

    @cached_property
    def width(self) -> float:
        """The Laplace approximation's standard deviation of that coordinate."""
        squared_components = self.fit.hessian.vectors[:, self.axis] ** 2
        return float(
            np.sqrt(
                max(1 - squared_components.sum(), 0)
                + squared_components @ self.fit.laplace.scales**2
            )
        )

    @property
    def log_density(self) -> float:
        """The unnormalised marginal log-density at `coordinate`."""
        return self.fit.log_mass - float(np.log(self.width))

    def shift_coordinate(self, step: float) -> Floats:
        """Return the fit's z with `step` added to the coordinate `axis`."""
        return self.fit.z + step * (np.arange(len(self.fit.z)) == self.axis)


ProfileFit = Callable[[Floats], ProfilePoint | None]  # None where the mass is negligible


def find_profile_modes(
    start: ProfilePoint, fit_point: ProfileFit
) -> tuple[PosteriorMode | None, list[PosteriorMode]]:
    """Return a much better location for the mode at `start`, if any, and the other modes.

    The other modes are separated from `start` by a minimum of the profile density.
    """
    below, above = (_trace_profile(start, sign, fit_point) for sign in (-1, 1))
    profile, start_index = [*below[::-1], start, *above], len(below)
    log_densities = np.array([point.log_density for point in profile])
    padded = np.pad(log_densities, 1, constant_values=-np.inf)
    maxima = scipy.signal.find_peaks(padded, prominence=ENERGY_BARRIER)[0] - 1
    if not maxima.size:
        return None, []
    minima = [a + log_densities[a:b].argmin() for a, b in pairwise(maxima)]
    start_maximum = maxima[np.searchsorted(minima, start_index)]
    coordinates = np.pad([point.coordinate for point in profile], 1, "edge")

    def refine_at(index: int) -> PosteriorMode:
        """Return the refined mode near `profile[index]`."""
        return _refine_mode(
            profile[index], np.diff(coordinates[index : index + 3]).max(), fit_point
        )

    better_mode = (
        refine_at(start_maximum)
        if log_densities[start_maximum] > log_densities[start_index] + ENERGY_BARRIER
        else None
    )
    return better_mode, [refine_at(index) for index in maxima if index != start_maximum]


def _trace_profile(start: ProfilePoint, sign: int, fit_point: ProfileFit) -> list[ProfilePoint]:
    """Return the profile's points from `start` in the direction `sign`, without `start`.

    Steps shorten where the energy increases fast and the density is significant.
    """
    profile, step, max_log_density = [start], min(MAX_STEP, 3 * start.width), start.log_density
    for _ in range(MAX_FITS):
        last = profile[-1]
        if (
            sign * last.coordinate > MAX_Z
            or last.log_density < max_log_density - MAX_LOG_DENSITY_DROP
        ):
            break
        trial = fit_point(last.shift_coordinate(sign * step))
        is_significant = last.log_density > max_log_density - MAX_LOG_DENSITY_DROP / 3
        max_increase = MAX_ENERGY_INCREASE + (last.fit.energy - start.fit.energy) / 2
        increase = np.inf if trial is None else trial.fit.energy - last.fit.energy
        if increase > max_increase and is_significant and step > last.width / 4:
            step /= 2
        elif trial is None:
            break
        else:
            profile.append(trial)
            max_log_density = max(max_log_density, trial.log_density)
            step = min(MAX_STEP, 2 * step) if abs(increase) < max_increase / 4 else step
    return profile[1:]


def _refine_mode(best: ProfilePoint, spacing: float, fit_point: ProfileFit) -> PosteriorMode:
    """Return the profile's maximum near `best`, with the profile's width along the scalar."""
    precision = 1.0
    for step in spacing / 2 ** np.arange(1, MAX_REFINEMENTS + 1):
        stencil = [
            fit_point(best.shift_coordinate(-step)),
            best,
            fit_point(best.shift_coordinate(step)),
        ]
        log_densities = np.array([point.log_density if point else -np.inf for point in stencil])
        best = stencil[int(log_densities.argmax())] or best
        if np.isfinite(log_densities).all():
            precision = max(-np.diff(log_densities, 2)[0] / step**2, 1.0)
            if np.ptp(log_densities) < 1:
                break
    z, energy, hessian = best.fit.z, best.fit.energy, best.fit.hessian
    row = np.sqrt(precision - 1) * np.eye(1, len(z), best.axis)
    return PosteriorMode(
        z,
        energy,
        randomised.compute_gram_eigenpairs(np.vstack([hessian.root, row]), MIN_EIGENVALUE),
    )
