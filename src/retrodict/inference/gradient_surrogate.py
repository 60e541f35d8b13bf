"""The choice of a cheap model that supplies the gradients of exact HMC."""

import numpy as np

from retrodict.inference.context import InversionContext
from retrodict.inference.low_rank_modes import CentredPosterior
from retrodict.inference.model_types import is_joint, is_residual
from retrodict.models.base import Model
from retrodict.reduction.surrogate_gradient import SurrogateGradient, build_surrogate_gradient


def find_gradient_surrogate(
    context: InversionContext, centred: CentredPosterior, reduced: Model | bool
) -> SurrogateGradient | None:
    """Return a target with cheap gradients, or None unless one is accurate at the only mode.

    It is built once, on the user's surrogate `reduced`. If that is True, it is built on the
    model's own coarse discretisation.
    """
    model, (posterior, modes) = context.problem.forward_model, centred
    surrogate = model.coarse if reduced is True and is_residual(model) else reduced
    if surrogate is None or isinstance(surrogate, bool) or is_joint(surrogate):
        return None

    def build_force() -> SurrogateGradient | None:
        """Return the corrected surrogate or None, and note the outcome."""
        cheap = context.with_likelihood(posterior.likelihood).build_surrogate_posterior(
            surrogate, use_fallback=False
        )
        force, error = build_surrogate_gradient(
            posterior, cheap, modes.significant[0].laplace, context.streams.validation
        )
        name = "The given approximation" if surrogate is reduced else "The model on linear elements"
        if force is not None:
            context.recorder.add_note(
                f"{name} supplied the sampler's gradients, and the full model accepted or "
                "rejected each step."
            )
        elif surrogate is reduced:
            reason = (
                f"its error is {error:.2g}" if error < np.inf else "it has no derivatives there"
            )
            context.recorder.add_note(f"{name} could not supply the sampler's gradients: {reason}.")
        return force

    return context.recall_stage("force", build_force) if len(modes.significant) == 1 else None
