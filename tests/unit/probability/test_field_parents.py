"""Fields whose mean, sd or length is another parameter."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skfem

import retrodict as rd
from retrodict.numerics.backend import use_double_precision
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.priors import Fixed

LINE = np.linspace(0.1, 1, 12)
MESH = skfem.MeshTri.init_circle(2)
GRID = (np.linspace(0, 1, 5), np.linspace(0, 2, 4))
PARENTS = {
    "s": rd.LogNormal(2, 0.3),
    "m": rd.Normal(1, 0.5),
    "along": rd.LogNormal(0.8, 0.4),
    "across": rd.Uniform(0.3, 0.7),
}
# Each field's class, location, length and other arguments.
CASES = {
    "matern on a line": (rd.Matern, LINE, "along", {}),
    "matern of power 1": (rd.Matern, LINE, "along", {"nu": 0.5}),
    "matern of power 3": (rd.Matern, GRID, "along", {"nu": 2, "robin": 0.7}),
    "matern of power 4": (rd.Matern, LINE, "along", {"nu": 3.5, "rescale": False}),
    "anisotropic matern": (rd.Matern, MESH, ("along", "across"), {"angle": 30, "log": True}),
    "matern with one known length": (rd.Matern, GRID, (0.5, "along"), {"bounds": (0, 3)}),
    "kernel": (rd.KernelField, GRID, ("along", "across"), {"angle": 20, "kernel": 1.5}),
    "user's kernel": (rd.KernelField, LINE, "along", {"kernel": lambda d: np.exp(-(d**1.5))}),
    "brownian": (rd.Brownian, LINE, "along", {"log": True}),
}


def build_joint(name):
    field_class, where, length, options = CASES[name]
    return JointPrior(
        {"g": field_class(where, sd="s", length=length, mean="m", **options)} | PARENTS
    )


def differentiate_transform(joint, z):
    """Return dx/dz at one `z` by central differences."""
    steps = 1e-5 * np.eye(len(z))
    return (joint.transform_latent(z + steps) - joint.transform_latent(z - steps)).T / 2e-5


@pytest.mark.parametrize("name", CASES)
def test_the_field_equals_one_with_the_parents_values(name):
    field_class, where, length, options = CASES[name]
    joint = build_joint(name)
    z = 0.5 * np.random.default_rng(0).standard_normal(joint.dim)
    values = joint.layout.unpack(joint.transform_latent(z))
    lengths = (
        values[length] if isinstance(length, str) else [values.get(term, term) for term in length]
    )
    fixed_field = field_class(where, sd=values["s"], length=lengths, mean=values["m"], **options)
    expected = fixed_field.transform_latent(z[: fixed_field.sites.size])
    # Matérn's normalisation is interpolated in the length.
    np.testing.assert_allclose(values["g"].ravel(), expected, rtol=3e-3, atol=3e-3)


@pytest.mark.parametrize("name", CASES)
def test_the_jacobian_inverse_and_determinant_match_differences(name):
    joint = build_joint(name)
    z = 0.5 * np.random.default_rng(1).standard_normal((2, joint.dim))
    expected = np.array([differentiate_transform(joint, row) for row in z])
    np.testing.assert_allclose(joint.compute_jacobian(z), expected, atol=1e-6, rtol=1e-5)
    tangents = joint.linearise_transform(z[0]).apply_jacobian(np.eye(joint.dim))
    np.testing.assert_allclose(tangents.T, expected[0], atol=1e-6, rtol=1e-5)
    np.testing.assert_allclose(joint.invert_transform(joint.transform_latent(z)), z, atol=1e-6)
    assert np.ptp(np.linalg.slogdet(expected)[1] - joint.compute_log_determinant(z)) < 1e-4


def test_the_normalisation_is_accurate_and_independent_of_earlier_lengths():
    def compute_root(field, length):
        return field.condition({"length": np.array([length])}).apply_root(np.eye(MESH.nvertices))

    field, lengths = rd.Matern(MESH, sd=1, length="length"), np.geomspace(0.05, 20, 15)
    roots = [compute_root(field, length) for length in lengths]
    np.testing.assert_allclose(np.linalg.norm(roots, axis=1), 1, atol=1e-3)
    for other in rd.Matern(MESH, sd=1, length="length"), pickle.loads(pickle.dumps(field)):
        np.testing.assert_array_equal(compute_root(other, lengths[7]), roots[7])


@pytest.mark.slow
def test_the_transform_is_traceable_and_differentiable():
    joint = build_joint("anisotropic matern")
    z = 0.5 * np.random.default_rng(2).standard_normal((2, joint.dim))
    with use_double_precision():
        x = jax.jit(joint.transform_latent)(jnp.asarray(z))
        jacobians = jax.jit(jax.vmap(jax.jacrev(joint.transform_latent)))(jnp.asarray(z))
    np.testing.assert_allclose(x, joint.transform_latent(z), rtol=1e-9)
    np.testing.assert_allclose(jacobians, joint.compute_jacobian(z), atol=1e-8)


def test_fixed_parents_give_the_field_with_those_numbers():
    field = rd.Matern(LINE, sd="s", length="length", log=True)
    joint = JointPrior({"g": field, "s": Fixed(2), "length": Fixed(0.5)})
    z = np.random.default_rng(3).standard_normal(len(LINE))
    assert joint.hierarchy is None
    expected = rd.Matern(LINE, sd=2, length=0.5, log=True).transform_latent(z)
    np.testing.assert_array_equal(joint.transform_latent(z), expected)


def test_the_parents_names_identify_the_prior():
    fields = [rd.Brownian(LINE, **{key: name}) for key in ("sd", "mean", "length") for name in "ab"]
    assert len({field.kind for field in fields}) == len(fields)
    assert "sd='a'" in repr(fields[0])


@pytest.mark.parametrize(
    ("arguments", "parent", "message"),
    [
        ({"sd": "p"}, rd.Normal(1, 1), "sd is 'p', which must be positive"),
        ({"length": "p"}, rd.Uniform(-1, 1), "length is 'p', which must be positive"),
        ({"length": "p"}, rd.Uniform(0, [1, 2]), "Name a parameter for each axis"),
        ({"length": "p"}, Fixed(-1.0), "length"),
        ({"mean": "p"}, rd.Normal(np.zeros(3), 1), r"has shape \(3,\), but the field"),
        ({"mean": "q"}, rd.Normal(0, 1), "names 'q'"),
        ({"length": ("p", 1, 2)}, rd.Uniform(0, 1), "one for each of the 2 axes"),
    ],
)
def test_an_unsuitable_parent_is_refused(arguments, parent, message):
    with pytest.raises(rd.InputError, match=message):
        JointPrior({"g": rd.Matern(GRID, **{"sd": 1, "length": 1} | arguments), "p": parent})


def test_a_field_with_parents_has_no_draws_of_its_own():
    with pytest.raises(rd.InputError, match="depends on the parameter 's'"):
        rd.Brownian(LINE, sd="s").sample()


def test_a_large_dense_field_refuses_an_unknown_length():
    with pytest.raises(rd.InputError, match=r"with an unknown length .* limited to 1,500"):
        rd.KernelField(np.arange(1501.0), sd=1, length="length")
