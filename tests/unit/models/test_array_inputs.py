"""The files and template slots that hold a parameter's whole array."""

import io
from pathlib import Path

import numpy as np
import pytest

import retrodict as rd
from retrodict.models.external.array_inputs import ArrayInput
from retrodict.models.external.templates import Template

VALUES = {"k": np.random.default_rng(0).lognormal(0, 20, (2, 3, 4))}


def render_files(name, source):
    files = ArrayInput(Path(name), source).render_files(VALUES)
    return {path.as_posix(): io.BytesIO(content) for path, content in files.items()}


def test_each_layer_has_a_file_with_one_row_on_a_line_and_every_digit():
    files = render_files("arrays/k_{layer:02}.txt", "k")
    assert list(files) == ["arrays/k_01.txt", "arrays/k_02.txt"]
    np.testing.assert_array_equal([np.loadtxt(file) for file in files.values()], VALUES["k"])


def test_one_layer_is_written_in_the_format_of_numpy():
    np.testing.assert_array_equal(np.load(render_files("k.npy", "k[1]")["k.npy"]), VALUES["k"][1])


def test_a_keyword_block_has_short_lines_and_ends_with_a_slash():
    file = render_files("perm.inc", {"parameter": "k", "keyword": "PERMX"})["perm.inc"]
    first, *lines, last = file.read().decode().splitlines()
    assert (first, last) == ("PERMX", "/")
    assert max(map(len, lines)) <= 132
    np.testing.assert_array_equal(np.array(" ".join(lines).split(), float), VALUES["k"].ravel())


def test_a_template_begins_each_row_on_a_new_line():
    values = {"k": np.arange(6.0).reshape(2, 3)}
    assert Template("{{k:/row}}", "t").render_text(values) == "0.0 1.0 2.0\n3.0 4.0 5.0"
    assert Template("{{k:4.1f/2/row}}", "t").render_text(values) == " 0.0 1.0\n 2.0\n 3.0 4.0\n 5.0"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"k.txt": "kh"}, "'k.txt': there is no parameter 'kh'"),
        ({"k.txt": "k[2]"}, r"no entry \[2\]"),
        ({"k{layer}.txt": "k"}, "a file for each layer"),
        ({"k.txt": {"name": "k"}}, "the keys parameter and keyword"),
        ({"k.npy": {"parameter": "k", "keyword": "PERMX"}}, "only a text file"),
        ({"../k.txt": "k"}, "relative path"),
        (["k"], "must be a dictionary"),
    ],
)
def test_invalid_arrays_are_refused_before_a_run(arrays, message):
    with pytest.raises(rd.InputError, match=message):
        rd.Executable(["simulate"], arrays=arrays, output="out.txt")(k=np.ones((2, 3)))
