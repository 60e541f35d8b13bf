"""The integrator of split HMC, with reversible subdivision of unstable steps.

An unstable step is halved until it is stable, and is valid only if the reverse step would be
subdivided equally (as in Bou-Rabee et al. 2025). Stiff regions are thus reached, and cost extra
only when visited. An invalid step only reverses the velocity. Followed by a velocity flip, every
step is then its own inverse and preserves volume, so the trajectory may continue.

Every array has one row for each chain. An `angle` has the shape (chains, 1).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from retrodict.evaluation.target import Target
from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import get_backend, select_fields, update_rows
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.sampling.shear import Shear

MAX_ENERGY_RANGE = 2.0  # within one step; a step that exceeds it is subdivided
MAX_HALVINGS = 7

# The outcomes of a step.
DONE, UNSTABLE, FAILED, IRREVERSIBLE = range(4)
_Carry = tuple[Any, ...]  # the variables of a `while_loop`, starting with its counter


class PhasePoint(NamedTuple):
    """The position and velocity of each chain, with the values computed there."""

    y: Array
    z: Array
    velocity: Array
    misfit: Array  # of the density that gives the force
    kick: Array  # the remainder's gradient, times the reference's covariance
    energy: Array  # with the kinetic part

    def reverse_velocity(self) -> "PhasePoint":
        """Return the same points with negated velocities."""
        return self._replace(velocity=-self.velocity)


@dataclass(frozen=True)
class Integrator:
    """The dynamics of `force`, split around `reference`, in the coordinates y of any `shear`."""

    force: Target
    reference: LowRankGaussian
    shear: Shear | None = None

    def to_y(self, z: Array) -> Array:
        """Return the sheared coordinates of `z`."""
        return z if self.shear is None else z - self.shear.compute_offset(z)

    def evaluate_force(self, y: Array, z: Array) -> tuple[Array, Array]:
        """Return the force's misfit and kick at the points with coordinates `y` and `z`."""
        xp, reference = get_backend(z).xp, self.reference
        misfit, gradient = self.force.compute_gradients(z)
        gradient = (
            gradient + z if self.shear is None else self.shear.transform_gradient(y, gradient + z)
        )
        kick = reference.scale_rows(gradient, reference.scales**2) - (y - reference.mean)
        # Any force keeps the chain exact, so non-finite derivatives are replaced by zero.
        return misfit, xp.where(xp.isfinite(kick), kick, 0.0)

    def build_point(
        self, y: Array, z: Array, velocity: Array, misfit: Array, kick: Array
    ) -> PhasePoint:
        """Return the phase point with these fields and its total energy."""
        energy = (
            misfit + compute_half_square(z) + self.reference.compute_squared_distance(velocity) / 2
        )
        return PhasePoint(y, z, velocity, misfit, kick, energy)

    def _integrate_step(self, start: PhasePoint, angle: Array) -> PhasePoint:
        """Return the point after a half kick, a rotation by `angle` and a half kick."""
        xp = get_backend(start.z).xp
        cos, sin, kick_size = xp.cos(angle), xp.sin(angle), xp.tan(angle / 2)
        velocity, offset = start.velocity - kick_size * start.kick, start.y - self.reference.mean
        y = self.reference.mean + cos * offset + sin * velocity
        z = y if self.shear is None else y + self.shear.compute_offset(y)
        misfit, kick = self.evaluate_force(y, z)
        velocity = cos * velocity - sin * offset - kick_size * kick
        return self.build_point(y, z, velocity, misfit, kick)

    def _integrate_substeps(
        self, level: Array, start: PhasePoint, angle: Array
    ) -> tuple[PhasePoint, Array]:
        """Return the end and outcome of one step of `angle` in 2**`level` equal substeps.

        A chain stops as soon as its energy's range exceeds `MAX_ENERGY_RANGE`.
        """
        (xp, _, while_loop), count = get_backend(start.z), 2**level
        angle = angle / count

        def extend_range(index: Array, end: PhasePoint, low: Array, high: Array) -> _Carry:
            """Return the next loop variables, with the energy's range extended to `end`."""
            low, high = xp.minimum(low, end.energy), xp.maximum(high, end.energy)
            return index + 1, end, low, high, high - low <= MAX_ENERGY_RANGE

        def take_substep(carry: _Carry) -> _Carry:
            """Return the loop variables after one substep of the stable chains."""
            index, end, low, high, stable_mask = carry
            end = update_rows(stable_mask, self._integrate_step, (end, angle), end)
            return extend_range(index, end, low, high)

        _, end, low, _, stable_mask = while_loop(
            lambda carry: (carry[0] < count) & carry[-1].any(),
            take_substep,
            extend_range(0, self._integrate_step(start, angle), start.energy, start.energy),
        )
        outcome = update_rows(
            ~stable_mask, _classify_instability, (end, low), xp.zeros(len(low), int)
        )
        return end, outcome

    def _refine_step(
        self, level: Array, start: PhasePoint, angle: Array
    ) -> tuple[PhasePoint, Array]:
        """Return `_integrate_substeps`, or IRREVERSIBLE where a coarser reverse step is stable."""
        xp, _, while_loop = get_backend(start.z)
        end, outcome = self._integrate_substeps(level, start, angle)

        def check_reverse(coarser: Array, point: PhasePoint, angle: Array) -> Array:
            """Return the outcome of the step to `point`, given its reverse at level `coarser`."""
            reverse_outcome = self._integrate_substeps(coarser, point.reverse_velocity(), angle)[1]
            return xp.where(reverse_outcome == UNSTABLE, DONE, IRREVERSIBLE)

        def check_level(carry: _Carry) -> _Carry:
            """Return the next coarser level, and the outcomes after a check of this one."""
            coarser, outcome = carry
            check = partial(check_reverse, coarser)
            return coarser - 1, update_rows(outcome == DONE, check, (end, angle), outcome)

        return end, while_loop(lambda carry: carry[0] >= 0, check_level, (level - 1, outcome))[1]

    def _subdivide_step(self, start: PhasePoint, angle: Array) -> tuple[PhasePoint, Array]:
        """Return the end and outcome of an unstable step, at its first stable level."""
        xp, _, while_loop = get_backend(start.z)

        def try_level(carry: _Carry) -> _Carry:
            """Return the next level, and the results after the unstable chains try this one."""
            level, end, outcome = carry
            refine = partial(self._refine_step, level)
            return level + 1, *update_rows(
                outcome == UNSTABLE, refine, (start, angle), (end, outcome)
            )

        _, end, outcome = while_loop(
            lambda carry: (carry[0] <= MAX_HALVINGS) & (carry[2] == UNSTABLE).any(),
            try_level,
            (1, start, xp.full(len(angle), UNSTABLE, int)),
        )
        invalid_mask = outcome == IRREVERSIBLE
        end = select_fields(invalid_mask, start.reverse_velocity(), end)
        return end, xp.where(invalid_mask, DONE, outcome)

    def take_adaptive_step(
        self, start: PhasePoint, angle: Array
    ) -> tuple[PhasePoint, Array, Array]:
        """Return each chain's end point and outcome, and a mask of the subdivided steps."""
        end, outcome = self._integrate_substeps(0, start, angle)
        unstable_mask = outcome == UNSTABLE
        end, outcome = update_rows(
            unstable_mask, self._subdivide_step, (start, angle), (end, outcome)
        )
        return end, outcome, unstable_mask

    def integrate_trajectory(
        self, start: PhasePoint, angle: Array, step_counts: Array
    ) -> tuple[PhasePoint, Array, Array]:
        """Return the end points, outcomes and subdivision mask after `step_counts` steps each."""
        xp, _, while_loop = get_backend(start.z)

        def take_step(carry: _Carry) -> _Carry:
            """Return the loop variables after one step of the active chains."""
            index, active_mask, end, outcome, subdivided_mask = carry
            end, outcome, step_mask = update_rows(
                active_mask, self.take_adaptive_step, (end, angle), (end, outcome, subdivided_mask)
            )
            active_mask = (outcome == DONE) & (index + 1 < step_counts)
            return index + 1, active_mask, end, outcome, subdivided_mask | step_mask

        initial = 0, step_counts > 0, start, xp.zeros(len(angle), int), xp.zeros(len(angle), bool)
        return while_loop(lambda carry: carry[1].any(), take_step, initial)[2:]


def _classify_instability(end: PhasePoint, min_energy: Array) -> Array:
    """Return FAILED or UNSTABLE for steps to `end` whose energy range, from `min_energy`, is wide.

    If the prior's energy alone exceeds the range, the step is unstable rather than failed.
    """
    xp = get_backend(end.z).xp
    is_in_range = compute_half_square(end.z) - min_energy <= MAX_ENERGY_RANGE
    return xp.where(xp.isinf(end.misfit) & is_in_range, FAILED, UNSTABLE)
