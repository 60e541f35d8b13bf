"""Covariance matrices from PEST's matrix files and uncertainty files."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy

from retrodict.errors import InputError, format_names, format_suggestion
from retrodict.project.pest.lines import CaseDirectory, Line, read_text_lines, select_lines
from retrodict.project.pest.matrices import NamedMatrix, read_matrix

_MATRIX_KEYWORDS = (
    "file",
    "variance_multiplier",
    "first_parameter",
    "last_parameter",
    "parameter_list_file",
)


class NamedCovariance(NamedTuple):
    """The sparse covariance `matrix` (CSR) of the lower-case `names`."""

    names: list[str]
    matrix: Any

    def select_entries(self, names: Sequence[str]) -> Any:
        """Return the sparse covariance of `names`, all of which it has, in their order."""
        indices_by_name = {name: index for index, name in enumerate(self.names)}
        indices = np.array([indices_by_name[name] for name in names], int)
        return self.matrix[indices][:, indices]


def read_covariance(
    path: Path,
    file_name: str,
    directory: CaseDirectory | None = None,
    ordered_names: Sequence[str] = (),
) -> NamedCovariance:
    """Return the covariance in an uncertainty file (.unc) or a matrix file, called `file_name`.

    An uncertainty file's paths start from `directory`, or else from its own directory. Its
    FIRST_PARAMETER and LAST_PARAMETER delimit a range of `ordered_names`.
    """
    if path.suffix.lower() != ".unc":
        return _convert_matrix(read_matrix(path, file_name), file_name)
    directories = [item for item in (directory, CaseDirectory(path.parent)) if item]
    blocks, lines_by_name = [], dict[str, Line]()
    for start, kind, lines in _split_blocks(
        select_lines(read_text_lines(path, file_name), file_name)
    ):
        if kind == "standard_deviation":
            block, name_lines = _parse_deviations(lines)
        else:
            block = _read_matrix_block(start, lines, directories, ordered_names)
            name_lines = [start] * len(block.names)
        for name, line in zip(block.names, name_lines, strict=True):
            if name in lines_by_name:
                raise line.build_error(
                    f"{name!r:.210} already has a variance from line {lines_by_name[name].number}."
                )
            lines_by_name[name] = line
        blocks.append(block.matrix)
    if not lines_by_name:
        raise InputError(f"{file_name} gives no standard deviation and no covariance matrix.")
    matrix = scipy.sparse.block_diag([block for block in blocks if block.shape[0]])
    return NamedCovariance(list(lines_by_name), scipy.sparse.csr_array(matrix))


def _convert_matrix(matrix: NamedMatrix, file_name: str) -> NamedCovariance:
    """Return `matrix` as a covariance, with its columns in the order of its rows."""
    names, values = matrix.row_names, scipy.sparse.csr_array(matrix.values)
    if not names:
        raise InputError(f"{file_name} has no line '* row and column names', followed by those.")
    columns = {name: index for index, name in enumerate(matrix.column_names)}
    for name in sorted(columns.keys() ^ names)[:1]:
        raise InputError(
            f"{file_name} is not a covariance matrix: {name!r:.210} names a row or a column, "
            "but not both."
        )
    if names != matrix.column_names:
        values = values[:, [columns[name] for name in names]]
    return NamedCovariance(names, values)


def _split_blocks(lines: Sequence[Line]) -> Iterator[tuple[Line, str, list[Line]]]:
    """Yield the START line, the kind and the inner lines of each block of an uncertainty file."""
    remaining = iter(lines)
    for start in remaining:
        match start.strip_comment().lower().split():
            case ["start", "standard_deviation" | "covariance_matrix" as kind]:
                body = []
            case _:
                raise start.build_error(
                    "expected START STANDARD_DEVIATION or START COVARIANCE_MATRIX, not "
                    f"{start.text!r:.80}."
                )
        for line in remaining:
            if line.strip_comment().lower().split() in (["end", kind], ["end"]):
                break
            body.append(line)
        else:
            raise start.build_error(f"the block has no END {kind.upper()}.")
        yield start, kind, body


def _split_pair(line: Line) -> tuple[str, str]:
    """Return the lower-case first word of `line`, and its second word."""
    if len(words := line.split_words()) != 2:
        raise line.build_error(f"expected a name and a value, not {line.text!r:.120}.")
    return words[0].lower(), words[1]


def _parse_deviations(lines: Sequence[Line]) -> tuple[NamedCovariance, list[Line]]:
    """Return the covariance of a STANDARD_DEVIATION block, and the line of each name."""
    names, deviations, name_lines, multiplier = [], [], [], 1.0
    for line in lines:
        name, text = _split_pair(line)
        if name == "std_multiplier":
            multiplier = line.parse_positive_number(text, "STD_MULTIPLIER")
            continue
        names.append(name)
        deviations.append(line.parse_positive_number(text, f"the value of {name!r:.210}"))
        name_lines.append(line)
    with np.errstate(over="ignore"):  # the user of the matrix rejects an infinite variance
        variances = (multiplier * np.array(deviations)) ** 2
    return NamedCovariance(names, scipy.sparse.diags_array(variances)), name_lines


def _read_matrix_block(
    start: Line,
    lines: Sequence[Line],
    directories: Sequence[CaseDirectory],
    ordered_names: Sequence[str],
) -> NamedCovariance:
    """Return the covariance of the COVARIANCE_MATRIX block that begins at `start`."""
    entries: dict[str, tuple[str, Line]] = {}
    for line in lines:
        keyword, value = _split_pair(line)
        if keyword not in _MATRIX_KEYWORDS or keyword in entries:
            raise line.build_error(
                f"unexpected {keyword!r:.80}: a COVARIANCE_MATRIX block takes each of "
                f"{format_names(_MATRIX_KEYWORDS)} once."
            )
        entries[keyword] = value, line
    if "file" not in entries:
        raise start.build_error("the block has no FILE.")

    def select_directory(keyword: str) -> CaseDirectory:
        """Return the first of `directories` that has the file of `keyword`, or else the first."""
        return max(directories, key=lambda item: bool(item.find_file(entries[keyword][0])))

    file_name, file_line = entries["file"]
    matrix = read_matrix(select_directory("file").require_file(file_name, file_line), file_name)
    names = _select_name_range(start, entries, ordered_names)
    if "parameter_list_file" in entries:
        names = select_directory("parameter_list_file").read_names(*entries["parameter_list_file"])
    if names is None:
        names, values = _convert_matrix(matrix, file_name)
    elif (values := scipy.sparse.csr_array(matrix.values)).shape != (len(names),) * 2:
        raise start.build_error(
            f"the block names {len(names):,} entries, but {file_name} has shape {values.shape}."
        )
    text, line = entries.get("variance_multiplier", ("1", start))
    return NamedCovariance(names, values * line.parse_positive_number(text, "VARIANCE_MULTIPLIER"))


def _select_name_range(
    start: Line, entries: Mapping[str, tuple[str, Line]], ordered_names: Sequence[str]
) -> list[str] | None:
    """Return the names from FIRST_PARAMETER to LAST_PARAMETER of `entries`, or None."""
    limits = [entries[key] for key in ("first_parameter", "last_parameter") if key in entries]
    if not limits:
        return None
    if len(limits) == 1 or "parameter_list_file" in entries:
        raise start.build_error(
            "give both FIRST_PARAMETER and LAST_PARAMETER, or else PARAMETER_LIST_FILE."
        )
    for name, line in limits:
        if name.lower() not in ordered_names:
            raise line.build_error(
                f"{name!r:.210} is no adjustable parameter or weighted observation of a control "
                f"file.{format_suggestion(name[:200], ordered_names)}"
            )
    first, last = (ordered_names.index(name.lower()) for name, _ in limits)
    return list(ordered_names[first : last + 1])
