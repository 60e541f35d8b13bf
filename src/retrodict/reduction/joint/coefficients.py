"""Coefficient interpolation, for equations that are linear in the state (Barrault et al. 2004).

Only coefficients are interpolated, and never a flux, so the reduced operator keeps its symmetry.
Their snapshots cost no solve.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from retrodict.models.pde.assembly import scale_rows
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, Ints
from retrodict.reduction.joint.centre import CentreLinearisation
from retrodict.reduction.joint.cores import CoefficientSample, Interpolation
from retrodict.reduction.joint.interpolant import fit_empirical_interpolant
from retrodict.reduction.joint.states import StateReduction
from retrodict.reduction.joint.training import SizeTarget, TrainingSet

MAX_SNAPSHOT_ELEMENTS = 2**25  # of the coefficients' snapshots


def is_linear(centre: CentreLinearisation, u: Floats) -> bool:
    """Return whether all terms are sparse, with the same derivatives at `u` as at `centre`."""
    derivatives = zip(
        centre.terms,
        centre.derivatives,
        centre.equations.evaluate_terms("slopes", u, centre.x),
        strict=True,
    )
    return all(
        term.is_sparse and np.allclose(a[:, : len(term.state)], b[:, : len(term.state)], 1e-12, 0)
        for term, a, b in derivatives
    )


class CoefficientInterpolant(NamedTuple):
    """The change of the `varying` flat coefficients is that of the `entries` times `functions`."""

    varying: Ints
    entries: Ints  # in increasing order
    functions: Floats  # (entries, varying)
    error: float


class GalerkinSpace(NamedTuple):
    """States `offsets` + `trial` a, with a column of a for each right-hand side."""

    offsets: Floats  # (unknowns, right-hand sides)
    trial: Floats  # (unknowns, modes)
    test: Floats  # (modes, unknowns)
    term_columns: Sequence[Ints | slice]  # the right-hand sides in which each term occurs
    centre_system: Floats  # the projected residuals of `offsets`, and then the Jacobian


def _evaluate_coefficients(centre: CentreLinearisation, x: Floats) -> list[Floats]:
    """Return each term's coefficients at `x`, shape (components, 1 + state inputs, points)."""
    both = centre.equations.evaluate_terms("both", 0 * centre.u, x)
    return [a[:, : 1 + len(term.state)] for a, term in zip(both, centre.terms, strict=True)]


def flatten_coefficients(centre: CentreLinearisation, x: Floats) -> Floats:
    """Return the coefficients of all terms at `x`, as one vector."""
    return np.concatenate([a.ravel() for a in _evaluate_coefficients(centre, x)])


def average_by_coefficient(centre: CentreLinearisation, values: Floats, entries: Ints) -> Floats:
    """Return for each of the `values` at the flat `entries` the mean over its coefficient."""
    point_counts = [
        t.point_count for t in centre.terms for _ in range(len(t.test) * (1 + len(t.state)))
    ]
    groups = np.split(values, np.searchsorted(entries, np.cumsum(point_counts)))
    return np.concatenate([0 * group + group.mean() for group in groups if group.size])


def compute_sensitivity(term: Term, states: Floats, adjoints: Floats) -> Floats:
    """Return the derivative of Σ adjoint · residual by each coefficient of `term`, flattened.

    The sum is over the columns of `states` and `adjoints`.
    """
    inputs = np.concatenate(
        [np.ones((1, term.point_count, states.shape[1])), term.interpolate_state(states)]
    )
    return np.einsum("ope,ipe->oip", term.evaluate_test_functions(adjoints), inputs).ravel()


def build_interpolation(
    centre: CentreLinearisation,
    states: StateReduction,
    training: TrainingSet,
    x: Floats,
    extra_v: Floats,
    target: SizeTarget,
) -> tuple[Interpolation, list[int], float] | None:
    """Return the interpolation core, the indices of its terms and its error.

    Return None if no coefficient varies. `x` holds the snapshots' parameters, and `extra_v` the
    coordinates v of further draws from the same distribution.
    """
    trial, test = np.asarray(states.bases.trial), np.asarray(states.bases.test)

    def compute_sensitivities(i: np.intp) -> Floats:
        """Return the derivative in each coefficient of snapshot `i`'s adjoint-weighted residual."""
        u = centre.u + trial @ states.coefficients[i]
        adjoint = test @ states.adjoint_coefficients[i]
        return np.concatenate(
            [compute_sensitivity(term, u[:, None], adjoint[:, None]) for term in centre.terms]
        )

    interpolant = fit_coefficients(centre, compute_sensitivities, training, x, extra_v, target)
    if interpolant is None:
        return None
    residual = centre.equations.compute_residual(centre.u, centre.x) @ test
    space = GalerkinSpace(
        centre.u[:, None],
        trial,
        test.T,
        [slice(1)] * len(centre.terms),
        np.column_stack([residual, states.bases.jacobian]),
    )
    return *assemble_interpolation(centre, space, interpolant), interpolant.error


