"""PEST template files, and the numbers in their fields."""

import os
from itertools import product

import numpy as np
import pytest

import retrodict as rd
from retrodict.models.external.pest.numbers import NumberStyle
from retrodict.models.external.pest.templates import InputWriter, parse_template


def render_templates(contents, values, is_log=False, **options):
    """Return the files that the templates `contents` give for `values`, with Unix line ends."""
    templates = [parse_template(content, f"t{i}.tpl") for i, content in enumerate(contents)]
    mask = np.full(len(values), is_log)
    writer = InputWriter(templates, list(values), mask, NumberStyle(**options))
    files = writer.render_files(np.array(list(values.values()), float))
    return [file.replace(os.linesep.encode(), b"\n") for file in files]


def compute_least_error(value, width):
    """Return the least error of any decimal with a point and an optional exponent in `width`."""
    errors = [np.inf]
    for decimals in range(20):
        fixed = f"{value:#.{decimals}f}"
        mantissa, exponent = f"{value:#.{decimals}e}".split("e")
        texts = [fixed, f"{mantissa}e{int(exponent)}"]
        errors += [abs(float(text) - value) for text in texts if len(text) <= width]
    return min(errors)


def test_a_number_has_the_most_precision_that_fits():
    magnitudes = [
        mantissa * 10.0**exponent
        for mantissa in (1, 1.2345678901234567, 9.999999999999998, 9.9996)
        for exponent in (-101, -100, -11, -10, -9, -3, -2, -1, 0, 1, 5, 9, 10, 99, 100)
    ]
    cases = list(product([0.0, *magnitudes, *np.negative(magnitudes)], [3, 5, 8, 9, 12, 15, 24]))
    values, widths = map(np.array, zip(*cases, strict=True))
    texts = NumberStyle().format_numbers(values, widths)
    for (value, width), text in zip(cases, texts, strict=True):
        least_error = compute_least_error(value, width)
        if text or least_error < np.inf:
            assert len(text) <= width
            assert b"." in text
            assert abs(float(text) - value) <= least_error + 1e-15 * abs(value), (text, width)


@pytest.mark.parametrize("fill_zeros", [False, True])
def test_a_wide_field_holds_any_float_exactly(fill_zeros):
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(size=500) * 10.0 ** rng.uniform(-300, 300, 500), 5e-324, 1.797e308]
    values = np.r_[values, 0, 10.0 ** np.arange(-101, 102), -np.exp(rng.uniform(-230, 230, 20_000))]
    values = np.r_[values, rng.normal(size=500), np.nextafter(10.0 ** np.arange(-20, 20), 0)]
    texts = NumberStyle(fill_zeros=fill_zeros).format_numbers(values, np.full(len(values), 30))
    assert list(map(float, texts)) == values.tolist()


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (0.123456, {}, b".12346"),
        (12345.6, {}, b"12346."),
        (123456.7, {}, b"1.23E5"),
        (123456.7, {"has_point": False}, b"123457"),
        (1.2345e-7, {"has_point": False}, b"123E-9"),
        (1.2345e-4, {"force_decimal": True}, b".00012"),
    ],
)
def test_a_narrow_field_follows_the_options(value, options, expected):
    assert render_templates([b"ptf ~\n~k   ~\n"], {"k": value}, **options) == [expected + b"\n"]


def test_zeros_fill_a_field_after_the_sign():
    (file,) = render_templates([b"ptf ~\n~" + b"k".center(22) + b"~"], {"k": -1.5}, fill_zeros=True)
    assert file == b"-000001.5000000000000000\n"


def test_a_parameter_has_the_text_of_its_narrowest_field_in_all_files():
    contents = [b"ptf $\n$  K       $$b       $ 100%s\n", b"JTF %\r\nk = %k    %, x\r\n\r\nend"]
    files = render_templates(contents, {"k": np.pi, "b": -2 / 3})
    assert files == [b"     3.14159-0.6666667 100%s\n", b"k = 3.14159, x\n\nend\n"]


@pytest.mark.parametrize(
    ("encoding", "written_encoding"),
    [("utf-8", "utf-8"), ("cp1252", "cp1252"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-8")],
)
def test_the_text_between_fields_keeps_its_encoding(encoding, written_encoding):
    files = render_templates(["ptf §\n§k  § °C\n".encode(encoding)], {"k": 2.5})
    assert files == ["2.500 °C\n".encode(written_encoding)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1: expected 'ptf'"),
        (b"pif ~\n", "line 1: expected 'ptf'"),
        (b"ptf ~~\n", "line 1: expected 'ptf'"),
        (b"ptf k\n", "line 1: 'k' cannot be the delimiter"),
        (b"ptf ~\n\n~k1 ~ ~k1\n", "line 3: the delimiter '~' appears an odd"),
        (b"ptf ~\n~    ~\n", "line 2: a field must hold one parameter name"),
        (b"ptf ~\n~k1 k1~\n", "line 2: a field must hold one parameter name"),
        (b"ptf ~\r\nx\r\n~ kk1 ~\r\n", "line 3: the control file has no parameter 'kk1'. Did"),
    ],
)
def test_a_malformed_template_is_refused_with_its_line(content, message):
    with pytest.raises(rd.InputError, match=f"t0.tpl, {message}"):
        render_templates([content], {"k1": 1.0})


@pytest.mark.parametrize(("value", "is_log"), [(-1e20, False), (1e-20, True)])
def test_a_field_that_cannot_hold_its_value_is_refused(value, is_log):
    with pytest.raises(rd.InputError, match=r"line 3: the field of 'k' has 4 characters"):
        render_templates([b"ptf ~\n~k         ~\n~k ~\n"], {"k": value}, is_log)
