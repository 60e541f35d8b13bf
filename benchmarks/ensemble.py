"""`rd.approximate_posterior` against a tuned ES-MDA, on black boxes with a budget of runs.

    python benchmarks/ensemble.py
    python benchmarks/ensemble.py --problems darcy --data-sets 0 --budgets 2000 --sides ours

The exact references and the peer's runs are cached, so an interrupted run resumes.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from _common import FIGURE_DIRECTORY, print_figures, run_in_subprocess
from _ensemble_peer import tune_peer
from _ensemble_problems import PROBLEM_BUILDERS, build_case
from _ensemble_reference import (
    compute_errors,
    compute_moments,
    compute_rms,
    load_reference,
    stack_variables,
)

import retrodict as rd

OUR_OPTIONS = {"ours": {}, "smoother": {"method": "ensemble"}}
SIDES = (*OUR_OPTIONS, "esmda", "large")
FULL_BUDGET, SMALL_BUDGET, LARGE_PROBLEM_BUDGET = 2000, 500, 1000
ERROR_KEYS = ("error", "mean_error", "sd_error", "field_error", "field_sd_error")


def run_ours(case, reference, budget, options):
    """Return the true and the stated errors of `rd.approximate_posterior`, and its cost."""
    run_count = 0

    def run_model(**parameters):
        nonlocal run_count
        run_count += 1
        return case.run_model(**parameters)

    problem = replace(case.problem, model=rd.BlackBox(run_model))
    start_time = time.process_time()
    result = rd.approximate_posterior(problem, max_solves=budget, seed=case.data_index, **options)
    moments = compute_moments(
        stack_variables(result.posterior, case.prior),
        stack_variables(result.forecasts, case.forecast_names),
    )
    if run_count > budget:
        raise SystemExit(f"{case.name} took {run_count} runs with max_solves={budget}.")
    stated = result.summary["approximation"]
    return compute_errors(moments, reference) | {
        "stated_mean_error": stated["mean_error"],
        "stated_sd_error": stated["sd_error"],
        "method": stated["method"],
        "run_count": run_count,
        "cpu_seconds": time.process_time() - start_time,
    }


def run_large_problem():
    """Print the model's time for `darcy` with a prior on 320 x 320 cells, averaged 8 x 8."""
    case, model_seconds = build_case("darcy", 0), []

    def run_model(log_k):
        start_time = time.perf_counter()
        outputs = case.run_model(log_k=log_k.reshape(40, 8, 40, 8).mean(axis=(1, 3)))
        model_seconds.append(time.perf_counter() - start_time)
        return outputs

    axis = (np.arange(320) + 0.5) / 320
    prior = {"log_k": rd.Matern((axis, axis), sd=1, length=0.4)}
    problem = replace(case.problem, model=rd.BlackBox(run_model), prior=prior)
    with tempfile.TemporaryDirectory() as output_directory:
        rd.approximate_posterior(
            problem, max_solves=LARGE_PROBLEM_BUDGET, seed=0, out=output_directory
        )
    print_figures(
        unknowns=axis.size**2,
        run_count=len(model_seconds),
        model_seconds=sum(model_seconds),
        cpu_seconds=time.process_time(),
    )


def measure_large_problem():
    """Return the figures of `run_large_problem` in a process of its own."""
    figures = run_in_subprocess(__file__, "--large-process")
    return figures | {"own_seconds": figures["process_seconds"] - figures["model_seconds"]}


def format_value(value):
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def run_side(side, cases, references, budget, cache_directory):
    """Yield the errors and the details of `side` on each of `cases`."""
    if side == "esmda":
        settings, errors = tune_peer(cases, references, budget, cache_directory)
        details = settings._asdict() | {"ensemble_size": settings.get_ensemble_size(budget)}
        yield from (case_errors | {"settings": details} for case_errors in errors)
    else:
        for case, reference in zip(cases, references, strict=True):
            yield run_ours(case, reference, budget, OUR_OPTIONS[side])


def select_rows(rows, **criteria):
    return [row for row in rows if criteria.items() <= row.items()]


def compute_median(values):
    return np.median(values) if len(values) else None


def compare_with_peer(rows, side, budget):
    """Return the median of the peer's error over that of `side`: overall, and for each problem."""
    ratios = {}
    for row in select_rows(rows, side=side, budget=budget):
        case_keys = {key: row[key] for key in ("problem", "data_index", "budget")}
        for peer_row in select_rows(rows, side="esmda", **case_keys):
            ratios.setdefault(row["problem"], []).append(peer_row["error"] / row["error"])
    medians = {name: np.median(values) for name, values in ratios.items()}
    return {
        "median": compute_median([ratio for values in ratios.values() for ratio in values]),
        "worst_problem": min(medians.values(), default=None),
        "by_problem": medians,
    }


