"""`rd.reduce`, and the models that it returns."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import make_problem, make_rod_model
from two_field_model import build_two_field_model

import retrodict as rd
from retrodict.numerics.backend import use_double_precision
from retrodict.reduction.anchors import prepare_online_arrays

POINTS = {
    "lnA": np.array([5.1, 5.7, 6.3, 6.74, 7.2]),
    "E": np.array([0.143, 0.057, 0.101, 0.073, 0.052]),
}
TEST_POINT = {"lnA": 6.3, "E": 0.101}


@pytest.fixture(scope="module")
def full_outputs(combustor):
    return np.array([combustor.model(lnA=a, E=e) for a, e in zip(*POINTS.values(), strict=True)])


def compute_median_error(model, full_outputs):
    return np.median(
        np.linalg.norm(model.many(**POINTS) - full_outputs, axis=1)
        / np.linalg.norm(full_outputs, axis=1)
    )


@pytest.mark.slow_cases("bpim", "eim", "gappy")
@pytest.mark.parametrize(
    "mask", ["eim", "bpim", "gappy", pytest.param("none", marks=pytest.mark.study)]
)
def test_error_falls_as_the_model_grows(combustor, full_outputs, mask):
    models = [
        rd.reduce(
            combustor, snapshots="grid", count=8, tangents=False, modes=n, term_modes=m, mask=mask
        )
        for n, m in [(6, 12), (30, 40)]
    ]
    assert [model.modes for model in models] == [6, 30]
    assert models[1].points == {"gappy": 60, "none": 36 * 12 * 2 * 4}.get(mask, 40)
    small_model_error, large_model_error = (
        compute_median_error(model, full_outputs) for model in models
    )
    assert 30 * large_model_error < small_model_error < 0.1


def test_a_whole_basis_reproduces_its_snapshots(combustor, full_outputs):
    model = rd.reduce(combustor, snapshots=POINTS, tangents=False, modes=50, mask="eim")
    np.testing.assert_allclose(model.many(**POINTS), full_outputs, atol=1e-9)
    assert "span only 4" in repr(model)


def test_the_basis_is_orthonormal_in_l2(combustor, combustor_grid_model):
    basis = combustor_grid_model.basis
    np.testing.assert_allclose(basis.T @ (combustor.model.mass @ basis), np.eye(30), atol=1e-12)
    assert combustor.model.mass.sum() == pytest.approx(18e-3 * 9e-3)


def test_the_field_is_reconstructed(combustor, combustor_grid_model):
    np.testing.assert_allclose(
        combustor_grid_model.state(**TEST_POINT), combustor.model.state(**TEST_POINT), atol=2e-4
    )


def test_every_solver_gives_the_same_outputs(combustor_grid_model):
    """The batched iteration, the traced one, and damped Newton, at points far outside too."""
    model, rng = combustor_grid_model, np.random.default_rng(0)
    x = rng.uniform([4, 0.05], [7.25, 0.25], (300, 2))
    with use_double_precision():
        compiled = model.compile_model(model.layout)
        traced = jax.jit(lambda arrays: jax.lax.map(lambda row: compiled.function(arrays, row), x))
        parameter_map, online, output_map = compiled.arrays
        fast = traced(compiled.arrays)
        newton = traced((parameter_map, online._replace(frozen=None), output_map))
    np.testing.assert_allclose(
        model.many(lnA=x[:, 0], E=x[:, 1]), newton, atol=2e-9, equal_nan=False
    )
    np.testing.assert_allclose(fast, newton, atol=2e-9)


def test_derivatives_match_the_full_model(combustor, combustor_grid_model):
    with use_double_precision():
        compiled = combustor_grid_model.compile_model(combustor_grid_model.layout)
        jacobian = jax.jit(jax.jacrev(compiled.function, 1))(
            compiled.arrays, np.array([6.3, 0.101])
        )
    for column, exact in zip(
        np.asarray(jacobian).T, combustor.model.sensitivities(**TEST_POINT).values(), strict=True
    ):
        np.testing.assert_allclose(column, exact, atol=2e-3 * np.abs(exact).max())


@pytest.mark.slow
def test_greedy_snapshots_reach_their_tolerance(combustor, full_outputs):
    model = rd.reduce(combustor, snapshots="greedy", residual=1e-3, seed=0)
    assert len(model.solver.projection.anchor_x) < 40
    np.testing.assert_allclose(model.many(**POINTS), full_outputs, atol=1e-3 * full_outputs.max())
    with pytest.raises(rd.NotConverged, match=r"After 3 snapshots.*lnA=") as caught:
        rd.reduce(combustor, snapshots="greedy", residual=1e-9, count=3, seed=0)
    assert isinstance(caught.value.result, rd.ReducedModel)


@pytest.mark.study
def test_posterior_snapshots_give_a_model_that_passes_the_check(combustor):
    model = rd.reduce(combustor, seed=0)
    assert len(model.solver.projection.anchor_x) < 25
    result = rd.invert(combustor, seed=1, reduced=model)
    assert result.reduced_model is model
    assert result.summary["model_error"] < 0.01


@pytest.mark.slow
def test_sizes_too_small_for_the_posterior_are_noted(combustor):
    assert "would fail the check" in repr(rd.reduce(combustor, modes=3, seed=0))


@pytest.mark.slow
def test_two_fields_with_boundary_and_field_parameters(tmp_path):
    model, point = build_two_field_model()
    size = len(point["source"])
    prior = {
        name: rd.Uniform(0.7 * value, 1.4 * value)
        for name, value in point.items()
        if name != "source"
    }
    problem = make_problem(model, prior | {"source": rd.Normal(np.zeros(size), 1)}, np.zeros(6), 1)
    rng = np.random.default_rng(0)
    snapshots = {
        name: np.multiply.outer(rng.uniform(0.7, 1.4, 30), value) for name, value in point.items()
    }
    reduced = rd.reduce(problem, snapshots=snapshots, tangents=False)
    np.testing.assert_allclose(reduced(**point), model(**point), atol=1e-4)
    np.testing.assert_allclose(reduced.state(**point), model.state(**point), rtol=1e-4)
    assert {"heat", "salt", "salt on the boundary"} <= set(reduced.spectra)

    reduced.save(tmp_path / "model")
    functions = [model.form.observe, *(term.fn for term in model.form.terms)]
    np.testing.assert_array_equal(
        rd.load(tmp_path / "model", physics=functions)(**point), reduced(**point)
    )


def test_a_built_in_model_loads_by_itself(tmp_path, combustor_grid_model):
    combustor_grid_model.save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz")
    assert loaded.full is None
    np.testing.assert_array_equal(loaded.many(**POINTS), combustor_grid_model.many(**POINTS))
    np.testing.assert_array_equal(
        loaded.state(**TEST_POINT), combustor_grid_model.state(**TEST_POINT)
    )


def test_a_users_model_needs_its_unchanged_physics(tmp_path):
    power = 3

    def compute_cubic_term(u, k):
        return k * u**power

    problem = make_problem(
        make_rod_model(compute_cubic_term), {"k": rd.LogUniform(0.1, 100)}, np.zeros(5), 1
    )
    rd.reduce(problem, snapshots="grid", count=6).save(path := tmp_path / "rod")
    np.testing.assert_allclose(
        rd.load(path, physics=compute_cubic_term)(k=7.0), problem.model(k=7.0), atol=1e-6
    )
    with pytest.raises(rd.InputError, match="physics=compute_cubic_term"):
        rd.load(path)
    with pytest.raises(rd.InputError, match="No function in physics="):
        rd.load(path, physics=lambda u, k: k * jnp.sin(u))
    power = 2
    with pytest.raises(rd.InputError, match="a constant that it reads has changed"):
        rd.load(path, physics=compute_cubic_term)


def test_a_change_is_noticed_that_shows_only_off_one_edge_of_the_grid(tmp_path):
    rate = 1.0

    def compute_cubic_term(u, k, a):
        return k * jnp.exp(rate * a) * u**3

    prior = {"k": rd.Uniform(1, 2), "a": rd.Uniform(-1, 1)}
    grid = {"k": np.repeat(np.linspace(1, 2, 8), 2), "a": np.tile([0.0, 0.5], 8)}
    problem = make_problem(make_rod_model(compute_cubic_term, cells=10), prior, np.zeros(5), 1)
    rd.reduce(problem, snapshots=grid, tangents=False).save(path := tmp_path / "rod")
    rate = 2.0
    with pytest.raises(rd.InputError, match="a constant that it reads has changed"):
        rd.load(path, physics=compute_cubic_term)


def test_an_anchor_whose_jacobian_is_singular_gives_no_false_solution():
    """a³ = k, linearised at zero."""
    identity = np.ones((1, 1))
    term = rd.Term(lambda u, k: u**3 - k, test=identity, state={"u": identity})
    model = rd.ResidualModel(terms=[term], outputs=identity, initial=1.0)
    problem = make_problem(model, {"k": rd.Uniform(0, 2)}, [1.0], 1)
    reduced = rd.reduce(problem, snapshots={"k": [0.5, 1.5]}, mask="none")
    projection = reduced.solver.projection
    singular_projection = projection._replace(
        anchor_a=0 * projection.anchor_a - reduced.mean / reduced.basis
    )
    with use_double_precision():
        assert np.isnan(
            prepare_online_arrays(singular_projection, reduced.solver.physics, 1e-9).frozen.a0
        ).all()


def test_damaged_and_newer_files_are_refused(tmp_path, combustor_grid_model):
    combustor_grid_model.save(path := tmp_path / "model.npz")
    with np.load(path) as file:
        arrays = dict(file)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(rd.InputError, match="not a whole reduced model"):
        rd.load(path)
    header = json.loads(str(arrays["header"])) | {"format_version": 99}
    np.savez(path, **arrays | {"header": json.dumps(header)})
    with pytest.raises(rd.InputError, match="format version 99"):
        rd.load(path)
    np.savez(path, **arrays | {"mean": np.array([{}], dtype=object)})
    with pytest.raises(rd.InputError, match="allow_pickle"):
        rd.load(path)


def test_a_failed_solve_raises(combustor_grid_model):
    projection = combustor_grid_model.solver.projection
    terms = (projection.terms[0]._replace(upper=np.full((1, 1), -1.0)),)
    solver = dataclasses.replace(
        combustor_grid_model.solver, projection=projection._replace(terms=terms)
    )
    with pytest.raises(rd.SolveError, match=r"no solution at lnA=6\.3"):
        dataclasses.replace(combustor_grid_model, solver=solver)(**TEST_POINT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": "deim"}, "Did you mean 'eim'"),
        ({"modes": 0}, "modes must be at least 1"),
        ({"mask": "eim", "points": 9}, "points= is for mask='gappy'"),
        ({"term_modes": 9, "points": 5}, "fewer than term_modes"),
        ({"snapshots": "grid", "count": 100}, "10,000 snapshots"),
        ({"count": 5}, "count has no meaning"),
        ({"snapshots": {"lnA": [5, 6], "E": [0.1]}}, "different numbers of values"),
    ],
)
def test_mistakes_are_named(combustor, options, message):
    with pytest.raises(rd.InputError, match=message):
        rd.reduce(combustor, **options)
