"""The runner of `Metropolis`: compiled whole if the model is traceable, else in a Python loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from retrodict.evaluation.differences import INITIAL_STEP
from retrodict.evaluation.executors.dispatch import TaskDispatcher
from retrodict.evaluation.forward_model import NOT_FINITE
from retrodict.evaluation.posterior import Posterior
from retrodict.numerics.arrays import Array, Floats
from retrodict.numerics.backend import get_backend
from retrodict.sampling.chains import Block, State
from retrodict.sampling.kernels.metropolis import Metropolis
from retrodict.sampling.kernels.proposals import Proposal
from retrodict.sampling.runners.dense import DenseChains
from retrodict.sampling.tuning import Tuning
from retrodict.storage.checkpoint import compute_digest


@dataclass(frozen=True)
class _SolvedTarget:
    """The `CurvatureTarget` of `posterior`, whose evaluator counts and stores each solve."""

    posterior: Posterior
    difference_steps: Floats  # (1, dim)

    def compute_misfit(self, z: Floats) -> Floats:
        """Return the misfit at each row of `z`."""
        return self.posterior.compute_misfit(z)

    def compute_hessian_roots(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the misfit and the Hessian's root at each row of `z`."""
        steps = np.repeat(self.difference_steps, len(z), axis=0)
        linearisation = self.posterior.linearise_misfit(z, steps)
        return linearisation.misfit, linearisation.root


@dataclass(frozen=True)
class _CompiledTarget:
    """The `CurvatureTarget` of `posterior` inside `jax.jit`, with the compiled model's `arrays`.

    Only the rows from `first` up to `last` are evaluated.
    """

    posterior: Posterior
    arrays: Any
    first: Array
    last: Array

    def compute_misfit(self, z: Array) -> Array:
        """Return the misfit at each row of `z`."""
        return self._map_points(lambda row: (self._trace_residuals(row), row[:0]), z)[0]

    def compute_hessian_roots(self, z: Array) -> tuple[Array, Array]:
        """Return the misfit and the Hessian's root at each row of `z`."""
        return self._map_points(self._linearise_point, z)

    def _trace_residuals(self, z: Array) -> Array:
        """Return the residuals at one `z`."""
        return self.posterior.trace_residuals(self.arrays, z)

    def _linearise_point(self, z: Array) -> tuple[Array, Array]:
        """Return the residuals and the Hessian's root at one `z`."""
        import jax

        xp = jax.numpy
        jacobian, residuals = jax.jacfwd(lambda z: (self._trace_residuals(z),) * 2, has_aux=True)(z)
        return residuals, xp.linalg.qr(xp.vstack([jacobian, xp.zeros((len(z), len(z)))]), mode="r")

    def _map_points(
        self, function: Callable[[Array], tuple[Array, Array]], z: Array
    ) -> tuple[Array, Array]:
        """Return misfits and extras at the rows of `z`; `function` gives (residuals, extra)."""
        from retrodict.numerics.compiling import map_between

        def evaluate_point(row: Array) -> tuple[Array, Array]:
            """Return the misfit and the extra at `row`."""
            xp = get_backend(row).xp
            is_finite = xp.isfinite(row).all()
            residuals, extra = function(xp.where(is_finite, row, 0.0))  # a solver may reject NaN
            misfit = self.posterior.compute_residual_misfit(residuals)
            return xp.where(is_finite, misfit, xp.inf), extra

        return map_between(evaluate_point, z, self.first, self.last)


