"""Our client against the reference server, and our server against the reference client."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import umbridge
from monte_carlo import assert_moments
from paths import VERSION_1
from problems import make_problem, make_rod_model
from stored_physics import cubic

import retrodict as rd
from retrodict.inference.settings import Settings, open_context
from retrodict.models.external import transport

SERVER = """
import socket, numpy as np, umbridge
from aiohttp import web

J = np.array([[1.0, 2], [3, 4], [5, 6]])

class Linear(umbridge.Model):
    def get_input_sizes(self, config): return [1, 1]
    def get_output_sizes(self, config): return [1] if self.name == "posterior" else [2, 1]
    def supports_evaluate(self): return self.name != "idle"
    def supports_gradient(self): return self.name == "gradient"
    def supports_apply_jacobian(self): return self.name == "jacobian"
    def block(self, out, into): return np.split(J, [2])[out][:, [into]]
    def gradient(self, out, into, x, sens, config): return (sens @ self.block(out, into)).tolist()
    def apply_jacobian(self, out, into, x, v, config): return (self.block(out, into) @ v).tolist()
    def __call__(self, x, config):
        y = J @ np.ravel(x) * float(config.get("factor", 1))
        assert x[0][0] < 100
        return [y[:2].tolist(), y[2 : 2 + (self.name != "short")].tolist()]

listener, run = socket.create_server(("127.0.0.1", 0)), web.run_app
web.run_app = lambda app, port: run(app, sock=listener, print=None)
print(listener.getsockname()[1], flush=True)
umbridge.serve_models([*map(Linear, "forward gradient jacobian posterior short idle".split())])
"""
JACOBIAN = np.array([[1.0, 2], [3, 4], [5, 6]])
PRIOR = {"a": rd.Normal(0, 1), "b": rd.Normal(0, 1)}


@contextmanager
def start_python(*arguments, **options):
    """Run Python with `arguments`, and yield its first line of output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes, **options) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with start_python("-c", SERVER) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("name", ["gradient", "jacobian"])
def test_values_and_derivatives(url, name):
    problem = make_problem(rd.UMBridge(url, name), PRIOR, [1, 2, 3], 1)
    np.testing.assert_array_equal(problem.model(b=-1, a=1), [-1, -1, -1])
    if name == "gradient":
        assert problem.model.adjoint(np.array([1, 0, 1]), a=0, b=0).tolist() == [6, 8]
    else:
        assert (problem.model.jacobian(a=0, b=0) @ [1, -1]).tolist() == [-1, -1, -1]
    assert rd.check_derivatives(problem).passed
    np.testing.assert_allclose(
        rd.laplace(problem).eigenvalues, np.linalg.eigvalsh(JACOBIAN.T @ JACOBIAN)[::-1], 1e-5
    )


def test_a_models_failures_are_failed_solves(url):
    for factor in ("nan", "inf", "-inf", np.float32("nan")):
        assert np.isnan(rd.UMBridge(url, config={"factor": factor})(a=1, b=1)).all()
    with open_context(make_problem(rd.UMBridge(url), PRIOR, [1, 2, 3], 1), Settings(seed=0)) as run:
        assert np.isinf(run.full.compute_misfit(np.array([[200.0, 0], [0, 0]]))).tolist() == [
            True,
            False,
        ]
        assert "500" in run.counter.failures[0].failure.message


def test_configuration_errors_stop_the_run_immediately(url):
    for build, message in [
        (lambda: rd.UMBridge(url, "posterior"), "a log-density"),
        (lambda: rd.UMBridge(url, "froward"), "Did you mean 'forward'"),
        (lambda: rd.UMBridge(url, "idle"), "does not offer Evaluate"),
        (lambda: rd.UMBridge(url + "/elsewhere"), "404"),
        (lambda: rd.UMBridge(url, config="fine"), "config must be a dict"),
        (lambda: rd.UMBridge(url)(a=1, b=[1, 2]), "InvalidInput"),
        (lambda: rd.UMBridge("localhost:4242"), "must begin with http"),
        (
            lambda: make_problem(rd.UMBridge(url), {"a": PRIOR["a"]}, [1, 2, 3], 1),
            r"sizes \[1, 1\]",
        ),
        (lambda: make_problem(rd.UMBridge(url), PRIOR, [1, 2], 1), "3 values, for 2 data"),
        (
            lambda: rd.invert(make_problem(rd.UMBridge(url, "short"), PRIOR, [1, 2, 3], 1)),
            "InvalidOutput",
        ),
    ]:
        with pytest.raises(rd.InputError, match=message):
            build()


