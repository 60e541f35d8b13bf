"""Forecasts by the cheapest method that agrees with their exact values at validation draws."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from retrodict.errors import InferenceFailure, format_names
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.inference.context import InversionContext
from retrodict.inference.forecasts.sources import (
    ExtraOutputSource,
    ForecastSource,
    ForecastValues,
    ParameterSource,
    StateSource,
)
from retrodict.inference.model_types import is_reduced
from retrodict.inference.outcomes import Draws
from retrodict.models.axes import Axes
from retrodict.models.isolated_values import find_isolated_values
from retrodict.models.layout import Layout
from retrodict.models.no_data import describe_no_data, find_forecast_no_data
from retrodict.numerics import kriging
from retrodict.numerics.arrays import Flags, Floats, Ints
from retrodict.numerics.points import select_farthest_points, whiten_points
from retrodict.numerics.printed import estimate_resolution

MIN_DRAWS, MAX_DRAWS = 128, 4000
MAX_FORECAST_SIZE, MAX_FORECAST_ELEMENTS = 2**18, 2**25  # per draw, and for all draws
VALIDATION_DRAW_COUNT = 16  # at which a forecast is always exact
TAIL_DRAWS = 8
MIN_SD_RESOLUTIONS = 10  # lower limit on an sd, in units of the last printed digit
MIN_RELATIVE_SD = 1e-13  # of a forecast's largest sd; a smaller one is round-off
MAX_REPEAT_TESTS, REPEAT_TEST_STEP = 2, 1e-3  # the step is in posterior standard deviations


class ForecastDraws(NamedTuple):
    """The values of one forecast at a subset of the draws."""

    draws: Ints  # indices within each chain
    values: Floats  # (chains, draws, ...); NaN where it failed
    error: float  # in standard deviations; 0 if every value is exact
    failure: str  # the message of the first failure, or ""
    no_data_count: int = 0  # of the draws with a no-data value, which `values` holds as NaN
    no_data_description: str = ""  # of the first such value
    axes: Axes | None = None  # if the function returns labelled values


def iter_sources(context: InversionContext, draws: Draws | None = None) -> Iterator[ForecastSource]:
    """Yield the sources of the run's forecasts. They use any reduced model of `draws`."""
    if context.full.evaluator.max_extra_size:
        yield ExtraOutputSource(context)
    yield from iter_function_sources(context, draws)


def iter_function_sources(
    context: InversionContext, draws: Draws | None = None
) -> Iterator[ForecastSource]:
    """Yield the sources of the problem's own forecasts, as `iter_sources` does."""
    layout, forecasts = context.prior.layout, context.problem.forecasts
    if state_forecasts := {
        name: forecast for name, forecast in forecasts.items() if forecast.needs_state(layout)
    }:
        model = draws and (draws.joint_model or draws.posterior.evaluator.model)
        if model and is_reduced(model):
            select_values, solve_states = model.build_selector(layout), model.solve_states
            yield StateSource(context, state_forecasts, lambda x: solve_states(select_values(x)))
        else:
            yield StateSource(context, state_forecasts, None)
    yield from (
        ParameterSource(context, name, forecast)
        for name, forecast in forecasts.items()
        if name not in state_forecasts
    )


