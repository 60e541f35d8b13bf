"""A batch of full solves for a jointly reduced model, with its snapshots in memory or on disk."""

from typing import NamedTuple

import numpy as np

from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.wrappers.chunking import MIN_CHUNK_ROWS
from retrodict.numerics.arrays import Flags, Floats
from retrodict.numerics.resource_limits import require_disk
from retrodict.sampling.weights import compute_kish_ess, find_tempering_exponent, normalise_weights
from retrodict.storage.column_blocks import store_columns
from retrodict.storage.files import create_directory
from retrodict.storage.row_blocks import Matrix, stack_columns
from retrodict.storage.store import ArrayStore

TARGET_ESS_FRACTION = 0.7  # the ESS of a batch's tempered weights, relative to its size
# The states that are on disk for each solve while the bases are built, and the checkpoint's copy.
STORED_STATES_PER_SOLVE = 14


class SolveBatch(NamedTuple):
    """Successful full solves. `delta` is the full log-likelihood minus the approximate one."""

    z: Floats
    y: Floats
    # (unknowns, count); without rows if the model has no state, or the batch has sketches.
    states: Matrix
    adjoints: Matrix
    sketches: Floats  # (count, rows, dim): in z, the misfit's gradient and then random ones
    delta: Floats
    failure_count: int

    @property
    def weights(self) -> Floats:
        """Importance weights with a mean of 1, tempered to `TARGET_ESS_FRACTION`."""
        power = find_tempering_exponent(self.delta, TARGET_ESS_FRACTION * len(self.delta))
        return len(self.delta) * normalise_weights(power * self.delta)

    @property
    def efficiency(self) -> float:
        """The ESS of the untempered weights, as a fraction of the batch size."""
        return compute_kish_ess(self.delta) / max(len(self.delta), 1)


class _Chunk(NamedTuple):
    """The solves of one request. The fields after `success_mask` omit the failures."""

    success_mask: Flags
    y: Floats
    states: Matrix
    adjoints: Matrix
    gradients: Floats  # (count, rows, dim), in x


def solve_batch(
    posterior: Posterior,
    z: Floats,
    with_sketches: bool,
    misfit: Floats | None = None,
    *,
    use_random_adjoints: bool = False,
    store: ArrayStore | None = None,
) -> SolveBatch:
    """Return the full solves at the rows of `z`: Hessian sketches if `with_sketches`, else states.

    `misfit` is that of the approximation from which `z` was drawn. Without it, weights are equal.
    The adjoints are the misfit's, unless `use_random_adjoints`. With a `store`, the states go
    there, and at most `MIN_CHUNK_ROWS` solves are in memory.
    """
    x, valid_mask = posterior.transform_valid_points(z)
    if store is not None and not with_sketches:
        _require_disk_space(store, posterior.evaluator.model.state_size, len(x))
    chunks = [
        _solve_chunk(posterior, points, with_sketches, use_random_adjoints, store)
        for points in np.split(x, range(MIN_CHUNK_ROWS, len(x) if store else 0, MIN_CHUNK_ROWS))
    ]
    success_mask = np.concatenate([chunk.success_mask for chunk in chunks])
    chunks = [chunk for chunk in chunks if len(chunk.y)] or chunks[:1]
    _, y, states, adjoints, gradients = chunks[0] if len(chunks) == 1 else _join_chunks(chunks)
    indices = np.flatnonzero(valid_mask)[success_mask]
    transform = posterior.prior.linearise_transform(z[indices, None], x[success_mask][:, None])
    delta = np.zeros(len(indices))
    if misfit is not None:
        delta = misfit[indices] - [
            posterior.compute_residual_misfit(posterior.whiten_outputs(outputs)) for outputs in y
        ]
    sketches = transform.apply_adjoint(gradients)
    return SolveBatch(z[indices], y, states, adjoints, sketches, delta, len(z) - len(indices))


def _require_disk_space(store: ArrayStore, state_size: int, solve_count: int) -> None:
    """Raise `InputError` unless `store` has space for the snapshots of `solve_count` solves."""
    create_directory(store.directory)
    require_disk(
        8 * state_size * solve_count * STORED_STATES_PER_SOLVE,
        store.directory,
        f"Reducing the snapshots of {solve_count:,} more solves",
        "Give out= a directory with more free space.",
    )


def _solve_chunk(
    posterior: Posterior,
    x: Floats,
    with_sketches: bool,
    use_random_adjoints: bool,
    store: ArrayStore | None,
) -> _Chunk:
    """Return the solves at the rows of `x`. The other parameters are those of `solve_batch`."""
    evaluator, dim = posterior.evaluator, posterior.dim
    rows = (
        evaluator.compute_snapshots(x, with_sketches)
        if with_sketches or evaluator.has_state
        else evaluator.compute_outputs(x)
    )
    success_mask: Flags = np.asarray(np.isfinite(rows).all(axis=1))
    rows = rows if success_mask.all() else rows[success_mask]
    state_size = evaluator.model.state_size * evaluator.has_state
    y, states, misfit_adjoints, random_adjoints, gradients = np.split(
        rows, evaluator.size + state_size * np.arange(4), axis=1
    )
    columns: list[Matrix] = [
        states.T,
        (random_adjoints if use_random_adjoints else misfit_adjoints).T,
    ]
    if with_sketches:
        columns = [np.empty((0, len(rows)))] * 2
    elif store is not None and len(rows):
        columns = [store_columns(store, [block], len(rows)) for block in columns]
    else:
        columns = [block.copy(order="K") for block in columns]
    gradients = gradients.reshape(len(rows), gradients.shape[1] // dim, dim).copy()
    # A view would keep all of `rows` in memory.
    y = y.copy() if y.shape != rows.shape else y
    return _Chunk(success_mask, y, columns[0], columns[1], gradients)


def _join_chunks(chunks: list[_Chunk]) -> _Chunk:
    """Return `chunks` as one."""
    masks, y, states, adjoints, gradients = zip(*chunks, strict=True)
    return _Chunk(
        np.concatenate(masks),
        np.concatenate(y),
        stack_columns(states),
        stack_columns(adjoints),
        np.concatenate(gradients),
    )
