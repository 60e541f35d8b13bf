"""BlackJAX's NUTS with window adaptation, as a careful user would run it."""

import time

import numpy as np


def run_nuts(log_density, start, mass, adaptation, draws):
    """Return the draws of one chain, and the seconds of its adaptation and of its sampling."""
    import blackjax
    import jax

    start_time = time.perf_counter()
    adaptation_key, sampling_key = jax.random.split(jax.random.key(0))
    window = blackjax.window_adaptation(
        blackjax.nuts, log_density, is_mass_matrix_diagonal=mass == "diagonal"
    )
    (state, tuned), _ = jax.block_until_ready(window.run(adaptation_key, start, adaptation))
    kernel, adapted = blackjax.nuts(log_density, **tuned), time.perf_counter()

    def advance_chain(state, key):
        state, _ = kernel.step(key, state)
        return state, state.position

    chain = np.asarray(jax.lax.scan(advance_chain, state, jax.random.split(sampling_key, draws))[1])
    return chain[None], adapted - start_time, time.perf_counter() - adapted
