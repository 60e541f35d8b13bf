"""A data set with its noise and its predictions, read from a result's groups."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from retrodict.models.data_set import DEFAULT_DATA_NAME, format_variable_name
from retrodict.numerics.arrays import Floats, Ints
from retrodict.results.plots import style
from retrodict.results.plots.coordinates import (
    Coordinate,
    Selection,
    list_coordinates,
    validate_selection,
)
from retrodict.results.plots.draws import (
    Groups,
    Names,
    compute_bands,
    flatten_draws,
    get_variable,
    select_names,
)

COUNT_LIKELIHOODS = ("poisson", "negative_binomial")
ADDITIVE_LIKELIHOODS = ("gaussian", "student")


@dataclass(frozen=True, eq=False)
class Observations:
    """One data set. Every array is flat, and the draws have the shape (draws, data)."""

    name: str
    label: str
    likelihood: str
    coordinates: list[Coordinate]
    values: Floats  # NaN for a missing datum
    noise_sd: Floats  # NaN if unknown
    censoring: Floats  # −1 for an upper limit, 1 for a lower limit, and otherwise 0
    predictions: Floats
    replicates: Floats | None  # the predictions with noise

    @classmethod
    def from_groups(cls, groups: Groups, name: str, predictive_group: str) -> Self:
        """Return the data set `name`, with the draws of the group `predictive_group`."""
        data = groups["observed_data"][name]
        sd, censoring = (
            get_variable(groups, "constant_data", format_variable_name(name, key))
            for key in ("noise_sd", "censoring")
        )
        predictions, replicates = (
            get_variable(groups, predictive_group, key)
            for key in (format_variable_name(name, "prediction"), name)
        )
        is_transient = groups["observed_data"].attrs.get("times_first") and data.ndim == 2
        return cls(
            name,
            style.format_label(name, data.attrs),
            data.attrs.get("likelihood", "gaussian"),
            list_coordinates(data, ["time index", "sensor"] if is_transient else []),
            data.values.ravel().astype(float),
            np.full(data.size, np.nan) if sd is None else sd.values.ravel(),
            np.zeros(data.size) if censoring is None else censoring.values.ravel(),
            np.full((1, data.size), np.nan) if predictions is None else flatten_draws(predictions),
            None if replicates is None else flatten_draws(replicates),
        )

    @property
    def has_predictions(self) -> bool:
        return bool(np.isfinite(self.predictions).any())

    @property
    def is_count(self) -> bool:
        return self.likelihood in COUNT_LIKELIHOODS

    @property
    def is_log(self) -> bool:
        return self.likelihood == "lognormal"

    @property
    def is_additive(self) -> bool:
        return self.likelihood in ADDITIVE_LIKELIHOODS

    def format_title(self, series_title: str) -> str:
        """Return the title of a panel: `series_title`, or a name that the label does not show."""
        is_shown = self.name == DEFAULT_DATA_NAME or self.label.startswith(self.name)
        return series_title or ("" if is_shown else self.name)

    def compute_residuals(self, indices: Ints) -> Floats:
        """Return datum minus median prediction at `indices`, over the noise's standard deviation.

        Log-normal data are compared as logarithms. Noise that is not additive is measured from the
        replicates, since it depends on the prediction.
        """
        transform = np.log if self.is_log else np.asarray
        median = compute_bands(self.predictions, indices)[2]
        differences = transform(self.values[indices]) - transform(median)
        if self.is_additive or self.replicates is None:
            return differences / self.noise_sd[indices]
        squares = (
            transform(self.replicates[:, indices]) - transform(self.predictions[:, indices])
        ) ** 2
        variance = np.nansum(squares, axis=0) / np.isfinite(squares).sum(axis=0)
        if self.is_count:  # the Poisson variance, which few replicates of rare counts underestimate
            variance = np.fmax(variance, median)
        return differences / np.sqrt(variance)


def read_data_sets(
    groups: Groups, names: Names, select: Selection, x: str | None, predictive_group: str
) -> list[Observations]:
    """Return the data sets `names`, after validating `select` and `x` against their coordinates."""
    available = list(map(str, groups["observed_data"])) if "observed_data" in groups else []
    data_sets = [
        Observations.from_groups(groups, name, predictive_group)
        for name in select_names(names, available, "data set")
    ]
    validate_selection([item for data in data_sets for item in data.coordinates], select, x)
    return data_sets
