"""The distinct minima among many unknowns, as descents and profiles add to them."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.special import log_softmax

from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.models.base import Capability
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.lowrank_modes import (
    MAX_LOWRANK_MODES,
    PosteriorMode,
    PosteriorModes,
    compute_hessian,
)
from retrodict.optimisation.multistart import ENERGY_BARRIER, SIGNIFICANT_LOG_MASS
from retrodict.optimisation.newton_cg import minimise_newton_cg
from retrodict.optimisation.profile import ProfilePoint, find_profile_modes
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.storage.checkpoint import compute_digest

ENERGY_TOLERANCE = 1e-2
KINK_STEPS, KINK_GAIN, KINK_TOLERANCE = 3, 0.5, 0.2  # for equations that are not smooth
NEGLIGIBLE_LOG_RATIO = 20.0  # below the largest log-mass
DUPLICATE_SQUARED_DISTANCE = 9.0  # in standard deviations
MAX_SCANS = 6


def _run_descent(
    posterior: Posterior,
    known_modes: list[LowRankGaussian],
    fixed_direction: Floats | None,
    target_energy: float,
    start: Floats,
) -> list[Floats]:
    """Return the end of the descent from `start` and its misfit, which is infinite on failure.

    Steps are orthogonal to `fixed_direction`. Without one, the descent stops at any of
    `known_modes`. It also stops below `target_energy`. The vectors have shape (dim,).
    """
    has_kinks = Capability.NON_SMOOTH in posterior.evaluator.model.capabilities
    energies: list[float] = []

    def has_arrived(point: PointLinearisation) -> bool:
        """Return whether the descent has reached its target, a known mode or a kink."""
        energy = point.misfit + float(compute_half_square(point.z))
        if energy not in energies[-1:]:
            energies.append(energy)
        # At a kink the predicted gain never vanishes, so the actual gain decides.
        recent = energies[-KINK_STEPS - 1 :]
        is_stalled = has_kinks and len(recent) > KINK_STEPS and recent[0] - energy < KINK_GAIN
        is_known = fixed_direction is None and any(
            mode.compute_squared_distance(point.z - mode.mean) < DUPLICATE_SQUARED_DISTANCE
            for mode in known_modes
        )
        return energy < target_energy or is_stalled or is_known

    preconditioner = known_modes[0] if known_modes else None
    descent = minimise_newton_cg(
        posterior,
        start,
        KINK_TOLERANCE if has_kinks else ENERGY_TOLERANCE,
        preconditioner=preconditioner,
        fixed_direction=fixed_direction,
        has_arrived=has_arrived,
    )
    return [start, np.array(np.inf)] if not descent else [descent[0].z, np.array(descent[0].misfit)]


@dataclass
class LowRankMinima:
    """The modes and secondary minima found so far. `on_best` receives each new best mode."""

    posterior: Posterior
    rng: np.random.Generator
    on_best: Callable[[PosteriorMode], None]
    modes: list[PosteriorMode] = field(default_factory=list)  # in order of decreasing mass
    # Minima that a curved ridge connects to a mode.
    secondary_minima: list[PosteriorMode] = field(default_factory=list)
    _predecessors: dict[PosteriorMode, PosteriorMode] = field(default_factory=dict, init=False)

    def get_first_minimum(self, mode: PosteriorMode) -> PosteriorMode:
        """Return the first minimum that was found on the ridge of `mode`."""
        return self._predecessors.get(mode, mode)

    @property
    def significant(self) -> list[PosteriorMode]:
        """The modes that a sampler must cover, in order of decreasing mass."""
        log_masses = log_softmax([mode.log_mass for mode in self.modes]) if self.modes else []
        return [
            mode
            for mode, log_mass in zip(self.modes, log_masses, strict=True)
            if log_mass > SIGNIFICANT_LOG_MASS
        ]

    def build_result(self) -> PosteriorModes:
        """Return the significant modes and secondary minima."""
        min_log_mass = self.modes[0].log_mass + SIGNIFICANT_LOG_MASS
        secondary_minima = sorted(self.secondary_minima, key=lambda mode: -mode.log_mass)
        selected = [mode for mode in secondary_minima if mode.log_mass > min_log_mass][
            :MAX_LOWRANK_MODES
        ]
        return PosteriorModes(self.significant, secondary_minima=tuple(selected))

    def _iter_minima(
        self, starts: Floats, fixed_direction: Floats | None = None, target_energy: float = -np.inf
    ) -> Generator[tuple[Floats, float], None, None]:
        """Yield the minimum and its energy for each of `starts`; infinite if the start fails."""
        known_modes = [mode.laplace for mode in self.modes + self.secondary_minima]
        posterior = self.posterior
        key_arrays = [
            () if fixed_direction is None else fixed_direction,
            *(gaussian.mean for gaussian in known_modes),
            *([np.array(target_energy)] if target_energy > -np.inf else []),
        ]
        keys = [compute_digest("descend", z, *key_arrays) for z in starts]
        dispatcher = TaskDispatcher(
            posterior.evaluator,
            "descents",
            partial(_run_descent, posterior, known_modes, fixed_direction, target_energy),
        )
        with closing(dispatcher.iter_stages(keys, list(starts), posterior.is_portable)) as ends:
            yield from ((end, float(misfit + compute_half_square(end))) for end, misfit in ends)

    def _find_minimum(
        self, z: Floats, fixed_direction: Floats, target_energy: float = -np.inf
    ) -> tuple[Floats, float]:
        """Return the end of `_run_descent` from `z`, and its energy."""
        return next(self._iter_minima(z[None], fixed_direction, target_energy))

    def _is_negligible(self, energy: float) -> bool:
        """Return whether a mode at `energy` is negligible even if it is as wide as the prior."""
        return not -energy > (
            self.modes[0].log_mass - NEGLIGIBLE_LOG_RATIO if self.modes else -np.inf
        )

    def _add_mode(self, mode: PosteriorMode) -> None:
        """Insert `mode` in order of mass, and report the best mode."""
        self.modes = sorted([*self.modes, mode], key=lambda mode: -mode.log_mass)
        self.on_best(self.modes[0])

    def descend_from(self, starts: Floats) -> None:
        """Descend from each of `starts`, shape (count, dim), and record the minima.

        A descent depends on the modes found before it, so a new mode invalidates the descents that
        workers have computed in advance.
        """
        while len(starts):
            known_modes = self.modes + self.secondary_minima
            with closing(self._iter_minima(starts if known_modes else starts[:1])) as minima:
                for z, energy in minima:
                    starts = starts[1:]
                    self._record_minimum(z, energy)
                    if self.modes + self.secondary_minima != known_modes:
                        break

    def _record_minimum(self, z: Floats, energy: float) -> None:
        """Record the minimum `z`, unless it is negligible or duplicates a known one."""
        if self._is_negligible(energy) or any(
            minimum.laplace.compute_squared_distance(z - minimum.z) < DUPLICATE_SQUARED_DISTANCE
            for minimum in self.secondary_minima
        ):
            return
        for mode in self.modes:
            segment = mode.z + np.linspace(0, 1, 7)[1:-1, None] * (z - mode.z)
            if mode.laplace.compute_squared_distance(z - mode.z) < DUPLICATE_SQUARED_DISTANCE or (
                self.posterior.compute_energy(segment).max()
                < max(energy, mode.energy) + ENERGY_BARRIER
            ):
                if energy > mode.energy - 1:
                    return
                self.modes.remove(mode)
                break
        new_mode = PosteriorMode(z, energy, compute_hessian(self.posterior, z, self.rng))
        for mode in self.modes[:MAX_LOWRANK_MODES]:
            if self._are_connected(new_mode, mode):
                self.modes.remove(mode)
                secondary, new_mode = sorted([new_mode, mode], key=lambda mode: mode.log_mass)
                self.secondary_minima.append(secondary)
                self._predecessors.setdefault(new_mode, self.get_first_minimum(mode))
        self._add_mode(new_mode)

    def _are_connected(self, first: PosteriorMode, second: PosteriorMode) -> bool:
        """Return whether a curved path with no energy barrier joins `first` and `second`.

        A chain from each must confirm it later.
        """
        offset, max_energy = second.z - first.z, max(first.energy, second.energy) + ENERGY_BARRIER
        direction = offset / np.linalg.norm(offset)
        return all(
            self._find_minimum(first.z + t * offset, direction, max_energy)[1] < max_energy
            for t in (0.5, 0.25, 0.75)
        )

    def scan_scalars(self) -> None:
        """Profile each scalar parameter for mass that is due to width, far from any minimum.

        The usual case is an unknown amplitude of a field.
        """
        slices = self.posterior.prior.layout.slices.values()
        scalar_axes = [entries.start for entries in slices if entries.stop - entries.start == 1]
        for axis in scalar_axes[:MAX_SCANS]:
            for mode in self.modes[:MAX_LOWRANK_MODES]:
                self._scan_axis(mode, axis)

    def _scan_axis(self, mode: PosteriorMode, axis: int) -> None:
        """Profile the coordinate `axis` from `mode`, and update `modes` with the maxima."""

        def fit_point(z: Floats) -> ProfilePoint | None:
            """Return the best fit from `z` with `axis` fixed, or None if its mass is negligible."""
            z, energy = self._find_minimum(z, fixed_direction=np.eye(1, len(z), axis)[0])
            if self._is_negligible(energy):
                return None
            return ProfilePoint(
                PosteriorMode(z, energy, compute_hessian(self.posterior, z, self.rng)), axis
            )

        better_mode, other_modes = find_profile_modes(ProfilePoint(mode, axis), fit_point)
        if better_mode is not None and mode in self.modes:
            self.modes.remove(mode)
        for new_mode in filter(None, [better_mode, *other_modes]):
            duplicates = [
                other
                for other in self.modes
                if new_mode.laplace.compute_squared_distance(new_mode.z - other.z)
                < DUPLICATE_SQUARED_DISTANCE
            ]
            if all(other.log_mass < new_mode.log_mass - 1 for other in duplicates):
                self.modes = [other for other in self.modes if other not in duplicates]
                self._add_mode(new_mode)
