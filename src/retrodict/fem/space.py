"""Named unknowns on a mesh, and the bases on which their terms are integrated."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.quadrature import get_quadrature

from retrodict.errors import InputError, format_names, require_choice
from retrodict.fem.lowering import LINEAR_ELEMENTS
from retrodict.fem.probes import build_probe_matrix
from retrodict.fem.unknowns import Unknown, parse_unknowns
from retrodict.numerics.arrays import Floats, Ints, validate_finite
from retrodict.numerics.caches import DropsCaches
from retrodict.numerics.linear import Operator

QUADRATIC_ELEMENTS = {v: k for k, v in LINEAR_ELEMENTS.items()} | {
    skfem.ElementLineP1: skfem.ElementLineP2
}

T = TypeVar("T")


def get_positive_quadrature(domain: Any, degree: int) -> tuple[Floats, Floats]:
    """Return a quadrature rule on `domain` with positive weights that is exact to `degree`."""
    if degree <= 1 and domain.nnodes > 1:
        return domain.p.mean(axis=1, keepdims=True), get_quadrature(domain, 2)[1].sum(keepdims=True)
    return next(
        quadrature for n in count(degree) if (quadrature := get_quadrature(domain, n))[1].min() > 0
    )


class FunctionSpace(DropsCaches):
    """Unknowns on elements of one order. In the state, the `outflows` follow them.

    Each real scalar component of an unknown is one field of `basis`, and has one of `labels`.
    """

    def __init__(self, mesh: Any, order: int, unknowns: Sequence[str] | Mapping[str, str]) -> None:
        if order not in (1, 2):
            raise InputError(f"order must be 1 (linear elements) or 2 (quadratic), not {order!r}.")
        self.mesh, self.order, self.unknowns = mesh, order, parse_unknowns(unknowns, mesh.dim())
        self.names = list(self.unknowns)
        self.labels = [label for unknown in self.unknowns.values() for label in unknown.labels]
        self.complex_names = [name for name, unknown in self.unknowns.items() if unknown.is_complex]
        self.is_simplex = len(mesh.t) == mesh.dim() + 1
        self.outflows: list[Any] = []
        self._cache: dict[Hashable, Any] | None = None

    @contextmanager
    def enable_cache(self) -> Iterator[None]:
        """Within the context, `build_once` stores its results, for several models on this space."""
        self._cache = {}
        try:
            yield
        finally:
            self._cache = None

    def build_once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return `build()`, or its earlier result for `key` if the cache is enabled."""
        if self._cache is None:
            return build()
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    @cached_property
    def scalar_basis(self) -> Any:
        """The basis of a single component, with a one-point quadrature rule."""
        element = self.mesh.elem if self.order == 1 else QUADRATIC_ELEMENTS[self.mesh.elem]
        return skfem.Basis(
            self.mesh, element(), quadrature=get_positive_quadrature(self.mesh.refdom, 1)
        )

    @cached_property
    def basis(self) -> Any:
        """The basis of all unknowns, with a quadrature rule that is exact for their products."""
        elements = [self.scalar_basis.elem] * len(self.labels)
        element = skfem.ElementComposite(*elements) if elements[1:] else elements[0]
        return skfem.Basis(
            self.mesh, element, quadrature=get_positive_quadrature(self.mesh.refdom, 2 * self.order)
        )

    @cached_property
    def dofs_by_component(self) -> dict[str, Ints]:
        """For each of `labels`, the indices in the state of its values on `scalar_basis`."""
        indices = self.basis.split_indices() if self.labels[1:] else [np.arange(self.basis.N)]
        return dict(zip(self.labels, indices, strict=True))

    @property
    def state_size(self) -> int:
        """The number of values of all components, and of outflows."""
        return self.basis.N + len(self.outflows)

    @property
    def dofs_by_unknown(self) -> dict[str, Ints]:
        """For each unknown, the indices in the state of one component's values after another's."""
        return {
            name: np.concatenate([self.dofs_by_component[label] for label in unknown.labels])
            for name, unknown in self.unknowns.items()
        }

    @property
    def complex_inputs(self) -> list[str]:
        """The arguments of a pointwise function that are complex because an unknown is."""
        return [prefix + name for name in self.complex_names for prefix in ("", "grad_")]

    def get_owner(self, label: str) -> Unknown:
        """Return the unknown that has the component `label`."""
        return next(unknown for unknown in self.unknowns.values() if label in unknown.labels)

    @cached_property
    def nodal_averaging(self) -> tuple[Any, Operator]:
        """A basis whose points are each cell's nodes, and the matrix that averages them.

        The average at a node is over its cells, weighted by their volumes.
        """
        nodes, dofs = self.scalar_basis.elem.doflocs.T, self.scalar_basis.element_dofs.T.ravel()
        basis = skfem.Basis(
            self.mesh, self.scalar_basis.elem, quadrature=(nodes, np.ones(len(nodes.T)))
        )
        volumes = np.repeat(self.scalar_basis.dx.sum(axis=1), len(nodes.T))
        weights = volumes / np.bincount(dofs, volumes)[dofs]
        return basis, sp.csr_array((weights, (dofs, np.arange(len(dofs)))))

    def resolve_unknown(self, name: str | None, description: str) -> str:
        """Return the validated `name` of an unknown; None means the only one."""
        if name is None and self.names[1:]:
            raise InputError(
                f"{description} needs unknown=, which is one of {format_names(self.names)}."
            )
        require_choice("unknown", name := self.names[0] if name is None else name, self.names)
        return name

    def build_cell_basis(self, cells: Ints | None, degree: int | None = None) -> Any:
        """Return the basis on `cells` (None for all). `degree` applies only to simplices."""
        if cells is None and (degree is None or not self.is_simplex):
            return self.basis
        degree = degree if degree is not None and self.is_simplex else 2 * self.order
        quadrature = get_positive_quadrature(self.mesh.refdom, degree)
        build = partial(
            skfem.Basis, self.mesh, self.basis.elem, elements=cells, quadrature=quadrature
        )
        return self.build_once(
            ("cells", cells if cells is None else cells.tobytes(), degree), build
        )

    def build_facet_basis(self, facets: Ints, side: int = 0) -> Any:
        """Return the basis on the given `side` of `facets`."""
        quadrature = get_positive_quadrature(self.mesh.brefdom, 2 * self.order)
        options = {"facets": facets, "quadrature": quadrature, "side": side}
        build = partial(skfem.FacetBasis, self.mesh, self.basis.elem, **options)
        return self.build_once(("facets", facets.tobytes(), side), build)

    def get_facet_dofs(self, label: str, facets: Ints) -> Ints:
        """Return the indices in the state of the values of the component `label` on `facets`."""
        return self.dofs_by_component[label][self.scalar_basis.get_dofs(facets).all()]

    def integrate_facet_squares(self, label: str, facets: Ints) -> Floats:
        """Return ∫ v² over `facets` for each test function v of `label` with a node on them."""
        integrals, i = np.zeros(self.basis.N), self.labels.index(label)
        if facets.size:
            squares = skfem.LinearForm(lambda *v: v[i] ** 2).assemble(
                self.build_facet_basis(facets)
            )
            dofs = self.get_facet_dofs(label, facets)
            integrals[dofs] = squares[dofs]
        return integrals

    def build_probe_matrices(self, points: Any, description: str) -> list[Operator]:
        """Return, for each component, the matrix from the state to its values at `points`."""
        coordinates = validate_finite(points, description)
        probes = self.build_once(
            ("probes", coordinates.shape, coordinates.tobytes()),
            partial(build_probe_matrix, self.scalar_basis, coordinates, description),
        )
        identity = sp.eye_array(self.basis.N, format="csr")
        return [probes @ identity[dofs] for dofs in self.dofs_by_component.values()]

    def integrate_test_functions(self, index: int, basis: Any) -> Floats:
        """Return ∫ v over `basis` for each test function v of the component at `index`."""
        assemble = partial(skfem.LinearForm(lambda *v: v[index]).assemble, basis)
        return np.asarray(self.build_once(("integrals", index, basis), assemble))
