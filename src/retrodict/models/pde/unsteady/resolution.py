"""Local refinement of time steps, until they resolve the observations, forcing and solution.

Two grids that both skip a pulse, alias a forcing or damp an oscillation agree with each other.
Richardson's error estimate is valid only from a grid that passes the tests here.
"""

from collections.abc import Callable

import numpy as np

from retrodict.errors import ModelError, SolveError
from retrodict.models.layout import Layout
from retrodict.models.pde.refinement import RefinementUnavailable
from retrodict.models.pde.term import Term
from retrodict.models.pde.unsteady.evolution import Evolution
from retrodict.models.pde.unsteady.grid import TIME_TOLERANCE, Time
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.threads import use_single_thread

MAX_STEPS = 25_000
MAX_ROUNDS = 60
MIN_STEPS_BEFORE_OBSERVATION = 8  # since the start or the latest break
# Lower limits on the step, as fractions of the span. A jump would otherwise be refined forever.
MIN_INPUT_STEP, MIN_SOLUTION_STEP = 1e-8, 2e-6
# Deviations from a straight line within a step, as fractions of the signal's range.
FORCING_TOLERANCE, SOLUTION_TOLERANCE = 0.05, 0.02
MAX_FORCING_POINTS, MAX_FORCING_TIMES, MAX_FORCING_ELEMENTS = 32, 2**16, 2**19
ROUND_OFF = 1e-7  # of the state's magnitude, below which a signal counts as constant


def resolve_inputs(
    model: UnsteadyModel, layout: Layout, x: Floats, end: float, max_steps: int
) -> UnsteadyModel:
    """Return `model` with steps, up to the time `end`, that resolve observations and forcing.

    No solve is needed. The result is `model` itself if no step is split.
    """
    evolution: Evolution = model.get_equations(layout)  # type: ignore[assignment]
    time = model.time
    forcings = [
        _sample_forcing(evolution, term, index, x, end)
        for index, term in enumerate(model.form.terms)
        if term.time_argument and end > time.start
    ]
    while True:
        split_mask = _mark_early_steps(time, model.observation_times)
        for sample_times, values in forcings:
            split_mask |= _mark_forcing_steps(time, sample_times, values)
        split_mask &= _is_divisible(time, MIN_INPUT_STEP)
        if not split_mask.any():
            return model.with_time(time)
        time = _require_step_limit(time.split_steps(1 + split_mask), max_steps, "the forcing")


def resolve_solution(
    model: UnsteadyModel,
    layout: Layout,
    x: Floats,
    end: float,
    max_steps: int,
    count_solve: Callable[[], None],
) -> UnsteadyModel:
    """Return `model` with steps, up to the time `end`, that resolve its solution at `x`.

    `count_solve` is called before each solve. Raises `RefinementUnavailable` beyond `max_steps`.
    """
    for _ in range(MAX_ROUNDS):
        count_solve()
        time = model.time
        try:
            deviations = _measure_deviations(model, layout, x, end)
        except (SolveError, ModelError):
            return model  # the caller's own solve reports the failure
        # A deviation is proportional to the square of the step, or to the step after a restart.
        is_restart = np.isin(time.nodes[:-1], time.edges)
        ratios = deviations / SOLUTION_TOLERANCE
        counts = np.select([is_restart & (ratios > 4), ratios > 4, ratios > 1], [16, 4, 2], 1)
        counts[~_is_divisible(time, MIN_SOLUTION_STEP)] = 1
        if counts.max() == 1:
            return model
        model = model.with_time(
            _require_step_limit(time.split_steps(counts), max_steps, "the solution")
        )
    raise RefinementUnavailable(f"{MAX_ROUNDS} rounds of refinement do not resolve the solution")


def _require_step_limit(time: Time, max_steps: int, signal_name: str) -> Time:
    """Return `time`, or raise `RefinementUnavailable` if it has over `max_steps` steps."""
    if time.step_count > max_steps:
        raise RefinementUnavailable(f"{max_steps:,} steps do not resolve {signal_name}")
    return time


def _is_divisible(time: Time, min_fraction: float) -> Flags:
    """Return a mask of the steps whose halves exceed `min_fraction` of the span, and round-off."""
    resolution = 1e4 * np.spacing(np.abs(time.edges).max())
    return np.diff(time.nodes) > 2 * max(min_fraction * (time.end - time.start), resolution)


