"""A continuous `scipy.stats` distribution as a prior, which then needs none of SciPy's code."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, Floats, validate_finite
from retrodict.numerics.backend import get_backend
from retrodict.numerics.quantile_table import DistributionFunctions, QuantileTable
from retrodict.probability.distributions import LogNormal, LogUniform, Normal, Uniform
from retrodict.probability.elementwise import ElementwisePrior
from retrodict.probability.priors import Prior, format_argument

MAX_DISTINCT_SHAPES = 5000  # sets of shape parameters in one prior, each of which needs a table
MAX_CACHED_TABLES = 64
FINGERPRINT_Z = np.linspace(-4, 4, 65)


@dataclass(frozen=True, eq=False, repr=False)
class ScipyPrior(ElementwisePrior):
    """x = loc + scale · q(z), where `table` holds the quantiles q of the family `name`."""

    name: str
    shape_arguments: Mapping[str, Floats]
    table: QuantileTable
    table_shape: tuple[int, ...]  # over which the entries of `table` run
    loc: Any
    scale: Any
    size: Any = None

    ARGUMENT_NAMES = ("loc", "scale")
    POSITIVE_NAMES = ("scale",)
    is_affine = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.table.columns) > 1 and self.table_shape != self.shape:
            entries = np.arange(len(self.table.columns)).reshape(self.table_shape)
            table = self.table.select_entries(np.broadcast_to(entries, self.shape).ravel())
            vars(self).update(table=table, table_shape=self.shape)

    @property
    def _title(self) -> str:
        return self.name

    @property
    def stack_key(self) -> Hashable | None:
        key = super().stack_key
        return None if key is None or self.table_shape else (key, id(self.table))

    def _is_valid_scalar(self, numbers: Mapping[str, Any]) -> bool:
        return not self.table_shape and super()._is_valid_scalar(numbers)

    def _broadcast_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
        table_shapes = {"its shape parameter": self.table_shape} if self.table_shape else {}
        return super()._broadcast_shapes({**table_shapes, **shapes})

    @property
    def arguments(self) -> dict[str, Floats]:
        """The numeric arguments; and rounded quantiles, which identify a user's own family."""
        quantiles = self.table.transform_latent(FINGERPRINT_Z[:, None])
        # The offset keeps the round-off in a median of zero from becoming a mantissa.
        mantissas, exponents = np.frexp(quantiles + np.pi * self.table.link.scale)
        return super().arguments | {"quantiles": np.ldexp(np.round(mantissas, 6), exponents)}

    @property
    def support(self) -> tuple[Floats, Floats]:
        locs, scales = self._get_range("loc", 0), self._get_range("scale", 1)
        low, high = (
            [end * np.where(np.isfinite(end) & (end != 0), scale, 1) for scale in scales]
            for end in (self.table.link.low, self.table.link.high)
        )
        return locs[0] + np.minimum(*low), locs[1] + np.maximum(*high)

    def transform_latent(self, z: Array) -> Array:
        return self._values["loc"] + self._values["scale"] * self.table.transform_latent(z)

    def invert_transform(self, x: Array) -> Array:
        return self.table.invert_transform((x - self._values["loc"]) / self._values["scale"])

    def compute_log_derivative(self, z: Array) -> Array:
        return get_backend(z).xp.log(self._values["scale"]) + self.table.compute_log_derivative(z)

    def _compute_argument_derivatives(self, z: Array, x: Array) -> dict[str, Array]:
        return {"loc": 1 + 0 * z, "scale": self.table.transform_latent(z)}

    def __repr__(self) -> str:
        arguments = {**self.shape_arguments, **self._given_arguments}
        defaults = {"loc": 0, "scale": 1}
        descriptions = [
            f"{name}={format_argument(value)}"
            for name, value in arguments.items()
            if isinstance(value, str) or np.any(value != defaults.get(name))
        ]
        if self.name.isidentifier() or descriptions:
            return f"{self.name}({', '.join(descriptions)})"
        return self.name


