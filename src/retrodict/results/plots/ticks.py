"""The scales, ticks and tick labels of numeric axes, without mathematical markup."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator, NullLocator, ScalarFormatter

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
MIN_PLAIN_NUMBER, MAX_PLAIN_NUMBER = 1e-3, 1e5
CHARACTER_WIDTH_INCHES = 0.07
STEPS = [1, 2, 5, 10]


def _is_plain(value: float) -> bool:
    """Return whether `value` is short enough without a power of ten."""
    return value == 0 or MIN_PLAIN_NUMBER <= abs(value) < MAX_PLAIN_NUMBER


def _replace_exponent(text: str) -> str:
    """Return a number such as "2e-05" as "2×10⁻⁵", and any other `text` unchanged."""
    if not (match := re.fullmatch(r"(.+)e([+−-]?\d+)", text)):
        return text
    mantissa = "" if match[1] == "1" else f"{match[1]}×"
    return f"{mantissa}10{str(int(match[2].replace('−', '-'))).translate(SUPERSCRIPTS)}"


def format_number(value: float, uses_power: bool = False) -> str:
    """Return `value` as text, with a power of ten if `uses_power` or if it is not plain."""
    if value == 0 or (_is_plain(value) and not uses_power):
        return f"{value:.10g}".replace("-", "−")
    text = re.sub(r"\.?0*e", "e", f"{value:.9e}")
    return _replace_exponent(text).replace("-", "−")


def _select_visible(axis: Any, ticks: Any) -> Any:
    """Return the `ticks` that lie within the view of `axis`."""
    low, high = sorted(axis.get_view_interval())
    return np.array([tick for tick in ticks if low <= tick <= high])


class PowerFormatter(Formatter):
    """Labels all ticks as plain numbers, or all with a power of ten."""

    uses_power = False

    def set_locs(self, locs: Any) -> None:
        self.uses_power = not all(map(_is_plain, _select_visible(self.axis, locs)))

    def __call__(self, x: float, pos: int | None = None) -> str:
        return format_number(x, self.uses_power)


class _FactorFormatter(ScalarFormatter):
    """Writes the common factor of an axis as ×10⁻⁵ instead of 1e-5."""

    def get_offset(self) -> str:
        factor = _replace_exponent(super().get_offset())
        return factor and f"×{factor}"


class _SpacedLocator(MaxNLocator):
    """Omits every other tick of a horizontal axis while the labels would overlap."""

    def __call__(self) -> Any:
        axis: Any = self.axis
        ticks = np.asarray(super().__call__())
        if axis.axis_name != "x" or len(visible := _select_visible(axis, ticks)) < 3:
            return ticks
        label_length = max(map(len, axis.get_major_formatter().format_ticks(visible)))
        axis_inches = axis.axes.bbox.width / axis.figure.dpi
        step = ticks[1] - ticks[0]
        step_inches = axis_inches * step / abs(np.ptp(axis.get_view_interval()))
        stride = int(np.ceil((label_length + 1.5) * CHARACTER_WIDTH_INCHES / step_inches))
        multiples = visible[np.round(visible / step) % stride == 0]
        return multiples if len(multiples) > 1 else visible[:: min(stride, len(visible) - 1)]


def set_linear_ticks(axis: Axis, interval_count: int = 5, is_integer: bool = False) -> None:
    """Give the linear `axis` about `interval_count` intervals between ticks."""
    min_count = 1 if is_integer else min(3, interval_count)
    axis.set_major_locator(
        _SpacedLocator(interval_count, steps=STEPS, integer=is_integer, min_n_ticks=min_count)
    )
    axis.set_major_formatter(_FactorFormatter(useOffset=False))


def set_log_ticks(axis: Axis, interval_count: int = 5) -> None:
    """Give the logarithmic `axis` readable ticks, however small its range."""
    decades = np.ptp(np.log10(axis.get_view_interval()))
    if decades < 0.9:
        axis.set_major_locator(_SpacedLocator(min(interval_count, 4), steps=STEPS, min_n_ticks=3))
    else:
        per_decade = interval_count / decades
        subdivisions = (1, 2, 5) if per_decade > 3 else (1, 3) if per_decade > 2 else (1,)
        axis.set_major_locator(LogLocator(subs=subdivisions, numticks=interval_count + 1))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(PowerFormatter())


def set_scale(axes: Axes, axis_name: str, is_log: bool, interval_count: int = 5) -> None:
    """Set the scale and the ticks of the axis `axis_name`, "x" or "y", after its data are drawn."""
    if is_log:
        axes.set(**{f"{axis_name}scale": "log"})
    set_ticks = set_log_ticks if is_log else set_linear_ticks
    set_ticks(getattr(axes, f"{axis_name}axis"), interval_count)
