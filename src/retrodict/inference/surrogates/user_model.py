"""The `SurrogateBuilder` for a model that the user passes as `reduced`."""

from dataclasses import dataclass, replace

import numpy as np

from retrodict.inference.context import InversionContext
from retrodict.inference.dense_modes import find_full_modes, search_modes
from retrodict.inference.model_types import is_reduced
from retrodict.inference.surrogates.base import Corrector
from retrodict.inference.surrogates.maximin import MaximinDesign, compute_max_distance
from retrodict.inference.surrogates.model_surrogate import ModelSurrogate
from retrodict.inference.validation import ValidationReport
from retrodict.models.base import Model
from retrodict.probability.error_model import select_error_model

MAX_PRIOR_DISTANCE = 0.25  # in units of the noise, for a model that is valid across the prior


class _UserSurrogate(ModelSurrogate):
    """A surrogate that cannot be refined, so its error may be added to the noise instead."""

    def build_corrector(self, report: ValidationReport, is_requested: bool) -> Corrector | None:
        surrogate: ModelSurrogate = self
        if report.error > report.limits.max_error:
            adjusted = self._add_error_model()
            if (adjusted_report := adjusted.measure_error(None)).error < report.error:
                surrogate, report = adjusted, adjusted_report
        return ModelSurrogate.build_corrector(surrogate, report, is_requested)

    def _add_error_model(self) -> ModelSurrogate:
        """Return this surrogate, with its error near the full posterior added to the noise."""
        context, modes = self.context, find_full_modes(self.context)
        count = 2 * context.policy.validation.draw_count
        x = context.prior.transform_latent(modes.laplace.sample(count, context.streams.surrogate))
        likelihood = select_error_model(
            context.problem.likelihood,
            context.full.evaluator.compute_outputs(x),
            self.posterior.evaluator.compute_outputs(x),
        )
        posterior = context.with_likelihood(likelihood).build_surrogate_posterior(
            self.posterior.evaluator.unbound_model
        )
        return ModelSurrogate(
            context, replace(posterior, is_local=True), modes, required_points=modes.significant
        )


@dataclass(frozen=True)
class UserModelBuilder:
    """Offers `model` once, as it is."""

    context: InversionContext
    model: Model
    description, max_rounds, screening_error = "The reduced model that you gave", 1, np.inf

    def build_surrogate(self) -> ModelSurrogate:
        """Return the surrogate, with its own modes only if it is accurate across the prior."""
        context, full = self.context, self.context.full
        posterior = context.build_surrogate_posterior(self.model)
        self._supply_initial_guesses()
        context.recorder.start_stage("Checking the reduced model")
        design = MaximinDesign(context.prior, context.streams.surrogate)
        z = design.select_points(8 + 4 * context.prior.dim)
        distance = compute_max_distance(posterior.compute_residuals(z), full.compute_residuals(z))
        if distance < MAX_PRIOR_DISTANCE:
            return _UserSurrogate(context, posterior, search_modes(context, posterior))
        modes = find_full_modes(context)
        return _UserSurrogate(
            context, replace(posterior, is_local=True), modes, required_points=modes.significant
        )

    def refine_surrogate(self, report: ValidationReport | None) -> None:
        """Return None, because the user's model is never modified."""

    def _supply_initial_guesses(self) -> None:
        """Start the full model's iterative solves from the states of a reduced `model`."""
        evaluator, model = self.context.full.evaluator, self.model
        if not (evaluator.is_iterative and is_reduced(model)):
            return
        if predict := model.get_guess_function(self.context.problem.forward_model):
            select_values = model.build_selector(self.context.prior.layout)
            evaluator.warm_starts.predict = lambda x: predict(select_values(x))
