"""Logger and agency exports as the [data] of a project."""

import re
import tomllib

import numpy as np
import pytest

import retrodict as rd
from retrodict.project.observations import read_observations
from retrodict.project.sections import Section

SOLINST = """Serial_number:
1234567
Project ID:

LEVEL
UNIT: m
Offset: 0.000000 m
TEMPERATURE
UNIT: °C
Date,Time,ms,LEVEL,TEMPERATURE
1/13/2020,06:00:00 am,0,1.5,9.1
1/13/2020,12:00:00 pm,0,2.5,9.2
"""
HOBO = """"Plot Title: weir"
"#","Date Time, GMT+01:00","Level, m (S/N: 1)","Stopped (S/N: 1)"
1,01/13/20 06:00:00 AM,1.5,
2,01/13/20 07:10:02 AM,,Logged
3,01/13/20 12:00:00 PM,2.5,
"""
CAMPBELL = """"TOA5","weir","CR1000","1234","CR1000.Std.32","CPU:weir.CR1","5678","Hourly"
"TIMESTAMP","RECORD","Level"
"TS","RN","m"
"","","Avg"
"2020-01-13 06:00:00",0,1.5
"2020-01-13 07:00:00",1,"NAN"
"2020-01-13 08:00:00",2,-7999
"2020-01-13 12:00:00",3,2.5
"""
DIVER = """[Channel 1]
  Identification          =Level
  Range                   =17,500    m
[Data]
2
Date/time;Level;Temperature[°C]
2020/01/13 06:00:00;1,5;9,125
2020/01/13 12:00:00;2,5;9,250
END OF DATA FILE
"""
DIVER_MON = """[Channel 1]
  Reference level         =0.000 m
  Range                   =17.5 m
[Data]
2
2020/01/13 06:00:00.0      1.5      9.12
2020/01/13 12:00:00.0      2.5      9.25
END OF DATA FILE OF THE LOGGER
"""
RDB = """# The "level is provisional
agency_cd\tsite_no\tdatetime\ttz_cd\t1_00065\t1_00065_cd
5s\t15s\t20d\t6s\t14n\t10s
USGS\t01234567\t2020-01-13 06:00\tEST\t1.5\tA
USGS\t01234567\t2020-01-13 07:00\tEST\tIce\tP
USGS\t01234567\t2020-01-13 12:00\tEST\t2.5\tP
"""
SMP = "Spring  13/01/2020  06:00:00  1.5\n40123   13/01/2020  12:00:00  2.5\n"
EVENTS = """date time level temperature
2020-01-13 06:00 1.5 9.1
*** Battery changed at 3.1 V ***
2020-01-13 07:00 Pump 2 switched off
date time level temperature
2020-01-13 12:00 2.5 9.2
Total records: 2
"""


def read_data(tmp_path, text, keys, encoding="cp1252"):
    (tmp_path / "data.txt").write_bytes(text.encode(encoding))
    project = tomllib.loads(f'noise.sd = 1\n[data]\nfile = "data.txt"\n{keys}')
    return read_observations(Section(tmp_path / "problem.toml", "", project))


def list_reported_lines(observations):
    ranges = re.findall(r"data\.txt, line ([\d, -]*\d)", " ".join(observations.notes))
    spans = [span.split("-") for text in ranges for span in text.split(", ")]
    return sorted(line for span in spans for line in range(int(span[0]), int(span[-1]) + 1))


