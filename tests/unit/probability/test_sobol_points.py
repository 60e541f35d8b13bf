"""Sobol points, against SciPy's."""

import numpy as np
import pytest
from scipy.stats import qmc

from retrodict.probability.sobol import generate_sobol


@pytest.mark.parametrize(("dim", "count"), [(1, 1), (2, 100), (3, 512), (12, 5000), (13, 30)])
def test_sobol_points_are_scipys(dim, count):
    actual_rng, expected_rng = np.random.default_rng(4), np.random.default_rng(4)
    for _ in range(2):
        expected = qmc.Sobol(dim, rng=expected_rng).random_base2(13)[:count]
        np.testing.assert_array_equal(generate_sobol(dim, count, actual_rng), expected)
