"""Two workers against one, on Hessian work and on a slow compiled model.

Arguments name the cases to run. By default, all. `hessians` and `chains` need two idle cores. The
other models sleep, so they show what the sharing itself allows, on any machine.
"""

import hashlib
import sys
import time

import numpy as np
from _common import print_figures, run_in_subprocess, time_call

import retrodict as rd


def time_subspace(problem, workers):
    elapsed, subspace = time_call(
        lambda: rd.parameter_subspace(problem, reference="laplace", rank=20, workers=workers)
    )
    return elapsed, subspace.vectors


def time_hessians(workers):
    """Time an optimisation, the Hessian at its optimum and the mean of 32 more, with 14,641
    unknowns.
    """
    return time_subspace(rd.examples.elliptic(cells=(120, 120), prior="matern"), workers)


def simulate_pendulum(length, damping):
    """Return the pendulum's angle at 20 times, integrated in 100,000 steps."""
    import jax
    import jax.numpy as jnp

    def advance_step(_, state):
        angle, speed = state
        speed -= 4e-5 * (9.81 / length * jnp.sin(angle) + damping * speed)
        return angle + 4e-5 * speed, speed

    def advance_interval(state, _):
        state = jax.lax.fori_loop(0, 5_000, advance_step, state)
        return state, state[0]

    return jax.lax.scan(advance_interval, (jnp.ones(()), jnp.zeros(())), length=20)[1]


def time_metropolis(function, workers):
    model = rd.Differentiable(function)
    prior = {"length": rd.LogNormal(1, 0.05), "damping": rd.LogNormal(0.3, 0.3)}
    problem = rd.Problem(model, prior, model(length=1.02, damping=0.25), rd.GaussianNoise(sd=0.05))
    elapsed, result = time_call(
        lambda: rd.invert(problem, seed=0, method="adaptive-metropolis", workers=workers)
    )
    return elapsed, result.posterior["length"].values


def time_chains(workers):
    """Time a complete inversion by adaptive Metropolis."""
    return time_metropolis(simulate_pendulum, workers)


def time_sleeping_hessians(workers):
    """Time a subspace with 300 unknowns and 30 data, where a solve or adjoint sleeps 10 ms."""
    matrix = np.random.default_rng(0).standard_normal((30, 300)) / 30

    def predict_outputs(f):
        time.sleep(0.01)
        return np.tanh(matrix @ f)

    def apply_adjoint(weights, f):
        return (weights * (1 - predict_outputs(f) ** 2)) @ matrix

    black_box, prior = (
        rd.BlackBox(predict_outputs, adjoint=apply_adjoint),
        {"f": rd.Normal(np.zeros(300), 1)},
    )
    return time_subspace(
        rd.Problem(black_box, prior, np.full(30, 0.3), rd.GaussianNoise(sd=0.1)), workers
    )


def time_sleeping_chains(workers):
    """Time adaptive Metropolis on a compiled model that sleeps for 4 ms."""
    import jax

    def predict_decay(length, damping):
        jax.debug.callback(lambda _: time.sleep(0.004), length)
        return length * jax.numpy.exp(-damping * np.arange(20))

    return time_metropolis(predict_decay, workers)


CASES = {
    case.__name__.removeprefix("time_"): case
    for case in (time_hessians, time_chains, time_sleeping_hessians, time_sleeping_chains)
}

if __name__ == "__main__":
    if sys.argv[-1].isdigit():
        elapsed, answer = CASES[sys.argv[1]](int(sys.argv[2]))
        print_figures(
            seconds=elapsed, answer=hashlib.sha256(np.ascontiguousarray(answer)).hexdigest()
        )
    else:
        figures = {}
        for name in sys.argv[1:] or CASES:
            serial, parallel = (run_in_subprocess(__file__, name, workers) for workers in (1, 2))
            figures[name] = {
                "one": serial["seconds"],
                "two": parallel["seconds"],
                "gain": serial["seconds"] / parallel["seconds"],
                "same": serial["answer"] == parallel["answer"],
            }
        print_figures(**figures)
