"""Checks of a model before inversion, and a serial correlation test of its residuals."""

from typing import cast

import numpy as np

from retrodict.errors import InputError, NoFeasiblePoint
from retrodict.evaluation.differences import INITIAL_STEP, compute_forward_differences
from retrodict.evaluation.posterior import Posterior
from retrodict.models.base import Capability
from retrodict.models.blackbox import BlackBox
from retrodict.numerics.arrays import Floats
from retrodict.probability.residual_likelihood import compute_half_square

SIGNIFICANCE_LEVEL = 1e-3  # the p-value below which residuals are inconsistent with the noise


def compute_serial_correlation(residuals: Floats) -> float:
    """Return the lag-1 autocorrelation of the whitened `residuals`, or 0 if not significant."""
    count, sum_of_squares = len(residuals), float(residuals @ residuals)
    if count < 10 or not sum_of_squares > 0.25 * count:
        return 0.0
    correlation = float(residuals[1:] @ residuals[:-1]) / sum_of_squares
    return correlation if correlation * np.sqrt(count) > 3.1 else 0.0


def build_no_valid_point_error(posterior: Posterior, point_count: int) -> InputError:
    """Return the error for a model with no finite misfit at any of `point_count` points."""
    failures = posterior.evaluator.counter.failures
    if not failures:
        return NoFeasiblePoint(
            f"The misfit overflows at all {point_count} points tried. Check that the model, the "
            "data and the noise have the same units, and that the predictions can lie in the "
            "support of the likelihood."
        )
    x, failure = failures[0]
    return NoFeasiblePoint(
        f"The model failed at all {point_count} points tried. The first was "
        f"{posterior.prior.layout.format_point(x)}: {failure.message.rstrip('.')}. If it "
        "works on only a small part of the prior, pass start= with a point there."
    )


def require_response(posterior: Posterior, z: Floats, misfit: Floats) -> None:
    """Raise `InputError` if the outputs are identical at the rows of `z` with finite `misfit`."""
    z = z[np.isfinite(misfit)]
    if len(z) < 8 or np.ptp(misfit[np.isfinite(misfit)]) > 0:
        return
    y = posterior.evaluator.compute_outputs(posterior.prior.transform_latent(z[:64]))
    if (y == y[0]).all():
        raise InputError(
            f"The model's outputs are identical at all {len(z)} points tried across the prior, "
            "so the data say nothing about the parameters. Check that the model uses them. If it "
            "responds on only a small part of the prior, pass start= with a point there."
        )


def require_repeatable(posterior: Posterior, z: Floats, residuals: Floats) -> None:
    """Raise `InputError` if a second evaluation at `z` does not reproduce `residuals`."""
    x, layout = posterior.prior.transform_latent(z), posterior.prior.layout
    repeated = posterior.whiten_outputs(posterior.evaluator.repeat_solve(x))
    if 0.01 * (1 + np.linalg.norm(residuals)) < np.linalg.norm(repeated - residuals):
        raise InputError(
            f"The model gave different outputs twice at {layout.format_point(x)}. It must not add "
            "noise itself: describe the noise in rd.GaussianNoise, and fix the model's random seed."
        )


def validate_black_box(posterior: Posterior, z: Floats, rng: np.random.Generator) -> None:
    """Raise `InputError` if a black box is random or has wrong derivatives at the rows of `z`."""
    if Capability.BLACK_BOX not in posterior.evaluator.model.capabilities:
        return
    model = cast(BlackBox, posterior.evaluator.model)
    lacks_derivatives = model.jacobian is None and model.adjoint is None
    residuals = posterior.compute_residuals(
        z[:1] if lacks_derivatives and posterior.evaluator.stores_every_solve else z
    )
    require_repeatable(posterior, z[0], residuals[0])
    if lacks_derivatives:
        return
    _, steps = compute_forward_differences(
        posterior.compute_residuals, z, residuals, np.full(z.shape, INITIAL_STEP)
    )
    for point, point_residuals, step in zip(z, residuals, steps, strict=True):
        derivatives = _evaluate_user_derivatives(
            posterior, model, point, point_residuals, rng.standard_normal(len(point_residuals))
        )
        _compare_with_differences(posterior, point, point_residuals, step, derivatives)


def _evaluate_user_derivatives(
    posterior: Posterior, model: BlackBox, z: Floats, residuals: Floats, weights: Floats
) -> list[tuple[str, Floats | None, Floats]]:
    """Return (name, weights, values) for each derivative that `model` supplies at `z`.

    The values are derivatives of the whitened `residuals` with respect to z, with one row for each
    parameter. For the adjoint they are contracted with the normalised `weights`; for the Jacobian
    the returned weights are None.
    """
    prior, likelihood = posterior.prior, posterior.likelihood
    y = likelihood.compute_outputs(residuals)
    derivatives: list[tuple[str, Floats | None, Floats]] = []
    if model.jacobian is not None:
        jacobian_x = model.evaluate_jacobian(prior.layout, prior.transform_latent(z), len(weights))
        posterior.evaluator.counter.linear_solves += prior.dim
        derivatives.append(
            (
                "jacobian",
                None,
                likelihood.apply_residual_jacobian(y, prior.apply_adjoint(z, jacobian_x).T),
            )
        )
    if model.adjoint is not None:
        gradient_z = posterior.apply_user_adjoint(z, likelihood.apply_residual_adjoint(y, weights))
        derivatives.append(
            (
                "adjoint",
                weights / np.linalg.norm(weights),
                gradient_z[:, None] / np.linalg.norm(weights),
            )
        )
    return derivatives


def _compare_with_differences(
    posterior: Posterior,
    z: Floats,
    residuals: Floats,
    steps: Floats,
    derivatives: list[tuple[str, Floats | None, Floats]],
) -> None:
    """Raise `InputError` if any of `derivatives` disagrees with central differences at `z`.

    The differences use 0.1, 1 and 10 times `steps`. A parameter's derivative is wrong if they agree
    with each other and none agrees with it.
    """
    differences = []
    for scale in (0.1, 1.0, 10.0):
        shift = np.diag(scale * steps)
        change = posterior.compute_residuals(z + shift) - posterior.compute_residuals(z - shift)
        differences.append(change / (2 * scale * steps[:, None]))
    round_off = 1e-12 * (1 + np.linalg.norm(residuals)) / np.abs(steps)
    for name, weights, supplied in derivatives:
        estimates = (
            np.array(differences) if weights is None else np.array(differences) @ weights[:, None]
        )
        error = np.sqrt(2 * compute_half_square(estimates - supplied).min(axis=0))
        uncertainty = np.sqrt(2 * compute_half_square(np.diff(estimates, axis=0)).min(axis=0))
        norms = np.linalg.norm(estimates[1], axis=-1)
        wrong_mask = np.isfinite(error) & (error > 1e-3 * norms + 10 * uncertainty + round_off)
        for i in np.flatnonzero(wrong_mask)[:1]:
            layout = posterior.prior.layout
            raise InputError(
                f"The {name} is wrong for {layout.labels[i]!r}: at "
                f"{layout.format_point(posterior.prior.transform_latent(z))} it differs from "
                "finite differences "
                f"by {error[i] / max(norms[i], error[i] / 100):.1%}. A jacobian is dy/dx and an "
                "adjoint is (dy/dx)ᵀ weights, with the parameters in the order of the prior."
            )
