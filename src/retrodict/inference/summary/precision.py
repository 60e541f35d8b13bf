"""The standard deviations that the draws cannot estimate, because the tails are too heavy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from retrodict.inference.policy import Policy
from retrodict.models.layout import Layout
from retrodict.numerics.arrays import Floats
from retrodict.sampling.driver import Tails

MAX_LISTED_LABELS = 4


class SdReport(NamedTuple):
    """The revised estimates, and the scalars whose standard deviation is imprecise."""

    estimates: dict[str, Any]  # as `compute_estimates` returns them
    not_estimable: list[str]  # the scalars' labels


def review_sds(
    layout: Layout, estimates: dict[str, Any], max_sd_error: float, tails: Tails | None = None
) -> SdReport:
    """Return the scalars of `layout` whose sd has a relative error over `max_sd_error`.

    Their `sd` becomes that of the `tails`, if a second method has measured those, and their
    `mcse_sd` the error that the tails give the draws.
    """
    sd, error = (
        np.concatenate([estimates[name][key] for name in layout.shapes], axis=None)
        for key in ("sd", "mcse_sd")
    )
    if tails is not None:
        error = np.fmax(error, tails.draws_error * sd)
    is_imprecise = error > max_sd_error * sd
    if tails is not None:
        sd = np.where(is_imprecise & np.isfinite(tails.sd), tails.sd, sd)
    sds, errors = layout.unpack(sd), layout.unpack(error)
    revised = {
        name: estimates[name] | {"sd": sds[name], "mcse_sd": errors[name]} for name in layout.shapes
    }
    return SdReport(revised, [layout.labels[index] for index in np.flatnonzero(is_imprecise)])


def find_heavy_tailed_forecasts(
    forecasts: Mapping[str, Floats], ess: float, policy: Policy
) -> list[str]:
    """Return the names of the `forecasts` (chains, draws, ...) with tails too heavy for `ess`."""
    max_estimable_kurtosis = 1 + ess * (2 * policy.convergence.max_sd_error) ** 2
    max_kurtosis, names = max(max_estimable_kurtosis, policy.warnings.min_heavy_kurtosis), []
    for name, values in forecasts.items():
        rows = np.ma.masked_invalid(values.reshape(values.shape[0] * values.shape[1], -1))
        rows = rows - rows.mean(axis=0)
        squares = (rows / abs(rows).max(axis=0)) ** 2
        kurtosis = (squares**2).mean(axis=0) / squares.mean(axis=0) ** 2
        if np.ma.filled(kurtosis, 0).max(initial=0) > max_kurtosis:
            names.append(name)
    return names


def format_sd_warnings(labels: list[str], max_sd_error: float) -> list[str]:
    """Return the warning for the scalars `labels`, or no warning if there are none."""
    if not labels:
        return []
    listed, remainder = ", ".join(labels[:MAX_LISTED_LABELS]), len(labels) - MAX_LISTED_LABELS
    return [
        f"The standard deviation of {listed}{f' and {remainder:,} more' * (remainder > 0)} is not "
        f"estimable to {max_sd_error:.0%} from these draws, because rare extreme values (heavy "
        "tails) dominate it. Use the quantiles."
    ]
