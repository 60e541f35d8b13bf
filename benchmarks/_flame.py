"""The 2-D combustor as a program that needs only NumPy and SciPy.

Usage: _flame.py MATRICES INPUT OUTPUT. It reads lnA and E, and writes five significant digits.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from scipy.linalg.lapack import dgbtrf, dgbtrs

FUEL, POLE = 0.2, 0.24


def export_matrices(model, path):
    """Write the matrices of the example's model, R(u) = source + linear u + test f(state u)."""
    form = model.form
    (term,) = form.terms
    parts = form.source, form.linear, term.test[0], term.state[0], form.outputs, form.initial
    Path(path).write_bytes(pickle.dumps(parts))


def factorise_banded(matrix):
    entries = matrix.tocoo()
    width = np.abs(entries.row - entries.col).max()
    bands = np.zeros((3 * width + 1, matrix.shape[0]), order="F")
    bands[2 * width + entries.row - entries.col, entries.col] = entries.data
    lu, pivots, _ = dgbtrf(bands, width, width, overwrite_ab=True)
    return lambda rhs: dgbtrs(lu, width, width, rhs, pivots)[0]


def compute_outputs(matrices, lnA, E):
    """Return the outputs at (lnA, E), by damped Newton iteration from a cold start."""
    source, linear, test, state, observed, u = matrices

    def compute_residual_and_slope(u):
        w = state @ u
        rate = np.exp(lnA - E / (POLE - w))
        slope = rate * (FUEL - 2 * w - w * (FUEL - w) * E / (POLE - w) ** 2)
        return source + linear @ u + test @ (w * (FUEL - w) * rate), slope

    residual, slope = compute_residual_and_slope(u)
    for _ in range(100):
        solve = factorise_banded(linear + test.multiply(slope).tocsr() @ state)
        step = -solve(residual)
        if np.abs(step).max() < 1e-7:
            return observed @ (u + step)
        length = 1 / max(1, (state @ step / (0.9 * (POLE - state @ u))).max())
        for _ in range(20):
            trial = u + length * step
            residual, slope = compute_residual_and_slope(trial)
            if np.linalg.norm(solve(residual)) <= (1 - length / 4) * np.linalg.norm(step):
                break
            length /= 2
        u = trial
    raise ArithmeticError("Newton's method did not converge.")


def load_matrices(path):
    return pickle.loads(Path(path).read_bytes())


if __name__ == "__main__":
    np.savetxt(
        sys.argv[3],
        compute_outputs(load_matrices(sys.argv[1]), *np.loadtxt(sys.argv[2])),
        fmt="%.4e",
    )
