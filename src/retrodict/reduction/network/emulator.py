"""The residuals as their linearisation at a mode, plus a fitted function for the remainder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import compute_gram_eigenpairs
from retrodict.reduction.network.perceptron import Perceptron
from retrodict.reduction.network.quadratic import Quadratic
from retrodict.reduction.restricted import RestrictedPosterior


class NetworkEmulator(NamedTuple):
    """The residuals `offset` + s `responses` + f(s `encoder`) `decoder`.

    s is the displacement from `centre`, in the coordinates of a subspace, and f is the sum of
    `quadratic` and `network`.
    """

    centre: Floats  # (rank,)
    offset: Floats  # (data,)
    responses: Floats  # (rank, data)
    encoder: Floats  # (rank, inputs)
    quadratic: Quadratic
    network: Perceptron
    decoder: Floats  # (outputs, data)

    def compute_residuals(self, coordinates: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Return the residuals at the rows of `coordinates`, and the adjoint product there."""
        displacements = coordinates - self.centre
        inputs = (displacements @ self.encoder).astype(np.float32)
        leading, jacobians = self.quadratic.evaluate_rows(inputs)
        remaining, slopes = self.network.evaluate_rows(inputs)

        def apply_adjoint(weights: Floats) -> Floats:
            """Return the gradient of each row of `weights` times its residuals."""
            output_weights = (weights @ self.decoder.T).astype(np.float32)
            gradients = (output_weights[:, None] @ jacobians)[:, 0]
            gradients += self.network.apply_adjoint(slopes, output_weights)
            return weights @ self.responses.T + gradients @ self.encoder.T

        linear = self.offset + displacements @ self.responses
        return linear + (leading + remaining) @ self.decoder, apply_adjoint

    def add_to_noise(self, errors: Floats) -> Self:
        """Return the residuals in units of the noise plus the scatter of the rows of `errors`."""
        variances, vectors = compute_gram_eigenpairs(errors / len(errors) ** 0.5)

        def whiten_rows(rows: Floats) -> Floats:
            """Return `rows` times the inverse root of that covariance."""
            return rows + (rows @ vectors.T * ((1 + variances) ** -0.5 - 1)) @ vectors

        return self._replace(
            offset=whiten_rows(self.offset),
            responses=whiten_rows(self.responses),
            decoder=whiten_rows(self.decoder),
        )


@dataclass(frozen=True, eq=False)
class NetworkTarget(RestrictedPosterior):
    """The posterior under `emulator` with the likelihood to `power`, in its subspace `basis`."""

    emulator: NetworkEmulator
    power: float = 1.0

    def with_power(self, power: float) -> Self:
        """Return this density with the likelihood raised to `power`."""
        return replace(self, power=power)

    def compute_misfit(self, coordinates: Floats) -> Floats:
        residuals = self.emulator.compute_residuals(coordinates)[0]
        return self.power * self.posterior.compute_residual_misfit(residuals)

    def compute_gradients(self, coordinates: Floats) -> tuple[Floats, Floats]:
        posterior = self.posterior
        residuals, apply_adjoint = self.emulator.compute_residuals(coordinates)
        weights = self.power * posterior.compute_residual_gradient(residuals)
        misfit = self.power * posterior.compute_residual_misfit(residuals)
        return misfit, apply_adjoint(weights)
