"""The options that `run` and `demo` share."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from retrodict.errors import InputError

if TYPE_CHECKING:
    from retrodict.probability.problem import Problem

Out = Annotated[Path, typer.Option(help="Directory for the results. The same command resumes.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the draws, and of any synthetic data.")]
Approximate = Annotated[
    bool,
    typer.Option(
        "--approximate",
        help="The best answer within --max-solves runs, by default 1000. Untrusted.",
    ),
]
Ess = Annotated[
    int | None,
    typer.Option(
        help="Effective draws required of every parameter.  [default: 400; 1000 with --approximate]"
    ),
]
Method = Annotated[
    str,
    typer.Option(
        help="auto. Or a route: exact, reduced, emulator, joint, delayed-acceptance or importance. "
        "Or a sampler: independence, adaptive-metropolis, uniform-box, stretched-gaussian, "
        "nuts, smc, split-hmc, pcn, random-walk, mala, adaptive-mala, "
        "hessian-langevin, dili, li-prior, li-langevin, mgli-prior, mgli-langevin, subspace "
        "or subspace-averaged. Or ensemble, which is approximate."
    ),
]
Reduced = Annotated[
    bool, typer.Option("--reduced/--full", help="Whether to build a reduced model or an emulator.")
]
Workers = Annotated[int | None, typer.Option(help="Processes for full solves.  [default: 1]")]
Processes = Annotated[
    int | None, typer.Option(help="Processes that share each solve of a matrix-free model.")
]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="Where such a model is solved: auto, cpu or gpu.")
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers do the full solves."),
]
Start = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=NUMBER", help="A point to search from; once for each parameter."),
]
MaxSolves = Annotated[int | None, typer.Option(help="Stop after this many full solves.")]
MaxSeconds = Annotated[float | None, typer.Option(help="Stop after this many seconds.")]
Progress = Annotated[bool, typer.Option("--progress/--quiet", help="Whether to show progress.")]
Cells = Annotated[
    str | None,
    typer.Option(
        metavar="NX,NY,NZ",
        help="The mesh of a demo that has one. The paper's, for combustor-3d, is 108,54,54.",
    ),
]
Project = Annotated[
    Path,
    typer.Argument(metavar="FILE.toml", help="A project file, or a directory with a problem.toml."),
]


def open_workers(workers: int | None, scheduler: str | None) -> AbstractContextManager[Any]:
    """Return a context manager for the `workers` argument of `invert`."""
    if scheduler is None:
        return nullcontext(1 if workers is None else workers)
    if workers is not None:
        raise InputError("Give --workers or --scheduler, not both: a cluster has its own workers.")
    from retrodict.evaluation.executors.cluster import connect_client

    return connect_client(scheduler)


def apply_placement(problem: "Problem", placement: dict[str, Any]) -> "Problem":
    """Return `problem` with the options `placement` in each model's `rd.Krylov`."""
    if not placement:
        return problem
    from retrodict.models.pde.partitioned.selection import place_solves

    source = problem.model
    models = dict(source) if isinstance(source, Mapping) else {"": source}
    placed = {key: place_solves(model, **placement) for key, model in models.items()}
    if all(placed[key] is model for key, model in models.items()):
        raise InputError(
            f"--{next(iter(placement))} suits only a steady model with an rd.Krylov solver. "
            "Use --workers to run several solves at once."
        )
    return replace(problem, model=placed if isinstance(source, Mapping) else placed[""])


def parse_cell_counts(text: str) -> int | tuple[int, ...]:
    """Return the one or several integers in `text`, the value of `--cells`."""
    try:
        numbers = tuple(map(int, re.split(r"\s*[,xX×]\s*|\s+", text.strip())))
    except ValueError:
        raise InputError(f"--cells takes whole numbers, as in 108,54,54, not {text!r}.") from None
    return numbers if len(numbers) > 1 else numbers[0]


def parse_start_point(assignments: list[str] | None) -> dict[str, float] | None:
    """Return the values of the `--start` options by name, or None if there are none."""
    if not assignments:
        return None
    start_point = {}
    for assignment in assignments:
        name, _, value = assignment.rpartition("=")
        try:
            start_point[name.strip()] = float(value if name else "")
        except ValueError:
            raise InputError(f"--start takes NAME=NUMBER, not {assignment!r}.") from None
    return start_point
