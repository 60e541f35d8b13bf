"""Check that default runs are right or untrusted, against references that share no code with them.

The parts are seeded random problems in five variants, seeded statements of each prior and
likelihood, seeded nonlinear problems with a field, NIST's nonlinear regression sets, and the 2-D
combustor. Each case prints one line, and the last line has the figures as JSON. To debug a case,
`build_case(seed, variant)`, `build_statement_case(seed, variant)`, `build_field_case(seed,
variant)` or `build_nist_case(name)` returns its `rd.Problem` and its reference. The suite then
calls `rd.invert(case.problem, seed=seed, max_seconds=60)`.
"""

import argparse
import json
from pathlib import Path

from _reliability_cases import VARIANTS, build_case
from _reliability_families import FAMILIES, get_family
from _reliability_fields import FIELD_FAMILIES, FIELD_VARIANTS, build_field_case, get_field_family
from _reliability_judge import summarise_records
from _reliability_nist import NIST_DIRECTORY, NIST_MODELS
from _reliability_statements import (
    STATEMENT_FAMILIES,
    STATEMENT_VARIANTS,
    build_statement_case,
    get_statement_family,
)
from _reliability_tasks import TASK_RUNNERS, Task, build_nist_case
from _reliability_workers import run_tasks

__all__ = ["build_case", "build_field_case", "build_nist_case", "build_statement_case"]

# The combustor is run for its solve count, and each solve of the program starts an interpreter.
MIN_COMBUSTOR_SECONDS = 600.0


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0, help="also the seed for NIST's sets")
    parser.add_argument("--count", type=int, default=207, help="number of consecutive seeds")
    parser.add_argument("--statement-count", type=int, default=40, help="the same, for statements")
    parser.add_argument("--field-count", type=int, default=8, help="the same, for fields")
    parser.add_argument("--seeds", type=int, nargs="+", help="seeds to run instead of a range")
    choices = {
        "--parts": TASK_RUNNERS,
        "--variants": VARIANTS,
        "--families": FAMILIES | STATEMENT_FAMILIES | FIELD_FAMILIES,
    }
    choices |= {"--nist-sets": NIST_MODELS, "--nist-variants": ("best_fit", "invert")}
    for option, names in choices.items():
        parser.add_argument(option, nargs="+", choices=list(names), default=list(names))
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--max-seconds", type=float, default=60.0, help="for each inversion")
    parser.add_argument("--results", type=Path, help="JSONL file to append to and resume from")
    parser.add_argument("--summarise", type=Path, help="print a JSONL file's failures and figures")
    options = parser.parse_args(arguments)
    if options.processes < 1:
        parser.error(f"--processes must be at least 1, not {options.processes}")
    if options.summarise and not options.summarise.is_file():
        parser.error(f"--summarise: {options.summarise} is not a file")
    return options


def build_tasks(options: argparse.Namespace) -> list[Task]:
    """Return the tasks ordered by problem, so that any prefix samples all variants and families."""
    tasks, first_seed, max_seconds = [], options.first_seed, options.max_seconds
    seeded_parts = [
        ("random", options.count, get_family, VARIANTS),
        ("statements", options.statement_count, get_statement_family, STATEMENT_VARIANTS),
        ("fields", options.field_count, get_field_family, FIELD_VARIANTS),
    ]
    for part, count, get_part_family, variants in seeded_parts:
        tasks += [
            Task(part, seed, get_part_family(seed), variant, seed, max_seconds)
            for seed in options.seeds or range(first_seed, first_seed + count)
            if part in options.parts and get_part_family(seed) in options.families
            for variant in options.variants
            if variant in variants
        ]
    if "nist" in options.parts and not NIST_DIRECTORY.is_dir():
        print(f"Skipped the NIST sets: {NIST_DIRECTORY} is missing.")
    elif "nist" in options.parts:
        tasks += [
            Task("nist", name, "nist", variant, first_seed, max_seconds)
            for name in options.nist_sets
            for variant in options.nist_variants
        ]
    if "combustor" in options.parts:
        seconds = max(max_seconds, MIN_COMBUSTOR_SECONDS)
        tasks += [
            Task("combustor", "combustor", "combustor", variant, first_seed, seconds)
            for variant in ("equations", "program")
        ]
    return tasks


def get_case_key(record: dict) -> tuple:
    return record["part"], record["problem"], record["variant"], record["seed"]


def read_records(path: Path | None) -> list[dict]:
    """Return the records in the JSONL file `path`, without any line that a kill truncated."""
    records = []
    for line in path.read_text().splitlines() if path and path.exists() else []:
        try:
            records.append(json.loads(line))
        except json.JSONDecodeError:
            continue
    return records


def append_record(path: Path, record: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        separator = "" if file.read(1) in (b"", b"\n") else "\n"
        file.write(f"{separator}{json.dumps(record)}\n".encode())


def format_record(record: dict) -> str:
    errors = ""
    if "mean_error" in record:
        errors = f"mean {record['mean_error']:.2f} sd {record['sd_error']:.0%}"
    remarks = [f"CRASH: {record['crash']}"] if "crash" in record else []
    if record.get("sd_not_estimable"):
        remarks.append(f"sd not estimable: {', '.join(record['sd_not_estimable'])}")
    remarks = " ".join(" ".join([*remarks, record.get("reason") or ""]).split())
    return (
        f"{record['problem']:<9} {record['family']:<12} {record['variant']:<12} "
        f"{record['verdict']:<9} {errors:<17} {record['seconds']:5.1f} s "
        f"{record.get('full_solves') or 0:>8} solves "
        f"{record.get('route') or '-'}/{record.get('method') or '-'} "
        f"[{record.get('description', '')}] {remarks[:240]}"
    ).rstrip()


def run_suite(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    if options.summarise:
        records = read_records(options.summarise)
        for record in records:
            is_success = record["verdict"] in ("right", "certified") and "crash" not in record
            if not is_success or record.get("is_wrong_strict"):
                print(format_record(record))
    else:
        tasks = {get_case_key(task._asdict()): task for task in build_tasks(options)}
        stored_records = read_records(options.results)
        records = [record for record in stored_records if tasks.pop(get_case_key(record), None)]
        for record in run_tasks(tasks.values(), options.processes):
            records.append(record)
            if options.results:
                append_record(options.results, record)
            print(format_record(record), flush=True)
    print(json.dumps(summarise_records(records)))


if __name__ == "__main__":
    run_suite()
