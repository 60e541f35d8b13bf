"""The `retrodict` command: arguments, and exit status."""

import io
import os
import sys
from collections.abc import Callable
from importlib.resources import files
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

import retrodict as rd
from retrodict.cli import options
from retrodict.errors import (
    InputError,
    NotConverged,
    RetrodictError,
    StorageError,
    convert_errors,
    format_names,
    require_choice,
)
from retrodict.evaluation.executors.interrupts import handle_lost_interrupts
from retrodict.storage.files import write_atomically
from retrodict.system.commands import quote_argument

BAD_INPUT_STATUS, UNTRUSTED_STATUS, INTERRUPTED_STATUS = 2, 3, 130

app = typer.Typer(
    help="Infer a simulation's unknown inputs from measurements, with checked uncertainty.\n\n"
    "Exit status: 0 for a trusted answer, or an approximate one on request; 2 for bad input; 3 for "
    "an untrusted answer.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_requested: bool) -> None:
    """Print the version and exit, if `is_requested`."""
    if is_requested:
        print(f"retrodict {rd.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None: ...


def _add_inversion_command(
    name: str, argument: Any, build_problem: Callable[..., "rd.Problem"], help_text: str
) -> None:
    """Add the command `name`, which inverts the problem that `build_problem` returns."""

    def run_inversion(
        source: argument,
        out: options.Out = Path("out"),
        seed: options.Seed = 0,
        cells: options.Cells = None,
        approximate: options.Approximate = False,
        ess: options.Ess = None,
        method: options.Method = "auto",
        reduced: options.Reduced = True,
        workers: options.Workers = None,
        scheduler: options.Scheduler = None,
        processes: options.Processes = None,
        device: options.Device = None,
        start: options.Start = None,
        max_solves: options.MaxSolves = None,
        max_seconds: options.MaxSeconds = None,
        progress: options.Progress = True,
    ) -> None:
        arguments = {"seed": seed, "method": method, "out": out, "progress": progress}
        arguments |= {"max_solves": max_solves, "max_seconds": max_seconds}
        arguments |= {} if ess is None else {"ess": ess}
        if not approximate:
            arguments |= {"reduced": reduced, "start": options.parse_start_point(start)}
        elif start or not reduced:
            raise InputError("--start and --full do not apply to --approximate.")
        infer: Callable[..., rd.Result] = rd.approximate_posterior if approximate else rd.invert
        try:
            with options.open_workers(workers, scheduler) as worker_pool:
                mesh_arguments = {} if cells is None else {"cells": cells}
                given = [("processes", processes), ("device", device)]
                placement = {name: value for name, value in given if value is not None}
                problem = build_problem(source, seed, out, placement, **mesh_arguments)
                for note in problem.notes if progress else ():
                    print(f"Note: {note}", file=sys.stderr)
                result = infer(problem, workers=worker_pool, **arguments)
        except NotConverged as error:
            result = error.result
        except StorageError as error:
            if error.result is not None and error.result.trusted:
                print(error.result)
            raise
        _print_result(result, out, approximate)

    if "cells" not in signature(build_problem).parameters:
        parameters = [p for p in signature(run_inversion).parameters.values() if p.name != "cells"]
        run_inversion.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    app.command(name, help=help_text)(run_inversion)


@app.command()
def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")] = Path(),
    executable: Annotated[
        bool, typer.Option("--executable", help="With a simulator in place of a Python function.")
    ] = False,
) -> None:
    """Write a small working project to edit."""
    starter = files(__package__) / "starters" / ("executable" if executable else "python")
    starter_files = [file for file in starter.iterdir() if file.is_file()]
    for file in starter_files:
        if (directory / file.name).exists():
            raise InputError(f"{directory / file.name} exists already. Choose another directory.")
    for file in starter_files:
        with write_atomically(directory / file.name) as temporary_path:
            temporary_path.write_bytes(file.read_bytes())
    path = directory / "problem.toml"
    project = quote_argument(os.path.join(".", path) if str(path).startswith("-") else str(path))
    print(f"Wrote {path}. Next:\n\n  retrodict check {project}\n  retrodict run {project}")


@app.command()
def check(
    path: options.Project,
    prior: Annotated[
        bool, typer.Option("--prior", help="Run it at draws from the prior: can it reach the data?")
    ] = False,
    draws: Annotated[
        int | None, typer.Option(help="With --prior: the number of draws.  [default: 200]")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="With --prior: a directory for prior.nc and prior.png.")
    ] = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Run a project's model once, beside the data; or at draws from the prior."""
    if not prior:
        from retrodict.api.model_check import run_model_check

        if seed or any(value is not None for value in (draws, out, workers, scheduler)):
            raise InputError("--draws, --out, --seed, --workers and --scheduler need --prior.")
        print("\n".join(run_model_check(rd.read_problem(path))))
        return
    problem = rd.read_problem(path, failures=out and out / "failed")
    counts = [] if draws is None else [draws]
    with options.open_workers(workers, scheduler) as worker_pool:
        sample = rd.sample_prior(problem, *counts, seed=seed, workers=worker_pool)
    print(sample)
    if out is not None:
        from retrodict.results.names import PRIOR_FIGURE_FILE

        sample.save(out)
        print(f"\nFigure: {out / PRIOR_FIGURE_FILE}")
    if not sample.reachable:
        raise typer.Exit(UNTRUSTED_STATUS)


def _build_example(
    name: str, seed: int, _: Path, placement: dict[str, Any], cells: str | None = None
) -> "rd.Problem":
    """Return the built-in problem `name`, with the solver options `placement` and any `cells`."""
    require_choice("demo", name, rd.examples.DEMOS)
    example = rd.examples.DEMOS[name]
    parameters, arguments = signature(example).parameters, dict[str, Any](seed=seed)
    if cells is not None:
        if "cells" not in parameters:
            raise InputError(f"The demo {name} has no mesh for --cells to set.")
        arguments["cells"] = options.parse_cell_counts(cells)
    if placement.keys() <= parameters.keys():  # they then apply to the solve for its data too
        return example(**arguments, **placement)
    return options.apply_placement(example(**arguments), placement)


_add_inversion_command(
    "run",
    options.Project,
    lambda path, _, out, placement: options.apply_placement(
        rd.read_problem(path, failures=out / "failed"), placement
    ),
    "Invert the problem in a project file.",
)
_add_inversion_command(
    "demo",
    Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="The built-in problem: combustor-2d, combustor-3d, combustor-unsteady, aquifer, "
            "elliptic, conditioned-diffusion, aristoff-bangerth, poisson, occultation, glacier, "
            "ice-sheet, geothermal-well-test or geothermal-slice.",
        ),
    ],
    _build_example,
    "Invert a built-in problem.",
)


