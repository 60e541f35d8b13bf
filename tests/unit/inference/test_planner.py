"""The planner's table of strategies, and its handling of their failures. Nothing is solved."""

from dataclasses import dataclass, replace

import pytest
from problems import make_problem

import retrodict as rd
from retrodict.errors import InferenceFailure
from retrodict.inference import planner
from retrodict.inference.method import Method
from retrodict.inference.outcomes import Choice, Draws, Failure, FailureCode
from retrodict.inference.policy import PlanningPolicy, Policy
from retrodict.inference.settings import Settings, open_context
from retrodict.inference.strategies.base import Traits
from retrodict.models.base import Capability
from retrodict.optimisation.funnel import DeepFunnelFailure

BLACK_BOX = Traits(
    dim=3,
    data_size=20,
    ess=400,
    capabilities=frozenset({Capability.BLACK_BOX}),
    detect_gradient=lambda: False,
)
SLOW = replace(BLACK_BOX, is_emulated=True)
STEADY = replace(
    BLACK_BOX, capabilities=frozenset({Capability.STEADY}), detect_gradient=lambda: True
)
TRANSIENT = replace(STEADY, capabilities=frozenset({Capability.TRANSIENT}))
JAX = replace(STEADY, capabilities=rd.Differentiable.capabilities)
USER_MODEL = rd.BlackBox(lambda x: x)


def list_plan(traits, method=None, policy=None):
    plan = planner.plan_strategies(method or Method(), traits, policy or Policy())
    assert all(solve_count > 0 for _, solve_count in plan)
    return " ".join(type(strategy).__name__.removesuffix("Strategy") for strategy, _ in plan)


@pytest.mark.parametrize(
    ("traits", "dim", "expected"),
    [
        (BLACK_BOX, 12, "Dense"),
        (BLACK_BOX, 13, "Collapsed Dense"),
        (BLACK_BOX, 201, "Collapsed Informed Dense"),
        (replace(BLACK_BOX, has_fields=True), 201, "Collapsed Informed"),
        (BLACK_BOX, 20_001, "Informed"),
        (SLOW, 12, "Surrogate Dense"),
        (SLOW, 13, "GradientEmulator Collapsed Dense"),
        (STEADY, 16, "Surrogate Dense"),
        (STEADY, 17, "Surrogate FasterJoint Informed Surrogate Dense"),
        (STEADY, 49, "FasterJoint Network Informed Surrogate Dense"),
        (STEADY, 1001, "FasterJoint Network Informed"),
        (TRANSIENT, 48, "Surrogate Dense"),
        (TRANSIENT, 1001, "Network Informed"),
        (JAX, 3, "Dense"),
        (replace(JAX, data_size=10_000), 3, "FasterJoint Dense"),
    ],
)
def test_the_automatic_plan_follows_the_manuals_table(traits, dim, expected):
    assert list_plan(replace(traits, dim=dim)) == expected


@pytest.mark.parametrize(
    ("method", "dim", "expected"),
    [
        (Method("exact"), 3, "Dense"),
        (Method(reduced=False), 17, "Dense"),
        (Method("exact"), 49, "Informed Dense"),
        (Method(reduced=USER_MODEL), 49, "Surrogate Dense"),
        (Method("nuts", sampler="nuts"), 49, "Surrogate Dense"),
        (Method("importance", correction="importance"), 3, "Surrogate"),
    ],
)
def test_a_method_restricts_the_plan(method, dim, expected):
    assert list_plan(replace(STEADY, dim=dim), method) == expected


def test_the_plan_follows_the_policy():
    policy = Policy(planning=PlanningPolicy(max_jacobian_dim=2))
    assert list_plan(JAX, policy=policy) == "FasterJoint Network Informed Dense"


@dataclass
class FixedStrategy:
    outcome: Draws | Failure
    description = "The stub"

    def estimate_cost(self, traits, policy):
        return 1

    def run_inference(self, context):
        return self.outcome


@pytest.fixture
def run_plan(monkeypatch):
    """A function that runs strategies with these outcomes, and returns the draws and the notes."""

    def run_outcomes(*outcomes):
        monkeypatch.setattr(planner, "_list_strategies", lambda *_: [*map(FixedStrategy, outcomes)])
        problem = make_problem(USER_MODEL, {"x": rd.Normal(0, 1)}, [0], 1)
        with open_context(problem, Settings(seed=0)) as context:
            return planner.run_strategies(context, Method()), context.recorder.notes

    return run_outcomes


DRAWS = Draws("trace", "posterior")


@pytest.mark.parametrize(
    ("code", "expected_why", "is_noted"),
    [
        (FailureCode.INAPPLICABLE, "there is no cheaper model to use", False),
        (FailureCode.SLOWER, "of a test", False),
        (FailureCode.INACCURATE_SURROGATE, "no approximation passed the check", True),
        (FailureCode.SAMPLING_FAILED, "there is no cheaper model to use", True),
    ],
)
def test_a_failure_explains_the_next_strategys_choice(run_plan, code, expected_why, is_noted):
    draws, notes = run_plan(Failure(code, "of a test"), DRAWS)
    assert draws.choice == Choice("exact", expected_why)
    assert notes == ["The stub was abandoned, because of a test."] * is_noted


def test_the_last_failure_ends_the_run(run_plan):
    failure = Failure(FailureCode.SAMPLING_FAILED, "the last reason")
    with pytest.raises(InferenceFailure, match="the last reason"):
        run_plan(failure._replace(reason="the first reason"), failure)
    with pytest.raises(DeepFunnelFailure):
        run_plan(Failure.from_error(FailureCode.SAMPLING_FAILED, DeepFunnelFailure("any text")))
    assert run_plan(failure._replace(draws=DRAWS))[0].failure_reason == "the last reason"


@pytest.mark.parametrize(("seconds", "is_emulated"), [(1e-5, False), (1.0, True)])
def test_a_supplied_cost_decides_on_the_emulator(seconds, is_emulated):
    problem = make_problem(USER_MODEL, {"x": rd.Normal(0, 1)}, [0], 1)
    with open_context(problem, Settings(seed=0, known_seconds={"solve": seconds})) as context:
        assert planner.configure_context(context, Method()).minimise_evaluations == is_emulated
        assert not context.minimise_evaluations
