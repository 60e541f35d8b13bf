"""Inexact Gauss–Newton–CG, for problems whose Jacobian is too large to form."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.randomised import Product
from retrodict.optimisation.gauss_newton import DescentBatch, run_descents
from retrodict.probability.lowrank import LowRankGaussian, compute_max_rank

MAX_ITERATIONS, MAX_CG_ITERATIONS, MAX_REFRESHES, MAX_HALVINGS = 300, 300, 8, 30
# Secants are stored only while a step's predicted gain is below `MAX_SECANT_GAIN`.
MAX_SECANTS, MAX_SECANT_GAIN = 6, 2.0
MAX_DIRECTION_ELEMENTS = 2**22  # of the search directions that CG stores
INITIAL_RADIUS = 3.0  # the maximum change of any entry of z in a step
INITIAL_CG_TOLERANCE, MIN_CG_TOLERANCE = 0.3, 1e-3  # on the relative residual
# Far from a minimum, a preconditioned step moves a long way in the weakly informed directions, and
# its nonlinear effect on the stiff ones limits the line search. After a shorter fraction of a step,
# plain CG takes the next, since its first iterations correct the stiff directions alone.
MIN_PRECONDITIONED_LENGTH = 0.3
# Earlier CG solves precondition only after a step whose predicted gain is below this. Farther from
# the minimum they lengthen the weakly informed part of a step, which costs nonlinear solves.
MAX_RECYCLING_GAIN = 10.0
# A line search cannot resolve a smaller gain if the solves are iterative. The distance from the
# minimum is then at most 0.014 standard deviations.
MIN_ITERATIVE_TOLERANCE = 1e-4

Secant = tuple[Floats, Floats]  # a step, and the change in the gradient over it


class _Proposal(NamedTuple):
    """A quasi-Newton step from the current point."""

    gradient: Floats  # (dim,), projected
    step: Floats  # (dim,)
    gain: float  # the decrease of the energy that the full step predicts


class _CgSolution(NamedTuple):
    """The result of conjugate gradients."""

    vector: Floats  # (dim,)
    is_converged: bool
    directions: Floats  # (count, dim): orthonormal in the matrix's product
    images: Floats  # the matrix times `directions`


class _Trial(NamedTuple):
    """The point at which a line search ends."""

    point: PointLinearisation
    length: float  # as a fraction of the proposed step
    decrease: float  # of the energy


class NewtonCgBatch(DescentBatch[_Trial | None]):
    """A batch of one descent with a line search; each linearisation may hold a factorisation.

    An iteration has no proposal if CG must be repeated with other settings.
    """

    def __init__(
        self,
        start: PointLinearisation,
        tolerance: float,
        preconditioner: LowRankGaussian | None,
        weights: Floats | float,
        fixed_direction: Floats | None,
        has_arrived: Callable[[PointLinearisation], bool],
    ) -> None:
        """Begin at `start`. The other parameters are those of `minimise_newton_cg`."""
        super().__init__(np.ones(1, bool))
        self.point, self.is_converged, self._is_finished = start, False, False
        self._is_iterative = start.posterior.evaluator.is_iterative
        self._tolerance = max(tolerance, MIN_ITERATIVE_TOLERANCE * self._is_iterative)
        self._has_arrived = has_arrived
        self._cg_history: list[_CgSolution] = []  # only if products are iterative solves
        self._weights, self._fixed_direction = weights, fixed_direction
        self._preconditioner, self._refresh_count = preconditioner, 0
        self._cg_tolerance, self._radius = INITIAL_CG_TOLERANCE, INITIAL_RADIUS
        self._secants: list[Secant] = []
        self._uses_preconditioner, self._uses_history = True, False
        self._proposal: _Proposal | None = None

    def propose_steps(self) -> None:
        self._proposal = None
        if not self._is_finished and self._has_arrived(self.point):
            self._finish_descent(is_converged=True)
        if self._is_finished:
            return
        gradient = self._compute_gradient(self.point)
        step, is_solved = self._compute_step(gradient)
        if not is_solved and self._refresh_count < MAX_REFRESHES:
            self._refresh_preconditioner()
            return
        gain = float(-gradient @ step / 2)
        if gain > self._tolerance or self._cg_tolerance <= MIN_CG_TOLERANCE:
            self._proposal = _Proposal(gradient, step, gain)
        else:  # a loose solve resolves only the stiff directions, so it may miss a larger gain
            self._cg_tolerance = MIN_CG_TOLERANCE

    def apply_stop_test(self, best_energy: float) -> Flags:
        if self._proposal is not None and not self._proposal.gain > self._tolerance:
            self._finish_descent(is_converged=bool(np.isfinite(self._proposal.gain)))
        return np.array([self._is_finished])

    def evaluate_steps(self) -> _Trial | None:
        """Return the first point of a backtracking line search with sufficient decrease, if any."""
        if self._proposal is None:
            return None
        current, (_, step, gain) = self.point, self._proposal
        length = min(1.0, self._radius / np.abs(step).max())
        for _ in range(MAX_HALVINGS):
            z = current.z + length * step
            if (point := PointLinearisation.from_point(current.posterior, z, current)) is not None:
                decrease = self._compute_energy(current) - self._compute_energy(point)
                if decrease > 2e-4 * length * gain:
                    return _Trial(point, length, decrease)
            length /= 2
        return None

    def update_descents(self, trial: _Trial | None) -> None:
        if self._proposal is None:
            return
        if trial is not None:
            self._accept_step(self._proposal, trial)
        elif self._secants:  # retry with the plain Gauss–Newton step
            self._secants = []
        else:
            self._finish_descent(is_converged=self._proposal.gain < 100 * self._tolerance)

    def _finish_descent(self, is_converged: bool) -> None:
        """Make the next stop test succeed, with the outcome `is_converged`."""
        self._is_finished, self.is_converged = True, is_converged

    def _accept_step(self, proposal: _Proposal, trial: _Trial) -> None:
        """Move along `proposal` to `trial`, and adapt the radius, CG's tolerance and secants."""
        (gradient, step, gain), (point, length, decrease) = proposal, trial
        self._uses_preconditioner = length >= MIN_PRECONDITIONED_LENGTH
        self._uses_history = gain < MAX_RECYCLING_GAIN
        predicted_decrease = gain * length * (2 - length)
        min_radius = self._radius if decrease > 0.5 * predicted_decrease else 0
        self._radius = max(2 * length * np.abs(step).max(), min_radius)
        # Solve more accurately where the quadratic model is good (Eisenstat and Walker 1996).
        self._cg_tolerance = (
            float(np.clip(abs(1 - decrease / predicted_decrease) / 4, MIN_CG_TOLERANCE, 0.1))
            if length == 1
            else 0.1
        )
        gradient_change = self._compute_gradient(point) - gradient
        self._secants = self._secants[1 - MAX_SECANTS :] if gain < MAX_SECANT_GAIN else []
        if gain < MAX_SECANT_GAIN and gradient_change @ step > 0:
            self._secants.append((length * step, gradient_change))
        self.point = point

    def _refresh_preconditioner(self) -> None:
        """Make the Laplace approximation at the current point the preconditioner."""
        z = self.point.z
        hessian = self.point.compute_eigenpairs(
            np.random.default_rng(0), 1.0, compute_max_rank(len(z))
        )
        self._preconditioner = LowRankGaussian.from_hessian(z, hessian)
        self._refresh_count += 1
        self._cg_history, self._uses_preconditioner = [], True

    def _compute_energy(self, point: PointLinearisation) -> float:
        """Return the objective at `point`."""
        return point.misfit + float(np.sum(self._weights * point.z**2)) / 2

    def _compute_gradient(self, point: PointLinearisation) -> Floats:
        """Return the objective's projected gradient at `point`, shape (dim,)."""
        return self._project_vector(point.gradient + self._weights * point.z)

    def _project_vector(self, v: Floats) -> Floats:
        """Return `v`, shape (dim,), without its component along the fixed direction."""
        direction = self._fixed_direction
        return v if direction is None else v - (v @ direction) * direction

    def _apply_hessian(self, v: Floats) -> Floats:
        """Return the objective's projected Gauss–Newton Hessian applied to `v`, shape (dim,)."""
        return self._project_vector(self.point.apply_hessian(v[None])[0] + self._weights * v)

    def _apply_preconditioner(self, v: Floats) -> Floats:
        """Return the preconditioner's projected covariance applied to `v`, shape (dim,).

        Each earlier CG solve makes it exact on that solve's directions (Gratton et al. 2011).
        """
        if not self._uses_preconditioner:
            return v
        history, coefficients = self._cg_history if self._uses_history else [], []
        for solution in reversed(history):
            coefficients.append(solution.directions @ v)
            v = v - coefficients[-1] @ solution.images
        if (gaussian := self._preconditioner) is not None:
            v = self._project_vector(gaussian.scale_rows(v, gaussian.scales**2))
        for solution, weights in zip(history, reversed(coefficients), strict=True):
            v = v + (weights - solution.images @ v) @ solution.directions
        return v

    def _record_solution(self, solution: _CgSolution) -> None:
        """Add `solution` to the preconditioner, and drop the oldest beyond the memory limit."""
        history = self._cg_history
        history.append(
            solution._replace(directions=solution.directions.copy(), images=solution.images.copy())
        )
        while sum(entry.directions.size for entry in history) > 4 * MAX_DIRECTION_ELEMENTS:
            del history[0]

    def _compute_step(self, gradient: Floats) -> tuple[Floats, bool]:
        """Return the quasi-Newton step for `gradient`, shape (dim,), and whether CG converged.

        As in L-BFGS, the secants add the curvature that Gauss–Newton omits, without which
        convergence is slow.
        """
        rhs, coefficients = -gradient, []
        for s, y in reversed(self._secants):
            coefficients.append(s @ rhs / (s @ y))
            rhs = rhs - coefficients[-1] * y
        solution = _solve_cg(
            self._apply_hessian, self._apply_preconditioner, rhs, self._cg_tolerance
        )
        if self._is_iterative:
            self._record_solution(solution)
        step = solution.vector
        for (s, y), coefficient in zip(self._secants, reversed(coefficients), strict=True):
            step = step + (coefficient - y @ step / (s @ y)) * s
        return step, solution.is_converged


