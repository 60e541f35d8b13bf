"""Measurement noise that is additive, in the data or in their logarithms."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import numpy as np

from retrodict.errors import InputError
from retrodict.models.labels import Labels, align_covariance, align_values
from retrodict.models.schema import DataSchema
from retrodict.numerics.arrays import (
    Flags,
    Floats,
    Ints,
    factorise_covariance,
    require_all,
    validate_finite,
    validate_observations,
    validate_positive_number,
)
from retrodict.probability.additive import AdditiveLikelihood, Covariance
from retrodict.probability.conversion import is_distribution
from retrodict.probability.datum_noise import (
    DatumNoise,
    Selection,
    convert_noise_prior,
    require_element_limit,
)
from retrodict.probability.grouped_additive import GroupedAdditiveLikelihood
from retrodict.probability.likelihood import Likelihood
from retrodict.probability.lognormal import LogNormalLikelihood
from retrodict.probability.priors import Prior
from retrodict.probability.residual_likelihood import CORRELATION_TIME_NAME, NOISE_SD_NAME
from retrodict.probability.series import Series

INITIAL_LEVEL_Z = -2.0  # the whitened value assumed for an unknown noise level until it is fitted


def _validate_sizes(value: Any, name: str) -> Any:
    """Return `value` as a positive float, or as an array that may have NaN for missing data."""
    array = validate_observations(value, name) if np.ndim(value) else validate_finite(value, name)
    require_all(~(array <= 0), array, name, "it must be positive")
    return array if array.ndim else float(array)


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelNoise(DatumNoise):
    """Noise with a level, which a subclass declares as the argument named `_LEVEL_ARGUMENT`."""

    scale: Any = None
    correlation_time: Any = None
    times: Any = None
    series: Any = None
    groups: Any = None

    _LEVEL_ARGUMENT: ClassVar[str]

    @property
    def _level(self) -> Any:
        return getattr(self, self._LEVEL_ARGUMENT)

    @property
    def _dof(self) -> float:
        return np.inf

    def _extract_labels(self) -> dict[str, Labels | None]:
        """Return the labels by argument, and put `series` in the order of `times`."""
        labels = super()._extract_labels()
        if (times := labels["times"]) and labels["series"] and labels["series"].size == times.size:
            series = align_values(self.series, self.times, "the noise's series", "its times")
            self._set_attribute("series", series)
            labels["series"] = times
        return labels

    def _validate_arguments(self) -> None:
        name = self._LEVEL_ARGUMENT
        if is_distribution(self._level):
            self._set_attribute(name, convert_noise_prior(self._level, f"noise_{name}"))
        elif isinstance(self._level, str) and self._level.isidentifier():
            raise InputError(
                f"The noise's {name} is {self._level!r}, but it cannot name a parameter. For an "
                f"unknown level, give its prior here, as in {name}=rd.LogUniform(0.01, 1). To "
                "share a parameter with the model or another data set, use rd.Likelihood."
            )
        elif self._covariance is None:
            self._set_attribute(name, _validate_sizes(self._level, f"The noise's {name}"))
        if self.scale is not None:
            self._set_attribute("scale", _validate_sizes(self.scale, "The noise's scale"))
        self._validate_groups(name)
        time = self.correlation_time
        if (time is None) != (self.times is None) or (self.series is not None and time is None):
            raise InputError("Correlated noise needs both correlation_time= and the data's times=.")
        if time is None:
            return
        self._set_attribute(
            "correlation_time",
            convert_noise_prior(time, CORRELATION_TIME_NAME)
            if is_distribution(time)
            else validate_positive_number(time, "The noise's correlation_time"),
        )
        if self.groups is None:  # groups may tell apart data that have the same time
            Series(self.times, self.series)

    @property
    def unknowns(self) -> dict[str, Prior]:
        """The priors of the inferred noise parameters, by their names in the result."""
        arguments = {
            f"noise_{self._LEVEL_ARGUMENT}": self._level,
            CORRELATION_TIME_NAME: self.correlation_time,
        }
        return {name: prior for name, prior in arguments.items() if isinstance(prior, Prior)}

    def _align_argument(self, name: str, array: Any, labels: Labels, schema: DataSchema) -> Any:
        shape = schema.data.shape
        if name in ("times", "series") and labels.size < prod(shape) and len(shape) > 1:
            return None  # it is broadcast against the other
        return super()._align_argument(name, array, labels, schema)

    @property
    def _covariance(self) -> Covariance | None:
        return None

    def _select_covariance(self, mask: Flags) -> Covariance | None:
        """Return the dense covariance of the data at the flat `mask`, if the noise has one."""
        return None

    def _list_sizes(self) -> dict[str, Floats]:
        """Return the arguments that give the size of each datum's noise, where they are arrays."""
        sizes = {self._LEVEL_ARGUMENT: self._level, "scale": self.scale}
        return {name: value for name, value in sizes.items() if isinstance(value, np.ndarray)}

    def _broadcast_series(self, shape: tuple[int, ...]) -> tuple[Floats, Any]:
        """Return the times and the labels of the series, for data of `shape`."""
        times, labels = Series.broadcast_arguments(self.times, self.series)
        if self.groups is None or times.size == prod(shape):
            return times, labels
        try:  # the groups tell the series apart
            return np.broadcast_to(times, shape), np.broadcast_to(labels, shape)
        except ValueError:
            return times, labels

    def _validate_data(self, data: Floats, sides: Ints) -> None:
        sizes = self._list_sizes()
        shapes = {name: array.shape for name, array in sizes.items()}
        if self.times is not None:
            shapes["times"] = self._broadcast_series(data.shape)[0].shape
        for name, shape in shapes.items():
            if name != "cov" and [n for n in shape if n > 1] != [*data.squeeze().shape]:
                raise InputError(
                    f"The noise's {name} has shape {shape}, but the data have shape {data.shape}. "
                    f"Give {'one number, or ' * (name != 'times')}one for each datum."
                )
        for name, array in sizes.items():
            valid_mask = ~np.isnan(array) | np.isnan(data).reshape(array.shape)
            require_all(valid_mask, array, f"The noise's {name}", "that datum is not missing")
        if sides.any() and (self.times is not None or self._covariance is not None):
            raise InputError(
                "Censored data must have independent noise, so censoring= excludes cov= and "
                "correlation_time=. Put the censored data in a data set of their own."
            )

    def _find_undefined(self, data: Floats) -> Flags:
        masks = [np.isnan(array).ravel() for array in self._list_sizes().values()]
        return np.any([super()._find_undefined(data), *masks], axis=0)

    def _select_series(self, selection: Selection) -> Series | None:
        """Return the series of the data in `selection`. Different groups are independent."""
        if self.times is None:
            return None
        times, labels = (a.ravel()[selection.mask] for a in self._broadcast_series(selection.shape))
        if self.groups is not None:
            codes = np.unique(labels.astype(str), return_inverse=True)[1]
            labels = codes * selection.groups.count + selection.groups.codes
        return Series(times, labels)

    def _build_selected(self, selection: Selection) -> Likelihood:
        level, time = self._level, self.correlation_time
        arguments = {NOISE_SD_NAME: level, CORRELATION_TIME_NAME: time}
        priors = {name: value for name, value in arguments.items() if isinstance(value, Prior)}
        if NOISE_SD_NAME in priors:
            level = level.transform_latent(np.array([INITIAL_LEVEL_Z]))[0]
        likelihood = AdditiveLikelihood(
            selection.values,
            level=1.0 if level is None else selection.select_values(level),
            scale=1.0 if self.scale is None else selection.select_values(self.scale),
            covariance=self._select_covariance(selection.mask),
            series=self._select_series(selection),
            correlation_time=None if CORRELATION_TIME_NAME in priors else time,
            dof=self._dof,
            priors=priors,
        )
        if self.groups is not None or selection.sides.any():
            likelihood = GroupedAdditiveLikelihood.from_plain(
                likelihood, selection.groups, selection.sides
            )
        remedy = "Give its level or its correlation time as a number."
        require_element_limit(likelihood.elements_per_row, likelihood.size, remedy)
        return likelihood


