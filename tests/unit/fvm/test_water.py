"""Water and steam against the check values of IAPWS, and relative permeabilities."""

import jax
import numpy as np
import pytest

import retrodict as rd
from retrodict.numerics.backend import use_double_precision

water = rd.fvm.water
KELVIN = 273.15


def sample_states(count):
    """Return the pressures and temperatures of liquid and of steam, dense near boiling."""
    rng = np.random.default_rng(0)
    temperature = rng.uniform(0.1, 350, count)
    boiling_pressure = 1.0001 * water.compute_saturation_pressure(temperature)
    liquid = boiling_pressure + (1e8 - boiling_pressure) * rng.random(count) ** 4, temperature
    pressure = 620 + 16.5e6 * rng.random(count) ** 5
    boiling_temperature = water.compute_saturation_temperature(pressure) + 0.01
    steam = pressure, boiling_temperature + (720 - boiling_temperature) * rng.random(count) ** 4
    return liquid, steam


@pytest.mark.parametrize(
    ("compute_phase", "kelvin", "pressure", "volume", "internal_energy"),
    [
        (water.compute_liquid, 300, 80e6, 0.971180894e-3, 106448.356),
        (water.compute_liquid, 500, 3e6, 0.120241800e-2, 971934.985),
        (water.compute_steam, 300, 3500, 39.4913866, 2411691.60),
        (water.compute_steam, 700, 30e6, 0.542946619e-2, 2468610.76),
    ],
)
def test_equations_match_check_values(compute_phase, kelvin, pressure, volume, internal_energy):
    density, enthalpy = compute_phase(pressure, kelvin - KELVIN)
    assert 1 / density == pytest.approx(volume, rel=1e-8)
    assert enthalpy - pressure / density == pytest.approx(internal_energy, rel=1e-8)


def test_saturation_line_and_viscosity_match_check_values():
    kelvin, pressure = np.array([300, 500, 600]), [3536.58941, 2.63889776e6, 12.3443146e6]
    np.testing.assert_allclose(water.compute_saturation_pressure(kelvin - KELVIN), pressure, 1e-8)
    np.testing.assert_allclose(
        water.compute_saturation_temperature(pressure) + KELVIN, kelvin, 1e-8
    )
    viscosity = water.compute_viscosity([998, 1, 600], np.array([298.15, 433.15, 873.15]) - KELVIN)
    np.testing.assert_allclose(viscosity, [889.735100e-6, 14.538324e-6, 77.430195e-6], 1e-7)


@pytest.mark.parametrize("phase", [0, 1])
def test_tables_match_equations(phase):
    pressure, temperature = sample_states(2000)[phase]
    density = (water.compute_liquid, water.compute_steam)[phase](pressure, temperature).density
    state = water.compute_state(pressure, water.compute_enthalpy(pressure, temperature))
    np.testing.assert_array_equal(state.saturation[:, phase], 1)
    np.testing.assert_allclose(state.temperature + KELVIN, temperature + KELVIN, 1e-6)
    np.testing.assert_allclose(state.density[:, phase], density, 5e-6)
    expected_viscosity = water.compute_viscosity(density, temperature)
    np.testing.assert_allclose(state.viscosity[:, phase], expected_viscosity, 5e-6)


def test_mixture_boils_at_the_saturation_temperature():
    pressure = np.geomspace(620, 16.5e6, 200)
    state = water.compute_state(pressure, water.compute_enthalpy(pressure, saturation=0.4))
    boiling = water.compute_saturation_temperature(pressure)
    np.testing.assert_allclose(state.temperature, boiling, atol=1e-4)
    np.testing.assert_allclose(state.saturation[:, 1], 0.4, 1e-6)
    expected_steam = water.compute_steam(pressure, boiling)
    np.testing.assert_allclose(state.density[:, 1], expected_steam.density, 5e-6)
    np.testing.assert_allclose(state.enthalpy[:, 1], expected_steam.enthalpy, 1e-8)


@pytest.mark.parametrize("saturation", [0, 1])
def test_state_is_continuous_at_a_phase_boundary(saturation):
    pressure = np.geomspace(1e5, 16.5e6, 50)
    enthalpy = water.compute_enthalpy(pressure, saturation=saturation)
    below, above = (water.compute_state(pressure, enthalpy + offset) for offset in (-1e-7, 1e-7))
    for first, second in zip(below, above, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-11, atol=1e-9 * first.max())


def test_state_is_nan_outside_its_range():
    state = water.compute_state([100, 2e8, 2e7, 1e6, 9e7, np.nan], [2e6, 1e6, 2e6, 5e6, 0, 1e6])
    assert all(np.isnan(values).all() for values in state)
    assert np.isnan(water.compute_enthalpy([2e7, 1e6], saturation=[0.5, 1.5])).all()
    with pytest.raises(rd.InputError, match="either temperature or saturation"):
        water.compute_enthalpy(1e6)


@pytest.mark.slow
def test_equations_match_coolprop():
    coolprop = pytest.importorskip("CoolProp.CoolProp")
    phases = water.compute_liquid, water.compute_steam
    for compute_phase, (pressure, temperature) in zip(phases, sample_states(500), strict=True):
        density, enthalpy, viscosity = (
            coolprop.PropsSI(name, "P", pressure, "T", temperature + KELVIN, "IF97::Water")
            for name in "DHV"
        )
        np.testing.assert_allclose(compute_phase(pressure, temperature), [density, enthalpy], 1e-8)
        np.testing.assert_allclose(water.compute_viscosity(density, temperature), viscosity, 1e-8)


def test_corey_curves_have_their_closed_form():
    liquid, gas = rd.fvm.compute_corey_permeabilities(np.array([0.1, 0.55, 0.95]), 0.2, 0.1)
    np.testing.assert_allclose([liquid, gas], [[0, 1 / 16, 1], [1, 3 / 16, 0]])


def test_van_genuchten_curves_have_their_closed_form_and_finite_derivatives():
    compute = rd.fvm.compute_van_genuchten_permeabilities
    saturation = np.array([0.1, 0.2, 0.62, 0.9, 1])
    liquid, gas = compute(saturation, 0.5, 0.2, 0.1)
    np.testing.assert_allclose(liquid, [0, 0, np.sqrt(0.6) * 0.2**2, 1, 1])
    np.testing.assert_allclose(liquid + gas, 1)
    differentiate = jax.grad(lambda *arguments: compute(*arguments)[0].sum(), (0, 1, 2, 3))
    with use_double_precision():
        gradients = jax.jit(differentiate)(saturation, 0.5, 0.2, 0.1)
    assert np.isfinite(np.hstack(jax.device_get(gradients))).all()
