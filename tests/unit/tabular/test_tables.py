"""Reading tables in their common dialects."""

import re
from datetime import datetime
from zipfile import ZipFile

import numpy as np
import openpyxl
import pytest

import retrodict as rd
from retrodict.tabular.dates import DateOptions
from retrodict.tabular.rows import CHUNK_ROWS
from retrodict.tabular.sources import open_source
from retrodict.tabular.table import Table

EXPECTED = [[0.5, 10, 1200], [-0.04, np.nan, 1234.5]]
BY_NAME = {
    "plain": "time,head\n0.5,-0.04\n10,\n1200,1234.5\n",
    "windows": "\ufefftime,head\r\n0.5,-0.04\r\n10,NA\r\n1200,1234.5\r\n\r\n,\r\n",
    "german": "Zeit;x;y\n\n Time ;HEAD;\n0,5;-0,04;\n10;;\n1.200;1.234,5;\n;;\n",
    "titled": "Time and head\nwell 7, 2026\n\ntime\thead\nmin\tm\n0.5\t-0.04\n10\t\n1200\t1234.5\n",
    "commented": "# a test\n# time head\n0.5  -0.04 # first\n# pump off\n 10   nan\n1.2D3 1234.5\n",
    "quoted": '"note","time","head"\n"a, b",0.5,−0.04\n"c\nd",10,#N/A\n,"1,200","1,234.5"\n',
    "aligned": "well name   time   head\nW 1   0.5   -0.04\nW 2   10   -\nW 3   1200   1234.5\n",
    "heading in a comment": "# head is the head above datum\ntime,head\n# head,time\n"
    "0.5,-0.04 # x\n10,\n1200,1234.5\x1a",
    "aligned by tabs": "time\t\thead\n0.5\t\t-0.04\n10\t\tNA\n1200.000\t1234.5\n",
    "piped": "| time | head |\n|---|---|\n| 0.5 | -0.04 |\n| 10 | |\n| 1 200 | 1234.5 |\n",
}
BY_NUMBER = {
    "bare": "0.5 -0.04\n10 NA\n1200 1234.5\n\n\n",
    "comma comment": "# time (min), head (m)\n0.5 -0.04\n10 NaN\n1200 1234.5\n",
    "counted": "Well 7\n3\n0.5, -0.04\n10,\n1200, 1234.5\n",
    "rows and columns": "3 2\n0.5 -0.04\n10 NA\n1200 1234.5\n",
    "columns and rows": "Well\n2;3\n\n0,5;-0,04\n10;\n1200;1234,5\n",
    "decimal commas": "0,5 -0,04\n10 NA\n1200 1234,5\n",
    "numbered title": "Well 7\n0.5 -0.04\n10 NA\n1200 1234.5\n",
    "headed": "t;h\n0,5;-0,04\n10;\n1200;1234,5\n",
}


def open_table(path, keys, sheet=None, decimal=None, **date_options):
    source = open_source(path, sheet, decimal=decimal)
    return Table(source, keys, decimal=decimal, date_options=DateOptions(**date_options))


def read_columns(tmp_path, text, keys, encoding="utf-8", **options):
    (path := tmp_path / "table.csv").write_bytes(text.encode(encoding))
    table = open_table(path, keys, **options)
    return [table.read_numbers(key) for key in keys]


@pytest.mark.parametrize("name", BY_NAME)
def test_headed_tables(tmp_path, name):
    np.testing.assert_array_equal(read_columns(tmp_path, BY_NAME[name], ["time", "head"]), EXPECTED)


