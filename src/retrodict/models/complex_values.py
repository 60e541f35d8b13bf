"""Complex values as pairs of real ones, which is how every algorithm receives them."""

from typing import Any

import numpy as np
import scipy

from retrodict.errors import InputError
from retrodict.numerics.arrays import Array, validate_finite
from retrodict.numerics.backend import get_backend

PART_NAMES = ("real", "imag")


def split_parts(values: Array) -> Array:
    """Return the real and imaginary parts of `values` on a new last axis. Traceable."""
    return get_backend(values).xp.stack([values.real, values.imag], axis=-1)


def join_parts(flat_parts: Array) -> Array:
    """Return the complex values whose parts alternate along the last axis. Traceable."""
    return flat_parts[..., 0::2] + 1j * flat_parts[..., 1::2]


def split_rows(matrix: Any) -> Any:
    """Return the real CSR matrix whose rows are, in turn, the parts of each row of `matrix`."""
    parts = zip((matrix.real, matrix.imag), np.eye(2)[:, :, None], strict=True)
    real, imaginary = (scipy.sparse.kron(part, selector, "csr") for part, selector in parts)
    return scipy.sparse.csr_array(real + imaginary)


def is_complex_dtype(dtype: Any) -> bool:
    """Return whether the argument `dtype` is complex. Raises `InputError` for other types."""
    if dtype not in (float, complex, np.float64, np.complex128):
        raise InputError(f"dtype must be float or complex, not {dtype!r:.80}.")
    return np.dtype(dtype).kind == "c"


def validate_complex(value: Any, name: str) -> Array:
    """Return `value` as a finite array, which is complex only if it has an imaginary part."""
    try:
        array = np.asanyarray(value)
    except ValueError:  # it is ragged, which `validate_finite` reports
        return validate_finite(value, name)
    if array.dtype.kind != "c":
        return validate_finite(value, name)
    real, imaginary = validate_finite(array.real, name), validate_finite(array.imag, name)
    return real + 1j * imaginary if imaginary.any() else real