@app.command()
def serve(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A saved reduced model.")],
    physics: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:NAME", help="One of its functions; once for each."),
    ] = None,
    name: Annotated[str, typer.Option(help="The name that clients ask for.")] = "forward",
    host: Annotated[str, typer.Option(help="Anyone who reaches it can use it.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 4242,
) -> None:
    """Offer a saved reduced model over the UM-Bridge protocol."""
    from retrodict.cli.server import ModelService, create_server
    from retrodict.project.functions import import_function
    from retrodict.reduction.base import ReducedModelBase

    model = rd.load(
        path, physics=[import_function(reference, Path()) for reference in physics or ()]
    )
    if not isinstance(model, ReducedModelBase):
        raise InputError(f"{path} holds a result, not a reduced model.")
    if model.domain is None:
        print(f"{path} records no valid range, so no input is refused.", file=sys.stderr)
    with create_server(ModelService(model, name), host, port) as server:
        order = format_names(model.layout.shapes)
        host = f"[{host}]" if ":" in host else host
        print(f"Serving {name!r}, of {order}, at http://{host}:{server.server_port}", flush=True)
        server.serve_forever()


@app.command()
def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A directory of results.")],
) -> None:
    """Print a saved result, and write its report again."""
    from retrodict.results.names import POSTERIOR_FILE, REPORT_FILE, SUMMARY_FILE
    from retrodict.results.result import Result

    result = rd.load(directory)
    if not isinstance(result, Result):
        kind = "a sample of the prior" if isinstance(result, rd.PriorSample) else "a reduced model"
        raise InputError(f"{directory} is {kind}, not a directory of results.")
    is_result_directory = directory.is_dir() or directory.name == POSTERIOR_FILE
    directory = directory if directory.is_dir() else directory.parent
    if is_result_directory and not (directory / SUMMARY_FILE).exists():  # its save was killed
        result.save(directory)
    else:
        result.write_report(directory / REPORT_FILE)
    _print_result(result, directory)


def _print_result(
    result: "rd.Result", directory: Path, accepts_approximation: bool = False
) -> None:
    """Print `result` and the path of its report, and exit if it is less than was asked for."""
    from retrodict.results.names import REPORT_FILE

    print(f"{result}\n\nReport: {directory / REPORT_FILE}")
    if not (result.trusted or (accepts_approximation and result.summary["approximation"])):
        raise typer.Exit(UNTRUSTED_STATUS)


def main() -> None:
    """Run the command line, and convert errors to a message and an exit status."""
    for stream in (sys.stdout, sys.stderr):  # an ASCII terminal must not cause an exception
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        # An inversion installs a handler of its own, which saves its state.
        with handle_lost_interrupts(lambda: os._exit(INTERRUPTED_STATUS)):
            convert_errors(lambda: app(prog_name="retrodict"))()
    except RetrodictError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT_STATUS if isinstance(error, InputError) else UNTRUSTED_STATUS)
