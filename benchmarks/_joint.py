"""What the benchmarks of joint reduction share."""

import tempfile

import numpy as np
from _common import compute_min_ess, invert_unchecked, save_figure, time_call
from matplotlib.figure import Figure

import retrodict as rd
from retrodict.optimisation.subspace import iter_whitened_draws

ESS = 4000
MAX_STANDARD_ERRORS = 4  # standard errors, since each comparison is the worst of over a hundred


def time_joint_inversion(build_problem, output_directory, **options):
    """Time an inversion to `ESS` effective draws, then save it in `output_directory`, untimed."""
    invert, _ = rd.invert, (rd.examples, rd.fem.model)
    elapsed, result = time_call(lambda: invert(build_problem(), seed=0, **{"ess": ESS} | options))
    result.save(output_directory)
    draws = np.concatenate([array.values for array in result.posterior.values()], axis=-1)
    summary_keys = ("route", "choice", "model_error", "reduced_model", "full_solves", "timings")
    return {"seconds": elapsed, "ess": compute_min_ess(draws)} | {
        k: result.summary[k] for k in summary_keys
    }


def measure_agreement(reduced, exact):
    """Return the differences of means and sds, and the part beyond Monte Carlo error, in sd."""

    def collect_column(result, key):
        return np.concatenate([estimate[key] for estimate in result.summary["parameters"].values()])

    figures = {}
    for key in ("mean", "sd"):
        gaps = np.abs(collect_column(reduced, key) - collect_column(exact, key)) / collect_column(
            exact, "sd"
        )
        errors = np.hypot(*(collect_column(r, f"mcse_{key}") for r in (reduced, exact)))
        errors /= collect_column(exact, "sd")
        figures[key] = {
            "rms_gap": np.sqrt(np.mean(gaps**2)),
            "rms_monte_carlo": np.sqrt(np.mean(errors**2)),
            "unexplained": max(0, (gaps - MAX_STANDARD_ERRORS * errors).max()),
        }
    return figures


def measure_errors_by_size(name, problem, exact, ranks, modes, slides):
    """Return `model_error` of the joint route by size, and plot it with the leading marginals."""
    sizes, results = [(r, n) for r in ranks for n in modes], {}
    with (
        tempfile.TemporaryDirectory() as checkpoint_directory
    ):  # its checkpoint holds the search for modes
        for size in dict.fromkeys([slides, *sizes]):
            method = rd.Joint(rank=size[0], modes=size[1])
            results[size] = invert_unchecked(
                problem, method=method, seed=0, ess=300, out=checkpoint_directory
            )
            print(size, results[size].summary["model_error"], results[size].trusted, flush=True)
    errors = {size: result.summary["model_error"] or np.nan for size, result in results.items()}

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[2, 3])
    axes = left.subplots()
    for rank in ranks:
        axes.semilogy(modes, [errors[rank, n] for n in modes], "o-", label=f"rank {rank}")
    axes.plot(slides[1], errors[slides], "k*", markersize=14, label=f"the slides' {slides}")
    axes.axhline(0.05, color="0.6")
    axes.set(xlabel="modes", ylabel="model_error")
    axes.legend()
    basis = rd.parameter_subspace(problem, result=exact, rank=6, draws=8).basis
    shown = {"exact": exact, f"{slides}": results[slides], f"{sizes[-1]}": results[sizes[-1]]}
    for label, result in shown.items():
        z = np.concatenate(list(iter_whitened_draws(result, problem.joint)), axis=1)
        grid = right.axes or right.subplots(2, 3).flat
        for i, (axes, along) in enumerate(
            zip(grid, basis @ z.reshape(-1, z.shape[-1]).T, strict=True)
        ):
            axes.hist(along, 25, density=True, histtype="step", label=label)
            axes.set(xlabel=f"direction {i + 1}", yticks=[])
    right.axes[0].legend()
    save_figure(figure, f"{name}_sizes.png")
    return {
        "model_error": {f"{r}, {n}": error for (r, n), error in errors.items()},
        "passes": [f"{r}, {n}" for (r, n), result in results.items() if result.trusted],
    }
