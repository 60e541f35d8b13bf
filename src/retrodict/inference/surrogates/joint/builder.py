"""The `SurrogateBuilder` of joint reduction, which fits each model to the last one's draws."""

from contextlib import suppress
from math import prod

import numpy as np

from retrodict.errors import InputError
from retrodict.evaluation.wrappers.fallback import UnreliableSurrogate
from retrodict.inference.context import InversionContext
from retrodict.inference.low_rank_modes import CentredPosterior
from retrodict.inference.model_types import is_joint
from retrodict.inference.outcomes import Choice
from retrodict.inference.surrogates.joint.bases import DrawFunction, JointTrainer, ReducedBases
from retrodict.inference.surrogates.joint.options import Joint, is_reducible
from retrodict.inference.surrogates.joint.surrogate import JointSurrogate
from retrodict.inference.validation import ValidationReport
from retrodict.models.base import Model
from retrodict.numerics.arrays import Floats
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.joint.model import JointModel

MAX_ROUNDS = 5
MAX_ERROR_RATIO = 0.7  # two rounds must reduce the error to this fraction
MAX_LOG_WEIGHT_SPREAD = 4.0  # of the Laplace approximation's log-weights
USER_MODEL_DESCRIPTION = "The reduced model that you gave"
USER_MODEL_CHOICE = Choice("joint", "the model that you gave passed the check")


def build_prior_sampler(context: InversionContext) -> DrawFunction:
    """Return a function that draws rows of z from the prior, with no misfit."""
    return lambda count: (
        context.streams.surrogate.standard_normal((count, context.prior.dim)),
        None,
    )


