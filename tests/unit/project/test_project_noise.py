"""Counts, log-normal data, groups and detection limits in a project file."""

import tomllib

import numpy as np
import pytest

import retrodict as rd
from retrodict.project.observations import read_observations
from retrodict.project.sections import Section

PRIOR = '{ prior = "loguniform", low = 0.01, high = 10 }'


def read_project(directory, table, noise, keys='observed = "c"'):
    (directory / "data.csv").write_text(table, encoding="utf-8")
    text = f'[data]\nfile = "data.csv"\n{keys}\n[noise]\n{noise}'
    return read_observations(Section(directory / "project.toml", "", tomllib.loads(text)))


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        ("t,c\n1,<0.01\n2,5\n3,>999", 'observed = "c"'),
        ("t;c\n1;< 0,01\n2;5\n3;> 999", 'observed = "c"'),
        ("t\tc\n1\t≤0.01\n2\t5\n3\t≥ 999", 'observed = "c"'),
        ("t c\n1 < 0.01\n2 5\n3 >= 999", 'observed = "c"'),
        ('c\n"<=1e-2"\n5\n\uff1e999', 'observed = "c"'),
        ("1 <.01\n2 5\n3 >999", "observed = 2"),
        ("t,c\n1,>-1\n2,-500\n3,<-99900", 'observed = "c"\nscale = -0.01'),
    ],
)
def test_a_sign_makes_a_cell_a_limit(tmp_path, table, keys):
    observations = read_project(tmp_path, table, "sigma = 0.2", keys)
    assert isinstance(observations.noise, rd.LogNormalNoise)
    np.testing.assert_allclose(observations.data, [0.01, 5, 999])
    assert observations.noise.censoring.tolist() == [-1, 0, 1]
    assert "Used 2 of 3 values" in observations.notes[-1]


def test_a_column_may_hold_the_signs(tmp_path):
    table = "flag,c\n<,1\n,2\n1,3\n=,4\n-1.0,5"
    noise = read_project(tmp_path, table, 'sd = 1\ncensoring = "flag"').noise
    assert noise.censoring.tolist() == [-1, 0, 1, 0, -1]


def test_an_inclusive_limit_of_a_count_becomes_strict(tmp_path):
    observations = read_project(tmp_path, "c\n<5\n≤5\n0\n\n≥300", 'distribution = "Poisson"')
    assert isinstance(observations.noise, rd.PoissonNoise)
    assert observations.data.tolist() == [5, 6, 0, 299]


def test_a_non_detect_without_a_limit_is_reported(tmp_path):
    observations = read_project(tmp_path, "t,c\n1,2\n2,<LOD\n3,4", "sd = 1")
    assert "Omitting non-detects biases" in observations.notes[-1]


@pytest.mark.parametrize(
    ("noise", "keys", "expected"),
    [
        (f'sd = {PRIOR}\ngroups = "site"', 'observed = "c"', {"noise_sd": ("B", "A")}),
        (f'dispersion = {PRIOR}\ngroups = "t"', 'observed = "c"', {"noise_dispersion": (1, 3)}),
        (
            f"sigma = {PRIOR}\ngroups = true",
            'observed = ["c", "d"]\nname = "site"',
            {"noise_sigma": ("c", "d")},
        ),
    ],
)
def test_groups_come_from_a_column_or_from_the_headings(tmp_path, noise, keys, expected):
    observations = read_project(tmp_path, "site,t,c,d\nB,3,1,2\nC,2,,2\nA,1,4,5", noise, keys)
    labels = observations.noise.build_likelihood(observations.data).unknown_labels
    assert {name: axis.values for name, axis in labels.items()} == expected


@pytest.mark.parametrize(
    ("table", "noise", "message"),
    [
        ("c\n1\n-2", 'distribution = "poisson"', "line 3: '-2'.*not negative"),
        ("c\n1\n2.5", "dispersion = 3", "line 3: '2.5'.*whole number"),
        ("c\n1\n0", "sigma = 0.1", "line 3: '0'.*must be positive"),
        ("c\n1\n2", 'distribution = "poisson"\nsd = 1', "noise.sd: poisson noise has no such key"),
        ("c\n1\n2", 'distribution = "log-normal"', "noise.sigma: this key is missing"),
        ("c\n1\n2", 'distribution = "poison"', "Did you mean 'poisson'"),
        ("c,g\n1,a\n2,b", 'sd = 1\ngroups = "g"', "noise: .*sd must be a prior"),
        ("c,f\n1,\n2,U", 'sd = 1\ncensoring = "f"', "line 3: 'U' in column 'f' must be <"),
        ("c,s\n1,1\n2,<1", 'sd = "s"', "line 3: '<1' in column 's' is not a finite number"),
        ("t;c\n1;<1,000\n2;3", "sd = 1", "line 2: the mark in '1,000'"),
    ],
)
def test_an_error_names_its_key_or_its_line(tmp_path, table, noise, message):
    with pytest.raises(rd.InputError, match=message):
        read_project(tmp_path, table, noise)
