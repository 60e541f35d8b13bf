"""The behaviour that every composition of a reduced model's parts shares."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import VERSION_1
from stored_physics import cubic, flux, heating, inlet, squared, storing

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.models.pde.physics import Observation
from retrodict.numerics.backend import use_double_precision
from retrodict.reduction.state_maps import NO_STATE

PHYSICS = [cubic, flux, storing, heating, inlet, squared]
MODEL_CLASSES = {
    "rod": rd.ReducedModel,
    "joint": rd.JointModel,
    "in-time": rd.ReducedTrajectory,
    "joint-in-time": rd.JointModel,
}
STEADY_POINTS = {"k": np.array([7.0, 8.5])}
TRANSIENT_POINTS = {"k": np.array([0.4, 0.45]), "q": np.array([2.2, 2.0])}


def load_stored_model(name):
    return rd.load(VERSION_1 / f"{name}.npz", physics=PHYSICS)


def select_point(points, index):
    return {name: values[index] for name, values in points.items()}


def reverse_layout(layout):
    return Layout(layout.items[::-1])


def replace_nan(y):
    return jnp.nan_to_num(y)


@pytest.fixture(scope="module", params=MODEL_CLASSES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return load_stored_model(name)


@pytest.fixture
def points(name):
    return TRANSIENT_POINTS if name.endswith("in-time") else STEADY_POINTS


def test_class_sizes_and_repr_agree(name, model):
    assert type(model) is MODEL_CLASSES[name]
    expected_sizes = {"rank": model.rank} if name.startswith("joint") else {}
    expected_sizes |= {"modes": model.modes, "points": model.points, "unknowns": len(model.basis)}
    assert model.sizes == expected_sizes
    assert model.basis.shape[1] == model.modes
    assert repr(model).startswith(f"<{type(model).__name__}: ")
    assert f"{model.modes} modes and {model.points} points" in repr(model)


def test_a_call_equals_a_row_of_many(model, points):
    for index, expected in enumerate(model.many(**points)):
        outputs = model(**select_point(points, index))
        assert outputs.shape == model.shape
        np.testing.assert_allclose(outputs.ravel(), expected, rtol=1e-7, equal_nan=False)


@pytest.mark.slow_cases("joint-in-time")
def test_a_state_equals_a_row_and_a_column_of_the_batch(model, points):
    x = model.layout.pack(points, "points", is_batch=True)
    with use_double_precision():
        states, columns = model.solve_states(x), model.solve_state_columns(x)
    assert states.shape == (len(x), model.sizes["unknowns"])
    np.testing.assert_allclose(columns, states.T, equal_nan=False)
    np.testing.assert_allclose(model.state(**select_point(points, 1)), states[1], atol=1e-8)


@pytest.mark.slow_cases("joint-in-time")
def test_the_compiled_model_equals_the_direct_one_in_another_layout(model, points):
    layout, expected = reverse_layout(model.layout), model.many(**points)
    x = layout.pack(points, "points", is_batch=True)
    with use_double_precision():
        compiled = model.compile_model(layout)
        traced = jax.jit(compiled.function)(compiled.arrays, x[0])
        np.testing.assert_array_equal(compiled.outputs(x), expected)
    assert compiled.shape == model.shape
    np.testing.assert_allclose(traced, expected[0], rtol=1e-7, equal_nan=False)


def test_a_saved_model_loads_with_the_same_outputs_and_diagnostics(model, points, tmp_path):
    replace(model, notes=("A note.",)).save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=PHYSICS)
    assert (type(loaded), loaded.sizes, loaded.errors) == (type(model), model.sizes, model.errors)
    assert loaded.notes == ("A note.",)
    np.testing.assert_equal(loaded.spectra, model.spectra)
    np.testing.assert_array_equal(loaded.many(**points), model.many(**points))


def test_a_pickle_omits_the_compiled_solver(model, points):
    model.many(**points)
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)


def test_a_failed_solve_is_nan_in_a_batch_and_raises_in_a_call(model, points, monkeypatch):
    x = model.layout.pack(points, "points", is_batch=True)
    compute_inputs = type(model.parameter_map).compute_inputs

    def compute_failing_inputs(parameter_map, rows):
        """Return the solver's inputs, with NaN for the second of `points`."""
        failure_mask = (rows == x[1]).all(axis=1, keepdims=True)
        return np.where(failure_mask, np.nan, compute_inputs(parameter_map, rows))

    monkeypatch.setattr(type(model.parameter_map), "compute_inputs", compute_failing_inputs)
    for evaluate in (model, model.state):
        with pytest.raises(rd.SolveError, match="no solution at"):
            evaluate(**select_point(points, 1))
    with use_double_precision():
        assert model.solve_state_columns(x).shape[1] == 1
    outputs = model.many(**points)
    assert np.isfinite(outputs[0]).all()
    assert np.isnan(outputs[1]).all()


def test_an_observation_function_does_not_hide_a_failed_solve(model):
    output_map = replace(model.output_map, observation=Observation(replace_nan, (), model.layout))
    leading_shape = (2,) * (len(output_map.linear_shape) - 1)
    a = np.full((*leading_shape, model.modes), np.nan)
    assert np.isnan(output_map.compute_data(jnp.asarray(a), np.ones(model.layout.size))).all()


def test_the_domain_contains_the_training_region_only(name, model, points):
    x = model.layout.pack(select_point(points, 0), "point")
    if name == "in-time":  # this file does not record the range of its snapshots
        assert model.domain is None
        model = replace(
            model, solver=replace(model.solver, snapshot_extent=np.array([x / 2, 2 * x]))
        )
    assert not model.domain.describe_violation(x)
    assert model.domain.describe_violation(1e6 * x)


def test_a_reordered_joint_model_is_saved_in_the_order_of_its_solver(tmp_path):
    model = load_stored_model("joint-in-time")
    reordered = model.with_layout(reverse_layout(model.layout))
    expected = model.many(**TRANSIENT_POINTS)
    np.testing.assert_allclose(reordered.many(**TRANSIENT_POINTS), expected, equal_nan=False)
    reordered.save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=PHYSICS)
    assert loaded.layout == model.layout
    np.testing.assert_array_equal(loaded.many(**TRANSIENT_POINTS), expected)


def test_a_gradient_model_is_stored_in_its_own_section(tmp_path):
    model = load_stored_model("joint")
    output_map = replace(model.output_map, offset=model.output_map.offset + 1)
    gradient_model = replace(model, output_map=output_map, state_map=NO_STATE, notes=("Coarse.",))
    replace(model, gradient_model=gradient_model).save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as file:
        assert {"guide.offset", "guide.core.linear", "guide.values0", "guide.mean"} <= set(file)
        assert "guide.coordinates.duals" not in file
    loaded = rd.load(tmp_path / "model.npz", physics=PHYSICS).gradient_model
    assert (loaded.notes, loaded.gradient_model, loaded.mean.size) == (("Coarse.",), None, 0)
    np.testing.assert_array_equal(loaded.output_map.offset, output_map.offset)
