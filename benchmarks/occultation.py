"""The occultation: seconds to 4,000 effective draws beside BlackJAX's NUTS, and accuracy.

Each side runs in its own process on the same one core. NUTS has the same JAX function and whitened
coordinates, and starts from the best fit for nothing. Its sampling time is scaled to 4,000
effective draws from a run of `NUTS_DRAWS`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from _common import SHARED_DIRECTORY, compute_min_ess, print_figures, run_demo, run_in_subprocess
from _joint import ESS, measure_agreement, measure_errors_by_size, time_joint_inversion
from _nuts import run_nuts

import retrodict as rd

ADAPTATION, NUTS_DRAWS = 1000, 2000
TABLES = {"o3": "o3_cross_section", "no2": "no2_cross_section_davidson", "no3": "no3_cross_section"}


def build_measured_problem():
    paths = {
        gas: SHARED_DIRECTORY / "data" / "occultation" / f"{name}.csv"
        for gas, name in TABLES.items()
    }
    tables = {gas: np.loadtxt(path, delimiter=",", skiprows=1).T for gas, path in paths.items()}
    return rd.examples.occultation(cross_sections=tables)


def run_inversion(kind, output_directory):
    build = build_measured_problem if kind == "measured" else lambda: rd.examples.occultation()
    return time_joint_inversion(
        build, output_directory, method="exact" if kind == "exact" else "auto"
    )


def time_peer(mass):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    problem = rd.examples.occultation()
    prior, best = problem.joint, rd.laplace(problem).parameters
    origin, root = (
        np.log(prior.transform_latent(np.zeros(prior.dim))),
        prior.apply_root(np.eye(prior.dim)),
    )

    def compute_log_density(z):
        y = problem.model.fn(**prior.layout.unpack(jnp.exp(origin + z @ root)))
        return -(jnp.sum(((y - problem.data) / problem.noise.sd) ** 2) + z @ z) / 2

    start = prior.invert_transform(prior.layout.pack(best, "the best fit"))
    draws, adapting, sampling = run_nuts(compute_log_density, start, mass, ADAPTATION, NUTS_DRAWS)
    ess = compute_min_ess(prior.transform_latent(draws))
    return {"seconds": adapting + sampling * ESS / ess, "adapting": adapting, "ess": ess}


def main(output_directory):
    wall_seconds, gb, summary = run_demo(
        "occultation"
    )  # first, since a child starts with its parent's memory
    kinds = ["auto", "exact"] + ["measured"] * (SHARED_DIRECTORY / "data" / "occultation").exists()
    runs = {
        k: run_in_subprocess(__file__, "ours", k, output_directory / k, one_core=True)
        for k in kinds
    }
    peers = {
        m: run_in_subprocess(__file__, "peer", m, one_core=True) for m in ("dense", "diagonal")
    }
    reduced, exact = (rd.load(output_directory / kind) for kind in ("auto", "exact"))
    sizes = measure_errors_by_size(
        "occultation", rd.examples.occultation(), exact, (25, 100, 170), (45, 120, 220), (25, 45)
    )
    print_figures(
        vs_nuts=min(run["seconds"] for run in peers.values()) / runs["auto"]["seconds"],
        agreement=measure_agreement(reduced, exact),
        **sizes,
        demo={"seconds": wall_seconds, "gb": gb, "route": summary["route"]},
        ours=runs,
        nuts=peers,
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print_figures(**{"ours": run_inversion, "peer": time_peer}[sys.argv[1]](*sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
