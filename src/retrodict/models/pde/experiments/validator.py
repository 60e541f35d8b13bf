"""The tests that the mesh resolves each experiment's solution."""

from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import tee
from typing import Self

from retrodict.models.pde.residual import ResidualModel
from retrodict.models.pde.unsteady.evolution import Evolution, Node
from retrodict.numerics.arrays import Floats


@dataclass(frozen=True)
class StackedValidator:
    """The `transport` of a model of experiments, which is that of each of `members`."""

    members: tuple[ResidualModel, ...]

    @classmethod
    def from_members(cls, members: Sequence[ResidualModel]) -> Self | None:
        """Return the validator of `members`, or None if none has a test."""
        return cls(tuple(members)) if any(m.transport is not None for m in members) else None

    def build_strict_validator(self) -> Self | None:
        """Return the validator with each member's stricter test, or None if none has one."""
        members = [copy(member) for member in self.members]
        for member in members:
            member.transport = member.transport and member.transport.build_strict_validator()
        return self.from_members(members)

    def iter_validated_nodes(
        self, evolution: Evolution, x: Floats, nodes: Iterator[Node], read_nodes: Collection[int]
    ) -> Iterator[Node]:
        """Return an iterator over `nodes` that passes each member's test its part of them."""
        count, streams = len(self.members), []
        stacked_nodes, *sources = tee(nodes, 1 + count)

        def select_experiment(index: int, source: Iterator[Node]) -> Iterator[Node]:
            """Yield the nodes of `source` with the state and the rates of experiment `index`."""
            for node in source:
                u = node.u.reshape(count, -1)[index]
                yield node._replace(
                    u=u, rate=node.rate.reshape(-1, count, len(u))[:, index].ravel()
                )

        for index, (member, source) in enumerate(zip(self.members, sources, strict=True)):
            stream = select_experiment(index, source)
            if member.transport is not None:
                view = copy(evolution)
                view.form, view.affine_mask = member.form, evolution.affine_mask
                view.physics = tuple(t.build_physics(evolution.layout) for t in member.form.terms)
                stream = member.transport.iter_validated_nodes(view, x, stream, read_nodes)
            streams.append(stream)
        return (node for node, *_ in zip(stacked_nodes, *streams, strict=True))
