"""Blocks of Jacobian products at one point, distributed over the workers."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

from retrodict.errors import ModelError
from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.models.linearisation import Linearisation
from retrodict.numerics.arrays import Floats
from retrodict.numerics.caches import DropsCaches

ProductName = Literal["apply_jacobian", "apply_adjoint", "apply_normal"]
# Rows that are solved together. Round-off depends on the blocks, so workers get the same ones.
BLOCK_ROWS = 16


class Product(NamedTuple):
    """A product of a `Linearisation`, or of its `inexact` form."""

    name: ProductName
    is_inexact: bool = False

    def get_block_function(self, linearisation: Linearisation) -> Callable[[Floats], Floats] | None:
        """Return the function of `linearisation` for a block of rows, if it has one."""
        return getattr(self._select_form(linearisation), f"{self.name}_block", None)

    def apply_to_rows(self, linearisation: Linearisation, rows: Floats) -> list[Floats]:
        """Return the product of `linearisation` with each of `rows`, computed in this process."""
        apply_vector = getattr(self._select_form(linearisation), self.name)
        if (apply_block := self.get_block_function(linearisation)) is None:
            return list(map(apply_vector, rows))
        products: list[Floats] = []
        for start in range(0, len(rows), BLOCK_ROWS):
            block = rows[start : start + BLOCK_ROWS]
            products += [*apply_block(block)] if len(block) > 1 else [apply_vector(block[0])]
        return products

    def _select_form(self, linearisation: Linearisation) -> Linearisation:
        """Return `linearisation`, or its inexact form if that is allowed and exists."""
        return (self.is_inexact and linearisation.inexact) or linearisation


class _LinearisationPoint(DropsCaches):
    """A linearisation that each worker recomputes once, since a factorisation is not picklable."""

    def __init__(self, evaluator: ModelEvaluator, x: Floats, guess: Floats | None) -> None:
        self._evaluator, self._x, self._guess = evaluator, x, guess

    @cached_property
    def linearisation(self) -> Linearisation:
        """The linearisation at the point. Raises `ModelError` if the model fails there."""
        if (linearisation := self._evaluator.linearise_model(self._x, self._guess)) is None:
            message = self._evaluator.counter.failures[-1].failure.message
            raise ModelError(
                f"The model fails on a worker at {self._evaluator.layout.format_point(self._x)}, "
                f"where it works in this process. {message}"
            )
        if self._evaluator.has_state:
            # Discard the first product: see `BlockProducts`.
            linearisation.apply_adjoint(0 * linearisation.y)
        return linearisation

    def __call__(self, item: tuple[Product, Floats]) -> list[Floats]:
        """Return the product `item[0]` for each row of `item[1]`."""
        return item[0].apply_to_rows(self.linearisation, item[1])


class BlockProducts:
    """Products of the `linearisation` that `evaluator` computed at `x` from `guess` in `seconds`.

    Equations compute their first product without the matrix that later products use, so its
    round-off differs. That row, or its block, is always computed in this process.
    """

    def __init__(
        self,
        evaluator: ModelEvaluator,
        x: Floats,
        guess: Floats | None,
        linearisation: Linearisation,
        seconds: float,
    ) -> None:
        point = _LinearisationPoint(evaluator, x, guess)
        point.linearisation = linearisation
        self._dispatcher = TaskDispatcher(evaluator, "products", point)
        self._linearisation, self._setup_seconds = linearisation, seconds
        self._is_first = evaluator.has_state

    def __call__(self, product: Product, rows: Floats) -> list[Floats]:
        """Return `product` applied to each of `rows`."""
        step = BLOCK_ROWS if product.get_block_function(self._linearisation) else 1
        if self._is_first and len(rows):
            self._is_first = False
            return self(product, rows[:step]) + self(product, rows[step:])
        blocks = self._dispatcher.map_slices(
            -(-len(rows) // step),
            lambda tasks: (product, rows[step * tasks.start : step * tasks.stop]),
            self._setup_seconds,
        )
        return [row for block in blocks for row in block]
