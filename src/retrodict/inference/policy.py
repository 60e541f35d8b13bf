"""The thresholds that select a strategy, accept draws or trigger a warning.

A context carries one `Policy`, so a test can supply another. A number that only tunes an
algorithm, such as a batch size, stays beside that algorithm. A default is imported only if
a lower layer, which has no `Policy`, needs the same value.
"""

from dataclasses import dataclass

from retrodict.evaluation.audit import SIGNIFICANCE_LEVEL
from retrodict.probability.problem import MANY_UNKNOWNS, MAX_DENSE_UNKNOWNS


@dataclass(frozen=True)
class PlanningPolicy:
    """The problem sizes at which each method applies. A `dim` is a number of unknowns."""

    # For tempering in all directions, and for an emulator that is sampled without gradients.
    max_low_dim: int = 12
    # For the dense search for modes, if there are derivatives; and for an unlimited state basis.
    max_dense_search_dim: int = 16
    max_jacobian_dim: int = MANY_UNKNOWNS  # beyond it, adjoints are faster than dense Jacobians
    max_finite_difference_dim: int = 200
    max_dense_dim: int = MAX_DENSE_UNKNOWNS  # for any method with dense covariances
    max_emulated_dim: int = 200
    max_emulated_part_dim: int = 8  # of one black box, in a surrogate that is built part by part
    max_emulated_data_size: int = 100_000
    max_collapsed_dim: int = 20_000
    max_collapsed_jacobian_elements: int = 2**24
    max_centred_dim: int = 2000  # for a hierarchy's search, whose steps are dense
    # The data determine a child if, given its parents, they narrow its prior by this ratio.
    max_centred_sd_ratio: float = 0.6
    max_rival_energy: float = 15.0  # over the best mode's, within which another may have mass
    min_reducible_data_size: int = 10_000  # for a function of few unknowns
    max_network_size: int = 20_000  # unknowns or data, for a neural emulator
    max_network_rank: int = 160  # informed directions, likewise

    def is_low(self, dim: int) -> bool:
        """Return whether `dim` unknowns are few enough to be tempered in all directions."""
        return dim <= self.max_low_dim

    def get_dense_limit(self, has_gradient: bool) -> int:
        """Return the number of unknowns up to which dense Jacobians are the faster choice."""
        return self.max_jacobian_dim if has_gradient else self.max_finite_difference_dim


@dataclass(frozen=True)
class CostPolicy:
    """The times, in seconds, against which measured costs are compared."""

    emulator_overhead_seconds: float = 5.0  # in all
    emulator_jacobian_entry_seconds: float = 5e-5  # its algebra, for each entry of the Jacobian
    min_emulated_solve_seconds: float = 5e-4  # an emulator would be no faster than this
    quick_solve_seconds: float = 2e-4  # below it, 10⁵ further solves are affordable
    cheap_solve_seconds: float = 1e-3  # below it, more draws are validated
    slow_forecast_seconds: float = 5e-3  # from it, a forecast is interpolated
    network_solve_seconds: float = 3e-3  # from it, a neural emulator is considered
    network_overhead_seconds: float = 45.0  # to train and to sample one
    # Of the time of exact sampling, for a strategy that may yet fail validation.
    max_time_fraction: float = 0.85


@dataclass(frozen=True)
class ConvergencePolicy:
    """The limits within which a sampler's draws are accepted."""

    max_rhat: float = 1.01
    max_outlier_rhat: float = 1.02  # for 1% of the scalars, if there are over 100
    max_sd_error: float = 0.05  # the relative Monte Carlo error of a standard deviation
    max_divergent_fraction: float = 0.01  # of split HMC's trajectories, at the smallest step size
    min_weight_efficiency: float = 0.05  # the ESS of importance weights, over their number
    # Above this efficiency, a fitted proposal is likely faster than any local sampler.
    min_proposal_efficiency: float = 0.1


@dataclass(frozen=True)
class ValidationPolicy:
    """The test of a surrogate. An error is a standard deviation of Δ log-likelihood.

    It is also the shift of an estimate, in posterior standard deviations.
    """

    max_error: float = 0.05  # for its 95% bound
    max_tail_error: float = 0.5  # for the deviation of Δ from its mean, at points in the tails
    max_pilot_fraction: float = 0.85  # of `max_error`, for a surrogate to be worth sampling
    # For a correction by the full model: chosen automatically, and on request.
    max_auto_screening_error: float = 1.0
    max_requested_screening_error: float = 2.0
    # For the subspace in the pilot of joint reduction: without a correction, and with one.
    max_uncorrected_subspace_error: float = 0.08
    max_corrected_subspace_error: float = 1.0
    # For the correction of an emulator that HMC samples. Beyond the first, trajectories are
    # shortened, which rules out importance sampling. Beyond the second, there is no correction.
    max_full_trajectory_error: float = 1.2
    max_short_trajectory_error: float = 20.0
    max_hidden_mass: float = 0.05  # at the points that a neural emulator makes far too unlikely
    # In place of `max_tail_error`, for an emulator of a ridge, which only makes proposals. A chain
    # stays up to e^this times too long at a point, as the independence sampler's may.
    max_ridge_tail_error: float = 2.0
    draw_count: int = 16
    cheap_draw_count: int = 200  # if a solve is cheap
    wide_draw_count: int = 8  # from the posterior with half the likelihood's power
    cold_start_count: int = 6  # of the draws, which are solved without a warm start
    boundary_draw_count: int = 4  # next to failed runs of a black box

    def get_max_deviation(self, error: float) -> float:
        """Return the Δ over its mean from which a surrogate with `error` obstructs a correction."""
        return self.max_tail_error + 4 * error

    def get_screening_limit(self, is_requested: bool) -> float:
        """Return the largest error at which the full model may correct a surrogate's draws."""
        return self.max_requested_screening_error if is_requested else self.max_auto_screening_error


