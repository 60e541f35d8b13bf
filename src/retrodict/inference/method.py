"""The arguments `method` and `reduced` of `invert`, parsed once."""

from dataclasses import dataclass, replace
from typing import Self

from retrodict.errors import InputError, require_choice
from retrodict.inference.costs import can_emulate
from retrodict.inference.derivative_checks import require_continuous_prior
from retrodict.inference.model_types import is_joint
from retrodict.inference.policy import PlanningPolicy
from retrodict.inference.samplers.corrections import CORRECTIONS
from retrodict.inference.samplers.dense import DENSE_SAMPLERS
from retrodict.inference.samplers.low_rank import KERNELS
from retrodict.inference.strategies.base import Strategy
from retrodict.inference.strategies.informed import InformedStrategy
from retrodict.inference.strategies.requested import JointStrategy, SubspaceStrategy
from retrodict.inference.surrogates.joint.options import (
    Joint,
    describe_undecodable_prior,
    is_reducible,
    require_decodable_prior,
    require_reducible,
)
from retrodict.inference.surrogates.subspace import PROJECTIONS, InSubspace
from retrodict.models.base import Model
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.problem import Problem, require_dense_size
from retrodict.sampling.kernels.base import Kernel
from retrodict.sampling.kernels.proposals import Proposal, UniformBox

ROUTES = ("exact", "reduced", "emulator", "joint")
METHODS = ("auto", *DENSE_SAMPLERS, *CORRECTIONS, *ROUTES, *KERNELS, *PROJECTIONS)
# These work with the parameters themselves, and recover z from them.
METHODS_IN_PARAMETERS = ("uniform-box", "stretched-gaussian", "emulator")
MethodArgument = str | Proposal | Kernel | InSubspace | Joint | Strategy


@dataclass(frozen=True)
class Method:
    """What the user asked for. The planner decides whatever this leaves open."""

    name: str = "auto"  # a key of `METHODS`, or the name of the user's object
    reduced: Model | bool = True  # a model to try first, or whether any may be built
    strategy: Strategy | None = None  # the only one to run
    sampler: str | Proposal = "auto"  # for few unknowns
    correction: str | None = None  # to apply whatever the surrogate's error

    @property
    def user_model(self) -> Model | None:
        return None if isinstance(self.reduced, bool) else self.reduced

    @property
    def is_automatic(self) -> bool:
        """Whether the planner chooses the sampler."""
        return self.name in ("auto", "exact")

    @property
    def allows_surrogates(self) -> bool:
        """Whether a surrogate may be sampled, or may make proposals."""
        return self.reduced is not False and self.name != "exact"

    @property
    def requests_emulator(self) -> bool:
        """Whether a black box is to be emulated, however fast it is."""
        requests_surrogate = self.name == "reduced" or self.correction is not None
        return self.name == "emulator" or (requests_surrogate and self.reduced is True)

    def without_surrogates(self) -> Self:
        """Return the method that samples the full model, with any sampler that the user named."""
        if isinstance(self.strategy, InformedStrategy) or self.sampler != "auto":
            return replace(self, reduced=False)
        return replace(self, name="exact", strategy=None, correction=None)


