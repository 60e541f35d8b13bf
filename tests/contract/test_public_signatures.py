"""Every callable in the manual of 0.5.0 still takes its arguments, with the same defaults."""

import inspect
import json
from functools import reduce
from pathlib import Path

import retrodict as rd

# By name, the arguments as "name" or "name=default", followed by "*" if keyword-only.
# A class that only the library constructs has none. The changelog has `Time`'s new default.
RELEASED_SIGNATURES = Path(__file__).parents[1] / "stored" / "version1" / "signatures.json"


def find_differences(path, released_arguments):
    function = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), rd)
    if function is None:
        return [f"{path} is missing"]
    if not released_arguments:
        return []
    parameters = {k: v for k, v in inspect.signature(function).parameters.items() if k != "self"}
    differences = []
    for index, argument in enumerate(released_arguments):
        name, _, default = argument.removesuffix("*").partition("=")
        is_in_position = argument.endswith("*") or list(parameters)[index : index + 1] == [name]
        if not (name in parameters and is_in_position):
            differences.append(f"{path} has lost {name}")
        elif default and repr(parameters[name].default) != default:
            differences.append(f"{path} has another default for {name}")
    return differences


def test_the_released_signatures_still_hold():
    signatures = json.loads(RELEASED_SIGNATURES.read_text(encoding="utf-8"))
    assert {"invert", "fem.pde", "Result.save"} <= signatures.keys()
    assert not [text for item in signatures.items() for text in find_differences(*item)]