class MetropolisChains(DenseChains):
    """Chains that move by `proposal`, initially tuned to the approximate posterior `draws`."""

    def __init__(self, posterior: Posterior, proposal: Proposal, draws: Floats) -> None:
        proposal = proposal.select_variant(posterior.prior, draws)
        self.posterior, self.proposal, self.name = posterior, proposal, proposal.name
        self.kernel = Metropolis(proposal, posterior.prior)
        self.tuning = proposal.tuning(posterior.prior, draws)
        self.block_steps = 16 if posterior.evaluator.compiled is None else 64
        self.window_steps = 40 * posterior.dim
        self.max_tau = 3000.0 + 100 * posterior.dim
        difference_steps = np.full((1, posterior.dim), INITIAL_STEP)
        if proposal.needs_hessian and not posterior.evaluator.has_jacobian:
            # Fixed initial difference steps make the proposal depend on the point alone.
            difference_steps = posterior.linearise_misfit(draws[:1]).steps
        self._target = _SolvedTarget(posterior, difference_steps)

    def get_coordinates(self, z: Floats) -> Floats:
        return self.proposal.get_coordinates(self.posterior.prior, z)

    def initialise_state(self, z: Floats) -> State:
        return self.kernel.initialise_state(self._target, z, self.tuning)

    def advance_chains(
        self, state: State, steps: int, rng: np.random.Generator
    ) -> tuple[State, Block]:
        noise = self._draw_keys(state, steps, rng)
        is_traceable = self.posterior.likelihood.is_quadratic or not self.proposal.needs_hessian
        is_compiled = is_traceable and self.posterior.evaluator.compiled is not None
        outcome = self._advance_compiled(state, noise) if is_compiled else None
        if outcome is None:
            records = []
            for row in noise:
                state, info = self.kernel.advance_state((row,), self._target, state, self.tuning)
                records.append((state.z, state.misfit, info.acceptance))
            outcome = state, [np.array(column, float) for column in zip(*records, strict=True)]
        z, misfit, accepted = (column.swapaxes(0, 1) for column in outcome[1])
        return outcome[0], Block(z, misfit, accepted, np.zeros(misfit.shape))

    def _advance_compiled(self, state: State, noise: Floats) -> tuple[State, list[Floats]] | None:
        """Return the final state and the draws' z, misfit and acceptance, from compiled code.

        The result is None if an approximation failed, since only the Python loop can fall back on
        the full model.
        """
        evaluator, (factor, step, _, _) = self.posterior.evaluator, self.tuning
        evaluator.counter.require_budget(noise[..., 0].size)

        def run_chains() -> list[Floats]:
            """Run the chains as tasks, and return their arrays concatenated over the chains."""
            inputs = factor, step, state, noise
            task_results = self._dispatcher.map_slices(
                len(state.z), lambda chains: (chains, inputs)
            )
            columns = enumerate(zip(*task_results, strict=True))
            return [np.concatenate(column, axis=int(i >= len(state))) for i, column in columns]

        *end, z, misfit, accepted, proposed, proposed_misfit = evaluator.checkpoint.get_or_compute(
            compute_digest(self.name, state.z, factor, step, noise), run_chains
        )
        solved_mask = np.isfinite(proposed).all(axis=-1)
        failed_points = proposed[solved_mask & np.isinf(proposed_misfit)]
        if len(failed_points) and evaluator.fallback is not None:
            return None
        evaluator.counter.solves += int(solved_mask.sum())
        for x in self.posterior.prior.transform_latent(failed_points):
            evaluator.counter.record_failure(x, NOT_FINITE)
        return State(*end), [z, misfit, accepted]

    @cached_property
    def _dispatcher(self) -> TaskDispatcher:
        return TaskDispatcher(self.posterior.evaluator, self.name, self._run_task)

    def _run_task(self, item: tuple[slice, tuple[Any, ...]]) -> list[Floats]:
        """Return the final states and the records of the slice of chains in `item`.

        The other chains stay in the arrays unevaluated, so that the round-off is the same.
        """
        (chains, inputs), compiled = item, self.posterior.evaluator.compiled
        assert compiled is not None
        end, records = self._scan(compiled.arrays, chains.start, chains.stop, *inputs)
        return [np.asarray(a)[chains] for a in end] + [np.asarray(a)[:, chains] for a in records]

    @cached_property
    def _scan(self) -> Callable[..., tuple[State, list[Array]]]:
        """The compiled function that advances the chains from `first` up to `last`."""
        import jax

        def scan_steps(
            arrays: Any,
            first: int,
            last: int,
            factor: Array,
            step: Array,
            state: State,
            noise: Array,
        ) -> tuple[State, list[Array]]:
            """Return the final state and the records, with one step for each row of `noise`."""
            target = _CompiledTarget(self.posterior, arrays, first, last)

            def take_step(state: State, row: Array) -> tuple[State, list[Array]]:
                """Return the state after the step with the key `row`, and its record."""
                state, info = self.kernel.advance_state((row,), target, state, Tuning(factor, step))
                return state, [state.z, state.misfit, info.acceptance, *info.details]

            return jax.lax.scan(take_step, state, noise)

        return jax.jit(scan_steps)
