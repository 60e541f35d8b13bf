"""Chains of emcee and tinyDA on a black box, with its runs counted. For the peers' environment.

Usage: _chains.py DIRECTORY. It reads problem.npz and jobs.json there, and writes one file a job.

Each sampler works in coordinates that whiten its best guess at the posterior: the prior, or the
Gauss-Newton approximation at a least-squares fit. A proposal outside the prior costs no run.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import emcee
import numpy as np
import tinyDA
from _simulators import Aquifer, SplineTable
from scipy import stats
from scipy.optimize import least_squares


class Target:
    """A posterior over z, which is uniform on the unit square or else standard normal a priori."""

    def __init__(self, inputs, start, rng):
        self.is_bounded = "outputs" in inputs
        self.model = (
            SplineTable(*inputs["axes"], inputs["outputs"]) if self.is_bounded else Aquifer()
        )
        self.data, self.sd, self.rng, self.runs = inputs["data"], inputs["sd"], rng, 0
        self.origin, self.factor, self.dim = (
            inputs["origin"],
            inputs["factor"],
            inputs["origin"].size,
        )
        self.centre = np.full(self.dim, 0.5 if self.is_bounded else 0.0)
        self.spread = np.eye(self.dim) * (12**-0.5 if self.is_bounded else 1)
        self.is_fitted = start == "fit"
        if self.is_fitted:
            self._fit_gaussian()

    def _fit_gaussian(self):
        if self.is_bounded:  # the default step of the differences would be lost in the rounding
            fit = least_squares(
                self.compute_residuals, self.centre, bounds=(0, 1), diff_step=1e-2, ftol=1e-3
            )
            precision = fit.jac.T @ fit.jac + 12 * np.eye(self.dim)
        else:
            fit = least_squares(
                lambda z: np.append(self.compute_residuals(z), z), self.centre, ftol=1e-3
            )
            precision = fit.jac.T @ fit.jac
        self.centre, self.spread = fit.x, np.linalg.cholesky(np.linalg.inv(precision))

    def to_prior_coordinates(self, w):
        return self.centre + w @ self.spread.T

    def to_parameters(self, z):
        return self.origin + z @ self.factor.T

    def compute_residuals(self, z):
        self.runs += 1
        return (self.model(self.to_parameters(z)) - self.data) / self.sd

    def compute_log_prior(self, z):
        if self.is_bounded:
            return 0.0 if z.min() >= 0 and z.max() <= 1 else -np.inf
        return -z @ z / 2

    def compute_log_likelihood(self, z):
        return (
            -np.sum(self.compute_residuals(z) ** 2) / 2
            if self.compute_log_prior(z) > -np.inf
            else -np.inf
        )

    def draw_initial_points(self, count, width=1.0):
        """Return `count` whitened draws from the best approximation, all inside the prior."""
        if self.is_bounded and not self.is_fitted:
            return 12**0.5 * (self.rng.random((count, self.dim)) - 0.5)
        w = width * self.rng.standard_normal((20 * count, self.dim))
        return np.array(
            [row for row in w if self.compute_log_prior(self.to_prior_coordinates(row)) > -np.inf][
                :count
            ]
        )


def run_ensemble(target, budget, move, walkers, width=1.0):
    def compute_log_density(w):
        z = target.to_prior_coordinates(w)
        return target.compute_log_prior(z) + target.compute_log_likelihood(z)

    moves = getattr(emcee.moves, move)()
    sampler = emcee.EnsembleSampler(walkers, target.dim, compute_log_density, moves=moves)
    steps = sampler.sample(target.draw_initial_points(walkers, width), iterations=budget // walkers)
    runs = [target.runs for _ in steps]
    return target.to_prior_coordinates(sampler.get_chain().swapaxes(0, 1)), runs


def _run_chain(target, budget, proposal, whitened=True):
    to_z = target.to_prior_coordinates if whitened else np.asarray
    prior = SimpleNamespace(
        logpdf=lambda w: target.compute_log_prior(to_z(w)),
        rvs=lambda count=None: (
            target.draw_initial_points(count) if count else target.draw_initial_points(1)[0]
        ),
        cov=np.eye(target.dim),
    )
    runs = []

    def evaluate_model(w):
        value = target.compute_log_likelihood(to_z(w))
        runs.append(target.runs)
        return np.array([value])

    first = np.zeros(target.dim) if target.is_fitted else target.draw_initial_points(1)[0]
    posterior = tinyDA.Posterior(
        prior, SimpleNamespace(loglike=lambda value: value[0]), evaluate_model
    )
    chain = tinyDA.Chain(
        posterior, proposal, first if whitened else target.to_prior_coordinates(first)
    )
    chain.sample(budget, progressbar=False)
    return to_z(np.array([[link.parameters for link in chain.chain]])), runs


def run_adaptive_metropolis(target, budget, width):
    first = width**2 * np.eye(target.dim)
    proposal = tinyDA.AdaptiveMetropolis(
        first, sd=2.4**2 / target.dim, t0=100, period=50, adaptive=not target.is_fitted
    )
    return _run_chain(target, budget, proposal)


def run_random_walk(target, budget, width):
    return _run_chain(target, budget, tinyDA.GaussianRandomWalk(np.eye(target.dim), width))


def run_dream(target, budget):
    return _run_chain(target, budget, tinyDA.DREAMZ(10 * target.dim, nCR=1))


def run_independence(target, budget, width):
    student = stats.multivariate_t(shape=width**2 * np.eye(target.dim), df=5)
    return _run_chain(target, budget, tinyDA.IndependenceSampler(student))


def run_pcn(target, budget):
    """Run pCN, with a step that adapts to an acceptance rate of 0.24."""
    return _run_chain(target, budget, tinyDA.CrankNicolson(0.05, adaptive=True), whitened=False)


def run_weighted_pcn(target, budget, weight):
    """Run pCN weighted by the Gauss-Newton covariance, with its data term scaled by `weight`."""
    unit, precision = np.eye(target.dim), np.linalg.inv(target.spread @ target.spread.T)
    shape = np.linalg.inv(unit + weight * (precision - unit))
    proposal = tinyDA.OperatorWeightedCrankNicolson(shape, 0.05, adaptive=True, period=200)
    return _run_chain(target, budget, proposal, whitened=False)


SAMPLERS = (
    run_ensemble,
    run_adaptive_metropolis,
    run_random_walk,
    run_dream,
    run_independence,
    run_pcn,
    run_weighted_pcn,
)


def main(directory):
    inputs, samplers = (
        dict(np.load(directory / "problem.npz")),
        {f.__name__.removeprefix("run_"): f for f in SAMPLERS},
    )
    for number, job in enumerate(json.loads((directory / "jobs.json").read_text())):
        np.random.seed(job["seed"])  # noqa: NPY002  (both peers draw from the global generator)
        target = Target(inputs, job["start"], np.random.default_rng(job["seed"]))
        with np.errstate(over="ignore", invalid="ignore"):
            z, runs = samplers[job["sampler"]](target, job["budget"], **job["options"])
        np.savez(
            directory / f"{number}.npz", draws=target.to_parameters(z).astype(np.float32), runs=runs
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
