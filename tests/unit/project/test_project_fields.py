"""Field priors in a project file."""

import pickle

import numpy as np
import pytest

import retrodict as rd

PROJECT = """
[model]
python = "model.py:predict"
[parameters]
k = {{ {field} }}
s = {{ prior = "lognormal", median = 1, sigma = 0.5 }}
[data]
file = "data.csv"
observed = "y"
[noise]
sd = 0.1
"""
MODEL = """
import numpy as np

def predict(k, s):
    return s * k.ravel()[:2]

def assign_facies(g):
    return np.where(g > 0, 2.0, 1.0)
"""
AXIS = np.linspace(0, 1, 5)


def read_field(directory, field):
    (directory / "problem.toml").write_text(PROJECT.format(field=field), encoding="utf-8")
    (directory / "model.py").write_text(MODEL, encoding="utf-8")
    (directory / "data.csv").write_text("y\n1\n2\n", encoding="utf-8")
    return rd.read_problem(directory)


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (
            'prior = "Matérn", grid = [{ start = 0, stop = 1, count = 5 }, [0, 2, 3]], sd = "s", '
            'length = ["s", 2], log = true',
            rd.Matern((AXIS, [0, 2, 3]), sd="s", length=("s", 2), log=True),
        ),
        (
            'prior = "kernel-field", points = [[0, 0], [1, 2]], sd = 1, length = 3, '
            'kernel = "gaussian", bounds = [0.1, inf]',
            rd.KernelField([[0, 0], [1, 2]], sd=1, length=3, kernel="gaussian", bounds=(0.1, None)),
        ),
        (
            'prior = "brownian", times = { start = 1, stop = 2, count = 5 }, '
            'transform = "model.py:assign_facies"',
            rd.Brownian(1 + AXIS, transform=lambda g: np.where(g > 0, 2.0, 1.0)),
        ),
    ],
)
def test_a_field_is_the_same_as_in_python(tmp_path, field, expected):
    joint = pickle.loads(pickle.dumps(read_field(tmp_path, field).joint))
    z = np.random.default_rng(0).standard_normal(joint.dim)
    expected_x = joint.with_priors({"k": expected}).transform_latent(z)
    np.testing.assert_array_equal(joint.transform_latent(z), expected_x)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ('prior = "matern", sd = 1, length = 1', "exactly one of"),
        ('prior = "matern", points = [0, 1], sd = 1', r"k\.length: this key is missing"),
        ('prior = "matern", points = [0, 1], sd = 1, lenght = 1', "no such key"),
        ('prior = "matern", mesh = "absent.msh", sd = 1, length = 1', r"k\.mesh: .*absent"),
        ('prior = "matern", points = ["a"], sd = 1, length = 1', r"k\.points"),
        ('prior = "brownian", times = [1, 2], transform = "model.py:absent"', "no function"),
        ('prior = "brownian", times = [1, 2], bounds = [2, 1]', "k: .*empty range"),
    ],
)
def test_an_invalid_field_is_refused(tmp_path, field, message):
    with pytest.raises(rd.InputError, match=message):
        read_field(tmp_path, field)
