"""The contract of `ForwardModel`, over both base implementations and every wrapper."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import retrodict as rd
from retrodict.errors import BudgetExceeded
from retrodict.evaluation.counter import SolveCounter, SolveHistory
from retrodict.evaluation.forward_model import SolveFailure
from retrodict.evaluation.model_evaluator import ModelEvaluator
from retrodict.evaluation.pending_solves import PendingSolveBuffer
from retrodict.evaluation.persistent_cache import PersistentSolveCache
from retrodict.evaluation.probing.probes import ProbeContext, Probes
from retrodict.evaluation.probing.verification import ModelVerifier
from retrodict.evaluation.requests import (
    GradientRequest,
    JacobianRequest,
    ModelSizes,
    OutputRequest,
    SnapshotRequest,
)
from retrodict.evaluation.solve_cache import SolveCache
from retrodict.evaluation.solver import Solver
from retrodict.evaluation.storage_policy import StoragePolicy
from retrodict.evaluation.wrappers.budget import BudgetedModel, CountingModel
from retrodict.evaluation.wrappers.caching import CachingModel
from retrodict.evaluation.wrappers.chunking import MAX_CHUNK_ROWS, ChunkedModel, ReducingModel
from retrodict.evaluation.wrappers.fallback import (
    MAX_FALLBACK_SOLVES,
    FallbackModel,
    UnreliableSurrogate,
)
from retrodict.evaluation.wrappers.outage import MAX_CONSECUTIVE_FAILURES, OutageDetectingModel
from retrodict.evaluation.wrappers.replay import ReplayModel, VerifiedModel
from retrodict.evaluation.wrappers.stored_solves import (
    BufferingModel,
    ProbeSamplingModel,
    StoredSolveModel,
)
from retrodict.models.layout import Layout
from retrodict.numerics.backend import use_double_precision
from retrodict.storage.checkpoint import CheckpointStore

LAYOUT, SIZES = Layout.from_values({"a": 0.0, "b": 0.0}), ModelSizes(3, 2)
OUTPUTS = OutputRequest(SIZES)
POINTS = np.array([[1.0, 2.0], [-1.0, 0.5], [4.0, -3.0]])
FAILED_ROW, SUCCESS_ROWS = 1, [0, 2]


def predict_outputs(a, b, xp=np):
    """Return three outputs. Only the first is NaN where `a` is negative."""
    return xp.stack([xp.where(a < 0, np.nan, a * b), a + b, b**2])


def compute_jacobian(a, b):
    return np.array([[b, a], [1.0, 1.0], [0.0, 2 * b]])


def compute_expected_row(request, x):
    """Return the row of `request` at `x`, for the misfit |y|² / 2."""
    y, jacobian = predict_outputs(*x), compute_jacobian(*x)
    return {
        "jacobian": np.column_stack([y, jacobian]).ravel(),
        "gradient": np.r_[y, y @ jacobian],
    }.get(request.key, y)


def build_solver(model):
    return Solver(model, LAYOUT, (3,), misfit_gradient=lambda y: y)


def build_evaluator(function=predict_outputs, **options):
    model = rd.BlackBox(function, jacobian=compute_jacobian)
    return ModelEvaluator(build_solver(model), np.asarray, **options)


@cache
def get_compiled_evaluator():
    """Return one evaluator for all tests, so that each function is compiled once."""
    model = rd.Differentiable(lambda a, b: predict_outputs(a, b, jnp))
    return ModelEvaluator(build_solver(model), np.asarray)


def build_probes(checkpoint):
    context = ProbeContext(LAYOUT, np.zeros(3), np.ones(3), np.asarray, lambda y: y @ y / 2)
    return Probes(checkpoint, context, "source")


class RecordingFunction:
    """A black box's function that records each value of `a`, and has a forecast."""

    def __init__(self):
        self.calls, self.is_available = [], True

    def __call__(self, a, b):
        self.calls.append(float(a))
        if not self.is_available:
            raise OSError("no licence")
        return predict_outputs(a, b), {"sum": np.array([a + b])}


