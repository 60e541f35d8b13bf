"""The report and the notebook display: HTML that needs no network and runs no script."""

import base64
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
from matplotlib.figure import Figure

from retrodict.models.layout import MAX_SEPARATE_SCALARS
from retrodict.results import text
from retrodict.results.names import format_duration
from retrodict.results.plots.draws import Groups
from retrodict.results.plots.figures import render_png
from retrodict.results.plots.style import use_style
from retrodict.results.report_sections import Section, iter_sections

MAX_TABLE_ROWS = 1000


def _encode_png(figure: Figure) -> str:
    """Return `figure` as a base64-encoded PNG image."""
    return base64.b64encode(render_png(figure)).decode()


def _render_section(section: Section) -> tuple[str, str, str | None]:
    """Return the title, the caption and the encoded image of `section`.

    If the values cannot be drawn, the caption says why and the image is None, so that the other
    files of the result are still saved.
    """
    try:
        return section.title, section.caption, _encode_png(section.build_figure())
    except (ValueError, ArithmeticError) as error:
        return section.title, f"This figure could not be drawn: {error}", None


def _select_priors(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the priors as text by name. Of many, only those of arrays and of tabulated scalars."""
    fixed = {name: f"fixed at {v!s:.200}" for name, v in summary.get("fixed", {}).items()}
    priors, parameters = summary["priors"], summary["parameters"]
    priors = priors | {name: fixed[name] for name in fixed if name not in priors}
    if len(priors) <= MAX_SEPARATE_SCALARS:
        return dict(priors)
    array_names = [name for name in parameters if isinstance(parameters[name]["mean"], list)]
    names = dict.fromkeys([*array_names, *text.list_featured_names(summary)])
    selected = {name: priors[name] for name in [*names][:MAX_SEPARATE_SCALARS] if name in priors}
    return selected | {"…": f"{len(priors) - len(selected):,} more, in the summary"}


def _render_template(
    template_name: str, summary: Mapping[str, Any], sections: Iterable[Section], max_rows: int
) -> str:
    """Return the template `template_name`, filled with up to `max_rows` estimates."""
    with use_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table shows the name in full
        figures = list(map(_render_section, sections))
    total = sum(summary["timings"].values())
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("retrodict.results"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template_name).render(
        summary=summary,
        headline=text.format_headline(summary),
        evidence=text.describe_evidence(summary),
        headings=text.select_headings(summary),
        rows=text.format_parameter_rows(summary, max_rows),
        remainder=text.describe_omitted_rows(summary, max_rows)
        + text.describe_fixed(summary)
        + text.describe_uninformed(summary),
        forecast_headings=text.FORECAST_HEADINGS,
        forecasts=text.format_forecast_rows(summary, text.MAX_TABULATED_ENTRIES),
        long_forecasts=text.describe_long_forecasts(summary),
        fit_headings=text.FIT_HEADINGS,
        fit_rows=text.format_fit_rows(summary),
        figures=figures,
        priors=_select_priors(summary),
        timings=[
            (name, format_duration(s), 100 * s / total) for name, s in summary["timings"].items()
        ],
    )


def render_report(groups: Groups, summary: Mapping[str, Any]) -> str:
    """Return the HTML page for a result's `groups` and `summary`."""
    sections = iter_sections(groups, summary)
    return _render_template("report.html.j2", summary, sections, MAX_TABLE_ROWS)


def render_notebook_display(groups: Groups, summary: Mapping[str, Any]) -> str:
    """Return an HTML element with the verdict, the estimates and the primary figures."""
    sections = (section for section in iter_sections(groups, summary) if section.is_primary)
    return _render_template("result.html.j2", summary, sections, text.MAX_PRINTED_ROWS)
