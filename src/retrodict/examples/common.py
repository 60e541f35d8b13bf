"""Functions that several examples share."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

import retrodict as rd

MAX_CELLS = 4_000_000


def build_flux_term(physics: Callable[..., Any], fields: Mapping[str, Any]) -> "rd.fem.Integral":
    """Return the term ∫ physics · ∇v."""
    return rd.fem.Integral(physics, test=lambda v, _: v.grad, fields=fields)


def add_noise(exact: Any, sd: float, seed: int) -> Any:
    """Return `exact` plus Gaussian noise that is independent of other draws from `seed`."""
    return exact + sd * np.random.default_rng([seed, 1]).standard_normal(exact.shape)


def validate_cells(value: Any, shape: tuple[int, ...] = (), minimum: int = 1) -> Any:
    """Return the cells along each side of a 2-D mesh; one number stands for both sides."""
    cells = validate_counts(value, "cells", shape, minimum)
    if (total := math.prod(cells) if shape else cells**2) > MAX_CELLS:
        raise rd.InputError(f"cells={cells} gives {total:,} cells, and the limit is {MAX_CELLS:,}.")
    return cells


def validate_counts(value: Any, name: str, shape: tuple[int, ...] = (), minimum: int = 1) -> Any:
    """Return `value` as an integer, or a list of integers of `shape`, each at least `minimum`."""
    array = np.array(value, dtype=object)
    if array.shape != shape or not all(
        isinstance(n, Real) and float(n) >= minimum and n % 1 == 0 for n in array.flat
    ):
        expected = f"{shape[0]} whole numbers" if shape else "a whole number"
        raise rd.InputError(f"{name} must be {expected} from {minimum}, not {value!r:.80}.")
    return array.astype(int).tolist()
