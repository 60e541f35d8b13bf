"""The whitened residuals at one point, and matrix-free products with their Jacobian J."""

import time
from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from retrodict.evaluation.executors.jacobians import BlockProducts, Product, ProductName
from retrodict.evaluation.posterior import Posterior
from retrodict.evaluation.warm_starts import extrapolate_state
from retrodict.models.linearisation import Linearisation
from retrodict.numerics import randomised
from retrodict.numerics.arrays import Floats
from retrodict.numerics.randomised import Eigenpairs
from retrodict.probability.fisher_factor import FisherFactor

MAX_EXPLICIT_SIZE = 400  # rows or columns up to which forming J takes fewer products than a sketch
MAX_EXPLICIT_ELEMENTS = 2**25
TALL_ASPECT_RATIO = 20
# Of JᵀJ, up to which products to five digits change no variance by more than about 1%.
MAX_INEXACT_EIGENVALUE = 1e6
DIFFERENCE_STEP = 1e-6  # in z, for finite differences if the model has no tangent


class PointLinearisation:
    """The posterior linearised at `z`.

    `model_linearisation` is that of the model alone, from the parameters `x` to the outputs `y`.
    Methods take and return one vector in each row. A non-finite derivative is treated as zero.
    """

    def __init__(
        self, posterior: Posterior, z: Floats, x: Floats, model_linearisation: Linearisation
    ) -> None:
        self.posterior, self.z, self.x, self.y = posterior, z, x, model_linearisation.y
        self.model_linearisation = model_linearisation
        self.residuals = posterior.whiten_outputs(self.y)
        self.misfit = float(posterior.compute_residual_misfit(self.residuals))
        transform = posterior.prior.linearise_transform(z, x)
        self._transform = transform._replace(scales=posterior.power**0.5 * transform.scales)
        self._blocks: BlockProducts | None = None
        self._is_inexact = False

    @classmethod
    def from_point(
        cls, posterior: Posterior, z: Floats, neighbour: "PointLinearisation | None" = None
    ) -> Self | None:
        """Return the linearisation at `z`, or None where the density is zero.

        Newton's method starts from the state that `neighbour` predicts.
        """
        x, valid_mask = posterior.transform_valid_points(z[None])
        if not valid_mask[0]:
            return None
        evaluator = posterior.evaluator
        initial_state = neighbour._predict_state(x[0]) if neighbour else None
        start_time = time.perf_counter()
        if (model_linearisation := evaluator.linearise_model(x[0], initial_state)) is None:
            return None
        linearisation = cls(posterior, z, x[0], model_linearisation)
        if not evaluator.pool.is_in_process:
            linearisation._blocks = BlockProducts(
                evaluator,
                x[0],
                initial_state,
                model_linearisation,
                time.perf_counter() - start_time,
            )
        return linearisation if np.isfinite(linearisation.misfit) else None

    def _predict_state(self, x: Floats) -> Floats | None:
        """Return the state extrapolated to `x`, or None if unavailable or not needed."""
        model = self.model_linearisation.inexact or self.model_linearisation
        state, tangent = model.state, model.solve_tangent
        if state is None or tangent is None or self.model_linearisation.is_linear_solve:
            return None
        return extrapolate_state(state, _zero_nonfinite(tangent(x - self.x)))

    def _count_products(self, product_count: int) -> None:
        """Add `product_count` linear solves to the counter."""
        counter = self.posterior.evaluator.counter
        counter.linear_solves += product_count
        counter.check_progress()

    def _map_product(self, name: ProductName, rows: Floats) -> list[Floats]:
        """Return the model's product `name` with each of `rows`, on workers if there are any."""
        product = Product(name, self._is_inexact)
        if self._blocks is not None:
            return self._blocks(product, rows)
        return product.apply_to_rows(self.model_linearisation, rows)

    @cached_property
    def _inexact(self) -> Self | None:
        """A copy whose products are inexact solves, if those are accurate enough for a Hessian.

        One step of the power method estimates its largest eigenvalue.
        """
        if self._is_inexact or self.model_linearisation.inexact is None:
            return None
        inexact = copy(self)
        inexact._is_inexact = True
        probe = inexact.apply_adjoint(
            np.random.default_rng(0).standard_normal((1, len(self.residuals)))
        )
        squared_norm = np.sum(inexact.apply_jacobian(probe) ** 2)
        return inexact if squared_norm < MAX_INEXACT_EIGENVALUE * np.sum(probe**2) else None

    def apply_jacobian(self, rows: Floats) -> Floats:
        """Return J v for each row v of `rows`, shape (count, data)."""
        if self.model_linearisation.apply_jacobian is None:
            steps = DIFFERENCE_STEP / np.maximum(
                np.linalg.norm(rows, axis=1, keepdims=True), 1e-300
            )
            return _zero_nonfinite(
                (self.posterior.compute_residuals(self.z + steps * rows) - self.residuals) / steps
            )
        self._count_products(len(rows))
        x_tangents = self._transform.apply_jacobian(rows)
        y_tangents = np.reshape(
            self._map_product("apply_jacobian", x_tangents), (len(rows), len(self.residuals))
        )
        return _zero_nonfinite(
            self.posterior.likelihood.apply_residual_jacobian(self.y, y_tangents)
        )

    def apply_adjoint(self, rows: Floats) -> Floats:
        """Return Jᵀ w for each row w of `rows`, shape (count, dim)."""
        self._count_products(len(rows))
        y_weights = self.posterior.likelihood.apply_residual_adjoint(self.y, rows)
        x_gradients = np.reshape(
            self._map_product("apply_adjoint", y_weights), (len(rows), len(self.z))
        )
        scales, _, apply_root_transposed = self._transform
        return apply_root_transposed(_zero_nonfinite(scales * x_gradients))

    @cached_property
    def gradient(self) -> Floats:
        """The misfit's gradient with respect to z."""
        return self.apply_adjoint(self.posterior.compute_residual_gradient(self.residuals)[None])[0]

    @cached_property
    def _fisher_factor(self) -> FisherFactor | None:
        return self.posterior.build_fisher_factor(self.residuals)

    def apply_hessian(self, rows: Floats) -> Floats:
        """Return the misfit's Gauss–Newton Hessian JᵀJ applied to each of `rows`.

        Each row costs one tangent solve and one adjoint solve.
        """
        if self._inexact is not None:
            return self._inexact.apply_hessian(rows)
        transform = self._transform
        if self.model_linearisation.apply_normal is not None:
            x_products = transform.scales * np.asarray(
                self._map_product("apply_normal", transform.apply_jacobian(rows))
            )
            if np.isfinite(x_products.sum()):
                self._count_products(2 * len(rows))
                return transform.apply_root_transposed(x_products)
        tangents, fisher_factor = self.apply_jacobian(rows), self._fisher_factor
        return self.apply_adjoint(
            fisher_factor.apply_transpose(fisher_factor(tangents)) if fisher_factor else tangents
        )

    def compute_eigenpairs(
        self, rng: np.random.Generator, min_eigenvalue: float, max_rank: int
    ) -> Eigenpairs:
        """Return up to `max_rank` eigenpairs of JᵀJ above `min_eigenvalue`.

        An eigenvalue is the precision that the data add in its direction, relative to the prior's.
        """
        if self._inexact is not None:
            return self._inexact.compute_eigenpairs(rng, min_eigenvalue, max_rank)
        data_count, dim = len(self.residuals), len(self.z)
        # Finite differences corrupt the small eigenvalues, so without a tangent more exact adjoint
        # rows are accepted.
        prefers_adjoint = (
            self.model_linearisation.apply_jacobian is None and data_count <= 10 * MAX_EXPLICIT_SIZE
        )
        if (
            min(data_count, dim) > MAX_EXPLICIT_SIZE and not prefers_adjoint
        ) or data_count * dim > MAX_EXPLICIT_ELEMENTS:
            compute_pairs: Callable[..., Eigenpairs] = randomised.compute_eigenpairs
            if self.posterior.evaluator.is_iterative:
                compute_pairs = randomised.compute_lanczos_eigenpairs
            return compute_pairs(
                self.apply_hessian, dim, rng, min_eigenvalue, min(max_rank, data_count)
            )
        # The Hessian is much smaller than J.
        if (
            data_count > TALL_ASPECT_RATIO * dim
            and self.model_linearisation.apply_normal is not None
        ):
            values, vectors = np.linalg.eigh(self.apply_hessian(np.eye(dim)))
            if min_eigenvalue > 1e3 * randomised.ROUND_OFF * values[-1]:
                return (
                    Eigenpairs(values[::-1], vectors.T[::-1].copy())
                    .take_above(min_eigenvalue)
                    .take_leading(max_rank)
                )
        use_rows = data_count <= dim or prefers_adjoint
        jacobian = (
            self.apply_adjoint(np.eye(data_count))
            if use_rows
            else self.apply_jacobian(np.eye(dim)).T
        )
        return randomised.compute_gram_eigenpairs(
            self._fisher_factor(jacobian.T).T if self._fisher_factor else jacobian,
            min_eigenvalue,
            max_rank,
        )


def _zero_nonfinite(rows: Floats) -> Floats:
    """Return `rows` with zero in place of NaN and infinity."""
    return rows if np.isfinite(rows.sum()) else np.nan_to_num(rows, posinf=0, neginf=0)
