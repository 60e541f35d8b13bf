"""Which solves go to the checkpoint, and under which keys."""

from dataclasses import dataclass

from retrodict.evaluation.counter import SolveHistory
from retrodict.evaluation.pending_solves import PendingSolveBuffer
from retrodict.evaluation.requests import Request
from retrodict.numerics.arrays import Floats
from retrodict.storage.checkpoint import compute_digest


def build_solve_key(request: Request, x: Floats, solve_index: int | None = None) -> bytes:
    """Return the key of the solve of `request` at `x`, shape (dim,), with any `solve_index`."""
    return compute_digest(f"{request.key} {'' if solve_index is None else solve_index}", x)


@dataclass
class StoragePolicy:
    """The settings that the wrappers of one model share, which a run changes as it proceeds."""

    history: SolveHistory
    # The same x from another warm start differs in round-off, so reusing it would make the draws
    # depend on the checkpoint's contents. Only a cached black box omits the index from its keys.
    has_indexed_keys: bool = True
    stores_every_solve: bool = False  # or else only the slow ones
    is_in_stage: bool = False  # a stage is stored instead of its chunks
    pending_solves: PendingSolveBuffer | None = None  # for a run without a checkpoint

    def build_row_key(self, request: Request, parameters: Floats, row_index: int) -> bytes:
        """Return the key of row `row_index` of the current batch, `parameters`."""
        solve_index = self.history.get_solve_index(row_index) if self.has_indexed_keys else None
        return build_solve_key(request, parameters[row_index], solve_index)
