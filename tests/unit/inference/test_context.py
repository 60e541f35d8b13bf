"""The context's immutability, its random streams, and its record of costs."""

from dataclasses import FrozenInstanceError
from unittest.mock import Mock

import pytest
from problems import make_problem

import retrodict as rd
from retrodict.errors import BudgetExceeded, InferenceFailure
from retrodict.inference import step_timer
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.streams import RandomStreams

PROBLEM = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, [0], 1)


def test_a_context_is_changed_only_by_copying():
    with open_context(PROBLEM, Settings(ess=100)) as context:
        with pytest.raises(FrozenInstanceError):
            context.ess = 200
        assert (context.with_ess(200).ess, context.ess) == (200, 100)


def test_a_stage_runs_once_even_if_it_fails():
    compute, fail = Mock(return_value=7), Mock(side_effect=InferenceFailure("no modes"))
    with open_context(PROBLEM, Settings()) as context:
        for copy in (context, context.with_ess(200)):
            assert copy.recall_stage("first", compute) == 7
            with pytest.raises(InferenceFailure, match="no modes"):
                copy.recall_stage("second", fail)
    assert (compute.call_count, fail.call_count) == (1, 1)


def test_the_streams_differ_and_do_not_affect_each_other():
    expected = [stream.random() for stream in RandomStreams.from_seed(3)]
    assert len(set(expected)) == len(expected)
    streams = RandomStreams.from_seed(3)
    streams.modes.random(100)
    assert streams.spawn_streams().sampling.random() not in expected
    assert streams.sampling.random() == expected[RandomStreams._fields.index("sampling")]


def test_a_resumed_run_keeps_the_recorded_costs(tmp_path):
    for measured_seconds in (0.3, 100.0):
        with open_context(PROBLEM, Settings(out=tmp_path)) as context:
            assert (
                context.costs.measure_seconds("solve", Mock(return_value=measured_seconds)) == 0.25
            )
            assert context.costs.is_below("quick", "solve", measured_seconds, limit=1.0)


def test_a_factorisation_is_predicted_from_the_previous_one(monkeypatch):
    monkeypatch.setattr(step_timer, "time", Mock(perf_counter=Mock(side_effect=[0.0, 200.0])))
    timer = step_timer.CubicStepTimer(coefficient=1e-12)
    with open_context(PROBLEM, Settings(max_seconds=1000)) as context:
        with timer.time_step(context, 1000):
            pass
        with pytest.raises(BudgetExceeded), timer.time_step(context, 2000):
            pass
