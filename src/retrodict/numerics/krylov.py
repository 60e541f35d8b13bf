"""The Newton–Krylov method, for systems too large to factorise. A linear one is a special case."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, Ints, validate_integer, validate_positive_number
from retrodict.numerics.gmres import MAX_CYCLE_STEPS, MIN_RESIDUAL_RATIO, run_gmres_cycle
from retrodict.numerics.linear import LinearSolver, Operator, Solve
from retrodict.numerics.multigrid import build_multigrid
from retrodict.numerics.newton import ROUND_OFF
from retrodict.numerics.partition.placement import MAX_PROCESSES, validate_device_name
from retrodict.numerics.scales import (
    FINE_SCALE_FLOOR,
    Fields,
    compute_relative_weights,
    find_small_fields,
    is_noise,
)
from retrodict.numerics.summable import add_sum_method
from retrodict.numerics.vector_space import HOST_SPACE, VectorSpace

MAX_CYCLES = 80
MAX_FORCING_TERM = 0.1
# The first floor of the fields' scales, which keeps the tolerance above round-off.
COARSE_SCALE_FLOOR = 1e-3
MIN_STEP_LENGTH = 1e-3
STALLED_RESIDUAL_RATIO = 0.95  # a cycle at or above this has made no progress
MAX_TENTATIVE_STEPS = 50  # in one cycle, after which a tentative solver reports failure
# The preconditioner is rebuilt once the residual ratio per step exceeds this rate, and the state
# has moved by this fraction of its norm.
REBUILD_RATE, REBUILD_DISTANCE = 0.6, 0.1
# Above this condition number, convergence must be confirmed by a short, accurately solved step.
MAX_TRUSTED_CONDITION, CONFIRMATION_FORCING_TERM = 30.0, 1e-3
# An unpreconditioned residual above this fraction of its peak, which has also fallen by this factor
# less than the preconditioned one, shows an error that the preconditioner hides.
MIN_HIDDEN_RESIDUAL, MIN_HIDDEN_LAG = 1e-4, 1e4


@dataclass(frozen=True)
class Krylov:
    """An iterative `solver`, with which a steady model is solved by the Newton–Krylov method.

    preconditioner: `preconditioner(jacobian)` returns a linear function that solves roughly for
        one right-hand side. By default it is algebraic multigrid, which needs sparse matrices.
    tolerance: on the estimated error of each field, relative to its size.
    processes: the number of processes that share each solve, for `rd.Kronecker` operators.
    device: where such a model is solved: "cpu", "gpu", or one device of JAX, as in "gpu:1".
        "auto" takes a GPU, if JAX has one for each process, from 250,000 unknowns.
    """

    preconditioner: LinearSolver | None = None
    tolerance: float = 1e-9
    processes: int = field(default=1, kw_only=True)
    device: str = field(default="auto", kw_only=True)
    # Set by a model: the rows of each separately scaled field, whether a fallback solver exists,
    # the `near_null_space` of multigrid, and where vectors are held.
    _fields: Fields = field(default=(), repr=False, compare=False, kw_only=True)
    _is_tentative: bool = field(default=False, repr=False, kw_only=True)
    _near_null_space: Floats | None = field(default=None, repr=False, compare=False, kw_only=True)
    _space: VectorSpace = field(default=HOST_SPACE, repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (self.preconditioner is None or callable(self.preconditioner)):
            raise InputError(
                "preconditioner must be a function of the Jacobian, not "
                f"{self.preconditioner!r:.80}."
            )
        if not 1e-14 <= validate_positive_number(self.tolerance, "tolerance") <= 1e-3:
            raise InputError(f"tolerance must lie between 1e-14 and 1e-3, not {self.tolerance}.")
        process_count = validate_integer(self.processes, "processes", maximum=MAX_PROCESSES)
        object.__setattr__(self, "processes", process_count)
        validate_device_name(self.device)

    def build_preconditioner(self, matrix: Operator) -> Solve:
        """Return the preconditioner for `matrix`, as a function of one vector."""
        if self.preconditioner is None:
            return build_multigrid(matrix, not self._is_tentative, self._near_null_space)
        precondition = self.preconditioner(add_sum_method(matrix))
        if not callable(precondition):
            raise InputError(
                f"The preconditioner must return a function of a vector, not {precondition!r:.80}."
            )
        return precondition

    def __call__(self, matrix: Operator) -> Solve:
        """Return a function that solves with `matrix`, and gives NaN if it does not converge."""
        return _IterativeSolver(matrix, self.build_preconditioner(matrix), self)


class Linearisable(Protocol):
    """The equations R(u) = 0."""

    def build_linearisation(self, u: Floats) -> tuple[Floats, Callable[[], Operator]]:
        """Return R(u), and a function that builds the Jacobian at `u`."""

    def compute_max_step(self, u: Floats, du: Floats) -> np.float64:
        """Return the fraction of `du`, at most 1, that keeps `u` inside its bounds."""


@dataclass(frozen=True)
class _LinearSystem:
    """The equations matrix u − rhs = 0, as a `Linearisable`."""

    matrix: Operator
    rhs: Floats
    space: VectorSpace

    def build_linearisation(self, u: Floats) -> tuple[Floats, Callable[[], Operator]]:
        residual = self.matrix @ u - self.rhs if self.space.has_nonzero(u) else -self.rhs
        return residual, lambda: self.matrix

    def compute_max_step(self, u: Floats, du: Floats) -> np.float64:
        return np.float64(1)


@dataclass(frozen=True)
class _IterativeSolver:
    """Solves linear systems with one matrix and its preconditioner."""

    matrix: Operator
    precondition: Solve
    settings: Krylov

    def __call__(self, rhs: Floats) -> Floats:
        """Return the solution for `rhs`, or NaN if the iteration does not converge."""
        settings = replace(self.settings, preconditioner=lambda _: self.precondition)
        space = settings._space
        system = _LinearSystem(self.matrix, space.convert_vector(rhs), space)
        x, is_converged = solve_newton_krylov(
            system, space.create_vector(len(rhs), 0.0), settings, MIN_RESIDUAL_RATIO
        )
        return x if is_converged else space.create_vector(len(rhs), np.nan)

    @property
    def transposed(self) -> Solve | None:
        """The solver for the transposed matrix, or None if the preconditioner has no transpose."""
        precondition = getattr(self.precondition, "transposed", None)
        return precondition and _IterativeSolver(self.matrix.T, precondition, self.settings)


def solve_newton_krylov(
    system: Linearisable, guess: Floats, settings: Krylov, max_forcing: float = MAX_FORCING_TERM
) -> tuple[Floats, bool]:
    """Return the solution, and whether each field's estimated error is within the tolerance."""
    u, is_converged = _iterate_newton(system, guess, settings, max_forcing, COARSE_SCALE_FLOOR)

    def is_significant(rows: Ints | slice) -> bool:
        """Return whether the field at `rows` is distinguishable from zero."""
        return not is_noise(rows, u, lambda u: system.build_linearisation(u)[0], settings.tolerance)

    if is_converged and any(
        map(is_significant, find_small_fields(settings._fields, u, COARSE_SCALE_FLOOR))
    ):
        return _iterate_newton(system, u, settings, max_forcing, FINE_SCALE_FLOOR)
    return u, is_converged


