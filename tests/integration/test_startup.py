"""The imports of a small run, and the code that replaces slow imports."""

import subprocess
import sys

FIT_SCRIPT = """
import sys, retrodict as rd
model = rd.BlackBox(lambda a, b: [a + b, a * b])
prior = {"a": rd.Uniform(0, 1), "b": rd.Normal(3, 1)}
print(rd.invert(rd.Problem(model, prior, [3, 1], rd.GaussianNoise(sd=0.1)), seed=0))
print(*sys.modules)
"""


def test_a_small_fit_imports_nothing_large():
    process = subprocess.run(
        [sys.executable, "-c", FIT_SCRIPT], capture_output=True, text=True, check=True
    )
    large_modules = {"jax", "xarray", "pandas", "matplotlib", "asyncio", "skfem", "rich"}
    large_modules |= {
        f"scipy.{name}" for name in ("stats", "optimize", "spatial", "sparse", "linalg")
    }
    assert "Trusted" in process.stdout
    assert not large_modules & set(process.stdout.split())
