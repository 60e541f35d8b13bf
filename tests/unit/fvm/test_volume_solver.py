"""The solver of finite-volume models: pivoting, continuation, block products and shared code."""

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
from volume_models import (
    TRACER_PARAMETERS,
    assert_derivatives_match_differences,
    build_rod,
    build_tracer_model,
)

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.synchronous import SynchronousFunction

pytestmark = pytest.mark.slow
Sensor, Source = rd.fvm.Sensor, rd.fvm.Source


def test_zero_diagonal_falls_back_on_pivoting():
    """The equations are u₁ = level and −u₀ = level."""
    model = rd.fvm.build_model(
        rd.fvm.build_grid(x=[0, 1, 2]),
        storage=lambda u: 0 * u,
        flux=lambda u: u[0] + u[1],
        sources=Source(lambda u, sign, level: sign * u + level, properties={"sign": [1, -1]}),
        sensors=Sensor("u", times=1),
        time=rd.Time(1, 1),
    )
    np.testing.assert_allclose(model(level=3.0), [-3, 3])
    assert_derivatives_match_differences(model, {"level": 3.0})


def test_hard_step_is_continued_instead_of_cut():
    """Newton's method diverges on arctan from this far, and a cut would change the solution."""
    model = build_rod(
        storage=lambda u: 1e-3 * u,
        sources=[lambda u, heating: jnp.arctan(heating - u)],
        fixed={},
        time=rd.Time(1, 1),
        times=1,
    )
    u = model(k=0.1, heating=30.0)
    np.testing.assert_allclose(1e-3 * u, np.arctan(30 - u), rtol=1e-8)


def test_continuation_passes_a_fold_to_the_stable_state():
    """Just past the fold at level 2, the only root of level + 3u − u³ is above 2."""
    model = build_rod(
        storage=lambda u: u,
        sources=[lambda u, level: level + 3 * u - u**3],
        fixed={},
        initial=-2,
    ).with_warm_start(k=1.0, level=1.99)
    assert model(k=1.0, level=1.995).max() < -1
    np.testing.assert_allclose(model(k=1.0, level=2.001), np.roots([1, 0, -3, -2.001]).real.max())


def test_block_products_match_single_ones():
    model, layout = build_tracer_model(from_steady=True), Layout.from_values(TRACER_PARAMETERS)
    with use_double_precision():
        linear = model.get_equations(layout).linearise_model(layout.pack(TRACER_PARAMETERS, "x"))
        weights = np.eye(len(linear.y))
        expected = np.array(list(map(linear.apply_adjoint, weights)))
        rows = linear.apply_adjoint_block(weights)
        np.testing.assert_allclose(rows, expected, atol=1e-12)
        np.testing.assert_array_equal(linear.apply_adjoint_block(weights[3:6]), rows[3:6])
        columns = linear.apply_jacobian_block(np.eye(layout.size))
    np.testing.assert_allclose(columns.T, expected, atol=1e-12)
    wide = model.observing(Sensor("tracer", cells=0), times=[0.4, 1])  # which takes adjoints
    tall = model.observing(Sensor("tracer"), times=[0.4, 1]).sensitivities(**TRACER_PARAMETERS)
    for name, values in wide.sensitivities(**TRACER_PARAMETERS).items():
        np.testing.assert_allclose(values, tall[name][::6], atol=1e-12)


def test_pickled_model_and_reordered_parameters_do_not_recompile_the_equations(monkeypatch):
    model = build_tracer_model(time=rd.Time(1, 5), fixed={"y_max": {"head": "level"}})
    expected = model.sensitivities(**TRACER_PARAMETERS)
    restored, shapes = cloudpickle.loads(cloudpickle.dumps(model)), []
    compile_executable = SynchronousFunction._compile_executable

    def record_compilation(self, *arrays):
        shapes.append(arrays[0].shape)
        return compile_executable(self, *arrays)

    monkeypatch.setattr(SynchronousFunction, "_compile_executable", record_compilation)
    actual = restored.sensitivities(**dict(reversed(TRACER_PARAMETERS.items())))
    assert model.sampled_shape in shapes
    assert min(map(len, shapes)) > 1  # the functions of the equations take a packed vector
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-14)


def test_infiltration_into_dry_soil_conserves_water_with_exact_derivatives():
    """Richards's equation in the head, for the soil of Celia et al. (1990), in cm and s."""

    def compute_saturation(head, alpha):
        return (1 + (alpha * jnp.minimum(head, -1e-9)) ** 2) ** -0.5

    def compute_flux(head, position, conductivity, distance):
        drop = head[0] + position[0] - head[1] - position[1]
        return rd.fvm.select_upwind(conductivity, drop) * drop / distance

    model = rd.fvm.build_model(
        rd.fvm.build_grid(z=np.linspace(-100, 0, 51)),
        unknowns="head",
        properties={
            "saturation": compute_saturation,
            "water": lambda saturation: 0.102 + 0.266 * saturation,
            "conductivity": lambda saturation, k: (
                k * rd.fvm.compute_van_genuchten_permeabilities(saturation, 0.5, 0, 0)[0]
            ),
        },
        storage=lambda water: water,
        flux=compute_flux,
        sources=Source(lambda rain: rain, boundary="z_max"),
        initial=-1e4,
        time=rd.Time(2e4, 20),
        sensors=Sensor("water", times=[0, 2e4]),
    )
    parameters = {"alpha": 0.0335, "k": 0.00922, "rain": 3e-4}
    initial, final = model(**parameters)
    assert 2 * (final - initial).sum() == pytest.approx(6, rel=1e-9)
    assert final[-1] > 0.2 > 0.11 > final[0]
    assert_derivatives_match_differences(model, parameters, tolerance=1e-5)
