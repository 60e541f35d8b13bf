"""A user's function, restricted to some of its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import jax

from retrodict.errors import InputError
from retrodict.models.differentiable import Differentiable
from retrodict.models.layout import Layout
from retrodict.models.tracing.restriction import restrict_outputs
from retrodict.numerics.arrays import Array, Ints
from retrodict.numerics.caches import DropsCaches


@dataclass(frozen=True, eq=False)
class RestrictedFunction(DropsCaches):
    """The outputs at `indices` among the `output_count` of `fn`, for parameters in `layout`."""

    fn: Callable[..., Any]
    layout: Layout
    indices: Ints
    output_count: int
    shared: tuple[str, ...] = ()

    @cached_property
    def function(self) -> Callable[[Array], Array]:
        """The traceable function from x to the selected outputs."""
        with jax.ensure_compile_time_eval():  # the first access may be inside a trace
            return self._build_function()

    def _build_function(self) -> Callable[[Array], Array]:
        """Return the restricted function. Raise `InputError` if `fn` has another output count."""
        model = Differentiable(self.fn)
        model.check_parameters(self.layout)
        compiled = model.compile_model(self.layout)
        if prod(compiled.shape) != self.output_count:
            raise InputError(
                f"The function returns {prod(compiled.shape)} values, not {self.output_count}."
            )
        return restrict_outputs(
            lambda x: compiled.function(None, x), self.layout.size, self.indices
        )
