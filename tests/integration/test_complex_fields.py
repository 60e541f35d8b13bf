"""Complex unknowns, on problems in the frequency domain."""

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from box_meshes import build_box, compute_rate
from complex_duct import (
    FREQUENCY,
    SITES,
    absorb_wave,
    build_duct,
    compute_gradient_flux,
    compute_plane_wave,
    compute_wave_source,
)
from problems import make_problem
from scipy.special import kv

import retrodict as rd
from retrodict.fem import Average, Outflow, Points
from retrodict.numerics.complex_lu import ComplexLU


@pytest.mark.slow_cases("1")
@pytest.mark.parametrize("order", [1, 2])
def test_an_oblique_wave_converges_at_the_elements_rate(order):
    wavevector, errors = 5 * np.array([0.8, 0.6]), []
    points = np.random.default_rng(0).random((200, 2))

    def compute_wave(position):
        return jnp.exp(1j * position @ wavevector)

    for count in (16 // order, 32 // order):
        model = build_duct(
            build_box(count, count),
            order=order,
            fixed={("x0", "y0", "y1"): compute_wave},
            inflow={"x1": lambda u: 4j * u},
            sensors=points,
        )
        errors.append(model(c=FREQUENCY / 5) - np.exp(1j * points @ wavevector))
    assert compute_rate(*errors) == pytest.approx(order + 1, abs=0.25)


def test_readings_and_sensitivities_are_complex():
    model = build_duct(sensors=[Points(SITES), Average(), Outflow("x0"), Outflow("x1")])
    ends, slope = compute_plane_wave(1.0, np.array([0, 1])), 1j * FREQUENCY
    expected = [*compute_plane_wave(1.0), np.diff(ends)[0] / slope, *(slope * ends * [1, -1])]
    np.testing.assert_allclose(model(c=1.0), expected, rtol=1e-3)
    derivatives = model.sensitivities(c=1.0)["c"][:4]
    np.testing.assert_allclose(derivatives, -slope * SITES * expected[:4], rtol=1e-3)
    readings = rd.fem.sensors(model, [0.5]) @ model.state(c=1.0)
    np.testing.assert_allclose(readings, compute_plane_wave(1.0, 0.5), rtol=1e-3)
    assert list(model.geometry.vertex_dofs) == ["u.real", "u.imag"]


def test_observe_gives_amplitude_and_phase():
    model = build_duct(observe=lambda y: jnp.stack([jnp.abs(y), jnp.angle(y)]))
    exact = compute_plane_wave(1.0)
    np.testing.assert_allclose(model(c=1.0), np.r_[abs(exact), np.angle(exact)], atol=1e-3)


@pytest.mark.slow
def test_oscillatory_pumping_matches_the_bessel_function():
    half_axis = np.r_[0, np.geomspace(0.02, 12, 26)]
    axis = np.r_[-half_axis[:0:-1], half_axis]
    mesh = rd.fem.mesh(
        skfem.MeshTri.init_tensor(axis, axis), boundaries={"far": lambda x: x[0] == x[0]}
    )
    radii = np.array([0.5, 1, 2])
    model = build_duct(
        mesh,
        source=lambda u, c, storage: -storage * c * u,
        constants={"storage": 1j},
        fixed={"far": 0},
        inflow=None,
        points=rd.fem.PointSource((0, 0), 2 - 1j),
        sensors=radii[:, None] * [0.6, 0.8],
    )
    exact = (2 - 1j) / (2 * np.pi) * kv(0, np.sqrt(2j) * radii)
    np.testing.assert_allclose(model(c=2.0), exact, rtol=3e-3)


@pytest.mark.slow
def test_a_complex_vector_carries_damped_waves_of_two_speeds():
    def compute_flux(grad_u, mu):
        return -mu * (1 + 0.1j) * (2 * jnp.trace(grad_u) * jnp.eye(2) + grad_u + grad_u.T)

    moduli = np.array([4, 1]) * (1 + 0.1j)

    def compute_waves(position):
        return jnp.exp(-5j * position[0] / np.sqrt(moduli))

    model = rd.fem.pde(
        build_box(10, 4),
        unknowns={"u": "complex vector"},
        order=2,
        flux=compute_flux,
        source=lambda u: 25 * u,
        fixed={("x0", "x1", "y0", "y1"): compute_waves},
        sensors=[Points([(0.4, 0.5)]), Points([(0.4, 0.5)], component=1)],
    )
    exact = np.exp(-2j / np.sqrt(moduli))
    np.testing.assert_allclose(model(mu=1.0), exact[[0, 1, 1]], atol=2e-3)


@pytest.mark.slow
def test_a_real_unknown_reads_a_complex_one():
    model = rd.fem.pde(
        build_box(40),
        unknowns={"u": "complex", "heat": "scalar"},
        order=2,
        flux={"u": compute_gradient_flux, "heat": lambda grad_heat: -grad_heat},
        source={"u": compute_wave_source, "heat": lambda u: (u * u.conj()).real},
        fixed={"u": {"x0": 1 + 2j}, "heat": {"x0": 0}},
        inflow={"u": {"x1": absorb_wave}},
        sensors=[Points([1.0], "heat"), Points([0.5], "u")],
        observe=lambda y: jnp.abs(y),
    )
    np.testing.assert_allclose(model(c=1.0), [5 / 2, np.sqrt(5)], rtol=1e-3)


@pytest.mark.parametrize("order", [1, 2])
def test_only_an_unresolved_wave_is_refused(order):
    model = build_duct(build_box(40 // order), order=order)
    for node_count in (50, 5):
        assert np.isfinite(model(c=node_count * FREQUENCY / (80 * np.pi))).all()
    for node_count in (3.5, 2, 0.3):
        with pytest.raises(rd.SolveError, match=f"it has {node_count} nodes in a wavelength"):
            model(c=node_count * FREQUENCY / (80 * np.pi))


def test_cells_may_be_long_across_a_wave():
    mesh = build_box(100, 1, mesh_type=skfem.MeshQuad)
    model = build_duct(mesh, order=1, sensors=[(0.4, 0.3)])
    np.testing.assert_allclose(model(c=1.0), compute_plane_wave(1.0, 0.4), rtol=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time": rd.Time(1), "times": [1]}, "for the frequency domain"),
        ({"bounds": {"u": (0, 1)}}, "a complex value cannot have bounds"),
        ({"fixed": {"x0": complex(1, np.nan)}}, "must be a finite number"),
        ({"sensors": Points(SITES, component=0)}, "'u' is no vector"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(rd.InputError, match=message):
        build_duct(**changes)


def test_complex_matrices_match_a_complex_solve(tmp_path):
    rng = np.random.default_rng(0)
    stiffness, loss, outputs = rng.standard_normal((3, 5, 5, 2)) @ [1, 1j]
    np.save(tmp_path / "loss.npy", loss)
    model = rd.from_matrices(
        [stiffness, (2j, np.eye(5)), (lambda c: c + 1j * c**2, tmp_path / "loss.npy")],
        [outputs[0], (lambda c: 1j * c, outputs[1])],
        outputs=outputs[2:],
        dtype=complex,
    )
    matrix = stiffness + 2j * np.eye(5) + (3 + 9j) * loss
    exact = np.linalg.solve(matrix, outputs[0] + 3j * outputs[1])
    np.testing.assert_allclose(model.state(c=3.0).view(complex), exact)
    np.testing.assert_allclose(model(c=3.0), outputs[2:] @ exact)


@pytest.mark.slow
@pytest.mark.parametrize("nonlinearity", [0, 1])
def test_the_complex_factorisation_agrees_with_the_real_one(nonlinearity):
    def compute_source(u, c):
        return 1e9 * (compute_wave_source(u, c) + nonlinearity * u * (u * u.conj()))

    parts = {
        "flux": lambda grad_u: -1e9 * grad_u,
        "source": compute_source,
        "inflow": {"x1": lambda u, c: 1e9 * absorb_wave(u, c)},
        "sensors": [(0.3, 0.6), Outflow("x0")],
    }
    models = [build_duct(build_box(11, 11), solver=solver, **parts) for solver in (None, "direct")]
    assert isinstance(models[0].form.solver, ComplexLU)
    np.testing.assert_allclose(*(model(c=2.0) for model in models), rtol=1e-8)
    problem = make_problem(models[0], {"c": rd.Normal(2, 0.1)}, [1j, 0], [1, 1e9])
    assert rd.check_derivatives(problem).passed
