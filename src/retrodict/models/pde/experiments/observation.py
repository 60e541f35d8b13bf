"""The `observe` functions of all experiments, as one function of all their readings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from inspect import Signature as CallSignature
from itertools import islice, product
from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.models.base import Signature, hash_source
from retrodict.models.pde.physics import get_function_name
from retrodict.numerics.arrays import Array

MAX_CANDIDATES = 64  # assignments of functions to experiments, which are tried on loading

Observe = Callable[..., Any]


class StackedObservation:
    """Applies each of `functions`, unless it is None, to the readings of its experiment.

    `shapes` holds the shape in which each function receives them.
    """

    def __init__(
        self, functions: Sequence[Observe | None], shapes: Sequence[Sequence[int]]
    ) -> None:
        self.functions, self.shapes = list(functions), [tuple(shape) for shape in shapes]
        self._distinct = list({id(fn): fn for fn in functions if fn is not None}.values())
        self.__name__ = get_function_name(self._distinct[0])
        self.fingerprint = "".join(map(hash_source, self._distinct))
        signatures = [Signature.from_function(fn, "observe") for fn in self._distinct]
        self._argument_names = [s.required[1:] + s.optional for s in signatures]
        self._slots = [
            None if fn is None else [*map(id, self._distinct)].index(id(fn)) for fn in functions
        ]
        required = {name for signature in signatures for name in signature.required[1:]}
        names = dict.fromkeys(name for names in self._argument_names for name in names)
        self.__signature__ = CallSignature(
            [Parameter("readings_", Parameter.POSITIONAL_OR_KEYWORD)]
            + [
                Parameter(
                    name,
                    Parameter.KEYWORD_ONLY,
                    default=Parameter.empty if name in required else None,
                )
                for name in names
            ]
        )

    @property
    def is_uniform(self) -> bool:
        """Whether every experiment has the same function and the same shape."""
        return len(set(self._slots)) == len(set(self.shapes)) == 1

    def __call__(self, readings: Array, /, **parameters: Any) -> Array:
        """Return the flat data of one experiment after another, for their `readings`."""

        def observe_experiment(index: int, y: Array) -> Array:
            """Return the flat data of experiment `index` for its flat readings `y`."""
            if (slot := self._slots[index]) is None:
                return y
            arguments = {k: parameters[k] for k in self._argument_names[slot] if k in parameters}
            data = self._distinct[slot](y.reshape(self.shapes[index]), **arguments)
            return jnp.ravel(jnp.asarray(data))

        if self.is_uniform:
            rows = readings.reshape(len(self.shapes), -1)
            return jax.vmap(lambda y: observe_experiment(0, y))(rows).ravel()
        parts = jnp.split(readings.ravel(), np.cumsum([*map(prod, self.shapes[:-1])]))
        return jnp.concatenate([observe_experiment(i, y) for i, y in enumerate(parts)])

    def describe_parts(self) -> dict[str, Any]:
        """Return the JSON entry from which `iter_candidates` rebuilds this function."""
        hashes = [hash_source(fn) for fn in self._distinct]
        return {"shapes": self.shapes, "slots": self._slots, "sha256": hashes}

    @classmethod
    def iter_candidates(
        cls, entry: Mapping[str, Any], functions: Sequence[Observe]
    ) -> Iterator[Self]:
        """Yield the observations that `entry` may describe, composed of some of `functions`.

        Functions with the stored source come first, in the order in which they are given.
        """
        options, hashes = [], entry["sha256"]
        for slot, source in enumerate(hashes):
            matches = [fn for fn in functions if hash_source(fn) == source]
            options.append(matches[hashes[:slot].count(source) :][:1] + list(functions))
        for selection in islice(product(*options), MAX_CANDIDATES):
            yield cls(
                [None if i is None else selection[i] for i in entry["slots"]], entry["shapes"]
            )
