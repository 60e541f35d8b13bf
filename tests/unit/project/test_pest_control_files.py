"""The syntax of PEST control files, and the problems that they define."""

import sys

import numpy as np
import pytest
import scipy.stats
from paths import DATA_DIRECTORY, needs_reference_data
from pest_cases import (
    CONTROL,
    DATA,
    NOISE_SD,
    PRIOR_MEAN,
    PRIOR_SD,
    format_ascii_matrix,
    format_binary_matrix,
    transform_parameters,
    write_case,
)

import retrodict as rd
from retrodict.numerics.truncated_moments import fit_truncated_normal
from retrodict.project.pest.control import read_control_file
from retrodict.project.pest.parameters import parse_parameters

DELIMITER_OPTION = "additional_ins_delimiters"
UNBOUNDED = "++ies_enforce_bounds(false)"
COVARIANCE = np.array([[0.04, 0.03, 0], [0.03, 0.25, 0], [0, 0, 0.01]])
EXTERNAL_CONTROL = f"""pcf version=2
* control data keyword
noptmax 3  # a comment
* parameter data external
Tables\\Par.csv
* observation data external
obs.csv
* model command line
"{sys.executable}" -S model.py
* model input external
inputs.csv
* model output external
outputs.csv
"""
PARAMETER_ROWS = [
    "parnme,partrans,parval1,parlbnd,parubnd,pargp,scale,offset,partied",
    "k,log,10,0.1,1000,g,1,0,",
    "r,none,2,-2,6,g,2,1,",
    "s,log,0.1,0.01,1,g,1,0,",
    "k2,tied,100,1,200,g,1,0,k",
    "b,fixed,3,0,0,g,-1,0.5,",
]
OBSERVATION_ROWS = [
    "obsnme,obsval,weight,obgnme",
    *("h1,6.5,2,head", "h2,0.8,4,head", "h3,-1,5,head", "h4,99,0,head", "q,0,0,head"),
]


def format_table(rows, *columns):
    """Return CSV with the further `columns`, each a string of cells between commas."""
    return "\n".join(map(",".join, zip(rows, *(c.split(",") for c in columns), strict=True)))


def write_external_case(directory, *extra_lines, replacements=(), files=()):
    tables = {
        "tables/par.csv": format_table(PARAMETER_ROWS),
        "obs.csv": format_table(OBSERVATION_ROWS),
        "inputs.csv": "pest_file,model_file\nmodel.tpl,model.in\n",
        "outputs.csv": "pest_file,model_file\nmodel.ins,model.out\n",
    }
    files = tables | dict(files)
    return write_case(
        directory, *extra_lines, replacements=replacements, files=files, control=EXTERNAL_CONTROL
    )


def transform_latent(problem, latent):
    """Return (log10 k, r, log10 s) for each row of `latent`."""
    return transform_parameters(*problem.joint.transform_latent(np.asarray(latent, float)).T)


def assert_normal_prior(problem, mean, covariance):
    centre = transform_latent(problem, np.zeros((1, 3)))
    root = transform_latent(problem, np.eye(3)) - centre
    np.testing.assert_allclose(centre[0], mean)
    np.testing.assert_allclose(root.T @ root, covariance, rtol=1e-5, atol=1e-12)


def summarise_problem(problem):
    """Return all that determines the posterior, in a form that `assert_equal` compares."""
    table = problem.model.case.parameters
    return [
        list(problem.prior),
        problem.joint.transform_latent(np.full(3, 0.7)),
        problem.data,
        problem.likelihood.scales,
        table.expand_arguments({"k": 3.0, "r": 5.0, "s": 7.0}) * table.scales + table.offsets,
    ]


def test_bounds_span_four_standard_deviations_and_are_enforced(tmp_path):
    problem = rd.read_problem(write_case(tmp_path))
    latent = np.array([-30, -1, 0, 0.5, 30])[:, None]
    expected = scipy.stats.truncnorm(-2, 2, PRIOR_MEAN, PRIOR_SD).ppf(scipy.stats.norm.cdf(latent))
    np.testing.assert_allclose(transform_latent(problem, latent.repeat(3, 1)), expected, atol=1e-12)
    np.testing.assert_array_equal(problem.data, [*DATA, np.nan, np.nan])
    np.testing.assert_allclose(problem.likelihood.scales[:3], NOISE_SD)
    np.testing.assert_allclose(summarise_problem(problem)[-1], [3, 11, 7, 30, -2.5])


