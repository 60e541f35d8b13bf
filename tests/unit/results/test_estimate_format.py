"""The formatting of estimates."""

import pytest

from retrodict.results.names import format_estimate


@pytest.mark.parametrize(
    ("value", "spread", "text"),
    [
        (6.78823, 0.0943, "6.7882"),
        (1234567.891, 0.5, "1234567.891"),
        (3.21e-20, 1e-20, "3.21e-20"),
        (0, 1, "0"),
    ],
)
def test_estimates_show_the_digits_that_matter(value, spread, text):
    assert format_estimate(value, spread) == text
