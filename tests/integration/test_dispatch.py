"""Descents, Hessians and chains give the same numbers on workers as in this process."""

from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from clusters import make_decay_problem
from monte_carlo import assert_gaussian
from problems import make_darcy_problem, make_problem

import retrodict as rd
from retrodict.evaluation.executors import dispatch, task_timing
from retrodict.evaluation.executors.pool import Pool
from retrodict.inference.settings import Settings, open_context
from retrodict.optimisation.lowrank_search import find_lowrank_modes
from retrodict.optimisation.subspace import compute_mean_hessian
from retrodict.sampling.kernels.proposals import RandomWalk
from retrodict.sampling.runners.metropolis import MetropolisChains
from retrodict.sampling.runners.nuts import NutsChains
from retrodict.storage.serialisation import deserialise_value, serialise_value

MATRIX = np.random.default_rng(0).standard_normal((6, 20))


@pytest.fixture
def dispatch_counts(monkeypatch):
    """Dispatch every batch of two or more tasks, and count the dispatched batches by kind."""
    counts, should_dispatch = Counter(), dispatch.TaskDispatcher._should_dispatch
    monkeypatch.setattr(
        task_timing.TaskTimeEstimator,
        "should_parallelise",
        lambda self, count, setup_seconds=0: count > 1,
    )

    def record_dispatch(self, *arguments):
        estimators = self._evaluator.pool._time_estimators
        if is_dispatched := should_dispatch(self, *arguments):
            counts.update(
                kind for kind, estimator in estimators.items() if estimator is self._time_estimator
            )
        return is_dispatched

    monkeypatch.setattr(dispatch.TaskDispatcher, "_should_dispatch", record_dispatch)
    return counts


def run_and_count(task, problem, **settings):
    with open_context(problem, Settings(seed=0, **settings)) as run:
        value, counter = task(run), run.counter
        failures = [failure.x for failure in counter.failures]
        return (
            value,
            counter.solves,
            counter.linear_solves,
            failures,
            run.full.evaluator.history.solve_index,
        )


def compute_curvature(run):
    modes = find_lowrank_modes(run.full, run.streams.sampling, run.start_points).significant
    mean = compute_mean_hessian(
        run.full, modes[0].laplace.sample(3, run.streams.sampling), run.streams.sampling
    )
    return [(mode.z, *mode.hessian) for mode in modes], tuple(mean)


def build_bimodal_problem():
    """Return a bimodal problem whose model has only an adjoint, and fails in one region."""

    def predict_outputs(f):
        return np.r_[f[0] ** 2, MATRIX[1:, 1:] @ f[1:]] if f[0] < 1.6 else np.nan

    def apply_adjoint(w, f):
        return np.r_[2 * f[0] * w[0], w[1:] @ MATRIX[1:, 1:]]

    prior = {"f": rd.Normal(np.zeros(20), 1)}
    return make_problem(
        rd.BlackBox(predict_outputs, adjoint=apply_adjoint), prior, np.full(6, 2.0), 0.1
    )


def test_a_long_task_is_on_the_disk_as_soon_as_it_returns(
    client, dispatch_counts, monkeypatch, tmp_path
):
    monkeypatch.setattr(dispatch, "COMMIT_INTERVAL_SECONDS", 0.0)
    with open_context(make_decay_problem(), Settings(seed=0, workers=client, out=tmp_path)) as run:
        run.full.compute_misfit(np.zeros((1, 2)))
        task = dispatch.TaskDispatcher(run.full.evaluator, "long", lambda item: [item])
        for _ in task.iter_stages([b"a", b"b"], [0, 1]):
            assert not run.full.evaluator.checkpoint._database.in_transaction
    assert dispatch_counts["long"]


@pytest.mark.slow
def test_descents_and_hessians_of_equations(client, dispatch_counts):
    problem = make_darcy_problem(cells=4)
    local_result = run_and_count(compute_curvature, problem)
    np.testing.assert_equal(run_and_count(compute_curvature, problem, workers=client), local_result)
    assert {"descents", "hessians", "products"} <= set(dispatch_counts)


