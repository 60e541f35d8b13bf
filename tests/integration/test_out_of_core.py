"""Reduction from snapshots on disk: agreement with reduction in memory, and failure modes."""

import errno
import gc
import os
import pickle
import shutil
import signal
from collections import namedtuple
from copy import deepcopy
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
import zarr
from monte_carlo import assert_mean
from problems import make_problem
from scipy.sparse.linalg import aslinearoperator
from typer.testing import CliRunner

import retrodict as rd
from retrodict.cli.commands import app
from retrodict.evaluation import requests
from retrodict.evaluation.executors import pool
from retrodict.evaluation.solver import Solver
from retrodict.inference import capacity
from retrodict.models.pde.iterative import IterativeEquations
from retrodict.numerics import resource_limits
from retrodict.reduction import terms
from retrodict.reduction.pod import compute_pod
from retrodict.storage import row_blocks, store

pytestmark = pytest.mark.usefixtures("without_png_encoding")

GRID_OPTIONS = {"snapshots": "grid", "count": 3, "tangents": False, "modes": 6, "term_modes": 7}
TEST_POINTS = {"lnA": np.array([5.3, 6.4, 7.0]), "E": np.array([0.12, 0.07, 0.09])}


@pytest.fixture(scope="module")
def flame_problem():
    return rd.examples.combustor_3d(cells=(8, 3, 4))


@pytest.fixture(scope="module")
def in_memory_model(flame_problem):
    return rd.reduce(flame_problem, mask="eim", **GRID_OPTIONS)


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(capacity, "MAX_IN_MEMORY_ELEMENTS", 0)
    monkeypatch.setattr(row_blocks, "MAX_BLOCK_ELEMENTS", 2**14)


@pytest.fixture
def small_chunks(on_disk, monkeypatch):
    """Use short chunks and few candidate mask rows, in this process only."""
    for module in (store, row_blocks):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(terms, "MAX_POOL_ROWS", 30)


@pytest.fixture
def guess_errors(monkeypatch):
    """The error of the initial guess of each iterative solve in this process; inf if none."""
    guesses, solve = [], IterativeEquations._solve_state

    def solve_and_record(self, x, guess):
        solution = solve(self, x, guess)
        guesses.append(np.inf if guess is None else np.abs(guess - solution[0]).max())
        return solution

    monkeypatch.setattr(IterativeEquations, "_solve_state", solve_and_record)
    return guesses


@pytest.fixture
def saved_names(monkeypatch):
    """The names of the snapshots that this process writes."""
    names, save = [], store.ArrayStore.save

    def save_and_record(self, name, vectors):
        names.append(name)
        save(self, name, vectors)

    monkeypatch.setattr(store.ArrayStore, "save", save_and_record)
    return names


def store_columns(columns):
    column_store = store.ArrayStore(None)
    column_store.save("columns", list(columns.T))
    return row_blocks.StoredMatrix.from_entry(
        column_store, column_store.get_array("columns", columns.shape[::-1])
    )


def list_snapshots(directory):
    return sorted((directory / "snapshots").glob("*.zarr"))


@pytest.mark.parametrize("kind", ["none", "sparse", "operator"])
def test_streamed_pod_is_the_singular_value_decomposition(kind, small_chunks):
    rng, rows = np.random.default_rng(0), 2500
    order = rng.permutation(rows)  # a block of the product then reads non-contiguous rows
    root = sp.diags_array([rng.uniform(1, 2, rows), np.full(rows - 1, 0.4)], offsets=[0, 1])
    root = sp.eye_array(rows) if kind == "none" else root.tocsr()[order][:, order]
    mass = sp.csr_array(root.T @ root)
    product = {"none": None, "sparse": mass, "operator": aslinearoperator(mass)}[kind]
    columns = (
        rng.normal(size=(rows, 30))
        * np.logspace(0, -10, 30)
        @ np.linalg.qr(rng.normal(size=(30, 30)))[0]
    )
    left, values, _ = np.linalg.svd(root @ columns, full_matrices=False)
    for basis in (
        compute_pod(store_columns(columns), 12, product=product),
        compute_pod(columns, 12, product=product),
    ):
        np.testing.assert_allclose(basis.spectra[""], values, rtol=1e-4)
        overlaps = left[:, :12].T @ (root @ np.asarray(basis.modes))
        np.testing.assert_allclose(np.abs(overlaps), np.eye(12), atol=1e-9)


