"""Every kernel is pure, runs under `jax.jit`, rejects NaN and preserves its target."""

from dataclasses import dataclass, replace
from functools import cache

import jax
import numpy as np
import pytest
from problems import make_problem

import retrodict as rd
from retrodict.inference.samplers.low_rank import KERNELS
from retrodict.numerics.backend import get_backend, use_double_precision
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.kernels.metropolis import Metropolis
from retrodict.sampling.kernels.mode_jump import ModeJumpKernel, ModeTunings
from retrodict.sampling.kernels.nuts import Nuts
from retrodict.sampling.kernels.proposals import PROPOSALS
from retrodict.sampling.shear import Axes, Shear
from retrodict.sampling.tuning import Tuning

CHAIN_COUNT = 4000
DATA, PRECISIONS = np.array([0.5, -1.0]), np.array([8.0, 0.5])
MEAN, SD = DATA * PRECISIONS / (1 + PRECISIONS), (1 + PRECISIONS) ** -0.5
# Deliberately inexact, so that proposals are rejected and HMC steps are subdivided.
REFERENCE = LowRankGaussian(MEAN + 0.2, np.eye(2)[:1], np.array([0.8]))
PRIOR = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(np.zeros(2), 1)}, DATA, 1).joint


@dataclass(frozen=True)
class GaussianTarget:
    """A linear Gaussian posterior, whose misfit is NaN where z[0] exceeds `max_z`."""

    max_z: float = np.inf

    def compute_misfit(self, z):
        xp = get_backend(z).xp
        return xp.where(z[:, 0] > self.max_z, xp.nan, (z - DATA) ** 2 @ PRECISIONS / 2)

    def compute_gradients(self, z):
        return self.compute_misfit(z), (z - DATA) * PRECISIONS

    def compute_hessian_roots(self, z):
        return self.compute_misfit(z), np.diag(PRECISIONS**0.5) + 0 * z[:, None]


def draw_exact_points(rng):
    return MEAN + SD * rng.standard_normal((CHAIN_COUNT, 2))


def build_cases():
    cases = {name: (k, k.initialise_tuning(REFERENCE)) for name, k in KERNELS.items()}
    hmc, tuning = cases["split-hmc"]
    axes, weights = Axes(np.eye(2)[:1], np.array([True])), np.array([[0.3], [0.1], [0.0]])
    shear = Shear(axes, np.eye(2)[1:], np.zeros(1), np.array([[2]]), weights)
    coarse = replace(tuning, step_sizes=np.array([1.2]), shear=shear)
    cases["split-hmc"] = hmc, coarse.with_force(GaussianTarget())
    dili, tuning = cases["li-langevin"]
    cases["merged-moves"] = dili, tuning.finalise_moves()
    other = replace(tuning, reference=replace(REFERENCE, mean=MEAN - 0.3, scales=np.array([0.4])))
    cases["mode-jump"] = ModeJumpKernel(dili), ModeTunings((tuning, other))
    draws = draw_exact_points(np.random.default_rng(0))
    for name, proposal in PROPOSALS.items():
        cases[name] = Metropolis(proposal, PRIOR), proposal.tuning(PRIOR, draws)
    cases["nuts"] = Nuts(), Tuning(np.diag(SD), 0.8, target_acceptance=0.85)
    return cases


CASES = build_cases()
pytestmark = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def double_precision():
    with use_double_precision():
        yield


@cache
def build_step(name, is_compiled):
    """Return (key, positions, max_z) -> (state, info). BlackJAX's NUTS always compiles."""
    kernel, tuning = CASES[name]

    def take_step(key, positions, max_z):
        target = GaussianTarget(max_z)
        state = kernel.initialise_state(target, positions, tuning)
        if not is_compiled:
            for array in jax.tree.leaves((key, state)):
                array.flags.writeable = False  # so that a write to an input raises
        return kernel.advance_state(key, target, state, tuning)

    if name == "nuts" and not is_compiled:
        return build_step(name, True)
    return jax.jit(take_step) if is_compiled else take_step


def run_step(name, is_compiled=False, max_z=np.inf):
    (kernel, tuning), rng = CASES[name], np.random.default_rng(1)
    positions = draw_exact_points(rng)
    positions[:, 0] = np.minimum(positions[:, 0], max_z - 0.01)
    key = kernel.draw_key(rng, positions.shape, tuning)
    return positions, *jax.device_get(build_step(name, is_compiled)(key, positions, max_z))


def test_equal_keys_give_equal_results_without_writing_to_inputs(name):
    np.testing.assert_equal(jax.tree.leaves(run_step(name)), jax.tree.leaves(run_step(name)))


def test_jitted_step_matches_numpy(name):
    leaves = (jax.tree.leaves(run_step(name, is_compiled)) for is_compiled in (True, False))
    for actual, expected in zip(*leaves, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_nan_misfit_is_rejected(name):
    positions, state, info = run_step(name, max_z=float(MEAN[0]))
    assert (state.z != positions).any()
    assert (state.z[:, 0] <= MEAN[0]).all()
    assert np.isfinite(state.misfit).all()
    assert np.isfinite(info.tuning_acceptances).all()


def test_one_step_preserves_an_exact_sample(name):
    positions, state, _ = run_step(name)
    assert (state.z != positions).any(axis=1).mean() > 0.1
    before, after = (positions - MEAN) / SD, (state.z - MEAN) / SD
    # Paired differences have mean zero. At 4.5 standard errors, one run in 2,000 fails by chance.
    for change in after - before, after**2 - before**2:
        standard_error = change.std(axis=0) / np.sqrt(CHAIN_COUNT)
        np.testing.assert_array_less(abs(change.mean(axis=0)), 4.5 * standard_error)
