"""PEST's matrix files and uncertainty files."""

import numpy as np
import pytest
from paths import DATA_DIRECTORY, needs_reference_data
from pest_cases import format_ascii_matrix, format_binary_matrix

from retrodict import InputError
from retrodict.project.pest.covariances import read_covariance
from retrodict.project.pest.matrices import read_matrix

MATRIX = np.array([[1.5, 0, -2e-120], [0, 4, 5]])
NAMES = "* row names\nA\nb\n* column names\nx\nY\nz\n"
COVARIANCE = np.array([[4.0, 1], [1, 9]])
INDEXED = format_binary_matrix(MATRIX, "Ab", "xYz", "indexed")


def write_file(directory, name, content):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.mat", "2 3 2\n1.5 0 -2e-120\n0 4 5\n" + NAMES),
        ("a.mat", "\ufeff2, 3, 2\r\n 1.5D0 0.0E+00-2.0-120\r\n\r\n0\t4\r\n5\r\n" + NAMES.upper()),
        ("a.csv", 'name,x,"Y",z\nA,1.5,0,-2e-120\nb,0,4,5,\n,,,\n'),
        ("a.csv", "sep=\t\n\tx\tY\tz\nA\t1.5\t0\t−2e-120\nb\t0\t4\t5\n"),
        ("a.JCO", INDEXED),
        ("a.jcb", format_binary_matrix(MATRIX, "Ab", "xYz", "coordinates")),
        ("a.bin", format_binary_matrix(MATRIX, "Ab", "xYz", "dense")),
    ],
    ids=range(7),
)
def test_each_format_gives_the_matrix(tmp_path, name, content):
    matrix = read_matrix(write_file(tmp_path, name, content), name)
    np.testing.assert_array_equal(matrix.build_dense(name), MATRIX)
    assert matrix[1:] == (["a", "b"], ["x", "y", "z"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.cov", "", "a.cov is empty"),
        ("a.cov", "1.5 2\n2 5\n", "line 1: a PEST matrix file begins"),
        ("a.cov", "2 3 1\n", "line 1: a matrix of code 1 cannot be 2 × 3"),
        ("a.cov", "999999999 999999999 2\n1\n", "but the file has 1"),
        ("a.cov", "2 3 2\n1 2 3\n4 x 6\n" + NAMES, "line 3: 'x' is not a finite"),
        ("a.cov", "2 3 2\n1 2 3\n4 5 6\n" + NAMES[:-2], "line 7: 3 names must follow"),
        ("a.cov", "2 2 -1\n1 2\n* row and column names\na\nA\n", "two rows with the name 'a'"),
        ("a.cov", "2 2 -1\n1 2\n", "no line '\\* row and column names'"),
        ("a.jcb", INDEXED, "'a' names a row or a column, but not both"),
        ("a.jcb", INDEXED[:-1], "its header implies"),
        ("a.jcb", INDEXED[:5], "it ends too soon"),
        ("a.jcb", INDEXED[:12] + b"\x09" + INDEXED[13:], "an entry is outside"),
        ("a.bin", format_binary_matrix(MATRIX, "Ab", "xYz", "dense")[:-1], "no field of 24 bytes"),
        ("a.unc", "START STANDARD_DEVIATION\na 1\n", "line 1: the block has no END"),
        ("a.unc", "START PEST_CONTROL_FILE\n", "line 1: expected START"),
        ("a.unc", "start standard_deviation\na -1\nend\n", "line 2: .* must be a positive"),
        ("a.unc", "start standard_deviation\na 1\nA 2\nend\n", "line 3: 'a' already has"),
        ("a.unc", "start covariance_matrix\nfile b.cov\nend\n", "line 2: there is no file b.cov"),
        ("a.unc", "start covariance_matrix\nfiel b.cov\nend\n", "line 2: unexpected 'fiel'"),
    ],
    ids=range(19),
)
def test_malformed_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_covariance(write_file(tmp_path, name, content), name)


def test_columns_are_put_in_the_order_of_the_rows(tmp_path):
    path = write_file(tmp_path, "a.csv", ",b,a\na,1,4\nb,9,1\n")
    np.testing.assert_array_equal(read_covariance(path, "a.csv").matrix.toarray(), COVARIANCE)


def test_uncertainty_file_joins_its_blocks(tmp_path):
    (tmp_path / "Mat").mkdir()
    write_file(tmp_path, "Mat/My Block.cov", format_ascii_matrix(COVARIANCE, "cd"))
    write_file(tmp_path, "bare.mat", "2 2 1\n4 1\n1 9\n")
    write_file(tmp_path, "names.txt", "H\nG\n")
    text = """# prior
        START STANDARD_DEVIATION
          A 1.5
          std_multiplier 2
          b 0.5  # a comment
        END STANDARD_DEVIATION
        START COVARIANCE_MATRIX
          file "mat\\my block.COV"
          variance_multiplier 0.25
        END COVARIANCE_MATRIX
        START COVARIANCE_MATRIX
          file bare.mat
          first_parameter E
          last_parameter f
        END COVARIANCE_MATRIX
        START COVARIANCE_MATRIX
          file bare.mat
          parameter_list_file names.txt
        END COVARIANCE_MATRIX"""
    covariance = read_covariance(write_file(tmp_path, "a.unc", text), "a.unc", None, list("abefg"))
    assert covariance.names == list("abcdefhg")
    assert covariance.matrix.nnz == 14
    np.testing.assert_array_equal(covariance.select_entries("ba").toarray(), np.diag([1, 9]))
    for names, factor in [("cd", 0.25), ("ef", 1), ("hg", 1)]:
        np.testing.assert_array_equal(
            covariance.select_entries(names).toarray(), factor * COVARIANCE
        )


@pytest.mark.slow
@needs_reference_data
def test_matrices_equal_those_of_pyemu(tmp_path):
    pyemu = pytest.importorskip("pyemu")
    paths = [DATA_DIRECTORY / "pest" / "pyemu" / "pest.jcb"]
    expected = pyemu.Jco.from_binary(str(paths[0]))
    for method, name in [("to_ascii", "a.mat"), ("to_coo", "b.jcb"), ("to_dense", "c.bin")]:
        paths.append(tmp_path / name)
        getattr(expected, method)(str(paths[-1]))
    for path in paths:
        matrix = read_matrix(path, path.name)
        np.testing.assert_allclose(matrix.build_dense(path.name), expected.x, rtol=1e-7)
        assert matrix[1:] == (expected.row_names, expected.col_names)
