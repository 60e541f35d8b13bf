"""Single solves of several models in turn, with snapshots of those that are equations."""

from copy import copy
from typing import TYPE_CHECKING, cast

import numpy as np

from retrodict.evaluation.blackbox_solver import BlackBoxSolver
from retrodict.evaluation.equation_solver import EquationSolver
from retrodict.evaluation.forward_model import NOT_FINITE, SolveFailure
from retrodict.evaluation.requests import PartSnapshotRequest, Request
from retrodict.models.blackbox import ExtraOutputs
from retrodict.numerics.arrays import Floats

if TYPE_CHECKING:
    from retrodict.models.composite.joined import JoinedBlackBox


class JoinedSolver(BlackBoxSolver):
    """The `PointSolver` of a `JoinedBlackBox`, which also accepts a `PartSnapshotRequest`."""

    def solve_row(
        self, request: Request, x: Floats, guess: Floats | None, extras: ExtraOutputs
    ) -> Floats | SolveFailure:
        """Return the row of `request` at `x`, or the failure. Each part is solved once."""
        if not isinstance(request, PartSnapshotRequest):
            return super().solve_row(request, x, guess, extras)
        model, rows, outputs = self._model, [], {}
        for index, layout, part_request in request.parts:
            part = model.parts[index]
            solver = EquationSolver(part.model, layout, part.target.schema.data.shape, None)
            part_x = x[self._layout.get_entries(layout.shapes)]
            with part.target.name_errors():
                row = solver.solve_row(part_request, part_x, None, {})
            if isinstance(row, SolveFailure):
                return row
            rows.append(row)
            outputs[index] = part_request.select_outputs(row[None])[0]
            if not np.isfinite(outputs[index]).all():
                return NOT_FINITE
        remaining_solver = copy(self)
        remaining_solver._model = cast("JoinedBlackBox", model).with_known_outputs(outputs)
        y = remaining_solver._compute_outputs(x, extras)
        return y if isinstance(y, SolveFailure) else np.concatenate([y, *rows])
