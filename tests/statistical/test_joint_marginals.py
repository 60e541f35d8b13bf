"""Joint reduction with truncated and SciPy priors, whose marginals the model stores as tables."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from joint_inversions import build_transient_rod
from monte_carlo import assert_marginals
from problems import make_darcy_problem
from scipy import stats
from scipy.special import softmax

import retrodict as rd
from retrodict.inference.method import Method
from retrodict.inference.planner import plan_strategies
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.strategies.base import Traits
from retrodict.inference.strategies.faster_joint import FasterJointStrategy
from retrodict.numerics.backend import use_double_precision
from retrodict.reduction.joint.parameters import Coordinates

NOISE_SD, TIMES = 0.2, np.linspace(0, 1, 40)
FIELD_MATRIX = 0.05 * np.cos(np.outer(TIMES, np.arange(60)) / 6)
PRIOR = {"f": rd.Normal(0, 1, size=60), "a": rd.Normal(0, 1, low=0), "b": stats.gamma(2, scale=0.5)}


def predict_series(f, a, b):
    return FIELD_MATRIX @ f + a + b * np.sin(40 * TIMES)


def build_series_problem(prior=PRIOR):
    data = predict_series(np.zeros(60), 0.05, 0.08)
    return rd.Problem(rd.Differentiable(predict_series), prior, data, rd.GaussianNoise(sd=NOISE_SD))


def build_joint_prior(priors):
    return rd.Problem(rd.BlackBox(lambda **_: 0.0), priors, [0.0], rd.GaussianNoise(sd=1)).joint


def test_the_tables_reproduce_the_priors_and_invert_them():
    priors = {
        "truncated": rd.Normal([0, 1, 0], 2, low=-1, high=4),
        "uniform": rd.Uniform(1, 2),
        "logarithmic": rd.LogNormal(1e-9, 3, high=1e-8),
        "normal": rd.Normal(3, 1),
        "beta": stats.beta(0.7, 4),
        "heavy": stats.cauchy(5, 0.1),
    }
    prior = build_joint_prior(priors)
    coordinates = Coordinates.from_prior(prior, np.eye(prior.dim))
    z = 1.3 * np.random.default_rng(0).standard_normal((200, prior.dim))
    x = prior.transform_latent(z)
    np.testing.assert_allclose(prior.invert_transform(coordinates.decoder(z)), z, atol=2e-5)
    np.testing.assert_allclose(coordinates(x), z, atol=2e-5)
    scales = prior.compute_scales(z[0], x[0])
    np.testing.assert_allclose(coordinates.decoder.compute_derivatives(z[0]), scales, rtol=1e-4)
    entries = np.array([7, 3, 0, 7, 4])
    np.testing.assert_allclose(
        coordinates.decoder.select_entries(entries)(z), coordinates.decoder(z)[:, entries]
    )
    with use_double_precision():
        traced = jax.jit(lambda c, z: c(c.decoder(z)))(coordinates, jnp.asarray(z[0]))
    np.testing.assert_allclose(traced, z[0], atol=1e-8)
    x[0, 0] = -1.01
    assert np.isnan(coordinates(x[0])).all()
    assert coordinates.express_in_prior(prior) is not None
    for changes in [{"beta": stats.beta(0.7, 4.01)}, {"normal": rd.Normal(3, 1, low=0)}]:
        assert coordinates.express_in_prior(build_joint_prior(priors | changes)) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": rd.Normal(0, "b", size=60)}, "prior of 'f'"),
        ({"f": rd.KernelField(np.arange(60.0), sd=1, length=9, bounds=(0, 1))}, "prior of 'f'"),
        ({"f": rd.Normal(0, 1, low=0, size=5000)}, "5,000 unknowns.*not 5,002"),
    ],
)
def test_other_priors_are_refused_on_request_and_skipped_by_the_planner(changes, message):
    model = rd.Differentiable(lambda f, a, b: f[:3] + a + b)
    problem = rd.Problem(model, PRIOR | changes, np.ones(3), rd.GaussianNoise(sd=1))
    with pytest.raises(rd.InputError, match=message):
        rd.invert(problem, method="joint")
    with open_context(problem, Settings(seed=0)) as context:
        plan = plan_strategies(Method(), Traits.from_context(context), context.policy)
    assert plan
    assert not any(isinstance(strategy, FasterJointStrategy) for strategy, _ in plan)


@pytest.mark.slow
def test_a_saved_model_gives_the_posterior_of_quadrature(tmp_path):
    problem = build_series_problem()
    rd.reduce(problem, seed=0).save(tmp_path / "model.npz")
    loaded = rd.load(tmp_path / "model.npz", physics=predict_series)
    result = rd.invert(problem, seed=0, reduced=loaded)
    assert result.summary["choice"]["why"] == "the model that you gave passed the check"
    a, b = np.linspace(0, 1, 401)[1::2], np.linspace(0, 0.5, 401)[1::2]
    covariance = NOISE_SD**2 * np.eye(len(TIMES)) + FIELD_MATRIX @ FIELD_MATRIX.T
    errors = problem.data - predict_series(np.zeros(60), a[:, None, None], b[:, None])
    log_density = stats.multivariate_normal.logpdf(errors, cov=covariance)
    weights = softmax(log_density - a[:, None] ** 2 / 2 + PRIOR["b"].logpdf(b))
    assert_marginals(result, {"a": (a, weights.sum(axis=1)), "b": (b, weights.sum(axis=0))}, 0.05)

    changed = build_series_problem(PRIOR | {"b": stats.gamma(3)})
    notes = rd.invert(changed, seed=0, reduced=loaded, ess=100).summary["notes"]
    assert any("other tabulated distributions" in note for note in notes)


def build_darcy_case(hyper):
    problem = make_darcy_problem()
    changes = {"source": rd.LogNormal(1, 0.3, high=1.5), "top": stats.beta(2, 3, loc=0.5)}
    return replace(problem, prior=problem.prior | changes), rd.Joint(
        reference="prior", hyper=hyper, tolerance=0.5
    )


def build_transient_case():
    prior = {"q": stats.gamma(3, scale=0.5), "h": rd.Normal(0, 1, high=0.5)}
    problem = rd.Problem(build_transient_rod(), prior, np.ones((3, 2)), rd.GaussianNoise(sd=0.03))
    return problem, rd.Joint(reference="prior", tolerance=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["interpolation", "cubature", "transient"])
def test_saved_models_of_equations_predict_across_the_prior(kind, tmp_path):
    problem, options = build_transient_case() if kind == "transient" else build_darcy_case(kind)
    rd.reduce(problem, joint=options, seed=0).save(tmp_path / "model.npz")
    loaded, layout = rd.load(tmp_path / "model.npz", physics=problem), problem.joint.layout
    z = np.random.default_rng(1).standard_normal((20, layout.size))
    x = problem.joint.transform_latent(z)
    exact = np.array([problem.model(**layout.unpack(row)).ravel() for row in x])
    errors = np.linalg.norm(loaded.many(**layout.unpack_rows(x)) - exact, axis=1)
    assert np.median(errors) < 1.5 * options.tolerance * problem.noise.sd
