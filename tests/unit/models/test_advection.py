"""An advected unknown is either accurate or refused: oscillations never go unreported."""

import pickle

import numpy as np
import pytest
import skfem
from scipy.special import erfc

import retrodict as rd
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision

X = np.linspace(0, 1, 21)
BOUNDARIES = {"inlet": lambda x: x[0] == 0, "outlet": lambda x: x[0] == 1}


def compute_total_flux(u, grad_u, d):
    return u - d * grad_u


def compute_diffusive_flux(grad_u, d):
    return -d * grad_u


def compute_advection(grad_u):
    return -grad_u[0]


def build_channel_model(cells, **parts):
    mesh = rd.fem.mesh(np.linspace(0, 1, cells + 1), boundaries=BOUNDARIES)
    return rd.fem.pde(mesh, sensors=X, **parts)


@pytest.mark.parametrize(
    ("order", "parts"),
    [
        (1, {"flux": compute_total_flux}),
        (2, {"flux": compute_diffusive_flux, "source": compute_advection}),
    ],
)
def test_a_thin_layer_is_refused_with_the_length_that_cures_it(order, parts):
    parts = parts | {"order": order, "fixed": {"inlet": 0, "outlet": 1}}
    model = pickle.loads(pickle.dumps(build_channel_model(20, **parts)))
    message = rf"near \(0\.9\d+\), at d=0.005: .* 0.05 long.* at most {0.01 * order} long"
    with pytest.raises(rd.SolveError, match=message):
        model(d=0.005)
    with pytest.raises(rd.SolveError, match=message), use_double_precision():
        model.get_equations(Layout.from_values({"d": 0})).linearise_model(np.array([0.005]))
    np.testing.assert_allclose(
        build_channel_model(100 // order, **parts)(d=0.005), X == 1, atol=1e-3
    )


def test_a_smooth_solution_passes_on_long_cells():
    outlet = {"outlet": lambda u: -u}
    model = build_channel_model(
        20, flux=compute_total_flux, source=lambda u: -2 * u, fixed={"inlet": 1}, inflow=outlet
    )
    np.testing.assert_allclose(model(d=1e-4), np.exp(-2 * X), atol=3e-3)


def test_a_steep_conductivity_is_no_flow():
    fixed = {"inlet": 0.1, "outlet": 1}
    model = build_channel_model(
        20, flux=lambda u, grad_u, d: -d * u**3 * grad_u, fixed=fixed, initial=0.5
    )
    np.testing.assert_allclose(model(d=1), (1e-4 + (1 - 1e-4) * X) ** 0.25, atol=0.06)


def test_a_front_is_tested_when_it_is_read():
    steps = np.r_[np.linspace(0, 0.4, 161), np.linspace(0.42, 3, 130)]
    timing = {"time": rd.Time(3, steps), "times": [0.4, 3]}
    model = build_channel_model(
        50, flux=compute_diffusive_flux, source=compute_advection, fixed={"inlet": 1}, **timing
    )
    width = 2 * np.sqrt(0.005 * 0.4)
    ogata_banks = (erfc((X - 0.4) / width) + np.exp(X / 0.005) * erfc((X + 0.4) / width)) / 2
    np.testing.assert_allclose(model(d=0.005), [ogata_banks, X**0], atol=0.015)
    for call in (model, model.sensitivities):
        with pytest.raises(rd.SolveError, match=r"t=0\.4, d=0\.0001: .* at most 0\.0002 long"):
            call(d=1e-4)
    np.testing.assert_allclose(model.state(d=1e-4), 1, atol=0.02)


def test_the_flow_of_another_unknown_counts_along_its_direction():
    grid = skfem.MeshQuad.init_tensor(np.linspace(0, 1, 11), np.linspace(0, 1, 3))
    model = rd.fem.pde(
        rd.fem.mesh(grid, boundaries=BOUNDARIES),
        unknowns=["h", "c"],
        flux={
            "h": lambda grad_h: -grad_h,
            "c": lambda c, grad_c, grad_h, d: -c * grad_h - d * grad_c,
        },
        fixed={"h": {"inlet": 2, "outlet": 0}, "c": {"inlet": 0, "outlet": 1}},
        sensors=rd.fem.Points((0.5, 0.5), "c"),
    )
    np.testing.assert_allclose(model(d=1), np.expm1(1) / np.expm1(2), 0.01)
    with pytest.raises(rd.SolveError, match=r"'c' oscillates.* 0\.1 long.* at most 0\.01 long"):
        model(d=0.01)
