"""Transient flow to three wells in a confined aquifer beside a river, in metres and days."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.spatial import Delaunay

import retrodict as rd
from retrodict.examples.common import add_noise, validate_counts

WIDTH, HEIGHT, THICKNESS = 2000.0, 1200.0, 20.0
WELLS = np.array([[700.0, 350], [1100, 850], [1500, 400]])
RATES, STARTS, END = [900.0, 600, 750], [0.0, 2, 4], 6.0
PIEZOMETERS = [(x, y + 0.04 * x) for x in (400, 850, 1300, 1700) for y in (200, 550, 950)]
READINGS = np.add.outer(STARTS, [0.25, 0.75, 2]).ravel()
NEIGHBOUR, LATER = (1850.0, 1050.0), np.array([7.0, 10, 14, 21, 30, 45, 60])
NOISE, STORAGE = 0.03, 2e-3


def seepage(grad_u: Any, log_k: Any) -> Any:
    return -THICKNESS * jnp.exp(log_k) * grad_u


def release(u_t: Any, storage: Any) -> Any:
    return storage * u_t


def pumping(t: Any, rate: Any, start: Any) -> Any:
    """The unknown is the drawdown, to which pumping adds."""
    return rate * (t > start)


def _build_mesh(spacing: float) -> Any:
    """Return a mesh of jittered grid points `spacing` apart, with rings around the wells."""
    x, y = (np.linspace(0, size, round(size / spacing) + 1) for size in (WIDTH, HEIGHT))
    grid = np.stack(np.meshgrid(x, y), axis=-1)
    grid[1:-1, 1:-1] += (
        np.random.default_rng(0).uniform(-0.3, 0.3, grid[1:-1, 1:-1].shape) * spacing
    )
    points = grid.reshape(-1, 2)
    far_mask = np.linalg.norm(points[:, None] - WELLS, axis=-1).min(axis=1) > 1.2 * spacing
    ring_offsets = np.r_[
        0, 0.3 * np.exp(2j * np.pi * np.arange(6) / 6), 0.7 * np.exp(2j * np.pi * np.arange(9) / 9)
    ]
    rings = WELLS[:, None] + spacing * np.column_stack([ring_offsets.real, ring_offsets.imag])
    points = np.vstack([points[far_mask], *rings])
    return rd.fem.mesh(points, Delaunay(points).simplices, boundaries={"river": lambda x: x[0] < 1})


def aquifer(seed: int = 0, spacing: int = 50, steps: int = 48) -> "rd.Problem":
    """Infer the field `log_k` and the `storage` from six days at twelve piezometers.

    The wells start two days apart. The forecast is the drawdown at a neighbour's, for two months.
    `seed` draws the true field and the noise, and `spacing` is that of the mesh.
    """
    seed = validate_counts(seed, "seed", minimum=0)
    mesh = _build_mesh(min(validate_counts(spacing, "spacing", minimum=5), 150))
    model = rd.fem.pde(
        mesh,
        flux=seepage,
        storage=release,
        fixed={"river": 0},
        points=[rd.fem.PointSource(WELLS, pumping, constants={"rate": RATES, "start": STARTS})],
        fields={"log_k": "vertices"},
        sensors=PIEZOMETERS,
        time=rd.Time(END, steps, breaks=STARTS),
        times=READINGS,
    )
    assert isinstance(model, rd.UnsteadyModel)
    span = rd.Time(LATER[-1], 2 * steps, first=0.1, breaks=STARTS)
    later = model.observing(rd.fem.sensors(model, [NEIGHBOUR]), times=LATER, time=span)

    def drawdown(days: Any, **parameters: Any) -> Any:
        return later(**parameters)[:, 0]

    field = rd.Matern(mesh, mean=np.log(20), sd=0.7, length=700)
    exact = model(log_k=field.sample(seed=seed), storage=STORAGE)
    return rd.Problem(
        model,
        {"log_k": field, "storage": rd.LogNormal(1e-3, 1)},
        add_noise(exact, NOISE, seed),
        rd.GaussianNoise(sd=NOISE),
        forecasts={"drawdown": rd.Forecast(drawdown, {"days": LATER})},
    )
