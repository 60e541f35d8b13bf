"""The traceable block LU and the scalarised map, against dense algebra and `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from retrodict.models.tracing.scalarised import map_columns, stack_columns
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.block_lu import BlockLU
from retrodict.numerics.synchronous import SynchronousFunction


@pytest.mark.slow_cases("1", "3")
@pytest.mark.parametrize("size", [1, 2, 3])
def test_block_lu_matches_dense_solution_and_determinant(size):
    rng, count = np.random.default_rng(size), 20
    rows, columns = np.hstack([np.tile(np.arange(count), (2, 1)), rng.integers(0, count, (2, 60))])
    blocks = rng.standard_normal((len(rows), size, size))
    blocks[:count] += 8 * rng.choice([-1, 1], (count, 1, 1)) * np.eye(size)[::-1]
    matrix = np.zeros((count, count, size, size))
    np.add.at(matrix, (rows, columns), blocks)
    matrix = matrix.swapaxes(1, 2).reshape(count * size, -1)
    solver, rhs = BlockLU(rows, columns, count, size), rng.standard_normal((count, size, 2))

    def solve_both(blocks, rhs):
        factors = solver.factorise_blocks(blocks)
        solutions = jnp.stack([solver.solve_columns(factors, rhs, flag) for flag in (False, True)])
        return solver.compute_determinant_sign(factors) * solutions.reshape(2, -1, 2)

    with use_double_precision():
        actual = SynchronousFunction(solve_both)(blocks, rhs)
    expected = np.linalg.solve([matrix, matrix.T], rhs.reshape(-1, 2))
    np.testing.assert_allclose(actual, np.sign(np.linalg.det(matrix)) * expected, atol=1e-12)


def test_scalarised_map_matches_vmap():
    table, point_count = np.linspace(0, 1, 400) ** 2, 5

    def evaluate_point(values, index, scale):
        matrix = jnp.outer(values, values[::-1]) * np.eye(3) + scale
        parts = [
            matrix @ jnp.sort(values),
            matrix.max(axis=0),
            jnp.where((values > 0).any(), jax.nn.softplus(values), jnp.clip(values, -0.5, 0.5)),
            jnp.asarray(table)[index] * (values[0] > 0),
            jnp.interp(values[:2], np.linspace(-2, 2, 400), table),
            jnp.zeros(1),
        ]
        return jnp.concatenate(parts)

    def map_both(values, scale):
        indices = 7 * np.arange(point_count)
        columns = [*values, np.float64(0)]
        actual = map_columns(lambda v, i: evaluate_point(v, i, scale), columns, [indices])
        expected = jax.vmap(evaluate_point, (1, 0, None), 1)(
            stack_columns(columns, point_count), indices[:, None], scale
        )
        return stack_columns(actual, point_count), expected

    with use_double_precision():
        values = np.random.default_rng(0).standard_normal((2, point_count))
        np.testing.assert_allclose(*jax.jit(map_both)(values, 0.3), atol=1e-14)
