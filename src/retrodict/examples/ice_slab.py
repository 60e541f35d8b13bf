"""Basal sliding under the ice sheet of ISMIP-HOM's experiment C (Pattyn et al. 2008).

Lengths are in metres, times in years and stresses in kPa.
"""

from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import skfem

import retrodict as rd
from retrodict.examples import ice_flow
from retrodict.examples.common import add_noise, validate_cells, validate_counts

LENGTH = 20e3
FRICTION: dict[str, Any] = {"mean": 0.0, "sd": 1.0, "length": 10e3, "nu": 2}
STAKES_PER_SIDE = 20
# The cells along a side, the layers and the cells of the friction, for the default data.
DATA_MESH = 14, 3, 56
MODEL_BUILDERS = {
    "stokes": ice_flow.build_stokes_model,
    "first-order": ice_flow.build_first_order_model,
}
POSITION_COLUMNS, VELOCITY_COLUMNS = ["L_km", "x_over_L", "y_over_L"], ["vx_m_a", "vy_m_a"]


def _build_friction_mesh(cell_count: int) -> Any:
    """Return the square plan with `cell_count` cells along each side."""
    axis = np.linspace(0, LENGTH, cell_count + 1)
    return skfem.MeshQuad.init_tensor(axis, axis)


def _simulate_velocities() -> tuple[Any, Any]:
    """Return rows (x, y) of stakes, and rows of the surface velocity there on `DATA_MESH`."""
    cell_count, layer_count, friction_cell_count = DATA_MESH
    stakes = np.indices((STAKES_PER_SIDE,) * 2).reshape(2, -1).T * (LENGTH / STAKES_PER_SIDE)
    friction_mesh = _build_friction_mesh(friction_cell_count)
    mesh = ice_flow.build_ismip_mesh("C", LENGTH, cell_count, layer_count)
    model = ice_flow.build_stokes_model(mesh, stakes, friction_mesh=friction_mesh)
    log_beta = ice_flow.compute_ismip_log_beta(friction_mesh.p, LENGTH)
    return stakes, model(log_beta=log_beta).reshape(-1, 2)


def _read_velocities(path: Any) -> tuple[Any, Any]:
    """Return rows (x, y) of stakes and rows of their velocity, from the table at `path`."""
    positions, velocities = (
        rd.read_points(path, coordinates=names)[["x", "y", "z"][: len(names)]].to_numpy()
        for names in (POSITION_COLUMNS, VELOCITY_COLUMNS)
    )
    if not (row_mask := positions[:, 0] == LENGTH / 1e3).any():
        raise rd.InputError(f"{path} has no row whose L_km is {LENGTH / 1e3:g}.")
    fractions = positions[row_mask, 1:]
    for x, y in fractions[((fractions < 0) | (fractions > 1)).any(axis=1)][:1]:
        raise rd.InputError(
            f"{path} has x_over_L = {x:g} and y_over_L = {y:g}, but both must be from 0 to 1."
        )
    return LENGTH * fractions, velocities[row_mask]


def _compute_outflow(discharge: Any, state: Any) -> Any:
    """Return the volume that the row `discharge` measures in `state`, in km³ a year."""
    return (discharge @ state)[0] / 1e9


def ice_sheet(
    seed: int = 0,
    cells: int = 8,
    layers: int = 1,
    friction_cells: int = 20,
    velocities: str | PathLike[str] | None = None,
    noise_sd: float = 0.2,
    physics: str = "stokes",
    solver: Any = None,
) -> "rd.Problem":
    """Infer the log-friction `log_beta` under a periodic ice sheet from its surface velocity.

    It is ISMIP-HOM's experiment C at 20 km. The forecast `outflow` crosses the downstream side, in
    km³ a year. The data are the x and y velocity at each stake in turn, plus noise from `seed`.

    cells, layers, friction_cells: the cells of the flow along each side and from bed to surface,
        and those of `log_beta`, which has a value at each of their vertices.
    velocities: a table of another solver's results, with the columns L_km, x_over_L, y_over_L,
        vx_m_a and vy_m_a. By default they are computed at 400 stakes, on 14 × 14 × 3 cells.
    physics: "stokes", or its "first-order" approximation.
    solver: as for `rd.ResidualModel`.
    """
    if not isinstance(physics, str) or physics not in MODEL_BUILDERS:
        raise rd.InputError(f"physics must be 'stokes' or 'first-order', not {physics!r:.80}.")
    seed, noise = validate_counts(seed, "seed", minimum=0), rd.GaussianNoise(sd=noise_sd)
    friction_count = validate_counts(friction_cells, "friction_cells", minimum=2)
    friction_mesh = _build_friction_mesh(validate_cells(friction_count))
    mesh = ice_flow.build_ismip_mesh("C", LENGTH, validate_cells(cells, minimum=2), layers)
    stakes, exact = _simulate_velocities() if velocities is None else _read_velocities(velocities)
    model = MODEL_BUILDERS[physics](mesh, stakes, friction_mesh=friction_mesh, solver=solver)
    outflow = partial(_compute_outflow, rd.fem.sensors(model, rd.fem.Discharge("east", "u")))
    return rd.Problem(
        model,
        {"log_beta": rd.Matern(friction_mesh, **FRICTION)},
        add_noise(exact.ravel(), noise.sd, seed),
        noise,
        forecasts={"outflow": outflow},
    )
