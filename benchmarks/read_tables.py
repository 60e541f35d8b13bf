"""CPU time to read a million rows of a table or of an output, and one small output."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from pathlib import Path
from statistics import median

from _common import print_figures

import retrodict as rd

PROJECT = """
model.python = "model.py:predict"
parameters.a = { prior = "normal", mean = 0, sd = 1 }
noise.sd = 1
[data]
file = "table.txt"
observed = "head"
"""
NUMBER_INPUT = 'inputs = ["time"]'
DATE_INPUT = 'inputs.time = { column = "time", since = 2020-01-01 }'
SMALL_ROWS, SMALL_REPEATS = 20, 2000


def measure_cpu_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the time of one call: the median of `repeats`."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        seconds.append(time.process_time() - start)
    return median(seconds)


def write_rows(path: Path, heading: str, form: str, times: Iterable[object]) -> None:
    rows = (form.format(time, 20 + index % 977 / 100) for index, time in enumerate(times))
    path.write_text("\n".join([heading, *rows, ""]))


def measure_tables(directory: Path, row_count: int) -> dict[str, float]:
    (directory / "model.py").write_text("def predict(a, time):\n    return a + time\n")
    dates = [datetime(2020, 1, 13) + timedelta(minutes=i) for i in range(row_count)]
    cases = {
        "csv": ("time,head", "{},{:.3f}", range(row_count), NUMBER_INPUT),
        "spaces": ("time head", "{:8} {:9.3f}", range(row_count), NUMBER_INPUT),
        "quoted": ("time,head", '"{}","{:.3f}"', range(row_count), NUMBER_INPUT),
        "iso_dates": ("time,head", "{},{:.3f}", dates, DATE_INPUT),
        "day_first_dates": ("time;head", "{:%d/%m/%Y %H:%M};{:.2f}", dates, DATE_INPUT),
    }
    seconds = {}
    for name, (heading, form, times, inputs) in cases.items():
        write_rows(directory / "table.txt", heading, form, times)
        (directory / "problem.toml").write_text(PROJECT + inputs)
        seconds[name] = measure_cpu_seconds(lambda: rd.read_problem(directory))
    return seconds


def measure_outputs(directory: Path, row_count: int, repeats: int) -> dict[str, float]:
    cases = {
        "numbers": ("", "{:8} {:12.5E}", {}),
        "column": ("HEADS", "{:8} {:12.5E}", {"after": "HEADS", "column": 2}),
        "named": ("well head", "W{} {:12.5E}", {"name": 1, "column": 2}),
        "csv": ("time,head", "{},{:.3f}", {"column": 2}),
    }
    seconds = {}
    for name, (heading, form, keywords) in cases.items():
        write_rows(directory / "output.txt", heading, form, range(row_count))
        output = rd.Output("output.txt", **keywords)
        seconds[name] = measure_cpu_seconds(lambda o=output: o.read(directory), repeats)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    row_count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        measure_tables(directory, SMALL_ROWS)  # imports the readers
        small = measure_outputs(directory, SMALL_ROWS, SMALL_REPEATS)
        print_figures(
            rows=row_count,
            table_seconds=measure_tables(directory, row_count),
            output_seconds=measure_outputs(directory, row_count, 1),
            small_output_microseconds={name: 1e6 * seconds for name, seconds in small.items()},
        )


if __name__ == "__main__":
    main()
