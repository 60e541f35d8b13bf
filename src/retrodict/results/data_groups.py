"""The result's groups that have one variable for each data set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from retrodict.models.axes import NO_AXES, Axes, Dimension
from retrodict.models.data_set import QUANTITIES, DataSet, format_variable_name
from retrodict.models.gaps import restore_gaps
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.problem import Problem
from retrodict.probability.result_axes import add_noise_labels
from retrodict.results.coordinates import resolve_axes
from retrodict.results.datasets import DatasetSpec
from retrodict.results.row_names import build_summary_labels


@dataclass(frozen=True)
class DataLayout:
    """The `data_sets` of a problem, and the resolved `axes` of their variables in a result."""

    data_sets: tuple[DataSet, ...]
    axes: Mapping[str, Axes]
    sensor_points: Mapping[str, Floats]  # (dimension, sensors), by the variable's name
    has_times_first: bool

    @classmethod
    def from_problem(
        cls, problem: Problem, output_axes: Mapping[str, Axes | None] = NO_AXES
    ) -> Self:
        """Return the layout of `problem`, whose model returned `output_axes`, by data set.

        The data's own labels come first, then the model's description, then its outputs.
        """
        axes, sensor_points, data_sets = {}, {}, problem.data_sets
        for data_set in data_sets:
            name = data_set.name
            axes[name] = problem.data_axes[name].complete_with(output_axes.get(name))
            schema = (problem.schema.parts or {name: problem.schema})[name]
            axes[name] = add_noise_labels(axes[name], schema.noise_labels)
            if (points := problem.describe_outputs(name).sensor_points) is not None:
                variable = format_variable_name(name, "sensor_points")
                sensor_points[variable] = points
                axes[variable] = Axes(tuple(map(Dimension, points.shape, ("axis", "point"))))
        reserved = [format_variable_name(s.name, q) for s in data_sets for q in QUANTITIES]
        has_times_first = problem.forward_model.is_transient and problem.schema.data.ndim == 2
        return cls(data_sets, resolve_axes(axes, reserved), sensor_points, has_times_first)

    def has_labels(self, name: str) -> bool:
        """Return whether the data set `name` has labels that identify a datum."""
        return name in build_summary_labels({name: self.axes[name]})

    def add_quantity(self, group: DatasetSpec, quantity: str, flat_values: Floats) -> None:
        """Add each data set's part of `flat_values` (..., size) to `group`, as its `quantity`."""
        for data_set in self.data_sets:
            axes = self.axes[data_set.name]
            has_units = quantity in ("prediction", "noise_sd")
            group.add_variable(
                format_variable_name(data_set.name, quantity),
                data_set.select_outputs(flat_values),
                axes if has_units else replace(axes, attributes={}),
            )

    def build_observed_groups(self, likelihood: Likelihood) -> dict[str, DatasetSpec]:
        """Return `observed_data` and `constant_data`. `likelihood` has any unknowns fixed."""
        observed = DatasetSpec({}, {"times_first": 1} if self.has_times_first else {})
        constant = DatasetSpec({})
        for data_set in self.data_sets:
            name, axes = data_set.name, self.axes[data_set.name]
            attributes = {**axes.attributes, "likelihood": likelihood.select_part(name).family}
            observed.add_variable(
                name, data_set.values.copy(), replace(axes, attributes=attributes)
            )
            if (censoring := data_set.select_outputs(likelihood.censoring)).any():
                variable = format_variable_name(name, "censoring")
                constant.add_variable(variable, censoring, replace(axes, attributes={}))
        self.add_quantity(constant, "noise_sd", likelihood.scales)
        for name, points in self.sensor_points.items():
            constant.add_variable(name, points, self.axes[name])
        return {"observed_data": observed, "constant_data": constant}

    def build_predictive_group(
        self, draw_indices: Ints, predictions: Floats, replicates: Floats
    ) -> DatasetSpec:
        """Return the group of `predictions` and `replicates`, each (chains, draws, size).

        A data set whose likelihood cannot simulate data has only its prediction.
        """
        group = DatasetSpec.from_draw_indices(draw_indices)
        for data_set in self.data_sets:
            values = data_set.select_outputs(replicates)
            if not (np.isnan(values).all() and np.isfinite(predictions).any()):
                group.add_variable(data_set.name, values, self.axes[data_set.name])
        self.add_quantity(group, "prediction", restore_gaps(predictions))
        return group

    def build_log_likelihood_group(self, draw_indices: Ints, log_densities: Floats) -> DatasetSpec:
        """Return the group of the pointwise `log_densities`, shape (chains, draws, size).

        Missing data have no entry, since ArviZ would count them. Their data set becomes a vector.
        """
        axes, values = {}, {}
        for data_set in self.data_sets:
            name, observed_mask = data_set.name, ~np.isnan(data_set.values.ravel())
            axes[name], values[name] = self.axes[name], data_set.select_outputs(log_densities)
            if not observed_mask.all():
                axes[name] = _select_observed(name, axes[name], observed_mask)
                values[name] = log_densities[..., data_set.entries][..., observed_mask]
        group = DatasetSpec.from_draw_indices(draw_indices)
        for name, resolved in resolve_axes(axes, ()).items():
            group.add_variable(name, values[name], replace(resolved, attributes={}))
        return group


def _select_observed(name: str, axes: Axes, observed_mask: Flags) -> Axes:
    """Return the axes of the observed entries of the data set `name`, labelled as in the whole."""
    dimensions = tuple(
        replace(dimension, labels=np.arange(dimension.size))
        if dimension.labels is None
        else dimension
        for dimension in axes.dimensions
    )
    selected = replace(axes, dimensions=dimensions).select_entries(observed_mask)
    if len(dimensions) > 1:
        flat_indices = np.flatnonzero(observed_mask)
        dimension = Dimension(len(flat_indices), f"{name}_datum", flat_indices)
        return Axes((dimension,), selected.coordinates)
    index, *coordinates = selected.coordinates
    dimension = Dimension(len(index.values), index.name, index.values, index.attributes)
    return Axes((dimension,), tuple(coordinates))
