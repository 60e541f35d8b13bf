"""The benchmark tables match their records, and only a complete JSON line replaces a record."""

import importlib
import json
import shutil

import pytest
from paths import ROOT

FIGURES = {"worst_ratio": 1.234, "no_route_in_time": ["elliptic"]}


@pytest.fixture
def records(monkeypatch):
    """The module `benchmarks/records.py`."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("records")


@pytest.fixture
def checkout(records, tmp_path, monkeypatch):
    """A temporary copy of the records and the pages, to which `records` is redirected."""
    shutil.copytree(records.RECORD_DIRECTORY, tmp_path / "results")
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/figures.md"):
        shutil.copy(ROOT / page, tmp_path / page)
    monkeypatch.setattr(records, "ROOT", tmp_path)
    monkeypatch.setattr(records, "BENCHMARK_DIRECTORY", tmp_path)
    monkeypatch.setattr(records, "RECORD_DIRECTORY", tmp_path / "results")
    return tmp_path


def read_record(checkout):
    return json.loads((checkout / "results" / "routes.json").read_text("utf-8"))


def test_the_pages_match_the_records(records):
    for path, expected_text in records.render_pages().items():
        assert path.read_text("utf-8") == expected_text, "Run python benchmarks/records.py render"


def test_store_updates_the_record_and_the_table(records, checkout):
    (log_path := checkout / "run.log").write_text(f"progress\n{json.dumps(FIGURES)}\n")
    records.main(["store", "routes", str(log_path), "--version", "9.9", "--hardware", "test CPU"])
    expected_record = {"version": "9.9", "hardware": "test CPU", "note": "", "figures": FIGURES}
    assert read_record(checkout) == expected_record
    page = (checkout / "docs" / "figures.md").read_text("utf-8")
    assert "At most 1.23x" in page
    assert "| `routes.py` | 9.9 |" in page
    assert "`routes.py`: test CPU." in page


@pytest.mark.parametrize(
    ("output", "message"),
    [("", "not a JSON object"), ('{"worst_ratio": 1}', "no key 'no_route_in_time'")],
)
def test_store_rejects_incomplete_output(records, checkout, output, message):
    expected_record = read_record(checkout)
    (log_path := checkout / "run.log").write_text(output)
    with pytest.raises(SystemExit, match=message):
        records.main(["store", "routes", str(log_path)])
    assert read_record(checkout) == expected_record


def test_run_stores_the_last_line(records, checkout):
    (checkout / "routes.py").write_text(f"print({json.dumps(FIGURES)!r})")
    records.main(["run", "routes"])
    assert read_record(checkout)["figures"] == FIGURES


def test_run_keeps_the_record_of_a_skipped_script(records, checkout):
    expected_record = read_record(checkout)
    (checkout / "routes.py").write_text("print('Skipped: the reference data are missing.')")
    records.main(["run", "routes"])
    assert read_record(checkout) == expected_record
