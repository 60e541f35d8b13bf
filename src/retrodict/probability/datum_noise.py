"""What the built-in noise models share: arguments for each datum, groups, censoring and gaps."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.models.labels import LabelMismatch, Labels, find_permutation, get_labels
from retrodict.models.schema import DataSchema
from retrodict.numerics.arrays import Flags, Floats, Ints, require_all, validate_observations
from retrodict.probability.conversion import convert_prior
from retrodict.probability.groups import Groups
from retrodict.probability.likelihood import Likelihood, NoiseModel
from retrodict.probability.missing_data import IncompleteLikelihood
from retrodict.probability.priors import Prior

MAX_MISFIT_ELEMENTS = 2**26  # data times quadrature nodes, in one misfit
BROADCAST_ARGUMENTS = ("groups", "censoring")


class Selection(NamedTuple):
    """The flat `values`, `groups` and censoring `sides` of the data at `mask`."""

    shape: tuple[int, ...]  # of all the data
    mask: Flags  # over all the flat data
    values: Floats
    groups: Groups
    sides: Ints

    def select_values(self, argument: Any) -> Any:
        """Return the entries at `mask` of `argument`, which may be one number for all data.

        NaN, which only a missing datum has, becomes the median of the others.
        """
        if not np.ndim(argument):
            return argument
        selected = np.ravel(argument)[self.mask]
        nan_mask = np.isnan(selected)
        return np.where(nan_mask, np.nanmedian(selected), selected) if nan_mask.any() else selected


def convert_noise_prior(value: Any, name: str) -> Prior:
    """Return `value` as the prior of the noise's unknown `name`, which is one positive number."""
    prior = convert_prior(value, f"The prior of {name}")
    if prior.shape or prior.parents or not np.all(prior.support[0] >= 0):
        raise InputError(
            f"The prior of {name} is {prior!r}, but must be of one positive number, and depend on "
            "no parameter: for example log-normal, log-uniform, or rd.Normal(0, sd, low=0)."
            + " All groups share that prior, and scale= gives each its own unit."
            * bool(prior.shape)
        )
    return prior


