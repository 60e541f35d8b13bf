"""Checks that a model has derivatives, and that they are finite and correct."""

from contextlib import suppress

import numpy as np

from retrodict.errors import InputError, ModelError
from retrodict.evaluation.audit import require_repeatable
from retrodict.evaluation.derivative_checks import run_derivative_tests
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.inference.context import InversionContext
from retrodict.inference.model_types import has_equations
from retrodict.models.base import Model
from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior

PROBE_SCALES = (0, 0.1, 1, 0.5, 1)  # of the prior draws at which derivatives are tested
MAX_PRIOR_DERIVATIVE_ERROR = 0.01  # the relative error that is rejected anywhere in the prior


def require_continuous_prior(prior: JointPrior, feature: str) -> None:
    """Raise `InputError`, naming `feature`, if a field's transform has a jump."""
    for name in [name for name in prior.priors if prior.priors[name].has_jumps][:1]:
        raise InputError(
            f"{feature} needs derivatives, and the transform of {name!r} has a jump, so it has "
            "none. Use rd.invert with method='auto', or a smooth transform such as np.tanh."
        )


def require_derivatives(context: InversionContext, feature: str) -> None:
    """Raise `InputError`, naming `feature`, if the model has no derivatives."""
    require_continuous_prior(context.prior, feature)
    if not context.full.has_gradient:
        raise InputError(
            f"{feature} needs derivatives, and the model has none. Give rd.BlackBox a jacobian= "
            "or an adjoint=, or write the model in jax.numpy for rd.Differentiable."
        )


def check_finite_derivatives(context: InversionContext) -> str:
    """Return why the model's derivatives are unusable, or "" if they are finite at any probe."""
    return context.recall_stage("finite derivatives", lambda: _probe_derivatives(context))


def _probe_derivatives(context: InversionContext) -> str:
    """Return the outcome of `check_finite_derivatives`, from an adjoint at each of a few points."""
    rng, dim = np.random.default_rng(0), context.prior.dim
    nonfinite_indices = np.empty(0, np.intp)
    for z in (*context.start_points, *(scale * rng.standard_normal(dim) for scale in PROBE_SCALES)):
        if linearisation := PointLinearisation.from_point(context.full, z):
            context.counter.linear_solves += 1
            _keep_first_state(context, linearisation)
            weights = rng.standard_normal(len(linearisation.residuals))
            if not (
                nonfinite_indices := np.flatnonzero(
                    ~np.isfinite(linearisation.model_linearisation.apply_adjoint(weights))
                )
            ).size:
                break
    if not nonfinite_indices.size:
        return ""
    label = context.prior.layout.labels[nonfinite_indices[0]]
    return f"the model's derivative for {label!r} is NaN or infinite at every point tried"


def _keep_first_state(context: InversionContext, linearisation: PointLinearisation) -> None:
    """Make the state of `linearisation` the initial guess of iterative solves that have none."""
    evaluator = context.full.evaluator
    if evaluator.is_iterative and evaluator.warm_starts.default_state is None:
        evaluator.warm_starts.default_state = linearisation.model_linearisation.state


def build_derivative_error(reason: str) -> ModelError:
    """Return the error for derivatives that are required, but unusable for `reason`."""
    return ModelError(
        f"Derivatives are needed, but {reason}. The usual cause is a square root, a power or a "
        "norm of zero, even in the branch that jnp.where discards. Fix that, or give rd.invert "
        "method='pcn', which needs no derivatives but is far slower."
    )


def validate_derivatives(context: InversionContext, mode: Floats, nearby_point: Floats) -> None:
    """Raise if a black box is not repeatable, or the user's derivatives or solver are wrong.

    Derivatives are tested at `nearby_point`, because symmetry can hide an error at `mode`.
    """
    model, full = context.problem.forward_model, context.full
    if _has_black_box(model):
        require_repeatable(full, mode, full.compute_residuals(mode[None])[0])
    elif not _has_unverified_solver(model):
        return
    if full.has_gradient:
        _reject_derivatives(
            context,
            _test_derivatives(
                context,
                PointLinearisation.from_point(full, nearby_point)
                or PointLinearisation.from_point(full, mode),
            ),
        )


def _has_unverified_solver(model: Model) -> bool:
    """Return whether the user supplies the solver of `model`, or the transposes of its operators.

    A `Krylov` solver tests its own residuals, whichever preconditioner it has.
    """
    if not has_equations(model) or model.form.solver is None:
        return False
    from retrodict.numerics.krylov import Krylov

    return not (isinstance(model.form.solver, Krylov) and model.form.is_assembled)


def _has_black_box(model: Model) -> bool:
    """Return whether `model` is a black box, or has one beside its equations."""
    return model.is_black_box or model.black_box_form is not None


def validate_on_prior(context: InversionContext) -> None:
    """Raise `InputError` if the derivatives are grossly wrong at both of two prior points.

    A search with a wrong adjoint wastes many solves. One failing point may only be near a kink.
    """
    for z in 0.5 * np.random.default_rng([context.seed, 1]).standard_normal((2, context.prior.dim)):
        if not (
            reason := _test_derivatives(
                context, PointLinearisation.from_point(context.full, z), MAX_PRIOR_DERIVATIVE_ERROR
            )
        ):
            return
    _reject_derivatives(context, reason)


def _test_derivatives(
    context: InversionContext, linearisation: PointLinearisation | None, min_error: float = 0.0
) -> str:
    """Return why the derivatives fail their tests by more than `min_error`, or "".

    An inconclusive test passes, because the samplers are exact with any gradient.
    """
    if linearisation is not None:
        with suppress(ModelError):
            report = run_derivative_tests(linearisation, np.random.default_rng(context.seed))
            if not min_error or any(
                test.error > min_error and not test.passed for test in report.tests
            ):
                return report.failure_message
    return ""


def _reject_derivatives(context: InversionContext, reason: str) -> None:
    """Raise `InputError` with advice for this kind of model, unless `reason` is empty."""
    if reason and _has_black_box(context.problem.forward_model):
        raise InputError(
            f"{reason.replace('tangent', 'jacobian')}. A jacobian is dy/dx and an adjoint is "
            "(dy/dx)ᵀ weights, with the parameters in the order of the prior."
        )
    if reason:
        raise InputError(
            f"{reason}. The model's solver= must solve with the operator that it is given, which "
            "is the transpose for an adjoint, and to a tight tolerance."
        )
