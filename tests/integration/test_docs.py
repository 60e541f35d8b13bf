"""The manual's examples run, and give the results that it states."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from monte_carlo import assert_moments
from paths import ROOT
from scipy import special, stats
from typer.testing import CliRunner

from retrodict.cli.commands import app
from retrodict.inference.strategies.faster_joint import FasterJointStrategy

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
CODE = {page: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}
# These pages spend longer in compiled code than in compilation.
OPTIMISED_PAGES = {"docs/how-to/fields.md", "docs/how-to/joint.md", "docs/tutorials/mesh.md"}

pytestmark = pytest.mark.usefixtures("without_png_encoding")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.optimised if page in OPTIMISED_PAGES else ())
        for page, blocks in CODE.items()
        if blocks
    ],
)
def test_code_runs_to_a_trusted_answer(page, tmp_path, monkeypatch):
    if page == "docs/tutorials/mesh.md":
        # On a busy machine the planner prefers joint reduction, which takes five times longer here.
        monkeypatch.setattr(FasterJointStrategy, "estimate_cost", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "docs" / "tutorials" / "plate.msh", tmp_path)
    names = {}
    for block in CODE[page]:
        exec(block, names)
    if "result = " in "".join(CODE[page]):  # any other page has its own assertions
        assert names["result"].trusted
        assert names["result"].summary["warnings"] == []


def compute_predator_log_density(logs, data):
    """Return the guide's log-posterior at rows of the logs of rates, initial values and levels."""
    rates, y, sigmas = np.split(np.exp(logs.T), [4, 6])

    def compute_slopes(y):
        return y * np.array([rates[0] - rates[1] * y[1], rates[3] * y[0] - rates[2]])

    squares = np.log(y / data[0, :, None]) ** 2
    for observed in data[1:]:
        for _ in range(10):  # Runge–Kutta steps of 0.1
            first = compute_slopes(y)
            second = compute_slopes(y + 0.05 * first)
            third = compute_slopes(y + 0.05 * second)
            y = y + (first + 2 * second + 2 * third + compute_slopes(y + 0.1 * third)) / 60
        squares += np.log(y / observed[:, None]) ** 2
    rate_scores = (rates.T - [1, 0.05, 1, 0.05]) / [0.5, 0.05, 0.5, 0.05]
    scores = np.hstack([rate_scores, logs[:, 4:] - np.log([10, 10, 0.4, 0.4])])
    misfit = (squares / sigmas**2 / 2 + len(data) * np.log(sigmas)).sum(axis=0)
    return logs[:, :4].sum(axis=1) - (scores**2).sum(axis=1) / 2 - misfit


@pytest.mark.slow
def test_the_diffrax_example_matches_importance_sampling():
    pytest.importorskip("diffrax")
    names = {}
    exec(re.search(r"```py\n(.*?)```", PAGES["docs/how-to/odes.md"], re.DOTALL)[1], names)
    posterior = names["result"].posterior
    draws = np.dstack([posterior[name] for name in ("rates", "initial", "noise_sigma")])
    logs = np.log(draws).reshape(-1, 8)
    # The draws only shape a wider proposal, whose weights come from an independent density.
    proposal = stats.multivariate_t(logs.mean(axis=0), 1.3 * np.cov(logs.T), df=6, seed=0)
    points = proposal.rvs(60_000)
    with np.errstate(all="ignore"):
        log_weights = compute_predator_log_density(points, names["data"]) - proposal.logpdf(points)
    weights = special.softmax(np.nan_to_num(log_weights, nan=-np.inf))
    assert 1 / (weights @ weights) > 10_000
    for index, values in enumerate(np.exp(points.T)):
        mean = weights @ values
        variance = weights @ (values - mean) ** 2
        kurtosis = weights @ (values - mean) ** 4 / variance**2
        assert_moments(draws[..., index], mean, variance, kurtosis=kurtosis)


@pytest.mark.parametrize(
    "page",  # the PEST tutorial has no project file, and is tested in test_pest_tutorial.py
    [
        page
        for page in PAGES
        if page.startswith("docs/tutorials/") and "`problem.toml`" in PAGES[page]
    ],
)
def test_a_tutorial_gives_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(
        r"^`(\S+)`\n```\w+\n(.*?)```", PAGES[page], re.DOTALL | re.MULTILINE
    ):
        Path(name).write_text(text, encoding="utf-8")
    for line in re.findall(r"^retrodict (.*)", PAGES[page], re.MULTILINE):
        invocation = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert invocation.exit_code == 0
    assert invocation.stdout.startswith("Trusted.")
    rows = {}
    for table in Path("out").glob("*.csv"):
        rows |= {
            row["name"]: row for row in csv.DictReader(table.read_text("utf-8-sig").splitlines())
        }
    claims = re.findall(r"^\| `(\S+)` \| (\S+) and (\S+) \|", PAGES[page], re.MULTILINE)
    assert claims
    for name, low, high in claims:
        assert float(low) < float(rows[name]["q05"]) < float(rows[name]["q95"]) < float(high)
