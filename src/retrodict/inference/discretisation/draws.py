"""The posterior draws at which a discretisation is tested, and the spreads that scale its error."""

import numpy as np

from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.values import ForecastDraws
from retrodict.inference.outcomes import Draws
from retrodict.numerics.arrays import Floats

MAX_DRAWS, MAX_DRAW_ELEMENTS = 2000, 2**23
MIN_RELATIVE_SD = 1e-3  # of a forecast's entry, against its largest sd
ROUND_OFF = 1e-7


def thin_draws(context: InversionContext, draws: Draws) -> Floats:
    """Return at most `MAX_DRAWS` rows of z, and fewer if there are many unknowns."""
    return draws.trace.select_draws(max(min(MAX_DRAWS, MAX_DRAW_ELEMENTS // context.prior.dim), 8))


def select_central_draw(z: Floats) -> Floats:
    """Return the row of `z` nearest to the mean, which may lie between modes or off a ridge."""
    offsets = (z - z.mean(axis=0)) / np.maximum(z.std(axis=0), 1e-300)
    return z[np.einsum("ij,ij->i", offsets, offsets).argmin()]


def select_stratified_draws(z: Floats, count: int) -> Floats:
    """Return `count` rows of `z`, at evenly spaced quantiles of the best informed coordinate."""
    order = np.argsort(z[:, z.std(axis=0).argmin()])
    return z[order[((np.arange(count) + 0.5) * len(z) / count).astype(int)]]


def compute_forecast_sd(forecast: ForecastDraws) -> Floats:
    """Return the posterior sd of each entry, with a floor for those that hardly vary."""
    values = np.ma.masked_invalid(np.concatenate(forecast.values))
    sd, magnitude = np.ma.filled(values.std(axis=0), 0), np.ma.filled(abs(values).max(), 0)
    return np.maximum(sd, max(MIN_RELATIVE_SD * sd.max(), ROUND_OFF * magnitude, 1e-300))
