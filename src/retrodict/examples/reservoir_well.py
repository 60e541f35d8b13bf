"""A day's production from a well in a boiling reservoir, in SI units.

The reservoir and the well are those of problem 2b of the 1980 Geothermal Model Intercomparison
Study, with van Genuchten's relative permeabilities in place of Corey's.
"""

import numpy as np

import retrodict as rd
from retrodict.examples.common import validate_counts

DAY, THICKNESS, RATE, MIN_PRESSURE = 86400.0, 100.0, 16.7, 1e5
RING_EDGES = np.r_[0, np.geomspace(0.3, 1000, 24)]
STEP_TIMES = np.geomspace(5, DAY, 24)
READING_TIMES = STEP_TIMES[5:]  # from 42 s
NOISE_SD = {"pressure": 2e4, "enthalpy": 2e4}  # Pa, J/kg
TRUTH = {
    "porosity": 0.15,
    "permeability": 2.4e-13,
    "initial_pressure": 3e6,
    "initial_saturation": 0.35,
    "exponent": 0.75,
    "liquid_residual": 0.3,
    "gas_residual": 0.05,
}


def build_well_model() -> "rd.fvm.VolumeModel":
    """Return the model of the well's pressure and flowing enthalpy, from the names in `TRUTH`."""
    return rd.fvm.build_reservoir(
        rd.fvm.build_grid(r=RING_EDGES, z=THICKNESS),
        permeability="permeability",
        porosity="porosity",
        heat_capacity=2e6,
        conductivity=0,
        relative_permeability=rd.fvm.compute_van_genuchten_permeabilities,
        initial={"pressure": "initial_pressure", "saturation": "initial_saturation"},
        wells=rd.fvm.Well(-RATE, cells=0, min_pressure=MIN_PRESSURE),
        time=rd.Time(DAY, STEP_TIMES),
        times=READING_TIMES,
        sensors={
            "pressure": rd.fvm.Sensor("pressure", cells=0),
            "enthalpy": rd.fvm.Sensor("flowing_enthalpy", cells=0),
        },
    )


def geothermal_well_test(seed: int = 0) -> "rd.Problem":
    """Infer seven properties of a boiling reservoir from a well's pressure and flowing enthalpy.

    They are the porosity, the permeability, the initial pressure and steam saturation, and three
    parameters of van Genuchten's relative permeabilities. `seed` draws the noise.
    """
    rng = np.random.default_rng([validate_counts(seed, "seed", minimum=0), 1])
    model = build_well_model()
    prior = {
        "porosity": rd.Uniform(0.02, 0.3),
        "permeability": rd.LogUniform(1e-14, 1e-12),
        "initial_pressure": rd.Uniform(2e6, 4e6),
        "initial_saturation": rd.Uniform(0.05, 0.6),
        "exponent": rd.Uniform(0.4, 0.95),
        "liquid_residual": rd.Uniform(0, 0.5),
        "gas_residual": rd.Uniform(0, 0.2),
    }
    data = {name: rng.normal(exact, NOISE_SD[name]) for name, exact in model(**TRUTH).items()}
    noise = {name: rd.GaussianNoise(sd=sd) for name, sd in NOISE_SD.items()}
    return rd.Problem(model, prior, data, noise)