class RowPacker:
    """Packs forecast values into rows, in the layout of the largest of `first_values`."""

    def __init__(self, source: ForecastSource, first_values: list[ForecastValues]) -> None:
        self._source = source
        self.failure = ""
        label = format_names(source.forecasts) if source.forecasts else "of the model"
        if not (
            successes := [
                values for values in first_values if values and not isinstance(values, SolveFailure)
            ]
        ):
            cause = (
                first_values[0].message
                if isinstance(first_values[0], SolveFailure)
                else "It was not returned"
            )
            raise InferenceFailure(
                f"the forecast {label} fails at every draw tried. {cause.rstrip('.')}"
            )
        self.layout = Layout.from_values(
            max(successes, key=lambda values: sum(v.size for v in values.values()))
        )
        if not 0 < self.layout.size <= MAX_FORECAST_SIZE:
            raise InferenceFailure(
                f"the forecast {label} has {self.layout.size:,} values, and may have from 1 to "
                f"{MAX_FORECAST_SIZE:,}"
            )

    def pack_rows(self, results: list[ForecastValues]) -> Floats:
        """Return `results` as rows, with NaN where one failed, and record the first failure."""
        rows = np.full((len(results), self.layout.size), np.nan)
        for row, values in zip(rows, results, strict=True):
            if isinstance(values, SolveFailure):
                self.failure = self.failure or values.message
                continue
            for name, shape in self.layout.items:
                if name in values and values[name].shape == shape:
                    row[self.layout.slices[name]] = values[name].ravel()
                else:
                    self.failure = self.failure or f"It did not have its usual shape, {shape}."
        return rows

    def find_no_data(self, rows: Floats) -> Flags:
        """Return the mask of the no-data values in `rows`."""
        source = self._source
        return np.hstack(
            [
                find_forecast_no_data(
                    source.get_no_data(name), rows[:, columns], source.context.problem.schema.data
                )
                for name, columns in self.layout.slices.items()
            ]
        )

    def is_valid(self, rows: Floats) -> bool:
        """Return whether `rows` are finite and have no no-data value, as interpolation requires."""
        return bool(np.isfinite(rows).all() and not self.find_no_data(rows).any())

    def confirm_no_data(self, rows: Floats, x: Floats) -> Flags:
        """Return the mask of the no-data values in `rows`, which are at the distinct points `x`.

        A rare one may be at a single draw, so the largest isolated values are computed again at a
        nearby point, where only a constant repeats.
        """
        source, mask = self._source, self.find_no_data(rows)
        is_regular = ~mask & np.isfinite(rows)
        for name, columns in self.layout.slices.items():
            is_regular[:, columns] &= source.get_no_data(name) == "auto"
        magnitudes = np.abs(rows).max(
            axis=1, where=find_isolated_values(rows, is_regular), initial=0
        )
        if not magnitudes.any():
            return mask
        tested = np.argsort(-magnitudes)[: min(MAX_REPEAT_TESTS, np.count_nonzero(magnitudes))]
        prior, failure = source.context.prior, self.failure
        z = prior.invert_transform(x)
        nearby = self.pack_rows(
            source.compute_exact(prior.transform_latent(z[tested] + REPEAT_TEST_STEP * z.std(0)))
        )
        self.failure, nearby[nearby != rows[tested]] = failure, np.nan
        return self.find_no_data(np.vstack([rows, nearby]))[: len(rows)]

    def mask_no_data(self, rows: Floats, mask: Flags) -> dict[str, tuple[int, str]]:
        """Set the no-data values in `mask` to NaN, and refuse a forecast with no valid value.

        Returns by forecast the count of such rows, and a description of the first such value.
        """
        summary = {}
        for name, columns in self.layout.slices.items():
            values, is_no_data = rows[:, columns], mask[:, columns]
            if not is_no_data.any():
                continue
            description = describe_no_data(values[is_no_data][0], self._source.get_no_data(name))
            values[is_no_data] = np.nan
            if np.isnan(values).all():
                raise InferenceFailure(
                    f"at every draw tried, the forecast {name!r} is {description}"
                )
            summary[name] = int(is_no_data.any(axis=1).sum()), description
        return summary

    def compute_errors(
        self, rows: Floats, exact: Floats, reference_rows: Floats
    ) -> dict[str, float]:
        """Return each forecast's largest RMS error of `rows` against `exact`.

        The unit is the standard deviation of `reference_rows`. Rounding errors do not count.
        """
        errors = {}
        for name, columns in self.layout.slices.items():
            expected, sd = exact[:, columns], reference_rows[:, columns].std(axis=0)
            sd = np.maximum(
                sd,
                np.maximum(
                    1e-9 * np.abs(expected).max(axis=0), MIN_RELATIVE_SD * sd.max() + 1e-300
                ),
            )
            sd = np.maximum(sd, MIN_SD_RESOLUTIONS * (resolution := _estimate_resolution(expected)))
            deviations = np.maximum(np.abs(rows[:, columns] - expected) - resolution / 2, 0) / sd
            errors[name] = float(
                np.nan_to_num(np.sqrt((deviations**2).mean(axis=0)).max(), nan=np.inf)
            )
        return errors


