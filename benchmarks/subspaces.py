"""Subspaces: their KL error against its bound, the three references, and sampling within them.

Pictures go to out/benchmarks.
"""

from itertools import product

import jax.numpy as jnp
import numpy as np
from _common import invert_unchecked, print_figures, save_figure
from matplotlib.figure import Figure
from scipy.special import logsumexp, softmax

import retrodict as rd
from retrodict.api.analysis import REFERENCES
from retrodict.inference.settings import Settings, open_context
from retrodict.optimisation.subspace import SUBSPACE_KINDS
from retrodict.results.plots.figures import compose_figure
from retrodict.results.plots.geometry import PlotGeometry
from retrodict.results.plots.maps import build_colour_scale, build_map_panel

RANKS, OUTER_SAMPLE_COUNT, INNER_SAMPLE_COUNT = (2, 5, 10, 20, 40), 100, 24
SAMPLED_RANKS = (2, 5, 20, 60)
COLOURS = {"posterior": "red", "laplace": "black", "prior": "blue"}


def estimate_kl(run, z, basis):
    """Return E log(L / mean of L over the complement), and its standard error.

    The inner mean is estimated, which can only make the expectation too large. Where the error is
    small, the ratio of the two likelihoods, whose mean is 1, serves as a control variate.
    """
    ratios = run.full.compute_misfit(z)
    for i, point in enumerate(z):
        prior_draws = run.streams.sampling.standard_normal((INNER_SAMPLE_COUNT, len(point)))
        inner = run.full.compute_misfit(prior_draws + (point - prior_draws) @ basis.T @ basis)
        ratios[i] += logsumexp(-inner) - np.log(INNER_SAMPLE_COUNT)
    terms = -ratios + (np.expm1(ratios) if ratios.std() < 0.7 else 0)
    return np.mean(terms), np.std(terms) / np.sqrt(len(terms))


