"""Stellar occultation, as by GOMOS: profiles of gases from the spectra of a setting star."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

import retrodict as rd
from retrodict.examples.common import add_noise, validate_counts

EARTH_RADIUS, BOTTOM, TOP, CORRELATION_LENGTH = 6371.0, 10.0, 100.0, 15.0  # km
MIN_WAVELENGTH, MAX_WAVELENGTH = 250.0, 690.0  # nm
CM_PER_KM = 1e5
LOG_SD = {"o3": 0.7, "no2": 0.7, "no3": 0.7, "air": 0.2}
MAX_CROSS_SECTION = 1e-14  # cm², some 400 times the peak of NO₃
MAX_NEGATIVE_FRACTION = 0.05  # negative noise allowed in a table, relative to its peak


def compute_path_lengths(edges: Any) -> Any:
    """Return the chords in cm, shape (rays, layers), of rays tangent to each layer's middle."""
    tangent = (edges[1:] + edges[:-1])[:, None] / 2
    squares = (edges - tangent) * (2 * EARTH_RADIUS + edges + tangent)
    return 2 * CM_PER_KM * np.diff(np.sqrt(np.maximum(squares, 0)), axis=1)


def compute_typical_densities(km: Any) -> dict[str, Any]:
    """Return each gas's molecules per cm³ at the altitudes `km`, at night in middle latitudes."""

    def compute_layer(peak: float, height: float, below: float, above: float) -> Any:
        """Return a profile that peaks at `height`, with the scale heights `below` and `above`."""
        ends = below * np.exp((height - km) / below) + above * np.exp((km - height) / above)
        return peak * (below + above) / ends

    return {
        "o3": compute_layer(4.8e12, 22, 5, 5) + compute_layer(2e8, 90, 4, 4),
        "no2": compute_layer(2.5e9, 30, 7, 5),
        "no3": compute_layer(2e7, 39, 7, 5),
        "air": 3.3e19 * np.exp(-km / 6.9),
    }


def compute_rayleigh_cross_section(nm: Any) -> Any:
    """Return the scattering cross-section of air in cm² per molecule at `nm` (Nicolet 1984)."""
    microns = nm / 1000
    power = np.where(microns <= 0.55, 3.6772 + 0.389 * microns + 0.09426 / microns, 4.04)
    return 4.02e-28 / microns**power


def compute_smooth_cross_sections(nm: Any) -> dict[str, Any]:
    """Return synthetic cross-sections in cm² per molecule at the wavelengths `nm`, by gas.

    Their bands have approximately the positions, widths and strengths of the real ones.
    """

    def compute_band(peak: float, centre: float, width: float) -> Any:
        return peak * np.exp(-0.5 * ((nm - centre) / width) ** 2)

    def compute_ripple(depth: Any, period: float) -> Any:
        return 1 + depth * np.sin(2 * np.pi * nm / period)

    hartley = compute_band(1.14e-17, 255, 17.5) * compute_ripple(compute_band(0.3, 330, 12), 3.2)
    chappuis = (
        compute_band(4.2e-21, 590, 52) + compute_band(1e-21, 603, 9) + compute_band(6e-22, 573, 8)
    )
    continuum = compute_band(3e-18, 570, 55) * compute_ripple(0.3, 15)
    return {
        "o3": hartley + chappuis,
        "no2": (compute_band(5.8e-19, 400, 58) + compute_band(5e-20, 530, 55))
        * compute_ripple(compute_band(0.15, 450, 70), 8),
        "no3": continuum + compute_band(1.3e-17, 623, 3) + compute_band(2.15e-17, 662, 2),
        "air": compute_rayleigh_cross_section(nm),
    }


def _validate_table(name: str, table: Any) -> tuple[Any, Any]:
    """Return the two columns of `table`, sorted by wavelength and without duplicate rows."""
    try:
        columns: list[Any] = [np.ma.filled(np.ma.asarray(c, float), np.nan) for c in table]
        nm, cm2 = columns
    except (TypeError, ValueError):
        raise rd.InputError(
            f"{name} must be a pair of vectors, (wavelengths in nm, cross-sections in cm²), not "
            f"{table!r:.80}. Transpose a table that has one row for each wavelength."
        ) from None
    if nm.ndim != 1 or nm.shape != cm2.shape or len(np.unique(nm)) < 2:
        raise rd.InputError(
            f"{name} has wavelengths of shape {nm.shape} and cross-sections of shape {cm2.shape}. "
            "Give two vectors of one length, with two or more different wavelengths."
        )
    for i in np.flatnonzero(~np.isfinite([nm, cm2]).all(axis=0))[:1]:
        raise rd.InputError(
            f"{name} has {cm2[i]:g} cm² at {nm[i]:g} nm in row {i + 1}, but both must be finite. "
            "Leave that row out."
        )
    nm, cm2 = np.unique([nm, cm2], axis=1)
    for i in np.flatnonzero(np.diff(nm) == 0)[:1]:
        raise rd.InputError(
            f"{name} has both {cm2[i]:g} and {cm2[i + 1]:g} cm² at {nm[i]:g} nm. Keep one."
        )
    return nm, cm2


