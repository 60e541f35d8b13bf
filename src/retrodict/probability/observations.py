"""The arguments `data`, `noise` and `model` of a problem, any of which may be a dictionary."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError, Misconfigured, format_names
from retrodict.models.base import Model
from retrodict.models.composite.keyed import name_data_set, require_keys
from retrodict.models.composite.routing import OutputBlock, OutputStructure
from retrodict.models.data_set import DEFAULT_DATA_NAME, QUANTITIES, format_variable_name
from retrodict.models.labels import Labels, get_labels
from retrodict.models.layout import validate_names
from retrodict.models.schema import DataSchema
from retrodict.numerics.arrays import validate_observations
from retrodict.probability.complex_data import read_complex_values, split_noise, split_schema
from retrodict.probability.composite import CompositeLikelihood
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.likelihood import Likelihood, NoiseModel

MAX_DATA_SETS = 1000


def _build_schema(data: Any, name: str, previous: DataSchema | None) -> DataSchema:
    """Return the schema of `data`, the argument `name`. `previous` is that before a `replace`."""
    previous, labels = previous and previous.user_schema, get_labels(data)
    if (values := read_complex_values(data, name)) is not None:
        return split_schema(_label_values(values, labels, previous))
    return _label_values(np.atleast_1d(validate_observations(data, name)), labels, previous)


def _label_values(values: Any, labels: Labels | None, previous: DataSchema | None) -> DataSchema:
    """Return the schema of `values`. Without `labels`, it has those of any `previous` one."""
    if labels is not None or previous is None or previous.data.size != values.size:
        return DataSchema(values, labels)
    is_inherited = previous.is_inherited or not np.array_equal(values, previous.data, True)
    return DataSchema(values, previous.labels, is_inherited)


def read_data(data: Any, previous: DataSchema | None) -> dict[str, DataSchema]:
    """Return the schema of each data set in `data`. `previous` is that before a `replace`."""
    earlier = {} if previous is None else previous.parts or {DEFAULT_DATA_NAME: previous}
    if not isinstance(data, Mapping):
        return {DEFAULT_DATA_NAME: _build_schema(data, "data", earlier.get(DEFAULT_DATA_NAME))}
    if not 0 < len(data) <= MAX_DATA_SETS:
        raise InputError(f"data has {len(data):,} data sets, and may have 1 to {MAX_DATA_SETS:,}.")
    validate_names(list(data), "data set")
    for name, quantity in product(data, QUANTITIES):
        if (variable := format_variable_name(name, quantity)) in data:
            raise InputError(
                f"Rename the data set {variable!r}: a result gives that name to the {quantity} of "
                f"{name!r}."
            )
    return {k: _build_schema(data[k], f"data[{k!r}]", earlier.get(k)) for k in data}


def _require_dictionary_data(argument: str, names: Collection[str] | None) -> Collection[str]:
    """Return the data sets' `names`, or raise `InputError` if the data are no dictionary."""
    if names is None:
        raise InputError(
            f"{argument} is a dictionary, so data must be one, with the same keys. For one data "
            "set in each column of a DataFrame, pass data=dict(frame)."
        )
    return names


def read_noise(noise: Any, names: Collection[str] | None) -> dict[str, NoiseModel]:
    """Return the noise model of each data set. `names` is None unless the data are a dictionary."""
    if isinstance(noise, Mapping):
        require_keys(noise, _require_dictionary_data("noise", names), "noise")
    noise_by_name = {}
    for name in names or [DEFAULT_DATA_NAME]:
        label, value = (
            (f"noise[{name!r}]", noise[name]) if isinstance(noise, Mapping) else ("noise", noise)
        )
        if not isinstance(value, NoiseModel):
            advice = " Wrap a log-density in rd.Likelihood." * callable(value)
            raise InputError(
                f"{label} must be rd.GaussianNoise(sd=...) or another noise model, not "
                f"{value!r:.80}.{advice}"
            )
        noise_by_name[name] = value
    return noise_by_name


def validate_models(model: Any, names: Collection[str] | None, argument: str = "model") -> None:
    """Raise `InputError` unless `model` is a model, or a dictionary for the data `names`."""
    labelled = {argument: model}
    if isinstance(model, Mapping):
        keys = [k for key in model for k in (key if isinstance(key, tuple) and key else [key])]
        require_keys(keys, _require_dictionary_data(argument, names), argument)
        if repeated := [key for key in dict.fromkeys(keys) if keys.count(key) > 1]:
            raise Misconfigured(f"{argument} has two models for {format_names(repeated)}.")
        labelled = {f"{argument}[{key!r}]": value for key, value in model.items()}
    for label, value in labelled.items():
        if not isinstance(value, Model):
            raise InputError(
                f"{label} must be a retrodict model, not {value!r:.80}. Wrap a Python function "
                "in rd.BlackBox, or one written in jax.numpy in rd.Differentiable."
            )


@dataclass(frozen=True)
class Observations:
    """The `likelihood` of all data sets, and the `schema` and `structure` of the flat outputs.

    `noise` has each data set's noise model, with its labelled arguments in the order of the data.
    """

    noise: Mapping[str, NoiseModel]
    likelihood: Likelihood
    schema: DataSchema
    structure: OutputStructure

    @classmethod
    def from_data_sets(
        cls,
        schemas: Mapping[str, DataSchema],
        noise: Mapping[str, NoiseModel],
        prior: JointPrior,
        is_keyed: bool,
    ) -> Self:
        """Return the observations of `schemas`, whose `noise` may take parameters of `prior`."""
        aligned, likelihoods, blocks, start = {}, {}, {}, 0
        for name, schema in schemas.items():
            with name_data_set(name * is_keyed):
                aligned[name] = noise[name].align_with(schema.user_schema)
                bound = split_noise(aligned[name], schema).bind_prior(prior)
                likelihoods[name] = part = bound.build_likelihood(schema.data)
            size = schema.data.size
            labels = aligned[name].list_datum_labels(schema.user_schema.data.shape)
            schema = replace(schema, noise_sd=part.scales[:size], noise_labels=labels)
            blocks[name] = OutputBlock(schema, slice(start, start + size), bound.parameter_names)
            start += part.size
        likelihood = CompositeLikelihood.from_data_sets(likelihoods) if is_keyed else part
        if is_keyed or start > size:
            parts, values = {k: block.schema for k, block in blocks.items()}, likelihood.data.copy()
            for block in blocks.values():
                values[block.entries] = block.schema.data.ravel()
            schema = DataSchema(values, None, noise_sd=likelihood.scales, parts=parts)
        return cls(
            aligned,
            likelihood,
            schema,
            OutputStructure(prior.layout, blocks, start, is_keyed, prior.maps),
        )