@dataclass(frozen=True, eq=False)
class Noise(LevelNoise):
    """The validated arguments of additive noise, which `GaussianNoise` describes."""

    sd: Any = None
    cov: Any = None

    _LEVEL_ARGUMENT = "sd"
    _PER_DATUM_ARGUMENTS = ("sd", "scale", "times", "series", "groups", "censoring")

    def _extract_labels(self) -> dict[str, Labels | None]:
        """Return the labels by argument, and put `series` and `cov` in a consistent order."""
        labels = super()._extract_labels()
        cov, labels["cov"] = align_covariance(self.cov, "the noise's cov")
        self._set_attribute("cov", cov)
        return labels

    def _validate_arguments(self) -> None:
        if (self.sd is None) == (self.cov is None):
            raise InputError(f"{type(self).__name__} takes either sd= or cov=, and not both.")
        if self.cov is not None:
            others = self.scale, self.correlation_time, self.times, self.groups
            if any(value is not None for value in others):
                raise InputError(
                    "The noise's cov excludes scale=, correlation_time=, times= and groups=."
                )
            self._set_attribute("cov", validate_observations(self.cov, "The noise's cov"))
        super()._validate_arguments()

    def _align_argument(self, name: str, array: Any, labels: Labels, schema: DataSchema) -> Any:
        if name != "cov":
            return super()._align_argument(name, array, labels, schema)
        permutation = schema.find_permutation(labels, "the noise's cov")
        return None if permutation is None else array[np.ix_(permutation, permutation)]

    @cached_property
    def _covariance(self) -> Covariance | None:
        """The covariance, in which a datum whose variance is NaN is independent of the others."""
        if (matrix := self.cov) is None:
            return None
        if matrix.ndim == 2 and len(matrix) == len(matrix.T) and np.isnan(matrix).any():
            nan_mask = np.isnan(variances := matrix.diagonal())
            placeholders = np.nan_to_num(np.nanmedian(variances), nan=1) * np.eye(len(matrix))
            matrix = np.where(nan_mask | nan_mask[:, None], placeholders, matrix)
            matrix = validate_finite(matrix, "The noise's cov")
        return Covariance(matrix, factorise_covariance(matrix, "The noise's cov"))

    def _select_covariance(self, mask: Flags) -> Covariance | None:
        if self._covariance is None or mask.all():
            return self._covariance
        matrix = self._covariance.matrix[np.ix_(mask, mask)]
        return Covariance(matrix, factorise_covariance(matrix, "The noise's cov"))

    def _list_sizes(self) -> dict[str, Floats]:
        return super()._list_sizes() if self.cov is None else {"cov": self.cov.diagonal()}

    def _validate_data(self, data: Floats, sides: Ints) -> None:
        if self.cov is not None and len(self.cov) != data.size:
            size = len(self.cov)
            raise InputError(f"The noise's cov is {size} × {size}, but there are {data.size} data.")
        super()._validate_data(data, sides)


