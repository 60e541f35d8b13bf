"""The result's file names, and the formatting of numbers for display."""

import math

POSTERIOR_FILE, SUMMARY_FILE, REPORT_FILE = "posterior.nc", "summary.json", "report.html"
ESTIMATES_FILE, FORECASTS_FILE = "estimates.csv", "forecasts.csv"
RESULT_FILES = (POSTERIOR_FILE, SUMMARY_FILE, REPORT_FILE, ESTIMATES_FILE, FORECASTS_FILE)
PRIOR_FILE, PRIOR_FIGURE_FILE = "prior.nc", "prior.png"
FORMAT_VERSION = 1
PACKED_FORMAT_VERSION = 2  # of a netCDF file in which many named scalars are one variable


def format_duration(seconds: float) -> str:
    """Return `seconds` as text, with two significant digits in a suitable unit."""
    for unit, size in [("days", 86400), ("hours", 3600), ("minutes", 60), ("s", 1), ("ms", 1e-3)]:
        if seconds >= (2 * size if size > 1 else size):
            return f"{float(f'{seconds / size:.2g}'):g} {unit}"
    return f"{float(f'{seconds * 1e6:.2g}'):g} µs"


def format_estimate(value: float | None, spread: float | None) -> str:
    """Return `value` as text, to the decimal place of the third significant digit of `spread`."""
    if value is None:
        return "–"
    if not value or not spread:
        return f"{value:.3g}"
    digits = 3 + math.floor(math.log10(abs(value))) - math.floor(math.log10(spread))
    return f"{value:#.{min(max(digits, 2), 16)}g}".rstrip(".")
