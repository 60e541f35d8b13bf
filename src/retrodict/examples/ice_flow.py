"""Ice flow in three dimensions: full Stokes, and its first-order approximation.

Lengths are in metres, times in years and stresses in kPa. The two models take the same arguments
and parameters, and have the same outputs.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import skfem
from skfem.helpers import div

import retrodict as rd
from retrodict.examples.common import validate_cells
from retrodict.examples.ice import GLEN, SOFTNESS, WEIGHT, friction

MIN_STRAIN_RATE = 1e-5  # regularisation that keeps the viscosity finite
ISMIP_SLOPES = {"A": 0.5, "C": 0.1}  # of the surface, in degrees


def compute_deviatoric_stress(strain_rate: Any, softness: Any) -> Any:
    """Return Glen's stress for `strain_rate`, both with the components xx, yy, zz, xy, xz, yz."""
    invariant = sum(e**2 for e in strain_rate[:3]) / 2 + sum(e**2 for e in strain_rate[3:])
    power = (invariant + MIN_STRAIN_RATE**2) ** ((1 - GLEN) / (2 * GLEN))
    return softness ** (-1 / GLEN) * power * jnp.array(strain_rate)


def list_stokes_strains(g: Any, shear_factor: float = 1.0) -> tuple[Any, ...]:
    """Return the strains xx, yy, zz, xy, xz, yz of the gradient `g`. Shears are sums of two."""
    shears = g[0, 1] + g[1, 0], g[0, 2] + g[2, 0], g[1, 2] + g[2, 1]
    return g[0, 0], g[1, 1], g[2, 2], *(shear_factor * shear for shear in shears)


def list_first_order_strains(g: Any, shear_factor: float = 1.0) -> tuple[Any, ...]:
    """Return `list_stokes_strains` for a horizontal velocity, with zz from incompressibility."""
    shears = g[0, 1] + g[1, 0], g[0, 2], g[1, 2]
    return g[0, 0], g[1, 1], -g[0, 0] - g[1, 1], *(shear_factor * shear for shear in shears)


def compute_stokes_stress(grad_u: Any, softness: Any = SOFTNESS) -> Any:
    """Return the deviatoric stress of full Stokes flow."""
    return compute_deviatoric_stress(list_stokes_strains(grad_u, 0.5), softness)


def compute_first_order_stress(grad_u: Any, softness: Any = SOFTNESS) -> Any:
    """Return the deviatoric stress of the first-order approximation."""
    return compute_deviatoric_stress(list_first_order_strains(grad_u, 0.5), softness)


def build_stokes_model(
    mesh: Any,
    stakes: Any,
    *,
    friction_mesh: Any = None,
    fixed: Mapping[str, Any] | None = None,
    softness: float = SOFTNESS,
    solver: Any = None,
) -> "rd.ResidualModel":
    """Return full Stokes flow with Glen's law on the extruded `mesh`, with Taylor–Hood elements.

    The outputs are the x and y velocity of the surface at each row (x, y) of `stakes` in turn. The
    unknown `p` is the pressure in excess of the weight of the ice above, which also acts on every
    wall that is not fixed.

    friction_mesh: the plan at whose vertices the parameter `log_beta` lies. The basal stress is
        exp(log_beta) × the sliding velocity. Without it the ice is frozen to the bed.
    fixed: {wall: horizontal velocity}, each 0, a pair, or a row for each vertex of the mesh's plan.
    softness: the rate factor of Glen's law. A parameter of this name replaces it.
    """
    pressure = rd.fem.Integral(
        lambda p, grad_u: (-p, -grad_u[0, 0] - grad_u[1, 1] - grad_u[2, 2]),
        test=lambda v, q, _: (div(v), q),
    )
    stress = rd.fem.Integral(
        partial(compute_stokes_stress, softness=softness),
        test=lambda v, *_: list_stokes_strains(v.grad),
    )
    return rd.fem.extruded_model(
        mesh,
        unknowns={"u": rd.fem.Lagrange(2, components=3), "p": rd.fem.Lagrange(1)},
        terms=[stress, *_list_friction_terms(friction_mesh)],
        linear=[pressure, _build_driving_term()],
        fixed={"u": _list_fixed_values(fixed, friction_mesh, 3)},
        sliding="bed",
        sensors=_build_stake_sensor(stakes, 3),
        solver=solver,
    )


def build_first_order_model(
    mesh: Any,
    stakes: Any,
    *,
    friction_mesh: Any = None,
    fixed: Mapping[str, Any] | None = None,
    softness: float = SOFTNESS,
    solver: Any = None,
    order: int | tuple[int, int] = 2,
) -> "rd.ResidualModel":
    """Return the Blatter–Pattyn approximation of `build_stokes_model`, on elements of `order`.

    Its only unknown, `u`, is the horizontal velocity.
    """
    stress = rd.fem.Integral(
        partial(compute_first_order_stress, softness=softness),
        test=lambda v, _: list_first_order_strains(v.grad),
    )
    return rd.fem.extruded_model(
        mesh,
        unknowns={"u": rd.fem.Lagrange(order, components=2)},
        terms=[stress, *_list_friction_terms(friction_mesh)],
        linear=[_build_driving_term()],
        fixed={"u": _list_fixed_values(fixed, friction_mesh, 2)},
        sensors=_build_stake_sensor(stakes, 2),
        solver=solver,
    )


