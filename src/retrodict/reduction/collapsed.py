"""A posterior in a few directions, with the model linearised and integrated in all the others.

With orthonormal `axes` A and θ = A z, the residuals are taken as r(z) ≈ c(θ) + J z, where J Aᵀ = 0.
Given θ the rest of z is then Gaussian, and c(θ) takes one solve.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.models.blackbox import BatchedModel
from retrodict.models.layout import Layout
from retrodict.numerics import randomised
from retrodict.numerics.arrays import Floats, split_for_cache
from retrodict.optimisation.lowrank_modes import MIN_EIGENVALUE
from retrodict.probability.distributions import Normal, Uniform
from retrodict.probability.fisher_factor import FisherFactor
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.mixture import Mixture
from retrodict.probability.noise import GaussianNoise
from retrodict.probability.priors import Prior
from retrodict.probability.problem import Problem
from retrodict.probability.residual_likelihood import compute_half_square

MAX_LATENT = 8.0


class Marginal(Protocol):
    """An approximate marginal posterior of `latent`: θ = `axes` z, and any unknown noise level."""

    @property
    def axes(self) -> Floats:
        """Orthonormal rows, shape (rank, dim)."""

    @property
    def problem(self) -> Problem:
        """The marginal posterior, as a problem of few unknowns."""

    def compute_residuals(self, latent: Floats) -> Floats:
        """Return rows whose half sum of squares is the marginal misfit, up to a constant."""


class FactoredJacobian(NamedTuple):
    """J = `responses` @ `basis`, whose rank may be lower than that of the true Jacobian."""

    responses: Floats  # (data, rank)
    basis: Floats  # (rank, dim)

    @classmethod
    def from_matrix(cls, matrix: Floats) -> "FactoredJacobian":
        """Return `matrix`, shape (data, dim), with the smaller identity as the other factor."""
        identity = np.eye(min(matrix.shape))
        return cls(identity, matrix) if len(matrix) == len(identity) else cls(matrix, identity)

    def compute_svd(self) -> tuple[Floats, Floats, Floats]:
        """Return U (data, rank), the singular values, and Vᵀ (rank, dim)."""
        orthonormal, triangular = np.linalg.qr(self.basis.T)
        left, sigma, right = np.linalg.svd(self.responses @ triangular.T, full_matrices=False)
        return left, sigma, right @ orthonormal.T


@dataclass(frozen=True, eq=False)
class Collapse:
    """Methods take rows of `latent`: θ, followed by the noise level's latent value if unknown.

    A likelihood that is not a function of the residuals' sum of squares needs a `weighting`.
    """

    posterior: Posterior
    axes: Floats  # (rank, dim)
    origin: Floats  # (dim,): the point of the linearisation
    jacobian: FactoredJacobian  # of the residuals at `origin`
    weighting: FisherFactor | None = None  # a normal approximation of the posterior's noise
    # Added to the weighted residuals, so that they give the misfit's gradient at `origin`.
    working_shift: Floats | float = 0.0

    @cached_property
    def _svd(self) -> tuple[Floats, Floats, Floats]:
        responses, basis = self.jacobian
        responses = self.weighting(responses.T).T if self.weighting else responses
        return FactoredJacobian(responses, basis - basis @ self.axes.T @ self.axes).compute_svd()

    def solve_residuals(self, z: Floats) -> Floats:
        """Return the full model's residuals at the rows of `z`, after any `weighting`."""
        residuals = self.posterior.compute_residuals(z)
        return self.weighting(residuals) + self.working_shift if self.weighting else residuals

    def _compute_variances(self, latent: Floats) -> Floats:
        """Return the noise's variance in units of the residuals, shape (count, 1)."""
        if (level := self.posterior.likelihood.common_level) is None:
            return np.ones((len(latent), 1))
        return (
            np.exp(level.quadrature.compute_log_values(latent[:, -1:])) / level.reference_sd
        ) ** 2

    def _compute_log_determinants(self, variances: Floats) -> Floats:
        """Return the log-determinant of the residuals' marginal covariance at `variances`."""
        sigma = self._svd[1]
        remainder = (self.posterior.likelihood.observed_count - len(sigma)) * np.log(
            variances[:, 0]
        )
        return np.log(variances + sigma**2).sum(axis=1) + remainder

    def compute_offsets(self, latent: Floats) -> Floats:
        """Return c(θ), shape (count, data), at one solve for each row."""
        left, sigma, right = self._svd
        steps = latent[:, : len(self.axes)] - self.axes @ self.origin
        offsets = np.empty((len(latent), len(self.jacobian.responses)))
        for rows in split_for_cache(len(latent), len(self.origin) // 16 + 1):
            offsets[rows] = self.solve_residuals(self.origin + steps[rows] @ self.axes)
        return offsets - left @ (sigma * (right @ self.origin))

    def compute_residuals(self, latent: Floats) -> Floats:
        """Return rows whose half sum of squares is the marginal misfit, up to a constant."""
        (left, sigma, _), variances = self._svd, self._compute_variances(latent)
        offsets = self.compute_offsets(latent)
        shrinkage = 1 / np.sqrt(variances + sigma**2) - 1 / np.sqrt(variances)
        residuals = offsets / np.sqrt(variances) + (offsets @ left * shrinkage) @ left.T
        if self.posterior.likelihood.common_level is None:
            return residuals
        min_log_determinant = self._compute_log_determinants(
            self._compute_variances(np.array([[-MAX_LATENT]]))
        )
        excess = np.maximum(self._compute_log_determinants(variances) - min_log_determinant, 0)
        return np.column_stack([residuals, np.sqrt(1 + excess)])

    def compute_means(self, latent: Floats, offsets: Floats) -> Floats:
        """Return the mean of z given each row of `latent`, which has these `offsets`."""
        (left, sigma, right), variances = self._svd, self._compute_variances(latent)
        coefficients = -(offsets @ left) * sigma / (variances + sigma**2)
        return latent[:, : len(self.axes)] @ self.axes + coefficients @ right

    def sample_conditionals(
        self, latent: Floats, offsets: Floats, rng: np.random.Generator
    ) -> Floats:
        """Return one draw of z for each row of `latent`."""
        (_, sigma, right), variances = self._svd, self._compute_variances(latent)
        noise = rng.standard_normal((len(latent), len(self.origin)))
        noise += (noise @ right.T * (np.sqrt(variances / (variances + sigma**2)) - 1)) @ right
        return self.compute_means(latent, offsets) + noise - noise @ self.axes.T @ self.axes

    def approximate_gaussian(self, laplace: Mixture) -> LowRankGaussian:
        """Return a Gaussian in z at the first mode of `laplace`, which is a mixture in `latent`.

        It leaves out the correlation between θ and the other unknowns.
        """
        (_, sigma, right), latent, rank = self._svd, laplace.means[:1], len(self.axes)
        axis_rows = np.linalg.inv(laplace.factors[0])[:, :rank] @ self.axes
        complement_rows = sigma[:, None] * right / np.sqrt(self._compute_variances(latent))
        mean = self.compute_means(latent, self.compute_offsets(latent))[0]
        return LowRankGaussian.from_hessian(
            mean,
            randomised.compute_gram_eigenpairs(
                np.vstack([axis_rows, complement_rows]), MIN_EIGENVALUE
            ),
        )

    def predict_residuals(self, z: Floats, offsets: Floats) -> Floats:
        """Return the linearised residuals at the rows of `z`, whose θ have these `offsets`."""
        left, sigma, right = self._svd
        return offsets + (z @ right.T * sigma) @ left.T

    def compute_log_weights(
        self, latent: Floats, z: Floats, offsets: Floats, residuals: Floats
    ) -> Floats:
        """Return the log-likelihood at `z` minus the linearised one.

        `residuals` are those of `solve_residuals`. Any `weighting` only approximates the noise,
        so it is undone here.
        """
        misfit = compute_half_square(residuals)
        if self.weighting:
            unweighted = self.weighting.apply_inverse(residuals - self.working_shift)
            misfit = self.posterior.compute_residual_misfit(unweighted)
        difference = compute_half_square(self.predict_residuals(z, offsets)) - misfit
        return np.nan_to_num(difference / self._compute_variances(latent)[:, 0], nan=-np.inf)

    @cached_property
    def problem(self) -> Problem:
        """The marginal posterior of `latent`, as a problem of few unknowns."""
        priors = dict(self._build_prior(index) for index in range(len(self.axes)))
        priors |= self.posterior.likelihood.unknowns
        has_level = self.posterior.likelihood.common_level is not None
        return build_marginal_problem(self, priors, len(self.jacobian.responses) + has_level)

    def _build_prior(self, index: int) -> tuple[str, Prior]:
        """Return the name and the prior of an axis. A scalar without parents keeps its own."""
        problem, (coordinates,) = self.posterior.problem, np.nonzero(self.axes[index])
        if len(coordinates) > 1:
            return f"informed direction {index + 1}", Normal(0, 1)
        label = problem.joint.layout.labels[coordinates[0]]
        if (prior := problem.joint.priors.get(label)) and prior.is_separable and not prior.parents:
            return label, prior
        if problem.joint.bounded_mask[coordinates[0]]:
            return f"prior quantile of {label}", Uniform(0, 1)
        return f"standardised {label}", Normal(0, 1)


def build_marginal_problem(
    marginal: Marginal, priors: Mapping[str, Prior], residual_count: int
) -> Problem:
    """Return the `problem` of `marginal`, whose latent values have these `priors`."""
    layout = Layout(tuple((name, prior.shape) for name, prior in priors.items()))
    model = _MarginalModel(marginal, layout)
    return Problem(model, priors, np.zeros(residual_count), GaussianNoise(sd=1.0))


class _MarginalModel(BatchedModel):
    """The model whose outputs are the residuals of a `Marginal`."""

    def __init__(self, marginal: Marginal, layout: Layout) -> None:
        super().__init__(layout)
        self._marginal = marginal

    def evaluate_rows(self, x: Floats) -> Floats:
        latent = self._marginal.problem.joint.invert_transform(x)
        bounded_mask = self._marginal.problem.joint.bounded_mask | np.isinf(latent)
        return self._marginal.compute_residuals(
            np.where(bounded_mask, np.clip(latent, -MAX_LATENT, MAX_LATENT), latent)
        )
