"""A coupled finite-element model with every kind of term and parameter."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import skfem
from skfem.helpers import dot

import retrodict as rd


def build_two_field_model():
    """Return a model and a parameter point.

    The model has two fields of different magnitude, a field parameter, a Robin term, and a
    parameter-dependent boundary value.
    """
    mesh = skfem.MeshTri().refined(3)
    basis = skfem.Basis(mesh, skfem.ElementTriP1() * skfem.ElementTriP1(), intorder=2)
    zones = skfem.Basis(mesh, skfem.ElementTriP1(), intorder=2)
    left = basis.get_dofs(lambda p: p[0] == 0)

    def compute_reactions(heat, salt, rate, source):
        return rate * heat * salt * 1e3 - 1e5 * source, rate * salt * heat * 1e-5

    def compute_cooling(heat, loss):
        return loss * heat

    model = rd.fem.model(
        basis,
        names=["heat", "salt"],
        linear=skfem.BilinearForm(lambda a, b, v, s, _: dot(a.grad, v.grad) + dot(b.grad, s.grad)),
        terms=[
            rd.fem.Integral(compute_reactions, fields={"source": zones}),
            rd.fem.Integral(
                compute_cooling, test=lambda v, s, _: v, basis=basis.boundary(lambda p: p[0] == 1)
            ),
        ],
        fixed=[
            rd.fem.Fixed(left.all("u^1"), 1e5),
            rd.fem.Fixed(left.all("u^2"), lambda inflow: 1e-3 * inflow),
        ],
        outputs=sp.eye_array(basis.N, format="csr")[[2, 3, 6, 7, 40, 41]],
        observe=lambda y, gain: gain * jnp.log(y),
    )
    return model, {
        "rate": 2.0,
        "source": np.linspace(0, 1, zones.N),
        "loss": 0.5,
        "inflow": 1.5,
        "gain": 2.0,
    }
