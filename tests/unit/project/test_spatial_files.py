"""Files of arrays, points and covariances, and the keys of a project that name them."""

import numpy as np
import pytest

import retrodict as rd

ARRAY = np.array([[1.5, 2, 2], [0.004, -5, 6e3]])
PROJECT = """
[model]
python = "model.py:predict"
[data]
file = "data.csv"
observed = "y"
[noise]
sd = 0.1
"""
PILOT_POINTS = "pp_0 5.0 15.0 1 2.5\npp_1 25.0 5.0 2 4.0\npp_2 12.0 3.0 1 1.0\n"


def write_file(directory, text, name="file.txt"):
    (directory / name).write_text(text, encoding="utf-8", newline="")
    return directory / name


def read_project(directory, text):
    write_file(directory, "def predict(**parameters):\n    return [0, 0]\n", "model.py")
    write_file(directory, "y\n1\n2\n", "data.csv")
    return rd.read_problem(write_file(directory, PROJECT + text, "problem.toml"))


def assert_same_prior(prior, expected):
    z = np.random.default_rng(0).standard_normal(expected.volumes.size)
    np.testing.assert_array_equal(prior.transform_latent(z), expected.transform_latent(z))


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2 2\n0.004 -5 6e3\n",
        "\ufeff# K, m/d\r\n1.5,2,2,\r\n\r\n0.004,-5,6000,\r\n",
        "Layer 1\n1,5;2;2\n0,004;-5;6000\n",
        "1,5 2 2\n0,004 -5 6000\n",
        "1.5\t2\t2\n0.004\t-5\t6000 ! the last row\n",
        "0.15D+01 2*2 4.0E-03-5.0E+00\n6.0+003\n",
        "-- exported\nPERMX\n1.5 2*2\n0.004 -5 6e3/\n",
        "ncols 3\nnrows 2\nNODATA_value -9999\n1.5 2 2\n0.004 -5 6e3\n",
    ],
)
def test_an_array_is_read_as_programs_write_it(tmp_path, text):
    np.testing.assert_array_equal(rd.read_array(write_file(tmp_path, text), (2, 3)), ARRAY)


def test_a_keyword_layers_and_a_transposed_file_are_read(tmp_path):
    path = write_file(tmp_path, "PORO\n6*0.2 /\nPERMX\n1.5 2 2 0.004 -5 6e3\n/\nNTG\n6*1 /\n")
    np.testing.assert_array_equal(rd.read_array(path, (2, 3), keyword="permx"), ARRAY)
    for layer in (1, 2):
        np.save(tmp_path / f"k{layer:02}.npy", layer * ARRAY.T)
    layers = rd.read_array(tmp_path / "k{layer:02}.npy", (2, 2, 3), transpose=True)
    np.testing.assert_array_equal(layers, [ARRAY, 2 * ARRAY])


