"""The multistart searches among few unknowns: a standard one, and one for a slow black box."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from retrodict.evaluation.audit import (
    SIGNIFICANCE_LEVEL,
    build_no_valid_point_error,
    compute_serial_correlation,
    require_repeatable,
)
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats, Ints
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.interpolated_starts import select_surrogate_starts
from retrodict.optimisation.laplace import compute_log_masses
from retrodict.optimisation.multistart import ENERGY_BARRIER, SIGNIFICANT_LOG_MASS, MultistartSearch
from retrodict.optimisation.secant import find_minima_by_secants
from retrodict.optimisation.starts import (
    SCREENED_PER_START,
    select_global_starts,
    select_initial_starts,
    select_local_starts,
    select_minimal_starts,
    select_mirror_starts,
)
from retrodict.optimisation.symmetry import find_permuted_modes
from retrodict.optimisation.trust_region import find_minima
from retrodict.probability.residual_likelihood import compute_half_square

ROUND_SIZES = (1, 2, 4, 8, 8, 8)  # after the first round, as multiples of its size
STANDARD_ROUNDS = 4  # later rounds run only while each improves on the best fit
MIN_CONFIRMING_HITS = 3  # starts that must reach a mode
SEGMENT_POINTS = 7
# For `FewEvaluationsSearch`:
MAX_CONCURRENT_DIM = 6  # with more unknowns, the first descent runs alone
POOR_FIT_SCREEN_COUNT = 128  # equals the first round of a standard search


class Starts(NamedTuple):
    """The starts of one round."""

    z: Floats  # (count, dim)
    # (count,): each start's evidence for the mode that it reaches. It is 0 unless the start is
    # independent of the modes found so far.
    hit_weights: Ints

    def append_dependent(self, z: Floats) -> "Starts":
        """Return these starts followed by `z`, shape (count, dim), with hit weights of 0."""
        return Starts(np.vstack([self.z, z]), np.pad(self.hit_weights, (0, len(z))))


class RoundAssessment(NamedTuple):
    """The state of a search after a round. The defaults describe one with nothing left to find."""

    significant: Sequence[Optimum] = ()  # in order of decreasing mass
    new_modes: Sequence[Optimum] = ()  # the significant modes that this round found
    is_unconfirmed: bool = False  # there are many basins, and a poor fit or a mode with few hits
    is_better_fit_likely: bool = False


class DenseSearch(MultistartSearch[Starts]):
    """Rounds of growing size, until one neither improves the best fit nor finds a new mode.

    A subclass supplies the descent, the first starts and the sizes.
    """

    max_rounds = 1 + len(ROUND_SIZES)
    find_minima: Callable[..., list[Optimum]]  # with the parameters of `find_minima_by_secants`

    def __init__(
        self,
        posterior: Posterior,
        rng: np.random.Generator,
        initial_points: Floats,
        on_best: Callable[[Optimum], None],
        max_modes: int,
    ) -> None:
        """Stop beyond `max_modes` significant modes. The rest is as in `find_modes`."""
        self._posterior, self._rng, self._initial_points = posterior, rng, initial_points
        self._on_best, self._max_modes = on_best, max_modes
        self.optima: list[Optimum] = []  # the lowest first
        self._previous_optima: list[Optimum] = []  # before the latest round
        self.last_round = RoundAssessment()

    @property
    @abstractmethod
    def _round_size(self) -> int:
        """The nominal number of starts in the first round."""

    @property
    @abstractmethod
    def _max_exchange_trials(self) -> int:
        """The number of exchanges of parameters to test for symmetry, at one solve each."""

    @abstractmethod
    def _select_first_points(self) -> Floats:
        """Return z of the first round's starts, shape (count, dim), with the initial points."""

    @property
    def is_truncated(self) -> bool:
        """Whether more than `max_modes` modes are significant."""
        return len(self.last_round.significant) > self._max_modes

    def select_first_starts(self) -> Starts:
        z = self._select_first_points()
        # A user's start confirms its mode.
        user_mask = (z[:, None] == self._initial_points).all(axis=2).any(axis=1)
        return Starts(z, np.where(user_mask, MIN_CONFIRMING_HITS, 1))

    def descend_from(self, starts: Starts, round_index: int) -> None:
        self._previous_optima = self.optima
        self._run_descents(starts, round_index)
        if not self.optima:
            raise build_no_valid_point_error(self._posterior, len(starts.z))
        if set(self.optima) != set(self._previous_optima):
            copies = find_permuted_modes(
                self._posterior, self.optima, self._max_modes, self._max_exchange_trials
            )
            self._add_minima(copies, MIN_CONFIRMING_HITS)

    def assess_round(self, round_index: int) -> bool:
        optima, previous_optima = self.optima, self._previous_optima
        significant = _select_significant(optima)
        new_modes = [mode for mode in significant if mode not in previous_optima]
        previous_energy = previous_optima[0].energy if previous_optima else np.inf
        has_improved = optima[0].energy < previous_energy - 1
        is_multimodal = _has_many_basins(optima)
        is_poor_fit = _is_poor_fit(self._posterior, optima[0])
        is_unconfirmed = is_multimodal and (
            is_poor_fit
            or min(_count_hits(mode, optima) for mode in significant) < MIN_CONFIRMING_HITS
        )
        is_better_fit_likely = has_improved or (
            is_multimodal and is_poor_fit and _count_hits(optima[0], optima) < 2
        )
        self.last_round = RoundAssessment(
            significant, new_modes, is_unconfirmed, is_better_fit_likely
        )
        if round_index == len(ROUND_SIZES) or self.is_truncated:
            return False
        return bool(
            has_improved or (round_index < STANDARD_ROUNDS and (new_modes or is_unconfirmed))
        )

    def select_next_starts(self, round_index: int) -> Starts:
        posterior, rng, last_round = self._posterior, self._rng, self.last_round
        count = self._round_size * ROUND_SIZES[round_index] // 2
        z = select_global_starts(
            posterior, rng, count, self._choose_screen_count(count, round_index)
        )
        starts = Starts(z, np.ones(len(z), int)).append_dependent(
            select_local_starts(posterior, rng, count, last_round.significant)
        )
        if last_round.new_modes and len(self.optima) > 1:
            starts = starts.append_dependent(
                select_mirror_starts(posterior, rng, 2 * count, last_round.new_modes)
            )
        return starts

    def check_completeness(self) -> bool:
        """Return whether the last round found no mode in a new basin. This may solve the model."""
        significant, new_modes = self.last_round.significant, self.last_round.new_modes
        known_modes = [mode for mode in significant if mode not in new_modes]
        return not new_modes or are_connected(self._posterior, new_modes, known_modes)

    def _run_descents(self, starts: Starts, round_index: int) -> None:
        """Add to `optima` the minima from the `starts` of the round `round_index`."""
        self._add_minima(starts.z, starts.hit_weights, self._on_best)

    def _add_minima(
        self,
        z: Floats,
        hit_weights: Ints | int,
        on_best: Callable[[Optimum], None] = lambda _: None,
    ) -> None:
        """Add to `optima` the minima from `z`, shape (count, dim); see `find_minima`."""
        self.optima = self.find_minima(
            self._posterior,
            z,
            hit_weights=hit_weights,
            previous_optima=self.optima,
            on_best=on_best,
        )

    def _choose_screen_count(self, start_count: int, round_index: int) -> int:
        """Return the number of points to screen for `start_count` starts after `round_index`."""
        # Among many local minima, screening finds a narrow basin more cheaply than descent.
        factor = 2 * min(ROUND_SIZES[round_index], 4) if self.last_round.is_unconfirmed else 1
        return SCREENED_PER_START * start_count * factor


