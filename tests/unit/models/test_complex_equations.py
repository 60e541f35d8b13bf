"""Models of equations refuse complex values by name."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from skfem.models import laplace

import retrodict as rd

NODES = np.linspace(0, 1, 4)
TIMING = {"time": rd.Time(1, 4), "times": [1]}


def build_pde(**changes):
    mesh = rd.fem.mesh(
        NODES, boundaries={"left": lambda x: x[0] == 0, "right": lambda x: x[0] == 1}
    )
    parts = {"flux": lambda grad_u, k: -k * grad_u, "fixed": {"left": 1}, "sensors": [[0.5]]}
    return rd.fem.pde(mesh, **parts | changes)


def build_weak_form(**changes):
    basis = skfem.Basis(skfem.MeshLine(NODES), skfem.ElementLineP1())
    parts = {
        "linear": laplace,
        "terms": [rd.fem.Integral(lambda u, k: k * u)],
        "outputs": np.eye(4),
    }
    return rd.fem.model(basis, **parts | changes)


def build_matrices(**changes):
    parts = {"stiffness": ("k", np.eye(2)), "load": np.ones(2), "outputs": np.eye(2)}
    return rd.from_matrices(**parts | changes)


CASES = {
    "flux": lambda: build_pde(flux=lambda grad_u, k: -k * (1 + 1j) * grad_u),
    "source function": lambda: build_pde(source=lambda u: 1j * u),
    "source number": lambda: build_pde(source=1j),
    "boundary function": lambda: build_pde(fixed={"left": lambda position: 1j + position[0]}),
    "boundary number": lambda: build_pde(fixed={"left": 1j}),
    "inflow": lambda: build_pde(inflow={"right": lambda t: jnp.exp(1j * t)}, **TIMING),
    "storage": lambda: build_pde(storage=1j, **TIMING),
    "constant": lambda: build_pde(source=lambda c: c, constants={"c": 1j * NODES + 1j}),
    "initial number": lambda: build_pde(initial=1j, **TIMING),
    "initial function": lambda: build_pde(initial=lambda position: 1j * position[0], **TIMING),
    "sensor": lambda: build_pde(sensors=[[0.5 + 1j]]),
    "point source": lambda: build_pde(points=rd.fem.PointSource([0.5], 1j)),
    "bound": lambda: build_pde(source=lambda u: -u, bounds={"u": (1j, None)}),
    "observe": lambda: build_pde(observe=lambda y: 1j * y),
    "mesh": lambda: rd.fem.mesh(NODES + 1j),
    "bilinear form": lambda: build_weak_form(linear=skfem.BilinearForm(lambda u, v, _: 1j * u * v)),
    "linear form": lambda: build_weak_form(source=skfem.LinearForm(lambda v, _: 1j * v)),
    "test function": lambda: build_weak_form(
        terms=[rd.fem.Integral(lambda u, k: k * u, test=lambda v, _: 1j * v)]
    ),
    "factor number": lambda: build_matrices(load=(1j, np.ones(2))),
    "factor function": lambda: build_matrices(load=(lambda t: 1j * t, np.ones(2)), **TIMING),
    "matrix": lambda: build_matrices(stiffness=("k", 1j * sp.eye_array(2))),
    "load": lambda: build_matrices(load=np.full(2, 1j)),
    "solver": lambda: build_matrices(solver=lambda matrix: lambda rhs: 1j * rhs),
    "steps": lambda: rd.Time(1, 4j),
    "breaks": lambda: rd.Time(1, breaks=[0.5j]),
    "times": lambda: build_matrices(time=rd.Time(1), times=[0.5 + 1j]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_complex_value_is_refused(name):
    with pytest.raises(rd.InputError, match="complex"):
        CASES[name]()(k=1.0)


def test_complex_arithmetic_with_a_real_result_is_accepted():
    model = build_matrices(load=(lambda k: jnp.abs(k * (3 + 4j)), np.ones(2)))
    np.testing.assert_allclose(model(k=2.0), 5)