def _interpolate_table(gas: str, table: Any, wavelengths: Any) -> Any:
    """Validate the cross-section `table` of `gas`, and return its values at `wavelengths`."""
    if gas not in LOG_SD:
        raise rd.InputError(f"cross_sections names {gas!r}, but the gases are {', '.join(LOG_SD)}.")
    name = f"cross_sections[{gas!r}]"
    nm, cm2 = _validate_table(name, table)
    if not ((nm[0] <= wavelengths) & (wavelengths <= nm[-1])).any():
        raise rd.InputError(
            f"{name} spans the wavelengths {nm[0]:g} to {nm[-1]:g}, which hold none of the "
            f"instrument's, from {MIN_WAVELENGTH:g} to {MAX_WAVELENGTH:g} nm. "
            "Give wavelengths first, in nm."
        )
    if cm2.min() < -MAX_NEGATIVE_FRACTION * cm2.max():
        raise rd.InputError(
            f"{name} is {cm2.min():g} at {nm[cm2.argmin()]:g} nm, which is too far below zero to "
            "be noise. Give absolute cross-sections, without logarithms or marks for missing rows."
        )
    if cm2.max() > MAX_CROSS_SECTION:
        raise rd.InputError(
            f"{name} reaches {cm2.max():g}, which is too much for a molecule. Give cm² per "
            "molecule, with any factor such as 1e-20 multiplied in."
        )
    # A negative value would make a long path amplify the light without bound.
    return np.interp(wavelengths, nm, np.maximum(cm2, 0), left=0, right=0)


def occultation(
    seed: int = 0,
    noise_sd: float = 0.01,
    cross_sections: Mapping[str, Any] | None = None,
    data: Any = None,
    layers: int = 50,
    wavelengths: int = 1416,
) -> "rd.Problem":
    """Infer the densities of `o3`, `no2`, `no3` and `air`, in cm⁻³, from transmissions.

    The layers divide 10–100 km evenly. The data have a row for the ray that grazes the middle of
    each, from the lowest up, and a column for each wavelength, evenly from 250 to 690 nm. By
    default `seed` draws the noise, and the true profiles from the prior.

    cross_sections: for any of the gases, (wavelengths in nm, cm² per molecule) in place of the
        built-in curve. It is interpolated, and is zero outside its range and where noise has made
        it negative.
    """
    seed, layers = (
        validate_counts(seed, "seed", minimum=0),
        validate_counts(layers, "layers", minimum=2),
    )
    nm = np.linspace(
        MIN_WAVELENGTH, MAX_WAVELENGTH, validate_counts(wavelengths, "wavelengths", minimum=2)
    )
    tables = {} if cross_sections is None else cross_sections
    if not isinstance(tables, Mapping):
        raise rd.InputError(
            f"cross_sections must be like {{'o3': (wavelengths, values)}}, not {tables!r:.80}."
        )
    measured = {gas: _interpolate_table(gas, table, nm) for gas, table in tables.items()}
    sigma = np.array(
        [measured.get(gas, smooth) for gas, smooth in compute_smooth_cross_sections(nm).items()]
    )
    edges = np.linspace(BOTTOM, TOP, layers + 1)
    km, paths = (edges[1:] + edges[:-1]) / 2, compute_path_lengths(edges)

    def transmissions(o3: Any, no2: Any, no3: Any, air: Any) -> Any:
        columns = paths @ jnp.stack([o3, no2, no3, air], axis=1)
        return jnp.exp(-columns @ sigma)

    prior = {
        gas: rd.KernelField(
            km,
            mean=np.log(typical),
            sd=LOG_SD[gas],
            length=CORRELATION_LENGTH,
            kernel=2.5,
            log=True,
        )
        for gas, typical in compute_typical_densities(km).items()
    }
    model, noise = rd.Differentiable(transmissions), rd.GaussianNoise(sd=noise_sd)
    if data is None:
        # Each gas takes its own row, or all four would depart from their means alike.
        truth = {gas: prior[gas].sample(len(prior), seed)[i] for i, gas in enumerate(prior)}
        data = add_noise(model(**truth), noise.sd, seed)
    problem = rd.Problem(model, prior, data, noise)
    if problem.data.shape != (layers, len(nm)):
        raise rd.InputError(
            f"data has shape {problem.data.shape}, but must have shape {(layers, len(nm))}: a row "
            "for each of the `layers`, and a column for each of the `wavelengths`."
        )
    return problem
