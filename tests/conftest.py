import gc
import os
import sys
from importlib.metadata import version

# The test processes already use every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most of the tests' time goes to tracing and compiling small functions.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if version("jaxlib").startswith("0.10."):  # later ones abort on the first flag
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
# Simulators that run as `python3` use this interpreter. A pyenv shim adds 0.1 s to each solve.
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from clusters import LoopbackCluster

import retrodict as rd


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `slow` the cases whose ids a `slow_cases` marker lists."""
    for item in items:
        marker = item.get_closest_marker("slow_cases")
        if marker and item.callspec.id in marker.args:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # exclude the imported libraries' objects from garbage collection
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Cache compiled programs, in one directory per process to avoid write races."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def without_reports(monkeypatch):
    """Write an empty `report.html`, for tests that save a result and do not read its report."""
    monkeypatch.setattr("retrodict.results.report.render_report", lambda *_: "")


@pytest.fixture
def without_png_encoding(monkeypatch):
    """Skip the PNG encoding of report figures. The figures are still built."""
    monkeypatch.setattr("retrodict.results.report._encode_png", lambda _: "")


@pytest.fixture
def without_cheap_probes(monkeypatch):
    """Disable the extra verification solves of cheap models, for tests that count solves."""
    monkeypatch.setattr("retrodict.evaluation.probing.verification.CHEAP_PROBES", 0)


@pytest.fixture(autouse=True)
def optimisation(request):
    """Enable XLA optimisations in tests marked `optimised` or `study`.

    Such tests spend longer in compiled code than in compilation, and use no workers.
    """
    previous_value = jax.config.values["jax_disable_most_optimizations"]
    if any(map(request.node.get_closest_marker, ("optimised", "study"))):
        jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous_value)


@pytest.fixture(params=["black box", "differentiable"])
def kind(request):
    """A model class, and the array module that its function is written in."""
    return (rd.BlackBox, np) if request.param == "black box" else (rd.Differentiable, jnp)


@pytest.fixture(scope="session")
def combustor():
    """The example on a coarse mesh."""
    return rd.examples.combustor_2d(seed=1, cells=(36, 12))


@pytest.fixture(scope="session")
def combustor_grid_model(combustor):
    return rd.reduce(combustor, snapshots="grid", count=6, modes=30, term_modes=40)


@pytest.fixture(scope="session")
def nodes(tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("cluster")) as nodes:
        nodes.add_workers(2)
        yield nodes


@pytest.fixture
def client(nodes):
    """A Dask client of a scheduler with two workers, all in processes of their own."""
    from distributed import Client

    with Client(nodes.address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        yield client
