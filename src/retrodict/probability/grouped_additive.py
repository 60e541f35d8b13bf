"""The likelihood of additive noise with censored data, or with an unknown level for each group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from retrodict.numerics.arrays import Floats, Ints
from retrodict.probability.additive import AdditiveLikelihood
from retrodict.probability.grouped_residuals import (
    CensoredResiduals,
    GroupedNormalResiduals,
    NormalLevelTable,
)
from retrodict.probability.groups import GroupQuadrature, Groups, describe_options
from retrodict.probability.likelihood import AxisLabels, NoiseLevel
from retrodict.probability.noise_quadrature import NoiseQuadrature
from retrodict.probability.residual_likelihood import (
    CORRELATION_TIME_NAME,
    NOISE_SD_NAME,
    ResidualLikelihood,
)
from retrodict.probability.standard_errors import (
    MIN_POSITIVE,
    StandardErrors,
    build_score_uniforms,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedAdditiveLikelihood(AdditiveLikelihood):
    """Additive noise whose data have the censoring `sides`, and belong to `groups`.

    If the level is unknown, `level` has one entry for each group, and `quadrature` integrates it
    out. Censored data are independent, and no series spans two groups.
    """

    groups: Groups
    sides: Ints
    quadrature: GroupQuadrature | None
    table: NormalLevelTable | None  # replaces the quadrature for exact normal data

    @classmethod
    def from_plain(cls, plain: AdditiveLikelihood, groups: Groups, sides: Ints) -> Self:
        """Return the likelihood `plain` with these `groups` and `sides`."""
        arguments, quadrature, table = plain.get_arguments(), None, None
        if NOISE_SD_NAME in plain.priors:
            arguments["level"] = np.full(groups.count, plain.level)
            quadrature = GroupQuadrature(plain.priors[NOISE_SD_NAME], groups, sides == 0)
            if not (plain.is_heavy_tailed or sides.any()):
                table = NormalLevelTable(quadrature, float(plain.level))
        return cls(**arguments, groups=groups, sides=sides, quadrature=quadrature, table=table)

    @cached_property
    def _errors(self) -> StandardErrors:
        return StandardErrors.from_dof(self.dof)

    @cached_property
    def _residual_likelihood(self) -> ResidualLikelihood:
        common: dict[str, Any] = {"size": self.size, "dof": self.dof, "reference_sds": self.level}
        if (prior := self.priors.get(CORRELATION_TIME_NAME)) is not None:
            common |= {"series": self.series, "time_quadrature": NoiseQuadrature(prior, self.size)}
        if self.table is not None:
            return GroupedNormalResiduals(**common, table=self.table)
        return CensoredResiduals(
            **common, errors=self._errors, censoring=self.sides, quadrature=self.quadrature
        )

    @cached_property
    def _sds(self) -> Floats:
        levels = self.groups.broadcast_values(self.level) if self.quadrature else self.level
        return np.ravel(levels) * np.ravel(self.scale)

    @property
    def censoring(self) -> Ints:
        return self.sides

    @property
    def is_quadratic(self) -> bool:
        return False

    @property
    def accepts_correlation(self) -> bool:
        return super().accepts_correlation and not self.sides.any()

    def _compute_limit_log_probabilities(self, outputs: Floats) -> Floats:
        """Return the log-probability of each censored datum's side of its limit."""
        return self._errors.compute_log_cdf(self.sides * self.compute_residuals(outputs))

    def compute_pointwise_log_density(self, outputs: Floats) -> Floats:
        log_probabilities = self._compute_limit_log_probabilities(outputs)
        return np.where(
            self.sides, log_probabilities, super().compute_pointwise_log_density(outputs)
        )

    def compute_normal_scores(self, outputs: Floats) -> Floats:
        """Return the scores, for a censored datum at a random quantile of what its limit allows."""
        log_probabilities = self._compute_limit_log_probabilities(outputs)
        probabilities = build_score_uniforms(self.size) * np.exp(log_probabilities)
        limit_scores = self.sides * ndtri(np.maximum(probabilities, MIN_POSITIVE))
        return np.where(self.sides, limit_scores, super().compute_normal_scores(outputs))

    def get_fingerprint(self) -> tuple[str, list[Floats]]:
        label, arrays = super().get_fingerprint()
        words, option_arrays = describe_options(self.groups, self.sides)
        return " ".join([label, *words]), arrays + option_arrays

    @property
    def unknown_labels(self) -> Mapping[str, AxisLabels]:
        return self.groups.label_unknown(NOISE_SD_NAME) if self.quadrature else {}

    @cached_property
    def levels(self) -> Sequence[NoiseLevel]:
        if self.quadrature is None:
            return ()
        return [
            NoiseLevel(column, entries, self.quadrature.rule, float(self.level[column]))
            for column, entries in enumerate(self.groups.list_entries(self.sides == 0))
        ]

    def fix_unknowns(self, values: Floats) -> AdditiveLikelihood:  # type: ignore[override]
        if self.quadrature is None:
            return self
        changes: dict[str, Any] = {"priors": {}}
        changes["level"] = self.groups.broadcast_values(np.array(values[: self.groups.count]))
        if CORRELATION_TIME_NAME in self.priors:
            changes["correlation_time"] = float(values[-1])
        if self.sides.any():
            return replace(self, **changes, quadrature=None)
        return AdditiveLikelihood(**self.get_arguments() | changes)

    def rescale_residuals(self, values: Floats) -> Self:
        return (
            replace(self, level=np.array(values[: self.groups.count])) if self.quadrature else self
        )
