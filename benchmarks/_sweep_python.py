"""The sweep's cases in Python. Each prepares an input of some size, and returns what to time."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from _untuned import (
    PHYSICS,
    build_absorber,
    build_fin,
    build_pellet,
    build_spectrum,
    build_synthetic_problem,
    build_tissue,
    sum_lorentzians,
    triangulate_disc,
)

import retrodict as rd

CASES = {}  # name: (function of the size, what the size counts, its usual value)
DENSE_METHODS = [
    "independence",
    "adaptive-metropolis",
    "uniform-box",
    "stretched-gaussian",
    "nuts",
    "smc",
]
PAPER_METHODS = ("uniform-box", "stretched-gaussian")  # which suit only a very few unknowns
FIELD_METHODS = [
    "split-hmc",
    "pcn",
    "random-walk",
    "mala",
    "adaptive-mala",
    "hessian-langevin",
    "dili",
]
FIELD_METHODS += [
    "li-prior",
    "li-langevin",
    "mgli-prior",
    "mgli-langevin",
    "subspace",
    "subspace-averaged",
]
# these ignore the posterior's shape, so they get fewer unknowns
UNINFORMED_METHODS = ("pcn", "random-walk", "mala")


def register_case(size_unit, base_size, name=None):
    def add_case(function):
        CASES[name or function.__name__.removeprefix("prepare_")] = function, size_unit, base_size
        return function

    return add_case


def prepare_inversion(problem, **options):
    return partial(rd.invert, problem, seed=0, **options)


def register_data_case(name, base_size, build_problem, **options):
    register_case("data", base_size, name)(lambda n: prepare_inversion(build_problem(n), **options))


def register_draws_case(name, build_problem, base_size=400, **options):
    register_case("draws", base_size, name)(
        lambda n: prepare_inversion(build_problem(), ess=n, **options)
    )


def register_mesh_case(name, base_size, build_problem, **options):
    register_case("mesh", base_size, name)(lambda n: prepare_inversion(build_problem(n), **options))


for kind in ("numpy", "jax"):
    register_data_case(f"invert_6_{kind}", 10_000, partial(build_spectrum, 2, kind=kind))
    register_data_case(f"invert_30_{kind}", 2000, partial(build_spectrum, 10, kind=kind))
    register_draws_case(f"invert_6_{kind}_draws", partial(build_spectrum, kind=kind), 10_000)
for method in DENSE_METHODS:
    register_draws_case(
        method,
        partial(build_spectrum, 1 if method in PAPER_METHODS else 2, kind="jax"),
        method=method,
    )
register_draws_case("nuts_30", partial(build_spectrum, 10, kind="jax"), method="nuts")
register_draws_case("adaptive-metropolis_numpy", build_spectrum, method="adaptive-metropolis")
register_draws_case("UniformBox", partial(build_spectrum, 1), method=rd.UniformBox())
register_draws_case("StretchedGaussian", partial(build_spectrum, 1), method=rd.StretchedGaussian())
for method in FIELD_METHODS:
    register_draws_case(
        method,
        partial(build_absorber, 16 if method in UNINFORMED_METHODS else 60, sd=0.1),
        400,
        method=method,
    )
register_draws_case("InSubspace", partial(build_absorber, 60), 400, method=rd.InSubspace(average=2))
register_data_case("emulator", 200, partial(build_spectrum, 2), method="emulator")
register_data_case("joint_data", 10_000, partial(build_absorber, 100, sd=0.3), method="joint")

build_unbent_pellet = partial(build_pellet, bent=False)
register_mesh_case("invert_pde_6", 2000, build_pellet)
register_mesh_case("invert_pde_30", 500, partial(build_pellet, sectors=27))
register_mesh_case("invert_pde_field", 200, partial(build_pellet, sectors=0))
register_mesh_case("invert_matrices", 10_000, build_fin)
register_mesh_case("invert_matrix_free", 10_000, build_tissue)
register_mesh_case("invert_in_time", 300, partial(build_unbent_pellet, steps=30))
register_case("steps", 20, "invert_in_time_steps")(
    lambda n: prepare_inversion(build_unbent_pellet(300, steps=n))
)
register_mesh_case("exact", 100, build_unbent_pellet, method="exact")
register_mesh_case("joint", 300, build_unbent_pellet, method=rd.Joint())
for method in ("reduced", "delayed-acceptance", "importance"):
    register_mesh_case(method, 300, build_unbent_pellet, method=method)


def with_noise(build_noise, n):
    return replace(build_spectrum(2, n), noise=build_noise(n))


LEVEL = rd.LogUniform(0.01, 1)
NOISES = {
    "unknown_noise": lambda n: rd.GaussianNoise(sd=LEVEL),
    "heavy_tails": lambda n: rd.StudentNoise(sd=0.1),
    "unknown_heavy_tails": lambda n: rd.StudentNoise(sd=LEVEL),
    "correlated_noise": lambda n: rd.GaussianNoise(
        sd=LEVEL, correlation_time=rd.LogUniform(0.1, 10), times=np.arange(n)
    ),
}
for name, noise in NOISES.items():
    register_data_case(name, 1000, partial(with_noise, noise))


@register_case("outputs", 1000)
def prepare_forecasts(n):
    later = rd.Forecast(sum_lorentzians, at={"channel": np.linspace(2, 4, n)})
    return prepare_inversion(build_spectrum(forecasts={"beyond": later}))


@register_case("data", 1000)
def prepare_normal_priors(n):
    t = np.linspace(-1, 1, n)
    model = rd.BlackBox(lambda c, bend: np.polyval(c, np.tanh(bend * t)))
    prior = {"c": rd.MultivariateNormal(np.zeros(5), 0.5 + np.eye(5)), "bend": rd.Normal(1, 0.1)}
    return prepare_inversion(
        build_synthetic_problem(model, prior, {"c": np.ones(5), "bend": 1.1}, 0.3)
    )


@register_case("data", 10_000)
def prepare_best_fit(n):
    return partial(rd.best_fit, build_spectrum(2, n), seed=0)


@register_case("mesh", 2000)
def prepare_laplace(n):
    problem = build_pellet(n, 0)
    return lambda: rd.laplace(problem).sd


@register_case("mesh", 2000)
def prepare_check_derivatives(n):
    return partial(rd.check_derivatives, build_pellet(n, 0))


@register_case("mesh", 1000)
def prepare_parameter_subspace(n):
    return partial(rd.parameter_subspace, build_pellet(n, 0), reference="laplace")


@register_case("mesh", 1000)
def prepare_reduce(n):
    return partial(rd.reduce, build_unbent_pellet(n), seed=0)


@register_case("mesh", 1000)
def prepare_reduce_greedy(n):
    return partial(rd.reduce, build_pellet(n), snapshots="greedy", count=12, seed=0)


@register_case("mesh", 10_000)
def prepare_reduce_grid(n):
    return partial(rd.reduce, build_fin(n), snapshots="grid", count=5)


@register_case("points", 10_000)
def prepare_reduced_model(n):
    """Return a function that saves and loads a reduced model, and solves it at `n` points."""
    model, rates = rd.reduce(build_unbent_pellet(300), seed=0), np.linspace(7, 9, n)

    def save_load_and_solve():
        model.save("pellet.npz")
        loaded = rd.load("pellet.npz", physics=PHYSICS)
        loaded.many(d=np.ones((n, 3)), rate=rates, inhibition=rates / 12, transfer=rates)

    return save_load_and_solve


@register_case("data", 10_000)
def prepare_save_and_load(n):
    result = prepare_inversion(build_spectrum(2, n, "jax"))()
    return lambda: (result.save("out"), rd.load("out"))


@register_case("draws", 10_000)
def prepare_save_and_load_draws(n):
    result = prepare_inversion(build_spectrum(kind="jax"), ess=n)()
    return lambda: (result.save("out"), rd.load("out"))


@register_case("draws", 10_000)
def prepare_resume(n):
    run = prepare_inversion(build_spectrum(), ess=n, out="out")
    run()
    return run


@register_case("mesh", 20_000)
def prepare_mesh_file(n):
    import meshio

    points, cells = triangulate_disc(n)
    meshio.write_points_cells("disc.vtu", np.c_[points, np.zeros(n)], [("triangle", cells)])
    return partial(rd.fem.mesh, Path("disc.vtu"))


@register_case("mesh", 20_000)
def prepare_pde_and_solve(n):
    return partial(build_pellet, n)


@register_case("data", 10_000)
def prepare_sensors(n):
    model, points = build_pellet(5000).model, np.random.default_rng(0).uniform(-0.7, 0.7, (n, 2))
    return partial(rd.fem.sensors, model, points)


@register_case("mesh", 10_000)
def prepare_wells_and_outflow(n):
    mesh = rd.fem.mesh(*triangulate_disc(n), boundaries={"rim": lambda x: x[0] < 2})
    return lambda: rd.fem.pde(
        mesh,
        flux=PHYSICS[0],
        fixed={"rim": 0},
        points=[rd.fem.PointSource([(0.1, 0.2), (-0.5, 0)], -1)],
        sensors=[rd.fem.Outflow("rim")],
    )(d=2)


@register_case("mesh", 5000)
def prepare_weak_form(n):
    """Return a function that solves an elastic disc on a non-linear bed, with a sliding rim."""
    import skfem
    from skfem.models.elasticity import linear_elasticity

    mesh = rd.fem.mesh(*triangulate_disc(n))
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP1()))
    return lambda: rd.fem.model(
        basis,
        linear=linear_elasticity(1, 1),
        terms=[rd.fem.Integral(lambda u, load: u + u**3 - load)],
        fixed=[rd.fem.Sliding(mesh.boundary_facets()), rd.fem.Fixed([0], 0.0)],
        outputs=np.ones((1, basis.N)),
    )(load=3)


@register_case("mesh", 20_000)
def prepare_matern(n):
    mesh = rd.fem.mesh(*triangulate_disc(n))
    return lambda: rd.Matern(mesh, sd=1, length=0.3).sample(10, seed=0)


@register_case("covariances", 10**6)
def prepare_kernel_field(n):
    points, _ = triangulate_disc(int(n**0.5))
    return lambda: rd.KernelField(points, sd=1, length=0.3).sample(10, seed=0)


@register_case("mesh", 10**5)
def prepare_brownian(n):
    return lambda: rd.Brownian(np.arange(1, n + 1)).sample(10, seed=0)
