"""What a user may give as a prior, converted to a `Prior`."""

import sys
from collections.abc import Mapping
from math import isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.layout import validate_names
from retrodict.numerics.arrays import validate_finite
from retrodict.probability.distributions import MultivariateNormal
from retrodict.probability.priors import Fixed, Prior

ADVICE = (
    "Use rd.Normal, rd.LogNormal, rd.Uniform, rd.LogUniform, rd.MultivariateNormal, a field such "
    "as rd.Matern, a continuous scipy.stats distribution, or a number to fix the parameter."
)


def _list_scipy_classes(value: Any) -> list[str]:
    """Return the names of the classes from `scipy.stats` that `value` is, or is an instance of."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    return [cls.__name__ for cls in classes if cls.__module__.startswith("scipy.stats")]


def is_distribution(value: Any) -> bool:
    """Return whether `value` is a `Prior` or comes from `scipy.stats`, which is not imported."""
    return isinstance(value, Prior) or bool(_list_scipy_classes(value))


def convert_prior(value: Any, description: str) -> Prior:
    """Return `value` as a prior: `Fixed` for numbers. `description` begins any `InputError`."""
    if isinstance(value, Prior):
        return value
    if isinstance(value, float) and isfinite(value):  # a problem may fix thousands of numbers
        return Fixed(np.float64(value))
    if class_names := _list_scipy_classes(value):
        try:
            prior = _convert_scipy(value, class_names)
        except InputError as error:
            raise InputError(f"{description} is invalid: {error}") from None
        arguments = *getattr(value, "args", ()), *getattr(value, "kwds", {}).values()
        prior.record_axes(prior.shape, *arguments)
        return prior
    if isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) < 2**53:
        return Fixed(int(value))
    is_array = isinstance(value, list) or hasattr(value, "__array__")
    if isinstance(value, bool | np.bool_ | tuple) or not (is_array or isinstance(value, Real)):
        hint = "For a range, use rd.Uniform(low, high). " * isinstance(value, tuple)
        raise InputError(f"{description} is {value!r:.80}. {hint}{ADVICE}")
    array = validate_finite(value, f"{description}, a fixed value,")
    if not isinstance(value, list) and np.asarray(value).dtype.kind in "iu":
        array = np.array(value)  # it may be used as an index
    fixed = Fixed(array[()])
    fixed.record_axes(array.shape, value)
    return fixed


def _convert_scipy(value: Any, class_names: list[str]) -> Prior:
    """Return the prior for an object of `scipy.stats`, whose classes have `class_names`."""
    from retrodict.probability.scipy_prior import convert_frozen, convert_random_variable

    stats, family = sys.modules["scipy.stats"], getattr(value, "dist", value)
    name = getattr(family, "name", None) or class_names[0].removesuffix("_frozen")
    if isinstance(family, stats.rv_discrete) or "DiscreteDistribution" in class_names:
        raise InputError(f"{name} is discrete, and only continuous parameters can be sampled.")
    if isinstance(value, stats.rv_histogram) or (
        isinstance(value, stats.rv_continuous)
        and not value.numargs
        and not hasattr(stats, value.name)
    ):
        return convert_frozen(value())  # the user's own distribution, which has no parameters
    if isinstance(value, type | stats.rv_continuous) or "multi_rv_generic" in class_names:
        name = name.removesuffix("_gen")
        raise InputError(f"{name} is not frozen. Call it with its parameters, as in {name}(...).")
    if isinstance(family, stats.rv_continuous):
        return convert_frozen(value)
    if "multivariate_normal_frozen" in class_names:
        return MultivariateNormal(value.mean, value.cov)
    if hasattr(value, "iccdf"):
        return convert_random_variable(value)
    raise InputError(
        f"{name} is not supported. Of SciPy's multivariate distributions, only the normal is."
    )


def convert_priors(priors: Any) -> dict[str, Prior]:
    """Return the validated argument `prior` of a problem, with a `Prior` for each name."""
    if not isinstance(priors, Mapping) or not priors:
        raise InputError("prior must be a dictionary from each parameter's name to its prior.")
    converted = {name: convert_prior(p, f"The prior of {name!r}") for name, p in priors.items()}
    validate_names(priors, "parameter")
    if all(isinstance(prior, Fixed) for prior in converted.values()):
        raise InputError(
            "Every parameter is fixed, so there is nothing to infer. Give one a prior."
        )
    return converted
