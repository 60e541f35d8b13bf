"""One solve on several real processes, and on a device of JAX, against assembled matrices."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from paths import ROOT
from tensor_models import PLATE_PARAMETERS, build_plate_model
from typer.testing import CliRunner

import retrodict as rd
from retrodict.cli.commands import app
from retrodict.examples.combustor3d import build_burner_model
from retrodict.inference import capacity
from retrodict.models.layout import Layout
from retrodict.models.pde.partitioned import equations as partitioned
from retrodict.models.pde.partitioned import selection
from retrodict.models.pde.partitioned.solver import SubdomainSolver
from retrodict.models.pde.partitioned.subdomains import build_subdomain, choose_partition
from retrodict.numerics.backend import use_double_precision
from retrodict.numerics.partition.collectives import Communicator
from retrodict.storage import device_store

needs_collectives = pytest.mark.skipif(os.name == "nt", reason="JAX has no collectives on Windows")
PLATE_LAYOUT = Layout.from_values(PLATE_PARAMETERS)
GRID_OPTIONS = {"snapshots": "grid", "count": 3, "modes": 6, "term_modes": 7, "mask": "eim"}
TEST_POINTS = {"lnA": np.array([5.3, 6.4, 7.0]), "E": np.array([0.12, 0.07, 0.09])}
CELLS = (7, 3, 4)


def list_members(model):
    """Return the processes that solve `model`."""
    groups = [equations._group for equations in model._equations.values()]
    return [psutil.Process(m.process.pid) for group in groups for m in group._members]


def assert_matches_assembled_plate(model, node_counts=(12, 5)):
    """Compare the state, the outputs, tangents and adjoints with those of a direct solver."""
    x, weights = PLATE_LAYOUT.pack(PLATE_PARAMETERS, "x"), np.array([1.0, -2.0, 0.5])
    reference = build_plate_model(node_counts, is_assembled=True)
    with use_double_precision():
        actual, expected = (
            m.get_equations(PLATE_LAYOUT).linearise_model(x) for m in (model, reference)
        )
        np.testing.assert_allclose(actual.state, expected.state, rtol=1e-8)
        np.testing.assert_allclose(actual.y, expected.y, rtol=1e-8)
        for name, argument in [("apply_jacobian", np.cos(x)), ("apply_adjoint", weights)]:
            products = (getattr(result, name)(argument) for result in (actual, expected))
            np.testing.assert_allclose(*products, rtol=1e-6)


@pytest.fixture(scope="module")
def reference_model():
    """The reduced combustor from one process in NumPy."""
    return rd.reduce(rd.examples.combustor_3d(cells=CELLS), **GRID_OPTIONS)


@pytest.mark.slow
@needs_collectives
def test_two_processes_give_the_direct_solution_on_loopback_and_end_with_the_model():
    model = build_plate_model(processes=2)
    assert_matches_assembled_plate(model)
    members = list_members(model)
    sockets = [s for member in members for s in member.net_connections("inet")]
    assert sum(s.status == psutil.CONN_LISTEN for s in sockets) >= 3  # a coordinator, two of Gloo
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    del model
    gc.collect()
    assert not any(member.is_running() for member in members)


class ThreadCommunicator(Communicator):
    """The collectives of threads, which share the list `slots` and a `barrier`."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.process_count, self.slots, self.barrier = rank, len(slots), slots, barrier

    def gather_values(self, values):
        self.slots[self.rank] = np.array(values)
        self.barrier.wait()
        gathered = np.array(self.slots)
        self.barrier.wait()
        return gathered

    def shift_values(self, values, offset):
        gathered, source = self.gather_values(values), self.rank - offset
        return gathered[source] if 0 <= source < len(gathered) else np.zeros_like(values)


class ThreadGroup:
    """A `SolverGroup` of threads, which start faster than processes."""

    is_running = True

    def __init__(self, subdomains, layout, device_name, count):
        slots, barrier = [None] * count, threading.Barrier(count, timeout=300)
        self.solvers = [
            SubdomainSolver(
                subdomain, layout, device_name, ThreadCommunicator(rank, slots, barrier)
            )
            for rank, subdomain in enumerate(subdomains)
        ]

    def call_method(self, name, arguments):
        def call_solver(solver, own_arguments):
            with use_double_precision():
                return getattr(solver, name)(*own_arguments)

        with ThreadPoolExecutor(len(self.solvers)) as executor:
            return list(executor.map(call_solver, self.solvers, arguments))