class JointBuilder:
    """Builds joint models with these `options`, around the modes of `centred`.

    `model` is the latest. A caller that has already solved for the first bases sets
    `initial_bases`.
    """

    def __init__(
        self, context: InversionContext, centred: CentredPosterior, options: Joint
    ) -> None:
        self.context = context.with_likelihood(centred.posterior.likelihood)
        self.options, self._centred = options, centred
        self.trainer = JointTrainer(self.context, options, options.target_error)
        self.max_rounds, self.screening_error = MAX_ROUNDS, 2 * options.target_error
        self.model: JointModel | None = None
        self.initial_bases: ReducedBases | None = None
        self._is_user_model = False
        self._surrogate: JointSurrogate | None = None
        self._errors = [np.inf, np.inf]  # of the models that were built here

    @property
    def description(self) -> str:
        return USER_MODEL_DESCRIPTION if self._is_user_model else "A jointly reduced model"

    def adopt_user_model(self, reduced: Model | None) -> bool:
        """Return whether `reduced` becomes the first model: it must be joint, and fit the prior."""
        context = self.context
        if reduced is None or not is_joint(reduced):
            return False
        reduced.check_parameters(context.prior.layout)
        if reduced.layout.shapes != context.prior.layout.shapes:
            context.recorder.add_note(
                f"{USER_MODEL_DESCRIPTION} was rejected: it was built for other unknowns."
            )
            return False
        model = reduced.with_layout(context.prior.layout)
        if (size := prod(model.shape)) != context.problem.schema.data.size:
            raise InputError(
                f"{USER_MODEL_DESCRIPTION} returns {size} values, but there are "
                f"{context.problem.schema.data.size} data."
            )
        if model.coordinates.express_in_prior(context.prior) is None:
            context.recorder.add_note(
                f"{USER_MODEL_DESCRIPTION} was rejected: it was built for a prior with other "
                "bounds, other logarithmic parameters or other tabulated distributions."
            )
            return False
        self.model, self._is_user_model = model, True
        return True

    def draw_initial_points(self, count: int) -> tuple[Floats, Floats | None]:
        """Return `count` rows of z from the prior or the Laplace approximation, and a misfit.

        The misfit weights Laplace draws towards the posterior. It is None if the draws are
        themselves the reference, or if there are several modes.
        """
        if self.options.reference == "prior":
            return build_prior_sampler(self.context)(count)
        modes, rng = self._centred.modes.significant, self.context.streams.surrogate
        z = np.vstack([mode.laplace.sample(-(-count // len(modes)), rng) for mode in modes])
        z = rng.permutation(z)[:count]
        if self.options.reference == "laplace" or len(modes) > 1:
            return z, None
        return z, modes[0].laplace.compute_squared_distance(
            z - modes[0].z
        ) / 2 - compute_half_square(z)

    @property
    def log_weight_spread(self) -> float:
        """The spread of the Laplace approximation's log-weights, if it was weighted."""
        low, high = np.quantile(self.trainer.hessians[0].delta, [0.16, 0.84])
        return float(high - low) / 2

    def build_surrogate(self) -> JointSurrogate:
        """Return the surrogate on the user's model, or else on one built from initial draws."""
        if self._is_user_model:
            return self._prepare_surrogate()
        trainer, draw, reference = self.trainer, self.draw_initial_points, self.options.reference
        bases = self.initial_bases or trainer.build_bases(trainer.build_subspace(draw), draw)
        self.initial_bases = None  # they hold a copy of the snapshots
        is_laplace_poor = reference == "auto" and self.log_weight_spread > MAX_LOG_WEIGHT_SPREAD
        if reference == "posterior" or is_laplace_poor:
            self.model, surrogate = bases.build_model(), None  # only to locate the posterior
            with suppress(UnreliableSurrogate):
                surrogate = self._warm_up_surrogate(is_final=False)
            self._rebuild_model(surrogate)
        else:
            self.model = trainer.build_model(bases, draw)
        return self._prepare_surrogate()

    def refine_surrogate(self, report: ValidationReport | None) -> JointSurrogate | None:
        """Return the surrogate on a new model, unless its sizes are fixed or its error stalls."""
        options, surrogate = self.options, self._surrogate
        has_fixed_size = options.has_fixed_size and not self._is_user_model
        if has_fixed_size or not is_reducible(self.context.problem.forward_model):
            return None
        if report is None or surrogate is None:
            surrogate, self.trainer.allows_local_cubature = None, False
        else:
            if not self._is_user_model:
                if self._should_stop(report):
                    return None
                self._errors.append(report.error)
                if surrogate.model.error < 1.3 * self.trainer.tolerance:
                    factor = np.clip(options.target_error / report.error, 0.5, 0.8)
                    self.trainer.tolerance *= float(factor)
            surrogate = None if surrogate.has_missed_mode(report) else surrogate
        self._is_user_model = False
        self._rebuild_model(surrogate)
        return self._prepare_surrogate()

    def _should_stop(self, report: ValidationReport) -> bool:
        """Return whether no model can improve on `report`, or it meets the user's tolerance."""
        options = self.options
        meets_tolerance = (
            options.tolerance is not None
            and not report.is_promising
            and report.error < 1.5 * options.target_error
        )
        has_stalled = report.error > MAX_ERROR_RATIO * self._errors[-2]
        return meets_tolerance or has_stalled or report.misses_model_failures

    def _rebuild_model(self, surrogate: JointSurrogate | None) -> None:
        """Build the next model from the draws of `surrogate`, or else from initial draws.

        `surrogate` is used only if the reference is the posterior or "auto".
        """
        trainer = self.trainer
        if surrogate is not None and self.options.reference in ("auto", "posterior"):
            trainer.is_on_posterior = True
            with suppress(UnreliableSurrogate):
                self.model = trainer.build_model(
                    trainer.build_bases(
                        trainer.build_subspace(surrogate.draw_points), surrogate.draw_points
                    ),
                    surrogate.draw_points,
                )
                return
        trainer.is_on_posterior, draw = False, self.draw_initial_points
        self.model = trainer.build_model(
            trainer.build_bases(trainer.build_subspace(draw), draw), draw
        )

    def _warm_up_surrogate(self, is_final: bool) -> JointSurrogate:
        """Return warmed-up chains on the current model, which also supplies warm starts."""
        model, warm_starts = self.model, self.context.full.evaluator.warm_starts
        assert model is not None
        if (
            warm_starts.default_state is not None
            and model.full is self.context.problem.forward_model
        ):
            warm_starts.predict = model.build_initial_guesses
        choice = USER_MODEL_CHOICE if self._is_user_model else None
        return JointSurrogate(self.context, self._centred, model, choice=choice, is_final=is_final)

    def _prepare_surrogate(self) -> JointSurrogate:
        """Return the surrogate on `model`, with an error model if it is to be corrected."""
        is_corrected = self.options.correction is not None
        surrogate = self._warm_up_surrogate(is_final=not is_corrected)
        self._surrogate = surrogate
        return surrogate.with_error_model() if is_corrected else surrogate
