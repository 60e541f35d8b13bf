"""Construction of a steady reduced model: POD, Galerkin projection and masked projection."""

import numpy as np
from scipy.linalg import block_diag

from retrodict.errors import InsufficientSnapshots
from retrodict.evaluation.warm_starts import Solution
from retrodict.models.pde.residual import ResidualModel
from retrodict.numerics.arrays import Floats
from retrodict.numerics.backend import is_device_array
from retrodict.numerics.threads import use_single_thread
from retrodict.probability.joint_prior import JointPrior
from retrodict.reduction.anchors import compute_sensitivities
from retrodict.reduction.arrays import MaskedTerm, Projection
from retrodict.reduction.model import ReducedModel
from retrodict.reduction.options import ReductionOptions
from retrodict.reduction.output_maps import SensorOutputs
from retrodict.reduction.parameter_maps import IdentityMap
from retrodict.reduction.pod import Basis, compute_dual_basis, compute_pod
from retrodict.reduction.pointwise import SnapshotLocation, TermEvaluator
from retrodict.reduction.state_maps import FrameStateMap
from retrodict.reduction.steady_solver import SteadySolver
from retrodict.reduction.terms import apply_derivatives, choose_mask, sample_state_inputs
from retrodict.storage.column_blocks import compute_inner_products
from retrodict.storage.row_blocks import (
    Matrix,
    apply_operator,
    build_mapped_matrix,
    compute_dense_product,
    materialise_matrix,
    multiply_transposed,
    select_columns,
    stack_columns,
    sum_row_blocks,
)

MAX_TANGENTS = 8  # per snapshot: the directions that change the outputs most
MAX_ANCHORS = 512
# The linear part alone determines the solution if it is at least this fraction of the Jacobian in
# every direction.
MIN_LINEAR_FRACTION = 1e-3