def parse_method(
    problem: Problem, method: MethodArgument, reduced: Model | bool, limits: PlanningPolicy
) -> Method:
    """Return the parsed arguments. Raises `InputError` if they do not apply to `problem`.

    This runs before anything is compiled or written.
    """
    if not isinstance(reduced, Model | bool):
        raise InputError(f"reduced must be True, False or a model, not {reduced!r:.80}.")
    if isinstance(method, str | Proposal):
        _require_suitable_prior(problem.joint, method if isinstance(method, str) else method.name)
    if isinstance(method, Joint):
        return _parse_joint_method(problem, method, reduced)
    if isinstance(method, InSubspace):
        return Method("subspace", reduced, SubspaceStrategy(method))
    if isinstance(method, Proposal):
        require_dense_size(problem, f"method={method.name!r}", "Use method='auto'.")
        if isinstance(method, UniformBox) and method.widths is not None:
            method.validate_widths(problem.joint)
        return Method(method.name, reduced, sampler=method)
    if isinstance(method, Kernel):
        return Method(method.name, reduced, InformedStrategy(method, reduced))
    if isinstance(method, Strategy):
        return Method(type(method).__name__, reduced, method)
    require_choice("method", method, METHODS)
    if method in PROJECTIONS:
        return Method("subspace", reduced, SubspaceStrategy(PROJECTIONS[method]))
    if method in KERNELS:
        return Method(method, reduced, InformedStrategy(KERNELS[method], reduced))
    if method == "joint":
        return _parse_joint_method(problem, Joint(), reduced)
    if method in CORRECTIONS and _corrects_joint_model(problem, reduced, limits):
        return _parse_joint_method(problem, Joint(correction=method), reduced)
    parsed = Method(
        method,
        reduced,
        sampler=method if method in DENSE_SAMPLERS else "auto",
        correction=method if method in CORRECTIONS else None,
    )
    if not parsed.is_automatic:
        _validate_dense_method(problem, parsed, limits)
    return parsed


def _require_suitable_prior(prior: JointPrior, method_name: str) -> None:
    """Raise `InputError` if `method_name` needs a property that a field's transform lacks."""
    if method_name == "nuts":
        require_continuous_prior(prior, "method='nuts'")
    if method_name in METHODS_IN_PARAMETERS:
        prior.require_invertible(f"method={method_name!r}", "Use method='auto'.")


def _corrects_joint_model(problem: Problem, reduced: Model | bool, limits: PlanningPolicy) -> bool:
    """Return whether `reduced` is a usable joint model, or a joint model would be built."""
    model = problem.forward_model
    if reduced is True:
        is_dense = model.has_equations and problem.joint.dim <= limits.max_jacobian_dim
        return is_reducible(model) and not (is_dense or describe_undecodable_prior(problem.joint))
    return is_joint(reduced) and not model.lacks_derivatives


def _parse_joint_method(problem: Problem, options: Joint, reduced: Model | bool) -> Method:
    """Return the method of joint reduction with these `options`."""
    require_decodable_prior(problem.joint)
    if reduced is True:
        require_reducible(problem.forward_model)
    elif not is_joint(reduced):
        raise InputError("With the joint route, reduced must be True or a jointly reduced model.")
    method = Method(options.correction or "joint", reduced, correction=options.correction)
    return replace(method, strategy=JointStrategy(options, method.user_model))


def _validate_dense_method(problem: Problem, method: Method, limits: PlanningPolicy) -> None:
    """Raise `InputError` if `method`, which is for few unknowns, does not apply to `problem`."""
    require_dense_size(problem, f"method={method.name!r}", "Use method='auto'.")
    models = filter(None, (problem.forward_model, method.user_model))
    if method.sampler == "nuts" and any(model.lacks_derivatives for model in models):
        raise InputError(
            "method='nuts' needs derivatives. Give rd.BlackBox a jacobian= or an adjoint=, "
            "or write the model in jax.numpy for rd.Differentiable."
        )
    is_emulable = method.allows_surrogates and can_emulate(problem, limits)
    if method.name == "emulator" and not is_emulable:
        raise InputError(
            "method='emulator' is for a black box, a program or a server, with at most "
            f"{limits.max_emulated_dim} unknowns and {limits.max_emulated_data_size:,} data, and "
            "not with reduced=False."
        )
    has_equations = any(model.has_equations for model in problem.models)
    can_project = method.allows_surrogates and has_equations
    has_surrogate = method.user_model is not None or can_project or is_emulable
    if (method.name == "reduced" or method.correction) and not has_surrogate:
        raise InputError(
            f"method={method.name!r} needs a cheap approximation: pass one as reduced=."
        )
