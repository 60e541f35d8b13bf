"""The only way in which a clock reading reaches a decision."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from retrodict.storage.checkpoint import CheckpointStore

# One evaluation of: the full model, its gradient, a surrogate, a surrogate's gradient, a forecast,
# the black boxes among a model's parts, an adjoint product alone, and one in a batch.
Cost = Literal[
    "solve", "gradient", "surrogate", "force", "forecast", "part", "adjoint", "batched adjoint"
]


class CostMeter:
    """Measures each cost once, and records the outcome so that a resumed run decides alike.

    `known_seconds` replace the measurements, which makes a run independent of the machine.
    """

    def __init__(self, checkpoint: CheckpointStore, known_seconds: Mapping[Cost, float]) -> None:
        self._checkpoint, self._known_seconds = checkpoint, known_seconds
        self._outcomes: dict[str, Any] = {}

    def _record_outcome(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the outcome under `key`, which `compute` supplies if there is none yet."""
        if key not in self._outcomes:
            stored = self._checkpoint.set_default_metadata(key)
            self._outcomes[key] = (
                self._checkpoint.set_default_metadata(key, compute()) if stored is None else stored
            )
        return self._outcomes[key]

    def measure_seconds(self, cost: Cost, measure: Callable[[], float]) -> float:
        """Return the seconds of `cost` from `measure`, rounded to a power of two."""

        def compute_rounded() -> float:
            """Return the known or the measured seconds, rounded."""
            return float(2.0 ** np.round(np.log2(self._known_seconds.get(cost) or measure())))

        return self._record_outcome(cost, compute_rounded)

    def is_below(self, key: str, cost: Cost, seconds: float, limit: float) -> bool:
        """Return whether `cost`, measured as `seconds`, was below `limit` when first tested."""
        return self._record_outcome(
            key, lambda: bool(self._known_seconds.get(cost, seconds) < limit)
        )

    def is_at_least(self, key: str, cost: Cost, seconds: float, limit: float) -> bool:
        """Return whether `cost`, measured as `seconds`, reached `limit` when first tested."""
        return self._record_outcome(
            key, lambda: bool(self._known_seconds.get(cost, seconds) >= limit)
        )
