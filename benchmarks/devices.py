"""Default inversions on the CPU and on a GPU: seconds, and the distance between the two answers.

Each inversion runs in a new process, so its time includes compilation. Without a GPU, only the
CPU's figures are printed.
"""

import json
import os
import subprocess
import sys
import time

import numpy as np
from _common import find_gpu_name, print_figures

import retrodict as rd

PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu"}


def build_curve_fit():
    """A damped oscillation in JAX, with four unknowns and 200 data."""
    import jax.numpy as jnp

    times = np.linspace(0, 10, 200)

    def predict_signal(amplitude, decay, frequency, offset):
        return offset + amplitude * jnp.exp(-decay * times) * jnp.cos(frequency * times)

    signal = 0.5 + 2 * np.exp(-0.3 * times) * np.cos(1.7 * times)
    return rd.Problem(
        rd.Differentiable(predict_signal),
        {
            "amplitude": rd.LogNormal(1, 1),
            "decay": rd.LogNormal(0.5, 1),
            "frequency": rd.Uniform(1, 3),
            "offset": rd.Normal(0, 1),
        },
        data=signal + 0.1 * np.random.default_rng(0).standard_normal(times.size),
        noise=rd.GaussianNoise(sd=0.1),
    )


CASES = {
    "curve_fit": build_curve_fit,
    "combustor_2d": rd.examples.combustor_2d,
    "conditioned_diffusion": rd.examples.conditioned_diffusion,
    "elliptic": rd.examples.elliptic,
}


def measure_inversion(case_name):
    """Invert one case in this process, and print its figures as JSON."""
    import jax

    backend = jax.default_backend()
    problem = CASES[case_name]()
    start_time = time.perf_counter()
    result = rd.invert(problem, seed=0, progress=False)
    seconds = time.perf_counter() - start_time
    draws = result.posterior.to_stacked_array("unknown", ["chain", "draw"])
    figures = {
        "backend": backend,
        "seconds": seconds,
        "mean": draws.mean(["chain", "draw"]).values.tolist(),
        "sd": draws.std(["chain", "draw"]).values.tolist(),
    }
    print(json.dumps(figures))


def run_python(arguments, platform):
    """Run Python with JAX restricted to `platform`, and return the completed process."""
    environment = {**os.environ, "JAX_PLATFORMS": PLATFORMS[platform]}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True
    )


def compare_platforms(case_name, platforms):
    """Return each platform's seconds, and the largest difference of means in posterior sd."""
    runs = {}
    for platform in platforms:
        process = run_python([__file__, case_name], platform)
        process.check_returncode()
        runs[platform] = json.loads(process.stdout.splitlines()[-1])
    figures = {f"{platform}_seconds": run["seconds"] for platform, run in runs.items()}
    if "gpu" in runs:
        difference = np.subtract(runs["gpu"]["mean"], runs["cpu"]["mean"])
        sd = np.array(runs["cpu"]["sd"])
        figures["max_mean_difference_sd"] = np.abs(difference[sd > 0] / sd[sd > 0]).max()
    print(case_name, figures, flush=True)
    return figures


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure_inversion(sys.argv[1])
    else:
        available = ["cpu", "gpu"] if (gpu_name := find_gpu_name()) else ["cpu"]
        print_figures(gpu=gpu_name, **{name: compare_platforms(name, available) for name in CASES})
