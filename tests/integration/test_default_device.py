"""Which device compiled code gets when JAX defaults to an accelerator, which is simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import retrodict as rd
from retrodict.inference.settings import Settings, open_context
from retrodict.numerics import backend


@pytest.fixture(autouse=True)
def simulated_accelerator(monkeypatch):
    monkeypatch.setattr(backend, "_has_device_plugin", lambda: True)
    monkeypatch.setattr(backend, "is_on_accelerator", lambda: True)


def is_pinned_to_cpu():
    return jax.config.jax_default_device == jax.devices("cpu")[0]


def build_problem(model):
    return rd.Problem(model, {"k": rd.Normal(0, 1)}, [0.0], rd.GaussianNoise(sd=1))


@pytest.mark.parametrize(("array_size", "expected"), [(10, True), (2**17, False)])
def test_only_a_model_with_large_arrays_keeps_the_accelerator(array_size, expected):
    model = rd.Differentiable(lambda k: jnp.sin(k * np.ones(array_size)).sum(keepdims=True))
    with open_context(build_problem(model), Settings(0)), backend.use_double_precision():
        assert is_pinned_to_cpu() == expected
    assert jax.config.jax_default_device is None


def test_a_black_box_keeps_the_accelerator_except_in_its_calls_of_retrodict():
    def report_devices(k):
        with backend.use_double_precision():
            is_nested_call_pinned = is_pinned_to_cpu()
        return [is_pinned_to_cpu() + 2.0 * is_nested_call_pinned]

    model = rd.BlackBox(report_devices)
    with open_context(build_problem(model), Settings(0)) as context:
        assert context.full.evaluator.compute_outputs(np.zeros((1, 1))) == 2
    assert model(k=0.0) == 2


def test_the_default_device_of_the_user_is_kept():
    with jax.default_device("cpu"), backend.use_double_precision():
        assert jax.config.jax_default_device == "cpu"
