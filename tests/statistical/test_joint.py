"""Joint reduction against analytic posteriors, and against the full model."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from heated_rod import T, build_heated_rod, compute_exact_posterior, compute_source
from monte_carlo import assert_gaussian
from problems import make_darcy_problem, make_problem
from scipy.sparse.linalg import aslinearoperator, gmres

import retrodict as rd
from retrodict.reduction.joint.parameters import Coordinates
from retrodict.reduction.joint.training import SizeTarget
from retrodict.reduction.joint.weights import fit_positive_weights

pytestmark = pytest.mark.usefixtures("without_png_encoding")


@cache
def build_coarse_rod_model():
    return rd.reduce(
        build_heated_rod()[0], joint=rd.Joint(reference="prior", rank=3, modes=3), seed=0
    )


@pytest.mark.slow_cases("posterior")
@pytest.mark.parametrize("reference", ["prior", "laplace", "posterior"])
def test_each_reference_gives_the_analytic_posterior(reference):
    problem, matrix = build_heated_rod()
    result = rd.invert(problem, method=rd.Joint(reference=reference), seed=0, ess=600)
    summary = result.summary
    assert (summary["route"], summary["reduced_model"]["rank"] <= 9) == ("joint", True)
    assert 0 < summary["model_error"] <= summary["check"]["bound"] <= 0.05
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(problem, matrix), slack=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("correction", ["delayed-acceptance", "importance"])
def test_a_correction_makes_a_poor_model_exact(correction):
    problem, matrix = build_heated_rod()
    method = rd.Joint(rank=4, modes=5, correction=correction)
    result = rd.invert(problem, method=method, seed=0, ess=800)
    assert result.reduced_model.error > 0.25
    assert (result.summary["route"], result.summary["model_error"]) == ("full", 0)
    assert (result.summary["pareto_k"] is None) == (correction != "importance")
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(problem, matrix))


def test_sizes_that_fail_the_check_are_never_trusted():
    with pytest.raises(rd.NotConverged, match="jointly reduced model failed the check") as caught:
        rd.invert(build_heated_rod()[0], method=rd.Joint(rank=4, modes=5), seed=0)
    assert caught.value.result.summary["model_error"] > 0.25


def test_the_iteration_recovers_from_a_poor_first_basis():
    problem, matrix = build_heated_rod()
    result = rd.invert(problem, method="joint", reduced=build_coarse_rod_model(), seed=0)
    assert "that you gave failed the check" in result.summary["notes"][0]
    assert result.reduced_model.rank > 3
    assert_gaussian(result.posterior["f"], *compute_exact_posterior(problem, matrix), slack=0.05)


@pytest.mark.slow
def test_a_saved_model_is_checked_again_on_other_data_and_another_prior(tmp_path):
    precise_problem, matrix = build_heated_rod()
    problem = replace(precise_problem, noise=rd.GaussianNoise(sd=0.3))
    rd.reduce(problem, joint=True, seed=0).save(tmp_path / "rod.npz")
    with pytest.raises(rd.InputError, match="holds no code"):
        rd.load(tmp_path / "rod.npz")
    with pytest.raises(rd.InputError, match="No function in physics="):
        rd.load(tmp_path / "rod.npz", physics=lambda f: -1.01 * f)
    model = rd.load(tmp_path / "rod.npz", physics=compute_source)

    similar_problem = replace(
        problem, prior={"f": rd.KernelField(T, sd=1.5, length=0.5, mean=3.2 + T)}
    )
    result = rd.invert(similar_problem, reduced=model, seed=0)
    assert result.summary["choice"]["why"] == "the model that you gave passed the check"
    assert_gaussian(
        result.posterior["f"], *compute_exact_posterior(similar_problem, matrix), slack=0.05
    )

    distant_problem = replace(precise_problem, data=matrix @ (3 + 4 * np.sin(23 * T)))
    result = rd.invert(distant_problem, reduced=model, seed=0)
    assert "that you gave failed the check" in result.summary["notes"][0]
    assert_gaussian(
        result.posterior["f"], *compute_exact_posterior(distant_problem, matrix), slack=0.05
    )

    with pytest.raises(rd.NotConverged, match="could not be checked"):
        rd.invert(replace(problem, model=model), seed=0, ess=100)


def test_a_saved_model_serves_a_black_box_and_the_state_is_the_full_models(tmp_path):
    problem, matrix = build_heated_rod()
    result = rd.invert(problem, seed=0, method="joint")
    mean, covariance = compute_exact_posterior(problem, matrix)
    form = problem.model.form
    response = np.linalg.solve(
        form.linear.toarray(), (form.terms[0].test[0] @ form.terms[0].fields["f"]).toarray()
    )
    sd = np.sqrt(np.einsum("ij,jk,ik->i", response, covariance, response))
    np.testing.assert_allclose(result.groups["field"]["sd"], sd, 4.5 / np.sqrt(2 * 100), 1e-12)

    black_box = rd.BlackBox(lambda f: matrix @ f, adjoint=lambda w, f: w @ matrix)
    black_box_result = rd.invert(
        replace(problem, model=black_box), seed=0, reduced=result.reduced_model
    )
    assert black_box_result.summary["route"] == "joint"
    assert_gaussian(black_box_result.posterior["f"], mean, covariance, slack=0.05)

    result.reduced_model.save(tmp_path / "whole.npz")
    arrays = dict(np.load(tmp_path / "whole.npz"))
    for name, damage in [
        ("outputs", lambda a: a[1:]),
        ("basis", lambda a: a[1:]),
        ("coordinates.duals", lambda a: a * np.nan),
    ]:
        np.savez(tmp_path / "broken.npz", **arrays | {name: damage(arrays[name])})
        with pytest.raises(rd.InputError, match="not a whole reduced model"):
            rd.load(tmp_path / "broken.npz", physics=compute_source)


@pytest.mark.slow
def test_workers_and_a_resume_give_the_same_draws(tmp_path):
    problem, options = build_heated_rod()[0], {"method": "joint", "seed": 3, "ess": 100}
    expected = rd.invert(problem, **options)
    max_solves = 2 * expected.summary["full_solves"] // 3  # the summary's solves are optional
    with pytest.raises(rd.NotConverged, match="max_solves"):
        rd.invert(problem, out=tmp_path, max_solves=max_solves, **options)
    resumed = rd.invert(problem, out=tmp_path, workers=2, **options)
    np.testing.assert_array_equal(resumed.posterior["f"], expected.posterior["f"])
    assert "reduced model" in str(rd.load(tmp_path))


def compute_nonlinear_flux(grad_u, u, m):
    return jnp.exp(m) * (1 + u**2) * grad_u


@pytest.mark.slow_cases("cubature-options1", "cubature-options2")
@pytest.mark.parametrize(
    ("hyper", "options"),
    [
        ("interpolation", {}),
        ("cubature", {"observe": lambda y, top: y / top}),
        ("cubature", {"physics": compute_nonlinear_flux}),
    ],
)
def test_hyper_reduction_with_a_field_scalars_and_boundary_values(hyper, options, tmp_path):
    problem = make_darcy_problem(**options)
    model = rd.reduce(
        problem, joint=rd.Joint(reference="prior", hyper=hyper, tolerance=0.5), seed=0
    )
    assert type(model.solver.core).__name__.lower() == hyper
    model.save(tmp_path / "model.npz")
    functions = [term.fn for term in problem.model.form.terms] + [*options.values()]
    loaded = rd.load(tmp_path / "model.npz", physics=functions)

    x = problem.joint.transform_latent(
        np.random.default_rng(1).standard_normal((20, problem.joint.dim))
    )
    exact = np.array([problem.model(**problem.joint.layout.unpack(row)) for row in x])
    predicted = loaded.many(**problem.joint.layout.unpack_rows(x))
    assert np.median(np.linalg.norm(predicted - exact, axis=1)) < 1.5 * 0.5 * problem.noise.sd
    assert np.median(np.linalg.norm(exact - exact.mean(axis=0), axis=1)) > 5 * problem.noise.sd
    reordered = dict(reversed([*problem.prior.items()]))
    assert rd.check_derivatives(replace(problem, model=loaded, prior=reordered))


@pytest.mark.slow
def test_coefficients_are_interpolated_unless_their_snapshots_are_too_large(monkeypatch):
    problem, joint = make_darcy_problem(cells=4), rd.Joint(reference="laplace", rank=4, modes=5)
    assert type(rd.reduce(problem, joint=joint, seed=0).solver.core).__name__ == "Interpolation"
    monkeypatch.setattr("retrodict.reduction.joint.build.MAX_COEFFICIENT_ELEMENTS", 100)
    assert type(rd.reduce(problem, joint=joint, seed=0).solver.core).__name__ == "Cubature"


@pytest.mark.slow
def test_a_cubature_is_the_same_when_built_in_blocks(monkeypatch):
    problem = make_darcy_problem(cells=4, physics=compute_nonlinear_flux)
    joint = rd.Joint(reference="laplace", rank=7, modes=8, points=30)
    expected = rd.reduce(problem, joint=joint, seed=0).solver.core
    monkeypatch.setattr("retrodict.storage.column_blocks.MAX_BLOCK_ELEMENTS", 300)
    in_blocks = rd.reduce(problem, joint=joint, seed=0).solver.core
    assert expected.drift.any()
    for one, other in zip(*map(jax.tree.leaves, (expected, in_blocks)), strict=True):
        np.testing.assert_allclose(1.0 * one, 1.0 * other, atol=1e-9)


@pytest.mark.slow
def test_nothing_online_grows_with_the_mesh():
    def count_online_elements(cells):
        joint = rd.Joint(reference="prior", rank=8, modes=12, points=40, hyper="cubature")
        core = rd.reduce(make_darcy_problem(cells=cells), joint=joint, seed=0).solver.core
        return sum(array.size for array in jax.tree.leaves(core))

    assert count_online_elements(48) < 1.3 * count_online_elements(24)


def test_cubature_finds_a_sparse_positive_rule():
    """Any positive rule that is exact for 12 polynomials needs at most 12 points."""
    columns = np.polynomial.legendre.legvander(np.linspace(-1, 1, 2001), 11)
    columns = np.tile(columns, 4)  # a rule has at most half as many points as rows
    target = columns.mean(axis=0)
    weights, error = fit_positive_weights(
        columns.copy(),
        target,
        SizeTarget(None, 1e-9, 100),
        0,
        lambda w: np.abs(w @ columns - target).max(),
    )
    assert error < 1e-9 and weights.min() == 0 and np.count_nonzero(weights) <= 24  # noqa: PT018


def test_coordinates_invert_every_kind_of_prior():
    mesh = skfem.MeshTri().refined(2)
    prior = {
        "a": rd.Uniform(1, 4),
        "b": rd.LogUniform([1, 2], 50),
        "c": rd.LogNormal(3, 0.5),
        "d": rd.MultivariateNormal(1, [[2, 1], [1, 3]]),
        "e": rd.Matern(mesh, sd=2, length=0.5, log=True),
        "f": rd.Matern(mesh, sd=2, length=0.5, nu=2, mean=4),
        "g": rd.KernelField(T[:70], sd=1, length=0.2),
        "h": rd.Brownian(T[1:9]),
    }
    joint = make_problem(rd.BlackBox(lambda **_: 0.0), prior, 0.0, 1.0).joint
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((joint.dim, 6)))[0].T
    coordinates, z = Coordinates.from_prior(joint, basis), rng.standard_normal((3, joint.dim))
    np.testing.assert_allclose(coordinates(joint.transform_latent(z)), z @ basis.T, atol=1e-8)
    np.testing.assert_allclose(
        coordinates.decoder(z @ basis.T), joint.transform_latent(z @ basis.T @ basis)
    )
    expressed_basis, shift, matrix = coordinates.express_in_prior(joint)
    np.testing.assert_allclose(
        [*expressed_basis.ravel(), *shift], [*basis.ravel(), *0 * shift], atol=1e-8
    )
    np.testing.assert_allclose(matrix, np.eye(6), atol=1e-8)


CHANNELS = np.linspace(0, 1, 12_000)
BLUR = np.exp(-0.5 * ((CHANNELS[:, None] - T) / 0.08) ** 2) / 30


def predict_spectrum(f):
    return BLUR @ f


@pytest.mark.slow
def test_data_reduction_gives_the_analytic_posterior(tmp_path):
    prior = build_heated_rod()[0].prior
    data = BLUR @ (4 + np.sin(9 * T)) + np.random.default_rng(0).normal(0, 0.5, len(BLUR))
    problem = make_problem(rd.Differentiable(predict_spectrum), prior, data, 0.5)
    rd.reduce(problem, seed=0).save(tmp_path / "model.npz")
    model = rd.load(tmp_path / "model.npz", physics=predict_spectrum)
    result = rd.invert(problem, reduced=model, seed=0, ess=1500)
    assert (result.summary["route"], model.points < 30) == ("joint", True)

    inverse = np.linalg.inv(4 * np.exp(-4 * np.abs(T - T[:, None])))
    covariance = np.linalg.inv(inverse + BLUR.T @ BLUR / 0.25)
    mean = covariance @ (inverse @ (3 + T) + BLUR.T @ data / 0.25)
    assert_gaussian(result.posterior["f"], mean, covariance, slack=0.05)


def test_a_matrix_free_model_is_reduced_too():
    problem, matrix = build_heated_rod()
    form = problem.model.form
    (term,), dense = form.terms, np.linalg.inv(form.linear.toarray())
    wrapped = rd.Term(
        compute_source,
        test=aslinearoperator(term.test[0]),
        fields={"f": aslinearoperator(term.fields["f"])},
    )
    model = rd.ResidualModel(
        terms=[wrapped],
        linear=aslinearoperator(form.linear),
        outputs=sp.csr_array(form.outputs),
        fixed=problem.model.fixed,
        solver=lambda a: lambda b: gmres(a, b, rtol=1e-12, M=dense)[0],
    )
    reduced = rd.reduce(replace(problem, model=model), joint=rd.Joint(reference="prior"), seed=0)
    f = problem.prior["f"].sample(seed=0)
    np.testing.assert_allclose(reduced(f=f), matrix @ f, atol=0.1 * problem.noise.sd)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: rd.Joint(reference="Laplace"), "Did you mean 'laplace'"),
        (lambda p: rd.Joint(modes=0), "modes"),
        (lambda p: rd.Joint(points=10**6), "points"),
        (lambda p: rd.Joint(tolerance=-1), "tolerance"),
        (lambda p: rd.reduce(p, joint=True, modes=5), r"joint=rd.Joint\(modes"),
        (lambda p: rd.reduce(p, joint="yes"), "joint must be"),
        (lambda p: rd.invert(p, method="joint", reduced=False), "reduced must be True or"),
        (
            lambda p: rd.invert(replace(p, model=rd.BlackBox(p.model)), method="joint"),
            "needs to see inside the model",
        ),
        (
            lambda _: rd.reduce(
                make_darcy_problem(physics=compute_nonlinear_flux),
                joint=rd.Joint(reference="prior", hyper="interpolation", modes=4),
            ),
            "linear in the state",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(rd.InputError, match=message):
        call(build_heated_rod()[0])