def test_empty_cells_and_a_declared_no_data_value_are_nan(tmp_path):
    for text in ["1,,3\n,5,\n", "nodata_value -1\n1 -1 3\n-1 5 -1\n"]:
        values = rd.read_array(write_file(tmp_path, text))
        np.testing.assert_array_equal(values, [[1, np.nan, 3], [np.nan, 5, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 x 6\n", "line 2: 'x' is not a number"),
        ("x 2 3\n4 5 6\n", "line 1: 'x' is not a number"),
        ("1 2 3\n4 5\n", "5 values, but needs 6"),
        ("1 2\n3 4\n5 6\n", "Set transpose"),
        ("1,5\n2,5\n3,5\n", "one number or two"),
        ("INTERNAL FACTOR 2.0\n1 2 3 4 5 6\n", "line 1: .* control record"),
        ("A\n6*1 /\nB\n6*2 /\n", "line 4: a second block"),
        ("999999999999*1\n", "exceeds the limit"),
        ("1 2 #REF! 4 5 6\n", "'#REF!' is not a number"),
        ("#DIV/0! 2 3\n4 5 6\n", "line 1: '#DIV/0!' is not a number"),
        ("", "no line of numbers"),
    ],
)
def test_an_invalid_array_is_refused(tmp_path, text, message):
    with pytest.raises(rd.InputError, match=f"file.txt.*{message}"):
        rd.read_array(write_file(tmp_path, text), (2, 3))


@pytest.mark.parametrize(
    "text",
    [
        PILOT_POINTS,
        "Name;Easting (m);Northing (m);Zone;Value\npp_0;5;15;1;2,5\npp_1;25;5;2;4\npp_2;12;3;1;1\n",
        "zone,y,x,name,parval1,i\n1,15,5,pp_0,2.5,0\n2,5,25,pp_1,4,1\n1,3,12,pp_2,1,1\n",
    ],
)
def test_points_are_read_from_a_table_or_a_pest_file(tmp_path, text):
    table = rd.read_points(write_file(tmp_path, text))
    assert list(table.index) == ["pp_0", "pp_1", "pp_2"]
    assert table.to_dict("list") == {
        "x": [5, 25, 12],
        "y": [15, 5, 3],
        "zone": [1, 2, 1],
        "value": [2.5, 4, 1],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "no column headed x"),
        ("x,y\n1,2\n3,\n", "line 3: the point has no y"),
        ("name,x\na,1\nb,2\nTotal,3\n", "line 4: 'Total' is not a point"),
        ("name,x\na,1\na,2\n", "line 3: a second point is named 'a'"),
    ],
)
def test_invalid_points_are_refused(tmp_path, text, message):
    with pytest.raises(rd.InputError, match=message):
        rd.read_points(write_file(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        ",a,b,c\na,4,1,0\nb,1,9,-2\nc,0,-2,1\n",
        "name;C;A;B\na;0;4,0;1\nb;-2;1;9\nc;1;0;-2\n",
        "Estimated in May\na b c\n4 1 0\n1 9 -2\n0 -2 1\n",
    ],
)
def test_a_labelled_covariance_is_read(tmp_path, text):
    matrix = rd.read_covariance(write_file(tmp_path, text))
    assert list(matrix.index) == list(matrix.columns) == ["a", "b", "c"]
    np.testing.assert_array_equal(matrix, [[4, 1, 0], [1, 9, -2], [0, -2, 1]])


def test_fields_share_a_grid_and_take_arrays_from_files(tmp_path):
    write_file(tmp_path, "1 1 0\n1 1 1\n", "idomain.txt")
    write_file(tmp_path, "1 2 1e30\n3 4 5\n", "k1.txt")
    write_file(tmp_path, "6*7\n", "k2.txt")
    write_file(tmp_path, "10\n10\n20\n", "delr.txt")
    problem = read_project(
        tmp_path,
        """
        [grids.aquifer]
        shape = [2, 2, 3]
        delr = { file = "delr.txt" }
        spacing = [1, 10, 2]
        active = { file = "idomain.txt" }
        [parameters.k]
        prior = "kernelfield"
        grid = "aquifer"
        median = { file = "k{layer}.txt" }
        log = 10
        sd = [0.5, 0.2]
        length = 30
        kernel = "spherical"
        [parameters.s]
        prior = "pilot points"
        grid = "aquifer"
        points = { every = 2 }
        sd = 1
        length = 30
        """,
    )
    grid = rd.Grid((2, 2, 3), delr=[10, 10, 20], delc=10, delv=2, active=[[1, 1, 0], [1, 1, 1]])
    median = [[[1, 2, 0], [3, 4, 5]], np.full((2, 3), 7)]
    options = {"median": median, "log": 10, "sd": [0.5, 0.2], "length": 30, "kernel": "spherical"}
    assert_same_prior(problem.prior["k"], rd.KernelField(grid, **options))
    assert problem.prior["s"].sites.points.T.tolist() == [[5, 15, -1], [5, 15, -3]]


def test_pilot_points_come_from_a_pest_file(tmp_path):
    write_file(tmp_path, PILOT_POINTS, "pp.dat")
    problem = read_project(
        tmp_path,
        """
        [parameters.k]
        prior = "pilotpoints"
        points = "pp.dat"
        grid = { shape = [2, 3], spacing = 10 }
        zones = [[1, 1, 2], [1, 1, 2]]
        median = { file = "pp.dat", column = 5 }
        log = 10
        sd = 1
        length = 40
        """,
    )
    prior = problem.prior["k"]
    np.testing.assert_allclose(values := prior.transform_latent(np.zeros(3)), [2.5, 4, 1])
    field = prior.interpolate(values)
    np.testing.assert_allclose([field[0, 0], *field[:, 2]], [2.5, 4, 4])
    assert list(problem.parameter_axes["k"].dimensions[0].labels) == ["pp_0", "pp_1", "pp_2"]


