"""Compiled models and chains follow JAX's default device, and can be lowered for a GPU.

A second host device stands in for one. JAX fixes its devices at start-up, hence the new process.
"""

import json
import subprocess
import sys

from paths import ROOT

SCRIPT = """
import json, sys

import jax

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_device", jax.devices()[1])

import retrodict as rd
from problems import make_problem
from retrodict.inference.settings import Settings, open_context
from retrodict.sampling.runners.metropolis import MetropolisChains
from retrodict.sampling.runners.nuts import NutsChains
from retrodict.sampling.kernels.proposals import StretchedGaussian

jit, seen = jax.jit, {}


class Watched:
    def __init__(self, function, **options):
        self.jitted, self.module = jit(function, **options), sys._getframe(1).f_globals["__name__"]

    def __getattr__(self, name):
        return getattr(self.jitted, name)

    def __call__(self, *arguments):
        result = self.jitted(*arguments)
        if not isinstance(leaf := jax.tree.leaves(result)[0], jax.core.Tracer):
            if self.module not in seen:
                self.jitted.trace(*arguments).lower(lowering_platforms=("cuda",))
            seen.setdefault(self.module, set()).update(device.id for device in leaf.devices())
        return result


# The stored model hashes the source text of this function.
def cubic(u, k):
    return k * u**3


jax.jit = Watched
model = rd.load("../stored/version1/rod.npz", physics=cubic)
problem = make_problem(model, {"k": rd.LogNormal(7, 0.1)}, model(k=7.0), 0.1)
with open_context(problem, Settings(0)) as run:
    z = run.streams.sampling.standard_normal((16, 1))
    for chains in MetropolisChains(run.full, StretchedGaussian(), z), NutsChains(run.full, z):
        state = chains.initialise_state(z[:4])
        assert chains.advance_chains(state, 8, run.streams.sampling)[1].acceptance.any()
print(json.dumps({name.rpartition(".")[2]: sorted(ids) for name, ids in seen.items()}))
"""


def test_a_reduced_model_and_its_chains_use_the_default_device():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=ROOT / "tests" / "support",
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    device_ids = json.loads(process.stdout)
    assert {"compiling", "metropolis", "nuts"} <= set(device_ids)
    assert all(ids == [1] for ids in device_ids.values())
