"""A control file of version 1 or 2 to its tables and options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from retrodict.errors import InputError
from retrodict.models.external.pest.case import FilePair
from retrodict.project.pest.lines import (
    CaseDirectory,
    Line,
    parse_count,
    read_text_lines,
    select_lines,
)
from retrodict.project.pest.options import Option, Options, parse_options
from retrodict.project.pest.records import Records, TableFormat, read_external_table

_FILE_FORMAT = TableFormat(("pest_file", "model_file"), ("pest_file", "model_file"), {})
TABLE_FORMATS = {
    "parameter data": TableFormat(
        (
            *("parnme", "partrans", "parchglim", "parval1", "parlbnd", "parubnd"),
            *("pargp", "scale", "offset", "dercom"),
        ),
        ("parnme", "partrans", "parval1", "parlbnd", "parubnd"),
        {
            "name": "parnme",
            "transform": "partrans",
            "value": "parval1",
            "lower_bound": "parlbnd",
            "upper_bound": "parubnd",
            "group": "pargp",
            "change_limit": "parchglim",
        },
        ("partied", "standard_deviation", "mean", "cycle"),
    ),
    "observation groups": TableFormat(("obgnme", "covfle"), ("obgnme",), {"name": "obgnme"}),
    "observation data": TableFormat(
        ("obsnme", "obsval", "weight", "obgnme"),
        ("obsnme", "obsval", "weight", "obgnme"),
        {"name": "obsnme", "value": "obsval", "group": "obgnme"},
        ("standard_deviation", "less_than", "greater_than", "drop_violations", "cycle"),
    ),
    "prior information": TableFormat(
        ("pilbl", "equation", "weight", "obgnme"),
        ("pilbl", "equation", "weight", "obgnme"),
        {"name": "pilbl", "group": "obgnme"},
        ("standard_deviation",),
    ),
    "model input": _FILE_FORMAT,
    "model output": _FILE_FORMAT,
}
USED_SECTIONS = (
    *TABLE_FORMATS,
    *(f"{name} external" for name in TABLE_FORMATS),
    *("control data", "control data keyword", "model command line", "model input/output"),
)
IGNORED_SECTIONS = (
    *("parameter groups", "parameter groups external", "singular value decomposition", "lsqr"),
    *("automatic user intervention", "sensitivity reuse", "derivatives command line"),
    *("regularisation", "regularization", "predictive analysis", "pareto", "svd assist"),
)
SUPPORTED_MODES = ("estimation", "regularisation", "regularization")
MIN_PARAMETER_WORDS = 9  # DERCOM is optional
SOLVER_LINES_NAME = "the solver's variables in * control data"


@dataclass(frozen=True)
class ControlFile:
    """The content of the control file `name` in `directory`.

    `parameters` has a column `partied`. `has_point` is DPOINT. `notes` report what is ignored.
    """

    name: str
    directory: CaseDirectory
    options: Options
    parameters: Records
    observation_groups: Records
    observations: Records
    equations: Records
    commands: list[str]
    templates: list[FilePair]
    instructions: list[FilePair]
    has_point: bool
    notes: list[str]


class _Section(NamedTuple):
    """A section's `header` line, and its other `lines`."""

    header: Line
    lines: list[Line]


class _ControlData(NamedTuple):
    """What `* control data` gives: PESTMODE, DPOINT, and counts with their lines by name."""

    options: Sequence[Option] = ()
    has_point: bool = True
    counts: Mapping[str, tuple[int, Line]] = {}


def read_control_file(path: Path) -> ControlFile:
    """Return the content of the control file `path`, and of its external sections."""
    name, directory = path.name, CaseDirectory(path.absolute().parent)
    sections, option_lines = _split_sections(
        select_lines(read_text_lines(path, str(path)), name), name
    )
    directory.used_paths.append(path.absolute())
    data = _ControlData()
    if "control data" in sections:
        data = _parse_control_data(sections["control data"])
    options = Options([*data.options, *(o for line in option_lines for o in parse_options(line))])
    _validate_mode(options, sections)
    inline = {key: section.lines for key, section in sections.items()}
    inline |= _split_model_files(sections.get("model input/output"), data)
    tables = {key: _read_table(key, inline, directory) for key in TABLE_FORMATS}
    commands = [line.text for line in inline.get("model command line", [])]
    for key, table in [*tables.items(), ("model command line", commands)]:
        if not table and key not in ("observation groups", "prior information"):
            raise InputError(f"{name} has no section '* {key}', or that section is empty.")
    notes = _check_counts(data, tables)
    if commands[1:] and (tables["parameter data"].parse_numbers("dercom", 1) > 1).any():
        commands = commands[:1]
        notes.append("Only the first model command runs: DERCOM assigns the others to derivatives.")
    notes += _list_ignored(options, sections, tables)
    return ControlFile(
        name,
        directory,
        options,
        tables["parameter data"],
        tables["observation groups"],
        tables["observation data"],
        tables["prior information"],
        commands,
        _list_file_pairs(tables["model input"]),
        _list_file_pairs(tables["model output"]),
        data.has_point,
        notes,
    )


