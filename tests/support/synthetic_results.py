"""Results that are built from arrays instead of an inversion, for tests of their figures."""

import numpy as np
import xarray as xr

import retrodict as rd
from retrodict.models.data_set import format_variable_name

DRAW_SHAPE = (2, 50)


def add_draws(values, sd=0.1, shape=DRAW_SHAPE, seed=0):
    """Return normal draws (chain, draw, ...) around `values`, with their labels and attributes."""
    values = values if isinstance(values, xr.DataArray) else xr.DataArray(values)
    errors = np.random.default_rng(seed).normal(size=(*shape, *values.shape))
    dims = ("chain", "draw", *values.dims)
    return xr.DataArray(values.values + sd * errors, values.coords, dims, attrs=values.attrs)


def build_result(posterior=None, **variables_by_group):
    """Return a result whose groups have these variables, by name."""
    variables_by_group["posterior"] = posterior or {"a": add_draws(1.0)}
    return rd.Result({k: xr.Dataset(v) for k, v in variables_by_group.items()}, {"trusted": True})


def build_fit_result(data_sets, predictions=None, noise_sd=1.0, censoring=None):
    """Return a result with these `data_sets`, and draws within 0.01 of the `predictions`.

    A data set that is absent from `predictions` is predicted by its own values.
    """
    constants, predictive = {}, {}
    for name, data in data_sets.items():
        centre = data.copy(data=(predictions or {}).get(name, data.fillna(1).values))
        predictive[format_variable_name(name, "prediction")] = add_draws(centre, 1e-3, (2, 5))
        constants[format_variable_name(name, "noise_sd")] = xr.full_like(data, noise_sd, float)
        if name in (censoring or {}):
            constants[format_variable_name(name, "censoring")] = data.copy(data=censoring[name])
    return build_result(
        observed_data=data_sets, constant_data=constants, posterior_predictive=predictive
    )


def build_state_group(mesh, components):
    """Return the variables of a state on `mesh`, from each component's mean at the vertices."""
    mean = np.concatenate(list(components.values()))
    return {
        "mean": ("unknown", mean),
        "sd": ("unknown", 0.01 + 0.1 * np.abs(mean)),
        "points": (("axis", "vertex"), mesh.p),
        "cells": (("corner", "cell"), mesh.t),
        "vertex_unknowns": (("name", "vertex"), np.arange(mean.size).reshape(len(components), -1)),
        "name": ("name", list(components)),
    }
