"""Invalid input that involves a field is refused, with a message that names it."""

import re

import numpy as np
import pytest
import skfem
from field_cases import COARSE_AXIS, LINE, PRIORS, TRIANGLES, build_field_model
from problems import make_problem

import retrodict as rd


def build_large_problem(model):
    return make_problem(model, {"f": rd.Brownian(np.arange(1, 1202))}, [1], 1)


def build_last_value_model(adjoint_index=1200, slope=1.0):
    return rd.BlackBox(
        lambda f: f[-1], adjoint=lambda w, f: slope * w * (np.arange(1201) == adjoint_index)
    )


VECTOR = skfem.Basis(TRIANGLES, skfem.ElementVector(skfem.ElementTriP1()))


MODEL_WITHOUT_DERIVATIVES = rd.BlackBox(lambda f: f[-1])


INVALID_CALLS = {
    "not positive definite": lambda: rd.KernelField(LINE, sd=1, length=1, kernel=lambda r: r < 1),
    "not symmetric": lambda: rd.KernelField(
        COARSE_AXIS, sd=1, length=1, kernel=lambda r: np.tril(r == r)
    ),
    "1 at distance 0": lambda: rd.KernelField(COARSE_AXIS, sd=1, length=1, kernel=lambda r: r),
    "Did you mean 'gaussian'": lambda: rd.KernelField(COARSE_AXIS, sd=1, length=1, kernel="Gauss"),
    "limited to 1,000,000": lambda: rd.KernelField(np.zeros((10**6 + 1, 1)), sd=1, length=1),
    "mean has shape (6,), but the field has shape (7,)": lambda: rd.Matern(
        COARSE_AXIS, sd=1, length=1, mean=COARSE_AXIS[1:]
    ),
    "length is -1": lambda: rd.Matern(COARSE_AXIS, sd=1, length=-1),
    "one for each of the 2 axes": lambda: rd.Matern(TRIANGLES, sd=1, length=(1, 1, 1)),
    "nu can be 1, 2, 3, not 1.5": lambda: rd.Matern(TRIANGLES, sd=1, length=1, nu=1.5),
    "use rd.KernelField": lambda: rd.Matern(TRIANGLES.p.T, sd=1, length=1),
    "one row for each point": lambda: rd.KernelField(TRIANGLES.p, sd=1, length=1),
    "only rise or only fall": lambda: rd.Matern([0, 1, 1, 2], sd=1, length=1),
    "leave that time out": lambda: rd.Brownian(COARSE_AXIS),
    "has shape (7,), but the term '<lambda>' needs 49 values": lambda: make_problem(
        build_field_model(TRIANGLES), {"k": rd.Matern(COARSE_AXIS, sd=1, length=1)}, [1], 1
    ),
    "needs 49 values": lambda: build_field_model(TRIANGLES)(k=np.ones(48)),
    "the model reads it at": lambda: make_problem(
        build_field_model(TRIANGLES),
        {"k": rd.KernelField(TRIANGLES.p[::-1].T, sd=1, length=1)},
        [1],
        1,
    ),
    "must be scalar": lambda: build_field_model(VECTOR),
    "needs a scalar basis": lambda: rd.fem.sensors(VECTOR, [0.5, 0.5]),
    "mesh of wedges": lambda: rd.Matern(skfem.MeshTri() * skfem.MeshLine(), sd=1, length=1),
    "cells must be 2 whole numbers": lambda: rd.examples.elliptic(cells=10),
    "steps must be a whole number from 100": lambda: rd.examples.conditioned_diffusion(steps=20),
    "start has k[3]=0": lambda: rd.invert(
        make_problem(rd.BlackBox(lambda k: k[0]), {"k": PRIORS["line"](sd=1, log=True)}, [1], 1),
        start={"k": 1.0 * (np.arange(7) != 3)},
    ),
    "another mesh": lambda: build_field_model(TRIANGLES.refined()),
    "each of the 72 cells": lambda: build_field_model([0, 1]),
    "sensors[1] (row 2), at (0.5, 1.01), is outside the mesh": lambda: rd.examples.poisson(
        cells=4, sensors=[[0.5, 0.5], [0.5, 1.01]]
    ),
    "at (0.6, 0.6), is outside": lambda: rd.fem.sensors(
        skfem.Basis(skfem.MeshTri.init_lshaped(), skfem.ElementTriP1()), [[0.6, 0.6]]
    ),
    "one row for each sensor": lambda: rd.examples.poisson(cells=4, sensors=np.ones((2, 5)) / 2),
    "for method='smc' the limit is 1,000": lambda: rd.invert(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES), method="smc"
    ),
    "joint=False the limit is 1,000": lambda: rd.reduce(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES), joint=False
    ),
    "method='dili' needs derivatives": lambda: rd.invert(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES), method="dili"
    ),
    "method='mala' needs derivatives": lambda: rd.invert(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES), method="mala"
    ),
    "subspace needs derivatives": lambda: rd.invert(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES), method="subspace"
    ),
    "rd.laplace needs derivatives": lambda: rd.laplace(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES)
    ),
    "rd.check_derivatives needs derivatives": lambda: rd.check_derivatives(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES)
    ),
    "adjoint is wrong for 'f'": lambda: rd.invert(
        build_large_problem(build_last_value_model(adjoint_index=0)), max_solves=50
    ),
    "differences by 0.": lambda: rd.invert(
        build_large_problem(build_last_value_model(slope=1.005))
    ),
    "outputs are identical": lambda: rd.invert(
        build_large_problem(rd.Differentiable(lambda f: 0 * f[0]))
    ),
    "failed at all": lambda: rd.invert(build_large_problem(rd.BlackBox(lambda f: 1 / 0))),
    "Did you mean 'active'": lambda: rd.parameter_subspace(
        build_large_problem(MODEL_WITHOUT_DERIVATIVES), kind="Active"
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_mistake_is_named(message):
    with pytest.raises(rd.InputError, match=re.escape(message)):
        INVALID_CALLS[message]()
