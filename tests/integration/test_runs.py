"""Seeds, workers, budgets, interruptions and resuming."""

import json
import shutil
import subprocess
import sys
import time
from unittest.mock import Mock

import clusters
import jax
import numpy as np
import pytest
from monte_carlo import assert_marginals
from problems import make_problem
from quadrature import integrate_marginals

import retrodict as rd

T = np.linspace(0, 3, 8)
PRIOR = {"a": rd.LogNormal(1, 1), "k": rd.Uniform(0, 3)}
DATA = 2 * np.exp(-0.7 * T)


class CountingDecayModel:
    """A decay model that counts its calls, and raises an interrupt at `interrupt_at_call`."""

    def __init__(self, interrupt_at_call=None, delay_seconds=0.0, gain=1.0):
        self.call_count, self.interrupt_at_call, self.delay_seconds, self.gain = (
            0,
            interrupt_at_call,
            delay_seconds,
            gain,
        )
        self.points = set()

    def __call__(self, a, k):
        self.call_count += 1
        if self.call_count == self.interrupt_at_call:
            raise KeyboardInterrupt
        self.points.add((float(a), float(k)))
        if self.delay_seconds:
            time.sleep(self.delay_seconds)
        return self.gain * a * np.exp(-k * T)


def compute_jacobian(a, k):
    return {"a": np.exp(-k * T), "k": -a * T * np.exp(-k * T)}


def build_decay_problem(fn=None, data=DATA, **derivatives):
    return make_problem(rd.BlackBox(fn or CountingDecayModel(), **derivatives), PRIOR, data, 0.1)


def assert_decay_posterior(result):
    """Assert that `result` matches the posterior of `build_decay_problem()` by quadrature."""
    ranges = {"a": (1.5, 2.5), "k": (0.4, 1.1)}
    expected = integrate_marginals(
        lambda a, k: a * np.exp(-k * T), build_decay_problem(), ranges, 100
    )
    assert_marginals(result, expected)


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    """The output directory of a finished run of `build_decay_problem()` with seed 0."""
    directory = tmp_path_factory.mktemp("finished")
    rd.invert(build_decay_problem(), seed=0, out=directory)
    return directory


@pytest.mark.slow
def test_draws_depend_on_the_seed_and_not_on_the_workers():
    problem = clusters.make_decay_problem()  # whose module is quick for a worker to import
    one, two, three = (rd.invert(problem, seed=7, workers=count) for count in (1, 2, 3))
    assert one.posterior.equals(two.posterior)
    assert one.posterior.equals(three.posterior)
    assert one.summary["full_solves"] == three.summary["full_solves"]
    chains = one.posterior["a"].values
    assert len(np.unique(chains[:, -1])) == len(chains) >= 4
    assert not np.isin(rd.invert(problem, seed=8).posterior["a"], chains).any()


def test_a_run_without_a_seed_records_the_one_it_drew():
    first = rd.invert(build_decay_problem())
    assert rd.invert(build_decay_problem(), seed=first.summary["seed"]).posterior.equals(
        first.posterior
    )


@pytest.mark.slow_cases("adaptive-metropolis")
@pytest.mark.parametrize(
    "method", ["auto", "adaptive-metropolis", "smc", pytest.param("nuts", marks=pytest.mark.study)]
)
@pytest.mark.usefixtures("without_cheap_probes", "without_reports")
def test_interrupted_runs_resume_bit_for_bit(tmp_path, method):
    derivatives = {"jacobian": compute_jacobian} if method == "nuts" else {}
    options = {"seed": 7, "method": method, "ess": 100}
    expected = rd.invert(build_decay_problem(**derivatives), **options)
    solve_count = expected.summary["full_solves"]
    for fraction in (0.15, 0.6):
        with pytest.raises(KeyboardInterrupt):
            rd.invert(
                build_decay_problem(
                    CountingDecayModel(interrupt_at_call=int(fraction * solve_count)), **derivatives
                ),
                out=tmp_path,
                **options,
            )
    model = CountingDecayModel()
    resumed = rd.invert(build_decay_problem(model, **derivatives), out=tmp_path, **options)
    assert resumed.posterior.equals(expected.posterior)
    assert model.call_count < 0.7 * solve_count
    assert solve_count < resumed.summary["full_solves"] <= 1.015 * solve_count + 30  # the probes


