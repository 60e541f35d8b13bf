"""Fitting a `Perceptron` to values and Jacobians (O'Leary-Roseberry et al. 2024)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from retrodict.numerics.arrays import Array, Floats
from retrodict.reduction.network.perceptron import Perceptron

BATCH_SIZE, CHUNK_STEPS = 64, 100
MAX_LEARNING_RATE = 0.007
DERIVATIVE_WEIGHT = 2.0
# The loss is quadratic in a smaller squared error, in units of the noise, and then linear.
QUADRATIC_RANGE = 0.1

_OPTIMISER = optax.adamw(1.0, b2=0.99, weight_decay=0.15)


class TrainingSet(NamedTuple):
    """A function's values and derivatives at some points."""

    inputs: Floats  # (count, inputs)
    outputs: Floats  # (count, outputs)
    jacobians: Floats  # (count, outputs, inputs)


class _Batch(NamedTuple):
    """Points, each with one random direction of the inputs and the outputs' change along it."""

    inputs: Array
    outputs: Array
    directions: Array
    changes: Array


def _compute_loss(network: Perceptron, batch: _Batch, output_scales: Array) -> Array:
    """Return the mean distance of the scaled outputs, and of their changes, from `batch`."""
    outputs, slopes = network.evaluate_rows(batch.inputs)
    changes = network.apply_jacobian(slopes, batch.directions)
    value_loss, derivative_loss = (
        jnp.sqrt(((values * output_scales - expected) ** 2).sum(axis=1) + QUADRATIC_RANGE).mean()
        for values, expected in [(outputs, batch.outputs), (changes, batch.changes)]
    )
    return value_loss + DERIVATIVE_WEIGHT * derivative_loss


@jax.jit
def _run_steps(state: Any, batches: _Batch, rates: Array, output_scales: Array) -> Any:
    """Return the network and the optimiser's state after one step for each of `batches`."""

    def take_step(state: Any, inputs: tuple[_Batch, Array]) -> tuple[Any, None]:
        """Return `state` after a step on one batch, with its learning rate."""
        (network, moments), (batch, rate) = state, inputs
        gradient = jax.grad(_compute_loss)(network, batch, output_scales)
        updates, moments = _OPTIMISER.update(gradient, moments, network)
        return (jax.tree.map(lambda old, new: old + rate * new, network, updates), moments), None

    return jax.lax.scan(take_step, state, (batches, rates))[0]


def train_perceptron(
    network: Perceptron,
    examples: TrainingSet,
    output_scales: Floats,
    step_count: int,
    rng: np.random.Generator,
    check_progress: Callable[[], None],
) -> Perceptron:
    """Return `network` after `step_count` steps of Adam. Its outputs are in `output_scales`.

    The derivatives are matched along directions that are spread as the inputs are.
    """
    inputs, outputs, jacobians = (np.asarray(array, np.float32) for array in examples)
    deviations = (inputs - inputs.mean(axis=0)) / len(inputs) ** 0.5
    root = np.linalg.qr(deviations, mode="r")
    steps = np.arange(-(-step_count // CHUNK_STEPS) * CHUNK_STEPS, dtype=np.float32)
    rates = MAX_LEARNING_RATE * np.minimum((steps + 1) / CHUNK_STEPS, 1) * (1 - steps / len(steps))
    state = network, _OPTIMISER.init(network)
    chunk_size = CHUNK_STEPS * BATCH_SIZE
    for chunk_rates in rates.reshape(-1, CHUNK_STEPS):
        check_progress()
        # Each point has several directions, so that its Jacobian is read once for all of them.
        shape = len(inputs), -(-chunk_size // len(inputs))
        directions = rng.standard_normal((*shape, len(root)), np.float32) @ root
        changes = directions @ jacobians.swapaxes(1, 2)
        selected = rng.permutation(shape[0] * shape[1])[:chunk_size].reshape(CHUNK_STEPS, -1)
        points, columns = np.divmod(selected, shape[1])
        batches = _Batch(
            inputs[points], outputs[points], directions[points, columns], changes[points, columns]
        )
        state = _run_steps(state, batches, chunk_rates, output_scales.astype(np.float32))
    return Perceptron.from_arrays(state[0].to_arrays())