def test_unequal_subdomains_give_the_direct_solution(monkeypatch):
    monkeypatch.setattr(partitioned, "ProcessGroup", ThreadGroup)
    assert_matches_assembled_plate(build_plate_model((7, 3), processes=2), (7, 3))


def test_a_subdomain_has_only_its_rows_and_one_cell_of_each_neighbour():
    form, plane_size = build_burner_model(CELLS).form, 9 * 12
    boundaries, halo_width = choose_partition(form, 3)
    assert (*boundaries, halo_width) == tuple(plane_size * n for n in (0, 6, 12, 21, 3))
    local_form = build_subdomain(form, boundaries, halo_width, 1).form
    assert local_form.linear.shape == (12 * plane_size,) * 2
    assert local_form.terms[0].point_count == form.terms[0].point_count * 2 // 7


@pytest.mark.slow
@needs_collectives
@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_three_unequal_subdomains_give_the_direct_solution(device):
    assert_matches_assembled_plate(build_plate_model((11, 4), processes=3, device=device), (11, 4))


def build_scaling_preconditioner(jacobian):
    return lambda rhs: rhs + 0.3 * jnp.roll(rhs, 5)  # which reads across the shards


@pytest.mark.slow
@needs_collectives
def test_a_preconditioner_in_jax_gets_a_sharded_vector():
    model = build_plate_model(preconditioner=build_scaling_preconditioner, processes=2)
    assert_matches_assembled_plate(model)


def build_numpy_preconditioner(jacobian):
    inverse = np.linalg.inv(jacobian @ np.eye(jacobian.shape[1]))
    return lambda rhs: inverse @ np.asarray(rhs)


@pytest.mark.slow
@pytest.mark.parametrize("preconditioner", [None, build_numpy_preconditioner])
def test_compiled_kernels_give_the_direct_solution(preconditioner):
    assert_matches_assembled_plate(build_plate_model(preconditioner=preconditioner, device="cpu:0"))


@pytest.mark.slow
@needs_collectives
@pytest.mark.parametrize(
    ("preconditioner", "message"),
    [(build_numpy_preconditioner, "by a whole vector"), (lambda _: np.array, "cannot trace it")],
)
def test_a_preconditioner_that_needs_whole_vectors_is_refused(preconditioner, message):
    with pytest.raises(rd.InputError, match=message):
        build_plate_model(preconditioner=preconditioner, processes=2)(**PLATE_PARAMETERS)


@pytest.mark.slow
@needs_collectives
def test_a_failed_solve_leaves_the_processes_running():
    model = build_plate_model(processes=2)
    with pytest.raises(rd.SolveError, match="did not converge"):
        model(**PLATE_PARAMETERS | {"s": 1e12})  # the solution exceeds its bound
    members = list_members(model)
    assert_matches_assembled_plate(model)
    assert list_members(model) == members


class FaultyPreconditioner:
    """Counts its calls in `path`, and at the 12th applies `fault` in one process."""

    def __init__(self, factory, path, fault):
        self.factory, self.path, self.fault = factory, path, fault

    def __call__(self, jacobian):
        inverse = self.factory(jacobian)
        if sys.argv[-2] == "1":  # the rank
            with self.path.open("a") as file:
                file.write("x")
            if self.path.stat().st_size == 12:
                self.fault()
        return inverse


def build_faulty_problem(path, fault):
    problem = rd.examples.combustor_3d(cells=CELLS)
    form = problem.model.form
    preconditioner = FaultyPreconditioner(form.solver.preconditioner, path, fault)
    problem.model.form = form._replace(solver=rd.Krylov(preconditioner, processes=2))
    problem.model._equations.clear()
    return problem


