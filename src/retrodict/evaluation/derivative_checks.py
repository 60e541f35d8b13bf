"""Dot-product and Taylor tests of a model's derivatives, along random directions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from retrodict.errors import ModelError
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.numerics.arrays import Floats

STEP_SIZES = 10.0 ** -np.arange(2, 8)  # in prior standard deviations
RELATIVE_TOLERANCE = 1e-4
MAX_DIRECTIONS = 16


class DerivativeTest(NamedTuple):
    """The result of testing one derivative along one direction."""

    derivative: str  # "tangent" or "adjoint"
    parameter: str
    error: float  # relative, against central differences
    order: float  # of the Taylor remainder: 2 if correct, 1 if wrong, NaN if it is negligible
    passed: bool


@dataclass(frozen=True)
class DerivativeCheck:
    """The results of the Taylor tests and of the dot-product test.

    `dot_product` is the relative difference between w·(J v) and (Jᵀw)·v, or None without a tangent.
    """

    tests: list[DerivativeTest]
    dot_product: float | None

    @property
    def failure_message(self) -> str:
        """A description of the first failed test; empty if all passed."""
        for test in self.tests:
            if not test.passed:
                return (
                    f"The {test.derivative} is wrong for {test.parameter}: it differs from finite "
                    f"differences by {test.error:.2%}"
                )
        if (self.dot_product or 0) > RELATIVE_TOLERANCE:
            return (
                f"The adjoint is not the tangent's transpose: they differ by {self.dot_product:.2%}"
            )
        return ""

    @property
    def passed(self) -> bool:
        return not self.failure_message

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [f"{self.failure_message or 'The derivatives agree with finite differences'}."]
        for derivative, parameter, error, order, _ in self.tests:
            taylor = "linear" if np.isnan(order) else f"Taylor order {order:.2f}"
            lines.append(f"  {derivative} for {parameter}: error {error:.1e}, {taylor}")
        if self.dot_product is not None:
            lines.append(f"  dot-product test: error {self.dot_product:.1e}")
        return "\n".join(lines)


def run_derivative_tests(
    linearisation: PointLinearisation, rng: np.random.Generator
) -> DerivativeCheck:
    """Return the results of the derivative tests at the point of `linearisation`.

    Each parameter has one random direction. More than `MAX_DIRECTIONS` parameters are grouped.
    """
    layout, tests, dot_product_errors = linearisation.posterior.prior.layout, [], []
    for names in np.array_split(list(layout.shapes), min(len(layout.items), MAX_DIRECTIONS)):
        v, w = np.zeros(layout.size), rng.standard_normal(len(linearisation.residuals))
        for entries in (layout.slices[name] for name in names):
            v[entries] = rng.standard_normal(entries.stop - entries.start)
        forward, backward = (
            linearisation.posterior.compute_residuals(
                linearisation.z + sign * STEP_SIZES[:, None] * v
            )
            - linearisation.residuals
            for sign in (1, -1)
        )
        label = " to ".join(repr(str(name)) for name in dict.fromkeys(names[[0, -1]]))
        adjoint = linearisation.apply_adjoint(w[None])[0] @ v
        residual_norm = float(np.linalg.norm(linearisation.residuals))
        if linearisation.model_linearisation.apply_jacobian is not None:
            tangent = linearisation.apply_jacobian(v[None])[0]
            tests.append(
                DerivativeTest(
                    "tangent",
                    label,
                    *_run_taylor_test(forward, backward, None, tangent, residual_norm),
                )
            )
            scale = max(np.linalg.norm(tangent), abs(adjoint), 1e-300)
            dot_product_errors.append(float(abs(w @ tangent - adjoint) / scale))
        outcome = _run_taylor_test(
            forward, backward, w[:, None], np.array([adjoint]), residual_norm
        )
        tests.append(DerivativeTest("adjoint", label, *outcome))
    return DerivativeCheck(tests, max(dot_product_errors, default=None))


def _run_taylor_test(
    forward: Floats,
    backward: Floats,
    weights: Floats | None,
    derivative: Floats,
    residual_norm: float,
) -> tuple[float, float, bool]:
    """Return the relative error of `derivative`, its Taylor order, and whether it passes.

    `forward` and `backward` are the changes of the residuals over ±`STEP_SIZES`, shape (steps,
    data), which are contracted with `weights` if given. The derivative fails if the central
    differences agree with each other and none agrees with it.
    """
    steps = STEP_SIZES[:, None]
    differences = (forward - backward) / (2 * steps)
    finite_mask = np.isfinite(differences).all(axis=1)
    if finite_mask.sum() < 2:
        raise ModelError("The model fails next to the point where its derivatives are checked.")
    scale = np.max(
        [np.linalg.norm(differences[finite_mask][0]), np.linalg.norm(derivative), 1e-300]
    )
    if weights is not None:
        forward, differences = forward @ weights, differences @ weights
    round_off = 1e-13 * (1 + residual_norm) / STEP_SIZES[finite_mask][0]
    error = np.linalg.norm(differences[finite_mask] - derivative, axis=1).min()
    # Rounded outputs give zero differences at the shortest steps, which must not count as
    # agreement.
    nonzero_differences = differences[
        finite_mask & (differences.any(axis=1) | ~differences[finite_mask].any())
    ]
    uncertainty = np.linalg.norm(np.diff(nonzero_differences, axis=0), axis=1).min(initial=scale)
    remainders = np.linalg.norm(forward - steps * derivative, axis=1)
    first_remainder, second_remainder = remainders[finite_mask][:2]
    order = (
        np.log10(first_remainder / second_remainder)
        if second_remainder > 1e-7 * scale * STEP_SIZES[finite_mask][1]
        else np.nan
    )
    return (
        float(error / scale),
        float(order),
        bool(error <= RELATIVE_TOLERANCE * scale + 10 * uncertainty + round_off),
    )
