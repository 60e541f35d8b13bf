"""Joint reduction of experiments to one basis, from the states and adjoints of all of them.

`reduce_state` and `reduce_equations` replace the functions of those names in `joint/build.py`.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Flags, Floats
from retrodict.probability.problem import Problem
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.reduction.experiments.operator import SharedOperator, normalise_changes
from retrodict.reduction.joint.build import (
    MAX_COEFFICIENTS,
    HyperReductionOptions,
    build_data_jacobian,
)
from retrodict.reduction.joint.coefficients import compute_sensitivity, fit_coefficients
from retrodict.reduction.joint.model import JointModel
from retrodict.reduction.joint.parameters import Coordinates
from retrodict.reduction.joint.training import SizeTarget, TrainingSet
from retrodict.reduction.parameter_maps import SubspaceMap

POD_TOLERANCE = 1e-10
SKETCH_OVERSAMPLING = 2  # the columns of a sketch of the snapshots, for each mode that may be kept


class SharedBasis(NamedTuple):
    """The states `means` + `modes` a, with the basis's spectrum and held-out error."""

    means: Floats  # (unknowns, experiments)
    modes: Floats  # (unknowns, modes)
    spectrum: Floats
    error: float


def reduce_state(
    problem: Problem, coordinates: Coordinates, training: TrainingSet, target: SizeTarget
) -> tuple[SharedOperator, SharedBasis]:
    """Return the operator at the snapshots' mean, and the smallest basis that meets `target`."""
    model, prior = cast(ResidualModel, problem.forward_model), problem.joint
    v = coordinates(prior.transform_latent(training.compute_mean(training.z)))
    operator = SharedOperator(model, prior.layout, coordinates.decoder, v)
    member, max_modes = operator.pooled_model, target.requested_size or target.max_size
    means = operator.equations.split_state(training.compute_mean_value())
    shape = len(training.z), *means.shape
    root_weights = np.sqrt(training.weights)[:, None, None]
    deviations = (training.values.T.reshape(shape) - means) * root_weights
    adjoints = (training.adjoints.T.reshape(-1, member.size) @ member.free_projector).reshape(shape)
    snapshots = np.concatenate(
        [
            normalise_changes(member, deviations, means),
            normalise_changes(member, adjoints * root_weights, 0 * means),
        ]
    )
    del deviations, adjoints

    def build_modes(fit_mask: Flags) -> tuple[Floats, Floats]:
        """Return the modes of the snapshots in `fit_mask`, and their relative singular values."""
        rows = snapshots[np.tile(fit_mask, 2)].reshape(-1, member.size)
        if len(rows) > (count := SKETCH_OVERSAMPLING * target.max_size):
            rows = np.random.default_rng(0).standard_normal((count, len(rows))) @ rows
        basis = operator.compute_basis(rows.T, max_modes, POD_TOLERANCE)
        spectrum = np.concatenate([values / values[:1] for values in basis.spectra.values()])
        return np.asarray(basis.modes), np.sort(spectrum)[::-1]

    modes = build_modes(~training.validation_mask)[0]
    compute_error = _build_error_function(problem, operator, training, means.T, modes)
    count, error = target.choose_size(modes.shape[1], compute_error)
    if not np.isfinite(error):
        raise InsufficientSnapshots("The equations are singular on the basis of the snapshots.")
    modes, spectrum = build_modes(training.validation_mask | True)
    return operator, SharedBasis(means.T, modes[:, :count].copy(), spectrum, error)


def _build_error_function(
    problem: Problem, operator: SharedOperator, training: TrainingSet, means: Floats, modes: Floats
) -> Callable[[int], float]:
    """Return the held-out log-likelihood error as a function of the number of `modes`."""
    equations, indices = operator.equations, np.flatnonzero(training.validation_mask)
    observe = build_data_jacobian(problem, equations, means.T.ravel(), operator.centre.x)
    systems = []
    for i, x in zip(indices, problem.joint.transform_latent(training.z[indices]), strict=True):
        matrix = operator.assemble_matrix(x)
        deviations = equations.split_state(training.values[:, i]) - means.T
        duals = equations.split_state(training.adjoints[:, i]) @ matrix
        tests = modes.T @ matrix
        systems.append((tests @ modes, tests @ deviations.T, deviations, duals))

    def compute_error(count: int) -> float:
        """Return the error with `count` modes, or infinity if the equations are singular."""
        first_order, state_errors = [], []
        for jacobian, loads, deviations, duals in systems:
            try:
                a = np.linalg.solve(jacobian[:count, :count], loads[:count])
            except np.linalg.LinAlgError:
                return np.inf
            state_errors.append((deviations - a.T @ modes[:, :count].T).ravel())
            first_order.append(duals.ravel() @ state_errors[-1])
        second_order = compute_half_square(observe(np.array(state_errors)))
        return training.compute_validation_rms(np.array(first_order) - second_order)

    return compute_error


def reduce_equations(
    problem: Problem,
    coordinates: Coordinates,
    training: TrainingSet,
    state_reduction: tuple[SharedOperator, SharedBasis],
    options: HyperReductionOptions,
    draw_points: Callable[[int], Floats],
    rng: np.random.Generator,
) -> JointModel:
    """Return the joint model with one reduced operator, by interpolation of its coefficients."""
    (operator, basis), prior = state_reduction, problem.joint
    equations, target = operator.equations, options.points._replace(max_size=2 * MAX_COEFFICIENTS)

    def compute_sensitivities(i: np.intp) -> Floats:
        """Return the derivative in each coefficient of snapshot `i`'s adjoint-weighted residual."""
        states, adjoints = map(
            equations.split_state, (training.values[:, i], training.adjoints[:, i])
        )
        return np.concatenate(
            [
                compute_sensitivity(t.term, states[t.experiments].T, adjoints[t.experiments].T)
                for t in equations.terms
            ]
        )

    extra_z = draw_points(2 * (target.requested_size or target.max_size))
    x, extra_v = prior.transform_latent(training.z), coordinates(prior.transform_latent(extra_z))
    interpolant = fit_coefficients(
        operator.centre, compute_sensitivities, training, x, extra_v, target
    )
    if interpolant is None:
        raise InsufficientSnapshots("The equations do not vary, so there is nothing to reduce.")
    return JointModel(
        SubspaceMap(prior.layout.without_auxiliary(prior.priors), coordinates),
        *operator.build_parts(basis.means, basis.modes, interpolant),
        spectra={"state": basis.spectrum},
        errors={"modes": basis.error, "points": interpolant.error},
        full=problem.forward_model,
    )
