"""The 3-D study of Galbally et al. (2010), on the whole domain: 8,503,056 unknowns.

Usage: combustor_3d.py [DIRECTORY [NX,NY,NZ]]. Each part runs in a new process and stores its
figures in DIRECTORY, so the same command resumes. An interrupted part restarts, so that its time is
complete. The script needs 25 GB there, and deletes the snapshots after their last use.
Its solves run on the CPU. If JAX has a GPU, the figures of `combustor_gpu.py` follow under "gpu".
"""

import json
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
from _common import (
    FIGURE_DIRECTORY,
    make_prior_grid,
    print_figures,
    run_in_subprocess,
    stack_draws,
    time_call,
    to_named_parameters,
)
from _watch import track_peak_usage
from combustor_gpu import SOLVE_POINTS, measure_parts
from loky import ProcessPoolExecutor
from scipy.stats import qmc

import retrodict as rd
from retrodict.examples.combustor import LENGTH, build_synthetic_problem
from retrodict.examples.combustor3d import TRUTH, build_burner_model
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision
from retrodict.reduction import masks

WORKERS, GRID, TEST_POINT_COUNT = 2, 13, 25
SIZES, LARGEST = {"modes": 40, "term_modes": 50}, {"modes": 60, "term_modes": 80}
ESS = {"uniform": 400, "stretched": 2000}  # each takes more steps than the paper's chain had
PROPOSALS = {
    "uniform": rd.UniformBox({"lnA": 2.25 / 4, "E": 0.1 / 4}),
    "stretched": rd.StretchedGaussian(1.5),
}


def time_cold_solve(output_directory, cells, point_name):
    model = build_burner_model(cells, device="cpu")
    elapsed, u = time_call(lambda: model.state(**SOLVE_POINTS[point_name]))
    equations, x = (
        model.get_equations(Layout.from_values(TRUTH)),
        np.array([*SOLVE_POINTS[point_name].values()]),
    )
    with use_double_precision():
        relative_residual = np.linalg.norm(equations.compute_residual(u, x)) / np.linalg.norm(
            model.form.source
        )
    points = model.form.terms[0].point_count
    return {
        "seconds": elapsed,
        "relative_residual": relative_residual,
        "unknowns": len(u),
        "points": points,
    }


def build_paper_model(problem, output_directory, sizes):
    options = {"snapshots": "grid", "count": GRID, "tangents": False, "mask": "eim"}
    return rd.reduce(problem, out=output_directory, workers=WORKERS, seed=0, **options, **sizes)


def summarise_result(result):
    summary, estimates = result.summary, result.summary["parameters"]
    return {
        "steps": result.posterior["lnA"].size * summary["thin"],
        "tau": estimates["lnA"]["tau"],
        **{key: summary[key] for key in ("acceptance", "trusted", "full_solves", "model_error")},
        **{
            f"{name}_{key}": estimates[name][key]
            for name in estimates
            for key in ("mean", "sd", "mcse_mean")
        },
    }


def run_chains(problem, model, **options):
    return {
        name: rd.invert(problem, seed=0, method=proposal, ess=ESS[name], reduced=model, **options)
        for name, proposal in PROPOSALS.items()
    }


def run_study(output_directory, cells):
    """Time the complete study: data, snapshots, reduction, and both chains with validation."""
    with track_peak_usage(output_directory / "study") as peak_usage:
        start_time = time.perf_counter()
        problem = rd.examples.combustor_3d(cells=cells, device="cpu")
        reducing, model = time_call(
            lambda: build_paper_model(problem, output_directory / "study", SIZES)
        )
        sampling, results = time_call(lambda: run_chains(problem, model, workers=WORKERS))
        elapsed = time.perf_counter() - start_time
    np.save(
        output_directory / "held_out_40_50.npy",
        model.many(**to_named_parameters(draw_test_points(problem))),
    )
    return {
        "seconds": elapsed,
        "reducing_seconds": reducing,
        "sampling_seconds": sampling,
        **peak_usage,
        "notes": model.notes,
        "chains": {name: summarise_result(result) for name, result in results.items()},
        "reduced_solve": measure_solve_times(
            model, stack_draws(results["stretched"]).reshape(-1, 2)
        ),
        "posterior": compute_moments(problem, model),
    }


