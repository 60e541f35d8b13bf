"""`rd.Likelihood`, the noise model of a user's log-density."""

from collections.abc import Callable, Collection
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.models.base import Signature
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats
from retrodict.numerics.central_differences import TypicalRange
from retrodict.probability.fields import Field
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.likelihood import NoiseModel
from retrodict.probability.user.density import SUBJECT, UserDensity
from retrodict.probability.user.likelihood import UserLikelihood

MAX_LIKELIHOOD_PARAMETERS = 1000  # scalars, each of which is differenced on its own


class Likelihood(NoiseModel):
    """A noise model from `fn(predicted, data, **parameters)`: the log-density of each datum.

    `fn` may use `jax.numpy`, or NumPy and `scipy.stats`. It receives the parameters of the prior
    that its signature names, which the model need not take; with `**parameters`, all but the
    fields. Where it is NaN or −∞, the posterior density is zero. Its value for a missing datum is
    ignored. The result has no replicated data, since `fn` cannot simulate any.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise InputError(f"{SUBJECT} must be a function, not {fn!r:.80}.")
        self.fn = fn
        self._signature = Signature.from_function(partial(fn, None, None), SUBJECT)
        self._layout, self._ranges = Layout(()), TypicalRange(*np.empty((3, 0)))

    def __repr__(self) -> str:
        return f"Likelihood({getattr(self.fn, '__name__', self.fn)!s})"

    @property
    def argument_names(self) -> Collection[str]:
        return self._signature.names

    @property
    def parameter_names(self) -> Collection[str]:
        return self._layout.argument_shapes

    def bind_prior(self, prior: JointPrior) -> Self:
        available = prior.layout.argument_shapes
        for name in [name for name in self._signature.required if name not in available][:1]:
            raise InputError(
                f"{SUBJECT} needs {name!r}, but the prior has only {format_names(available)}."
                + format_suggestion(name, available)
            )
        names = set(self._signature.names)
        if self._signature.has_var_keyword:
            names.update(k for k in available if not isinstance(prior.priors.get(k), Field))
        bound = copy(self)
        bound._layout = layout = prior.layout.select_parameters(names).with_maps(prior.maps)
        if layout.size > MAX_LIKELIHOOD_PARAMETERS:
            raise InputError(
                f"{SUBJECT} takes {layout.size:,} unknowns, and the limit is "
                f"{MAX_LIKELIHOOD_PARAMETERS:,}. Name only those that it needs, and use the others "
                "in the model."
            )
        if layout.size:
            indices = prior.layout.get_entries(layout.shapes)
            bound._ranges = estimate_ranges(prior).select_entries(indices)
        return bound

    def build_likelihood(self, data: Floats) -> UserLikelihood:
        density = UserDensity(self.fn, data, self._layout, self._ranges.centre)
        return UserLikelihood(density, self._ranges)


def estimate_ranges(prior: JointPrior) -> TypicalRange:
    """Return the centre of `prior`, and its extremes over a few points with each z at ±1."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, prior.dim))
    centre, *points = prior.transform_latent(np.vstack([0 * signs[0], signs, -signs]))
    return TypicalRange(centre, np.min(points, axis=0), np.max(points, axis=0))