@dataclass(frozen=True, eq=False)
class GaussianNoise(Noise):
    """Normal noise.

    sd: one number, one for each datum, or a prior. An unknown one is reported as `noise_sd`.
    cov: in place of all else, the covariance of the flattened data.
    scale: a factor on `sd` for each datum, such as abs(data) for relative noise.
    correlation_time: a number or a prior. Two data have the correlation exp(−gap / this).
    times, series: each datum's time, and a label. Data with different labels are independent.
    groups: a label for each datum, an array of labels that broadcasts against the data, or the name
        of a coordinate or index level of the data. Each label has its own unknown `sd`.
    censoring: for each datum, −1 if the true value lies below it, +1 if above, and else 0.
    """


@dataclass(frozen=True, eq=False)
class StudentNoise(Noise):
    """Heavy-tailed noise, which limits the influence of outliers: Student's t, times `sd`.

    dof: its degrees of freedom. The fewer, the heavier the tails. The other arguments are those of
    `GaussianNoise`, without `cov`.
    """

    _: KW_ONLY
    dof: float = 4.0

    def _validate_arguments(self) -> None:
        if self.cov is not None or self.sd is None:
            raise InputError(
                "StudentNoise takes sd=, and no cov=. It may have a correlation_time=."
            )
        self._set_attribute("dof", validate_positive_number(self.dof, "The noise's dof"))
        super()._validate_arguments()

    @property
    def _dof(self) -> float:
        return self.dof


@dataclass(frozen=True, eq=False)
class LogNormalNoise(LevelNoise):
    """Multiplicative noise for positive data, whose median is the model's prediction.

    sigma: the standard deviation of a datum's natural logarithm, so 0.1 is about 10%. It is one
        number, one for each datum, or a prior. An unknown one is reported as `noise_sigma`.

    The other arguments are those of `GaussianNoise`, without `cov`, and apply to the logarithms.
    """

    sigma: Any

    _LEVEL_ARGUMENT = "sigma"
    _PER_DATUM_ARGUMENTS = ("sigma", *Noise._PER_DATUM_ARGUMENTS[1:])

    def _validate_data(self, data: Floats, sides: Ints) -> None:
        rule = (
            "log-normal data must be positive. For a value below a detection limit, give that "
            "limit, with censoring=-1"
        )
        require_all(~(data <= 0), data, "data", rule)
        super()._validate_data(data, sides)

    def _build_selected(self, selection: Selection) -> Likelihood:
        additive = super()._build_selected(selection._replace(values=np.log(selection.values)))
        return LogNormalLikelihood(selection.values, additive)
