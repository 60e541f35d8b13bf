"""Reading a simulator's output files."""

import json
from datetime import date, datetime

import h5py
import numpy as np
import pytest
import xarray as xr
from problems import make_shell_model

import retrodict as rd
from retrodict.errors import Misconfigured
from retrodict.models.external.names import validate_output_names
from retrodict.models.external.readers import read_predictions
from retrodict.models.external.subset import Subset
from retrodict.numerics.printed import estimate_resolution


def make_printing_model(tmp_path, *texts, names=None, **options):
    """A simulator whose output is the text with the number x."""
    for i, text in enumerate(texts):
        (tmp_path / f"{i}.0").write_text(text)
    return make_shell_model(tmp_path, f"cp {tmp_path}/$1 y", rd.Output("y", **options), names=names)


def read_output(tmp_path, content, file="y", names=None, **options):
    """Return the predictions from `content`, or from the existing `file` if that is None."""
    if content is not None:
        (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
    names = names and validate_output_names(names)
    return read_predictions(
        [rd.Output(file, **options)], tmp_path, names, np.zeros(0, bool)
    ).tolist()


def test_numbers_as_fortran_and_c_print_them(tmp_path):
    text = (
        "***** RESULTS *****\n"
        + "*" * 60
        + "\n 1.0D-3 1.0-100, 2.5+101\n-1.5E+00-2.5E-01 .5 7.\n1.0-100.5\n"
    )
    assert read_output(tmp_path, text) == [1e-3, 1e-100, 2.5e101, -1.5, -0.25, 0.5, 7, 1, -100.5]


@pytest.mark.parametrize(
    "bad", ["1 ******** 3", "1.5******** 3", "********", "1 -nan(ind) 3", "1 1.#INF00 3", "1 NaN 3"]
)
@pytest.mark.parametrize("column", [None, 2])
def test_an_overflow_fails_the_run_and_never_shifts_a_column(tmp_path, bad, column):
    with pytest.raises(ValueError, match="y, line 2"):
        read_output(tmp_path, f"1 2 3\n{bad}\n1 2 3\n", column=column)


LISTING = """Flow = 1.5 m3/s
HEADS at step 1
 well head
 A 1.0
 B 2.0

 balance 0.01
HEADS at step 2
 A 3.0

 B 4.0
END
Flow = 2.5 m3/s
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"after": "HEADS", "column": 2}, [1, 2, 3]),
        ({"after": "HEADS", "until": "END", "column": 2, "last": True}, [3, 4]),
        ({"on": "Flow"}, [1.5, 2.5]),
        ({"on": "Flow", "last": True}, [2.5]),
    ],
)
def test_markers(tmp_path, options, expected):
    assert read_output(tmp_path, LISTING, **options) == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("2024-01-15 3.25\n10-2 3.5", {"column": 2}, [3.25, 3.5]),
        ("1,,7.0,9.0", {"column": 3}, [7]),
        ("1;2,5", {"column": 2}, [2.5]),
        ("Q1 = 5.5\nQ (m3/s) = 2\nQ10 = 0", {"on": "Q"}, [2]),
        ("STEP 1\n5\nSTEP 10\n6", {"after": "STEP 1", "last": True}, [5]),
        ("1\n2\n*** ended after 12 steps ***\n" + "*" * 20, {}, [1, 2]),
    ],
)
def test_what_only_looks_like_a_number_or_a_marker(tmp_path, text, options, expected):
    assert read_output(tmp_path, text, **options) == expected


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("2 100.1234100.5678 8.0", 3, "run together"),
        ('A,"1,012"', 2, "may have a decimal comma"),
        ("w,q,h\nA,1,2\nB, north,1,2", 3, "4 fields under 3 headings"),
        ("1\t\t3\t4\n5\t\t7\t8", 3, "repeated tabs.*delimiter = "),
        ("t,h\n1,2\n2,\n3,4", 2, "line 3: '' in column 2"),
        ("t,h\n1,2\n2,dry", 2, "line 3: 'dry' in column 2"),
        ("t,h\n1,2\n2,(3)", 2, "line 3: '.3.' in column 2"),
        ("w,h\nA,\nB,2", 2, "line 2: '' in column 2"),
        ("w,h\nA,1\nB,", 2, "line 3: '' in column 2"),
        ("1,\n2,3", 2, "line 1: '' in column 2"),
        ("1,,3\n4,5,6", None, "line 1: a number is missing"),
        ("1 ****** 7 8", 3, "asterisks"),
        ("   1.5\n   2.5\n******", None, "line 3: asterisks"),
    ],
)
def test_fields_that_cannot_be_told_apart_fail_the_run(tmp_path, text, column, message):
    with pytest.raises(rd.ModelError, match=message):
        read_output(tmp_path, text, column=column)


@pytest.mark.parametrize("bad", ["NaN", "*******", "-inf"])
def test_only_a_number_that_is_needed_fails_the_run(tmp_path, bad):
    rows, line = f"A 1.5 {bad}\nB {bad}\nC −3.5 0\n", f"1.5 {bad} -3.5".replace(" *", "*")
    for text, column in [(rows, 2), (line, None), (f"1.5\n{bad}\n-3.5", None)]:
        model = make_printing_model(tmp_path, text, column=column)
        assert Subset(model, np.array([True, False, True]))(x=0).tolist() == [1.5, -3.5]
        for present in ([False, True, True], [True, True, True, False]):
            with pytest.raises(rd.ModelError, match=r"y, line \d"):
                Subset(model, np.array(present))(x=0)
    assert read_output(tmp_path, rows + "B 7", name=1, column=2, names=["c", "a"]) == [-3.5, 1.5]
    with pytest.raises(rd.ModelError, match="y, line 2"):
        read_output(tmp_path, rows, name=1, column=2, names=["b"])


def test_a_lost_row_does_not_pass_for_an_unobserved_one(tmp_path):
    full_model = make_printing_model(tmp_path, "A 1\nB 2\nC 3", "A dry\nB 2\nC 3", column=2)
    model = Subset(full_model, np.array([True, True, False]))
    assert model(x=0).tolist() == [1, 2]
    with pytest.raises(rd.ModelError, match="2 values, but 3 elsewhere"):
        model(x=1)


@pytest.mark.parametrize("until", [None, "END"])
@pytest.mark.parametrize(
    "rest", [" well head\n\n balance 0.01", " not converged\n\nDRAWDOWNS\n A 1.5\n B 2.5"]
)
def test_a_missing_table_takes_no_later_number(tmp_path, rest, until):
    with pytest.raises(rd.ModelError, match="no number in column 2 directly below 'HEADS'"):
        read_output(tmp_path, f"HEADS\n{rest}", after="HEADS", until=until, column=2)


def test_a_table_that_begins_otherwise_than_before_stops_the_inversion(tmp_path):
    table = "HEADS\n\n well head t={}\n ---\n\n A {}\n B 2\n\n elapsed 3"
    texts = table.format("1s", 1), table.format("2s", 5), "HEADS\n elapsed 3\n steps 7"
    model = make_printing_model(tmp_path, *texts, after="HEADS", column=2)
    assert [model(x=0).tolist(), model(x=1).tolist()] == [[1, 2], [5, 2]]
    with pytest.raises(Misconfigured, match=r"with 'elapsed' in another.*Give until"):
        model(x=2)


def test_rounding_is_measured():
    np.testing.assert_allclose(estimate_resolution(np.array([1.2345e3, -6.7891e-2])), [0.1, 1e-6])
    np.testing.assert_allclose(estimate_resolution(np.array([123.45, 0.07, 0])), [0.01] * 3)
    assert not estimate_resolution(np.sqrt([2.0, 3])).any()


@pytest.mark.parametrize(
    ("row", "expected"),
    [("DRY 2 20 2.5", None), ("2 (!) 20 2.5", None), ("2 20 2.5 DRY", 2.5), ("B 20 2.5", 2.5)],
)
def test_a_stray_word_does_not_shift_a_column(tmp_path, row, expected):
    (tmp_path / "out").write_text(f"1 10 1.5\n{row}\n3 30 3.5\n")
    first, middle, last = (value for _, value in rd.Output("out", column=3).read(tmp_path))
    assert (first, last) == (1.5, 3.5)
    assert middle == expected if expected else "line 2: an extra word" in middle.cause


@pytest.mark.parametrize("options", [{}, {"on": "HEAD"}])
def test_a_stray_word_in_a_table_of_one_row_shows_against_other_runs(tmp_path, options):
    texts = [options.get("on", "") + row for row in (" 1 10 1.5", " DRY 2 20 2.5", " 3 30 3.5 OK")]
    model = make_printing_model(tmp_path, *texts, column=3, **options)
    assert [model(x=0), model(x=2)] == [1.5, 3.5]
    with pytest.raises(rd.ModelError, match="line 1: an extra word"):
        model(x=1)
    (model := make_printing_model(tmp_path, *texts, column=3, **options))(x=1)
    with pytest.raises(Misconfigured, match="fewer words before column 3"):
        model(x=0)
    with pytest.raises(rd.ModelError, match="line 4: an extra word"):
        read_output(tmp_path, "STEP\n1 10 1.5\nSTEP\n(!) 2 20 2.5", after="STEP", column=3)


@pytest.mark.parametrize("number", ["1.5 + 2.0i", "1.5e0 -2.0i", "1.5+2j"])
def test_a_printed_complex_number_is_refused(tmp_path, number):
    with pytest.raises(rd.InputError, match="line 1: a number is complex"):
        read_output(tmp_path, f"7 {number}\n", column=2)


def test_a_readers_complex_value_is_refused(tmp_path):
    model = make_shell_model(
        tmp_path, "", output=lambda _: {"a": np.complex128(1 + 1j)}, names=["a"]
    )
    with pytest.raises(rd.InputError, match="complex"):
        model(x=0)


PROBES = "# Probe 0 (0 0 0)\n#  Probe 0\n#  Time\n0.1 (1.5 2.5 3.5)\n0.2\t(1.6 2.6 3.6)\n"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (
            "time,head\n2020-01-15 06:00:00,30.48\n2020-01-15 12:00:00,30.61",
            {"column": 2},
            [30.48, 30.61],
        ),
        ("2020-01-15 06:00:00,30.48", {"column": 2}, [30.48]),
        ("Well 1,1.5,30.48\nWell 2,1.6,30.61", {"column": 3}, [30.48, 30.61]),
        ('"a, b",1.5\n# run 2,7\n"c = 1",2.5', {"column": 2}, [1.5, 2.5]),
        ("a\tb\tc\td\n1\t2\t3\t4\n5\t\t7\t8", {"column": 3}, [3, 7]),
        ("a\tb\tc\td\n1\t\t3\t4\n5\t\t7\t8", {"column": 3}, [3, 7]),
        ("1\t\t2\t\t3\n4\t\t5\t\t6", {"column": 3}, [3, 6]),
        ("\t1\t2\n\t4\t5", {"column": 2}, [2, 5]),
        ("1,\t2,\t3", {"column": 2}, [2]),
        ("1;2,500\n2;3,250", {"column": 2}, [2.5, 3.25]),
        ("t;h\n1;2.500\n2;3.250", {"column": "h"}, [2.5, 3.25]),
        ('A,"1,012.25"', {"column": 2}, [1012.25]),
        ("| A | 1.5 |\n| B | 2.5 |", {"column": 2}, [1.5, 2.5]),
        ("t = 1, h = 2.5\nt = 2, h = 3.5", {"column": 4}, [2.5, 3.5]),
        ("A 1,2", {"column": 2, "delimiter": " "}, [1]),
        ("1,2,3,\n4,5,", {}, [1, 2, 3, 4, 5]),
        ("MW1 15/01/2020 12:00:00 0.25", {"column": 4}, [0.25]),
        ('"Well 1" 0.25', {"column": 2}, [0.25]),
        (PROBES, {"column": 4}, [3.5, 3.6]),
        (PROBES, {}, [0.1, 1.5, 2.5, 3.5, 0.2, 1.6, 2.6, 3.6]),
        ("1 ((1 2 3) ( 4 5 6 ))", {"column": 6}, [5]),
        ("[1.5, 2.5]", {}, [1.5, 2.5]),
        ('{"steps": 7, "peak": 1.5, "low": [2, 3]}', {"on": "peak"}, [1.5]),
        ("\x1b[32mpeak\x1b[0m 1.5", {"on": "peak"}, [1.5]),
        ("Time\tU\n0.1\t(1 2 3)", {"column": 3}, [2]),
        ("w,h\nA,1\nEnd,", {"column": 2}, [1]),
        ("Created in January, 2020\nA 2.5\nB 3.5", {"column": 2}, [2.5, 3.5]),
        ("peak,1.5", {"on": "peak"}, [1.5]),
        ("force (1 2 3) (4 5 6)", {"on": "force", "column": 2}, [2]),
        ("# Time\t(fx fy fz)\n1\t(2 3 4)\n2\t(5 6 7)", {"column": "fz"}, [4, 7]),
        ("t h q\n1 2.0E+00-3.0E+00\n2 4.0E+00 5.0E+00", {"column": "q"}, [-3, 5]),
        ("run 7\nt,a,b\ns,m,m\n1,2,3\n2,4,5\n", {"column": ["b", "a"]}, [3, 2, 5, 4]),
        ("t,a,b\n1,2,3\n2,4,5\n", {"name": "t"}, [2, 3, 4, 5]),
        (LISTING, {"after": "step 1", "column": "head"}, [1, 2]),
        (LISTING, {"after": "well", "column": "head"}, [1, 2]),
    ],
)
def test_columns_do_not_shift(tmp_path, text, options, expected):
    assert read_output(tmp_path, text, **options) == expected


WIDE = "time,MW1,MW2,MW3\n0.3333333,1,2,0\n1.000000,3,4,NaN\n31.99999,5,6,0\n"
LONG = "site,time,head\nMW1,.333,1\nMW2,.333,2\nMW1,1.00,3\nMW2,1.00,4\nMW1,32.0,5\nMW2,32.0,6"
SITE_TIMES = [("mw2", 32), ("MW1", 1 / 3), ("MW2", 1)]


@pytest.mark.parametrize(
    ("text", "options", "names"),
    [
        (WIDE.replace("31.99999", "31.99999999999"), {}, SITE_TIMES),
        (WIDE, {"name": "time"}, [name[::-1] for name in SITE_TIMES]),
        (WIDE, {"name": 1, "column": ["MW1", "MW2"]}, [("MW2", 32), ("MW1", 0.333), ("MW2", 1)]),
        (LONG, {"name": ["site", "time"], "column": "head"}, SITE_TIMES),
        (LONG.replace(",", " "), {"name": [1, 2], "column": 3}, SITE_TIMES),
        (LONG.replace(",", ";").replace(".", ","), {"name": [1, 2], "column": 3}, SITE_TIMES),
        ("t,0.5,1.5\n1,1,4\n2,0,6", {"name": "t"}, [(2, 1.5), (1, 0.5), (1, 1.5)]),
        ("time,A,B,C\n1.0,1,4,6", {"name": "time"}, [("C", 1), ("A", 1), ("B", 1)]),
        ("Run 1,,,\ntime,A,B,C\n1.0,1,4,6", {}, ["C", "A", "B"]),
        ("Mu\u0308hle 6\nA 1\nB 4", {"name": 1, "column": 2}, ["Mühle", "A", "B"]),
        ("t,10,20\n1,1,4\n2,0,6", {}, [(20, 2), (10, 1), (20, 1)]),
        ("1.1 6\n1.10 1\n01 4", {"name": 1, "column": 2}, ["1.1", "1.10", "01"]),
        (
            "A 15/01/2020 06:00:00 1\nA 15/01/2020 00:00:00 4\nB 16/01/2020 00:00:00 6",
            {"name": [1, 2], "column": 4},
            [("B", "2020-01-16"), ("A", datetime(2020, 1, 15, 6)), ("A", date(2020, 1, 15))],
        ),
    ],
)
def test_data_are_matched_by_several_columns(tmp_path, text, options, names):
    assert read_output(tmp_path, text, names=names, **options) == [6, 1, 4]


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        (WIDE, [("MW1", 1.001)], r"nothing named \('MW1', '1.001'\). The nearest to 1.001 is 1$"),
        (WIDE, [("MW22", 1)], "Did you mean 'mw2'"),
        (WIDE, [("MW3", 1)], "line 3: 'NaN' in column 4"),
        ("t,A\n1.0,1\n2.0,2", [("A", 1.04)], "nothing named"),
        ("t,A\n0.1,1\n0.2,2", [("A", 0.14)], "nothing named"),
        ("t,A\n1234567,1", [("A", 1234568)], "nothing named"),
        ("t,A\n1.01,1\n2.00,2", [("A", 1.011), ("A", 1.012)], "does not tell the data"),
        ("t,A\n1.0,1\n1.0,2", [("A", 1)], "twice"),
        ("t,A\n01/02/2020,1", [("A", date(2020, 1, 2))], "day_first"),
    ],
)
def test_a_datum_without_a_row_is_named(tmp_path, text, names, message):
    with pytest.raises(rd.ModelError, match=message):
        read_output(tmp_path, text, names=names)


DOCUMENT = {
    "a.b": 7,
    "run": {"rows": [{"t": 1, "h": 2.5}, {"t": 2, "h": 3}], "wells": {"A": 1, "B": 2}},
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": "a.b"}, [7]),
        ({"key": "run.rows.h"}, [2.5, 3]),
        ({"key": "run.rows.-1.h"}, [3]),
        ({"key": "run.rows.h", "name": "run.rows.t", "names": [2.0]}, [3]),
        ({"key": "run.wells", "names": ["b", "a"]}, [2, 1]),
        ({"key": "run.well"}, "no key 'well'.*Did you mean 'wells'"),
        ({"key": "run.rows"}, "only numbers"),
    ],
)
def test_a_json_key(tmp_path, options, expected):
    if isinstance(expected, str):
        with pytest.raises(rd.ModelError, match=expected):
            read_output(tmp_path, json.dumps(DOCUMENT), **options)
    else:
        assert read_output(tmp_path, json.dumps(DOCUMENT), **options) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 10**5, "100 levels"),
        ('{"h": [1, null]}', "entry 1 is missing"),
        ('{"h": 1', "line 1"),
    ],
    ids=["deep", "null", "truncated"],
)
def test_faulty_json_fails_the_run(tmp_path, text, message):
    with pytest.raises(rd.ModelError, match=message):
        read_output(tmp_path, text, key="h")


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_a_netcdf_variable_is_unpacked_and_named_by_its_coordinates(tmp_path, engine):
    times = np.array(["2020-01-01", "2020-01-03"], "datetime64[ns]")
    dataset = xr.Dataset(
        {"head": (("time", "site"), [[1.5, 2.5], [3.5, np.nan]])},
        {"time": times, "site": ["A", "B1"]},
    )
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -5}
    dataset.to_netcdf(tmp_path / "y", engine=engine, encoding={"head": packing})
    options = {"variable": "head", "name": ["site", "time"]}
    for names in [("A", 2), ("B1", 0)], [("A", date(2020, 1, 3)), ("B1", date(2020, 1, 1))]:
        assert read_output(tmp_path, None, names=names, **options) == [3.5, 2.5]
    assert read_output(tmp_path, None, variable="head", index=[":", 0]) == [1.5, 3.5]
    with pytest.raises(rd.ModelError, match="entry 3 is missing"):
        read_output(tmp_path, None, variable="head")
    with pytest.raises(rd.ModelError, match="Did you mean 'head'"):
        read_output(tmp_path, None, variable="haed")


def test_hdf5_and_numpy_arrays(tmp_path):
    heads, times = np.array([[1.0, 2, 3], [4, 5, 6]]), np.float32([0.1, 0.2, 0.3])
    with h5py.File(tmp_path / "y.h5", "w") as root:
        root["run/head"], root["t"] = heads, times
    np.savez(tmp_path / "y.npz", **{"run/head": heads, "t": times})
    for file in ("y.h5", "y.npz"):
        options = {"variable": "run/head", "name": "t", "index": -1, "names": [0.3, 0.1]}
        assert read_output(tmp_path, None, file, **options) == [6, 4]
    np.save(tmp_path / "y.npy", np.asfortranarray(heads))
    assert read_output(tmp_path, None, "y.npy") == [1, 2, 3, 4, 5, 6]
    for array, message in [(heads * 1j, "real numbers"), (np.array([{}]), "Cannot read")]:
        np.save(tmp_path / "y.npy", array)
        with pytest.raises(rd.ModelError, match=message):
            read_output(tmp_path, None, "y.npy")


def test_options_that_are_not_set_leave_a_models_identity_unchanged():
    assert repr(rd.Output("y", column=2)) == (
        "Output(file='y', column=2, name=None, after=None, until=None, on=None, last=False)"
    )
    assert repr(rd.Output("y", key="a")) != repr(rd.Output("y", key="b"))


def test_patterns_in_files(tmp_path):
    for name in (
        "a.dat",
        "b.txt",
        "c[1].txt",
        "grid/deep/d.dat",
        "out/checkpoint.sqlite",
        "out/e.dat",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1\n")

    def list_files(directory):
        return {path.name: 1 for path in directory.rglob("*.*")} | {
            "count": len([*directory.rglob("*.*")])
        }

    files = ["run.sh", "**/*.dat", "c[1].txt"]
    names = ["a.dat", "d.dat", "c[1].txt", "count"]
    model = make_shell_model(tmp_path, "", list_files, files=files, names=names)
    assert model(x=0).tolist() == [1, 1, 1, 5]  # with run.sh and the log
    with pytest.raises(rd.InputError, match=r"'\*.nam', which matches nothing"):
        make_shell_model(tmp_path, "", files=["*.nam"])


PROBES = "".join(f"# Probe {i} (0.{i} 0.5 0.5)\n" for i in range(4)) + "# Probe 0 1 2 3\n# Time\n"
NESTED = (
    '{"h": {"A": {"10": 1, "20": 2}, "B": {"10": 3, "20": 4}}, "t": [5, 6], "g": {"A": [7, 8]}}'
)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (PROBES + "1 5 6 7 8\n2 9 10 11 12", {"column": "1"}, [6, 10]),
        (PROBES + "1 5 6 7 8\n2 9 10 11 12", {"names": [(3, 2)]}, [12]),
        ("0.1 (1 2 3)\n0.2 (7 8 9)", {"column": [2, 3]}, [1, 2, 7, 8]),
        ("| t | h | g |\n|---|---|---|\n| 1 | 2 | 3 |", {"column": [2, 3]}, [2, 3]),
        ("a|1|2\n|3|\nc|5|6", {"column": 2}, [1, 3, 5]),
        ("time,101,102\n1,2,3\n2,4,5", {"column": 2}, [2, 4]),
        ("t,h\n0,1\n1,2\nfinal,3", {"column": "h"}, [1, 2, 3]),
        ("name,h\na,1\nb,2\nc,4\nmax,3", {"column": "h"}, [1, 2, 4, 3]),
        (NESTED, {"key": "h", "names": [("B", 10)]}, [3]),
        (NESTED, {"key": "h.20"}, [2, 4]),
        (NESTED, {"key": "g", "name": "t", "names": [("A", 6)]}, [8]),
        ('{"A": 1, "B": 2}', {"key": ".", "names": ["B"]}, [2]),
    ],
)
def test_probes_borders_labels_and_nested_objects(tmp_path, content, options, expected):
    np.testing.assert_array_equal(read_output(tmp_path, content, **options), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t,h\n1,1.5\n2\n3,3.5", "line 3"),
        ("t h\n1 1.5\n2 dry\n3 3.5", "line 3"),
        ("1 1.5\n".encode("utf-16-le"), "byte-order mark"),
    ],
)
def test_an_unreadable_row_fails_with_its_cause(tmp_path, content, message):
    with pytest.raises(rd.ModelError, match=message):
        read_output(tmp_path, content, column=2)


def test_the_default_fill_value_of_a_packed_variable_is_missing(tmp_path):
    with h5py.File(tmp_path / "y", "w") as file:
        file["h"] = np.array([2, -32767], "i2")
        file["h"].attrs["scale_factor"] = 0.01
    with pytest.raises(rd.ModelError, match="entry 1 is missing"):
        read_output(tmp_path, None, variable="h")
