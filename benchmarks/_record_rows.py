"""The rows of the benchmark tables in `docs/figures.md` and in the README."""

from typing import NamedTuple


class Row(NamedTuple):
    """A `template` for the figures of `script`, in the syntax of `records.FigureFormatter`."""

    script: str
    title: str
    template: str
    anchor: str = ""  # of its method, in docs/methods/benchmarks.md


ROWS = [
    Row(
        "reliability",
        "Default inversions against independent references",
        "{trusted_fraction:.0%} of {inversions} trusted. Wrong and trusted: {wrong_trusted}, or"
        " {wrong_trusted_strict} if every standard deviation is judged. Crashes: {crashes}.",
        "reliability",
    ),
    Row(
        "reliability",
        "NIST's nonlinear regression sets",
        "Of {nist_sets}, {best_fit_certified} best fits are certified, and {nist_right} "
        "posteriors trusted and right",
        "reliability",
    ),
    Row(
        "reliability",
        "Full solves for the 2-D combustor",
        "{combustor_full_solves.equations} as equations, {combustor_full_solves.program} as a "
        "program",
        "reliability",
    ),
    Row(
        "posteriordb",
        "Three models of posteriordb",
        "{ratios.eight_schools:.1f}x, {ratios.lynx_hare:.1f}x and {ratios.one_compartment:.1f}x as "
        "fast as the better of nutpie and NumPyro; quantiles within {quantile_error:.1f} Monte "
        "Carlo errors",
        "three-reference-posteriors",
    ),
    Row(
        "tomography",
        "Impedance tomography with 16 patterns",
        "A gradient costs {sixteen_over_one:.1f}x that of one pattern. {vs_nutpie:.0f}x as fast as "
        "nutpie with a hand-written adjoint, or {vs_nutpie_without_its_warm_up:.1f}x without its "
        "warm-up",
        "impedance-tomography",
    ),
    Row(
        "hierarchical_field",
        "A field's unknown length and sd",
        "Within {max_standard_errors:.1f} Monte Carlo errors of the closed form. An effective draw "
        "takes {growth:.2f}x the solves on the finest mesh",
        "a-fields-hyperparameters",
    ),
    Row(
        "curve_fit",
        "A NumPy curve fit",
        "4,000 effective draws in {details.vs_emcee_4000.ours.seconds} s, {vs_emcee_4000:.1f}x "
        "as fast as emcee at its best; {vs_emcee_40000:.1f}x for 40,000",
        "a-curve-fit",
    ),
    Row(
        "curve_fit",
        "A JAX curve fit",
        "100,000 effective draws in {details.vs_numpyro.ours.seconds} s, {vs_numpyro}x as fast "
        "as NumPyro at its best",
        "a-curve-fit",
    ),
    Row(
        "sweep",
        "Ten times the data, draws or mesh",
        "At most {memory_growth}x the memory and {time_growth}x the time; over 12x in "
        "{over_12x:count} cases",
        "everything-at-two-sizes",
    ),
    Row(
        "combustor_inversion",
        "2-D combustor, 10,000 effective draws",
        "{ours.seconds} s, {vs_pymor_emcee}x as fast as pyMOR with emcee's best move, and "
        "{vs_pymor_emcee_default}x with its default",
        "from-data-to-posterior",
    ),
    Row(
        "reduced_solve",
        "One reduced solve",
        "{posterior.batch_us} µs in a batch and {posterior.one_at_a_time_us} µs alone, against "
        "{posterior.pymor_us} µs in pyMOR",
        "one-reduced-solve",
    ),
    Row(
        "combustor_accuracy",
        "Reduced model of the 2-D combustor",
        "Mean output error {mean_error}, against pyMOR's {mean_error_pymor}; {failed_solves} "
        "failed solves",
        "the-2-d-study",
    ),
    Row(
        "black_box",
        "A slow black box, 2 unknowns",
        "{full_solves} runs, {vs_best_peer}x fewer than the best peer; {ms_per_run} ms of "
        "overhead a run",
        "slow-black-boxes",
    ),
    Row(
        "black_box",
        "Slow black boxes, 8 and 50 unknowns",
        "{full_solves_8d} and {pilot_points.median} runs, the latter "
        "{vs_best_peer_pilot_points}x fewer than the best peer",
        "slow-black-boxes",
    ),
    Row(
        "poisson",
        "Poisson, a field",
        "{vs_hippylib}x the ESS/s of hIPPYlib and MUQ; MAP and Laplace {laplace_vs_hippylib}x "
        "as fast",
        "poisson",
    ),
    Row(
        "aristoff_bangerth",
        "Aristoff–Bangerth, 64 unknowns",
        "{vs_nuts}x the ESS/s of BlackJAX's NUTS; {vs_nuts_default_run}x at the default `ess`",
        "aristoffbangerth",
    ),
    Row(
        "mesh_independence",
        "Full solves for an effective draw of a field",
        "{solves_per_effective_draw.1200.default} at 1,200 unknowns, "
        "{solves_per_effective_draw.4800.default} at 4,800, and "
        "{solves_per_effective_draw.48000.default} at 48,000 with a reduced model",
        "mesh-independence",
    ),
    Row(
        "subspaces",
        "A subspace's KL error",
        "At most {largest_error_over_bound} of its bound",
        "subspaces",
    ),
    Row(
        "diffusion",
        "Conditioned diffusion",
        "{vs_pcn}x the ESS per evaluation of pCN; {vs_pcn_with_adjoints}x if adjoints count",
        "conditioned-diffusion",
    ),
    Row(
        "occultation",
        "Occultation, 70,800 data",
        "{ours.auto.seconds} s, {vs_nuts}x as fast as BlackJAX's NUTS",
        "occultation",
    ),
    Row(
        "glacier",
        "Glacier",
        "{ours.auto.seconds} s, about {vs_full_dili}x as fast as DILI on the full model, and "
        "{vs_full_split_hmc}x as split HMC",
        "glacier",
    ),
    Row(
        "ice_sheet_accuracy",
        "Ice flow in 3-D against ISMIP-HOM",
        "Full Stokes within {worst_profile_error:.1%} of `oga1`, and first order within "
        "{worst_first_order_error:.1%} of `rhi2`",
        "ice-flow-in-three-dimensions",
    ),
    Row(
        "ice_sheet_accuracy",
        "A cold Stokes solve in 3-D",
        "{cold_solve.unknowns:,} unknowns in {cold_solve.cpu_seconds} s of CPU time and "
        "{cold_solve.gb:.1f} GB",
        "ice-flow-in-three-dimensions",
    ),
    Row(
        "ice_sheet_inversion",
        "MAP and Laplace for an ice sheet's sliding",
        "{linear_solve_growth:.2f}x the linear solves, from {coarsest.states:,} states and "
        "{coarsest.sliding_unknowns:,} sliding unknowns to {finest.states:,} and "
        "{finest.sliding_unknowns:,}, which take {finest.seconds} s",
        "the-ice-sheets-inversion",
    ),
    Row(
        "routes",
        "`auto` against the best fixed route",
        "At most {worst_ratio}x the time; in {no_route_in_time:count} cases no route ends in time",
        "the-choice-of-route",
    ),
    Row(
        "unsteady",
        "One reduced trajectory",
        "{vs_pymor}x as fast as pyMOR in a batch, and {vs_pymor_alone}x alone",
        "equations-in-time",
    ),
    Row(
        "unsteady",
        "An inversion in time",
        "{inversion.seconds} s and {inversion.full_solves} full solves, an estimated {vs_full}x"
        " as fast as the exact route",
        "equations-in-time",
    ),
    Row(
        "unsteady",
        "Ten times the steps",
        "{time_growth}x the time and {memory_growth}x the memory",
        "equations-in-time",
    ),
    Row(
        "combustor_3d",
        "3-D combustor, one cold solve",
        "{unknowns} unknowns in {mid_range.seconds} s and {mid_range.gb} GB; {corner.seconds} s"
        " at the corner",
        "the-3-d-study",
    ),
    Row(
        "combustor_3d",
        "3-D combustor, a default inversion",
        "{invert.seconds} s, {invert.full_solves} full solves, {invert.memory_gb} GB of memory "
        "and {invert.disk_gb} GB of disk",
        "the-3-d-study",
    ),
    Row(
        "combustor_3d",
        "3-D combustor, the paper's study",
        "{study.seconds} s, {study.memory_gb} GB of memory and {study.disk_gb} GB of disk; mean"
        " output error {convergence.study.mean}",
        "the-3-d-study",
    ),
    Row(
        "partitioned_solve",
        "3-D combustor on two processes",
        "{two_processes}x as fast as one, with {memory_fraction:.2f} of its memory in each",
        "one-solve-on-two-processes",
    ),
    Row(
        "combustor_gpu",
        "3-D combustor on a GPU",
        "A cold solve in {gpu_solve.mid_range_seconds} s, or {gpu_solve.corner_seconds} s at the "
        "corner, after {gpu_solve.first_seconds} s for the first; a default inversion in "
        "{invert.seconds} s",
        "on-a-gpu",
    ),
    Row(
        "devices",
        "Small inversions with a GPU present",
        "The 2-D combustor in {combustor_2d.gpu_seconds} s, against {combustor_2d.cpu_seconds} s "
        "without; a curve fit in {curve_fit.gpu_seconds} s, against {curve_fit.cpu_seconds} s",
        "on-a-gpu",
    ),
    Row(
        "scaling",
        "Time per unknown, 0.1 to 8.5 million",
        "Varies by {solve_us_spread}x for a solve, and {reduce_us_spread}x for a reduction",
        "scaling",
    ),
    Row(
        "black_box", "Two workers, a 1 s simulator", "{two_workers}x as fast as one", "two-workers"
    ),
    Row(
        "scaling",
        "Two workers, a large reduction",
        "{two_workers}x as fast as one; {two_dask_workers}x on Dask",
        "two-workers",
    ),
    Row(
        "workers",
        "Two workers, chains and Hessians",
        "{chains.gain}x and {hessians.gain}x as fast as one",
        "two-workers",
    ),
    Row(
        "named_scalars",
        "Named scalars against one vector",
        "On the command line, 1,200 take {command_line.1200.ratio:.1f}x as long, and 8,175 take "
        "{command_line.8175.ratio:.1f}x",
        "named-scalars",
    ),
    Row(
        "ensemble",
        "Hundreds of unknowns in 2,000 runs",
        "A tuned ES-MDA has {error_vs_esmda:.1f}x our error; {worst_problem_vs_esmda:.1f}x on the "
        "worst problem, and {error_vs_esmda_500:.1f}x at 500 runs. It has "
        "{ratios.smoother.2000.median:.1f}x our smoother's. {within_stated_error:.0%} of stated "
        "errors hold. {large.unknowns} unknowns take {large.own_seconds} s and {large.gb} GB",
        "a-budget-of-runs",
    ),
    Row(
        "freyberg",
        "A PEST case: 8,175 parameters and 1,000 runs of MODFLOW 6",
        "Our share of the CPU time is {own_share:.0%}. The headwater forecast is "
        "{forecasts.headwater_20171130.ours.mean} ± {forecasts.headwater_20171130.ours.sd}, "
        "ES-MDA's {forecasts.headwater_20171130.esmda.mean} ± "
        "{forecasts.headwater_20171130.esmda.sd}, and the truth "
        "{forecasts.headwater_20171130.truth}",
        "a-pest-case",
    ),
    Row(
        "geothermal_accuracy",
        "Water and steam in rock",
        "With AUTOUGH2's water, within {worst_pressure_error_with_reference_water:.1%} of its "
        "pressures and {worst_enthalpy_error_with_reference_water:.1%} of its enthalpies; with the "
        "default water, {worst_pressure_error:.0%} and {worst_enthalpy_error:.0%}. The slice is "
        "within {slice_temperature_error} °C of Waiwera. A gradient costs "
        "{gradient_over_solve:.1f} solves, and {converged_fraction:.1%} of {draw_count} prior "
        "draws converge. {vs_darts:range} times as fast as open-DARTS",
        "water-and-steam-in-rock",
    ),
    Row(
        "geothermal_inversion",
        "A geothermal well test, with seven unknowns",
        "{well.cpu_seconds} CPU seconds, and {well.vs_best_peer:.0f}x the effective draws per "
        "second of the better of emcee and tinyDA. Means are within {well.mean_error:.2f} sd of "
        "the reference",
        "the-geothermal-well-test",
    ),
    Row(
        "read_tables",
        "Reading a million rows",
        "{table_seconds:range} s for a table, {output_seconds:range} s for an output",
        "reading-files",
    ),
]