@dataclass(frozen=True)
class SecondMethodPolicy:
    """The search for posterior mass that the draws lack."""

    max_attempts: int = 4  # samplings, each with what the previous search found
    max_missing_mass: float = 0.01  # the posterior probability outside the sampled region
    max_missing_variance: float = 0.1  # relative to the draws' variance: 5% of a standard deviation
    # In the logarithm, between the particles and the draws in their region.
    max_evidence_gap: float = 0.7
    max_incomplete_evidence_gap: float = 2.0  # if the search was still finding modes
    max_resolved_dim: int = 4  # beyond it, no practical design resolves an emulator of the prior
    max_runs_per_unknown: int = 400  # for that emulator
    max_unresolved_runs_per_unknown: int = 10


@dataclass(frozen=True)
class SolverFailurePolicy:
    """The test of a built-in solver that has failed near the draws, at points around them.

    If it fails at 1% of such points, the test rejects it with a probability of 94%.
    """

    point_count: int = 600
    max_failure_count: int = 2


@dataclass(frozen=True)
class PrecisionPolicy:
    """How much further sampling a precise standard deviation is worth."""

    target_sd_error: float = 0.042  # below the limit, since the kurtosis is itself an estimate
    max_quick_ess: int = 30_000
    max_quick_solves: int = 200_000
    max_slow_ess: int = 1_600
    max_noise_attempts: int = 4  # samplings, for the noise's unknowns


@dataclass(frozen=True)
class DiscretisationPolicy:
    """Shifts of an estimate, in posterior standard deviations, that a discretisation causes."""

    max_shift: float = 0.1  # for default time steps
    max_preliminary_shift: float = 0.06  # leaves a margin for the distance from a fit to the draws
    target_shift: float = 0.04  # for which the next default steps are sized
    max_attempts: int = 4  # refinements after sampling
    warning_shift: float = 0.5  # for the user's own mesh and steps


@dataclass(frozen=True)
class ForecastPolicy:
    """The errors of an approximate forecast, in its posterior standard deviations."""

    max_error: float = 0.035  # which puts its 95% bound at 0.05
    max_tail_error: float = 0.05
    max_leave_one_out_error: float = 0.05


@dataclass(frozen=True)
class ApproximationPolicy:
    """The runs of an approximate answer, and the limits of its error estimate."""

    min_runs: int = 20
    default_runs: int = 1000
    max_runs: int = 5000  # the regression's time grows with their cube
    max_run_elements: int = 2**28  # runs times unknowns
    # Of the stated error to the standard error of the draws' mean, at which no more runs are made.
    max_final_error_ratio: float = 2.0
    min_final_batch_size: int = 25  # on which that error is measured
    min_spread_ratio: float = 0.75  # of an ensemble's sds to the expected ones: it has collapsed
    max_extrapolated_fraction: float = 0.25  # of the emulator's draws, for it to judge the error
    max_scatter: float = 2.0  # of a smoother's predictions, in units of the noise, without that
    error_factor: float = 1.4  # from a typical error to one that is seldom exceeded
    max_stated_error: float = 1.0  # in posterior standard deviations; beyond it none is stated
    trusted_ess: int = 400  # for which the cost of a trusted answer is estimated
    # The first answer of `invert`: its share of the expected solves, and its range of runs.
    first_answer_fraction: float = 0.15
    slow_solve_seconds: float = 2e-3  # from which a model too large to emulate gets one
    min_first_runs: int = 200
    max_first_runs: int = 3000
    # Between the answers that are saved during a run: of `invert`, and of an approximation alone.
    min_save_interval_seconds: float = 20.0
    min_batch_save_interval_seconds: float = 600.0
    max_save_fraction: float = 0.03  # of the time, for saving them


@dataclass(frozen=True)
class WarningPolicy:
    """The limits beyond which a result has a warning."""

    significance_level: float = SIGNIFICANCE_LEVEL  # of the chi-squared test of the fit
    # Of a forecast; among many entries, chance gives normal ones a kurtosis up to this.
    min_heavy_kurtosis: float = 9.0
    # From the mean to a bound, in standard deviations: 1.32 if half-normal, 1.73 if uniform.
    max_bound_distance: float = 1.5
    max_prior_shift: float = 4.0  # in prior standard deviations
    outlier_threshold: float = 5  # times the noise
    max_uninformed_cdf_gap: float = 0.1  # between the prior's and the posterior's distribution


@dataclass(frozen=True)
class Policy:
    """All thresholds of one run."""

    planning: PlanningPolicy = PlanningPolicy()
    costs: CostPolicy = CostPolicy()
    convergence: ConvergencePolicy = ConvergencePolicy()
    validation: ValidationPolicy = ValidationPolicy()
    second_method: SecondMethodPolicy = SecondMethodPolicy()
    solver_failures: SolverFailurePolicy = SolverFailurePolicy()
    precision: PrecisionPolicy = PrecisionPolicy()
    discretisation: DiscretisationPolicy = DiscretisationPolicy()
    forecasts: ForecastPolicy = ForecastPolicy()
    approximation: ApproximationPolicy = ApproximationPolicy()
    warnings: WarningPolicy = WarningPolicy()