def forbid_whole_states(monkeypatch):
    """Fail the test if this process gathers a solution or computes a whole initial guess."""

    def fail_test(*_, **__):
        pytest.fail("The calling process assembled a whole state.")

    monkeypatch.setattr(partitioned._ResidentState, "__array__", fail_test)
    monkeypatch.setattr(partitioned.DeferredState, "__call__", fail_test)


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@needs_collectives
def test_a_reduction_resumes_after_a_lost_process_and_gathers_no_state(
    reference_model, tmp_path, monkeypatch
):
    forbid_whole_states(monkeypatch)
    problem = build_faulty_problem(tmp_path / "calls", kill_process)
    with pytest.raises(rd.RetrodictError, match=r"process 2 of the 2 .* was lost \(it was killed"):
        rd.reduce(problem, out=tmp_path / "out", **GRID_OPTIONS)
    snapshots = {p: p.stat().st_ctime_ns for p in (tmp_path / "out/snapshots").glob("*.zarr")}
    assert snapshots
    model = rd.reduce(problem, out=tmp_path / "out", **GRID_OPTIONS)
    assert snapshots == {path: path.stat().st_ctime_ns for path in snapshots}
    np.testing.assert_allclose(
        model.many(**TEST_POINTS), reference_model.many(**TEST_POINTS), rtol=1e-4
    )


@pytest.mark.slow
@needs_collectives
@pytest.mark.usefixtures("without_reports")
def test_an_inversion_resumes_after_a_lost_process(tmp_path, monkeypatch):
    forbid_whole_states(monkeypatch)
    problem = build_faulty_problem(tmp_path / "calls", kill_process)
    with pytest.raises(rd.NotConverged, match=r"was lost .* the same call then resumes"):
        rd.invert(problem, seed=0, out=tmp_path / "out")
    result = rd.invert(problem, seed=0, out=tmp_path / "out")
    expected = rd.invert(rd.examples.combustor_3d(cells=CELLS), seed=0).summary["parameters"]
    for name, estimate in result.summary["parameters"].items():
        error = np.hypot(estimate["mcse_mean"], expected[name]["mcse_mean"])
        assert abs(estimate["mean"] - expected[name]["mean"]) < 4 * error


