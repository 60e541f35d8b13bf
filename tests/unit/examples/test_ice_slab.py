"""The ice sheet's example: its table of velocities, its forecast and its arguments."""

import re
import shutil

import numpy as np
import pytest
from paths import ROOT

import retrodict as rd
from retrodict.examples import ice_flow, ice_slab

DATA_DIRECTORY = ROOT.parent / "shared" / "data"
REFERENCE_PATH = DATA_DIRECTORY / "ismip_hom" / "experiment_C_surface_oga1.csv"
PINE_ISLAND_PATH = DATA_DIRECTORY / "pine_island" / "pine_island.npz"
HEADER = "L_km,x_over_L,y_over_L,vx_m_a,vy_m_a,vz_m_a\n"


def write_table(tmp_path, rows):
    (path := tmp_path / "surface.csv").write_text(HEADER + rows)
    return path


def test_a_table_gives_the_stakes_and_the_outflow_is_that_of_a_uniform_slab(tmp_path):
    path = write_table(tmp_path, "5,0,0,1,2,0\n20,0.25,0.5,16,0.1,0\n20,1,0.5,17,-0.2,0\n")
    problem = rd.examples.ice_sheet(cells=2, friction_cells=2, velocities=path, noise_sd=1e-6)
    np.testing.assert_allclose(problem.data, [16, 0.1, 17, -0.2], atol=1e-5)
    stress = 910 * 9.81e-3 * 1000 * np.tan(np.radians(0.1))  # kPa, on a friction of 1 kPa a/m
    mean_speed = stress + 2e-7 / 5 * stress**3 * 1000
    state = problem.model.state(log_beta=np.zeros(9))
    outflow = problem.forecasts["outflow"]({}, state)
    assert outflow == pytest.approx(mean_speed * 1000 * 20e3 / 1e9, rel=2e-3)


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ("5,0,0,1,2,0\n", {}, "no row whose L_km is 20"),
        ("20,0,500,1,2,0\n", {}, "y_over_L = 500"),
        ("20,0,0,1,2,0\n20,0,0.5,fast,2,0\n", {}, "surface.csv.*3"),
        ("20,0,0,1,2,0\n", {"physics": "shallow"}, "'stokes' or 'first-order', not 'shallow'"),
        ("20,0,0,1,2,0\n", {"friction_cells": 1.5}, "friction_cells must be"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, rows, arguments, message):
    with pytest.raises(rd.InputError, match=message):
        rd.examples.ice_sheet(cells=2, velocities=write_table(tmp_path, rows), **arguments)


@pytest.mark.slow
def test_the_default_data_are_those_of_the_true_friction_and_of_another_solver():
    problem = rd.examples.ice_sheet(noise_sd=1e-6)
    assert problem.joint.dim == 441
    truth = ice_flow.compute_ismip_log_beta(problem.prior["log_beta"].sites.points, ice_slab.LENGTH)
    assert 1e-4 < np.abs(problem.model(log_beta=truth) - problem.data).max() < 0.2
    if REFERENCE_PATH.exists():
        reference = rd.examples.ice_sheet(velocities=REFERENCE_PATH, noise_sd=1e-6)
        np.testing.assert_allclose(problem.data, reference.data, atol=0.1)


@pytest.mark.study
@pytest.mark.skipif(not PINE_ISLAND_PATH.exists(), reason="the data of Pine Island are absent")
def test_the_pine_island_tutorial_gives_the_stated_flux(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PINE_ISLAND_PATH, tmp_path)
    page, variables = (ROOT / "docs" / "tutorials" / "pine-island.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), variables)
    flux, flux_sd = map(float, re.search(r"\*\*([\d.]+) ± ([\d.]+) Gt", page).groups())
    assert variables["flux"] == pytest.approx(flux, abs=flux_sd / 4)
    assert variables["flux_sd"] == pytest.approx(flux_sd, rel=0.1)
