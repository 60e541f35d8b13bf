"""A vertical slice of a geothermal reservoir: its natural state, and then two years of production.

The set-up is that of de Beer et al. (2025), "Ensemble Kalman inversion for geothermal reservoir
modelling", Geophysical Journal International 241, 580–605.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import ndtr

import retrodict as rd
from retrodict.examples.common import validate_cells, validate_counts

SIZE, THICKNESS, WEEK = 1500.0, 60.0, 7 * 86400.0  # m, m, s
END = 104 * WEEK
WELL_POSITIONS, FEED_DEPTH, WELL_RATE = np.array([200.0, 475, 750, 1025, 1300]), 500.0, 2.0
FEED_POINTS = np.column_stack([WELL_POSITIONS, np.full(5, -FEED_DEPTH)])
TEMPERATURE_POINTS = [(x, -depth) for depth in range(300, 1301, 200) for x in WELL_POSITIONS]
READING_TIMES = WEEK * np.arange(0, 53, 13)
UPFLOW_ENTHALPY, HEAT_FLUX = 1.5e6, 0.2  # J/kg, W/m²
FORECAST_TIMES = WEEK * np.arange(65, 105, 13)
MIN_PRESSURE = 2e5  # Pa; a well in tight rock cannot hold its rate
NOISE_SD = {"temperature": 5.8, "pressure": 2.63e5, "enthalpy": 2.83e4}
TRUTH = {"porosity": 0.1, "upflow": 0.15}
CLAY_BASE, CLAY_BASE_SD = 350.0, 80.0  # depth in m
ROCK_LOG_K, CLAY_LOG_K, MIN_LOG_K, LOG_K_SD = -14.0, -16.5, -17.3, 0.5
CORRELATION_LENGTHS = (3000.0, 600.0)  # m, across and down


def compute_permeability(log_k: Any) -> Any:
    return 10**log_k


def compute_production_rate(t: Any) -> Any:
    return -WELL_RATE * (t >= 0)


def build_slice_grid(cells: int) -> "rd.fvm.Grid":
    """Return the slice in `cells` × `cells` equal cells, with z = 0 at the surface."""
    edges = np.linspace(0, SIZE, cells + 1)
    return rd.fvm.build_grid(x=edges, y=THICKNESS, z=edges - SIZE)


def build_slice_model(
    grid: "rd.fvm.Grid", steps: int = 24, min_pressure: float | None = None
) -> "rd.fvm.VolumeModel":
    """Return the model of the 80 data, from `log_k` (log₁₀ m²), `porosity` and `upflow` (kg/s).

    `grid` has an odd number of columns. `min_pressure` is that of the wells.
    """
    depth, base_x = -grid.centres[:, 1], grid.boundaries["z_min"].centres[:, 0]
    is_upflow = np.isclose(base_x, SIZE / 2)
    return rd.fvm.build_reservoir(
        grid,
        permeability=compute_permeability,
        porosity="porosity",
        fields=["log_k"],
        fixed={"z_max": {"pressure": 1e5, "temperature": 20}},
        heat_flux={"z_min": HEAT_FLUX * ~is_upflow},
        wells=[
            rd.fvm.Well("upflow", points=[SIZE / 2, -SIZE], enthalpy=UPFLOW_ENTHALPY),
            rd.fvm.Well(compute_production_rate, points=FEED_POINTS, min_pressure=min_pressure),
        ],
        initial={"pressure": 1e5 + 9.8e3 * depth, "temperature": 20 + 0.1 * depth},
        from_steady=True,
        time=rd.Time(END, steps),
        times=READING_TIMES,
        sensors={
            "temperature": rd.fvm.Sensor(
                "temperature", points=TEMPERATURE_POINTS, times=0, interpolate=True
            ),
            "pressure": rd.fvm.Sensor("pressure", points=FEED_POINTS),
            "enthalpy": rd.fvm.Sensor("flowing_enthalpy", points=FEED_POINTS),
        },
    )


def limit_log_permeability(log_k: Any) -> Any:
    """Return `log_k` above a smooth floor. Under a tighter cap, water's range would be exceeded."""
    return MIN_LOG_K + np.logaddexp(0, 4 * (log_k - MIN_LOG_K)) / 4


def build_permeability_prior(grid: "rd.fvm.Grid") -> "rd.Matern":
    """Return the field of log₁₀ k, with the mean and sd of a clay cap whose base is uncertain."""
    depth = -grid.centres[:, 1].reshape(grid.shape)
    clay_probability = ndtr((CLAY_BASE - depth) / CLAY_BASE_SD)
    contrast = CLAY_LOG_K - ROCK_LOG_K
    return rd.Matern(
        grid.axes,
        mean=ROCK_LOG_K + contrast * clay_probability,
        sd=np.sqrt(LOG_K_SD**2 + contrast**2 * clay_probability * (1 - clay_probability)),
        length=CORRELATION_LENGTHS,
        transform=limit_log_permeability,
    )


def _build_forecast(model: "rd.fvm.VolumeModel", quantity: str) -> "rd.Forecast":
    """Return the forecast of `quantity` at the wells, through the second year."""
    later = model.observing(rd.fvm.Sensor(quantity, points=FEED_POINTS), times=FORECAST_TIMES)

    def predict_wells(weeks: Any, **parameters: Any) -> Any:
        return later(**parameters)

    return rd.Forecast(predict_wells, {"weeks": FORECAST_TIMES / WEEK})


def geothermal_slice(
    seed: int = 0, cells: int = 11, data: Mapping[str, Any] | None = None
) -> "rd.Problem":
    """Infer a reservoir's `log_k`, `porosity` and `upflow` from 80 measurements in five wells.

    The forecasts are the wells' pressure and flowing enthalpy in the second year of production.
    `cells` is the odd number of cells along each side; the published inversion has 25. `data` has
    "temperature" in °C at `TEMPERATURE_POINTS`, and "pressure" in Pa and "enthalpy" in J/kg, each
    of shape (times, wells). By default `seed` draws the true field and the noise.
    """
    seed, cells = validate_counts(seed, "seed", minimum=0), validate_cells(cells, minimum=7)
    if cells % 2 == 0:
        raise rd.InputError(f"cells must be odd, to put the upflow in the middle, not {cells}.")
    grid = build_slice_grid(cells)
    field = build_permeability_prior(grid)
    model = build_slice_model(grid, min_pressure=MIN_PRESSURE).with_warm_start(
        log_k=field.mean, **TRUTH
    )
    if data is None:
        rng = np.random.default_rng([seed, 1])
        exact = model(log_k=field.sample(seed=seed), **TRUTH)
        data = {name: rng.normal(exact[name], sd) for name, sd in NOISE_SD.items()}
    return rd.Problem(
        model,
        {"log_k": field, "porosity": rd.Uniform(0.05, 0.2), "upflow": rd.Uniform(0.1, 0.2)},
        data,
        {name: rd.GaussianNoise(sd=sd) for name, sd in NOISE_SD.items()},
        forecasts={
            "later_pressure": _build_forecast(model, "pressure"),
            "later_enthalpy": _build_forecast(model, "flowing_enthalpy"),
        },
    )
