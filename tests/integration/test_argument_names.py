"""Misleading argument names, and the parameter range of a saved transient model."""

import numpy as np
import pytest

import retrodict as rd


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda t: t, "steady model has no time"),
        (lambda u_t: u_t, "steady model has no time"),
        (lambda x: x, "ask for position"),
        (lambda grad_c: grad_c[0], "unknowns are named 'u',"),
    ],
)
def test_an_argument_that_is_no_parameter(source, message):
    mesh = rd.fem.mesh([0, 0.5, 1], boundaries={"end": lambda x: x[0] == 0})
    options = {"flux": lambda grad_u, k: -k * grad_u, "fixed": {"end": 0}, "sensors": [1]}
    with pytest.raises(rd.InputError, match=message):
        rd.fem.pde(mesh, source=source, **options)(k=1)


def build_decay_model(stiffness):
    timing = {"time": rd.Time(1, 50), "times": [1], "initial": ("a", np.array([1.0, 2]))}
    return rd.from_matrices(stiffness, outputs=np.eye(2), **timing)


def test_an_initial_state_with_a_factor():
    np.testing.assert_allclose(build_decay_model(np.eye(2))(a=3)[0], np.array([3, 6]) / np.e, 1e-3)


def test_a_saved_trajectory_knows_its_range(tmp_path):
    prior = {"k": rd.Uniform(1, 2), "a": rd.Uniform(3, 5)}
    model = build_decay_model(("k", np.diag([1.0, 2])))
    problem = rd.Problem(model, prior, [1, 1], rd.GaussianNoise(sd=1))
    rd.reduce(problem, snapshots="grid", count=3).save(tmp_path / "kept.npz")
    extent = rd.load(tmp_path / "kept.npz", physics=[rd.Factor("k"), rd.Factor("a")]).domain
    assert not extent.describe_violation(np.array([2.0, 3]))
    assert extent.describe_violation(np.array([1.5, 6])).startswith("a is 6")
