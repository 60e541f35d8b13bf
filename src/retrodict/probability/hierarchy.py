"""Priors whose arguments are other parameters: their order, their transform and its derivative."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from math import prod

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.numerics.arrays import Array
from retrodict.numerics.backend import get_backend
from retrodict.probability.blocks import PriorBlocks
from retrodict.probability.priors import Prior


def bind_priors(priors: Mapping[str, Prior]) -> dict[str, Prior]:
    """Return `priors` bound to their parents, with every parent before its children.

    Raises `InputError` for an unknown name, a cycle or an unsuitable parent.
    """
    if not any(prior.parents for prior in priors.values()):
        return dict(priors)
    for name, prior in priors.items():
        for parent in prior.parents:
            if parent not in priors:
                raise InputError(
                    f"The prior of {name!r} names {parent!r}, but the parameters are "
                    f"{format_names(priors)}.{format_suggestion(parent, priors)}"
                )
            if priors[parent].stack_key is not None and not priors[parent].is_separable:
                raise InputError(
                    f"The prior of {name!r} names {parent!r}, which is correlated with other "
                    "parameters. Give that parameter a prior of its own."
                )
    try:
        order = list(TopologicalSorter({k: p.parents for k, p in priors.items()}).static_order())
    except CycleError as error:
        cycle = " depends on ".join(map(repr, reversed(error.args[1])))
        raise InputError(f"The priors form a cycle: {cycle}. Remove one dependency.") from None
    bound: dict[str, Prior] = {}
    for name in order:
        prior = priors[name]
        try:
            parents = {parent: bound[parent] for parent in prior.parents}
            bound[name] = prior.bind_parents(parents) if parents else prior
        except InputError as error:
            raise InputError(f"The prior of {name!r} is invalid. {error}") from None
    return bound


class Hierarchy:
    """The `blocks` of bound priors, with every parent before its children.

    Names are those of blocks. A parent is a block of its own.
    """

    def __init__(self, blocks: PriorBlocks) -> None:
        self.priors, self.entries = blocks.priors, blocks.entries
        self.split_entries, self.join_entries = blocks.split_entries, blocks.join_entries
        self._shapes = {name: prior.shape for name, prior in blocks.priors.items()}

    def broadcast_parent(self, values: Array, parent: str, child: str) -> Array:
        """Return the flat `values` of `parent` for each entry of `child`, or for all if scalar."""
        source, target = self._shapes[parent], self._shapes[child]
        if prod(source) in (1, prod(target)):
            return values
        batch, padding = values.shape[:-1], (1,) * (len(target) - len(source))
        shaped = values.reshape(*batch, *padding, *source)
        broadcast = get_backend(values).xp.broadcast_to(shaped, (*batch, *target))
        return broadcast.reshape(*batch, prod(target))

    def sum_to_parent(self, values: Array, parent: str, child: str) -> Array:
        """Return the transpose of `broadcast_parent` applied to `values`, shape (..., size)."""
        source, target = self._shapes[parent], self._shapes[child]
        if prod(source) == 1:
            return values.sum(axis=-1, keepdims=True)
        batch, padded = values.shape[:-1], (1,) * (len(target) - len(source)) + source
        axes = tuple(len(batch) + axis for axis, length in enumerate(padded) if length == 1)
        return values.reshape(*batch, *target).sum(axis=axes).reshape(*batch, prod(source))

    def condition_prior(self, name: str, values: Mapping[str, Array]) -> Prior:
        """Return the prior of `name` given the flat `values` of its parents."""
        prior = self.priors[name]
        if not (parents := prior.parents):
            return prior
        return prior.condition({k: self.broadcast_parent(values[k], k, name) for k in parents})

    def condition_priors(self, x: Array) -> dict[str, Prior]:
        """Return every prior given the values of its parents in `x`, shape (..., dim)."""
        values = self.split_entries(x)
        return {name: self.condition_prior(name, values) for name in self.priors}

    def transform_latent(self, z: Array) -> Array:
        """Return the parameters x for the whitened coordinates `z`, shape (..., dim)."""
        return self._transform_parameters(z, self.priors)

    def transform_parents(self, z: Array) -> Array:
        """Return `z`, with the values x in the entries of the parameters that are parents."""
        parents = {parent for prior in self.priors.values() for parent in prior.parents}
        return self._transform_parameters(z, [name for name in self.priors if name in parents])

    def _transform_parameters(self, z: Array, names: Iterable[str]) -> Array:
        """Return `z`, with the values x in the entries of `names`, which list parents first."""
        values = self.split_entries(z)
        for name in names:
            values[name] = self.condition_prior(name, values).transform_latent(values[name])
        return self.join_entries(values)

    def linearise_transform(self, z: Array, x: Array) -> "TriangularJacobian":
        """Return dx/dz at `z`, where the parameters are `x`."""
        return TriangularJacobian(self, z, x)


class TriangularJacobian:
    """Products with dx/dz, at a cost that is linear in the number of unknowns."""

    def __init__(self, hierarchy: Hierarchy, z: Array, x: Array) -> None:
        self._hierarchy, self._priors = hierarchy, hierarchy.condition_priors(x)
        latent, values = hierarchy.split_entries(z), hierarchy.split_entries(x)
        self._scales = {k: p.compute_scales(latent[k], values[k]) for k, p in self._priors.items()}
        self._parent_derivatives = {
            name: prior.compute_parent_derivatives(latent[name], values[name])
            if hierarchy.priors[name].parents
            else {}
            for name, prior in self._priors.items()
        }

    def apply_jacobian(self, rows: Array) -> Array:
        """Return the change of x for each of `rows`, which are changes of z."""
        hierarchy = self._hierarchy
        changes = hierarchy.split_entries(rows)
        for name, prior in self._priors.items():
            changes[name] = self._scales[name] * prior.apply_root(changes[name])
            for parent, derivative in self._parent_derivatives[name].items():
                parent_change = hierarchy.broadcast_parent(changes[parent], parent, name)
                changes[name] = changes[name] + derivative * parent_change
        return hierarchy.join_entries(changes)

    def apply_adjoint(self, rows: Array) -> Array:
        """Return the gradient with respect to z for each of `rows`, which are gradients in x."""
        hierarchy = self._hierarchy
        gradients = hierarchy.split_entries(rows)
        for name, prior in reversed(self._priors.items()):
            for parent, derivative in self._parent_derivatives[name].items():
                contribution = hierarchy.sum_to_parent(derivative * gradients[name], parent, name)
                gradients[parent] = gradients[parent] + contribution
            gradients[name] = prior.apply_root_transposed(self._scales[name] * gradients[name])
        return hierarchy.join_entries(gradients)
