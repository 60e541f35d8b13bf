"""Evaluation, compilation and saving of every reduced model, in terms of its parts."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.errors import SolveError, convert_errors
from retrodict.models.base import Capability, CompiledModel, Model, Traceable
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import is_tracing, use_double_precision
from retrodict.numerics.caches import DropsCaches
from retrodict.reduction.arguments import build_selector, complete_arguments, require_compatible
from retrodict.reduction.parts import BatchSolver, ModelParts, OutputMap, ParameterMap
from retrodict.storage.files import validate_path

if TYPE_CHECKING:
    from retrodict.evaluation.warm_starts import Guess
    from retrodict.reduction.domain import Domain
    from retrodict.storage.row_blocks import Matrix


class ReducedModelBase(ModelParts, DropsCaches, Traceable):
    """A reduced model, which is called like the full one and needs none of its matrices."""

    capabilities = Traceable.capabilities | {Capability.REDUCED}

    @property
    def layout(self) -> Layout:
        """The layout of the parameters."""
        return self.parameter_map.layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the predicted data."""
        return self.output_map.shape

    @property
    def modes(self) -> int:
        """The number of basis vectors."""
        return self.solver.modes

    @property
    def points(self) -> int:
        """The number of points at which a solve evaluates the physics, or of outputs computed."""
        return self.solver.points

    @property
    def mean(self) -> Floats:
        """The mean of the snapshots, shape (unknowns,); empty if the basis is not centred."""
        return self.state_map.mean

    @property
    def basis(self) -> "Matrix":
        """Shape (unknowns, modes). A large basis stays on disk until `np.asarray` reads it."""
        return self.state_map.basis

    @property
    def domain(self) -> "Domain | None":
        """The flat parameters at which the model is valid; None if its file did not record them."""
        return self.parameter_map.build_domain(self.solver.extent)

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes in a result's summary. Without a state, "unknowns" counts the outputs."""
        unknown_count = self.state_map.size or self.output_map.linear_shape[0]
        solver_sizes = {"modes": self.modes, "points": self.points, "unknowns": unknown_count}
        return self.parameter_map.sizes | solver_sizes

    def __repr__(self) -> str:
        sizes, noun = self.sizes, "unknowns" if self.state_map.size else "data"
        text = f"{self.modes} modes and {self.points} points, for {sizes['unknowns']:,} {noun}"
        if "rank" in sizes:
            text = f"{sizes['rank']} of {self.layout.size:,} parameters, {text}"
        return " ".join([f"<{type(self).__name__}: {text}>", *self.notes])

    def get_full_model(self) -> Model:
        return self.full or self

    def get_guess_function(self, full: Model) -> Callable[[Floats], list[Any]] | None:
        """Return a map from rows of x to initial guesses for the solver of `full`, if any."""
        return None

    @property
    def argument_names(self) -> Collection[str]:
        return self.layout.argument_shapes

    def build_selector(self, layout: Layout) -> Callable[[Array], Array]:
        """Return the traceable map from x in `layout`, shape (..., dim), to this model's own."""
        return build_selector(self.layout, layout)

    def check_parameters(self, layout: Layout) -> None:
        require_compatible(self.layout, layout)

    @cached_property
    def _batch_solver(self) -> BatchSolver:
        """The batch solver, prepared on first use."""
        with use_double_precision():
            return self.solver.build_batch_solver(self.output_map, self.pad_arrays)

    def compute_outputs(self, x: Floats) -> Floats:
        """Return the flat outputs at each row of `x`, in `layout` order; NaN on failure."""
        return self._batch_solver.compute_outputs(self.parameter_map.compute_inputs(x))

    def solve_coefficients(self, x: Floats) -> Floats:
        """Return the state's coefficients at each row of `x`, (count, modes); NaN on failure."""
        inputs = self.parameter_map.compute_inputs(x)
        return self._batch_solver.solve_coefficients(inputs)[:, : self.modes]

    def solve_states(self, x: Floats) -> Floats:
        """Return the full state at each row of `x`, shape (count, unknowns); NaN on failure."""
        if not self.state_map.size:
            return np.empty((len(x), 0))
        return self.state_map.reconstruct_states(self.solve_coefficients(x))

    def build_initial_guesses(self, x: Floats) -> list["Guess"]:
        """Return the state at each row of `x` as a full solver's guess, lazily if on disk."""
        return self.state_map.build_guesses(self.solve_coefficients(x))

    def solve_state_columns(self, x: Floats) -> "Matrix":
        """Return the states of the successful solves at `x` as columns, possibly on disk."""
        if not self.state_map.size:
            return np.empty((0, len(x)))
        return self.state_map.reconstruct_columns(self.solve_coefficients(x))

    def _evaluate_point(
        self, evaluate: Callable[[Floats], Floats], parameters: Mapping[str, Any]
    ) -> Floats:
        """Return `evaluate` at the named `parameters`, or raise `SolveError` if it gives NaN."""
        x = self.layout.pack(complete_arguments(self.layout, parameters), "the call")
        with use_double_precision():
            values = evaluate(x[None])[0]
        if np.isnan(values).any():
            raise SolveError(
                f"The reduced model has no solution at {self.layout.format_point(x)}. "
                "Build it from snapshots that cover this point."
            )
        return values

    def has_complex_outputs(self, layout: Layout) -> bool:
        observation, output_count = self.output_map.observation, self.output_map.linear_shape[-1]
        return observation is not None and observation.has_complex_values(output_count)

    def _trace_outputs(self, parameters: Mapping[str, Any]) -> Array:
        """Return the flat outputs at `parameters` inside a JAX function; NaN on failure."""
        from jax.core import eval_context

        from retrodict.models.pde.traced_call import pack_traced

        with use_double_precision():
            layout, x = pack_traced(complete_arguments(self.layout, parameters))
            self.check_parameters(layout)
            with eval_context():
                compiled = self.compile_model(layout)
            return compiled.function(compiled.arrays, x)

    def __call__(self, /, **parameters: Any) -> Floats:
        """Return the outputs at `parameters`. Raise `SolveError` if there is no solution."""
        if is_tracing():
            outputs = self._trace_outputs(parameters)
        else:
            outputs = self._evaluate_point(self.compute_outputs, parameters)
        data = self._join_complex_outputs(outputs.reshape(self.shape), self.layout)
        return data.reshape(self.data_shape or data.shape)

    def state(self, /, **parameters: Any) -> Floats:
        """Return the reconstructed full state at `parameters`; the final one if transient."""
        return self._evaluate_point(self.solve_states, parameters)

    def many(self, /, **parameters: Any) -> Floats:
        """Return the outputs for arrays of `parameters`, one row each; NaN where a solve fails."""
        with use_double_precision():
            arguments = complete_arguments(self.layout, parameters, is_batch=True)
            x = self.layout.pack(arguments, "the call", is_batch=True)
            return self._join_complex_outputs(self.compute_outputs(x), self.layout)

    def compile_model(self, layout: Layout) -> CompiledModel:
        select_values = self.build_selector(layout)

        def predict_data(operands: tuple[ParameterMap, Any, OutputMap], x: Array) -> Array:
            """Return the flat data at one `x` in `layout`."""
            parameter_map, arrays, output_map = operands
            inputs = parameter_map.compute_inputs(select_values(x))
            return self.solver.predict_data(arrays, output_map, inputs)

        return CompiledModel(
            predict_data,
            (self.parameter_map, *self._batch_solver.operands),
            self.shape,
            lambda x: self.compute_outputs(select_values(x)),
            None,  # differences on the fast path cost less than compiling derivatives
        )

    @convert_errors
    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one file at `path`, for `rd.load`."""
        from retrodict.reduction.serialiser import write_model  # which imports JAX

        write_model(validate_path(path, "path"), self)
