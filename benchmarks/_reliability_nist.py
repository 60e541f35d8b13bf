"""NIST's 27 nonlinear regression sets as inverse problems. Nothing here uses retrodict.

The noise is normal, with the certified residual sd. Each parameter has a uniform prior that
reaches a factor of three beyond both starting values and the certified value.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

NIST_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data" / "nist"
REFERENCE_PATH = Path(__file__).with_name("_reliability_nist.json")
PRIOR_FACTOR = 3
# For a best fit: in certified sd for a parameter, and relative for the residual sum of squares.
VALUE_TOLERANCE, RSS_TOLERANCE = 0.01, 1e-4


class SeparableModel(NamedTuple):
    """The model `offset + sum(b[i] * column)` over `linear_indices` and the columns.

    `compute_columns` and `compute_offset` take the predictor, then the nonlinear parameters.
    """

    linear_indices: tuple[int, ...]
    compute_columns: Callable
    compute_offset: Callable = lambda *_: 0.0
    exchangeable_terms: tuple[tuple[int, ...], ...] = ()  # the parameter indices of each term


def build_rational_model(degree: int) -> SeparableModel:
    def compute_columns(x, *coefficients):
        powers = [x**power for power in range(degree + 1)]
        denominator = 1 + sum(b * power for b, power in zip(coefficients, powers[1:], strict=True))
        return [power / denominator for power in powers]

    return SeparableModel(tuple(range(degree + 1)), compute_columns)


def build_scaled_model(compute_shape: Callable) -> SeparableModel:
    """Return the model `b1 * compute_shape(x, b2, ...)`."""
    return SeparableModel((0,), lambda *arguments: [compute_shape(*arguments)])


def compute_enso_columns(x, b4, b7):
    phases = [2 * np.pi * x / period for period in (12, b4, b7)]
    return [np.ones_like(x), *(wave(phase) for phase in phases for wave in (np.cos, np.sin))]


CHWIRUT = SeparableModel((), lambda *_: [], lambda x, b1, b2, b3: np.exp(-b1 * x) / (b2 + b3 * x))
GAUSS = SeparableModel(
    (0, 2, 5),
    lambda x, b2, b4, b5, b7, b8: [
        np.exp(-b2 * x),
        np.exp(-(((x - b4) / b5) ** 2)),
        np.exp(-(((x - b7) / b8) ** 2)),
    ],
    exchangeable_terms=((2, 3, 4), (5, 6, 7)),
)
LANCZOS = SeparableModel(
    (0, 2, 4),
    lambda x, *rates: [np.exp(-rate * x) for rate in rates],
    exchangeable_terms=((0, 1), (2, 3), (4, 5)),
)
SATURATION = build_scaled_model(lambda x, b2: 1 - np.exp(-b2 * x))
NIST_MODELS = {
    "Bennett5": build_scaled_model(lambda x, b2, b3: (b2 + x) ** (-1 / b3)),
    "BoxBOD": SATURATION,
    "Chwirut1": CHWIRUT,
    "Chwirut2": CHWIRUT,
    "DanWood": build_scaled_model(lambda x, b2: x**b2),
    "ENSO": SeparableModel(
        (0, 1, 2, 4, 5, 7, 8), compute_enso_columns, exchangeable_terms=((3, 4, 5), (6, 7, 8))
    ),
    "Eckerle4": build_scaled_model(lambda x, b2, b3: np.exp(-(((x - b3) / b2) ** 2) / 2) / b2),
    "Gauss1": GAUSS,
    "Gauss2": GAUSS,
    "Gauss3": GAUSS,
    "Hahn1": build_rational_model(3),
    "Kirby2": build_rational_model(2),
    "Lanczos1": LANCZOS,
    "Lanczos2": LANCZOS,
    "Lanczos3": LANCZOS,
    "MGH09": build_scaled_model(lambda x, b2, b3, b4: (x**2 + x * b2) / (x**2 + x * b3 + b4)),
    "MGH10": build_scaled_model(lambda x, b2, b3: np.exp(b2 / (x + b3))),
    "MGH17": SeparableModel(
        (0, 1, 2),
        lambda x, b4, b5: [np.ones_like(x), np.exp(-x * b4), np.exp(-x * b5)],
        exchangeable_terms=((1, 3), (2, 4)),
    ),
    "Misra1a": SATURATION,
    "Misra1b": build_scaled_model(lambda x, b2: 1 - (1 + b2 * x / 2) ** -2),
    "Misra1c": build_scaled_model(lambda x, b2: 1 - (1 + 2 * b2 * x) ** -0.5),
    "Misra1d": build_scaled_model(lambda x, b2: b2 * x / (1 + b2 * x)),
    "Nelson": SeparableModel(
        (0, 1), lambda x, b3: [np.ones_like(x[0]), -x[0] * np.exp(-b3 * x[1])]
    ),
    "Rat42": build_scaled_model(lambda x, b2, b3: 1 / (1 + np.exp(b2 - b3 * x))),
    "Rat43": build_scaled_model(lambda x, b2, b3, b4: (1 + np.exp(b2 - b3 * x)) ** (-1 / b4)),
    "Roszman1": SeparableModel(
        (0, 1),
        lambda x, b3, b4: [np.ones_like(x), -x],
        lambda x, b3, b4: -np.arctan(b3 / (x - b4)) / np.pi,
    ),
    "Thurber": build_rational_model(3),
}


@dataclass(frozen=True)
class NistSet:
    model: SeparableModel
    x: np.ndarray  # (data,), or (predictors, data)
    data: np.ndarray
    noise_sd: float
    bounds: np.ndarray  # (parameters, 2)
    certified_values: np.ndarray
    certified_sds: np.ndarray
    certified_rss: float

    @property
    def labels(self) -> list[str]:
        return [f"b{index + 1}" for index in range(len(self.bounds))]

    @property
    def nonlinear_indices(self) -> list[int]:
        return [i for i in range(len(self.bounds)) if i not in self.model.linear_indices]

    def compute_outputs(self, values) -> np.ndarray:
        """Return the model's outputs for the sequence of parameter `values`."""
        arguments = self.x, *(values[index] for index in self.nonlinear_indices)
        with np.errstate(all="ignore"):  # Some models overflow in part of the prior.
            columns = self.model.compute_columns(*arguments)
            terms = zip(self.model.linear_indices, columns, strict=True)
            return self.model.compute_offset(*arguments) + sum(values[i] * c for i, c in terms)

    def list_symmetries(self) -> list[np.ndarray]:
        """Return the permutations of the parameter indices that leave the outputs unchanged."""
        terms, symmetries = self.model.exchangeable_terms, []
        for permuted_terms in permutations(terms):
            indices = np.arange(len(self.bounds))
            indices[list(chain(*terms))] = list(chain(*permuted_terms))
            symmetries.append(indices)
        return symmetries