@pytest.mark.parametrize("stop", [KeyboardInterrupt, rd.NotConverged])
@pytest.mark.usefixtures("without_png_encoding")
def test_a_long_run_without_a_directory_keeps_its_work(tmp_path, monkeypatch, stop):
    monkeypatch.setattr("retrodict.inference.persistence.recovery.MIN_RECOVERY_SECONDS", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first = CountingDecayModel(
        interrupt_at_call=41 if stop is KeyboardInterrupt else None, delay_seconds=0.011
    )
    with pytest.raises(stop, match=r"out='.*retrodict_run_"):
        rd.invert(
            build_decay_problem(first), seed=7, max_solves=None if first.interrupt_at_call else 45
        )
    (recovery_directory,) = tmp_path.glob("retrodict_run_*")
    assert stop is rd.NotConverged or not rd.load(recovery_directory).trusted
    model = CountingDecayModel()
    resumed = rd.invert(build_decay_problem(model), out=recovery_directory)
    expected = rd.invert(build_decay_problem(), seed=7, method="emulator")
    assert resumed.posterior.equals(expected.posterior)
    assert model.call_count <= resumed.summary["full_solves"] - 30


@pytest.mark.usefixtures("without_png_encoding")
def test_a_stopped_run_claims_only_what_it_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("retrodict.inference.persistence.recovery.MIN_RECOVERY_SECONDS", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with monkeypatch.context() as full_disk:
        full_disk.setattr(
            "retrodict.inference.persistence.recovery.create_probes", Mock(side_effect=OSError)
        )
        with pytest.raises(KeyboardInterrupt) as caught:
            rd.invert(build_decay_problem(CountingDecayModel(interrupt_at_call=5)), seed=7)
    assert not hasattr(caught.value, "__notes__")
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr("retrodict.evaluation.pending_solves.MAX_BUFFER_ELEMENTS", 0)
    with pytest.raises(KeyboardInterrupt, match="Only out= keeps this model's solves"):
        rd.invert(build_decay_problem(CountingDecayModel(interrupt_at_call=5)), seed=7)
    (recovery_directory,) = tmp_path.iterdir()
    assert not rd.load(recovery_directory).trusted


@pytest.mark.usefixtures("without_reports")
def test_no_slow_solve_is_repeated(tmp_path):
    first = CountingDecayModel(interrupt_at_call=21, delay_seconds=0.012)
    with pytest.raises(KeyboardInterrupt):
        rd.invert(build_decay_problem(first), seed=7, out=tmp_path)
    model = CountingDecayModel(delay_seconds=0.012)
    with pytest.raises(rd.NotConverged) as caught:
        rd.invert(build_decay_problem(model), seed=7, out=tmp_path, max_solves=73)
    probe_count = 20 // 3 * 3 // 2
    assert caught.value.result.summary["full_solves"] - model.call_count == 20
    assert len(model.points & first.points) == probe_count


@pytest.mark.slow_cases("nuts")
@pytest.mark.parametrize("method", ["auto", "adaptive-metropolis", "nuts"])
@pytest.mark.usefixtures("without_reports")
def test_compiled_runs_resume_with_a_larger_budget(tmp_path, method):
    problem = make_problem(
        rd.Differentiable(lambda a, k: a * jax.numpy.exp(-k * T)), PRIOR, DATA, 0.1
    )
    expected = rd.invert(problem, seed=7, method=method)
    budget = int(0.8 * expected.summary["full_solves"])
    with pytest.raises(rd.NotConverged, match="max_solves") as caught:
        rd.invert(problem, seed=7, method=method, out=tmp_path, max_solves=budget)
    assert caught.value.result.summary["full_solves"] <= budget
    assert rd.invert(problem, seed=7, method=method, out=tmp_path).posterior.equals(
        expected.posterior
    )


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_a_reduced_run_resumes_and_its_workers_change_nothing(tmp_path, combustor):
    expected = rd.invert(combustor, seed=7)
    for budget in (4, 20):
        with pytest.raises(rd.NotConverged, match="max_solves"):
            rd.invert(combustor, seed=7, out=tmp_path, max_solves=budget)
    assert rd.invert(combustor, seed=7, out=tmp_path).posterior.equals(expected.posterior)
    assert rd.invert(combustor, seed=7, workers=2).posterior.equals(expected.posterior)


@pytest.mark.parametrize("budget", [1, 100, 300, 1000, 1700])
@pytest.mark.usefixtures("without_png_encoding")
def test_the_budget_is_kept_and_the_partial_result_is_marked(tmp_path, budget):
    model = CountingDecayModel()
    with pytest.raises(rd.NotConverged, match=f"max_solves={budget}") as caught:
        rd.invert(build_decay_problem(model), seed=0, ess=4000, max_solves=budget, out=tmp_path)
    result = caught.value.result
    assert model.call_count == result.summary["full_solves"] <= budget
    assert str(result).startswith("NOT TRUSTED")
    assert np.isfinite(result.posterior["a"]).all()
    assert json.loads((tmp_path / "summary.json").read_text())["trusted"] is False


def test_the_model_is_not_run_far_outside_the_prior():
    evaluated_points = []
    model = rd.BlackBox(lambda x: evaluated_points.append(x) or x)
    rd.invert(make_problem(model, {"x": rd.Normal(0, 1)}, [0], 100), seed=0, ess=20_000)
    assert 5 < np.abs(evaluated_points).max() < 7.1


def test_max_seconds_stops_a_run():
    with pytest.raises(rd.NotConverged, match="max_seconds") as caught:
        rd.invert(
            build_decay_problem(CountingDecayModel(delay_seconds=0.02)), seed=0, max_seconds=0.1
        )
    assert caught.value.result.summary["full_solves"] < 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problem": build_decay_problem(CountingDecayModel(gain=1.001))}, "another model"),
        ({"problem": build_decay_problem(data=DATA + 1e-3)}, "different data"),
        (
            {"problem": make_problem(build_decay_problem().model, PRIOR, DATA, 0.2)},
            "different noise",
        ),
        (
            {
                "problem": make_problem(
                    build_decay_problem().model, PRIOR | {"k": rd.Uniform(0, 4)}, DATA, 0.1
                )
            },
            "different prior",
        ),
        ({"seed": 1}, "different seed"),
    ],
)
@pytest.mark.usefixtures("without_reports")
def test_another_run_is_neither_reused_nor_overwritten(
    finished_directory, tmp_path, change, message
):
    shutil.copytree(finished_directory, tmp_path, dirs_exist_ok=True)
    before = (tmp_path / "posterior.nc").read_bytes()
    with pytest.raises(rd.InputError, match=message):
        rd.invert(**{"problem": build_decay_problem(), "seed": 0, "out": tmp_path} | change)
    assert (tmp_path / "posterior.nc").read_bytes() == before