@pytest.mark.parametrize(
    "replacements",
    [
        {"\n": "\r\n", "pcf": "\ufeffPCF", "model.tpl model.in": ".\\MODEL.TPL 'model.in'"},
        {"\n": "\n\n# a comment\n", "head\n": "head # it's a well\n", "* c": "*  C"},
        {"k log factor 10": "K\tLOG factor 1.0D1", "0.1 1000": "1.-1 1.0+3", "k2 k": "K2 K"},
        {"* model input/output": "* model input", "model.ins": "* model output\nmodel.ins"},
        {"h2 0.8": "++ lambdas(0.1, 1) ies_num_reals(50)\n++# parcov(old.cov)\nh2 0.8"},
        {"5 5 1 0 1": "4 4 1 0 1", " 0.0 1\n": " 0.0\n"},
    ],
)
def test_spellings_give_the_same_problem(tmp_path, replacements):
    expected = summarise_problem(rd.read_problem(write_case(tmp_path / "plain")))
    problem = rd.read_problem(write_case(tmp_path / "other", replacements=replacements))
    np.testing.assert_equal(summarise_problem(problem), expected)


@pytest.mark.parametrize(
    ("options", "delimiter", "missing"),
    [
        ("", ",", ""),
        ("", ";", ""),
        (" sep w missing_value missing", "  ", "MISSING"),
        (" sep=| missing_values=-", "|", "-"),
    ],
)
def test_external_sections_give_the_same_problem(tmp_path, options, delimiter, missing):
    header = "NAME,transform,value,lower_bound,upper_bound,group,scale,offset,partied"
    rows = [row + missing * row.endswith(",") for row in [header, *PARAMETER_ROWS[1:]]]
    files = {
        "tables/par.csv": "\r\n".join(rows).replace(",", delimiter),
        "obs.csv": format_table(OBSERVATION_ROWS[:3]),
        "more obs.csv": 'group,name,value,weight\nhead,"H3",-1,5\n#\nhead,h4,,0\nhead,q,0,0\n,,,\n',
    }
    replacements = {"Par.csv": "Par.csv" + options, "obs.csv": 'obs.csv\n"more obs.csv"'}
    problem = rd.read_problem(write_external_case(tmp_path, replacements=replacements, files=files))
    expected = summarise_problem(rd.read_problem(write_case(tmp_path / "plain")))
    np.testing.assert_equal(summarise_problem(problem), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pcf", "ptf ~", "line 1: a control file begins with 'pcf'"),
        ("estimation", "pareto", "line 3: PESTMODE 'pareto' is not supported"),
        ("5 5 1 0", "5 x 1 0", "line 4: NOBS must be a whole number"),
        ("5 5 1 0", "6 5 1 0", "line 4: NPAR is 6, but"),
        ("5 5 1 0", "5 5 1 2", "line 4: NPRIOR is 2, but"),
        ("single point", "single point 1 0 0 obsreref", "line 5: OBSREREF"),
        ("* parameter groups", "* svd assist", "line 11: '\\* svd assist' is not supported"),
        ("k log", "k lg", "line 14: PARTRANS must be one of"),
        ("10 0.1 1000", "10 0 1000", "line 14: .* must be positive"),
        ("10 0.1 1000", "1e4 0.1 1000", "line 14: .* must be within the bounds"),
        ("2 -2 6", "2 2 2", "line 15: .* PARLBND must be below"),
        ("2 -2 6", "2,5 -2 6", "line 15: PARVAL1 must be a finite number, not '2,5'"),
        ("-2 6 g 2.0 1.0 1", "-2 6", "line 15: expected PARNME"),
        ("s log", "K log", "line 16: the parameter 'k' is already in case.pst, line 14"),
        ("k2 k\n", "", "line 17: 'k2' is tied, but no PARTIED"),
        ("k2 k\n", "k2 kk\n", "line 17: .* which is no parameter. Did you mean 'k'"),
        ("k2 k\n", "k2 b\n", "line 17: .* itself fixed or tied"),
        ("k2 k\n", "r k\n", "line 19: .* 'r' is not a tied parameter"),
        ("groups\nhead", "groups\nhead head.cov", "line 21: .*COVFLE"),
        ("* observation data", "* observaton data", "line 22: .* Did you mean"),
        ("* observation groups", "* parameter data", "line 20: .* already begins on line 13"),
        ("h2 0.8 4.0", "h2 0.8 -4", "line 24: WEIGHT must not be negative"),
        ("h2 0.8 4.0", "h2 nan 4", "line 24: 'h2' has a weight, but no OBSVAL"),
        ("h2 0.8 4.0", "h2 0.8", "line 24: expected OBSNME OBSVAL WEIGHT OBGNME"),
        ("h2 0.8", "h9 0.8", "model.ins, line 3: the control file has no observation 'h2'"),
        ("s log", "ss log", "model.tpl, line 4"),
        ("model.tpl model.in", "my model.tpl model.in", "line 31: expected two file names"),
        (CONTROL[CONTROL.index("* model command") :], "", "no section '\\* model input'"),
    ],
    ids=range(28),
)
def test_malformed_control_file_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(rd.InputError, match=message):
        rd.read_problem(write_case(tmp_path, replacements={old: new}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("++ies_obs_en(noise.csv)", "ies_obs_en is not supported"),
        ("++ies_drop_conflicts(True)", "ies_drop_conflicts is not supported"),
        ("++da_observation_ensemble(a.csv)", "da_observation_ensemble is not supported"),
        ("++ies_phi_factor_file(phi.csv)", "ies_phi_factor_file is not supported"),
        ("++par_sigma_rnage(6)", "unknown option .* Did you mean 'par_sigma_range'"),
        ("++par_sigma_range(0)", "par_sigma_range must be a positive number"),
        ("++par_sigma_range 6", "expected name\\(value\\)"),
        ("++tie_by_group(maybe)", "tie_by_group must be true or false"),
        ("++forecasts(q) predictions(h4)", "predictions already has the value 'q'"),
        ("++forecasts(q, h44)", "forecasts names 'h44'"),
        ("++parcov(absent.cov)", "there is no file absent.cov .* or remove parcov"),
        ("++parcov(small.cov)", "small.cov lacks the adjustable parameter 's'"),
        ("++obscov(small.cov)", "small.cov has none of the weighted"),
        ("* prior information\np 1.0 * k = 1 1 g", "'k' is log-transformed"),
        ("* prior information\np 1.0 * log(r) = 1 1 g", "'r' is not log-transformed"),
        ("* prior information\np r = 1 1 g", "expected '\\+ factor"),
        ("* prior information\np 1 * r 2 * r = 1 1 g", "expected '\\+ factor"),
        ("* prior information\np 1 * x = 1 1 g", "there is no parameter 'x'"),
        ("* prior information\np 1 * r = 1 g", "expected an equation"),
        ("* prior information\nh1 1 * r = 1 1 g", "an observation already has the name"),
    ],
)
def test_invalid_option_or_equation_is_refused_with_its_line(tmp_path, text, message):
    path = write_case(tmp_path, text, files={"small.cov": format_ascii_matrix(np.eye(2), "kr")})
    with pytest.raises(rd.InputError, match=f"case.pst, line 3[34]: {message}"):
        rd.read_problem(path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("obsnme,obsval,obgnme\nh1,1,g", "line 1: there is no column 'weight'"),
        (format_table(OBSERVATION_ROWS).replace("0.8", "0,8"), "line 3: the row has 5 cells"),
        (format_table(OBSERVATION_ROWS, "cycle,-1,0,0,1,1"), "line 5: the column 'cycle'"),
        (format_table(OBSERVATION_ROWS, "drop_violations,False,True,,,"), "line 3: drop_viol"),
        (format_table(OBSERVATION_ROWS, "standard_deviation,,x,,,"), "line 3: STANDARD_DEV"),
        (OBSERVATION_ROWS[0] + "\nh1,1,0,g", "line 2: every observation has zero weight"),
    ],
    ids=range(6),
)
def test_malformed_external_file_is_refused_with_its_line(tmp_path, table, message):
    with pytest.raises(rd.InputError, match=f"obs.csv, {message}"):
        rd.read_problem(write_external_case(tmp_path, files={"obs.csv": table}))


