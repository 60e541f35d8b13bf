"""Experiments on a small square, as arguments of `rd.fem.pde`."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import skfem

import retrodict as rd

SENSORS = [(0.3, 0.4), (0.6, 0.7), (0.8, 0.2)]
WELLS = [(0.25, 0.25), (0.5, 0.75), (0.75, 0.5)]


@cache
def build_square(refinement_count=2):
    return rd.fem.mesh(
        skfem.MeshTri().refined(refinement_count),
        boundaries={
            "left": lambda x: np.isclose(x[0], 0),
            "right": lambda x: np.isclose(x[0], 1),
            "top": lambda x: np.isclose(x[1], 1),
        },
        zones={"clay": lambda x: x[0] < 0.5, "sand": lambda x: x[0] > 0.5},
    )


def conduction(grad_u, k):
    return -k * grad_u


def nonlinear_conduction(u, grad_u, k):
    return -k * (1 + u**2) * grad_u


def recharge(position, q):
    return q * jnp.cos(position[0])


def list_well_experiments():
    return [{"points": rd.fem.PointSource(well, 1.0)} for well in WELLS]


def build_model(refinement_count=2, **arguments):
    """Return conduction in two zones with a fixed left side, updated by `arguments`."""
    defaults = {
        "flux": conduction,
        "fields": {"k": ["clay", "sand"]},
        "fixed": {"left": 0},
        "sensors": SENSORS,
    }
    return rd.fem.pde(build_square(refinement_count), **defaults | arguments)


def build_problem(model, prior, truth, sd=0.01, **options):
    """Return the problem whose data are the outputs of `model` at `truth`, with noise."""
    outputs = model(**truth)
    data = outputs + sd * np.random.default_rng(0).standard_normal(outputs.shape)
    return rd.Problem(model, prior, data, rd.GaussianNoise(sd=sd), **options)
