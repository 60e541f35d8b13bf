"""Kriging interpolants."""

import numpy as np

from retrodict.numerics import kriging


def test_the_interpolant_converges_and_has_its_own_slope():
    rng = np.random.default_rng(0)
    x, test_points = rng.standard_normal((160, 3)), 0.7 * rng.standard_normal((50, 3))

    def compute_values(x):
        return np.column_stack([np.sin(x[:, 0] + x[:, 1]), np.exp(x[:, 2] / 2)])

    fits = [
        kriging.fit_interpolant(x[:n], compute_values(x[:n]), np.ones(n, bool)).interpolant
        for n in (40, 160)
    ]
    coarse_error, fine_error = (
        np.abs(interpolant(test_points) - compute_values(test_points)).mean()
        for interpolant in fits
    )
    assert fine_error < coarse_error / 10 < 0.01
    differences = (
        fits[0](test_points[0] + 1e-3 * np.eye(3)) - fits[0](test_points[0] - 1e-3 * np.eye(3))
    ) / 2e-3
    np.testing.assert_allclose(
        fits[0].evaluate_at(test_points[:1]).apply_adjoint(np.eye(2)), differences.T, atol=1e-4
    )


def test_an_interpolant_is_tuned_on_a_core_that_thinning_would_remove():
    x = np.random.default_rng(0).standard_normal((2 * kriging.MAX_TUNING_POINTS, 2))
    core = np.isin(np.arange(len(x)), [0, 1, 3, 5, 7])
    interpolant = kriging.fit_interpolant(x, np.sin(x), core).interpolant
    np.testing.assert_allclose(
        interpolant(np.array([[0.3, -0.2]])), np.sin([[0.3, -0.2]]), atol=1e-3
    )
