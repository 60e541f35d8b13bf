"""Point sources, such as wells."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.fem.arguments import list_argument_names
from retrodict.fem.integrals import TIME_SUFFIXES
from retrodict.fem.quadrature import reshape_operators
from retrodict.fem.space import FunctionSpace
from retrodict.fem.unknowns import Unknown, split_complex_constants
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, validate_finite


@dataclass(frozen=True)
class PointSource:
    """A source at a point, or at each row of `points`. Extraction has a negative rate.

    rate: a value, one for each point, or a function of one point. That may take `t`,
        `position`, the unknowns' values there, and parameters. For a vector it is a force.
    constants: {argument: one known value for each point}.
    each: the parameters that have one value for each point.
    """

    points: Any
    rate: Any
    _: KW_ONLY
    unknown: str | None = None
    constants: Mapping[str, Any] | None = None
    each: str | Sequence[str] = ()

    def build_term(self, space: FunctionSpace, is_transient: bool) -> Term | Floats:
        """Return the `Term` of this source, or its load vector if `rate` is not a function."""
        probes = space.build_probe_matrices(self.points, "PointSource.points")
        unknown = space.unknowns[space.resolve_unknown(self.unknown, "PointSource")]
        tests, point_count = [probes[i].T for i in unknown.indices.flat], probes[0].shape[0]
        if not callable(self.rate):
            pairs = zip(tests, self._validate_rates(unknown, point_count), strict=True)
            return np.sum([(test * rate).sum(axis=1) for test, rate in pairs], axis=0)
        argument_names = list_argument_names(self.rate, "A rate")
        constants, complex_names = dict(self.constants or {}), list[str]()
        if space.complex_names:
            constants, complex_names = split_complex_constants(constants)
        if "position" in argument_names:
            constants["position"] = (
                validate_finite(self.points, "points").reshape(point_count, -1).T
            )
        state, rates, accelerations = (
            {
                name + suffix: reshape_operators(
                    [probes[i] for i in u.indices.flat], u.indices.shape
                )
                for name, u in space.unknowns.items()
                if name + suffix in argument_names and (is_transient or not suffix)
            }
            for suffix in TIME_SUFFIXES
        )
        per_point_names = [self.each] if isinstance(self.each, str) else self.each
        term = Term(
            self.rate,
            test=[-test for test in tests],
            state=state,
            rates=rates,
            accelerations=accelerations,
            fields=dict.fromkeys(per_point_names, sp.eye_array(point_count)),
            constants=constants,
        )
        return term.with_complex_values(space.complex_names + complex_names, unknown.is_complex)

    def _validate_rates(self, unknown: Unknown, point_count: int) -> Floats:
        """Return the constant `rate` for each component of `unknown`, (components, points)."""
        rate, shape = unknown.validate_numbers(self.rate, "rate"), (point_count, *unknown.shape)
        if rate.shape not in (unknown.shape, shape):
            raise InputError(
                f"A PointSource's rate has shape {rate.shape}, but the vector {unknown.name!r} "
                f"needs {unknown.shape} or {shape}."
                if unknown.shape
                else f"A PointSource has {rate.size} rates for {point_count} points."
            )
        return unknown.split_numbers(np.broadcast_to(rate, shape).T).reshape(-1, point_count)
