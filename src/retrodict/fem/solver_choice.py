"""The default linear solver of a balance law, and what multigrid needs to know of its unknowns."""

import numpy as np

from retrodict.fem.flux_checks import build_rigid_motions
from retrodict.fem.space import FunctionSpace
from retrodict.numerics.arrays import Floats
from retrodict.numerics.complex_lu import choose_complex_solver
from retrodict.numerics.linear import SolverChoice


def choose_solver(space: FunctionSpace) -> SolverChoice:
    """Return the default `solver`. Complex equations are indefinite, so never get multigrid."""
    if not space.complex_names:
        return None
    imaginary_labels = [
        space.labels[i] for k in space.complex_names for i in space.unknowns[k].indices[1].flat
    ]
    mask = np.zeros(space.state_size, bool)
    mask[np.concatenate([space.dofs_by_component[label] for label in imaginary_labels])] = True
    mask[space.basis.N :] = [outflow.unknown in imaginary_labels for outflow in space.outflows]
    return choose_complex_solver(mask)


def build_near_null_space(space: FunctionSpace) -> Floats | None:
    """Return the rigid motions as columns if the only unknown is a real 3-D vector, else None."""
    name, *others = space.names
    if others or space.complex_names or space.unknowns[name].shape != (3,):
        return None
    motions = build_rigid_motions(space.scalar_basis.doflocs)
    columns = np.zeros((space.state_size, len(motions)))
    columns[space.dofs_by_unknown[name]] = motions.reshape(len(motions), -1).T
    return columns
