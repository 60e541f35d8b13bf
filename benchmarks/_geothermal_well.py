"""The well test: `invert` with its defaults, beside emcee, tinyDA and an independent reference.

As a script, it inverts the data set of one seed, and prints the figures of that process.
"""

import json
import sys
import time
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

import numpy as np
from _common import compute_min_ess, invert_unchecked, print_figures, run_in_subprocess

import retrodict as rd
from retrodict.examples.reservoir_well import NOISE_SD, TRUTH

SEEDS = (0,)  # of the data and of `invert`; the peers run on the first
PEER_STEPS, BURN_IN_FRACTION, TIMED_SOLVES = 80_000, 0.2, 100
PEERS = {
    "emcee": ("run_ensemble", {"move": "DEMove", "walkers": 16, "width": 0.3}),
    "tinyda": ("run_adaptive_metropolis", {"width": 0.3}),
}
# The reference draws the other four unknowns from the prior, and these three given those.
PIVOTS = [list(TRUTH).index(n) for n in ("permeability", "initial_pressure", "initial_saturation")]
REFERENCE_POINTS, DRAWS_PER_POINT, DEGREES_OF_FREEDOM = 512, 2, 6
MAX_ITERATIONS, MAX_STEP, DIFFERENCE_STEP = 12, 0.05, 1e-4


class UnitModel:
    """The residuals of `problem` on the unit cube, where its prior is uniform. It counts solves."""

    def __init__(self, problem):
        self.problem, self.solve_count = problem, 0
        bounds = np.array([[prior.low, prior.high] for prior in problem.prior.values()])
        self.log_mask = np.array([prior.logarithmic for prior in problem.prior.values()])
        self.low, self.high = self.to_natural(bounds.T)

    def to_natural(self, x):
        return np.log(x, out=np.array(x, float), where=self.log_mask)

    def to_unit(self, x):
        return (self.to_natural(x) - self.low) / (self.high - self.low)

    def to_parameters(self, u):
        natural = self.low + u * (self.high - self.low)
        return np.exp(natural, out=natural, where=self.log_mask)

    def __call__(self, u):
        self.solve_count += 1
        outputs = self.problem.model(**dict(zip(TRUTH, self.to_parameters(u), strict=True)))
        data = self.problem.data
        return np.concatenate([(outputs[k] - data[k]).ravel() / sd for k, sd in NOISE_SD.items()])


def guess_pivots(model, u):
    """Return `u` with the true permeability and pressure, and the true relative permeability."""
    from scipy.optimize import brentq

    def compute_liquid_permeability(x):
        return rd.fvm.compute_van_genuchten_permeabilities(1 - x[3], *x[4:])[0]

    truth, x = np.array(list(TRUTH.values())), model.to_parameters(u)
    x[PIVOTS] = truth[PIVOTS]
    expected = compute_liquid_permeability(truth)
    x[3] = brentq(lambda s: compute_liquid_permeability([*x[:3], s, *x[4:]]) - expected, 0, 1)
    return model.to_unit(x)


def fit_pivots(model, u):
    """Return `u` with the best pivots, by Gauss–Newton, and their covariance."""
    u, offsets = guess_pivots(model, u), DIFFERENCE_STEP * np.eye(len(u))[PIVOTS]
    for _ in range(MAX_ITERATIONS):
        residuals = model(u)
        jacobian = np.array([model(u + offset) - residuals for offset in offsets]).T
        jacobian /= DIFFERENCE_STEP
        covariance = np.linalg.inv(jacobian.T @ jacobian + np.eye(len(PIVOTS)))
        step = -covariance @ jacobian.T @ residuals
        u[PIVOTS] += step / max(1, np.abs(step).max() / MAX_STEP)
        if np.linalg.norm(jacobian @ step) < 10:  # the next step would be under one sd
            break
    return u, covariance


def sample_reference(model):
    """Return the posterior's moments, by importance sampling that uses nothing of `invert`."""
    from scipy import stats

    rng, points, log_weights = np.random.default_rng(0), [], []
    for u in stats.qmc.Sobol(len(TRUTH), seed=0).random(REFERENCE_POINTS):
        centre, covariance = fit_pivots(model, u)
        proposal = stats.multivariate_t(centre[PIVOTS], covariance, DEGREES_OF_FREEDOM)
        for pivots in proposal.rvs(DRAWS_PER_POINT, rng):
            u[PIVOTS] = pivots
            misfit = np.sum(model(u) ** 2) / 2 if u.min() >= 0 and u.max() <= 1 else np.inf
            points.append(model.to_parameters(u))
            log_weights.append(-misfit - proposal.logpdf(pivots))
    weights = np.exp(log_weights - np.max(log_weights))
    mean = np.average(points, axis=0, weights=weights)
    point_weights = weights.reshape(-1, DRAWS_PER_POINT).sum(axis=1)
    return {
        "mean": mean,
        "sd": np.average((points - mean) ** 2, axis=0, weights=weights) ** 0.5,
        "ess": point_weights.sum() ** 2 / (point_weights**2).sum(),
    }


