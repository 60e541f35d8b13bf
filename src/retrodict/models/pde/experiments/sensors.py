"""Savings from sensors that experiments share, or that coincide with their sources.

With one adjoint state for each independent sensor, a product with the Jacobian of all readings
needs no solve. If the sensors are combinations of the loads of a symmetric operator, the adjoint
states are the same combinations of the states (reciprocity).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from retrodict.models.layout import Layout
from retrodict.models.pde.experiments.forcing import AffineForcing
from retrodict.models.pde.experiments.terms import StackedTerm
from retrodict.models.pde.physics import Physics
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Factorisation, Operator

MAX_SETUP_COST = 6  # of a `SensorJacobian`, in products that solve
MAX_TEST_ELEMENTS = 2**24  # of the sensors' adjoint states at a term's points
MAX_SENSOR_ELEMENTS = 2**20
RANK_TOLERANCE = 1e-13
SPAN_TOLERANCE = 1e-11  # on a sensor's relative distance from the span of the loads


@dataclass(frozen=True)
class OutputFactors:
    """Output i is `combinations[i]` of some functionals, on the state of `experiments[i]`."""

    combinations: Floats  # (outputs, functionals)
    experiments: Ints
    experiment_count: int

    @cached_property
    def _selection(self) -> Floats:
        return np.eye(self.experiment_count)[self.experiments]

    def compute_outputs(self, values: Floats) -> Floats:
        """Return the outputs for the functionals' `values`, shape (experiments, functionals)."""
        return np.einsum("ir,ir->i", self.combinations, values[self.experiments])

    def gather_weights(self, weights: Floats) -> Floats:
        """Return the weights (functionals, experiments) equal to `weights` on the outputs."""
        return self.combinations.T @ (weights[:, None] * self._selection)


class SensorBasis(NamedTuple):
    """The outputs as `factors` of the independent `sensors`."""

    sensors: Operator  # (unknowns, rank)
    factors: OutputFactors
    layout: Layout
    shared_entries: Ints  # of x, which some function takes in full


class SensorJacobian:
    """Products with dy/dx, for the `forcing` and the factorisation `factor` of ∂R/∂u."""

    def __init__(self, basis: SensorBasis, factor: Factorisation, forcing: AffineForcing) -> None:
        self._basis, layout = basis, basis.layout
        adjoints = -factor.transposed(basis.sensors.toarray())
        # For each field of each term: the adjoints and ∂f/∂field at the term's points.
        self._fields = [
            (stacked, name, stacked.term.evaluate_test_functions(adjoints), derivatives)
            for stacked, name, derivatives in forcing.iter_field_derivatives()
        ]
        self._shared_columns = np.empty((len(basis.shared_entries), len(basis.factors.experiments)))
        for column, entry in zip(self._shared_columns, basis.shared_entries, strict=True):
            loads = forcing.apply_jacobian(np.eye(1, layout.size, entry)[0])
            column[:] = basis.factors.compute_outputs(loads.reshape(-1, len(adjoints)) @ adjoints)

    def apply_jacobian(self, v: Floats) -> Floats:
        """Return (dy/dx) `v`, shape (outputs,)."""
        sensors, factors, layout, shared_entries = self._basis
        values, field_part = np.zeros((factors.experiment_count, sensors.shape[1])), v.copy()
        field_part[shared_entries] = 0
        for stacked, name, tests, derivatives in self._fields:
            changes = stacked.term.fields[name] @ field_part[layout.slices[name]]
            for test, derivative in zip(tests, derivatives, strict=True):
                values[stacked.experiments] += (derivative * changes[:, None]).T @ test
        return factors.compute_outputs(values) + v[shared_entries] @ self._shared_columns

    def apply_adjoint(self, weights: Floats) -> Floats:
        """Return (dy/dx)ᵀ `weights`, shape (dim,)."""
        _, factors, layout, shared_entries = self._basis
        gradient, sensor_weights = np.zeros(layout.size), factors.gather_weights(weights)
        for stacked, name, tests, derivatives in self._fields:
            test_values = tests @ sensor_weights[:, stacked.experiments]
            products = np.einsum("ope,ope->p", test_values, derivatives)
            gradient[layout.slices[name]] += stacked.term.transposed_fields[name] @ products
        gradient[shared_entries] = self._shared_columns @ weights
        return gradient


