"""The options of PEST++: which are used, which are ignored, and which are refused."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from retrodict.errors import format_suggestion
from retrodict.project.pest.lines import Line, parse_number

ALIASES = {
    "predictions": "forecasts",
    "parameter_covariance": "parcov",
    "parcov_filename": "parcov",
    "observation_covariance": "obscov",
    "obscov_filename": "obscov",
    "ies_par_en": "ies_parameter_ensemble",
    "ies_obs_en": "ies_observation_ensemble",
    "ies_weight_en": "ies_weight_ensemble",
    "ies_weights_en": "ies_weight_ensemble",
    "ies_weights_ensemble": "ies_weight_ensemble",
}
USED_OPTIONS = frozenset(
    """
    additional_ins_delimiters check_tplins enforce_tied_bounds fill_tpl_zeros forecasts
    forgive_unknown_args ies_csv_by_reals ies_enforce_bounds ies_parameter_ensemble obscov
    overdue_giveup_minutes par_sigma_range parcov pestmode tie_by_group tpl_force_decimal
    """.split()  # noqa: SIM905
)
_NOISE_ADVICE = "Give the noise as weights, as a standard_deviation column or as obscov"
_CYCLE_REASON = "assimilates data in cycles. Give a model that runs the whole period"
REFUSED_OPTIONS = {
    "ies_observation_ensemble": f"replaces the noise by realisations. {_NOISE_ADVICE}",
    "ies_weight_ensemble": f"gives each realisation its own weights. {_NOISE_ADVICE}",
    "ies_phi_factor_file": f"rescales the weights by the residuals. {_NOISE_ADVICE}",
    "da_parameter_cycle_table": _CYCLE_REASON,
    "da_observation_cycle_table": _CYCLE_REASON,
    "da_weight_cycle_table": _CYCLE_REASON,
}
REFUSED_FLAGS = {
    "ies_drop_conflicts": "drops the data that the prior does not reach. Find those with "
    "`retrodict check --prior`, give them zero weight",
}
# These control an algorithm, its reports or its run manager, or belong to another program.
IGNORED_PREFIXES = (
    *("da_", "de_", "debug_", "glm_", "gsa_", "mou_", "opt_", "panther_", "sqp_", "sweep_"),
    *("ies_autoadaloc", "ies_debug_", "ies_localiz", "ies_mda_", "ies_multimodal_"),
    *("ies_reinflate_", "ies_restart_"),
)
IGNORED_OPTIONS = frozenset(
    """
    noptmax relparmax facparmax facorig phiredstp nphistp nphinored relparstp nrelpar noptswitch
    splitswh phiredswh svdmode maxsing eigthresh eigwrite rstfle precis npar nobs npargp nprior
    nobsgp ntplfle ninsfle numcom jacfile messfile rlambda1 rlamfac phiratsuf phiredlam numlam
    jacupdate lamforgive derforgive icov icor ieig
    phimlim phimaccept fracphim wfinit wfmin wfmax wffac wftol iregadj max_reg_iter
    max_n_super super_eigthresh super_eigthres super_relparmax max_super_frz_iter n_iter_base
    n_iter_super svd_pack lambdas lambda_scale_fac iteration_summary der_forgive uncertainty
    base_jacobian base_jacobian_filename hotstart_resfile jac_scale upgrade_augment upgrade_bounds
    auto_norm mat_inv global_opt moea_name parse_only
    max_run_fail overdue_resched_fac overdue_giveup_fac yamr_poll_interval condor_submit_file
    num_tpl_ins_threads save_all_runs save_binary save_dense ensemble_output_precision random_seed
    rand_seed
    ies_num_reals ies_use_approx ies_use_approximate_solution ies_lambda_mults ies_init_lam
    ies_initial_lambda ies_subset_size ies_subset_how ies_reg_factor ies_reg_fac ies_verbose_level
    ies_use_prior_scaling ies_bad_phi ies_bad_phi_sigma ies_include_base ies_add_base
    ies_use_empirical_prior ies_group_draws ies_save_binary ies_accept_phi_fac ies_lambda_inc_fac
    ies_lambda_dec_fac ies_save_lambda_en ies_save_lambda_ensembles ies_num_threads
    ies_enforce_chglim ies_center_on ies_no_noise ies_save_rescov ies_pdc_sigma_distance
    ies_use_mda ies_loc_type ies_upgrades_in_memory ies_ordered_binary ies_phi_factors_by_real
    ies_n_iter_mean ies_n_iter_reinflate ies_update_by_reals ies_run_realname
    ies_use_phi_lambda_iters
    """.split()  # noqa: SIM905
)
_ASSIGNMENT = re.compile(r"[\s+,;]*+(\w++)\s*+\(((?>(?:\"[^\"]*+\"|[^)])*))\)")
_KEYWORD = re.compile(r"[+\s]*+(\w++)(?:=|\s++=\s++|\s++)(.+)")


class Option(NamedTuple):
    """An option's lower-case `name` as typed, and its `value` without quotes."""

    name: str
    value: str
    line: Line

    def parse_flag(self) -> bool:
        """Return the value, which is true, false or a number."""
        flags = {"true": True, "t": True, "false": False, "f": False}
        if (flag := flags.get(self.value.lower().strip("."))) is not None:
            return flag
        if not (number := parse_number(self.value)).is_integer():
            raise self.line.build_error(
                f"{self.name} must be true or false, not {self.value!r:.80}."
            )
        return bool(number)


