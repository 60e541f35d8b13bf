"""The 3-D jet diffusion flame of Galbally, Fidkowski, Willcox and Ghattas (2010)."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
import skfem

import retrodict as rd
from retrodict.examples import combustor as flame
from retrodict.examples.combustor import LENGTH
from retrodict.examples.common import validate_counts
from retrodict.examples.transport import NODES, IntervalMesh, Transport

PLANE_COUNT = 21
MAX_CELLS_PER_SIDE, MAX_CELLS = 1000, 10**7
# The error is concentrated in the jet, where the reaction's derivative is below its mean.
DECAY_FRACTION = 0.6
TRUTH = {"lnA": 5.625, "E": 0.1}


def combustor_3d(
    seed: int = 0,
    cells: tuple[int, int, int] = (12, 6, 6),
    *,
    processes: int = 1,
    device: str = "auto",
) -> "rd.Problem":
    """Infer the Arrhenius parameters `lnA` and `E` from the mean fuel concentration on 21 planes.

    `cells=(108, 54, 54)` is the paper's mesh, of 8,503,056 unknowns. The data are the model's
    outputs at the true values, with noise of 1.5% of their mean from `seed`. `processes` and
    `device` are those of `rd.Krylov`.
    """
    model = build_burner_model(cells, processes=processes, device=device)
    return flame.build_synthetic_problem(model, TRUTH, seed)


def build_burner_model(
    cells: tuple[int, int, int], length: float = LENGTH, **solver_options: Any
) -> "rd.ResidualModel":
    """Return the model of the flame, without a prior or data, with options for `rd.Krylov`."""
    cells = validate_counts(cells, "cells", (3,), minimum=3)
    if max(cells) > MAX_CELLS_PER_SIDE or prod(cells) > MAX_CELLS:
        raise rd.InputError(
            f"cells is {cells}, and the limits are {MAX_CELLS_PER_SIDE:,} along a side and "
            f"{MAX_CELLS:,} in all."
        )
    x, y, z = map(IntervalMesh, cells, (length, flame.HEIGHT, flame.HEIGHT))
    box = Transport(x, y, z, flame.SPEED, flame.DIFFUSIVITY)
    edges = (flame.HEIGHT - flame.INLET) / 2, (flame.HEIGHT + flame.INLET) / 2
    inlet = np.outer(y.integrate_between(*edges), z.integrate_between(*edges))
    reaction = rd.Term(
        flame.arrhenius,
        test=box.integral,
        state={"u": box.interpolation},
        bounds={"u": (None, flame.POLE)},
    )
    return rd.ResidualModel(
        terms=[reaction],
        linear=box.linear,
        source=box.build_inflow_source(flame.FUEL * inlet),
        outputs=rd.Kronecker(
            [x.build_probe_rows(PLANE_COUNT), [y.mass / y.length], [z.mass / z.length]]
        ),
        mass=box.mass,
        solver=rd.Krylov(partial(_build_preconditioner, box), **solver_options),
        geometry=_build_midplane_geometry(x, y, z),
    )


def _build_preconditioner(box: Transport, jacobian: Any) -> Any:
    """Return the exact inverse of transport, with one decay rate for the reaction's derivative."""
    reaction_total = jacobian.sum() - box.entry_sum
    return box.build_inverse(
        DECAY_FRACTION * max(reaction_total, 0) / prod(line.length for line in box.lines)
    )


def _build_midplane_geometry(x: IntervalMesh, y: IntervalMesh, z: IntervalMesh) -> "rd.Geometry":
    """Return the geometry, for plots, of the unknowns nearest to y = 4.5 mm."""
    mesh = skfem.MeshTri.init_tensor(x.nodes, z.nodes)
    i, k = np.searchsorted(x.nodes, mesh.p[0]), np.searchsorted(z.nodes, mesh.p[1])
    shape = NODES * x.cells, NODES * y.cells, NODES * z.cells
    return rd.Geometry(mesh.p, mesh.t, {"u": np.ravel_multi_index((i, shape[1] // 2, k), shape)})
