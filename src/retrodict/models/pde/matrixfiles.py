"""Matrices and vectors that another program exported."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.errors import InputError
from retrodict.models.complex_values import validate_complex
from retrodict.numerics.arrays import Floats, validate_finite

FORMATS = "Matrix Market (.mtx, .mtx.gz), scipy.sparse.save_npz (.npz) or numpy.save (.npy)"


def is_path(value: Any) -> bool:
    """Return whether `value` is the path of a file."""
    return isinstance(value, str | PathLike)


def load_array(value: Any, name: str, allow_complex: bool = False) -> Any:
    """Return the array in the file if `value` is a path, and otherwise `value`."""
    if not is_path(value):
        return value
    from scipy.io import mmread

    path = Path(value)
    readers = {".mtx": mmread, ".mtx.gz": mmread, ".npz": sp.load_npz, ".npy": np.load}
    suffix = next((suffix for suffix in readers if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        raise InputError(f"{name} is the file {path}, of an unknown kind. Use {FORMATS}.")
    try:
        array = readers[suffix](path)
        if hasattr(array, "check_format"):
            array.check_format()
    except Exception as error:  # each reader raises different types
        reason = str(error).rstrip(".")
        raise InputError(
            f"Cannot read {name} from {path}: {reason:.200}. Write it with {FORMATS}."
        ) from None
    if np.iscomplexobj(array) and not allow_complex:
        raise InputError(f"{path} is complex, which needs dtype=complex in rd.from_matrices.")
    return array


def as_vector(value: Any, name: str, allow_complex: bool = False) -> Floats:
    """Return `value` as finite floats. A file or a sparse matrix may be one row or one column."""
    validate = validate_complex if allow_complex else validate_finite
    if not (is_path(value) or sp.issparse(value)):
        return validate(value, name)
    array = load_array(value, name, allow_complex)
    if array.ndim > 1 and min(array.shape) > 1:
        raise InputError(f"{name} must be a vector, but its shape is {array.shape}.")
    return validate(array.toarray() if sp.issparse(array) else array, name).ravel()
