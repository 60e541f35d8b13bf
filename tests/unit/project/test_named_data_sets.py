"""Several named data sets, and a user's likelihood, in a project file."""

import sys

import numpy as np
import pytest
from command_line import invoke_cli
from monte_carlo import assert_moments
from scipy import stats

import retrodict as rd

FILES = {
    "heads.csv": "t,head\n0,1.1\n1,1.4\n2,\n3,2.6\n",
    "flows.csv": "site,flow,n\nweir,2,10\nspring,6,20\n",
    "model.py": """
import numpy as np
from scipy import stats

def predict_head(t, a, b):
    return a + b * t

def predict_flow(b):
    return np.array([b, 2 * b])

def predict_both(a, b):
    return {"flow": predict_flow(b), "head": predict_head(np.arange(4), a, b)}

def compute_binomial(predicted, data, trials, gain):
    return stats.binom.logpmf(data, trials, gain * predicted)
""",
    "simulate.py": """
import sys
a, b = map(float, sys.argv[1:])
open("head.txt", "w").write("\\n".join(str(a + b * t) for t in range(4)))
open("flow.txt", "w").write(f"site,flow\\nspring,{2 * b}\\nweir,{b}")
""",
}
PARAMETERS = """
[parameters]
a = { prior = "normal", mean = 0, sd = 1 }
b = { prior = "normal", mean = 0, sd = 1 }
"""
DATA = """
[data.head]
file = "heads.csv"
observed = "head"
{head}
[[data.flow]]
file = "flows.csv"
observed = "flow"
{flow}
"""
NOISE = "[noise.head]\nsd = 0.2\n[noise.flow]\nsd = 3\n"
OWN_MODELS = """
[model.head]
python = "model.py:predict_head"
[model.flow]
python = "model.py:predict_flow"
"""
COMMAND = f"""
[model]
command = ['{sys.executable}', "-S", "simulate.py", "{{{{a}}}}", "{{{{b}}}}"]
files = ["simulate.py"]
output.head = "head.txt"
output.flow = {{ file = "flow.txt", name = "site", column = "flow" }}
"""


def write_project(directory, model=OWN_MODELS, noise=NOISE, head='inputs = "t"', flow="", extra=""):
    text = PARAMETERS + extra + DATA.format(head=head, flow=flow) + noise + model
    for name, content in (FILES | {"problem.toml": text}).items():
        (directory / name).write_text(content, encoding="utf-8")
    return directory


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"model": '[model]\npython = "model.py:predict_both"', "head": ""},
        {"model": OWN_MODELS.replace("[model.head]", "[model]")},
        {"model": COMMAND, "head": "", "flow": 'name = "site"'},
    ],
    ids=["own models", "one function", "a default model", "one command"],
)
def test_each_data_set_gets_its_predictions_and_its_noise(tmp_path, arguments):
    problem = rd.read_problem(write_project(tmp_path, **arguments))
    np.testing.assert_allclose(problem.data["head"], [1.1, 1.4, 2.6])
    np.testing.assert_allclose(problem.likelihood.scales, [0.2, 0.2, 0.2, 3, 3])
    np.testing.assert_allclose(problem.forward_model(a=1, b=0.5), [1, 1.5, 2.5, 0.5, 1])


def test_one_noise_serves_every_data_set(tmp_path):
    noise = '[noise]\nsd = { prior = "loguniform", low = 0.1, high = 9 }\n'
    problem = rd.read_problem(write_project(tmp_path, noise=noise))
    assert list(problem.likelihood.unknowns) == ["head_noise_sd", "flow_noise_sd"]


def test_a_likelihood_has_its_own_inputs_and_parameters(tmp_path):
    noise = NOISE.replace(
        "sd = 3", 'python = "model.py:compute_binomial"\ninputs = { trials = "n" }'
    )
    extra = 'gain = { prior = "uniform", low = 0, high = 1 }'
    problem = rd.read_problem(write_project(tmp_path, noise=noise, extra=extra))
    outputs = problem.forward_model(a=1, b=0.5, gain=0.4)
    expected = stats.binom.logpmf([2, 6], [10, 20], [0.2, 0.4]).sum()
    expected += stats.norm.logpdf([1.1, 1.4, 2.6], [1, 1.5, 2.5], 0.2).sum()
    assert problem.likelihood.compute_log_density(outputs) == pytest.approx(expected)
    assert "Unknowns: 3. Data: 5." in invoke_cli("check", tmp_path)


@pytest.mark.slow
def test_the_command_samples_the_conjugate_posterior(tmp_path):
    invoke_cli("run", write_project(tmp_path), "--out", tmp_path / "out", "--seed", 0)
    result = rd.load(tmp_path / "out")
    matrix = np.array([[1, 0], [1, 1], [1, 3], [0, 1], [0, 2]])
    weighted = matrix.T / np.repeat([0.2, 3], [3, 2]) ** 2
    covariance = np.linalg.inv(np.eye(2) + weighted @ matrix)
    mean = covariance @ weighted @ [1.1, 1.4, 2.6, 2, 6]
    assert_moments(result.posterior["b"], mean[1], covariance[1, 1], 0.02)
    assert list(result.groups["observed_data"]) == ["head", "flow"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise": NOISE.replace("flow", "flwo")}, "noise.flwo: .*Did you mean 'flow'"),
        ({"noise": "[noise.head]\nsd = 1\n"}, r"noise.flow: this is missing. Write \[noise.flow\]"),
        ({"noise": NOISE.replace("3", "-3")}, "noise.flow.sd: this is -3"),
        ({"model": OWN_MODELS.replace("l.flow", "l.flows")}, "model.flows: .*Did you mean 'flow'"),
        ({"model": OWN_MODELS.partition("[model.flow]")[0]}, "model.flow: this is missing"),
        ({"flow": "inptus = 3"}, r"data.flow\[1\].inptus"),
        (
            {"model": '[model]\npython = "model.py:predict_both"', "flow": 'inputs.t = "n"'},
            "Rename",
        ),
        ({"model": COMMAND.partition("output.")[0] + 'output = "y"', "head": ""}, "its own"),
    ],
)
def test_errors_name_the_key(tmp_path, arguments, message):
    with pytest.raises(rd.InputError, match=message):
        rd.read_problem(write_project(tmp_path, **arguments))
