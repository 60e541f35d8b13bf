"""Rejection of complex values, which a cast to float64 would truncate to their real part."""

from typing import Any

import numpy as np

from retrodict.errors import InputError


def reject_complex(value: Any, name: str) -> None:
    """Raise `InputError` if `value`, a number, an array or a JAX tracer, has a complex type."""
    if isinstance(value, list | tuple):
        for item in value:
            reject_complex(item, name)
    elif np.iscomplexobj(value):
        raise InputError(
            f"{name} is complex, where only real values are supported. Complex equations need "
            "unknowns={'u': 'complex'} in rd.fem.pde, or dtype=complex in rd.from_matrices."
        )