HEADLINE_ROWS = [
    Row(
        "curve_fit",
        "A curve fit, 4,000 effective draws",
        "{details.vs_emcee_4000.ours.seconds} s, {vs_emcee_4000}x as fast as emcee at its best",
    ),
    Row(
        "combustor_inversion",
        "The combustor above, 10,000 effective draws",
        "{ours.seconds} s, {vs_pymor_emcee}x as fast as pyMOR with emcee at its best",
    ),
    Row(
        "black_box",
        "The same as a slow program",
        "{full_solves} runs, {vs_best_peer}x fewer than the best of emcee and tinyDA",
    ),
    Row(
        "poisson", "A field of 1,089 unknowns", "{vs_hippylib}x as fast as hIPPYlib's best sampler"
    ),
    Row(
        "combustor_3d",
        "A 3-D PDE with 8.5 million mesh unknowns",
        "{invert.seconds} s to a trusted answer",
    ),
    Row(
        "ensemble",
        "Forecasts from 2,000 runs without derivatives",
        "{error_vs_esmda:.1f}x as accurate as a tuned ensemble smoother",
    ),
    Row(
        "reliability",
        "Default inversions against references",
        "{trusted_fraction:.0%} of {inversions} trusted, {wrong_trusted} of them wrong",
    ),
]
