"""Measured data from their own files, with unknown noise, against the published fits."""

import pytest
from paths import DATA_DIRECTORY, needs_reference_data

import retrodict as rd

pytestmark = needs_reference_data

MODELS = '''
import numpy as np
from scipy.special import erfc, erfcx, exp1

NODES, WEIGHTS = np.polynomial.legendre.leggauss(48)
NODES, WEIGHTS = (NODES[:, None] + 1) / 2, WEIGHTS / 2


def theis(k, storage, time, radius, rate, thickness):
    return rate / (4 * np.pi * k * thickness) * exp1(radius**2 * storage / (4 * k * time))


def hantush(k, storage, c, time, radius, rate, thickness):
    start = np.log(radius**2 * storage / (4 * k * time))
    y = np.exp(start + (4 - start) * NODES)
    well = (4 - start) * (WEIGHTS @ np.exp(-y - radius**2 / (4 * k * thickness * c * y)))
    return rate / (4 * np.pi * k * thickness) * well


def sand(v, D, time, x):
    ahead, behind = (x - v * time) / np.sqrt(4 * D * time), (x + v * time) / np.sqrt(4 * D * time)
    rest = np.sqrt(v**2 * time / np.pi / D) - (1 + v * x / D + v**2 * time / D) * erfcx(behind) / 2
    return erfc(ahead) / 2 + rest * np.exp(-(ahead**2))


def loam(beta, omega, T, v, R, pulse, D=15.5):
    """From the Laplace transform, by a Fourier series."""
    period, shift = 60.0, 0.15
    s = shift + 2j * np.pi / period * np.arange(600)[:, None]
    q = s * R[0] * (beta + omega * (1 - beta) / ((1 - beta) * R[0] * s + omega))
    P = 30 * v[0] / D
    transform = np.exp(P / 2 * (1 - np.sqrt(1 + 4 * q / P))) * (1 - np.exp(-s * pulse[0])) / s
    transform[0] /= 2
    return 2 / period * (transform * np.exp(s * T)).real.sum(axis=0)
'''
NOISE = '[noise]\nsd = { prior = "loguniform", low = 1e-4, high = 1 }\n'


def invert_project(directory, model, fit, tables, noise=NOISE):
    """Invert a project whose priors span three decades around `fit`, and return its summary."""
    (directory / "models.py").write_text(MODELS)
    priors = "".join(
        f'{name} = {{ prior = "uniform", low = 0, high = 1 }}\n'
        if name == "beta"
        else f'{name} = {{ prior = "loguniform", low = {value / 20}, high = {value * 50} }}\n'
        for name, value in fit.items()
    )
    text = f'[model]\npython = "models.py:{model}"\n[parameters]\n{priors}{tables}{noise}'
    (directory / "problem.toml").write_text(text)
    return rd.invert(rd.read_problem(directory / "problem.toml"), seed=0).summary


def assert_intervals_contain(summary, fit):
    for name, published in fit.items():
        assert summary["parameters"][name]["q05"] < published < summary["parameters"][name]["q95"]


def format_well_tables(files, rate, thickness, day=1):
    return "".join(
        f'[[data]]\nfile = "{DATA_DIRECTORY}/pumping_tests/{name}.txt"\nobserved = 2\nscale = -1\n'
        f"inputs.time = {{ column = 1, scale = {1 / day} }}\n"
        f"constants = {{ radius = {radius}, rate = {rate}, thickness = {thickness} }}\n"
        for name, radius in files.items()
    )


KORENDIJK = format_well_tables({"piezometer_h30": 30, "piezometer_h90": 90}, 788, 7, 1440)
SIOUX = format_well_tables(
    {"sioux100": 30.48, "sioux200": 60.96, "sioux400": 121.92}, 6605.754, 15.24
)
DALEM = format_well_tables({f"dalem_p{radius}": radius for radius in (30, 60, 90, 120)}, 761, 37)


@pytest.mark.slow_cases("Dalem")
@pytest.mark.parametrize(
    ("model", "tables", "fit", "rmse"),
    [
        ("theis", SIOUX, {"k": 282.8, "storage": 4.2084e-3}, 0.003974),
        ("hantush", DALEM, {"k": 45.332, "storage": 4.762e-5, "c": 331.2}, 0.005917),
    ],
    ids=["Sioux Flats", "Dalem"],
)
def test_pumping_tests(tmp_path, model, tables, fit, rmse):
    assert_intervals_contain(invert_project(tmp_path, model, fit, tables), fit | {"noise_sd": rmse})


@pytest.mark.slow
def test_oude_korendijk_has_correlated_residuals(tmp_path):
    fit = {"k": 66.09, "storage": 2.541e-5}
    uncorrelated = invert_project(tmp_path, "theis", fit, KORENDIJK)
    assert_intervals_contain(uncorrelated, fit | {"noise_sd": 0.05006})
    assert abs(uncorrelated["parameters"]["k"]["sd"] / 1.65 - 1) < 0.2
    assert any("correlated" in warning for warning in uncorrelated["warnings"])

    noise = NOISE + 'correlation_time = { prior = "lognormal", median = 3, sigma = 1.5 }\n'
    correlated = invert_project(tmp_path, "theis", fit, KORENDIJK, noise)
    assert correlated["parameters"]["k"]["sd"] > 1.3 * uncorrelated["parameters"]["k"]["sd"]


@pytest.mark.slow_cases("11-fit0", "17-fit1")
@pytest.mark.parametrize(
    ("depth", "fit"),
    [
        (11, {"v": 2.451, "D": 0.154}),
        (17, {"v": 2.513, "D": 0.1264}),
        (23, {"v": 2.506, "D": 0.1103}),
    ],
)
def test_the_sand_column(tmp_path, depth, fit):
    tables = (
        f'[data]\nfile = "{DATA_DIRECTORY}/tracer_column/sand_saturated.csv"\n'
        f"where = {{ depth_cm = {depth} }}\n"
        'observed = "relative_concentration"\ninputs = { time = "time", x = "depth_cm" }\n'
    )
    assert_intervals_contain(invert_project(tmp_path, "sand", fit, tables), fit)


@pytest.mark.slow_cases(
    "boron-v = 38.5, R = 3.9, pulse = 6.494-fit1", "tritium-v = 37.5, R = 1, pulse = 3.102-fit0"
)
@pytest.mark.parametrize(
    ("tracer", "constants", "fit"),
    [
        (
            "tritium",
            "v = 37.5, R = 1, pulse = 3.102",
            {"D": 15.57, "beta": 0.8227, "omega": 0.8705},
        ),
        ("boron", "v = 38.5, R = 3.9, pulse = 6.494", {"beta": 0.578, "omega": 0.7}),
    ],
)
def test_the_clay_loam_column(tmp_path, tracer, constants, fit):
    tables = (
        f'[data]\nfile = "{DATA_DIRECTORY}/tracer_column/glendale_{tracer}.csv"\nobserved = 2\n'
        f'inputs = {{ T = "pore_volumes" }}\nconstants = {{ {constants} }}\n'
    )
    assert_intervals_contain(invert_project(tmp_path, "loam", fit, tables), fit)
