"""A surrogate of several models, in which each is reduced, emulated or solved exactly.

Equations are projected. A slow black box is emulated in its own parameters. Any other model is
fast, and stays exact. All learn from the same full solves, and are validated together.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from retrodict.errors import InsufficientSnapshots
from retrodict.evaluation.audit import require_repeatable
from retrodict.evaluation.requests import PartRequest
from retrodict.inference.black_box_parts import is_slow_part
from retrodict.inference.capacity import needs_disk
from retrodict.inference.context import InversionContext
from retrodict.inference.outcomes import Choice
from retrodict.inference.surrogates.emulation.design import (
    MAX_EXCESS_ENERGY,
    compute_unrounded_misfit,
)
from retrodict.inference.surrogates.model_surrogate import ModelSurrogate
from retrodict.inference.surrogates.projection import ProjectionBuilder
from retrodict.inference.surrogates.snapshots import (
    Collector,
    SnapshotCollector,
    create_model_collector,
    select_worst_draws,
)
from retrodict.inference.validation import ValidationReport
from retrodict.models.composite.joined import JoinedSurrogate
from retrodict.models.composite.parts import ConstantPart, ModelPart, Part, TracedPart
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.optimisation.modes import Modes
from retrodict.probability.joint_prior import JointPrior
from retrodict.probability.residual_likelihood import compute_half_square
from retrodict.probability.sub_problems import select_priors
from retrodict.reduction.part_emulator import PartEmulator, Scaling

REFINEMENT_DRAW_COUNT = 6  # draws of a failed validation that are solved again for snapshots


class PartwiseCollector(Collector):
    """Full solves, from which each of `parts` gets the surrogate that suits it.

    `parts` are those of the full model, or the user's approximations of them. If one needs a
    surrogate and is too large for it, `size_violation` says so.
    """

    def __init__(self, context: InversionContext, parts: Sequence[Part]) -> None:
        self._context, self._parts = context, [*map(copy, parts)]
        self._collectors: dict[int, SnapshotCollector] = {}  # by the index of the part
        self.emulated_indices: list[int] = []
        self._x = np.empty((0, context.prior.dim))  # of the successful solves
        self._y = np.empty((0, context.problem.schema.data.size))
        self._has_posterior_runs, self.size_violation = False, ""
        for index, part in enumerate(parts):
            if isinstance(part, ModelPart) and part.layout.size:
                self._assign_surrogate(index, part)

    def _assign_surrogate(self, index: int, part: ModelPart) -> None:
        """Record whether `part`, at `index`, is to be projected or emulated."""
        context, model = self._context, part.model
        if is_slow_part(context, part):
            if part.layout.size > (max_dim := context.policy.planning.max_emulated_part_dim):
                self.size_violation = (
                    f"a slow black box takes {part.layout.size} unknowns, and the limit for an "
                    f"emulator of it alone is {max_dim}"
                )
            self.emulated_indices.append(index)
        elif model.has_equations and part in context.problem.forward_model.parts:
            if model.has_state and needs_disk(model, part.layout, None):
                self.size_violation = f"snapshots of {model.state_size:,} unknowns are too large"
                return
            prior = JointPrior(select_priors(context.problem.prior, part.layout.argument_shapes))
            self._collectors[index] = create_model_collector(context, model, prior)

    def __len__(self) -> int:
        return len(self._x)

    @property
    def settings(self) -> Any:
        return self._has_posterior_runs, [c.settings for c in self._collectors.values()]

    def _get_entries(self, collector: SnapshotCollector) -> Ints:
        """Return the indices in x of the parameters of the snapshots of `collector`."""
        return self._context.prior.layout.get_entries(collector.prior.layout.shapes)

    def _add_runs(self, x: Floats, y: Floats) -> None:
        """Keep those rows of the parameters `x` and the outputs `y` whose solve succeeded."""
        success_mask = np.isfinite(y).all(axis=1)
        self._x = np.vstack([self._x, x[success_mask]])
        self._y = np.vstack([self._y, y[success_mask]])

    def add_snapshots(self, x: Floats) -> Floats:
        evaluator, batch_size = self._context.full.evaluator, self._context.worker_count
        requests = [
            PartRequest(index, c.prior.layout, c.build_request(len(self._parts[index].entries)))
            for index, c in self._collectors.items()
        ]
        y = np.empty((len(x), evaluator.size))
        for start in range(0, len(x), batch_size):  # a trajectory's row may be large
            batch = slice(start, start + batch_size)
            y[batch], *part_rows = evaluator.compute_part_snapshots(x[batch], requests)
            success_mask = np.isfinite(y[batch]).all(axis=1)
            for collector, rows in zip(self._collectors.values(), part_rows, strict=True):
                points = x[batch][:, self._get_entries(collector)]
                for point, row in zip(points[success_mask], rows[success_mask], strict=True):
                    collector.add_row(point, row)
        self._add_runs(x, y)
        return y

    def add_validation_snapshots(self, report: ValidationReport) -> None:
        """Add the cached outputs of `report`, and snapshots at its worst draws."""
        context = self._context
        if self.emulated_indices:
            x = context.prior.transform_latent(report.z)
            self._add_runs(x, context.full.evaluator.compute_outputs(x))
        for collector in self._collectors.values():
            collector.raise_accuracy()
        z = select_worst_draws(report, REFINEMENT_DRAW_COUNT)
        self.add_snapshots(context.prior.transform_latent(z))

    def enlarge_basis(self) -> bool:
        enlarged_flags = [collector.enlarge_basis() for collector in self._collectors.values()]
        return any(enlarged_flags)

    def tighten_tolerance(self) -> None:
        for collector in self._collectors.values():
            collector.tighten_tolerance()

    def prioritise_posterior(self) -> None:
        self._has_posterior_runs = True
        for collector in self._collectors.values():
            collector.prioritise_posterior()

    def build_trial_model(self, mask: str) -> JoinedSurrogate:
        if not len(self):
            raise InsufficientSnapshots("The full model failed at every snapshot.")
        parts = [self._build_part(index, part, mask) for index, part in enumerate(self._parts)]
        return JoinedSurrogate(parts, self._context.prior.layout)

    def _build_part(self, index: int, part: Any, mask: str) -> Part:
        """Return the surrogate of `part`, at `index`, or else `part` itself."""
        if not part.layout.size:
            return ConstantPart(part.entries, self._y[0, part.entries])
        if index in self._collectors:
            model = self._collectors[index].build_trial_model(mask)
        elif index in self.emulated_indices:
            model = self._fit_emulator(part)
        else:
            return part
        return TracedPart(model, part.full_layout, part.target)

    def _select_core_runs(self, rows: Ints, min_count: int) -> Flags:
        """Return a mask of at least `min_count` of the runs `rows`, to tune an emulator to."""
        if not self._has_posterior_runs:
            return np.ones(len(rows), bool)
        full = self._context.full
        z = np.clip(np.nan_to_num(full.prior.invert_transform(self._x[rows])), -40, 40)
        energy = full.likelihood.compute_misfit(self._y[rows]) + compute_half_square(z)
        max_energy = energy.min() + MAX_EXCESS_ENERGY + 2 * full.dim
        return energy <= max(max_energy, np.sort(energy)[:min_count][-1])

    def _fit_emulator(self, part: ModelPart) -> PartEmulator:
        """Return the emulator of `part`, from the runs at distinct values of its parameters."""
        context, dim = self._context, part.layout.size
        x, rows = np.unique(self._x[:, part.indices], axis=0, return_index=True)
        if len(rows) < dim + 2:
            raise InsufficientSnapshots(f"Only {len(rows)} solves of the full model succeeded.")
        y, likelihood = self._y[np.ix_(rows, part.entries)], context.problem.likelihood
        core_mask = self._select_core_runs(rows, dim + 2)
        # Counts and log-normal noise need positive outputs, which a logarithm preserves.
        log_mask = (y > 0).all(axis=0) & np.isfinite(likelihood.min_outputs[part.entries])
        levels = np.where(log_mask, np.median(y[core_mask], axis=0), 1)
        outputs = Scaling(log_mask, levels / likelihood.scales[part.entries])
        inputs = Scaling.from_inputs(x, context.prior.logarithmic_mask[part.indices])
        return PartEmulator(part.layout, x, y, core_mask, inputs, outputs)

    def estimate_errors(self, reduced: Any, x: Floats) -> Floats:
        """Return the largest of the parts' indicators, each relative to its maximum over `x`."""
        indicators = [
            collector.estimate_errors(reduced.parts[i].model, x[:, self._get_entries(collector)])
            for i, collector in self._collectors.items()
        ]
        for part in (reduced.parts[i] for i in self.emulated_indices):
            indicators.append(part.model.compute_run_distances(x[:, part.indices]))
        relative = [v / np.max(v, initial=1e-300, where=np.isfinite(v)) for v in indicators]
        return np.max([np.zeros(len(x)), *relative], axis=0)

    def describe_parts(self) -> str:
        """Return a clause that says which data sets have which kind of surrogate."""
        data_sets, clauses = self._context.problem.data_sets, []
        kinds = {"a reduced model": [*self._collectors], "an emulator": self.emulated_indices}
        for kind, indices in kinds.items():
            entries = np.concatenate([[], *(self._parts[i].entries for i in indices)])
            if names := [repr(s.name) for s in data_sets if s.entries.start in entries]:
                clauses.append(f"{kind} for {', '.join(names)}")
        return " and ".join(clauses) or "constant outputs for the slow models"


