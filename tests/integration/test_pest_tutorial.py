"""The PEST tutorial, with real MODFLOW 6."""

import re
import shutil

import numpy as np
import pytest
from command_line import invoke_cli
from paths import ROOT

import retrodict as rd

CASE_DIRECTORY = ROOT / "docs" / "tutorials" / "aquifer"
PAGE = (ROOT / "docs" / "tutorials" / "pest.md").read_text("utf-8")


def test_the_page_shows_the_files_of_a_valid_case():
    listings = re.findall(r"^`(\S+)`\n```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)
    assert len(listings) == 2
    for name, text in listings:
        assert (CASE_DIRECTORY / name).read_text("utf-8") == text
    assert len(rd.read_problem(CASE_DIRECTORY / "aquifer.pst").prior) == 102


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mf6"), reason="MODFLOW 6 is not on the PATH")
def test_the_commands_give_the_stated_forecasts(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(CASE_DIRECTORY, tmp_path / "aquifer"))
    for line in re.findall(r"^retrodict (.*)", PAGE, re.MULTILINE):
        assert "well_pumped" in invoke_cli(*line.split())
    forecasts = rd.load("out").summary["forecasts"]
    claims = re.findall(r"^\| `(\S+)` \| (\S+) and (\S+) \| (\S+)", PAGE, re.MULTILINE)
    assert len(claims) == 3
    for name, low, high, truth in claims:
        assert float(low) < forecasts[name]["q05"] < forecasts[name]["q95"] < float(high)
        assert abs(forecasts[name]["mean"] - float(truth)) < 3 * forecasts[name]["sd"]

    pytest.importorskip("pyemu")
    variables = {}
    exec(re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1], variables)
    assert list(variables["parameters"].columns) == variables["pst"].par_names
    assert 0 < variables["probability"] < 0.5
    # In the steady state, the river receives the recharge of 1 km², less what the well pumps.
    expected_flows = 300 - 1e6 * variables["parameters"].loc[:, "recharge"].values
    np.testing.assert_allclose(
        variables["observations"].loc[:, "flow_pumped"].values, expected_flows, atol=10
    )
