"""Models from exported matrices, against dense algebra and the matrix exponential."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from problems import make_problem
from scipy.io import mmwrite
from scipy.linalg import expm
from scipy.sparse.linalg import spsolve
from skfem.models import laplace, mass, unit_load

import retrodict as rd

MESH = skfem.MeshTri().refined(4)
BASIS = skfem.Basis(MESH, skfem.ElementTriP1())
FIXED_MASK = np.isclose(MESH.p[0], 0)
FREE_PROJECTOR = sp.diags_array(1.0 - FIXED_MASK)
A0 = sp.diags_array(1.0 * FIXED_MASK)
A1, A2 = (
    FREE_PROJECTOR
    @ laplace.assemble(BASIS.with_elements(lambda x, s=s: s * (x[0] + x[1] - 0.9) > 0))
    for s in (-1, 1)
)
M, B = FREE_PROJECTOR @ mass.assemble(BASIS), FREE_PROJECTOR @ unit_load.assemble(BASIS)
C = rd.fem.sensors(BASIS, [(0.2, 0.2), (0.9, 0.1), (0.9, 0.9), (0.3, 0.9)])


@pytest.fixture
def matrix_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mmwrite("A0.mtx", A0)
    mmwrite("A1.mtx", A1)
    mmwrite("b.mtx", B[:, None])
    sp.save_npz("A2.npz", sp.csc_array(A2))
    np.save("C.npy", C.toarray())
    return tmp_path


def compute_second_factor(log_k):
    return jnp.exp(log_k)


def test_invert_reduces_it_and_matches_quadrature(matrix_directory):
    model = rd.from_matrices(
        ["A0.mtx", ("k", "A1.mtx"), (compute_second_factor, matrix_directory / "A2.npz")],
        ["b.mtx", 0.1 * FIXED_MASK],
        outputs="C.npy",
    )

    def predict_exact(k, log_k):
        return C @ spsolve(sp.csc_array(A0 + k * A1 + np.exp(log_k) * A2), B + 0.1 * FIXED_MASK)

    data = predict_exact(1.3, -0.7)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model))(k=1.3, log_k=-0.7), data, 1e-11)
    assert model.fixed.tolist() == np.flatnonzero(FIXED_MASK).tolist()
    problem = make_problem(model, {"k": rd.Uniform(0.5, 3), "log_k": rd.Normal(0, 1)}, data, 0.01)
    result = rd.invert(problem, seed=0)
    assert "reduced" in result.summary["route"]
    grid = np.stack(np.meshgrid(np.linspace(1.1, 1.55, 15), np.linspace(-0.9, -0.5, 15))).reshape(
        2, -1
    )
    misfit = (
        np.array([np.sum((predict_exact(*x) - data) ** 2) for x in grid.T]) / 0.01**2 + grid[1] ** 2
    )
    for name, values in zip(["k", "log_k"], grid, strict=True):
        mean = np.average(values, weights=np.exp(-misfit / 2))
        sd = np.average((values - mean) ** 2, weights=np.exp(-misfit / 2)) ** 0.5
        assert abs(result.posterior[name].mean() - mean) < 4 * sd / 400**0.5
        assert abs(result.posterior[name].std() / sd - 1) < 4 / 800**0.5

    rd.reduce(problem, snapshots="grid", count=4).save("kept.npz")
    loaded_model = rd.load("kept.npz", physics=[rd.Factor("k"), rd.Factor(compute_second_factor)])
    np.testing.assert_allclose(loaded_model(k=1.3, log_k=-0.7), data, 1e-5)


def test_in_time_against_the_exponential():
    rng = np.random.default_rng(0)
    a0, a1, m = 3 * np.eye(4), rng.uniform(-1, 1, (4, 4)), np.eye(4) + 0.1
    b, start = rng.normal(size=(2, 4))
    model = rd.from_matrices(
        [a0, ("x[1]", a1)],
        (lambda x, t: x[2] * jnp.exp(-t), b),
        mass=[(2, np.eye(4)), ("x[0]", m)],
        outputs=np.eye(4),
        initial=start,
        time=rd.Time(1, 400),
        times=[0.3, 1],
    )
    rates = np.linalg.solve(2 * np.eye(4) + 0.7 * m, np.c_[-a0 - 0.5 * a1, 2 * b])
    exact = [(expm(t * np.r_[rates, [[0, 0, 0, 0, -1]]]) @ np.r_[start, 1])[:4] for t in (0.3, 1)]
    np.testing.assert_allclose(model(x=[0.7, 0.5, 2]), exact, atol=3e-5)


def test_a_non_linear_term_from_files(matrix_directory):
    mmwrite("I.mtx", sp.eye_array(BASIS.N))
    mmwrite("M.mtx", M)
    term = rd.Term(lambda u, r: r * u[0] ** 2 * u[1], test="M.mtx", state={"u": ["I.mtx"] * 2})
    u = rd.from_matrices(A0 + A1 + A2, "b.mtx", terms=[term], outputs=C).state(r=9.0)
    np.testing.assert_allclose((A0 + A1 + A2) @ u + 9 * M @ u**3, B, atol=1e-12)
    residual_model = rd.ResidualModel(
        terms=[term], linear=-(A0 + A1 + A2), source="b.mtx", outputs="C.npy"
    )
    np.testing.assert_allclose(residual_model(r=0.0), C @ spsolve(sp.csc_array(A0 + A1 + A2), B))


@pytest.mark.parametrize("name", ["A1.mtx", "A2.npz", "C.npy"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_file_cut_short(matrix_directory, name, fraction):
    contents = (matrix_directory / name).read_bytes()
    (matrix_directory / name).write_bytes(contents[: int(fraction * len(contents))])
    with pytest.raises(rd.InputError, match=rf"Cannot read stiffness\[1\] from {name}"):
        rd.from_matrices([A0, ("k", name)], outputs=C)


@pytest.mark.parametrize(
    ("stiffness", "others", "message"),
    [
        ([A0, ("k", "A3.mtx")], {}, "Cannot read stiffness.1. from A3.mtx"),
        ([A0, ("k", "A1.mat")], {}, "unknown kind. Use Matrix Market"),
        ([A0, ("k", "complex.mtx")], {}, "is complex"),
        ([A0, ("k", "dense.npz")], {}, "scipy.sparse.save_npz"),
        ([A0, ("k", "b.mtx")], {}, r"shape \(289, 1\), but should have \(289, 289\)"),
        ([A0, ("A1.mtx", "k")], {}, "no parameter's name"),
        ([A0, ("k", A1)], {"load": "A1.mtx"}, "must be a vector"),
        ([A0, ("k", A1 + A2)], {"mass": M}, "give time="),
        (("k", A1), {"capacity": M, "time": rd.Time(1), "times": [1]}, "capacity=. .* as mass="),
        (("k", A1), {"source": FIXED_MASK}, "source=. Give it as load="),
        (("k", A1), {"solvr": "direct"}, "solvr=. Did you mean 'solver'"),
        ([A0, A1, A2], {}, "Nothing depends on a parameter"),
        ([("k", laplace.assemble(BASIS))], {}, "Nothing fixes the level"),
        ([A0, ("k[2]", A1 + A2)], {}, r"There is no k\[2\]"),
        ([A0, ("k", A1 + A2)], {}, "is 2 numbers, not one"),
        ([A0, (lambda k: np.exp(k[0]), A1 + A2)], {}, "cannot be traced"),
    ],
)
def test_bad_input(matrix_directory, stiffness, others, message):
    mmwrite("complex.mtx", 1j * A1)
    np.savez("dense.npz", A=np.eye(2))
    with pytest.raises(rd.InputError, match=message):
        rd.from_matrices(stiffness, outputs=C, **others)(k=[1.0, 2.0])


@pytest.mark.parametrize("stored", [None, mass.assemble(BASIS), ("c", mass.assemble(BASIS))])
def test_a_boundary_value_has_no_mass(stored):
    options = {"outputs": sp.eye_array(BASIS.N), "time": rd.Time(0.1, 4), "times": [0.1]}
    parts = [A0, ("k", A1 + A2)], 3.0 * FIXED_MASK
    with pytest.raises(rd.InputError, match="fixed="):
        rd.from_matrices(*parts, mass=stored, **options)
    model = rd.from_matrices(*parts, mass=stored, fixed=np.flatnonzero(FIXED_MASK), **options)
    point = {"k": 1} | ({"c": 2} if isinstance(stored, tuple) else {})
    np.testing.assert_allclose(model(**point)[0, FIXED_MASK], 3)


def test_the_head_of_a_decay_chain_is_no_boundary_value():
    options = {"outputs": np.eye(2), "time": rd.Time(1, 200), "times": [1], "initial": [1, 0]}
    chain = np.array([[1.0, 0], [-1, 0]]), np.array([[0.0, 0], [0, 1]])
    known_rate_model = rd.from_matrices([chain[0], ("b", chain[1])], fixed=[], **options)
    unknown_rate_model = rd.from_matrices([("a", chain[0]), ("b", chain[1])], **options)
    for outputs in (known_rate_model(b=2), unknown_rate_model(a=1, b=2)):
        np.testing.assert_allclose(outputs[0], expm(-chain[0] - 2 * chain[1])[:, 0], 1e-3)