def measure_errors_and_bounds():
    problem = rd.examples.elliptic(cells=(30, 10))
    result, table = rd.invert(problem, seed=0, ess=2000), {}
    draws = rd.invert(problem, seed=1).posterior["log_k"].values.reshape(-1, 300)
    z = problem.joint.invert_transform(
        draws[:: len(draws) // OUTER_SAMPLE_COUNT][:OUTER_SAMPLE_COUNT]
    )
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = dict(zip(SUBSPACE_KINDS, figure.subplots(1, 3, sharey=True), strict=True))
    with open_context(problem, Settings(seed=0)) as run:
        for kind, reference in product(SUBSPACE_KINDS, REFERENCES):
            subspace = rd.parameter_subspace(
                problem, kind=kind, reference=reference, result=result, rank=1
            )
            ranks = [rank for rank in RANKS if rank <= len(subspace.vectors)]
            kl, error = np.transpose([estimate_kl(run, z, subspace.vectors[:r]) for r in ranks])
            table[f"{kind}, {reference}"] = {
                "kl": kl,
                "error": error,
                "bound": subspace.bounds[ranks],
            }
            axes, colour = panels[kind], COLOURS[reference]
            axes.errorbar(ranks, kl, 2 * error, color=colour, label=f"{reference}: measured")
            axes.semilogy(ranks, subspace.bounds[ranks], "--", color=colour, label="its bound")
            axes.set(title=kind, xlabel="rank")
    axes.legend(fontsize=7)
    save_figure(figure, "subspace_errors.png")
    return table


def predict_nonlinear(a, b):
    return 2 * jnp.tanh(1.5 * a) + 0.3 * jnp.exp(1.2 * b)


def compare_references_2d():
    """Return the KL errors and their bounds, by quadrature, for two values of the datum."""
    figure, table, sd = Figure(figsize=(9, 4.5), layout="constrained"), {}, 0.3
    along, across = np.meshgrid(*[np.linspace(-6, 6, 801)] * 2, indexing="ij")
    log_prior = -(along**2 + across**2) / 2
    for axes, datum in zip(figure.subplots(1, 2), (0.3, 5.0), strict=True):
        prior = {"a": rd.Normal(0, 1), "b": rd.Normal(0, 1)}
        problem = rd.Problem(
            rd.Differentiable(predict_nonlinear), prior, [datum], rd.GaussianNoise(sd=sd)
        )
        result = rd.invert(problem, seed=0, ess=2000)
        for reference in REFERENCES:
            subspace = rd.parameter_subspace(
                problem, reference=reference, result=result, rank=1, draws=500
            )
            cos, sin = subspace.basis[0]
            a, b = cos * along - sin * across, sin * along + cos * across
            log_like = -(((problem.model(a=a, b=b) - datum) / sd) ** 2) / 2
            weights = softmax(log_like + log_prior)
            averaged = logsumexp(log_like, axis=1, b=softmax(-(across[0] ** 2) / 2), keepdims=True)
            table[f"datum {datum}, {reference}"] = {
                "degrees": np.degrees(np.arctan(sin / cos)),
                "kl": np.sum(weights * (log_like - averaged)),
                "bound": subspace.bound,
            }
            axes.axline((0, 0), (cos, sin), color=COLOURS[reference], label=reference)
        axes.contourf(a, b, weights, cmap="Greys", alpha=0.6)
        axes.set(title=f"datum {datum}", xlim=(-3, 3), ylim=(-3, 3), xlabel="a", ylabel="b")
    axes.legend()
    save_figure(figure, "subspace_references.png")
    return table


def measure_sampling():
    """Return the errors of subspace sampling, as RMS over the field in posterior sd."""
    problem = rd.examples.elliptic(cells=(119, 39), prior="matern")
    full = invert_unchecked(problem, seed=0, method="hessian-langevin", max_solves=80_000)
    field, table = full.groups["field_log_k"], {}
    mean, sd = field["mean"].values, field["sd"].values
    estimate = full.summary["parameters"]["log_k"]
    subspace = rd.parameter_subspace(problem, result=full, rank=1)
    for rank in SAMPLED_RANKS:
        method = rd.InSubspace(subspace.with_rank(rank), sampler="adaptive-mala")
        result = invert_unchecked(problem, seed=0, method=method, max_solves=100_000)
        moments = method.subspace.moments(result)
        table[rank] = {
            "mean_gap": np.sqrt(np.mean(((moments.mean["log_k"] - mean) / sd) ** 2)),
            "sd_gap": np.sqrt(np.mean((moments.sd["log_k"] / sd - 1) ** 2)),
            "model_error": result.summary["model_error"],
            "solves_per_ess": result.summary["full_solves"] / result.summary["min_ess"],
        }
        if rank == 20:
            maps = {
                "subspace": moments.subspace_variance["log_k"],
                "complement": moments.complement_variance["log_k"],
                "their sum": moments.variance["log_k"],
                "full space": sd**2,
            }
    geometry = PlotGeometry.from_dataset(field)
    colours = build_colour_scale([0, sd.max() ** 2], "viridis")
    panels = [
        build_map_panel(geometry, f"variance: {title}", values, colours)
        for title, values in maps.items()
    ]
    save_figure(compose_figure(panels), "subspace_variance.png")
    table["hessian-langevin"] = {
        "mean_gap": np.sqrt(
            np.mean((estimate["mcse_mean"] / sd) ** 2)
        ),  # its own Monte Carlo error
        "sd_gap": np.sqrt(np.mean((estimate["mcse_sd"] / sd) ** 2)),
        "solves_per_ess": full.summary["full_solves"] / full.summary["min_ess"],
    }
    return table


def main():
    elliptic, plane = measure_errors_and_bounds(), compare_references_2d()
    print(elliptic, plane, sep="\n", flush=True)
    largest = max(np.max(row["kl"] / row["bound"]) for row in [*elliptic.values(), *plane.values()])
    print_figures(
        bound_holds=largest <= 1,
        largest_error_over_bound=largest,
        ranks=RANKS,
        elliptic=elliptic,
        two_dimensions=plane,
        sampling=measure_sampling(),
    )


if __name__ == "__main__":
    main()
