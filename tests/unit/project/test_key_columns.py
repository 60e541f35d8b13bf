"""The columns of a project's table as the labels of its data."""

import numpy as np
import pandas as pd
import pytest

import retrodict as rd
from retrodict.results.data_groups import DataLayout

TABLE = """well,Date,depth (m),level,flow
007,2024-03-01 06:00,1.5,1.0,5
007,2024-03-02 06:00,1.5,,6
B2,2024-03-02 06:00,2.5,3.0,7
B2,2024-03-04 18:30,2.5,4.0,8
"""
DATES = ["2024-03-01 06:00", "2024-03-02 06:00", "2024-03-04 18:30"]


def read_observed(directory, data, table=TABLE, model='python = "model.py:predict"'):
    """Return the variable `data` of `observed_data` for a project whose `[data]` has `data`."""
    (directory / "table.csv").write_text(table)
    (directory / "model.py").write_text("def predict(k, **inputs):\n    return k\n")
    (directory / "problem.toml").write_text(
        f'[model]\n{model}\n[parameters]\nk = {{ prior = "normal", mean = 0, sd = 1 }}\n'
        f'[noise]\nsd = 1\n[data]\nfile = "table.csv"\n{data}\n'
    )
    problem = rd.read_problem(directory)
    groups = DataLayout.from_problem(problem).build_observed_groups(problem.likelihood)
    return groups["observed_data"].to_dataset()["data"]


def test_inputs_and_labels_follow_the_observed_rows(tmp_path):
    data = read_observed(
        tmp_path,
        'observed = "level"\nlabels = "well"\nconstants = { site = "north" }\ninputs = '
        '{ z = "depth (m)", t = { column = "Date", since = 2024-03-01, scale = 24 } }',
    )
    assert (data.dims, data.attrs["long_name"]) == (("data_dim_0",), "level")
    assert data["well"].values.tolist() == ["007", "B2", "B2"]
    assert data["site"].values.tolist() == ["north"] * 3
    assert (data["z"].values.tolist(), data["z"].long_name) == ([1.5, 2.5, 2.5], "depth (m)")
    np.testing.assert_allclose(data["t"], [6, 30, 90.5])
    assert list(data["Date"].to_index()) == list(pd.to_datetime(DATES))


@pytest.mark.parametrize("zone", ["", "+02:00"])
def test_a_key_without_duplicates_is_the_dimension(zone, tmp_path):
    table = "time,level\n" + "".join(f"{date}{zone},{i}\n" for i, date in enumerate(DATES))
    data = read_observed(tmp_path, 'observed = "level"\nlabels = "time"', table)
    assert data.dims == ("time",)
    assert data.sel(time=pd.Timestamp(DATES[2] + zone)) == 2


def test_a_wide_table_is_labelled_by_its_names_and_headings(tmp_path):
    data = read_observed(
        tmp_path,
        'observed = ["level", "flow"]\nname = ["well", "Date"]\nwhere = { "depth (m)" = 2.5 }',
        model='command = ["simulate", "{{k}}"]\noutput = { file = "out.csv", name = [1, 2, 3] }',
    )
    assert set(data.coords) == {"data_dim_0", "well", "Date", "depth_(m)", "source"}
    table = data.set_index(data_dim_0=["source", "Date"])
    assert table.sel(source="flow", Date=pd.Timestamp(DATES[2])) == 8