def _estimate_resolution(rows: Floats) -> Floats:
    """Return the unit of the last printed digit of each column of `rows`, or zero."""
    return np.median([estimate_resolution(row) for row in rows[:VALIDATION_DRAW_COUNT]], axis=0)


def _has_plateau(values: Floats, layout: Layout) -> bool:
    """Return whether a column often repeats one value, as at a threshold, which is not smooth."""
    resolution = np.concatenate(
        [_estimate_resolution(values[:, columns]) for columns in layout.slices.values()]
    )
    ordered, run_length = np.sort(values, axis=0), max(2, len(values) // 6)
    has_repeats = (ordered[run_length:] == ordered[:-run_length]).any(axis=0)
    return bool(
        (has_repeats & (np.ptp(values, axis=0) > 4 * MIN_SD_RESOLUTIONS * resolution)).any()
    )


def _select_tail_draws(rows: Floats, points: Floats, exact_rows: Floats) -> Ints:
    """Return indices of draws without `exact_rows`: the extremes of `rows`, and outer `points`."""
    pending = np.flatnonzero(np.isnan(exact_rows).all(axis=1))
    extreme_indices = np.r_[rows[pending].argmax(axis=0), rows[pending].argmin(axis=0)]
    most_extreme = np.argsort(-np.bincount(extreme_indices))[
        : min(TAIL_DRAWS // 2, len(np.unique(extreme_indices)))
    ]
    points = whiten_points(points[pending], points)
    outermost = select_farthest_points(
        points, TAIL_DRAWS - len(most_extreme), np.vstack([points[most_extreme], 0 * points[0]])
    )
    return pending[np.r_[most_extreme, outermost]]


def _deduplicate_rows(x: Floats) -> tuple[Floats, Ints]:
    """Return the distinct rows of `x` in their first order, and each row's index among them."""
    indices: dict[bytes, int] = {}
    inverse = np.array([indices.setdefault(row.tobytes(), len(indices)) for row in x])
    return x[np.unique(inverse, return_index=True)[1]], inverse


def compute_source_forecasts(source: ForecastSource, draws: Draws) -> dict[str, ForecastDraws]:
    """Return the forecasts of `source` at an evenly spaced subset of `draws`, by name."""
    context, parameter_draws = source.context, draws.trace.get_values(source.context.prior)
    chain_count, draw_count, dim = parameter_draws.shape
    validation_points = context.prior.transform_latent(
        (
            draws.validation.z
            if draws.validation
            else draws.trace.select_draws(VALIDATION_DRAW_COUNT)
        )[:VALIDATION_DRAW_COUNT]
    )
    packer = RowPacker(source, first_values := source.compute_exact(validation_points))
    exact = packer.pack_rows(first_values)
    max_count = MAX_FORECAST_ELEMENTS // max(packer.layout.size, dim)
    for name, columns in packer.layout.slices.items():
        if np.isnan(exact[:, columns]).all():
            cause = packer.failure.rstrip(".") or "Try `retrodict check`"
            raise InferenceFailure(
                f"the forecast {name!r} is NaN or unreadable at every draw tried. {cause}"
            )
    count = max(MIN_DRAWS, min(2 * context.ess, MAX_DRAWS, max_count))
    count = min(count, draws.max_forecast_count or count)
    draw_indices = np.unique(np.linspace(0, draw_count - 1, -(-count // chain_count)).astype(int))
    x, inverse = _deduplicate_rows(parameter_draws[:, draw_indices].reshape(-1, dim))
    exact_rows = np.full((len(x), packer.layout.size), np.nan)

    is_valid = packer.is_valid(exact)
    if not is_valid and source.is_slow(x):  # stop now if no draw has a value, as for NaN
        packer.mask_no_data(exact, packer.find_no_data(exact))
    for rows in (
        _iter_approximations(source, packer, validation_points, x, exact_rows) if is_valid else ()
    ):
        validation_rows, rows = np.split(rows, [len(validation_points)])
        errors = packer.compute_errors(validation_rows, exact, rows)
        if max(errors.values()) > context.policy.forecasts.max_error or not packer.is_valid(rows):
            continue
        # A threshold may be passed only in the tails, which a few draws at random would miss.
        tails = _select_tail_draws(rows, context.prior.to_natural(x), exact_rows)
        exact_rows[tails] = packer.pack_rows(source.compute_exact(x[tails]))
        if (
            max(packer.compute_errors(rows[tails], exact_rows[tails], rows).values())
            <= context.policy.forecasts.max_tail_error
        ):
            break
    else:
        pending, errors = np.isnan(exact_rows).all(axis=1), {}
        if source.is_slow(x):
            context.recorder.progress.print_message(
                f"A forecast cannot be interpolated, so it is computed at {pending.sum():,} draws."
            )
        rows, exact_rows[pending] = exact_rows, packer.pack_rows(source.compute_exact(x[pending]))
    rows, mask = rows[inverse], packer.confirm_no_data(rows, x)[inverse]
    no_data = packer.mask_no_data(rows, mask)
    values = packer.layout.unpack_rows(rows)
    return {
        name: ForecastDraws(
            draw_indices,
            forecast_values.reshape(chain_count, -1, *forecast_values.shape[1:]),
            errors.get(name, 0.0),
            packer.failure,
            *no_data.get(name, (0, "")),
            axes=source.returned_axes.forecasts.get(name),
        )
        for name, forecast_values in values.items()
    }


def _iter_approximations(
    source: ForecastSource,
    packer: RowPacker,
    validation_points: Floats,
    x: Floats,
    exact_rows: Floats,
) -> Iterator[Floats]:
    """Yield approximate rows at `validation_points` and then `x`, in order of increasing cost.

    The exact rows that this computes are written into `exact_rows`.
    """
    all_points, prior = np.vstack([validation_points, x]), source.context.prior
    if (reduced_values := source.compute_reduced(all_points)) is not None:
        failure = packer.failure
        yield packer.pack_rows(reduced_values)
        packer.failure = failure
    policy = source.context.policy
    if (
        prior.dim > policy.planning.max_emulated_dim
        or len(x) < 4 * prior.dim + 8
        or not source.is_slow(x)
    ):
        return

    def to_flat(x: Floats) -> Floats:
        """Return the rows of `x` in the prior's flat coordinates, for interpolation."""
        return prior.to_flat(np.clip(prior.invert_transform(x), -1e100, 1e100))

    points = to_flat(x)
    validation_keys = {row.tobytes() for row in validation_points}
    cached_points = source.cached_points
    near_mask = np.linalg.norm(whiten_points(to_flat(cached_points), points), axis=1) < 6 + np.sqrt(
        prior.dim
    )
    cached_points = cached_points[
        near_mask & np.array([row.tobytes() not in validation_keys for row in cached_points], bool)
    ][-MAX_DRAWS // 2 :]
    sites, values = to_flat(cached_points), packer.pack_rows(source.compute_exact(cached_points))
    remaining = np.flatnonzero([row.tobytes() not in validation_keys for row in x])
    count = max(0, 2 * prior.dim + 6 - len(cached_points))
    while count < len(remaining) / 2:
        remaining = remaining[np.isnan(exact_rows[remaining]).all(axis=1)]
        selected = remaining[
            select_farthest_points(
                whiten_points(points[remaining], points), count, whiten_points(sites, points)
            )
        ]
        exact_rows[selected] = packer.pack_rows(source.compute_exact(x[selected]))
        remaining = np.setdiff1d(remaining, selected)
        sites = np.vstack([sites, points[selected]])
        values = np.vstack([values, exact_rows[selected]])
        if not packer.is_valid(values) or _has_plateau(values, packer.layout):
            return
        log_mask = (values.min(axis=0) > 0) & (3 * values.min(axis=0) < values.max(axis=0))
        transformed = np.log(values, out=values.copy(), where=log_mask)
        mean, scale = transformed.mean(axis=0), np.maximum(transformed.std(axis=0), 1e-300)
        fit = kriging.fit_interpolant(
            sites, (transformed - mean) / scale, np.ones(len(sites), bool)
        )
        if np.sqrt((fit.errors**2).mean(axis=0)).max() < policy.forecasts.max_leave_one_out_error:
            rows = mean + scale * fit.interpolant(to_flat(all_points))
            yield np.exp(rows, out=rows, where=log_mask)
        count = len(sites) // 2