@pytest.mark.parametrize("name", BY_NUMBER)
def test_columns_by_number(tmp_path, name):
    np.testing.assert_array_equal(read_columns(tmp_path, BY_NUMBER[name], [1, 2]), EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_text_from_a_spreadsheet(tmp_path, encoding):
    text = "Température °C\n" + BY_NAME["plain"].replace(",", "\t")
    actual = read_columns(
        tmp_path, text.replace("head", "Höhe (µm)"), ["time", "höhe (µm)"], encoding
    )
    np.testing.assert_array_equal(actual, EXPECTED)


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["Pumping"],
        [],
        [None, "Time", "head "],
        [None, 0.5, -0.04],
        [None, 10],
        [None, 1200, 1234.5],
    ]:
        book.active.append(row)
    book.create_sheet("Empty")
    book.save(path := tmp_path / "table.xlsx")
    table = open_table(path, ["time", "head"])
    np.testing.assert_array_equal(
        [table.read_numbers("time"), table.read_numbers("head")], EXPECTED
    )
    assert table.locate_row(2).endswith("row 6")
    book.create_sheet("Notes").append(["x"])
    book.save(path)
    with pytest.raises(rd.InputError, match="the sheets 'Sheet', 'Notes'"):
        open_table(path, ["time"])
    assert open_table(path, [2], sheet="sheet").read_numbers(2)[0] == 0.5


@pytest.mark.parametrize(
    ("cell", "stored", "message"),
    [
        ("#DIV/0!", None, "row 3: '#DIV/0!' in column 'h' is a spreadsheet's error"),
        ("=B2", None, "row 3: the formula in column 'h' was never calculated"),
        ("=B2", b"><f>B2</f><v>0</v>", "never calculated"),
        ("=B2", b' t="str"><f>""</f><v></v>', None),
        ("#N/A", None, None),
    ],
)
def test_a_workbooks_errors_and_formulas_are_not_missing_values(tmp_path, cell, stored, message):
    book = openpyxl.Workbook()
    for row in [["t", "h"], [1, 2.5, "#REF!", "=A2"], [2, cell]]:
        book.active.append(row)
    book.save(tmp_path / "first.xlsx")
    with ZipFile(tmp_path / "first.xlsx") as old, ZipFile(path := tmp_path / "t.xlsx", "w") as new:
        for name in old.namelist():
            pattern = rb"><f>B2</f><v ?(/>|></v>)"
            new.writestr(name, re.sub(pattern, stored or rb"\g<0>", old.read(name)))
    table = open_table(path, ["t", "h"])
    if message is None:
        np.testing.assert_array_equal(table.read_numbers("h"), [2.5, np.nan])
    for method in (table.read_numbers, table.get_text) if message else ():
        with pytest.raises(rd.InputError, match=message):
            method("h")


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("t,s\ns,10^-3 m\n60,0.1\n120,0.2", "s", [0.1, 0.2]),
        ("1 2,5\n2 3,7", 2, [2.5, 3.7]),
        ("0,5 1,25\n1,5 2,75", 1, [0.5, 1.5]),
        ("101,2.5\nP1,3.5\nP2,4.5", 2, [2.5, 3.5, 4.5]),
        ("well,h\nA,\nB,2", "h", [np.nan, 2]),
        ("1,\n2,3.5\n3,4.5", 2, [np.nan, 3.5, 4.5]),
        ("\ufeffh\n−1.5\n−2.5", "h", [-1.5, -2.5]),
        ("well  x  y\nMW 1  2.5  7\nMW 2  3.5  8", 2, [2.5, 3.5]),
        ("3\n0.1\n0.3\n0.2", 1, [0.1, 0.3, 0.2]),
        pytest.param("600\n" + "0.5\n" * 600, 1, [0.5] * 600, id="a long count"),
        ("2 3\n1 5 6\n2 7 8", 2, [5, 7]),
        ("2,3,\n1,5,6\n2,7,8", 2, [5, 7]),
        ("2 points\n1 5\n2 7", 1, [1, 2]),
        ("2 ! rows to read\n1 5\n2 7", 1, [1, 2]),
        ("2 7\n3 5\n4 6", 2, [7, 5, 6]),
        ("1 2\n2 2.5\n3 3.5", 2, [2, 2.5, 3.5]),
        ("2 2\n3 5\n4 6", 2, "line 1 may be data, or a count of the 2 rows"),
        ("3\n2.2\n1.6\n1.1", 1, "line 1 may be data, or a count"),
        ("34 2\n0.1 5.5\n0.2 6.5\n0.3 7.5", 2, "line 1 may be data, or a count of the 3 rows"),
        ("#REF!,5\n2,6\n3,7", 1, "line 1: '#REF!'"),
        ("about 1,5\n2,6.5\n3,7", 1, "line 1: 'about 1'"),
        ("<0.1\n0.2\n0.3", 1, "line 1: '<0.1'"),
        ("well,h\nA,#DIV/0!\nB,2", "h", "line 2: '#DIV/0!'"),
        ("MW 1  2.5  7\nMW 2  3.5  8", 2, "within a name"),
        ("t;q\n1;1.234\n2;12.500\n3;980", "q", "line 2: the mark in '1.234'"),
    ],
)
def test_no_row_is_dropped_and_no_column_shifts(tmp_path, text, key, expected):
    if isinstance(expected, str):
        with pytest.raises(rd.InputError, match=expected):
            read_columns(tmp_path, text, [key])
    else:
        np.testing.assert_array_equal(read_columns(tmp_path, text, [key])[0], expected)


