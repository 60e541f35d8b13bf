"""The fields that have parents, and the few hyperparameters on which they depend."""

from dataclasses import dataclass
from math import prod

import numpy as np

from retrodict.numerics.arrays import Array, Floats
from retrodict.probability.fields import Field
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.links import IdentityLink
from retrodict.probability.priors import Prior


def _select_fields(joint: JointPrior) -> dict[str, Field]:
    """Return the priors of `joint` that are fields with parents."""
    return {k: p for k, p in joint.priors.items() if isinstance(p, Field) and p.parents}


def list_hyperparameters(joint: JointPrior) -> list[str]:
    """Return the names of the ancestors of the fields in `joint`, in the order of its layout."""
    ancestors: set[str] = set()
    pending = [parent for field in _select_fields(joint).values() for parent in field.parents]
    while pending:
        ancestors.add(name := pending.pop())
        pending += joint.priors[name].parents
    return [name for name in joint.priors if name in ancestors]


def count_hyperparameters(joint: JointPrior) -> int:
    """Return the number of scalars on which the fields depend; 0 if one depends on a field."""
    priors = [joint.priors[name] for name in list_hyperparameters(joint)]
    if any(isinstance(prior, Field) for prior in priors):
        return 0
    return sum(prod(prior.shape) for prior in priors)


@dataclass(frozen=True, eq=False, repr=False)
class _CentredField(Prior):
    """The link of `field` alone, so that its coordinates are the Gaussian values themselves."""

    field: Field

    @property
    def shape(self) -> tuple[int, ...]:
        return self.field.shape

    def transform_latent(self, z: Array) -> Array:
        return self.field.link(z)

    def invert_transform(self, x: Array) -> Array:
        return self.field.link.invert_values(x)

    def compute_log_derivative(self, z: Array) -> Array:
        return self.field.link.compute_log_derivative(z)

    def compute_scales(self, z: Floats, x: Floats) -> Floats:
        return self.field.link.compute_scales(x, lambda: z)


class FieldHierarchy:
    """The fields of `joint` that have parents. θ is the whitened vector of their ancestors."""

    def __init__(self, joint: JointPrior) -> None:
        self._fields, slices = _select_fields(joint), joint.layout.slices
        self.gaussian_fields = {k: p.with_link(IdentityLink()) for k, p in self._fields.items()}
        self.field_slices = {name: slices[name] for name in self._fields}
        names = list_hyperparameters(joint)
        self.hyperprior = JointPrior({name: joint.priors[name] for name in names})
        self.dim = joint.dim
        self.hyperparameter_indices = np.r_[tuple(slices[name] for name in names)]
        self.field_indices = np.r_[tuple(self.field_slices.values())]
        self.other_indices = np.setdiff1d(
            np.arange(joint.dim), np.r_[self.hyperparameter_indices, self.field_indices]
        )

    def split_values(self, values: Floats) -> dict[str, Floats]:
        """Return the hyperparameters' `values`, shape (..., count), as flat arrays by name."""
        return {name: values[..., at] for name, at in self.hyperprior.layout.slices.items()}

    def freeze_fields(self, theta: Floats) -> dict[str, Prior]:
        """Return the fields' priors with the hyperparameters fixed at `theta`."""
        parents = self.split_values(self.hyperprior.transform_latent(theta))
        return {name: field.freeze_parents(parents) for name, field in self._fields.items()}

    def centre_fields(self) -> dict[str, Prior]:
        """Return maps to the fields from their Gaussian values, in place of z."""
        return {name: _CentredField(field) for name, field in self._fields.items()}


def smooth_fields(joint: JointPrior, relative_width: float) -> dict[str, Prior]:
    """Return the fields of `joint` that have jumps, each spread over `relative_width` of its sd."""
    centre = np.zeros(joint.dim)
    values = joint.hierarchy.transform_parents(centre) if joint.hierarchy else centre
    parents = {name: values[entries] for name, entries in joint.layout.slices.items()}
    return {
        name: field.with_link(
            field.link.smooth_jumps(relative_width * float(field.get_moments(parents)[1].mean()))
        )
        for name, field in joint.priors.items()
        if isinstance(field, Field) and field.has_jumps
    }
