"""The conditioned diffusion of Cui, Law and Marzouk (2016): a particle between two wells."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import retrodict as rd
from retrodict.examples.common import add_noise, validate_counts

DURATION, OBSERVATIONS, STRENGTH = 10.0, 20, 10.0
MIN_STEPS = 100  # with fewer steps, the scheme oscillates


def positions(w: Any, strength: Any = STRENGTH) -> Any:
    """dp = strength · p (1 − p²)/(1 + p²) dt + dw from p = 0, by Euler–Maruyama."""
    dt = DURATION / len(w)

    def step(p: Any, dw: Any) -> tuple[Any, Any]:
        p = p + strength * p * (1 - p**2) / (1 + p**2) * dt + dw
        return p, p

    path = jax.lax.scan(step, jnp.zeros(()), jnp.diff(w, prepend=0))[1]
    return path.reshape(OBSERVATIONS, -1)[:, -1]


def conditioned_diffusion(
    seed: int = 0,
    steps: int = 1000,
    noise_sd: float = 0.1,
    infer_strength: bool = False,
    data: Any = None,
) -> "rd.Problem":
    """Infer the Brownian forcing `w`, and optionally the drift's `strength`, from 20 positions.

    By default `seed` draws the noise, and a true path that is inside a well at every observation.
    Data that show it on the ridge between them can be far harder to sample.
    """
    seed, steps = (
        validate_counts(seed, "seed", minimum=0),
        validate_counts(steps, "steps", minimum=MIN_STEPS),
    )
    if steps % OBSERVATIONS:
        raise rd.InputError(f"steps must be a multiple of {OBSERVATIONS}, not {steps}.")
    forcing = rd.Brownian(np.linspace(0, DURATION, steps + 1)[1:])
    strength = {"strength": rd.LogNormal(STRENGTH, 0.3)} if infer_strength else {}
    model, noise = rd.Differentiable(positions), rd.GaussianNoise(sd=noise_sd)
    if data is None:
        paths = (model(w=w) for w in forcing.sample(200, seed))
        data = add_noise(next(path for path in paths if np.abs(path).min() > 0.6), noise.sd, seed)
    return rd.Problem(model, {"w": forcing, **strength}, data, noise)
