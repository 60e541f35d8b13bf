"""Random tables and outputs, written in each supported dialect, are read back equal."""

import time
from contextlib import suppress
from datetime import datetime, timedelta
from random import Random

import numpy as np
import pytest

import retrodict as rd
from retrodict.models.external.names import match_names, validate_output_names
from retrodict.models.external.templates import Template
from retrodict.tabular.dates import DateOptions
from retrodict.tabular.sources import open_source
from retrodict.tabular.table import Table
from retrodict.tabular.text import decode_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
DELIMITERS = [",", ", ", ";", "\t", "|", " ", "   "]
SITES = ["MW1", "Mühle", "Spring", "40123", "Puits 3", "Señor, north", "B-2"]
DATE_FORMATS = {
    "%Y-%m-%d %H:%M:%S": {},
    "%Y-%m-%dT%H:%M": {},
    "%Y/%m/%d %H:%M": {},
    "%d.%m.%Y %H:%M": {"day_first": True},
    "%m-%d-%Y %H:%M": {"day_first": False},
    "%m/%d/%y %I:%M:%S %p": {"day_first": False, "first_year": 1980},
    "%y/%m/%d %H:%M": {"year_first": True, "first_year": 1980},
    "%d-%b-%Y %H:%M": {},
}
START = datetime(1999, 12, 1)
CASE_COUNT = 10  # for each delimiter


def write_random_table(random, path, delimiter, has_headings):
    """Return the keys of the site, date and head, the options for dates, and those columns."""
    is_spaced, row_count = delimiter.isspace() and delimiter != "\t", random.randint(1, 12)
    decimal = random.choice(".," if delimiter in ";\t" else ".")
    date_format, date_options = random.choice(list(DATE_FORMATS.items()))
    number_format = random.choice([".2f", ".4e", "+.5E"])
    sites = [random.choice(SITES) for _ in range(row_count)]
    dates = sorted(START + timedelta(minutes=m) for m in random.sample(range(10**5), row_count))
    heads = [format(random.uniform(-90, 90), number_format) for _ in range(row_count)]
    gaps = ["NA", "1.25"] if is_spaced else ["", "1.25"]
    columns = {
        "site": sites,
        "date": [date.strftime(date_format) for date in dates],
        "Höhe": [head.replace(".", decimal) for head in heads],
        "flow": [
            gaps[i == 0 or random.random() < 0.5].replace(".", decimal) for i in range(row_count)
        ],
    }
    order, quotes_all = random.sample(list(columns), len(columns)), random.random() < 0.2

    def format_row(cells):
        return delimiter.join(
            f'"{cell}"' if quotes_all or (delimiter.strip(" ") or " ") in cell else cell
            for cell in cells
        )

    lines = [format_row(row) for row in zip(*(columns[name] for name in order), strict=True)]
    lines.insert(random.randint(0, row_count), random.choice(["", "# pump 2 off, 12:00"]))
    lines = [format_row(order)] * has_headings + lines
    lines = ["Pumping test"] * random.randint(0, 1) + lines + ["End of file"] * random.randint(0, 1)
    path.write_bytes(random.choice(["\n", "\r\n"]).join(lines).encode(random.choice(ENCODINGS)))
    keys = [name if has_headings else order.index(name) + 1 for name in ("site", "date", "Höhe")]
    return keys, date_options, (sites, dates, [float(head) for head in heads])


@pytest.mark.parametrize("has_headings", [True, False])
@pytest.mark.parametrize("delimiter", DELIMITERS)
def test_random_tables_are_read_back(tmp_path, delimiter, has_headings):
    random, path = Random(f"{delimiter}{has_headings}"), tmp_path / "table"
    for _ in range(CASE_COUNT):
        keys, options, expected = write_random_table(random, path, delimiter, has_headings)
        table = Table(open_source(path), keys, date_options=DateOptions(**options))
        actual = (
            table.get_text(keys[0]),
            table.read_dates(keys[1]),
            table.read_numbers(keys[2]).tolist(),
        )
        assert actual == expected, decode_text(path.read_bytes())


