"""Several steady models as one block-diagonal residual form, whose blocks are solved in turn."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import scipy.sparse as sp

from retrodict.models.layout import Layout
from retrodict.models.linearisation import Linearisation
from retrodict.models.pde.equations import Equations
from retrodict.models.pde.experiments.validator import StackedValidator
from retrodict.models.pde.form import Form
from retrodict.models.pde.residual import ResidualModel
from retrodict.models.pde.term import Term
from retrodict.numerics.arrays import Floats


def _embed_term(term: Term, rows: slice, size: int) -> Term:
    """Return `term`, whose unknowns become the `rows` of a state of `size`."""
    embedding = sp.eye_array(size, term.unknown_count, k=-rows.start, format="csr")
    embedded = copy(term)
    embedded.unknown_count = size
    embedded.test = [sp.csr_array(embedding @ e).sorted_indices() for e in term.test]
    embedded.state = [sp.csr_array(d @ embedding.T).sorted_indices() for d in term.state]
    return embedded


class StackedModel(ResidualModel):
    """The states and the linear outputs of assembled steady `models`, one after another.

    Each is given by name, with the layout whose `auxiliary` parameters it does not take. The
    geometry is that of the first.
    """

    def __init__(self, models: Mapping[str, tuple[ResidualModel, Layout]]) -> None:
        members = [model for model, _ in models.values()]
        stops = np.cumsum([model.size for model in members]).tolist()
        self._rows = [slice(stop - m.size, stop) for m, stop in zip(members, stops, strict=True)]
        self._models = list(models.values())
        placed = list(zip(models, members, self._rows, strict=True))
        super().__init__(
            terms=[_embed_term(t, rows, stops[-1]) for _, m, rows in placed for t in m.form.terms],
            outputs=sp.block_diag([sp.csr_array(m.form.outputs) for m in members]),
            linear=sp.block_diag([m.form.linear for m in members]),
            source=np.concatenate([m.form.source for m in members]),
            fields={
                f"{name}: {field}": rows.start + indices
                for name, model, rows in placed
                for field, indices in model.fields.items()
            },
            fixed=np.concatenate([rows.start + model.fixed for _, model, rows in placed]),
            mass=sp.block_diag([m.mass for m in members]),
            initial=np.concatenate([m.form.initial for m in members]),
            geometry=members[0].geometry,
        )
        self.transport = StackedValidator.from_members(members)

    def _build_equations(self, layout: Layout) -> Any:
        # Not the members' cached equations, which have their own observations.
        blocks = []
        models, layouts = zip(*self._models, strict=True)
        validated_models = self.transport.members if self.transport else models
        for model, member_layout in zip(validated_models, layouts, strict=True):
            member = copy(model)
            member.form = model.form._replace(observe=None, is_complex=False)
            blocks.append(member._build_equations(layout.with_auxiliary(member_layout.auxiliary)))
        return StackedEquations(self.form, layout, blocks, self._rows)


class StackedEquations(Equations):
    """The equations of `form`. Each of `blocks` solves for its `rows` by its own method."""

    def __init__(
        self, form: Form, layout: Layout, blocks: Sequence[Equations], rows: Sequence[slice]
    ) -> None:
        super().__init__(form, layout)
        self._blocks = list(zip(blocks, rows, strict=True))
        self.physics = tuple(physics for block in blocks for physics in block.physics)
        self.slabs = [
            (s, f) for t, f in zip(form.terms, self.physics, strict=True) for s in t.slabs
        ]
        self.is_iterative = any(block.is_iterative for block in blocks)

    def solve(self, x: Floats, guess: Floats | None = None) -> Floats:
        guesses = [None if guess is None else guess[rows] for _, rows in self._blocks]
        pairs = zip(self._blocks, guesses, strict=True)
        return np.concatenate([block.solve(x, start) for (block, _), start in pairs])

    def compute_tangents(self, u: Floats, x: Floats, tolerance: float = 0.0) -> Floats:
        return np.vstack([b.compute_tangents(u[rows], x, tolerance) for b, rows in self._blocks])

    def linearise_model(self, x: Floats, guess: Floats | None = None) -> Linearisation:
        return self._join_blocks(
            x, lambda block, rows: block.linearise_model(x, None if guess is None else guess[rows])
        )

    def linearise_unchecked(self, x: Floats) -> Linearisation:
        return self._join_blocks(x, lambda block, _: block.linearise_unchecked(x))

    def _join_blocks(
        self, x: Floats, linearise: Callable[[Equations, slice], Linearisation]
    ) -> Linearisation:
        """Return the linearisation at `x`, from `linearise` of each block and its rows."""
        blocks: list[Any] = [linearise(block, rows) for block, rows in self._blocks]
        boundaries = np.cumsum([len(block.y) for block in blocks])[:-1]

        def pair_weights(weights: Floats) -> Any:
            """Return each block with its share of the `weights` on the linear outputs."""
            return zip(blocks, np.split(weights, boundaries), strict=True)

        linear = Linearisation(
            np.concatenate([block.y for block in blocks]),
            lambda v: np.concatenate([block.apply_jacobian(v) for block in blocks]),
            lambda weights: np.sum([b.apply_adjoint(w) for b, w in pair_weights(weights)], axis=0),
            np.concatenate([block.state for block in blocks]),
            all(block.is_linear_solve for block in blocks),
            lambda weights: np.concatenate([b.solve_adjoint(w) for b, w in pair_weights(weights)]),
            lambda v: np.concatenate([block.solve_tangent(v) for block in blocks]),
        )
        return self.observe_linearisation(linear, x)