def minimise_newton_cg(
    posterior: Posterior,
    z: Floats,
    tolerance: float,
    *,
    preconditioner: LowRankGaussian | None = None,
    weights: Floats | float = 1.0,
    fixed_direction: Floats | None = None,
    has_arrived: Callable[[PointLinearisation], bool] = lambda _: False,
) -> tuple[PointLinearisation, bool] | None:
    """Return a minimum of misfit + Σ weights z²/2 from `z`, and whether it converged.

    The result is None if the model fails at `z`. The iteration stops when a full step would gain
    less than `tolerance`, or when `has_arrived` is true of the current point. `preconditioner` is a
    nearby Laplace approximation, for CG. A failed solve shortens the step. All steps are orthogonal
    to the unit vector `fixed_direction`. That, `z` and an array of `weights` have shape (dim,).
    """
    if (start := PointLinearisation.from_point(posterior, z)) is None:
        return None
    batch = NewtonCgBatch(start, tolerance, preconditioner, weights, fixed_direction, has_arrived)
    del start  # its factorisation must be freed after the first step
    run_descents(batch, MAX_ITERATIONS)
    return batch.point, batch.is_converged


def _solve_cg(
    apply_matrix: Product, apply_preconditioner: Product, rhs: Floats, tolerance: float
) -> _CgSolution:
    """Return the solution for `rhs`, which has converged if the relative residual is `tolerance`.

    `apply_matrix` and `apply_preconditioner` act on vectors of the shape of `rhs`, (dim,).

    Each direction is made conjugate to all stored ones, not only to the last. Round-off would
    otherwise reintroduce the stiffest directions repeatedly, at two solves each time.
    """
    stored_count = int(np.clip(MAX_DIRECTION_ELEMENTS // len(rhs), 1, MAX_CG_ITERATIONS))
    directions, images = np.empty((2, stored_count, len(rhs)))
    solution, residual, target_norm = np.zeros(len(rhs)), rhs, tolerance * np.linalg.norm(rhs)
    for i in range(MAX_CG_ITERATIONS):
        if np.linalg.norm(residual) <= target_norm:
            return _CgSolution(solution, True, directions[:i], images[:i])
        direction = apply_preconditioner(residual)
        direction = direction - images[:i] @ direction @ directions[:i]
        image = apply_matrix(direction)
        if not 0 < (energy_norm := np.sqrt(direction @ image)) < np.inf:
            solution = solution if i else np.full(len(rhs), np.nan)
            return _CgSolution(solution, False, directions[:i], images[:i])
        slot = min(i, stored_count - 1)
        directions[slot], images[slot] = direction / energy_norm, image / energy_norm
        length = directions[slot] @ residual
        solution, residual = solution + length * directions[slot], residual - length * images[slot]
    return _CgSolution(solution, False, directions, images)
