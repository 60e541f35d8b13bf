"""Seeds and entry points with which `fuzz_parsers.py` fuzzes PEST's control and matrix files."""

import struct
import tempfile
from pathlib import Path

from retrodict.project.pest.covariances import read_covariance
from retrodict.project.pest.reader import read_pest_problem

COVARIANCE = b"2 2 1\n1 0.5\n0.5 2\n* row and column names\nk\nr\n"
UNCERTAINTY = (
    b"START STANDARD_DEVIATION\nstd_multiplier 2\nh1 1\nh2 2\nEND STANDARD_DEVIATION\n"
    b"START COVARIANCE_MATRIX\nfile a.cov\nvariance_multiplier 2\nEND COVARIANCE_MATRIX\n"
)
MODEL_FILES = {
    "a.tpl": b"ptf ~\n~k          ~ ~r          ~ ~t          ~\n",
    "a.ins": b"pif ~\nl1 !h1! !h2!\n",
    "a.cov": COVARIANCE,
    "a.unc": UNCERTAINTY,
}
MODEL_SECTIONS = b"* model command line\nmodel\n* model input/output\na.tpl a.in\na.ins a.out\n"
CONTROL = (
    b"pcf\n* control data\nrestart estimation\n3 2 1 1 1\n1 1 single point\n* parameter data\n"
    b"k log factor 1 0.1 10 g 1 0 1\nr none relative 0 -1 1 g 2 1 1\n"
    b"t tied factor 2 1 3 g 1 0 1\nt k\n* observation data\nh1 1 2 g\nh2 3 4 l_g\n"
    b"* prior information\np 1 * log(k) - 2 * r\n& = 1 1 g\n" + MODEL_SECTIONS
)
EXTERNAL_CONTROL = (
    b"pcf\n* control data keyword\nforecasts h2\n* parameter data external\n0.csv sep=,\n"
    b"* observation data external\n1.csv sep w missing_values -\n" + MODEL_SECTIONS
)
# A form feed begins another file: 0.csv, 1.csv and so on.
CONTROL_SEEDS = {
    "covariances": CONTROL + b"++parcov(a.cov) obscov(a.unc) enforce_tied_bounds(true)\n",
    "ensemble": CONTROL + b"++ies_par_en(0.csv)\n\fname,k,r\n0,1,0\n1,2,0.5\n2,3,-1\n",
    "external": EXTERNAL_CONTROL
    + b"\fname,transform,value,lower_bound,upper_bound,standard_deviation,mean\n"
    b"k,log,1,0.1,10,0.5,2\nr,none,0,-1,1,,\nt,fixed,1,0,0,,\n"
    b"\fname value weight group less_than greater_than\nh1 1 2 g 3 1\nh2 - 0 g - -\n",
}
MATRIX_SUFFIXES = (".cov", ".unc", ".csv", ".jcb")  # the first byte of an input selects one
MATRIX_SEEDS = {
    "ascii": b"\0" + COVARIANCE,
    "uncertainty": b"\1" + UNCERTAINTY,
    "csv": b"\2,k,r\nk,1,0\nr,0,1\n",
    "indexed": b"\3" + struct.pack("<4id", -1, -1, 1, 1, 2.0) + b"k".ljust(12) + b"k".ljust(20),
    "coordinates": b"\3" + struct.pack("<5id", 1, 1, 1, 0, 0, 2.0) + b"k".ljust(200) * 2,
    "dense": b"\3" + struct.pack("<4icicd", 0, -1, -1, 1, b"k", 1, b"k", 2.0),
}


def _write_files(directory: str, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        Path(directory, name).write_bytes(content)


def read_control_bytes(data: bytes) -> None:
    if b".." in data or b"\\" in data or data.replace(b"input/output", b"").count(b"/"):
        return  # a path must not lead out of the temporary directory
    control, *tables = data.split(b"\f", 3)
    with tempfile.TemporaryDirectory() as directory:
        files = {f"{index}.csv": table for index, table in enumerate(tables)}
        _write_files(directory, MODEL_FILES | files | {"a.pst": control})
        read_pest_problem(Path(directory, "a.pst"), None)


def read_matrix_bytes(data: bytes) -> None:
    name = "b" + MATRIX_SUFFIXES[sum(data[:1]) % len(MATRIX_SUFFIXES)]
    if name == "b.unc" and (b".." in data or b"\\" in data or b"/" in data):
        return
    with tempfile.TemporaryDirectory() as directory:
        _write_files(directory, {"a.cov": COVARIANCE, name: data[1:]})
        read_covariance(Path(directory, name), name)
