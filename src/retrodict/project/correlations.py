"""Named scalars that share a covariance matrix, in Python and as a project's `[covariance]`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, format_suggestion
from retrodict.models.labels import align_covariance
from retrodict.numerics.arrays import Floats, validate_finite
from retrodict.probability import correlated
from retrodict.probability.conversion import convert_priors
from retrodict.probability.links import LOG_TEN
from retrodict.probability.priors import Fixed, Prior
from retrodict.project.covariance_files import read_covariance_section
from retrodict.project.sections import Section


def correlate_priors(prior: Mapping[str, Any], covariance: Any) -> dict[str, Prior]:
    """Return the dictionary `prior`, with its scalars joined by the correlation of `covariance`.

    Each keeps its own distribution, so the diagonal of `covariance` sets no standard deviation. For
    a logarithmic prior the correlation is that of the logarithm.

    covariance: a DataFrame whose labels name parameters, as from `rd.read_covariance`; or a matrix
        with a row for each entry of `prior`. The rows of fixed parameters are ignored.
    """
    priors = convert_priors(prior)
    matrix = validate_finite(align_covariance(covariance, "covariance")[0], "covariance")
    labels = list(getattr(covariance, "index", ())) if hasattr(covariance, "columns") else []
    has_names = labels and all(isinstance(label, str) for label in labels)
    names = _match_names(labels, priors, "covariance") if has_names else list(priors)
    return SharedCovariance(names, matrix, "covariance").join_priors(priors)


class SharedCovariance(NamedTuple):
    """The covariance `matrix` of the parameters `names`, which messages call `description`."""

    names: list[str]
    matrix: Floats
    description: str
    log_scale: float = 1.0  # from the matrix's logarithms to natural ones

    def validate_diagonal(self) -> None:
        """Raise `InputError` unless the matrix is square, with a variance for each name."""
        if self.matrix.shape != (len(self.names),) * 2:
            raise InputError(
                f"{self.description} has shape {self.matrix.shape}, but is for "
                f"{len(self.names):,} parameters."
            )
        for index in np.flatnonzero(self.matrix.diagonal() < 0)[:1]:
            raise InputError(
                f"{self.description} has the variance {self.matrix[index, index]:g} for "
                f"{self.names[index]!r}, but a variance must be positive."
            )

    def list_spreads(self) -> dict[str, dict[str, float]]:
        """Return by name the `sd` of a normal prior and the `sigma` of a log-normal one."""
        return {
            name: {"sd": variance**0.5, "sigma": self.log_scale * variance**0.5}
            for name, variance in zip(self.names, self.matrix.diagonal().tolist(), strict=True)
            if variance > 0
        }

    def join_priors(self, priors: Mapping[str, Prior]) -> dict[str, Prior]:
        """Return `priors`, with the correlation between those of `names` that are not fixed."""
        self.validate_diagonal()
        rows = [i for i, name in enumerate(self.names) if not isinstance(priors[name], Fixed)]
        if not rows:
            return dict(priors)
        marginals = {self.names[row]: priors[self.names[row]] for row in rows}
        matrix = self.matrix[np.ix_(rows, rows)]
        return {**priors, **correlated.correlate_priors(marginals, matrix, self.description)}


def _match_names(labels: list[str], parameters: Mapping[str, Any], description: str) -> list[str]:
    """Return the one of `parameters` that each of `labels` names; in any case if none is exact."""
    by_folded_name = {name.casefold(): name for name in parameters}
    names = [k if k in parameters else by_folded_name.get(k.casefold(), k) for k in labels]
    for name in [name for name in names if name not in parameters][:1]:
        raise InputError(
            f"{description} has a row for {name!r}, which is not a parameter."
            + format_suggestion(name, parameters)
        )
    if len(set(names)) < len(names):
        raise InputError(f"{description} has two rows for one parameter.")
    return names


def read_shared_covariance(section: Section, parameters: Mapping[str, Any]) -> SharedCovariance:
    """Return the covariance that the table `section` gives to some of `parameters`."""
    file = read_covariance_section(section, "parameters", "log")
    description, labels = str(file.path), file.names
    base = section.get_value("log", bool, int, default=10 if file.is_pest else True)
    if base is not True and base != 10:
        raise section.build_error("log", f"this must be 10, or true for base e, not {base!r}.")
    matrix = file.matrix
    with section.locate_errors():
        if not labels or "parameters" in section:
            labels = section.get_list("parameters", str)
        if file.names and "parameters" in section:  # a selection of the file's rows
            indices = {name: index for index, name in enumerate(file.names)}
            folded = {name.casefold(): index for name, index in indices.items()}
            for label in [label for label in labels if label.casefold() not in folded][:1]:
                raise InputError(f"{description} has no row for {label!r}.")
            rows = [indices.get(label, folded[label.casefold()]) for label in labels]
            matrix = matrix[np.ix_(rows, rows)]
        names = _match_names(labels, parameters, description)
        covariance = SharedCovariance(names, matrix, description, LOG_TEN if base == 10 else 1.0)
        covariance.validate_diagonal()
    return covariance