def test_pilot_points_are_kriged_to_the_cells_of_a_table(tmp_path):
    write_file(tmp_path, PILOT_POINTS, "pp.dat")
    write_file(tmp_path, "x,y,zone\n5,15,1\n20,9,2\n", "cells.csv")
    keys = 'points = "pp.dat", grid = { file = "cells.csv" }, sd = 1, length = 40'
    prior = read_project(tmp_path, f'[parameters]\nk = {{ prior = "pilotpoints", {keys} }}').prior[
        "k"
    ]
    np.testing.assert_allclose(prior.interpolate([1, 2, 3]), [1, 2])


def test_vectors_and_fixed_values_come_from_files(tmp_path):
    write_file(tmp_path, "well,rate,sd\nb,20,2\na,10,1\n", "wells.csv")
    write_file(tmp_path, ",a,b\na,4,1\nb,1,9\n", "cov.csv")
    np.save(tmp_path / "top.npy", ARRAY)
    problem = read_project(
        tmp_path,
        """
        [parameters]
        top = { file = "top.npy" }
        [parameters.independent]
        prior = "normal"
        mean = { file = "wells.csv", column = "rate" }
        sd = { file = "wells.csv", column = "sd" }
        [parameters.joint]
        prior = "multivariatenormal"
        mean = { file = "wells.csv", column = "rate", name = "well" }
        cov = { file = "cov.csv" }
        """,
    )
    np.testing.assert_array_equal(problem.joint.layout.fixed["top"], ARRAY)
    assert_same_prior(problem.prior["independent"], rd.Normal([20, 10], [2, 1]))
    assert_same_prior(problem.prior["joint"], rd.MultivariateNormal([20, 10], [[9, 1], [1, 4]]))


def compute_natural_covariance(joint):
    natural = joint.to_natural(joint.transform_latent(np.eye(joint.dim + 1, joint.dim)))
    return (natural[:-1] - natural[-1]).T @ (natural[:-1] - natural[-1])


NAMED_SCALARS = """
[parameters]
b = { prior = "lognormal", median = 3 }
a = { prior = "normal", mean = 1 }
c = 5
[covariance]
"""


def test_named_scalars_take_their_spread_and_correlation_from_a_file(tmp_path):
    path = write_file(tmp_path, "A B C\n4 0.3 0\n0.3 0.25 0\n0 0 1\n", "cov.txt")
    problem = read_project(tmp_path, NAMED_SCALARS + 'file = "cov.txt"')
    expected = [[0.25, 0.3], [0.3, 4]]
    np.testing.assert_allclose(compute_natural_covariance(problem.joint), expected)
    priors = {"b": rd.LogNormal(3, 0.5), "a": rd.Normal(1, 2), "c": 5}
    joined = rd.correlate_priors(priors, rd.read_covariance(path))
    joint = rd.Problem(problem.model, joined, problem.data, problem.noise).joint
    np.testing.assert_allclose(compute_natural_covariance(joint), expected)


def test_a_pest_covariance_describes_log10(tmp_path):
    write_file(tmp_path, "2 2 1\n4 0.3\n0.3 0.25\n* row and column names\nA\nB\n", "prior.cov")
    write_file(
        tmp_path, "START COVARIANCE_MATRIX\nfile prior.cov\nEND COVARIANCE_MATRIX\n", "p.unc"
    )
    scales = np.array([np.log(10), 1])
    for name in ("prior.cov", "p.unc"):
        joint = read_project(tmp_path, f'{NAMED_SCALARS}file = "{name}"').joint
        expected = np.outer(scales, scales) * [[0.25, 0.3], [0.3, 4]]
        np.testing.assert_allclose(compute_natural_covariance(joint), expected)


@pytest.mark.parametrize(
    ("matrix", "keys", "message"),
    [
        ("1 0\n0 1\n", "", r"covariance\.parameters: this key is missing"),
        ("1 0\n0 1\n", 'parameters = ["a"]', r"shape \(2, 2\), but is for 1"),
        ("a d\n1 0\n0 1\n", "", "a row for 'd', which is not a parameter"),
        ("a b\n1 2\n2 1\n", "", "not positive definite"),
        ("a b\n1 0\n0 -1\n", "", "variance -1 for 'b'"),
        ("1 0 0\n0 1 0\n", "", "is square"),
    ],
)
def test_an_invalid_shared_covariance_is_refused(tmp_path, matrix, keys, message):
    write_file(tmp_path, matrix, "cov.txt")
    with pytest.raises(rd.InputError, match=message):
        read_project(tmp_path, f'{NAMED_SCALARS}file = "cov.txt"\n{keys}')
