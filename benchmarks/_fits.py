"""One curve fit as a user would write it with each tool. It imports only what that tool needs.

python _fits.py TOOL '{options}' [FILE]. The draws (chains, draws, 3) go to FILE, if it is given.
"""

import json
import sys

import numpy as np

TIME, SD = np.linspace(0, 10, 50), 0.1
LOW, HIGH = np.array([0.0, 0, -5]), np.array([10.0, 5, 5])
NAMES = ("height", "rate", "floor")


def predict_decay(height, rate, floor, xp=np):
    return height * xp.exp(-rate * TIME) + floor


DATA = predict_decay(3, 0.7, 0.5) + SD * np.random.default_rng(0).standard_normal(len(TIME))


def run_retrodict(seed, ess, kind="numpy", touch=False):
    import retrodict as rd

    if kind == "jax":
        import jax.numpy as jnp

        model = rd.Differentiable(
            lambda height, rate, floor: predict_decay(height, rate, floor, jnp)
        )
    else:
        model = rd.BlackBox(predict_decay)
    prior = dict(zip(NAMES, map(rd.Uniform, LOW, HIGH), strict=True))
    problem = rd.Problem(model, prior, DATA, rd.GaussianNoise(sd=SD))
    result = rd.invert(problem, seed=seed, ess=ess)
    print(result)
    if touch:
        print(result.posterior)
    return lambda: np.stack([result.posterior[name] for name in NAMES], axis=-1)


def run_emcee(seed, steps, walkers, move, vectorized, burn):
    """Run emcee from a small ball at the least-squares fit, as its tutorial advises."""
    import emcee
    from scipy.optimize import curve_fit

    (a, b, c), (d, e, f) = LOW.tolist(), HIGH.tolist()

    def compute_log_density(x):
        height, rate, floor = x
        if not (a < height < d and b < rate < e and c < floor < f):
            return -np.inf
        r = predict_decay(height, rate, floor) - DATA
        return r @ r / (-2 * SD**2)

    def compute_log_densities(x):
        r = predict_decay(*x.T[..., None]) - DATA
        inside = ((x > LOW) & (x < HIGH)).all(axis=1)
        return np.where(inside, np.einsum("ij,ij->i", r, r) / (-2 * SD**2), -np.inf)

    best, cov = curve_fit(lambda _, *x: predict_decay(*x), TIME, DATA, (LOW + HIGH) / 2)
    start = best + np.random.default_rng(seed).multivariate_normal(0 * best, cov, walkers)
    moves = getattr(emcee.moves, move)()
    sampler = emcee.EnsembleSampler(
        walkers,
        3,
        compute_log_densities if vectorized else compute_log_density,
        moves=moves,
        vectorize=vectorized,
    )
    sampler.random_state = np.random.RandomState(seed).get_state()
    sampler.run_mcmc(start, burn + steps)
    draws = sampler.get_chain(discard=burn).swapaxes(0, 1)
    print(draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)))
    return lambda: draws


def run_numpyro(seed, steps, chains, how, dense, burn):
    import numpyro
    from numpyro import distributions as dist

    numpyro.enable_x64()
    numpyro.set_host_device_count(chains if how == "parallel" else 1)
    import jax

    def define_model():
        x = numpyro.sample("x", dist.Uniform(LOW, HIGH))
        numpyro.sample("y", dist.Normal(predict_decay(*x, jax.numpy), SD), obs=DATA)

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(define_model, dense_mass=dense),
        num_warmup=burn,
        num_samples=steps,
        num_chains=chains,
        chain_method=how,
        progress_bar=False,
    )
    sampler.run(jax.random.key(seed))
    draws = np.asarray(sampler.get_samples(group_by_chain=True)["x"])
    print(draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)))
    return lambda: draws


if __name__ == "__main__":
    draws = globals()[f"run_{sys.argv[1]}"](**json.loads(sys.argv[2]))
    for file in sys.argv[3:]:
        np.save(file, draws())
