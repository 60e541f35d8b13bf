"""Seeded nonlinear problems with a field, whose references have too many unknowns for cubature.

Every field has the correlation exp(−2 distance / length).
"""

import numpy as np
from _reliability_cases import Case
from _reliability_families import draw_log_uniform
from _reliability_quadrature import build_reference, compute_statistics
from scipy import stats
from scipy.special import ndtr, softmax

import retrodict as rd

FIELD_VARIANTS = ("fast", "jax")
LENGTH_MEDIAN, LENGTH_SIGMA = 0.5, 0.5
SAMPLE_COUNT, LENGTH_NODE_COUNT = 400_000, 400  # of the importance sampling
THRESHOLD, MAX_LEVEL = 0.2, 5.0  # of the Gaussian values of the facies


def wrap_function(function, variant: str):
    """Return the model `function(xp, k, a)` in the form `variant`."""
    if variant == "fast":
        return rd.BlackBox(lambda k, a: function(np, k, a))
    import jax.numpy as jnp

    return rd.Differentiable(lambda k, a: function(jnp, k, a))


def build_ratio_case(rng, variant: str) -> Case:
    """Return data a / exp(W log k), where W averages a field with an unknown sd and length."""
    points = rng.random((round(draw_log_uniform(rng, 15, 120)), 2))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    averages = np.exp(-((distances[: rng.integers(4, 8)] / 0.2) ** 2))
    averages /= averages.sum(axis=1, keepdims=True)
    priors = {"a": stats.gamma(rng.uniform(3, 8), scale=0.2), "s": stats.lognorm(0.3, scale=0.7)}
    truth = rng.multivariate_normal(np.zeros(len(points)), 0.5 * np.exp(-4 * distances))
    noise_sd = draw_log_uniform(rng, 0.002, 0.05)
    data = priors["a"].mean() / np.exp(averages @ truth) + noise_sd * rng.normal(size=len(averages))
    level = stats.lognorm(0.7, scale=noise_sd) if rng.random() < 0.5 else None
    probabilities = (np.arange(LENGTH_NODE_COUNT) + 0.5) / LENGTH_NODE_COUNT
    lengths = stats.lognorm(LENGTH_SIGMA, scale=LENGTH_MEDIAN).ppf(probabilities)
    functionals = np.vstack([averages, np.eye(len(points))[-1]])
    factors = np.linalg.cholesky(
        [functionals @ np.exp(-2 * distances / length) @ functionals.T for length in lengths]
    )

    def sample_statistics() -> dict:
        """Draw the exact outputs about the data; with `a`, they determine the averages."""
        shape = LENGTH_NODE_COUNT, SAMPLE_COUNT // LENGTH_NODE_COUNT
        values = {name: prior.rvs(shape, random_state=rng) for name, prior in priors.items()}
        values["length"] = np.broadcast_to(lengths[:, None], shape)
        if level:
            values["noise_sd"] = level.rvs(shape, random_state=rng)
        errors = rng.standard_normal((len(data), *shape)) * values.get("noise_sd", noise_sd)
        log_outputs = np.log(np.maximum(data[:, None, None] + errors, 1e-300))
        scaled = ((np.log(values["a"]) - log_outputs) / values["s"]).swapaxes(0, 1)
        scores = np.linalg.inv(factors[:, :-1, :-1]) @ scaled
        log_weights = -(scores**2).sum(axis=1) / 2 - log_outputs.sum(axis=0)
        log_weights -= np.linalg.slogdet(factors[:, :-1, :-1])[1][:, None]
        log_weights -= len(data) * np.log(values["s"])
        last = (factors[:, -1:, :-1] @ scores)[:, 0] + factors[:, -1, -1:] * rng.normal(size=shape)
        values[f"k[{len(points) - 1}]"] = np.exp(values["s"] * last)
        columns = np.column_stack([column.ravel() for column in values.values()])
        return compute_statistics(list(values), columns, softmax(log_weights).ravel())

    priors_by_name = priors | {
        "length": rd.LogNormal(LENGTH_MEDIAN, LENGTH_SIGMA),
        "k": rd.KernelField(points, sd="s", length="length", log=True),
    }
    model = wrap_function(lambda xp, k, a: a / xp.exp(averages @ xp.log(k)), variant)
    problem = rd.Problem(model, priors_by_name, data, rd.GaussianNoise(sd=level or noise_sd))
    reference = build_reference(sample_statistics(), sample_statistics())
    return Case(problem, reference, f"{len(points)} values, noise {noise_sd:.2g}")


