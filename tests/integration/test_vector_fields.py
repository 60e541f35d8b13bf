"""Vector unknowns of `rd.fem.pde`, on linear elasticity."""

import jax
import jax.numpy as jnp
import meshio
import numpy as np
import pytest
import skfem
from box_meshes import build_box, compute_rate
from monte_carlo import assert_marginals
from problems import make_problem
from quadrature import integrate_marginals

import retrodict as rd
from retrodict.fem import Average, Outflow, Points

ROLLERS = {"x0": (0, None), "y0": (None, 0)}


def compute_flux(grad_u, lam, mu):
    return -(lam * jnp.trace(grad_u) * jnp.eye(len(grad_u)) + mu * (grad_u + grad_u.T))


def build_solid(mesh=None, **changes):
    parts = {
        "unknowns": {"u": "vector"},
        "flux": compute_flux,
        "fixed": ROLLERS,
        "inflow": {"x1": (1, 0)},
        "sensors": [(1, 1)],
    }
    return rd.fem.pde(mesh or build_box(2, 2), **parts | changes)


def compute_tension_strains(lam, mu):
    """Return the plane strains along and across a unit tension."""
    return (lam + 2 * mu) / (4 * mu * (lam + mu)), -lam / (4 * mu * (lam + mu))


def compute_displacement(position):
    return jnp.sin(jnp.roll(position, 1) + 2 * position) * jnp.exp(position[0])


def compute_exact_flux(position):
    return compute_flux(jax.jacfwd(compute_displacement)(position), 2.0, 1.0)


@pytest.mark.slow_cases("2-2-4", "3-1-4", "3-2-2")
@pytest.mark.parametrize(
    ("dimension", "order", "count"), [(2, 1, 8), (2, 2, 4), (3, 1, 4), (3, 2, 2)]
)
def test_a_manufactured_solution_converges_at_the_elements_rate(dimension, order, count):
    points, errors = np.random.default_rng(0).random((200, dimension)), []
    for mesh in (build_box(*[n] * dimension) for n in (count, 2 * count)):
        model = build_solid(
            mesh,
            order=order,
            source=lambda position: jnp.einsum("ijj", jax.jacfwd(compute_exact_flux)(position)),
            fixed={tuple(set(mesh.boundaries) - {"x1"}): compute_displacement},
            inflow={"x1": lambda position, normal: -compute_exact_flux(position) @ normal},
            sensors=points,
        )
        errors.append(model(lam=2.0, mu=1.0) - jax.vmap(compute_displacement)(points).ravel())
    assert compute_rate(*errors) == pytest.approx(order + 1, abs=0.25)


def test_sensors_read_components_directions_and_forces():
    strains = np.array(compute_tension_strains(2, 1))
    points = np.array([[0.3, 0.6], [1, 0.5]])
    exact = points * strains
    cases = [
        (Points(points), exact.ravel()),
        (Points(points, component=1), exact[:, 1]),
        (Points(points, direction=(3, 4)), exact @ [0.6, 0.8]),
        (Points(points, direction=[(2, 0), (0, -1)]), [exact[0, 0], -exact[1, 1]]),
        (Average(), strains / 2),
        (Average("x1", component=0), strains[:1]),
        (Average(("x1", "y1"), direction="normal"), [strains.mean()]),
        (Outflow("x0"), [1, 0]),
        (Outflow("x1", direction=(-1, 0)), [1]),
    ]
    sensors, expected = zip(*cases, strict=True)
    model = build_solid(build_box(3, 2, mesh_type=skfem.MeshQuad), sensors=sensors)
    np.testing.assert_allclose(model(lam=2.0, mu=1.0), np.hstack(expected), atol=1e-12)
    assert list(model.geometry.vertex_dofs) == ["u[0]", "u[1]"]


def test_supports_carry_the_body_forces_and_point_forces():
    model = build_solid(
        source=(0, lambda mu: -3 * mu),
        fixed={"x0": 0},
        inflow=None,
        points=[
            rd.fem.PointSource([(1, 1), (0.5, 0.5)], (1, 2)),
            rd.fem.PointSource((1, 0), lambda lam: jnp.array([lam, 0])),
        ],
        sensors=[Outflow("x0")],
    )
    np.testing.assert_allclose(model(lam=5.0, mu=1.0), [2 + 5, 4 - 3])


@pytest.mark.slow
def test_a_pressurised_cylinder_matches_the_solution_of_lame():
    box = build_box(16, 32)
    radii, angles = 1 + box.p[0], np.pi / 2 * box.p[1]
    mesh = rd.fem.mesh(
        (radii * [np.cos(angles), np.sin(angles)]).T,
        box.t.T,
        boundaries={name: box.facets[:, rows].T for name, rows in box.boundaries.items()},
    )
    model = build_solid(
        mesh,
        order=2,
        fixed={"y0": (None, 0), "y1": (0, None)},
        inflow={"x0": lambda normal: -normal},
        sensors=[Average("x1", direction="normal")],
    )
    # u = a r + b / r, where the radial stress 2 (λ + μ) a − 2 μ b / r² is −1 and 0 on the walls.
    a, b = np.linalg.solve([[6, -2], [6, -2 / 4]], [-1, 0])
    np.testing.assert_allclose(model(lam=2.0, mu=1.0), 2 * a + b / 2, rtol=2e-3)


