"""A plane wave in a duct with an absorbing end, in the frequency domain."""

import numpy as np
from box_meshes import build_box

import retrodict as rd

FREQUENCY = 12.0
SITES = np.array([0.15, 0.4, 0.75, 1.0])


def compute_gradient_flux(grad_u):
    return -grad_u


def compute_wave_source(u, c):
    return (FREQUENCY / c) ** 2 * u


def absorb_wave(u, c):
    return 1j * FREQUENCY / c * u


def build_duct(mesh=None, **changes):
    """Return the model whose solution is the plane wave (1 + 2i) exp(i FREQUENCY x / c)."""
    parts = {
        "unknowns": {"u": "complex"},
        "flux": compute_gradient_flux,
        "source": compute_wave_source,
        "fixed": {"x0": 1 + 2j},
        "inflow": {"x1": absorb_wave},
        "sensors": SITES,
        "order": 2,
    }
    return rd.fem.pde(mesh or build_box(40), **parts | changes)


def compute_plane_wave(c, x=SITES):
    return (1 + 2j) * np.exp(1j * FREQUENCY * x / c)
