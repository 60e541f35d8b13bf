"""The state basis: POD of states and adjoints, sized by the error of the log-likelihood.

With the misfit's adjoints among the test functions, that error is of second order: the product of
the state's error and the adjoint's. The preferred inner product is the energy product of the
equations. It needs no scaling between fields and is independent of a pressure, so each mode
includes its pressure and the reduced Stokes equations are those of the velocity alone.

Snapshots and modes are the columns of a `Matrix`, and the modes are on disk if the snapshots are.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import matmul
from typing import NamedTuple

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.joint.centre import CentreLinearisation
from retrodict.reduction.joint.training import SizeTarget, TrainingSet, decompose_gram
from retrodict.reduction.pod import compute_pod
from retrodict.storage.column_blocks import (
    compute_inner_products,
    iter_column_blocks,
    map_columns,
    take_columns,
)
from retrodict.storage.row_blocks import (
    Matrix,
    build_mapped_matrix,
    get_local_indices,
    map_row_blocks,
    materialise_matrix,
    stack_columns,
    sum_row_blocks,
)

INDEFINITE_TOLERANCE = 1e-9  # for a negative eigenvalue, relative to the largest
BOUNDARY_TOLERANCE = 1e-8  # relative singular value at which the boundary modes end
MIN_BOUNDARY_VARIATION = 1e-10  # of the boundary values, relative to that of the state
SOLVER_ERROR_MARGIN = 30  # from an iterative solver's tolerance to the largest error of an entry


class GalerkinBases(NamedTuple):
    """Trial and test bases, shape (unknowns, modes).

    They differ only in the first `lift_count` modes, which represent varying boundary values.
    """

    trial: Matrix
    test: Matrix
    trial_images: Matrix  # the Jacobian times `trial`
    jacobian: Floats  # (modes, modes): testᵀ `trial_images`
    lift_count: int


class StateReduction(NamedTuple):
    """The bases of the state, their spectrum and error, and the snapshots' coefficients in them."""

    bases: GalerkinBases
    spectrum: Floats
    error: float
    coefficients: Floats  # (snapshots, modes), of each state
    adjoint_coefficients: Floats  # (snapshots, modes), of each adjoint


class _Lifts(NamedTuple):
    """Modes of the boundary values (`test`), and their extensions by the linearised equations."""

    trial: Matrix
    test: Matrix
    trial_images: Matrix


class _Modes(NamedTuple):
    """Singular values, the leading POD modes, and their images under the Jacobian."""

    spectrum: Floats
    vectors: Matrix
    images: Matrix


ModeBuilder = Callable[[Flags], _Modes | None]


