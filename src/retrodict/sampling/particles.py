"""Metropolis moves of a whole population of particles, at one power of the likelihood."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.backend import select_fields
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.mixture import Mixture, compute_logsumexp
from retrodict.probability.residual_likelihood import compute_half_square

TARGET_ACCEPTANCE = 0.3  # of the local moves, which run only if fewer jumps than this succeed
DIFFERENCE_DECADES = 1.0  # the range of the random scale of a differential evolution step


class Temperable(Protocol):
    """A prior and a misfit, such as a `Posterior`."""

    @property
    def prior(self) -> JointPrior: ...

    def compute_misfit(self, z: Floats) -> Floats:
        """Return the misfit at each row of `z`; infinite where the density is zero."""


class Particles(NamedTuple):
    """A population of points and their misfits."""

    z: Floats  # (count, dim)
    misfit: Floats  # (count,)


@dataclass
class ParticleMoves:
    """Each method makes one proposal for every particle, and updates `particles`."""

    posterior: Temperable
    particles: Particles
    rng: np.random.Generator
    power: float = 1.0
    step_size: float = 1.0  # of the random walk, relative to the optimum for a Gaussian

    def mutate_particles(
        self, fit: Mixture, proposal: Mixture, unmoved_fraction: float, max_sweeps: int
    ) -> float:
        """Move the particles until at most `unmoved_fraction` have not accepted a jump.

        Returns the jumps' acceptance rate in the last of at most `max_sweeps` sweeps.
        """
        unmoved_mask = np.ones(len(self.particles.z), bool)
        for _ in range(max_sweeps):
            jumped_mask = self.propose_jumps(proposal)
            unmoved_mask &= ~jumped_mask
            if unmoved_mask.mean() <= unmoved_fraction:
                break
            if jumped_mask.mean() < TARGET_ACCEPTANCE:
                self.step_in_components(fit)
                self.step_by_differences()
        return float(jumped_mask.mean())

    def propose_jumps(self, proposal: Mixture) -> Flags:
        """Propose independent draws of `proposal`, and return the acceptance mask."""
        z = proposal.sample(len(self.particles.z), self.rng)
        return self._accept_proposals(
            z, proposal.compute_log_density(self.particles.z) - proposal.compute_log_density(z)
        )

    def step_in_components(self, fit: Mixture) -> None:
        """Take a random walk step with the covariance of a likely component of `fit`."""

        def compute_log_membership(z: Floats) -> Floats:
            """Return each component's log-probability at `z`, shape (components, count)."""
            terms = fit.compute_log_terms(fit.standardise_points(z))
            return terms - compute_logsumexp(terms)

        current = self.particles.z
        log_membership, rows = compute_log_membership(current), np.arange(len(current))
        component = np.argmax(log_membership + self.rng.gumbel(size=log_membership.shape), axis=0)
        z = self.rng.standard_normal(current.shape) * self.step_size * 2.38 / np.sqrt(fit.dim)
        for k in np.unique(component):
            z[component == k] = current[component == k] + z[component == k] @ fit.factors[k].T
        accepted = self._accept_proposals(
            z, (compute_log_membership(z) - log_membership)[component, rows]
        )
        self.step_size *= np.exp(2 * (accepted.mean() - TARGET_ACCEPTANCE))

    def step_by_differences(self) -> None:
        """Take a differential evolution step (ter Braak 2006) in the prior's flat coordinates.

        Whitening a bounded prior bends a ridge that is straight in those coordinates.
        """
        prior, current = self.posterior.prior, self.particles.z
        flat, count = prior.to_flat(current), len(current)
        first, second = self.rng.integers(count, size=(2, count))
        scale = 10 ** self.rng.uniform(-DIFFERENCE_DECADES, 0, (count, 1))
        z = prior.from_flat(flat + scale * (flat[first] - flat[second]))
        z = np.where(np.isfinite(z), z, np.nan)
        self._accept_proposals(
            z,
            compute_half_square(z * prior.bounded_mask)
            - compute_half_square(current * prior.bounded_mask),
        )

    def _accept_proposals(self, z: Floats, log_correction: Floats) -> Flags:
        """Return the mask of the proposals `z` that are accepted. NaN is rejected."""
        current, proposed = self.particles, Particles(z, self.posterior.compute_misfit(z))
        with np.errstate(invalid="ignore"):
            log_ratio = self.power * (current.misfit - proposed.misfit) + log_correction
            log_ratio += compute_half_square(current.z) - compute_half_square(z)
        accepted = log_ratio > -self.rng.exponential(size=len(z))
        self.particles = select_fields(accepted, proposed, current)
        return accepted
