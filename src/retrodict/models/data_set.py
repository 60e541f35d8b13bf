"""The position of one named data set in a problem's flat vector of outputs."""

from dataclasses import dataclass

from retrodict.models.labels import Labels
from retrodict.numerics.arrays import Array, Floats

DEFAULT_DATA_NAME = "data"  # of the only data set, where `data` is not a dictionary
QUANTITIES = ("prediction", "noise_sd", "censoring", "sensor_points")  # of a data set, in a result


def format_variable_name(data_name: str, quantity: str) -> str:
    """Return the name in a result of one of the `QUANTITIES` of the data set `data_name`."""
    return quantity if data_name == DEFAULT_DATA_NAME else f"{data_name}_{quantity}"


@dataclass(frozen=True, eq=False)
class DataSet:
    """The `values` of the data set `name`, which are the slice `entries` of the flat outputs.

    `values` has the shape that the user gave, and NaN for a missing datum.
    """

    name: str
    values: Floats
    labels: Labels | None
    entries: slice

    def select_outputs(self, outputs: Array) -> Array:
        """Return this set's part of the flat `outputs` (..., size), with the shape of `values`."""
        return outputs[..., self.entries].reshape(*outputs.shape[:-1], *self.values.shape)
