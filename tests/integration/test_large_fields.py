"""Fields on large models: iterative solves against direct ones, and snapshots on disk."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from heated_rod import build_heated_rod, compute_exact_posterior
from monte_carlo import assert_gaussian
from problems import make_darcy_problem

import retrodict as rd
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.examples.groundwater import darcy
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.surrogates.joint import bases
from retrodict.inference.surrogates.joint.builder import build_prior_sampler
from retrodict.numerics import krylov
from retrodict.storage import column_blocks, row_blocks, store


def build_cube_problem(cell_count, solver):
    """Return Darcy flow through the unit cube, with 20 pressures and a smooth log-permeability."""
    axis = np.linspace(0, 1, cell_count + 1)
    mesh = skfem.MeshHex.init_tensor(axis, axis, axis)
    basis = skfem.Basis(mesh, skfem.ElementHex1(), intorder=2)
    points = np.random.default_rng(0).uniform(0.1, 0.9, (20, 3))
    model = rd.fem.model(
        basis,
        terms=[rd.fem.Integral(darcy, test=lambda v, _: v.grad, fields={"log_k": mesh})],
        fixed=[
            rd.fem.Fixed(basis.get_dofs(lambda x, end=end: x[0] == end).all(), end)
            for end in (0.0, 1.0)
        ],
        outputs=rd.fem.sensors(basis, points),
        solver=solver,
    )
    prior = {"log_k": rd.Matern(mesh, sd=0.5, length=0.8, nu=1.5)}
    return rd.Problem(model, prior, points[:, 0] ** 1.2, rd.GaussianNoise(sd=0.01))


def compute_nonlinear_flux(grad_u, u, m):
    return jnp.exp(m) * (1 + u**2) * grad_u


def move_snapshots_to_disk(monkeypatch, block_elements):
    monkeypatch.setattr(bases, "MAX_IN_MEMORY_STATE_SIZE", 0)
    for module in (column_blocks, row_blocks):
        monkeypatch.setattr(module, "MAX_BLOCK_ELEMENTS", block_elements)


def sample_parameters(problem, count):
    z = 0.3 * np.random.default_rng(1).standard_normal((count, problem.joint.dim))
    return problem.joint.layout.unpack_rows(problem.joint.transform_latent(z))


def test_one_preconditioner_serves_every_product_at_a_point(monkeypatch):
    calls, build_multigrid = [], krylov.build_multigrid
    monkeypatch.setattr(
        krylov, "build_multigrid", lambda *a: calls.append(1) or build_multigrid(*a)
    )
    rows, products = np.random.default_rng(0).standard_normal((4, 7**3)), []
    for solver in ("direct", rd.Krylov()):
        with open_context(build_cube_problem(6, solver), Settings(seed=0)) as context:
            point = PointLinearisation.from_point(context.full, rows[0])
            products.append((point.gradient, point.apply_hessian(rows[1:])))
    assert len(calls) == 1
    assert point.model_linearisation.inexact is not None
    for expected, actual, tolerance in zip(*products, (1e-7, 1e-3), strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_blocks_of_products_equal_single_products_through_an_observation():
    problem = make_darcy_problem(cells=4, observe=lambda y, top: y**2 / top)
    with open_context(problem, Settings(seed=0)) as context:
        point = PointLinearisation.from_point(context.full, np.zeros(problem.joint.dim))
        rows = np.random.default_rng(0).standard_normal((19, problem.joint.dim))
        expected = np.vstack([point.apply_hessian(row[None]) for row in rows])
        np.testing.assert_allclose(point.apply_hessian(rows), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_laplace_by_loose_iterative_solves_equals_that_by_direct_ones():
    expected = rd.laplace(build_cube_problem(6, "direct"))
    actual = rd.laplace(build_cube_problem(6, rd.Krylov(tolerance=1e-6)))
    sd = expected.sd["log_k"]
    assert np.abs((actual.mean["log_k"] - expected.mean["log_k"]) / sd).max() < 0.02
    np.testing.assert_allclose(actual.sd["log_k"], sd, rtol=0.01)


@pytest.mark.slow
def test_the_errors_of_iterative_solves_add_no_modes_to_a_joint_model():
    joint = rd.Joint(reference="prior", rank=10, modes=12, points=15)
    expected, actual = (
        rd.reduce(build_cube_problem(5, solver), joint=joint, seed=0)
        for solver in ("direct", rd.Krylov(tolerance=1e-6))
    )
    assert actual.modes == expected.modes == 12
    assert actual.errors["modes"] == pytest.approx(expected.errors["modes"], rel=0.1)


@pytest.mark.slow
def test_the_memory_of_a_state_basis_does_not_grow_with_the_snapshots(monkeypatch):
    """The blocks on disk are chunks of the store, so its files are made as small as the model."""
    move_snapshots_to_disk(monkeypatch, 2**17)
    monkeypatch.setattr(row_blocks, "CHUNK_ELEMENTS", 2**12)
    monkeypatch.setattr(store, "CHUNK_ELEMENTS", 2**12)
    mesh = skfem.MeshLine(np.linspace(0, 1, size := 2**15))
    basis, field_mesh = skfem.Basis(mesh, skfem.ElementLineP1()), np.linspace(0, 1, 9)
    model = rd.fem.model(
        basis,
        terms=[
            rd.fem.Integral(
                darcy,
                test=lambda v, _: v.grad,
                fields={
                    "log_k": skfem.Basis(skfem.MeshLine(field_mesh), basis.elem).probes(mesh.p)
                },
            )
        ],
        source=np.full(size, -1 / size),
        fixed=[rd.fem.Fixed([0])],
        outputs=rd.fem.sensors(basis, field_mesh[1:]),
    )
    prior = {"log_k": rd.Normal(0, 0.3, size=9)}
    problem = rd.Problem(model, prior, model(log_k=np.zeros(9)), rd.GaussianNoise(sd=0.01))
    with open_context(problem, Settings(seed=0)) as context:
        trainer = bases.JointTrainer(context, rd.Joint(reference="prior", modes=8), 0.1)
        subspace, peaks = trainer.build_subspace(draw := build_prior_sampler(context)), []
        for added_count in (16, 48):
            tracemalloc.start()
            trainer.build_bases(subspace, draw, added_count)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    # In memory, each solve would add at least six states: itself, its adjoint, and two copies.
    assert peaks[1] - peaks[0] < 48 * 8 * size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hyper", "options"), [("interpolation", {}), ("cubature", {"physics": compute_nonlinear_flux})]
)
def test_a_joint_model_from_disk_equals_that_from_memory(hyper, options, monkeypatch, tmp_path):
    """The problem has varying boundary values, so the bases have lifts."""
    problem = make_darcy_problem(cells=5, **options)
    joint = rd.Joint(reference="prior", rank=7, modes=8, points=30, hyper=hyper)
    expected = rd.reduce(problem, joint=joint, seed=0)
    move_snapshots_to_disk(monkeypatch, 2000)
    model = rd.reduce(problem, joint=joint, seed=0)
    assert isinstance(model.basis, row_blocks.RowBlockMatrix)
    model.save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=[t.fn for t in problem.model.form.terms])
    parameters = sample_parameters(problem, 5)
    point = {name: values[0] for name, values in parameters.items()}
    for candidate in (model, loaded):
        np.testing.assert_allclose(candidate.many(**parameters), expected.many(**parameters), 1e-6)
        np.testing.assert_allclose(candidate.state(**point), expected.state(**point), atol=1e-6)


@pytest.mark.slow
def test_snapshots_on_disk_give_the_analytic_posterior_and_resume(monkeypatch, tmp_path):
    move_snapshots_to_disk(monkeypatch, 2**14)
    problem, matrix = build_heated_rod()
    options = {"seed": 0, "method": "joint"}
    result = rd.invert(problem, **options)
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(problem, matrix), slack=0.05)
    with pytest.raises(rd.NotConverged, match="max_solves"):
        rd.invert(problem, out=tmp_path, max_solves=result.summary["full_solves"] // 2, **options)
    resumed = rd.invert(problem, out=tmp_path, **options)
    np.testing.assert_array_equal(resumed.posterior["f"], result.posterior["f"])
