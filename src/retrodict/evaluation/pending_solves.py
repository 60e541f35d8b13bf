"""A buffer of the slow solves of a run without a checkpoint, in case the run is interrupted."""

from retrodict.evaluation.persistent_cache import PersistentSolveCache, SolveRecord
from retrodict.evaluation.probing.probes import Probes
from retrodict.storage.checkpoint import SolveInputs

MAX_BUFFER_ELEMENTS = 2**24


class PendingSolveBuffer:
    """Successful solves, up to `MAX_BUFFER_ELEMENTS` in total size."""

    def __init__(self) -> None:
        self._solves: list[tuple[bytes, SolveInputs, SolveRecord]] = []
        self._element_count = 0

    def __len__(self) -> int:
        return len(self._solves)

    def add_solve(self, key: bytes, inputs: SolveInputs, stored: SolveRecord) -> None:
        """Buffer one successful solve, unless the buffer is full."""
        arrays = inputs.parameters, stored.row, *stored.extras.values()
        self._element_count += sum(array.size for array in arrays)
        if self._element_count < MAX_BUFFER_ELEMENTS:
            self._solves.append((key, inputs._replace(parameters=inputs.parameters.copy()), stored))

    def save(self, probes: Probes) -> None:
        """Write the buffered solves to the checkpoint of `probes`."""
        cache = PersistentSolveCache(probes)
        for key, inputs, stored in self._solves:
            outputs = inputs.select_outputs(stored.row)
            probes.sample_solves(inputs.parameters, outputs, [stored.extras], is_slow=True)
            cache.store_solve(key, inputs, stored, should_commit=False)