def judge_stated_errors(rows):
    """Return how often, and how tightly, the stated errors of `rows` bound the true ones.

    A case is within its stated errors if both its means and its sds are. The fractions are of the
    cases that state them.
    """
    stated_keys = ("stated_mean_error", "stated_sd_error")
    stated_rows = [row for row in rows if all(row[key] is not None for key in stated_keys)]

    def stack_columns(*keys):
        return np.array([[row[key] for key in keys] for row in stated_rows]).reshape(-1, 2)

    def compute_fraction_within(true_errors):
        return (true_errors <= stated_errors).all(axis=1).mean() if stated_rows else None

    stated_errors = stack_columns(*stated_keys)
    forecast_errors = stack_columns("mean_error", "sd_error")
    mean_ratios, sd_ratios = (stated_errors / forecast_errors).T
    return {
        "within": compute_fraction_within(forecast_errors),
        "parameters_within": compute_fraction_within(
            stack_columns("field_error", "field_sd_error")
        ),
        "stated_over_true": {"mean": compute_median(mean_ratios), "sd": compute_median(sd_ratios)},
        "stated_count": len(stated_rows),
        "cannot_tell_count": len(rows) - len(stated_rows),
        "cannot_tell_median_error": compute_median(
            [row["error"] for row in rows if row not in stated_rows]
        ),
    }


def summarise_errors(rows):
    """Return the mean errors over the data sets, by budget, problem and side."""
    summary = {}
    for budget, problem, side in dict.fromkeys(
        (row["budget"], row["problem"], row["side"]) for row in rows
    ):
        group = select_rows(rows, budget=budget, problem=problem, side=side)
        entry = {key: np.mean([row[key] for row in group]) for key in ERROR_KEYS}
        if side == "esmda":
            entry["settings"] = group[0]["settings"]
        summary.setdefault(str(budget), {}).setdefault(problem, {})[side] = entry
    return summary


def summarise_rows(rows, budgets):
    """Return the benchmark's figures. One whose runs are not among `rows` is None."""
    full, small = (compare_with_peer(rows, "ours", size) for size in (FULL_BUDGET, SMALL_BUDGET))
    stated = {side: judge_stated_errors(select_rows(rows, side=side)) for side in OUR_OPTIONS}
    return {
        "error_vs_esmda": full["median"],
        "worst_problem_vs_esmda": full["worst_problem"],
        "error_vs_esmda_500": small["median"],
        "worst_problem_vs_esmda_500": small["worst_problem"],
        "within_stated_error": stated["ours"]["within"],
        "stated_errors": stated,
        "ratios": {
            side: {str(budget): compare_with_peer(rows, side, budget) for budget in budgets}
            for side in OUR_OPTIONS
        },
        "errors": summarise_errors(rows),
    }


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = list(PROBLEM_BUILDERS)
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--data-sets",
        nargs="+",
        type=int,
        default=range(5),
        help="indices that seed the data sets; the peer is tuned on these",
    )
    parser.add_argument("--budgets", nargs="+", type=int, default=[FULL_BUDGET, SMALL_BUDGET])
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=SIDES,
        default=SIDES,
        help='our default, our method="ensemble", the peer, and our cost for 102,400 unknowns',
    )
    parser.add_argument("--cache", type=Path, default=FIGURE_DIRECTORY / "ensemble-cache")
    parser.add_argument(
        "--max-mcse",
        type=float,
        default=0.03,
        help="a reference is extended until its forecast means have this error, in sds",
    )
    parser.add_argument("--large-process", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.large_process:
        run_large_problem()
        return
    # A child's peak memory starts from its parent's, so this precedes the references.
    large = measure_large_problem() if "large" in arguments.sides else None
    sides = [side for side in arguments.sides if side != "large"]
    rows, reference_quality = [], {}
    for name in arguments.problems if sides else ():
        cases = [build_case(name, index) for index in arguments.data_sets]
        references = [load_reference(case, arguments.cache, arguments.max_mcse) for case in cases]
        reference_quality[name] = {
            key: max(compute_rms(reference[key]) for reference in references)
            for key in ("mean_mcse", "sd_mcse")
        } | {"trusted_count": sum(reference["trusted"] for reference in references)}
        for budget, side in product(arguments.budgets, sides):
            outcomes = run_side(side, cases, references, budget, arguments.cache)
            for case, outcome in zip(cases, outcomes, strict=True):
                keys = {"problem": name, "data_index": case.data_index, "budget": budget}
                rows.append(keys | {"side": side} | outcome)
                print(*(f"{key}={format_value(x)}" for key, x in rows[-1].items()), flush=True)
    figures = summarise_rows(rows, arguments.budgets)
    print_figures(**figures, large=large, references=reference_quality)


if __name__ == "__main__":
    main()