def _fold_outputs(outputs: Operator, size: int) -> tuple[Ints, Ints, Floats] | None:
    """Return each output's experiment, the unknowns that any reads, and its dense row on those.

    An experiment has `size` unknowns. Return None if an output reads several experiments, or if the
    rows exceed `MAX_SENSOR_ELEMENTS`.
    """
    entries, output_count = sp.coo_array(outputs), outputs.shape[0]
    experiments = np.zeros(output_count, int)
    experiments[entries.row] = entries.col // size
    support, columns = np.unique(entries.col % size, return_inverse=True)
    is_mixed = (experiments[entries.row] != entries.col // size).any()
    if is_mixed or not 0 < output_count * len(support) <= MAX_SENSOR_ELEMENTS:
        return None
    rows = sp.coo_array((entries.data, (entries.row, columns)), (output_count, len(support)))
    return experiments, support, rows.toarray()


def express_in_loads(outputs: Operator, loads: Floats, fixed: Ints) -> OutputFactors | None:
    """Return the stacked `outputs` in terms of `loads` (experiments, unknowns), if they span them.

    The unknowns `fixed` must be zero in every experiment.
    """
    if loads[:, fixed].any() or (readings := _fold_outputs(outputs, loads.shape[1])) is None:
        return None
    experiments, support, dense = readings
    dense[:, np.isin(support, fixed)] = 0
    loaded = np.union1d(support, np.flatnonzero(loads.any(axis=0)))
    if len(dense) * len(loaded) > MAX_SENSOR_ELEMENTS:
        return None
    rows = np.zeros((len(dense), len(loaded)))
    rows[:, np.searchsorted(loaded, support)] = dense
    norms = np.linalg.norm(loads, axis=1)
    scales = 1 / np.where(norms, norms, np.inf)
    unit_loads = loads[:, loaded] * scales[:, None]
    # The cut-off limits the cancellation among the states.
    combinations = np.linalg.lstsq(unit_loads.T, rows.T, rcond=1e-4)[0].T
    distances = np.linalg.norm(combinations @ unit_loads - rows, axis=1)
    if (distances > SPAN_TOLERANCE * np.linalg.norm(rows, axis=1)).any():
        return None
    return OutputFactors(combinations * scales, experiments, len(loads))


def build_sensor_basis(
    outputs: Operator, terms: Sequence[StackedTerm], physics: Sequence[Physics]
) -> SensorBasis | None:
    """Return the basis of the stacked `outputs`, or None if a `SensorJacobian` costs too much.

    `physics` holds the function of each of the equations' `terms`.
    """
    layout, size = physics[0].layout, terms[0].term.unknown_count
    names, experiment_count = {k for f in physics for k in f.shared}, outputs.shape[1] // size
    shared_entries = np.r_[*(layout.slices[name] for name in sorted(names)), :0]
    if len(shared_entries) > MAX_SETUP_COST or (readings := _fold_outputs(outputs, size)) is None:
        return None
    experiments, support, dense = readings
    norms = np.linalg.norm(dense, axis=1, keepdims=True)
    _, values, axes = np.linalg.svd(dense / np.where(norms, norms, 1), full_matrices=False)
    axes = axes[values > RANK_TOLERANCE * values[0]]
    test_count = max(t.term.point_count * len(t.term.test) for t in terms)
    cost = len(shared_entries) + len(axes) / experiment_count
    if cost > MAX_SETUP_COST or test_count * len(axes) > MAX_TEST_ELEMENTS:
        return None
    sensors = sp.eye_array(size, format="csc")[:, support] @ sp.csr_array(axes.T)
    factors = OutputFactors(dense @ axes.T, experiments, experiment_count)
    return SensorBasis(sensors, factors, layout, shared_entries)
