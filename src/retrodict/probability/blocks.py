"""Priors that are evaluated together, so that many scalars cost no more than one vector."""

from collections.abc import Collection, Hashable, Mapping
from math import prod

import numpy as np

from retrodict.numerics.arrays import Array, Ints, concatenate_ranges
from retrodict.numerics.backend import get_backend
from retrodict.probability.priors import Prior

MIN_STACKED_COUNT = 12  # of independent priors; for fewer, gathering their entries saves little


class PriorBlocks:
    """A partition of a flat vector into blocks, each of which has one vectorised prior.

    Priors with equal `stack_key` form one block, which takes the name of the first of them. Any
    other prior, and each of `parent_names`, is a block of its own.

    priors: those of the parameters. The blocks keep their order.
    starts: the index in the flat vector of each parameter's first entry.
    """

    def __init__(
        self,
        priors: Mapping[str, Prior],
        starts: Mapping[str, int],
        parent_names: Collection[str] = (),
    ) -> None:
        self.priors: dict[str, Prior] = {}
        self.entries: dict[str, slice | Ints] = {}  # of each block, in the flat vector
        for names in _group_names(priors, parent_names):
            members = [priors[name] for name in names]
            indices = concatenate_ranges(
                [starts[k] for k in names], [prod(p.shape) for p in members]
            )
            is_single = len(members) == 1
            self.priors[names[0]] = members[0] if is_single else members[0].stack_priors(members)
            is_contiguous = bool((np.diff(indices) == 1).all())
            self.entries[names[0]] = (
                slice(int(indices[0]), int(indices[-1]) + 1) if is_contiguous else indices
            )
        self._joined_names = sorted(self.priors, key=starts.__getitem__)
        positions = np.r_[*(self.entries[name] for name in self._joined_names), :0]
        # The permutation from the concatenated blocks to the flat vector, unless it is trivial.
        self._order = None if (np.diff(positions) == 1).all() else np.argsort(positions)

    def select_entries(self, array: Array, name: str) -> Array:
        """Return the entries of the block `name` from `array`, shape (..., dim)."""
        entries = self.entries[name]
        return array[..., entries] if isinstance(entries, slice) else array.take(entries, axis=-1)

    def split_entries(self, array: Array) -> dict[str, Array]:
        """Return the entries of `array`, shape (..., dim), by block."""
        return {name: self.select_entries(array, name) for name in self._joined_names}

    def join_entries(self, arrays: Mapping[str, Array]) -> Array:
        """Return a new array, shape (..., dim), whose entries by block are `arrays`."""
        ordered = [arrays[name] for name in self._joined_names]
        joined = get_backend(ordered[0]).xp.concatenate(ordered, axis=-1)
        return joined if self._order is None else joined.take(self._order, axis=-1)

    def map_priors(
        self, method_name: str, *arrays: Array, priors: Mapping[str, Prior] | None = None
    ) -> Array:
        """Return the joined results of each prior's method `method_name` on its part of `arrays`.

        `priors` replaces those of the blocks.
        """
        results = {
            name: getattr(prior, method_name)(*(self.select_entries(a, name) for a in arrays))
            for name, prior in (priors or self.priors).items()
        }
        return self.join_entries(results)

    def collect_values(self, attribute_name: str) -> Array:
        """Return the attribute `attribute_name` of each entry's prior, shape (dim,)."""
        values = {
            name: np.broadcast_to(getattr(prior, attribute_name), prod(prior.shape))
            for name, prior in self.priors.items()
        }
        return self.join_entries(values) if values else np.empty(0)


def _group_names(priors: Mapping[str, Prior], parent_names: Collection[str]) -> list[list[str]]:
    """Return the names in each block, ordered by the position of the first one in `priors`."""
    groups: dict[Hashable, list[str]] = {}
    for name, prior in priors.items():
        key = None if name in parent_names else prior.stack_key
        groups.setdefault(name if key is None else (key,), []).append(name)
    blocks = []
    for names in groups.values():
        is_stacked = len(names) >= MIN_STACKED_COUNT or not priors[names[0]].is_separable
        blocks += [names] if is_stacked else [[name] for name in names]
    positions = dict(zip(priors, range(len(priors)), strict=True))
    return sorted(blocks, key=lambda names: positions[names[0]])
