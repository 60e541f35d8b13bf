"""A multilayer perceptron with a linear bypass, evaluated by NumPy or by JAX."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import get_backend

HIDDEN_WIDTHS = (128, 128, 128)
INITIAL_BIAS_SD = 0.3


class Perceptron(NamedTuple):
    """The float32 weights of a network whose activation is SiLU. Its inputs have a norm near 2."""

    matrices: tuple[Array, ...]  # (inputs, outputs) of each layer
    biases: tuple[Array, ...]
    bypass: Array  # (inputs, outputs) of the whole network

    @classmethod
    def from_sizes(cls, input_count: int, output_count: int, rng: np.random.Generator) -> Self:
        """Return a network with random hidden layers, whose outputs are zero."""
        shapes = list(pairwise([input_count, *HIDDEN_WIDTHS, output_count]))
        sds = [1.0, *(width**-0.5 for width in HIDDEN_WIDTHS[:-1]), 0.0]
        matrices = [rng.normal(0, sd, shape) for sd, shape in zip(sds, shapes, strict=True)]
        biases = [rng.normal(0, INITIAL_BIAS_SD, width) for width in HIDDEN_WIDTHS]
        bypass = np.zeros((input_count, output_count))
        return cls.from_arrays([*matrices, *biases, np.zeros(output_count), bypass])

    @classmethod
    def from_arrays(cls, arrays: list[Array]) -> Self:
        """Return the network whose `to_arrays` gives `arrays`."""
        *layers, bypass = (np.asarray(array, np.float32) for array in arrays)
        return cls(tuple(layers[: len(layers) // 2]), tuple(layers[len(layers) // 2 :]), bypass)

    def to_arrays(self) -> list[Array]:
        """Return all weights as one list."""
        return [*self.matrices, *self.biases, self.bypass]

    def evaluate_rows(self, inputs: Array) -> tuple[Array, list[Array]]:
        """Return the outputs at the rows of `inputs`, and each hidden layer's slopes."""
        hidden, slopes, tanh = inputs, [], get_backend(inputs).xp.tanh
        for matrix, bias in zip(self.matrices[:-1], self.biases, strict=False):
            sums = hidden @ matrix + bias
            gates = 0.5 + 0.5 * tanh(0.5 * sums)
            hidden = sums * gates
            slopes.append(gates + hidden * (1 - gates))
        return hidden @ self.matrices[-1] + self.biases[-1] + inputs @ self.bypass, slopes

    def apply_jacobian(self, slopes: list[Array], tangents: Array) -> Array:
        """Return the outputs' changes for the input `tangents`, at the points with `slopes`."""
        hidden = tangents
        for matrix, slope in zip(self.matrices, slopes, strict=False):
            hidden = (hidden @ matrix) * slope
        return hidden @ self.matrices[-1] + tangents @ self.bypass

    def apply_adjoint(self, slopes: list[Array], weights: Array) -> Array:
        """Return the gradients of `weights` times the outputs, at the points with `slopes`."""
        hidden = weights @ self.matrices[-1].T
        for matrix, slope in zip(self.matrices[-2::-1], slopes[::-1], strict=True):
            hidden = (hidden * slope) @ matrix.T
        return hidden + weights @ self.bypass.T
