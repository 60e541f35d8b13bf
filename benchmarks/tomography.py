"""Impedance tomography: the cost of 16 current patterns, and ESS per second beside nutpie.

A disc with 545 nodes has 16 electrodes and an unknown log-conductivity. Each pattern drives two
neighbouring electrodes, and reads the 13 voltages between other neighbours with 1% noise. Each
sampler runs in its own process on one core, and times are CPU seconds, set-up and warm-up included.
Usage: tomography.py [--ours] [seconds for nutpie]
"""

import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import skfem
from _common import compute_min_ess, print_figures, run_in_subprocess
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.sparse.csgraph import reverse_cuthill_mckee

import retrodict as rd
from retrodict.inference.settings import Settings, open_context

ELECTRODE_COUNT, RELATIVE_NOISE = 16, 0.01
ELECTRODES = [f"electrode {i}" for i in range(ELECTRODE_COUNT)]
PAIRS = list(zip(ELECTRODES, np.roll(ELECTRODES, -1).tolist(), strict=True))
PEER_SECONDS = 270
# Each adaptation's share of that time, and its settings. With nutpie's default depth of trees, the
# low-rank warm-up takes several times as many gradients.
ADAPTATIONS = {
    "diagonal": (0.25, {"tune": 80}),
    "low-rank": (
        0.75,
        {
            "low_rank_modified_mass_matrix": True,
            "tune": 800,
            "maxdepth": 6,
            "mass_matrix_eigval_cutoff": 2.0,
            "mass_matrix_switch_freq": 200,
        },
    ),
}


def build_mesh():
    """Return the unit disc, half of whose rim is covered by the electrodes."""

    def select_electrode(index):
        direction = np.exp(2j * np.pi * index / ELECTRODE_COUNT)
        return lambda x: abs(np.angle((x[0] + 1j * x[1]) / direction)) < np.pi / ELECTRODE_COUNT / 2

    boundaries = {name: select_electrode(i) for i, name in enumerate(ELECTRODES)}
    return rd.fem.mesh(skfem.MeshTri.init_circle(4), boundaries=boundaries)


def list_voltage_pairs(driven_pair):
    return [pair for pair in PAIRS if not set(pair) & set(driven_pair)]


def describe_pattern(driven_pair):
    """Return the keywords of the experiment that drives a unit current through `driven_pair`."""
    return {
        "inflow": dict(zip(driven_pair, [rd.fem.Total(1), rd.fem.Total(-1)], strict=True)),
        "sensors": [
            rd.fem.Difference(*map(rd.fem.Average, pair))
            for pair in list_voltage_pairs(driven_pair)
        ],
    }


def build_problem(is_single=False):
    """Return the problem of all patterns; or of the first, as a model without `experiments`."""
    mesh, patterns = build_mesh(), [describe_pattern(pair) for pair in PAIRS]
    model = rd.fem.pde(
        mesh,
        flux=lambda grad_u, conductivity: -conductivity * grad_u,
        fields={"conductivity": "vertices"},
        ground=(0, 0),
        **(patterns[0] if is_single else {"experiments": patterns}),
    )
    x, y = mesh.p
    conductor = np.exp(-((x - 0.4) ** 2 + (y - 0.2) ** 2) / 0.08)
    resistor = np.exp(-((x + 0.3) ** 2 + (y + 0.4) ** 2) / 0.08)
    voltages = model(conductivity=np.exp(conductor - resistor))
    sd = RELATIVE_NOISE * abs(voltages)
    data = voltages + sd * np.random.default_rng(0).standard_normal(sd.shape)
    prior = {"conductivity": rd.Matern(mesh, sd=0.5, length=0.8, log=True)}
    return rd.Problem(model, prior, data, rd.GaussianNoise(sd=sd))


