"""A time-dependent rod problem, which is also the full model of two stored reduced models."""

import numpy as np
import skfem
from problems import make_problem
from stored_physics import flux, heating, inlet, squared, storing

import retrodict as rd

SENSOR_POSITIONS, TIMES = [0.21, 0.5, 0.83], np.array([0.113, 0.5, 0.777, 1.0])


def build_line_basis(cells, element=skfem.ElementLineP1):
    return skfem.Basis(skfem.MeshLine(np.linspace(0, 1, cells + 1)), element())


def compute_linear_flux(grad_u, k):
    return k * grad_u


def compute_initial_state(position, k):
    return k * position[0]


def build_rod_problem(kind):
    basis = build_line_basis(40)
    terms = [
        rd.fem.Integral(
            compute_linear_flux if kind == "linear" else flux, test=lambda v, _: v.grad
        ),
        rd.fem.Integral(heating),
        *[rd.fem.Integral(storing)] * (kind == "storing"),
    ]
    model = rd.fem.model(
        basis,
        terms=terms,
        fixed=[rd.fem.Fixed([0], inlet)],
        initial="steady" if kind == "storing" else compute_initial_state,
        outputs=rd.fem.sensors(basis, SENSOR_POSITIONS),
        observe=squared if kind == "storing" else None,
        time=rd.Time(1.2, 20, first=0.02),
        times=TIMES,
    )
    prior = {"k": rd.Uniform(0.2, 0.6), "q": rd.LogNormal(2, 0.2)}
    return make_problem(model, prior, model(k=0.4, q=2.2), 0.02)
