"""The 2-D study of Galbally et al. (2010): Table I, Figures 3 and 4, and the Markov chains.

The figures are written to out/benchmarks/. The peer is pyMOR's POD and DEIM of the same snapshots.
"""

import numpy as np
from _common import (
    PAPER_OPTIONS,
    build_paper_model,
    make_prior_grid,
    print_figures,
    save_figure,
    solve_full_states,
    time_call,
    to_named_parameters,
)
from _pymor import build_guess_function, build_peer_model
from matplotlib.figure import Figure

import retrodict as rd
from retrodict.evaluation.warm_starts import Solution
from retrodict.numerics.backend import use_double_precision
from retrodict.reduction.options import ReductionOptions
from retrodict.reduction.project import Snapshots

MODES, TERM_MODES = [5, 10, 20, 30, 40], [20, 30, 40, 50]
PUBLISHED = [2.25e-2, 3.03e-3, 1.18e-4, 1.26e-5, 2.47e-6]  # Table I, with the BPIM and m = 50
AGREE_WITHIN = 4  # Monte Carlo standard errors


def compute_relative_errors(y, truth):
    return np.linalg.norm(y - truth, axis=1) / np.linalg.norm(truth, axis=1)


def measure_convergence(problem, x, states, test, truth):
    """Return the errors at `test` for each (mask, m, n), reusing the solved `states`."""
    snapshots = Snapshots(problem.model, problem.joint, tangents=False)
    with use_double_precision():
        for point, u in zip(x, states.T, strict=True):
            du = snapshots.equations.compute_tangents(u, point)
            outputs = problem.model.form.outputs
            snapshots.add_solution(
                Solution(point, outputs @ u, outputs @ du, np.column_stack([u, du]))
            )
        return {
            (mask, m, n): compute_relative_errors(
                snapshots.build_model(ReductionOptions(n, m, mask=mask)).many(
                    **to_named_parameters(test)
                ),
                truth,
            )
            for mask in ("eim", "bpim")
            for m in TERM_MODES
            for n in MODES
        }


def build_table_one(errors):
    """Return, for m = 50, the mean and maximum error of successful solves, and the failures."""
    table = {}
    for n, published in zip(MODES, PUBLISHED, strict=True):
        table[n] = {"paper_mean": published}
        for mask in ("eim", "bpim"):
            mask_errors = errors[mask, 50, n]
            table[n][mask] = {
                "mean": np.nanmean(mask_errors),
                "max": np.nanmax(mask_errors),
                "failed": np.isnan(mask_errors).sum(),
            }
        print(f"n = {n}:", end=" ")
        print_figures(**table[n])
    return table


def draw_figures(errors, spectra):
    axes = Figure(layout="constrained").subplots()
    for i, m in enumerate(TERM_MODES):
        for mask, style in [("eim", "-o"), ("bpim", "--s")]:
            means = [np.nanmean(errors[mask, m, n]) for n in MODES]
            axes.semilogy(MODES, means, style, color=f"C{i}", label=f"{mask.upper()}, m = {m}")
    axes.set(xlabel="n", ylabel="mean relative output error")
    axes.legend()
    save_figure(axes.figure, "figure3.png")
    axes = Figure(layout="constrained").subplots()
    for name, values in spectra.items():
        if values.size:
            axes.semilogy(np.arange(1, values.size + 1), values / values[0], label=name)
    axes.set(xlabel="index", ylabel="singular value, relative to the largest")
    axes.legend()
    save_figure(axes.figure, "figure4.png")


def compute_grid_moments(problem, model, count=256):
    """Return means and sds by the midpoint rule, with full solves where there is any mass."""
    midpoints = (np.arange(count) + 0.5) / count
    axes = [prior.low + (prior.high - prior.low) * midpoints for prior in problem.prior.values()]
    x = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)

    def compute_misfit(y):
        return np.sum(((y - problem.data) / problem.noise.sd) ** 2, axis=1) / 2

    reduced_misfit = compute_misfit(model.many(**to_named_parameters(x)))
    x = x[reduced_misfit < reduced_misfit.min() + 25]
    weights = np.exp(
        -compute_misfit((problem.model.form.outputs @ solve_full_states(problem, x)).T)
    )
    mean = np.average(x, axis=0, weights=weights)
    sd = np.sqrt(np.average((x - mean) ** 2, axis=0, weights=weights))
    return {name: {"mean": mean[i], "sd": sd[i]} for i, name in enumerate(problem.prior)}


