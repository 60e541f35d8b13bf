"""Runs with fields: the examples, their files, resuming, and chains on disk."""

import re
from dataclasses import replace

import meshio
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from monte_carlo import assert_mean
from paths import DATA_DIRECTORY, needs_reference_data
from problems import make_darcy_problem, make_linear_field_problem, make_problem
from typer.testing import CliRunner

import retrodict as rd
from retrodict.cli.commands import app
from retrodict.storage import scratch


@needs_reference_data
def test_poisson_against_hippylib():
    reference = np.load(DATA_DIRECTORY / "hippylib_poisson/problem.npz")
    problem = rd.examples.poisson(
        sensors=reference["sensors"], data=reference["data"], noise_sd=reference["noise_sd"]
    )
    np.testing.assert_allclose(
        problem.model(m=reference["m_true"]), reference["check_outputs"][0], atol=1e-11
    )
    a, m = (
        sp.coo_array((reference[f"{n}_val"], (reference[f"{n}_row"], reference[f"{n}_col"])))
        for n in "AM"
    )
    root = a @ problem.joint.apply_root(np.eye(1089)).T
    np.testing.assert_allclose(root @ root.T, m.toarray(), atol=1e-12)
    gaussian = rd.laplace(problem)
    np.testing.assert_allclose(gaussian.parameters["m"], reference["m_map"], atol=1e-4)
    np.testing.assert_allclose(gaussian.eigenvalues[:100], reference["eigenvalues"], rtol=1e-4)


def test_elliptic_converges_with_the_mesh():
    def compute_pressures(n):
        problem = rd.examples.elliptic(cells=(3 * n, n), prior="matern", data=np.ones(50))
        x, y = problem.prior["log_k"].sites.points
        return problem.model(log_k=np.sin(2 * x) * y)

    coarse, middle, fine = map(compute_pressures, (20, 40, 80))
    assert np.log2(
        np.linalg.norm(coarse - middle) / np.linalg.norm(middle - fine)
    ) == pytest.approx(2, abs=0.3)


@pytest.mark.slow_cases("aristoff-bangerth", "poisson")
@pytest.mark.parametrize(
    "name",
    [
        "poisson",
        "aristoff-bangerth",
        "conditioned-diffusion",
        pytest.param("elliptic", marks=pytest.mark.study),
    ],
)
def test_demos_report_when_cut_short(name, tmp_path):
    arguments = ["demo", name, "--out", str(tmp_path), "--max-solves", "60", "--quiet"]
    assert CliRunner().invoke(app, arguments).exit_code == 3
    assert rd.load(tmp_path).summary["method"] == "laplace"
    assert list(tmp_path.glob("*.vtu"))


@pytest.mark.slow
def test_zones_are_mapped(tmp_path):
    with pytest.raises(rd.NotConverged) as error:
        rd.invert(rd.examples.aristoff_bangerth(), seed=0, max_solves=60, out=tmp_path)
    mesh = meshio.read(tmp_path / "theta.vtu")
    column, row, _ = (8 * mesh.points[mesh.cells[0].data].mean(axis=1)).astype(int).T
    means = np.log(error.value.result.posterior["theta"].values).mean(axis=(0, 1))
    np.testing.assert_allclose(mesh.cell_data["ln_mean"][0], means[column + 8 * row])


@pytest.mark.slow
def test_report_and_vtk_of_a_field_on_a_mesh(tmp_path):
    result = rd.invert(rd.examples.elliptic(cells=(15, 5)), seed=0, out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for title in ("mean and standard deviation", "samples", "leading directions", "spectrum"):
        assert re.search(f"<h2>.*{title}</h2>", page)
    assert "log_k is a field of 75 values" in repr(result)
    draws, mesh = result.posterior["log_k"].values, meshio.read(tmp_path / "log_k.vtu")
    np.testing.assert_allclose(mesh.cell_data["mean"][0], draws.mean(axis=(0, 1)))
    np.testing.assert_allclose(mesh.cell_data["q95"][0], np.quantile(draws, 0.95, axis=(0, 1)))
    assert set(meshio.read(tmp_path / "state.vtu").point_data) == {"u_mean", "u_sd"}
    loaded = rd.load(tmp_path)
    assert loaded.summary == result.summary
    assert loaded.groups["field_log_k"].identical(result.groups["field_log_k"])


AXIS = np.linspace(0, 1, 4)
DOMAINS = {
    "line": np.linspace(0, 1, 60),
    "grid": (np.linspace(0, 1, 15), AXIS),
    "box": (AXIS, AXIS, AXIS),
    "tetrahedra": skfem.MeshTet.init_tensor(AXIS, AXIS, AXIS),
    "quadratic": skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP2()),
    "points": np.random.default_rng(0).random((60, 2)),
}