def _iterate_newton(
    system: Linearisable, u: Floats, settings: Krylov, max_forcing: float, floor: float
) -> tuple[Floats, bool]:
    """Return the last Newton–Krylov iterate from `u`, and whether it has converged.

    Progress is measured by the preconditioned residual, so the scaling of the equations does not
    matter. The forcing term of each step, at first `max_forcing`, follows the residual ratio of the
    previous step (Eisenstat and Walker 1996). `floor` limits the fields' scales.
    """
    residual, build_jacobian = system.build_linearisation(u)
    tolerance, has_several_fields = settings.tolerance, len(settings._fields) > 1
    max_steps = MAX_TENTATIVE_STEPS if settings._is_tentative else MAX_CYCLE_STEPS
    space = settings._space
    precondition = None
    forcing = max_forcing
    distance = 0.0
    should_rescale = True
    is_confirming = False
    peak_residual, total_ratio = space.compute_norm(residual), 1.0
    for _ in range(MAX_CYCLES):
        jacobian = build_jacobian()
        if precondition is None or should_rescale:
            precondition = precondition or settings.build_preconditioner(jacobian)
            inverse_norm = 0.0
            operator_norm = 0.0
            is_scaled = has_several_fields and u.any()
            weights = (
                compute_relative_weights(settings._fields, np.abs(u), floor) if is_scaled else None
            )
            preconditioned = _apply_preconditioner(precondition, residual, weights, space)
        del residual, build_jacobian  # each of these is as large as several states
        if not 0 < (old_norm := space.compute_norm(preconditioned)) < np.inf:
            return u, bool(old_norm == 0)
        state_norm = _compute_weighted_norm(u, weights, space)
        if is_confirming:
            forcing = CONFIRMATION_FORCING_TERM
        elif inverse_norm or max_forcing < MAX_FORCING_TERM:
            sufficient_ratio = tolerance * (
                state_norm / (inverse_norm * old_norm) if inverse_norm else 1
            )
            forcing = max(forcing, min(0.5 * sufficient_ratio, 0.5))
        cycle = run_gmres_cycle(
            _build_preconditioned_operator(jacobian, precondition, weights, space),
            preconditioned,
            forcing,
            max_steps,
            space,
        )
        du, ratio, step_count = cycle.solution, cycle.residual_ratio, cycle.step_count
        inverse_norm = max(cycle.inverse_norm, inverse_norm)
        operator_norm = max(cycle.norm, operator_norm)
        step_norm = space.compute_norm(du)
        del jacobian, preconditioned, cycle
        is_at_round_off = bool(max(inverse_norm * old_norm, step_norm) <= ROUND_OFF * state_norm)
        is_too_slow = settings._is_tentative and step_count == MAX_TENTATIVE_STEPS
        if not ratio < STALLED_RESIDUAL_RATIO or is_too_slow:
            return u, is_at_round_off
        du *= -1 if weights is None else -1 / weights
        step_length = float(system.compute_max_step(u, du))
        while True:
            trial = space.add_multiple(u, step_length, du)
            residual, build_jacobian = system.build_linearisation(trial)
            preconditioned = _apply_preconditioner(precondition, residual, weights, space)
            new_norm = space.compute_norm(preconditioned)
            if new_norm <= (1 - step_length * (1 - ratio) / 4) * old_norm:
                break
            del residual, build_jacobian, preconditioned
            if is_at_round_off or (step_length := step_length / 2) < MIN_STEP_LENGTH:
                return u, is_at_round_off
        u, distance = trial, distance + step_length * step_norm
        del du
        should_rescale = has_several_fields and _has_drifted(settings._fields, u, weights, floor)
        max_error = tolerance * _compute_weighted_norm(u, weights, space)
        is_confirming = bool(inverse_norm * new_norm <= max_error) and not should_rescale
        raw_norm = space.compute_norm(residual)
        peak_residual = max(peak_residual, raw_norm)
        total_ratio = total_ratio * new_norm / old_norm
        has_hidden_error = (
            raw_norm > max(MIN_HIDDEN_RESIDUAL, MIN_HIDDEN_LAG * total_ratio) * peak_residual
            and not settings._is_tentative
        )
        is_well_conditioned = inverse_norm * operator_norm <= MAX_TRUSTED_CONDITION
        is_estimate_reliable = is_well_conditioned or step_norm <= 10 * max_error
        if is_confirming and not has_hidden_error and is_estimate_reliable:
            return u, True
        forcing = min(max_forcing, 0.9 * (new_norm / old_norm) ** 2)
        if (
            distance > REBUILD_DISTANCE * state_norm
            and ratio ** (1 / step_count) > REBUILD_RATE
            and max_forcing == MAX_FORCING_TERM
        ):
            precondition, distance = None, 0.0
    return u, False


