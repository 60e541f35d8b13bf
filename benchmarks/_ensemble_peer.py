"""ES-MDA from `iterative-ensemble-smoother`, and the search for its best settings."""

from functools import partial
from typing import NamedTuple

import numpy as np
from _ensemble_reference import compute_errors, compute_moments, load_or_compute

import retrodict as rd

STEP_COUNTS = (1, 2, 3, 4, 6, 9, 13, 19, 27, 39)
INFLATION_RATIOS, LOCALISATIONS = (1, 30), ("adaptive", "none", 3.0, 1.5, 0.75)


class PeerSettings(NamedTuple):
    """The ensemble is the largest that the budget allows, with one last pass for the forecasts."""

    step_count: int = 6
    inflation_ratio: int = 1  # the first step's noise inflation over the last step's
    localisation: str | float = "none"  # or "adaptive", or the distance at which a taper is zero

    def get_ensemble_size(self, budget):
        return budget // (self.step_count + 1)


def compute_taper(case, radius):
    """Return Gaspari and Cohn's (1999) taper, shape (unknowns, data).

    It is zero beyond the distance `radius`, and 1 for an unknown or a datum without a position.
    """
    layout = case.problem.joint.layout
    positions = np.full((layout.size, 2), np.nan)
    for name, points in case.model.parameter_positions.items():
        positions[layout.slices[name]] = points
    distances = np.linalg.norm(positions[:, None] - case.model.data_positions, axis=-1)
    r = np.minimum(2 * np.nan_to_num(distances) / radius, 2)
    inner = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], r)
    outer = np.polyval([1 / 12, -1 / 2, 5 / 8, 5 / 3, -5, 4], r) - 2 / (3 * np.maximum(r, 1))
    return np.where(r <= 1, inner, outer)


def build_smoother(case, settings, generator):
    """Return the smoother, and its function that updates `X` of shape (unknowns, members)."""
    import iterative_ensemble_smoother as ies

    smoother_class, options = ies.ESMDA, {}
    if settings.localisation == "adaptive":
        smoother_class, options = ies.AdaptiveESMDA, {"n_jobs": 1}
    elif settings.localisation != "none":
        apply_taper = partial(np.multiply, compute_taper(case, settings.localisation))
        smoother_class, options = ies.LocalizedESMDA, {"localization_callback": apply_taper}
    inflation = np.geomspace(settings.inflation_ratio, 1, settings.step_count)
    smoother = smoother_class(case.noise_sd**2, case.data, alpha=inflation, seed=generator)
    return smoother, partial(smoother.assimilate_batch, **options)


def transform_blocks(case, rows, is_normal):
    """Return `rows` after the latent transform of each prior that is, or is not, normal."""
    rows = rows.copy()
    for name, entries in case.problem.joint.layout.slices.items():
        if isinstance(case.prior[name], rd.Matern | rd.Normal) == is_normal:
            rows[:, entries] = case.prior[name].transform_latent(rows[:, entries])
    return rows


def run_peer(case, budget, settings):
    """Return the moments of the final ensemble, from at most `budget` runs of the model.

    The smoother updates the values of normal fields, where localisation has a meaning, and the
    standard normal quantiles of bounded parameters.
    """
    generator = np.random.default_rng(case.data_index)
    smoother, update_ensemble = build_smoother(case, settings, generator)
    latent = generator.standard_normal((settings.get_ensemble_size(budget), len(case.truth)))
    ensemble = transform_blocks(case, latent, is_normal=True)
    for _ in range(settings.step_count):
        rows = transform_blocks(case, ensemble, is_normal=False)
        predictions = np.array([case.model.solve(**case.split_row(row)).predicted for row in rows])
        smoother.prepare_assimilation(Y=predictions.T, truncation=1.0)
        ensemble = update_ensemble(X=ensemble.T).T
    rows = transform_blocks(case, ensemble, is_normal=False)
    return compute_moments(rows, case.run_batch(rows)[1])


def load_peer_moments(case, budget, settings, cache_directory):
    """Return the cached result of `run_peer`, computing it if it is missing."""
    file_name = "-".join(map(str, (case.name, case.data_index, budget, *settings))) + ".json"
    compute = partial(run_peer, case, budget, settings)
    return load_or_compute(cache_directory / "esmda" / file_name, case, compute)


def tune_peer(cases, references, budget, cache_directory):
    """Return the settings with the least mean error over `cases`, and each case's errors there.

    A coordinate search tunes the step count, the inflation, the localisation and the step count
    again. Each moves to a neighbouring value for as long as that lowers the error.
    """
    errors = {}

    def compute_mean_error(settings):
        if settings not in errors:
            errors[settings] = [
                compute_errors(load_peer_moments(case, budget, settings, cache_directory), exact)
                for case, exact in zip(cases, references, strict=True)
            ]
        return np.mean([case_errors["error"] for case_errors in errors[settings]])

    def tune_setting(settings, field_name, values):
        index = values.index(getattr(settings, field_name))
        neighbours = values[max(index - 1, 0) : index + 2]
        candidates = [settings._replace(**{field_name: value}) for value in neighbours]
        best = min([settings, *candidates], key=compute_mean_error)
        return best if best == settings else tune_setting(best, field_name, values)

    settings = tune_setting(PeerSettings(), "step_count", STEP_COUNTS)
    settings = tune_setting(settings, "inflation_ratio", INFLATION_RATIOS)
    settings = tune_setting(settings, "localisation", LOCALISATIONS)
    settings = tune_setting(settings, "step_count", STEP_COUNTS)
    return settings, errors[settings]