def test_snapshots_are_zarr_arrays_of_the_states(flame_problem, small_chunks, tmp_path):
    point = {"lnA": [5.0, 7.0], "E": [0.1, 0.1]}
    rd.reduce(flame_problem, snapshots=point, out=tmp_path)
    states = [flame_problem.model.state(lnA=lnA, E=0.1) for lnA in point["lnA"]]
    arrays = sorted(
        (zarr.open_array(path)[:] for path in list_snapshots(tmp_path)), key=lambda a: -a[0].sum()
    )
    assert [a.shape for a in arrays] == [(3, flame_problem.model.size)] * 2
    np.testing.assert_allclose([a[0] for a in arrays], states, atol=1e-9)


@pytest.mark.slow
def test_the_streamed_model_is_the_one_made_in_memory(
    flame_problem, in_memory_model, small_chunks, tmp_path
):
    model = rd.reduce(flame_problem, mask="eim", **GRID_OPTIONS)
    assert isinstance(model.frame, row_blocks.StoredMatrix)
    np.testing.assert_allclose(
        model.many(**TEST_POINTS), in_memory_model.many(**TEST_POINTS), rtol=1e-6
    )
    for name, values in in_memory_model.spectra.items():
        np.testing.assert_allclose(model.spectra[name], values, rtol=1e-5)
    dense_basis = np.asarray(model.basis)
    for index in (3, slice(5), np.s_[:, 1], np.s_[::7, 1:3], np.s_[[1, 2], [0, 3]]):
        np.testing.assert_array_equal(model.basis[index], dense_basis[index])
    model = deepcopy(model)
    model.save(tmp_path / "flame.npz")
    directory = model.frame.store.directory
    assert not [*directory.glob("*.zarr")]
    for reduced_model in (model, rd.load(tmp_path / "flame.npz")):
        state = reduced_model.state(lnA=6.0, E=0.1)
        np.testing.assert_allclose(state, in_memory_model.state(lnA=6.0, E=0.1), atol=1e-7)
        assert np.asarray(reduced_model.basis).shape == (len(reduced_model.mean), 6)
    del model
    gc.collect()
    assert not directory.exists()


def compute_flux(u, grad_u, k):
    return -k * jnp.exp(u) * grad_u


@pytest.mark.slow_cases("eim")
@pytest.mark.parametrize("mask", ["eim", "gappy", "bpim", "none"])
def test_a_flux_on_a_mesh_streams_too(mask, request):
    """The model has a two-component flux, a field, boundary values, and no linear part."""
    model = rd.fem.pde(
        rd.fem.mesh(
            skfem.MeshTri().refined(3),
            boundaries={"left": lambda x: x[0] == 0, "top": lambda x: x[1] == 1},
            zones={"a": lambda x: x[0] < 0.5, "b": lambda x: x[0] > 0.5},
        ),
        flux=compute_flux,
        fixed={"left": lambda level: level, "top": 0},
        fields={"k": ["a", "b"]},
        sensors=[(0.3, 0.4), (0.8, 0.2)],
    )
    prior = {"k": rd.LogUniform([1, 1], [2, 2]), "level": rd.Uniform(0.5, 1)}
    problem, point = make_problem(model, prior, [0, 0], 1.0), {"k": [1.3, 1.7], "level": 0.8}
    options = {"snapshots": "grid", "count": 2, "modes": 8, "term_modes": 10, "mask": mask}
    before = rd.reduce(problem, **options)(**point)
    request.getfixturevalue("small_chunks")
    request.getfixturevalue("monkeypatch").setattr(row_blocks, "MAX_BLOCK_ELEMENTS", 2**13)
    after = rd.reduce(problem, **options)(**point)
    np.testing.assert_allclose(after, model(**point), rtol=5e-3)
    np.testing.assert_allclose(after, before, rtol=1e-6 if mask in ("eim", "none") else 5e-3)


@pytest.mark.slow
def test_operators_that_give_no_rows_alone_stream_too(flame_problem, in_memory_model, small_chunks):
    def wrap_operator(operator):
        return 1.0 * operator

    form, (term,) = flame_problem.model.form, flame_problem.model.form.terms
    parts = {"test": wrap_operator(term.test[0]), "state": {"u": wrap_operator(term.state[0])}}
    model = rd.ResidualModel(
        terms=[rd.Term(term.fn, bounds={"u": (None, 0.24)}, **parts)],
        linear=wrap_operator(form.linear),
        source=form.source,
        outputs=wrap_operator(form.outputs),
        mass=wrap_operator(flame_problem.model.mass),
        solver=form.solver,
    )
    reduced = rd.reduce(replace(flame_problem, model=model), mask="eim", **GRID_OPTIONS)
    np.testing.assert_allclose(
        reduced.many(**TEST_POINTS), in_memory_model.many(**TEST_POINTS), rtol=1e-6
    )


