"""A resumed run detects a model that has changed outside its source, in part of the posterior."""

import shutil
import time
from contextlib import closing

import jax.numpy as jnp
import numpy as np
import pytest
from problems import make_problem
from scipy.special import ndtr

import retrodict as rd
from retrodict.storage.checkpoint import CheckpointStore

# The outputs are the parameters, so the posterior is N(0, I) to within 0.5%.
PRIOR = {"a": rd.Normal(0, 10), "b": rd.Normal(0, 10)}
REGIONS = {
    "upper tail of a": lambda a, b: a > 2,
    "lower tail of a": lambda a, b: a < -2,
    "upper tail of b": lambda a, b: b > 2,
    "lower tail of b": lambda a, b: b < -2,
    "corner": lambda a, b: a > 1 and b < -1,
    "central band": lambda a, b: abs(a) < 0.25,
    "off-centre band": lambda a, b: 0.4 < b < 1.2,
}
METHODS = ["exact", "emulator"]


class PatchedModel:
    """Returns its parameters, plus `offset` where `region` holds. It records its calls."""

    def __init__(self, region=None, offset=0.5):
        self.region, self.offset, self.points = region, offset, []

    def __call__(self, a, b):
        self.points.append((float(a), float(b)))
        return np.array([a, b]) + (self.offset if self.region and self.region(a, b) else 0)


def invert_model(function, output_directory, method="emulator", **options):
    problem = make_problem(rd.BlackBox(function), PRIOR, [0, 0], 1)
    return rd.invert(problem, seed=0, ess=100, method=method, out=output_directory, **options)


@pytest.fixture(scope="module", autouse=True)
def skip_reports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retrodict.results.report.render_report", lambda *_: "")
        yield


@pytest.fixture
def treat_solves_as_slow(monkeypatch):
    monkeypatch.setattr("retrodict.evaluation.batch_dispatcher.SLOW_SOLVE_SECONDS", 0)
    monkeypatch.setattr(
        CheckpointStore, "commit", lambda _: None
    )  # one commit on closing is quicker


@pytest.fixture(scope="module", params=METHODS)
def finished_run(request, tmp_path_factory):
    """The method, the output directory and the result of a run of the unpatched model."""
    directory = tmp_path_factory.mktemp("finished")
    return request.param, directory, invert_model(PatchedModel(), directory, request.param)


@pytest.mark.parametrize("offset", [0.5, np.nan])
@pytest.mark.parametrize("region", REGIONS)
def test_a_change_in_one_region_is_refused(finished_run, region, offset):
    method, directory, result = finished_run
    checkpoint = (directory / "checkpoint.sqlite").read_bytes()
    model = PatchedModel(REGIONS[region], offset)
    with pytest.raises(rd.InputError, match="another model"):
        invert_model(model, directory, method)
    assert len(model.points) <= 20 + result.summary["full_solves"] // 100
    assert (directory / "checkpoint.sqlite").read_bytes() == checkpoint


