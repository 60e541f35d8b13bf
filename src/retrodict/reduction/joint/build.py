"""Construction of a jointly reduced model from a parameter subspace and snapshots."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.models.differentiable import Differentiable
from retrodict.models.pde.equations import Equations
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats
from retrodict.probability.problem import Problem
from retrodict.reduction.joint.centre import CentreLinearisation
from retrodict.reduction.joint.coefficients import build_interpolation, is_linear
from retrodict.reduction.joint.cores import Core, Selection
from retrodict.reduction.joint.cubature import build_cubature
from retrodict.reduction.joint.interpolant import fit_empirical_interpolant
from retrodict.reduction.joint.model import JointModel
from retrodict.reduction.joint.parameters import Coordinates
from retrodict.reduction.joint.selection import RestrictedFunction
from retrodict.reduction.joint.solver import CoreSolver
from retrodict.reduction.joint.states import StateReduction, compute_state_bases
from retrodict.reduction.joint.training import SizeTarget, TrainingSet
from retrodict.reduction.output_maps import ModalOutputs
from retrodict.reduction.parameter_maps import SubspaceMap
from retrodict.reduction.state_maps import NO_STATE, FrameStateMap
from retrodict.storage.column_blocks import iter_column_blocks, read_columns
from retrodict.storage.row_blocks import materialise_matrix, stack_columns

MAX_COEFFICIENTS = 200  # beyond this, their tensor is slower to read than a cubature rule
MAX_COEFFICIENT_ELEMENTS = 2**26  # larger snapshots of them would set the peak memory


class HyperReductionOptions(NamedTuple):
    """The number of points and the method of hyper-reduction."""

    points: SizeTarget
    method: str = "auto"
    is_local: bool = True  # the snapshots are near a mode, not spread over the prior


def reduce_state(
    problem: Problem, coordinates: Coordinates, training: TrainingSet, target: SizeTarget
) -> tuple[CentreLinearisation, StateReduction]:
    """Return the linearisation at the snapshots' mean, and the bases of the state.

    The bases' error shows whether the hyper-reduction is worth building.
    """
    model, prior = problem.forward_model, problem.joint
    assert isinstance(model, ResidualModel)
    v = coordinates(prior.transform_latent(training.compute_mean(training.z)))
    centre = CentreLinearisation(
        model, prior.layout, coordinates.decoder, training.compute_mean_value(), v
    )
    observe = build_data_jacobian(problem, centre.equations, centre.u, centre.x)
    return centre, compute_state_bases(centre, training, target, observe)


def build_data_jacobian(
    problem: Problem, equations: Equations, u: Floats, x: Floats
) -> Callable[[Floats], Floats]:
    """Return the map from rows of deviations from the state `u` at `x` to whitened data changes."""
    outputs, observation = equations.form.outputs, equations.observation

    def observe_deviations(states: Floats) -> Floats:
        """Return the linearised, whitened data for each row of state deviations in `states`."""
        rows = (outputs @ states.T).T
        if observation is not None:
            apply_jacobian, y = observation.products[1], outputs @ u
            rows = np.array([apply_jacobian(y, x, row, 0 * x) for row in rows])
        return problem.likelihood.whiten_errors(rows)

    return observe_deviations


def reduce_equations(
    problem: Problem,
    coordinates: Coordinates,
    training: TrainingSet,
    state_reduction: tuple[CentreLinearisation, StateReduction],
    options: HyperReductionOptions,
    draw_points: Callable[[int], Floats],
    rng: np.random.Generator,
) -> JointModel:
    """Return the joint model by Galerkin projection and hyper-reduction.

    `state_reduction` is the result of `reduce_state`. `draw_points(count)` returns more rows of z
    from the snapshots' distribution.
    """
    (centre, states), prior, target = state_reduction, problem.joint, options.points
    x = prior.transform_latent(training.z)
    is_linear_in_state = is_linear(centre, read_columns(training.values, slice(1))[:, 0])
    if options.method == "interpolation" and not is_linear_in_state:
        raise InputError(
            "hyper='interpolation' needs equations that are linear in the state, with sparse "
            "matrices. Use hyper='cubature'."
        )
    best: tuple[Core, list[int], float] | None = None
    fits_memory = len(x) * sum(values.size for values in centre.values) <= MAX_COEFFICIENT_ELEMENTS
    if options.method == "interpolation" or (
        options.method == "auto" and is_linear_in_state and fits_memory
    ):
        coefficient_target = target._replace(
            max_size=MAX_COEFFICIENTS * (1 if options.method == "auto" else 2)
        )
        extra_v = coordinates(
            prior.transform_latent(
                draw_points(2 * (coefficient_target.requested_size or coefficient_target.max_size))
            )
        )
        best = build_interpolation(centre, states, training, x, extra_v, coefficient_target)
    if best is None or (options.method == "auto" and best[2] > max(target.max_error, states.error)):
        latent = coordinates.decoder.compute_latent(x)
        fit_remainder = options.is_local and not is_linear_in_state
        candidate = build_cubature(centre, states, training, latent, target, fit_remainder, rng)
        best = candidate if best is None or candidate[2] < best[2] else best
    core, term_indices, error = best
    outputs, observation = centre.model.form.outputs, centre.equations.observation
    mode_outputs = np.hstack([outputs @ block for block in iter_column_blocks(states.bases.trial)])
    return JointModel(
        SubspaceMap(prior.layout.without_auxiliary(prior.priors), coordinates),
        CoreSolver(core, tuple(map(centre.get_physics, term_indices))),
        ModalOutputs(
            outputs @ centre.u,
            np.ascontiguousarray(mode_outputs.T),
            observation=observation and replace(observation, layout=centre.shared_layout),
        ),
        FrameStateMap(materialise_matrix(stack_columns([centre.u[:, None], states.bases.trial]))),
        spectra={"state": states.spectrum},
        errors={"modes": states.error, "points": error},
        full=problem.forward_model,
    )


def reduce_outputs(
    problem: Problem, coordinates: Coordinates, training: TrainingSet, target: SizeTarget
) -> JointModel:
    """Return the joint model that computes a few outputs and interpolates the others.

    It overwrites `training.values`.
    """
    mean, rows = training.compute_mean_value(), training.values.T
    sd = problem.likelihood.scales
    rows -= mean  # in place, because the array is too large to copy
    rows /= sd
    indices, functions, spectrum, error = fit_empirical_interpolant(rows, training, target)
    functions *= sd
    functions /= sd[indices, None]
    model = problem.forward_model
    assert isinstance(model, Differentiable)
    function = RestrictedFunction(model.fn, problem.joint.layout, indices, len(mean))
    return JointModel(
        SubspaceMap(problem.joint.layout.without_auxiliary(problem.joint.priors), coordinates),
        CoreSolver(Selection(coordinates.decoder, indices, mean[indices]), (function,)),
        ModalOutputs(mean, functions),
        NO_STATE,
        spectra={"data": spectrum},
        errors={"modes": error},
        full=problem.forward_model,
    )