def measure_solve_times(model, draws):
    x = np.random.default_rng(0).permutation(np.unique(draws, axis=0))
    x = np.resize(x, (20_000, 2))
    with use_double_precision():
        compiled = model.compile_model(model.layout)
        alone = jax.jit(
            lambda arrays, x: jax.lax.map(lambda row: compiled.function(arrays, row), x)
        )
        runs = {
            "batch_us": lambda: model.many(**to_named_parameters(x)),
            "one_at_a_time_us": lambda: np.asarray(alone(compiled.arrays, x)),
        }
        return {
            name: 1e6 * np.median([time_call(run)[0] for _ in range(7)]) / len(x)
            for name, run in runs.items()
        }


def compute_moments(problem, model, count=512, data_sets=200):
    """Return posterior moments by the midpoint rule, for the data and for other noise draws."""
    midpoints = (np.arange(count) + 0.5) / count
    axes = [prior.low + (prior.high - prior.low) * midpoints for prior in problem.prior.values()]
    x = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    y, sd = model.many(**to_named_parameters(x)), problem.noise.sd
    failed = np.isnan(y[:, 0])
    x, y, exact = x[~failed], y[~failed], model(**TRUTH)

    def compute_posterior_moments(data):
        misfit = np.sum(((y - data) / sd) ** 2, axis=1) / 2
        weights = np.exp(misfit.min() - misfit)
        mean = np.average(x, axis=0, weights=weights)
        return mean, np.sqrt(np.average((x - mean) ** 2, axis=0, weights=weights))

    noise = sd * np.random.default_rng(1).standard_normal((data_sets, len(exact)))
    spreads = np.array([compute_posterior_moments(exact + noise_draw)[1] for noise_draw in noise])
    return dict(zip(("mean", "sd"), compute_posterior_moments(problem.data), strict=True)) | {
        "sd_of_other_data_q05_q50_q95": np.quantile(spreads, [0.05, 0.5, 0.95], axis=0),
        "outlet_over_inlet": exact[-1] / exact[0],
        "failed_reduced_solves": failed.sum(),
    }


def run_longer(output_directory, cells):
    """Repeat the study on a coarse burner of twice the length; the paper gives no lengths."""
    problem = build_synthetic_problem(build_burner_model((48, 12, 12), 2 * LENGTH), TRUTH, 0)
    model = build_paper_model(problem, None, SIZES)
    results = run_chains(problem, model)
    return {name: summarise_result(r) for name, r in results.items()} | {
        "posterior": compute_moments(problem, model)
    }


def draw_test_points(problem):
    low, high = make_prior_grid(problem, 2)[[0, -1]]
    return qmc.scale(qmc.LatinHypercube(2, rng=0).random(TEST_POINT_COUNT), low, high)


def truncate_model(model, pivots, order, n, m):
    """Return `model` truncated to its first `n` modes and `m` EIM points, which are nested.

    `pivots` are the term's modes at the points, in the model's order, and `order` is the EIM's.
    """
    projection, rows = model.solver.projection, order[:m]
    (term,) = projection.terms
    test = term.test[:n, 0] @ pivots[:, :m] @ np.linalg.inv(pivots[rows, :m])
    term = term._replace(
        offset=term.offset[:, rows],
        state=term.state[:, rows, :n],
        fields=term.fields[:, rows],
        test=test[:, None],
    )
    smaller = projection._replace(
        source=projection.source[:n],
        linear=projection.linear[:n, :n],
        weights=projection.weights[:n],
        anchor_a=projection.anchor_a[:, :n],
        anchor_da=projection.anchor_da[:, :n],
        terms=(term,),
    )
    return replace(
        model,
        solver=replace(model.solver, projection=smaller),
        output_map=replace(model.output_map, matrix=model.output_map.matrix[:, :n]),
        state_map=replace(model.state_map, frame=np.empty((0, 1 + n))),
    )


