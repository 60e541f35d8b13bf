"""Linear PDEs and functions that share parameters, with the exact posterior of any combination."""

import jax.numpy as jnp
import numpy as np
import skfem
from monte_carlo import assert_gaussian

import retrodict as rd
from retrodict.inference.method import parse_method
from retrodict.inference.pipeline import run_inversion
from retrodict.inference.settings import Settings

PRIOR = {"q": rd.Normal(1, 1), "h": rd.Normal(0, 1), "c": rd.Normal(0, 1)}
TRUTH = {"q": 1.6, "h": -0.4, "c": 0.7}
NOISE_SD = 0.05
T = np.linspace(0, 1, 5)


def build_line(cell_count):
    ends = {"left": lambda x: x[0] == 0, "right": lambda x: x[0] == 1}
    return skfem.MeshLine(np.linspace(0, 1, cell_count + 1)).with_boundaries(ends)


def build_steady_rod(cell_count=30, **options):
    """Return the model of −u'' = 8 (q + h x²)."""
    return rd.fem.pde(
        build_line(cell_count),
        flux=lambda grad_u: -grad_u,
        source=lambda position, q, h: 8 * (q + h * position[0] ** 2),
        fixed={"left": 0.0, "right": 0.0},
        sensors=[[0.25], [0.55], [0.85]],
        **options,
    )


def build_reacting_rod():
    """Return the model of −u'' + 4 u = 6 h x, with u(0) = c, on another mesh."""
    return rd.fem.pde(
        build_line(17),
        flux=lambda grad_u: -grad_u,
        source=lambda u, position, h: 6 * h * position[0] - 4 * u,
        fixed={"left": lambda c: c},
        sensors=[[0.3], [0.9]],
    )


def build_transient_rod(step_count=12):
    """Return the model of du/dt = u'' + 4 q, with u(0) = h t."""
    return rd.fem.pde(
        build_line(12),
        flux=lambda grad_u: -grad_u,
        source=lambda q: 4 * q,
        fixed={"left": lambda h, t: h * t},
        sensors=[[0.1], [0.7]],
        time=rd.Time(0.5, step_count),
        times=[0.2, 0.35, 0.5],
    )


def predict_trend(h, c):
    return h * T + c


def call_model(model, values):
    """Return the outputs of `model` for those of `values` that it takes."""
    return model(**{name: values[name] for name in model.argument_names if name in values})


def build_joint_problem(models, prior=PRIOR, truth=TRUTH, **arguments):
    """Return the problem of `models`, by data set, whose data are their outputs at `truth`."""
    data = {name: call_model(model, truth) for name, model in models.items()}
    return rd.Problem(models, prior, data, rd.GaussianNoise(sd=NOISE_SD), **arguments)


def compute_joint_posterior(problem):
    """Return the posterior mean and covariance of scalars, from separate calls of each model."""
    points = [dict(zip(problem.prior, row, strict=True)) for row in np.eye(len(problem.prior))]
    matrix = np.vstack(
        [
            np.column_stack([np.ravel(call_model(problem.model[name], point)) for point in points])
            for name in problem.data
        ]
    )
    data = np.concatenate([values.ravel() for values in problem.data.values()])
    mean, sd = np.array([(prior.mean, prior.sd) for prior in problem.prior.values()]).T
    covariance = np.linalg.inv(np.diag(sd**-2) + matrix.T @ matrix / NOISE_SD**2)
    return covariance @ (mean / sd**2 + matrix.T @ data / NOISE_SD**2), covariance


def build_layered_rod(layer_count, **options):
    """Return the model of −(k u')' = 8, with log k constant in each of `layer_count` layers."""

    def compute_flux(grad_u, position, log_k):
        layer_index = jnp.minimum(position[0] * layer_count, layer_count - 1).astype(int)
        return -jnp.exp(log_k[layer_index]) * grad_u

    return rd.fem.pde(
        build_line(6 * layer_count),
        flux=compute_flux,
        source=8.0,
        fixed={"left": 0.0},
        sensors=np.linspace(0, 1, layer_count + 1)[1:, None],
        **options,
    )


def predict_decay(h, c):
    return np.exp(0.5 * c - np.exp(0.4 * h) * T) + 0.3 * h * T


def invert_with_costs(problem, known_seconds=None, method="auto", reduced=True, **settings):
    """Return the result of `problem`, with `known_seconds` in place of measured costs."""
    costs = {"part": 1e-6, "solve": 0.01} | (known_seconds or {})
    settings = Settings(seed=0, known_seconds=costs, **settings)
    parsed_method = parse_method(problem, method, reduced, settings.policy.planning)
    return run_inversion(problem, parsed_method, settings)


def assert_exact_posterior(problem, result):
    draws = np.stack([result.posterior[name].values for name in problem.prior], axis=-1)
    assert_gaussian(draws, *compute_joint_posterior(problem), slack=0.02)
