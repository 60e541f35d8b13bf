"""Tests common to the samplers for many unknowns, followed by tests of individual ones."""

import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from monte_carlo import assert_gaussian, assert_marginals, assert_mean, assert_moments
from problems import make_darcy_problem, make_linear_field_problem, make_problem
from quadrature import integrate_marginals
from scipy import special, stats

import retrodict as rd
from retrodict.inference.samplers.low_rank import KERNELS
from retrodict.inference.settings import Settings, open_context
from retrodict.optimisation.lowrank_search import find_lowrank_modes
from retrodict.probability.lowrank import LowRankGaussian
from retrodict.sampling.kernels import split_hmc as split
from retrodict.sampling.kernels.trajectories import DONE, Integrator, PhasePoint
from retrodict.sampling.warp import Warp

for_each_kernel = pytest.mark.parametrize("method", [name for name in KERNELS if name != "dili"])


def build_sum_problem(outputs, slope, data, sd, size=60):
    """Return a problem whose data depend only on s, and the exact marginal of s.

    s is the sum of the `size` unknowns, scaled to be standard normal under the prior.
    """
    model = rd.BlackBox(
        lambda x: outputs(x.sum() / np.sqrt(size)),
        adjoint=lambda w, x: np.full(
            size, np.sum(w * slope(x.sum() / np.sqrt(size))) / np.sqrt(size)
        ),
    )
    scalar = make_problem(rd.BlackBox(lambda s: s), {"s": rd.Normal(0, 1)}, data, sd)
    exact = integrate_marginals(lambda s: outputs(s), scalar, {"s": (-7, 7)}, 20_000)
    return make_problem(model, {"x": rd.Normal(np.zeros(size), 1)}, data, sd), exact


def with_sum(result):
    x = result.posterior["x"]
    result.posterior["s"] = x.sum("x_dim_0") / np.sqrt(x.shape[-1])
    return result


@pytest.mark.slow_cases(
    "adaptive-mala",
    "hessian-langevin",
    "li-langevin",
    "li-prior",
    "mgli-prior",
    "pcn",
    "random-walk",
)
@for_each_kernel
def test_linear_problem_with_a_prior_off_centre(method):
    # these need a weakly informative likelihood
    is_uninformed = method in ("random-walk", "mala", "pcn")
    problem, mean, covariance = make_linear_field_problem(
        size=20 if is_uninformed else 300, data=4, sd=1.5 if is_uninformed else 0.1
    )
    result = rd.invert(problem, seed=0, method=method, ess=300)
    assert (result.summary["method"], result.summary["model_error"]) == (method, 0)
    assert_gaussian(result.posterior["f"], mean, covariance)


@pytest.mark.slow_cases("mala", "random-walk")
@for_each_kernel
def test_skewed_posterior(method):
    problem, exact = build_sum_problem(np.exp, np.exp, [1.5], 0.7, size=3)
    result = rd.invert(problem, seed=0, method=method, ess=1200)
    assert_marginals(with_sum(result), exact)
    assert_moments(result.posterior["x"][..., 0] - result.posterior["x"][..., 1], 0, 2)


@pytest.mark.slow_cases("black box-dili")
@pytest.mark.parametrize("method", ["auto", "dili"])
def test_a_scalar(kind, method):
    """With one unknown, the subspace has no complement."""
    model = kind[0](lambda x: x, **({"jacobian": lambda x: 1} if kind[0] is rd.BlackBox else {}))
    problem = make_problem(model, {"x": rd.Normal(3, 1)}, [5], 1)
    result = rd.invert(problem, seed=0, method="split-hmc" if method == "auto" else method)
    assert_moments(result.posterior["x"], 4, 0.5)


