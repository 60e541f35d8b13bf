"""The axes of the labelled values that a user's function returns, on their way to the result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from retrodict.models.axes import Axes
from retrodict.models.labels import get_labels


@dataclass
class ReturnedAxes:
    """The axes of a model's `outputs` by data set, and of its `forecasts` by name.

    An entry is None if its labels vary between solves, since the values are stored by position.
    """

    outputs: dict[str, Axes | None] = field(default_factory=dict)
    forecasts: dict[str, Axes | None] = field(default_factory=dict)

    def merge_axes(self, other: "ReturnedAxes") -> None:
        """Add the entries of `other`."""
        for recorded, added in [(self.outputs, other.outputs), (self.forecasts, other.forecasts)]:
            for name, axes in added.items():
                previous = recorded.setdefault(name, axes)
                if previous is not None and (axes is None or not previous.equals(axes)):
                    recorded[name] = None


class AxesSampler:
    """Reads the axes of solves 1, 2, 4, 8 and so on, which costs a fast model next to nothing."""

    def __init__(self) -> None:
        self._solve_count = 0
        self._pending: ReturnedAxes | None = None

    def sample_values(self, outputs: Mapping[str, Any], forecasts: Mapping[str, Any]) -> None:
        """Count a successful solve that returned these `outputs`, by data set, and `forecasts`."""
        self._solve_count += 1
        if self._solve_count.bit_count() == 1:
            self._pending = ReturnedAxes(_read_axes(outputs), _read_axes(forecasts))

    def pop_axes(self) -> ReturnedAxes | None:
        """Return the axes that were read since the last call, if any."""
        pending, self._pending = self._pending, None
        return pending


def _read_axes(values: Mapping[str, Any]) -> dict[str, Axes | None]:
    """Return the axes of the labelled ones of `values`, by name."""
    return {name: labels.axes for name, value in values.items() if (labels := get_labels(value))}
