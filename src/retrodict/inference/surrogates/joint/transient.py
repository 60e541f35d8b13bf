"""The state basis of joint reduction for a transient model, sized on held-out trajectories."""

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.inference.context import InversionContext
from retrodict.inference.surrogates.joint.options import MAX_MODES, Joint
from retrodict.inference.surrogates.snapshots import TransientSnapshotCollector
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.numerics.arrays import Floats
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.joint.model import JointModel
from retrodict.reduction.joint.parameters import Coordinates
from retrodict.reduction.options import ReductionOptions

VALIDATION_COUNT = 8
MAX_ATTEMPTS, INITIAL_TOLERANCE, MIN_TOLERANCE = 4, 1e-3, 1e-7
PREVIOUS_ROUND_WEIGHT = 0.3  # the weight of trajectories from the draws of an earlier round


class TrajectorySnapshots:
    """The trajectories solved so far, which are compressed as they arrive."""

    def __init__(self, context: InversionContext, model: UnsteadyModel, options: Joint) -> None:
        self._context = context
        self._options = options
        self.snapshots = TransientSnapshotCollector(context, model, context.prior)
        self._basis: Floats | None = None

    def build_model(
        self, basis: Floats, z: Floats, derivative_draws: Floats, target_error: float
    ) -> JointModel:
        """Return the most accurate model tried, after solves at `z` projected onto `basis`.

        The POD tolerance is lowered until the error at held-out rows of `z` meets `target_error`,
        or stalls. `derivative_draws` are further draws from the same distribution, which are not
        solved.
        """
        context, options, trajectories = self._context, self._options, self.snapshots.snapshot_set
        if self._basis is not basis:
            trajectories.scale_snapshots(PREVIOUS_ROUND_WEIGHT)
        z = z @ basis.T @ basis
        derivative_draws = derivative_draws @ basis.T @ basis
        self._basis = basis
        validation_points = context.prior.transform_latent(z[:VALIDATION_COUNT])
        full_residuals = context.full.compute_residuals(z[:VALIDATION_COUNT])
        if not (success_mask := np.isfinite(full_residuals).all(axis=1)).any():
            raise InsufficientSnapshots(
                "The model fails at too many of the points where it was solved."
            )
        trajectories.set_subspace_draws(context.prior.transform_latent(derivative_draws))
        self.snapshots.add_snapshots(context.prior.transform_latent(z[VALIDATION_COUNT:]))
        context.recorder.start_stage("Building the reduced model")
        tolerance, attempts = INITIAL_TOLERANCE, []
        for _ in range(MAX_ATTEMPTS):
            has_fixed_size = options.modes is not None
            reduction_options = ReductionOptions(
                options.modes or MAX_MODES,
                None,
                options.points,
                tolerance=None if has_fixed_size else tolerance,
            )
            reduced_model = self.snapshots.build_reduced_model(reduction_options)
            differences = (
                context.full.whiten_outputs(
                    reduced_model.compute_outputs(validation_points[success_mask])
                )
                - full_residuals[success_mask]
            )
            attempts.append(
                (
                    error := float(np.sqrt(2 * compute_half_square(differences).mean())),
                    reduced_model,
                )
            )
            has_stalled = len(attempts) > 1 and np.inf > error > 0.8 * attempts[-2][0]
            if error <= target_error or has_stalled or has_fixed_size:
                break
            tolerance = max(
                tolerance * np.clip(0.7 * target_error / error, 0.05, 0.5), MIN_TOLERANCE
            )
        error, reduced_model = min(attempts, key=lambda attempt: attempt[0])
        coordinates = Coordinates.from_prior(context.prior, basis)
        return JointModel.from_trajectory_model(reduced_model, coordinates, errors={"modes": error})