@pytest.mark.slow
def test_a_stiff_corner_is_reached_by_dividing_steps(monkeypatch):
    """A funnel, with steps so long that they often have to be divided."""
    step, divided = Integrator.take_adaptive_step, []

    def record_step(*arguments):
        divided.append((step_result := step(*arguments))[2].any())
        return step_result

    monkeypatch.setattr(Integrator, "take_adaptive_step", record_step)
    monkeypatch.setattr(split, "TARGET_ACCEPTANCE", 0.6)
    model = rd.Differentiable(lambda a, b: b * jnp.exp(1.5 * a))
    problem = make_problem(model, {"a": rd.Normal(0, 1), "b": rd.Normal(np.zeros(1), 1)}, [0], 1)
    result = rd.invert(problem, seed=0, method="split-hmc", ess=1000)
    a = np.linspace(-7, 7, 4001)
    weights = stats.norm.pdf(a) / np.sqrt(1 + np.exp(3 * a))
    assert_marginals(result, {"a": (a, weights / weights.sum())})
    assert np.mean(divided) > 0.05


def test_a_trajectory_that_turns_back_is_still_reversible():
    class Funnel:
        def compute_gradients(self, z):
            r = z[:, 1] * (scale := np.exp(1.5 * z[:, 0]))
            return r**2 / 2, np.column_stack([1.5 * r**2, r * scale])

    kernel, rng = Integrator(Funnel(), LowRankGaussian.from_prior(2)), np.random.default_rng(0)
    z, velocity = rng.standard_normal((2, 2000, 2))
    z[:, 1] /= np.sqrt(1 + np.exp(3 * z[:, 0]))
    start, angle = (
        kernel.build_point(z, z, velocity, *kernel.evaluate_force(z, z)),
        np.full((len(z), 1), 0.6),
    )
    with np.errstate(all="ignore"):
        turned = (kernel.take_adaptive_step(start, angle)[0].z == z).all(axis=1)
        end, outcome, _ = kernel.integrate_trajectory(start, angle, np.full(len(z), 4))
        done = outcome == DONE
        end = PhasePoint(*(array[done] for array in end))
        back, outcome, _ = kernel.integrate_trajectory(
            end._replace(velocity=-end.velocity), angle[done], np.full(done.sum(), 4)
        )
    assert (turned & done).sum() > 10
    assert (outcome == DONE).all()
    np.testing.assert_allclose([back.z, -back.velocity], [z[done], velocity[done]], atol=1e-7)


@pytest.mark.slow
def test_long_tails_of_many_unknowns():
    """Each likelihood levels off, as where a conductivity is too high to matter."""
    data = np.linspace(0.05, 0.5, 50)
    model = rd.Differentiable(lambda x: 1 / (1 + x))
    result = rd.invert(
        make_problem(model, {"x": rd.LogNormal(np.full(50, 20), 2)}, data, 0.12), seed=0, ess=600
    )
    assert result.summary["method"] == "split-hmc"
    axis = np.linspace(-10, 16, 5001)
    for i in (10, 30, 40, 49):
        weights = stats.norm.pdf(axis, np.log(20), 2) * stats.norm.pdf(
            1 / (1 + np.exp(axis)), data[i], 0.12
        )
        result.posterior["ln"] = np.log(result.posterior["x"][..., i])
        assert_marginals(result, {"ln": (axis, weights / weights.sum())})


def test_a_warp_is_invertible_and_knows_its_slope():
    rng = np.random.default_rng(0)
    warp, y = Warp.from_draws(rng.gamma(2, 0.1, (500, 3))), rng.normal(0, 3, (200, 3))
    (z, slope, log_slope_derivative), (shifted_z, shifted_slope, _) = warp(y), warp(y + 1e-7)
    np.testing.assert_allclose(warp.apply_inverse(z), y, atol=1e-9)
    np.testing.assert_allclose((shifted_z - z) / 1e-7, slope, rtol=1e-5)
    np.testing.assert_allclose(
        np.log(shifted_slope / slope) / 1e-7, log_slope_derivative, atol=1e-5
    )


