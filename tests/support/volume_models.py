"""Small finite-volume models, and a comparison of a model's derivatives with differences."""

import jax.numpy as jnp
import numpy as np

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision


def compute_diffusive_flux(u, conductivity, distance, distances):
    return rd.fvm.compute_harmonic_mean(conductivity, distances) * (u[0] - u[1]) / distance


def build_rod(cell_count=10, **arguments):
    """Return heat conduction on the unit interval, with parameters `k` and `heating`."""
    defaults = {
        "flux": compute_diffusive_flux,
        "properties": {"conductivity": "k"},
        "sources": [lambda heating: heating],
        "fixed": {"x_min": 0},
        "sensors": rd.fvm.Sensor("u", points=[0.25, 0.55, 0.95]),
    }
    grid = rd.fvm.build_grid(x=np.linspace(0, 1, cell_count + 1))
    return rd.fvm.build_model(grid, **defaults | arguments)


def build_tracer_model(**arguments):
    """Return a compressible flow that carries a tracer, with a parameter in every function."""

    def compute_flux(density, tracer, log_k, distance, distances):
        conductivity = rd.fvm.compute_harmonic_mean(jnp.exp(log_k), distances)
        velocity = conductivity * (density[0] - density[1]) / distance
        mass = rd.fvm.select_upwind(density, velocity) * velocity
        diffusion = 0.1 * (tracer[0] - tracer[1]) / distance
        return mass, mass * rd.fvm.select_upwind(tracer, velocity) + diffusion

    def compute_injection(t, rate):
        return rate * (1 + 3.0 * (t > 0)), 2.0 * rate * (t > 0)

    defaults = {
        "unknowns": ["head", "tracer"],
        "properties": {"density": lambda head: jnp.exp(head)},
        "storage": lambda density, tracer, porosity: porosity * density * jnp.array([1, tracer]),
        "flux": compute_flux,
        "fields": ["log_k"],
        "sources": [rd.fvm.Source(compute_injection, points=[0.1, 0.1])],
        "fixed": {"x_max": {"head": lambda level, position: level * position[1], "tracer": 0.5}},
        "sensors": rd.fvm.Sensor(lambda density, tracer, level: level + density * tracer),
        "time": rd.Time(1, 4),
        "times": [0, 0.4, 1],
    }
    grid = rd.fvm.build_grid(x=[0, 0.3, 0.5, 1], y=[0, 0.4, 1])
    return rd.fvm.build_model(grid, **defaults | arguments)


TRACER_PARAMETERS = {
    "log_k": np.array([[0.1, -0.3], [0.5, 0], [-0.2, 0.4]]),
    "porosity": 0.7,
    "rate": 0.6,
    "level": 0.3,
}


def assert_derivatives_match_differences(model, parameters, step=1e-6, tolerance=1e-6):
    """Compare a tangent and an adjoint with a central difference along a random direction."""
    layout, rng = Layout.from_values(parameters), np.random.default_rng(0)
    x, equations = layout.pack(parameters, "parameters"), model.get_equations(layout)
    direction = (np.abs(x) + (x == 0)) * rng.standard_normal(len(x))
    with use_double_precision():
        linearisation = equations.linearise_model(x)
        above, below = (equations.linearise_model(x + h * direction).y for h in (step, -step))
        scale = np.abs(linearisation.y) + 1e-3 * np.abs(linearisation.y).max()
        expected = (above - below) / (2 * step) / scale
        tangent = linearisation.apply_jacobian(direction) / scale
        weights = rng.standard_normal(len(scale))
        gradient = linearisation.apply_adjoint(weights / scale)
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(tangent, expected, atol=tolerance * np.abs(expected).max())
    np.testing.assert_allclose(gradient @ direction, weights @ tangent, rtol=1e-8)
