"""A prior and a likelihood that the library lacks, each written on its interface alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln

from retrodict.numerics.backend import get_backend
from retrodict.probability.fisher_factor import DiagonalFactor
from retrodict.probability.likelihood import Likelihood, NoiseModel
from retrodict.probability.priors import Prior


@dataclass(frozen=True, eq=False, repr=False)
class Exponential(Prior):
    mean: Any

    def __post_init__(self):
        object.__setattr__(self, "mean", np.asarray(self.mean, float))

    def transform_latent(self, z):
        return -self.mean.ravel() * get_backend(z).special.log_ndtr(-z)

    def invert_transform(self, x):
        xp, special, *_ = get_backend(x)
        return -special.ndtri(xp.exp(-x / self.mean.ravel()))

    def compute_log_derivative(self, z):
        log_density = -(z**2 + np.log(2 * np.pi)) / 2
        return np.log(self.mean.ravel()) + log_density - get_backend(z).special.log_ndtr(-z)


class PoissonLikelihood(Likelihood):
    """Positive counts, whose means are the outputs."""

    @property
    def scales(self):
        return np.sqrt(self.data)

    def compute_pointwise_log_density(self, outputs):
        log_outputs = get_backend(outputs).xp.log(outputs)
        return self.data * log_outputs - outputs - gammaln(self.data + 1)

    def compute_gradient(self, outputs):
        return self.data / outputs - 1

    def build_fisher_factor(self, outputs):
        return DiagonalFactor(self.scales / np.sqrt(outputs))

    def sample_data(self, rng, outputs):
        return rng.poisson(outputs).astype(float)


class PoissonCounts(NoiseModel):
    def build_likelihood(self, data):
        return PoissonLikelihood(data)
