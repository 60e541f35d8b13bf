"""Problems that no setting of the library was tuned to."""

from functools import partial

import numpy as np

import retrodict as rd


def build_synthetic_problem(model, prior, truth, sd, noise=None, **options):
    exact = model(**truth)
    data = exact + sd * np.random.default_rng(1).standard_normal(exact.shape)
    return rd.Problem(model, prior, data, noise or rd.GaussianNoise(sd=sd), **options)


def sum_lorentzians(height, centre, width, channel):
    return height @ (1 / (1 + ((channel - centre[:, None]) / width[:, None]) ** 2))


def build_spectrum(count=2, data=200, kind="numpy", **options):
    """Return a problem of `count` overlapping Lorentzian lines, with three unknowns each."""
    channel, rng = np.linspace(0, count, data), np.random.default_rng(0)
    middle = np.arange(count) + 0.5
    truth = {
        "height": rng.uniform(1, 3, count),
        "centre": middle + rng.uniform(-0.2, 0.2, count),
        "width": rng.uniform(0.15, 0.3, count),
    }
    prior = {
        "height": rd.LogUniform(np.full(count, 0.3), 10),
        "centre": rd.Uniform(middle - 0.5, middle + 0.5),
        "width": rd.LogNormal(np.full(count, 0.2), 0.5),
    }
    model_class = rd.BlackBox if kind == "numpy" else rd.Differentiable
    model = model_class(
        lambda height, centre, width: sum_lorentzians(height, centre, width, channel)
    )
    return build_synthetic_problem(model, prior, truth, 0.1, **options)


def build_absorber(values=100, data=12, sd=0.05, field=rd.Matern):
    """Return a problem of an absorbing field on a line, observed through overlapping windows."""
    import jax.numpy as jnp

    depth = np.linspace(0, 1, values + 1)[1:]
    windows = np.exp(-np.abs(np.linspace(0, 1, data)[:, None] - depth) / 0.15) / (0.3 * values)
    prior = field(depth, sd=0.4, length=0.4, log=True)
    model = rd.Differentiable(lambda absorber: jnp.exp(-windows @ absorber))
    return build_synthetic_problem(
        model, {"absorber": prior}, {"absorber": prior.sample(seed=2)}, sd
    )


def triangulate_disc(vertices):
    """Return the points and Delaunay triangles of a Vogel spiral, numbered at random."""
    from scipy.spatial import Delaunay

    rim = int(3.3 * vertices**0.5)
    turn, inner = 2 * np.pi * np.arange(rim) / rim, np.arange(vertices - rim) + 0.5
    radius = np.r_[np.ones(rim), np.sqrt(inner / len(inner)) * (1 - 3 / rim)]
    angle = np.r_[turn, inner * np.pi * (3 - 5**0.5)]
    points = np.c_[radius * np.cos(angle), radius * np.sin(angle)]
    points = np.random.default_rng(0).permutation(points)
    return points, Delaunay(points).simplices


def compute_diffusion(grad_u, d):
    return -d * grad_u


def compute_langmuir_rate(u, rate, inhibition):
    return -rate * u / (1 + inhibition * u) ** 2


def compute_film_transfer(u, transfer):
    return transfer * (1 - u)


PHYSICS = [compute_diffusion, compute_langmuir_rate, compute_film_transfer]


def _is_in_sector(i, count, x):
    return (np.arctan2(x[1], x[0]) + np.pi) * count // (2 * np.pi + 1e-9) == i


def build_pellet(vertices=2000, sectors=3, sensors=24, steps=None, bent=True):
    """Return a problem of a catalyst with Langmuir–Hinshelwood kinetics and sector diffusivities.

    It has 3 + `sectors` unknowns, or with no sectors a field. With `steps`, it starts empty.
    The rate and the inhibition trade off along a thin ridge. That is `bent` if the inhibition is
    little known.
    """
    zones = {str(i): partial(_is_in_sector, i, sectors) for i in range(sectors)}
    rim = {"rim": lambda x: x[0] < 2}
    mesh = rd.fem.mesh(*triangulate_disc(vertices), boundaries=rim, zones=zones)
    rng = np.random.default_rng(3)
    radius, angle = 0.9 * np.sqrt(rng.random(sensors)), 2 * np.pi * rng.random(sensors)
    points = np.c_[radius * np.cos(angle), radius * np.sin(angle)]
    model = rd.fem.pde(
        mesh,
        flux=compute_diffusion,
        source=compute_langmuir_rate,
        inflow={"rim": compute_film_transfer},
        fields={"d": list(zones) or "vertices"},
        sensors=[rd.fem.Points(points), rd.fem.Average()],
        **({"time": rd.Time(1, steps), "times": [0.1, 0.3, 1]} if steps else {}),
    )
    if sectors:
        d, truth = rd.LogNormal(np.ones(sectors), 0.3), np.exp(0.3 * rng.standard_normal(sectors))
    else:
        d = rd.Matern(mesh, sd=0.3, length=1, log=True)
        truth = d.sample(seed=2)
    prior = {
        "d": d,
        "rate": rd.LogUniform(2, 20),
        "inhibition": rd.Uniform(0, 1.5) if bent else rd.Normal(0.6, 0.05),
        "transfer": rd.LogNormal(8, 0.5),
    }
    return build_synthetic_problem(
        model, prior, {"d": truth, "rate": 8, "inhibition": 0.6, "transfer": 10}, 0.01
    )


def build_second_differences(points):
    import scipy.sparse as sp

    return (points + 1) ** 2 * sp.diags_array(
        [-1.0, 2, -1], offsets=[-1, 0, 1], shape=(points,) * 2
    )


def build_fin(points=1000):
    """Return a cooling-fin problem built with `rd.from_matrices`."""
    import scipy.sparse as sp

    identity = sp.eye_array(points, format="csr")
    model = rd.from_matrices(
        [("k", build_second_differences(points)), ("h", identity)],
        np.linspace(0, 20, points),
        outputs=identity[:: points // 10],
    )
    prior = {"k": rd.LogNormal(1, 0.5), "h": rd.LogNormal(10, 1)}
    return build_synthetic_problem(model, prior, {"k": 0.8, "h": 14}, 0.01)


def compute_monod_rate(u, uptake, supply):
    return uptake * u / (0.5 + u) - supply


def build_tissue(unknowns=30_000):
    """Return a matrix-free problem of Monod uptake in a cube."""
    from scipy.fft import dstn

    n = round(unknowns ** (1 / 3))
    identity, line = np.eye(n), build_second_differences(n).toarray()
    identity_3d, rates = rd.Kronecker([identity] * 3), np.linalg.eigvalsh(line)
    rates = rates[:, None, None] + rates[:, None] + rates

    def solve_poisson(rhs):
        return dstn(dstn(rhs.reshape(n, n, n), 1) / rates, 1).ravel() / (2 * n + 2) ** 3

    model = rd.ResidualModel(
        linear=rd.Kronecker(
            [line, identity, identity], [identity, line, identity], [identity, identity, line]
        ),
        terms=[rd.Term(compute_monod_rate, test=identity_3d, state={"u": identity_3d})],
        outputs=rd.Kronecker(
            [identity[[0, n // 4, n // 2]], identity[[n // 2]], identity[[n // 2]]]
        ),
        solver=rd.Krylov(lambda jacobian: solve_poisson),
    )
    prior = {"uptake": rd.LogNormal(20, 0.5), "supply": rd.LogNormal(50, 0.5)}
    return build_synthetic_problem(model, prior, {"uptake": 25, "supply": 40}, 0.01)