def _build_driving_term() -> "rd.fem.Integral":
    """Return the integral of the horizontal gradient of the ice's weight."""
    return rd.fem.Integral(
        lambda grad_surface: WEIGHT * grad_surface, test=lambda v, *_: np.asarray(v)[:2]
    )


def _list_friction_terms(friction_mesh: Any) -> list["rd.fem.Integral"]:
    """Return the integral of the basal stress, or none if `friction_mesh` is None."""
    if friction_mesh is None:
        return []
    fields = {"log_beta": friction_mesh}
    return [rd.fem.Integral(friction, test=lambda v, *_: np.asarray(v), basis="bed", fields=fields)]


def _list_fixed_values(fixed: Any, friction_mesh: Any, component_count: int) -> dict[str, Any]:
    """Return the components of the velocity on each wall in `fixed`, and on a frozen bed."""
    if not isinstance(fixed, Mapping | None):
        raise rd.InputError(f"fixed must be {{wall: velocity}}, not {fixed!r:.80}.")
    values: dict[str, Any] = {}
    for name, value in (fixed or {}).items():
        pairs = _validate_pairs([0, 0] if np.array_equal(value, 0) else value, f"fixed[{name!r}]")
        values[name] = [*pairs.T, None][:component_count]
    return values | ({"bed": 0} if friction_mesh is None else {})


def _build_stake_sensor(stakes: Any, component_count: int) -> "rd.fem.Points":
    """Return the sensor of the x and y velocity at each of `stakes` in turn."""
    points = np.atleast_2d(_validate_pairs(stakes, "stakes"))
    directions = np.tile(np.eye(2, component_count), (len(points), 1))
    return rd.fem.Points(points.repeat(2, axis=0), "u", direction=directions)


def _validate_pairs(value: Any, name: str) -> Any:
    """Return `value`, the argument `name`, as a finite array of shape (2,) or (count, 2)."""
    try:
        pairs = np.empty(0) if np.iscomplexobj(value) else np.array(value, dtype=float)
    except (TypeError, ValueError):
        pairs = np.empty(0)
    if pairs.ndim > 2 or pairs.shape[-1:] != (2,):
        raise rd.InputError(f"{name} must be a pair (x, y) or rows of pairs, not {value!r:.80}.")
    for row in np.flatnonzero(~np.isfinite(pairs).all(axis=-1))[:1]:
        raise rd.InputError(f"Row {row + 1} of {name} has a value that is NaN or infinite.")
    return pairs


def build_ismip_mesh(experiment: str, length: float, cells: int, layers: Any) -> Any:
    """Return the periodic mesh of ISMIP-HOM's `experiment` "A" or "C" (Pattyn et al. 2008).

    The plan is a square of side `length`, with `cells` along each side, and with the walls "west",
    "east", "south" and "north". `layers` is as in `rd.fem.extrude`.
    """
    if experiment not in ISMIP_SLOPES:
        raise rd.InputError(f"experiment must be 'A' or 'C', not {experiment!r:.80}.")
    axis = np.linspace(0, length, validate_cells(cells) + 1)
    walls = {"west": (0, 0), "east": (0, length), "south": (1, 0), "north": (1, length)}
    plan = rd.fem.mesh(
        skfem.MeshQuad.init_tensor(axis, axis),
        boundaries={
            name: lambda x, index=index, position=position: np.isclose(x[index], position)
            for name, (index, position) in walls.items()
        },
    )
    slope, amplitude = np.tan(np.radians(ISMIP_SLOPES[experiment])), 500 * (experiment == "A")
    return rd.fem.extrude(
        plan,
        bed=lambda x: -slope * x[0] - 1000 + amplitude * _compute_ismip_pattern(x, length),
        surface=lambda x: -slope * x[0],
        layers=layers,
        periodic=("x", "y"),
    )


def compute_ismip_log_beta(points: Any, length: float, min_beta: float = 1e-3) -> Any:
    """Return `log_beta` of experiment C at `points`, (2, count). Its zeros become `min_beta`."""
    return np.log(np.maximum(1 + _compute_ismip_pattern(points, length), min_beta))


def _compute_ismip_pattern(points: Any, length: float) -> Any:
    """Return sin ωx sin ωy at `points`, (2, count), for one period in `length`."""
    return np.sin(2 * np.pi * np.asarray(points) / length).prod(axis=0)