@pytest.mark.slow
def test_a_heated_solid_expands_freely():
    def compute_thermal_flux(grad_u, temperature, alpha):
        return compute_flux(grad_u - alpha * temperature * jnp.eye(3), 2.0, 1.0)

    model = rd.fem.pde(
        build_box(2, 2, 2, mesh_type=skfem.MeshHex),
        unknowns={"temperature": "scalar", "u": "vector"},
        flux={"u": compute_thermal_flux, "temperature": lambda grad_temperature: -grad_temperature},
        fixed={
            "u": {"x0": (0, None, None), "y0": (None, 0, None), "z0": (None, None, 0)},
            "temperature": {"x0": 50},
        },
        sensors=[Points([(1, 0.5, 0.2)], "u"), Average(unknown="temperature")],
    )
    np.testing.assert_allclose(model(alpha=0.01), [0.5, 0.25, 0.1, 50])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unknowns": {"u": "tensor"}}, "kind of the unknown 'u', 'tensor'"),
        ({"source": -9.8}, "source is -9.8, but the vector 'u' needs 2 components"),
        ({"fixed": {"x0": (0, 0, 0)}}, "needs 2 components"),
        ({"fixed": {"x0": (0, None)}}, r"Nothing fixes the level of 'u\[1\]'"),
        ({"fixed": {"y0": (0, None), "x0": (None, 0)}}, "free to rotate"),
        ({"inflow": {"x0": (1, 0)}}, "both fixed and given an inflow"),
        ({"flux": lambda grad_u, mu: mu * grad_u}, "a solid's is -stress"),
        ({"sensors": Points([(1, 1)], component=2)}, "component must be from 0 to 1, not 2"),
        ({"sensors": Points([(1, 1)], direction=(0, 0))}, "nonzero vector"),
        ({"sensors": Points([(1, 1)], component=0, direction=(1, 0))}, "not both"),
        ({"sensors": Average(direction="normal")}, "over the mesh's boundary"),
        ({"points": rd.fem.PointSource((1, 1), 1.0)}, r"needs \(2,\) or \(1, 2\)"),
        ({"source": (1j, 0)}, "complex"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(rd.InputError, match=message):
        build_solid(**changes)


@pytest.mark.slow
@pytest.mark.parametrize("reduced", [False, True])
def test_elastic_moduli_match_quadrature(reduced):
    prior = {"lam": rd.LogNormal(2, 0.4), "mu": rd.LogNormal(1, 0.4)}
    problem = make_problem(build_solid(build_box(6, 6)), prior, [0.34, -0.15], 0.02)
    result = rd.invert(problem, seed=0, reduced=reduced)
    ranges = {"lam": (0.2, 10), "mu": (0.6, 1.6)}
    marginals = integrate_marginals(
        lambda lam, mu: np.hstack(compute_tension_strains(lam, mu)), problem, ranges, 400
    )
    assert result.trusted
    assert_marginals(result, marginals)


@pytest.mark.slow
def test_a_field_of_moduli_is_recovered_with_the_components_of_the_state(tmp_path):
    mesh = build_box(7, 7)
    model = build_solid(
        mesh,
        flux=lambda grad_u, mu: compute_flux(grad_u, 1.5 * mu, mu),
        fields={"mu": "vertices"},
        sensors=np.random.default_rng(0).random((15, 2)),
    )
    true_log = 0.4 * np.sin(3 * mesh.p[0]) * mesh.p[1]
    data = model(mu=np.exp(true_log)) + 0.004 * np.random.default_rng(1).standard_normal(30)
    prior = {"mu": rd.Matern(mesh, sd=0.3, length=0.6, log=True)}
    result = rd.invert(make_problem(model, prior, data, 0.004), seed=0, out=tmp_path)
    draws = np.log(result.posterior["mu"].values)
    mean, sd = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
    assert result.trusted
    assert sd.mean() < 0.6 * 0.3
    assert np.abs((mean - true_log) / sd).max() < 3
    result.write_vtk(tmp_path / "vtk")
    state = meshio.read(tmp_path / "vtk" / "state.vtu").point_data
    exact = model.state(mu=np.exp(true_log))
    components = [exact[rows] for rows in model.geometry.vertex_dofs.values()]
    np.testing.assert_allclose(state["u_vector_mean"][:, :2].T, components, atol=0.03)
    np.testing.assert_array_equal(state["u_vector_mean"][:, 1], state["u_1__mean"])


@pytest.mark.slow
def test_multigrid_solves_a_bending_solid_with_its_rigid_motions(monkeypatch):
    parts = {"fixed": {"x0": 0}, "inflow": {"x1": (0, 0, 1)}, "sensors": [(1, 1, 1), Outflow("x0")]}
    expected = build_solid(build_box(10, 8, 8), **parts)(lam=2.0, mu=1.0)
    monkeypatch.setattr("retrodict.numerics.multigrid.MIN_UNKNOWNS", 0)
    monkeypatch.setattr("retrodict.numerics.multigrid.should_use_multigrid", lambda _: True)
    monkeypatch.setattr(
        "retrodict.models.pde.equations.Equations._solve_state", None
    )  # no fallback
    model = build_solid(build_box(10, 8, 8), **parts)
    np.testing.assert_allclose(model(lam=2.0, mu=1.0), expected, atol=1e-7)
