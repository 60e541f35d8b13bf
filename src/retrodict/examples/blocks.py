"""The benchmark of Aristoff and Bangerth (SIAM Review 65, 2023): 64 blocks of a membrane."""

from typing import Any

import numpy as np
import skfem

import retrodict as rd
from retrodict.examples.common import build_flux_term

BLOCKS, CELLS, SENSORS = 8, 32, 13  # along each side
LOAD, NOISE = 10.0, 0.05
TRUTH = np.ones(BLOCKS**2)
TRUTH[[9, 10, 17, 18]], TRUTH[[45, 46, 53, 54]] = 0.1, 10.0


def blockwise_flux(grad_u: Any, theta: Any) -> Any:
    return theta * grad_u


def _build_model(cells: int, element: Any, intorder: int) -> "rd.ResidualModel":
    """Return the membrane model with `cells` elements along each side."""
    mesh = skfem.MeshQuad.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
    basis = skfem.Basis(mesh, element, intorder=intorder)
    column, row = (BLOCKS * mesh.p[:, mesh.t].mean(axis=1)).astype(int)
    coordinates = np.arange(1, SENSORS + 1) / (SENSORS + 1)
    return rd.fem.model(
        basis,
        terms=[build_flux_term(blockwise_flux, {"theta": column + BLOCKS * row})],
        source=skfem.LinearForm(lambda v, _: LOAD * v),
        fixed=[rd.fem.Fixed(basis.get_dofs().all())],
        outputs=rd.fem.sensors(basis, [(x, y) for x in coordinates for y in coordinates]),
    )


def aristoff_bangerth(seed: int = 0, data: Any = None) -> "rd.Problem":
    """Infer `theta` in −div(θ ∇u) = 10, on 8 × 8 blocks with x fastest, from u at 169 points.

    `data` takes the benchmark's measurements. By default they are made as the benchmark made its
    own: from a finer model at the true values, with no noise added, so `seed` changes nothing.
    """
    if data is None:
        data = _build_model(2 * CELLS, skfem.ElementQuad2(), 4)(theta=TRUTH)
    # The benchmark's exp(−(ln θ)²/8) is a density in θ, which puts the median of θ at e⁴.
    prior = rd.LogNormal(median=np.full(BLOCKS**2, np.exp(4)), sigma=2)
    model = _build_model(CELLS, skfem.ElementQuad1(), 2)
    return rd.Problem(model, {"theta": prior}, data, rd.GaussianNoise(sd=NOISE))