class StandardSearch(DenseSearch):
    """Trust-region descents from screened starts."""

    find_minima = staticmethod(find_minima)

    @property
    def _round_size(self) -> int:
        evaluator = self._posterior.evaluator  # an expensive model gets fewer starts
        size = 8 if evaluator.model.has_equations else 16 if evaluator.compiled is None else 32
        return max(8, min(size, 400 // self._posterior.dim))

    @property
    def _max_exchange_trials(self) -> int:
        return self._max_modes

    def _select_first_points(self) -> Floats:
        return select_initial_starts(
            self._posterior, self._rng, self._round_size, self._initial_points
        )


class FewEvaluationsSearch(DenseSearch):
    """Secant descents, which end after eight starts if those agree on a good fit.

    An interpolant of the solves so far supplies further starts.
    """

    find_minima = staticmethod(find_minima_by_secants)
    _has_signal = False  # in the residuals of the first round's best fit

    @property
    def _round_size(self) -> int:
        return 8

    @property
    def _max_exchange_trials(self) -> int:
        return 2 * self._posterior.dim

    def _select_first_points(self) -> Floats:
        return select_minimal_starts(self._posterior, self._rng, self._initial_points)

    def assess_round(self, round_index: int) -> bool:
        if round_index == 0:
            z = self.optima[0].z
            residuals = self._posterior.compute_residuals(z[None])[0]
            self._has_signal = _contains_signal(self._posterior, residuals)
            if not self._has_signal and len(self.optima) == 1:
                return False
            # A random model has minima everywhere, so the rounds would not converge.
            require_repeatable(self._posterior, z, residuals)
        return super().assess_round(round_index)

    def select_next_starts(self, round_index: int) -> Starts:
        starts = super().select_next_starts(round_index)
        return starts.append_dependent(
            select_surrogate_starts(self._posterior, self._rng, self.optima)
        )

    def _run_descents(self, starts: Starts, round_index: int) -> None:
        if round_index == 0 and self._posterior.dim > MAX_CONCURRENT_DIM:
            # If Jacobians are expensive, a small budget should finish one descent, not begin eight.
            for rows in (slice(1), slice(1, None)):
                self._add_minima(starts.z[rows], starts.hit_weights[rows], self._on_best)
        else:
            super()._run_descents(starts, round_index)
        if round_index == 0 and len(self.optima) == 1:
            self._add_minima(self._select_alternative_starts(), hit_weights=0)

    def _select_alternative_starts(self) -> Floats:
        """Return starts, shape (count, dim), that may lie outside the only basin found so far."""
        posterior, rng, optima = self._posterior, self._rng, self.optima
        mirrored = select_mirror_starts(posterior, rng, 1, optima)
        low_energy_mask = posterior.compute_energy(mirrored) < optima[0].energy + 20
        return np.vstack(
            [mirrored[low_energy_mask], select_surrogate_starts(posterior, rng, optima)]
        )

    def _choose_screen_count(self, start_count: int, round_index: int) -> int:
        if round_index == 0 and self._has_signal:
            return POOR_FIT_SCREEN_COUNT
        return super()._choose_screen_count(start_count, round_index)


def are_connected(
    posterior: Posterior, minima: Sequence[Optimum], previous_minima: Sequence[Optimum]
) -> bool:
    """Return whether a segment with no energy barrier joins each of `minima` to a previous one.

    Descents that end at a discontinuity or a failure boundary give many minima in one basin.
    """
    if not previous_minima:
        return False
    previous_z = np.array([minimum.z for minimum in previous_minima])
    for minimum in minima:
        nearest = previous_minima[
            compute_half_square((previous_z - minimum.z) @ minimum.root.T).argmin()
        ]
        segment = np.linspace(minimum.z, nearest.z, SEGMENT_POINTS + 2)[1:-1]
        if (
            not posterior.compute_energy(segment).max()
            < max(minimum.energy, nearest.energy) + ENERGY_BARRIER
        ):
            return False
    return True


def _select_significant(optima: list[Optimum]) -> list[Optimum]:
    """Return those of `optima` with significant Gauss–Newton mass, the largest first."""
    log_masses = compute_log_masses(optima)
    # Many equal modes are all significant.
    min_log_mass = min(SIGNIFICANT_LOG_MASS, log_masses.max() - 1)
    return [optima[i] for i in np.argsort(-log_masses) if log_masses[i] > min_log_mass]


def _contains_signal(posterior: Posterior, residuals: Floats) -> bool:
    """Return whether `residuals` are inconsistent with the noise, as after a missed basin.

    An unknown noise level explains their size, but not their serial correlation.
    """
    r = (
        fisher_factor(residuals)
        if (fisher_factor := posterior.build_fisher_factor(residuals))
        else residuals
    )
    r = r[posterior.likelihood.observed_mask]
    return bool(r @ r > chdtri(len(r), SIGNIFICANCE_LEVEL) or compute_serial_correlation(r))


def _has_many_basins(optima: list[Optimum]) -> bool:
    """Return whether over 10% of the starts end alone in a basin (the Good–Turing estimate)."""
    singleton_count = sum(mode.hit_count == 1 and mode.is_converged for mode in optima)
    return singleton_count > 0.1 * sum(mode.hit_count for mode in optima)


def _count_hits(mode: Optimum, optima: list[Optimum]) -> int:
    """Return the hits of `mode` and of its close neighbours among `optima`.

    Rounded outputs split one basin into several such minima.
    """
    distances = compute_half_square(
        (np.array([other.z for other in optima]) - mode.z) @ mode.root.T
    )
    return sum(
        other.hit_count for other, distance in zip(optima, distances, strict=True) if distance < 18
    )


def _is_poor_fit(posterior: Posterior, mode: Optimum) -> bool:
    """Return whether the misfit at `mode` fails a chi-squared test."""
    return bool(
        2 * (mode.energy - compute_half_square(mode.z))
        > chdtri(posterior.likelihood.observed_count, SIGNIFICANCE_LEVEL)
    )