def test_new_peaks_failures_the_budget_and_the_checkpoint(client, dispatch_counts, tmp_path):
    local_result = run_and_count(compute_curvature, build_bimodal_problem())
    assert len(local_result[0][0]) == 2
    assert local_result[3]
    np.testing.assert_equal(
        run_and_count(compute_curvature, build_bimodal_problem(), workers=2), local_result
    )

    with open_context(build_bimodal_problem(), Settings(0, out=tmp_path, workers=client)) as run:
        run.counter.max_solves = local_result[1] // 2
        with pytest.raises(rd.RetrodictError, match="max_solves"):
            compute_curvature(run)
        assert 0.8 * run.counter.max_solves < run.counter.solves <= run.counter.max_solves
    for workers in (client, 1):
        value, solves, *rest = run_and_count(
            compute_curvature, build_bimodal_problem(), workers=workers, out=tmp_path
        )
        np.testing.assert_equal([value, *rest], [local_result[0], *local_result[2:]])
        assert local_result[1] < solves < 1.225 * local_result[1]  # the probes of a resume
    assert dispatch_counts["descents"]


def build_small_problem(model):
    return make_problem(model, {"f": rd.Normal(np.zeros(3), 1)}, np.ones(6), 0.5)


def build_chain_task(*kinds):
    def run_chains(run):
        z, blocks = run.streams.sampling.standard_normal((40, 3)) / 4, []
        for kind in kinds:
            chains = kind(run.full, z)
            blocks.append(
                tuple(
                    chains.advance_chains(chains.initialise_state(z[:4]), 3, run.streams.sampling)[
                        1
                    ]
                )
            )
        return blocks

    return run_chains


def test_chains_and_batches_of_a_compiled_model(client, dispatch_counts):
    problem = build_small_problem(rd.Differentiable(lambda f: jnp.tanh(MATRIX[:, :3] @ f)))
    task = build_chain_task(lambda posterior, z: MetropolisChains(posterior, RandomWalk(), z))
    np.testing.assert_equal(
        run_and_count(task, problem, workers=client), run_and_count(task, problem)
    )
    assert set(dispatch_counts) == {"outputs", "adaptive-metropolis"}


@pytest.mark.slow_cases("False")
@pytest.mark.parametrize("compiled", [True, False])
def test_trajectories_of_nuts(client, dispatch_counts, compiled):
    a = MATRIX[:, :3]
    black_box = rd.BlackBox(lambda f: a @ f, adjoint=lambda w, f: w @ a)
    problem, task = (
        build_small_problem(rd.Differentiable(black_box.fn) if compiled else black_box),
        build_chain_task(NutsChains),
    )
    np.testing.assert_equal(
        run_and_count(task, problem, workers=client), run_and_count(task, problem)
    )
    assert dispatch_counts["nuts"] == 3


def test_a_quick_compiled_model_starts_no_workers(monkeypatch):
    monkeypatch.setattr(Pool, "start_workers", lambda _: pytest.fail("workers were started"))
    problem = build_small_problem(rd.Differentiable(lambda f: MATRIX[:, :3] @ f))
    result = rd.invert(problem, seed=0, workers=2)
    jacobian = MATRIX[:, :3] / problem.noise.sd
    covariance = np.linalg.inv(np.eye(3) + jacobian.T @ jacobian)
    mean = covariance @ jacobian.T @ (problem.data / problem.noise.sd)
    assert_gaussian(result.posterior["f"], mean, covariance)


def test_a_compiled_model_that_cannot_be_sent_runs_here(dispatch_counts, tmp_path):
    def compute_misfits(run):
        return run.full.compute_misfit(np.eye(3))

    with (tmp_path / "log").open("w") as log:
        problem = build_small_problem(rd.Differentiable(lambda f: log.flush() or MATRIX[:, :3] @ f))
        np.testing.assert_equal(
            run_and_count(compute_misfits, problem, workers=2),
            run_and_count(compute_misfits, problem),
        )
    assert not dispatch_counts


@pytest.mark.parametrize("view", [MATRIX[:, :3], MATRIX[::-1, ::2].T, np.broadcast_to(1.0, (2, 3))])
def test_a_view_keeps_its_strides(view):
    copy = deserialise_value(serialise_value(view))
    np.testing.assert_array_equal(copy, view)
    assert copy.strides == view.strides
