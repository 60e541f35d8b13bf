"""Construction of the jointly reduced model that `rd.reduce` returns."""

from dataclasses import replace

import numpy as np

from retrodict.errors import InferenceFailure, InputError, NotConverged
from retrodict.inference.context import InversionContext
from retrodict.inference.derivative_checks import require_derivatives
from retrodict.inference.low_rank_modes import find_low_rank_modes
from retrodict.inference.outcomes import Failure, FailureCode
from retrodict.inference.surrogates.joint.bases import JointTrainer
from retrodict.inference.surrogates.joint.builder import JointBuilder, build_prior_sampler
from retrodict.inference.surrogates.joint.options import Joint
from retrodict.inference.surrogates.loop import Fallback, run_surrogate_loop
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.joint.model import JointModel

VALIDATION_COUNT, MAX_ROUNDS = 32, 3


def build_joint_model(context: InversionContext, options: Joint) -> JointModel:
    """Return a joint model, validated on the posterior unless `options.reference` is "prior".

    With that reference, the data are not used.
    """
    require_derivatives(context, "Joint reduction")
    if options.correction is not None:
        raise InputError(
            "correction= is for rd.invert. For a less accurate model, give a tolerance."
        )
    model, error = (_build_on_prior if options.reference == "prior" else _build_on_posterior)(
        context, options
    )
    if not options.has_fixed_size and not error <= 1.5 * options.target_error:
        raise NotConverged(
            f"The reduced model's error is {error:.2g}, above the tolerance of "
            f"{options.target_error:g}. "
            "Raise the tolerance, and let rd.invert correct for the error.",
            model,
        )
    return model


def _build_on_posterior(context: InversionContext, options: Joint) -> tuple[JointModel, float]:
    """Return the last model of the surrogate loop, and its error on the posterior."""
    centred = find_low_rank_modes(context)
    assert centred is not None
    builder = JointBuilder(context, centred, options)
    try:
        outcome = run_surrogate_loop(context, [builder], Fallback.KEEP_DRAWS)
    except InferenceFailure as error:
        outcome = Failure.from_error(FailureCode.SAMPLING_FAILED, error)
    if isinstance(outcome, Failure):
        if outcome.draws is None:
            raise NotConverged(f"No reduced model was checked: {outcome.reason}.", builder.model)
        outcome = outcome.draws
    model, report = builder.model, outcome.validation
    assert model is not None
    assert report is not None
    if report.failure_reason:
        model = replace(model, notes=(f"It would fail the check: {report.failure_reason}.",))
    return model, report.error


def _build_on_prior(context: InversionContext, options: Joint) -> tuple[JointModel, float]:
    """Return a model for the prior, and its RMS error at new draws in units of the noise.

    For typical data, that error corresponds to `model_error`.
    """
    trainer = JointTrainer(context, options, options.target_error)
    draw = build_prior_sampler(context)
    for _ in range(1 if options.has_fixed_size else MAX_ROUNDS):
        model = trainer.build_model(trainer.build_bases(trainer.build_subspace(draw), draw), draw)
        context.recorder.start_stage("Checking the reduced model")
        z = draw(VALIDATION_COUNT)[0]
        full, reduced = (
            posterior.compute_residuals(z)
            for posterior in (
                context.full,
                context.build_surrogate_posterior(model, use_fallback=False),
            )
        )
        squares = 2 * compute_half_square(full - reduced)[np.isfinite(full[:, 0])]
        error = float(np.sqrt(squares.mean()))
        if error <= 1.2 * options.target_error or model.error > 1.5 * trainer.tolerance:
            break
        trainer.tolerance *= max(options.target_error / error, 0.5)
    return replace(model, notes=(f"Across the prior its error is {error:.2g}.",)), error
