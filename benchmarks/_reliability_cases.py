"""The variants of each random problem as an `rd.Problem`, with their cached references."""

import hashlib
import json
import os
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from _reliability_families import Prior, RandomProblem, add_nuisance, generate_problem
from _reliability_quadrature import Evaluation, Integrand, integrate_posterior

import retrodict as rd

NUISANCE_COUNTS = {"fast": 0, "slow": 0, "jax": 0, "nuisance60": 60, "nuisance1000": 1000}
VARIANTS = tuple(NUISANCE_COUNTS)
SLOW_SOLVE_SECONDS = 0.003
JUDGED_NUISANCE_INDICES = [0, 1, 2, 59]


class Case(NamedTuple):
    problem: rd.Problem
    reference: dict | None  # `reference["scalars"][label]` has mean, sd, kurtosis and quantiles
    description: str


def build_integrand(problem: RandomProblem) -> Integrand:
    """Return the posterior in the priors' standard coordinates, with the nuisance integrated out.

    With the nuisance basis B, the data have the covariance sd² I + B Bᵀ, which is diagonal in the
    eigenvectors of B Bᵀ. The judged nuisance entries are drawn from their conditional normals.
    """
    priors = problem.priors | ({"noise_sd": problem.noise_prior} if problem.noise_prior else {})
    is_normal = np.array([prior.is_normal for prior in priors.values()])
    labels, basis, eigenvalues = list(priors), problem.nuisance_basis, np.zeros(len(problem.data))
    rng = np.random.default_rng(0)
    if basis is not None:
        eigenvalues, eigenvectors = np.linalg.eigh(basis @ basis.T)
        judged_basis = eigenvectors.T @ basis[:, JUDGED_NUISANCE_INDICES]
        labels += [f"nuisance[{index}]" for index in JUDGED_NUISANCE_INDICES]

    def evaluate_posterior(coordinates):
        parameters = {
            name: prior.transform_coordinate(coordinates[:, [index]])
            for index, (name, prior) in enumerate(priors.items())
        }
        values = np.hstack(list(parameters.values()))
        variances = parameters.pop("noise_sd", problem.noise_sd) ** 2 + eigenvalues
        residuals = problem.data - problem.predict(np, **parameters)
        if basis is not None:
            residuals = residuals @ eigenvectors
            means = (residuals / variances) @ judged_basis
            sds = np.sqrt(1 - (1 / variances) @ judged_basis**2)
            values = np.hstack([values, means + sds * rng.standard_normal(means.shape)])
        log_factor = -(coordinates**2 @ is_normal + np.log(variances).sum(axis=-1)) / 2
        log_weight = np.zeros(len(coordinates))
        if problem.is_failure:
            log_weight[problem.is_failure(**parameters)[:, 0]] = -np.inf
        return Evaluation(residuals / np.sqrt(variances), log_factor, log_weight, values)

    bounds = np.array([prior.coordinate_bounds for prior in priors.values()], float)
    return Integrand(evaluate_posterior, bounds, labels)


@cache
def hash_reference_sources() -> str:
    directory = Path(__file__).parent
    names = "cases", "families", "statements", "quadrature"
    paths = [directory / f"_reliability_{name}.py" for name in names]
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources + np.__version__.encode()).hexdigest()[:16]


def get_reference(integrand: Integrand, key: str) -> dict:
    """Return the reference of `integrand`, cached under `key` until the suite's sources change."""
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache_root / "retrodict-reliability" / hash_reference_sources() / f"{key}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(json.dumps(integrate_posterior(integrand)))
        temporary_path.replace(path)
    return json.loads(path.read_text())


def convert_prior(prior: Prior):
    return getattr(rd, prior.kind)(prior.first, prior.second)


def build_model(problem: RandomProblem, variant: str):
    def compute_outputs(xp, nuisance=None, **parameters):
        outputs = problem.predict(xp, **parameters)
        if nuisance is not None:
            outputs = outputs + problem.nuisance_basis @ nuisance
        if problem.is_failure:
            outputs = xp.where(problem.is_failure(**parameters), xp.nan, outputs)
        return outputs

    def run_black_box(**parameters):
        if variant == "slow":
            time.sleep(SLOW_SOLVE_SECONDS)
        return compute_outputs(np, **parameters)

    if variant in ("fast", "slow"):
        return rd.BlackBox(run_black_box)
    import jax.numpy as jnp

    return rd.Differentiable(lambda **parameters: compute_outputs(jnp, **parameters))


def build_case(seed: int, variant: str) -> Case:
    """Return random problem number `seed` in the form `variant`, which is one of `VARIANTS`."""
    problem, nuisance_count = generate_problem(seed), NUISANCE_COUNTS[variant]
    priors = {name: convert_prior(prior) for name, prior in problem.priors.items()}
    if nuisance_count:
        problem = add_nuisance(problem, seed, nuisance_count)
        priors["nuisance"] = rd.Normal(np.zeros(nuisance_count), 1)
    noise_sd = convert_prior(problem.noise_prior) if problem.noise_prior else problem.noise_sd
    return Case(
        rd.Problem(
            build_model(problem, variant), priors, problem.data, rd.GaussianNoise(sd=noise_sd)
        ),
        get_reference(build_integrand(problem), f"{seed}-{nuisance_count}"),
        f"{problem.model_name}, {len(problem.priors)} parameters, {len(problem.data)} data",
    )
