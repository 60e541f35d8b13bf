"""Construction of a transient reduced model: Galerkin projection, and a mask for each term."""

from collections import defaultdict
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InsufficientSnapshots
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.threads import use_single_thread
from retrodict.reduction import masks
from retrodict.reduction.arrays import MaskedTerm
from retrodict.reduction.options import ReductionOptions
from retrodict.reduction.output_maps import TimeSeriesOutputs
from retrodict.reduction.parameter_maps import IdentityMap
from retrodict.reduction.pod import Basis, compute_dual_basis, compute_pod
from retrodict.reduction.state_maps import LinearStateMap
from retrodict.reduction.terms import (
    MAX_EXACT_POINTS,
    apply_derivatives,
    build_test_tensor,
    choose_mask,
    sample_state_inputs,
)
from retrodict.reduction.unsteady.arrays import LinearTerm, TermFunction, TransientProjection
from retrodict.reduction.unsteady.model import ReducedTrajectory
from retrodict.reduction.unsteady.online import ReducedTimeIntegrator
from retrodict.reduction.unsteady.solver import GROUP_TABLES, Probes, TransientSolver
from retrodict.reduction.unsteady.trajectories import Trajectories

DEFAULT_TOLERANCE = 1e-6  # of a basis without a requested size
LOAD_OPTIONS = ReductionOptions(tolerance=1e-7)  # for terms whose snapshots need no solve
TERM_TOLERANCE_RATIO = 1.3  # a term's tolerance over the state's


def build_transient_model(
    trajectories: Trajectories, options: ReductionOptions, pad_arrays: bool = False
) -> ReducedTrajectory:
    """Return the reduced model of `trajectories`, with the sizes in `options`.

    With `pad_arrays` it is slower, but shares its compiled code as it grows.
    """
    if not len(trajectories):
        raise InsufficientSnapshots("The full model failed at every snapshot.")
    with use_single_thread():
        return _Projector(trajectories, options).build_model(pad_arrays)


def _compute_basis(trajectories: Trajectories, options: ReductionOptions) -> Basis:
    """Return the POD basis of the states in `trajectories`, with separate modes for each field."""
    model = trajectories.model
    field_columns = {name: stream.columns[0] for name, stream in trajectories.states.items()}
    columns = np.zeros((model.size, max(block.shape[1] for block in field_columns.values())))
    for name, rows in model.blocks.items():
        columns[rows, : field_columns[name].shape[1]] = field_columns[name]
    tolerance = options.tolerance or (0.0 if options.modes else DEFAULT_TOLERANCE)
    basis = compute_pod(
        columns, options.modes, tolerance=tolerance, product=model.mass, fields=model.blocks
    )
    if not basis.modes.size:
        raise InsufficientSnapshots(
            "The state is zero at every snapshot: there is nothing to reduce."
        )
    return basis


