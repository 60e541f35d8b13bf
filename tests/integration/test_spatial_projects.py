"""Fields and pilot points, from a project file through a simulator's input files to maps."""

import shutil

import meshio
import numpy as np
import pytest
from monte_carlo import assert_gaussian
from scipy.spatial.distance import cdist

import retrodict as rd

pytestmark = pytest.mark.slow

PROJECT = """
[model]
command = ["awk", "-f", "simulate.awk", "k.txt"]
files = ["simulate.awk"]
arrays = {{ "k.txt" = "k" }}
output = "out.txt"
[parameters.k]
grid = {{ shape = [3, 4], spacing = 10, active = {{ file = "active.txt" }} }}
sd = 0.5
length = 40
log = 10
median = 10
{keys}
[data]
file = "data.csv"
observed = "y"
[noise]
sd = 0.2
"""
# For each row, the sum of log10 k over the first three columns, weighted by the column's number.
SIMULATOR = '{ printf "%.15e\\n", log($1 * $2^2 * $3^3) / log(10) > "out.txt" }\n'
DATA = np.array([7.0, 5.5, 4.0])
OPERATOR = np.kron(np.eye(3), [1, 2, 3, 0])
CENTRES = np.array([(x, y) for y in (25, 15, 5) for x in (5, 15, 25, 35)], float)
POINTS = np.array([[4, 24], [22, 18], [9, 3]], float)


def write_project(directory, keys):
    files = {
        "problem.toml": PROJECT.format(keys=keys),
        "simulate.awk": SIMULATOR,
        "active.txt": "1 1 1 0\n1 1 1 1\n1 1 1 1\n",
        "pp.dat": "".join(f"pp{i} {x} {y} 1 1.0\n" for i, (x, y) in enumerate(POINTS)),
        "data.csv": "y\n" + "\n".join(map(str, DATA)),
    }
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")
    return directory


def compute_covariance(first, second):
    return 0.25 * np.exp(-cdist(first, second) / 20)


def compute_posterior(covariance, operator):
    """Return the mean and the covariance of log10 k, whose prior mean is 1."""
    gain = np.linalg.solve(
        operator @ covariance @ operator.T + 0.04 * np.eye(3), operator @ covariance
    )
    mean = 1 + (DATA - OPERATOR.sum(axis=1)) @ gain
    return mean, covariance - gain.T @ operator @ covariance


@pytest.mark.skipif(not shutil.which("awk"), reason="needs awk")
def test_a_field_on_a_grid_has_the_analytic_posterior(tmp_path):
    problem = rd.read_problem(write_project(tmp_path, 'prior = "kernelfield"'))
    result = rd.invert(problem, seed=0, out=tmp_path / "out")
    assert result.trusted
    active = np.arange(12) != 3
    covariance = compute_covariance(CENTRES[active], CENTRES[active])
    draws = rd.load(tmp_path / "out").posterior["k"]
    assert draws.dims[2:] == ("y", "x")
    assert draws["y"].values.tolist() == [25, 15, 5]
    logs = np.log10(draws.values).reshape(*draws.shape[:2], 12)[..., active]
    assert_gaussian(logs, *compute_posterior(covariance, OPERATOR[:, active]), slack=0.05)
    (cells,) = result.plot_field().axes[0].collections
    assert np.ma.getmaskarray(cells.get_array()).ravel().tolist() == (~active).tolist()
    assert cells.get_coordinates()[0, 0].tolist() == [0, 30]


@pytest.mark.skipif(not shutil.which("awk"), reason="needs awk")
def test_pilot_points_have_the_analytic_posterior(tmp_path):
    keys = 'prior = "pilotpoints"\npoints = "pp.dat"\nkriging = "simple"'
    problem = rd.read_problem(write_project(tmp_path, keys))
    assert rd.invert(problem, seed=0, out=tmp_path / "out").trusted
    result = rd.load(tmp_path / "out")
    covariance = compute_covariance(POINTS, POINTS)
    weights = np.linalg.solve(covariance, compute_covariance(POINTS, CENTRES)).T
    mean, posterior_covariance = compute_posterior(covariance, OPERATOR @ weights)
    assert_gaussian(np.log10(result.posterior["k"]), mean, posterior_covariance, slack=0.05)
    group = result.groups["field_k"]
    fields = problem.prior["k"].interpolate(result.posterior["k"])
    np.testing.assert_allclose(group["draws"], fields[:, group["draw"]])
    np.testing.assert_allclose(group["mean"], np.log(fields).mean(axis=(0, 1)).ravel())
    np.testing.assert_allclose(
        group["sd"], np.log(fields).std(axis=(0, 1), ddof=1).ravel(), atol=1e-9
    )
    assert group["draws"].dims[2:] == ("y", "x")
    assert len(meshio.read(tmp_path / "out" / "k.vtu").cell_data["q95"][0]) == 12