def _solve_full_outputs(model, x, guess):
    with use_double_precision():
        equations = model.get_equations(Layout.from_values(TRUTH))
        return equations.compute_outputs(
            equations.solve(x, guess() if callable(guess) else guess), x
        )[:, 0]


def run_convergence(output_directory, cells):
    """Return the errors of a larger model from the study's snapshots, truncated to each size."""
    problem, eim, selection = (
        rd.examples.combustor_3d(cells=cells, device="cpu"),
        masks.select_eim_rows,
        [],
    )

    def record_selection(modes):
        selection[:] = modes, eim(modes)
        return selection[1]

    with patch.object(masks, "select_eim_rows", record_selection):
        model = build_paper_model(problem, output_directory / "study", LARGEST)
    pivots, order = selection[0][np.sort(selection[1])], np.argsort(np.argsort(selection[1]))
    x = draw_test_points(problem)
    with use_double_precision(), ProcessPoolExecutor(WORKERS) as pool:
        truth = np.array(
            [
                *pool.map(
                    _solve_full_outputs, [problem.model] * len(x), x, model.build_initial_guesses(x)
                )
            ]
        )

    def summarise_errors(y):
        errors = np.linalg.norm(y - truth, axis=1) / np.linalg.norm(truth, axis=1)
        return {"mean": np.nanmean(errors), "failed": np.isnan(errors).sum()}

    return {
        "study": summarise_errors(np.load(output_directory / "held_out_40_50.npy")),
        **{
            f"n{n}_m{m}": summarise_errors(
                truncate_model(model, pivots, order, n, m).many(**to_named_parameters(x))
            )
            for m in (20, 30, 40, 50, 65, 80)
            for n in (10, 20, 30, 40, 50, 60)
            if n <= model.modes and m <= len(order)
        },
    }


def run_invert(output_directory, cells):
    """Time `rd.invert` with only `seed`, `out` and `workers`, after the generation of the data."""
    problem = rd.examples.combustor_3d(cells=cells, device="cpu")
    with track_peak_usage(output_directory / "invert") as peak_usage:
        elapsed, result = time_call(
            lambda: rd.invert(problem, seed=0, out=output_directory / "invert", workers=WORKERS)
        )
    return {
        "seconds": elapsed,
        **peak_usage,
        **summarise_result(result),
        "timings": result.summary["timings"],
    }


def main(output_directory=FIGURE_DIRECTORY / "combustor_3d", cells="108,54,54"):
    output_directory, figures = Path(output_directory), {}
    output_directory.mkdir(parents=True, exist_ok=True)
    for part in [*SOLVE_POINTS, "study", "convergence", "invert", "longer"]:
        if not (figures_path := output_directory / f"{part}.json").exists():
            shutil.rmtree(output_directory / part, ignore_errors=True)
            part_figures = run_in_subprocess(
                __file__, output_directory, cells, part, one_core=part in SOLVE_POINTS
            )
            figures_path.write_text(json.dumps(part_figures))
        figures[part] = json.loads(figures_path.read_text())
        if part in ("convergence", "invert"):
            shutil.rmtree(
                output_directory / part.replace("convergence", "study") / "snapshots", True
            )
    size, figures["gpu"] = figures["mid_range"], measure_parts(cells)
    print_figures(unknowns=size["unknowns"], quadrature_points=size["points"], **figures)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        arguments, part = (Path(sys.argv[1]), tuple(map(int, sys.argv[2].split(",")))), sys.argv[3]
        print_figures(
            **(
                time_cold_solve(*arguments, part)
                if part in SOLVE_POINTS
                else globals()[f"run_{part}"](*arguments)
            )
        )
    else:
        main(*sys.argv[1:])
