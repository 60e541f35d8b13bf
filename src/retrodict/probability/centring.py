"""Partially centred coordinates w for a hierarchy, which remove the funnels of z.

In z, data that determine a child force its z to follow the parents along a thin curved ridge. Here
each child entry has a quadratic model of its misfit. With the prior, that gives a normal
distribution of its z given the parents, and w is standardised by that distribution. So w tends to z
where the data are weak, and to the child's own value where they are strong (Papaspiliopoulos,
Roberts and Sköld 2007). The map is a bijection however poor the quadratic model is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.probability.hierarchy import Hierarchy
from retrodict.probability.joint_prior import JointPrior

DIFFERENCE_STEP = 1e-7  # in a parent's z


class EntryMisfits(NamedTuple):
    """For each entry of a child: gradient (x − anchor) + precision (x − anchor)² / 2."""

    anchor: Floats
    gradient: Floats
    precision: Floats


class Conditional(NamedTuple):
    """The normal approximation of a child's z given its parents. Arrays are (..., size)."""

    mean: Floats
    log_sd: Floats
    anchor: Floats  # in z
    energy: Floats  # minus the log of the integral over z


@dataclass(frozen=True, eq=False)
class Centring:
    """The map z(w), with the `misfits` of the children of `prior`. Arrays are (..., dim)."""

    prior: JointPrior
    hierarchy: Hierarchy
    misfits: dict[str, EntryMisfits] = field(default_factory=dict)  # children before parents

    @classmethod
    def from_misfit(cls, prior: JointPrior, z: Floats, gradient: Floats, precision: Floats) -> Self:
        """Return the centring at `z`, from the misfit's `gradient` and Hessian diagonal in x.

        A child that is also a parent receives the misfits of its own children.
        """
        assert prior.hierarchy is not None
        centring, hierarchy = cls(prior, prior.hierarchy), prior.hierarchy
        x = prior.transform_latent(z)
        values, steps = map(hierarchy.split_entries, (x, centring._compute_steps(z, x)))
        gradients, precisions = map(hierarchy.split_entries, (gradient.copy(), precision.copy()))
        for name in [k for k, child in hierarchy.priors.items() if child.parents][::-1]:
            centring.misfits[name] = EntryMisfits(values[name], gradients[name], precisions[name])
            conditional, derivatives = centring._differentiate_conditional(name, values, steps)
            weight = -np.expm1(2 * conditional.log_sd)
            for parent, derivative in derivatives.items():
                gradients[parent] += hierarchy.sum_to_parent(derivative.energy, parent, name)
                information = weight * derivative.anchor**2
                precisions[parent] += hierarchy.sum_to_parent(information, parent, name)
        return centring

    def _compute_steps(self, z: Floats, x: Floats) -> Floats:
        """Return a finite-difference step for each entry of `x`, which is exactly representable."""
        steps = np.maximum(DIFFERENCE_STEP * self.prior.compute_scales(z, x), np.spacing(np.abs(x)))
        return (x + steps) - x

    def _compute_conditional(self, name: str, values: Mapping[str, Floats]) -> Conditional:
        """Return the conditional of the child `name`, given the `values` of its parents."""
        prior, misfits = self.hierarchy.condition_prior(name, values), self.misfits[name]
        anchor = prior.invert_transform(misfits.anchor)
        slope = np.exp(prior.compute_log_derivative(anchor))
        gradient, precision = misfits.gradient * slope, misfits.precision * slope**2
        # The data's weight tends to zero as a bound approaches the anchor, and stays zero beyond.
        valid_mask = np.isfinite(anchor + precision)
        anchor, gradient, precision = (
            np.where(valid_mask, array, 0) for array in (anchor, gradient, precision)
        )
        mean, log_sd = (precision * anchor - gradient) / (1 + precision), -np.log1p(precision) / 2
        energy = (anchor**2 - (anchor + gradient) ** 2 / (1 + precision)) / 2 - log_sd
        return Conditional(mean, log_sd, anchor, energy)

    def _differentiate_conditional(
        self, name: str, values: Mapping[str, Floats], steps: Mapping[str, Floats]
    ) -> tuple[Conditional, dict[str, Conditional]]:
        """Return the conditional of the child `name`, and its derivatives by each parent.

        An entry depends on one entry of each parent, so one difference for each parent suffices.
        """
        parents = self.hierarchy.priors[name].parents
        shifted = {}
        for index, parent in enumerate(parents, 1):
            shifted[parent] = np.repeat(values[parent][None], 1 + len(parents), axis=0)
            shifted[parent][index] += steps[parent]
        table = np.array(self._compute_conditional(name, shifted))
        derivatives = {
            parent: Conditional(
                *(table[:, index] - table[:, 0])
                / self.hierarchy.broadcast_parent(steps[parent], parent, name)
            )
            for index, parent in enumerate(parents, 1)
        }
        return Conditional(*table[:, 0]), derivatives

    def transform_centred(self, w: Floats) -> tuple[Floats, Floats, Floats]:
        """Return z and x at `w`, and the logarithms of the diagonal of dz/dw."""
        hierarchy, values = self.hierarchy, dict[str, Floats]()
        z, log_sd = w.copy(), np.zeros(w.shape)
        for name in hierarchy.priors:
            entries = hierarchy.entries[name]
            if name in self.misfits:
                conditional = self._compute_conditional(name, values)
                z[..., entries] = conditional.mean + np.exp(conditional.log_sd) * w[..., entries]
                log_sd[..., entries] = conditional.log_sd
            values[name] = hierarchy.condition_prior(name, values).transform_latent(z[..., entries])
        return z, hierarchy.join_entries(values), log_sd

    def invert_transform(self, z: Floats) -> Floats:
        """Return w for `z`."""
        w, values = z.copy(), self.hierarchy.split_entries(self.prior.transform_latent(z))
        for name in self.misfits:
            entries, conditional = (
                self.hierarchy.entries[name],
                self._compute_conditional(name, values),
            )
            w[..., entries] = (z[..., entries] - conditional.mean) * np.exp(-conditional.log_sd)
        return w

    def transform_gradient(
        self, z: Floats, x: Floats, gradient: Floats, log_determinant_weight: float = 0.0
    ) -> Floats:
        """Return the gradient in w of f + `log_determinant_weight` log det dz/dw, at `z` and `x`.

        `gradient` is that of f in z, and may have more leading axes than `z`.
        """
        hierarchy, entries = self.hierarchy, self.hierarchy.entries
        values, steps = map(hierarchy.split_entries, (x, self._compute_steps(z, x)))
        transform, gradient = self.prior.linearise_transform(z, x), gradient.copy()
        for name in self.misfits:
            conditional, derivatives = self._differentiate_conditional(name, values, steps)
            by_mean = gradient[..., entries[name]]
            by_log_sd = (
                by_mean * (z[..., entries[name]] - conditional.mean) + log_determinant_weight
            )
            x_gradient = np.zeros(gradient.shape)
            for parent, derivative in derivatives.items():
                by_parent = by_mean * derivative.mean + by_log_sd * derivative.log_sd
                x_gradient[..., entries[parent]] = hierarchy.sum_to_parent(by_parent, parent, name)
            gradient[..., entries[name]] *= np.exp(conditional.log_sd)
            gradient += transform.apply_adjoint(x_gradient)
        return gradient
