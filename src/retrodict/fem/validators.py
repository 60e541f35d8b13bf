"""The interface of the tests that reject a solution which its mesh does not resolve."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from retrodict.models.pde.unsteady.evolution import Evolution, Node
from retrodict.numerics.arrays import Floats


class StateValidator:
    """A test that raises `OscillationError` for an unresolved solution. This one accepts all."""

    def validate_state(self, equations: Any, x: Floats, u: Floats) -> None:
        """Test the solution `u` of the steady `equations` at the parameters `x`."""

    def iter_validated_nodes(
        self, evolution: Evolution, x: Floats, nodes: Iterator[Node], read_nodes: Collection[int]
    ) -> Iterator[Node]:
        """Return an iterator over `nodes` that tests them. Outputs use those in `read_nodes`."""
        return nodes

    def build_strict_validator(self) -> "StateValidator | None":
        """Return a test for inaccurate solutions that this one accepts, or None if it has none."""
        return None


@dataclass(frozen=True)
class ValidatorChain(StateValidator):
    """All the tests in `validators`."""

    validators: tuple[StateValidator, ...]

    def validate_state(self, equations: Any, x: Floats, u: Floats) -> None:
        for validator in self.validators:
            validator.validate_state(equations, x, u)

    def iter_validated_nodes(
        self, evolution: Evolution, x: Floats, nodes: Iterator[Node], read_nodes: Collection[int]
    ) -> Iterator[Node]:
        for validator in self.validators:
            nodes = validator.iter_validated_nodes(evolution, x, nodes, read_nodes)
        return nodes

    def build_strict_validator(self) -> StateValidator | None:
        return combine_validators([item.build_strict_validator() for item in self.validators])


def combine_validators(candidates: Sequence[StateValidator | None]) -> StateValidator | None:
    """Return one validator for all `candidates` that are not None; None if there are none."""
    validators = tuple(filter(None, candidates))
    return ValidatorChain(validators) if validators[1:] else next(iter(validators), None)