def compute_facies_posterior(
    likelihoods: np.ndarray, correlation: float, level_count: int
) -> tuple[float, np.ndarray]:
    """Return the evidence, and each cell's probability of exceeding `THRESHOLD`.

    `likelihoods[block, count]` is for the number of such cells in each of equal blocks. The field
    is a Markov chain, which the forward-backward algorithm integrates on `level_count` intervals.
    """
    edges = THRESHOLD + np.linspace(-MAX_LEVEL, MAX_LEVEL, level_count + 1)
    levels, block_size = (edges[1:] + edges[:-1]) / 2, likelihoods.shape[1] - 1
    transition = np.exp(-((levels - correlation * levels[:, None]) ** 2) / (2 - 2 * correlation**2))
    transition /= transition.sum(axis=1, keepdims=True)
    above_mask, cells = levels > THRESHOLD, range(len(likelihoods) * block_size)
    state, forward = np.diff(ndtr(edges)), []
    for cell in cells:  # `state` is indexed by the count within the block, and by the level
        if cell % block_size == 0:
            state = np.outer(np.arange(block_size + 1) == 0, state)
        forward.append(np.where(above_mask, np.roll(state, 1, axis=0), state))
        state = forward[-1] @ transition
        if (cell + 1) % block_size == 0:
            state = likelihoods[cell // block_size] @ state
    evidence, backward, probabilities = state.sum(), np.ones((1, level_count)), []
    for cell in reversed(cells):
        if (cell + 1) % block_size == 0:
            backward = np.outer(likelihoods[cell // block_size], backward[0])
        backward = backward @ transition.T
        probabilities.append((forward[cell] * backward)[:, above_mask].sum() / evidence)
        backward = np.where(above_mask, np.roll(backward, -1, axis=0), backward)
    return evidence, np.array(probabilities[::-1])


def build_facies_case(rng, variant: str) -> Case:
    """Return block averages of two facies on a line. The length is unknown in half the cases."""
    block_count, block_size = rng.integers(4, 9), rng.integers(5, 10)
    line = np.linspace(0, 3, block_count * block_size)
    averages = np.kron(np.eye(block_count), np.ones(block_size) / block_size)
    correlations = np.exp(-2 * abs(line[:, None] - line) / LENGTH_MEDIAN)
    truth = rng.multivariate_normal(0 * line, correlations) > THRESHOLD
    noise_sd = rng.uniform(0.45, 0.7) / block_size
    data = averages @ truth + noise_sd * rng.normal(size=block_count)
    likelihoods = stats.norm.pdf(data[:, None], np.linspace(0, 1, block_size + 1), noise_sd)
    is_length_unknown = rng.random() < 0.5
    scores = np.linspace(-4.5, 4.5, 61) if is_length_unknown else np.zeros(1)
    lengths = LENGTH_MEDIAN * np.exp(LENGTH_SIGMA * scores)

    def integrate_statistics(level_count: int) -> dict:
        evidences, tables = zip(
            *(
                compute_facies_posterior(likelihoods, np.exp(-2 * line[1] / length), level_count)
                for length in lengths
            ),
            strict=True,
        )
        weights = np.array(evidences) * stats.norm.pdf(scores)
        statistics = compute_statistics(["length"], lengths[:, None], weights) if scores[0] else {}
        for cell, probability in enumerate(weights @ tables / weights.sum()):
            binary = np.array([[0.0], [1.0]]), np.array([1 - probability, probability])
            statistics[f"k[{cell}]"] = compute_statistics([""], *binary)[""]
        return statistics

    coarse, fine = integrate_statistics(100), integrate_statistics(200)
    # The sd of a nearly certain cell has a large relative Monte Carlo error.
    judged = {k: entry for k, entry in fine.items() if k == "length" or entry["sd"] > 0.3}
    field = rd.KernelField(
        line,
        sd=1,
        length="length" if is_length_unknown else LENGTH_MEDIAN,
        transform=lambda g: np.where(g > THRESHOLD, 1.0, 0.0),
    )
    prior = {"k": field, "a": 1.0}
    prior |= {"length": rd.LogNormal(LENGTH_MEDIAN, LENGTH_SIGMA)} if is_length_unknown else {}
    model = wrap_function(lambda xp, k, a: a * (averages @ k), variant)
    problem = rd.Problem(model, prior, data, rd.GaussianNoise(sd=noise_sd))
    description = f"{len(line)} values{', unknown length' * is_length_unknown}"
    return Case(problem, build_reference(coarse, judged), description)


FIELD_FAMILIES = {"ratio": build_ratio_case, "facies": build_facies_case}


def get_field_family(seed: int) -> str:
    return list(FIELD_FAMILIES)[seed % len(FIELD_FAMILIES)]


def build_field_case(seed: int, variant: str) -> Case:
    """Return field problem number `seed` in the form `variant`, one of `FIELD_VARIANTS`."""
    return FIELD_FAMILIES[get_field_family(seed)](np.random.default_rng([seed, 2]), variant)