def test_later_solves_start_from_the_reduced_model(flame_problem, guess_errors):
    rd.reduce(flame_problem, **GRID_OPTIONS | {"count": 6})
    assert np.isinf(guess_errors[:8]).all()
    neighbours = flame_problem.model.state(lnA=5.9, E=0.09) - flame_problem.model.state(
        lnA=5.9, E=0.11
    )
    assert np.median(guess_errors[8:-2]) < np.abs(neighbours).max() / 20


@pytest.mark.slow
def test_invert_from_disk_gives_the_posterior_of_quadrature(flame_problem, on_disk, tmp_path):
    result = rd.invert(flame_problem, seed=0, out=tmp_path)
    assert result.summary["full_solves"] <= 80
    assert not [*(tmp_path / "snapshots").glob(".*")][2:]  # bases that are no longer needed
    fine = rd.reduce(flame_problem, snapshots="grid", count=4)
    lnA, e = np.meshgrid(
        *(
            p.low + (p.high - p.low) * (np.arange(400) + 0.5) / 400
            for p in flame_problem.prior.values()
        )
    )
    y = fine.many(lnA=lnA.ravel(), E=e.ravel())
    weights = np.exp(-np.sum(((y - flame_problem.data) / flame_problem.noise.sd) ** 2, axis=1) / 2)
    assert_mean(result.posterior["lnA"], np.average(lnA.ravel(), weights=weights))
    mean = {name: float(result.posterior[name].mean()) for name in flame_problem.prior}
    field = result.groups["field"]
    assert (np.abs(field["mean"] - flame_problem.model.state(**mean)) <= field["sd"].max()).all()


@pytest.mark.slow
def test_a_cluster_gives_the_same_model_and_is_sent_no_long_vector(
    flame_problem, on_disk, client, monkeypatch
):
    options, sizes = GRID_OPTIONS | {"modes": 3, "term_modes": 4}, []
    monkeypatch.setattr(terms, "MAX_POOL_ROWS", 30)
    local_outputs = rd.reduce(flame_problem, **options).many(**TEST_POINTS)

    def record_reply_sizes(function):
        def decode_and_record(value):
            reply = function(value)
            sizes.extend(leaf.size for leaf in list_arrays(reply))
            return reply

        return decode_and_record

    def list_arrays(value):
        if isinstance(value, list | tuple):
            return [leaf for part in value for leaf in list_arrays(part)]
        return [value] if isinstance(value, np.ndarray) else []

    monkeypatch.setattr(pool, "decode_reply", record_reply_sizes(pool.decode_reply))
    assert (
        rd.reduce(flame_problem, workers=client, **options).many(**TEST_POINTS) == local_outputs
    ).all()
    assert 0 < max(sizes) < flame_problem.model.size / 10


class KillingPreconditioner:
    """A preconditioner whose process is killed, once, in the middle of a solve."""

    def __init__(self, factory, marker_path):
        self.factory, self.marker_path = factory, marker_path

    def __call__(self, jacobian):
        if self.marker_path.exists() and os.getpid() != int(self.marker_path.read_text()):
            self.marker_path.unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return self.factory(jacobian)


@pytest.mark.slow
def test_a_killed_worker_leaves_the_same_model(on_disk, tmp_path):
    problem, marker_path = rd.examples.combustor_3d(cells=(4, 3, 3)), tmp_path / "mark"
    marker_path.write_text(str(os.getpid()))
    form = problem.model.form
    problem.model.form = form._replace(
        solver=rd.Krylov(KillingPreconditioner(form.solver.preconditioner, marker_path))
    )
    y = [
        rd.reduce(problem, workers=workers, **GRID_OPTIONS).many(**TEST_POINTS)
        for workers in (1, 2)
    ]
    assert not marker_path.exists()
    assert (y[0] == y[1]).all()


