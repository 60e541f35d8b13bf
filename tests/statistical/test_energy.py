"""The Hamiltonian in `sample_stats`, whose distribution is known for any posterior."""

import numpy as np
import pytest
from monte_carlo import assert_moments
from problems import make_problem

import retrodict as rd
from retrodict.sampling.runners.nuts import NutsChains
from retrodict.sampling.runners.staged import KernelChains

DIMENSION = 3
pytestmark = pytest.mark.usefixtures("without_reports")


def build_problem(method):
    """Return a nonlinear problem whose parameters are their own whitened coordinates."""
    model = rd.BlackBox(lambda x: x + 0.2 * x**3, jacobian=lambda x: np.diag(1 + 0.6 * x**2))
    model = rd.Differentiable(model.fn) if method == "nuts" else model
    return make_problem(model, {"x": rd.Normal(np.zeros(DIMENSION), 1)}, [0.5, -1, 2], 0.7)


@pytest.mark.parametrize("method", ["split-hmc", pytest.param("nuts", marks=pytest.mark.slow)])
def test_the_kinetic_energy_is_half_a_chi_square(method):
    result = rd.invert(build_problem(method), method=method, seed=0)
    stats = result.groups["sample_stats"]
    potential = stats["misfit"] + (result.posterior["x"] ** 2).sum("x_dim_0") / 2
    kinetic = (stats["energy"] - potential).values
    assert kinetic.min() > 0
    assert_moments(kinetic, DIMENSION / 2, DIMENSION / 2, kurtosis=3 + 12 / DIMENSION)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["split-hmc", "nuts"])
def test_a_checkpoint_without_energies_resumes(method, tmp_path, monkeypatch):
    problem, options = build_problem(method), {"method": method, "seed": 0, "out": tmp_path}
    compute_block = KernelChains._compute_block
    run_task = NutsChains._run_task
    with monkeypatch.context() as patch:
        patch.setattr(KernelChains, "_compute_block", lambda *a: compute_block(*a)[:-1])
        patch.setattr(NutsChains, "_run_task", lambda *a: run_task(*a)[:-1])
        patch.setattr(
            "retrodict.sampling.runners.nuts._concatenate_results",
            lambda results: [np.concatenate(column) for column in zip(*results, strict=True)],
        )
        earlier = rd.invert(problem, ess=100, **options)
    assert "energy" not in earlier.groups["sample_stats"]
    resumed = rd.invert(problem, ess=1500, **options)
    energy = resumed.groups["sample_stats"]["energy"].values
    assert np.isnan(energy[:, 0]).all()
    assert np.isfinite(energy[:, -1]).all()
    np.testing.assert_array_equal(resumed.posterior["x"][:, :50], earlier.posterior["x"][:, :50])
