"""The snapshots of a transient model, compressed as they arrive."""

from functools import cached_property

import numpy as np

from retrodict.models.pde.unsteady.evolution import Evolution
from retrodict.models.pde.unsteady.model import UnsteadyModel
from retrodict.models.pde.unsteady.steps import Stepper
from retrodict.numerics.arrays import Floats
from retrodict.probability.joint_prior import JointPrior
from retrodict.reduction.terms import MAX_EXACT_POINTS
from retrodict.reduction.unsteady.stream import IncrementalPod

DRAW_COUNTS = (32, 64, 128, 256)  # cumulative prior draws, until they span a term's derivatives
PRIOR_INFLATION = 1.3  # of the draws' whitened coordinates
# The number of snapshots of a term that needs no solve, and of snapshots in one block.
MIN_LOAD_SNAPSHOTS, BLOCK_SIZE = 256, 128
# From this fraction of a step's Jacobian, a term's mean derivatives are projected exactly.
STIFFNESS_THRESHOLD = 0.3


class Trajectories:
    """Compressed snapshots of the states and the terms along full trajectories.

    `derivatives` holds those of the terms that are linear in the state, and `values` those of the
    other terms. For a term in `centre_derivatives`, which are projected exactly, `values` holds the
    remainder.
    """

    def __init__(self, model: UnsteadyModel, prior: JointPrior) -> None:
        self.model, self.prior = model, prior
        self.evolution: Evolution = model.get_equations(prior.layout)  # type: ignore[assignment]
        self.states = {name: IncrementalPod(1, len(rows)) for name, rows in model.blocks.items()}
        self.max_magnitudes = np.zeros(model.size)  # the largest magnitude of each unknown
        self.values: dict[int, IncrementalPod] = {}
        self.centre_derivatives: dict[int, Floats] = {}
        self.initial_state = self.typical_state = np.zeros(model.size)  # of the first trajectory
        self._x: list[Floats] = []
        self.is_in_subspace = False

    def __len__(self) -> int:
        return len(self._x)

    @property
    def x(self) -> Floats:
        """The trajectories' parameters, shape (count, dim)."""
        return np.reshape(self._x, (-1, self.prior.dim))

    @cached_property
    def _draws(self) -> Floats:
        """The parameters at which the terms that need no solve are sampled."""
        return self.prior.transform_latent(
            PRIOR_INFLATION * self.prior.sample_sobol(DRAW_COUNTS[-1], np.random.default_rng(0))
        )

    def set_subspace_draws(self, x: Floats) -> None:
        """Replace the prior draws by the rows of `x`, and interpolate every linear term."""
        self._draws, self.is_in_subspace = x, True
        for cached in (Trajectories.derivatives, Trajectories.loads):
            self.__dict__.pop(cached.func.__name__, None)  # type: ignore[union-attr]

    def evaluate_at_zero(self, k: int, quantity: str, x: Floats, t: float = 0.0) -> Floats:
        """Return `quantity` of term `k` at the zero state, the parameters `x` and time `t`."""
        term, physics = self.model.all_terms[k], self.evolution.all_physics[k]
        w = term.gather_inputs(self.prior.layout, np.zeros(self.model.size), x)
        if term.time_argument:
            w[-1] = t
        return physics.evaluate(quantity, w, x)

    @cached_property
    def derivatives(self) -> dict[int, IncrementalPod]:
        """Snapshots of the derivatives of each term that is linear in the state, by index.

        They need no solve. Outside a subspace, a term whose derivatives have too high a rank, as
        for a field, is omitted and gets a mask.
        """
        streams = {}
        for k, term in enumerate(self.model.form.terms):
            if not (term.state and self.evolution.affine_mask[k]):
                continue
            stream, start = IncrementalPod(len(term.test) * len(term.state), term.point_count), 0
            for count in (
                [*range(BLOCK_SIZE, len(self._draws) + 1, BLOCK_SIZE)]
                if self.is_in_subspace
                else DRAW_COUNTS
            ):
                block = [
                    self.evaluate_at_zero(k, "slopes", x)[:, : len(term.state)]
                    for x in self._draws[start:count]
                ]
                stream.add_block(
                    _normalise_snapshots(
                        np.stack(block, -1).reshape(-1, term.point_count, count - start)
                    )
                )
                if stream.columns.shape[-1] < 0.7 * (start := count):
                    streams[k] = stream
                    break
            if self.is_in_subspace:
                streams[k] = stream
        return streams

    @cached_property
    def loads(self) -> dict[int, Floats]:
        """Snapshots at the zero state of each term without state inputs or in `derivatives`."""
        snapshots, node_times = {}, self.model.time.evaluation_times
        for k, term in enumerate(self.model.all_terms):
            if term.state and k not in self.derivatives:
                continue
            count = (
                max(MIN_LOAD_SNAPSHOTS, len(node_times) * bool(term.time_argument))
                if term.point_count > MAX_EXACT_POINTS
                else BLOCK_SIZE
            )
            times = np.random.default_rng(0).permutation(
                np.resize(node_times, max(count, len(node_times)))
            )
            stream = IncrementalPod(len(term.test), term.point_count)
            for start in range(0, count, BLOCK_SIZE):
                pairs = zip(
                    np.roll(self._draws, -start, 0)[:BLOCK_SIZE], times[start:], strict=False
                )
                stream.add_block(
                    _normalise_snapshots(
                        np.stack([self.evaluate_at_zero(k, "values", *pair) for pair in pairs], -1)
                    )
                )
            snapshots[k] = stream.columns
        return snapshots

    def add_trajectory(self, x: Floats, states: Floats, rates: Floats) -> None:
        """Add the trajectory at `x`, from `states` and `rates` at the snapshot nodes."""
        self._x.append(x)
        if len(self) == 1:
            self.initial_state, self.typical_state = (
                states[0].copy(),
                states[len(states) // 2].copy(),
            )
        self.max_magnitudes = np.maximum(self.max_magnitudes, np.abs(states).max(axis=0))
        for name, rows in self.model.blocks.items():
            self.states[name].add_block(states[:, rows].T[None])
        terms = self.model.form.terms
        masked_indices = [
            k for k, term in enumerate(terms) if term.state and k not in self.derivatives
        ]
        stepper, nodes = Stepper(self.evolution, x), self.evolution.snapshot_nodes
        if len(self) == 1 and masked_indices:
            self._choose_centres(stepper, masked_indices, states, rates)
        blocks = {
            k: np.empty((len(nodes), len(terms[k].test), terms[k].point_count))
            for k in masked_indices
        }
        for i, n in enumerate(nodes[: len(nodes) * bool(masked_indices)]):
            inputs = stepper.gather_inputs(int(n), states[i], rates[i])
            for k in masked_indices:
                blocks[k][i] = self.evolution.physics[k].evaluate("values", inputs[k], x)
                if k in self.centre_derivatives:
                    blocks[k][i] -= (
                        self.centre_derivatives[k] * inputs[k][: len(terms[k].state)]
                    ).sum(axis=1)
        for k, block in blocks.items():
            stream = self.values.setdefault(k, IncrementalPod(*block.shape[1:]))
            stream.add_block(np.moveaxis(np.nan_to_num(block, posinf=0, neginf=0), 0, -1))

    def scale_snapshots(self, factor: float) -> None:
        """Multiply the weight of the trajectories so far by `factor`."""
        for stream in [*self.states.values(), *self.values.values()]:
            stream.scale_snapshots(factor)

    def _choose_centres(
        self, stepper: Stepper, masked_indices: list[int], states: Floats, rates: Floats
    ) -> None:
        """Record the mean derivatives of each term in `masked_indices` that is stiff.

        A flux or a storage term would be unstable if it were masked entirely, and too stiff for the
        fixed-point iteration. Power iteration estimates its fraction of a step's Jacobian.
        """
        nodes, rng = self.evolution.snapshot_nodes, np.random.default_rng(0)
        sample_indices = np.unique(np.linspace(1, len(nodes) - 1, 4).astype(int))
        linearisations = [
            stepper.linearise_terms(stepper.gather_inputs(int(nodes[i]), states[i], rates[i]))
            for i in sample_indices
        ]
        factor = stepper.factorise_jacobian(int(nodes[-1]), linearisations[-1])
        leading_weight = self.model.time.step_weights[nodes[-1], 0]
        for k in masked_indices:
            term, v = self.model.form.terms[k], rng.standard_normal(self.model.size)
            derivatives = np.nan_to_num(
                [
                    linearisation[k].derivatives[:, : len(term.state)]
                    for linearisation in linearisations
                ],
                posinf=0,
                neginf=0,
            )
            input_scales = leading_weight ** np.array(term.derivative_orders)
            for _ in range(6):
                input_changes = input_scales[:, None] * term.interpolate_state(
                    v / max(np.linalg.norm(v), 1e-300)
                )
                v = factor.solve(term.integrate((derivatives[-1] * input_changes).sum(axis=1)))
            if not np.linalg.norm(v) < STIFFNESS_THRESHOLD:
                self.centre_derivatives[k] = derivatives.mean(axis=0)


def _normalise_snapshots(block: Floats) -> Floats:
    """Return `block` with each snapshot scaled to unit norm, or set to zero if not finite.

    The scaling is needed because a parameter may span several orders of magnitude.
    """
    norms = np.sqrt(np.einsum("oij,oij->j", block, block))
    valid_mask = (norms > 0) & np.isfinite(norms)
    return np.where(valid_mask, block / np.where(valid_mask, norms, 1), 0)