@pytest.mark.slow
def test_a_full_disk_leaves_a_run_that_resumes(
    flame_problem, small_chunks, saved_names, tmp_path, monkeypatch
):
    expected = rd.reduce(flame_problem, **GRID_OPTIONS).many(**TEST_POINTS)
    saved_names.clear()

    def fail_fifth_save(_):
        if len(saved_names) == 5:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, pytest.raises(rd.InputError, match="No space left"):  # noqa: PT012
        full.setattr(store.os, "fsync", fail_fifth_save)
        rd.reduce(flame_problem, out=tmp_path, **GRID_OPTIONS)
    assert len(list_snapshots(tmp_path)) == 4
    saved_names.clear()
    assert (
        rd.reduce(flame_problem, out=tmp_path, **GRID_OPTIONS).many(**TEST_POINTS) == expected
    ).all()
    assert len(saved_names) == 5


def test_a_snapshot_that_is_not_whole_is_solved_again(
    flame_problem, small_chunks, saved_names, tmp_path
):
    expected = rd.reduce(flame_problem, out=tmp_path, **GRID_OPTIONS).many(**TEST_POINTS)
    first, second, third, *_ = list_snapshots(tmp_path)
    os.truncate(first / "c" / "0" / "1", 80)
    (second / "c" / "0" / "0").unlink()
    third.rename(orphaned_part := third.with_name(f".{store._format_owner(2**22 + 1)}-killed.part"))
    (live_part := third.with_name(f".{store._format_owner(os.getppid())}-basis.part")).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "readlink", lambda path: "another container's processes")
        (foreign_part := third.with_name(f".{store._format_owner(2**22 + 1)}-basis.part")).mkdir()
    saved_names.clear()
    assert (
        rd.reduce(flame_problem, out=tmp_path, **GRID_OPTIONS).many(**TEST_POINTS) == expected
    ).all()
    assert len(saved_names) == 3
    assert not orphaned_part.exists()
    assert live_part.exists()
    assert foreign_part.exists()


@pytest.mark.slow
def test_a_descent_keeps_few_states(flame_problem, on_disk, saved_names):
    fit = rd.best_fit(flame_problem, seed=0)
    assert (
        fit.misfit
        <= np.sum(
            ((flame_problem.model(lnA=5.625, E=0.1) - flame_problem.data) / flame_problem.noise.sd)
            ** 2
        )
        / 2
    )
    assert 0 < len(saved_names) <= 24


def test_a_basis_that_is_deleted_says_so_and_lives_on_in_a_pickle(flame_problem, on_disk, tmp_path):
    model = rd.reduce(flame_problem, out=tmp_path, **GRID_OPTIONS)
    pickled, basis = pickle.dumps(model), np.asarray(model.basis)
    shutil.rmtree(tmp_path / "snapshots")
    assert np.isfinite(model(lnA=6.0, E=0.1)).all()
    with pytest.raises(rd.InputError, match="must stay as it is"):
        model.state(lnA=6.0, E=0.1)
    np.testing.assert_array_equal(pickle.loads(pickled).basis, basis)


def test_a_worker_that_cannot_see_the_directory_says_so(flame_problem, tmp_path):
    solver = Solver(
        flame_problem.model, flame_problem.joint.layout, (21,), store=store.ArrayStore(tmp_path)
    )
    request = requests.StateRequest(solver.sizes, is_stored=True)
    with pytest.raises(rd.InputError, match="file system that all workers share"):
        next(solver.run_solves(request, [(np.array([6.0, 0.1]), None)]))


def test_a_job_that_cannot_fit_is_refused_before_any_solve(
    flame_problem, on_disk, guess_errors, monkeypatch
):
    with monkeypatch.context() as small:
        small.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**5))
        required_gb = 8 * flame_problem.model.size * (9 + 2 * 7) / 1e9
        with pytest.raises(rd.InputError, match=f"9 snapshots needs about {required_gb:.3g} GB"):
            rd.reduce(flame_problem, **GRID_OPTIONS)
        with pytest.raises(rd.InputError, match=r"which has room for 0\.0001 GB"):
            rd.invert(flame_problem)
    monkeypatch.setattr(resource_limits, "get_memory_limit", lambda: 10**9)
    with pytest.raises(rd.InputError, match=r"on 3 workers needs about 1\.2 GB of memory"):
        rd.invert(flame_problem, workers=3)
    assert not guess_errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("combustor-3d --cells 4,3", "3 whole numbers"),
        ("combustor-3d --cells big", "whole numbers, as in"),
        ("occultation --cells 4x3", "has no mesh"),
    ],
)
def test_the_demo_refuses_a_wrong_mesh(arguments, message, tmp_path):
    invocation = CliRunner().invoke(app, ["demo", *arguments.split(), "--out", str(tmp_path)])
    assert message in str(invocation.exception)
