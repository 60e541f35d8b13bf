"""Error messages for mistakes with data sets, their noise and their models."""

import numpy as np
import pandas as pd
import pytest

import retrodict as rd

PRIOR, NOISE = {"rate": rd.LogNormal(1, 1)}, rd.GaussianNoise(sd=1)


def test_a_prediction_outside_the_support_names_its_data_set():
    model = rd.BlackBox(lambda rate: {"head": np.full(3, rate), "cells": [rate, -rate]})
    data, noise = {"head": [1, 2, 3], "cells": [4, 5]}, {"head": NOISE, "cells": rd.PoissonNoise()}
    with pytest.raises(rd.InputError, match="prediction for datum 2 of 'cells' is -"):
        rd.best_fit(rd.Problem(model, PRIOR, data, noise), seed=0)


def test_a_dictionary_of_outputs_needs_a_dictionary_of_data():
    problem = rd.Problem(rd.BlackBox(lambda rate: {"head": rate}), PRIOR, [1.0], NOISE)
    with pytest.raises(rd.InputError, match="keys 'head', but the data are one array"):
        rd.best_fit(problem, seed=0)


def test_a_noise_level_cannot_name_a_parameter():
    with pytest.raises(rd.InputError, match="sd is 'spread', but it cannot name a parameter"):
        rd.GaussianNoise(sd="spread")


def test_the_suggested_conversion_of_a_data_frame_is_accepted():
    frame, noise = pd.DataFrame({"head": [1.0], "flow": [2.0]}), {"head": NOISE, "flow": NOISE}
    model = rd.BlackBox(lambda rate: {"head": [rate], "flow": [2 * rate]})
    with pytest.raises(rd.InputError, match=r"data=dict\(frame\)"):
        rd.Problem(model, PRIOR, frame, noise)
    assert list(rd.Problem(model, PRIOR, dict(frame), noise).data) == ["head", "flow"]
