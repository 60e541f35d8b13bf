"""Reuse of a black box's solves from memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from retrodict.evaluation.counter import SolveCounter
from retrodict.evaluation.forward_model import Evaluation, ForwardModel, ModelWrapper
from retrodict.evaluation.requests import OutputRequest, Request
from retrodict.evaluation.solve_cache import CachedSolve, SolveCache
from retrodict.evaluation.wrappers.chunking import MAX_CHUNK_ELEMENTS
from retrodict.numerics.arrays import Floats


class CachingModel(ModelWrapper):
    """Answers an `OutputRequest` from `cache`, unless that is None, and solves only new points.

    `counter` supplies the size of a solve's forecasts, which limits the size of a chunk.
    """

    def __init__(
        self, inner: ForwardModel, counter: SolveCounter, cache: SolveCache | None = None
    ) -> None:
        super().__init__(inner)
        self._counter, self.cache = counter, cache

    def evaluate_batch(self, parameters: Floats, request: Request) -> Evaluation:
        if self.cache is None or not isinstance(request, OutputRequest):
            return self.inner.evaluate_batch(parameters, request)
        chunks = self._iter_chunks(self.cache, parameters, request)
        return Evaluation.join_chunks(request, len(parameters), chunks)

    def _iter_chunks(
        self, cache: SolveCache, parameters: Floats, request: Request
    ) -> Iterator[Evaluation]:
        """Yield `request` for consecutive chunks of `parameters`, shape (count, dim)."""
        size = max(4, MAX_CHUNK_ELEMENTS // (request.row_length + self._counter.max_extra_size))
        inner_request = replace(request, reduce=None, needs_extras=True)
        for start in range(0, len(parameters), size):
            solves = self._get_or_solve(cache, parameters[start : start + size], inner_request)
            rows = np.array([solve.y for solve in solves])
            yield Evaluation(
                request.reduce(rows) if request.reduce else rows,
                {index: solve.failure for index, solve in enumerate(solves) if solve.failure},
                {index: solve.extras for index, solve in enumerate(solves) if solve.extras},
            )

    def _get_or_solve(
        self, cache: SolveCache, parameters: Floats, request: Request
    ) -> list[CachedSolve]:
        """Return the solve at each row of `parameters`, after adding the new ones to `cache`."""
        keys = [x.tobytes() for x in parameters]
        solves = {key: cache.get_keyed_solve(key) for key in keys}
        new_keys = [key for key, solve in solves.items() if solve is None]
        if len(new_keys) < len(keys):
            parameters = np.frombuffer(bytearray().join(new_keys)).reshape(-1, parameters.shape[1])
        rows, failures, extras = self.inner.evaluate_batch(parameters, request)
        for index, key in enumerate(new_keys):
            x, y = np.frombuffer(key), rows[index].copy()
            solves[key] = solve = CachedSolve(x, y, extras.get(index, {}), failures.get(index))
            cache.add_solve(solve, key)
        return [cast(CachedSolve, solves[key]) for key in keys]
