"""The loop that extends any sampler's draws until they converge or stall."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior
from retrodict.sampling.chains import Block
from retrodict.sampling.diagnostics import ConvergenceLimits, Diagnostics
from retrodict.storage import scratch as disk

MIN_INITIAL_STEPS = 100


class Tails(NamedTuple):
    """Each scalar's standard deviation, with tails that the draws may be too few to represent."""

    sd: Floats  # (dim,)
    draws_error: Floats  # (dim,): the relative error that those tails give the draws' own sd

    def merge_tails(self, other: "Tails | None") -> "Tails":
        """Return the heavier tails of the two, for each scalar."""
        return Tails(*np.fmax(self, self if other is None else other))


@dataclass
class Trace:
    """The stored draws of one sampler: every `thin`-th of `steps` steps in each chain.

    Each step consists of `stride` moves of the kernel. Long chains are stored in `scratch`.
    """

    method: str
    blocks: list[Block] = field(default_factory=list)
    steps: int = 0
    thin: int = 1
    diagnostics: Diagnostics | None = None  # of all the blocks
    pareto_k: float | None = None
    stride: int = 1
    is_approximate: bool = False  # only a subspace was sampled
    are_independent: bool = False  # so that their autocorrelation need not be estimated
    tails: Tails | None = None  # from a second method
    extend: Callable[[int], "Trace"] | None = None  # continues finished chains to a larger ESS
    scratch: disk.ScratchAllocator = field(default_factory=disk.ScratchAllocator)
    _joined_count: int = 0  # blocks that are already joined
    _values: Floats | None = None
    # The values of the first draws, if they are expensive: each may need a factorisation.
    _leading_values: Floats | None = None

    @classmethod
    def from_points(cls, method: str, z: Floats, misfit: Floats | None = None) -> "Trace":
        """Return the draws `z` (chains, draws, dim) of no chain, so with no effective draws."""
        nan_values = np.full(z.shape[:2], np.nan)
        misfit = nan_values if misfit is None else misfit
        block = Block(np.asarray(z, float), misfit, nan_values, np.zeros(z.shape[:2]))
        diagnostics = Diagnostics(*np.repeat([[0.0], [0.0], [np.inf]], z.shape[2], axis=1))
        return cls(method, [block], z.shape[1], diagnostics=diagnostics, are_independent=True)

    def append_block(self, block: Block) -> None:
        """Store the thinned `block`, and join the recent blocks in `scratch` if they are large."""
        selection = slice(-self.steps % self.thin, None, self.thin)
        self.blocks.append(Block(*(array[:, selection].copy() for array in block)))
        self.steps += block.z.shape[1]
        self.diagnostics = self._values = None
        pending = self.blocks[self._joined_count :]
        if block.z.size * len(pending) > disk.MAX_IN_MEMORY_ELEMENTS * self.thin and (
            sum(pending_block.z.size for pending_block in pending) > disk.MAX_IN_MEMORY_ELEMENTS
        ):
            self.blocks[self._joined_count :] = [Block.from_blocks(pending, self.scratch)]
            self._joined_count = len(self.blocks)

    def thin_draws(self) -> None:
        """Discard every second stored draw, and double `thin`."""
        self.blocks = [
            Block.from_blocks([Block(*(array[:, ::2] for array in self.draws))], self.scratch)
        ]
        self.thin, self._values, self._leading_values = 2 * self.thin, None, None

    @property
    def draws(self) -> Block:
        if len(self.blocks) > 1:
            self.blocks, self._joined_count = [Block.from_blocks(self.blocks, self.scratch)], 1
        return self.blocks[0]

    def get_values(self, prior: JointPrior) -> Floats:
        """Return the cached draws in the user's units, shape (chains, draws, dim)."""
        if self._values is None:
            leading, concatenate = self._leading_values, self.scratch.concatenate_draws
            start = 0 if leading is None else leading.shape[1]
            values = concatenate([self.draws.z[:, start:]], prior.transform_latent)
            self._values = values if leading is None else concatenate([leading, values])
            self._leading_values = self._values if prior.hierarchy else None
        return self._values

    def get_monitored_values(self, prior: JointPrior) -> Floats:
        """Return the values whose convergence is tested, shape (chains, draws, dim).

        A threshold can be constant while its Gaussian field is stuck, or while it mixes well, so
        that field takes the place of a transform that is not invertible.
        """
        if prior.is_invertible:
            return self.get_values(prior)
        return self.scratch.concatenate_draws(
            [self.draws.z], prior.to_invertible().transform_latent
        )

    def select_draws(self, count: int) -> Floats:
        """Return at most `count` evenly spaced rows of z."""
        z = self.draws.z.reshape(-1, self.draws.z.shape[-1])
        return z[:: -(-len(z) // count)]


@dataclass(frozen=True)
class Goal:
    """An effective sample size `ess` within `limits`.

    `report_trace` receives each intermediate trace and the expected total number of steps.
    """

    ess: int
    limits: ConvergenceLimits
    report_trace: Callable[[Trace, int], None] = lambda *_: None


class DrawSource(ABC):
    """One run of a sampler, which `run_to_convergence` extends. `steps` are draws per chain."""

    @abstractmethod
    def extend_trace(self, steps: int) -> Trace:
        """Return a trace of at least `steps` steps."""

    @abstractmethod
    def diagnose_trace(self, trace: Trace) -> Diagnostics:
        """Return the diagnostics of `trace`, the latest one."""

    @abstractmethod
    def plan_extension(self, trace: Trace, diagnostics: Diagnostics) -> int:
        """Return the steps to try after the unconverged `trace`, or raise `InferenceFailure`."""

    def plan_refinement(self, trace: Trace) -> int:
        """Return the steps to which the converged `trace` is worth extending, or 0 to stop."""
        return 0

    def is_reliable(self, trace: Trace) -> bool:
        """Return whether `trace` passes this sampler's own test, besides ESS and R-hat."""
        return True


def run_to_convergence(source: DrawSource, steps: int, goal: Goal) -> Trace:
    """Return the trace of `source` that meets `goal`, after a first one of `steps` steps."""
    while steps:
        trace = source.extend_trace(steps)
        diagnostics = trace.diagnostics = source.diagnose_trace(trace)
        goal.report_trace(trace, int(trace.steps * max(1, goal.ess / max(diagnostics.min_ess, 1))))
        if diagnostics.has_converged(goal.ess, goal.limits) and source.is_reliable(trace):
            steps = source.plan_refinement(trace)
        else:
            steps = source.plan_extension(trace, diagnostics)
    return trace