@pytest.mark.slow
@needs_collectives
def test_an_exception_in_one_process_does_not_block_the_other(tmp_path):
    (tmp_path / "calls").write_text("x" * 11)
    model = build_faulty_problem(tmp_path / "calls", lambda: 1 / 0).model
    with pytest.raises((ZeroDivisionError, rd.UnexpectedError), match="division by zero"):
        model(lnA=6.0, E=0.1)
    expected = build_burner_model(CELLS)(lnA=6.0, E=0.1)
    np.testing.assert_allclose(model(lnA=6.0, E=0.1), expected, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("memory_bytes", [2**32, 2**21])
def test_a_reduction_on_a_device_gives_the_model_of_numpy(
    memory_bytes, reference_model, monkeypatch
):
    """The smaller memory holds only some of the snapshots, and needs several blocks."""
    monkeypatch.setattr(capacity, "MAX_IN_MEMORY_ELEMENTS", 0)
    monkeypatch.setattr(device_store, "DEFAULT_MEMORY_BYTES", memory_bytes)
    problem = rd.examples.combustor_3d(cells=CELLS, device="cpu:0")
    model = rd.reduce(problem, **GRID_OPTIONS)
    assert isinstance(model.frame.store, device_store.DeviceStore)
    np.testing.assert_allclose(
        model.many(**TEST_POINTS), reference_model.many(**TEST_POINTS), rtol=1e-4
    )
    states = (m.state(lnA=6.0, E=0.1) for m in (model, reference_model))
    np.testing.assert_allclose(*states, atol=1e-5)


@pytest.mark.slow
def test_a_device_reduces_terms_with_fields_and_several_components(monkeypatch):
    monkeypatch.setattr(capacity, "MAX_IN_MEMORY_ELEMENTS", 0)
    prior = {"k": rd.Normal(0, 0.3, size=3), "s": rd.LogNormal(40, 0.2), "h": 2.0}
    points = {"k": np.array([[0.0, 0.3, -0.3], [0.3, 0, 0.3], [-0.3, -0.3, 0]]), "s": [30, 40, 50]}
    problem = rd.Problem(build_plate_model(), prior, np.zeros(3), rd.GaussianNoise(sd=1))
    outputs = [
        rd.reduce(replace(problem, model=build_plate_model(device=device)), snapshots=points)(
            k=PLATE_PARAMETERS["k"], s=42.0
        )
        for device in ("cpu", "cpu:0")
    ]
    np.testing.assert_allclose(*outputs, rtol=1e-4)


SECOND_DEVICE_SCRIPT = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import numpy as np
from retrodict.examples.combustor3d import build_burner_model
from retrodict.numerics.partition import collectives

sizes, gather_values = [], collectives.Communicator.gather_values

def record_size(self, values):
    sizes.append(np.size(values))
    return gather_values(self, values)

collectives.Communicator.gather_values = record_size
model = build_burner_model((4, 3, 3), device="cpu:1")
with jax.transfer_guard_device_to_device("disallow"):
    y = model(lnA=7.25, E=0.05)
vectors = [array for array in jax.live_arrays() if array.size >= model.size]
assert {array.device.id for array in vectors} == {1}, vectors
assert max(sizes) <= 101
expected = build_burner_model((4, 3, 3))(lnA=7.25, E=0.05)
# The solver's tolerance is relative to the whole field, and the last outputs are nearly zero.
np.testing.assert_allclose(y, expected, rtol=1e-8, atol=1e-12)
"""


@pytest.mark.slow
def test_a_solve_stays_on_the_second_of_two_host_devices():
    command = [sys.executable, "-c", SECOND_DEVICE_SCRIPT]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr


def test_a_gpu_is_chosen_only_for_a_large_model_that_suits_it(monkeypatch):
    monkeypatch.setattr(selection, "list_devices", lambda platform: ["a GPU"])
    monkeypatch.setattr(partitioned, "find_device", lambda name: name)
    assert build_plate_model().get_equations(PLATE_LAYOUT).device is None
    monkeypatch.setattr(selection, "MIN_GPU_UNKNOWNS", 60)
    assert build_plate_model().get_equations(PLATE_LAYOUT).device == "gpu"
    assert build_plate_model(device="cpu").get_equations(PLATE_LAYOUT).device is None
    assert build_plate_model(processes=2).get_equations(PLATE_LAYOUT)._device_name == "cpu"


def build_sparse_model(**options):
    term = rd.Term(lambda k: -k, test=np.ones((2, 1)))
    solver = rd.Krylov(lambda _: np.array, **options)
    return rd.ResidualModel(terms=[term], linear=np.eye(2), outputs=np.eye(2), solver=solver)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rd.Krylov(processes=0), "processes must be from 1 to 256"),
        (lambda: rd.Krylov(device="cuda"), "device must be 'auto'"),
        (lambda: build_plate_model(device="gpu:99")(**PLATE_PARAMETERS), "GPU devices here"),
        (lambda: build_plate_model(processes=13)(**PLATE_PARAMETERS), "0 of the 12 planes"),
        (lambda: build_sparse_model(processes=2)(k=1.0), "linear is a csr_array"),
    ],
)
def test_an_impossible_placement_names_its_cause(call, message):
    with pytest.raises(rd.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("occultation --processes 2", "only a steady model with an rd.Krylov"),
        ("combustor-3d --cells 3,3,3 --processes 4", "processes=4 leaves a process"),
        ("combustor-3d --device tpu", "device must be"),
    ],
)
def test_the_command_line_passes_the_placement_on(arguments, message, tmp_path):
    invocation = CliRunner().invoke(app, ["demo", *arguments.split(), "--out", str(tmp_path)])
    assert message in str(invocation.exception)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"device": "cpu:0"}, pytest.param({"processes": 2}, marks=needs_collectives)]
)
def test_joint_reduction_works_with_any_placement(options, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_IN_MEMORY_ELEMENTS", 0)
    prior = {"k": rd.Normal(0, 0.1, size=3), "s": 40.0, "h": 2.0}
    reference, k = build_plate_model(is_assembled=True), np.array([0.05, -0.03, 0.04])
    data = reference(k=k, s=40.0, h=2.0)
    problem = rd.Problem(build_plate_model(**options), prior, data, rd.GaussianNoise(sd=0.05))
    np.testing.assert_allclose(rd.reduce(problem, joint=True, seed=0)(k=k), data, atol=0.02)
