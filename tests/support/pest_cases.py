"""A small PEST case, whose model is linear in the transformed parameters (log10 k, r, log10 s)."""

import struct
import sys

import numpy as np

CONTROL = f"""pcf
* control data
restart estimation
5 5 1 0 1
1 1 single point
10.0 -3.0 0.3 0.03 10
10.0 10.0 0.001
0.1
50 0.005 4 4 0.005 4
1 1 1
* parameter groups
g relative 0.01 0.0 switch 2.0 parabolic
* parameter data
k log factor 10 0.1 1000 g 1.0 0.0 1
r none relative 2 -2 6 g 2.0 1.0 1
s log factor 0.1 0.01 1 g 1.0 0.0 1
k2 tied factor 100 1 200 g 1.0 0.0 1
b fixed factor 3 0 0 g -1.0 0.5 1
k2 k
* observation groups
head
* observation data
h1 6.5 2.0 head
h2 0.8 4.0 head
h3 -1.0 5.0 head
h4 99.0 0.0 head
q 0.0 0.0 head
* model command line
"{sys.executable}" -S model.py
* model input/output
model.tpl model.in
model.ins model.out
"""
MODEL = """from math import log10
k, r, s, k2, b = map(float, open("model.in"))
outputs = [log10(k) + r, log10(k2) + log10(s), r + b + 3 * log10(s), r - log10(k), k * s]
open("model.out", "w").write("".join(f"{value!r}\\n" for value in outputs))
"""
# h1 to h4 are OPERATOR @ (log10 k, r, log10 s) + INTERCEPT, after SCALE, OFFSET and the tie.
OPERATOR = np.array([[1.0, 2, 0], [1, 0, 1], [0, 2, 3], [-1, 2, 0]])
INTERCEPT = np.array([1.0, 1, -1.5, 1])
PRIOR_MEAN, PRIOR_SD = np.array([1.0, 2, -1]), np.array([1.0, 2, 0.5])
DATA, NOISE_SD = np.array([6.5, 0.8, -1.0]), np.array([0.5, 0.25, 0.2])


def write_case(directory, *extra_lines, replacements=(), files=(), control=CONTROL):
    """Write the case with `extra_lines` and `files`, and return the path of its control file."""
    for old, new in dict(replacements).items():
        assert old in control
        control = control.replace(old, new)
    contents = {
        "case.pst": control + "".join(f"{line}\n" for line in extra_lines),
        "model.py": MODEL,
        "model.tpl": "ptf ~\n" + "".join(f"~{n:24}~\n" for n in ("k", "r", "s", "k2", "b")),
        "model.ins": "pif ~\n" + "".join(f"l1 !{n}!\n" for n in ("h1", "h2", "h3", "h4", "q")),
        **dict(files),
    }
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / "case.pst"


def format_ascii_matrix(matrix, names):
    """Return a PEST matrix file of code 1."""
    rows = [" ".join(f"{value:.15E}" for value in row) for row in matrix]
    return "\n".join([f"{len(names)} {len(names)} 1", *rows, "* row and column names", *names, ""])


def format_binary_matrix(matrix, row_names, column_names, layout):
    """Return a binary matrix file of the `layout` "indexed", "coordinates" or "dense"."""
    row_count, column_count = np.shape(matrix)
    if layout == "dense":
        sizes = [0, -column_count, -column_count, *map(len, column_names)]
        return b"".join(
            [struct.pack(f"<{len(sizes)}i", *sizes), *map(str.encode, column_names)]
            + [
                struct.pack(f"<i{len(name)}s{column_count}d", len(name), name.encode(), *row)
                for name, row in zip(row_names, matrix, strict=True)
            ]
        )
    sign, widths = (-1, (12, 20)) if layout == "indexed" else (1, (200, 200))
    entries = [
        struct.pack("<id", j * row_count + i + 1, value)
        if layout == "indexed"
        else struct.pack("<iid", i, j, value)
        for (i, j), value in np.ndenumerate(matrix)
        if value
    ]
    names = [n.ljust(widths[0]) for n in column_names] + [n.ljust(widths[1]) for n in row_names]
    header = struct.pack("<3i", sign * column_count, sign * row_count, len(entries))
    return b"".join([header, *entries, *map(str.encode, names)])


def transform_parameters(k, r, s):
    """Return (log10 k, r, log10 s) along a last axis."""
    return np.stack([np.log10(k), r, np.log10(s)], axis=-1)
