"""The choice between the ordinary Newton–Krylov solver and the partitioned one."""

from copy import copy
from dataclasses import replace
from typing import Any

from retrodict.errors import InputError
from retrodict.models.layout import Layout
from retrodict.models.pde.form import Form
from retrodict.models.pde.iterative import IterativeEquations
from retrodict.models.pde.partitioned.subdomains import find_obstacle
from retrodict.numerics.krylov import Krylov
from retrodict.numerics.partition.placement import list_devices

# With device="auto", a smaller model stays on the CPU, where it needs no compilation.
MIN_GPU_UNKNOWNS = 250_000


def require_default_placement(solver: Krylov) -> None:
    """Raise `InputError` if `solver`, of a model in time, asks for processes or a device."""
    if solver.processes > 1 or solver.device not in ("auto", "cpu"):
        raise InputError(
            f"processes={solver.processes} and device={solver.device!r} need a steady model."
        )


def place_solves(model: Any, **options: Any) -> Any:
    """Return a copy of `model` whose `rd.Krylov` has `options`; `model` if it has none."""
    if not (model.has_state and isinstance(model.form.solver, Krylov)):
        return model
    placed = copy(model)
    placed.form = model.form._replace(solver=replace(model.form.solver, **options))
    return placed


def build_partitioned_equations(form: Form, layout: Layout) -> IterativeEquations | None:
    """Return equations on the processes and the device of `form.solver`; None for NumPy here.

    Raises `InputError` if the solver asks for what `form` does not allow.
    """
    solver = form.solver
    assert isinstance(solver, Krylov)
    device_name, obstacle = solver.device, find_obstacle(form)
    if device_name == "auto":
        is_suitable = not obstacle and len(form.initial) >= MIN_GPU_UNKNOWNS
        has_gpus = is_suitable and len(list_devices("gpu")) >= solver.processes
        device_name = "gpu" if has_gpus else "cpu"
    if device_name == "cpu" and solver.processes == 1:
        return None
    if obstacle:
        raise InputError(
            f"This model cannot be solved with processes={solver.processes} and "
            f"device={solver.device!r}: {obstacle}."
        )
    from retrodict.models.pde.partitioned.equations import PartitionedEquations

    return PartitionedEquations(form, layout, device_name)
