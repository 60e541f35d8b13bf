"""Scrambled Sobol points.

In up to 12 dimensions they are generated here and equal SciPy's, because importing `scipy.stats`
takes longer than a small inversion.
"""

import numpy as np

from retrodict.numerics.arrays import Floats

BITS = 30
# From the second dimension: a primitive polynomial and first direction numbers (Joe and Kuo 2008).
DIRECTION_SEEDS = [
    (3, [1]),
    (7, [1, 3]),
    (11, [1, 3, 1]),
    (13, [1, 1, 1]),
    (19, [1, 1, 3, 3]),
    (25, [1, 3, 5, 13]),
    (37, [1, 1, 5, 5, 17]),
    (41, [1, 1, 5, 5, 5]),
    (47, [1, 1, 7, 11, 19]),
    (55, [1, 1, 5, 1, 1]),
    (59, [1, 1, 1, 3, 11]),
]


def generate_sobol(dim: int, count: int, rng: np.random.Generator) -> Floats:
    """Return points in the unit cube, shape (count, dim). Every prefix covers it evenly."""
    log2_count = int(np.ceil(np.log2(count)))
    if dim > 1 + len(DIRECTION_SEEDS):
        from scipy.stats import qmc

        return qmc.Sobol(dim, rng=rng).random_base2(log2_count)[:count]
    (rng,), bit_values = rng.spawn(1), 2 ** np.arange(BITS)[::-1]
    points = (rng.integers(2, size=(dim, BITS), dtype=np.uint32) @ bit_values[::-1])[None]
    scrambling = np.tril(rng.integers(2, size=(dim, BITS, BITS), dtype=np.uint32), -1)
    direction_numbers = (
        np.array(
            [[1] * BITS, *(_extend_direction_numbers(*seed) for seed in DIRECTION_SEEDS[: dim - 1])]
        )
        * bit_values
    )
    digits = direction_numbers[:, :log2_count, None] // bit_values % 2
    for direction in ((digits + digits @ scrambling.swapaxes(1, 2)) % 2 @ bit_values).T:
        points = np.vstack([points, points[::-1] ^ direction])  # in the order of the Gray code
    return points[:count] / 2**BITS


def _extend_direction_numbers(polynomial: int, initial_numbers: list[int]) -> list[int]:
    """Return `BITS` direction numbers, by the recurrence of `polynomial` from `initial_numbers`."""
    numbers, degree = list(initial_numbers), len(initial_numbers)
    while len(numbers) < BITS:
        next_number = numbers[-degree]
        for lag in range(1, degree + 1):
            next_number ^= (polynomial >> (degree - lag) & 1) * numbers[-lag] << lag
        numbers.append(next_number)
    return numbers
