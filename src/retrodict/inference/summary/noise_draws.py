"""Draws of the noise's unknowns, and of the noise itself, for a result."""

import numpy as np

from retrodict.inference.context import InversionContext
from retrodict.inference.summary.warnings import collect_prior_warnings
from retrodict.models.gaps import restore_gaps
from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.priors import Prior


class NoiseDraws:
    """The `values` of the noise's unknowns, for parameter draws of `shape` (chains, draws).

    If `values` is None, because the run stopped early, they are drawn conditionally on
    `predictions`, or from the prior if no prediction is finite.
    """

    def __init__(
        self,
        context: InversionContext,
        values: Floats | None,
        predictions: Floats,
        shape: tuple[int, ...],
    ) -> None:
        likelihood = context.problem.likelihood
        finite_predictions = predictions[np.isfinite(predictions).all(axis=1)]
        if len(finite_predictions):
            likelihood = likelihood.fit_parameters(finite_predictions.mean(axis=0))
        self.fitted_likelihood, self.layout = likelihood, likelihood.unknown_layout
        self.warnings: list[str] = []
        self.values: Floats = np.empty((*shape, 0)) if values is None else values
        if not (size := self.layout.size):
            return
        if values is not None:
            priors = _list_entry_priors(likelihood)
            z = np.clip(JointPrior(priors).invert_transform(values.reshape(-1, size)), -100, 100)
            self.warnings = collect_prior_warnings(priors, z, context.policy.warnings)
        elif len(finite_predictions):
            conditional_draws = context.full.likelihood.compute_noise_quantiles(
                context.full.whiten_outputs(finite_predictions),
                context.streams.summary.random((len(finite_predictions), size)),
            )
            self.values = np.resize(conditional_draws, (*shape, size))
        else:
            self.values = likelihood.sample_unknowns(context.streams.summary, shape)
        self.fitted_likelihood = likelihood.fix_unknowns(np.median(self.values, axis=(0, 1)))


def _list_entry_priors(likelihood: Likelihood) -> dict[str, Prior]:
    """Return the prior of each scalar among the noise's unknowns, by a name like `noise_sd[A]`."""
    priors: dict[str, Prior] = {}
    for name, prior in likelihood.unknowns.items():
        labels = likelihood.unknown_labels.get(name)
        names = [name] if labels is None else [f"{name}[{label}]" for label in labels.values]
        priors |= dict.fromkeys(names, prior)
    return priors


def replicate_data(
    likelihood: Likelihood, noise_values: Floats, predictions: Floats, rng: np.random.Generator
) -> Floats:
    """Return simulated data for `predictions`, each of which has its own `noise_values`.

    All have shape (chains, draws, ...). A prediction that is not finite, or is outside the
    likelihood's support, gives NaN.
    """
    valid_mask = np.isfinite(restore_gaps(predictions)) & (predictions >= likelihood.min_outputs)
    outputs = np.where(valid_mask, predictions, np.maximum(likelihood.data, likelihood.min_outputs))
    if not likelihood.unknowns:
        return np.where(valid_mask, likelihood.sample_data(rng, outputs), np.nan)
    for index in np.ndindex(outputs.shape[:2]):
        fixed = likelihood.fix_unknowns(noise_values[index])
        outputs[index] = fixed.sample_data(rng, outputs[index])
    return np.where(valid_mask, outputs, np.nan)
