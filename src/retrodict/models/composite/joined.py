"""Parts joined into a black box, into a JAX function, or into a compiled model."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from keyword import iskeyword
from typing import Any, Self

import numpy as np

from retrodict.errors import Misconfigured
from retrodict.models.base import Capability, CompiledModel, Model, Traceable
from retrodict.models.blackbox import BlackBox, ExtraOutputs
from retrodict.models.composite.parts import ConstantPart, ModelPart, Part
from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.no_data import NoData
from retrodict.models.outputs import JoinedOutputs
from retrodict.models.schema import OutputOrder
from retrodict.numerics.arrays import Array, Floats, Ints
from retrodict.numerics.backend import get_backend, use_double_precision


def list_models(parts: Sequence[Part]) -> list[Model]:
    """Return the models of those `parts` that have one."""
    return [part.model for part in parts if isinstance(part, ModelPart)]


def hash_parts(parts: Sequence[Part]) -> str:
    """Return the hashes of the functions of `parts`, with any no-data values that they declare."""
    return "".join(
        model.hash_functions() + repr(model.no_data) * (model.no_data not in ("auto", ()))
        for model in list_models(parts)
    )


def combine_no_data(parts: Sequence[Part]) -> NoData:
    """Return the setting that has the no-data values of all `parts`, for forecasts and messages."""
    settings = [model.no_data for model in list_models(parts)]
    declared = [value for setting in settings if setting != "auto" for value in setting]
    return tuple(declared) or ("auto" if "auto" in settings else ())


def join_blocks(blocks: Sequence[Array], entries: Sequence[Ints], axis: int = 0) -> Array:
    """Return the array whose `entries` along `axis` are the `blocks`. Traceable."""
    joined = get_backend(blocks[0]).xp.concatenate(blocks, axis)
    order = np.argsort(np.concatenate(entries))
    return joined if np.array_equal(order, np.arange(len(order))) else joined.take(order, axis)


def pack_arguments(layout: Layout, parameters: Mapping[str, Array], xp: Any = np) -> Array:
    """Return the x of `layout` from `parameters`, in the array module `xp`, without validation."""
    return xp.concatenate([xp.empty(0), *(xp.ravel(parameters[name]) for name in layout.shapes)])


def is_argument_name(name: str) -> bool:
    """Return whether a Python signature can have an argument `name`."""
    return name.isidentifier() and not iskeyword(name)


class JoinedFunction:
    """The flat outputs of `parts`, as a JAX function of their sampled parameters by name."""

    __name__ = "data_sets"

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.fingerprint = parts, hash_parts(parts)
        self._names = [name for part in parts for name in part.layout.shapes]

    def _list_arguments(self) -> list[inspect.Parameter]:
        """Return the named arguments. A name that cannot be one must arrive by `**parameters`."""
        names = filter(is_argument_name, dict.fromkeys(self._names))
        return [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]

    @property
    def __signature__(self) -> inspect.Signature:
        others = inspect.Parameter("_others", inspect.Parameter.VAR_KEYWORD)
        return inspect.Signature([*self._list_arguments(), others])

    def trace_parts(self, parameters: Mapping[str, Array]) -> list[Array]:
        """Return the outputs of each part at the traced `parameters`."""
        import jax.numpy as jnp

        return [p.trace_outputs(pack_arguments(p.layout, parameters, jnp)) for p in self.parts]

    def __call__(self, /, **parameters: Array) -> Array:
        return join_blocks(self.trace_parts(parameters), [part.entries for part in self.parts])


class JoinedBlackBox(BlackBox):
    """The `parts` of a problem with `layout`, run in turn. It may offer their derivatives."""

    def __init__(self, parts: Sequence[Part], layout: Layout, has_derivatives: bool) -> None:
        self.parts, self._layout = parts, layout
        self._size = sum(len(part.entries) for part in parts)
        super().__init__(
            self._solve_parts,
            jacobian=self._compute_jacobian if has_derivatives else None,
            adjoint=self._apply_adjoint if has_derivatives else None,
            no_data=combine_no_data(parts),
        )
        for model in list_models(parts):
            self.capabilities |= model.capabilities & {Capability.TEXT_OUTPUTS, Capability.PROGRAM}
            self.capabilities |= {Capability.EQUATION_PARTS} if model.has_equations else set()

    @property
    def argument_names(self) -> Collection[str]:
        return self._layout.shapes

    def hash_functions(self) -> str:
        return hash_parts(self.parts)

    def bind_data(self, order: OutputOrder) -> Self:
        """Return a copy without cached solves, in which only the parts look for no-data values."""
        bound = type(self)([*map(copy, self.parts)], self._layout, not self.lacks_derivatives)
        bound.no_data = ()
        return bound

    def with_known_outputs(self, outputs: Mapping[int, Floats]) -> Self:
        """Return the model in which the parts with the indices of `outputs` are not solved."""
        parts = [
            ConstantPart(part.entries, outputs[index]) if index in outputs else part
            for index, part in enumerate(self.parts)
        ]
        return type(self)(parts, self._layout, has_derivatives=False)

    def _solve_parts(self, /, **parameters: Any) -> tuple[JoinedOutputs, ExtraOutputs]:
        """Return the flat outputs at `parameters`, and the forecasts of all parts."""
        x, y = pack_arguments(self._layout, parameters), np.full(self._size, np.nan)
        point, forecasts, sources = x.tobytes(), ExtraOutputs(), dict[str, Any]()
        for part in self.parts:
            solve = part.solve_outputs(x[part.indices], point)
            for name in forecasts.keys() & solve.forecasts.keys():
                raise Misconfigured(f"Two models return a forecast named {name!r}. Rename one.")
            y[part.entries] = solve.y
            forecasts |= solve.forecasts
            sources |= solve.sources
            if not np.isfinite(solve.y).all():  # the point is rejected, whatever the others give
                break
        return JoinedOutputs(y, sources), forecasts

    def _compute_jacobian(self, /, **parameters: Any) -> Floats:
        """Return dy/dx at `parameters`, shape (outputs, dim)."""
        x = pack_arguments(self._layout, parameters)
        jacobian = np.zeros((self._size, len(x)))
        for part in self.parts:
            jacobian[np.ix_(part.entries, part.indices)] = part.compute_jacobian(x[part.indices])
        return jacobian

    def _apply_adjoint(self, weights: Floats, /, **parameters: Any) -> Floats:
        """Return Jᵀ `weights` at `parameters`, shape (dim,)."""
        x = pack_arguments(self._layout, parameters)
        linearisation = self.linearise_outputs(self._layout, x, np.empty(0), weights.shape)
        return linearisation.apply_adjoint(weights.ravel())

    def linearise_outputs(
        self, layout: Layout, x: Floats, y: Floats, shape: tuple[int, ...]
    ) -> Linearisation:
        pairs = [(part, part.linearise_outputs(x[part.indices])) for part in self.parts]

        def apply_jacobian(v: Floats) -> Floats:
            """Return J `v`, shape (outputs,)."""
            tangent = np.zeros(self._size)
            for part, local in pairs:
                if local.apply_jacobian is not None and v[part.indices].any():
                    tangent[part.entries] = local.apply_jacobian(v[part.indices])
            return tangent

        def apply_adjoint(weights: Floats) -> Floats:
            """Return Jᵀ `weights`, shape (dim,)."""
            gradient = np.zeros(len(x))
            for part, local in pairs:
                if weights[part.entries].any():
                    gradient[part.indices] += local.apply_adjoint(weights[part.entries])
            return gradient

        has_tangents = all(local.apply_jacobian is not None for _, local in pairs)
        return Linearisation(y, apply_jacobian if has_tangents else None, apply_adjoint)


class JoinedTraceable(Traceable):
    """Traceable `parts` of a problem with `layout`, each of which keeps its own compiled loops."""

    def __init__(self, parts: Sequence[Part], layout: Layout) -> None:
        self.parts, self._layout = parts, layout

    def __call__(self, /, **parameters: Any) -> Floats:
        x = self._layout.pack(parameters, "the call")
        with use_double_precision():
            return self.compile_model(self._layout).outputs(x[None])[0]

    def check_parameters(self, layout: Layout) -> None:
        self._layout.require_names(layout.shapes, "The prior")

    def hash_functions(self) -> str:
        return hash_parts(self.parts)

    def _compile_part(self, part: Part) -> CompiledModel:
        """Return new compiled functions of `part`, since its constants may have changed."""
        return part.compile_outputs()

    def compile_model(self, layout: Layout) -> CompiledModel:
        pairs = [(part, self._compile_part(part)) for part in self.parts]
        entries = [part.entries for part in self.parts]

        def predict_outputs(arrays: Sequence[Any], x: Array) -> Array:
            """Return the flat outputs at one traced `x`."""
            items = zip(pairs, arrays, strict=True)
            return join_blocks([c.function(a, x[p.indices]) for (p, c), a in items], entries)

        def compute_outputs(x: Floats) -> Floats:
            """Return the flat outputs at each row of `x`."""
            return join_blocks([c.outputs(x[:, p.indices]) for p, c in pairs], entries, axis=1)

        def compute_jacobians(x: Floats) -> Floats:
            """Return y and then dy/dx at each row of `x`, shape (count, outputs, 1 + dim)."""
            rows = np.zeros((len(x), size, 1 + layout.size))
            for part, compiled in pairs:
                assert compiled.jacobians is not None
                columns = np.r_[0, 1 + part.indices]
                rows[:, part.entries[:, None], columns] = compiled.jacobians(x[:, part.indices])
            return rows

        size, has_jacobians = sum(map(len, entries)), all(c.jacobians for _, c in pairs)
        return CompiledModel(
            predict_outputs,
            tuple(compiled.arrays for _, compiled in pairs),
            (size,),
            compute_outputs,
            compute_jacobians if has_jacobians else None,
        )


class JoinedSurrogate(JoinedTraceable):
    """Surrogates of some `parts`, beside exact ones that are compiled once for a whole run."""

    def _compile_part(self, part: Part) -> CompiledModel:
        return part.compiled
