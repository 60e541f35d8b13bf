"""The geothermal slice: its demo, and the published data on 25 × 25 cells beside ES-MDA."""

import tempfile
import time
from pathlib import Path

import numpy as np
from _common import require_reference_data, run_demo
from _intercomparison import read_columns

import retrodict as rd
from retrodict.examples.reservoir_slice import FORECAST_TIMES, NOISE_SD, WEEK

CELLS, WORKERS = 25, 2
DATA_COLUMNS = {  # the published name, and its unit in SI
    "temperature": ("temperature_C", 1),
    "pressure": ("pressure_MPa", 1e6),
    "enthalpy": ("enthalpy_kJ_kg", 1e3),
}
PEER_STEP_COUNT, PEER_INFLATION_RATIO = 12, 30
FORECAST_COST = 3  # of both forecasts, in runs of the first year


def build_published_problem():
    """Return the problem with the published data."""
    path = require_reference_data("data/geothermal/slice") / "observations.csv"
    rows = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
    data = {
        name: unit * rows["observed"][rows["quantity"] == column]
        for name, (column, unit) in DATA_COLUMNS.items()
    }
    data |= {name: data[name].reshape(5, 5) for name in ("pressure", "enthalpy")}
    return rd.examples.geothermal_slice(cells=CELLS, data=data)


def read_true_forecasts():
    """Return the published truth of each forecast, shape (times, wells)."""
    rows = read_columns(require_reference_data("data/geothermal/slice") / "truth_production.csv")
    mask = np.isin(rows["time_weeks"].round(2), FORECAST_TIMES / WEEK)
    return {
        f"later_{name}": DATA_COLUMNS[name][1] * rows[DATA_COLUMNS[name][0]][mask].reshape(-1, 5)
        for name in ("pressure", "enthalpy")
    }


def get_draws(result):
    """Return the draws of the parameters and the forecasts by name, with one leading axis."""
    groups = result.posterior, result.forecasts
    arrays = {name: array.values for group in groups for name, array in group.items()}
    return {name: values.reshape(-1, *values.shape[2:]) for name, values in arrays.items()}


def summarise_bands(draws):
    """Return how many true values the 90% bands hold, and the middle well's bands at the end."""
    figures = {"inside": 0, "count": 0}
    for name, truth in read_true_forecasts().items():
        low, high = np.nanquantile(draws[name], [0.05, 0.95], axis=0)
        unit = DATA_COLUMNS[name.removeprefix("later_")][1]
        figures["inside"] += int(((low <= truth) & (truth <= high)).sum())
        figures["count"] += truth.size
        figures[name] = {
            key: values[-1] / unit
            for key, values in [("low", low), ("high", high), ("truth", truth)]
        }
    return figures


def compute_errors(draws, reference):
    """Return the RMS errors of means, in the sds of the `reference` draws, and of log sds."""
    errors = {}
    for label, names in [("field", ["log_k"]), ("forecast", ["later_pressure", "later_enthalpy"])]:
        values, exact = (
            np.hstack([group[name].reshape(len(group[name]), -1) for name in names])
            for group in (draws, reference)
        )
        sd = np.nanstd(exact, axis=0)
        gaps = (np.nanmean(values, axis=0) - np.nanmean(exact, axis=0)) / sd
        errors[f"{label}_mean"] = np.sqrt(np.mean(gaps**2))
        errors[f"{label}_sd"] = np.sqrt(np.mean(np.log(np.nanstd(values, axis=0) / sd) ** 2))
    return errors


def summarise_run(result):
    """Return the figures of any inversion."""
    summary = result.summary
    return {key: summary[key] for key in ("trusted", "method", "full_solves", "min_ess", "timings")}


def measure_slice_demo(_):
    seconds, gb, summary = run_demo("geothermal-slice", "--workers", str(WORKERS))
    keys = ("trusted", "method", "full_solves", "min_ess", "timings")
    return {"seconds": seconds, "gb": gb, **{key: summary[key] for key in keys}}


def invert_published(cache_directory):
    """Return the trusted result. A directory in `cache_directory` keeps it, or its progress."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        out = Path(cache_directory or temporary_directory) / "slice"
        return rd.invert(build_published_problem(), seed=0, workers=WORKERS, out=out)


def measure_slice_trusted(arguments):
    result = invert_published(arguments.cache)
    bands = summarise_bands(get_draws(result))
    return {"seconds": result.summary["seconds"], **summarise_run(result), "bands": bands}


def run_smoother(problem, member_count):
    """Return the draws of ES-MDA, which updates whitened unknowns and replaces failed members."""
    import iterative_ensemble_smoother as ies

    generator, prior = np.random.default_rng(0), problem.joint
    data = np.concatenate([np.ravel(problem.data[name]) for name in NOISE_SD])
    sds = np.concatenate([np.full(np.size(problem.data[k]), sd) for k, sd in NOISE_SD.items()])
    inflation = np.geomspace(PEER_INFLATION_RATIO, 1, PEER_STEP_COUNT)
    smoother = ies.ESMDA(np.ones(len(data)), data / sds, alpha=inflation, seed=generator)

    def run_members(function, latent, shape):
        """Return `function` of each member's parameters, which is NaN where it fails."""
        rows = np.full((len(latent), *shape), np.nan)
        for index, x in enumerate(prior.transform_latent(latent)):
            try:
                rows[index] = function(prior.layout.build_arguments(x))
            except rd.RetrodictError:
                continue
        return rows

    def predict_data(parameters):
        outputs = problem.model(**parameters)
        return np.concatenate([outputs[name].ravel() for name in NOISE_SD]) / sds

    latent = generator.standard_normal((member_count, prior.dim))
    for _ in range(PEER_STEP_COUNT):
        predictions = run_members(predict_data, latent, data.shape)
        solved = np.flatnonzero(np.isfinite(predictions[:, 0]))
        members = np.r_[solved, generator.choice(solved, member_count - len(solved))]
        smoother.prepare_assimilation(Y=predictions[members].T, truncation=1.0)
        latent = smoother.assimilate_batch(X=latent[members].T).T
    forecasts = {
        name: run_members(forecast, latent, (len(FORECAST_TIMES), 5))
        for name, forecast in problem.forecasts.items()
    }
    return prior.layout.unpack_rows(prior.transform_latent(latent)) | forecasts


def measure_slice_approximate(arguments):
    """Each method has one process, and ES-MDA as many runs as fit into our time."""
    start_time, problem = time.perf_counter(), build_published_problem()
    result = rd.approximate_posterior(problem, seed=0)
    seconds, draws = time.perf_counter() - start_time, {"ours": get_draws(result)}
    approximation = result.summary["approximation"]
    figures = {
        "seconds": seconds,
        "cpu_seconds": time.process_time(),
        **summarise_run(result),
        "approximation": approximation,
        "bands": summarise_bands(draws["ours"]),
    }
    print(figures, flush=True)
    run_count = approximation["runs"] * seconds / result.summary["timings"]["Running the model"]
    member_count = int(run_count / (PEER_STEP_COUNT + FORECAST_COST))
    start_time = time.process_time()
    draws["esmda"] = run_smoother(problem, member_count)
    figures["esmda"] = {
        "cpu_seconds": time.process_time() - start_time,
        "members": member_count,
        "bands": summarise_bands(draws["esmda"]),
    }
    if "slice_trusted" in arguments.parts:
        reference = get_draws(invert_published(arguments.cache))
        figures["errors"] = {name: compute_errors(draws[name], reference) for name in draws}
    return figures
