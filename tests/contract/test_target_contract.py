"""What every `Target` must do: consistent misfits and gradients, and draws in the prior's z."""

from dataclasses import replace

import numpy as np
import pytest
from problems import make_problem

import retrodict as rd
from retrodict.inference.low_rank_modes import find_complete_modes
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.surrogates.emulation.design import EmulatorDesign
from retrodict.reduction.emulator import EmulatedPosterior
from retrodict.reduction.restricted import RestrictedPosterior
from retrodict.reduction.surrogate_gradient import build_surrogate_gradient
from retrodict.sampling.warp import Warp, WarpedTarget

DIM = 3
MATRIX = np.random.default_rng(0).standard_normal((4, DIM))
MODEL = rd.BlackBox(lambda x: MATRIX @ x**2, adjoint=lambda w, x: 2 * x * (w @ MATRIX))
PROBLEM = make_problem(MODEL, {"x": rd.LogNormal(np.ones(DIM), 0.2)}, MATRIX.sum(axis=1), 0.5)


def build_restriction(context, rng, offset_count=0):
    return RestrictedPosterior.from_basis(context.full, np.eye(2, DIM), offset_count, rng)


def build_emulation(context, rng):
    design = EmulatorDesign(replace(context, minimise_evaluations=True))
    design.add_initial_runs()
    emulator = design.fit_emulator()
    return EmulatedPosterior(context.build_surrogate_posterior(emulator), emulator)


def build_force(context, rng):
    posterior, modes = find_complete_modes(context)
    surrogate = context.build_surrogate_posterior(MODEL, use_fallback=False)
    return build_surrogate_gradient(posterior, surrogate, modes.significant[0].laplace, rng)[0]


def build_joint_density(context, rng):
    from retrodict.inference.surrogates.joint.builder import JointBuilder

    return JointBuilder(context, find_complete_modes(context), rd.Joint()).build_surrogate().target


BUILDERS = {
    "posterior": lambda context, rng: context.full,
    "tempered": lambda context, rng: context.full.with_power(0.5),
    "restricted": build_restriction,
    "averaged": lambda context, rng: build_restriction(context, rng, 4),
    "warped": lambda context, rng: WarpedTarget(
        context.full, Warp.from_draws(np.sinh(rng.standard_normal((200, DIM))))
    ),
    "emulated": build_emulation,
    "force": build_force,
    "joint": build_joint_density,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_target_has_consistent_values_and_gradients(name):
    problem, rng = PROBLEM, np.random.default_rng(0)
    if name == "joint":
        problem = make_problem(rd.Differentiable(MODEL.fn), PROBLEM.prior, PROBLEM.data, 0.5)
    with open_context(problem, Settings(seed=0)) as context:
        target = BUILDERS[name](context, rng)
        points, direction = 0.3 * rng.standard_normal((2, 4, target.dim))
        misfit, gradient = target.compute_gradients(points)
        upper, lower = (target.compute_misfit(points + step * direction) for step in (1e-3, -1e-3))
        np.testing.assert_allclose(target.compute_misfit(points), misfit, rtol=1e-9)
        z, lifted_misfit = target.lift_points(points[None], misfit[None], rng)
    np.testing.assert_allclose((gradient * direction).sum(1), (upper - lower) / 2e-3, 1e-4, 1e-4)
    assert (z.shape, lifted_misfit.shape) == ((1, 4, DIM), (1, 4))
