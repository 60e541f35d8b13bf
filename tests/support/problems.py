"""Small models and problems that many test modules use."""

import jax.numpy as jnp
import numpy as np
import skfem
from skfem.models import laplace

import retrodict as rd


def make_problem(model, prior, data, sd):
    return rd.Problem(model=model, prior=prior, data=data, noise=rd.GaussianNoise(sd=sd))


def make_rod_model(physics, cells=40, **options):
    """Return a model of −u'' + physics = 0 on [0, 1], u(0) = 1, u(1) = 0, with five sensors."""
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, cells + 1)), skfem.ElementLineP1())
    return rd.fem.model(
        basis,
        linear=laplace,
        terms=[rd.fem.Integral(physics)],
        fixed=[rd.fem.Fixed([0], 1.0), rd.fem.Fixed([cells], 0.0)],
        outputs=basis.probes(np.array([[0.1, 0.3, 0.5, 0.7, 0.9]])),
        **options,
    )


def make_linear_field_problem(size=120, data=10, sd=0.1, model=None):
    """Return a problem that observes local averages of a field with nonzero prior mean.

    Also return the exact posterior mean and covariance, computed by dense linear algebra.
    """
    t = np.linspace(0, 1, size)
    matrix = np.exp(-0.5 * ((np.linspace(0.05, 0.7, data)[:, None] - t) / 0.04) ** 2)
    matrix /= matrix.sum(axis=1, keepdims=True)
    mean, covariance = 3 + t, 4 * np.exp(-2 * np.abs(t - t[:, None]) / 0.5)
    y = 5 + np.sin(np.arange(data))
    gain = np.linalg.solve(
        matrix @ covariance @ matrix.T + sd**2 * np.eye(data), matrix @ covariance
    ).T
    model = model or (lambda a: rd.BlackBox(lambda f: a @ f, adjoint=lambda w, f: w @ a))
    prior = {"f": rd.KernelField(t, sd=2, length=0.5, mean=mean)}
    problem = make_problem(model(matrix), prior, y, sd)
    return problem, mean + gain @ (y - matrix @ mean), covariance - gain @ matrix @ covariance


def make_darcy_problem(element=None, cells=8, **options):
    """Return the problem −div(exp(m) ∇u) = source on the unit square.

    The unknowns are the field `m`, the scalar `source` and the boundary value `top`.
    """
    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
    basis = skfem.Basis(mesh, element or skfem.ElementTriP1())
    physics = options.pop("physics", lambda grad_u, m: jnp.exp(m) * grad_u)
    sensor_points = np.random.default_rng(0).uniform(0.1, 0.9, (12, 2))
    model = rd.fem.model(
        basis,
        terms=[
            rd.fem.Integral(physics, test=lambda v, _: v.grad, fields={"m": mesh}),
            rd.fem.Integral(lambda source: -source),
        ],
        fixed=[
            rd.fem.Fixed(basis.get_dofs(lambda p: p[1] == 0).all(), 0.2),
            rd.fem.Fixed(basis.get_dofs(lambda p: p[1] == 1).all(), lambda top: top),
        ],
        outputs=rd.fem.sensors(basis, sensor_points),
        **options,
    )
    field = rd.Matern(mesh, sd=0.5, length=0.7)
    prior = {"source": rd.LogNormal(1, 0.3), "m": field, "top": rd.Uniform(0.5, 1.5)}
    return make_problem(model, prior, model(source=1.2, m=field.sample(seed=0), top=1.1), 0.03)


def make_shell_model(tmp_path, script, output="y", **options):
    """Return a model that runs the shell `script` with x as its argument."""
    (tmp_path / "run.sh").write_text(script)
    command = ["sh", "run.sh", "{{x}}"]
    files, failures = options.pop("files", ["run.sh"]), tmp_path / "out" / "failed"
    return rd.Executable(
        command, files=files, output=output, folder=tmp_path, failures=failures, **options
    )