def run_chain(problem, grid, **options):
    """Return a run's figures, with its largest distance from `grid` in standard errors."""
    try:
        result = rd.invert(problem, seed=0, **options)
    except rd.NotConverged as error:  # only a run with max_solves
        result = error.result
    summary, accepted = result.summary, result.groups["sample_stats"]["acceptance_rate"].values
    estimates = summary["parameters"]
    batches = [part.mean() for part in np.array_split(accepted.ravel(), 40)]
    return {
        "steps": accepted.size * summary["thin"],
        "acceptance": summary["acceptance"],
        "acceptance_error": np.std(batches, ddof=1) / np.sqrt(len(batches)),
        "tau": [estimates[name][key] for key in ("tau", "tau_variance") for name in estimates],
        **{f"{name}_{key}": estimates[name][key] for name in estimates for key in ("mean", "sd")},
        "errors_from_grid": max(
            abs(estimates[name][key] - grid[name][key]) / estimates[name][f"mcse_{key}"]
            for name in estimates
            for key in ("mean", "sd")
        ),
    }


def compare_chains(problem, model):
    grid = compute_grid_moments(problem, model)
    box = rd.UniformBox(
        {name: (prior.high - prior.low) / 4 for name, prior in problem.prior.items()}
    )
    stretched = rd.StretchedGaussian(1.5)
    options = {
        "box_reduced": {"method": box, "reduced": model, "ess": 2000},
        "box_full": {"method": box, "reduced": False, "max_solves": 15_000},
        "stretched_reduced": {"method": stretched, "reduced": model, "ess": 10_000},
        "stretched_full": {"method": stretched, "reduced": False},
        "auto_reduced": {"ess": 100_000},
        "auto_full": {"reduced": False, "ess": 2000},
    }
    chains = {}
    for name, entry in options.items():
        chains[name] = run_chain(problem, grid, **entry)
        print(
            name,
            {key: np.round(value, 4).tolist() for key, value in chains[name].items()},
            flush=True,
        )
    distances = [entry["errors_from_grid"] for entry in chains.values()]
    for proposal in ("box", "stretched"):
        reduced, full = chains[f"{proposal}_reduced"], chains[f"{proposal}_full"]
        error = np.hypot(reduced["acceptance_error"], full["acceptance_error"])
        distances.append(abs(reduced["acceptance"] - full["acceptance"]) / error)
    return {
        "grid": grid,
        "chains": chains,
        "largest_distance": max(distances),
        "agree": max(distances) < AGREE_WITHIN,
    }


def main():
    problem = rd.examples.combustor_2d()
    x, test = make_prior_grid(problem, PAPER_OPTIONS["count"]), make_prior_grid(problem, 23)
    states = solve_full_states(problem, x)
    truth = (problem.model.form.outputs @ solve_full_states(problem, test)).T
    model = build_paper_model(problem)
    headline = compute_relative_errors(model.many(**to_named_parameters(test)), truth)
    prior_draws = problem.joint.transform_latent(
        np.random.default_rng(0).standard_normal((200_000, 2))
    )
    failed = (
        np.isnan(headline).sum()
        + np.isnan(model.many(**to_named_parameters(prior_draws))[:, 0]).sum()
    )

    peer, coefficients = build_peer_model(problem.model, x, states)
    guess = build_guess_function(x, coefficients)
    peer_errors = compute_relative_errors(
        np.array([peer(point, guess(point)) for point in test]), truth
    )

    errors = measure_convergence(problem, x, states, test, truth)
    draw_figures(errors, model.spectra)
    print_figures(
        mean_error=headline.mean(),
        mean_error_bpim=errors["bpim", 50, 40].mean(),
        mean_error_pymor=peer_errors.mean(),
        failed_solves=failed,
        cold_full_solve_seconds=time_call(lambda: problem.model(lnA=7.25, E=0.05))[0],
        table=build_table_one(errors),
        **compare_chains(problem, model),
    )


if __name__ == "__main__":
    main()
