"""PEST's instruction language."""

import numpy as np
import pytest
from paths import DATA_DIRECTORY, needs_reference_data

import retrodict as rd
from retrodict.errors import Misconfigured, ModelError
from retrodict.models.external.pest.instructions import parse_instructions
from retrodict.models.external.pest.interpreter import OutputReader


def read_content(instruction_content, output_content, **options):
    """Return the observations by name."""
    file = parse_instructions(instruction_content, "a.ins")
    values = OutputReader(file, "a.out", **options).read_values(output_content)
    return dict(zip([item.name for item in file.observations], values, strict=True))


def read_text(instructions, output, **options):
    return read_content(f"pif ~\n{instructions}\n".encode(), output.encode(), **options)


@pytest.mark.parametrize(
    ("instructions", "output", "expected"),
    [
        ("L2 !A! !DUM! !b!", "9\n 1.5 text\t2.5", [1.5, 2.5]),
        ("~STEP 2~\n\nl1 !a!", "STEP 1\n1\nSTEP 2\n2\n", [2]),
        ("~x~ !a!\n~x~ !b!", "x 1 x 9\nx 2\n", [1, 2]),
        ("~ STEP~ ~STRAIN~ !a!", "STEP STRAIN 9\n STEP STRESS 8\n STEP STRAIN 3\n", [3]),
        ("l2 ~,~ !a!", "x,9\nnone\nx,8\nx,4\n", [4]),
        ("l1 w w !a!", "x y 3 4", [3]),
        ("l1 w w !a!", "  x 3 4", [3]),
        ("~OUT:~ w w w !a!", "OUT: 1 2 -3 4", [-3]),
        ("l1 !a! !b! !c!", "1,2 , 3,", [1, 2, 3]),
        ("l1 w w !a!", "1,2,3", [3]),
        ("l1 w !a! w !b!", "1, 2, 3", [2, 3]),
        ("l1 w !a!", "well,north 2.5", [2.5]),
        ("l1 t7 ~=~ !a!", "A = 1, A = 2", [2]),
        ("l1 t2 !a!", "1234 5", [34]),
        ("l1 [a]1:5 [b]6:10 [c]11:20", "1.2502.500-3.5", [1.25, 2.5, -3.5]),
        ("l1 [a]1:3 !b!", "1.02.0", [1, 2]),
        ("l1 (a)1:4 (b)12:12 !c!", "   1.5  -12.25,7", [1.5, -12.25, 7]),
        ("l1 (a)3:4", "x=-1.5", [-1.5]),
        ("l1 ~=~ !a! ~%~ !b! ~%~", "content=21.5% 3%", [21.5, 3]),
        ("l1 !dum! ~%~ !a! ~%~", "1% 2%", [2]),
        ("l1 !a! ~/~ !b!", "1/2", [1, 2]),
        ("l1 !a!\n& !b!\n  & ~%~ !c!", "1 2%3", [1, 2, 3]),
        ("~A~\n& ~B~ !a!", "A 9\nA B 1", [1]),
        ("l1 !a! !b! !c! !d!", "1.0D-3 1.0-100 -.5+101 2.d0", [1e-3, 1e-100, -0.5e101, 2]),
        ("l1 [a]1:10", "  1.0D+02 ", [100]),
        ("l1~=~!a!\r\nl1 !b!\r", "x=1\r\n2\r\n\x1a", [1, 2]),
    ],
)
def test_instructions_read_the_expected_numbers(instructions, output, expected):
    assert read_text(instructions, output) == dict(zip("abcd", expected, strict=False))


def test_additional_delimiters_separate_items():
    assert read_text("l1 w !a! (b)5:6", "1|2]^3|4", delimiters="|]^") == {"a": 2, "b": 3}


@pytest.mark.parametrize("text", ["*****", "NaN", "Infinity", "1_000", "1.2.3"])
def test_only_an_optional_observation_may_be_unreadable(text):
    values = read_text("l1 !a! !b!", f"{text} 2", optional_names={"a"})
    np.testing.assert_equal(values, {"a": np.nan, "b": 2})
    with pytest.raises(ModelError, match=r"a.ins, line 2: line 1 of a.out has .* observation 'a'"):
        read_text("l1 !a! !b!", f"{text} 2", optional_names={"b"})


@pytest.mark.parametrize(
    ("instructions", "output", "message"),
    [
        ("l1\nl2 !a!", "1\n2\n", "line 3: a.out ends after 2 lines, before line 3"),
        ("~HEAD~ !a!", "head 1\n", "marker 'HEAD', which it has only in another letter case"),
        ("~A~ ~B~ !a!", "A 1\nB 2\n", "ends after 2 lines, before a line with the marker 'A'"),
        ("l1 !a! ~,~ !b!", "1 2\n1,2", "line 1 of a.out has no marker ',' after column 1"),
        ("l1 !a!\n& !b!", "1  ", "line 3: line 1 of a.out ends before the observation 'b'"),
        ("l1 w w !a!", "1 2 ", "too few items for w"),
        ("l1 (a)1:2", "   5", "no item in columns 1:2"),
        ("l1 [a]1:3", "1 2", "has '1 2' for the observation 'a'"),
        ("l1 [a]5:9", "1", "has '' for the observation 'a'"),
        ("l1 !a! t1 !b!", "123 4", "t1 is out of range"),
    ],
)
def test_an_output_that_does_not_match_fails_with_both_lines(instructions, output, message):
    with pytest.raises(ModelError, match=message):
        read_text(instructions, output)


