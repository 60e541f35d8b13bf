"""The kernel for piecewise constant fields, against exact samples."""

import numpy as np
import pytest

import retrodict as rd
from retrodict.inference.settings import Settings, open_context
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.probability.step_fields import StepFields
from retrodict.sampling.kernels.threshold_hmc import ThresholdHmc
from retrodict.sampling.kernels.threshold_trajectories import measure_effects

LINE = np.linspace(0, 1, 4)
DATA, NOISE_SD = np.array([2.0, 5.0]), 1.0


def assign_facies(g):
    return np.where(g > LINE, 3.0, np.where(g > -0.5, 2.0, 1.0))


def predict_data(k, gain):
    return np.stack([k[..., 0] * k[..., 1], gain * (k[..., 2] + k[..., 3])], axis=-1)


def tabulate_steps(transform):
    field = rd.KernelField(LINE, sd=1, length=1, transform=transform)
    return StepFields.from_prior(JointPrior({"k": field}))


def test_thresholds_that_depend_on_position_are_located_to_round_off():
    steps = tabulate_steps(assign_facies)
    np.testing.assert_allclose(steps.edges[1:-1], [np.full(4, -0.5), LINE], atol=1e-12)
    np.testing.assert_array_equal(steps.values, np.tile([[1.0], [2], [3]], 4))


@pytest.mark.parametrize("transform", [np.tanh, lambda g: g + (g > 0), lambda g: np.floor(3 * g)])
def test_a_transform_that_varies_between_jumps_or_has_many_is_not_tabulated(transform):
    assert tabulate_steps(transform) is None


@pytest.mark.parametrize("has_parents", [False, True])
def test_a_step_preserves_an_exact_sample(has_parents):
    prior = {"gain": rd.LogNormal(1, 0.3)}
    moments = {"sd": 1.0, "length": 1.0, "mean": 0.2}
    if has_parents:
        prior |= {"s": rd.LogNormal(1, 0.5), "length": rd.LogNormal(1, 0.5), "m": rd.Normal(0, 1)}
        moments = {"sd": "s", "length": "length", "mean": "m"}
    prior["k"] = rd.Matern(LINE, transform=assign_facies, **moments)
    problem = rd.Problem(rd.BlackBox(predict_data), prior, DATA, rd.GaussianNoise(sd=NOISE_SD))
    rng, joint = np.random.default_rng(0), problem.joint
    z = rng.standard_normal((5000 if has_parents else 12_000, joint.dim))
    x, slices = joint.transform_latent(z), joint.layout.slices
    misfit = (((predict_data(x[:, slices["k"]], x[:, 0]) - DATA) / NOISE_SD) ** 2).sum(axis=1) / 2
    z = z[rng.exponential(size=len(z)) > misfit]

    with open_context(problem, Settings(seed=0)) as context, np.errstate(all="ignore"):
        full, steps = context.full, StepFields.from_prior(joint)
        kernel = ThresholdHmc(steps, measure_effects(full, steps, z[:1]))
        tuning = kernel.initialise_tuning(LowRankGaussian.from_prior(joint.dim))
        tuning.step_sizes[1:] = 0.6
        key, start = kernel.draw_key(rng, z.shape, tuning), kernel.initialise_state(full, z, tuning)
        end, info = kernel.advance_state(key, full, start, tuning)
        np.testing.assert_allclose(end.misfit, full.compute_misfit(end.z))
    assert info.acceptance.all()
    assert np.mean((end.z - z)[:, steps.indices] ** 2) > 0.7

    def compute_statistics(state):
        k = joint.transform_latent(state.z)[:, steps.indices]
        return np.column_stack([state.z, state.z**2, k, state.misfit])

    changes = compute_statistics(end) - compute_statistics(start)
    assert (np.abs(changes.mean(axis=0)) < 4.5 * changes.std(axis=0) / np.sqrt(len(z))).all()
