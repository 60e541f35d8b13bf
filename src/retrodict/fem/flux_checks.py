"""Checks of a real flux by a few evaluations: its sign, and whether it ignores rotations."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Flags, Floats

PARAMETER_VALUES = (0.1, 10.0)  # at which a flux is evaluated, for all parameters at once


def _evaluate_flux(term: Term, name: str, gradients: Sequence[Floats | float]) -> Floats:
    """Return the flux at each of `PARAMETER_VALUES` and `gradients`, which are the input `name`.

    The shape is (parameter values, gradients, components). It is NaN if the flux is complex or
    cannot be evaluated.
    """
    inputs = np.r_[np.ones(term.inputs.size - len(term.constants)), term.constants[:, 0]]
    arguments = term.inputs.unpack(inputs)
    fluxes = np.full((len(PARAMETER_VALUES), len(gradients), len(term.test)), np.nan)
    if name not in arguments or term.complex_inputs or term.is_complex:
        return fluxes
    try:
        for i, j in np.ndindex(fluxes.shape[:2]):
            values = dict.fromkeys([*term.required, *term.fields], np.float64(PARAMETER_VALUES[i]))
            with np.errstate(all="ignore"):
                flux = term.fn(**arguments | values | {name: gradients[j] * arguments[name]})
            np.copyto(fluxes[i, j], np.ravel(flux), "safe")
    except Exception:  # its parameters are vectors, or its first real call reports the error
        fluxes[:] = np.nan
    return fluxes


def is_antidiffusive(term: Term, gradient_name: str) -> bool:
    """Return whether the flux increases with its gradient, for both small and large parameters."""
    totals = _evaluate_flux(term, gradient_name, [1.0, -1.0]).sum(axis=2)
    return bool((totals[:, 0] > totals[:, 1]).all())


def ignores_rotation(term: Term, gradient_name: str, dimension: int) -> bool:
    """Return whether the flux of a vector depends only on the symmetric part of its gradient."""
    upper = np.triu(np.ones((dimension, dimension)), 1)
    fluxes = _evaluate_flux(term, gradient_name, [1.0, 1 + 1e-3 * (upper - upper.T)])
    return bool(np.abs(fluxes[:, 1] - fluxes[:, 0]).max() <= 1e-6 * np.abs(fluxes).max())


def build_rigid_motions(points: Floats) -> Floats:
    """Return the translations and rotations of `points`, shape (motions, dimension, nodes)."""
    centred = (points - points.mean(axis=1, keepdims=True)) / np.ptp(points, axis=1).max()
    axes = np.eye(len(points))[:, :, None]
    pairs = combinations(range(len(axes)), 2)
    rotations = [axes[i] * centred[j] - axes[j] * centred[i] for i, j in pairs]
    return np.array([*(np.broadcast_to(axis, points.shape) for axis in axes), *rotations])


def has_free_rotation(points: Floats, fixed_mask: Flags) -> bool:
    """Return whether a rigid motion of `points` vanishes in the components in `fixed_mask`.

    Both have the shape (dimension, nodes).
    """
    motions = build_rigid_motions(points)
    return bool(np.linalg.matrix_rank(motions[:, fixed_mask], 1e-9) < len(motions))
