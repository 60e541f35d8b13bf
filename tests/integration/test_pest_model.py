"""The model of a PEST case: its commands, its staged directory and its fingerprint."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import retrodict as rd
from retrodict.errors import Interrupted, Misconfigured, ModelError, TimedOut
from retrodict.models.external.pest.model import FilePair, ParameterTable, PestModel

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the commands are POSIX shell scripts")

TABLE = ParameterTable(
    ["a", "b", "tied", "fixed"],
    np.array([2.0, 1.0, 6.0, 7.0]),
    scales=np.array([1.0, -10.0, 2.0, 1.0]),
    offsets=np.array([0.0, 0.5, 1.0, 3.0]),
    log_mask=np.array([True, False, True, False]),
    parents={"tied": "a"},
    arguments={"vector": ["b"], "a": "a"},
)
ARGUMENTS, EXPECTED = {"a": 4.0, "vector": np.array([0.25])}, [4.0, -2.0, 25.0, 10.0]


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    """Return the directory in which the runs take place."""
    (path := tmp_path / "runs").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return path


@pytest.fixture
def directory(tmp_path):
    """Return a case whose script copies its input file to its output file."""
    path = tmp_path / "project" / "case"
    write_files(
        path,
        {
            "in.tpl": "ptf ~\n~A         ~ ~b         ~ ~tied      ~ ~fixed     ~\n",
            "out.ins": "pif ~\nl1 !o1! !o2! !o3! !o4!\n",
            "run.sh": "cp model.in model.out\n",
        },
    )
    return path


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def build_model(directory, *commands, **options):
    defaults = {
        "templates": [FilePair("in.tpl", "model.in", "case.pst, line 8")],
        "instructions": [FilePair("out.ins", "model.out", "case.pst, line 9")],
        "parameters": TABLE,
        "outputs": ["o1", "o2", "o3", "o4"],
    }
    return PestModel(directory, commands=commands or ["sh run.sh"], **defaults | options)


def test_ties_scales_offsets_prior_information_and_forecasts(directory):
    model = build_model(
        directory,
        outputs=["o4", "equation", "o3", "o2", "o1"],
        equations={"equation": {"a": 2.0, "b": -4.0}},
        forecasts=["o2"],
    )
    outputs, forecasts = model.fn(**ARGUMENTS)
    np.testing.assert_allclose(outputs, [10, 2 * np.log10(4) - 1, 25, -2, 4])
    assert forecasts == {"o2": -2}


@pytest.mark.parametrize(
    "commands",
    [
        ["./run.sh"],
        ["RUN.SH"],
        ['"sh run.sh"'],
        ["cp.exe model.in first", "C:\\tools\\CP.EXE first model.out"],
        ["cat <model.in >model.out 2> nul"],
        ["NAME=model.in && cat $NAME | cat > model.out"],
        ["cd Tools && cp ../model.in ../model.out"],
        ["cd .. && cp case/model.in case/model.out"],
        ["sh tools\\copy.SH"],
        ['".\\tools\\copy file.bat" unused'],
    ],
)
def test_command_lines_as_users_write_them(directory, commands):
    script = "#!/bin/sh\ncp model.in model.out\n"
    write_files(directory, {"Tools/Copy.sh": script, "Tools/copy file.bat": script})
    assert build_model(directory, *commands)(**ARGUMENTS).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("model.bat", "is the Windows file Model.bat, which cannot run"),
        ("solver-for-test > nul", "is the Windows file solver-for-test.exe"),
        ("absent-solver", "'absent-solver' is neither in .* nor on the PATH"),
    ],
)
def test_a_program_that_cannot_run_here_is_refused(directory, command, message):
    write_files(directory, {"Model.bat": "@echo off\n", "solver-for-test.exe": "MZ\0"})
    with pytest.raises(Misconfigured, match=message):
        build_model(directory, command)(**ARGUMENTS)


def test_windows_paths_reach_subdirectories_and_siblings(directory):
    write_files(directory.parent, {"Model/Input.dat": "old", "Model/data": "", "Other/data": ""})
    script = "test -f ../Model/data -a ! -e ../Other && cp ../Model/Input.dat results/Out.txt"
    write_files(directory, {"run.sh": script})
    model = build_model(
        directory,
        templates=[FilePair(".\\IN.TPL", "..\\model\\INPUT.DAT")],
        instructions=[FilePair("Out.Ins", "results\\out.TXT")],
    )
    assert model(**ARGUMENTS).tolist() == EXPECTED


def test_each_run_starts_from_the_users_files_and_leaves_them_unchanged(directory):
    script = (
        'test "$(cat state data/kept)" = 12 -a ! -e created -a ! -e scratch || exit 3\n'
        "cp model.in model.out; printf 9 > state; rm -r data; touch created; mkdir scratch\n"
    )
    write_files(directory, {"run.sh": script, "state": "1", "data/kept": "2"})
    files, model = read_files(directory), build_model(directory)
    assert [model(**ARGUMENTS).tolist() for _ in range(3)] == [EXPECTED] * 3
    assert read_files(directory) == files


def test_an_unmodified_file_is_copied_once(directory, temporary_directory):
    model, stamps = build_model(directory), []
    for _ in range(2):
        model(**ARGUMENTS)
        stamps += [(path, path.stat().st_ctime_ns) for path in temporary_directory.glob("*/run.sh")]
    assert stamps == [stamps[0]] * 2


def test_a_stale_output_is_never_read(directory):
    script = "if grep -q '^4' model.in; then cp model.in model.out; fi"
    write_files(directory, {"run.sh": script, "MODEL.OUT": "1 2 3 4\n"})
    model = build_model(directory, failures=directory / "out" / "failed")
    for _ in range(2):  # first the user's stale output, then that of the previous run
        with pytest.raises(ModelError, match=r"it wrote no model\.out"):
            model(**ARGUMENTS | {"a": 1.0})
        assert model(**ARGUMENTS).tolist() == EXPECTED
    assert len(list(directory.glob("out/failed/*/model.in"))) == 2


def test_a_failed_or_slow_command_fails_the_run(directory):
    with pytest.raises(ModelError, match="'false' ended with status 1"):
        build_model(directory, "sh run.sh", "false")(**ARGUMENTS)
    with pytest.raises(TimedOut, match=r"limit of 0\.05 s"):
        build_model(directory, "sleep 20", timeout=0.05)(**ARGUMENTS)


def test_a_growing_log_is_harmless_but_an_edited_file_interrupts(directory):
    write_files(directory, {"log.txt": "first\n", "notes.ipynb": "{}"})
    model = build_model(directory)
    write_files(directory, {"log.txt": "first\nsecond\n", "notes.ipynb": "[]"})
    assert model(**ARGUMENTS).tolist() == EXPECTED
    write_files(directory, {"run.sh": "exit 1"})
    with pytest.raises(Interrupted, match=r"run\.sh was changed"):
        pickle.loads(pickle.dumps(model))(**ARGUMENTS)


def test_the_fingerprint_covers_the_models_files_only(directory):
    def compute_fingerprint(texts, *commands):
        write_files(directory, texts)
        return build_model(directory, *commands, excluded=[Path("case.pst")]).hash_functions()

    fingerprints = [compute_fingerprint({})]
    unrelated = {"case.pst": "", "model.in": "", "model.out": "", "out/checkpoint.sqlite": ""}
    assert compute_fingerprint(unrelated) == fingerprints[0]
    fingerprints += [
        compute_fingerprint({"data/grid": "1"}),
        compute_fingerprint({"data/grid": "2"}),
        compute_fingerprint({"out.ins": "pif ~\nl1 !o2! !o1! !o3! !o4!\n"}),
        compute_fingerprint({}, "sh run.sh -v"),
    ]
    assert len(set(fingerprints)) == 5


def test_the_copy_is_removed_with_the_model(directory, temporary_directory):
    model = build_model(directory)
    model(**ARGUMENTS)
    assert len(list(temporary_directory.iterdir())) == 1
    del model
    gc.collect()
    assert not list(temporary_directory.iterdir())


@pytest.mark.slow
def test_the_copy_is_removed_after_its_process_is_killed(directory, temporary_directory):
    code = "import os, pickle, sys; m, a = pickle.load(sys.stdin.buffer); print(m(**a), flush=True)"
    process = subprocess.run(
        [sys.executable, "-c", f"{code}; os.kill(os.getpid(), 9)"],
        input=pickle.dumps((build_model(directory), ARGUMENTS)),
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        capture_output=True,
    )
    assert b"25." in process.stdout
    deadline = time.monotonic() + 20
    while list(temporary_directory.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ({}, {"templates": [FilePair("no.tpl", "x", "case.pst, line 8")]}, "line 8: Cannot read"),
        ({}, {"templates": [FilePair("in.tpl", "C:\\x", "a.pst, line 8")]}, "line 8: .* absolute"),
        ({}, {"outputs": ["o1", "o2", "o3"]}, "out.ins, line 2: .* no observation 'o4'"),
        ({}, {"forecasts": ["o5"]}, "No instruction file reads the observation 'o5'"),
        ({"in.tpl": "ptf ~\n~a   ~"}, {}, "No template holds .* 'b', 'tied', 'fixed'"),
        ({"out.ins": "pif ~\nl1 !o1!\nl1 !O1!"}, {}, "line 3: .* already read in out.ins, line 2"),
        (
            {"other.tpl": "ptf ~\n"},
            {"templates": [FilePair("in.tpl", "x"), FilePair("other.tpl", "X")]},
            "Both in.tpl and other.tpl write X",
        ),
    ],
)
def test_files_that_disagree_are_refused_before_any_run(directory, texts, options, message):
    write_files(directory, texts)
    with pytest.raises(rd.InputError, match=message):
        build_model(directory, **options)


def test_unused_names_are_accepted_on_request(directory):
    write_files(directory, {"in.tpl": "ptf ~\n~a        ~ 1 2 3"})
    model = build_model(directory, outputs=["o3", "o1"], allows_unused=True)
    assert model(**ARGUMENTS).tolist() == [2, 4]


def test_a_narrow_field_is_noted(directory):
    assert build_model(directory).notes == ()
    write_files(directory, {"in.tpl": "ptf ~\n~b      ~ ~tied    ~ ~fixed~\n~a~"})
    (note,) = build_model(directory).notes
    assert note.startswith("in.tpl, line 3: the field of 'a' holds fewer")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": 1.0}, "needs a value for 'vector'"),
        (ARGUMENTS | {"b": 1.0}, "has no parameter 'b'"),
        (ARGUMENTS | {"vector": np.ones(2)}, r"shape \(2,\), but must have \(1,\)"),
    ],
)
def test_wrong_arguments_are_refused(directory, arguments, message):
    with pytest.raises(rd.InputError, match=message):
        build_model(directory)(**arguments)
