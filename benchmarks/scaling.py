"""How solves and reduction grow with the mesh, and what a second worker gives.

Each measurement has a fresh process. Times and memory are beyond those of the same work on a tiny
mesh, which loads and compiles.
"""

import resource
import sys
import tempfile

import numpy as np
import skfem
from _common import print_figures, run_in_subprocess, time_call
from _tetrahedra import TRUTH, build_cube_mesh, build_heat_problem

import retrodict as rd
from retrodict.examples.combustor3d import build_burner_model

ACROSS = [12, 18, 27, 36, 54]  # cells; there are twice as many along the burner
SHARED_ACROSS, SIDES = 36, [25, 30, 40]
DIRECT = ["2,1,501", "2,2,251", "3,1,37", "3,2,16"]  # dimensions, order, vertices along a side
PRIOR = {"lnA": rd.Uniform(5.0, 7.25), "E": rd.Uniform(0.05, 0.15)}


def get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def build_flame_problem(across):
    model = build_burner_model((2 * across, across, across))
    return rd.Problem(model, PRIOR, np.zeros(21), rd.GaussianNoise(sd=1.0))


def reduce_on_grid(problem, count, **options):
    return rd.reduce(problem, snapshots="grid", count=count, tangents=False, seed=0, **options)


def measure_size(across):
    reduce_on_grid(build_flame_problem(3), 2)
    baseline_bytes, problem = get_peak_bytes(), build_flame_problem(int(across))
    unknowns = problem.model.size
    repeats = 1 + 2_000_000 // unknowns
    solve = min(time_call(lambda: problem.model(lnA=6.125, E=0.1))[0] for _ in range(repeats))
    memory = get_peak_bytes() - baseline_bytes
    compiling = time_call(lambda: reduce_on_grid(build_flame_problem(3), 3))[0]
    reducing = time_call(lambda: reduce_on_grid(problem, 3))[0] - compiling
    return {
        "unknowns": unknowns,
        "solve_us": 1e6 * solve / unknowns,
        "solve_bytes": memory / unknowns,
        "reduce_us": 1e6 * reducing / unknowns,
        "reduce_bytes": (get_peak_bytes() - baseline_bytes) / unknowns,
    }


def measure_shared(workers):
    """Time a reduction shared among `workers`, including the start of the library's processes."""
    problem, options = (
        build_flame_problem(SHARED_ACROSS),
        {"count": 6, "modes": 20, "term_modes": 30},
    )
    with tempfile.TemporaryDirectory() as output_directory:
        if workers == "dask":
            from distributed import Client

            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            with Client(n_workers=2, threads_per_worker=1, **local) as client:
                elapsed, model = time_call(
                    lambda: reduce_on_grid(problem, out=output_directory, workers=client, **options)
                )
        else:
            elapsed, model = time_call(
                lambda: reduce_on_grid(
                    problem, out=output_directory, workers=int(workers), **options
                )
            )
        return {"seconds": elapsed, "outputs": model(lnA=6.0, E=0.08).tobytes().hex()}


def measure_unstructured(side):
    """Time the default solver, multigrid, and compare it with the direct solver."""
    mesh = build_cube_mesh(int(side))
    building, problem = time_call(lambda: build_heat_problem(mesh))
    solve, y = time_call(lambda: problem.model(**TRUTH))
    figures = {"unknowns": problem.model.size, "building": building, "solve": solve}
    if side == str(SIDES[1]):
        elapsed, result = time_call(lambda: rd.invert(problem, seed=0))
        figures |= {"invert": elapsed, "full_solves": result.summary["full_solves"]}
    figures["memory_gb"] = get_peak_bytes() / 1e9
    if side == str(SIDES[0]):
        direct = build_heat_problem(mesh, solver="direct").model
        figures["solve_directly"], direct_outputs = time_call(lambda: direct(**TRUTH))
        figures["difference"] = np.abs(y - direct_outputs).max()
    return figures


def measure_direct(case):
    """Time the direct solver on conduction with a field on the vertices of a uniform mesh."""
    dimensions, order, side = map(int, case.split(","))
    grid = (skfem.MeshTri, skfem.MeshTet)[dimensions - 2].init_tensor
    boundaries = {"hot": lambda x: x[0] == 0, "cold": lambda x: x[0] == 1}
    k = 1 + np.random.default_rng(0).random((2, side**dimensions))

    def build_and_solve():
        model = rd.fem.pde(
            rd.fem.mesh(grid(*[np.linspace(0, 1, side)] * dimensions), boundaries=boundaries),
            flux=lambda grad_u, k: -k * grad_u,
            fixed={"hot": 1, "cold": 0},
            fields={"k": "vertices"},
            sensors=[(0.5,) * dimensions],
            order=order,
            solver="direct",
        )
        model(k=k[0])
        return model

    elapsed, model = time_call(build_and_solve)
    return {"unknowns": model.size, "first": elapsed, "later": time_call(lambda: model(k=k[1]))[0]}


def main():
    sizes = [run_in_subprocess(__file__, "size", across, one_core=True) for across in ACROSS]
    runs = {name: run_in_subprocess(__file__, "shared", name) for name in ("1", "2", "dask")}
    keys = ("solve_us", "solve_bytes", "reduce_us", "reduce_bytes")
    print_figures(
        **{
            f"{key}_spread": max(s[key] for s in sizes) / min(s[key] for s in sizes) for key in keys
        },
        two_workers=runs["1"]["seconds"] / runs["2"]["seconds"],
        two_dask_workers=runs["1"]["seconds"] / runs["dask"]["seconds"],
        same_answer=len({run["outputs"] for run in runs.values()}) == 1,
        one_worker_seconds=runs["1"]["seconds"],
        sizes=sizes,
        unstructured=[run_in_subprocess(__file__, "unstructured", side) for side in SIDES],
        direct=[run_in_subprocess(__file__, "direct", case, one_core=True) for case in DIRECT],
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print_figures(**globals()[f"measure_{sys.argv[1]}"](sys.argv[2]))
    else:
        main()
