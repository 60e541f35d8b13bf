"""Seeds and entry points for fuzzing tables, outputs and templates.

An input's first byte chooses the options, and the rest is the file.
"""

import tempfile
from datetime import date
from pathlib import Path

import numpy as np

import retrodict as rd
from retrodict.models.external.names import match_names, validate_output_names
from retrodict.models.external.templates import Template
from retrodict.models.layout import Layout
from retrodict.project.observations import read_observations
from retrodict.project.sections import Section

_SCRATCH = tempfile.TemporaryDirectory(prefix="retrodict-fuzz-")
DIRECTORY = Path(_SCRATCH.name)
SINCE = date(2020, 1, 1)

# The keys of [data], with a file that they read.
TABLE_CASES = [
    ({"observed": "h"}, "Title\nt,h\ns,m\n1,2.5\n2,-9999\n3,dry\n# c\nMean,3\n"),
    ({"observed": 2, "inputs": {"t": 1}}, "3 2\n0.5 1.5D0\n1 NA\n2 1,234.5 # x\n"),
    ({"observed": "h", "inputs": ["t"]}, 't;h;"a\nb"\n0,5;1.234,5;x\n1;2;\nEND OF FILE\n'),
    (
        {"observed": "h", "inputs": {"t": {"column": "date", "since": SINCE}}},
        "date\ttime\th\n20d\t5s\t14n\n2020-01-02\t06:00\t1\n13/01/2020\t6:00 PM\t2\n",
    ),
    (
        {"observed": 4, "name": [1, 2], "day_first": True, "first_year": 1950},
        "MW1 15/01/20 12:00:00 0.25\n40123 2-Feb-2020 24:00:00 0.5 x\n",
    ),
    (
        {"observed": ["a", "b"], "name": {"column": ["d", "c"], "since": SINCE}, "missing": "x"},
        "| d | c | a | b |\n|---|---|---|---|\n| March 3, 2020 | 0630 | 1 | x |\n"
        "| 20200304 | 7:00 | 2 | 3 |\n",
    ),
    (
        {"observed": "h (m)", "where": {"site": "Mühle"}, "name": "t"},
        "site  t  h (m)\nMühle  2020-01-01T06:00+01:00  1\nW 2  2020-01-02 00:00:00Z  2\n",
    ),
    ({"observed": 1, "decimal": ","}, "2\n1,5\n<0,1\n#REF!\n"),
]
# The keywords of `rd.Output`, the data's names, and a file.
OUTPUT_CASES = [
    ({}, None, "*** A ***\n1.0D-3 1.0-100\n-1.5E+00-2.5E-01 ****\n(1 2 3)\n"),
    ({}, None, "1,,3,\n4,5,6,\n"),
    ({"column": 2}, None, 't,h\n2020-01-15 06:00:00,1.5\n"a, b",\n3,"1,012"\n'),
    ({"column": 3}, None, "a\tb\tc\n1\t\t3\nDRY 2 20 2.5\n1 2 1.5+2j\n"),
    ({"column": 2, "name": 1, "after": "H"}, ["a"], "H\n w h\n A 1\n B ***\n\nH\n A 1\n"),
    ({"column": 2, "after": "H", "until": "E", "last": True}, None, "H\n| 1 | 2 |\nE\n"),
    ({"on": "q"}, None, '{"q": 1.5}\nq (m3/s) = 2\nq,3\n'),
    ({"column": "h", "after": "S"}, None, "S t h\nA 1 2.0-3.0\nB 2 (3)\n\nx 1\n"),
    ({}, [("a", 1 / 3), ("b", 2)], "time,A,B\n0.3333,1,2\n2.000,3,4\n"),
    ({"column": "h", "name": ["s", "t"]}, [("a", SINCE)], "s;t;c;h\nA;01.01.2020;0:00;1,5\n"),
    ({"column": 4, "name": [1, 2]}, [("a", SINCE)], "A 01/01/2020 00:00:00 1.5\n"),
    ({"key": "r.h", "name": "r.t"}, [1.0], '{"r": [{"t": 1, "h": 2.5}, {"t": 2, "h": null}]}'),
    ({"key": "a.0", "index": [":", -1]}, None, '{"a": [[[1, 2], [3, NaN]], {"b": "\\""}]}'),
]
TEMPLATES = ["{{k}} {{ k:10.3E }}\r\n{{v:5.1f/2}}", "7{{k:+8.2f}},{{v[1]:.1D}}{{m[0, 1]:9g}}"]


def _build_seeds(texts: list[str]) -> dict[str, bytes]:
    return {
        f"{index}-{encoding}": bytes([index]) + text.encode(encoding)
        for index, text in enumerate(texts)
        for encoding in ("utf-8", "utf-16")
    }


TABLE_SEEDS = _build_seeds([case[-1] for case in TABLE_CASES])
OUTPUT_SEEDS = _build_seeds([case[-1] for case in OUTPUT_CASES])
TEMPLATE_SEEDS = _build_seeds(TEMPLATES)


def _write_case(data: bytes, cases: list[tuple]) -> tuple:
    (DIRECTORY / "file").write_bytes(data[1:])
    return cases[sum(data[:1]) % len(cases)]


def read_table_bytes(data: bytes) -> None:
    keys, _ = _write_case(data, TABLE_CASES)
    project = {"data": {"file": "file", **keys}, "noise": {"sd": 1}}
    read_observations(Section(DIRECTORY / "problem.toml", "", project))


def read_output_bytes(data: bytes) -> None:
    keywords, names, _ = _write_case(data, OUTPUT_CASES)
    names = validate_output_names(names) if names else ()
    entries = rd.Output("file", **keywords).read(DIRECTORY, names)
    if names:
        match_names(entries, names)


def fill_template_bytes(data: bytes) -> None:
    scale = (-10.0) ** (2 * sum(data[:1]) - 255 + len(data) % 2)
    values = {"k": 1.23456789 * scale, "v": np.array([0, -20, scale]), "m": np.eye(2)}
    template = Template(data[1:].decode(errors="surrogateescape"), "template")
    template.check_parameters(Layout.from_values(values))
    template.render_text(values).encode(errors="surrogateescape")
