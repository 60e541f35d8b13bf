"""A linear finite-element problem with an unknown field, and its exact posterior."""

from functools import cache

import numpy as np
import skfem
from problems import make_problem
from skfem.models import laplace

import retrodict as rd

T = np.linspace(0, 1, 150)


def compute_source(f):
    return -f


@cache
def build_heated_rod():
    """Return the problem −u'' = f, where f has a nonzero prior mean, and its forward matrix."""
    mesh = skfem.MeshLine(T)
    basis = skfem.Basis(mesh, skfem.ElementLineP1())
    model = rd.fem.model(
        basis,
        linear=laplace,
        terms=[rd.fem.Integral(compute_source, fields={"f": mesh})],
        fixed=[rd.fem.Fixed([0, len(T) - 1])],
        outputs=rd.fem.sensors(basis, np.linspace(0.1, 0.9, 9)),
    )
    matrix = model.sensitivities(f=0 * T)["f"]
    prior = {"f": rd.KernelField(T, sd=2, length=0.5, mean=3 + T)}
    return make_problem(model, prior, matrix @ (5 + 3 * np.sin(7 * T)), 0.005), matrix


def compute_exact_posterior(problem, matrix):
    prior = problem.prior["f"]
    covariance = prior.sd**2 * np.exp(-2 * np.abs(T - T[:, None]) / prior.length)
    data = matrix @ covariance @ matrix.T + problem.noise.sd**2 * np.eye(len(matrix))
    gain = np.linalg.solve(data, matrix @ covariance).T
    mean = prior.mean + gain @ (problem.data - matrix @ prior.mean)
    return mean, covariance - gain @ matrix @ covariance
