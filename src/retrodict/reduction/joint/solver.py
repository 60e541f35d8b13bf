"""The solver part of a jointly reduced model that has a core, and its stored entries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np

from retrodict.models.layout import Layout
from retrodict.models.pde.physics import Observation
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.compiling import RowLoop
from retrodict.reduction.archive import (
    ArchiveReader,
    ArchiveWriter,
    TreeTables,
    build_wrapper_factory,
)
from retrodict.reduction.joint import cores
from retrodict.reduction.joint.cores import Core
from retrodict.reduction.joint.selection import RestrictedFunction
from retrodict.reduction.output_maps import ModalOutputs
from retrodict.reduction.parameter_maps import DECODER_TABLES
from retrodict.reduction.parts import BatchSolver, ModelParts, OnlineSolver

TOLERANCE, SAMPLING_TOLERANCE = 1e-10, 1e-8
PROBE_COUNT = 3
CORE_TABLES: TreeTables = {
    **DECODER_TABLES,
    "points": (
        cores.SamplePoints,
        {"centre": "centre", "entries": "entries", "weights": "shares", "constants": "constants"},
    ),
    "rule": (
        cores.CubatureRule,
        {
            "points": "points",
            "state": "state",
            "test": "test",
            "centre_values": "level",
            "bounds": "bounds",
        },
    ),
    "cubature": (
        cores.Cubature,
        {
            "decoder": "decoder",
            "centre": "centre",
            "offset": "offset",
            "linear": "linear",
            "drift": "drift",
            "predictor": "predictor",
            "coefficient_norm": "size",
            "terms": "terms",
        },
    ),
    "probe": (cores.CoefficientSample, {"points": "points", "indices": "chosen"}),
    "interpolation": (
        cores.Interpolation,
        {"decoder": "decoder", "tensors": "tensors", "definite_flag": "definite", "terms": "terms"},
    ),
    "selection": (cores.Selection, {"decoder": "decoder", "indices": "chosen", "mean": "level"}),
}


@dataclass(frozen=True, eq=False)
class CoreSolver(OnlineSolver[ModalOutputs]):
    """Solves `core` at the coordinates v. `functions` has each of the core's functions."""

    core: Core
    functions: tuple[Any, ...]
    tolerance: float = TOLERANCE

    @property
    def modes(self) -> int:
        return self.core.mode_count

    @property
    def column_count(self) -> int:
        """The number of right-hand sides, which share the basis."""
        return 1

    @property
    def points(self) -> int:
        return self.core.point_count

    @property
    def is_iterative(self) -> bool:
        return self.core.is_iterative

    def build_batch_solver(self, output_map: ModalOutputs, pad_arrays: bool) -> BatchSolver:
        return _CoreBatchSolver(self, output_map)

    def solve_point(self, arrays: Core, inputs: Array, is_robust: bool) -> Array:
        return arrays.solve_coefficients(self.functions, inputs, self.tolerance, is_robust)

    def decode_inputs(self, arrays: Core, inputs: Array) -> Array:
        return arrays.decoder(inputs)

    def relax_tolerance(self, output_gain: float | None) -> Self:
        if output_gain is None:
            return replace(self, tolerance=SAMPLING_TOLERANCE)
        core, tolerance = self.core.relax_accuracy(output_gain)
        return replace(self, core=core, tolerance=tolerance)

    def write_entries(self, writer: ArchiveWriter, output_map: ModalOutputs) -> None:
        probes = [
            *(partial(_probe_core_function, self.core, k) for k in range(len(self.functions))),
            partial(_probe_observation, self.core, output_map),
        ]
        entries = [
            writer.add_function(f"values{k}", function, probes[k])
            | {"layout": function.layout.to_json(), "values": f"{writer.prefix}values{k}"}
            for k, function in enumerate([*self.functions, *filter(None, [output_map.observation])])
        ]
        writer.header["core"] = writer.add_tree("core", self.core, CORE_TABLES)
        writer.header["functions"] = entries

    @classmethod
    def read_entries(
        cls, reader: ArchiveReader, output_map: ModalOutputs
    ) -> tuple[Self, Observation | None]:
        core = reader.read_tree(reader.header["core"], CORE_TABLES)
        is_selection = reader.header["core"]["kind"] == "selection"

        def build_factory(k: int, entry: Mapping[str, Any]) -> Callable[..., Any]:
            """Return the callable that wraps a function as `entry`, at index `k`, describes it."""
            layout = Layout.from_json(entry["layout"])
            if is_selection:
                output_count = len(output_map.offset)
                return lambda fn: RestrictedFunction(fn, layout, core.indices, output_count)
            if "inputs" not in entry:
                return build_wrapper_factory(entry, layout)
            points, component_count = core.terms[k].points, reader.arrays[entry["values"]].shape[1]
            varying_count = len(points.centre) + len(points.entries)
            return build_wrapper_factory(entry, layout, varying_count, component_count)

        functions, observation = [], None
        for k, entry in enumerate(reader.header["functions"]):
            find_function = partial(
                reader.find_function, entry, entry["values"], build_factory(k, entry)
            )
            if is_selection or "inputs" in entry:
                functions.append(find_function(partial(_probe_core_function, core, k)))
            else:
                observation = find_function(partial(_probe_observation, core, output_map))
        return cls(core, tuple(functions)), observation

    def validate_parts(self, parts: ModelParts) -> None:
        mean, basis = parts.state_map.mean, parts.state_map.basis
        row_count = len(mean) // self.column_count
        operands = parts.parameter_map, self.core, parts.output_map
        if any(np.isnan(array).any() for array in jax.tree.leaves([operands, mean, basis])):
            raise ValueError("an array holds NaN")
        if basis.shape != ((row_count, self.modes) if len(mean) else (0, 0)):
            raise ValueError("the basis has the wrong shape")
        with use_double_precision():
            x = np.ones(parts.parameter_map.layout.size)
            v = jax.eval_shape(parts.parameter_map.compute_inputs, x)
            jax.eval_shape(self.predict_data, self.core, parts.output_map, v)


