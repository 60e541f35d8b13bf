"""The inversions of the geothermal well test and of the slice, beside their peers.

The part `well` is `measure_well` in `_geothermal_well.py`, and `slice_demo` is
`measure_slice_demo` in `_geothermal_slice.py`, and so on. Each takes the parsed arguments, and
returns its figures, which are printed under the part's name.
"""

import argparse
from importlib import import_module
from pathlib import Path

from _common import print_figures

PART_MODULES = {
    "well": "_geothermal_well",
    "slice_demo": "_geothermal_slice",
    "slice_approximate": "_geothermal_slice",
    "slice_trusted": "_geothermal_slice",
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PART_MODULES, default=list(PART_MODULES))
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' chains")
    return parser.parse_args()


def main():
    arguments, figures = parse_arguments(), {}
    for part in arguments.parts:
        figures[part] = getattr(import_module(PART_MODULES[part]), f"measure_{part}")(arguments)
    print_figures(**figures)


if __name__ == "__main__":
    main()