@pytest.mark.slow_cases("dili")
@pytest.mark.parametrize("method", ["auto", "dili"])
def test_separate_peaks_get_their_weights(method):
    problem, exact = build_sum_problem(
        lambda s: s**2 + 0.8 * s + 0.1 * s**3, lambda s: 2 * s + 0.8 + 0.3 * s**2, [1.5], 0.1
    )
    result = with_sum(rd.invert(problem, seed=0, method=method))
    axis, weights = exact["s"]
    assert 0.05 < weights[axis < 0].sum() < 0.3
    assert_mean(result.posterior["s"] < 0, weights[axis < 0].sum())
    assert "separate peaks" in result.summary["warnings"][0]


@pytest.mark.slow_cases("dili")
@pytest.mark.parametrize("method", ["auto", "dili", "pcn"])
def test_a_failed_solve_in_a_trajectory_is_a_rejection(method):
    problem, exact = build_sum_problem(lambda s: np.where(s > 1, np.nan, s), np.ones_like, [1], 1)
    result = rd.invert(problem, seed=0, method=method)
    assert with_sum(result).posterior["s"].max() <= 1
    assert_marginals(result, exact)
    assert result.summary["failed_solves"] > 0
    assert "They cut the posterior" in result.summary["warnings"][0]


@pytest.mark.study
def test_a_jump_in_the_model():
    problem, exact = build_sum_problem(lambda s: s + 3.0 * (s > 0.6), np.ones_like, [0.5], 1)
    assert_marginals(with_sum(rd.invert(problem, seed=0)), exact)


def test_many_unknowns_without_derivatives():
    problem, mean, covariance = make_linear_field_problem(
        250, 3, 1.0, lambda a: rd.BlackBox(lambda f: a @ f)
    )
    result = rd.invert(problem, seed=0)
    assert (result.summary["method"], result.summary["chains"]) == ("pcn", 8)
    assert_gaussian(result.posterior["f"], mean, covariance)


@pytest.mark.slow_cases("nuts")
@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_a_small_field_takes_the_dense_methods(method):
    problem, mean, covariance = make_linear_field_problem(
        10, 3, model=lambda a: rd.Differentiable(lambda f: a @ f)
    )
    result = rd.invert(problem, seed=0, method=method)
    assert_gaussian(result.posterior["f"], mean, covariance)
    assert len(result.groups["subspace"]["eigenvalues"]) >= 3


@pytest.mark.study
def test_a_biased_force_leaves_the_chain_exact():
    problem, mean, covariance = make_linear_field_problem(data=4, sd=1.0)
    exact = problem.model.fn
    shape = exact(np.eye(120))
    biased_model = rd.Differentiable(lambda f: shape @ f + 0.15 * (shape @ f - 5) ** 2 + 7)
    result = rd.invert(problem, seed=0, reduced=biased_model, ess=1500)
    assert "supplied the sampler's gradients" in result.summary["notes"][0]
    assert result.summary["linear_solves"] < result.summary["full_solves"] / 4
    assert_gaussian(result.posterior["f"], mean, covariance)
    assert_mean(((result.posterior["f"].values - mean) @ np.ones(120)) ** 3, 0)

    inaccurate_model = rd.Differentiable(lambda f: jnp.exp(shape @ f))
    assert (
        "could not supply"
        in rd.invert(problem, seed=0, reduced=inaccurate_model).summary["notes"][0]
    )


@pytest.mark.study
def test_quadratic_elements_are_steered_by_linear_ones():
    problem = make_darcy_problem(skfem.ElementTriP2())
    surrogate_result, full_result = (
        rd.invert(problem, seed=0, reduced=r, ess=200) for r in (True, False)
    )
    assert surrogate_result.summary["full_solves"] < full_result.summary["full_solves"] / 2
    for name in ("source", "top"):
        one, other = (r.summary["parameters"][name] for r in (surrogate_result, full_result))
        assert abs(one["mean"] - other["mean"]) < 4.5 * np.hypot(
            one["mcse_mean"], other["mcse_mean"]
        )