def _split_sections(lines: Sequence[Line], name: str) -> tuple[dict[str, _Section], list[Line]]:
    """Return the sections by lower-case name, and the lines that have options."""
    if not lines:
        raise InputError(f"{name} is empty.")
    if lines[0].text.lower().split()[0] != "pcf":
        raise lines[0].build_error(f"a control file begins with 'pcf', not {lines[0].text!r:.80}.")
    sections, option_lines, current = dict[str, _Section](), list[Line](), None
    for line in lines[1:]:
        if line.text.startswith("++"):
            option_lines.append(line)
        elif line.text.startswith("*"):
            key = _parse_section_name(line)
            if key in sections:
                raise line.build_error(
                    f"the section '* {key}' already begins on line {sections[key].header.number}."
                )
            sections[key] = _Section(line, [])
            current = option_lines if key == "control data keyword" else sections[key].lines
        elif current is None:
            raise line.build_error(f"expected '* control data', not {line.text!r:.80}.")
        else:
            current.append(line)
    return sections, option_lines


def _parse_section_name(line: Line) -> str:
    """Return the name on a header `line`. Raises `InputError` for a misspelt used section."""
    name = " ".join(line.strip_comment().lower().strip("*").split())[:80]
    name = re.sub(r"input ?/? ?output", "input/output", name)
    if name not in USED_SECTIONS + IGNORED_SECTIONS:
        for match in get_close_matches(name, USED_SECTIONS + IGNORED_SECTIONS, 1, 0.7):
            raise line.build_error(f"unknown section '* {name}'. Did you mean '* {match}'?")
    return name


def _parse_control_data(section: _Section) -> _ControlData:
    """Return the variables on the first three lines of `* control data`."""
    if len(section.lines) < 3:
        raise section.header.build_error(
            f"the section has {len(section.lines)} lines, but needs at least those of PESTMODE, "
            "NPAR and NTPLFLE."
        )
    mode_line, size_line, file_line = section.lines[:3]
    if len(mode_words := mode_line.split_words()) < 2:
        raise mode_line.build_error(f"expected RSTFLE and PESTMODE, not {mode_line.text!r:.80}.")
    counts = {}
    for line, names in [
        (size_line, ("NPAR", "NOBS", "NPARGP", "NPRIOR")),
        (file_line, ("NTPLFLE", "NINSFLE")),
    ]:
        for name, word in zip(names, [*line.split_words(), *[""] * len(names)], strict=False):
            if (count := parse_count(word.rstrip(","))) is None:
                raise line.build_error(f"{name} must be a whole number, not {word!r:.80}.")
            counts[name] = count, line
    words = [word.lower() for word in file_line.split_words()]
    if any(word.startswith("obsreref") for word in words):
        raise file_line.build_error(
            "OBSREREF is not supported: it runs other commands for derivatives. Remove it."
        )
    mode = Option("pestmode", mode_words[1], mode_line)
    return _ControlData([mode], "nopoint" not in words, counts)


def _validate_mode(options: Options, sections: Mapping[str, _Section]) -> None:
    """Raise `InputError` unless the control file describes an estimation of its own parameters."""
    mode = options.get_option("pestmode")
    if mode and mode.value.lower() not in SUPPORTED_MODES:
        raise mode.line.build_error(
            f"PESTMODE {mode.value!r:.80} is not supported. Use estimation or regularisation."
        )
    if (section := sections.get("svd assist")) and section.lines:
        raise section.header.build_error(
            "'* svd assist' is not supported: its parameters are super parameters, which only PEST "
            f"converts. Use the base control file, {section.lines[0].text:.200}."
        )


def _split_model_files(section: _Section | None, data: _ControlData) -> dict[str, list[Line]]:
    """Return the lines of `* model input/output` as those of the two separate sections."""
    if section is None:
        return {}
    if "NTPLFLE" in data.counts:
        count = data.counts["NTPLFLE"][0]
    else:
        count = sum(line.split_words()[0].lower().endswith(".tpl") for line in section.lines)
    inputs, outputs = section.lines[:count], section.lines[count:]
    return {"model input": inputs} | ({"model output": outputs} if outputs else {})


