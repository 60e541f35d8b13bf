"""Coverage-guided fuzzing of the parsers: only `InputError` may come out, and nothing may hang.

    python benchmarks/fuzz_parsers.py [TARGET] --seconds 600

Without a target, each one runs in turn. It needs atheris, from the `bench` extra, and so Linux.
An input that fails is saved under out/benchmarks/fuzz, and `--replay FILE` runs it again.
"""

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

FAILURE_DIRECTORY = Path(__file__).resolve().parent.parent / "out" / "benchmarks" / "fuzz"
HANG_SECONDS = 10
MAX_INPUT_BYTES = 8192
# For each target: the module with its seeds and its entry point, the names of those, and the
# packages whose coverage guides the search.
TARGETS = {
    "table": ("_fuzz_text", "TABLE_SEEDS", "read_table_bytes", "tabular inputs"),
    "output": ("_fuzz_text", "OUTPUT_SEEDS", "read_output_bytes", "tabular models.external"),
    "template": ("_fuzz_text", "TEMPLATE_SEEDS", "fill_template_bytes", "models.external"),
    "control": ("_fuzz_control", "CONTROL_SEEDS", "read_control_bytes", "project.pest"),
    "matrix": ("_fuzz_control", "MATRIX_SEEDS", "read_matrix_bytes", "project.pest"),
    "mesh": ("_fuzz_mesh", "SEEDS", "read_mesh_bytes", "fem"),
}


def load_target(target: str) -> tuple[dict[str, bytes], Callable[[bytes], None]]:
    """Return the seeds of `target`, and a function that raises only if an input shows a defect."""
    from retrodict import InputError

    module_name, seeds_name, function_name, _ = TARGETS[target]
    module = importlib.import_module(module_name)
    parse = getattr(module, function_name)
    warnings.simplefilter("error", RuntimeWarning)

    def test_input(data: bytes) -> None:
        try:
            parse(data)
        except InputError:
            return

    return getattr(module, seeds_name), test_input


def run_fuzzer(target: str, seconds: int, corpus: Path) -> None:
    """Run libFuzzer, which ends the process."""
    import atheris

    seeds, test_input = load_target(target)
    for name, content in seeds.items():
        (corpus / name).write_bytes(content)
        test_input(content)  # imports everything that the parser needs
    packages = tuple(f"retrodict.{name}" for name in TARGETS[target][3].split())
    for name, module in list(sys.modules.items()):
        if name.startswith(packages):
            for function in list_functions(module):
                atheris.instrument_func(function)
    options = {
        "max_total_time": seconds,
        "timeout": HANG_SECONDS,
        "max_len": MAX_INPUT_BYTES,
        "artifact_prefix": FAILURE_DIRECTORY / f"{target}-",
        "print_final_stats": 1,
    }
    flags = [f"-{key}={value}" for key, value in options.items()]
    atheris.Setup([sys.argv[0], str(corpus), *flags], atheris.instrument_func(test_input))
    atheris.Fuzz()


def list_functions(module: object) -> list[Callable[..., object]]:
    """Return the functions and methods that `module` defines."""
    members = list(vars(module).values())
    members += [m for c in members if isinstance(c, type) for m in vars(c).values()]
    unwrapped = [getattr(member, "__wrapped__", member) for member in members]
    return [
        function
        for function in unwrapped
        if getattr(getattr(function, "__code__", None), "co_filename", "") == module.__file__
    ]


def measure_target(target: str, seconds: int) -> dict[str, object]:
    """Fuzz `target` in a child process, and return its counts."""
    FAILURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        command = [sys.executable, __file__, target, f"--seconds={seconds}", f"--corpus={corpus}"]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    log = child.stderr
    if child.returncode:
        print(log[-1500:], child.stdout[-3000:], file=sys.stderr)
    counts = re.findall(r"number_of_executed_units: (\d+)", log) or [0]
    edges = re.findall(r" cov: (\d+)", log) or [0]
    return {
        "seconds": seconds,
        "inputs": int(counts[-1]),
        "edges": int(edges[-1]),
        "passed": child.returncode == 0,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--replay", type=Path, help="run this saved input of the target")
    parser.add_argument("--corpus", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.replay:
        load_target(arguments.target)[1](arguments.replay.read_bytes())
        return 0
    if arguments.corpus:
        run_fuzzer(arguments.target, arguments.seconds, arguments.corpus)
    targets = [arguments.target] if arguments.target else TARGETS
    figures = {target: measure_target(target, arguments.seconds) for target in targets}
    print(json.dumps(figures))
    return int(not all(figure["passed"] for figure in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