def test_each_layer_has_its_own_maps():
    active, mean = np.ones((2, 3, 4)), np.arange(24.0).reshape(2, 3, 4)
    active[1, 0, 0] = 0
    grid = rd.Grid(mean.shape, spacing=1, rotation=30, active=active)
    prior = {"k": rd.KernelField(grid, sd=1e-3, length=2, mean=mean)}
    model = rd.BlackBox(lambda k: k[0, 0, :1], jacobian=lambda k: np.eye(1, 24))
    result = rd.invert(rd.Problem(model, prior, [0.0], rd.GaussianNoise(1)), seed=0)
    maps = {axes.get_title(): axes.collections[0] for axes in result.plot_field().axes}
    values = [maps[f"k: mean, layer {n}"].get_array().filled(np.nan) for n in (1, 2)]
    np.testing.assert_allclose(values, np.where(active, mean, np.nan), atol=0.01)
    section = result.plot_field(section={"y": 2.7}).axes[0].collections[0].get_array()
    assert np.ma.getmaskarray(section).sum() == 1


MODFLOW_FILES = {
    "mfsim.nam": """
        BEGIN timing\nTDIS6 m.tdis\nEND timing\nBEGIN models\nGWF6 m.nam m\nEND models
        BEGIN exchanges\nEND exchanges\nBEGIN solutiongroup 1\nIMS6 m.ims m\nEND solutiongroup
    """,
    "m.tdis": "BEGIN dimensions\nNPER 1\nEND dimensions\nBEGIN perioddata\n1 1 1\nEND perioddata",
    "m.ims": """
        BEGIN nonlinear\nOUTER_DVCLOSE 1e-10\nEND nonlinear
        BEGIN linear\nINNER_DVCLOSE 1e-11\nINNER_RCLOSE 1e-11\nINNER_MAXIMUM 200\nEND linear
    """,
    "m.nam": """
        BEGIN packages\nDIS6 m.dis\nIC6 m.ic\nNPF6 m.npf\nCHD6 m.chd\nOBS6 m.obs\nEND packages
    """,
    "m.dis": """
        BEGIN dimensions\nNLAY 2\nNROW 3\nNCOL 5\nEND dimensions
        BEGIN griddata\ndelr\nINTERNAL\n10 20 40 20 10\ndelc\nCONSTANT 10\ntop\nCONSTANT 0
        botm LAYERED\nCONSTANT -1\nCONSTANT -2\nEND griddata
    """,
    "m.ic": "BEGIN griddata\nstrt\nCONSTANT 0.5\nEND griddata",
    "m.chd": "BEGIN dimensions\nMAXBOUND 12\nEND dimensions\nBEGIN period 1\n"
    + "".join(f"{k} {i} 1 1\n{k} {i} 5 0\n" for k in (1, 2) for i in (1, 2, 3))
    + "END period",
    "m.obs": "BEGIN continuous FILEOUT heads.csv\n"
    + "".join(f"h{k}{i} HEAD {k} {i} 2\n" for k in (1, 2) for i in (1, 2, 3))
    + "END continuous",
}
# Rows and layers exchange no water, so that each row is a series of resistances.
NPF = """BEGIN griddata\n{}
k22\nCONSTANT 1e-15\nk33\nCONSTANT 1e-15\nicelltype\nCONSTANT 0\nEND griddata"""


def read_heads(directory):
    return np.loadtxt(directory / "heads.csv", delimiter=",", skiprows=1)[1:]


@pytest.mark.skipif(not shutil.which("mf6"), reason="needs MODFLOW 6")
@pytest.mark.parametrize(
    ("block", "arrays"),
    [
        ("k LAYERED\nOPEN/CLOSE k1.txt\nOPEN/CLOSE k2.txt", {"k{layer}.txt": "k"}),
        ("k\nOPEN/CLOSE k.txt", {"k.txt": "k"}),
        ("k LAYERED\nINTERNAL\n{{k[0]:/row}}\nINTERNAL\n{{k[1]:20.12E/2/row}}", {}),
    ],
)
def test_modflow_reads_each_value_in_its_own_cell(tmp_path, block, arrays):
    for name, text in (MODFLOW_FILES | {"npf.tpl": NPF.format(block)}).items():
        (tmp_path / name).write_text(text + "\n", encoding="utf-8")
    model = rd.Executable(
        ["mf6"],
        files=list(MODFLOW_FILES),
        templates={"m.npf": "npf.tpl"},
        arrays=arrays,
        output=read_heads,
        folder=tmp_path,
        failures=tmp_path / "failures",
    )
    widths = np.array([10, 20, 40, 20, 10])
    k = rd.KernelField(rd.Grid((2, 3, 5), delr=widths, delc=10, delv=1), sd=1, length=2, log=True)
    values = k.sample(seed=0)
    halves = widths / 2 / values
    resistances = halves[..., :-1] + halves[..., 1:]
    expected = 1 - resistances[..., 0] / resistances.sum(axis=-1)
    np.testing.assert_allclose(model(k=values), expected.ravel(), atol=1e-6)
