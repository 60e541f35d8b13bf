"""A non-linear problem on an unstructured 3-D mesh, which no setting of the solver was tuned to."""

import jax.numpy as jnp
import numpy as np
from scipy.spatial import Delaunay

import retrodict as rd

TRUTH = {"growth": 0.8, "loss": 4.0}


def build_cube_mesh(side, seed=0):
    """Return the Delaunay mesh of a grid of side³ points, perturbed and numbered at random."""
    rng = np.random.default_rng(seed)
    points = np.indices((side,) * 3).reshape(3, -1).T / (side - 1)
    points += (points % 1 != 0) * rng.uniform(-0.3, 0.3, points.shape) / (side - 1)
    points = rng.permutation(points)
    cells = Delaunay(points).simplices
    volumes = np.abs(np.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]]))
    boundaries = {"hot": lambda x: x[0] < 1e-9, "cold": lambda x: x[0] > 1 - 1e-9}
    return rd.fem.mesh(points, cells[volumes > 1e-9 / side**3], boundaries=boundaries)


def compute_flux(u, grad_u, growth):
    return -jnp.exp(growth * u) * grad_u + jnp.array([2.0, 0.0, 0.0]) * u


def compute_heat_loss(u, position, loss):
    return -loss * (1 + position[1]) * u**2


def build_heat_problem(mesh, **options):
    """Return a heat-flow problem on `mesh`, whose conductivity and losses grow with temperature."""
    sensors = [(x, y, 0.5) for x in (0.2, 0.4, 0.6, 0.8) for y in (0.25, 0.75)]
    model = rd.fem.pde(
        mesh,
        flux=compute_flux,
        source=compute_heat_loss,
        fixed={"hot": 1, "cold": 0},
        sensors=sensors,
        **options,
    )
    exact = model(**TRUTH)
    return rd.Problem(
        model,
        prior={"growth": rd.Uniform(0, 2), "loss": rd.LogUniform(1, 20)},
        data=exact + 0.003 * np.random.default_rng(0).standard_normal(exact.shape),
        noise=rd.GaussianNoise(sd=0.003),
    )
