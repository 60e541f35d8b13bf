"""Data in labelled groups, and integrals over one unknown of the noise for each group."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Flags, Floats, Ints, format_entry
from retrodict.numerics.backend import get_backend
from retrodict.probability.likelihood import AxisLabels
from retrodict.probability.noise_quadrature import NoiseQuadrature, QuadratureNodes
from retrodict.probability.priors import Prior

GROUP_DIMENSION = "group"
MAX_GROUPS = 5000
MAX_MASK_ELEMENTS = 4096  # groups times data, up to which JAX sums under a mask, without a scatter
_MISSING_LABELS = ("None", "nan", "<NA>", "NaT")  # as text, of values that are not text


@dataclass(frozen=True, eq=False)
class Groups:
    """The index `codes[i]` among `labels` of each datum's group.

    Without `labels` all data are in one group, whose unknown is a scalar.
    """

    codes: Ints
    labels: tuple[Any, ...] | None = None

    @classmethod
    def from_labels(cls, labels: Any, observed_mask: Flags) -> Self:
        """Return the groups of data with these `labels`, an array of the shape of `observed_mask`.

        Numbers and dates are sorted, and text is in the order of first appearance. A missing datum
        needs no label, and then has the code -1.
        """
        flat = labels.ravel()
        if flat.dtype.kind == "O":
            is_absent = [not isinstance(x, str) and str(x) in _MISSING_LABELS for x in flat]
            absent_mask = np.array(is_absent)
            present = flat[~absent_mask].tolist()
            is_numeric = all(isinstance(label, int | float | np.number) for label in present)
            present = np.array(present if is_numeric else list(map(str, present)))
        else:
            absent_mask = flat != flat
            present = flat[~absent_mask]
        for index in np.argwhere(absent_mask.reshape(labels.shape) & observed_mask)[:1]:
            entry = format_entry("groups", tuple(index))
            raise InputError(f"The noise's {entry} is missing, but that datum is not.")
        distinct, first_indices, inverse = np.unique(present, True, True)
        if len(distinct) > MAX_GROUPS:
            raise InputError(
                f"The noise has {len(distinct):,} groups, and the limit is {MAX_GROUPS:,}."
            )
        is_text = distinct.dtype.kind in "US"
        order = np.argsort(first_indices) if is_text else np.arange(len(distinct))
        codes = np.full(len(flat), -1)
        codes[~absent_mask] = np.argsort(order)[inverse]
        ordered = distinct[order].astype(str) if is_text else distinct[order]
        return cls(codes, tuple(ordered if ordered.dtype.kind in "mM" else ordered.tolist()))

    @property
    def count(self) -> int:
        return 1 if self.labels is None else len(self.labels)

    @cached_property
    def sizes(self) -> Ints:
        """The number of data in each group, which may be zero."""
        return np.bincount(self.codes, minlength=self.count)

    @cached_property
    def _order(self) -> Ints:
        return np.argsort(self.codes, kind="stable")

    def select_data(self, mask: Flags) -> Self:
        """Return the same groups, of only the data in `mask`."""
        return replace(self, codes=self.codes[mask])

    def list_entries(self, mask: Flags) -> list[Ints]:
        """Return the indices of each group's data that are in `mask`."""
        return [part[mask[part]] for part in np.split(self._order, np.cumsum(self.sizes)[:-1])]

    def sum_entries(self, values: Array) -> Array:
        """Return each group's sum of `values` (..., data), shape (..., count). Traceable."""
        xp = get_backend(values).xp
        if self.count == 1:
            return values.sum(axis=-1, keepdims=True)
        if xp is not np and self.count * len(self.codes) <= MAX_MASK_ELEMENTS:
            member_mask = self.codes == np.arange(self.count)[:, None]
            return xp.where(member_mask, values[..., None, :], 0.0).sum(axis=-1)
        sums = xp.zeros((*values.shape[:-1], self.count))
        if xp is not np:
            return sums.at[..., self.codes].add(values)
        if not len(filled := np.flatnonzero(self.sizes)):
            return sums
        starts = (np.cumsum(self.sizes) - self.sizes)[filled]
        sums[..., filled] = np.add.reduceat(values.take(self._order, axis=-1), starts, axis=-1)
        return sums

    def broadcast_values(self, values: Array) -> Array:
        """Return `values` (..., count) so that they broadcast against the data. Traceable."""
        return values if self.count == 1 else values.take(self.codes, axis=-1)

    def label_unknown(self, name: str) -> dict[str, AxisLabels]:
        """Return the labels of the unknown `name`, by that name; nothing if it is a scalar."""
        return {} if self.labels is None else {name: AxisLabels(GROUP_DIMENSION, self.labels)}


def describe_options(groups: Groups, sides: Ints) -> tuple[list[str], list[Floats]]:
    """Return words and arrays that identify `groups` and the censoring `sides` in a checkpoint."""
    labels = [] if groups.labels is None else list(map(str, groups.labels))
    return [f"groups {labels}"], [groups.codes.astype(float), sides.astype(float)]


class GroupQuadrature:
    """An integral for each of `groups` over its own unknown, which has the distribution `prior`.

    `exact_mask` marks the data that are not censored. Callbacks receive the unknowns' logarithms,
    shape (..., nodes, groups). All methods except `compute_quantiles` are traceable.
    """

    def __init__(self, prior: Prior, groups: Groups, exact_mask: Flags) -> None:
        self.prior, self.groups = prior, groups
        exact_counts = groups.select_data(exact_mask).sizes
        min_size = max(exact_counts[groups.sizes > 0].min(), 1)
        self.rule = NoiseQuadrature(prior, int(groups.sizes.max()), int(min_size))

    def integrate_costs(
        self, compute_costs: Callable[[Array], Array], rows: Array
    ) -> QuadratureNodes:
        """Return the quadratures, shape (..., groups, nodes), for `rows` of shape (..., data).

        `compute_costs` returns each group's negative log-likelihood, in the shape of its argument.
        """
        template = get_backend(rows).xp.zeros((*rows.shape[:-1], self.groups.count))
        return self.rule.integrate_likelihood(
            lambda log_values: compute_costs(log_values.swapaxes(-1, -2)).swapaxes(-1, -2), template
        )

    def compute_means(
        self, nodes: QuadratureNodes, compute_values: Callable[[Array], Array]
    ) -> Array:
        """Return the posterior mean of `compute_values`, which has shape (..., nodes, data)."""
        weights = get_backend(nodes.log_weights).xp.exp(nodes.log_weights).swapaxes(-1, -2)
        values = compute_values(nodes.log_values.swapaxes(-1, -2))
        return (self.groups.broadcast_values(weights) * values).sum(axis=-2)

    def compute_quantiles(self, nodes: QuadratureNodes, probabilities: Floats) -> Floats:
        """Return the unknowns' posterior quantiles at `probabilities`, shape (count, groups)."""
        flat_nodes = QuadratureNodes(*(array.reshape(probabilities.size, -1) for array in nodes))
        quantiles = self.rule.compute_quantiles(flat_nodes, probabilities.ravel())
        return quantiles.reshape(probabilities.shape)