def parse_options(line: Line) -> Iterator[Option]:
    """Yield the options of a line `++name(value) ...`, or that of a keyword line `name value`."""
    text = line.strip_comment()
    if not text.strip("+ \t") or text.lstrip("+ \t").startswith("#"):
        return
    if not (text.startswith("++") or "(" in text.split()[0]):
        if not (match := _KEYWORD.fullmatch(text)):
            raise line.build_error(f"expected an option and its value, not {text!r:.120}.")
        yield _build_option(match, line)
        return
    position = 0
    while match := _ASSIGNMENT.match(text, position):
        yield _build_option(match, line)
        position = match.end()
    if (rest := text[position:].strip()) and not rest.startswith("#"):
        raise line.build_error(f"expected name(value), not {rest!r:.120}.")


def _build_option(match: re.Match[str], line: Line) -> Option:
    """Return the option whose name and value are the groups of `match`."""
    return Option(match[1].lower(), match[2].replace('"', "").strip().strip("'"), line)


class Options:
    """The used ones of `options` by their main names, and the `ignored_names` of the others.

    Raises `InputError` for an option that is refused, unknown, or has two values.
    """

    def __init__(self, options: list[Option]) -> None:
        self._used: dict[str, Option] = {}
        ignored, unknown = dict[str, None](), list[Option]()
        for option in options:
            name = _find_main_name(option.name)
            _reject_option(name, option)
            if name in USED_OPTIONS and option.value:
                if (earlier := self._used.setdefault(name, option)).value != option.value:
                    raise option.line.build_error(
                        f"{option.name} already has the value {earlier.value!r:.80}, from line "
                        f"{earlier.line.number}."
                    )
            else:
                ignored[option.name] = None
                if not (name in _KNOWN_NAMES or name.startswith(IGNORED_PREFIXES)):
                    unknown.append(option)
        self.ignored_names = list(ignored)
        if unknown and not self.get_flag("forgive_unknown_args"):
            name, _, line = unknown[0]
            raise line.build_error(
                f"unknown option {name!r:.80}.{format_suggestion(name[:80], sorted(_KNOWN_NAMES))} "
                "With forgive_unknown_args(true), it is ignored."
            )

    def get_option(self, name: str) -> Option | None:
        """Return the used option `name`, or None if the control file lacks it."""
        return self._used.get(name)

    def get_text(self, name: str, default: str = "") -> str:
        """Return the value of the used option `name`."""
        return self._used[name].value if name in self._used else default

    def get_flag(self, name: str, default: bool = False) -> bool:
        """Return the Boolean value of the used option `name`."""
        return self._used[name].parse_flag() if name in self._used else default

    def get_positive_number(self, name: str) -> float | None:
        """Return the value of the used option `name`, or None if the control file lacks it."""
        option = self._used.get(name)
        return option and option.line.parse_positive_number(option.value, option.name)


_KNOWN_NAMES = {*ALIASES, *USED_OPTIONS, *REFUSED_OPTIONS, *REFUSED_FLAGS, *IGNORED_OPTIONS}


def _find_main_name(name: str) -> str:
    """Return the main name of an option. PESTPP-DA has those of PESTPP-IES with its own prefix."""
    if name.startswith("da_") and (ies_name := f"ies_{name[3:]}") in _KNOWN_NAMES:
        name = ies_name
    return ALIASES.get(name, name)


def _reject_option(name: str, option: Option) -> None:
    """Raise `InputError` if `option`, whose main name is `name`, would change the posterior."""
    reason = REFUSED_OPTIONS.get(name) if option.value else None
    if name in REFUSED_FLAGS and option.parse_flag():
        reason = REFUSED_FLAGS[name]
    if reason:
        raise option.line.build_error(
            f"{option.name} is not supported, and would change the answer: it {reason}, and "
            "remove the option."
        )
