"""One whole process of one tool on one model of posteriordb: TOOL MODEL_FILE OPTIONS OUTPUT_FILE.

It saves draws of shape (chains, draws, scalars), in the order of the reference.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from _posteriordb_problems import BUILDERS, predict_concentrations, predict_populations


def run_retrodict(name, data, ess, seed):
    import retrodict as rd

    posterior = rd.invert(BUILDERS[name](data), ess=ess, seed=seed).posterior
    return {"sigma" if k.startswith("noise") else k: v.values for k, v in posterior.items()}


def build_numpyro_model(name, data):
    """Return the model for NumPyro, and initial values that avoid the secondary modes."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro import sample

    numpyro.enable_x64()

    def eight_schools():
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        offsets = sample("offsets", dist.Normal(np.zeros(data["J"]), 1))
        theta = numpyro.deterministic("theta", mu + tau * offsets)
        sample("y", dist.Normal(theta, np.array(data["sigma"])), obs=np.array(data["y"], float))

    def observe_log_normal(prediction, sigma, values):
        from jax.numpy import log

        sample("y", dist.Normal(log(prediction), sigma, validate_args=False), obs=np.log(values))

    def lynx_hare():
        centres, sds = np.array([[1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]])
        theta = sample("theta", dist.TruncatedNormal(centres, sds, low=0))
        z_init = sample("z_init", dist.LogNormal(np.log([10, 10]), 1))
        sigma = sample("sigma", dist.LogNormal(-np.ones(2), 1))
        prediction = predict_populations(np.r_[0.0, data["ts"]], theta, z_init)
        observe_log_normal(prediction, sigma, np.vstack([data["y_init"], data["y"]]))

    def one_compartment():
        *rates, sigma = (sample(k, dist.HalfCauchy(1)) for k in ("k_a", "K_m", "V_m", "sigma"))
        observe_log_normal(predict_concentrations(data, *rates), sigma, data["C_hat"])

    return {
        "eight_schools": (eight_schools, {"mu": 0.0, "tau": 5.0, "offsets": np.zeros(8)}),
        "lynx_hare": (
            lynx_hare,
            {
                "theta": np.array([0.6, 0.03, 0.8, 0.03]),
                "z_init": np.array([30.0, 5.0]),
                "sigma": np.array([0.3, 0.3]),
            },
        ),
        "one_compartment": (one_compartment, dict.fromkeys(["k_a", "K_m", "V_m", "sigma"], 1.0)),
    }[name]


def run_numpyro(name, data, draws, seed, chains, warm_up, dense):
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={chains}"
    import jax
    from numpyro.infer import MCMC, NUTS, init_to_value

    model, initial = build_numpyro_model(name, data)
    kernel = NUTS(
        model,
        dense_mass=dense,
        init_strategy=init_to_value(values=initial),
        forward_mode_differentiation=name != "eight_schools",
    )
    mcmc = MCMC(
        kernel, num_warmup=warm_up, num_samples=draws, num_chains=chains, progress_bar=False
    )
    mcmc.run(jax.random.key(seed))
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def build_schools_density(data):
    """Return eight schools' non-centred log-density with its gradient, which need no JAX."""
    y, precision = np.array(data["y"], float), np.array(data["sigma"], float) ** -2

    def compute_density(q):
        mu, tau, offsets = q[0], np.exp(q[1]), q[2:]
        errors, ratio = y - mu - tau * offsets, tau * tau / 25
        weights = precision * errors
        gradient = np.empty(len(q))
        gradient[0] = weights.sum() - mu / 25
        gradient[1] = tau * (weights @ offsets) + 1 - 2 * ratio / (1 + ratio)
        gradient[2:] = tau * weights - offsets
        squares = weights @ errors + offsets @ offsets + mu * mu / 25
        return q[1] - np.log1p(ratio) - squares / 2, gradient

    def constrain_draws(q):
        mu, tau = q[..., 0], np.exp(q[..., 1])
        return {"mu": mu, "tau": tau, "theta": mu[..., None] + tau[..., None] * q[..., 2:]}

    return compute_density, constrain_draws, np.zeros(2 + len(y))


def build_ode_density(name, data):
    """Return the compiled log-density of the logs of the parameters, with its gradient."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def compute_log_normal(prediction, sigma, values):
        return -((jnp.log(prediction / values) / sigma) ** 2 / 2 + jnp.log(sigma)).sum()

    def compute_lynx_hare(q):
        x, (centres, sds) = jnp.exp(q), np.array([[1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]])
        scores = jnp.concatenate([(x[:4] - centres) / sds, q[4:6] - np.log(10), q[6:] + 1])
        prediction = predict_populations(np.r_[0.0, data["ts"]], x[:4], x[4:6])
        pelts = np.vstack([data["y_init"], data["y"]])
        return q[:4].sum() - scores @ scores / 2 + compute_log_normal(prediction, x[6:], pelts)

    def compute_one_compartment(q):
        x = jnp.exp(q)
        prediction, values = predict_concentrations(data, *x[:3]), np.array(data["C_hat"])
        return (q - jnp.log1p(x * x)).sum() + compute_log_normal(prediction, x[3], values)

    if name == "lynx_hare":
        function, start = compute_lynx_hare, np.log([0.6, 0.03, 0.8, 0.03, 30, 5, 0.3, 0.3])
        columns = {"theta": slice(4), "z_init": slice(4, 6), "sigma": slice(6, 8)}
    else:
        function, start = compute_one_compartment, np.zeros(4)
        columns = {"k_a": 0, "K_m": 1, "V_m": 2, "sigma": 3}

    @jax.jit
    def compute_packed(q):
        gradient, value = jax.jacfwd(lambda q: (function(q),) * 2, has_aux=True)(q)
        return jnp.append(gradient, value)

    def compute_density(q):
        packed = np.array(compute_packed(q))
        return packed[-1], packed[:-1]

    compute_density(start)  # compiles once, before the chains' threads start
    return compute_density, lambda q: {k: np.exp(q[..., i]) for k, i in columns.items()}, start


def run_nutpie(name, data, draws, seed, chains, warm_up, low_rank):
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    density, constrain_draws, start = (
        build_schools_density(data) if name == "eight_schools" else build_ode_density(name, data)
    )
    model = from_pyfunc(
        len(start),
        lambda: density,
        lambda *_: lambda q: {"q": q.copy()},
        [np.dtype(float)],
        [start.shape],
        ["q"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).normal(start, 0.05),
    )
    options = {
        "draws": draws,
        "tune": warm_up,
        "chains": chains,
        "low_rank_modified_mass_matrix": low_rank,
    }
    trace = nutpie.sample(model, seed=seed, progress_bar=False, save_warmup=False, **options)
    return constrain_draws(trace.posterior["q"].values)


def main(tool, model_file, options, output_file):
    content = json.loads(Path(model_file).read_text())
    run = {"retrodict": run_retrodict, "numpyro": run_numpyro, "nutpie": run_nutpie}[tool]
    draws = run(Path(model_file).stem, content["data"], **json.loads(options))
    names = dict.fromkeys(label.partition("[")[0] for label in content["reference"])
    np.save(output_file, np.concatenate([np.atleast_3d(draws[name]) for name in names], axis=-1))


if __name__ == "__main__":
    main(*sys.argv[1:])
