"""The draws and the moments of a field that is kriged from pilot points."""

import numpy as np

from retrodict.models.axes import Axes
from retrodict.numerics.arrays import Floats
from retrodict.probability.kriging_map import KrigingMap
from retrodict.results.coordinates import resolve_axes
from retrodict.results.datasets import DatasetSpec

KRIGED_DRAWS = "draws"  # the variable of a field's group
MAX_STORED_ELEMENTS, MAX_AVERAGED_ELEMENTS = 2**23, 2**27
MIN_DRAWS_PER_CHAIN, DRAWS_PER_BATCH = 4, 16
RESERVED_NAMES = ("value", "axis", "vertex", "cell", "corner", "direction", "mean", "sd", "points")


def _select_draws(x: Floats, site_count: int, max_elements: int) -> slice:
    """Return evenly spaced draws of `x` (chain, draw, point), whose fields fit `max_elements`."""
    count = max(MIN_DRAWS_PER_CHAIN, max_elements // (len(x) * site_count))
    return slice(None, None, -(-x.shape[1] // count))


def compute_kriged_moments(kriging: KrigingMap, x: Floats, is_log: bool) -> tuple[Floats, Floats]:
    """Return the mean and the sd of the flat field, or of its logarithm, over the draws `x`."""
    rows = x[:, _select_draws(x, kriging.sites.size, MAX_AVERAGED_ELEMENTS)].reshape(-1, x.shape[2])
    transform = np.log if is_log else np.asarray
    # Deviations from the field at the median keep the sums free of cancellation.
    centre = transform(kriging.map_values(np.median(rows, axis=0)))
    totals = np.zeros((2, kriging.sites.size))
    for start in range(0, len(rows), DRAWS_PER_BATCH):
        deviations = transform(kriging.map_values(rows[start : start + DRAWS_PER_BATCH])) - centre
        totals += deviations.sum(axis=0), np.einsum("ij,ij->j", deviations, deviations)
    squares = np.maximum(totals[1] - totals[0] ** 2 / len(rows), 0)
    return centre + totals[0] / len(rows), np.sqrt(squares / max(len(rows) - 1, 1))


def add_kriged_draws(group: DatasetSpec, kriging: KrigingMap, x: Floats) -> None:
    """Add to `group` the field at evenly spaced draws of the pilot values `x`, on its own axes."""
    draws = _select_draws(x, kriging.sites.size, MAX_STORED_ELEMENTS)
    values = kriging.map_values(np.asarray(x[:, draws]))
    axes = Axes.from_shape(kriging.shape).complete_with(kriging.sites.axes)
    group.add_variable(
        KRIGED_DRAWS,
        values.reshape(*values.shape[:2], *kriging.shape),
        resolve_axes({KRIGED_DRAWS: axes}, RESERVED_NAMES)[KRIGED_DRAWS],
    )
    group.coordinates["draw"] = "draw", np.arange(x.shape[1])[draws]
