"""The multistart search among many unknowns."""

from collections.abc import Callable

import numpy as np

from retrodict.evaluation.audit import build_no_valid_point_error
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.lowrank_minima import LowRankMinima
from retrodict.optimisation.lowrank_modes import (
    MAX_LOWRANK_MODES,
    START_COUNT,
    PosteriorMode,
    PosteriorModes,
    sample_stratified,
    sample_valid_points,
)
from retrodict.optimisation.multistart import MultistartSearch, run_rounds

MAX_ROUNDS, MAX_EXTRA_ROUNDS = 10, 4
MAX_EXTRA_SOLVES = 1000  # about a tenth of a run; extra rounds run until it is reached
START_INFLATION = 1.5  # of later starts relative to the prior, in the informed directions


class LowRankSearch(MultistartSearch[Floats]):
    """Newton–CG descents from stratified starts, until the significant modes are stable."""

    max_rounds = MAX_ROUNDS

    def __init__(
        self,
        posterior: Posterior,
        rng: np.random.Generator,
        initial_points: Floats,
        on_best: Callable[[PosteriorMode], None],
    ) -> None:
        """Begin with no minima. The parameters are those of `find_lowrank_modes`."""
        self._posterior, self._rng, self._initial_points = posterior, rng, initial_points
        self.minima = LowRankMinima(posterior, rng, on_best)
        self.stable_round_count = 0  # consecutive rounds without a new significant mode
        self._previous_modes: set[PosteriorMode] = set()  # significant before the latest round
        self._initial_cost = self._compute_cost()

    @property
    def is_truncated(self) -> bool:
        """Whether more than `MAX_LOWRANK_MODES` modes are significant."""
        return len(self.minima.significant) > MAX_LOWRANK_MODES

    def select_first_starts(self) -> Floats:
        prior_draws = sample_valid_points(self._posterior, START_COUNT, self._rng)
        return np.vstack([self._initial_points, prior_draws, np.zeros(self._posterior.dim)])

    def descend_from(self, starts: Floats, round_index: int) -> None:
        self._previous_modes = set(map(self.minima.get_first_minimum, self.minima.significant))
        self.minima.descend_from(starts)
        if not self.minima.modes:
            solve_count = self._posterior.evaluator.counter.solves
            raise build_no_valid_point_error(self._posterior, solve_count)

    def assess_round(self, round_index: int) -> bool:
        significant = self.minima.significant
        is_stable = self._previous_modes.issuperset(map(self.minima.get_first_minimum, significant))
        self.stable_round_count = self.stable_round_count + 1 if is_stable else 0
        has_extra_budget = (
            round_index + 1 < MAX_EXTRA_ROUNDS
            and self._compute_cost() < self._initial_cost + MAX_EXTRA_SOLVES
        )
        is_confirmed = self.stable_round_count >= min(len(significant), 2)
        return not self.is_truncated and (has_extra_budget or not is_confirmed)

    def select_next_starts(self, round_index: int) -> Floats:
        """Return starts stratified in the best mode's informed directions, and its −z."""
        posterior, rng, best = self._posterior, self._rng, self.minima.modes[0]
        count = START_COUNT * min(len(self.minima.significant), 3)
        z = sample_valid_points(posterior, count, rng)
        basis = best.hessian.take_above(1.0).vectors
        half = START_INFLATION * sample_stratified(count // 2, len(basis), rng)
        inflated = z + (np.vstack([half, -half])[: len(z)] - z @ basis.T) @ basis
        success_mask = np.isfinite(posterior.compute_misfit(inflated))
        return np.vstack([np.where(success_mask[:, None], inflated, z), -best.z])

    def _compute_cost(self) -> float:
        """Return the solves so far, with a linear solve counted as a quarter."""
        counter = self._posterior.evaluator.counter
        return counter.solves + counter.linear_solves / 4


def find_lowrank_modes(
    posterior: Posterior,
    rng: np.random.Generator,
    initial_points: Floats,
    on_best: Callable[[PosteriorMode], None] = lambda _: None,
) -> PosteriorModes:
    """Return the modes of `posterior` from rounds of starts, until rounds find no new one.

    `rng` generates the starts, and `initial_points`, shape (count, dim), are extra ones. `on_best`
    receives the best mode so far.
    """
    search = LowRankSearch(posterior, rng, initial_points, on_best)
    if not run_rounds(search):
        modes = search.minima.build_result()
        return modes._replace(search_incomplete=not search.stable_round_count)
    if search.is_truncated:
        return PosteriorModes(search.minima.significant)
    search.minima.scan_scalars()
    return search.minima.build_result()