@pytest.mark.slow_cases("box", "grid", "tetrahedra")
@pytest.mark.parametrize("domain", DOMAINS)
def test_every_kind_of_place_is_drawn_and_exported(domain, tmp_path):
    field = rd.KernelField(DOMAINS[domain], sd=1e-3, length=1, log=True)
    model = rd.Differentiable(lambda **x: x["..<b>"].ravel()[:2])
    result = rd.invert(
        make_problem(model, {"..<b>": field}, [1, 1], 1e-3), seed=0, ess=100, method="exact"
    )
    result.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "could not be drawn" not in page
    (path,) = result.write_vtk(tmp_path / "vtk")
    mesh = meshio.read(path)
    count, dimension = len(mesh.points), len(field.sites.points)
    np.testing.assert_allclose(mesh.points[:, :dimension], field.sites.points.T[:count])
    logs = np.log(result.posterior["..<b>"].values).mean(axis=(0, 1)).ravel()
    np.testing.assert_allclose(mesh.point_data["ln_mean"], logs[:count], atol=1e-12)
    if domain == "box":  # VTK's corners go round the bottom, and then round the top
        corners = mesh.points[mesh.cells[0].data[0]]
        edges = corners[[1, 3, 4]] - corners[0]
        np.testing.assert_allclose(
            corners[[2, 5, 6, 7]] - corners[0], [[1, 1, 0], [1, 0, 1], [1, 1, 1], [0, 1, 1]] @ edges
        )
        assert np.linalg.det(edges) == pytest.approx(1 / 27)


@pytest.mark.slow_cases("auto", "dili")
@pytest.mark.parametrize("method", ["auto", "dili"])
@pytest.mark.usefixtures("without_png_encoding", "without_cheap_probes")
def test_a_resumed_run_repeats_the_draws_and_not_the_work(method, tmp_path):
    problem, calls = make_linear_field_problem(size=300)[0], []
    linear_model = problem.model
    counting_model = rd.BlackBox(
        lambda f: calls.append(1) or np.tanh(linear_model.fn(f) / 9) * 9,
        adjoint=lambda w, f: linear_model.adjoint(w / np.cosh(linear_model.fn(f) / 9) ** 2, f),
    )
    problem, options = (
        replace(problem, model=counting_model),
        {"seed": 0, "method": method, "ess": 100},
    )
    expected = rd.invert(problem, **options)
    solve_count = len(calls)
    assert solve_count == expected.summary["full_solves"]
    with pytest.raises(rd.NotConverged):
        rd.invert(problem, out=tmp_path, max_solves=int(0.7 * solve_count), **options)
    calls.clear()
    resumed = rd.invert(problem, out=tmp_path, **options)
    assert resumed.posterior.identical(expected.posterior)
    assert len(calls) < 0.4 * solve_count
    changed_problem = replace(
        problem,
        prior={
            "f": rd.KernelField(
                np.linspace(0, 1, 300), sd=2, length=0.4, mean=problem.prior["f"].mean
            )
        },
    )
    with pytest.raises(rd.InputError, match="different prior"):
        rd.invert(changed_problem, out=tmp_path, **options)


@pytest.mark.slow
def test_workers_change_nothing():
    def invert_with_budget(workers):
        with pytest.raises(rd.NotConverged) as error:
            rd.invert(
                make_darcy_problem(), seed=0, workers=workers, max_solves=1500, method="exact"
            )
        assert error.value.result.summary["method"] == "split-hmc"
        return error.value.result.posterior

    assert invert_with_budget(1).identical(invert_with_budget(2))


@pytest.mark.usefixtures("without_reports")
def test_long_chains_stream_to_disk(tmp_path, monkeypatch):
    field = rd.Brownian(np.arange(1, 301) / 300)
    problem = make_problem(
        rd.Differentiable(lambda w, c: w[-1] + c), {"w": field, "c": rd.Normal(0, 1)}, [1], 1
    )
    in_memory = rd.invert(problem, seed=0)
    monkeypatch.setattr(scratch, "MAX_IN_MEMORY_ELEMENTS", 20_000)
    monkeypatch.setattr(scratch, "MAX_CHUNK_ELEMENTS", 5000)
    for result in (rd.invert(problem, seed=0, out=tmp_path), rd.load(tmp_path)):
        assert result.posterior.identical(in_memory.posterior)
        owner = result.posterior["w"].values
        while not isinstance(owner, np.memmap):
            owner = owner.base
        actual, expected = (r.summary["parameters"]["w"] for r in (result, in_memory))
        for key in actual:
            np.testing.assert_allclose(actual[key], expected[key], rtol=1e-9)
    assert len(list(tmp_path.iterdir())) == 6  # no scratch file is left


def test_reweighted_draws_go_to_disk_too(monkeypatch):
    exact, approximation = (rd.BlackBox(lambda x, by=by: by * x[:1]) for by in (1, 1.1))
    problem = make_problem(exact, {"x": rd.Normal(np.zeros(3), 1)}, [1], 1)
    in_memory = rd.invert(problem, seed=0, method="importance", reduced=approximation)
    monkeypatch.setattr(scratch, "MAX_IN_MEMORY_ELEMENTS", 500)
    monkeypatch.setattr(scratch, "MAX_CHUNK_ELEMENTS", 100)
    on_disk = rd.invert(problem, seed=0, method="importance", reduced=approximation)
    assert on_disk.posterior.identical(in_memory.posterior)


@pytest.mark.study
@needs_reference_data
def test_aristoff_bangerth_is_right_in_the_tails():
    """Against BlackJAX's NUTS in benchmarks/aristoff_bangerth.py, with 2,000 effective draws."""
    data = np.loadtxt(DATA_DIRECTORY / "aristoff_bangerth/z_hat.txt")
    draws = np.log(rd.invert(rd.examples.aristoff_bangerth(data=data), seed=0).posterior["theta"])
    tail_probabilities = {
        (0, 4): 0.101,
        (7, 2): 0.076,
        (14, 2): 0.061,
        (19, 6): 0.107,
        (45, 6): 0.068,
    }
    for (block, threshold), p in tail_probabilities.items():
        assert_mean(draws[..., block] > threshold, p, 2 / np.sqrt(2000), np.sqrt(p * (1 - p)))
