"""The benchmark of Aristoff and Bangerth: its ten test cases, and speed beside BlackJAX's NUTS.

Each side runs in its own process on the same one core, with the same model and adjoint. NUTS has
a diagonal and a dense mass matrix, and the better counts. Its draws also check our tails.
"""

import sys
import time

import numpy as np
from _common import (
    compute_min_ess,
    print_figures,
    require_reference_data,
    run_in_subprocess,
    time_call,
)
from _nuts import run_nuts

import retrodict as rd
from retrodict.inference.settings import Settings, open_context
from retrodict.sampling.diagnostics import compute_mean_ess

DATA_DIRECTORY = require_reference_data("data/aristoff_bangerth")
ESS, ADAPTATION, NUTS_DRAWS = 4000, 1000, 4000
TAIL_THRESHOLDS = np.array([-1.0, 2.0, 4.0, 6.0])  # of ln θ, for the tails
REPORTED_BLOCKS = [0, 7, 14, 19, 45]  # blocks


def build_problem():
    return rd.examples.aristoff_bangerth(data=np.loadtxt(DATA_DIRECTORY / "z_hat.txt"))


def check_test_cases():
    problem, errors = build_problem(), []
    for k in range(10):
        theta, z, likelihood, prior = (
            np.loadtxt(DATA_DIRECTORY / "testing" / f"{name}.txt").ravel()
            for name in [
                f"input.{k}",
                *(f"output.{k}.{n}" for n in ("z", "loglikelihood", "logprior")),
            ]
        )
        y, white = problem.model(theta=theta), problem.joint.invert_transform
        # Theirs is a density in θ, and is zero at θ = 1.
        density = [-np.sum(white(t) ** 2) / 2 - np.log(t).sum() for t in (theta, theta**0)]
        errors.append(
            [
                np.abs(y - z).max(),
                abs(np.sum(((y - problem.data) / problem.noise.sd) ** 2) / 2 / likelihood[0] + 1),
                abs(density[0] - density[1] - prior[0]) / max(1, abs(prior[0])),
            ]
        )
    return dict(
        zip(["outputs", "log_likelihood", "log_prior"], np.max(errors, axis=0), strict=True)
    )


def summarise_draws(draws, elapsed, gradients):
    """Return the figures of `draws` of ln θ, which have shape (chains, draws, 64)."""
    above = np.moveaxis(draws[..., None] > TAIL_THRESHOLDS, (2, 3), (0, 1)).reshape(
        -1, *draws.shape[:2]
    )
    ess = compute_min_ess(draws)
    return {
        "seconds": elapsed,
        "ess": ess,
        "ess_per_second": ess / elapsed,
        "gradients_per_ess": gradients / ess,
        "tails": above.mean(axis=(1, 2)),
        "tail_ess": np.minimum(compute_mean_ess(above), draws[..., 0].size),
    }


def time_inversion(ess):
    problem, invert = build_problem(), rd.invert
    elapsed, result = time_call(lambda: invert(problem, seed=0, ess=int(ess)))
    return summarise_draws(
        np.log(result.posterior["theta"].values), elapsed, result.summary["full_solves"]
    )


def time_peer(mass):
    """Time BlackJAX's NUTS with the mass matrix `mass`, started at θ = 1."""
    import jax

    jax.config.update("jax_enable_x64", True)
    problem, start_time = build_problem(), time.perf_counter()
    with open_context(problem, Settings(seed=0)) as run:
        equations, count = problem.model.get_equations(run.prior.layout), [0]

        def evaluate_on_host(log_theta):
            count[0] += 1
            log_theta, sd = np.asarray(log_theta), problem.noise.sd
            try:
                with np.errstate(all="ignore"):
                    model = equations.linearise_model(theta := np.exp(log_theta))
            except rd.RetrodictError:
                return np.r_[-np.inf, np.zeros(64)]
            r, z = (model.y - problem.data) / sd, (log_theta - 4) / 2
            return np.r_[-(r @ r + z @ z) / 2, -theta * model.apply_adjoint(r / sd) - z / 2]

        def compute_log_density(log_theta):
            frozen = jax.lax.stop_gradient(log_theta)
            value_and_gradient = jax.pure_callback(
                evaluate_on_host, jax.ShapeDtypeStruct((65,), float), frozen
            )
            return value_and_gradient[0] + value_and_gradient[1:] @ (log_theta - frozen)

        draws = run_nuts(compute_log_density, np.zeros(64), mass, ADAPTATION, NUTS_DRAWS)[0]
    return summarise_draws(draws, time.perf_counter() - start_time, count[0])


def compute_tail_distance(our_run, peer_runs):
    """Return the differences, in standard errors, of the tail probabilities above 1%."""
    weights = np.array([run["tail_ess"] for run in peer_runs])
    peer_tails = np.average([run["tails"] for run in peer_runs], axis=0, weights=weights)
    p = (np.array(our_run["tails"]) + peer_tails) / 2
    error = np.sqrt(p * (1 - p) * (1 / np.array(our_run["tail_ess"]) + 1 / weights.sum(axis=0)))
    significant_mask = np.minimum(p, 1 - p) > 0.01
    distances = np.abs(our_run["tails"] - peer_tails)[significant_mask] / error[significant_mask]
    return {
        "count": significant_mask.sum(),
        "largest": distances.max(),
        "rms": np.mean(distances**2) ** 0.5,
    }


def main():
    errors = check_test_cases()
    runs = {ess: run_in_subprocess(__file__, "ours", ess, one_core=True) for ess in (ESS, 400)}
    peers = {
        m: run_in_subprocess(__file__, "peer", m, one_core=True) for m in ("diagonal", "dense")
    }
    best = max(run["ess_per_second"] for run in peers.values())
    tails = {ess: compute_tail_distance(run, peers.values()) for ess, run in runs.items()}
    shown = {
        mass: {
            key: np.reshape(run[key], (64, -1))[REPORTED_BLOCKS] for key in ("tails", "tail_ess")
        }
        for mass, run in peers.items()
    }
    for run in [*runs.values(), *peers.values()]:
        del run["tails"], run["tail_ess"]
    print_figures(
        vs_nuts=runs[ESS]["ess_per_second"] / best,
        vs_nuts_default_run=runs[400]["ess_per_second"] / best,
        test_case_errors=errors,
        tails_against_nuts=tails,
        some_tails_by_nuts=shown,
        ours=runs,
        nuts=peers,
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print_figures(**{"ours": time_inversion, "peer": time_peer}[sys.argv[1]](sys.argv[2]))
    else:
        main()