def test_a_comma_that_changes_what_w_reads_is_refused():
    with pytest.raises(Misconfigured, match=r"read 2 if w stops at a comma, and 4\.5 if it does"):
        read_text("l1 w w !a!", "cell (1,2,3) 4.5")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ptf ~", "line 1: expected 'pif'"),
        ("pif !", "line 1: '!' cannot be the delimiter"),
        ("pif ~\n!a!", "line 2: a line must begin with a marker"),
        ("pif ~\n& !a!", "line 2: & continues a line"),
        ("pif ~\nl1\n\nl1 ~x !a!", "line 4: a marker has no closing delimiter"),
        ("pif ~\nl1 ~~", "line 2: the marker ~~ is empty"),
        ("pif ~\nl0", "line 2: the number in 'l0'"),
        ("pif ~\n11 !a!", "line 2: '11' is not an instruction"),
        ("pif ~\nl1 !a", "line 2: '!a' is not an instruction"),
        ("pif ~\nl1 [a] 1:2", r"line 2: '\[a\]' is not an instruction"),
        ("pif ~\nl1 (a)5:2", "line 2: the columns of"),
        ("pif ~\nl1 [a]11:20\n& [b]1:10", "line 3: column 10 comes after column 20"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(content, message):
    with pytest.raises(rd.InputError, match=f"a.ins, {message}"):
        parse_instructions(content.encode(), "a.ins")


@needs_reference_data
def test_the_values_equal_those_that_pest_read():
    directory = DATA_DIRECTORY / "pest" / "instructions"
    values = read_content(*((directory / n).read_bytes() for n in ("out1.dat.ins", "out1.dat")))
    expected = dict(map(str.split, (directory / "out1.dat.obf").read_text().splitlines()))
    assert len(expected) >= 19
    for name, text in expected.items():
        assert values[name] == pytest.approx(float(text), rel=1e-6)


@needs_reference_data
@pytest.mark.parametrize(
    ("name", "delimiters", "expected"),
    [
        ("instructions/AOC_obs.txt", "", {"sum_mass0": 5.7103, "pal_bdrx27": 0.78}),
        ("secondary_markers/out1.dat", "", {"obs3_2": 1012443.579448908}),
        ("secondary_markers/out2.dat", "", {"obs1_1": 1962323.838381852}),
        ("secondary_markers/out3.dat", "|", {"obs1_1": 1, "obs3_2": 1012443.579448908}),
        ("secondary_markers/freyberg.mpenpt", "", {"part_status": 2, "part_time": 907.7018}),
    ],
)
def test_real_outputs_are_read(name, delimiters, expected):
    contents = [(DATA_DIRECTORY / "pest" / (name + end)).read_bytes() for end in (".ins", "")]
    assert read_content(*contents, delimiters=delimiters).items() >= expected.items()


def build_random_line(rng, prefix):
    """Return an instruction line and the output line that it reads, in pyEMU's subset."""
    separator = rng.choice([" ", "   ", ",", ", "])
    line = f"{prefix.upper()}:"
    items = [rng.choice([f"~{line}~", f"l1 ~{line}~"])]
    for index in range(rng.integers(1, 8)):
        name, text = f"{prefix}_{index}", f"{rng.normal() * 10.0 ** rng.integers(-9, 9):.9E}"
        first = len(line) + len(separator) + 1
        line += separator + text
        choices = [f"!{name}!", f"w !{name}!", "!dum!", f"[{name}]{first}:{len(line)}"]
        if "," in separator:
            items.append(rng.choice([*choices, f"~,~ !{name}!"]))
        else:
            items.append(rng.choice([*choices, f"({name}){first - 1}:{first + 2}"]))
    return " ".join(items), line


@pytest.mark.slow
def test_random_instructions_read_what_pyemu_reads(tmp_path):
    pyemu, rng = pytest.importorskip("pyemu"), np.random.default_rng(0)
    instructions, lines = zip(*(build_random_line(rng, f"r{i}") for i in range(500)), strict=True)
    paths = tmp_path / "a.ins", tmp_path / "a.out"
    for path, texts in zip(paths, [("pif ~", *instructions), lines], strict=True):
        path.write_text("\n".join(texts) + "\n")
    expected = pyemu.pst_utils.InstructionFile(paths[0]).read_output_file(paths[1])
    assert len(expected) > 1000
    assert read_content(*(path.read_bytes() for path in paths)) == expected.obsval.to_dict()
