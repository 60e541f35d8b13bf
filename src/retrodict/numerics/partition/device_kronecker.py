"""A `Kronecker` operator on a device of JAX, applied by one dense product along each axis."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from retrodict.numerics.arrays import Array
from retrodict.numerics.kronecker import Kronecker, multiply_along_axis


class DeviceKronecker(NamedTuple):
    """A sum of Kronecker products, as an argument of compiled functions.

    A diagonal factor is held as a vector.
    """

    products: list[list[Array]]

    @classmethod
    def from_operator(cls, operator: Kronecker, device: Any) -> Self:
        """Return a copy of `operator` on `device`."""
        products = [
            [np.diag(factor.matrix) if factor.is_diagonal else factor.matrix for factor in product]
            for product in operator.list_factors()
        ]
        return cls(jax.device_put(products, device))

    @property
    def T(self) -> "DeviceKronecker":
        """The transposed operator."""
        return DeviceKronecker([[factor.T for factor in product] for product in self.products])

    def __matmul__(self, vector: Array) -> Array:
        """Return the product with the JAX `vector`."""
        return _apply_products(self.products, vector)


@jax.jit
def _apply_products(products: list[list[Array]], vector: Array) -> Array:
    """Return the sum of the Kronecker `products`, applied to `vector`."""
    summands = []
    for factors in products:
        array = vector.reshape([factor.shape[-1] for factor in factors])
        # The factors that shrink the array most go first, which minimises the work.
        for axis in np.argsort([len(f) / f.shape[-1] for f in factors], kind="stable").tolist():
            if (factor := factors[axis]).ndim == 1:
                array = array * factor.reshape(-1, *[1] * (array.ndim - 1 - axis))
            else:
                array = multiply_along_axis(factor, array, axis)
        summands.append(array.ravel())
    return sum(summands[1:], summands[0])
