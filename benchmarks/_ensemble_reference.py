"""Reference posteriors for `ensemble.py`, their cache, and the error of an answer against them."""

import json
import os
import time

import numpy as np
from _common import invert_unchecked

from retrodict.results.estimates import to_json_value

MAX_RHAT, MAX_FORECAST_DRAWS = 1.05, 4000


def store_entry(path, case, entry):
    """Write the dictionary `entry` and the data of `case` to `path`; return it as JSON values."""
    text = json.dumps(to_json_value(entry | {"data": case.data}))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(f".{os.getpid()}.partial")
    partial_path.write_text(text)
    partial_path.replace(path)
    return json.loads(text)


def load_or_compute(path, case, compute):
    """Return the dictionary stored at `path`, first storing `compute()` if it is missing.

    An entry that was computed for other data than those of `case` is replaced.
    """
    if path.exists():
        stored = json.loads(path.read_text())
        if len(stored["data"]) == len(case.data) and np.allclose(stored["data"], case.data):
            return stored
    return store_entry(path, case, compute())


def stack_variables(dataset, names):
    """Return the variables `names` of `dataset`, with shape (chains, draws, entries)."""
    arrays = [dataset[name].values for name in names]
    return np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=-1)


def compute_moments(parameters, forecasts):
    """Return the means and sds of the draws, whose last axis indexes the variables."""
    moments = {}
    for name, draws in (("parameter", parameters), ("forecast", forecasts)):
        rows = draws.reshape(-1, draws.shape[-1])
        moments |= {f"{name}_mean": rows.mean(axis=0), f"{name}_sd": rows.std(axis=0, ddof=1)}
    return moments


def sample_exactly(problem, seed, max_solves=70_000):
    """Return a result of split HMC on the full model, whose R-hat is at most `MAX_RHAT`.

    It is not trusted if `max_solves` ended the run before all the checks had passed.
    """
    result = invert_unchecked(
        problem, method="split-hmc", reduced=False, seed=seed, max_solves=max_solves
    )
    if result.trusted:
        return result
    if "max_solves" not in result.summary["reason"]:
        raise SystemExit(f"The reference is not trusted: {result.summary['reason']}.")
    has_converged = (result.summary["max_rhat"] or np.inf) <= MAX_RHAT
    return result if has_converged else sample_exactly(problem, seed, 3 * max_solves)


def compute_reference(case, seed):
    """Return the exact posterior's moments, and the forecasts' Monte Carlo errors in their sds."""
    from arviz_stats.base import array_stats

    start_time = time.process_time()
    result = sample_exactly(case.build_adjoint_problem(), seed)
    draws = stack_variables(result.posterior, case.prior)
    draw_count = draws.shape[0] * draws.shape[1]
    thinned = draws[:, :: -(-draw_count // MAX_FORECAST_DRAWS)]
    forecasts = np.array([case.run_batch(chain)[1] for chain in thinned])
    moments = compute_moments(draws, forecasts)
    series = np.moveaxis(forecasts, -1, 0)
    return moments | {
        "forecast_names": case.forecast_names,
        "mean_mcse": array_stats.mcse(series, method="mean") / moments["forecast_sd"],
        "sd_mcse": array_stats.mcse(series, method="sd") / moments["forecast_sd"],
        "draw_count": draw_count,
        "trusted": result.trusted,
        "cpu_seconds": time.process_time() - start_time,
    }


def pool_references(first, second):
    """Return the reference of the draws of two independent ones together."""

    def stack_values(key):
        return np.array([first[key], second[key]])

    pooled = first | {key: stack_values(key).sum() for key in ("draw_count", "cpu_seconds")}
    pooled["trusted"] = first["trusted"] and second["trusted"]
    weights = stack_values("draw_count") / pooled["draw_count"]
    for kind in ("parameter", "forecast"):
        means, sds = stack_values(f"{kind}_mean"), stack_values(f"{kind}_sd")
        pooled[f"{kind}_mean"] = weights @ means
        pooled[f"{kind}_sd"] = np.sqrt(weights @ (sds**2 + (means - weights @ means) ** 2))
    for key in ("mean_mcse", "sd_mcse"):
        pooled[key] = np.sqrt(weights**2 @ stack_values(key) ** 2)
    return pooled


def load_reference(case, cache_directory, max_mcse=np.inf):
    """Return the reference of `case` from `cache_directory`, computing it if it is missing.

    Independent inversions are added until the root-mean-square Monte Carlo error of the
    forecasts' means is at most `max_mcse` sds.
    """
    path = cache_directory / f"{case.name}-{case.data_index}-reference.json"
    reference = load_or_compute(path, case, lambda: compute_reference(case, seed=0))
    while compute_rms(reference["mean_mcse"]) > max_mcse:
        addition = compute_reference(case, seed=reference["draw_count"])
        reference = store_entry(path, case, pool_references(reference, addition))
    return reference


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def compute_errors(moments, reference):
    """Return the root-mean-square errors of `moments`, in the reference's sds.

    `mean_error` and `sd_error` are over the forecasts, and `error` is the root mean square of the
    two. `field_error` and `field_sd_error` are the same over the parameters.
    """

    def compute_error(kind, moment):
        key = f"{kind}_{moment}"
        return compute_rms(np.subtract(moments[key], reference[key]) / reference[f"{kind}_sd"])

    mean_error, sd_error = compute_error("forecast", "mean"), compute_error("forecast", "sd")
    return {
        "error": compute_rms([mean_error, sd_error]),
        "mean_error": mean_error,
        "sd_error": sd_error,
        "field_error": compute_error("parameter", "mean"),
        "field_sd_error": compute_error("parameter", "sd"),
    }
