"""Seeded problems with each kind of prior and likelihood, stated for retrodict and for quadrature.

The quadrature takes its quantile functions and densities from `scipy.stats`. A model is
`predict(xp, a, b)`, which is positive; its parameters are scalars or have shape (points, 1).
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from _reliability_cases import SLOW_SOLVE_SECONDS, Case, get_reference
from _reliability_families import NORMAL_COORDINATE_LIMIT, choose_item, draw_log_uniform
from _reliability_quadrature import Evaluation, Integrand
from scipy import stats

import retrodict as rd

STATEMENT_VARIANTS = ("fast", "slow", "jax", "nuisance60")
NUISANCE_COUNT, NUISANCE_DATA_COUNT = 60, 10


class Unknown(NamedTuple):
    prior: object  # for `rd.Problem`; None for an unknown of the noise
    get_distribution: Callable  # of the values of the unknowns before it


@dataclass(frozen=True)
class Statement:
    predict: Callable
    unknowns: dict[str, Unknown]  # by their labels in a result
    data: np.ndarray
    noise: object
    compute_log_densities: Callable  # of (predictions, values of the unknowns), for each datum
    fixed: dict[str, float] = field(default_factory=dict)


def wrap_distribution(distribution, prior=None) -> Unknown:
    return Unknown(prior, lambda values: distribution)


def build_log_normal(median: float, sigma: float) -> Unknown:
    return wrap_distribution(stats.lognorm(sigma, scale=median), rd.LogNormal(median, sigma))


def draw_statement(rng) -> tuple[Statement, np.ndarray, float]:
    """Return a curve with log-normal priors and normal noise; its true signal, and that noise."""
    x = np.linspace(0.05, 1, round(draw_log_uniform(rng, 6, 40)))
    curves = [
        lambda xp, a, b: a * xp.exp(-b * x),
        lambda xp, a, b: a * b * x / (1 + b * x),
        lambda xp, a, b: a / (1 + (b * (x - 0.3)) ** 2),
        lambda xp, a, b: a * (0.1 + xp.exp(-((5 * x - b) ** 2))),
    ]
    predict, amplitude = choose_item(rng, curves), draw_log_uniform(rng, 2, 300)
    signal = predict(np, amplitude * rng.lognormal(0, 0.5), 2 * rng.lognormal(0, 0.5))
    sd = float(signal.mean() / draw_log_uniform(rng, 2, 50))
    data = signal + sd * rng.standard_normal(len(x))
    statement = Statement(
        predict,
        {"a": build_log_normal(amplitude, 0.7), "b": build_log_normal(2, 0.6)},
        data,
        rd.GaussianNoise(sd=sd),
        lambda y, values: stats.norm.logpdf(data, y, sd),
    )
    return statement, signal, sd


def add_scipy_priors(rng, statement, signal, sd):
    def draw_unknown(scale):
        distributions = [
            stats.gamma(rng.uniform(0.7, 4), scale=scale / 2),
            stats.halfcauchy(scale=scale),
            stats.weibull_min(rng.uniform(1, 3), scale=scale),
            stats.beta(rng.uniform(0.8, 3), rng.uniform(2, 6), scale=5 * scale),
            stats.invgamma(3, scale=2 * scale),
            stats.triang(0.2, scale=5 * scale),
        ]
        return wrap_distribution(*[choose_item(rng, distributions)] * 2)

    return replace(statement, unknowns={"a": draw_unknown(signal.max()), "b": draw_unknown(2)})


def add_truncation(rng, statement, signal, sd):
    low, scale = rng.uniform(0.2, 2.5), rng.uniform(0.5, 2)
    mean, high = low + scale * rng.uniform(-3, 2), low + scale * rng.uniform(1, 6)
    distribution = stats.truncnorm((low - mean) / scale, (high - mean) / scale, mean, scale)
    unknown = wrap_distribution(distribution, rd.Normal(mean, scale, low=low, high=high))
    return replace(statement, unknowns=statement.unknowns | {"b": unknown})


def add_hierarchy(rng, statement, signal, sd):
    median, spread = rng.uniform(1, 3), stats.halfnorm(scale=rng.uniform(0.3, 0.7))
    child = Unknown(
        rd.LogNormal(median, "spread"), lambda values: stats.lognorm(values["spread"], scale=median)
    )
    unknowns = {"a": statement.unknowns["a"], "spread": wrap_distribution(spread, spread)}
    return replace(statement, unknowns=unknowns | {"b": child})


def add_counts(rng, statement, signal, sd):
    counts = rng.poisson(signal)
    return replace(
        statement,
        data=counts,
        noise=rd.PoissonNoise(),
        compute_log_densities=lambda y, values: stats.poisson.logpmf(counts, y),
    )


def add_overdispersed_counts(rng, statement, signal, sd):
    shape, unknown = 5 * rng.lognormal(), build_log_normal(5, 1)
    counts = rng.negative_binomial(shape, shape / (shape + signal))

    def compute_log_densities(y, values):
        shapes = values["noise_dispersion"]
        return stats.nbinom.logpmf(counts, shapes, shapes / (shapes + y))

    return Statement(
        statement.predict,
        statement.unknowns | {"noise_dispersion": unknown._replace(prior=None)},
        counts,
        rd.NegativeBinomialNoise(dispersion=unknown.prior),
        compute_log_densities,
    )


def add_log_normal_noise(rng, statement, signal, sd):
    data, level = signal * rng.lognormal(0, sd / signal.mean(), len(signal)), stats.halfcauchy()
    return Statement(
        statement.predict,
        statement.unknowns | {"noise_sigma": wrap_distribution(level)},
        data,
        rd.LogNormalNoise(sigma=level),
        lambda y, values: stats.norm.logpdf(np.log(data), np.log(y), values["noise_sigma"]),
    )


def add_groups(rng, statement, signal, sd):
    groups, level = np.arange(len(signal)) % 2, build_log_normal(sd, 1)
    data = rng.normal(statement.predict(np, signal.max(), 2.0), sd * rng.lognormal(size=2)[groups])
    levels = dict.fromkeys(["noise_sd[0]", "noise_sd[1]"], level._replace(prior=None))

    def compute_log_densities(y, values):
        return stats.norm.logpdf(data, y, np.hstack([values[label] for label in levels])[:, groups])

    return Statement(
        statement.predict,
        {"b": statement.unknowns["b"]} | levels,
        data,
        rd.GaussianNoise(sd=level.prior, groups=groups),
        compute_log_densities,
        {"a": float(signal.max())},
    )


def add_censoring(rng, statement, signal, sd):
    low, high = np.quantile(statement.data, [rng.uniform(0.2, 0.6), rng.uniform(0.8, 1)])
    censoring = (statement.data > high).astype(int) - (statement.data < low)
    data = np.clip(statement.data, low, high)

    def compute_log_densities(y, values):
        tails = stats.norm.logcdf(censoring * (y - data) / sd)
        return np.where(censoring, tails, stats.norm.logpdf(data, y, sd))

    noise = rd.GaussianNoise(sd=sd, censoring=censoring)
    return replace(statement, data=data, noise=noise, compute_log_densities=compute_log_densities)


def add_gaps(rng, statement, signal, sd):
    level, missing_mask = build_log_normal(sd, 1), rng.permutation(len(signal)) < len(signal) / 3

    def compute_log_densities(y, values):
        return np.where(missing_mask, 0, stats.norm.logpdf(statement.data, y, values["noise_sd"]))

    return Statement(
        statement.predict,
        statement.unknowns | {"noise_sd": level._replace(prior=None)},
        np.where(missing_mask, np.nan, statement.data),
        rd.GaussianNoise(sd=level.prior),
        compute_log_densities,
    )


def add_user_likelihood(rng, statement, signal, sd):
    data = rng.logistic(signal, sd)

    def compute_logistic(predicted, data, width):
        xp = predicted.__array_namespace__()
        scores = (data - predicted) / width
        return -scores - 2 * xp.logaddexp(0, -scores) - xp.log(width)

    return Statement(
        statement.predict,
        statement.unknowns | {"width": build_log_normal(sd, 1)},
        data,
        rd.Likelihood(compute_logistic),
        lambda y, values: stats.logistic.logpdf(data, y, values["width"]),
    )


STATEMENT_FAMILIES = {
    "scipy": add_scipy_priors,
    "truncation": add_truncation,
    "hierarchy": add_hierarchy,
    "poisson": add_counts,
    "dispersion": add_overdispersed_counts,
    "log-normal": add_log_normal_noise,
    "groups": add_groups,
    "censoring": add_censoring,
    "gaps": add_gaps,
    "user": add_user_likelihood,
}


def get_statement_family(seed: int) -> str:
    return list(STATEMENT_FAMILIES)[seed % len(STATEMENT_FAMILIES)]


def build_integrand(statement: Statement) -> Integrand:
    """Return the posterior in normal scores. Signed roots of the deviances act as residuals."""

    def evaluate_posterior(coordinates):
        values = dict(statement.fixed)
        for scores, (label, unknown) in zip(coordinates.T, statement.unknowns.items(), strict=True):
            distribution, tails = (
                unknown.get_distribution(values),
                stats.norm.sf(abs(scores))[:, None],
            )
            values[label] = np.where(
                scores[:, None] < 0, distribution.ppf(tails), distribution.isf(tails)
            )
        y = np.maximum(statement.predict(np, values["a"], values["b"]), 1e-300)
        log_densities = statement.compute_log_densities(y, values)
        # A censored datum has its largest density, 1, far from the datum.
        ceilings = statement.compute_log_densities(statement.data + 0 * y, values)
        ceilings = np.where(np.isclose(ceilings, np.log(0.5)), 0, ceilings)
        deviances = np.clip(2 * (ceilings - log_densities), 0, 1e100)
        return Evaluation(
            np.where((y < statement.data) & (ceilings != 0), -1, 1) * np.sqrt(deviances),
            ceilings.sum(axis=1) - (coordinates**2).sum(axis=1) / 2,
            np.maximum(log_densities - ceilings, 0).sum(axis=1),
            np.hstack([values[label] for label in statement.unknowns]),
        )

    bounds = np.tile(
        [-NORMAL_COORDINATE_LIMIT, NORMAL_COORDINATE_LIMIT], (len(statement.unknowns), 1)
    )
    return Integrand(evaluate_posterior, bounds, list(statement.unknowns))


def build_problem(statement: Statement, variant: str) -> rd.Problem:
    """Return `statement` as `variant`. The nuisance has its own data, so it changes no answer."""
    prior = {k: unknown.prior for k, unknown in statement.unknowns.items() if unknown.prior}
    prior |= statement.fixed

    def run_black_box(a, b):
        time.sleep(SLOW_SOLVE_SECONDS) if variant == "slow" else None
        return statement.predict(np, a, b)

    if variant in ("fast", "slow"):
        return rd.Problem(rd.BlackBox(run_black_box), prior, statement.data, statement.noise)
    import jax.numpy as jnp

    model = rd.Differentiable(lambda a, b: statement.predict(jnp, a, b))
    if variant == "jax":
        return rd.Problem(model, prior, statement.data, statement.noise)
    basis = np.random.default_rng(0).standard_normal((NUISANCE_DATA_COUNT, NUISANCE_COUNT))
    return rd.Problem(
        {"curve": model, "other": rd.Differentiable(lambda nuisance: basis @ nuisance)},
        prior | {"nuisance": rd.Normal(0, 1, size=NUISANCE_COUNT)},
        {"curve": statement.data, "other": basis[:, 0]},
        {"curve": statement.noise, "other": rd.GaussianNoise(sd=1)},
    )


def build_statement_case(seed: int, variant: str) -> Case:
    """Return statement number `seed` in the form `variant`, one of `STATEMENT_VARIANTS`."""
    rng = np.random.default_rng([seed, 1])
    statement = STATEMENT_FAMILIES[get_statement_family(seed)](rng, *draw_statement(rng))
    reference = get_reference(build_integrand(statement), f"statement-{seed}")
    if variant == "nuisance60":  # the unknowns of a data set's noise begin with its name
        scalars = reference["scalars"].items()
        reference["scalars"] = {"curve_" * k.startswith("noise") + k: v for k, v in scalars}
    description = f"{len(statement.unknowns)} unknowns, {len(statement.data)} data"
    return Case(build_problem(statement, variant), reference, description)
