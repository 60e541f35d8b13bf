"""The solver part of a transient reduced model, and its stored entries."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from retrodict.models.pde.physics import Observation, Physics
from retrodict.numerics.arrays import Array, Floats
from retrodict.reduction.archive import (
    ArchiveReader,
    ArchiveWriter,
    KeyTable,
    build_wrapper_factory,
)
from retrodict.reduction.arrays import MASKED_TERM_KEYS, MaskedTerm
from retrodict.reduction.output_maps import TimeSeriesOutputs
from retrodict.reduction.parts import OnlineSolver
from retrodict.reduction.unsteady.arrays import LinearTerm, TermFunction, TransientProjection
from retrodict.reduction.unsteady.batch import TransientBatchSolver
from retrodict.reduction.unsteady.online import ReducedTimeIntegrator

MAX_PROBE_INTERVALS = 16
PROJECTION_KEYS: KeyTable = {
    "source": "source",
    "linear": "linear",
    "capacity": "capacity",
    "initial": "initial",
    "weights": "weights",
    "tail_mask": "minor",
    "leading_weights": "paces",
    "coefficient_index": "pace_of",
    "step_weights": "steps",
    "times": "clock",
}
SECOND_ORDER_KEYS: KeyTable = {"inertia": "inertia", "initial_rate": "initial_rate"}
PROBE_KEYS: KeyTable = {"x": "probe_x", "a": "probe_a"}
LINEAR_TERM_KEYS: KeyTable = {
    "offset": "offset",
    "fields": "fields",
    "fit": "fit",
    "matrices": "matrices",
}
# For each of `TransientProjection.term_groups`: its stored key, and its terms' class and keys.
GROUP_TABLES: dict[str, tuple[str, Any, KeyTable]] = {
    "linear_terms": ("slopes", LinearTerm, LINEAR_TERM_KEYS),
    "loads": ("loads", MaskedTerm, MASKED_TERM_KEYS),
    "terms": ("terms", MaskedTerm, MASKED_TERM_KEYS),
    "initial_terms": ("starts", MaskedTerm, MASKED_TERM_KEYS),
    "initial_rate_terms": ("initial_rates", MaskedTerm, MASKED_TERM_KEYS),
}
# The keys of the sizes of a `Physics`, in the order that `build_wrapper_factory` takes them.
SIZE_KEYS = ("varying", "components", "states")


class Probes(NamedTuple):
    """The parameters and the state at which a file records the values of each function."""

    x: Floats  # (count, dim)
    a: Floats  # (modes,)

    def evaluate_physics(
        self, term: MaskedTerm | LinearTerm, times: Floats | None, physics: Physics
    ) -> Floats:
        """Return weighted sums of the values and derivatives of `physics` over time intervals.

        It is evaluated at the points of `term`. `times` is None unless it depends on the time.
        """
        sample_count = len(self.x if times is None else times)
        sums: list[Any] = [0.0] * min(MAX_PROBE_INTERVALS, sample_count)
        for i in range(sample_count):
            x, w = self.x[i % len(self.x)], term.offset.copy()
            if isinstance(term, MaskedTerm):
                w[: physics.states] = term.state @ self.a
            w[physics.states : physics.varying] = term.fields @ x
            if times is not None:
                w[-1] = times[i]
            values = np.nan_to_num(physics.evaluate("both", w, x), posinf=0, neginf=0)
            sums[i * len(sums) // sample_count] += (2 + np.sin(i)) * values
        return np.array(sums)

    def evaluate_observation(
        self, output_map: TimeSeriesOutputs, observation: Observation
    ) -> Floats:
        """Return `observation` at each row of `x`, for constant outputs of `output_map`."""
        y = np.resize(output_map.matrix @ self.a, output_map.linear_shape)
        return np.array([observation.compute_values(y, x) for x in self.x])


@dataclass(frozen=True, eq=False)
class TransientSolver(OnlineSolver[TimeSeriesOutputs]):
    """Integrates `projection` in time at x, with the functions of `integrator`."""

    projection: TransientProjection
    integrator: ReducedTimeIntegrator
    probes: Probes
    snapshot_extent: Floats | None  # older files do not record it

    @property
    def modes(self) -> int:
        return len(self.projection.linear)

    @property
    def points(self) -> int:
        return sum(term.offset.shape[1] for group in self.projection.term_groups for term in group)

    @property
    def extent(self) -> Floats | None:
        return self.snapshot_extent

    def build_batch_solver(
        self, output_map: TimeSeriesOutputs, pad_arrays: bool
    ) -> TransientBatchSolver:
        return TransientBatchSolver(self.integrator, self.projection, output_map, pad_arrays)

    def solve_point(self, arrays: TransientProjection, inputs: Array, is_robust: bool) -> Array:
        return self.integrator.integrate_differentiably(arrays, inputs, is_robust)

    def write_entries(self, writer: ArchiveWriter, output_map: TimeSeriesOutputs) -> None:
        projection, integrator, header = self.projection, self.integrator, writer.header
        writer.add_fields(projection, PROJECTION_KEYS)
        if projection.inertia is not None:
            writer.add_fields(projection, SECOND_ORDER_KEYS)
        writer.add_fields(self.probes, PROBE_KEYS)
        if self.extent is not None:
            writer.add_array("extent", self.extent)
        for (name, (group, _, keys)), terms, functions in zip(
            GROUP_TABLES.items(), projection.term_groups, integrator.functions, strict=True
        ):
            if name == "initial_rate_terms" and projection.inertia is None:
                continue  # a file of first order has no such key
            header[group] = []
            for k, (term, function) in enumerate(zip(terms, functions, strict=True)):
                physics, rate_count, is_time_dependent, acceleration_count = function
                writer.add_fields(term, keys, f"{group}{k}.")
                times = projection.times if is_time_dependent else None
                probe = partial(self.probes.evaluate_physics, term, times)
                sizes = physics.varying, physics.components, physics.states
                header[group].append(
                    writer.add_function(f"{group}{k}.values", physics, probe)
                    | {"sizes": dict(zip(SIZE_KEYS, sizes, strict=True))}
                    | {"rates": rate_count, "timed": is_time_dependent}
                    | ({"accelerations": acceleration_count} if acceleration_count else {})
                )
        if output_map.observation is not None:
            header["observation"] = writer.add_function(
                "observed",
                output_map.observation,
                partial(self.probes.evaluate_observation, output_map),
            )
        header |= {"last": integrator.last_node, "from_steady": integrator.from_steady}

    @classmethod
    def read_entries(
        cls, reader: ArchiveReader, output_map: TimeSeriesOutputs
    ) -> tuple[Self, Observation | None]:
        header, fields = reader.header, reader.read_fields(PROJECTION_KEYS)
        if SECOND_ORDER_KEYS["inertia"] in reader.arrays:
            fields |= reader.read_fields(SECOND_ORDER_KEYS)
        probes = Probes(**reader.read_fields(PROBE_KEYS))

        def find_term_function(group: str, k: int, term: MaskedTerm | LinearTerm) -> TermFunction:
            """Return the function of `term`, which has index `k` under the key `group`."""
            entry = header[group][k]
            sizes = (entry["sizes"][key] for key in SIZE_KEYS)
            physics = reader.find_function(
                entry,
                f"{group}{k}.values",
                build_wrapper_factory(entry, reader.layout, *sizes),
                partial(probes.evaluate_physics, term, fields["times"] if entry["timed"] else None),
            )
            return TermFunction(
                physics, entry["rates"], entry["timed"], entry.get("accelerations", 0)
            )

        functions, observation = [], None
        for name, (group, term_class, keys) in GROUP_TABLES.items():
            fields[name] = terms = tuple(
                term_class(**reader.read_fields(keys, f"{group}{k}."))
                for k in range(
                    len(header.get(group, ()) if name == "initial_rate_terms" else header[group])
                )
            )
            functions.append(tuple(find_term_function(group, k, t) for k, t in enumerate(terms)))
        if entry := header.get("observation"):
            wrap = build_wrapper_factory(entry, reader.layout)
            probe = partial(probes.evaluate_observation, output_map)
            observation = reader.find_function(entry, "observed", wrap, probe)
        integrator = ReducedTimeIntegrator(tuple(functions), header["last"], header["from_steady"])
        projection = TransientProjection(**fields)
        return cls(projection, integrator, probes, reader.arrays.get("extent")), observation
