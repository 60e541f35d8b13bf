"""The detection of no-data values among forecasts."""

import numpy as np
import pytest
from scipy import stats

from retrodict.models.no_data import find_forecast_no_data


@pytest.mark.parametrize(
    ("draws", "expected_count"),
    [
        ([[-700], [-710], [-999]], 1),
        ([[-998], [-998], [-999]], 0),
        ([[100], [50_000], [-9999]], 1),
        ([[1e28], [3e29], [1e30]], 0),
        ([[5, -1e30], [6, -1e30]], 2),
        ([[1005, 999], [1006, 999]], 0),
        ([[5, 10_001], [9999, 9999]], 1),
    ],
)
def test_forecast_values_are_compared_with_the_other_draws(draws, expected_count):
    assert find_forecast_no_data("auto", np.array(draws, float), np.ones(1)).sum() == expected_count


def test_scaled_codes_are_found_in_every_entry():
    x, dry, inactive = np.linspace(-1, 1, 50), -999 * 0.3048, -9999 * 0.3048
    is_dry, is_inactive = x > 0.5, x < -0.9
    draws = np.c_[
        np.select([is_dry, is_inactive], [dry, inactive], 100 + x),
        np.where(is_dry, dry, 3),
        np.where(is_dry, dry, x > 0),
        np.full(50, inactive),
        np.where(is_dry, -5e30, 3),
    ]
    mask = find_forecast_no_data("auto", draws, np.ones(1))
    np.testing.assert_array_equal(mask, np.isin(draws, [dry, inactive, -5e30]))
    assert not find_forecast_no_data((), draws, np.ones(1)).any()


def test_valid_repeated_values_are_kept():
    x = stats.norm.ppf(np.linspace(0.001, 0.999, 400))
    draws = np.c_[
        np.where(x > 0, 0, 1e4 + x),
        np.where(x > 0, 2.345678, 1e4 + x),  # a minimum flow
        np.where(x > 0, 1e6, 100 + x),  # a penalty
        np.where(x > 0, -1000, 50 + x),  # a loss
        np.clip(np.exp(4 * x), 0.123456, 1234.56),
        np.maximum(x, -0.123456),
        np.round(np.exp(3 * x)),
        np.sign(x) * np.pi,
        np.where(x > 0, 1.2345e-12, 6.789e-7),
        np.outer(x > 1, [1, -1, 1234.56, -1234.56, 1e9, 1e10]),
    ]
    assert not find_forecast_no_data("auto", draws, np.ones(1)).any()
