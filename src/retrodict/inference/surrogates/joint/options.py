"""`rd.Joint`, the options of joint reduction, and the test of which models support it."""

from dataclasses import dataclass

from retrodict.errors import InputError, require_choice
from retrodict.inference.model_types import is_transient
from retrodict.inference.samplers.corrections import CORRECTIONS
from retrodict.models.base import Capability, Model
from retrodict.numerics.arrays import validate_integer, validate_positive_number
from retrodict.probability.joint_prior import JointPrior
from retrodict.reduction.joint.marginals import (
    MAX_TABULATED_ENTRIES,
    find_tabulated_entries,
    needs_table,
)

REFERENCES = ("auto", "posterior", "laplace", "prior")
# The validation's bound is a sixth above its estimate. A correction tolerates a far larger error.
DEFAULT_TOLERANCE, CORRECTED_TOLERANCE = 0.035, 0.4
MAX_TRANSIENT_OUTPUTS = 4000
MAX_RANK, MAX_MODES, MAX_POINTS, MAX_TOLERANCE = 512, 512, 2000, 100


@dataclass(frozen=True, kw_only=True)
class Joint:
    """A `method` for `invert` and `reduce`: reduce the parameters and the state or data together.

    reference: where the bases are fitted: "prior", "laplace" or "posterior". "auto" goes on
        from the Laplace approximation to the posterior only if that is needed.
    tolerance: the `model_error` to aim at. The sizes follow from it, unless they are given.
    rank, modes, points: the number of directions in parameter space, of modes of the state or
        the data, and of points at which the physics is evaluated.
    hyper: "cubature", "interpolation" of the coefficients, or "auto".
    correction: "delayed-acceptance" or "importance" makes the answer exact, at one full solve a
        draw. With None, the reduced model must pass the check.
    """

    reference: str = "auto"
    tolerance: float | None = None
    rank: int | None = None
    modes: int | None = None
    points: int | None = None
    hyper: str = "auto"
    correction: str | None = None

    def __post_init__(self) -> None:
        """Raise `InputError` for an invalid field."""
        require_choice("reference", self.reference, REFERENCES)
        require_choice("hyper", self.hyper, ("auto", "cubature", "interpolation"))
        if self.correction is not None:
            require_choice("correction", self.correction, CORRECTIONS)
        if self.tolerance is not None:
            object.__setattr__(
                self, "tolerance", validate_positive_number(self.tolerance, "tolerance")
            )
            if self.tolerance > MAX_TOLERANCE:
                raise InputError(
                    "tolerance is an error in the log-likelihood, and must be at most "
                    f"{MAX_TOLERANCE}, not {self.tolerance:g}."
                )
        for name, max_size in [("rank", MAX_RANK), ("modes", MAX_MODES), ("points", MAX_POINTS)]:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_integer(value, name, maximum=max_size))

    @property
    def has_fixed_size(self) -> bool:
        """Whether any of `rank`, `modes` and `points` is given."""
        return (self.rank, self.modes, self.points) != (None, None, None)

    @property
    def target_error(self) -> float:
        """The `model_error` to aim at: `tolerance`, or the default for this `correction`."""
        return self.tolerance or (CORRECTED_TOLERANCE if self.correction else DEFAULT_TOLERANCE)


def is_reducible(model: Model) -> bool:
    """Return whether joint reduction applies: `model` is equations or a traceable function."""
    return model.has_equations or Capability.OUTPUT_SELECTION in model.capabilities


def describe_undecodable_prior(prior: JointPrior) -> str:
    """Return why a joint model cannot compute the parameters of `prior`; "" if it can."""
    for name, distribution in prior.priors.items():
        if not (distribution.is_affine or needs_table(distribution)):
            return (
                "takes no unknown parent, and no bounds or transform of a field or of correlated "
                f"parameters, and the prior of {name!r} is {distribution!r}"
            )
    if (count := int(find_tabulated_entries(prior).sum())) > MAX_TABULATED_ENTRIES:
        return (
            f"takes up to {MAX_TABULATED_ENTRIES:,} unknowns with truncated or tabulated priors, "
            f"not {count:,}"
        )
    return ""


def require_decodable_prior(prior: JointPrior) -> None:
    """Raise `InputError` if a parameter is not a function that a joint model can decode."""
    if reason := describe_undecodable_prior(prior):
        raise InputError(
            f"Joint reduction {reason}. rd.invert with method='auto' takes another route."
        )


def require_reducible(model: Model) -> None:
    """Raise `InputError` if joint reduction does not apply to `model`."""
    if is_transient(model) and (size := model.sampling.shape[0]) > MAX_TRANSIENT_OUTPUTS:
        raise InputError(
            f"Joint reduction of a time-dependent model takes up to {MAX_TRANSIENT_OUTPUTS:,} "
            f"outputs, not {size:,}."
        )
    if not is_reducible(model):
        raise InputError(
            f"Joint reduction needs to see inside the model, and this is a {type(model).__name__}. "
            "Build it with rd.fem.model or rd.ResidualModel, or write it in jax.numpy for "
            "rd.Differentiable. method='subspace' reduces the parameters alone."
        )
