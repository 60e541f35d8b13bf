"""The surrogate loop, on surrogates that have given errors and are never really sampled."""

import numpy as np
import pytest
from problems import make_problem
from scipy import stats

import retrodict as rd
from retrodict.errors import InferenceFailure
from retrodict.evaluation.wrappers.fallback import UnreliableSurrogate
from retrodict.inference.outcomes import Draws, FailureCode
from retrodict.inference.policy import ValidationPolicy
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.surrogates.base import Corrector
from retrodict.inference.surrogates.loop import Fallback, run_surrogate_loop
from retrodict.inference.validation import ValidationReport

ACCURATE, CORRECTABLE, USELESS, UNSOLVABLE = 0.01, 0.5, 5.0, None


class ScriptedBuilder:
    """A builder that is also its own surrogate, with the next of `errors` in each round."""

    description, screening_error = "The stub", np.inf

    def __init__(self, *errors, needs_pilot=False, is_stalling=False):
        self.errors, self.max_rounds = iter(errors), len(errors)
        self.needs_pilot, self.is_stalling, self.sampled_errors = needs_pilot, is_stalling, []

    def build_surrogate(self):
        self.error = next(self.errors)
        if self.error is UNSOLVABLE:
            raise UnreliableSurrogate("it fails to solve")
        return self

    def refine_surrogate(self, report):
        return self.build_surrogate()

    def sample_draws(self):
        self.sampled_errors.append(self.error)
        if self.is_stalling:
            raise InferenceFailure("the chains are not mixing")
        return self.error

    def measure_error(self, trace):
        errors = self.error * stats.zscore(np.arange(16.0), ddof=1)
        return ValidationReport(None, errors, np.zeros(1), ValidationPolicy())

    def complete_draws(self, trace, report):
        return Draws(trace, None, validation=report)

    def build_corrector(self, report, is_requested):
        error = self.error
        return Corrector(error, lambda name: Draws((name, error), None)) if error < 1 else None


@pytest.fixture
def context():
    problem = make_problem(rd.BlackBox(lambda x: x), {"x": rd.Normal(0, 1)}, [0], 1)
    with open_context(problem, Settings(seed=0)) as context:
        yield context


@pytest.mark.parametrize("needs_pilot", [False, True])
def test_a_surrogate_is_refined_until_it_passes(context, needs_pilot):
    builder = ScriptedBuilder(USELESS, UNSOLVABLE, ACCURATE, ACCURATE, needs_pilot=needs_pilot)
    assert run_surrogate_loop(context, [builder], Fallback.CORRECT).trace == ACCURATE
    assert builder.sampled_errors == ([ACCURATE] if needs_pilot else [USELESS, ACCURATE])
    assert len(context.recorder.notes) == 2


def test_a_later_builder_is_preferred_to_a_correction(context):
    builders = [ScriptedBuilder(CORRECTABLE), ScriptedBuilder(ACCURATE)]
    assert run_surrogate_loop(context, builders, Fallback.CORRECT).trace == ACCURATE


def test_the_last_correctable_surrogate_is_corrected(context):
    draws = run_surrogate_loop(context, [ScriptedBuilder(CORRECTABLE, USELESS)], Fallback.CORRECT)
    assert draws.trace == ("delayed-acceptance", CORRECTABLE)
    assert draws.choice.route == "delayed-acceptance"


def test_a_requested_correction_applies_to_an_accurate_surrogate_too(context):
    builder = ScriptedBuilder(USELESS, ACCURATE, ACCURATE)
    draws = run_surrogate_loop(context, [builder], Fallback.ABANDON, "importance")
    assert (draws.trace, builder.sampled_errors) == (("importance", ACCURATE), [])


@pytest.mark.parametrize("fallback", list(Fallback))
def test_an_inaccurate_surrogate_is_a_failure(context, fallback):
    failure = run_surrogate_loop(context, [ScriptedBuilder(USELESS, needs_pilot=True)], fallback)
    assert failure.code is FailureCode.INACCURATE_SURROGATE
    assert "model_error" in failure.reason
    assert (failure.draws is not None) == (fallback is Fallback.KEEP_DRAWS)


def test_a_samplers_failure_is_final_only_on_an_accurate_surrogate(context):
    builder = ScriptedBuilder(USELESS, ACCURATE, is_stalling=True)
    with pytest.raises(InferenceFailure, match="not mixing"):
        run_surrogate_loop(context, [builder], Fallback.CORRECT)
    assert builder.sampled_errors == [USELESS, ACCURATE]
