"""The Poisson benchmark of hIPPYlib-MUQ (Kim, Villa, Parno, Marzouk, Ghattas and Petra 2023)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import skfem

import retrodict as rd
from retrodict.examples.common import add_noise, build_flux_term, validate_cells, validate_counts

GAMMA, DELTA, ANISOTROPY = 0.1, 0.5, (2.0, 0.5)  # the prior, as hIPPYlib states it
SENSOR_COUNT, RELATIVE_NOISE = 300, 0.005


def exponential_flux(grad_u: Any, m: Any) -> Any:
    return jnp.exp(m) * grad_u


def _build_square_mesh(cells: int) -> Any:
    """Return a unit square of cells split from lower left to upper right, with x fastest."""
    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
    return skfem.MeshTri(mesh.p[::-1].copy(), mesh.t)


def poisson(
    seed: int = 0,
    cells: int = 32,
    sensors: Any = None,
    data: Any = None,
    noise_sd: float | None = None,
) -> "rd.Problem":
    """Infer the log-conductivity `m` at the vertices of a unit square from point values of u.

    −div(exp(m) ∇u) = 0, with u = 0 at the bottom and 1 at the top. By default `seed` draws 300
    `sensors`, a true field and the `data`. `noise_sd` is by default 0.5% of the largest datum.
    """
    seed, mesh = validate_counts(seed, "seed", minimum=0), _build_square_mesh(validate_cells(cells))
    basis = skfem.Basis(mesh, skfem.ElementTriP2(), intorder=5)
    if sensors is None:
        if data is not None:
            raise rd.InputError("Give sensors= with data=, to say where they were measured.")
        sensors = np.random.default_rng([seed, 2]).uniform(0.05, 0.95, (SENSOR_COUNT, 2))
    model = rd.fem.model(
        basis,
        terms=[build_flux_term(exponential_flux, {"m": basis.with_element(skfem.ElementTriP1())})],
        fixed=[rd.fem.Fixed(basis.get_dofs(lambda p, y=y: p[1] == y).all(), y) for y in (0, 1)],
        outputs=rd.fem.sensors(basis, sensors),
    )
    kappa = np.sqrt(DELTA / GAMMA)
    prior = rd.Matern(
        mesh,
        sd=1 / np.sqrt(4 * np.pi * GAMMA * DELTA),
        length=np.sqrt(8 * np.array(ANISOTROPY)) / kappa,
        angle=45,
        robin=kappa / 1.42,
        rescale=False,
    )
    values = model(m=prior.sample(seed=seed)) if data is None else data
    if noise_sd is None:
        noise_sd = RELATIVE_NOISE * np.abs(values).max()
    noise = rd.GaussianNoise(sd=noise_sd)
    data = add_noise(values, noise.sd, seed) if data is None else data
    return rd.Problem(model, {"m": prior}, data, noise)
