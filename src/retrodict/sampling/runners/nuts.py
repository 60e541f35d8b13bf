"""The runner of `Nuts`, on a compiled model or on a black box through host callbacks."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.forward_model import NOT_FINITE
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.wrappers.fallback import UnreliableSurrogate
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.compiling import map_between
from retrodict.numerics.host_calls import call_host
from retrodict.numerics.points import factorise_sample_covariance
from retrodict.sampling.chains import Block, State
from retrodict.sampling.kernels.nuts import MAX_DOUBLINGS, Nuts
from retrodict.sampling.runners.dense import DenseChains
from retrodict.sampling.tuning import Tuning
from retrodict.storage.checkpoint import compute_digest

TRANSITION_ARRAY_COUNT = 9  # the state, acceptance, divergence, three details and the energy


@dataclass(frozen=True)
class _PointTarget:
    """The `TracedTarget` of `function`, the differentiable misfit of (`arrays`, one z)."""

    function: Callable[[Any, Array], Array]
    arrays: Any

    def compute_misfit(self, z: Array) -> Array:
        """Return the misfit at each row of `z`."""
        return jnp.stack([self.function(self.arrays, row) for row in z])


class NutsChains(DenseChains):
    """NUTS chains, initially tuned to the approximate posterior `draws`."""

    name = "nuts"
    block_steps = 4
    window_steps = 32
    max_tau = 100.0

    def __init__(self, posterior: Posterior, draws: Floats) -> None:
        self.posterior, self.kernel = posterior, Nuts(posterior.max_abs_z)
        step = posterior.dim**-0.25
        self.tuning = Tuning(
            factorise_sample_covariance(draws), step, target_acceptance=0.85, learns_factor=True
        )
        self._interruption: BaseException | None = None

    @cached_property
    def _arrays(self) -> Any:
        compiled = self.posterior.evaluator.compiled
        return None if compiled is None else compiled.arrays

    @cached_property
    def _misfit_function(self) -> Callable[[Any, Array], Array]:
        return (
            self._build_callback_misfit()
            if self.posterior.evaluator.compiled is None
            else self._build_traced_misfit()
        )

    @cached_property
    def _compiled_start(self) -> Callable[..., Any]:
        return jax.jit(
            lambda arrays, factor, z: self.kernel.initialise_state(
                _PointTarget(self._misfit_function, arrays), z, Tuning(factor, 0.0)
            )
        )

    @cached_property
    def _compiled_transition(self) -> Callable[..., Any]:
        return jax.jit(self._compute_transition)

    @cached_property
    def _dispatcher(self) -> TaskDispatcher:
        return TaskDispatcher(self.posterior.evaluator, self.name, self._run_task)

    def _build_traced_misfit(self) -> Callable[[Any, Array], Array]:
        """Return the misfit of a compiled model, as a differentiable function of (arrays, z)."""

        def compute_misfit(arrays: Any, z: Array) -> Array:
            """Return the misfit at one `z`."""
            return self.posterior.compute_residual_misfit(self.posterior.trace_residuals(arrays, z))

        try:
            jax.eval_shape(jax.grad(compute_misfit, 1), self._arrays, np.zeros(self.posterior.dim))
        except ValueError:  # a while_loop can be differentiated only forwards
            return _with_gradient(
                lambda arrays, z: (
                    compute_misfit(arrays, z),
                    jax.jacfwd(compute_misfit, 1)(arrays, z),
                )
            )
        return compute_misfit

    def _build_callback_misfit(self) -> Callable[[Any, Array], Array]:
        """Return the misfit of a black box, as a differentiable function that calls the host."""

        def evaluate_on_host(z: Floats) -> Floats:
            """Return the misfit and its gradient at `z`; NaN after an exception."""
            packed = np.full(1 + len(z), np.nan)
            if self._interruption is None:
                try:
                    packed[0], packed[1:] = self.posterior.compute_point_gradient(z)
                except BaseException as error:  # JAX would turn it into a runtime error
                    self._interruption = error
            return packed

        def evaluate_traced(_: None, z: Array) -> tuple[Array, Array]:
            """Return the misfit and its gradient at `z`."""
            # A pure callback may be repeated or dropped, and this one counts and stores its solves.
            packed = call_host(evaluate_on_host, (1 + len(z),), z, callback=io_callback)
            return packed[0], packed[1:]

        return _with_gradient(evaluate_traced)

    def _compute_transition(
        self,
        arrays: Any,
        tuning: Tuning,
        first: int,
        last: int,
        state: State,
        words: Array,
    ) -> Any:
        """Return one NUTS transition of the chains from `first` up to `last`.

        `words` holds one random key for each chain.
        """
        target = _PointTarget(self._misfit_function, arrays)

        def advance_chain(row: tuple[State, Array]) -> list[Array]:
            """Return the new state, statistics and details of the chain with this state and key."""
            start, key = jax.tree.map(lambda array: array[None], row)
            end, info = self.kernel.advance_state((key,), target, start, tuning)
            statistics: tuple[Array, ...] = (
                info.acceptance,
                info.diverging,
                *info.details,
                info.energy,
            )
            return [array[0] for array in (*end, *statistics)]

        return map_between(advance_chain, (state, words), first, last)

    def _call_compiled(self, function: Callable[..., Any], *inputs: Any) -> list[Floats]:
        """Return the results of `function` as float arrays; raise any exception from a callback."""
        # With callbacks, a GPU would wait for the host at each step, and could not run the model
        # meanwhile.
        uses_callback = self.posterior.evaluator.compiled is None
        with jax.default_device(jax.devices("cpu")[0]) if uses_callback else nullcontext():
            results = jax.device_get(function(self._arrays, *inputs))
        if (error := self._interruption) is not None:
            self._interruption = None
            raise error
        return [np.asarray(array, float) for array in results]

    def _run_task(self, item: tuple[slice, tuple[Any, ...]]) -> list[Floats]:
        """Return one transition of the slice of chains in `item`."""
        chains, (tuning, *inputs) = item
        arrays = self._call_compiled(
            self._compiled_transition, tuning, chains.start, chains.stop, *inputs
        )
        return [array[chains] for array in arrays]

    def _run_transition(self, state: State, words: Array) -> list[Floats]:
        """Return one transition of every chain. A worker computes whole trajectories."""
        evaluator, chain_count = self.posterior.evaluator, len(state.z)
        tuning = self.tuning._replace(step=np.float64(self.tuning.step))
        inputs = tuning, state, words
        key = compute_digest("nuts", tuning.factor, tuning.step, *state, words)
        if evaluator.compiled is not None:
            evaluator.counter.require_budget(chain_count * 2**MAX_DOUBLINGS)
            run_tasks = partial(
                self._dispatcher.map_slices,
                chain_count,
                lambda chains: (chains, inputs),
                is_uneven=True,
            )
            return _pad_energy(
                evaluator.checkpoint.get_or_compute(key, lambda: _concatenate_results(run_tasks()))
            )
        # No workers and no checkpoint.
        is_local_only = evaluator.pool.is_in_process and evaluator.checkpoint.directory is None
        if is_local_only or not self.posterior.is_portable or evaluator.fallback is not None:
            return self._run_task((slice(0, chain_count), inputs))
        keys = [compute_digest(f"{key.hex()} {i}") for i in range(chain_count)]
        return _concatenate_results(
            self._dispatcher.iter_stages(
                keys, [(slice(i, i + 1), inputs) for i in range(chain_count)]
            )
        )

    def _count_solves(self, gradient_count: int, failed_points: Floats) -> None:
        """Count a compiled model's `gradient_count` solves, and record its `failed_points`.

        Raises `UnreliableSurrogate` if an approximation fails where the full model succeeds.
        """
        evaluator = self.posterior.evaluator
        if evaluator.compiled is None:
            return
        evaluator.counter.solves += gradient_count
        evaluator.counter.linear_solves += gradient_count
        x = self.posterior.prior.transform_latent(failed_points)
        if evaluator.fallback is None:
            for point in x:
                evaluator.counter.record_failure(point, NOT_FINITE)
        elif np.isfinite(evaluator.compute_outputs(x)).any():
            evaluator.fallback_points += list(x)
            raise UnreliableSurrogate(f"it fails to solve at {evaluator.layout.format_point(x[0])}")

    def initialise_state(self, z: Floats) -> State:
        evaluator, factor = self.posterior.evaluator, self.tuning.factor
        compute_state = partial(self._call_compiled, self._compiled_start, factor, z)
        if evaluator.compiled is None:  # its solves are counted and stored individually
            state = State(*compute_state())
        else:
            evaluator.counter.require_budget(len(z))
            state = State(
                *evaluator.checkpoint.get_or_compute(
                    compute_digest("nuts start", factor, z), compute_state
                )
            )
        self._count_solves(len(z), z[np.isinf(state.misfit)])
        return state

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        records = []
        for words in self._draw_keys(state, steps, rng):
            *end, acceptance, diverging, gradient_counts, failed, failure_points, energy = (
                self._run_transition(state, words)
            )
            state = State(*end)
            self._count_solves(int(gradient_counts.sum()), failure_points[failed > 0])
            records.append([state.z, state.misfit, acceptance, diverging, energy])
        return state, Block.from_steps(records)


def _concatenate_results(task_results: Iterable[list[Floats]]) -> list[Floats]:
    """Return each array of `task_results`, concatenated over the tasks."""
    return [np.concatenate(column) for column in zip(*map(_pad_energy, task_results), strict=True)]


def _pad_energy(arrays: list[Floats]) -> list[Floats]:
    """Return the `arrays` of a transition, with a NaN energy if a checkpoint stored none."""
    has_energy = len(arrays) == TRANSITION_ARRAY_COUNT
    return arrays if has_energy else [*arrays, np.full(len(arrays[0]), np.nan)]


def _with_gradient(
    value_and_gradient: Callable[[Any, Array], tuple[Array, Array]],
) -> Callable[[Any, Array], Array]:
    """Return the differentiable function of (arrays, z) that `value_and_gradient` describes."""

    def evaluate_function(arrays: Any, z: Array) -> Array:
        """Return the value at `z`, with the supplied gradient as its derivative."""
        constant_z = jax.lax.stop_gradient(z)
        value, gradient = value_and_gradient(arrays, constant_z)
        return value + jnp.nan_to_num(gradient) @ (z - constant_z)

    return evaluate_function