def _has_drifted(fields: Fields, u: Floats, weights: Floats | None, floor: float) -> bool:
    """Return whether `weights` is None, or a field's scale has changed by over a factor of e."""
    if weights is None:
        return True
    return bool(
        np.abs(np.log(compute_relative_weights(fields, np.abs(u), floor) / weights)).max() > 1
    )


def _apply_preconditioner(
    precondition: Solve, vector: Floats, weights: Floats | None, space: VectorSpace
) -> Floats:
    """Return `precondition(vector)` times any `weights`. Raise `InputError` on a wrong shape."""
    result = space.convert_vector(precondition(vector))
    if result.shape != vector.shape:
        raise InputError(
            f"The preconditioner returns shape {result.shape} for a vector of {len(vector)}."
        )
    return result if weights is None else result * weights


def _compute_weighted_norm(u: Floats, weights: Floats | None, space: VectorSpace) -> float:
    """Return the Euclidean norm of `u` times any `weights`."""
    return float(space.compute_norm(u if weights is None else u * weights))


def _build_preconditioned_operator(
    jacobian: Operator, precondition: Solve, weights: Floats | None, space: VectorSpace
) -> Solve:
    """Return the left-preconditioned `jacobian` as a function, in variables scaled by `weights`."""
    return lambda v: _apply_preconditioner(
        precondition, jacobian @ (v if weights is None else v / weights), weights, space
    )