@pytest.mark.usefixtures("without_reports")
def test_a_corrected_model_can_use_the_directory_of_the_broken_one(tmp_path):
    with pytest.raises(rd.ModelError):
        rd.invert(build_decay_problem(lambda a, k: 1 / 0), seed=0, out=tmp_path)
    assert_decay_posterior(rd.invert(build_decay_problem(), seed=0, out=tmp_path))


@pytest.mark.slow_cases("differentiable")
@pytest.mark.usefixtures("without_reports")
def test_a_corrected_model_does_not_inherit_its_old_failures(tmp_path, kind):
    model, xp = kind
    problems = [
        make_problem(model(fn), {"x": rd.Normal(0, 1)}, [1], 0.3)
        for fn in (lambda x: xp.where(x > 1, xp.nan, x), lambda x: x)
    ]
    rd.invert(problems[0], seed=0, out=tmp_path)
    repaired_result = rd.invert(problems[1], seed=0, out=tmp_path)
    assert repaired_result.summary["failed_solves"] == 0
    assert repaired_result.posterior.equals(rd.invert(problems[1], seed=0).posterior)


@pytest.mark.slow_cases("black box-0", "black box-1", "differentiable-1")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.usefixtures("without_reports")
def test_a_partly_corrected_model_does_not_inherit_them_either(tmp_path, kind, seed):
    model, xp = kind

    def build_truncated_problem(limit):
        return make_problem(
            model(lambda a, k: xp.where(k > limit, xp.nan, a * xp.exp(-k * T))), PRIOR, DATA, 0.1
        )

    rd.invert(build_truncated_problem(0.7), seed=seed, out=tmp_path)
    repaired_result = rd.invert(build_truncated_problem(0.72), seed=seed, out=tmp_path)
    assert repaired_result.posterior.equals(
        rd.invert(build_truncated_problem(0.72), seed=seed).posterior
    )


def test_an_interrupt_that_python_drops_still_stops_the_run():
    class InterruptingFinaliser:
        def __del__(self):
            raise KeyboardInterrupt

    model, hook = CountingDecayModel(), sys.unraisablehook
    with pytest.raises(KeyboardInterrupt):
        rd.invert(build_decay_problem(lambda a, k: InterruptingFinaliser() and model(a, k)), seed=0)
    assert model.call_count <= 64
    assert sys.unraisablehook is hook


