"""The colours, fonts and labels that all figures share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.font_manager import fontManager

POSTERIOR_COLOUR, INNER_BAND_COLOUR, OUTER_BAND_COLOUR = "#1f5a9e", "#86aede", "#c6daf2"
PRIOR_COLOUR, PRIOR_EDGE_COLOUR = "#e4e4e4", "#8c8c8c"
DATA_COLOUR, CENSORED_COLOUR, REFERENCE_COLOUR = "#1c2430", "#d55e00", "#9a9a9a"
LINE_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]  # of Okabe and Ito's palette
MEAN_COLOURMAP, SD_COLOURMAP, SIGNED_COLOURMAP = "viridis", "magma", "RdBu_r"
MAX_LABEL_LENGTH = 32
MIN_RASTERISED_POINTS = 2000  # in PDF and SVG, larger sets of markers become an image
FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("Microsoft YaHei", "Malgun Gothic", "Nirmala UI", "PingFang SC", "Arial Unicode MS"),
)
RC_PARAMETERS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.labelsize": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 8,
    "axes.linewidth": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.use_mathtext": False,
    "text.parse_math": False,  # a name with a dollar sign stays text
    "text.usetex": False,
}


@cache
def _list_installed_fallback_fonts() -> tuple[str, ...]:
    """Return the entries of `FALLBACK_FONTS` that are installed."""
    installed_names = {font.name for font in fontManager.ttflist}
    return tuple(name for name in FALLBACK_FONTS if name in installed_names)


@contextmanager
def use_style() -> Iterator[None]:
    """Apply `RC_PARAMETERS`, and restore Matplotlib's parameters on exit. Also a decorator."""
    families = [*mpl.rcParams["font.family"], "DejaVu Sans", *_list_installed_fallback_fonts()]
    parameters = RC_PARAMETERS.copy()
    parameters["font.family"] = list(dict.fromkeys(families))
    with mpl.rc_context(parameters), np.errstate(all="ignore"):
        yield


def truncate_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `label`, with an ellipsis for its middle if it exceeds `max_length` characters."""
    if len(label) <= max_length:
        return label
    tail_length = max_length // 3
    return f"{label[: max_length - tail_length - 1]}…{label[-tail_length:]}"


def format_label(name: str, attributes: dict[Any, Any]) -> str:
    """Return an axis label from the `long_name` and `units` in `attributes`, or from `name`."""
    label, units = truncate_label(str(attributes.get("long_name", name))), attributes.get("units")
    return f"{label} ({units})" if units and f"({units})" not in label else label
