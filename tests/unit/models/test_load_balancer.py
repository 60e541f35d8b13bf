"""UM-Bridge's load balancer, which queues requests and loses jobs."""

import socket

import numpy as np
import pytest
from posteriors import compute_misfits
from umbridge_server import SUCCESS_REPLY, serve_replies

import retrodict as rd
from retrodict.errors import Interrupted, Misconfigured
from retrodict.models.external import transport

ATTEMPT_COUNT = 4
LOST_JOBS = [
    (500, "", {"EXCEPTION_WHAT": "POST Evaluate failed with error type 'Read'"}),
    (500, "", {"EXCEPTION_WHAT": "GET Info failed with error type 'Connection'"}),
    (500, "", {"EXCEPTION_WHAT": "Response JSON could not be parsed. Response body: ''"}),
    (500, "", {"EXCEPTION_WHAT": "the allocation has expired"}),
    (500, "", {}),
    (429, "", {}),
    (500, '{"error": "the job was preempted"}', {}),
    (500, '{"error": {"type": "JobFailed", "message": "preempted"}}', {}),
    (200, '{"error": "the job was preempted"}', {}),
    (200, '{"output": []}', {}),
    (200, "null", {}),
]


@pytest.fixture(autouse=True)
def skip_delays(monkeypatch):
    monkeypatch.setattr(transport, "RETRY_DELAYS_SECONDS", (0,) * (ATTEMPT_COUNT - 1))


@pytest.mark.parametrize("reply", LOST_JOBS)
@pytest.mark.parametrize("loss_count", [1, 2, 3])
def test_a_lost_job_is_repeated(reply, loss_count):
    with serve_replies(SUCCESS_REPLY, *[reply] * loss_count, SUCCESS_REPLY) as (model, _):
        assert compute_misfits(model, 1, 2) == ([2.5**2 / 2] * 2, [])


@pytest.mark.parametrize("reply", LOST_JOBS)
def test_an_outage_stops_the_run(reply):
    with serve_replies(SUCCESS_REPLY, reply) as (model, _):  # noqa: SIM117
        with pytest.raises(Interrupted, match=rf"Evaluate at \[\[2.0\]\] in {ATTEMPT_COUNT} att"):
            compute_misfits(model, 1, 2)


@pytest.mark.parametrize(
    ("headers", "expected_inputs"),
    [
        ({"EXCEPTION_WHAT": "mesh is tangled"}, [1, 2, 2, 2, 2, 1, 2, 3, 1, 3]),
        ({}, [1, 2, 2, 2, 2, 1, 2, 3, 3, 1, 3]),
        (
            {"EXCEPTION_WHAT": "Model server returned error of type InvalidInput, message: no"},
            [1, 2, 3],
        ),
    ],
)
def test_a_failure_that_recurs_is_the_models(headers, expected_inputs):
    replies = [SUCCESS_REPLY if x == 1 else (500, "", headers) for x in expected_inputs]
    with serve_replies(*replies) as (model, inputs):
        values, messages = compute_misfits(model, 1, 2, 3)
    assert (np.isinf(values).tolist(), len(messages)) == ([False, True, True], 2)
    assert np.ravel(inputs).tolist() == expected_inputs


def test_an_outage_is_not_mistaken_for_an_earlier_model_failure():
    failure = (500, "Internal Server Error", {})
    replies = [SUCCESS_REPLY, *[failure] * 4, SUCCESS_REPLY, failure]
    with serve_replies(*replies) as (model, _), pytest.raises(Interrupted, match=r"3\.0"):
        compute_misfits(model, 1, 2, 3)


def test_frequent_losses_never_count_as_failed_solves(monkeypatch):
    monkeypatch.setattr(transport, "RETRY_DELAYS_SECONDS", (0,) * 7)
    is_lost = np.random.default_rng(0).random(1000) < 0.5
    replies = [(500, "Bad job", {}) if value else SUCCESS_REPLY for value in is_lost]
    with serve_replies(*replies) as (model, _):
        assert compute_misfits(model, *range(150))[1] == []


def test_a_relayed_fault_of_the_server_stops_at_once():
    header = "Model server returned error of type InvalidOutput, message: too short"
    with serve_replies((500, "", {"EXCEPTION_WHAT": header})) as (model, _):  # noqa: SIM117
        with pytest.raises(Misconfigured, match="InvalidOutput: too short"):
            compute_misfits(model, 1)


def test_no_reply_has_a_time_limit_by_default(monkeypatch):
    timeouts, create_file = [], socket.socket.makefile

    def record_timeout(connection, *arguments):
        timeouts.append(connection.gettimeout())
        return create_file(connection, *arguments)

    monkeypatch.setattr(socket.socket, "makefile", record_timeout)
    with serve_replies(SUCCESS_REPLY) as (model, _):
        assert model(x=1) == 2.5
    assert set(timeouts) == {None}


def test_the_users_timeout_counts_as_a_lost_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        (tmp_path / "problem.toml").write_text(
            f'[model]\numbridge = "http://127.0.0.1:{silent_server.getsockname()[1]}"\n'
            'timeout = 0.02\n[parameters]\nx = { prior = "normal", mean = 0, sd = 1 }\n'
            '[data]\nfile = "data.csv"\nobserved = "y"\n[noise]\nsd = 1\n'
        )
        (tmp_path / "data.csv").write_text("y\n1\n")
        with pytest.raises(rd.InputError, match=rf"{ATTEMPT_COUNT} attempts \(timed out\)"):
            rd.read_problem(tmp_path)