def _mark_early_steps(time: Time, observation_times: Floats) -> Flags:
    """Return a mask of the steps that are too long for the next observation in their segment."""
    starts = time.nodes[:-1]
    segments = np.searchsorted(time.edges, starts, side="right") - 1
    following = np.searchsorted(
        observation_times, starts + TIME_TOLERANCE * (time.end - time.start)
    )
    next_times = np.r_[observation_times, np.inf][following]
    max_sizes = (next_times - time.edges[segments]) / MIN_STEPS_BEFORE_OBSERVATION
    return (np.diff(time.nodes) > 1.001 * max_sizes) & (next_times <= time.edges[segments + 1])


def _sample_forcing(
    evolution: Evolution, term: Term, index: int, x: Floats, end: float
) -> tuple[Floats, Floats]:
    """Return sample times, and the values of the `index`-th term at them, shape (signals, times).

    The values are at a fixed state, at a subset of the points, and in units of their range.
    """
    rng, start = np.random.default_rng(0), evolution.time.start
    points = rng.permutation(term.point_count)[:MAX_FORCING_POINTS]
    count = min(MAX_FORCING_TIMES, MAX_FORCING_ELEMENTS // len(points))
    # Jitter prevents aliasing. A zero state would hide a coefficient that depends on the time.
    sample_times = start + (end - start) * (np.arange(count) + rng.uniform(0.1, 0.9, count)) / count
    initial = evolution.form.initial
    state = initial + 1e-3 * rng.random(len(initial))
    inputs = np.repeat(term.gather_inputs(evolution.layout, state, x)[:, points], count, axis=1)
    inputs[-1] = np.tile(sample_times, len(points))
    values = evolution.physics[index].evaluate("values", inputs, x).reshape(-1, count)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    scale = max(np.ptp(values, axis=1).max(), ROUND_OFF * np.abs(values).max(), 1e-300)
    return sample_times, values / scale


def _mark_forcing_steps(time: Time, sample_times: Floats, values: Floats) -> Flags:
    """Return a mask of the steps in which `values` deviate from a straight line."""
    steps = np.searchsorted(time.nodes, sample_times) - 1
    first, last = np.searchsorted(steps, steps), np.searchsorted(steps, steps, side="right") - 1
    durations = np.where(last > first, sample_times[last] - sample_times[first], 1)
    fractions = (sample_times - sample_times[first]) / durations
    lines = values[:, first] + fractions * (values[:, last] - values[:, first])
    marked = np.zeros(time.step_count, bool)
    marked[steps[np.abs(values - lines).max(axis=0) > FORCING_TOLERANCE]] = True
    return marked


def _measure_deviations(model: UnsteadyModel, layout: Layout, x: Floats, end: float) -> Floats:
    """Return for each step the largest relative deviation from a linear extrapolation.

    The signals are each linear output, and each field in the Euclidean norm of its free unknowns.
    """
    evolution: Evolution = model.get_equations(layout)  # type: ignore[assignment]
    time = evolution.time
    blocks = [np.setdiff1d(rows, model.fixed) for rows in model.fields.values()]
    blocks = [rows for rows in blocks if rows.size]

    def compute_norms(vector: Floats) -> Floats:
        """Return the RMS of each block of `vector`, and the magnitudes of its outputs."""
        norms = [np.linalg.norm(vector[rows]) / np.sqrt(rows.size) for rows in blocks]
        return np.concatenate([norms, np.abs(model.form.outputs @ vector)])

    last = int(np.clip(np.searchsorted(time.nodes, end), 1, time.step_count))
    sizes, is_restart = np.diff(time.nodes), np.isin(time.nodes, time.edges)
    with use_single_thread():
        nodes = evolution.integrate_nodes(evolution.build_stepper(x), last)
        initial = previous = next(nodes).u
        slope, ranges, magnitude = 0 * initial, 0 * compute_norms(initial), np.abs(initial).max()
        deviations = np.zeros((time.step_count, len(ranges)), np.float32)
        for n, state, _, _ in nodes:
            change = state - previous
            deviations[n - 1] = compute_norms(
                change if is_restart[n - 1] else change - sizes[n - 1] * slope
            )
            ranges = np.maximum(ranges, compute_norms(state - initial))
            magnitude = max(magnitude, np.abs(state).max())
            previous, slope = state, change / sizes[n - 1]
    relative = (deviations / np.maximum(ranges, ROUND_OFF * magnitude + 1e-300)).max(axis=1)
    # An extrapolation spans two steps, so its deviation also counts against the earlier one.
    return np.maximum(relative, np.r_[np.where(is_restart[1:-1], 0, relative[1:]), 0])
