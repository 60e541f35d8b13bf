"""An inversion for a field on the plan of an extruded mesh, with its plots and files."""

import meshio
import numpy as np
import pytest
from extruded_meshes import build_square_plan
from monte_carlo import assert_gaussian

import retrodict as rd


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["triangles", "quadrilaterals"])
def test_a_basal_flux_has_the_conjugate_posterior(shape, tmp_path):
    plan = build_square_plan(shape, 5)
    model = rd.fem.extruded_model(
        rd.fem.extrude(plan, bed=lambda x: 0.1 * x[0], surface=0.4, layers=2, periodic="y"),
        unknowns={"u": rd.fem.Lagrange((1, 2))},
        terms=[
            rd.fem.Integral(lambda grad_u: grad_u, test=lambda v, _: v.grad),
            rd.fem.Integral(lambda heat: -heat, basis="bed", fields={"heat": plan}),
        ],
        linear=[rd.fem.Integral(lambda u: u, basis="surface")],
        sensors=np.random.default_rng(0).uniform(size=(12, 2)),
    )
    prior, noise_sd = rd.Matern(plan, sd=1, length=0.5), 0.05
    data = model(heat=prior.sample(seed=1))
    mean_row = rd.fem.sensors(model, rd.fem.Average("surface"))
    problem = rd.Problem(
        model,
        {"heat": prior},
        data,
        rd.GaussianNoise(sd=noise_sd),
        forecasts={"mean": lambda state: mean_row @ state},
    )
    result = rd.invert(problem, seed=0, out=tmp_path / "run")

    root = prior.apply_root(np.eye(plan.nvertices)).T
    jacobian = model.sensitivities(heat=np.zeros(plan.nvertices))["heat"] @ root / noise_sd
    covariance = np.linalg.inv(np.eye(root.shape[1]) + jacobian.T @ jacobian)
    mean = root @ covariance @ jacobian.T @ data / noise_sd
    assert result.trusted
    assert_gaussian(result.posterior["heat"].values, mean, root @ covariance @ root.T, slack=0.1)
    assert 0 < result.summary["discretisation_error"] < 1

    result.write_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") >= 3
    cell_types = {meshio.read(path).cells[0].type for path in result.write_vtk(tmp_path / "vtk")}
    expected = {"triangles": {"triangle", "wedge"}, "quadrilaterals": {"quad", "hexahedron"}}
    assert cell_types == expected[shape]
