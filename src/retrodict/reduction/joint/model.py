"""The public class of a jointly reduced model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from retrodict.models.base import Capability
from retrodict.models.layout import Layout
from retrodict.reduction.base import ReducedModelBase
from retrodict.reduction.joint.parameters import Coordinates
from retrodict.reduction.parameter_maps import ProjectionMap, SubspaceMap
from retrodict.reduction.unsteady.model import ReducedTrajectory


@dataclass(frozen=True, eq=False, repr=False)
class JointModel(ReducedModelBase):
    """A reduced model that depends on its parameters only through a few coordinates v.

    `spectra` holds the singular values of both bases, and `errors` each reduction's estimated
    contribution to `model_error`.
    """

    capabilities = ReducedModelBase.capabilities | {Capability.REDUCED_PARAMETERS}

    parameter_map: SubspaceMap

    @classmethod
    def from_trajectory_model(
        cls, model: ReducedTrajectory, coordinates: Coordinates, errors: Mapping[str, float]
    ) -> Self:
        """Return `model` restricted to the subspace of `coordinates`, with the given `errors`."""
        return cls(
            ProjectionMap.from_coordinates(model.layout, coordinates),
            model.solver,
            model.output_map,
            model.state_map,
            spectra=model.spectra,
            errors=errors,
            unrestricted_notes=model.notes,
            full=model.full,
        )

    @property
    def coordinates(self) -> Coordinates:
        """The map from the parameters to v."""
        return self.parameter_map.coordinates

    @property
    def rank(self) -> int:
        """The number of directions in parameter space."""
        return self.parameter_map.sizes["rank"]

    @property
    def error(self) -> float:
        """The `model_error` estimated from held-out snapshots."""
        return float(np.linalg.norm([*self.errors.values()]))

    def with_layout(self, layout: Layout) -> Self:
        """Return the same model with its parameters in the order of `layout`."""
        if layout == self.layout:
            return self
        return replace(
            self,
            parameter_map=self.parameter_map.with_layout(layout),
            gradient_model=self.gradient_model and self.gradient_model.with_layout(layout),
        )