class _Projector:
    """Accumulates the projected matrices and terms of a transient model."""

    def __init__(self, trajectories: Trajectories, options: ReductionOptions) -> None:
        self.trajectories = trajectories
        self.full = trajectories.model
        self.layout = trajectories.prior.layout
        self.basis = _compute_basis(trajectories, options)
        self.modes = modes = self.basis.modes
        self.dual_basis, self.weights = compute_dual_basis(
            self.basis, self.full.blocks, self.full.mass, trajectories.max_magnitudes[:, None]
        )
        requested_size = options.term_modes or options.points
        tolerance = (
            min(TERM_TOLERANCE_RATIO * (options.tolerance or DEFAULT_TOLERANCE), 0.1)
            if options.tolerance or not requested_size
            else None
        )
        self.term_options = ReductionOptions(
            None, options.term_modes, options.points, options.mask, tolerance
        )
        form = self.full.form
        self.matrices = np.array(
            [modes.T @ (m @ modes) for m in (form.linear, *self.full.capacities)]
        )
        self.source = np.tile(form.source @ modes, (len(self.full.time.nodes), 1))
        initial = trajectories.initial_state if self.full.from_steady else form.initial
        self.initial_values = {  # by the group of terms that adds to each
            "initial_terms": initial @ self.dual_basis,
            "initial_rate_terms": self.full.initial_rate @ self.dual_basis,
        }
        self.groups: dict[str, list[tuple[Any, TermFunction]]] = defaultdict(list)
        self.spectra, self.notes = dict(self.basis.spectra), [self.basis.note]

    def _sample_inputs(self, term: Term, points: Ints) -> tuple[Floats, Floats]:
        """Return the inputs at `points` for zero state and parameters, and the field matrices."""
        zero = np.zeros(self.layout.size)
        offset = term.gather_inputs(self.layout, np.zeros(self.full.size), zero)[:, points]
        fields = np.zeros((len(term.fields), len(points), len(zero)))
        for matrix, (name, g) in zip(fields, term.transposed_fields.items(), strict=True):
            if name not in self.layout.fixed:  # or else it is part of the offset
                selection = sp.eye_array(term.point_count, format="csc")[:, points].toarray()
                matrix[:, self.layout.slices[name]] = (g @ selection).T
        return offset, fields

    def _build_masked_term(self, term: Term, points: Ints, test: Floats) -> MaskedTerm:
        """Return `term` sampled at `points`, with the test tensor `test`."""
        offset, fields = self._sample_inputs(term, points)
        state = sample_state_inputs(term, points, self.modes)
        return MaskedTerm(offset, state, fields, test, term.lower, term.upper)

    def _project_derivatives(
        self, term: Term, derivatives: Floats, inputs: Floats, points: Any = None, test: Any = None
    ) -> Floats:
        """Return the matrices of `term` on a and its time derivatives, for fixed `derivatives`.

        With a mask (`points` and `test`), the part that the mask already integrates is subtracted.
        """
        ends, matrices = np.searchsorted(term.derivative_orders, range(len(self.matrices) + 1)), []
        for input_rows in starmap(slice, pairwise(ends)):
            if not derivatives[:, input_rows].any():
                matrices.append(np.zeros((self.modes.shape[1],) * 2))
                continue
            f = apply_derivatives(derivatives[:, input_rows], inputs[input_rows])
            masked_part = 0 if test is None else np.tensordot(test, f[:, points])
            matrices.append(self.modes.T @ term.integrate(f) - masked_part)
        return np.array(matrices)

    def _add_linear_term(self, k: int, term: Term, function: TermFunction) -> None:
        """Add term `k`, which is linear in the state, by interpolation of its derivatives."""
        columns, inputs = (
            self.trajectories.derivatives[k].columns,
            term.interpolate_state(self.modes),
        )
        tolerance = (
            (self.term_options.tolerance or DEFAULT_TOLERANCE)
            if self.trajectories.is_in_subspace
            else 1e-12
        )
        basis = compute_pod(columns.reshape(-1, columns.shape[-1]), tolerance=tolerance).modes
        if not basis.size:
            return
        points = np.unique(masks.select_eim_rows(basis) % term.point_count)
        if self.trajectories.is_in_subspace:
            # The basis does not span all the derivatives, so oversampling stabilises the fit.
            weights = (basis**2).sum(axis=1).reshape(-1, term.point_count).sum(axis=0)
            extra = np.random.default_rng(0).choice(
                term.point_count, len(points), p=weights / weights.sum()
            )
            points = np.union1d(points, extra)
        derivative_modes = basis.T.reshape(-1, len(term.test), len(term.state), term.point_count)
        matrices = np.array(
            [
                self._project_derivatives(term, derivatives, inputs)
                for derivatives in derivative_modes
            ]
        )
        fit = np.linalg.pinv(derivative_modes[..., points].reshape(len(derivative_modes), -1).T)
        self.groups["linear_terms"].append(
            (LinearTerm(*self._sample_inputs(term, points), fit, matrices), function)
        )

    def _add_load(self, k: int, term: Term, function: TermFunction) -> None:
        """Add term `k` at the zero state, as a load or as a contribution to an initial value.

        If it does not depend on the parameters, it is integrated once, here.
        """
        initial_index = k - len(self.full.form.terms)
        is_initial, is_rate = initial_index >= 0, initial_index >= len(self.full.initial_terms)
        group = ("initial_rate_terms" if is_rate else "initial_terms") if is_initial else "loads"
        modes = self.dual_basis if is_initial else self.modes
        if term.fields or function.physics.shared:
            if (values := self.trajectories.loads[k]).any():
                points, test, _, _ = choose_mask(term, np.hstack([*values]), modes, LOAD_OPTIONS)
            elif not term.state or (term.time_argument and term.point_count <= MAX_EXACT_POINTS):
                # A short pulse may lie between the snapshots.
                points, test = np.arange(term.point_count), build_test_tensor(term, modes)
            else:
                return
            self.groups[group].append((self._build_masked_term(term, points, test), function))
            return
        times = self.full.time.evaluation_times if term.time_argument else [0.0]
        tests = build_test_tensor(term, modes)
        integrals = [
            np.tensordot(
                tests, self.trajectories.evaluate_at_zero(k, "values", self.trajectories.x[0], t)
            )
            for t in times
        ]
        if is_initial:
            self.initial_values[group] += integrals[0]
        else:
            self.source += integrals

    def _add_term(self, k: int, term: Term, function: TermFunction) -> None:
        """Add term `k` with a mask, and any exact linear part to the matrices."""
        points, test, spectrum, note = choose_mask(
            term, np.hstack([*self.trajectories.values[k].columns]), self.modes, self.term_options
        )
        self.spectra[f"term {k}: {term.name}"] = spectrum
        self.notes.append(note and f"For the term {term.name!r}, {note}")
        if k in self.trajectories.centre_derivatives:
            self.matrices += self._project_derivatives(
                term,
                self.trajectories.centre_derivatives[k],
                term.interpolate_state(self.modes),
                points,
                test,
            )
        self.groups["terms"].append((self._build_masked_term(term, points, test), function))

    def _build_output_map(self) -> TimeSeriesOutputs:
        """Return the map from the coefficients at every node to the predicted data."""
        full, sampling = self.full, self.full.sampling
        slots = np.minimum(sampling.indptr[:-1, None] + np.arange(3), sampling.indptr[1:, None] - 1)
        used_mask = np.arange(3) < np.diff(sampling.indptr)[:, None]
        return TimeSeriesOutputs(
            full.form.outputs @ self.modes,
            sampling.indices[slots],
            sampling.data[slots] * used_mask,
            full.sampled_shape,
            observation=self.trajectories.evolution.observation,
        )

    def build_model(self, pad_arrays: bool) -> ReducedTrajectory:
        """Project all terms, and return the reduced model."""
        trajectories, full, time = self.trajectories, self.full, self.full.time
        for k, term in enumerate(full.all_terms):
            function = TermFunction(
                trajectories.evolution.all_physics[k],
                term.rate_count,
                bool(term.time_argument),
                term.derivative_orders.count(2),
            )
            if k in trajectories.derivatives:
                self._add_linear_term(k, term, function)
            (self._add_term if k in trajectories.values else self._add_load)(k, term, function)
        leading_weights, coefficient_index = np.unique(
            time.step_weights[1:, 0], return_inverse=True
        )
        projection = TransientProjection(
            self.source,
            self.matrices[0],
            self.matrices[1],
            self.initial_values["initial_terms"],
            self.weights,
            np.concatenate([np.arange(n) >= n - (n + 6) // 10 for n in self.basis.counts.values()]),
            leading_weights,
            np.r_[0, coefficient_index],
            time.step_weights,
            time.evaluation_times,
            *(tuple(term for term, _ in self.groups[group]) for group in GROUP_TABLES),
        )
        if time.scheme.order == 2:
            projection = projection._replace(
                inertia=self.matrices[2], initial_rate=self.initial_values["initial_rate_terms"]
            )
        integrator = ReducedTimeIntegrator(
            tuple(tuple(function for _, function in self.groups[group]) for group in GROUP_TABLES),
            trajectories.evolution.last_node,
            full.from_steady,
        )
        probes = Probes(trajectories.x[:4], trajectories.typical_state @ self.dual_basis)
        extent = np.array([trajectories.x.min(axis=0), trajectories.x.max(axis=0)])
        return ReducedTrajectory(
            IdentityMap(self.layout.without_auxiliary(self.full.argument_names)),
            TransientSolver(projection, integrator, probes, extent),
            self._build_output_map(),
            LinearStateMap(self.modes),
            spectra=self.spectra,
            notes=tuple(filter(None, self.notes)),
            full=full,
            pad_arrays=pad_arrays,
        )