def test_an_unchanged_model_costs_only_the_probes(finished_run, tmp_path):
    method, directory, result = finished_run
    model = PatchedModel()
    resumed = invert_model(model, shutil.copytree(directory, tmp_path / "copy"), method)
    assert resumed.posterior.equals(result.posterior)
    solve_count = result.summary["full_solves"]
    cheap_limit = min(450, solve_count / 2) + 3  # the audit for randomness takes three solves
    limits = {"exact": cheap_limit, "emulator": 1.5 * (24 + solve_count // 100)}
    assert len(model.points) <= limits[method]


@pytest.mark.usefixtures("treat_solves_as_slow")
def test_a_slow_model_keeps_few_probes(tmp_path):
    result, model = invert_model(PatchedModel(), tmp_path, "exact"), PatchedModel()
    invert_model(model, tmp_path, "exact")
    assert len(model.points) <= 1.5 * (24 + result.summary["full_solves"] // 100)


def test_a_change_in_one_percent_of_a_cheap_models_posterior_is_refused(tmp_path):
    def invert_cheap(model):
        return rd.invert(make_problem(rd.BlackBox(model), PRIOR, [0, 0], 1), seed=0, out=tmp_path)

    invert_cheap(PatchedModel())
    invert_cheap(unchanged := PatchedModel())
    levels, lower_levels = ndtr(unchanged.points)[..., None], np.linspace(0, 0.99, 200)
    is_probed = ((levels > lower_levels) & (levels < lower_levels + 0.01)).any(axis=0)
    assert is_probed.mean() > 0.85
    with pytest.raises(rd.InputError, match="another model"):
        invert_cheap(PatchedModel(lambda a, b: 0.6 < ndtr(a) < 0.62))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_change_to_either_mode_is_refused(tmp_path, sign):
    offset = 0.0

    def predict_square(x):
        return x**2 + offset * (abs(x - 3 * sign) < 0.05)

    problem = make_problem(rd.BlackBox(predict_square), {"x": rd.Normal(1, 2)}, [9], 0.3)
    rd.invert(problem, seed=0, ess=100, out=tmp_path)
    offset = 0.3
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(problem, seed=0, ess=100, out=tmp_path)


@pytest.mark.usefixtures("treat_solves_as_slow")
def test_a_region_that_no_longer_fails_is_solved_again(tmp_path):
    invert_model(PatchedModel(lambda a, b: a > 0, np.nan), tmp_path, "exact")
    repaired_result = invert_model(PatchedModel(lambda a, b: a > 0.5, np.nan), tmp_path, "exact")
    assert 0.45 < repaired_result.posterior["a"].max() <= 0.5
    assert (repaired_result.posterior["a"] > 0).mean() == pytest.approx(0.191 / 0.691, abs=0.12)


@pytest.mark.usefixtures("treat_solves_as_slow")
def test_a_forecast_that_changes_in_one_tail_is_computed_again(tmp_path):
    limit = np.inf

    def simulate_outputs(a, b):
        return np.array([a, b]), {"capped": min(a, limit)}

    invert_model(simulate_outputs, tmp_path)
    limit = 1.0
    result = invert_model(simulate_outputs, tmp_path)
    expected = np.minimum(result.posterior["a"][:, result.forecasts["draw"]], limit)
    np.testing.assert_allclose(result.forecasts["capped"], expected, atol=0.1)


def test_a_compiled_model_is_sampled_again_after_a_change_that_no_probe_hits(tmp_path):
    def invert_compiled(band_offset):
        model = rd.Differentiable(lambda x: x + jnp.where(abs(x - 0.7) < 0.002, band_offset, 0))
        problem = make_problem(model, {"x": rd.Normal(0, 10)}, [0], 1)
        return rd.invert(problem, seed=0, ess=4000, method="independence", out=tmp_path)

    assert (abs(invert_compiled(0.0).posterior["x"] - 0.7) < 0.002).any()
    assert not (abs(invert_compiled(50.0).posterior["x"] - 0.7) < 0.002).any()


def test_a_change_in_the_tail_of_one_value_of_a_field_is_refused(tmp_path):
    limit, matrix = np.inf, np.eye(60)[::10]
    model = rd.BlackBox(lambda f: matrix @ f + (f[37] > limit), adjoint=lambda w, f: w @ matrix)
    prior = {"f": rd.KernelField(np.linspace(0, 1, 60), sd=1, length=0.1)}
    problem = make_problem(model, prior, np.zeros(6), 0.5)
    limit = float(rd.invert(problem, seed=0, ess=50, out=tmp_path).posterior["f"][..., 37].std())
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(problem, seed=0, ess=50, out=tmp_path)


def test_a_change_far_below_the_size_of_the_outputs_is_refused(tmp_path):
    baseline = 1e7
    problem = make_problem(rd.BlackBox(lambda x: baseline + x), {"x": rd.Normal(0, 1)}, [1e7], 0.5)
    rd.invert(problem, seed=0, ess=100, out=tmp_path)
    baseline += 1
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(problem, seed=0, ess=100, out=tmp_path)


@pytest.mark.usefixtures("treat_solves_as_slow")
def test_probes_that_a_short_call_defers_still_precede_a_trusted_result(tmp_path, monkeypatch):
    invert_model(PatchedModel(), tmp_path)
    monkeypatch.setattr("retrodict.evaluation.probing.verification.INITIAL_TIME_FRACTION", 0)
    with pytest.raises(rd.InputError, match="another model"):
        invert_model(PatchedModel(REGIONS["corner"]), tmp_path, max_seconds=600)


@pytest.mark.parametrize("pause", [0, 0.011])
def test_the_checkpoint_lists_solves_with_their_parameters(tmp_path, pause):
    def simulate_outputs(a, b):
        time.sleep(pause)
        return np.array([a + b, a * b])

    model = rd.BlackBox(simulate_outputs, jacobian=lambda a, b: np.array([[1, 1], [b, a]]))
    with pytest.raises(rd.NotConverged):
        rd.invert(
            make_problem(model, PRIOR, [3, 2], 1),
            seed=0,
            out=tmp_path,
            max_solves=40 if pause else 400,
        )
    with closing(CheckpointStore(tmp_path)) as checkpoint:
        solves = list(checkpoint.list_solves())
        assert checkpoint.set_default_metadata("format_version") == 2
    assert len(solves) > 10
    for (a, b), outputs, _ in solves:
        np.testing.assert_array_equal(outputs, [a + b, a * b])


def test_a_change_that_adds_a_distant_mode_is_noticed(tmp_path, without_png_encoding):
    settings = {"shift": 0}
    model = rd.BlackBox(lambda k: np.full(3, k + settings["shift"] * (-1.3 < k < -0.7)))
    problem = rd.Problem(model, {"k": rd.Normal(0, 1)}, np.ones(3), rd.GaussianNoise(sd=0.1))
    rd.invert(problem, seed=0, out=tmp_path)
    settings["shift"] = 2
    with pytest.raises(rd.InputError, match="another model"):
        rd.invert(problem, seed=0, out=tmp_path)
