"""The elliptic problem, jointly reduced: the state's spectrum under the slides' four references.

They are the prior and the posterior, each whole and projected on its own informed subspace.
"""

import numpy as np
from _common import invert_unchecked, print_figures, save_figure
from matplotlib.figure import Figure

import retrodict as rd
from retrodict.optimisation.subspace import iter_whitened_draws
from retrodict.reduction.pod import compute_pod

RANK, SNAPSHOTS, ENERGY_TOLERANCE = 20, 500, 1e-4


def main():
    problem = rd.examples.elliptic()
    prior, exact = problem.joint, rd.invert(problem, seed=0)
    z = np.concatenate(list(iter_whitened_draws(exact, prior)), axis=1).reshape(-1, prior.dim)
    draws = {
        "prior": np.random.default_rng(0).standard_normal((SNAPSHOTS, prior.dim)),
        "posterior": z[:: len(z) // SNAPSHOTS][:SNAPSHOTS],
    }
    for name, z in list(draws.items()):
        basis = rd.parameter_subspace(problem, reference=name, result=exact, rank=RANK).basis
        draws[f"projected {name}"] = z @ basis.T @ basis

    figure, modes = Figure(layout="constrained"), {}
    axes = figure.subplots()
    for name, z in draws.items():
        states = np.array([problem.model.state(log_k=x) for x in prior.transform_latent(z)]).T
        states -= states.mean(axis=0)  # the level is that of one pinned node, and means nothing
        (values,) = compute_pod(states, 1, product=problem.model.mass).spectra.values()
        squares = values**2 / SNAPSHOTS
        axes.semilogy(squares[:200], label=name)
        modes[name] = int((1 - np.cumsum(squares) / squares.sum() > ENERGY_TOLERANCE).sum()) + 1
    axes.set(xlabel="mode", ylabel="eigenvalue")
    axes.legend()
    save_figure(figure, "elliptic_spectra.png")

    errors = {}
    for reference in ("prior", "laplace", "posterior"):
        for rank, count in [(RANK, 40), (100, 120)]:
            method = rd.Joint(reference=reference, rank=rank, modes=count)
            summary = invert_unchecked(problem, seed=0, method=method, ess=100).summary
            errors[f"{reference}: {rank}, {count}"] = summary["model_error"]
            print(errors, summary["reduced_model"], flush=True)
    print_figures(modes_that_miss_1e_4=modes, model_error=errors, auto=exact.summary["choice"])


if __name__ == "__main__":
    main()