@pytest.mark.parametrize(
    ("text", "observed", "time", "keys", "reported_lines"),
    [
        (SOLINST, '"LEVEL"', '"Date"', "", []),
        (SOLINST, '"LEVEL"', '["Date", "Time"]', "", []),
        (SOLINST, 4, 1, "", [2, 10]),
        (HOBO, '"Level, m (S/N: 1)"', 2, "day_first = false\nfirst_year = 2000", [4]),
        (CAMPBELL, '"Level"', '"TIMESTAMP"', "", [3, 4, 6, 7]),
        (CAMPBELL, 3, 1, "", [1, 2, 3, 4, 6, 7]),
        (DIVER, '"Level"', '"Date/time"', "", [9]),
        (DIVER_MON, 3, 1, "", [2, 5, 8]),
        (RDB, '"1_00065"', '"datetime"', "", [3, 5]),
        (RDB, 5, 3, "", [2, 3, 5]),
        ("d,t,x\n20200113,6:00,1.5\n20200113,12:00,2.5", '"x"', '"d"', "", []),
        ("d,t,x\n2020-01-13 00:00,6:00,1.5\n2020-01-13 00:00,12:00,2.5", '"x"', '"d"', "", []),
        ("d,t,x\n2020-01-13,0600,1.5\n2020-01-13,1200,2.5", '"x"', '["d", "t"]', "", []),
        (SMP, 4, 2, "", []),
        (EVENTS, '"level"', '"date"', "", [3, 4, 5, 7]),
        ("when level\n2020-01-13 06:00 1.5\n2020-01-13 12:00 2.5", '"level"', '"when"', "", []),
        ("y,m,d,h,x\n2020,1,13,6,1.5\n2020,1,13,12,2.5", '"x"', '["y", "m", "d", "h"]', "", []),
        (
            "t,x\n20/01/13 6:00,1.5\n20/01/13 12:00,2.5",
            2,
            1,
            "year_first = true\nfirst_year = 1950",
            [1],
        ),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_export_gives_its_readings_and_reports_its_other_lines(
    tmp_path, text, observed, time, keys, reported_lines
):
    keys += f"\nobserved = {observed}\ninputs.t = {{ column = {time}, since = 2020-01-13 }}"
    observations = read_data(tmp_path, text, keys)
    assert observations.data.tolist() == [1.5, 2.5]
    assert observations.inputs["t"].tolist() == [0.25, 0.5]
    assert list_reported_lines(observations) == reported_lines


@pytest.mark.parametrize(
    ("text", "keys", "expected", "reported_lines"),
    [
        ("t,h\n1,dry\n2,3\n3,4", 'observed = "h"', [3, 4], [2]),
        ("w,h\nA,dry\nB,3\nC,4", 'observed = "h"', [3, 4], [2]),
        ("1 dry\n2 3\n3 4", "observed = 2", [3, 4], [1]),
        ("t,h\nstart,2\n1,3\n2,4", 'observed = "h"', [2, 3, 4], [2]),
        ("Well 7\n1 2\n3 4", "observed = 2", [2, 4], [1]),
        ("MW1 7.5\n101 2.5\n102 4.5", "observed = 2", [7.5, 2.5, 4.5], []),
        ("1 ERR 2\n2 5 3\n3 6 4", "observed = 3", [2, 3, 4], [1]),
        ("t,h\n1,2\n2,4\n\nMean,3", 'observed = "h"', [2, 4], [5]),
        ("w,h\nA,2\nB,4\nC,3\nAverage,3", 'observed = "h"', [2, 4, 3], [5]),
        ("w,h\nA,2\nB,4\nTotal,6", 'observed = "h"\nname = "w"', [2, 4, 6], []),
        ("w,h\n1,2\n2,4\nSpring,6", 'observed = "h"\nname = "w"', [2, 4, 6], []),
        ("t h note\n1 2 ok\n2 3\n3 4 pump off", 'observed = "h"', [2, 3, 4], []),
        ("t h\n1 2\n# 2 9\n3 4 x", 'observed = "h"', [2, 4], [3, 4]),
        ("h\n0.3\n-9999\n9999.9\n-999.25\n1e30", 'observed = "h"', [0.3], [3, 4, 5, 6]),
        ("h\n1001\n999\n998", 'observed = "h"', [1001, 999, 998], []),
        ("h\n-9000\n-9999", 'observed = "h"', [-9000, -9999], [3]),
        ("h\n1\n-9999", 'observed = "h"\nmissing = []', [1, -9999], []),
        ("h\n1\n-1\n<0.1\n-9999", 'observed = "h"\nmissing = [-1, "<0.1"]', [1], [3, 4, 5]),
        ("t,h\n0,1\n1,0", 'observed = "h"\nmissing = 0\ninputs = ["t"]', [1], [3]),
        ("w,h\nMühle,1\nMöhle,2", 'observed = "h"\nwhere.w = "Möhle"', [2], []),
        ("t,h\n1,2\nt,h,q\n2,3,0\n3,4,0", 'observed = "h"', [3, 4], [2]),
        ("time,10,20\n1,2,3\n2,3,4", "observed = 2", [2, 3], [1]),
        ("A 1 5 x\nA 2 6\nA 3 -1.1e35", "observed = 3", [5, 6], [1, 3]),
        ("t:h\n1:2", 'observed = "h"\ndelimiter = ":"', [2], []),
    ],
)
def test_every_row_is_used_or_reported(tmp_path, text, keys, expected, reported_lines):
    observations = read_data(tmp_path, text, keys)
    assert observations.data.tolist() == expected
    assert list_reported_lines(observations) == reported_lines


def test_an_unused_column_of_times_is_reported(tmp_path):
    keys = 'observed = "h"\ninputs.t = { column = "Date", since = 2020-01-01 }'
    (note,) = read_data(tmp_path, "Date,Time,h\n2020-01-01,0600,1", keys).notes
    assert note.endswith('give column = ["Date", "Time"].')


def test_a_sentinel_is_no_input(tmp_path):
    with pytest.raises(rd.InputError, match="line 3: '-9999' in column 't' stands for a missing"):
        read_data(tmp_path, "t,h\n1,2\n-9999,3", 'observed = "h"\ninputs = ["t"]')


def test_a_two_digit_year_lies_in_the_century_from_first_year(tmp_path):
    keys = 'observed = "h"\nfirst_year = 1950\ninputs.t = { column = "t", since = 1952-10-15 }'
    observations = read_data(tmp_path, "t,h\n15/10/52,1\n15/10/02,2", keys + "\nday_first = true")
    assert observations.inputs["t"].tolist() == [0, 18262]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("site,t,h\nB,32,6\nA,1,\nA,1,3", 'observed = "h"\nname = ["site", "t"]'),
        ("t;B;A\n1,0;;3\n32,0;6;", 'observed = ["B", "A"]\nname = "t"'),
        (
            "B 01/02/2020 00:00:00 6\nA 01/01/2020 00:00:00 3",
            "observed = 4\nday_first = true\nname = [1, { column = 2, since = 2019-12-31 }]",
        ),
        (
            "t,a,b\n1,3,\n32,,6",
            'observed = "b"\nname = [{ value = "B" }, "t"]\n[[data]]\nfile = "data.txt"\n'
            'observed = "a"\nname = [{ value = "A" }, "t"]',
        ),
    ],
)
def test_a_modflow_observation_file_is_matched_by_site_and_time(tmp_path, text, keys):
    (tmp_path / "data.txt").write_text(text)
    (tmp_path / "heads.tpl").write_text("time,A,B\n1.000000000000,3,{{k}}\n31.99999999999,5,6\n")
    (tmp_path / "problem.toml").write_text(
        '[model]\ncommand = ["cp", "in", "heads.csv"]\ntemplates.in = "heads.tpl"\n'
        'output = "heads.csv"\n[parameters]\nk = { prior = "normal", mean = 0, sd = 1 }\n'
        f'[noise]\nsd = 1\n[[data]]\nfile = "data.txt"\n{keys}'
    )
    problem = rd.read_problem(tmp_path)
    np.testing.assert_array_equal([problem.data, problem.model(k=1)], [[6, 3], [6, 3]])
