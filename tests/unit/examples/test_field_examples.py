"""The forward models of the field examples, against reference values."""

import numpy as np
from paths import DATA_DIRECTORY, needs_reference_data

import retrodict as rd


@needs_reference_data
def test_aristoff_bangerth_test_cases():
    data_directory = DATA_DIRECTORY / "aristoff_bangerth"
    measured = np.loadtxt(data_directory / "z_hat.txt")
    problem = rd.examples.aristoff_bangerth(data=measured)
    for k in range(10):
        theta, z = (
            np.loadtxt(data_directory / f"testing/{f}.txt").ravel()
            for f in (f"input.{k}", f"output.{k}.z")
        )
        np.testing.assert_allclose(problem.model(theta=theta), z, atol=1e-10, rtol=0)
    np.testing.assert_allclose(rd.examples.aristoff_bangerth().data, measured, atol=2e-4)


def test_diffusion_is_the_stated_scheme():
    problem = rd.examples.conditioned_diffusion(infer_strength=True)
    w, path = problem.prior["w"].sample(seed=3), [0.0]
    for dw in np.diff(w, prepend=0):
        p = path[-1]
        path.append(p + 0.07 * p * (1 - p**2) / (1 + p**2) + dw)
    np.testing.assert_allclose(problem.model(w=w, strength=7), path[50::50], atol=1e-9)
