"""The public class of a transient reduced model."""

from dataclasses import dataclass, replace

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.reduction.base import ReducedModelBase
from retrodict.reduction.unsteady.arrays import drop_tail_modes
from retrodict.reduction.unsteady.solver import TransientSolver


@dataclass(frozen=True, eq=False, repr=False)
class ReducedTrajectory(ReducedModelBase):
    """The result of `rd.reduce` for a transient model. Its final state is `basis @ a`."""

    solver: TransientSolver

    def estimate_truncation_errors(self, x: Floats) -> Floats:
        """Return the relative output change at each row of `x` without the last tenth of modes."""
        coarse_solver = replace(self.solver, projection=drop_tail_modes(self.solver.projection))
        y, coarse_y = (
            self.compute_outputs(x),
            replace(self, solver=coarse_solver).compute_outputs(x),
        )
        return np.linalg.norm(y - coarse_y, axis=1) / np.maximum(np.linalg.norm(y, axis=1), 1e-300)
