"""A quadratic function of many inputs, which few points determine if they have Jacobians."""

from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Floats

MAX_NORM_RATIO = 1.5  # of a Jacobian to the median, beyond which its point has less weight


class Quadratic(NamedTuple):
    """The outputs `offset` + `slopes` x + xᵀ `hessians` x / 2, in float32."""

    offset: Floats  # (outputs,)
    slopes: Floats  # (outputs, inputs)
    hessians: Floats  # (inputs, outputs, inputs)

    @classmethod
    def from_examples(cls, inputs: Floats, outputs: Floats, jacobians: Floats) -> Self:
        """Return the least-squares fit to `jacobians`, with the offset that `outputs` give it."""
        norms = np.linalg.norm(jacobians, axis=(1, 2)) + 1e-300
        weights = np.minimum(MAX_NORM_RATIO * np.median(norms) / norms, 1) ** 2
        weights /= weights.sum()
        centre = weights @ inputs
        weighted = (inputs - centre) * weights[:, None]
        covariance = weighted.T @ (inputs - centre)
        variances, axes = np.linalg.eigh(covariance + np.diag(covariance.diagonal()) / len(inputs))
        # A symmetric H solves H C + C H = B + Bᵀ, where B is the Jacobians' covariance with x.
        moments = np.tensordot(jacobians @ axes, weighted @ axes, (0, 0))
        hessians = (moments + moments.swapaxes(1, 2)) / (variances + variances[:, None])
        hessians = axes @ hessians @ axes.T
        slopes = np.tensordot(weights, jacobians, 1) - hessians @ centre
        arrays = np.zeros(len(slopes)), slopes, hessians.swapaxes(0, 1)
        fit = cls(*(np.ascontiguousarray(array, np.float32) for array in arrays))
        return fit._replace(offset=weights @ (outputs - fit.evaluate_rows(inputs)[0]))

    def evaluate_rows(self, inputs: Floats) -> tuple[Floats, Floats]:
        """Return the outputs at the rows of `inputs`, and Jacobians (count, outputs, inputs)."""
        changes = inputs @ self.hessians.reshape(len(self.hessians), -1)
        jacobians = self.slopes + changes.reshape(len(inputs), *self.slopes.shape)
        return self.offset + ((jacobians + self.slopes) @ inputs[..., None])[..., 0] / 2, jacobians
