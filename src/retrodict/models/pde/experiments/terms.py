"""A term of some experiments, as a term of the state of all of them."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from retrodict.models.layout import Layout
from retrodict.models.pde.physics import Physics
from retrodict.models.pde.term import ALL, Slab, Term, as_operator
from retrodict.numerics.arrays import Floats, Ints
from retrodict.numerics.linear import Operator


class StackedTerm(Term):
    """`term` in each of `experiments`, which are indices among `experiment_count`.

    Its points are those of `term`, for one experiment after another. The operators are built on
    first use, since the steady solvers need only those of `term`.
    """

    def __init__(self, term: Term, experiments: Ints, experiment_count: int) -> None:
        vars(self).update(
            (name, value)
            for name, value in term.__getstate__().items()
            if name not in vars(StackedTerm)
        )
        self.term, self.experiments = term, experiments
        self.unknown_count = experiment_count * term.unknown_count
        self.point_count = len(experiments) * term.point_count

    def __copy__(self) -> Term:
        """Return a plain term, whose operators the caller may replace."""
        term = object.__new__(Term)
        names = vars(self.term).keys() & vars(StackedTerm).keys()
        vars(term).update(self.__getstate__(), **{name: getattr(self, name) for name in names})
        return term

    def find_points(self, experiment: int) -> slice:
        """Return the points of the experiment with the index `experiment`."""
        start = int(np.searchsorted(self.experiments, experiment)) * self.term.point_count
        return slice(start, start + self.term.point_count)

    def _stack_operators(self, operators: Iterable[Operator], is_test: bool) -> list[Operator]:
        """Return each of `operators` as a block for each of `experiments`."""
        experiment_count = self.unknown_count // self.term.unknown_count
        selection = sp.eye_array(experiment_count, format="csr")[self.experiments]
        return [
            as_operator(sp.kron(selection.T if is_test else selection, m, "csr"), "", (None, None))
            for m in operators
        ]

    @cached_property
    def test(self) -> list[Operator]:  # type: ignore[override]
        return self._stack_operators(self.term.test, is_test=True)

    @cached_property
    def state(self) -> list[Operator]:  # type: ignore[override]
        return self._stack_operators(self.term.state, is_test=False)

    @cached_property
    def fields(self) -> dict[str, Operator]:  # type: ignore[override]
        count = len(self.experiments)
        return {name: sp.vstack([g] * count, "csr") for name, g in self.term.fields.items()}

    @cached_property
    def constants(self) -> Floats:  # type: ignore[override]
        return np.tile(self.term.constants, len(self.experiments))

    @cached_property
    def weights(self) -> Floats | None:  # type: ignore[override]
        weights = self.term.weights
        return None if weights is None else np.tile(weights, len(self.experiments))

    @property
    def slabs(self) -> list[Slab]:
        return [Slab(ALL, self)]

    def build_physics(self, layout: Layout) -> Physics:
        return self.term.build_physics(layout)

    def require_within_bounds(self, initial: Floats) -> None:
        if np.isfinite([self.lower, self.upper]).any():
            for state in initial.reshape(-1, self.term.unknown_count)[self.experiments]:
                self.term.require_within_bounds(state)


def stack_terms(terms_by_experiment: Sequence[Sequence[Term]]) -> list[StackedTerm]:
    """Return one stacked term for each distinct object in `terms_by_experiment`."""
    experiments_by_term: dict[Term, list[int]] = {}
    for index, terms in enumerate(terms_by_experiment):
        for term in terms:
            experiments_by_term.setdefault(term, []).append(index)
    return [
        StackedTerm(term, np.array(indices), len(terms_by_experiment))
        for term, indices in experiments_by_term.items()
    ]
