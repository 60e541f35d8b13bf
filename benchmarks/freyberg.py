"""A PEST case with 8,175 parameters and 1,000 runs of MODFLOW 6, beside ES-MDA and pyEMU.

    python benchmarks/freyberg.py [--runs N] [--peer FILE] [--out DIRECTORY]

It needs `mf6` on the PATH. `--peer` names a JSON file that keeps ES-MDA's figures between calls.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from _common import print_figures, require_reference_data, run_in_subprocess

import retrodict as rd
from retrodict.models.blackbox import split_outputs
from retrodict.results.estimates import to_json_value

DATA_DIRECTORY = require_reference_data("data/pest")
CONTROL_FILE = "freyberg6_run.pst"
FORECASTS = ("headwater_20171130", "tailwater_20161130", "trgw_0_9_1_20161130")
ASSIMILATION_COUNT = 4  # ES-MDA runs its ensemble once more, for the forecasts
PYEMU_TOLERANCE = 5.01e-7  # relative; pyEMU writes seven significant digits


def prepare_case(parent_directory):
    """Extract the case for today's MODFLOW 6, name its forecasts, and return its directory."""
    with tarfile.open(DATA_DIRECTORY / "freyberg.tar.gz") as archive:
        archive.extractall(parent_directory, filter="data")
    directory = Path(parent_directory, "freyberg")
    for name, text, replacement in [
        ("freyberg6.ims", "HCLOSE", "DVCLOSE"),
        (CONTROL_FILE, "pestmode", f"forecasts {','.join(FORECASTS)}\npestmode"),
    ]:
        (directory / name).write_text((directory / name).read_text().replace(text, replacement))
    return directory


def summarise_draws(draws):
    """Return the mean and the standard deviation of each forecast in `draws`, by name."""
    return {
        name: {"mean": float(np.nanmean(draws[name])), "sd": float(np.nanstd(draws[name], ddof=1))}
        for name in FORECASTS
    }


def measure_ours(directory, run_count, output_directory):
    """Return the figures of the user's call, with the CPU times of this whole process."""
    problem = rd.read_problem(directory / CONTROL_FILE)
    result = rd.approximate_posterior(problem, max_solves=run_count, seed=0, out=output_directory)
    times = os.times()
    return {
        "runs": result.summary["full_solves"],
        "failed_runs": result.summary["failed_solves"],
        "method": result.summary["method"],
        "own_seconds": times.user + times.system,
        "modflow_seconds": times.children_user + times.children_system,
        "forecasts": summarise_draws({name: result.forecasts[name].values for name in FORECASTS}),
        "approximation": result.summary["approximation"],
    }


def run_ensemble(problem, z):
    """Return the outputs and the forecasts at the rows of `z`, with NaN for a failed run."""
    outputs = np.full((len(z), problem.schema.data.size), np.nan)
    forecasts = {name: np.full(len(z), np.nan) for name in FORECASTS}
    for index, x in enumerate(problem.joint.transform_latent(z)):
        try:
            returned = problem.model.fn(**problem.joint.layout.build_arguments(x))
        except rd.ModelError:
            continue
        outputs[index], values = split_outputs(returned)
        for name in FORECASTS:
            forecasts[name][index] = values[name]
    return outputs, forecasts


def measure_peer(directory, run_count):
    """Return ES-MDA's forecasts, for the same prior in whitened coordinates and the same model."""
    from iterative_ensemble_smoother import ESMDA

    problem, rng = rd.read_problem(directory / CONTROL_FILE), np.random.default_rng(0)
    mask = problem.likelihood.observed_mask
    data, noise_sd = problem.schema.data.ravel()[mask], problem.likelihood.scales[mask]
    member_count = run_count // (ASSIMILATION_COUNT + 1)
    z = rng.standard_normal((member_count, problem.joint.dim))
    smoother = ESMDA(noise_sd**2, data, alpha=ASSIMILATION_COUNT, seed=rng)
    outputs, prior_forecasts = run_ensemble(problem, z)
    for _ in range(ASSIMILATION_COUNT):
        success_mask = np.isfinite(outputs[:, mask]).all(axis=1)
        smoother.prepare_assimilation(Y=outputs[success_mask][:, mask].T)
        z = smoother.assimilate_batch(X=z[success_mask].T).T
        outputs, forecasts = run_ensemble(problem, z)
    return {
        "budget": run_count,
        "members": member_count,
        "forecasts": summarise_draws(forecasts),
        "prior_forecasts": summarise_draws(prior_forecasts),
    }


def load_or_measure_peer(directory, run_count, path):
    """Return the peer's figures, from `path` if it holds them for this `run_count`."""
    if path and path.exists() and (stored := json.loads(path.read_text()))["budget"] == run_count:
        return stored
    figures = measure_peer(directory, run_count)
    if path:
        path.write_text(json.dumps(figures))
    return figures