def test_the_decimal_key_settles_what_the_file_does_not(tmp_path):
    for text, key in [("t;h\n1;1,234\n2;2,500\n", "h"), ("1,234\n2,500\n", 1)]:
        with pytest.raises(rd.InputError, match='decimal = ","'):
            read_columns(tmp_path, text, [key])
        assert read_columns(tmp_path, text, [key], decimal=",")[0].tolist() == [1.234, 2.5]
    assert read_columns(tmp_path, "t;h\n1;1,234\n", ["h"], decimal=".")[0] == 1234
    assert read_columns(tmp_path, "t;h\n0,5;1,234\n", ["h"])[0] == 1.234


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,haed\n1,2\n", "no column 'head'.*Did you mean 'haed'"),
        ("time,head,head\n1,2,3\n", "line 1 has two columns"),
        ("time,head\n", "no data"),
        ("time,head\n1,2\n2,<0.1\n", "line 3: '<0.1'"),
        ("time,head\n1,<0.1\n2,3\n", "line 2: '<0.1'"),
        ("time,head\n1,2\n2,1_0\n", "line 3: '1_0'"),
        ("time,head\n1,2\n2,inf\n", "line 3: 'inf'"),
        ("time,head\n1,2\nhead,time\n3,4\n", "line 3 has other headings"),
        ("time,head\n1,2\n\ntime,flow\n3,4\n", "line 4 has other headings"),
        ('time,head,note\n1,2,"6 inch\n2,3,\n3,4,8"\n', "line 2: a quote is never closed"),
        ("site time head\nA 1 2\nWell north 2 3\nB 3 4\n", "line 3 has 4 cells"),
        ("time,head\n1,2\n#DIV/0!,3\n", "line 3: '#DIV/0!'"),
        ("time,head\n1,2,5\n", "line 2 has 3 cells"),
        ("time head x\n1 2 3\n2 3\n", "line 3 has 2 cells"),
        ("time;head\n1;2.5\n2;3,5\n", "line 3: '3,5'.*marks decimals"),
        ('time,head\n1,2\n2,"3\n3,4\n', "line 3: a quote is never closed"),
    ],
)
def test_an_error_names_its_line(tmp_path, text, message):
    with pytest.raises(rd.InputError, match=message):
        read_columns(tmp_path, text, ["time", "head"])


SURVEY = """Settlement plate 3;;;
Surveyor:;J. Doe;Job;4711

Date;Day;Settlement;Remark
;[d];[mm];
30.03.2024;1;2,7;
31.03.2024 12:00;2,5;7,7;rain
02.04.2024;4;15,5;
"""


def make_table(tmp_path, text, keys, **options):
    (path := tmp_path / "table.csv").write_text(text)
    return open_table(path, keys, **options)


@pytest.mark.parametrize("margin", ["", ";"])
def test_a_survey_with_dates_some_units_and_a_footer(tmp_path, margin):
    def make_survey(footer, *keys):
        return make_table(tmp_path, re.sub("(?m)^", margin, SURVEY + footer), ["settlement", *keys])

    table = make_survey("\nChecked by AB\nPage 1 of 1", "date")
    assert table.read_numbers("settlement").tolist() == [2.7, 7.7, 15.5]
    assert table.read_days("date").tolist() == [0, 1.5, 3]
    table = make_survey("Mean;;8,6\nChecked by AB")
    assert table.lines == [6, 7, 8]
    assert "line 5, 9-10," in table.notes[0]