@pytest.mark.parametrize(
    ("text", "expected"), [(" =,", "=,"), (" ()", "()"), (" = |", "|"), ("(';') # note", ";")]
)
def test_keyword_keeps_punctuation_in_its_value(tmp_path, text, expected):
    path = write_external_case(tmp_path, replacements={"noptmax 3": DELIMITER_OPTION + text})
    assert read_control_file(path).options.get_text(DELIMITER_OPTION) == expected


def test_notes_list_each_ignored_option(tmp_path):
    options = "++ies_localizer(a.jcb) ies_drop_conflicts(false) novel(1) forgive_unknown_args(1)"
    notes = " ".join(rd.read_problem(write_case(tmp_path, options, "* future", "1 2")).notes)
    for name in ("ies_localizer", "ies_drop_conflicts", "novel", "* future", "* parameter groups"):
        assert name in notes
    assert "forgive" not in notes


def test_sigma_range_and_columns_set_the_prior(tmp_path):
    table = format_table(
        PARAMETER_ROWS, "Standard Deviation,0.3,,0,,", "mean,100,nan,,,", "sd,1,1,1,,"
    )
    path = write_external_case(
        tmp_path, UNBOUNDED, "++par_sigma_range(8)", files={"tables/par.csv": table}
    )
    problem = rd.read_problem(path)
    assert_normal_prior(problem, [2, 2, -1], np.diag([0.3, 1, 0.25]) ** 2)
    assert "Ignored columns of external files: sd." in problem.notes


