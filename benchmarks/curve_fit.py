"""A three-parameter curve fit against emcee and NumPyro: whole processes, imports included.

A peer is tuned with hindsight. Untimed runs find how many steps each of its settings needs, and
the fastest setting counts. We are told only the target. Times are medians over five seeds.
"""

import compileall
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import _fits
import numpy as np
from _common import compute_min_ess, print_figures, time_call

import retrodict as rd

SEEDS = 5
EMCEE = [("StretchMove", 32, 100), ("DEMove", 256, 10), ("DEMove", 1024, 0)]  # and the burn-in
EMCEE += [("KDEMove", 128, 5), ("KDEMove", 256, 0), ("KDEMove", 512, 0)]
NUMPYRO = [(4, "sequential", False, 1000), (2, "parallel", True, 300), (4, "parallel", True, 300)]
NUMPYRO += [(1, "sequential", True, 300), (16, "vectorized", True, 200)]


def time_process(tool, options, *file):
    command = [sys.executable, _fits.__file__, tool, json.dumps(options), *file]
    return time_call(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))[0]


def collect_draws(tool, options):
    with tempfile.TemporaryDirectory() as directory:
        time_process(tool, options | {"seed": 0}, file := Path(directory) / "draws.npy")
        return np.load(file)


def measure_median_seconds(tool, options, seeds=SEEDS):
    return float(np.median([time_process(tool, options | {"seed": seed}) for seed in range(seeds)]))


def compute_exact_moments():
    """Return the means and sds by the midpoint rule, over at least 8 sd on either side."""
    axes = np.linspace(2.4, 3.7, 80), np.linspace(0.5, 1.1, 80), np.linspace(0.35, 0.75, 80)
    x = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    squares = (((_fits.predict_decay(*x.T[..., None]) - _fits.DATA) / _fits.SD) ** 2).sum(axis=1)
    weights = np.exp((squares.min() - squares) / 2)
    mean = np.average(x, axis=0, weights=weights)
    return mean, np.average((x - mean) ** 2, axis=0, weights=weights) ** 0.5


def measure_accuracy(draws):
    """Return the ESS, and the largest error of a mean or sd in Monte Carlo standard errors."""
    (mean, sd), ess = compute_exact_moments(), compute_min_ess(draws)
    errors = [(draws.mean((0, 1)) - mean) / sd, 2**0.5 * (draws.std((0, 1)) / sd - 1)]
    return {"ess": ess, "error": np.abs(errors).max() * ess**0.5}


def tune_peer(tool, settings, targets, pilot):
    """Return {target ESS: figures} for `tool`. The first of `settings` is its default."""
    rates = [
        compute_min_ess(collect_draws(tool, setting | {"steps": pilot(setting)})) / pilot(setting)
        for setting in settings
    ]
    figures = {}
    for ess in targets:
        sized = [
            setting | {"steps": int(ess / r) + 1}
            for setting, r in zip(settings, rates, strict=True)
        ]
        trial_seconds = [measure_median_seconds(tool, setting, 1) for setting in sized]
        best = sized[np.argmin(trial_seconds)]
        figures[ess] = {
            "default": trial_seconds[0],
            "seconds": measure_median_seconds(tool, best),
            "best": best,
        }
        figures[ess] |= measure_accuracy(collect_draws(tool, best))
        print(tool, ess, np.round(trial_seconds, 2), figures[ess], flush=True)
    return figures


def compare_with_peer(peer_figures, **options):
    median_seconds, xarray_seconds = (
        measure_median_seconds("retrodict", options),
        measure_median_seconds("retrodict", options | {"touch": True}),
    )
    figures = {
        "seconds": median_seconds,
        "with_xarray": xarray_seconds,
        **measure_accuracy(collect_draws("retrodict", options)),
    }
    print("retrodict", options, figures, flush=True)
    return peer_figures["seconds"] / median_seconds, {"ours": figures, "theirs": peer_figures}


def main():
    compileall.compile_dir(rd.__path__[0], quiet=1)  # as an installation does
    settings = [
        {"move": move, "walkers": walkers, "burn": burn, "vectorized": vectorized}
        for vectorized in (False, True)
        for move, walkers, burn in EMCEE
    ]
    emcee = tune_peer(
        "emcee", settings, (4000, 40_000), lambda setting: 200_000 // setting["walkers"]
    )
    settings = [dict(zip(("chains", "how", "dense", "burn"), row, strict=True)) for row in NUMPYRO]
    numpyro = tune_peer(
        "numpyro", settings, (100_000,), lambda setting: 40_000 // setting["chains"]
    )
    figures = {
        f"vs_emcee_{ess}": compare_with_peer(peer_figures, ess=ess)
        for ess, peer_figures in emcee.items()
    }
    figures["vs_numpyro"] = compare_with_peer(numpyro[100_000], ess=100_000, kind="jax")
    print_figures(
        **{key: ratio for key, (ratio, _) in figures.items()},
        details={key: details for key, (_, details) in figures.items()},
    )


if __name__ == "__main__":
    main()
