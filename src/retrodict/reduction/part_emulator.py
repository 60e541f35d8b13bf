"""An emulator of one black box among several models, in that black box's own parameters."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from retrodict.models.base import CompiledModel, Traceable
from retrodict.models.gaps import UNDEFINED_OUTPUT
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Array, Flags, Floats
from retrodict.numerics.backend import get_backend
from retrodict.numerics.kriging import Interpolant, InterpolantEvaluation, fit_interpolant
from retrodict.numerics.points import compute_distances

MAX_LOG_VALUE = 700.0
# The fit to the core runs alone is used if its score is below this fraction of that to all runs.
MAX_CORE_SCORE_RATIO = 0.5


class Scaling(NamedTuple):
    """The map from values to `weights` times the value, or times its logarithm in `log_mask`."""

    log_mask: Flags
    weights: Floats

    @classmethod
    def from_inputs(cls, x: Floats, log_mask: Flags) -> Self:
        """Return the scaling under which each column of `x`, (runs, dim), has unit variance."""
        sd = cls(log_mask, np.ones(x.shape[1])).encode_values(x).std(axis=0)
        return cls(log_mask, 1 / np.where(sd > 0, sd, 1))

    def encode_values(self, values: Array) -> Array:
        """Return the scaled `values`, shape (..., size). Traceable."""
        xp, mask = get_backend(values).xp, self.log_mask
        return self.weights * xp.where(mask, xp.log(xp.where(mask, values, 1)), values)

    def decode_values(self, scaled: Array) -> Array:
        """Return the inverse of `encode_values`. Traceable."""
        xp, values = get_backend(scaled).xp, scaled / self.weights
        return xp.where(self.log_mask, xp.exp(xp.minimum(values, MAX_LOG_VALUE)), values)


class PartEmulator(Traceable):
    """An interpolant of the outputs `y`, (runs, outputs), at distinct rows `x` in `layout`.

    It is tuned to the runs in `core_mask`, and interpolates in the scalings `inputs` and `outputs`.
    """

    def __init__(
        self,
        layout: Layout,
        x: Floats,
        y: Floats,
        core_mask: Flags,
        inputs: Scaling,
        outputs: Scaling,
    ) -> None:
        self._layout, self._inputs, self._outputs = layout, inputs, outputs
        self._undefined_mask = np.any(np.equal(y, UNDEFINED_OUTPUT), axis=0)
        self._sites = inputs.encode_values(x)
        self._interpolant = _fit_runs(self._sites, outputs.encode_values(y), core_mask)

    @property
    def argument_names(self) -> Collection[str]:
        return self._layout.argument_shapes

    def check_parameters(self, layout: Layout) -> None:
        self._layout.require_names(layout.shapes, "The prior")

    def __call__(self, /, **parameters: Any) -> Floats:
        return self.compute_outputs(self._layout.pack(parameters, "the call")[None])[0]

    def _decode_outputs(self, values: Array) -> Array:
        """Return the outputs for the interpolant's `values`, shape (..., outputs). Traceable."""
        outputs = self._outputs.decode_values(values)
        return get_backend(values).xp.where(self._undefined_mask, UNDEFINED_OUTPUT, outputs)

    def compute_outputs(self, x: Floats) -> Floats:
        """Return the flat outputs at each row of `x`, shape (count, outputs)."""
        return self._decode_outputs(self._interpolant(self._inputs.encode_values(x)))

    def compute_run_distances(self, x: Floats) -> Floats:
        """Return the scaled distance from each row of `x` to the nearest run, shape (count,)."""
        return compute_distances(self._inputs.encode_values(x), self._sites).min(axis=1)

    def compile_model(self, layout: Layout) -> CompiledModel:
        interpolant = self._interpolant

        def predict_outputs(_: Any, x: Array) -> Array:
            """Return the flat outputs at one traced `x`."""
            t = (self._inputs.encode_values(x) - interpolant.centre) @ interpolant.metric
            roots = (1 + ((t - interpolant.sites) ** 2).sum(axis=1)) ** 0.5
            return self._decode_outputs(InterpolantEvaluation(interpolant, t, roots).values)

        shape = self._undefined_mask.shape
        return CompiledModel(predict_outputs, None, shape, self.compute_outputs, None)


def _fit_runs(sites: Floats, values: Floats, core_mask: Flags) -> Interpolant:
    """Return the interpolant of all runs, unless those outside `core_mask` degrade it there."""
    fit = fit_interpolant(sites, values, core_mask)
    if core_mask.all() or core_mask.sum() < 2 * sites.shape[1] + 4:
        return fit.interpolant
    core_fit = fit_interpolant(sites[core_mask], values[core_mask], core_mask[core_mask])
    return (core_fit if core_fit.score < MAX_CORE_SCORE_RATIO * fit.score else fit).interpolant