def fit_coefficients(
    centre: CentreLinearisation,
    compute_sensitivities: Callable[[np.intp], Floats],
    training: TrainingSet,
    x: Floats,
    extra_v: Floats,
    target: SizeTarget,
) -> CoefficientInterpolant | None:
    """Return the interpolant that meets `target`, or None if no coefficient varies.

    `compute_sensitivities(i)` gives `compute_sensitivity` of all terms at snapshot `i`. The other
    arguments are those of `build_interpolation`.
    """
    origin = flatten_coefficients(centre, centre.x)
    varying = np.flatnonzero(sum(np.abs(flatten_coefficients(centre, p) - origin) for p in x[:8]))
    if not varying.size:
        return None
    # Each coefficient is scaled by its effect on the log-likelihood, whatever its units.
    fit_indices = np.flatnonzero(~training.validation_mask)
    scales = np.sqrt(
        np.mean([compute_sensitivities(i)[varying] ** 2 for i in fit_indices[-32:]], axis=0)
    )
    scales += 0.05 * average_by_coefficient(centre, scales, varying)
    scales += 1e-300
    extra_x = centre.decoder(extra_v[: max(0, MAX_SNAPSHOT_ELEMENTS // len(varying) - len(x))])
    row_dtype: Any = (float, len(varying))
    validation_indices = np.flatnonzero(training.validation_mask)
    snapshots = (
        (flatten_coefficients(centre, point) - origin)[varying] * scales
        for point in np.vstack([x, extra_x])
    )
    changes: Floats = np.fromiter(snapshots, row_dtype, len(x) + len(extra_x))
    effects: Floats = np.fromiter(
        (compute_sensitivities(i)[varying] / scales for i in validation_indices),
        row_dtype,
        len(validation_indices),
    )
    weights = np.r_[training.weights, np.ones(len(extra_x))]
    validation_mask = np.r_[training.validation_mask, np.zeros(len(extra_x), bool)]
    eim = fit_empirical_interpolant(
        changes,
        training._replace(weights=weights, validation_mask=validation_mask),
        target,
        effects,
    )
    del changes, effects
    order = np.argsort(eim.indices)
    functions = eim.functions[order]
    functions *= scales[eim.indices[order], None] / scales
    return CoefficientInterpolant(varying, varying[eim.indices[order]], functions, eim.error)


def assemble_interpolation(
    centre: CentreLinearisation, space: GalerkinSpace, interpolant: CoefficientInterpolant
) -> tuple[Interpolation, list[int]]:
    """Return the core of the equations in `space`, and the indices of the terms that it samples."""
    centre_coefficients, entries = _evaluate_coefficients(centre, centre.x), interpolant.entries
    origin = np.concatenate([a.ravel() for a in centre_coefficients])
    columns = np.hstack([space.offsets, space.trial])
    ends = np.cumsum([a.size for a in centre_coefficients])

    def project_coefficients(coefficients: Floats) -> Floats:
        """Return the projected [b, A] for the flat vector `coefficients`."""
        total, blocks = np.zeros(columns.shape), np.split(coefficients, ends[:-1])
        for term, load_columns, template, block in zip(
            centre.terms, space.term_columns, centre_coefficients, blocks, strict=True
        ):
            for e, (load, *derivatives) in zip(
                term.test, block.reshape(template.shape), strict=True
            ):
                total[:, load_columns] += (e @ load)[:, None]
                for d, derivative in zip(term.state, derivatives, strict=True):
                    if derivative.any():
                        total += (e @ scale_rows(derivative, d)) @ columns
        return space.test @ total

    full_vector = np.zeros(len(origin))
    stack = np.empty((1 + len(entries), *space.centre_system.shape))
    for tensor, function in zip(stack[1:], interpolant.functions, strict=True):
        full_vector[interpolant.varying] = function
        tensor[:] = project_coefficients(full_vector)
    stack[0] = space.centre_system - np.tensordot(origin[entries], stack[1:], 1)

    entry_terms = np.searchsorted(ends, entries, "right")
    positions = [
        np.unravel_index(entries[entry_terms == k] - (ends[k] - a.size), a.shape)
        for k, a in enumerate(centre_coefficients)
    ]
    decoder, sample_points = centre.sample_terms([position[2] for position in positions])
    term_indices, samples = np.unique(entry_terms).tolist(), []
    for k in term_indices:
        component, kind, _ = positions[k]
        indices = (component * centre_coefficients[k].shape[1] + kind) * len(kind) + np.arange(
            len(kind)
        )
        samples.append(
            CoefficientSample(
                sample_points[k]._replace(centre=0 * sample_points[k].centre), indices
            )
        )
    definite_flag = np.ones(int(_is_definite(stack, space.centre_system)))
    return Interpolation(decoder, stack, definite_flag, tuple(samples)), term_indices


def _is_definite(stack: Floats, centre_system: Floats) -> bool:
    """Return whether the matrices in `stack` are symmetric, and positive definite at the centre."""
    mode_count = len(centre_system)
    matrices = stack[:, :, -mode_count:]
    asymmetry = np.abs(matrices - matrices.swapaxes(1, 2)).max(axis=(1, 2))
    is_symmetric = (asymmetry <= 1e-7 * np.abs(matrices).max(axis=(1, 2))).all()
    return bool(is_symmetric and np.linalg.eigvalsh(centre_system[:, -mode_count:])[0] > 0)