def _read_table(key: str, inline: Mapping[str, list[Line]], directory: CaseDirectory) -> Records:
    """Return the rows of the section `key`, followed by those of its external files."""
    table_format, lines = TABLE_FORMATS[key], inline.get(key, [])
    parsers = {"parameter data": _parse_parameters, "prior information": _parse_equations}
    table = parsers.get(key, Records.from_lines)(lines, table_format)
    external_tables = [
        read_external_table(line, directory, table_format)
        for line in inline.get(f"{key} external", [])
    ]
    return Records.from_tables([table, *external_tables]) if external_tables else table


def _parse_parameters(lines: Sequence[Line], table_format: TableFormat) -> Records:
    """Return the parameters on `lines`, with the parents that the lines of two words give."""
    rows, row_lines, tie_lines = [], [], []
    for line in lines:
        words = line.split_words()
        if len(words) == 2:
            tie_lines.append(line)
        elif len(words) >= MIN_PARAMETER_WORDS and "=" not in words:
            rows.append(words)
            row_lines.append(line)
        else:
            raise line.build_error(
                f"expected {' '.join(table_format.columns[:MIN_PARAMETER_WORDS]).upper()}, or a "
                f"tied parameter and its parent, but the line is {line.text!r:.120}."
            )
    table = Records.from_rows(table_format.columns, rows, row_lines)
    indices, parents = table.index_names("parnme", "parameter"), [""] * len(table)
    for line in tie_lines:
        name, parent = line.split_words()
        index = indices.get(name.lower())
        if index is None or rows[index][1].lower() != "tied" or parents[index]:
            raise line.build_error(
                f"a line of two words gives a tied parameter its parent, but {name!r:.210} is not "
                "a tied parameter without one."
            )
        parents[index] = parent
    return Records({**table.columns, "partied": parents}, row_lines)


def _parse_equations(lines: Sequence[Line], table_format: TableFormat) -> Records:
    """Return the prior information on `lines`, of which one that begins with & continues."""
    articles, first_lines = list[list[str]](), []
    for line in lines:
        text = line.strip_comment()
        if text.startswith("&") and articles:
            articles[-1] += text[1:].split()
        else:
            articles.append(text.split())
            first_lines.append(line)
    for words, line in zip(articles, first_lines, strict=True):
        if len(words) < 4 or not any("=" in word for word in words[1:-2]):
            raise line.build_error(
                "expected PILBL, an equation, WEIGHT and OBGNME, but the line is "
                f"{' '.join(words)!r:.120}."
            )
    rows = [[words[0], " ".join(words[1:-2]), *words[-2:]] for words in articles]
    return Records.from_rows(table_format.columns, rows, first_lines)


def _check_counts(data: _ControlData, tables: Mapping[str, Records]) -> list[str]:
    """Return a note for each table with more rows than declared. Fewer raise `InputError`."""
    notes = []
    for name, key in [
        ("NPAR", "parameter data"),
        ("NOBS", "observation data"),
        ("NPRIOR", "prior information"),
        ("NTPLFLE", "model input"),
        ("NINSFLE", "model output"),
    ]:
        if name in data.counts and (count := data.counts[name][0]) != len(tables[key]):
            line = data.counts[name][1]
            problem = f"{name} is {count:,}, but '* {key}' has {len(tables[key]):,} entries."
            if len(tables[key]) < count:
                raise line.build_error(problem)
            notes.append(f"{line.location}: {problem} All of them are used.")
    return notes


def _list_ignored(
    options: Options, sections: Mapping[str, _Section], tables: Mapping[str, Records]
) -> list[str]:
    """Return notes that name the options, the sections and the columns that are not used."""
    names = [*options.ignored_names, *[SOLVER_LINES_NAME] * ("control data" in sections)]
    names += [f"* {key}" for key in sections if key not in USED_SECTIONS]
    columns = {
        heading: None
        for key, table_format in TABLE_FORMATS.items()
        for heading in tables[key].columns
        if heading not in ("", *table_format.columns, *table_format.further_columns)
    }
    return [
        f"{subject}: {', '.join(items)}."
        for subject, items in [
            ("Ignored, since they only control PEST's algorithms", names),
            ("Ignored columns of external files", list(columns)),
        ]
        if items
    ]


def _list_file_pairs(table: Records) -> list[FilePair]:
    """Return the pairs of a template or an instruction file and a model file in `table`."""
    pairs = []
    for line, *paths in zip(table.lines, *map(table.get_cells, _FILE_FORMAT.columns), strict=True):
        if not all(paths) or len(line.split_words()) > 2:
            raise line.build_error("expected two file names. Put one that has a space in quotes.")
        pest_file, model_file = (path.strip("'") for path in paths)
        pairs.append(FilePair(pest_file, model_file, line.location))
    return pairs
