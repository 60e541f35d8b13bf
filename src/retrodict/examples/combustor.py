"""The 2-D jet diffusion flame of Galbally, Fidkowski, Willcox and Ghattas (2010)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import skfem
from skfem.helpers import dot

import retrodict as rd
from retrodict.examples.common import validate_cells

LENGTH, HEIGHT, INLET = 18e-3, 9e-3, 3e-3  # m
SPEED, DIFFUSIVITY = 0.2, 5e-6  # m/s, m²/s
FUEL, POLE = 0.2, 0.24  # c and d of the reaction term
DURATION = 0.1  # s
TRUTH = {"lnA": 6.7386, "E": 0.0727}


def arrhenius(u: Any, lnA: Any, E: Any) -> Any:
    """The rate at which fuel of concentration u burns."""
    return u * (FUEL - u) * jnp.exp(lnA - E / (POLE - u))


def combustor_2d(seed: int = 0, cells: tuple[int, int] = (96, 36)) -> "rd.Problem":
    """Infer the Arrhenius parameters `lnA` and `E` from the mean fuel concentration on 17 lines.

    The data are the outputs at the true values, with noise of 1.5% of their mean from `seed`.
    """
    return _build_problem(seed, cells, None)


def combustor_unsteady(
    seed: int = 0, cells: tuple[int, int] = (96, 36), steps: int = 100
) -> "rd.Problem":
    """Infer `lnA` and `E` from the lines of `combustor_2d`, measured ten times.

    The measurements span the 0.1 s after the fuel is switched on.
    """
    return _build_problem(seed, cells, rd.Time(DURATION, steps))


def _build_problem(seed: int, cells: tuple[int, int], time: "rd.Time | None") -> "rd.Problem":
    """Return the 2-D problem, which is steady if `time` is None."""
    cells = validate_cells(cells, (2,), minimum=3)
    x, z = np.linspace(0, LENGTH, cells[0] + 1), np.linspace(0, HEIGHT, cells[1] + 1)
    basis = skfem.Basis(skfem.MeshTri.init_tensor(x, z), skfem.ElementTriP1(), intorder=3)

    peclet = SPEED * x[1] / (2 * DIFFUSIVITY)
    tau = x[1] / (2 * SPEED) * (1 / np.tanh(peclet) - 1 / peclet)

    def apply_supg(v: Any, _: Any) -> Any:  # the SUPG test function
        return v + tau * SPEED * v.grad[0]

    @skfem.BilinearForm
    def transport_form(u: Any, v: Any, w: Any) -> Any:
        return SPEED * u.grad[0] * apply_supg(v, w) + DIFFUSIVITY * dot(u.grad, v.grad)

    inflow = basis.get_dofs(lambda p: p[0] == 0).all()
    is_fuel = np.abs(basis.doflocs[1, inflow] - HEIGHT / 2) < INLET / 2 + 1e-9

    heights = (np.arange(4 * cells[1]) + 0.5) * HEIGHT / (4 * cells[1])
    lines = [np.array([np.full_like(heights, mm * 1e-3), heights]) for mm in range(1, 18)]
    averages = sp.vstack([sp.csr_array(basis.probes(line).mean(axis=0)) for line in lines])

    time_options: dict[str, Any] = {}
    if time is not None:
        capacity = skfem.BilinearForm(lambda u, v, w: u * apply_supg(v, w))
        time_options = {
            "time": time,
            "times": np.linspace(0, DURATION, 11)[1:],
            "capacity": capacity,
        }
    model = rd.fem.model(
        basis,
        linear=transport_form,
        terms=[rd.fem.Integral(arrhenius, test=apply_supg, bounds={"u": (None, POLE)})],
        fixed=[rd.fem.Fixed(inflow, FUEL * is_fuel)],
        outputs=averages,
        **time_options,
    )
    return build_synthetic_problem(model, TRUTH, seed)


def build_synthetic_problem(model: Any, truth: dict[str, float], seed: int) -> "rd.Problem":
    """Return the paper's inverse problem for `model`, with noisy data simulated at `truth`."""
    exact = model(**truth)
    sd = 0.015 * exact.mean()
    return rd.Problem(
        model=model,
        prior={"lnA": rd.Uniform(5.0, 7.25), "E": rd.Uniform(0.05, 0.15)},
        data=exact + sd * np.random.default_rng(seed).standard_normal(exact.shape),
        noise=rd.GaussianNoise(sd=sd),
    )
