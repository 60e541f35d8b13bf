"""The modes of a posterior with few unknowns, and the functions that find and update them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Floats
from retrodict.optimisation.dense_search import DenseSearch, FewEvaluationsSearch, StandardSearch
from retrodict.optimisation.funnel import Funnel
from retrodict.optimisation.gauss_newton import Optimum
from retrodict.optimisation.laplace import compute_log_masses, measure_factors
from retrodict.optimisation.multistart import SIGNIFICANT_LOG_MASS, run_rounds
from retrodict.optimisation.starts import find_discrete_minima
from retrodict.optimisation.trust_region import find_minima
from retrodict.probability.mixture import Mixture
from retrodict.probability.residual_likelihood import compute_half_square

NEGLIGIBLE_LOG_MASS = np.log(1e-6)  # of a mode, under the Laplace approximation
MAX_MODES = 512  # with a Laplace approximation each
MAX_SAMPLE_STARTS = 16


class Modes(NamedTuple):
    """The result of the mode search."""

    optima: list[Optimum]  # every local minimum of the energy, the lowest first
    laplace: Mixture  # a Gaussian at each that is not negligible, weighted by its mass
    is_complete: bool  # False if more starts kept finding more modes
    search_incomplete: bool  # the best fit was so hard to find that a better one is likely
    funnels: tuple[Funnel, ...] = ()  # at each significant mode, if the data can be fitted exactly
    regions: tuple[Mixture, ...] = ()  # mass away from the modes, which a second method has found
    is_truncated: bool = False  # more than `MAX_MODES` are significant
    has_fixed_noise: bool = False  # the noise's unknowns were fixed, since exact fits may exist
    has_curved_ridge: bool = False  # which a mixture was found unable to follow

    @property
    def proposal(self) -> Mixture:
        """The `laplace` mixture with the `regions`; in a funnel, it covers every noise level."""
        weights = np.exp(self.laplace.normalised_log_weights)
        funnel_mixtures = [
            (weight, funnel.build_mixture())
            for weight, funnel in zip(weights, self.funnels, strict=False)
        ]
        mode_mixture = (
            Mixture.from_mixtures((0.02, self.laplace), *funnel_mixtures)
            if funnel_mixtures
            else self.laplace
        )
        regions = [(0.3, region) for region in self.regions]
        return Mixture.from_mixtures((1.0, mode_mixture), *regions) if regions else mode_mixture

    @property
    def significant(self) -> Floats:
        """The z of the modes that a sampler must cover, in order of decreasing mass."""
        log_weights = self.laplace.log_weights
        return self.laplace.means[log_weights > min(SIGNIFICANT_LOG_MASS, log_weights.max() - 1)]


def _get_search_type(minimise_evaluations: bool) -> type[DenseSearch]:
    """Return the search for a slow black box if `minimise_evaluations`, else the standard one."""
    return FewEvaluationsSearch if minimise_evaluations else StandardSearch


def find_modes(
    posterior: Posterior,
    rng: np.random.Generator,
    initial_points: Floats,
    on_best: Callable[[Optimum], None] = lambda _: None,
    minimise_evaluations: bool = False,
) -> Modes:
    """Return the modes of `posterior` from rounds of starts, until a round finds no new one.

    `rng` generates the starts, and `initial_points`, shape (count, dim), are extra ones. `on_best`
    receives the best point so far. `minimise_evaluations` selects `FewEvaluationsSearch`.
    """
    search_type = _get_search_type(minimise_evaluations)
    search = search_type(posterior, rng, initial_points, on_best, MAX_MODES)
    run_rounds(search)
    return Modes(
        search.optima,
        build_laplace_mixture(posterior, search.optima),
        is_complete=search.check_completeness(),
        search_incomplete=search.last_round.is_better_fit_likely,
        is_truncated=search.is_truncated,
    )


def refine_modes(posterior: Posterior, modes: Modes) -> Modes | None:
    """Return `modes` optimised again under `posterior`; None if its model fails at all of them."""
    optima = find_minima(posterior, np.array([optimum.z for optimum in modes.optima]))
    return (
        modes._replace(optima=optima, laplace=build_laplace_mixture(posterior, optima))
        if optima
        else None
    )


def extend_modes(
    posterior: Posterior, modes: Modes, starts: Floats, minimise_evaluations: bool = False
) -> Modes:
    """Return `modes` with the minima of `posterior` reached from `starts`, shape (count, dim).

    `minimise_evaluations` selects the descent, as in `find_modes`.
    """
    if modes.has_fixed_noise or not len(
        starts
    ):  # in a funnel the minima are exact fits, without mass
        return modes
    optima = _get_search_type(minimise_evaluations).find_minima(
        posterior, starts, hit_weights=0, previous_optima=modes.optima
    )
    if len(optima) == len(modes.optima):
        return modes
    return modes._replace(optima=optima, laplace=build_laplace_mixture(posterior, optima))


def extend_from_samples(
    posterior: Posterior,
    modes: Modes,
    z: Floats,
    misfit: Floats,
    minimise_evaluations: bool = False,
) -> Modes:
    """Return `modes` extended by descents from the discrete local minima of the solved `z`.

    `z` has shape (count, dim) and `misfit` (count,). The rest is as in `extend_modes`.

    A point in a narrow basin fits too poorly to survive tempering, but has a lower energy than its
    neighbours.
    """
    starts = find_discrete_minima(
        z, misfit + compute_half_square(z), MAX_SAMPLE_STARTS, modes.optima
    )
    return extend_modes(posterior, modes, starts, minimise_evaluations)


def build_laplace_mixture(posterior: Posterior, optima: list[Optimum]) -> Mixture:
    """Return the mixture of Laplace approximations at those `optima` with non-negligible mass."""
    # A Gauss–Newton width can be far too large, so low energy qualifies a mode as well as mass.
    approximate_log_masses = compute_log_masses(optima)
    scores = np.maximum(approximate_log_masses, [optima[0].energy - mode.energy for mode in optima])
    selected = [
        optima[i] for i in np.argsort(-scores)[:MAX_MODES] if scores[i] > 2 * NEGLIGIBLE_LOG_MASS
    ]
    factors = measure_factors(posterior, selected)
    log_masses = compute_log_masses(selected, factors)
    order = [i for i in np.argsort(-log_masses) if log_masses[i] > NEGLIGIBLE_LOG_MASS]
    return Mixture(np.array([selected[i].z for i in order]), factors[order], log_masses[order])
