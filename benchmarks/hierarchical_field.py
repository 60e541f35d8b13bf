"""A Matérn field with an unknown sd and length, observed at 40 points of a 4 × 1 strip.

The problem is linear, so the posterior of the two hyperparameters is a two-dimensional integral.
It is evaluated with fields of known length, which share no interpolation with the sampler.
`max_standard_errors` is the largest deviation from it, over the mean, the variance and three
quantiles of both logarithms, with weak and with strong data. `growth` is the largest ratio of the
solves for an effective draw to those on the coarsest mesh.
"""

import argparse
import time

import numpy as np
import scipy.sparse as sp
from _common import print_figures
from arviz_stats.base import array_stats
from scipy.special import softmax

import retrodict as rd

SIZES = (1000, 4000, 16_000)
NOISE_SDS = {"weak": 2.0, "strong": 0.002}
HYPERPRIORS = {"s": rd.LogNormal(1, 0.5), "length": rd.LogNormal(0.6, 0.4)}
TRUTH = {"sd": 1.4, "length": 0.8}
EXTENT = np.array([4.0, 1.0])
SENSORS = EXTENT * np.random.default_rng(0).uniform(0.02, 0.98, (40, 2))
QUADRATURE_NODES = np.linspace(-4.8, 4.8, 49)  # of each whitened hyperparameter


def build_grid(size):
    row_count = round(np.sqrt(size / 4))
    return np.linspace(0, EXTENT[0], round(size / row_count)), np.linspace(0, EXTENT[1], row_count)


def build_sensor_matrix(grid):
    """Return the sparse matrix that interpolates a flattened field bilinearly at `SENSORS`."""
    x_weights, y_weights = (
        np.maximum(1 - np.abs(positions[:, None] - axis) / (axis[1] - axis[0]), 0)
        for axis, positions in zip(grid, SENSORS.T, strict=True)
    )
    return sp.csr_array((x_weights[:, :, None] * y_weights[:, None]).reshape(len(SENSORS), -1))


def simulate_data(noise_sd):
    grid = build_grid(SIZES[0])
    truth = rd.Matern(grid, **TRUTH).sample(seed=1)
    noise = noise_sd * np.random.default_rng(2).standard_normal(len(SENSORS))
    return build_sensor_matrix(grid) @ truth.ravel() + noise


def invert_data(size, noise_sd):
    """Return the result of `rd.invert` at its defaults, and the figures of its cost."""
    grid = build_grid(size)
    matrix = build_sensor_matrix(grid)
    transposed = sp.csr_array(matrix.T)
    model = rd.BlackBox(
        lambda g: matrix @ g.ravel(),
        adjoint=lambda weights, g: {"g": (transposed @ weights).reshape(g.shape)},
    )
    prior = {"g": rd.Matern(grid, sd="s", length="length"), **HYPERPRIORS}
    problem = rd.Problem(model, prior, simulate_data(noise_sd), rd.GaussianNoise(sd=noise_sd))
    start_seconds = time.process_time()
    result = rd.invert(problem, seed=0)
    summary = result.summary
    figures = {
        "solves_per_effective_draw": summary["full_solves"] / summary["min_ess"],
        "min_ess": summary["min_ess"],
        "cpu_seconds": time.process_time() - start_seconds,
    }
    print(size, noise_sd, summary["method"], figures, flush=True)
    return result, figures


def compute_exact_marginals(size, noise_sd):
    """Return by hyperparameter the logarithms of its nodes, and their posterior weights."""
    grid, data, z = build_grid(size), simulate_data(noise_sd), QUADRATURE_NODES
    matrix = build_sensor_matrix(grid).toarray()
    nodes = {name: prior.transform_latent(z) for name, prior in HYPERPRIORS.items()}
    energies = []
    for length in nodes["length"]:
        rows = rd.Matern(grid, sd=1, length=length).apply_root_transposed(matrix)
        values, vectors = np.linalg.eigh(rows @ rows.T)
        variances = nodes["s"][:, None] ** 2 * values + noise_sd**2
        energies.append((np.log(variances) + (data @ vectors) ** 2 / variances).sum(axis=1) / 2)
    weights = softmax(-np.array(energies) - (z**2 + z[:, None] ** 2) / 2)
    return {name: (np.log(nodes[name]), weights.sum(axis)) for axis, name in enumerate(nodes)}


def count_standard_errors(draws, nodes, weights):
    """Return the largest deviation of `draws` (chains, draws) from the marginal, in MCSE."""
    from scipy.interpolate import CubicSpline

    fine_nodes = np.linspace(nodes[0], nodes[-1], 4001)
    fine_weights = softmax(CubicSpline(nodes, np.log(weights + 1e-300))(fine_nodes))
    mean = fine_weights @ fine_nodes
    statistics = [(draws, mean), ((draws - mean) ** 2, fine_weights @ (fine_nodes - mean) ** 2)]
    for probability in (0.05, 0.5, 0.95):
        quantile = np.interp(probability, np.cumsum(fine_weights) - fine_weights / 2, fine_nodes)
        statistics.append((1.0 * (draws < quantile), probability))
    return max(
        abs(values.mean() - exact) / array_stats.mcse(values) for values, exact in statistics
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="numbers of unknowns")
    sizes = parser.parse_args().sizes
    standard_errors, runs = {}, {}
    for label, noise_sd in NOISE_SDS.items():
        result, runs[f"{label} {sizes[0]}"] = invert_data(sizes[0], noise_sd)
        standard_errors[label] = max(
            count_standard_errors(np.log(result.posterior[name].values), *marginal)
            for name, marginal in compute_exact_marginals(sizes[0], noise_sd).items()
        )
    for size in sizes[1:]:
        runs[f"strong {size}"] = invert_data(size, NOISE_SDS["strong"])[1]
    costs = [runs[f"strong {size}"]["solves_per_effective_draw"] for size in sizes]
    print_figures(
        max_standard_errors=max(standard_errors.values()),
        growth=max(costs[1:], default=costs[0]) / costs[0],
        standard_errors=standard_errors,
        runs=runs,
    )


if __name__ == "__main__":
    main()
