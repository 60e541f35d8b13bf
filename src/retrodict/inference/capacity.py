"""Checks that a run's draws, solves and snapshots fit in memory and on disk."""

import tempfile
from pathlib import Path
from typing import Any

from retrodict.evaluation.executors.cluster import Cluster
from retrodict.models.layout import Layout
from retrodict.numerics.resource_limits import require_allocation, require_disk, require_memory
from retrodict.storage import scratch
from retrodict.storage.files import create_directory
from retrodict.storage.store import ArrayStore

MAX_IN_MEMORY_ELEMENTS = 2**27  # in the snapshots of the state and of the terms
PROCESS_BYTES = 4e8
DEFAULT_COLUMN_COUNT = 120  # the number of snapshot vectors assumed if it is not known
BYTES_PER_DRAW = 160  # in memory: a draw's statistics, and the diagnostics' work on one scalar


def require_draws_fit(ess: int, dimension: int, output_directory: Path | None) -> None:
    """Raise `InputError` if `ess` independent draws would not fit in memory or on disk."""
    description, advice = f"ess={ess:,} for {dimension:,} unknowns", "Use a smaller ess."
    require_allocation(BYTES_PER_DRAW * ess, description, advice)
    if ess * dimension > scratch.MAX_IN_MEMORY_ELEMENTS:
        directory = output_directory or Path(tempfile.gettempdir())
        # The draws are held both in whitened coordinates and in the user's.
        require_disk(2 * 8 * ess * dimension, directory, description, advice)


def create_store(
    model: Any, layout: Layout, workers: int | Cluster, directory: Path | None
) -> ArrayStore:
    """Return a store under `directory`: on the solves' device, if they run in this process."""
    if workers != 1 or (device := model.get_equations(layout).device) is None:
        return ArrayStore(directory)
    from retrodict.storage.device_store import DeviceStore

    return DeviceStore(directory, device)


def needs_disk(model: Any, layout: Layout, column_count: int | None) -> bool:
    """Return whether `column_count` snapshots of `model` exceed `MAX_IN_MEMORY_ELEMENTS`.

    Those of a solve on several processes always go to disk, so that none holds a whole state.
    """
    if model.get_equations(layout).process_count > 1:
        return True
    row_count = model.size + sum(term.point_count * len(term.test) for term in model.form.terms)
    return row_count * max(column_count or 0, DEFAULT_COLUMN_COUNT) > MAX_IN_MEMORY_ELEMENTS


def require_solves_fit(model: Any, layout: Layout, workers: int | Cluster) -> None:
    """Raise `InputError` if one solve of `model` on each of the `workers` exceeds the memory."""
    worker_bytes = model.get_equations(layout).solve_bytes + PROCESS_BYTES
    if not isinstance(workers, Cluster):
        description = (
            "A solve of this model" if workers == 1 else f"Solving this model on {workers} workers"
        )
        advice = "Use fewer workers, or" if workers > 1 else "Use"
        require_memory(
            workers * worker_bytes, description, f"{advice} a coarser mesh, or a cluster."
        )
    elif limit_bytes := workers.get_min_memory_limit():
        advice = "Give the workers a larger memory limit."
        require_memory(worker_bytes, "A solve of this model", advice, limit_bytes, "a worker")


def require_snapshots_fit(
    model: Any, store: ArrayStore, column_count: int, mode_count: int
) -> None:
    """Raise `InputError` if `column_count` snapshots cannot be stored in `store` and reduced.

    The disk must also hold two bases of `mode_count` vectors, because the one in use is kept until
    the next is built.
    """
    from retrodict.storage.row_blocks import MAX_BLOCK_ELEMENTS, get_row_alignment

    create_directory(store.directory)
    advice = "Give out= a directory with more free space, or take fewer snapshots."
    required_bytes = 8 * model.size * (column_count + 2 * (1 + min(mode_count, column_count)))
    require_disk(required_bytes, store.directory, f"Keeping {column_count:,} snapshots", advice)
    min_block_rows = max(
        get_row_alignment(operator)
        for term in model.form.terms
        for operator in term.transposed_test
    )
    required_bytes = 8 * 6 * max(MAX_BLOCK_ELEMENTS, min_block_rows * column_count)
    require_memory(required_bytes, f"Reducing {column_count:,} snapshots", "Take fewer snapshots.")
