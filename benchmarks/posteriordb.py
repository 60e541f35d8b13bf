"""Three models of posteriordb: accuracy, and whole processes against nutpie and NumPyro.

Every tool is asked for the same effective sample size, and all share one ODE solver. A peer is
tuned with hindsight: a pilot run of each setting gives the draws that it needs, and the fastest
setting counts. The peers also start near the main mode. Rates are medians over the seeds.
"""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import _posteriordb_runs
import numpy as np
from _common import compute_min_ess, print_figures, require_reference_data, time_call
from _posteriordb_problems import BUILDERS

import retrodict as rd

PILOT_DRAWS = 2000  # over all chains
PEER_SETTINGS = {
    "numpyro": [
        {"chains": 2, "warm_up": 400, "dense": True},
        {"chains": 2, "warm_up": 400, "dense": False},
    ],
    "nutpie": [
        {"chains": 2, "warm_up": 300, "low_rank": True},
        {"chains": 2, "warm_up": 300, "low_rank": False},
    ],
}
QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}


def compute_quantile_error(draws, content):
    """Return the largest error of a quantile, in Monte Carlo errors of the draws and reference.

    It compares the fraction of the draws below the reference's quantile with its probability.
    """
    from arviz_stats.base import array_stats

    errors = []
    for series, expected in zip(
        np.moveaxis(draws, -1, 0), content["reference"].values(), strict=True
    ):
        for key, probability in QUANTILES.items():
            ess = array_stats.ess(series, method="quantile", prob=probability)
            variance = probability * (1 - probability) * (1 / ess + 1 / content["draw_count"])
            errors.append(abs((series < expected[key]).mean() - probability) / np.sqrt(variance))
    return max(errors)


def measure_run(tool, model_file, options):
    """Return the seconds, the least ESS and the accuracy of one whole process."""
    with tempfile.TemporaryDirectory() as directory:
        output_file = Path(directory) / "draws.npy"
        arguments = [tool, model_file, json.dumps(options), output_file]
        command = [sys.executable, _posteriordb_runs.__file__, *arguments]
        seconds, _ = time_call(partial(subprocess.run, command, check=True))
        draws = np.load(output_file)
    figures = {"seconds": seconds, "ess": compute_min_ess(draws)}
    figures["ess_per_second"] = figures["ess"] / seconds
    figures["quantile_error"] = compute_quantile_error(draws, json.loads(model_file.read_text()))
    print(
        model_file.stem,
        tool,
        options,
        {k: round(float(v), 2) for k, v in figures.items()},
        flush=True,
    )
    return figures


def measure_seeds(tool, model_file, options, seed_count):
    runs = [measure_run(tool, model_file, options | {"seed": seed}) for seed in range(seed_count)]
    figures = {key: np.median([run[key] for run in runs]) for key in runs[0]}
    return figures | {
        "quantile_error": max(run["quantile_error"] for run in runs),
        "options": options,
    }


def tune_peer(tool, model_file, ess):
    """Return the setting of `tool` with the best pilot, with the draws that it needs for `ess`."""
    pilots = []
    for setting in PEER_SETTINGS[tool]:
        draws = PILOT_DRAWS // setting["chains"]
        figures = measure_run(tool, model_file, setting | {"draws": draws, "seed": 100})
        pilots.append(
            (figures["ess_per_second"], setting | {"draws": int(draws * ess / figures["ess"])})
        )
    return max(pilots, key=lambda pilot: pilot[0])[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(BUILDERS), default=list(BUILDERS))
    parser.add_argument("--ess", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    directory = require_reference_data("data/posteriordb")
    compileall.compile_dir(rd.__path__[0], quiet=1)  # as an installation does
    details, ratios = {}, {}
    for name in options.models:
        model_file = directory / f"{name}.json"
        settings = {"retrodict": {"ess": options.ess}}
        settings |= {tool: tune_peer(tool, model_file, options.ess) for tool in PEER_SETTINGS}
        runs = details[name] = {
            tool: measure_seeds(tool, model_file, setting, options.seeds)
            for tool, setting in settings.items()
        }
        best_rate = max(runs[tool]["ess_per_second"] for tool in PEER_SETTINGS)
        ratios[name] = runs["retrodict"]["ess_per_second"] / best_rate
    print_figures(
        vs_best_peer=min(ratios.values()),
        quantile_error=max(runs["retrodict"]["quantile_error"] for runs in details.values()),
        ratios=ratios,
        details=details,
    )


if __name__ == "__main__":
    main()
