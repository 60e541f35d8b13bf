"""A reduced model of experiments with few parameters, from incrementally compressed snapshots."""

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.evaluation.warm_starts import Solution
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior
from retrodict.reduction import masks
from retrodict.reduction.experiments.operator import SharedOperator, normalise_changes
from retrodict.reduction.experiments.parts import BoxMap
from retrodict.reduction.joint.centre import CentreLinearisation
from retrodict.reduction.joint.coefficients import (
    MAX_SNAPSHOT_ELEMENTS,
    CoefficientInterpolant,
    average_by_coefficient,
    flatten_coefficients,
)
from retrodict.reduction.model import ReducedModel
from retrodict.reduction.options import ReductionOptions
from retrodict.reduction.pod import compute_pod
from retrodict.reduction.project import Snapshots
from retrodict.reduction.unsteady.stream import IncrementalPod

PRIOR_DRAW_COUNT = MAX_SNAPSHOT_DRAWS = 128  # at which the coefficients are evaluated
PRIOR_WEIGHT = 0.01  # of the coefficients at the prior's draws, relative to those at snapshots
# The coefficients' POD tolerance over the state's. It is small, so that an operator that is affine
# in a few factors is exact even where they differ by orders of magnitude.
COEFFICIENT_TOLERANCE_RATIO = 1e-4


class SharedSnapshots(Snapshots):
    """The snapshots of a `model` for which `can_share_basis` holds.

    Each experiment's state is a snapshot of its own, relative to its state in the first solution.
    """

    def __init__(self, model: ResidualModel, prior: JointPrior, tangents: bool = True) -> None:
        super().__init__(model, prior, tangents)
        self._member: ResidualModel = self.equations.members[0]  # type: ignore[attr-defined]
        self._offsets = np.empty((0, self._member.size))
        self._streams = {
            name: IncrementalPod(1, len(rows)) for name, rows in self._member.blocks.items()
        }

    def add_solution(self, solution: Solution) -> None:
        super().add_solution(solution)
        columns = np.asarray(self._columns.pop())
        changes = columns.T.reshape(columns.shape[1], -1, self._member.size).copy()
        if len(self) == 1:
            self._offsets = changes[0].copy()
        changes[0] -= self._offsets
        changes = normalise_changes(self._member, changes, self._offsets)
        for name, rows in self._member.blocks.items():
            self._streams[name].add_block(
                changes[..., rows].reshape(1, -1, len(rows)).swapaxes(1, 2)
            )

    def _project_equations(self, options: ReductionOptions, pad_arrays: bool) -> ReducedModel:
        """Return the model on one basis, with interpolated coefficients."""
        layout = self.prior.layout
        own_layout = layout.without_auxiliary(self.model.argument_names)
        box = BoxMap.from_snapshots(own_layout, self.x, self.prior.logarithmic_mask)
        v = box.compute_inputs(self.x)
        central_v = v[np.abs(v).max(axis=1).argmin()]
        operator = SharedOperator(self.model, layout, box.coordinates.decoder, central_v)
        blocks = {name: stream.columns[0] for name, stream in self._streams.items()}
        columns = np.zeros((self._member.size, max(block.shape[1] for block in blocks.values())))
        for name, rows in self._member.blocks.items():
            columns[rows, : blocks[name].shape[1]] = blocks[name]
        basis = operator.compute_basis(columns, options.modes, options.get_cutoff(options.modes))
        interpolant, spectrum = self._fit_coefficients(operator.centre, options)
        return ReducedModel(
            box,
            *operator.build_parts(self._offsets.T, np.asarray(basis.modes), interpolant),
            spectra=basis.spectra | {"coefficients": spectrum},
            notes=tuple(filter(None, [basis.note])),
            full=self.model,
            pad_arrays=pad_arrays,
        )

    def _select_draws(self) -> tuple[Floats, Floats]:
        """Return parameters at, between and beyond the snapshots, and a weight for each row."""
        rng = np.random.default_rng(0)
        x = self.x[:: -(-len(self) // MAX_SNAPSHOT_DRAWS)]
        first, second = x[rng.integers(len(x), size=(2, MAX_SNAPSHOT_DRAWS))]
        between = first + rng.random((len(first), 1)) * (second - first)
        beyond = self.prior.transform_latent(self.prior.sample_sobol(PRIOR_DRAW_COUNT, rng))
        weights = np.r_[np.ones(len(x) + len(between)), np.full(len(beyond), PRIOR_WEIGHT)]
        order = rng.permutation(len(weights))
        return np.vstack([x, between, beyond])[order], weights[order]

    def _fit_coefficients(
        self, centre: CentreLinearisation, options: ReductionOptions
    ) -> tuple[CoefficientInterpolant, Floats]:
        """Return the interpolant of the coefficients, which needs no solve, and their spectrum."""
        origin = flatten_coefficients(centre, centre.x)
        x, weights = self._select_draws()

        def compute_change(point: Floats) -> Floats:
            """Return the change of the coefficients from the centre; zero if it is not finite."""
            change = flatten_coefficients(centre, point) - origin
            return change if np.isfinite(change.sum()) else np.zeros(len(origin))

        magnitudes = sum((np.abs(compute_change(point)) for point in x), np.zeros(len(origin)))
        if not (varying := np.flatnonzero(magnitudes)).size:
            raise InsufficientSnapshots(
                "The equations are the same at every snapshot: there is nothing to reduce."
            )
        scales = 1 / average_by_coefficient(centre, magnitudes[varying], varying)
        x = x[: max(MAX_SNAPSHOT_ELEMENTS // len(varying), 16 + 2 * self.prior.dim)]
        changes = np.array([compute_change(point)[varying] * scales for point in x])
        norms = np.linalg.norm(changes, axis=1)
        changes *= (weights[: len(x)] / np.maximum(norms, np.median(norms[norms > 0])))[:, None]
        count = options.term_modes or options.points
        tolerance = COEFFICIENT_TOLERANCE_RATIO * options.get_cutoff(count)
        is_exact = options.mask == "none"
        pod = compute_pod(
            changes.T, None if is_exact else count, tolerance=tolerance * (not is_exact)
        )
        indices = np.sort(masks.select_eim_rows(modes := np.asarray(pod.modes)))
        functions = np.linalg.solve(modes[indices].T, modes.T) * scales[indices, None] / scales
        return CoefficientInterpolant(varying, varying[indices], functions, 0.0), pod.spectra[""]
