"""Known faults of similar software: hidden time limits, and what UM-Bridge servers may send."""

import os

import numpy as np
import pytest
from posteriors import compute_misfits
from problems import make_problem
from umbridge_server import SUCCESS_REPLY, serve_replies

import retrodict as rd
from retrodict.errors import Interrupted
from retrodict.models.external import transport


@pytest.mark.skipif(os.name != "posix", reason="needs sh")
def test_a_slow_run_finishes_if_no_limit_is_set():
    script = "case $0 in -*) sleep 0.05;; *) sleep 3;; esac; echo $0 > y"
    model = rd.Executable(["sh", "-c", script, "{{x}}"], output="y")
    assert compute_misfits(model, -1, 2) == ([0.5, 2], [])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, "", {"EXCEPTION_WHAT": "mesh is tangled"}), "mesh is tangled"),
        ((500, "Server got itself in trouble", {}), "the server's own log"),
        ((200, '{"output":[[null]]}', {}), "NaN"),
        ((200, '{"output": [[None]] }', {}), "NaN"),
    ],
)
def test_each_servers_way_to_fail_is_a_failed_solve(reply, message):
    with serve_replies(reply) as (model, inputs):
        misfits, (failure,) = compute_misfits(model, 1)
    assert (misfits, len(inputs)) == ([np.inf], 5 if reply[0] == 500 else 1)
    assert message in failure


def test_an_exception_in_a_servers_derivative_does_not_stop_the_run():
    with serve_replies((500, "", {})) as (model, _):
        assert np.isnan(model.adjoint(np.ones(1), x=1)).all()


@pytest.mark.parametrize("kind", ["text/plain", "application/json"])
def test_the_content_type_tells_nothing(kind):
    with serve_replies((*SUCCESS_REPLY[:2], {"Content-Type": kind})) as (model, _):
        assert model(x=1) == 2.5


def test_a_slow_solve_is_never_abandoned(monkeypatch):
    with serve_replies(SUCCESS_REPLY, delay_seconds=0.2) as (model, inputs):
        monkeypatch.setattr(transport, "INFO_CONNECT_TIMEOUT_SECONDS", 0.05)
        assert (model(x=1), len(inputs)) == (2.5, 1)


@pytest.mark.parametrize("status", [502, 503, 504])
def test_a_proxys_refusal_is_tried_again_and_never_a_rejection(monkeypatch, status):
    monkeypatch.setattr(transport, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    with serve_replies((status, "", {}), SUCCESS_REPLY, (status, "", {})) as (model, inputs):
        assert compute_misfits(model, 1) == ([2.5**2 / 2], [])
        with pytest.raises(Interrupted, match=str(status)):
            compute_misfits(model, 2)
    assert inputs == [[[1]]] * 2 + [[[2]]] * 4


def test_one_number_for_many_data_is_taken_for_a_log_posterior():
    with (
        serve_replies(SUCCESS_REPLY) as (model, _),
        pytest.raises(rd.InputError, match="a log-posterior"),
    ):
        make_problem(model, {"x": rd.Normal(0, 1)}, [1, 2, 3], 1)
