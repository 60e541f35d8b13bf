"""Type guards for the kinds of model, which avoid importing their classes and JAX."""

from typing import TYPE_CHECKING, TypeGuard

from retrodict.models.base import Capability, Model

if TYPE_CHECKING:
    from retrodict.models.pde.residual import ResidualModel
    from retrodict.models.pde.unsteady.model import UnsteadyModel
    from retrodict.reduction.base import ReducedModelBase
    from retrodict.reduction.joint.model import JointModel


def is_residual(model: Model) -> TypeGuard["ResidualModel"]:
    """Return whether `model` is a system of steady equations with a state."""
    return model.has_state


def is_transient(model: Model) -> TypeGuard["UnsteadyModel"]:
    """Return whether `model` is a system of time-dependent equations."""
    return model.is_transient


def has_equations(model: Model) -> TypeGuard["ResidualModel"]:
    """Return whether `model` is a system of equations, steady or transient."""
    return model.has_equations


def is_reduced(model: Model) -> TypeGuard["ReducedModelBase"]:
    """Return whether `model` is a reduced model of any kind."""
    return model.is_reduced


def is_joint(model: Model | bool) -> TypeGuard["JointModel"]:
    """Return whether `model` is a jointly reduced model. It may be the argument `reduced`."""
    return not isinstance(model, bool) and Capability.REDUCED_PARAMETERS in model.capabilities