def compute_state_bases(
    centre: CentreLinearisation,
    training: TrainingSet,
    target: SizeTarget,
    observe: Callable[[Floats], Floats],
) -> StateReduction:
    """Return the candidate basis that meets `target` with the fewest modes, or the most accurate.

    `observe` maps rows of state deviations to whitened data. With a requested size, the error alone
    decides.
    """
    validation_mask, max_modes = training.validation_mask, target.requested_size or target.max_size
    held_out = np.flatnonzero(validation_mask)

    def observe_columns(matrix: Matrix) -> Floats:
        """Return the whitened data of each column of `matrix`, as rows."""
        return np.vstack([observe(block.T) for block in iter_column_blocks(matrix)])

    deviations = map_columns(lambda states: states - centre.u[:, None], training.values)
    observed = observe_columns(take_columns(deviations, held_out))
    state_images = map_columns(centre.apply_jacobian, deviations)
    held_out_images = take_columns(state_images, held_out)
    held_out_adjoints = take_columns(training.adjoints, held_out)
    exact = compute_inner_products(held_out_adjoints, held_out_images).diagonal()

    variation = _find_max_magnitude(deviations)
    solver_error = SOLVER_ERROR_MARGIN * centre.solver_tolerance * np.abs(centre.u).max()
    if lifts := _compute_boundary_lifts(centre, deviations, variation, solver_error):
        lifted = lifts.trial @ compute_inner_products(lifts.test, deviations)
        deviations = materialise_matrix(
            build_mapped_matrix(lambda _, a, b: a - b, len(validation_mask), deviations, lifted)
        )
    free_adjoints = map_columns(partial(matmul, centre.model.free_projector), training.adjoints)
    snapshots = stack_columns([deviations, free_adjoints])
    del deviations, free_adjoints

    def build_error_function(bases: GalerkinBases) -> Callable[[int], float]:
        """Return the held-out log-likelihood error of `bases` as a function of the mode count."""
        loads = compute_inner_products(held_out_images, bases.test)
        duals = compute_inner_products(held_out_adjoints, bases.trial_images)
        observed_modes = observe_columns(bases.trial)

        def compute_error(count: int) -> float:
            """Return the error with `count` modes after the lifts, or infinity if singular."""
            n = bases.lift_count + count
            try:
                a = np.linalg.solve(bases.jacobian[:n, :n], loads[:, :n].T).T
            except np.linalg.LinAlgError:
                return np.inf
            second_order = compute_half_square(observed - a @ observed_modes[:n])
            return training.compute_validation_rms(
                exact - (a * duals[:, :n]).sum(axis=1) - second_order
            )

        return compute_error

    def choose_size(build_modes: ModeBuilder) -> tuple[int, float] | None:
        """Return the mode count and error of one candidate, or None if it has no modes."""
        if (modes := build_modes(~validation_mask)) is None:
            return None
        count = modes.vectors.shape[1]
        return target.choose_size(count, build_error_function(_join_bases(lifts, modes, count)))

    best, relative_error = None, solver_error / max(variation, 1e-300)
    for use_adjoints, build_modes in _iter_mode_builders(
        centre, training, snapshots, max_modes, relative_error
    ):
        if (selection := choose_size(build_modes)) is None:
            continue
        count, error = selection
        score = (max(error, target.max_error * (target.requested_size is None)), count)
        if best is None or score < best[0]:
            best = score, error, build_modes
        if not use_adjoints and (best[1] <= target.max_error or centre.is_symmetric):
            break
    if best is None or not np.isfinite(best[1]) or not (modes := best[2](validation_mask | True)):
        raise InsufficientSnapshots(
            "The snapshots give no basis on which the equations can be solved."
        )
    (_, count), error, _ = best
    bases = _join_bases(lifts, modes, count)
    inverse = np.linalg.inv(bases.jacobian)
    return StateReduction(
        bases,
        modes.spectrum,
        error,
        compute_inner_products(state_images, bases.test) @ inverse.T,
        compute_inner_products(training.adjoints, bases.trial_images) @ inverse,
    )


def _find_max_magnitude(matrix: Matrix) -> float:
    """Return the largest absolute value in `matrix`."""
    return float(max(map_row_blocks(lambda _, block: max(block.max(), -block.min()), matrix)))


def _join_bases(lifts: _Lifts | None, modes: _Modes, count: int) -> GalerkinBases:
    """Return the bases of any boundary `lifts`, followed by the first `count` of `modes`."""
    trial, images = (
        take_columns(matrix, np.arange(matrix.shape[1])[:count]) for matrix in modes[1:]
    )
    if lifts is None:
        return GalerkinBases(trial, trial, images, compute_inner_products(trial, images), 0)
    trial, test, images = map(stack_columns, zip(lifts, (trial, trial, images), strict=True))
    jacobian = compute_inner_products(test, images)
    return GalerkinBases(trial, test, images, jacobian, lifts.trial.shape[1])


def _compute_boundary_lifts(
    centre: CentreLinearisation, deviations: Matrix, variation: float, solver_error: float
) -> _Lifts | None:
    """Return the lifts of the boundary values in `deviations`, or None if those are constant.

    `variation` is the largest entry of `deviations`, and `solver_error` bounds an entry's error.
    """
    projector = centre.model.free_projector
    values = map_columns(lambda block: block - projector @ block, deviations)
    if (size := _find_max_magnitude(values)) <= max(
        MIN_BOUNDARY_VARIATION * variation, solver_error
    ):
        return None
    tolerance = max(BOUNDARY_TOLERANCE, solver_error / size)
    test = materialise_matrix(compute_pod(values, tolerance=tolerance).modes)
    trial = map_columns(centre.equations.factorise_jacobian(centre.u, centre.x).solve, test)
    return _Lifts(trial, test, map_columns(centre.apply_jacobian, trial))


