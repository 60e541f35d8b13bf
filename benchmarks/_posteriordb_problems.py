"""Three models of posteriordb as retrodict problems, and the ODEs that the peers share with them.

Each function imports what it needs, as a user's script would.
"""

import numpy as np


def solve_ode(compute_rate, initial, times):
    """Return the solution at `times` from `initial` at time 0, with infinity after a failure."""
    import diffrax

    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: compute_rate(t, y)),
        diffrax.Tsit5(),
        t0=0.0,
        t1=times[-1],
        dt0=0.1,
        y0=initial,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
        adjoint=diffrax.ForwardMode(),
        max_steps=500,
        throw=False,
    ).ys


def predict_populations(times, theta, z_init):
    import jax.numpy as jnp

    def compute_rate(t, z):
        return z * jnp.array([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]])

    return solve_ode(compute_rate, z_init, times)


def predict_concentrations(data, k_a, K_m, V_m):
    import jax.numpy as jnp

    def compute_rate(t, c):
        return (k_a * data["D"] * jnp.exp(-k_a * t) - V_m * c / (K_m + c)) / data["V"]

    return solve_ode(compute_rate, 0.0, np.array(data["times"]))


def build_eight_schools(data):
    import scipy.stats

    import retrodict as rd

    prior = {
        "mu": rd.Normal(0, 5),
        "tau": scipy.stats.halfcauchy(scale=5),
        "theta": rd.Normal("mu", "tau", size=data["J"]),
    }
    return rd.Problem(
        rd.BlackBox(lambda theta: theta), prior, data["y"], rd.GaussianNoise(sd=data["sigma"])
    )


def build_lynx_hare(data):
    import retrodict as rd

    times, pelts = np.r_[0.0, data["ts"]], np.vstack([data["y_init"], data["y"]])
    prior = {
        "theta": rd.Normal([1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], low=0),
        "z_init": rd.LogNormal(10, 1, size=2),
    }
    model = rd.Differentiable(lambda theta, z_init: predict_populations(times, theta, z_init))
    noise = rd.LogNormalNoise(sigma=rd.LogNormal(1 / np.e, 1), groups=["hare", "lynx"])
    return rd.Problem(model, prior, pelts, noise)


def build_one_compartment(data):
    import scipy.stats

    import retrodict as rd

    prior = dict.fromkeys(["k_a", "K_m", "V_m"], scipy.stats.halfcauchy())
    model = rd.Differentiable(lambda k_a, K_m, V_m: predict_concentrations(data, k_a, K_m, V_m))
    return rd.Problem(
        model, prior, data["C_hat"], rd.LogNormalNoise(sigma=scipy.stats.halfcauchy())
    )


BUILDERS = {
    "eight_schools": build_eight_schools,
    "lynx_hare": build_lynx_hare,
    "one_compartment": build_one_compartment,
}
