"""Files of every released format version open. Never regenerate them: add a directory."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from monte_carlo import assert_moments
from paths import VERSION_1
from problems import make_problem, make_rod_model
from stored_physics import cubic, flux, heating, inlet, squared, storing
from transient_rod import build_rod_problem

import retrodict as rd
from retrodict.inference.settings import Settings, open_context
from retrodict.reduction.joint.solver import CORE_TABLES
from retrodict.reduction.parameter_maps import COORDINATE_TABLES
from retrodict.reduction.unsteady.arrays import LinearTerm
from retrodict.reduction.unsteady.solver import LINEAR_TERM_KEYS


def build_line_problem(model):
    """Return the problem of the stored checkpoints, whose posterior is N(4, 0.5) for y = x."""
    return make_problem(rd.BlackBox(model), {"x": rd.Normal(3, 1)}, [5], 1)


def test_a_result_opens_and_gives_a_report(tmp_path):
    result = rd.load(VERSION_1 / "result")
    assert result.trusted
    assert set(result.groups) == {
        "posterior",
        "sample_stats",
        "observed_data",
        "constant_data",
        "posterior_predictive",
        "field",
    }
    assert float(result.posterior["k"].mean()) == pytest.approx(
        result.summary["parameters"]["k"]["mean"]
    )
    result.write_report(tmp_path / "report.html")
    assert "Trusted" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_reduced_model_opens_and_solves():
    model = rd.load(VERSION_1 / "rod.npz", physics=cubic)
    np.testing.assert_allclose(model.state(k=7.0), make_rod_model(cubic).state(k=7.0), atol=1e-5)


def test_a_jointly_reduced_model_opens_and_solves():
    model = rd.load(VERSION_1 / "joint.npz", physics=cubic)
    np.testing.assert_allclose(model.state(k=7.0), make_rod_model(cubic).state(k=7.0), atol=1e-3)


@pytest.mark.parametrize("name", ["in-time.npz", "joint-in-time.npz"])
def test_a_reduced_model_in_time_opens_and_solves(name):
    model = rd.load(VERSION_1 / name, physics=[flux, storing, heating, inlet, squared])
    full = build_rod_problem("storing").model
    np.testing.assert_allclose(model(k=0.4, q=2.2), full(k=0.4, q=2.2), atol=3e-3)


def read_model_file(path):
    """Return the JSON header and the arrays of the reduced-model file at `path`."""
    with np.load(path) as file:
        arrays = dict(file)
    # A function's hash depends on its source text, which is not part of the format.
    header = json.loads(str(arrays.pop("header")), object_hook=lambda item: item | {"sha256": ""})
    return header, arrays


@pytest.mark.parametrize("name", ["rod.npz", "joint.npz", "in-time.npz", "joint-in-time.npz"])
def test_a_reduced_model_is_saved_with_the_stored_keys_and_contents(tmp_path, name):
    physics = [cubic, flux, storing, heating, inlet, squared]
    rd.load(VERSION_1 / name, physics=physics).save(tmp_path / name)
    expected_header, expected_arrays = read_model_file(VERSION_1 / name)
    header, arrays = read_model_file(tmp_path / name)
    assert header == expected_header
    optional_keys = {"probed", "probed0"} if name == "rod.npz" else set()
    assert set(arrays) == set(expected_arrays) | optional_keys
    for key, expected in expected_arrays.items():
        np.testing.assert_allclose(arrays[key], expected, rtol=1e-9, atol=1e-11, err_msg=key)


def test_the_keys_that_no_stored_file_contains_are_fixed():
    stored_keys = {kind: tuple(keys.values()) for kind, (_, keys) in CORE_TABLES.items()}
    assert tuple(LINEAR_TERM_KEYS.values()) == ("offset", "fields", "fit", "matrices")
    assert stored_keys["probe"] == ("points", "chosen")
    assert stored_keys["interpolation"] == ("decoder", "tensors", "definite", "terms")
    assert stored_keys["selection"] == ("decoder", "chosen", "level")
    tables = [*CORE_TABLES.values(), *COORDINATE_TABLES.values(), (LinearTerm, LINEAR_TERM_KEYS)]
    assert stored_keys["tabulated decoder"] == (*stored_keys["decoder"], "marginals")
    assert stored_keys["marginals"] == ("entries", "offsets", "spline")
    assert stored_keys["spline"] == ("knots", "coefficients")
    for cls, keys in dict(tables).items():  # the last kind of each class has all of its fields
        assert tuple(keys) == cls._fields


def test_a_result_keeps_its_noise_and_forecasts(tmp_path):
    result = rd.load(VERSION_1 / "forecast")
    assert len(result.posterior) == 2
    assert float(result.forecasts["twice"].mean()) == pytest.approx(
        2 * float(result.posterior["x"].mean())
    )
    result.write_report(tmp_path / "report.html")
    assert "twice" in (tmp_path / "report.html").read_text(encoding="utf-8")


class CheckpointModel:
    """The model y = x of the stored checkpoints, which counts its calls."""

    # The source hash in both checkpoints. With any other, a cheap model's solves are not reused.
    fingerprint = "55a24380050811a39254791356af02f1b57eedf8cb487a8f18ceac14f8d7ecbf"

    def __init__(self):
        self.call_count = 0

    def __call__(self, x):
        self.call_count += 1
        return x


def test_an_emulators_checkpoint_resumes(tmp_path):
    shutil.copy(VERSION_1 / "emulator.sqlite", tmp_path / "checkpoint.sqlite")
    model, stored_solve_count = CheckpointModel(), 27
    result = rd.invert(build_line_problem(model), out=tmp_path, method="emulator")
    assert model.call_count == result.summary["full_solves"] - stored_solve_count
    assert (result.summary["seed"], result.summary["route"]) == (8, "emulator")
    assert_moments(result.posterior["x"], 4, 0.5)


def test_a_checkpoint_resumes(tmp_path):
    shutil.copy(VERSION_1 / "checkpoint.sqlite", tmp_path)
    model, stored_solve_count = CheckpointModel(), 262  # those of the search for modes
    result = rd.invert(build_line_problem(model), out=tmp_path)
    assert model.call_count == result.summary["full_solves"] - stored_solve_count
    assert result.summary["seed"] == 7
    assert_moments(result.posterior["x"], 4, 0.5)


class CountedLine:
    """The model of the finished directories: x, plus `offset` in the open interval `band`."""

    def __init__(self, has_forecast, band=(0, 0), offset=0.5, power=2):
        self.has_forecast, self.band, self.offset, self.power = has_forecast, band, offset, power
        self.call_count = 0

    def __call__(self, x):
        self.call_count += 1
        outputs = np.array([x + self.offset * (self.band[0] < x < self.band[1])])
        return (outputs, {"square": x**self.power}) if self.has_forecast else outputs


def invert_finished(route, directory, model, factor=2, **options):
    """Call `invert` on a copy, in `directory`, of the finished version-1 run on `route`."""
    if not any(directory.iterdir()):
        shutil.copytree(VERSION_1 / f"finished-{route}", directory, dirs_exist_ok=True)
    forecasts = {"twice": lambda x: factor * x} if route == "exact" else {}
    problem = replace(build_line_problem(model), forecasts=forecasts)
    return rd.invert(problem, out=directory, **{"ess": 100} | options)


@pytest.fixture
def skip_reports(monkeypatch):
    monkeypatch.setattr("retrodict.results.report.render_report", lambda *_: "")


@pytest.mark.usefixtures("skip_reports")
@pytest.mark.parametrize(("route", "max_calls"), [("exact", 27), ("emulator", 45)])
def test_a_finished_result_is_returned_after_a_few_probes(tmp_path, route, max_calls):
    stored = rd.load(VERSION_1 / f"finished-{route}")
    for method in ("auto", route):
        model = CountedLine(route == "emulator")
        result = invert_finished(route, tmp_path, model, method=method)
        assert result.summary == stored.summary
        assert result.posterior.identical(stored.posterior)
        assert 0 < model.call_count <= max_calls
    assert (tmp_path / "summary.json").exists()


@pytest.mark.parametrize("route", ["exact", "emulator"])
@pytest.mark.parametrize("band", [(5.2, np.inf), (-np.inf, 2.8), (4.2, 4.6)])
def test_a_finished_result_of_a_changed_model_is_refused(tmp_path, route, band):
    with pytest.raises(rd.InputError, match="another model"):
        invert_finished(route, tmp_path, CountedLine(route == "emulator", band))


@pytest.mark.usefixtures("skip_reports")
def test_a_finished_result_is_replaced_if_it_does_not_answer_the_call(tmp_path_factory):
    def invert_copy(route, **options):
        model = CountedLine(route == "emulator", power=3)
        return invert_finished(route, tmp_path_factory.mktemp("copy"), model, **options)

    assert invert_copy("exact", ess=1000).summary["min_ess"] >= 1000
    assert invert_copy("exact", method="emulator").summary["route"] == "emulator"
    assert invert_copy("exact", factor=3).forecasts["twice"].mean() == pytest.approx(12, abs=0.8)
    third_moment = 4**3 + 3 * 4 * 0.5
    assert invert_copy("emulator").forecasts["square"].mean() == pytest.approx(third_moment, abs=12)


def test_a_version_1_solve_is_found_and_then_listed_with_its_parameters(tmp_path):
    shutil.copytree(VERSION_1 / "finished-emulator", tmp_path, dirs_exist_ok=True)
    model = CountedLine(has_forecast=True)
    problem = build_line_problem(model)
    draws = np.unique(rd.load(tmp_path).posterior["x"])[:, None]
    with open_context(problem, Settings(out=tmp_path)) as run:
        solves = run.full.evaluator
        solves.set_caching(True)
        stored_points = np.array([x for x in draws if solves.get_stored_solve(x)][:7])
        assert not list(run.checkpoint.list_solves())
        # The class's source differs from the original function's, so cheap work would be redone.
        run.probes.edited = False
        solves.compute_outputs(stored_points[:1])
        probe_count = model.call_count
        np.testing.assert_array_equal(solves.compute_outputs(stored_points), stored_points)
        assert (len(stored_points), model.call_count) == (7, probe_count)
        listed = list(run.checkpoint.list_solves())
    np.testing.assert_array_equal([solve.parameters for solve in listed], stored_points)
    assert listed[0].forecasts["square"] == stored_points[0] ** 2
