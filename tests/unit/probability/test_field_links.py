"""The arguments `bounds` and `transform` of a field."""

import math

import numpy as np
import pytest
from scipy import stats

import retrodict as rd

LINE = np.linspace(0, 1, 20)


def build_field(**options):
    return rd.KernelField(LINE, **{"sd": 1, "length": 0.3} | options)


@pytest.mark.parametrize(
    ("options", "distribution"),
    [
        ({"bounds": (0.05, 0.4)}, stats.uniform(0.05, 0.35)),
        ({"bounds": (1e-14, 1e-10), "log": True}, stats.loguniform(1e-14, 1e-10)),
        ({"bounds": (2, None)}, stats.lognorm(1, loc=2)),
        ({"transform": np.square}, stats.chi2(1)),
    ],
)
def test_each_value_has_the_stated_distribution(options, distribution):
    draws = build_field(**options).sample(2000, seed=0)
    assert stats.kstest(draws[:, 7], distribution.cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("transform", "has_jumps", "is_invertible"),
    [
        (lambda g: 1 / (1 + np.exp(-g)), False, True),
        (lambda g: np.exp(5 * g), False, True),
        (lambda g: np.tanh(g / 0.01), False, False),
        (lambda g: np.clip(g, 0, 1), False, False),
        (np.abs, False, False),
        (lambda g: np.where(g > 0, 3.0, 1e-3), True, False),
        (lambda g: g + 0.1 * (g > 0.37), True, False),
        (lambda g: np.digitize(g, [-0.5, 0.8]), True, False),
        (lambda g: np.where(g > LINE, 1e-12, 1e-15), True, False),
    ],
)
def test_a_transform_is_classified_and_has_a_right_inverse(transform, has_jumps, is_invertible):
    field = build_field(transform=transform)
    assert (field.has_jumps, field.to_invertible() is field) == (has_jumps, is_invertible)
    x = field.sample(3, seed=1)
    np.testing.assert_allclose(field.link(field.link.invert_values(x)), x, 1e-6, 1e-9 * x.max())


def test_a_jump_is_found_if_the_sd_is_unknown():
    assert build_field(sd="s", transform=lambda g: np.where(g > 30, 1, 2)).has_jumps
    assert not build_field(sd="s", transform=np.exp).has_jumps


def test_a_smoothed_threshold_is_a_normal_distribution_function():
    link = build_field(transform=lambda g: np.where(g > 0.3, 5.0, 1.0)).link.smooth_jumps(0.1)
    g, expected = np.linspace(0, 0.57, len(LINE)), stats.norm(0.3, 0.1)
    np.testing.assert_allclose(link(g), 1 + 4 * expected.cdf(g), atol=1e-3)
    np.testing.assert_allclose(link.compute_derivative(g), 4 * expected.pdf(g), atol=1e-2)


def test_a_changed_link_changes_the_fingerprint():
    options = [
        {},
        {"bounds": (0, 1)},
        {"bounds": (0, 2)},
        {"transform": lambda g: np.where(g > 0, 1, 2)},
        {"transform": lambda g: np.where(g > 1e-3, 1, 2)},
        {"transform": lambda g: np.where(g > 0, 1, 3)},
    ]
    arguments = [build_field(**option).arguments.values() for option in options]
    assert len({b"".join(a.tobytes() for a in arrays) for arrays in arguments}) == len(options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": 3}, "must be a pair"),
        ({"bounds": (1, 1)}, "empty range"),
        ({"bounds": (np.nan, 1)}, "empty range"),
        ({"bounds": (0, [1, 2])}, "shapes"),
        ({"bounds": (0, 1), "log": True}, "positive and finite"),
        ({"bounds": (1e-14, 1e-10), "log": True, "mean": -27}, "whole field at one of its bounds"),
        ({"bounds": (0, 1), "transform": np.exp}, "without log= or bounds="),
        ({"transform": "tanh"}, "must be a function"),
        ({"transform": math.tanh}, "use numpy in place of math"),
        ({"transform": np.sum}, "one real number for each value"),
        ({"transform": np.log}, "returned nan"),
        ({"transform": lambda g: g - g.mean(axis=-1, keepdims=True)}, "must be pointwise"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(rd.InputError, match=message):
        build_field(**options)
