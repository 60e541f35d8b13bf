"""The physics functions of the reduced models in `tests/stored`.

Those files hash the source text of these functions, so they must not be edited or renamed.
"""

import jax.numpy as jnp


def cubic(u, k):
    return k * u**3


def flux(u, grad_u, k):
    return k * (1 + u**2) * grad_u


def storing(u, u_t):
    return (1 + u**2) * u_t


def heating(position, t, q):
    return -q * jnp.exp(-20 * (position[0] - t) ** 2)


def inlet(t, q):
    return 0.2 * q * (1 + t)


def squared(y, q):
    return y**2 / q
