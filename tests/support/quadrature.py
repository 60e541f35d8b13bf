"""Reference posteriors by quadrature, independent of the library's priors and samplers."""

import numpy as np
from scipy import stats

import retrodict as rd


def compute_log_prior(prior, x):
    """Return the log density of `prior` at `x` from SciPy, independently of our transforms."""
    if isinstance(prior, rd.Normal):
        return stats.norm.logpdf(x, prior.mean, prior.sd)
    if isinstance(prior, rd.LogNormal):
        return stats.lognorm.logpdf(x, prior.sigma, scale=prior.median)
    if isinstance(prior, rd.LogUniform):
        return stats.loguniform.logpdf(x, prior.low, prior.high)
    return stats.uniform.logpdf(x, prior.low, prior.high - prior.low)


def integrate_marginals(predict, problem, ranges, count):
    """Return the grid and marginal weights of each scalar, by the midpoint rule.

    `predict` takes columns of parameter values, and returns one row of data for each.
    """
    edges = {name: np.linspace(*bounds, count + 1) for name, bounds in ranges.items()}
    axes = {name: (edge[1:] + edge[:-1]) / 2 for name, edge in edges.items()}
    grid = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    with np.errstate(all="ignore"):
        y = predict(**{name: values.reshape(-1, 1) for name, values in grid.items()})
        log_density = -0.5 * np.sum(((y - problem.data) / problem.noise.sd) ** 2, axis=1)
    log_density = np.nan_to_num(log_density, nan=-np.inf).reshape((count,) * len(axes))
    log_density = log_density + sum(
        compute_log_prior(problem.prior[name], values)
        for name, values in zip(axes, np.ix_(*axes.values()), strict=True)
    )
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    return {
        name: (axis, np.moveaxis(weights, i, 0).reshape(count, -1).sum(axis=1))
        for i, (name, axis) in enumerate(axes.items())
    }


def vectorise_model(model):
    """Return `model` as a `predict` function for `integrate_marginals`; failed solves give NaN."""

    def solve_point(**point):
        try:
            return model(**point)
        except rd.RetrodictError:
            return np.nan

    def predict_rows(**columns):
        rows = zip(*(column[:, 0] for column in columns.values()), strict=True)
        outputs = [solve_point(**dict(zip(columns, row, strict=True))) for row in rows]
        return np.array(np.broadcast_arrays(*outputs))

    return predict_rows