def build_peer_density(problem):
    """Return the map from whitened z to the log-conductivity, and z to (log-density, gradient).

    The adjoint is written by hand: one product assembles the band of the stiffness matrix, and one
    banded Cholesky factorisation serves all forward and adjoint solves.
    """
    mesh, prior = build_mesh(), problem.prior["conductivity"]
    root = np.log(prior.transform_latent(np.eye(mesh.nvertices))).T.copy()
    basis = skfem.Basis(mesh, skfem.ElementTriP1(), intorder=1)
    areas, shape = basis.dx.sum(axis=1), (mesh.nelements, mesh.nvertices)
    slopes = np.array(
        [function[0].grad[..., 0] for function in basis.basis]
    )  # (corner, axis, cell)
    cells = np.tile(np.arange(mesh.nelements), 3)
    mean = sp.csr_array((np.full(cells.size, 1 / 3), (cells, mesh.t.ravel())), shape)
    free = np.delete(np.arange(mesh.nvertices), np.hypot(*mesh.p).argmin())
    free = free[reverse_cuthill_mckee(sp.csr_matrix((mean.T @ mean)[free][:, free]), True)]
    gradient = sp.vstack(
        [sp.csr_array((slopes[:, i].ravel(), (cells, mesh.t.ravel())), shape) for i in (0, 1)],
        "csr",
    )[:, free]
    positions = np.full(mesh.nvertices, -1)
    positions[free] = np.arange(len(free))
    rows, columns = np.broadcast_arrays(positions[mesh.t][:, None], positions[mesh.t][None])
    local = np.einsum("iac,jac,c->ijc", slopes, slopes, areas)
    lower_mask = (rows >= columns) & (columns >= 0)
    width = (rows - columns)[lower_mask].max() + 1
    assembly = sp.csr_array(
        (
            local[lower_mask],
            ((columns * width + rows - columns)[lower_mask], lower_mask.nonzero()[2]),
        ),
        (len(free) * width, mesh.nelements),
    )
    weights = {}
    for name in ELECTRODES:
        facets = skfem.FacetBasis(mesh, basis.elem, facets=mesh.boundaries[name])
        load = skfem.LinearForm(lambda v, _: v).assemble(facets)
        weights[name] = load[free] / load.sum()
    dipoles = np.array([weights[a] - weights[b] for a, b in PAIRS])
    indices = np.array([[PAIRS.index(pair) for pair in list_voltage_pairs(p)] for p in PAIRS])
    patterns, sd = np.arange(len(PAIRS))[:, None], problem.noise.sd

    def compute_log_density(z):
        conductivity = np.exp(root @ z)
        band = (assembly @ (mean @ conductivity)).reshape(-1, width).T
        factor = cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False), True
        states = cho_solve_banded(factor, dipoles.T, check_finite=False)
        residuals = ((dipoles @ states)[indices, patterns] - problem.data) / sd
        loads = np.zeros((len(PAIRS), len(PAIRS)))
        loads[indices, patterns] = residuals / sd
        # The sensors are the driven dipoles, so the adjoints are combinations of the states.
        slopes = gradient @ states
        products = np.einsum("pe,pe->p", slopes @ loads, slopes).reshape(2, -1).sum(axis=0)
        return -(residuals**2).sum() / 2 - z @ z / 2, (
            (products * areas) @ mean * conductivity
        ) @ root - z

    return root, compute_log_density


def measure_gradients():
    """Return the seconds of a gradient for one pattern, for all, and by the peer; and the gap."""
    problems = {"one": build_problem(is_single=True), "sixteen": build_problem()}
    z = 0.5 * np.random.default_rng(1).standard_normal((40, problems["one"].joint.dim))
    compute_peer = build_peer_density(problems["sixteen"])[1]
    with (
        open_context(problems["one"], Settings(seed=0)) as one,
        open_context(problems["sixteen"], Settings(seed=0)) as sixteen,
    ):
        # The model's gradient alone, without the prior's transform, which would flatter the ratio.
        x = problems["one"].joint.transform_latent(z)
        functions = {
            "one": lambda: one.full.evaluator.compute_gradients(x),
            "sixteen": lambda: sixteen.full.evaluator.compute_gradients(x),
            "peer": lambda: [compute_peer(row) for row in z],
        }
        rounds = [
            [timeit.timeit(f, number=1, timer=time.process_time) for f in functions.values()]
            for _ in range(9)
        ]
        expected = -sixteen.full.compute_gradients(z[:1])[1][0] - z[0]
    gap = abs(compute_peer(z[0])[1] - expected).max() / abs(expected).max()
    return dict(zip(functions, np.median(rounds, axis=0) / len(z), strict=True)), gap


def save_draws(log_conductivity, seconds, path):
    """Save the draws (chains, draws, nodes) at `path`, and return their least ESS and its rate."""
    np.save(path, log_conductivity)
    ess = compute_min_ess(log_conductivity)
    return {"seconds": seconds, "ess": ess, "ess_per_second": ess / seconds}


