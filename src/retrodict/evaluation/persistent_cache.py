"""Slow solves, each stored as its own record in the checkpoint."""

from typing import NamedTuple

from retrodict.evaluation.forward_model import SolveFailure
from retrodict.evaluation.probing.probes import Probes, join_outputs
from retrodict.models.blackbox import ExtraOutputs
from retrodict.numerics.arrays import Floats
from retrodict.storage.checkpoint import SolveInputs

REVALIDATION_INTERVAL = 8  # every nth cached solve is repeated if the source has changed


class SolveRecord(NamedTuple):
    """The flat result of one solve, its failure if any, and its forecasts."""

    row: Floats
    failure: SolveFailure | None
    extras: ExtraOutputs


class PersistentSolveCache:
    """Reads and writes single solves in the checkpoint.

    If the model's source has changed, the next `revalidation_count` cached solves are all repeated.
    """

    def __init__(self, probes: Probes) -> None:
        self.probes, self._checkpoint = probes, probes.checkpoint
        self.reuses_failures = False
        self.revalidation_count = self._hit_count = 0

    def get_solve(self, key: bytes) -> SolveRecord | None:
        """Return the solve under `key` or None, omitting forecasts that may be out of date."""
        if not (record := self._checkpoint.get_record(key)):
            return None
        (row, *values), metadata = record
        if isinstance(metadata, dict):
            is_current = metadata["mark"] == self.probes.mark
            return SolveRecord(
                row, None, dict(zip(metadata["extras"], values, strict=True)) if is_current else {}
            )
        if metadata:
            return SolveRecord(row, SolveFailure(*metadata), {}) if self.reuses_failures else None
        return SolveRecord(row, None, {})

    def upgrade_record(self, key: bytes, inputs: SolveInputs, stored: SolveRecord) -> None:
        """Add its parameters to a recalled version-1 solve, and make it a candidate for a probe."""
        if self._checkpoint.began_as_version_1 and self._checkpoint.record_inputs(key, inputs):
            outputs = inputs.select_outputs(stored.row)
            self.probes.sample_solves(inputs.parameters, outputs, [stored.extras], is_slow=True)
            if not stored.failure:
                joined = join_outputs(outputs[0], stored.extras)
                self.probes.inherit_solve(inputs.parameters[0].copy(), joined, bool(stored.extras))

    def should_revalidate(self) -> bool:
        """Count one cache hit, and return whether that solve must be repeated and compared."""
        self._hit_count, self.revalidation_count = self._hit_count + 1, self.revalidation_count - 1
        return self.probes.edited and (
            self.revalidation_count >= 0 or self._hit_count % REVALIDATION_INTERVAL == 0
        )

    def store_solve(
        self, key: bytes, inputs: SolveInputs, stored: SolveRecord, should_commit: bool
    ) -> None:
        """Write `stored` under `key`, and commit immediately if `should_commit`."""
        row, failure, extras = stored
        metadata = failure or ({"extras": [*extras], "mark": self.probes.mark} if extras else None)
        self._checkpoint.put_record(key, [row, *extras.values()], metadata, should_commit, inputs)