def wrap_model(name, evaluator, probes):
    """Return the base model of `evaluator` inside the wrapper called `name`."""
    base, counter, history = evaluator.base_model, evaluator.counter, SolveHistory()
    policy = StoragePolicy(history, stores_every_solve=True, pending_solves=PendingSolveBuffer())
    solver, stored_solves = build_solver(evaluator.model), PersistentSolveCache(probes)
    return {
        "base": lambda: base,
        "budgeted": lambda: BudgetedModel(base, counter),
        "counting": lambda: CountingModel(base, counter, history),
        "chunked": lambda: ChunkedModel(base, counter.check_progress),
        "reducing": lambda: ReducingModel(base),
        "caching": lambda: CachingModel(base, counter, SolveCache()),
        "verified": lambda: VerifiedModel(base, ModelVerifier(evaluator, stored_solves)),
        "replay": lambda: ReplayModel(base, probes, policy, counter),
        "probe sampling": lambda: ProbeSamplingModel(base, probes, policy),
        "fallback": lambda: FallbackModel(base, build_evaluator()),
        "outage": lambda: OutageDetectingModel(base, base, solver, history),
        "composed": lambda: evaluator.forward_model,
        "stored": lambda: StoredSolveModel(base, solver, stored_solves, policy, counter),
        "buffering": lambda: BufferingModel(base, policy),
    }[name]()


GENERAL_WRAPPERS = [
    *("base", "budgeted", "counting", "chunked", "reducing", "caching", "verified", "replay"),
    *("probe sampling", "fallback", "outage", "composed"),
]
STREAMING_WRAPPERS = ["stored", "buffering"]  # these need a `StreamingModel`
IMPLEMENTATIONS = [("black box", name) for name in GENERAL_WRAPPERS + STREAMING_WRAPPERS]
IMPLEMENTATIONS += [("compiled", name) for name in GENERAL_WRAPPERS]


@pytest.fixture(autouse=True)
def double_precision():
    with use_double_precision():
        yield


@pytest.fixture(scope="module", params=IMPLEMENTATIONS, ids="-".join)
def implementation(request, tmp_path_factory):
    """A forward model, and the evaluator whose base model it wraps."""
    kind, name = request.param
    with use_double_precision(), CheckpointStore(tmp_path_factory.mktemp("run")) as checkpoint:
        evaluator = get_compiled_evaluator() if kind == "compiled" else build_evaluator()
        yield wrap_model(name, evaluator, build_probes(checkpoint)), evaluator


def test_capabilities_are_those_of_the_model(implementation):
    model, evaluator = implementation
    assert model.capabilities == evaluator.model.capabilities


@pytest.mark.parametrize(
    "request_type", [OutputRequest, JacobianRequest, GradientRequest, SnapshotRequest]
)
def test_rows_have_the_requested_layout_and_a_failure_is_a_nan_row(implementation, request_type):
    model, request, parameters = implementation[0], request_type(SIZES), POINTS.copy()
    expected_rows = [compute_expected_row(request, x) for x in POINTS[SUCCESS_ROWS]]
    for _ in range(2):  # the second result may come from a cache or from the checkpoint
        rows, failures, extras = model.evaluate_batch(parameters, request)
        assert rows.shape == (len(POINTS), request.row_length)
        assert_allclose(rows[SUCCESS_ROWS], expected_rows, rtol=1e-14)
        assert np.isnan(rows[FAILED_ROW]).all()
        assert list(failures) == [FAILED_ROW]
        assert isinstance(failures[FAILED_ROW], SolveFailure)
        assert not extras
        rows[:] = 0  # the caller owns the rows
    assert_array_equal(parameters, POINTS)


def test_an_empty_batch_has_no_rows_and_no_solves(implementation):
    model, evaluator = implementation
    initial_count = evaluator.counter.solves
    rows, failures, _ = model.evaluate_batch(np.empty((0, 2)), OUTPUTS)
    assert (rows.shape, failures, evaluator.counter.solves) == ((0, 3), {}, initial_count)


def test_each_new_point_counts_as_one_solve(implementation):
    model, evaluator = implementation
    initial_count = evaluator.counter.solves
    model.evaluate_batch(3 * POINTS, OUTPUTS)
    model.linearise_model(5 * POINTS[0])
    assert evaluator.counter.solves == initial_count + len(POINTS) + 1


def test_a_linearisation_has_the_jacobians_products_or_is_a_failure(implementation):
    model, x = implementation[0], POINTS[0]
    linearisation, jacobian = model.linearise_model(x), compute_jacobian(*x)
    direction, weights = np.array([0.3, -0.7]), np.array([1.0, -2.0, 0.5])
    assert_allclose(linearisation.y, predict_outputs(*x))
    assert_allclose(linearisation.apply_jacobian(direction), jacobian @ direction)
    assert_allclose(linearisation.apply_adjoint(weights), weights @ jacobian)
    assert isinstance(model.linearise_model(POINTS[FAILED_ROW]), SolveFailure)


