"""The fields whose transform is constant between jumps, such as facies, as one vector of cells."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.fields import Field
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.links import IdentityLink
from retrodict.probability.transform_link import TransformLink


@dataclass(frozen=True, eq=False)
class StepFields:
    """The piecewise constant fields of `prior`. A *cell* is one of their values.

    In its interval i, a cell's Gaussian value lies between `edges[i]` and `edges[i + 1]`, and its x
    is `values[i]`. The outer edges are infinite.
    """

    prior: JointPrior
    fields: dict[str, Field]  # without their transforms
    edges: Floats  # (intervals + 1, cells)
    values: Floats  # (intervals, cells)

    @classmethod
    def from_prior(cls, prior: JointPrior) -> Self | None:
        """Return the step fields of `prior`; None if it has none that is not a parent."""
        parents = {name for child in prior.priors.values() for name in child.parents}
        fields, tables = {}, []
        for name, field in prior.priors.items():
            if name in parents or not isinstance(field, Field):
                continue
            if isinstance(field.link, TransformLink) and (table := field.link.tabulate_steps()):
                fields[name] = field.with_link(IdentityLink())
                tables.append(table)
        if not fields:
            return None
        count = max(len(values) for _, values in tables)
        edges, values = (
            np.hstack([np.pad(t[index], [(0, count - len(t[1])), (0, 0)], "edge") for t in tables])
            for index in range(2)
        )
        return cls(prior, fields, edges, values)

    @cached_property
    def indices(self) -> Ints:
        """The index of each cell in z and in x."""
        return np.r_[tuple(self.prior.layout.slices[name] for name in self.fields)]

    @property
    def has_parents(self) -> bool:
        return any(field.parents for field in self.fields.values())

    def _condition_fields(self, z: Floats) -> list[tuple[Field, slice]]:
        """Return each Gaussian field at the parents in `z`, shape (..., dim), with its entries."""
        slices = self.prior.layout.slices
        x = self.prior.hierarchy.transform_parents(z) if self.prior.hierarchy else z
        return [
            (field.condition({k: x[..., slices[k]] for k in field.parents}), slices[name])
            for name, field in self.fields.items()
        ]

    def compute_moments(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the mean of the cells' Gaussian values g, and R with g = mean + their z @ R.

        The parents have their values in `z`, shape (dim,).
        """
        means, roots = [], []
        for field, entries in self._condition_fields(z):
            identity = np.eye(entries.stop - entries.start)
            means.append(field.compute_gaussian(0 * identity[0]))
            roots.append(field.apply_root(identity))
        return np.concatenate(means), scipy.linalg.block_diag(*roots)

    def preserve_gaussian_values(self, z: Floats, moved: Floats) -> tuple[Floats, Floats]:
        """Return `moved`, with the cells' z set so that they have the g of `z`, at other parents.

        The second array is the logarithm of that map's determinant, for each row.
        """
        result, log_determinants = moved.copy(), np.zeros(len(z))
        pairs = zip(self._condition_fields(z), self._condition_fields(moved), strict=True)
        for (before, entries), (after, _) in pairs:
            result[:, entries] = after.invert_transform(before.compute_gaussian(z[:, entries]))
            log_determinants += before.compute_log_derivative(z[:, entries]).sum(axis=1)
            log_determinants -= after.compute_log_derivative(result[:, entries]).sum(axis=1)
        return result, log_determinants