@pytest.mark.slow
def test_cost_does_not_grow_with_the_mesh():
    def compute_solves_per_ess(size):
        t = np.linspace(0, 1, size)
        sensor_indices = np.searchsorted(t, [0.2, 0.5, 0.9])
        model = rd.Differentiable(lambda f: f[sensor_indices] + 0.2 * f[sensor_indices] ** 2)
        prior = {"f": rd.Matern(t, sd=1, length=0.4)}
        summary = rd.invert(make_problem(model, prior, [1, 0, 2], 0.2), seed=0).summary
        return summary["full_solves"] / np.median(summary["parameters"]["f"]["ess_bulk"])

    assert compute_solves_per_ess(3000) < 1.5 * compute_solves_per_ess(100)


@pytest.mark.slow
def test_a_field_and_a_scalar_under_a_log_transform():
    t = np.linspace(0, 1, 80)
    prior = {"k": rd.Matern(t, sd=1, length=0.3, mean=2, log=True), "c": rd.Normal(1, 1)}
    problem = make_problem(rd.Differentiable(lambda k, c: jnp.log(k[40]) + c), prior, [6], 1)
    result = rd.invert(problem, seed=0)
    assert_moments(np.log(result.posterior["k"][..., 40]), 3, 2 / 3)
    assert_moments(result.posterior["c"], 2, 2 / 3)


@pytest.mark.slow_cases("0", "1", "2", "4", "5")
@pytest.mark.parametrize("seed", range(6))
def test_a_peak_with_a_small_basin_is_found(seed):
    problem, exact = build_sum_problem(
        lambda s: (s - 1.2) ** 2, lambda s: 2 * (s - 1.2), [0.36], 0.05
    )
    result, (axis, weights) = with_sum(rd.invert(problem, seed=seed)), exact["s"]
    assert_mean(result.posterior["s"] > 1.2, weights[axis > 1.2].sum())


def build_amplitude_problem(amplitude, slope, data, prior, sd=0.1):
    """Return the problem y = amplitude(s) u, and the marginal of s with u integrated out."""
    model = rd.BlackBox(
        lambda u, s: amplitude(s) * u,
        adjoint=lambda w, u, s: {"u": amplitude(s) * w, "s": slope(s) * (w @ u)},
    )
    s = np.linspace(-5, 5, 20_001)
    variance = amplitude(s) ** 2 + sd**2
    log_density = stats.norm.logpdf(s, prior.mean, prior.sd) - len(data) / 2 * np.log(variance)
    weights = special.softmax(log_density - data @ data / 2 / variance)
    priors = {"u": rd.Normal(np.zeros(len(data)), 1), "s": prior}
    return make_problem(model, priors, data, sd), {"s": (s, weights)}


def test_mass_that_comes_from_width_is_found():
    """The joint density peaks at amplitudes far above those that hold the mass, of either sign."""
    data = 0.5 * np.cos(np.arange(60.0) ** 2)
    problem, exact = build_amplitude_problem(lambda s: s, np.ones_like, data, rd.Normal(0.8, 1))
    result = rd.invert(problem, seed=0, ess=200)
    assert_marginals(result, exact)
    assert_mean(result.posterior["s"] > 0, exact["s"][1][exact["s"][0] > 0].sum())


@pytest.mark.parametrize(("ripple", "peaks"), [(0.5, 1), (4.0, 2)])
def test_minima_on_one_bent_ridge_are_a_mode_and_a_secondary_minimum(ripple, peaks):
    """Both lie on b = a² − 1, at a near ±1. Along it, the barrier is about ripple²/2."""

    def predict_outputs(x):
        return jnp.array([20 * (x[1] - x[0] ** 2 + 1), ripple * (x[0] ** 2 - 1)])

    prior = {"x": rd.Normal(np.full(20, 0.2), 2)}  # off the saddle at a = 0
    problem = make_problem(rd.Differentiable(predict_outputs), prior, [0, 0], 1)
    with open_context(problem, Settings(seed=0)) as run:
        modes = find_lowrank_modes(run.full, run.streams.sampling, run.start_points)
    minima = np.array([peak.z for peak in (*modes.significant, *modes.secondary_minima)])
    assert (len(modes.significant), bool(modes.secondary_minima)) == (peaks, peaks == 1)
    assert minima[:, 0].min() < -0.3 < 0.2 < minima[:, 0].max()
