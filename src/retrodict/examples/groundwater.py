"""The elliptic problem of Cui, Martin, Marzouk, Solonen and Spantini (2014)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import skfem

import retrodict as rd
from retrodict.examples.common import add_noise, build_flux_term, validate_cells, validate_counts

WIDTH, HEIGHT = 3.0, 1.0
WELLS = {(0.1, 0.1): 1.0, (2.9, 0.1): 2.0, (2.9, 0.9): 3.0, (0.1, 0.9): -6.0}  # position: rate
WELL_RADIUS = 0.05
SIGNAL_TO_NOISE = 10  # the largest measured pressure divided by the noise sd
FIELD: dict[str, Any] = {"sd": 1.15, "length": (0.8, 0.4), "angle": -45}


def darcy(grad_u: Any, log_k: Any) -> Any:
    return jnp.exp(log_k) * grad_u


def elliptic(
    seed: int = 0, cells: tuple[int, int] = (120, 40), prior: str = "exponential", data: Any = None
) -> "rd.Problem":
    """Infer the log-permeability `log_k` of a closed aquifer with four wells from 50 pressures.

    With `prior="exponential"` it has a dense kernel and a value in each cell. With "matern" it has
    ν = 1 and a value at each vertex, and suits any mesh. By default `seed` draws the true field and
    the `data`; if they are given, their noise is a tenth of the largest.
    """
    if prior not in ("exponential", "matern"):
        raise rd.InputError(f"prior must be 'exponential' or 'matern', not {prior!r:.80}.")
    seed, cells = validate_counts(seed, "seed", minimum=0), validate_cells(cells, (2,), minimum=2)
    x, y = np.linspace(0, WIDTH, cells[0] + 1), np.linspace(0, HEIGHT, cells[1] + 1)
    basis = skfem.Basis(skfem.MeshQuad.init_tensor(x, y), skfem.ElementQuad1(), intorder=2)
    field_basis = basis if prior == "matern" else basis.with_element(skfem.ElementQuad0())
    field = (rd.Matern if prior == "matern" else rd.KernelField)(field_basis, **FIELD)

    source = np.zeros(basis.N)
    for (well_x, well_y), rate in WELLS.items():

        def evaluate_well_load(
            v: Any, w: Any, well_x: float = well_x, well_y: float = well_y
        ) -> Any:
            squared_distance = (w.x[0] - well_x) ** 2 + (w.x[1] - well_y) ** 2
            return v * np.exp(-squared_distance / (2 * WELL_RADIUS**2))

        load = skfem.LinearForm(evaluate_well_load).assemble(basis)
        source += rate * load / load.sum()

    # The boundary has zero flux, so pressure is determined up to a constant. Fix one node, and
    # measure relative to the mean on the boundary.
    boundary_weights = skfem.LinearForm(lambda v, _: v).assemble(basis.boundary())
    sensor_points = [(i, j) for i in np.linspace(0.15, 2.85, 10) for j in np.linspace(0.1, 0.9, 5)]
    boundary_mean = sp.kron(
        np.ones((len(sensor_points), 1)),
        sp.csr_array(boundary_weights[None] / boundary_weights.sum()),
    )
    model = rd.fem.model(
        basis,
        terms=[build_flux_term(darcy, {"log_k": field_basis})],
        source=source,
        fixed=[rd.fem.Fixed([0])],
        outputs=rd.fem.sensors(basis, sensor_points) - boundary_mean,
    )
    pressures = model(log_k=field.sample(seed=seed)) if data is None else data
    sd = np.abs(pressures).max() / SIGNAL_TO_NOISE
    data = add_noise(pressures, sd, seed) if data is None else data
    return rd.Problem(model, {"log_k": field}, data, rd.GaussianNoise(sd=sd))
