"""Small domains, a field prior of each kind, and a model that reads a field."""

import numpy as np
import skfem

import retrodict as rd

LINE, AXIS = np.linspace(0, 10, 201), np.linspace(0, 4, 41)


COARSE_AXIS = np.linspace(0, 1, 7)


TRIANGLES = skfem.MeshTri.init_tensor(COARSE_AXIS, COARSE_AXIS)


PRIORS = {
    "line": lambda **k: rd.Matern(COARSE_AXIS, length=0.5, **k),
    "rough line": lambda **k: rd.Matern(COARSE_AXIS[::-1], length=0.5, nu=0.5, **k),
    "mesh": lambda **k: rd.Matern(TRIANGLES, length=(0.8, 0.3), angle=20, **k),
    "smooth grid": lambda **k: rd.Matern((COARSE_AXIS, COARSE_AXIS[:4]), length=0.6, nu=2, **k),
    "box": lambda **k: rd.Matern(
        (COARSE_AXIS[:4], COARSE_AXIS[:3], COARSE_AXIS), length=50, nu=2.5, **k
    ),
    "quadratic": lambda **k: rd.Matern(skfem.Basis(TRIANGLES, skfem.ElementTriP2()), length=1, **k),
    "cells": lambda **k: rd.KernelField(
        skfem.Basis(TRIANGLES, skfem.ElementTriP0()), length=1, **k
    ),
    "points": lambda **k: rd.KernelField(TRIANGLES.p.T, length=0.2, kernel="gaussian", **k),
    "path": lambda **k: rd.Brownian(COARSE_AXIS[1:] ** 2, **k),
}


def build_field_model(domain):
    basis = skfem.Basis(TRIANGLES, skfem.ElementTriP1())
    term = rd.fem.Integral(lambda u, k: k * u, fields={"k": domain})
    return rd.fem.model(basis, terms=[term], outputs=rd.fem.sensors(basis, [0.5, 0.5]))