@pytest.mark.parametrize("is_cached", [False, True])
def test_chunks_keep_row_indices_when_rows_are_reduced(is_cached):
    evaluator = build_evaluator(RecordingFunction())
    evaluator.set_caching(is_cached)
    parameters = np.ones((MAX_CHUNK_ROWS + 2, 2))
    parameters[-2:, 0] = -1, 2
    request = OutputRequest(SIZES, reduce=lambda rows: rows.sum(axis=1), needs_extras=True)
    rows, failures, extras = evaluator.forward_model.evaluate_batch(parameters, request)
    assert_array_equal(rows[-3:], [4, np.nan, 6])
    assert list(failures) == [MAX_CHUNK_ROWS]
    assert extras[MAX_CHUNK_ROWS + 1]["sum"] == 3
    assert evaluator.max_extra_size == 1


def test_a_batch_over_the_budget_is_refused_before_any_solve():
    function = RecordingFunction()
    evaluator = build_evaluator(function, counter=SolveCounter(max_solves=2))
    with pytest.raises(BudgetExceeded, match="max_solves=2"):
        evaluator.compute_outputs(POINTS)
    assert not function.calls


def test_failures_and_linear_solves_are_counted():
    evaluator = build_evaluator()
    evaluator.compute_jacobians(POINTS)
    counter = evaluator.counter
    assert (counter.solves, counter.linear_solves, counter.failure_count) == (3, 4, 1)
    assert_array_equal(counter.failures[0].x, POINTS[FAILED_ROW])


def test_the_cache_solves_each_distinct_point_once():
    function = RecordingFunction()
    evaluator = build_evaluator(function)
    evaluator.set_caching(True)
    evaluator.compute_outputs(POINTS[[0, 1, 0]])
    evaluator.compute_outputs(POINTS)
    assert function.calls == [1, -1, 4]


@pytest.mark.parametrize(("is_slow", "expected_calls"), [(False, [-1]), (True, [])])
def test_resuming_repeats_only_the_failures_without_a_record(
    tmp_path, monkeypatch, is_slow, expected_calls
):
    threshold = -1 if is_slow else np.inf
    monkeypatch.setattr("retrodict.evaluation.batch_dispatcher.SLOW_SOLVE_SECONDS", threshold)
    outputs = []
    for _ in range(2):
        with CheckpointStore(tmp_path) as checkpoint:
            function = RecordingFunction()
            evaluator = build_evaluator(function, probes=build_probes(checkpoint))
            evaluator.verifier.start_verification()
            function.calls.clear()
            initial_count = evaluator.counter.solves
            outputs.append(evaluator.compute_outputs(POINTS))
            assert evaluator.counter.solves == initial_count + len(POINTS)
    assert function.calls == expected_calls
    assert_array_equal(*outputs)


def test_slow_successes_are_buffered_without_a_checkpoint(monkeypatch):
    monkeypatch.setattr("retrodict.evaluation.batch_dispatcher.SLOW_SOLVE_SECONDS", -1)
    evaluator = build_evaluator()
    evaluator.pending_solves = PendingSolveBuffer()
    evaluator.compute_outputs(POINTS)
    assert len(evaluator.pending_solves) == len(SUCCESS_ROWS)


def test_the_fallback_supplies_outputs_until_its_limit():
    full = build_evaluator(lambda a, b: np.array([7.0, 8.0, 9.0]))
    surrogate = build_evaluator(fallback=full)
    columns = surrogate.compute_jacobians(POINTS)[FAILED_ROW]
    assert_array_equal(columns[:, 0], [7, 8, 9])
    assert np.isnan(columns[:, 1:]).all()
    assert (full.counter.solves, surrogate.counter.failure_count) == (1, 1)
    with pytest.raises(UnreliableSurrogate):
        surrogate.compute_outputs(-np.ones((MAX_FALLBACK_SOLVES, 2)))
    surrogate.fallback = None
    assert np.isnan(surrogate.compute_outputs(POINTS)[FAILED_ROW]).all()


def test_an_outage_is_distinguished_from_a_region_of_failures():
    function, failing_points = RecordingFunction(), -np.ones((MAX_CONSECUTIVE_FAILURES, 2))
    evaluator = build_evaluator(function)
    evaluator.compute_outputs(POINTS)
    evaluator.compute_outputs(failing_points)
    assert function.calls[-1] == POINTS[-1, 0]
    function.is_available = False
    with pytest.raises(rd.ModelError, match=r"stopped working.*no licence"):
        evaluator.compute_outputs(failing_points)
