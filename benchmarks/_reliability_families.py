"""Seeded random inverse problems of two and three unknowns. Nothing here uses retrodict.

A model is `predict(xp, **parameters)`, where `xp` is `numpy` or `jax.numpy`. Scalar parameters give
outputs of shape (data,), and parameters of shape (points, 1) give (points, data).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

POSITIVE_KINDS, LINEAR_KINDS = ("LogNormal", "Uniform", "LogUniform"), ("Normal", "Uniform")
NORMAL_COORDINATE_LIMIT = 7.0


class Prior(NamedTuple):
    """The prior `getattr(rd, kind)(first, second)`, as a function of a standard coordinate.

    The coordinate is N(0, 1) for the normal kinds, and uniform on [0, 1] for the others.
    """

    kind: str
    first: float
    second: float

    @property
    def is_normal(self) -> bool:
        return self.kind.endswith("Normal")

    @property
    def coordinate_bounds(self) -> tuple[float, float]:
        return (-NORMAL_COORDINATE_LIMIT, NORMAL_COORDINATE_LIMIT) if self.is_normal else (0, 1)

    def transform_coordinate(self, coordinate):
        match self.kind:
            case "Normal":
                return self.first + self.second * coordinate
            case "LogNormal":
                return self.first * np.exp(self.second * coordinate)
            case "Uniform":
                return self.first + (self.second - self.first) * coordinate
        return self.first * (self.second / self.first) ** coordinate

    def draw_values(self, rng, size=None):
        return self.transform_coordinate((rng.normal if self.is_normal else rng.uniform)(size=size))


class Model(NamedTuple):
    name: str
    predict: Callable
    priors: dict[str, Prior]  # three; the last ones are fixed in a problem with fewer unknowns
    snr_range: tuple[float, float] = (5, 500)  # norm of the signal / sd of the noise


@dataclass(frozen=True)
class RandomProblem:
    family: str
    model_name: str
    predict: Callable
    priors: dict[str, Prior]
    truth: dict[str, float]
    data: np.ndarray
    noise_sd: float
    noise_prior: Prior | None = None  # if given, `noise_sd` is unknown
    is_failure: Callable | None = None  # of the parameters: whether the model returns NaN
    nuisance_basis: np.ndarray | None = None  # (data, nuisance unknowns), each unknown N(0, 1)


def draw_log_uniform(rng, low: float, high: float) -> float:
    return float(Prior("LogUniform", low, high).draw_values(rng))


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def draw_prior(rng, low: float, high: float, kinds=("Normal", *POSITIVE_KINDS)) -> Prior:
    """Return a prior of one of `kinds`, with at least 95% of its mass in [`low`, `high`]."""
    kind = choose_item(rng, kinds)
    if kind == "Normal":
        return Prior(kind, (low + high) / 2, (high - low) / 4)
    if kind == "LogNormal":
        return Prior(kind, float(np.sqrt(low * high)), float(np.log(high / low) / 4))
    return Prior(kind, low, high)


def draw_peak_model(rng, x) -> Model:
    min_width = max(0.01, 0.8 / len(x))
    line_width, ratio = min_width * rng.uniform(1, 2), rng.uniform(0.6, 0.95)
    position, height = draw_prior(rng, 0, 1, LINEAR_KINDS), draw_prior(rng, 0.3, 3)
    is_lorentzian = rng.random() < 0.3

    def compute_line(xp, centre, width=line_width):
        square = ((x - centre) / width) ** 2
        return 1 / (1 + square) if is_lorentzian else xp.exp(-square / 2)

    def sum_lines(xp, first, second, height, ratio=1.0):
        return height * (compute_line(xp, first) + ratio * compute_line(xp, second))

    pair_priors = {"first": position, "second": position, "height": height}
    width = draw_prior(rng, min_width, 4 * min_width, POSITIVE_KINDS)
    models = [
        Model(
            "single peak",
            lambda xp, centre, height, width: height * compute_line(xp, centre, width),
            {"centre": position, "height": height, "width": width},
        ),
        Model("exchangeable pair", sum_lines, pair_priors),
        Model("unequal pair", partial(sum_lines, ratio=ratio), pair_priors, (5, 60)),
        Model(
            "exchangeable triple",
            lambda xp, first, second, third: (
                sum_lines(xp, first, second, 1) + compute_line(xp, third)
            ),
            {"first": position, "second": position, "third": position},
            (5, 100),
        ),
        Model(
            "weak line",
            lambda xp, centre, height, offset: height * compute_line(xp, centre) + offset,
            {
                "centre": position,
                "height": Prior("Normal", 0, 2),
                "offset": Prior("Normal", 0, 0.1),
            },
            (3, 8),
        ),
    ]
    return choose_item(rng, models)


def draw_exponential_model(rng, x) -> Model:
    rate = draw_prior(rng, 0.3, draw_log_uniform(rng, 5, 40), POSITIVE_KINDS)
    amplitude, offset = draw_prior(rng, 0.5, 10), draw_prior(rng, -1, 1, LINEAR_KINDS)
    models = [
        Model(
            "exchangeable rates",
            lambda xp, k1, k2, amplitude: amplitude * (xp.exp(-k1 * x) + xp.exp(-k2 * x)),
            {"k1": rate, "k2": rate, "amplitude": amplitude},
        ),
        Model(
            "mixture of rates",
            lambda xp, k1, k2, weight: weight * xp.exp(-k1 * x) + (1 - weight) * xp.exp(-k2 * x),
            {"k1": rate, "k2": rate, "weight": Prior("Uniform", 0, 1)},
        ),
        Model(
            "uptake and elimination",
            lambda xp, k1, k2, amplitude: amplitude * (xp.exp(-k1 * x) - xp.exp(-(k1 + k2) * x)),
            {"k1": rate, "k2": rate, "amplitude": amplitude},
        ),
        Model(
            "decay and offset",
            lambda xp, amplitude, rate, offset: amplitude * xp.exp(-rate * x) + offset,
            {"amplitude": amplitude, "rate": rate, "offset": offset},
        ),
    ]
    return choose_item(rng, models)


def draw_period_model(rng, x) -> Model:
    """Evenly spaced `x` has the Nyquist frequency pi, and the prior often reaches beyond it."""
    times, max_frequency = x * len(x), draw_log_uniform(rng, 1, 10)
    kinds, amplitude = ("Uniform", "LogUniform"), draw_prior(rng, 0.4, 2.5)
    frequency = draw_prior(rng, max_frequency / draw_log_uniform(rng, 5, 200), max_frequency, kinds)
    period = draw_prior(rng, 2 * np.pi / max_frequency, 60 / max_frequency, kinds)
    damping = draw_prior(rng, 0.2, 4, POSITIVE_KINDS)
    models = [
        Model(
            "frequency and phase",
            lambda xp, frequency, amplitude, phase: amplitude * xp.cos(frequency * times + phase),
            {"frequency": frequency, "amplitude": amplitude, "phase": Prior("Uniform", 0, 6.283)},
            (4, 100),
        ),
        Model(
            "period and offset",
            lambda xp, period, amplitude, offset: (
                amplitude * xp.sin(2 * np.pi * times / period) + offset
            ),
            {"period": period, "amplitude": amplitude, "offset": Prior("Normal", 0, 0.3)},
            (4, 100),
        ),
        Model(
            "damped oscillation",
            lambda xp, frequency, damping, amplitude: (
                amplitude * xp.exp(-damping * x) * xp.cos(frequency * times)
            ),
            {"frequency": frequency, "damping": damping, "amplitude": amplitude},
            (4, 100),
        ),
    ]
    return choose_item(rng, models)


def draw_threshold_model(rng, x) -> Model:
    onset, height = draw_prior(rng, 0.1, 0.8, LINEAR_KINDS), draw_prior(rng, 0.3, 3)
    offset, rate = draw_prior(rng, -1, 1, LINEAR_KINDS), draw_prior(rng, 1, 4, POSITIVE_KINDS)
    critical_rate, jump = rate.draw_values(rng), rng.uniform(-0.3, 0.3)
    models = [
        Model(
            "step",
            lambda xp, onset, height, offset: xp.where(x > onset, height, 0) + offset,
            {"onset": onset, "height": height, "offset": offset},
            (4, 100),
        ),
        Model(
            "pulse",
            lambda xp, onset, height, rate: (
                xp.where(x > onset, height, 0) * xp.exp(-rate * (x - onset))
            ),
            {"onset": onset, "height": height, "rate": rate},
            (4, 100),
        ),
        Model(
            "regime change",
            lambda xp, rate, height, offset: (
                offset + height * xp.exp(-rate * x) * xp.where(rate > critical_rate, 1 + jump, 1)
            ),
            {"rate": rate, "height": height, "offset": offset},
            (4, 30),
        ),
    ]
    return choose_item(rng, models)


def draw_kink_model(rng, x) -> Model:
    knot, slope = draw_prior(rng, 0.1, 0.9, LINEAR_KINDS), draw_prior(rng, 0.5, 5)
    priors = {"knot": knot, "slope": slope, "offset": draw_prior(rng, -1, 1, LINEAR_KINDS)}
    models = [
        Model(
            "hinge",
            lambda xp, knot, slope, offset: slope * xp.maximum(x - knot, 0) + offset,
            priors,
        ),
        Model("vertex", lambda xp, knot, slope, offset: slope * xp.abs(x - knot) + offset, priors),
        Model(
            "saturation",
            lambda xp, limit, slope, offset: xp.minimum(slope * x + offset, limit),
            {"limit": draw_prior(rng, 0.5, 4), "slope": slope, "offset": priors["offset"]},
        ),
    ]
    return choose_item(rng, models)._replace(snr_range=(5, 200))


def draw_ridge_model(rng, x) -> Model:
    factors = {name: draw_prior(rng, 0.3, draw_log_uniform(rng, 2, 10)) for name in "abc"}
    signed = {name: draw_prior(rng, -2, 2, LINEAR_KINDS) for name in "abc"}
    coupling = draw_log_uniform(rng, 0.01, 0.3)
    models = [
        Model("product", lambda xp, a, b, c: a * b * x + c, factors),
        Model("triple product", lambda xp, a, b, c: a * b * c * x ** (1 + coupling), factors),
        Model("parabola", lambda xp, a, b, c: b - a**2 + coupling * a * x + c * x**2, signed),
        Model("ring", lambda xp, a, b, c: (a**2 + b**2) * x + coupling * a + c * x**3, signed),
        Model(
            "unsaturated kinetics",
            lambda xp, a, b, c: a * x / (b + x) + coupling * c,
            factors | {"b": draw_prior(rng, 1, 30, POSITIVE_KINDS)},
        ),
    ]
    return choose_item(rng, models)._replace(snr_range=(10, 200))


def draw_smooth_model(rng, x) -> Model:
    amplitude, rate = draw_prior(rng, 0.5, 10), draw_prior(rng, 0.5, 6, POSITIVE_KINDS)
    coefficient = draw_prior(rng, -3, 3, LINEAR_KINDS)
    priors = {"a": amplitude, "b": rate, "c": draw_prior(rng, -1, 1, LINEAR_KINDS)}
    models = [
        Model("decay", lambda xp, a, b, c: a * xp.exp(-b * x) + c, priors),
        Model("kinetics", lambda xp, a, b, c: a * b * x / (1 + b * x) + c, priors),
        Model("logistic", lambda xp, a, b, c: a / (1 + xp.exp(c - b * (2 * x - 1))), priors),
        Model(
            "quadratic", lambda xp, a, b, c: a + b * x + c * x**2, dict.fromkeys("abc", coefficient)
        ),
    ]
    return choose_item(rng, models)._replace(snr_range=(5, 300))


def compute_linearised_covariance(problem: RandomProblem) -> np.ndarray:
    """Return the Gauss-Newton posterior covariance at `problem.truth`."""
    rng, truth = np.random.default_rng(0), np.array(list(problem.truth.values()))
    prior_sds = np.array([prior.draw_values(rng, 500).std() for prior in problem.priors.values()])
    points = truth + 1e-6 * np.vstack([np.zeros(len(truth)), np.diag(prior_sds)])
    outputs = problem.predict(np, **dict(zip(problem.truth, points.T[..., None], strict=True)))
    jacobian = (outputs[1:] - outputs[0]) / (1e-6 * problem.noise_sd)
    precision = jacobian @ jacobian.T + np.eye(len(truth))
    return np.linalg.inv(precision) * np.outer(prior_sds, prior_sds)


def add_active_bound(rng, problem: RandomProblem) -> RandomProblem:
    """Bound one parameter between 1 posterior sd beyond its true value and 2 sd short of it."""
    index = rng.integers(len(problem.truth))
    name, value = list(problem.truth.items())[index]
    sd = np.sqrt(compute_linearised_covariance(problem)[index, index])
    shift, span = sd * rng.uniform(-1, 2), sd * draw_log_uniform(rng, 5, 100)
    if problem.priors[name].kind in LINEAR_KINDS and name != "b":
        direction = rng.choice([-1, 1])
        limits = value + direction * np.array([shift, shift + span])
        prior = Prior("Uniform", *sorted(limits.tolist()))
    else:  # The parameter must remain positive: `b` is a rate.
        lower = float(max(value + shift, value / 2))
        kind = choose_item(rng, ("Uniform", "LogUniform")) if lower > 0 else "Uniform"
        prior = Prior(kind, lower, float(lower + min(span, 30)))
    return replace(problem, priors=problem.priors | {name: prior})


def add_failure_region(rng, problem: RandomProblem) -> RandomProblem:
    """Make the model fail in a half-space or a slab, 0.1 to 1.5 posterior sd from the truth."""
    covariance = compute_linearised_covariance(problem)
    normal = rng.standard_normal(len(covariance)) / np.sqrt(np.diag(covariance))
    if rng.random() < 0.5:
        normal *= np.eye(len(normal))[rng.integers(len(normal))]
    normal /= np.sqrt(normal @ covariance @ normal)
    start = rng.uniform(0.1, 1.5)
    stop = start + (rng.uniform(0.3, 1.5) if rng.random() < 0.3 else np.inf)

    def is_failure(**parameters):
        distance = sum(
            component * (parameters[name] - value)
            for component, (name, value) in zip(normal, problem.truth.items(), strict=True)
        )
        return (distance > start) & (distance < stop)

    return replace(problem, is_failure=is_failure)


def add_noise_prior(rng, problem: RandomProblem) -> RandomProblem:
    lower, upper = (draw_log_uniform(rng, 2, 50) for _ in range(2))
    prior = draw_prior(rng, problem.noise_sd / lower, problem.noise_sd * upper, POSITIVE_KINDS)
    return replace(problem, noise_prior=prior)


# Each family's model generator, and the modification that is then applied to the problem.
FAMILIES = {
    "peaks": (draw_peak_model, None),
    "exponentials": (draw_exponential_model, None),
    "periods": (draw_period_model, None),
    "thresholds": (draw_threshold_model, None),
    "kinks": (draw_kink_model, None),
    "ridges": (draw_ridge_model, None),
    "bounds": (draw_smooth_model, add_active_bound),
    "failures": (draw_smooth_model, add_failure_region),
    "noise": (draw_smooth_model, add_noise_prior),
}


def get_family(seed: int) -> str:
    return list(FAMILIES)[seed % len(FAMILIES)]


def generate_problem(seed: int) -> RandomProblem:
    """Return problem number `seed`, with its truth drawn from the prior and noisy data."""
    rng, family = np.random.default_rng([seed, 0]), get_family(seed)
    draw_model, modify_problem = FAMILIES[family]
    data_count, parameter_count = round(draw_log_uniform(rng, 5, 60)), rng.integers(2, 4)
    if family == "noise":
        parameter_count -= 1
        if rng.random() < 0.4:
            data_count = parameter_count + rng.integers(1, 4)
    jitter = rng.uniform(-0.9, 0, data_count) if rng.random() < 0.3 else 0
    model = draw_model(rng, (np.arange(1, data_count + 1) + jitter) / data_count)
    values = {name: float(prior.draw_values(rng)) for name, prior in model.priors.items()}
    names = list(values)[:parameter_count]
    signal = model.predict(np, **values)
    # The floor applies where the true feature lies outside the range of the data.
    noise_sd = max(float(np.linalg.norm(signal)), 0.3) / draw_log_uniform(rng, *model.snr_range)
    problem = RandomProblem(
        family,
        model.name,
        partial(model.predict, **{name: values[name] for name in values if name not in names}),
        priors={name: model.priors[name] for name in names},
        truth={name: values[name] for name in names},
        data=signal + noise_sd * rng.standard_normal(data_count),
        noise_sd=noise_sd,
    )
    return modify_problem(rng, problem) if modify_problem else problem


def add_nuisance(problem: RandomProblem, seed: int, nuisance_count: int) -> RandomProblem:
    """Add a linear background, smooth or dense, of 0.3 to 3 noise sd for each datum."""
    rng, data_count = np.random.default_rng([seed, nuisance_count]), len(problem.data)
    orders = np.arange(nuisance_count)
    if rng.random() < 0.6:
        x = (np.arange(data_count)[:, None] + rng.uniform(0.2, 0.8)) / data_count
        basis = np.cos(np.pi * x * orders) / (1 + orders) ** rng.uniform(0.7, 1.5)
    else:
        basis = rng.standard_normal((data_count, nuisance_count))
        basis /= (1 + orders) ** rng.uniform(0, 1)
    background_sd = problem.noise_sd * draw_log_uniform(rng, 0.3, 3)
    basis *= background_sd * np.sqrt(data_count) / np.linalg.norm(basis)
    data = problem.data + basis @ rng.standard_normal(nuisance_count)
    return replace(problem, data=data, nuisance_basis=basis)