def run_ours(path):
    invert, _ = rd.invert, rd.fem  # these load on first use
    start_time = time.process_time()
    result = invert(build_problem(), seed=0)  # which raises unless the result is trusted
    seconds = time.process_time() - start_time
    figures = save_draws(np.log(result.posterior["conductivity"].values), seconds, path)
    return figures | {name: result.summary[name] for name in ("method", "full_solves")}


def run_nutpie(path, adaptation, budget):
    """Run one chain, so that nutpie warms up only once, for its share of `budget` seconds."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    problem, (time_fraction, settings) = build_problem(), ADAPTATIONS[adaptation]
    start_time = time.process_time()
    root, compute_log_density = build_peer_density(problem)
    draw_times = []

    def expand_draw(z):
        draw_times.append(time.process_time())
        return {"m": root @ z}

    compiled = from_pyfunc(
        len(root),
        lambda: compute_log_density,
        lambda *_: expand_draw,
        [np.dtype(float)],
        [(len(root),)],
        ["m"],
        make_initial_point_fn=lambda seed: (
            0.01 * np.random.default_rng(seed).normal(size=len(root))
        ),
    )
    sampler = nutpie.sample(
        compiled,
        draws=20_000,
        chains=1,
        seed=0,
        progress_bar=False,
        blocking=False,
        **settings,
    )
    while time.process_time() - start_time < time_fraction * float(budget):
        time.sleep(0.2)
    trace = sampler.abort()
    seconds = time.process_time() - start_time
    draws = trace.posterior["m"].values
    warm_up_steps = trace.warmup_sample_stats["n_steps"].values
    if draws.shape[1] < 20:
        figures = {"warm_up_draws": warm_up_steps.size, "gradients_per_draw": warm_up_steps.mean()}
        return {"seconds": seconds, "ess": 0, "ess_per_second": 0} | figures
    steps = trace.sample_stats["n_steps"].values.sum()
    return save_draws(draws, seconds, path) | {
        "draws": draws.shape[1],
        "gradients_per_draw": steps / draws.shape[1],
        "sampling_seconds": seconds - (draw_times[settings["tune"]] - start_time),
    }


def compare_posteriors(ours, theirs):
    """Return the largest gaps in the nodes' means and standard deviations, in standard errors."""
    from arviz_stats.base import array_stats

    gaps = {}
    for name, estimate in [("mean", np.mean), ("sd", np.std)]:
        errors = [array_stats.mcse(np.moveaxis(d, -1, 0), method=name) for d in (ours, theirs)]
        gap = estimate(ours, axis=(0, 1)) - estimate(theirs, axis=(0, 1))
        gaps[name] = abs(gap / np.hypot(*errors)).max()
    return gaps


def main(budget):
    seconds, gradient_gap = measure_gradients()
    figures = {"sixteen_over_one": seconds["sixteen"] / seconds["one"]}
    with tempfile.TemporaryDirectory() as directory:
        paths = {k: Path(directory) / f"{k}.npy" for k in ("ours", *ADAPTATIONS)}
        ours = run_in_subprocess(__file__, "run", "ours", paths["ours"], one_core=True)
        peers = {
            name: run_in_subprocess(
                __file__, "run", "nutpie", paths[name], name, budget, one_core=True
            )
            for name in (ADAPTATIONS if budget else ())
        }
        if peers:
            best = max(peers, key=lambda name: peers[name]["ess_per_second"])
            if not peers[best]["ess"]:
                raise SystemExit(f"nutpie did not finish its warm-up in {budget} seconds.")
            gaps = compare_posteriors(np.load(paths["ours"]), np.load(paths[best]))
            sampling_seconds = peers[best]["sampling_seconds"]
            figures |= {
                "vs_nutpie": ours["ess_per_second"] / peers[best]["ess_per_second"],
                "vs_nutpie_without_its_warm_up": ours["ess_per_second"]
                * sampling_seconds
                / peers[best]["ess"],
                # The largest of 545 normal errors exceeds 4.5 with a probability of 0.4%.
                "posteriors_agree": bool(max(gaps.values()) < 4.5),
                "largest_gap_in_standard_errors": gaps,
            }
    print_figures(
        **figures, gradient_seconds=seconds, gradient_gap=gradient_gap, ours=ours, peer=peers
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        print_figures(**{"ours": run_ours, "nutpie": run_nutpie}[sys.argv[2]](*sys.argv[3:]))
    else:
        main(0 if "--ours" in sys.argv else float(sys.argv[1]) if sys.argv[1:] else PEER_SECONDS)
