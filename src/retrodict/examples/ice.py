"""Basal sliding under a valley glacier (Petra et al. 2014; Cui, Marzouk and Willcox 2016).

Lengths are in metres, times in years and stresses in kPa.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import skfem
from skfem.helpers import div

import retrodict as rd
from retrodict.examples.common import add_noise, validate_cells, validate_counts

GLEN, SOFTNESS = 3, 1e-7  # n, and A = 1e-16 Pa⁻³ a⁻¹
WEIGHT = 910 * 9.81e-3  # ρ g
SLOWEST = 1e-3  # regularisation that keeps the viscosity finite
FRICTION: dict[str, Any] = {"mean": np.log(5.0), "sd": 1.0, "length": 500.0, "nu": 1.5}


def glen(grad_u: Any) -> Any:
    """The deviatoric stress: xx, xz and zz."""
    xx, xz, zz = grad_u[0, 0], (grad_u[0, 1] + grad_u[1, 0]) / 2, grad_u[1, 1]
    invariant = (xx**2 + zz**2) / 2 + xz**2 + SLOWEST**2
    return (
        SOFTNESS ** (-1 / GLEN) * invariant ** ((1 - GLEN) / (2 * GLEN)) * jnp.array([xx, xz, zz])
    )


def friction(u: Any, log_beta: Any) -> Any:
    return jnp.exp(log_beta) * u


def compute_strain(v: Any, *_: Any) -> tuple[Any, ...]:
    """Return the strain of the test function `v` (xx, 2 xz, zz), which `glen` multiplies."""
    return v.grad[0, 0], v.grad[0, 1] + v.grad[1, 0], v.grad[1, 1]


def _build_valley_geometry() -> Any:
    """Return rows of distance, bed and surface: 5 km long, a drop of 700 m, up to 210 m thick."""
    s = np.linspace(0, 1, 201)
    surface = 3200 - 620 * s - 80 * s**8 + 15 * np.sin(2 * np.pi * s)
    thickness = 760 * s * (1 - s) * (1 + 0.12 * np.sin(7 * np.pi * s + 4.4) + 0.2 * (0.5 - s))
    return np.column_stack([5000 * s, surface - thickness, surface])


def _validate_flowline(geometry: Any) -> Any:
    """Return the distance, bed and surface columns of `geometry`, sorted by distance."""
    try:
        rows = np.empty(0) if np.iscomplexobj(geometry) else np.array(geometry, dtype=float)
    except (TypeError, ValueError):
        rows = np.empty(0)
    if rows.ndim != 2 or rows.shape[1] < 3 or len(rows) < 3:
        raise rd.InputError(
            "geometry must be a table of numbers with three rows or more, whose columns begin with "
            "the distance, the bed's elevation and the surface's, in metres. None may be complex."
        )
    for i in np.flatnonzero(~np.isfinite(rows[:, :3]).all(axis=1))[:1]:
        raise rd.InputError(f"Row {i + 1} of the geometry has a value that is NaN or infinite.")
    order = np.argsort(rows[:, 0], kind="stable")
    x, bed, surface = rows[order, :3].T
    interior_mask = np.r_[False, np.ones(len(x) - 2, bool), False]
    for message, error_mask in [
        ("The geometry repeats a distance", np.r_[False, np.diff(x) == 0]),
        ("The bed lies above the surface", bed > surface),
        ("The ice has no thickness between its ends", interior_mask & (bed == surface)),
    ]:
        for i in np.flatnonzero(error_mask)[:1]:
            raise rd.InputError(
                f"{message} at x = {x[i]:g} m (row {order[i] + 1}): the bed is at {bed[i]:g} m and "
                f"the surface at {surface[i]:g} m."
            )
    return x, bed, surface


def _build_mesh(x: Any, bed: Any, surface: Any, layers: int) -> tuple[Any, Any]:
    """Return a mesh of triangles in columns, and each column's vertex indices from the bed up."""
    heights = np.linspace(bed, surface, layers + 1).T
    distinct_mask = np.diff(heights, prepend=-np.inf) > 0  # an end without thickness is one vertex
    grid = np.cumsum(distinct_mask).reshape(distinct_mask.shape) - 1
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    cells = np.hstack([np.reshape(corners, (3, -1)) for corners in ([a, b, c], [a, c, d])])
    cells = cells[:, (cells != np.roll(cells, 1, axis=0)).all(axis=0)]
    points = np.array([np.repeat(x, distinct_mask.sum(axis=1)), heights[distinct_mask]])
    return skfem.MeshTri(points, np.ascontiguousarray(cells)), grid


def glacier(
    seed: int = 0,
    geometry: Any = None,
    cells: tuple[int, int] = (138, 4),
    stakes: Any = None,
    data: Any = None,
    noise_sd: float = 0.5,
) -> "rd.Problem":
    """Infer the log-friction `log_beta` at the bed's vertices from the velocity of the surface.

    Full Stokes flow with Glen's law, and the basal stress exp(log_beta) × the sliding speed.
    `geometry` has rows of distance, bed and surface; an end that has thickness is a free cliff. The
    `data` are the horizontal velocity at the distances `stakes`, and then the vertical. By default
    there are 50 stakes, and `seed` draws the true friction and the data.
    """
    seed, cells = validate_counts(seed, "seed", minimum=0), validate_cells(cells, (2,), minimum=2)
    distances, *elevations = _validate_flowline(
        _build_valley_geometry() if geometry is None else geometry
    )
    x = np.linspace(distances[0], distances[-1], cells[0] + 1)
    bed, surface = (np.interp(x, distances, elevation) for elevation in elevations)
    mesh, grid = _build_mesh(x, bed, surface, cells[1])
    taylor_hood = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
    basis = skfem.Basis(mesh, taylor_hood, intorder=4)
    boundary_facets = mesh.boundary_facets()
    bed_facets = boundary_facets[np.isin(mesh.facets[:, boundary_facets], grid[:, 0]).all(axis=0)]

    if stakes is None:
        if data is not None:
            raise rd.InputError("Give stakes= with data=, to say where they were measured.")
        stakes = np.linspace(x[0], x[-1], 52)[1:-1]
    scalar = skfem.Basis(mesh, skfem.ElementTriP2(), intorder=1)
    probes = rd.fem.sensors(scalar, np.column_stack([stakes, np.interp(stakes, x, surface)]))
    components = basis.split_indices()[0][basis.split_bases()[0].split_indices()]
    unknowns = sp.eye_array(basis.N, format="csr")
    columns = sp.eye_array(len(x), format="csr")[np.searchsorted(x, mesh.p[0])]
    model = rd.fem.model(
        basis,
        names=("u", "p"),
        linear=skfem.BilinearForm(lambda u, p, v, q, _: -p * div(v) - q * div(u)),
        source=skfem.LinearForm(lambda v, q, _: -WEIGHT * v[1]),
        terms=[
            rd.fem.Integral(glen, test=compute_strain),
            rd.fem.Integral(
                friction,
                test=lambda v, q, _: np.asarray(v),
                basis=basis.boundary(bed_facets, intorder=4),
                fields={"log_beta": columns},
            ),
        ],
        fixed=[rd.fem.Sliding(bed_facets)],
        outputs=sp.vstack([probes @ unknowns[rows] for rows in components]),
    )
    prior, noise = rd.Matern(x, **FRICTION), rd.GaussianNoise(sd=noise_sd)
    if data is None:
        data = add_noise(model(log_beta=prior.sample(seed=seed)), noise.sd, seed)
    return rd.Problem(model, {"log_beta": prior}, data, noise)