@contextmanager
def start_faulty_proxy(url, faults):
    """Yield a proxy's URL. `faults(request_number)` is "drop", "cut", "refuse" or None."""

    class Proxy(BaseHTTPRequestHandler):
        request_count = 0

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            Proxy.request_count += 1
            if (fault := faults(Proxy.request_count)) == "drop":
                return
            connection = HTTPConnection(url.removeprefix("http://"))
            connection.request(self.command, self.path, body, {"Content-Type": "application/json"})
            content = connection.getresponse().read()
            connection.close()
            self.send_response(503 if fault == "refuse" else 200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: 5 if fault == "cut" else None])

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.usefixtures("without_reports")
def test_a_lost_server_stops_the_run_resumably(url, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "RETRY_DELAYS_SECONDS", (0, 0, 0))

    def invert_model(model, **options):
        problem = make_problem(model, PRIOR, [1, 2, 3], 1)
        # On a busy machine the server would count as slow, and get an emulator.
        return rd.invert(problem, seed=0, ess=150, reduced=False, **options)

    uninterrupted = invert_model(rd.BlackBox(lambda a, b: JACOBIAN @ [a, b]))
    covariance = np.linalg.inv(np.eye(2) + JACOBIAN.T @ JACOBIAN)
    assert_moments(
        uninterrupted.posterior["a"], (covariance @ JACOBIAN.T @ [1, 2, 3])[0], covariance[0, 0]
    )

    faults = {10: "drop", 20: "cut", 21: "refuse"}
    with start_faulty_proxy(url, lambda n: "drop" if n > 300 else faults.get(n)) as address:  # noqa: SIM117
        with pytest.raises(
            rd.NotConverged, match=r"does not answer.*then resumes"
        ) as exception_info:
            invert_model(rd.UMBridge(address), out=tmp_path)
    assert exception_info.value.result.summary["failed_solves"] == 0
    resumed = invert_model(rd.UMBridge(url), out=tmp_path)
    np.testing.assert_array_equal(resumed.posterior["a"], uninterrupted.posterior["a"])


def test_a_saved_model_is_served(tmp_path):
    (tmp_path / "physics.py").write_text("def cubic(u, k):\n    return k * u**3\n")
    arguments = [
        "serve",
        str(VERSION_1 / "rod.npz"),
        "--physics",
        "physics.py:cubic",
        "--port",
        "0",
    ]
    with start_python("-m", "retrodict", *arguments, cwd=tmp_path) as line:
        address, full = line.split()[-1], make_rod_model(cubic)
        assert address.startswith("http://127.0.0.1:")
        model, derivatives = umbridge.HTTPModel(address, "forward"), full.sensitivities(k=7.0)["k"]
        np.testing.assert_allclose(model([[7.0]])[0], full(k=7.0), atol=1e-5)
        np.testing.assert_allclose(
            model.apply_jacobian(0, 0, [[7.0]], [2.0]), 2 * derivatives, atol=1e-5
        )
        np.testing.assert_allclose(
            model.gradient(0, 0, [[7.0]], [1.0] * 5), [derivatives.sum()], atol=1e-5
        )
        problem = make_problem(rd.UMBridge(address), {"k": rd.Normal(0, 1)}, np.zeros(5), 1)
        with open_context(problem, Settings(seed=0)) as run:
            assert np.isinf(run.full.compute_misfit(np.array([[1e4], [7]]))).tolist() == [
                True,
                False,
            ]
            assert "InvalidInput: k is 10000, but" in run.counter.failures[0].failure.message
        with ThreadPoolExecutor(32) as pool:
            assert len({str(y) for y in pool.map(model, [[[7.0]]] * 32)}) == 1
        for body in [
            '{"name": "forward", "input": [[1, 2]]}',
            '{"name": "forward", "input": "x"}',
            "{",
            "[" * 9999,
        ]:
            connection = HTTPConnection(address.removeprefix("http://"))
            connection.request("POST", "/Evaluate", body)
            reply = connection.getresponse()
            assert (reply.status, json.load(reply)["error"]["type"]) == (400, "InvalidInput")
            connection.close()


def test_a_served_model_is_valid_slightly_beyond_its_snapshots():
    model = rd.load(VERSION_1 / "rod.npz", physics=[cubic])
    low, high = np.sort(model.solver.projection.anchor_x.ravel())[[0, -1]]
    inputs = [-low, low / 2, low, 1.02 * high, 1.1 * high]
    is_valid = [not model.domain.describe_violation(np.array([k])) for k in inputs]
    assert is_valid == [False, False, True, True, False]


def test_a_served_joint_model_is_valid_within_its_prior():
    model = rd.load(VERSION_1 / "joint.npz", physics=cubic)
    first, domain = np.eye(model.rank)[0], model.domain
    inputs = [np.asarray(model.coordinates.decoder(sds * first)) for sds in (-7, -3, 0, 5, 7)]
    assert [not domain.describe_violation(x) for x in inputs] == [0, 1, 1, 1, 0]


def test_a_servers_no_data_value_is_a_failed_solve(url):
    for options, a in [({}, -9999.0), ({"no_data": 7}, 7.0)]:
        problem = make_problem(rd.UMBridge(url, **options), PRIOR, [1, 2, 3], 1)
        with open_context(problem, Settings(seed=0)) as run:
            assert np.isinf(run.full.compute_misfit(np.array([[a, 0], [1, 0]]))).tolist() == [
                True,
                False,
            ]
