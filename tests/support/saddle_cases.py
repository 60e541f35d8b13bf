"""Saddle-point models on `rd.fem.model`, each with one parameter `a` and a choice of solver."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import skfem
from skfem.helpers import div

import retrodict as rd

TAYLOR_HOOD = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()


def build_strip(columns, rows, length=1.0):
    return skfem.MeshTri.init_tensor(
        np.linspace(0, length, columns + 1), np.linspace(0, 1, rows + 1)
    )


def compute_unit_viscosity(position):
    return 1.0


def build_outputs(basis):
    """Return a matrix of three dense rows, so that every unknown enters each adjoint."""
    return sp.csr_array(np.random.default_rng(0).normal(size=(3, basis.N)))


def build_stokes_model(
    mesh,
    is_wall,
    viscosity=compute_unit_viscosity,
    *,
    is_sliding=None,
    compressibility=0.0,
    density=0.0,
    is_enclosed=False,
    element=TAYLOR_HOOD,
    **options,
):
    """Return flow under a swirling force, with the viscosity exp(a x / length) × `viscosity`."""
    basis, length = skfem.Basis(mesh, element, intorder=3), mesh.p[0].max()

    def compute_stress(grad_u, position, a):
        return jnp.exp(a * position[0] / length) * viscosity(position) * (grad_u + grad_u.T)

    def compute_inertia(u, grad_u):
        return density * grad_u @ u

    terms = [rd.fem.Integral(compute_stress, test=lambda v, q, _: v.grad)]
    if density:
        terms.append(rd.fem.Integral(compute_inertia, test=lambda v, q, _: np.asarray(v)))
    velocity, pressure = basis.split_indices()
    wall = np.intersect1d(basis.get_dofs(mesh.facets_satisfying(is_wall, True)).all(), velocity)
    fixed = [rd.fem.Fixed(np.r_[wall, pressure[: int(is_enclosed)]])]
    if is_sliding is not None:
        fixed.append(rd.fem.Sliding(mesh.facets_satisfying(is_sliding, True)))
    return rd.fem.model(
        basis,
        names=("u", "p"),
        linear=skfem.BilinearForm(
            lambda u, p, v, q, _: -p * div(v) - q * div(u) - compressibility * p * q
        ),
        source=skfem.LinearForm(lambda v, q, w: w.x[1] * v[0] + np.cos(6 * w.x[0] / length) * v[1]),
        terms=terms,
        fixed=fixed,
        outputs=build_outputs(basis),
        **options,
    )


def build_darcy_model(mesh, **options):
    """Return Darcy flow on Raviart–Thomas elements, with the resistance exp(a sin 9x sin 7y)."""
    basis = skfem.Basis(mesh, skfem.ElementTriRT0() * skfem.ElementTriP0(), intorder=2)

    def compute_drag(u, position, a):
        return jnp.exp(a * jnp.sin(9 * position[0]) * jnp.sin(7 * position[1])) * u

    return rd.fem.model(
        basis,
        names=("u", "p"),
        linear=skfem.BilinearForm(lambda u, p, v, q, _: -p * v.div + q * u.div),
        source=skfem.LinearForm(lambda v, q, w: q * np.cos(5 * w.x[0])),
        terms=[rd.fem.Integral(compute_drag, test=lambda v, q, _: np.asarray(v))],
        outputs=build_outputs(basis),
        **options,
    )


def copy_as_matrices(model, **options):
    """Return the residual form of `model` without its mesh or mass matrix."""
    form = model.form
    return rd.ResidualModel(
        terms=form.terms, linear=form.linear, source=form.source, outputs=form.outputs, **options
    )