@pytest.mark.parametrize("has_headings", [True, False])
@pytest.mark.parametrize("delimiter", DELIMITERS)
def test_random_outputs_are_read_back_by_order_and_by_name(tmp_path, delimiter, has_headings):
    random, path = Random(f"{has_headings}{delimiter}"), tmp_path / "y"
    for _ in range(CASE_COUNT):
        keys, options, (sites, dates, heads) = write_random_table(
            random, path, delimiter, has_headings
        )
        text = decode_text(path.read_bytes())
        entries = rd.Output("y", column=keys[2]).read(tmp_path)
        assert [value for _, value in entries] == heads, text
        names = validate_output_names(zip(sites[::-1], dates[::-1], strict=True))
        entries = rd.Output("y", column=keys[2], name=keys[:2], **options).read(tmp_path, names)
        assert match_names(entries, names) == heads[::-1], text


@pytest.mark.parametrize("time_format", ["{:.6g}", "{:.3f}", "{:.4E}", "{!r}"])
def test_random_times_match_their_rounded_form_in_a_wide_output(tmp_path, time_format):
    rng = np.random.default_rng(0)
    for _ in range(CASE_COUNT):
        times, heads = np.cumsum(rng.uniform(0.05, 3, 8)).tolist(), rng.normal(size=(8, 2)).tolist()
        rows = [f"{time_format.format(t)},{a},{b}" for t, (a, b) in zip(times, heads, strict=True)]
        (tmp_path / "y").write_text("\n".join(["time,A,B", *rows]))
        chosen = [(row, rng.integers(2)) for row in rng.permutation(8)[:5]]
        names = validate_output_names([("AB"[site], times[row]) for row, site in chosen])
        values = match_names(rd.Output("y").read(tmp_path, names), names)
        assert values == [heads[row][site] for row, site in chosen]


@pytest.mark.parametrize("form", ["{:12.5E}", " {:.5E}", " ({:.5E})", " x={:.5E},"])
def test_random_listings_are_read_back(tmp_path, form):
    rng = np.random.default_rng(0)
    for _ in range(CASE_COUNT):
        values = rng.normal(size=(rng.integers(1, 6), 3)) * 10.0 ** rng.integers(-30, 30)
        lines = ["".join(map(form.format, row)) for row in values]
        (tmp_path / "y").write_text("\n".join(["Step 1 of 2", "HEADS", *lines, "", "1 2 3 4 5 6"]))
        column = 4 if "=" in form else 2
        entries = rd.Output("y", after="HEADS", column=column).read(tmp_path)
        assert [value for _, value in entries] == [float(f"{x:.5E}") for x in values[:, 1]]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_short_texts_keep_their_letters(encoding):
    random = Random(0)
    words = ["Mühle", "°C", "µS/cm", "é", "Ångström", "–", "‰", "±", "ß", "m³/s", "€", "1.5", "h"]
    for _ in range(200):
        text = "1,2\n" * random.choice([0, 999]) + ";".join(
            random.choices(words, k=random.randint(1, 5))
        )
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "unit", ["1", " ", "*", "* a", ",", '"', "(", "{{", "{{ ", "1.", "1:", "1+", "#"]
)
def test_a_long_repetitive_line_takes_linear_time(tmp_path, unit):
    line = unit * (10_000 // len(unit)) + "?j"
    (path := tmp_path / "y").write_text(f"q h\n1 2\nq {line}\n{line}\n")
    readers = [
        lambda: Table(open_source(path), ["h"]).read_numbers("h"),
        lambda: rd.Output("y", column=2).read(tmp_path),
        lambda: rd.Output("y", on="q").read(tmp_path),
        lambda: Template(line, "t"),
    ]
    for read in readers:
        start = time.process_time()
        with suppress(rd.InputError):
            read()
        assert time.process_time() - start < 2
