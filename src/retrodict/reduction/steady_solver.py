"""The solver part of a steady reduced model, and its stored entries."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from retrodict.models.pde.physics import Observation, Physics
from retrodict.numerics.arrays import Array, Floats, Ints, pad_array
from retrodict.numerics.points import select_farthest_points
from retrodict.numerics.threads import use_single_thread
from retrodict.reduction.anchors import prepare_online_arrays
from retrodict.reduction.archive import (
    ArchiveReader,
    ArchiveWriter,
    KeyTable,
    build_wrapper_factory,
)
from retrodict.reduction.arrays import MASKED_TERM_KEYS, MaskedTerm, Projection, pad_projection
from retrodict.reduction.batch import AnchoredBatchSolver
from retrodict.reduction.online import (
    TOLERANCE,
    AnchoredNewton,
    OnlineArrays,
    assemble_inputs,
    compute_state_inputs,
    solve_differentiably,
    to_anchor_coordinates,
)
from retrodict.reduction.output_maps import SensorOutputs
from retrodict.reduction.parts import OnlineSolver

PROBED_ANCHOR_COUNT = 8
PADDED_LANE_COUNT = 16  # a padded model is temporary, and mostly solves small batches
PROJECTION_KEYS: KeyTable = {
    "source": "source",
    "linear": "linear",
    "weights": "weights",
    "anchor_x": "anchor_x",
    "anchor_a": "anchor_a",
    "anchor_da": "anchor_da",
    "logarithmic_mask": "logarithmic",
    "scale": "scale",
}


@dataclass(frozen=True, eq=False)
class SteadySolver(OnlineSolver[SensorOutputs]):
    """Solves `projection` at x from the nearest anchor. `physics` has each term's function."""

    projection: Projection
    physics: tuple[Physics, ...]
    tolerance: float = TOLERANCE

    @property
    def modes(self) -> int:
        return len(self.projection.source)

    @property
    def points(self) -> int:
        return sum(term.offset.shape[1] for term in self.projection.terms)

    @property
    def extent(self) -> Floats:
        anchor_x = self.projection.anchor_x
        return np.array([anchor_x.min(axis=0), anchor_x.max(axis=0)])

    def build_batch_solver(
        self, output_map: SensorOutputs, pad_arrays: bool
    ) -> AnchoredBatchSolver:
        newton = AnchoredNewton(self.physics)
        with use_single_thread():
            if not pad_arrays:
                online = prepare_online_arrays(self.projection, self.physics, self.tolerance)
                batch_solver = AnchoredBatchSolver(newton, online, output_map)
                batch_solver.fit_predictors()
                return batch_solver
            projection = pad_projection(self.projection)
            # About the number of snapshots that training takes.
            anchor_multiple = 32 * min(-(-len(projection.scale) // 3), 4)
            batch_solver = AnchoredBatchSolver(
                newton,
                prepare_online_arrays(projection, self.physics, self.tolerance, anchor_multiple),
                replace(output_map, matrix=pad_array(output_map.matrix, len(projection.source))),
                PADDED_LANE_COUNT,
            )
            batch_solver.compile_loops()  # few anchors, so damped Newton is needed too
            return batch_solver

    def solve_point(self, arrays: OnlineArrays, inputs: Array, is_robust: bool) -> Array:
        return solve_differentiably(AnchoredNewton(self.physics), arrays, inputs)

    def write_entries(self, writer: ArchiveWriter, output_map: SensorOutputs) -> None:
        projection = self.projection
        writer.add_fields(projection, PROJECTION_KEYS)
        for k, term in enumerate(projection.terms):
            writer.add_fields(term, MASKED_TERM_KEYS, f"term{k}.")
        anchor_indices = _select_probed_anchors(projection)
        writer.add_array("probed", anchor_indices)
        strided_mask = np.isin(anchor_indices, _select_strided_anchors(projection))
        probes = _AnchorProbes(projection, output_map, anchor_indices)
        functions, entries = [*self.physics, *filter(None, [output_map.observation])], []
        for k, function in enumerate(functions):
            entries.append(writer.add_function(f"probed{k}", function, partial(probes.evaluate, k)))
            # These are the only probes in files without "probed".
            writer.add_array(f"values{k}", writer.arrays[f"probed{k}"][strided_mask])
        writer.header |= {"functions": entries, "tolerance": self.tolerance}

    @classmethod
    def read_entries(
        cls, reader: ArchiveReader, output_map: SensorOutputs
    ) -> tuple[Self, Observation | None]:
        entries = reader.header["functions"]
        term_count = sum("inputs" in entry for entry in entries)
        terms = tuple(
            MaskedTerm(**reader.read_fields(MASKED_TERM_KEYS, f"term{k}."))
            for k in range(term_count)
        )
        projection = Projection(**reader.read_fields(PROJECTION_KEYS), terms=terms)
        if "probed" in reader.arrays:
            prefix, anchor_indices = "probed", reader.arrays["probed"]
        else:
            prefix, anchor_indices = "values", _select_strided_anchors(projection)
        probes = _AnchorProbes(projection, output_map, anchor_indices)

        def find_function(k: int, varying_count: int = 0, component_count: int = 0) -> Any:
            """Return the wrapped function of header entry `k`."""
            wrap = build_wrapper_factory(entries[k], reader.layout, varying_count, component_count)
            probe = partial(probes.evaluate, k)
            return reader.find_function(entries[k], f"{prefix}{k}", wrap, probe)

        physics = tuple(
            find_function(k, len(term.state) + len(term.fields), term.test.shape[1])
            for k, term in enumerate(terms)
        )
        observation = find_function(term_count) if len(entries) > term_count else None
        return cls(projection, physics, reader.header["tolerance"]), observation


def _select_strided_anchors(projection: Projection) -> Ints:
    """Return the indices of at most `PROBED_ANCHOR_COUNT` anchors, at a constant stride."""
    anchor_count = len(projection.anchor_x)
    return np.arange(0, anchor_count, -(-anchor_count // PROBED_ANCHOR_COUNT))


def _select_probed_anchors(projection: Projection) -> Ints:
    """Return the indices of the strided anchors and of the anchors farthest from them.

    On a grid, the strided anchors alone may all have the same value of a parameter.
    """
    t = to_anchor_coordinates(projection, projection.anchor_x)
    strided = _select_strided_anchors(projection)
    return np.union1d(strided, select_farthest_points(t, PROBED_ANCHOR_COUNT, t[strided]))


@dataclass(frozen=True, eq=False)
class _AnchorProbes:
    """The anchors with `indices`, at which a file records the values of each function."""

    projection: Projection
    output_map: SensorOutputs
    indices: Ints

    def evaluate(self, k: int, function: Any) -> Floats:
        """Return one row per anchor of `function`: that of term `k`, or else the observation."""
        projection = self.projection
        anchors = [(projection.anchor_x[i], projection.anchor_a[i]) for i in self.indices]
        if k == len(projection.terms):
            compute_outputs = self.output_map.compute_linear_outputs
            return np.array([function.compute_values(compute_outputs(a), x) for x, a in anchors])
        term = projection.terms[k]
        inputs = [(assemble_inputs(term, compute_state_inputs(term, a), x), x) for x, a in anchors]
        return np.array([function.evaluate("values", w, x) for w, x in inputs])