def have_equal_content(path, reference_path):
    """Return whether two files have the same words, and numbers equal to pyEMU's precision."""
    lines, reference_lines = (p.read_text().splitlines() for p in (path, reference_path))
    if [len(line.rstrip()) for line in lines] != [len(line.rstrip()) for line in reference_lines]:
        return False
    return all(
        word == reference or abs(float(reference) / float(word) - 1) <= PYEMU_TOLERANCE
        for line, reference_line in zip(lines, reference_lines, strict=True)
        for word, reference in zip(line.split(), reference_line.split(), strict=True)
    )


def measure_cpu_milliseconds(function):
    """Return the value of `function` and its CPU time."""
    start_time = time.process_time()
    return function(), 1e3 * (time.process_time() - start_time)


def compare_with_pyemu(directory, output_directory):
    """Return whether pyEMU writes, reads and opens the same, for one posterior realisation."""
    import pyemu

    case = rd.read_problem(directory / CONTROL_FILE).model.case
    with chdir(directory):
        control = pyemu.Pst(CONTROL_FILE)
    parameters = pyemu.ParameterEnsemble.from_csv(control, output_directory / "posterior.par.csv")
    observations = pyemu.ObservationEnsemble.from_csv(
        control, output_directory / "posterior.obs.csv"
    )
    values = parameters._df.iloc[0]
    scaled = (values * control.parameter_data.scale + control.parameter_data.offset).to_dict()
    ours, theirs = (shutil.copytree(directory, directory.with_name(n)) for n in ("ours", "pyemu"))

    def write_with_pyemu():
        for template, name in zip(control.template_files, control.input_files, strict=True):
            pyemu.pst_utils.write_to_template(scaled, theirs / template, theirs / name)

    def read_with_pyemu():
        tables = [
            pyemu.pst_utils.InstructionFile(str(ours / name)).read_output_file(str(ours / output))
            for name, output in zip(control.instruction_files, control.output_files, strict=True)
        ]
        return {name: value for table in tables for name, value in table.obsval.items()}

    row = values[list(case.parameters.names)].to_numpy()
    _, write_time = measure_cpu_milliseconds(lambda: case.write_inputs(ours, row))
    _, pyemu_write_time = measure_cpu_milliseconds(write_with_pyemu)
    subprocess.run(["mf6"], cwd=ours, stdout=subprocess.DEVNULL, check=True)
    outputs, read_time = measure_cpu_milliseconds(lambda: case.read_outputs(ours))
    expected_outputs, pyemu_read_time = measure_cpu_milliseconds(read_with_pyemu)
    names = [item.name for reader in case.readers for item in reader.instructions.observations]
    return {
        "templates_equal": all(have_equal_content(ours / n, theirs / n) for n in case.input_paths),
        "instructions_equal": dict(zip(names, outputs, strict=True)) == expected_outputs,
        "ensembles_complete": set(parameters.columns) == set(control.par_names)
        and set(observations.columns) == set(control.obs_names),
        "write_ms": {"ours": write_time, "pyemu": pyemu_write_time},
        "read_ms": {"ours": read_time, "pyemu": pyemu_read_time},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--out", type=Path, help="keep our result in this directory")
    options = parser.parse_args()
    if options.case:  # our side, in a process whose CPU time is all its own
        print(json.dumps(to_json_value(measure_ours(options.case, options.runs, options.out))))
        return
    if not shutil.which("mf6"):
        print("Skipped: mf6 is not on the PATH.")
        return
    if options.out and options.out.exists():
        parser.error(f"--out {options.out} exists, and a resumed run would not be timed whole")
    with tempfile.TemporaryDirectory() as parent_directory:
        directory = prepare_case(parent_directory)
        output_directory = options.out or Path(parent_directory, "out")
        ours = run_in_subprocess(
            __file__, directory, "--runs", options.runs, "--out", output_directory
        )
        pyemu_figures = compare_with_pyemu(directory, output_directory)
        peer = load_or_measure_peer(directory, options.runs, options.peer)
        with (directory / "truth.obs_data.csv").open() as file:
            truth = {row["obsnme"]: float(row["obsval"]) for row in csv.DictReader(file)}
    our_forecasts = ours.pop("forecasts")
    print_figures(
        own_share=ours["own_seconds"] / (ours["own_seconds"] + ours["modflow_seconds"]),
        forecasts={
            name: {
                "truth": truth[name],
                "ours": our_forecasts[name],
                "esmda": peer["forecasts"][name],
                "prior": peer["prior_forecasts"][name],
            }
            for name in FORECASTS
        },
        **pyemu_figures,
        ours=ours,
        esmda_members=peer["members"],
    )


if __name__ == "__main__":
    main()