def test_parcov_is_matched_by_name_and_describes_log10(tmp_path):
    matrix = np.eye(4)
    matrix[np.ix_([3, 0, 1], [3, 0, 1])] = COVARIANCE
    files = {"prior.cov": format_ascii_matrix(matrix, ["R", "s", "b", "k"])}
    options = "++parcov(PRIOR.cov) ies_par_en(absent.jcb)"
    problem = rd.read_problem(write_case(tmp_path, UNBOUNDED, options, files=files))
    assert_normal_prior(problem, PRIOR_MEAN, COVARIANCE)
    assert "absent.jcb does not exist" in problem.notes[0]
    assert "covariance in PRIOR.cov" in problem.notes[1]


@pytest.mark.parametrize("file_name", ["rows.csv", "columns.csv", "prior.jcb"])
def test_ensemble_gives_its_mean_and_covariance(tmp_path, file_name):
    rows = np.random.default_rng(0).multivariate_normal([1.2, 1, -0.9], COVARIANCE, 30)
    values = np.column_stack([10 ** rows[:, 2], np.full(30, 4), rows[:, 1], 10 ** rows[:, 0]])
    values, labels = np.vstack([values, [0.1, 3, 2, 10]]), [*map(str, range(30)), "BASE"]
    table = np.block([[np.array([["real_name", *"SbrK"]])], [np.c_[labels, values.astype(str)]]])
    files = {
        "rows.csv": "\n".join(map(",".join, table)),
        "columns.csv": "\n".join(map(",".join, table.T)),
        "prior.jcb": format_binary_matrix(values, labels, "SbrK", "coordinates"),
    }
    options = f"++ies_par_en({file_name}) ies_csv_by_reals({file_name == 'rows.csv'})"
    problem = rd.read_problem(write_case(tmp_path, UNBOUNDED, options, files=files))
    assert_normal_prior(problem, rows.mean(axis=0), np.cov(rows.T))
    assert summarise_problem(problem)[-1][-1] == -3.5


def test_bounds_do_not_narrow_an_ensemble_twice(tmp_path):
    table = "name,k,r,s\n0,1,0,0.1\n1,10,2,0.1\n2,100,5,0.1\n"
    problem = rd.read_problem(write_case(tmp_path, "++ies_par_en(a.csv)", files={"a.csv": table}))
    assert list(problem.prior) == ["k", "r"]
    prior = problem.prior["k"]
    values = np.log10(prior.transform_latent(scipy.stats.norm.ppf(np.arange(0.5, 2000) / 2000)))
    np.testing.assert_allclose([values.mean(), values.std()], [1, 1], atol=2e-3)


def test_ensemble_that_varies_a_fixed_parameter_is_refused(tmp_path):
    files = {"a.csv": "name,k,r,s,b\n0,1,0,0.1,3\n1,10,2,0.2,4\n"}
    with pytest.raises(rd.InputError, match="varies the fixed parameter 'b'"):
        rd.read_problem(write_case(tmp_path, "++ies_par_en(a.csv)", files=files))


def test_truncated_normal_is_recovered_from_its_moments():
    means, deviations = np.array([[0.5, 0.1, 0, 1.2, 0.5], [0.25, 0.25, 0.01, 0.3, 1]])
    lows, highs = np.zeros(5), np.ones(5)

    def compute_moments(mean, sd):
        normal = scipy.stats.truncnorm((lows - mean) / sd, (highs - mean) / sd, mean, sd)
        return normal.mean(), normal.std()

    expected = compute_moments(means, deviations)
    fitted = fit_truncated_normal(*expected, lows, highs)
    np.testing.assert_allclose(compute_moments(*fitted), expected, rtol=5e-3)


def test_options_tie_parameters_and_enforce_their_bounds(tmp_path):
    options = "++tie_by_group(true) enforce_tied_bounds(true)"
    problem = rd.read_problem(write_case(tmp_path, options))
    assert {name: prior.support for name, prior in problem.prior.items()} == {
        "k": pytest.approx((0.1, 20)),
        "r": pytest.approx((0.2, 6)),
    }