@contextmanager
def _explain_failure(name: str) -> Iterator[None]:
    """Suppress SciPy's warnings about far tails, and name the distribution in any error."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    except (ArithmeticError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be used: {str(error).rstrip('.')}.") from None


def _build_table(
    functions: list[Callable[..., Floats]], support: Any, columns: Any
) -> QuantileTable:
    """Return the table of `functions`, in the order of `DistributionFunctions`."""
    low, high = (np.ravel(end).astype(float) for end in np.broadcast_arrays(*support))
    if np.isnan([low, high]).any():
        raise InputError("its parameters are outside their domain")
    if len(low) > MAX_DISTINCT_SHAPES:
        raise InputError(
            f"it has {len(low):,} different shapes, and the limit is {MAX_DISTINCT_SHAPES:,}"
        )
    return QuantileTable.from_functions(DistributionFunctions(*functions, low, high), columns)  # type: ignore[call-arg, arg-type]


def convert_frozen(distribution: Any) -> Prior:
    """Return the prior for a frozen `rv_continuous`, in closed form if there is one."""
    import scipy.stats

    family = distribution.dist
    is_built_in = type(family) is type(getattr(scipy.stats, family.name, None))
    name = family.name if is_built_in else type(family).__name__
    shape_names = (family.shapes or "").replace(",", " ").split()
    arguments = dict(zip([*shape_names, "loc", "scale"], distribution.args, strict=False))
    arguments = {"loc": 0.0, "scale": 1.0} | arguments | distribution.kwds
    loc, scale = arguments["loc"], arguments["scale"]
    with _explain_failure(name):
        for key in [key for key in shape_names if isinstance(arguments[key], str)]:
            raise InputError(f"only its loc and scale can name a parameter, and not {key}")
        shapes = {key: np.asarray(arguments[key], float) for key in shape_names}
        if is_built_in and (prior := _find_closed_form(name, shapes, loc, scale)):
            return prior
        arrays = np.broadcast_arrays(*shapes.values(), 0.0)
        if is_built_in and not arrays[0].ndim:
            table = _tabulate_scalar(name, tuple(map(float, shapes.values())))
            return ScipyPrior(name, shapes, table, (), loc, scale)
        rows, columns = np.unique(
            np.reshape(arrays, (len(arrays), -1)), axis=1, return_inverse=True
        )
        table = _tabulate_family(family, rows[:-1], columns.ravel())
    return ScipyPrior(name, shapes, table, arrays[0].shape, loc, scale)


def _tabulate_family(family: Any, shape_rows: Floats, columns: Any) -> QuantileTable:
    """Return the table of `family`, with a row of `shape_rows` for each of its shape parameters."""
    standard = family(*shape_rows)
    functions = [standard.ppf, standard.isf, standard.cdf, standard.sf, standard.logpdf]
    return _build_table(functions, standard.support(), columns)


@lru_cache(MAX_CACHED_TABLES)
def _tabulate_scalar(name: str, shape_values: tuple[float, ...]) -> QuantileTable:
    """Return the table of SciPy's family `name`, which scalars of equal shape parameters share."""
    import scipy.stats

    shape_rows = np.reshape(shape_values, (-1, 1))
    return _tabulate_family(getattr(scipy.stats, name), shape_rows, np.zeros(1, np.intp))


def _find_closed_form(name: str, shapes: dict[str, Floats], loc: Any, scale: Any) -> Prior | None:
    """Return the library's own prior that equals SciPy's family `name`, if there is one."""
    if name == "norm":
        return Normal(loc, scale)
    if isinstance(loc, str) or isinstance(scale, str):
        return None
    loc, scale = validate_finite(loc, "loc"), validate_finite(scale, "scale")
    if name == "uniform":
        return Uniform(loc, loc + scale)
    if name == "truncnorm":
        return Normal(loc, scale, low=loc + scale * shapes["a"], high=loc + scale * shapes["b"])
    if name == "lognorm" and not loc.any():
        return LogNormal(scale + loc, shapes["s"])
    if name in ("loguniform", "reciprocal") and not loc.any():
        return LogUniform(loc + scale * shapes["a"], scale * shapes["b"])
    return None


def convert_random_variable(variable: Any) -> Prior:
    """Return the prior for one of SciPy's newer continuous distributions, or a mixture of them."""
    import scipy.stats

    name = " ".join(str(variable).split())[:80]
    with _explain_failure(name):
        if isinstance(variable, scipy.stats.Normal):
            return Normal(variable.mean(), variable.standard_deviation())
        if isinstance(variable, scipy.stats.Uniform):
            return Uniform(*variable.support())
        shape = np.shape(median := variable.median())

        def flatten_function(function: Callable[[Floats], Floats]) -> Callable[[Floats], Floats]:
            """Return `function` for arrays that have one column for each entry."""

            def evaluate_rows(rows: Floats) -> Floats:
                """Return `function` of `rows`, shape (rows, entries)."""
                shaped = np.broadcast_to(rows, (len(rows), np.size(median))).reshape(-1, *shape)
                return np.reshape(function(shaped), (len(rows), -1))

            return evaluate_rows

        functions = [variable.icdf, variable.iccdf, variable.cdf, variable.ccdf, variable.logpdf]
        support = [np.broadcast_to(end, shape) for end in variable.support()]
        columns = np.arange(np.size(median))
        table = _build_table(list(map(flatten_function, functions)), support, columns)
    return ScipyPrior(name, {}, table, shape, 0.0, 1.0)