@pytest.mark.parametrize("name", ["Settlement [mm]", "z"])
def test_a_title_is_not_offered_as_the_headings(tmp_path, name):
    with pytest.raises(rd.InputError, match="seem to be 'Date', 'Day', 'Settlement'"):
        make_table(tmp_path, SURVEY, [name])


@pytest.mark.parametrize(
    ("column", "day_first", "expected"),
    [
        ("2024-01-02|2024-02-01T06:00|", None, [1, 31.25, np.nan]),
        ("2024/1/2|2-Feb-2024|3 March 2024 18:00:00", None, [1, 32, 62.75]),
        ("02/01/2024|13/01/2024", None, [1, 12]),
        ("1/2/2024|1/13/2024 6:00 PM", None, [1, 12.75]),
        ("02/01/2024", False, [31]),
        ("02/01/2024", True, [1]),
        ("01/01/2024|02/01/2024", None, "line 3: '02/01/2024'.*day_first = true"),
        ("13/01/2024|01/14/2024", None, "line 3: '01/14/2024'.*not a date"),
        ("01.02.2024", False, [1]),
        ("01-02-2024", None, "day_first = true"),
        ("01.02.2024", None, "day_first = true"),
        ("Jan 2, 2024 12:00 AM|Wed, 3 Jan 2024 24:00|04JAN2024|20240105", None, [1, 3, 3, 4]),
        ("13/01/24", True, "two-digit year.*first_year = "),
        ("24/01/13", None, "year_first = true.*first_year = "),
        ("2024-01-02 25:00", None, "line 2: .*no valid time of day"),
        ("45293", None, "line 2: '45293'.*not a date"),
        ("2024-01-02T00:00Z", None, "time zone"),
    ],
)
def test_dates_become_days(tmp_path, column, day_first, expected):
    text = "when,h\n" + "".join(f'"{cell}",1\n' for cell in column.split("|"))
    table, since = make_table(tmp_path, text, ["when"], day_first=day_first), datetime(2024, 1, 1)
    if isinstance(expected, str):
        with pytest.raises(rd.InputError, match=expected):
            table.read_days("when", since)
    else:
        np.testing.assert_array_equal(table.read_days("when", since), expected)


@pytest.mark.parametrize(
    ("text", "key", "expected_seconds"),
    [
        ("d,t,ms,y\n2021/05/03,00:00:01,0,1\n2021/05/03,00:00:01,50,2", "d", [1, 1.05]),
        ("d,t,ms,y\n2021/05/03,12:00:01 am,500,1", ("d", "t", "ms"), [1.5]),
        ("d,t,half,y\n2021-05-03,01:00,AM,1\n2021-05-03,01:00,PM,2", "d", [3600, 46800]),
        ("d,t,y\n2021-05-03,15,1\n2021-05-03,130,2", ("d", "t"), [900, 5400]),
        ("d,y\n2021050301,1\n202105030130,2", "d", [3600, 5400]),
        ("d,y\n2021-05-03 01.30.05,1\n2021-05-03 01h30,2", "d", [5405, 5400]),
    ],
)
def test_times_of_day_in_several_columns_and_spellings(tmp_path, text, key, expected_seconds):
    table = make_table(tmp_path, text, ["y", *key])
    assert 86400 * table.read_days(key, datetime(2021, 5, 3)) == pytest.approx(expected_seconds)


def test_several_time_zones_are_reported(tmp_path):
    table = make_table(tmp_path, "d,tz_cd\n2021-11-07 01:00,EDT\n2021-11-07 01:00,EST", ["d"])
    table.read_days("d")
    assert "'tz_cd' has the time zones" in table.notes[0]


def test_case_distinguishes_otherwise_equal_headings(tmp_path):
    np.testing.assert_array_equal(read_columns(tmp_path, "t,T\n1,20\n", ["T", "t"]), [[20], [1]])


def test_a_total_that_begins_a_chunk_is_skipped(tmp_path):
    text = "well,y\n" + "".join(f"W{i},1\n" for i in range(CHUNK_ROWS - 1)) + "Total,7\n"
    assert set(read_columns(tmp_path, text, ["y"])[0]) == {1}