def _decode_probe_points(core: Core) -> list[Floats]:
    """Return the decoded values of `core` at `PROBE_COUNT` fixed coordinate vectors."""
    frequencies = np.arange(1, len(core.decoder.directions) + 1)
    return [core.decoder(np.cos(frequencies * (1 + i)) / 2) for i in range(PROBE_COUNT)]


def _probe_core_function(core: Core, k: int, function: Any) -> Floats:
    """Return one row per probe point of `function`, as function `k` of `core`."""
    points = enumerate(_decode_probe_points(core))
    return np.array([core.probe_function(function, k, x, i) for i, x in points])


def _probe_observation(core: Core, output_map: ModalOutputs, observation: Observation) -> Floats:
    """Return one row per probe point of `observation`, near the offset of `output_map`."""
    apply_observation = replace(output_map, observation=observation).apply_observation
    points = enumerate(_decode_probe_points(core))
    return np.array([apply_observation(output_map.offset * (1 + i / 50), x) for i, x in points])


class _CoreBatchSolver(BatchSolver):
    """Solves the rows in a compiled loop, and expands the outputs in NumPy, since they are many."""

    def __init__(self, solver: CoreSolver, output_map: ModalOutputs) -> None:
        self._solver, self._output_map = solver, output_map
        self._device_core = jax.device_put(solver.core)

    @property
    def operands(self) -> tuple[Core, ModalOutputs]:
        return self._device_core, self._output_map

    @cached_property
    def _row_loop(self) -> RowLoop:
        """The compiled loop from a core and rows of v to rows of a."""
        solver = self._solver
        width = len(solver.core.decoder.directions) + solver.modes
        return RowLoop(partial(solver.solve_point, is_robust=True), width, optimise_runtime=False)

    def solve_coefficients(self, inputs: Floats) -> Floats:
        return self._row_loop(self._device_core, inputs)

    def compute_outputs(self, inputs: Floats) -> Floats:
        output_map, decoder = self._output_map, self._device_core.decoder
        y = output_map.compute_linear_outputs(a := self.solve_coefficients(inputs))
        if output_map.observation is None:
            return y
        data = jax.vmap(lambda y, v: output_map.apply_observation(y, decoder(v)))(y, inputs)
        return np.where(np.isnan(a[:, :1]), np.nan, data)
