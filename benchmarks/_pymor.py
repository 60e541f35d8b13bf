"""The peer: a hyper-reduced combustor as a pyMOR operator, solved by pyMOR's Newton solver.

It is tuned as far as pyMOR's options go: dense NumPy arrays, a hand-written Jacobian, no logging,
no condition estimate, and no line search unless the plain iteration fails.
"""

import numpy as np
import scipy.sparse as sp
from pymor.algorithms.ei import deim
from pymor.algorithms.pod import pod
from pymor.bindings.scipy import ScipyLUSolveSolver
from pymor.core.exceptions import InversionError
from pymor.core.logger import set_log_levels
from pymor.operators.interface import Operator
from pymor.operators.numpy import NumpyMatrixOperator
from pymor.parameters.base import Mu
from pymor.solvers.newton import NewtonSolver
from pymor.vectorarrays.numpy import NumpyVectorSpace

from retrodict.examples.combustor import FUEL, POLE

set_log_levels({"pymor": "ERROR"})


def compute_reaction(u, lnA, E):
    return u * (FUEL - u) * np.exp(lnA - E / (POLE - u))


class Combustor(Operator):
    """a ↦ A a + E f(w + D a)."""

    linear = False

    def __init__(self, A, E, D, w, solver=None, name=None):
        self.__auto_init(locals())
        self.source = self.range = NumpyVectorSpace(len(A))
        self.parameters_own = {"x": 2}

    def apply(self, U, mu=None):
        a = U.to_numpy()[:, 0]
        value = self.A @ a + self.E @ compute_reaction(self.w + self.D @ a, *mu["x"])
        return self.range.make_array(value[:, None])

    def jacobian(self, U, mu=None):
        u, (lnA, E) = self.w + self.D @ U.to_numpy()[:, 0], mu["x"]
        gap = POLE - u
        slope = np.exp(lnA - E / gap) * (FUEL - 2 * u - u * (FUEL - u) * E / gap**2)
        return NumpyMatrixOperator(self.A + (self.E * slope) @ self.D)


class PeerModel:
    """Solves source + operator(a) = 0 from a given guess, and returns the outputs."""

    def __init__(self, operator, source, output_offset, outputs, tolerance):
        self.operator, self.output_offset, self.outputs = operator, output_offset, outputs
        self.rhs = operator.range.make_array(-source[:, None])
        # Ending on the residual saves the Newton step that ending on the update would add.
        options = {"error_measure": "residual", "rtol": 0, "maxiter": 20}
        options["atol"] = tolerance * np.linalg.norm(source)
        options["jacobian_solver"] = ScipyLUSolveSolver(check_finite=False, check_cond=False)
        self.solvers = [NewtonSolver(relax=relax, **options) for relax in (1.0, "armijo")]

    def __call__(self, x, guess):
        start = self.operator.source.make_array(guess[:, None])
        for solver in self.solvers:
            try:
                a = solver.solve(self.operator, self.rhs, mu=Mu(x=x), initial_guess=start)
            except InversionError:
                continue
            return self.output_offset + self.outputs @ a.to_numpy()[:, 0]
        return np.full(len(self.output_offset), np.nan)


def build_from_reduced_model(model):
    """Return pyMOR's solver for the arrays and tolerance of the reduced `model`."""
    projection, output_map = model.solver.projection, model.output_map
    (term,) = projection.terms
    operator = Combustor(projection.linear, term.test[:, 0], term.state[0], term.offset[0])
    return PeerModel(
        operator, projection.source, output_map.offset, output_map.matrix, model.solver.tolerance
    )


def build_peer_model(full, x, states, modes=40, points=50):
    """Return pyMOR's POD–DEIM model of `states` (one per row of `x`), and their coefficients."""
    form, (term,) = full.form, full.form.terms
    (to_points,), (integrate,) = term.state, term.test
    mean, mass = states.mean(axis=1), NumpyMatrixOperator(sp.csc_matrix(full.mass))
    centred = NumpyVectorSpace.from_numpy(states - mean[:, None])
    basis = pod(centred, product=mass, modes=modes, rtol=1e-9)[0].to_numpy()
    values = NumpyVectorSpace.from_numpy(compute_reaction(to_points @ states, *x.T))
    rows, collateral, _ = deim(values, modes=points, rtol=1e-9)
    collateral = collateral.to_numpy()
    operator = Combustor(
        basis.T @ (form.linear @ basis),
        basis.T @ (integrate @ collateral) @ np.linalg.inv(collateral[rows]),
        to_points[rows] @ basis,
        to_points[rows] @ mean,
    )
    source = basis.T @ (form.source + form.linear @ mean)
    model = PeerModel(operator, source, form.outputs @ mean, form.outputs @ basis, 1e-9)
    return model, (full.mass @ centred.to_numpy()).T @ basis


def build_guess_function(x, coefficients):
    """Return a linear extrapolator from the nearest point of the square grid `x`."""
    count = round(len(x) ** 0.5)
    low, step = x[0], (x[-1] - x[0]) / (count - 1)
    table = coefficients.reshape(count, count, -1)
    slopes = np.stack(np.gradient(table, axis=(0, 1), edge_order=2), axis=2)

    def predict_coefficients(point):
        grid_position = (point - low) / step
        i, j = nearest = np.rint(grid_position).astype(int)
        return table[i, j] + (grid_position - nearest) @ slopes[i, j]

    return predict_coefficients