def _iter_mode_builders(
    centre: CentreLinearisation,
    training: TrainingSet,
    snapshots: Matrix,
    max_modes: int,
    relative_error: float,
) -> Iterator[tuple[bool, ModeBuilder]]:
    """Yield each candidate's builder, preceded by whether it uses the adjoints.

    A builder maps a mask of solves to at most `max_modes` modes, or to None if it fails.
    `snapshots` holds the states' deviations and then the adjoints, to within `relative_error`.
    """
    solve_count = len(training.validation_mask)
    root_weights = np.sqrt(training.weights / training.weights.sum())
    images = map_columns(centre.apply_jacobian, snapshots)
    gram = compute_inner_products(snapshots, images)
    gram = (gram + gram.T) / 2 * (np.sign(np.trace(gram)) or 1)

    def compute_scales(fit_mask: Flags, use_adjoints: bool, squares: Floats) -> Floats:
        """Return a scale for each snapshot that gives states and adjoints equal total norms."""
        scales = root_weights * fit_mask
        totals = np.abs(squares).reshape(2, solve_count) @ root_weights**2
        return np.r_[scales, use_adjoints * scales * np.sqrt(totals[0] / max(totals[1], 1e-300))]

    def build_energy_modes(use_adjoints: bool, fit_mask: Flags) -> _Modes | None:
        """Return POD modes in the energy product, or None if it is not positive semi-definite."""
        scales = compute_scales(fit_mask, use_adjoints, gram.diagonal())
        used = np.flatnonzero(scales)
        scaled_gram = (gram * scales * scales[:, None])[np.ix_(used, used)]
        values = np.linalg.eigvalsh(scaled_gram)
        # An inexact solve violates a constraint such as incompressibility. Its product with the
        # pressure is an error of either sign, and no eigenvalue of that size is resolved.
        tolerance = max(INDEFINITE_TOLERANCE, relative_error)
        if not values[-1] > 0 or values[0] < -tolerance * values[-1]:
            return None
        sigma, mode_weights = decompose_gram(scaled_gram)
        count = min(max_modes, int(np.sum(sigma**2 > -4 * values[0] * (relative_error > 0))))
        weights = np.zeros((2 * solve_count, max(count, 1)))
        weights[used] = (mode_weights[: max(count, 1)] * scales[used]).T
        return _Modes(sigma, *(materialise_matrix(m @ weights) for m in (snapshots, images)))

    def build_field_modes(fit_mask: Flags) -> _Modes | None:
        """Return POD modes of each field in the mass product, or None if nothing varies."""
        model, fields = centre.model, list(centre.model.fields.values())
        squares = sum_row_blocks(partial(_sum_field_squares, fields), snapshots)
        scales = [compute_scales(fit_mask, True, field_squares) for field_squares in squares]
        scale_block = partial(_scale_fields, fields, scales)
        scaled = build_mapped_matrix(scale_block, 2 * solve_count, snapshots)
        basis = compute_pod(scaled, tolerance=1e-10, product=model.mass, fields=model.fields)
        spectra = [s[: basis.counts[name]] / s[0] for name, s in basis.spectra.items() if s.size]
        if not spectra:
            return None
        order = np.argsort(-(sigma := np.concatenate(spectra)), kind="stable")
        modes = take_columns(basis.modes, order[:max_modes])
        return _Modes(sigma[order], modes, map_columns(centre.apply_jacobian, modes))

    yield True, partial(build_energy_modes, True)
    yield False, partial(build_energy_modes, False)
    yield True, build_field_modes


def _sum_field_squares(fields: list[Ints], rows: slice, block: Floats) -> Floats:
    """Return the sums of squares of the `block` at `rows`, shape (fields, columns)."""
    return np.array([(block[get_local_indices(field, rows)] ** 2).sum(axis=0) for field in fields])


def _scale_fields(fields: list[Ints], scales: list[Floats], rows: slice, block: Floats) -> Floats:
    """Return a copy of the `block` at `rows`, with each field's columns times its `scales`."""
    scaled = block.copy(order="K")
    for field, column_scales in zip(fields, scales, strict=True):
        scaled[get_local_indices(field, rows)] *= column_scales
    return scaled
