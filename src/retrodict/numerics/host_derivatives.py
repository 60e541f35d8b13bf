"""NumPy functions inside JAX traces, with derivatives. JAX is imported only when they are used."""

from collections.abc import Callable
from functools import partial

from retrodict.numerics.arrays import Array, Floats


def call_on_host(
    function: Callable[[Floats], Floats], argument: Array, result_shape: tuple[int, ...]
) -> Array:
    """Return `function(argument)`, of `result_shape`, for a JAX array, also under `jax.vmap`."""
    import jax

    from retrodict.numerics.host_calls import call_host

    callback = partial(jax.pure_callback, vmap_method="sequential")
    return call_host(function, result_shape, argument, callback=callback)


def trace_with_tangent(
    compute_value: Callable[[Array], Array],
    compute_tangent: Callable[[Array, Array], Array],
    argument: Array,
) -> Array:
    """Return `compute_value(argument)`, whose derivative is `compute_tangent(argument, change)`."""
    import jax

    function = jax.custom_jvp(compute_value)
    function.defjvp(
        lambda primals, tangents: (function(*primals), compute_tangent(*primals, *tangents))
    )
    return function(argument)