class PartwiseBuilder(ProjectionBuilder):
    """Builds surrogates part by part, from `parts`, which are by default the full model's."""

    description = "The surrogate of each data set's model"
    snapshots: PartwiseCollector

    def __init__(self, context: InversionContext, parts: Sequence[Part] | None = None) -> None:
        self._parts = parts or context.problem.forward_model.parts
        self._is_audited = False
        super().__init__(context)

    def _create_collector(self) -> PartwiseCollector:
        collector = PartwiseCollector(self._context, self._parts)
        if collector.emulated_indices:  # the solves of a validation then train the emulators too
            self._context.full.evaluator.set_caching(True)
        return collector

    def _cover_posterior(self, modes: Modes) -> None:
        """Add snapshots around the posterior, after enough to fit an emulator there at all."""
        context = self._context
        count = (2 * context.prior.dim + 2) * len(modes.significant)
        if self._is_local and self.snapshots.emulated_indices and len(self.snapshots) < count:
            laplace = modes.laplace.with_power(0.5)
            self._add_snapshots(laplace.sample(count, context.streams.surrogate))
        super()._cover_posterior(modes)

    def build_surrogate(self) -> ModelSurrogate:
        """Return the surrogate, which is valid only near the modes if it has an emulator."""
        if reason := self.snapshots.size_violation:
            self._context.recorder.add_note(f"No model has its own surrogate, because {reason}.")
            raise InsufficientSnapshots(reason)
        surrogate, full = super().build_surrogate(), self._context.full
        if not self._is_audited:
            z, self._is_audited = surrogate.modes.optima[0].z, True
            require_repeatable(full, z, full.compute_residuals(z[None])[0])
        why = f"{self.snapshots.describe_parts()} passed the accuracy check"
        surrogate = replace(surrogate, choice=Choice("reduced", why))
        if not self.snapshots.emulated_indices:
            return surrogate
        bounded = full.truncate_tails(surrogate.modes.laplace.means)
        misfit = partial(compute_unrounded_misfit, bounded, emulated=surrogate.posterior)
        return replace(surrogate, reference_misfit=misfit)
