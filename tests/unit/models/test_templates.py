"""Writing a simulator's input files."""

import numpy as np
import pytest
from problems import make_problem, make_shell_model

import retrodict as rd
from retrodict.models.external.templates import Template


def test_templates_fill_fixed_widths_and_vectors():
    text = "{{k}}|{{ k:10.3E }}|{{k:9.2D}}|{{v[1]:.1f}}|{{v}}\r\n{{v:5.1f/2}}"
    rendered = Template(text, "t").render_text({"k": 1234.5, "v": np.array([1.0, -20, 3])})
    assert rendered == "1234.5| 1.234E+03| 1.23D+03|-20.0|1.0 -20.0 3.0\r\n  1.0-20.0\r\n  3.0"


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{{k:8.2f}}", 0.0003, "0.000300"),
        ("{{k:8.2f}}", 3.14159e-7, "3.142E-7"),
        ("{{k:8.2f}}", 1.23456789, "1.234568"),
        ("{{k:8.2f}}", 1234.5678, " 1234.57"),
        ("{{k:8.2f}}", 1.23456e9, "1.2346E9"),
        ("{{k:8.2f}}", [3.14159e-7, -0.123456, 9.9999999], " 3.14E-7 -0.1235 10.0000"),
        ("7{{k:8.2f}}", 3.14159e-7, "7 3.14E-7"),
        ("{{k:.1f}}", 0.0123456789, "0.0123457"),
        ("{{k:6.3f}}", 1234.5, "1234.5"),
        ("{{k:9.3D}}", -1234.56, "-1234.560"),
    ],
)
def test_a_field_gets_the_digits_that_it_can_hold(template, value, expected):
    assert Template(template, "t").render_text({"k": value}) == expected


def test_a_field_that_is_too_narrow_stops_the_inversion(tmp_path):
    def invert(form, prior):
        (tmp_path / "in.tpl").write_text(f"{{{{x:{form}}}}}")
        model = make_shell_model(tmp_path, "cp in y", templates={"in": "in.tpl"})
        rd.invert(make_problem(model, {"x": prior}, [1], 1), seed=0)

    with pytest.raises(rd.InputError, match=r"in\.tpl, line 1: the format 4\.1f .* keeps writing"):
        invert("4.1f", rd.LogNormal(1e-4, 1))
    with pytest.raises(rd.InputError, match=r"the format 3\.0f of 'x' cannot hold"):
        invert("3.0f", rd.LogNormal(1e4, 1))
    passing = Template("{{x:6.3f}}", "t")
    for x in np.random.default_rng(0).normal(size=2000):
        assert float(passing.render_text({"x": x})) == pytest.approx(x, abs=5e-4)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a\n{{K}}", "in.tpl, line 2: there is no parameter 'K'.*Did you mean 'k'"),
        ("{{k[2]}}", "no entry"),
        ("\n\n{{k:E10.3}}", "line 3: cannot read"),
        ("{{k}}\n{{k}", "line 2: .* has no"),
        ("k", "No template or command holds 'k'"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, template, message):
    (tmp_path / "in.tpl").write_text(template)
    with pytest.raises(rd.InputError, match=message):
        rd.Executable(["true"], templates={"in": "in.tpl"}, output="y", folder=tmp_path)(k=[1, 2])