def test_inequalities_ranges_and_deviations_define_the_likelihood(tmp_path):
    rows = [OBSERVATION_ROWS[0], "h1,6,2,Less_than", "h2,1,4,g_head", "h3,0,5,head", "h4,0,1,head"]
    columns = "standard_deviation,,3,,,1", "greater_than,,,-1,,", "less_than,9,,1,2,"
    files = {"obs.csv": format_table([*rows, "q,0,0,l_flow"], *columns)}
    problem = rd.read_problem(write_external_case(tmp_path, files=files))
    assert problem.model.case.output_indices.tolist() == [0, 1, 2, 3, 4, 2]
    outputs = np.array([6.2, 0.5, 0.9, 1.5, 50, 0.9])
    expected = scipy.stats.norm.logcdf([-0.2 * 2, -0.5 / 3, 1.9 * 5, 0.5, 0.1 * 5]).sum()
    assert problem.likelihood.compute_log_density(outputs) == pytest.approx(expected)
    assert list(filter(None, problem.model.describe_ensembles().observation_names)) == [
        *("h1", "h2", "h3", "h4", "q")
    ]


def test_obscov_correlates_the_weighted_observations_that_it_has(tmp_path):
    matrix = np.array([[1, 0.3, 0.2, 0], [0.3, 2, 0.1, 0], [0.2, 0.1, 4, 0], [0, 0, 0, 1]])
    files = {"noise.cov": format_ascii_matrix(matrix, ["h3", "h1", "h4", "q"])}
    replacements = {"99.0 0.0 head": "3 1.0 l_head"}
    path = write_case(tmp_path, "++obscov(noise.cov)", replacements=replacements, files=files)
    problem = rd.read_problem(path)
    expected = scipy.stats.multivariate_normal([-1, 6.5], matrix[:2, :2]).logpdf([0, 5])
    expected += scipy.stats.norm.logcdf((3 - 4) / 2)
    outputs = np.array([5.0, 70, 0, 4, 80])
    assert problem.likelihood.compute_log_density(outputs) == pytest.approx(expected)
    assert "lacks 'h2'" in " ".join(problem.notes)


def test_prior_information_is_data_unless_it_regularises(tmp_path):
    lines = [
        "* prior information",
        "P1 2.0 * LOG(k) - 0.5 * r",
        "& + 3 * b + -1*log(k2) = 10 4.0 expert",
        "p2 1.0 * log(k) = 1.0 1.0 regul_k",
        "p3 1.0 * r = 1.0 0.0 expert",
    ]
    problem = rd.read_problem(write_case(tmp_path, *lines))
    assert (problem.data[5:].tolist(), problem.likelihood.scales[5]) == ([1], 0.25)
    assert problem.model(k=100, r=3, s=1)[5] == pytest.approx(4 - 1.5 - 3)
    notes = " ".join(problem.notes)
    assert "PESTPP-IES: 1, in 'regul_k'" in notes
    assert "on top of the prior: 1" in notes


def test_forecasts_may_be_listed_in_a_file(tmp_path):
    path = write_case(tmp_path, "++predictions(names.txt)", files={"names.txt": "Q\nh4\n"})
    assert rd.read_problem(path).model.case.forecast_indices == {"q": 4, "h4": 3}


def test_names_that_a_result_cannot_hold_are_replaced(tmp_path):
    files = {"model.tpl": "ptf ~\n" + "".join(f"~{n:20}~\n" for n in "k draw m/s k2 b".split())}  # noqa: SIM905
    replacements = {"r none": "draw none", "s log": "m/s log"}
    problem = rd.read_problem(write_case(tmp_path, replacements=replacements, files=files))
    assert list(problem.prior) == ["k", "PEST_draw", "m_PER_s"]


@pytest.mark.slow
@needs_reference_data
@pytest.mark.parametrize("name", ["cross_section/pest.pst", "pyemu/pest.pst", "pyemu/ryan.pst"])
def test_real_control_files_equal_those_of_pyemu(name):
    pyemu, path = pytest.importorskip("pyemu"), DATA_DIRECTORY / "pest" / name
    control, expected = read_control_file(path), pyemu.Pst(str(path))
    parameters = parse_parameters(control)
    assert parameters.select_names(parameters.adjustable_mask) == expected.adj_par_names
    for records, frame, headings in [
        (control.parameters, expected.parameter_data, ["parval1", "parubnd", "scale", "offset"]),
        (control.observations, expected.observation_data, ["obsval", "weight"]),
    ]:
        for heading in headings:
            np.testing.assert_allclose(records.parse_numbers(heading), frame[heading], rtol=1e-14)