def load_nist_set(name: str) -> NistSet:
    text = (NIST_DIRECTORY / f"{name}.dat").read_text()
    rows = re.findall(r"^\s*b\d+ =(.*)$", text, re.MULTILINE)
    table = np.array([row.split() for row in rows], float)  # two starts, the value and its sd
    limits = np.hstack([table[:, :3] * PRIOR_FACTOR, table[:, :3] / PRIOR_FACTOR])
    response, *predictors = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:]).T
    return NistSet(
        NIST_MODELS[name],
        x=np.squeeze(predictors),
        data=np.log(response) if name == "Nelson" else response,
        noise_sd=float(re.search(r"Residual Standard Deviation:\s*(\S+)", text)[1]),
        bounds=np.column_stack([limits.min(axis=1), limits.max(axis=1)]),
        certified_values=table[:, 2],
        certified_sds=table[:, 3],
        certified_rss=float(re.search(r"Residual Sum of Squares:\s*(\S+)", text)[1]),
    )


def read_nist_references() -> dict:
    """Return the references by set, as _reliability_nist_reference.py computed them."""
    return json.loads(REFERENCE_PATH.read_text()) if REFERENCE_PATH.exists() else {}


def judge_best_fit(nist_set: NistSet, values: np.ndarray) -> dict:
    """Return the `verdict`, certified or missed, on the parameter `values`, up to symmetries."""
    expected, expected_rss = nist_set.certified_values, nist_set.certified_rss
    # Lanczos1 needs both allowances: its values have 11 digits, and its residuals are 1e-13.
    tolerances = VALUE_TOLERANCE * nist_set.certified_sds + 1e-10 * abs(expected)
    rounding_error = 8 * np.finfo(float).eps * np.linalg.norm(nist_set.data) / np.sqrt(expected_rss)
    errors = [abs(values[indices] - expected) for indices in nist_set.list_symmetries()]
    error = min(errors, key=lambda error: np.max(error / tolerances))
    rss_error = np.sum((nist_set.compute_outputs(values) - nist_set.data) ** 2) / expected_rss - 1
    is_certified = all(error <= tolerances) and abs(rss_error) <= RSS_TOLERANCE + rounding_error
    value_error = np.max(error / nist_set.certified_sds)
    return {
        "verdict": "certified" if is_certified else "missed",
        "reason": f"values {value_error:.1g} sd off, RSS {rss_error:+.1g}",
    }