def require_element_limit(elements_per_row: int, data_count: int, remedy: str) -> None:
    """Raise `InputError`, ending in `remedy`, if one misfit needs too many array elements."""
    if elements_per_row > max(MAX_MISFIT_ELEMENTS, data_count):
        raise InputError(
            "With its unknowns, this noise is limited to "
            f"{MAX_MISFIT_ELEMENTS * data_count // elements_per_row:,} data. {remedy}"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DatumNoise(NoiseModel):
    """A noise model that accepts `censoring` and missing data. A subclass may declare `groups`."""

    censoring: Any = None
    # Each labelled argument's array and labels. It is an argument for `dataclasses.replace`.
    _labelled: Mapping[str, tuple[Any, Labels]] = field(default_factory=dict, repr=False)

    _PER_DATUM_ARGUMENTS: ClassVar[tuple[str, ...]] = ("censoring",)

    def __post_init__(self) -> None:
        labels = self._extract_labels()
        for name, (array, previous) in self._labelled.items():
            if getattr(self, name) is array:
                labels[name] = previous
        self._validate_arguments()
        if self.censoring is not None:
            self._set_attribute("censoring", _validate_censoring(self.censoring))
        labelled = {name: (getattr(self, name), value) for name, value in labels.items() if value}
        self._set_attribute("_labelled", labelled)

    def _set_attribute(self, name: str, value: Any) -> None:
        """Set the attribute `name` of this frozen dataclass."""
        object.__setattr__(self, name, value)

    def _extract_labels(self) -> dict[str, Labels | None]:
        """Return the labels of each argument that may have some."""
        return {name: get_labels(getattr(self, name)) for name in self._PER_DATUM_ARGUMENTS}

    def _validate_arguments(self) -> None:
        """Validate and convert the arguments that a subclass declares."""

    @property
    def _group_labels(self) -> Any:
        return getattr(self, "groups", None)

    def _validate_groups(self, name: str) -> None:
        """Convert `groups`, each of which has its own value of the argument `name`."""
        if (groups := self._group_labels) is None:
            return
        if not isinstance(getattr(self, name), Prior):
            raise InputError(
                f"groups= gives each label its own unknown {name}, so {name} must be a prior, such "
                "as rd.LogUniform(0.01, 10)."
            )
        if isinstance(groups, str):
            return
        # Without `object`, a NaN in a list of strings would become the label "nan".
        labels = np.array(groups, object if isinstance(groups, list | tuple) else None)
        if not labels.ndim or (
            labels.dtype == object and any(isinstance(x, list) for x in labels.flat)
        ):
            raise InputError(
                "The noise's groups must be a regular array of labels, or the name of a coordinate "
                f"of the data, not {groups!r:.80}."
            )
        self._set_attribute("groups", labels)

    def list_datum_labels(self, shape: tuple[int, ...]) -> dict[str, Any]:
        if (groups := self._group_labels) is None:
            return {}
        return {"group": _broadcast_argument(groups, shape, "groups").ravel()}

    def align_with(self, schema: DataSchema) -> Self:
        """Return the noise with its labelled arguments in the order of the data."""
        changes: dict[str, Any] = {}
        labelled = dict(self._labelled)
        if isinstance(self._group_labels, str):
            changes["groups"] = _read_coordinate(schema, self._group_labels)
        for name, (array, labels) in self._labelled.items():
            if schema.labels is not None and (
                (aligned := self._align_argument(name, array, labels, schema)) is not None
            ):
                changes[name] = aligned
        if changes:
            assert schema.labels is not None
            labelled |= {name: (array, schema.labels) for name, array in changes.items()}
        return replace(self, **changes, _labelled=labelled) if changes else self

    def _align_argument(self, name: str, array: Any, labels: Labels, schema: DataSchema) -> Any:
        """Return the argument `name`, `array` with `labels`, for each datum; None to keep it."""
        shape, description = schema.data.shape, f"the noise's {name}"
        if name in BROADCAST_ARGUMENTS and labels.size < prod(shape):
            assert schema.labels is not None
            return _broadcast_by_labels(array, labels, schema.labels, description)
        permutation = schema.find_permutation(labels, description)
        return None if permutation is None else np.ravel(array)[permutation].reshape(shape)

    @abstractmethod
    def _validate_data(self, data: Floats, sides: Ints) -> None:
        """Raise `InputError` unless `data`, with NaN and the censoring `sides`, suit this noise."""

    def _find_undefined(self, data: Floats) -> Flags:
        """Return the flat mask of the missing `data` whose noise the arguments do not define."""
        return np.zeros(data.size, bool)

    @abstractmethod
    def _build_selected(self, selection: Selection) -> Likelihood:
        """Return the likelihood of the data in `selection`, none of which is missing."""

    def _build_groups(self, observed_mask: Flags) -> Groups:
        """Return the groups of data with the shape of `observed_mask`."""
        if (labels := self._group_labels) is None:
            return Groups(np.zeros(observed_mask.size, int))
        if isinstance(labels, str):
            raise _describe_absent_coordinate(labels, [])
        return Groups.from_labels(
            _broadcast_argument(labels, observed_mask.shape, "groups"), observed_mask
        )

    def _build_sides(self, observed_mask: Flags) -> Ints:
        """Return the censoring of data with the shape of `observed_mask`; 0 where it is false."""
        censoring = np.zeros(()) if self.censoring is None else self.censoring
        sides = _broadcast_argument(censoring, observed_mask.shape, "censoring")
        require_all(
            ~(np.isnan(sides) & observed_mask),
            sides,
            "The noise's censoring",
            "that datum is not missing",
        )
        return np.where(observed_mask, sides, 0).astype(int)

    def build_likelihood(self, data: Floats) -> Likelihood:
        observed_mask = ~np.isnan(data)
        groups, sides = self._build_groups(observed_mask), self._build_sides(observed_mask)
        self._validate_data(data, sides)
        mask, values = observed_mask.ravel(), data.ravel()
        observed = self._build_selected(
            Selection(data.shape, mask, values[mask], groups.select_data(mask), sides.ravel()[mask])
        )
        if mask.all():
            return observed
        placeholder = np.quantile(values[mask], 0.5, method="lower")
        complete = Selection(
            data.shape,
            np.ones_like(mask),
            np.where(mask, values, placeholder),
            replace(groups, codes=np.maximum(groups.codes, 0)),
            sides.ravel(),
        )
        undefined_mask = self._find_undefined(data) | (groups.codes < 0)
        return IncompleteLikelihood(observed, self._build_selected(complete), mask, undefined_mask)


def _validate_censoring(censoring: Any) -> Floats:
    """Return `censoring` as an array of −1, 0, +1 and NaN."""
    name, rule = "The noise's censoring", "−1 (the true value is below the datum), 0 or +1 (above)"
    if np.asarray(censoring).dtype == bool:
        raise InputError(f"{name} has True and False, which give no direction. Use {rule}.")
    sides = validate_observations(censoring, name)
    require_all(np.isin(sides, (-1, 0, 1)) | np.isnan(sides), sides, name, f"it must be {rule}")
    return sides


def _broadcast_argument(array: Any, shape: tuple[int, ...], name: str) -> Any:
    """Return the argument `name`, an `array`, with one entry for each datum of `shape`."""
    is_flat = min(array.squeeze().ndim, sum(length > 1 for length in shape)) <= 1
    if array.size == prod(shape) and is_flat:
        return array.reshape(shape)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(
            f"The noise's {name} has shape {array.shape}, but the data have shape {shape}. Give "
            "one for each datum, or an array that broadcasts against the data."
        ) from None


def _spread_along_axis(values: Any, axis: int, shape: tuple[int, ...]) -> Any:
    """Return an array of `shape` that has `values` along `axis`."""
    return np.broadcast_to(np.reshape(values, (-1,) + (1,) * (len(shape) - axis - 1)), shape)


def _broadcast_by_labels(array: Any, labels: Labels, data_labels: Labels, name: str) -> Any:
    """Return a vector `array` along the axis of the data that has its `labels`, or else None."""
    axes = [axis for axis, length in enumerate(data_labels.shape) if length == labels.size]
    if len(labels.shape) != 1 or not labels.levels:
        return None
    named = [level.axis for level in data_labels.levels if level.name == labels.levels[0].name]
    if labels.levels[0].name is not None and set(named) & set(axes):
        axes = named[:1]
    mismatch = None
    for axis in reversed(axes):
        try:
            permutation = find_permutation(labels, data_labels.select_axes(axis, axis + 1), name)
        except LabelMismatch as error:
            mismatch = error
            continue
        ordered = array if permutation is None else array[permutation]
        return _spread_along_axis(ordered, axis, data_labels.shape)
    if mismatch is not None:
        raise mismatch
    return None


def _read_coordinate(schema: DataSchema, name: str) -> Any:
    """Return each datum's label in the coordinate or index level `name` of the data."""
    levels = (*schema.labels.levels, *schema.labels.auxiliary) if schema.labels else ()
    for level in levels:
        if level.name == name and schema.labels is not None:
            spread = _spread_along_axis(np.asarray(level.values), level.axis, schema.labels.shape)
            return spread.reshape(schema.data.shape)
    raise _describe_absent_coordinate(name, [str(v.name) for v in levels if v.name is not None])


def _describe_absent_coordinate(name: str, names: list[str]) -> InputError:
    """Return the error for groups called `name`, where the data's coordinates have `names`."""
    available = f"they have {format_names(names)}" if names else "they have no named one"
    return InputError(
        f"The noise's groups are {name!r}, which must be a coordinate or an index level of the "
        f"data, but {available}.{format_suggestion(name, names)} Or give a label for each datum."
    )