def run_peer(model, sampler_name, options, step_count=PEER_STEPS):
    """Return the effective draws and the solves of a peer's chains, after their burn-in.

    They start at a least-squares fit, in coordinates that its covariance whitens.
    """
    if not find_spec("ray"):  # tinyDA imports it, and uses it only for parallel chains
        sys.modules["ray"] = MagicMock(__spec__=ModuleSpec("ray", None))
    import _chains

    class WellTarget(_chains.Target):
        def __init__(self):
            self.model, self.data, self.sd, self.runs = model, 0.0, 1.0, 0
            self.dim, self.rng = len(TRUTH), np.random.default_rng(0)
            self.origin, self.factor = np.zeros(self.dim), np.eye(self.dim)
            self.centre = model.to_unit(list(TRUTH.values()))
            self.is_bounded = self.is_fitted = True
            self._fit_gaussian()

    np.random.seed(0)  # noqa: NPY002  (both peers draw from the global generator)
    u, runs = getattr(_chains, sampler_name)(WellTarget(), step_count, **options)
    start = int(BURN_IN_FRACTION * len(runs))
    return {"ess": compute_min_ess(u[:, start:]), "solves": runs[-1] - runs[start]}


def load_or_compute(cache_directory, name, compute):
    """Return `compute()` as JSON data, which any `cache_directory` keeps under `name`."""
    path = cache_directory and cache_directory / f"well-{name}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    text = json.dumps(compute(), default=np.ndarray.tolist)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(text)


def time_solve(model):
    """Return the CPU seconds of one solve near the posterior, once the model is compiled."""
    points = [guess_pivots(model, u) for u in np.random.default_rng(0).random((TIMED_SOLVES, 7))]
    start_time = time.process_time()
    for u in points:
        model(u)
    return (time.process_time() - start_time) / TIMED_SOLVES


def compare_with_reference(run, reference):
    """Return the largest differences of the means and the sds of `run` from the `reference`."""
    mean, sd = np.add(run.pop("mean_offset"), list(TRUTH.values())), np.array(run.pop("sd"))
    mean_error = np.abs((mean - reference["mean"]) / reference["sd"]).max()
    return {
        "mean_error": mean_error,
        "mean_error_in_mcse": mean_error / np.sqrt(1 / run["ess"] + 1 / reference["ess"]),
        "sd_error": np.abs(sd / reference["sd"] - 1).max(),
        "reference_ess": reference["ess"],
    }


def measure_well(arguments):
    """Return the figures. A peer is charged only for its solves after the burn-in."""
    runs = [run_in_subprocess(__file__, seed) for seed in SEEDS]
    models = [UnitModel(rd.examples.geothermal_well_test(seed)) for seed in SEEDS]
    recall = partial(load_or_compute, arguments.cache)
    for seed, run, model in zip(SEEDS, runs, models, strict=True):
        reference = recall(f"reference-{seed}", partial(sample_reference, model))
        run |= compare_with_reference(run, reference)
    solve_seconds, peers = time_solve(models[0]), {}
    for name, settings in PEERS.items():
        peer = recall(name, partial(run_peer, models[0], *settings))
        peers[name] = peer | {"ess_per_cpu_second": peer["ess"] / (peer["solves"] * solve_seconds)}
    best_rate = max(peer["ess_per_cpu_second"] for peer in peers.values())
    is_trusted = all(run["trusted"] for run in runs)
    worst = {
        key: max(run[key] for run in runs)
        for key in ("cpu_seconds", "process_seconds", "mean_error", "sd_error")
    }
    return worst | {
        "trusted": is_trusted,
        "vs_best_peer": runs[0]["ess_per_cpu_second"] / best_rate if is_trusted else None,
        "solve_cpu_seconds": solve_seconds,
        "runs": runs,
        "peers": peers,
    }


def invert_data_set(seed):
    """Print the figures of one inversion. Its CPU time includes the imports and the compilation."""
    problem = rd.examples.geothermal_well_test(seed)
    result = invert_unchecked(problem, seed=seed, progress=False)
    cpu_seconds = time.process_time()
    draws = np.stack([result.posterior[name].values for name in TRUTH], axis=-1)
    ess = compute_min_ess(draws)
    print_figures(
        trusted=result.trusted,
        method=result.summary["method"],
        full_solves=result.summary["full_solves"],
        failed_solves=result.summary["failed_solves"],
        ess=ess,
        cpu_seconds=cpu_seconds,
        ess_per_cpu_second=ess / cpu_seconds,
        mean_offset=draws.mean(axis=(0, 1)) - list(TRUTH.values()),  # precise in four digits
        sd=draws.std(axis=(0, 1)),
    )


if __name__ == "__main__":
    invert_data_set(int(sys.argv[1]))
