"""The tolerances for the validation of a surrogate."""

import numpy as np
from scipy import stats

from retrodict.inference.policy import ValidationPolicy
from retrodict.inference.validation import ValidationReport


def test_the_limits_of_the_check():
    unit = stats.zscore(np.arange(16.0), ddof=1)
    limit = 0.05 * np.sqrt(stats.chi2.ppf(0.05, 15) / 15)

    def get_failure_reason(spread, tail_error):
        return ValidationReport(
            None, 7 + spread * unit, 7 + np.array([tail_error]), ValidationPolicy()
        ).failure_reason

    assert not get_failure_reason(0.99 * limit, 0.49)
    assert "model_error" in get_failure_reason(1.01 * limit, 0)
    assert "tails" in get_failure_reason(0, 0.51)
    assert "tails" in get_failure_reason(0, -0.51)
