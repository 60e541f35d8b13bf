"""The public derivative-based tools: `check_derivatives`, `laplace` and `parameter_subspace`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from retrodict.api.invert import invert
from retrodict.errors import InputError, NotConverged, require_choice
from retrodict.evaluation.audit import build_no_valid_point_error
from retrodict.evaluation.derivative_checks import DerivativeCheck, run_derivative_tests
from retrodict.evaluation.executors.cluster import Workers
from retrodict.evaluation.point_linearisation import PointLinearisation
from retrodict.inference.centred_search import find_best_centred_mode
from retrodict.inference.context import InversionContext
from retrodict.inference.derivative_checks import (
    build_derivative_error,
    check_finite_derivatives,
    require_derivatives,
    validate_derivatives,
)
from retrodict.inference.discretisation.stages import fit_with_step_check
from retrodict.inference.hyperparameter_fit import find_hyperparameter_fit
from retrodict.inference.settings import Settings, open_context
from retrodict.models.data_set import format_variable_name
from retrodict.numerics.arrays import Floats, validate_integer, validate_positive_number
from retrodict.optimisation.gaussian import Gaussian
from retrodict.optimisation.lowrank_modes import sample_valid_points
from retrodict.optimisation.newton_cg import minimise_newton_cg
from retrodict.optimisation.noise_estimation import (
    compute_noise_medians,
    estimate_noise,
    with_known_noise,
)
from retrodict.optimisation.subspace import (
    SUBSPACE_KINDS,
    Subspace,
    compute_directions,
    compute_finite_gradients,
    compute_kl_bounds,
    iter_whitened_draws,
)
from retrodict.probability.lowrank import LowRankGaussian, compute_max_rank
from retrodict.probability.problem import Problem, require_problem
from retrodict.results.result import Result

REFERENCES = ("posterior", "laplace", "prior")
DEFAULT_DRAW_COUNTS = {"likelihood-informed": 32, "active": 1000, "karhunen-loeve": 2000}
VALIDATION_COUNT = 200
MAX_DRAW_ELEMENTS = 2**26
MAP_TOLERANCE = 1e-9  # of the log-density
LAPLACE_FLOOR = 1e-3


def _linearise_at_start(context: InversionContext, default_points: Floats) -> PointLinearisation:
    """Return the linearisation at the user's start point, if there is one.

    Otherwise use the first of `default_points` at which the model succeeds, or else a prior draw.
    """
    for z in context.start_points if len(context.start_points) else default_points:
        if linearisation := PointLinearisation.from_point(context.full, z):
            return linearisation
    for z in sample_valid_points(
        context.full, 0 if len(context.start_points) else 1, context.streams.modes
    ):
        if linearisation := PointLinearisation.from_point(context.full, z):
            return linearisation
    raise build_no_valid_point_error(context.full, context.counter.solves)


def check_derivatives(
    problem: Problem, *, at: Mapping[str, Any] | None = None, seed: int = 0
) -> DerivativeCheck:
    """Return dot-product and Taylor tests of the derivatives, `at` a point or at a prior draw."""
    require_problem(problem)
    with open_context(problem, Settings(seed=seed, start=at, progress=False)) as context:
        require_derivatives(context, "rd.check_derivatives")
        return run_derivative_tests(
            _linearise_at_start(context, context.start_points), context.streams.modes
        )


def _find_map_point(context: InversionContext) -> tuple[PointLinearisation, bool]:
    """Return the linearisation at the MAP point, and whether the descent to it converged."""
    posterior, has_unknowns = context.full, bool(context.problem.likelihood.unknowns)
    if mode := find_best_centred_mode(context):
        if has_unknowns:
            posterior = with_known_noise(posterior, compute_noise_medians(posterior, mode.z))
        if linearisation := PointLinearisation.from_point(posterior, mode.z):
            return linearisation, True
    if fit := find_hyperparameter_fit(context):
        posterior = posterior.with_likelihood(fit.frozen.likelihood)
        if linearisation := PointLinearisation.from_point(posterior, fit.z):
            return linearisation, True
    start = _linearise_at_start(context, np.zeros((1, context.prior.dim)))
    if not len(context.start_points) and not 1e-12 < np.linalg.norm(start.gradient) < 1e15:
        # The centre is a stationary point or a singularity.
        start = _linearise_at_start(context, context.start_points)
    if has_unknowns:
        posterior = with_known_noise(context.full, estimate_noise(context.full, start.z))
    descent = minimise_newton_cg(posterior, start.z, MAP_TOLERANCE)
    assert descent is not None
    return descent


def _fit_laplace(
    context: InversionContext, rank: int | None, floor: float
) -> tuple[LowRankGaussian, bool]:
    """Return the whitened Laplace approximation, and whether the descent to its mean converged."""
    if reason := check_finite_derivatives(context):
        raise build_derivative_error(reason)
    linearisation, is_converged = _find_map_point(context)
    hessian = linearisation.compute_eigenpairs(
        context.streams.modes,
        floor if rank is None else 1e-12,
        rank or compute_max_rank(len(linearisation.z)),
    )
    gaussian = LowRankGaussian.from_hessian(linearisation.z, hessian)
    validate_derivatives(context, linearisation.z, gaussian.sample(1, context.streams.modes)[0])
    return gaussian, is_converged


def laplace(
    problem: Problem,
    *,
    rank: int | None = None,
    floor: float = LAPLACE_FLOOR,
    start: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Gaussian:
    """Return the MAP point, and the low-rank Gauss–Newton approximation of the posterior there.

    For a linear model with Gaussian priors, it is the posterior. Otherwise nothing checks it, or
    that the descent from `start` (by default the prior's centre) ends at the best of several fits.

    rank, floor: it keeps `rank` eigenpairs, or by default those above `floor`.
    """
    require_problem(problem)
    max_rank = compute_max_rank(problem.joint.dim)
    rank = None if rank is None else validate_integer(rank, "rank", maximum=max_rank)
    floor = validate_positive_number(floor, "floor")
    with open_context(problem, Settings(seed=seed, start=start, progress=False)) as context:
        require_derivatives(context, "rd.laplace")
        try:
            fit = partial(_fit_laplace, rank=rank, floor=floor)
            whitened_gaussian, is_converged = fit_with_step_check(
                context, fit, lambda result: result[0].mean
            )
        except NotConverged as error:
            error.result = Gaussian(context.prior, error.result[0], context.counter.solves)
            raise
        gaussian = Gaussian(context.prior, whitened_gaussian, context.counter.solves)
    if not is_converged:
        raise NotConverged(
            "The search for the most probable (MAP) point did not converge. Pass start=.", gaussian
        )
    if rank is None and len(whitened_gaussian.scales) == max_rank < min(
        problem.joint.dim, problem.schema.data.size
    ):
        raise NotConverged(
            f"The data inform more than the {max_rank:,} directions that can be kept, so the "
            f"variance is too large. Pass rank={max_rank} to accept that.",
            gaussian,
        )
    return gaussian


def _require_same_problem(result: Result, problem: Problem) -> None:
    """Raise `InputError` unless `result` has the data, noise and priors of `problem`."""
    if not isinstance(result, Result):
        raise InputError(f"result must be an rd.Result, not {result!r:.80}.")
    observed, constant = result.groups["observed_data"], result.groups["constant_data"]
    data_sets, sd = problem.data_sets, problem.likelihood.scales
    priors = {**problem.prior, **problem.likelihood.unknowns}
    matches = {
        "data": all(
            s.name in observed and np.array_equal(observed[s.name], s.values, equal_nan=True)
            for s in data_sets
        ),
        "noise": bool(problem.likelihood.unknowns)
        or len(sd) > sum(s.values.size for s in data_sets)  # it takes parameters
        or all(
            np.array_equal(
                constant.get(format_variable_name(s.name, "noise_sd"), ()), s.select_outputs(sd)
            )
            for s in data_sets
        ),
        "priors": result.summary["priors"] == {name: repr(prior) for name, prior in priors.items()},
    }
    for name in [name for name, is_equal in matches.items() if not is_equal][:1]:
        raise InputError(f"result belongs to a problem with other {name}.")


def parameter_subspace(
    problem: Problem,
    *,
    kind: str = "likelihood-informed",
    reference: str = "posterior",
    tolerance: float = 0.1,
    rank: int | None = None,
    result: Result | None = None,
    draws: int | None = None,
    seed: int = 0,
    workers: Workers = 1,
) -> Subspace:
    """Return the dominant directions in parameter space, and the error of keeping only those.

    kind: "likelihood-informed", "active" or "karhunen-loeve".
    reference: the distribution to average over: "posterior", "laplace" or "prior".
    tolerance, rank: it has this `rank`, by default the smallest with a KL bound in `tolerance`.
    result: draws from this problem's posterior, on which the bound is estimated. If the reference
        is the posterior, `invert` makes them by default. Without trusted draws, the bound is
        only an indicator.
    draws: how many points the average takes.

    Raises `NotConverged`, which holds the largest subspace, if none meets the tolerance.
    """
    require_problem(problem)
    require_choice("kind", kind, SUBSPACE_KINDS)
    require_choice("reference", reference, REFERENCES)
    tolerance, dim = validate_positive_number(tolerance, "tolerance"), problem.joint.dim
    rank = (
        None
        if rank is None
        else validate_integer(rank, "rank", maximum=min(dim, compute_max_rank(dim)))
    )
    max_draws = max(MAX_DRAW_ELEMENTS // dim, 32)
    draw_count = (
        min(DEFAULT_DRAW_COUNTS[kind], max_draws)
        if draws is None
        else validate_integer(draws, "draws", maximum=max_draws)
    )
    with open_context(problem, Settings(seed=seed, workers=workers, progress=False)) as context:
        require_derivatives(context, "rd.parameter_subspace")
        if result is None and reference == "posterior":
            result = invert(problem, seed=seed, workers=workers)
        if result is not None:
            _require_same_problem(result, problem)
        validation_count = min(VALIDATION_COUNT, max_draws)
        source: LowRankGaussian | Floats = LowRankGaussian.from_prior(dim)
        if reference == "laplace":
            source = _fit_laplace(context, None, LAPLACE_FLOOR)[0]
        if result is None:
            assert isinstance(source, LowRankGaussian)
            validation_draws = source.sample(validation_count, context.streams.modes)
        else:  # some chains build the basis, and the others test it
            z = np.concatenate(
                list(
                    iter_whitened_draws(
                        result, context.prior, max(draw_count, validation_count) // 2
                    )
                ),
                axis=1,
            )
            training_draws, validation_draws = (
                half.reshape(-1, dim) for half in np.array_split(z, 2)
            )
            source = training_draws if reference == "posterior" else source
            validation_draws = validation_draws[:: -(-len(validation_draws) // validation_count)]
        values, vectors = compute_directions(
            context.full, kind, source, draw_count, rank or 0, context.streams.modes
        )
        gradients = compute_finite_gradients(context.full, validation_draws)
        if not len(gradients):
            raise build_no_valid_point_error(context.full, context.counter.solves)
    if not len(values):
        raise InputError(
            "The model's derivatives are zero at the points tried, so there is no subspace."
        )
    subspace = Subspace(
        len(values),
        values,
        compute_kl_bounds(vectors, gradients),
        result is not None and result.trusted,
        vectors,
        problem.joint,
    )
    if rank is not None:
        return subspace.with_rank(min(rank, len(values)))
    if (subspace := subspace.within(tolerance)).bound > tolerance:
        raise NotConverged(
            f"With all {subspace.rank} directions the KL bound is {subspace.bound:.3g}, above the "
            f"tolerance of {tolerance:g}. Raise draws= or tolerance=, or give rank=.",
            subspace,
        )
    return subspace
