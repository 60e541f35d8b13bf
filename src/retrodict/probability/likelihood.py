"""The interfaces of a likelihood, and of the noise model that binds one to data."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from retrodict.models.layout import Layout
from retrodict.models.schema import DataSchema
from retrodict.numerics.arrays import Array, Flags, Floats, Ints
from retrodict.probability.fisher_factor import FisherFactor
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.noise_quadrature import NoiseQuadrature
from retrodict.probability.priors import Prior
from retrodict.probability.residual_likelihood import ResidualLikelihood, replace_nan


class AxisLabels(NamedTuple):
    """The name of the axis of a vector-valued unknown in the result, and a label for each entry."""

    dimension: str
    values: tuple[Any, ...]


class NoiseLevel(NamedTuple):
    """An unknown factor on the noise of some data."""

    column: int  # in the flat values of the unknowns
    entries: Ints  # the indices of its data that are neither missing nor censored
    quadrature: NoiseQuadrature
    reference_sd: float  # the value that one unit of those residuals stands for


class Likelihood(ABC):
    """The distribution of `data` given a model's outputs.

    A subclass implements the five abstract members. Arrays have shape (..., size), and a method
    marked traceable must also accept JAX arrays.

    The algorithms work with *residuals*, which measure the outputs' distance from the data so that
    one unit is a typical error. By default they are the differences under the fixed linear map
    `whiten_errors`. The algorithms minimise the *misfit*: the negative log-likelihood minus a
    constant, by default its value at zero residuals. Both are derived here from the abstract
    members, and a subclass overrides them only to exploit its structure.

    `data` is finite. Outside `observed_mask` it holds placeholders.
    """

    def __init__(self, data: Floats) -> None:
        self.data = data.ravel()

    @property
    @abstractmethod
    def scales(self) -> Floats:
        """The positive size of a typical error in each datum, shape (size,)."""

    @abstractmethod
    def compute_pointwise_log_density(self, outputs: Array) -> Array:
        """Return each datum's normalised log-density given the others, and NaN if it is missing.

        There must be no `unknowns`. It must be traceable unless `compute_log_density` is replaced.
        """

    def compute_log_density(self, outputs: Array) -> Array:
        """Return the normalised log-density of `data` for each row of `outputs`. Traceable.

        NaN or −∞ rejects a row that is outside the support.
        """
        return self.compute_pointwise_log_density(outputs).sum(axis=-1)

    @abstractmethod
    def compute_gradient(self, outputs: Array) -> Array:
        """Return the gradient of `compute_log_density` with respect to `outputs`. Traceable."""

    @abstractmethod
    def build_fisher_factor(self, outputs: Floats) -> FisherFactor:
        """Return L, with LᵀL the information about the residuals at `outputs`, shape (size,)."""

    @abstractmethod
    def sample_data(self, rng: np.random.Generator, outputs: Floats) -> Floats:
        """Return one simulated data set for each row of `outputs`. There must be no `unknowns`."""

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def family(self) -> str:
        """The name of the kind of distribution, as a result records it."""
        return "custom"

    @property
    def observed_mask(self) -> Flags:
        """Whether each output has a datum, shape (size,)."""
        return np.ones(self.size, bool)

    @cached_property
    def observed_count(self) -> int:
        """The number of data that are not missing."""
        return int(self.observed_mask.sum())

    @property
    def censoring(self) -> Ints:
        """−1 where the true value is below the datum, +1 where above, and else 0; shape (size,)."""
        return np.zeros(self.size, int)

    @property
    def min_outputs(self) -> Floats:
        """The smallest outputs at which the density is defined and not zero, shape (size,)."""
        return np.full(self.size, -np.inf)

    def select_part(self, name: str) -> "Likelihood":
        """Return the likelihood of the data set `name`: this one, unless it joins several."""
        return self

    def get_fingerprint(self) -> tuple[str, list[Floats]]:
        """Return a label and arrays that identify this likelihood in a checkpoint."""
        return type(self).__name__, [self.scales]

    # Residuals and misfits.

    def whiten_errors(self, errors: Array) -> Array:
        """Return differences `errors` of outputs near the data, in noise units. Traceable."""
        return errors / self.scales

    def whiten_transposed(self, weights: Array) -> Array:
        """Return the transpose of `whiten_errors` applied to `weights`. Traceable."""
        return weights / self.scales

    def unwhiten_errors(self, whitened: Array) -> Array:
        """Return the inverse of `whiten_errors` applied to `whitened`."""
        return whitened * self.scales

    def compute_residuals(self, outputs: Array) -> Array:
        """Return the residuals of `outputs`. Traceable."""
        return self.whiten_errors(outputs - self.data)

    def compute_outputs(self, residuals: Array) -> Array:
        """Return the outputs that have these `residuals`."""
        return self.data + self.unwhiten_errors(residuals)

    def apply_residual_jacobian(self, outputs: Floats, tangents: Floats) -> Floats:
        """Return the derivative of `compute_residuals` at `outputs`, applied to `tangents`."""
        return self.whiten_errors(tangents)

    def apply_residual_adjoint(self, outputs: Floats, weights: Floats) -> Floats:
        """Return the transpose of `apply_residual_jacobian` at `outputs`, applied to `weights`."""
        return self.whiten_transposed(weights)

    @cached_property
    def _log_density_at_data(self) -> float:
        return float(self.compute_log_density(self.data))

    def compute_misfit(self, outputs: Array) -> Array:
        """Return the misfit of each row of `outputs`; infinite in place of NaN. Traceable."""
        return replace_nan(self._log_density_at_data - self.compute_log_density(outputs))

    def compute_misfit_gradient(self, outputs: Array) -> Array:
        """Return the gradient of the misfit with respect to `outputs`. Traceable."""
        return -self.compute_gradient(outputs)

    def compute_residual_misfit(self, residuals: Array) -> Array:
        """Return the misfit of each row of `residuals`. Traceable."""
        return self.compute_misfit(self.compute_outputs(residuals))

    def compute_residual_gradient(self, residuals: Floats) -> Floats:
        """Return the gradient of the misfit with respect to `residuals`."""
        return self.scales * self.compute_misfit_gradient(self.compute_outputs(residuals))

    def build_residual_factor(self, residuals: Floats) -> FisherFactor:
        """Return `build_fisher_factor` at the outputs with these `residuals`, shape (size,)."""
        return self.build_fisher_factor(self.compute_outputs(residuals))

    def compute_normal_scores(self, outputs: Floats) -> Floats:
        """Return scores that are about standard normal if `outputs` are true, shape (size,).

        They are NaN outside `observed_mask`.
        """
        return self.build_fisher_factor(outputs)(self.compute_residuals(outputs))

    # Structure that an algorithm may exploit, or a warning may mention.

    @property
    def is_quadratic(self) -> bool:
        """Whether the misfit is half the residuals' sum of squares."""
        return False

    @property
    def has_linear_residuals(self) -> bool:
        """Whether `compute_residuals` is `whiten_errors` of the outputs minus the data."""
        return True

    @property
    def has_diagonal_factor(self) -> bool:
        """Whether the Fisher factor is diagonal, and can be built for many rows at once."""
        return False

    @property
    def has_dense_covariance(self) -> bool:
        """Whether each call of `whiten_errors` reads a whole matrix."""
        return False

    @property
    def is_heavy_tailed(self) -> bool:
        """Whether outliers are expected."""
        return False

    @property
    def accepts_correlation(self) -> bool:
        """Whether the user could give the noise a correlation time, and has not."""
        return False

    @property
    def spherical(self) -> ResidualLikelihood | None:
        """The residuals' likelihood, if it depends only on their sum of squares."""
        return None

    def build_error_models(self, errors: Floats) -> list["Likelihood"]:
        """Return likelihoods that allow for a surrogate's `errors`, shape (count, size).

        The errors are the full outputs minus the surrogate's. The simplest model comes first.
        """
        return []

    # Unknowns of the noise, which the likelihood integrates out.

    @property
    def unknowns(self) -> Mapping[str, Prior]:
        """The priors of the noise's unknowns, by their names in the result.

        Each is the prior of one positive number. The entries of a vector share it.
        """
        return {}

    @property
    def unknown_labels(self) -> Mapping[str, AxisLabels]:
        """The labels of those `unknowns` that are vectors."""
        return {}

    @cached_property
    def unknown_layout(self) -> Layout:
        """The names and shapes of the `unknowns`, in the order of their flat values."""
        shapes = {name: (len(labels.values),) for name, labels in self.unknown_labels.items()}
        return Layout(tuple((name, shapes.get(name, ())) for name in self.unknowns))

    @property
    def levels(self) -> Sequence[NoiseLevel]:
        """Those entries of the `unknowns` that scale the noise."""
        return ()

    @cached_property
    def common_level(self) -> NoiseLevel | None:
        """The unknown level, if a single one scales the noise of every datum."""
        is_common = len(self.levels) == 1 and len(self.levels[0].entries) == self.observed_count
        return self.levels[0] if is_common else None

    @property
    def has_only_normal_levels(self) -> bool:
        """Whether each of the `unknowns` is the level of its own independent normal residuals."""
        return not self.unknowns or (self.spherical is not None and self.common_level is not None)

    def sample_unknowns(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        """Return prior draws of the flat values of the `unknowns`, shape (*shape, values)."""
        values = rng.standard_normal((*shape, self.unknown_layout.size))
        for name, columns in self.unknown_layout.slices.items():
            z = values[..., columns, None]
            values[..., columns] = self.unknowns[name].transform_latent(z)[..., 0]
        return values

    def fix_unknowns(self, values: Floats) -> Self:
        """Return this likelihood with the `unknowns` fixed at their flat `values`."""
        return self

    def fit_parameters(self, outputs: Floats) -> Self:
        """Return this likelihood, with its `scales` at any parameters among the `outputs`."""
        return self

    def rescale_residuals(self, values: Floats) -> Self:
        """Return the same likelihood, with residuals in units of the noise at these `values`."""
        return self

    def compute_noise_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        """Return quantiles of the `unknowns` given rows of `residuals`, shape (count, values).

        Uniform random `probabilities`, of the same shape, give draws from that distribution.
        """
        return np.empty((len(residuals), 0))


class NoiseModel(ABC):
    """What a `Problem` takes as `noise`: a family of likelihoods, one for each data set."""

    @property
    def argument_names(self) -> Collection[str]:
        """The parameters of the prior that it asks for by name, which no model need take."""
        return ()

    def bind_prior(self, prior: JointPrior) -> Self:
        """Return this model for the parameters of `prior`, if it takes any."""
        return self

    @property
    def parameter_names(self) -> Collection[str]:
        """The parameters that it takes once bound. The sampled ones follow its data as outputs."""
        return ()

    def list_datum_labels(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """Return by name the arguments that label the data of `shape`, each as a flat array."""
        return {}

    def align_with(self, schema: DataSchema) -> Self:
        """Return this model with any labelled arguments in the order of the data of `schema`."""
        return self

    @abstractmethod
    def build_likelihood(self, data: Floats) -> Likelihood:
        """Return the likelihood of `data`, in which NaN is a missing datum.

        Raises `InputError` if they do not suit this model.
        """
