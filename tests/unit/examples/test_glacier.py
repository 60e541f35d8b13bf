"""Full Stokes flow: its convergence, its sliding boundary, its geometry, and its reduction."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from paths import DATA_DIRECTORY, needs_reference_data
from skfem.helpers import div

import retrodict as rd
from retrodict.examples import ice
from retrodict.numerics.backend import use_double_precision

TILT = np.array([[np.cos(0.4), -np.sin(0.4)], [np.sin(0.4), np.cos(0.4)]])
SLIP = 3.0


def compute_velocity(position):
    """Return a divergence-free velocity, tangential at the bed, with nonzero strain rate."""

    def compute_stream_function(position):
        s, h = TILT.T @ position
        return SLIP * h + h**2 + 0.2 * h * jnp.sin(2 * s + h)

    gradient = jax.grad(compute_stream_function)(position)
    return jnp.array([gradient[1], -gradient[0]])


def compute_pressure(position):
    return 100 * jnp.cos(position[0] + 2 * position[1])


def compute_stress(position):
    xx, xz, zz = ice.glen(jax.jacfwd(compute_velocity)(position))
    return jnp.array([[xx, xz], [xz, zz]]) - compute_pressure(position) * jnp.eye(2)


def evaluate_at_points(function, points):
    with use_double_precision():
        values = np.asarray(jax.jit(jax.vmap(function, 1, -1))(np.reshape(points, (2, -1))))
        return np.reshape(values, (*values.shape[:-1], *np.shape(points)[1:]))


def compute_manufactured_errors(cells):
    """Return the L2 errors of the velocity, its gradient and the pressure.

    The domain is a tilted square that slides on its base, with the exact traction elsewhere.
    """
    square = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
    base = square.facets_satisfying(lambda p: p[1] == 0)
    mesh = skfem.MeshTri(TILT @ square.p, square.t)
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1())
    bed, boundary = basis.boundary(base), basis.boundary()

    def assemble_load(load_basis, force):
        values = force(np.asarray(load_basis.global_coordinates()))
        return skfem.LinearForm(lambda v, q, w: (values * v).sum(axis=0)).assemble(load_basis)

    def compute_body_force(position):
        return -jnp.einsum("ijj", jax.jacfwd(compute_stress)(position))

    source = assemble_load(basis, lambda x: evaluate_at_points(compute_body_force, x))
    source += assemble_load(
        boundary,
        lambda x: np.einsum(
            "ij...,j...->i...", evaluate_at_points(compute_stress, x), boundary.normals
        ),
    )
    source += assemble_load(bed, lambda x: np.exp(4.0) * evaluate_at_points(compute_velocity, x))
    # Any normal force on the bed must be without effect.
    source += assemble_load(bed, lambda _: 500 * bed.normals)
    side = basis.get_dofs(square.facets_satisfying(lambda p: p[0] == 0))
    fixed_components = [(dofs := side.all(name), i) for i, name in enumerate(["u^1^1", "u^2^1"])]
    model = rd.fem.model(
        basis,
        names=("u", "p"),
        linear=skfem.BilinearForm(lambda u, p, v, q, _: -p * div(v) - q * div(u)),
        source=source,
        terms=[
            rd.fem.Integral(ice.glen, test=ice.compute_strain),
            rd.fem.Integral(ice.friction, test=lambda v, q, _: np.asarray(v), basis=bed),
        ],
        fixed=[
            rd.fem.Sliding(base),
            *(
                rd.fem.Fixed(d, evaluate_at_points(compute_velocity, basis.doflocs[:, d])[i])
                for d, i in fixed_components
            ),
        ],
        outputs=np.eye(1, basis.N, dofs[0]),
    )
    u, p = basis.interpolate(model.state(log_beta=4.0))
    x = basis.global_coordinates()
    errors = [
        u - evaluate_at_points(compute_velocity, x),
        u.grad - evaluate_at_points(jax.jacfwd(compute_velocity), x),
        p - evaluate_at_points(compute_pressure, x),
    ]
    return [np.sqrt(np.sum(np.square(error) * basis.dx)) for error in errors]


@pytest.mark.slow
def test_stokes_converges_at_the_rates_of_taylor_hood():
    rates = np.log2(np.divide(compute_manufactured_errors(6), compute_manufactured_errors(12)))
    np.testing.assert_array_less([2.8, 1.85, 1.85], rates)


@pytest.mark.parametrize(
    ("mesh", "element"),
    [
        (skfem.MeshTri.init_circle(2), skfem.ElementTriP2()),
        (skfem.MeshTet.init_ball(1), skfem.ElementTetP2()),
    ],
)
def test_no_mass_crosses_a_curved_sliding_boundary(mesh, element):
    basis = skfem.Basis(mesh, skfem.ElementVector(element))
    upper = mesh.facets_satisfying(lambda p: p[1] > 0.1, boundaries_only=True)
    model = rd.fem.model(
        basis,
        terms=[rd.fem.Integral(lambda u, push: u - push)],
        fixed=[rd.fem.Sliding(upper)],
        outputs=skfem.LinearForm(lambda v, w: (v * w.n).sum(0)).assemble(basis.boundary(upper))[
            None
        ],
    )
    assert abs(model(push=1.0)[0]) < 1e-12 < 0.5 < np.abs(model.state(push=1.0)).max()


def test_sliding_needs_a_vector_field_and_boundary_facets():
    mesh = skfem.MeshTri().refined(1)
    inside = np.setdiff1d(np.arange(mesh.nfacets), mesh.boundary_facets())
    for element, facets, cause in [
        (skfem.ElementTriP1(), mesh.boundary_facets(), "vector field"),
        (skfem.ElementVector(skfem.ElementTriP1()), inside, "on the mesh's boundary"),
        (skfem.ElementVector(skfem.ElementTriP1()), "bed", "not facets"),
    ]:
        basis = skfem.Basis(mesh, element)
        with pytest.raises(rd.InputError, match=cause):
            rd.fem.model(
                basis,
                terms=[rd.fem.Integral(lambda u: u)],
                fixed=[rd.fem.Sliding(facets)],
                outputs=np.eye(1, basis.N),
            )


@needs_reference_data
def test_arolla_without_sliding_flows_as_the_published_models_do():
    data_directory = DATA_DIRECTORY / "arolla"
    problem = rd.examples.glacier(geometry=np.loadtxt(data_directory / "arolla100.dat"))
    peaks = [
        np.nanmax(np.loadtxt(path)[:, 1]) for path in data_directory.glob("full_stokes/*e000.txt")
    ]
    assert min(peaks) < problem.model(log_beta=np.full(139, 20.0)).max() < max(peaks)


GEOMETRY = np.array([[0, 100, 100], [400, 20, 90], [800, 0, 60], [1200, 20, 20.0]])


def test_a_geometry_may_run_either_way():
    forwards, backwards = (
        rd.examples.glacier(geometry=rows, cells=(9, 2)).data for rows in (GEOMETRY, GEOMETRY[::-1])
    )
    np.testing.assert_array_equal(forwards, backwards)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([800, 70, 60], r"bed lies above the surface at x = 800 m \(row 3\)"),
        ([800, 60, 60], "no thickness between its ends at x = 800"),
        ([400, 0, 60], "repeats a distance at x = 400"),
        ([800, np.nan, 60], "Row 3 .* NaN"),
    ],
)
def test_a_bad_geometry_is_refused_with_its_position(row, message):
    with pytest.raises(rd.InputError, match=message):
        rd.examples.glacier(geometry=np.vstack([GEOMETRY[:2], row, GEOMETRY[3]]))


@pytest.mark.study
def test_reduced_stokes_is_solvable_across_the_prior(tmp_path):
    problem = rd.examples.glacier(cells=(24, 2))
    joint = rd.Joint(reference="prior", rank=15, modes=30, points=200)
    rd.reduce(problem, joint=joint, seed=0).save(tmp_path / "ice.npz")
    model = rd.load(tmp_path / "ice.npz")
    assert model.points <= 200 < 24 * 2 * 2 * 6

    prior = problem.prior["log_beta"]
    draws = prior.sample(200, seed=1)
    assert np.isfinite(model.many(log_beta=2 * draws - prior.mean)).all()
    exact = np.array([problem.model(log_beta=draw) for draw in draws[:10]])
    unexplained = np.var(model.many(log_beta=draws[:10]) - exact) / exact.var(axis=0).mean()
    assert unexplained < 0.05
    assert rd.check_derivatives(replace(problem, model=model))