class Snapshots:
    """Full solutions from which a reduced model is built.

    With `tangents`, their sensitivities are snapshots too.
    """

    def __init__(self, model: ResidualModel, prior: JointPrior, tangents: bool = True) -> None:
        self.model, self.prior, self._use_tangents = model, prior, tangents
        self.equations = model.get_equations(prior.layout)
        self._solutions: list[Solution] = []
        self._locations: list[SnapshotLocation] = []
        self._columns: list[Matrix] = []

    def __len__(self) -> int:
        return len(self._solutions)

    @property
    def x(self) -> Floats:
        """The snapshots' parameters, shape (count, dim)."""
        return np.reshape([solution.x for solution in self._solutions], (-1, self.prior.dim))

    def _compute_prior_width(self, x: Floats) -> Floats:
        """Return the prior's width at `x`, along each entry."""
        low, high = self.prior.transform_latent(np.outer([-1.0, 1.0], np.ones(self.prior.dim)))
        width = (
            np.where(self.prior.logarithmic_mask, np.abs(x) * np.log(high / low), high - low) / 2
        )
        return np.where(
            self.prior.bounded_mask | self.prior.logarithmic_mask,
            width,
            self._compute_normal_width(),
        )

    def _compute_normal_width(self) -> Floats:
        """Return each entry's standard deviation under the prior linearised at z = 0."""
        return np.linalg.norm(self.prior.compute_jacobian(np.zeros(self.prior.dim)), axis=1)

    def add_solution(self, solution: Solution) -> None:
        """Add the state of `solution`, and any tangents, to the snapshots."""
        x, states, steps = solution.x, solution.states, np.empty((self.prior.dim, 0))
        if self._use_tangents and solution.dy is not None:
            scale = self._compute_prior_width(x)
            steps = 0.3 * scale[:, None] * np.linalg.svd(solution.dy * scale)[2][:MAX_TANGENTS].T
            # Limit each tangent's norm to that of the state, however wide the prior is.
            norms = np.sqrt(
                sum_row_blocks(lambda _, u: (u**2).sum(axis=0), states @ block_diag(1, steps))
            )
            steps /= np.maximum(1, norms[1:] / max(norms[0], 1e-300))
        state_column = sum(
            1 + last.state_column + last.steps.shape[1] for last in self._locations[-1:]
        )
        self._solutions.append(solution)
        self._locations.append(SnapshotLocation(x, steps, state_column))
        self._columns.append(states @ block_diag(1, steps) if steps.size else solution.state)

    def build_model(self, options: ReductionOptions, pad_arrays: bool = False) -> ReducedModel:
        """Return the reduced model of the snapshots, with the sizes in `options`.

        With `pad_arrays` it is slower, but shares its compiled code as it grows.
        """
        if not self._solutions:
            raise InsufficientSnapshots("The full model failed at every snapshot.")
        with use_single_thread():
            return self._project_equations(options, pad_arrays)

    def _compute_basis(
        self, columns: Matrix, states: Matrix, options: ReductionOptions
    ) -> tuple[Basis, Matrix]:
        """Return the POD basis of the centred `columns`, and the frame [mean, modes]."""
        state_columns = [location.state_column for location in self._locations]

        def subtract_mean(_: slice, block: Floats, mean: Floats) -> Floats:
            """Return a copy of `block` with `mean` subtracted from its state columns."""
            if is_device_array(block):
                return block - mean * np.isin(np.arange(block.shape[1]), state_columns)
            centred = block.copy(order="F")
            for column in state_columns:
                centred[:, column] -= mean[:, 0]
            return centred

        mean = materialise_matrix(
            build_mapped_matrix(lambda _, u: u.mean(axis=1, keepdims=True), 1, states)
        )
        basis = compute_pod(
            build_mapped_matrix(subtract_mean, columns.shape[1], columns, mean),
            options.modes,
            tolerance=options.get_cutoff(options.modes),
            product=self.model.mass,
            fields=self.model.blocks,  # the modes of the free unknowns are then valid tests
            offset=mean,
        )
        if not basis.modes.shape[1]:
            raise InsufficientSnapshots(
                "The state is the same at every snapshot: there is nothing to reduce."
            )
        frame = materialise_matrix(stack_columns([mean, basis.modes]))
        return basis._replace(modes=select_columns(frame, slice(1, None))), frame

    def _project_equations(self, options: ReductionOptions, pad_arrays: bool) -> ReducedModel:
        """Return the reduced model: compute the basis, then project and mask each term."""
        model, layout = self.model, self.prior.layout
        columns, states = (
            stack_columns(self._columns),
            stack_columns([s.state for s in self._solutions]),
        )
        basis, frame = self._compute_basis(columns, states, options)

        def project_affine(rows: slice, frame: Floats, linear_image: Floats) -> Floats:
            """Return one block's contribution to the projected source and linear operator."""
            modes = frame[:, 1:]
            projected = multiply_transposed(modes, linear_image)
            projected[:, 0] += multiply_transposed(model.form.source[rows, None], modes)[0]
            return projected

        affine = sum_row_blocks(
            project_affine, frame, apply_operator(model.form.linear, frame)
        )  # source, then linear
        evaluators = list(map(TermEvaluator, model.form.terms, self.equations.physics))
        centre_index, exact_linear = (
            (None, []) if options.mask == "none" else self._choose_centre(evaluators, frame, affine)
        )
        notes, spectra, terms = [basis.note], dict(basis.spectra), []
        for k, evaluator in enumerate(evaluators):
            term = evaluator.term
            centre = None if centre_index is None else self._locations[centre_index]
            values = evaluator.compute_snapshots(columns, self._locations, centre)
            points, test, spectrum, note = choose_mask(term, values, basis.modes, options)
            spectra[f"term {k}: {term.name}"] = spectrum
            notes.append(note and f"For the term {term.name!r}, {note}")
            frame_inputs = sample_state_inputs(term, points, frame)
            if centre_index is not None and term.state:
                centre_state = self._solutions[centre_index].state
                centre_inputs = sample_state_inputs(term, points, centre_state)[..., 0]
                derivatives = evaluator.compute_derivatives(
                    points, list(centre_inputs), self._locations[centre_index].x
                )
                affine = (
                    affine
                    + exact_linear[k]
                    - np.tensordot(test, apply_derivatives(derivatives, frame_inputs))
                )
            offset = evaluator.assemble_inputs(
                points, list(frame_inputs[..., 0]), np.zeros(layout.size)
            )
            fields = term.interpolate_fields(layout, np.eye(layout.size), points)
            terms.append(
                MaskedTerm(offset, frame_inputs[..., 1:], fields, test, term.lower, term.upper)
            )

        dual_basis, weights = compute_dual_basis(basis, model.blocks, model.mass, states)
        x, a, da = self._project_anchors(select_columns(frame, slice(1)), dual_basis)
        outputs = compute_dense_product(model.form.outputs, frame)
        projection = Projection(
            source=affine[:, 0],
            linear=affine[:, 1:],
            weights=weights,
            anchor_x=x,
            anchor_a=a,
            anchor_da=da,
            logarithmic_mask=self.prior.logarithmic_mask,
            scale=self._compute_prior_width(np.ones(self.prior.dim)),
            terms=tuple(terms),
        )
        for i in np.flatnonzero(np.isnan(da[:, 0, 0])):
            da[i] = compute_sensitivities(projection, self.equations.physics, x[i], a[i])
        return ReducedModel(
            IdentityMap(layout.without_auxiliary(model.argument_names)),
            SteadySolver(projection, self.equations.physics),
            SensorOutputs(outputs[:, 0], outputs[:, 1:], observation=self.equations.observation),
            FrameStateMap(frame),
            spectra=spectra,
            notes=tuple(filter(None, notes)),
            full=model,
            pad_arrays=pad_arrays,
        )

    def _project_anchors(self, mean: Matrix, dual_basis: Matrix) -> tuple[Floats, Floats, Floats]:
        """Return x, a and da/dx at the anchors. da/dx is NaN for one without sensitivities."""
        anchors = self._solutions[:: -(-len(self) // MAX_ANCHORS)]
        columns = stack_columns([mean, *(anchor.states for anchor in anchors)])
        ends = np.cumsum([1, *(anchor.states.shape[1] for anchor in anchors[:-1])])
        mean_coefficients, *blocks = np.split(compute_inner_products(columns, dual_basis), ends)
        nan_derivative = np.full((dual_basis.shape[1], self.prior.dim), np.nan)
        return (
            np.array([anchor.x for anchor in anchors]),
            np.array([block[0] for block in blocks]) - mean_coefficients,
            np.array([block[1:].T if len(block) > 1 else nan_derivative for block in blocks]),
        )

    def _choose_centre(
        self, evaluators: list[TermEvaluator], frame: Matrix, affine: Floats
    ) -> tuple[int | None, list[Floats]]:
        """Return the index of the snapshot to linearise about, and each term's linearisation.

        The index is None if the linear part alone determines the solution. Where a flux is the
        whole operator, all its snapshots integrate to the same source, and their interpolant does
        not constrain the state. Then the linearisation stays exact and only the remainder is
        masked.
        """
        z = np.nan_to_num(self.prior.invert_transform(self.x), nan=np.inf)
        centre_index = int(np.abs(z).max(axis=1).argmin())
        solution = self._solutions[centre_index]
        exact_linear = [
            evaluator.project_linearisation(solution.state, solution.x, frame)[1:]
            for evaluator in evaluators
        ]
        jacobian = sum(exact_linear, affine)[:, 1:]
        linear_fractions = np.abs(np.linalg.eigvals(np.linalg.lstsq(jacobian, affine[:, 1:])[0]))
        return centre_index if linear_fractions.min() < MIN_LINEAR_FRACTION else None, exact_linear
