"""Outputs at missing data, where a model may return NaN without failing."""

import numpy as np

from retrodict.numerics.arrays import Floats

# A solve with a non-finite output has failed, in caches and checkpoints alike. So an output that
# the model leaves undefined at a missing datum travels as this number, which no model produces.
UNDEFINED_OUTPUT = -1.2345678901234567e-271


def restore_gaps(outputs: Floats) -> Floats:
    """Return `outputs` with NaN in place of `UNDEFINED_OUTPUT`, as a user reads them."""
    return np.where(outputs == UNDEFINED_OUTPUT, np.nan, outputs)
