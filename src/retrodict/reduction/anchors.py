"""Offline linearisation of the reduced equations at their anchors, in NumPy."""

import jax
import numpy as np
from scipy.linalg.lapack import dgesv

from retrodict.models.pde.physics import Physics
from retrodict.numerics.arrays import Array
from retrodict.reduction.arrays import Projection, round_up
from retrodict.reduction.online import (
    Anchors,
    OnlineArrays,
    assemble_inputs,
    compute_state_inputs,
    to_anchor_coordinates,
)

MAX_FROZEN_ELEMENTS = 2**24  # over all anchors; above this, only damped Newton is used
# Up to this multiple of the size of its factors, one product with K is faster than two with them.
MAX_PRODUCT_SIZE_RATIO = 1.3


def compute_sensitivities(
    projection: Projection, physics: tuple[Physics, ...], x: Array, a: Array
) -> Array:
    """Return da/dx at `x` and `a` by the reduced equations, or zeros if it does not exist."""
    jacobian, forcing = projection.linear, np.zeros((len(a), len(x)))
    for term, function in zip(projection.terms, physics, strict=True):
        w = assemble_inputs(term, compute_state_inputs(term, a), x)
        jacobian = jacobian + term.compute_jacobian(
            function.evaluate("slopes", w, x)[:, : len(term.state)]
        )
        forcing += np.tensordot(
            term.test, function.compute_tangents(w, x, term.fields, np.eye(len(x)))
        )
    is_finite = np.isfinite(jacobian.sum() + forcing.sum())
    return -np.linalg.lstsq(jacobian, forcing)[0] if is_finite else np.zeros_like(forcing)


def prepare_online_arrays(
    projection: Projection, physics: tuple[Physics, ...], tolerance: float, anchor_multiple: int = 1
) -> OnlineArrays:
    """Return the arrays that a solve to `tolerance` reads.

    The last anchor is repeated until their number is a multiple of `anchor_multiple`.
    """
    dx_dt = projection.scale * np.where(projection.logarithmic_mask, projection.anchor_x, 1.0)
    predictors = np.dstack([projection.anchor_a, projection.anchor_da * dx_dt[:, None]])
    t, weights = to_anchor_coordinates(projection, projection.anchor_x), [np.zeros(0)]
    for term in projection.terms:
        size = np.abs([compute_state_inputs(term, a) for a in projection.anchor_a]).max(
            axis=(0, 2), initial=0
        )
        weights.append(np.repeat(1 / np.maximum(size, 1e-300), term.offset.shape[1]))
    input_matrix = np.concatenate(
        [term.state.reshape(-1, len(projection.source)) for term in projection.terms]
    )
    online = OnlineArrays(
        projection,
        t.T,
        predictors,
        None,
        input_matrix,
        np.concatenate(weights),
        np.float64(tolerance),
    )
    frozen = _linearise_anchors(online, physics)
    padded_indices = np.minimum(np.arange(round_up(len(t), anchor_multiple)), len(t) - 1)
    return online._replace(
        projection=projection._replace(
            anchor_x=projection.anchor_x[padded_indices],
            anchor_a=projection.anchor_a[padded_indices],
            anchor_da=projection.anchor_da[padded_indices],
        ),
        centres=t[padded_indices].T.copy(),
        predictors=predictors[padded_indices],
        frozen=jax.tree.map(lambda array: array[padded_indices], frozen),
    )


def _linearise_anchors(online: OnlineArrays, physics: tuple[Physics, ...]) -> Anchors | None:
    """Return the iteration arrays of all anchors, or None above `MAX_FROZEN_ELEMENTS`."""
    projection = online.projection
    t = online.centres.T
    predictors = online.predictors
    d = online.input_matrix
    e = np.hstack([term.test.reshape(len(projection.source), -1) for term in projection.terms])
    store_product = len(d) * e.shape[1] <= MAX_PRODUCT_SIZE_RATIO * (d.size + e.size)
    if len(t) * (e.size + store_product * len(d) * e.shape[1]) > MAX_FROZEN_ELEMENTS:
        return None
    input_offset = np.concatenate(
        [term.offset[: len(term.state)].ravel() for term in projection.terms]
    )
    anchor_arrays = []
    for x, predictor in zip(projection.anchor_x, predictors, strict=True):
        jacobian, source, derivatives = projection.linear, projection.source, []
        for term, function in zip(projection.terms, physics, strict=True):
            term_derivatives = function.evaluate(
                "slopes", assemble_inputs(term, compute_state_inputs(term, predictor[:, 0]), x), x
            )
            derivatives.append(
                term_derivatives := np.nan_to_num(
                    term_derivatives[:, : len(term.state)], posinf=0, neginf=0
                )
            )
            jacobian = jacobian + term.compute_jacobian(term_derivatives)
            offset_values = (term_derivatives * term.offset[: len(term.state)]).sum(axis=1)
            source = source + np.tensordot(term.test, offset_values)
        *_, solved, lapack_info = dgesv(jacobian, np.column_stack([-source, e]))
        # If it is singular, LAPACK returns the right-hand side. NaN makes the solver use damped
        # Newton.
        if lapack_info:
            solved[:] = np.nan
        a0, to_a, v = solved[:, 0], solved[:, 1:], d @ predictor
        v[:, 0] += input_offset
        anchor_arrays.append((v, input_offset + d @ a0, to_a, a0, *derivatives))
    v, v0, to_a, a0, *all_derivatives = map(np.array, zip(*anchor_arrays, strict=True))
    to_v = d @ to_a if store_product else None
    return Anchors(
        t, projection.anchor_a, v, np.zeros(len(t)), tuple(all_derivatives), to_v, v0, to_a, a0
    )
