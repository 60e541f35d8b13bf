"""The joint likelihood of independent parts of the flat outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from retrodict.numerics.arrays import Array, Flags, Floats, Ints
from retrodict.numerics.backend import get_backend
from retrodict.probability.fisher_factor import BlockFactor, FisherFactor
from retrodict.probability.likelihood import AxisLabels, Likelihood, NoiseLevel
from retrodict.probability.priors import Prior
from retrodict.probability.residual_likelihood import ResidualLikelihood


class Part(NamedTuple):
    """The `likelihood` of some `entries` of the flat outputs. `name` prefixes its unknowns."""

    name: str
    entries: slice | Ints
    likelihood: Likelihood

    def qualify_name(self, unknown: str) -> str:
        """Return the name of this part's `unknown` in the result, such as `head_noise_sd`."""
        return f"{self.name}_{unknown}" if self.name else unknown


class CompositeLikelihood(Likelihood):
    """The product of the likelihoods of disjoint `parts` of `size` outputs.

    An output that belongs to no part has no datum: its residual is zero, whatever its value.
    """

    def __init__(self, parts: Sequence[Part], size: int) -> None:
        self.parts, self._indices = tuple(parts), [np.arange(size)[part.entries] for part in parts]
        covered = np.concatenate(self._indices)
        # The index of each output among the parts' concatenated entries, or one past their end.
        sources = np.full(size, len(covered))
        sources[covered] = np.arange(len(covered))
        self._has_gaps = len(covered) < size
        self._sources = None if np.array_equal(covered, np.arange(size)) else sources
        super().__init__(self._join_entries([part.likelihood.data for part in parts]))

    @classmethod
    def from_data_sets(cls, likelihoods: Mapping[str, Likelihood]) -> Self:
        """Return the composite of `likelihoods` by name, over consecutive slices in that order."""
        parts, start = [], 0
        for name, likelihood in likelihoods.items():
            parts.append(Part(name, slice(start, start := start + likelihood.size), likelihood))
        return cls(parts, start)

    @property
    def _likelihoods(self) -> list[Likelihood]:
        return [part.likelihood for part in self.parts]

    def select_part(self, name: str) -> Likelihood:
        return next((part.likelihood for part in self.parts if part.name == name), self)

    def _with_likelihoods(self, likelihoods: Sequence[Likelihood]) -> Self:
        """Return a copy in which the parts have these `likelihoods`."""
        composite = copy(self)
        for name in list(vars(composite)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(composite, name)
        composite.parts = tuple(
            part._replace(likelihood=likelihood)
            for part, likelihood in zip(self.parts, likelihoods, strict=True)
        )
        composite.data = self._join_entries([likelihood.data for likelihood in likelihoods])
        return composite

    def _join_entries(self, blocks: Sequence[Array], fill_value: float = 0) -> Array:
        """Return shape (..., size) from one block for each part, and `fill_value`. Traceable."""
        xp = get_backend(blocks[0]).xp
        if self._has_gaps:
            blocks = [*blocks, xp.full((*blocks[0].shape[:-1], 1), fill_value)]
        joined = xp.concatenate(blocks, axis=-1)
        return joined if self._sources is None else joined.take(self._sources, axis=-1)

    def _call_parts(self, method: str, *arrays: Array) -> list[Array]:
        """Return each part's `method` of its entries of `arrays`."""
        return [
            getattr(likelihood, method)(*(array[..., entries] for array in arrays))
            for _, entries, likelihood in self.parts
        ]

    def _map_entries(self, method: str, *arrays: Array, fill_value: float = 0) -> Array:
        """Return the joined results of `_call_parts`, shape (..., size)."""
        return self._join_entries(self._call_parts(method, *arrays), fill_value)

    # The distribution.

    @property
    def family(self) -> str:
        families = {likelihood.family for likelihood in self._likelihoods}
        return families.pop() if len(families) == 1 else super().family

    @cached_property
    def scales(self) -> Floats:
        return self._join_entries([likelihood.scales for likelihood in self._likelihoods], 1)

    @cached_property
    def observed_mask(self) -> Flags:
        masks = [likelihood.observed_mask for likelihood in self._likelihoods]
        return self._join_entries(masks, False)

    @property
    def censoring(self) -> Ints:
        return self._join_entries([likelihood.censoring for likelihood in self._likelihoods])

    @property
    def min_outputs(self) -> Floats:
        bounds = [likelihood.min_outputs for likelihood in self._likelihoods]
        return self._join_entries(bounds, -np.inf)

    def compute_log_density(self, outputs: Array) -> Array:
        return sum(self._call_parts("compute_log_density", outputs))

    def compute_pointwise_log_density(self, outputs: Floats) -> Floats:
        return self._map_entries("compute_pointwise_log_density", outputs, fill_value=np.nan)

    def compute_gradient(self, outputs: Array) -> Array:
        return self._map_entries("compute_gradient", outputs)

    def _join_factors(self, factors: Sequence[FisherFactor]) -> FisherFactor:
        """Return the block-diagonal factor with one of `factors` for each part."""
        return BlockFactor([(p.entries, f) for p, f in zip(self.parts, factors, strict=True)])

    def build_fisher_factor(self, outputs: Floats) -> FisherFactor:
        return self._join_factors(self._call_parts("build_fisher_factor", outputs))

    def sample_data(self, rng: np.random.Generator, outputs: Floats) -> Floats:
        blocks = [
            part.likelihood.sample_data(rng, outputs[..., part.entries]) for part in self.parts
        ]
        return self._join_entries(blocks, np.nan)

    def get_fingerprint(self) -> tuple[str, list[Floats]]:
        labels, arrays = [], []
        for part, indices in zip(self.parts, self._indices, strict=True):
            label, part_arrays = part.likelihood.get_fingerprint()
            labels.append(f"{part.name}({label})")
            arrays += [indices.astype(float), *part_arrays]
        return " ".join(labels), arrays

    # Residuals and misfits.

    def whiten_errors(self, errors: Array) -> Array:
        return self._map_entries("whiten_errors", errors)

    def whiten_transposed(self, weights: Array) -> Array:
        return self._map_entries("whiten_transposed", weights)

    def unwhiten_errors(self, whitened: Array) -> Array:
        return self._map_entries("unwhiten_errors", whitened)

    def compute_residuals(self, outputs: Array) -> Array:
        return self._map_entries("compute_residuals", outputs)

    def compute_outputs(self, residuals: Array) -> Array:
        return self._map_entries("compute_outputs", residuals)

    def apply_residual_jacobian(self, outputs: Floats, tangents: Floats) -> Floats:
        return self._map_entries("apply_residual_jacobian", outputs, tangents)

    def apply_residual_adjoint(self, outputs: Floats, weights: Floats) -> Floats:
        return self._map_entries("apply_residual_adjoint", outputs, weights)

    def compute_misfit(self, outputs: Array) -> Array:
        return sum(self._call_parts("compute_misfit", outputs))

    def compute_misfit_gradient(self, outputs: Array) -> Array:
        return self._map_entries("compute_misfit_gradient", outputs)

    def compute_residual_misfit(self, residuals: Array) -> Array:
        return sum(self._call_parts("compute_residual_misfit", residuals))

    def compute_residual_gradient(self, residuals: Floats) -> Floats:
        return self._map_entries("compute_residual_gradient", residuals)

    def build_residual_factor(self, residuals: Floats) -> FisherFactor:
        return self._join_factors(self._call_parts("build_residual_factor", residuals))

    def compute_normal_scores(self, outputs: Floats) -> Floats:
        return self._map_entries("compute_normal_scores", outputs, fill_value=np.nan)

    # Structure.

    @cached_property
    def is_quadratic(self) -> bool:
        return all(likelihood.is_quadratic for likelihood in self._likelihoods)

    @property
    def has_linear_residuals(self) -> bool:
        return all(likelihood.has_linear_residuals for likelihood in self._likelihoods)

    @property
    def has_diagonal_factor(self) -> bool:
        return all(likelihood.has_diagonal_factor for likelihood in self._likelihoods)

    @property
    def has_dense_covariance(self) -> bool:
        return any(likelihood.has_dense_covariance for likelihood in self._likelihoods)

    @property
    def is_heavy_tailed(self) -> bool:
        return any(likelihood.is_heavy_tailed for likelihood in self._likelihoods)

    @property
    def accepts_correlation(self) -> bool:
        return any(likelihood.accepts_correlation for likelihood in self._likelihoods)

    @cached_property
    def spherical(self) -> ResidualLikelihood | None:
        if len(self.parts) == 1:
            return self.parts[0].likelihood.spherical
        return ResidualLikelihood(self.observed_count) if self.is_quadratic else None

    def build_error_models(self, errors: Floats) -> list[Likelihood]:
        """Return composites of the parts' error models; a part with fewer repeats its last."""
        candidates = [
            [likelihood, *models]
            for likelihood, models in zip(
                self._likelihoods, self._call_parts("build_error_models", errors), strict=True
            )
        ]
        return [
            self._with_likelihoods([models[min(i, len(models) - 1)] for models in candidates])
            for i in range(1, max(map(len, candidates)))
        ]

    # Unknowns of the noise.

    def _iter_unknown_columns(self) -> Iterator[tuple[Part, slice]]:
        """Yield each part, and the slice of the flat values of the unknowns that is its own."""
        start = 0
        for part in self.parts:
            yield part, slice(start, start := start + part.likelihood.unknown_layout.size)

    @cached_property
    def unknowns(self) -> Mapping[str, Prior]:
        return {
            part.qualify_name(name): prior
            for part in self.parts
            for name, prior in part.likelihood.unknowns.items()
        }

    @property
    def unknown_labels(self) -> Mapping[str, AxisLabels]:
        return {
            part.qualify_name(name): labels._replace(dimension=part.qualify_name(labels.dimension))
            for part in self.parts
            for name, labels in part.likelihood.unknown_labels.items()
        }

    @cached_property
    def levels(self) -> Sequence[NoiseLevel]:
        return [
            level._replace(column=columns.start + level.column, entries=indices[level.entries])
            for (part, columns), indices in zip(
                self._iter_unknown_columns(), self._indices, strict=True
            )
            for level in part.likelihood.levels
        ]

    @property
    def has_only_normal_levels(self) -> bool:
        return all(likelihood.has_only_normal_levels for likelihood in self._likelihoods)

    def _update_parts(
        self, update: Callable[[Likelihood, Floats], Likelihood], values: Floats
    ) -> Self:
        """Return a copy with `update` of each part's likelihood and its share of `values`."""
        return self._with_likelihoods(
            [
                update(part.likelihood, np.asarray(values)[columns])
                for part, columns in self._iter_unknown_columns()
            ]
        )

    def fix_unknowns(self, values: Floats) -> Self:
        return self._update_parts(lambda part, part_values: part.fix_unknowns(part_values), values)

    def fit_parameters(self, outputs: Floats) -> Self:
        return self._with_likelihoods(self._call_parts("fit_parameters", outputs))

    def rescale_residuals(self, values: Floats) -> Self:
        return self._update_parts(
            lambda part, part_values: part.rescale_residuals(part_values), values
        )

    def compute_noise_quantiles(self, residuals: Floats, probabilities: Floats) -> Floats:
        quantiles = np.empty(probabilities.shape)
        for (_, entries, likelihood), columns in self._iter_unknown_columns():
            if likelihood.unknowns:
                quantiles[:, columns] = likelihood.compute_noise_quantiles(
                    residuals[:, entries], probabilities[:, columns]
                )
        return quantiles
