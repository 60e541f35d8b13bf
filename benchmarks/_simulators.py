"""Black boxes in NumPy and SciPy alone, so that the peers' environment can run them too."""

import numpy as np
from scipy.interpolate import NdBSpline, make_interp_spline
from scipy.linalg import cho_solve_banded, cholesky_banded, expm


def round_to_five_digits(values):
    return np.array([float(f"{value:.4e}") for value in values])


class SplineTable:
    """A quintic spline through outputs on a grid of two parameters."""

    def __init__(self, first, second, outputs):
        along_first = make_interp_spline(first, outputs, k=5)
        along_both = make_interp_spline(second, along_first.c.swapaxes(0, 1), k=5)
        self.spline = NdBSpline((along_first.t, along_both.t), along_both.c.swapaxes(0, 1), 5)

    def __call__(self, x):
        return round_to_five_digits(self.spline(x))


def simulate_reactor(k, energy):
    """Return B and C in the network D ← A ⇌ B → C, hourly for 8 hours at three temperatures.

    k: the rates of A → B, B → A, B → C and A → D at 350 K, per hour.
    energy: their activation energies, in kJ/mol.
    """
    concentrations = []
    for kelvin in (335, 350, 365):
        ab, ba, bc, ad = k * np.exp(energy / 8.314e-3 * (1 / 350 - 1 / kelvin))
        hourly_propagator = expm(np.array([[-ab - ad, ba, 0], [ab, -ba - bc, 0], [0, bc, 0]]))
        amounts = np.array([1.0, 0, 0])
        for _ in range(8):
            amounts = hourly_propagator @ amounts
            concentrations.append(amounts[1:])
    return np.ravel(concentrations)


def _compute_cell_centres(columns, rows):
    """Return the centres, in metres, of equal cells over 2 km × 1 km."""
    x, y = (np.arange(columns) + 0.5) * 2000 / columns, (np.arange(rows) + 0.5) * 1000 / rows
    return np.stack(np.meshgrid(x, y, indexing="ij"), axis=-1).reshape(-1, 2)


def _compute_correlation(first_points, second_points):
    return np.exp(-np.linalg.norm(first_points[:, None] - second_points, axis=-1) / 500)


class Aquifer:
    """20 steady heads between two rivers 10 m apart in level, with recharge and two wells.

    The log of the transmissivity over 100 m²/day is kriged from 10 × 5 pilot points.
    """

    COLUMNS, ROWS = 28, 14

    def __init__(self):
        cells, points = _compute_cell_centres(self.COLUMNS, self.ROWS), _compute_cell_centres(10, 5)
        self.covariance = _compute_correlation(points, points)
        self.kriging = np.linalg.solve(self.covariance, _compute_correlation(points, cells)).T
        index = np.arange(len(cells)).reshape(self.COLUMNS, self.ROWS)
        self.left_cells = np.concatenate([index[:-1].ravel(), index[:, :-1].ravel()])
        self.right_cells = np.concatenate([index[1:].ravel(), index[:, 1:].ravel()])
        self.banks = np.concatenate([index[0], index[-1]])
        self.levels = np.repeat([10.0, 0.0], self.ROWS)
        self.inflow = np.full(len(cells), 2000 / len(cells))  # m³/day
        self.inflow[[index[8, 9], index[19, 4]]] -= [500, 700]
        self.boreholes = np.random.default_rng(0).choice(len(cells), 20, replace=False)

    def _solve_heads(self, logk):
        t = 100 * np.exp(self.kriging @ logk)
        faces = 2 / (1 / t[self.left_cells] + 1 / t[self.right_cells])
        bands, rhs = np.zeros((self.ROWS + 1, t.size)), self.inflow.copy()
        bands[0] = np.bincount(self.left_cells, faces, t.size) + np.bincount(
            self.right_cells, faces, t.size
        )
        bands[0, self.banks] += 2 * t[self.banks]
        bands[self.right_cells - self.left_cells, self.left_cells] = -faces
        rhs[self.banks] += 2 * t[self.banks] * self.levels
        factor = cholesky_banded(bands, lower=True, check_finite=False), True
        return cho_solve_banded(factor, rhs, check_finite=False), factor, t, faces

    def __call__(self, logk):
        return self._solve_heads(logk)[0][self.boreholes]

    def adjoint(self, weights, logk):
        heads, factor, t, faces = self._solve_heads(logk)
        dual = cho_solve_banded(factor, np.bincount(self.boreholes, weights, t.size))
        across = (dual[self.left_cells] - dual[self.right_cells]) * (
            heads[self.right_cells] - heads[self.left_cells]
        )
        gradient = sum(
            np.bincount(side, across * faces**2 / (2 * t[side]), t.size)
            for side in (self.left_cells, self.right_cells)
        )
        gradient[self.banks] += (2 * t * dual)[self.banks] * (self.levels - heads[self.banks])
        return gradient @ self.kriging
