"""An imaginary part is refused by name, except in complex data and a model of those."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from problems import make_problem

import retrodict as rd

PRIOR = {"x": rd.Normal(0, 1)}
REAL_MODEL = rd.BlackBox(lambda x: np.real([x, 2 * x]))
OBJECT_ARRAY = np.array([np.complex128(1 + 1j), 2], object)


def invert_model(model=REAL_MODEL, forecasts=None, **options):
    problem = replace(make_problem(model, PRIOR, [1, 2], 1), forecasts=forecasts or {})
    return rd.invert(problem, seed=0, **options)


CALLS = {
    "data": lambda: rd.invert(make_problem(REAL_MODEL, PRIOR, pd.Series([1j, 2]), 1), seed=0),
    "object data": lambda: make_problem(REAL_MODEL, PRIOR, OBJECT_ARRAY, 1),
    "prior": lambda: rd.Normal(1j, 1),
    "prior covariance": lambda: rd.MultivariateNormal(0, [[2, 1j], [-1j, 2]]),
    "field": lambda: rd.Matern(np.linspace(0, 1, 5), sd=1, length=np.complex128(1 + 1j)),
    "kernel": lambda: rd.KernelField(np.arange(3.0), sd=1, length=1, kernel=lambda r: 1j**r),
    "noise": lambda: rd.GaussianNoise(sd=[1, 1 + 1j]),
    "noise times": lambda: rd.GaussianNoise(sd=1, correlation_time=1, times=[0, 1j]),
    "no_data": lambda: rd.BlackBox(lambda x: x, no_data=1j),
    "start": lambda: invert_model(start={"x": 1j}),
    "output": lambda: invert_model(rd.BlackBox(lambda x: [x, 1j * x])),
    "object output": lambda: invert_model(rd.BlackBox(lambda x: x * OBJECT_ARRAY)),
    "output in a region": lambda: invert_model(rd.BlackBox(lambda x: np.emath.sqrt([x, x]))),
    "traced output": lambda: invert_model(rd.Differentiable(lambda x: x * np.array([1, 1j]))),
    "jacobian": lambda: invert_model(rd.BlackBox(REAL_MODEL.fn, jacobian=lambda x: [1, 2 + 1j])),
    "adjoint": lambda: invert_model(rd.BlackBox(REAL_MODEL.fn, adjoint=lambda w, x: 1j + w[0])),
    "forecast": lambda: invert_model(forecasts={"phase": lambda x: np.exp(1j * x)}),
    "model's forecast": lambda: invert_model(rd.BlackBox(lambda x: ([x, x], {"phase": 1j}))),
    "parameter": lambda: REAL_MODEL(x=1j),
    "traced parameter": lambda: rd.Differentiable(lambda x: x.real)(x=1j),
    "call": lambda: rd.BlackBox(lambda x: 1j * x)(x=1),
}


@pytest.mark.parametrize("case", CALLS)
def test_an_imaginary_part_is_refused(case):
    with pytest.raises(rd.InputError, match="complex"):
        CALLS[case]()


def test_a_zero_imaginary_part_is_accepted():
    model = rd.BlackBox(lambda x: np.array([x, 2 * x], complex))
    fit = rd.best_fit(make_problem(model, PRIOR, [1 + 0j, 2], 1), seed=0)
    assert fit.parameters["x"] == pytest.approx(5 / 6, 1e-4)


def test_a_complex_nan_is_nan():
    outputs = rd.BlackBox(lambda x: [complex(np.nan, np.nan), x])(x=1)
    np.testing.assert_array_equal(outputs, [np.nan, 1])