@pytest.mark.skipif(sys.platform == "win32", reason="a parent's id does not change there")
def test_workers_do_not_outlive_a_killed_parent():
    script = """
import os, time, retrodict as rd
def model(x):
    print(os.getpid(), flush=True)
    time.sleep(600)
problem = rd.Problem(rd.BlackBox(model), {"x": rd.Normal(0, 1)}, [0], rd.GaussianNoise(sd=1))
rd.invert(problem, workers=2)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        assert parent.stdout.readline()
        parent.kill()
        parent.communicate(timeout=60)  # returns once no worker holds the pipe open


@pytest.mark.slow_cases("1", "2")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("without_reports")
def test_a_change_that_touches_only_the_posterior_is_noticed(tmp_path, seed):
    before, after = (
        make_problem(rd.BlackBox(fn), {"x": rd.Normal(0, 100)}, [1], 0.3)
        for fn in (lambda x: x, lambda x: x + 0.1 * (0 < x < 2))
    )
    rd.invert(before, seed=seed, out=tmp_path)
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(after, seed=seed, out=tmp_path)


@pytest.mark.usefixtures("without_reports")
def test_round_off_that_varies_does_not_block_a_resume(tmp_path):
    rng = np.random.default_rng(0)
    problem = build_decay_problem(lambda a, k: a * np.exp(-k * T) * (1 + 1e-8 * rng.normal()))
    with pytest.raises(rd.NotConverged):
        rd.invert(problem, seed=0, out=tmp_path, max_solves=500)
    assert_decay_posterior(rd.invert(problem, seed=0, out=tmp_path))


@pytest.mark.parametrize("start", [300, 1200])
@pytest.mark.usefixtures("without_reports")
def test_an_outage_stops_the_run_and_leaves_no_trace(tmp_path, start):
    model = CountingDecayModel()

    def predict_until_outage(a, k):
        y = model(a, k)
        if model.call_count >= start:
            raise OSError("No space left on device")
        return y

    with pytest.raises(rd.ModelError, match=r"stopped working.*No space left"):
        rd.invert(build_decay_problem(predict_until_outage), seed=0, out=tmp_path)
    assert model.call_count < start + 1000
    resumed = rd.invert(build_decay_problem(), seed=0, out=tmp_path)
    assert resumed.posterior.equals(rd.invert(build_decay_problem(), seed=0).posterior)


@pytest.mark.usefixtures("without_reports")
def test_a_trusted_result_is_not_replaced_by_an_untrusted_one(tmp_path):
    first = rd.invert(build_decay_problem(), seed=0, out=tmp_path)
    with pytest.raises(rd.NotConverged) as caught:
        rd.invert(build_decay_problem(), seed=0, out=tmp_path, max_solves=200)
    assert "keeps its earlier" in caught.value.result.summary["notes"][0]
    assert rd.load(tmp_path).summary == first.summary


@pytest.mark.usefixtures("without_reports")
def test_a_saved_result_is_not_overwritten_by_a_run(tmp_path):
    rd.invert(build_decay_problem(), seed=0).save(tmp_path)
    with pytest.raises(rd.InputError, match="already holds"):
        rd.invert(build_decay_problem(), seed=0, out=tmp_path)


@pytest.mark.usefixtures("without_reports")
def test_two_runs_cannot_share_a_directory(tmp_path):
    messages = []

    def start_second_run(a, k):
        if not messages:
            with pytest.raises(rd.InputError) as caught:
                rd.invert(build_decay_problem(), seed=0, out=tmp_path)
            messages.append(str(caught.value))
        return a * np.exp(-k * T)

    rd.invert(build_decay_problem(start_second_run), seed=0, out=tmp_path)
    assert "Another run is using" in messages[0]


def test_no_global_setting_changes_and_jax_runs_in_float64():
    dtypes = set()

    def predict_outputs(x):
        dtypes.add(jax.numpy.exp(x).dtype)
        return x

    for kind in (rd.BlackBox, rd.Differentiable):
        rd.invert(make_problem(kind(predict_outputs), {"x": rd.Normal(0, 1)}, [0], 1), seed=0)
    assert dtypes == {np.dtype("float64")}
    assert not jax.config.jax_enable_x64


def test_a_changed_captured_value_is_seen():
    shift = np.zeros(1)
    problem = make_problem(
        rd.Differentiable(lambda x: x + shift), {"x": rd.Normal(0, 100)}, [0], 0.1
    )
    rd.invert(problem, seed=0)
    shift = np.full(1, 5.0)
    assert rd.invert(problem, seed=0).summary["parameters"]["x"]["mean"] == pytest.approx(
        -5, abs=0.1
    )


def test_the_cost_is_estimated_early(capsys):
    with pytest.raises(KeyboardInterrupt):
        rd.invert(
            build_decay_problem(CountingDecayModel(interrupt_at_call=6, delay_seconds=0.002)),
            progress=True,
        )
    assert "A full solve takes about" in capsys.readouterr().err
