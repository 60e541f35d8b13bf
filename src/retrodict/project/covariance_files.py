"""Covariance matrices from files: plain, labelled, NumPy's, or in one of PEST's formats."""

import re
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError
from retrodict.numerics.arrays import Floats, validate_finite
from retrodict.project.sections import Section
from retrodict.storage.files import validate_path
from retrodict.tabular.arrays import read_array_file
from retrodict.tabular.text import decode_text, read_bytes

MAX_COVARIANCE_ROWS = 12_000
PEST_SUFFIXES = (".unc", ".jcb", ".jco", ".bin")  # its text matrices are known by their content
PEST_NAMES_HEADING = re.compile(r"[\r\n][ \t]*+\*[ \t]*+row", re.IGNORECASE)


class CovarianceFile(NamedTuple):
    """The square `matrix` of the file `path`, with the `names` of its rows if it has any."""

    path: Path
    matrix: Floats
    names: list[str]
    is_pest: bool = False  # whether a logarithmic parameter's entries are those of its log10

    def to_array(self) -> Any:
        """Return the matrix: a DataFrame if it has names."""
        if not self.names:
            return self.matrix
        import pandas as pd

        return pd.DataFrame(self.matrix, self.names, self.names)


def read_covariance(path: str | PathLike[str], *, decimal: str | None = None) -> Any:
    """Return the covariance matrix in a file: a DataFrame if it names its rows, and else an array.

    path: a text file of numbers, with or without names for its rows and columns; a .npy file; or
        one of PEST's .cov, .jcb and .unc files.
    decimal: "." or ",", if a text file does not show which marks decimals.
    """
    return read_covariance_file(validate_path(path, "path"), decimal).to_array()


def read_covariance_section(section: Section, *extra_keys: str) -> CovarianceFile:
    """Return the matrix of the table `{ file = ... }`, which may also have `extra_keys`."""
    section.validate_keys("file", "decimal", *extra_keys)
    with section.locate_errors():
        path = section.path.parent / section.get_value("file", str)
        return read_covariance_file(path, section.get_value("decimal", str, default=None))


def read_covariance_file(path: Path, decimal: str | None) -> CovarianceFile:
    """Return the matrix in `path`, with its columns in the order of its rows."""
    if path.suffix.lower() in PEST_SUFFIXES or _has_pest_names(path):
        return _read_pest_file(path)
    array = read_array_file(path, decimal=decimal, has_labels=True)
    matrix = validate_finite(array.values, str(path))
    size = round(np.sqrt(matrix.size))
    if size**2 != matrix.size or (array.row_names and len(array.row_names) != size):
        raise InputError(f"{path} has the shape {matrix.shape}, but a covariance matrix is square.")
    matrix, headings = matrix.reshape(size, size), [word for word in array.headings if word]
    columns = headings[-size:] if len(headings) - bool(array.row_names) in (size - 1, size) else []
    columns = columns if len(columns) == size else []
    names = list(array.row_names) or columns
    if len(set(names)) < len(names):
        duplicate = next(name for index, name in enumerate(names) if name in names[:index])
        raise InputError(f"{path} has two rows named {duplicate!r}.")
    if columns and columns != names:
        indices = {name.casefold(): index for index, name in enumerate(columns)}
        indices |= {name: index for index, name in enumerate(columns)}
        for name in [k for k in names if k not in indices and k.casefold() not in indices][:1]:
            raise InputError(f"{path} has a row named {name!r}, but no such column.")
        matrix = matrix[:, [indices.get(name, indices.get(name.casefold(), 0)) for name in names]]
    return CovarianceFile(path, matrix, names)


def _has_pest_names(path: Path) -> bool:
    """Return whether `path` is text with the heading under which a PEST matrix lists its rows."""
    content = read_bytes(path, str(path))
    if content.startswith(b"\x93NUMPY") or b"*" not in content:
        return False
    return bool(PEST_NAMES_HEADING.search(decode_text(content)))


def _read_pest_file(path: Path) -> CovarianceFile:
    """Return the matrix of a file in one of PEST's formats, with its names in lower case."""
    from retrodict.project.pest import covariances

    names, matrix = covariances.read_covariance(path, str(path))
    if len(names) > MAX_COVARIANCE_ROWS:
        raise InputError(
            f"{path} has {len(names):,} rows, and a dense covariance is limited to "
            f"{MAX_COVARIANCE_ROWS:,}. Use a field, or name the file in a PEST control file."
        )
    return CovarianceFile(path, matrix.toarray(), list(names), is_pest=True)
