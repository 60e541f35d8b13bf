"""An inverse problem."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Self, TypeVar

from retrodict.errors import InputError
from retrodict.models.axes import Axes, OutputDescription
from retrodict.models.base import Model
from retrodict.models.complex_values import join_parts
from retrodict.models.composite.lowering import lower_models
from retrodict.models.composite.routing import (
    ModelSource,
    RoutedModel,
    route_models,
    substitute_models,
)
from retrodict.models.data_set import DEFAULT_DATA_NAME, DataSet
from retrodict.models.gaps import restore_gaps
from retrodict.models.layout import validate_names
from retrodict.models.schema import DataSchema
from retrodict.numerics.arrays import Floats
from retrodict.probability.conversion import convert_priors
from retrodict.probability.fields import Field
from retrodict.probability.forecast import Forecast
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.likelihood import Likelihood, NoiseModel
from retrodict.probability.observations import Observations, read_data, read_noise, validate_models
from retrodict.probability.priors import MAX_PARAMETERS
from retrodict.probability.result_axes import collect_data_axes, collect_parameter_axes
from retrodict.probability.sites import FieldDiscretisation, build_model_sites, require_same_sites
from retrodict.probability.user.noise import estimate_ranges

MANY_UNKNOWNS = 48  # above this, adjoints are faster than dense Jacobians and than a reduced model
MAX_DENSE_UNKNOWNS = 1000  # for methods whose Jacobians and covariances are dense


T = TypeVar("T")


class _FrozenMapping(Mapping[str, T]):
    """A read-only dictionary that, unlike `MappingProxyType`, can be pickled."""

    def __init__(self, items: Mapping[str, T]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> T:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __or__(self, other: Mapping[str, T]) -> dict[str, T]:
        return self._items | dict(other)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, eq=False)
class Problem:
    """data = model(**parameters) + noise, with a prior for each parameter by name.

    A prior may also be a frozen continuous `scipy.stats` distribution, or a number or an array,
    which fixes the parameter.

    `data` may be a dictionary of named data sets. `noise` is then one noise model for each of
    them, or a dictionary. `model` returns a dictionary, or is a dictionary of models, each of which
    receives the parameters that it takes. A tuple of names is the key of a model that predicts
    several data sets.
    """

    model: ModelSource
    prior: Mapping[str, Any]  # each becomes a `Prior`; `joint.priors` has the sampled ones
    data: Any
    noise: NoiseModel | Mapping[str, NoiseModel]
    forecasts: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    notes: tuple[str, ...] = field(default=(), kw_only=True, repr=False)  # reported with the result
    # An argument only so that `dataclasses.replace` keeps the labels, which `data` has lost.
    _schema: DataSchema | None = field(default=None, kw_only=True, repr=False)
    _joint: JointPrior = field(init=False, repr=False)
    _observations: Observations = field(init=False, repr=False)
    _routed_models: list[RoutedModel] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        names = list(self.data) if isinstance(self.data, Mapping) else None
        schemas = read_data(self.data, self._schema)
        validate_models(self.model, names)
        noise = read_noise(self.noise, names)
        attributes = vars(self)
        attributes["prior"] = _FrozenMapping(convert_priors(self.prior))
        noise_arguments = [name for value in noise.values() for name in value.argument_names]
        attributes["_joint"] = joint = JointPrior(self.prior, noise_arguments)
        if joint.dim > MAX_PARAMETERS:
            raise InputError(
                f"The problem has {joint.dim:,} unknowns, and the limit is {MAX_PARAMETERS:,}."
            )
        observations = Observations.from_data_sets(schemas, noise, joint, names is not None)
        attributes |= {"_observations": observations, "_schema": observations.schema}
        if names is None:
            attributes["data"] = schemas[DEFAULT_DATA_NAME].user_schema.data
            attributes["noise"] = observations.noise[DEFAULT_DATA_NAME]
        else:
            attributes["data"] = _FrozenMapping({k: s.user_schema.data for k, s in schemas.items()})
        for name in ("model", "noise"):
            if isinstance(attributes[name], Mapping):
                attributes[name] = _FrozenMapping(attributes[name])
        for name in self.likelihood.unknowns.keys() & self.prior.keys():
            raise InputError(f"Rename the parameter {name!r}: the noise has an unknown so named.")
        attributes["_routed_models"] = route_models(self.model, observations.structure)
        attributes["forecasts"] = self._validate_forecasts()
        for name, sites in self._model_sites:
            if isinstance(prior := self.prior[name], Field):
                require_same_sites(name, prior.sites, sites)
        self.parameter_axes, self.data_axes  # noqa: B018  (checks the order of the labels now)

    @property
    def schema(self) -> DataSchema:
        """The data's labels and scale, against which the outputs of a model are interpreted."""
        assert self._schema is not None
        return self._schema

    @cached_property
    def forward_model(self) -> Model:
        """The one model that the algorithms solve, whose outputs match `schema.data`."""
        return self._lower_models(self._routed_models)

    def _lower_models(self, routed_models: Sequence[RoutedModel]) -> Model:
        """Return the model of the flat outputs that `routed_models` compute."""
        get_ranges = cache(partial(estimate_ranges, self.joint))
        return lower_models(routed_models, self._observations.structure, get_ranges)

    def bind_surrogate(self, surrogate: ModelSource) -> Model:
        """Return the user's `surrogate` for `model` as a model of the flat outputs.

        If `model` is a dictionary, `surrogate` may replace only some of its entries: as a
        dictionary, or as the reduced model of one.
        """
        structure = self._observations.structure
        if isinstance(self.model, Mapping):
            surrogate = substitute_models(self.model, surrogate, structure)
        validate_models(surrogate, list(self.data) if structure.is_keyed else None, "reduced")
        is_flat = not (self.schema.parts or self.schema.complex_schema)
        if is_flat and not (isinstance(surrogate, Mapping) or structure.maps_arguments(surrogate)):
            return surrogate
        return self._lower_models(route_models(surrogate, structure))

    @property
    def models(self) -> list[Model]:
        """The user's models: the only one, or the entries of the dictionary."""
        return list(self.model.values()) if isinstance(self.model, Mapping) else [self.model]

    def get_own_model(self, name: str) -> Model | None:
        """Return the model that predicts the data set `name` and no other, if there is one."""
        if isinstance(self.model, Mapping):
            return self.model.get(name)
        return self.model if len(self.data_sets) == 1 else None

    @property
    def data_sets(self) -> tuple[DataSet, ...]:
        """The named parts of the data, in the order of the flat outputs."""
        return tuple(
            DataSet(name, block.schema.data, block.schema.labels, block.entries)
            for name, block in self._observations.structure.blocks.items()
        )

    def present_outputs(self, outputs: Floats) -> Any:
        """Return the flat `outputs` in the form of `data`: an array, or a dictionary of them."""
        outputs = restore_gaps(outputs)
        arrays = {data_set.name: data_set.select_outputs(outputs) for data_set in self.data_sets}
        for name, block in self._observations.structure.blocks.items():
            if block.schema.complex_schema:
                arrays[name] = join_parts(arrays[name])[..., 0]
        return arrays if isinstance(self.data, Mapping) else arrays[DEFAULT_DATA_NAME]

    def describe_outputs(self, name: str) -> OutputDescription:
        """Return what the model of the data set `name` knows of its outputs."""
        model = self.get_own_model(name)
        return OutputDescription() if model is None else model.get_full_model().describe_outputs()

    @cached_property
    def data_axes(self) -> dict[str, Axes]:
        """The labels of each data set, from its data and from its model."""
        return {s.name: collect_data_axes(s, self.describe_outputs(s.name)) for s in self.data_sets}

    @cached_property
    def parameter_axes(self) -> dict[str, Axes]:
        """The labels of each sampled parameter, from its prior and from the model."""
        return collect_parameter_axes(self.prior, self.joint.layout, self.sites)

    def _validate_forecasts(self) -> Mapping[str, Forecast]:
        """Return the validated `forecasts`, with plain functions wrapped in `Forecast`."""
        if not isinstance(self.forecasts, Mapping):
            raise InputError("forecasts must be a dictionary from each one's name to its function.")
        validate_names(self.forecasts, "forecast")
        forecasts = {
            k: f if isinstance(f, Forecast) else Forecast(f) for k, f in self.forecasts.items()
        }
        layout = self.joint.layout
        for name, forecast in forecasts.items():
            has_state = forecast.needs_state(layout) and self._has_state()
            forecast.validate_arguments(name, layout, has_state)
        return _FrozenMapping({k: f.with_maps(self.joint.maps) for k, f in forecasts.items()})

    def _has_state(self) -> bool:
        """Return whether the full model has a state. Raises `InputError` if its parts' are lost."""
        if not any(model.get_full_model().has_equations for model in self.models):
            return False
        if any(model.is_reduced for model in self.models) or self.forward_model.has_equations:
            return True
        raise InputError(
            "A forecast needs the state, but these models are solved separately and have no common "
            "one. Let the forecast take the parameters, and call model.state(...) of one of them."
        )

    @cached_property
    def likelihood(self) -> Likelihood:
        """The distribution of the data given the model's outputs."""
        return self._observations.likelihood

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return a copy with `likelihood`, a variant of its own, without repeating validation."""
        problem = copy(self)
        vars(problem)["likelihood"] = likelihood
        return problem

    def with_joint(self, joint: JointPrior) -> Self:
        """Return a copy with `joint`, a variant with the same layout, without validation."""
        problem = copy(self)
        vars(problem)["_joint"] = joint
        return problem

    def with_model(self, model: Model) -> Self:
        """Return a copy whose `forward_model` is `model`, a variant of it, without validation."""
        problem = copy(self)
        vars(problem)["forward_model"] = model
        return problem

    @cached_property
    def field_names(self) -> list[str]:
        """The names of the parameters whose prior is a `Field`."""
        return [name for name, prior in self.prior.items() if isinstance(prior, Field)]

    @cached_property
    def _model_sites(self) -> list[tuple[str, FieldDiscretisation]]:
        """Each sampled parameter that a model lays out in space, with its sites there."""
        shapes = self.joint.layout.shapes
        pairs = [
            (name, build_model_sites(location, shapes[name]))
            for model in self.models
            for name, location in model.parameter_spaces.items()
            if name in shapes
        ]
        return [(name, sites) for name, sites in pairs if sites is not None]

    @cached_property
    def sites(self) -> dict[str, FieldDiscretisation]:
        """The discretisation of each spatial parameter, from its prior or else from the model."""
        fields = {name: self.prior[name].sites for name in self.field_names}
        return dict(self._model_sites) | fields

    @property
    def joint(self) -> JointPrior:
        """The priors as one map from whitened coordinates."""
        return self._joint


def require_dense_size(problem: Problem, method_name: str, advice: str) -> None:
    """Raise `InputError`, ending in `advice`, if `problem` is too large for dense matrices."""
    if problem.joint.dim > MAX_DENSE_UNKNOWNS:
        raise InputError(
            f"The problem has {problem.joint.dim:,} unknowns, and for {method_name} the limit is "
            f"{MAX_DENSE_UNKNOWNS:,}. {advice}"
        )


def require_problem(problem: object) -> None:
    """Raise `InputError` unless `problem` is a `Problem`."""
    if not isinstance(problem, Problem):
        raise InputError(f"The first argument must be an rd.Problem, not {problem!r:.80}.")
