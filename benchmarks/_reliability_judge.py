"""Compare a result's summary with a reference, and aggregate the records of many cases."""

from collections import defaultdict

import numpy as np
from _reliability_quadrature import QUANTILE_LEVELS

MAX_MEAN_ERROR, MAX_SD_ERROR = 0.25, 0.2
# For each quantile: its level, and the tolerance in reference probability. The tolerances are
# about four Monte Carlo standard errors at 400 effective draws.
QUANTILE_TOLERANCES = {"q05": (0.05, 0.04), "q50": (0.5, 0.1), "q95": (0.95, 0.04)}


def get_statistic(summary: dict, label: str, statistic: str) -> float:
    """Return `statistic` of the scalar `label`, such as `k` or `theta[3]`; inf if it is null."""
    name, _, index = label.rstrip("]").partition("[")
    value = summary["parameters"][name][statistic]
    value = value[int(index)] if index else value
    return float(value) if value is not None and np.isfinite(value) else np.inf


def compute_quantile_error(summary: dict, label: str, expected: dict) -> float:
    """Return the largest error of the quantiles of `label`, as a multiple of its tolerance."""
    errors = []
    for statistic, (level, tolerance) in QUANTILE_TOLERANCES.items():
        quantile = get_statistic(summary, label, statistic)
        probability = np.interp(quantile, expected["quantiles"], QUANTILE_LEVELS)
        errors.append(float(abs(probability - level) / tolerance))
    return max(errors)


def judge_summary(summary: dict, reference: dict | None) -> dict:
    """Return the `verdict` on a result (right, wrong, untrusted or unchecked), with its errors.

    A scalar in `summary["sd_not_estimable"]` is judged by its mean and quantiles, and any other by
    its mean and sd. `is_wrong_strict` judges every sd.
    """
    if not summary["trusted"]:
        return {"verdict": "untrusted", "reason": summary["reason"]}
    if not (reference and reference["is_converged"]):
        return {"verdict": "unchecked", "reason": "There is no converged reference."}
    mean_errors, sd_errors, exempt_kurtoses, violations = [], [], {}, []
    for label, expected in reference["scalars"].items():
        mean_error = (get_statistic(summary, label, "mean") - expected["mean"]) / expected["sd"]
        sd_error = get_statistic(summary, label, "sd") / expected["sd"] - 1
        mean_errors.append(abs(mean_error))
        sd_errors.append(abs(sd_error))
        if abs(mean_error) > MAX_MEAN_ERROR:
            violations.append(f"mean of {label} {mean_error:+.2f} sd")
        if label in (summary.get("sd_not_estimable") or ()):
            exempt_kurtoses[label] = expected["kurtosis"]
            if (quantile_error := compute_quantile_error(summary, label, expected)) > 1:
                violations.append(f"quantile of {label} at {quantile_error:.1f} tolerances")
        elif abs(sd_error) > MAX_SD_ERROR:
            violations.append(
                f"sd of {label} {sd_error:+.0%} (kurtosis {expected['kurtosis']:.0f})"
            )
    return {
        "verdict": "wrong" if violations else "right",
        "reason": "; ".join(violations),
        "is_wrong_strict": bool(violations) or max(sd_errors) > MAX_SD_ERROR,
        "mean_error": max(mean_errors),
        "sd_error": max(sd_errors),
        "sd_not_estimable": exempt_kurtoses,  # the reference kurtosis of each such scalar
    }


def compute_trusted_fraction(records: list[dict]) -> float | None:
    is_trusted = [record["verdict"] in ("right", "wrong", "unchecked") for record in records]
    return round(float(np.mean(is_trusted)), 4) if records else None


def compute_trusted_fractions(records: list[dict], key: str) -> dict:
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return {name: compute_trusted_fraction(group) for name, group in groups.items()}


def count_verdicts(records: list[dict], *verdicts: str) -> int:
    return sum(record["verdict"] in verdicts for record in records)


def summarise_records(records: list[dict]) -> dict:
    """Return the suite's figures. `trusted_fraction` covers all but the combustor."""
    seeded_parts = "random", "statements", "fields"
    random_records = [record for record in records if record["part"] in seeded_parts]
    nist_records = [record for record in records if record["part"] == "nist"]
    fits = [record for record in nist_records if record["variant"] == "best_fit"]
    nist_inversions = [record for record in nist_records if record["variant"] == "invert"]
    inversions = random_records + nist_inversions
    return {
        "inversions": len(inversions),
        "wrong_trusted": count_verdicts(inversions, "wrong"),
        "wrong_trusted_strict": sum(record.get("is_wrong_strict", False) for record in inversions),
        "sd_not_estimable": sum(bool(record.get("sd_not_estimable")) for record in inversions),
        "unchecked": count_verdicts(inversions, "unchecked"),
        "crashes": sum("crash" in record for record in records),
        "trusted_fraction": compute_trusted_fraction(inversions),
        "trusted_fraction_by_variant": compute_trusted_fractions(random_records, "variant"),
        "trusted_fraction_by_family": compute_trusted_fractions(inversions, "family"),
        "best_fit_certified": count_verdicts(fits, "certified"),
        "nist_sets": len({record["problem"] for record in nist_records}),
        "nist_trusted": count_verdicts(nist_inversions, "right", "wrong", "unchecked"),
        "nist_right": count_verdicts(nist_inversions, "right"),
        "combustor_full_solves": {
            record["variant"]: record["full_solves"] if record["verdict"] == "unchecked" else None
            for record in records
            if record["part"] == "combustor"
        },
        "seconds": round(sum(record["seconds"] for record in records)),
    }
