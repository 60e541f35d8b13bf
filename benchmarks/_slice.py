"""The truth and the prior of the geothermal slice of de Beer et al. (2025)."""

import numpy as np
from _intercomparison import read_columns

import retrodict as rd

TRUE_POROSITY, TRUE_UPFLOW = 0.1, 0.149415
SHALLOW_DEPTH = 60.0
# For each zone: the range of the field's sd, its thresholds, and the lowest log₁₀ k.
SHALLOW_ZONE = (0.5, 1.0), [-1.5, -0.5, 0.5, 1.5], -15
CLAY_ZONE = (0.5, 1.0), [-0.5, 0.5], -17
DEEP_ZONE = (0.75, 1.25), [-1.5, -0.5, 0.5, 1.5], -15


def read_truth(directory, grid):
    """Return the true parameters and the natural temperature, on the 35 × 35 `grid`."""
    cells = read_columns(directory / "truth_cells.csv")
    order = np.argsort(grid.find_cells(np.c_[cells["x_m"], -cells["depth_m"]]))
    log_k, temperature = (
        cells[name][order].reshape(grid.shape)
        for name in ("log10_permeability_m2", "natural_temperature_C")
    )
    return {"log_k": log_k, "porosity": TRUE_POROSITY, "upflow": TRUE_UPFLOW}, temperature


def sample_zone(grid, rng, zone):
    """Return log₁₀ k from a thresholded Matérn field with ν = 1."""
    sd_range, thresholds, lowest = zone
    lengths = np.array([rng.uniform(1000, 2000), rng.uniform(200, 500)])
    field = rd.Matern(
        grid.axes,
        sd=rng.uniform(*sd_range),
        length=np.sqrt(8) * lengths,
        robin=1 / (1.42 * np.sqrt(lengths.prod())),
        rescale=False,
    )
    return lowest + 0.5 * np.searchsorted(thresholds, field.sample(seed=int(rng.integers(2**31))))


def sample_parameters(grid, rng):
    """Return one draw of the published prior."""
    x, z = grid.axes
    covariance = 80**2 * np.exp(-((x - x[:, None]) ** 2) / (2 * 500**2))
    clay_base = rng.multivariate_normal(np.full(len(x), 350.0), covariance, method="eigh")
    shallow, clay, deep = (sample_zone(grid, rng, k) for k in (SHALLOW_ZONE, CLAY_ZONE, DEEP_ZONE))
    log_k = np.where(-z < SHALLOW_DEPTH, shallow, np.where(-z < clay_base[:, None], clay, deep))
    return {"log_k": log_k, "porosity": TRUE_POROSITY, "upflow": rng.uniform(0.1, 0.2)}
