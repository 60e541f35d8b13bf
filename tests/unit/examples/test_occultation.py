"""The occultation example, and the report's pictures of profiles."""

import numpy as np
import pytest
from paths import DATA_DIRECTORY, needs_reference_data
from scipy import stats

import retrodict as rd
from retrodict.examples import atmosphere
from retrodict.examples.atmosphere import occultation
from retrodict.probability.joint_prior import JointPrior
from retrodict.results import datasets, fields
from retrodict.results.parameter_axes import resolve_parameter_axes
from retrodict.results.plots.fields import plot_field
from retrodict.storage.scratch import ScratchAllocator

WAVELENGTHS_NM = np.linspace(250, 690, 45)  # every 10 nm


def build_small_problem(**options):
    return occultation(layers=6, wavelengths=len(WAVELENGTHS_NM), **options)


def infer_cross_section(gas, table):
    """Return the cross-section that the model uses for `gas`, inferred from its absorption."""
    densities = dict.fromkeys(atmosphere.LOG_SD, np.zeros(6)) | {gas: np.full(6, 1e10)}
    chord = 2e5 * np.sqrt(6471**2 - (6471 - 7.5) ** 2)
    return -np.log(build_small_problem(cross_sections={gas: table}).model(**densities)[-1]) / (
        1e10 * chord
    )


def test_optical_depth_is_the_integral_along_each_ray():
    problem = occultation()
    assert problem.data.shape == (50, 1416)
    densities = {gas: prior.sample(seed=1) for gas, prior in problem.prior.items()}
    sigma = atmosphere.compute_smooth_cross_sections(np.linspace(250, 690, 1416))
    transmissions, step = problem.model(**densities), 1e-3
    for ray in (0, 17, 49):
        height = np.hypot(6371 + 10.9 + 1.8 * ray, np.arange(step / 2, 1100, step)) - 6371
        layer = ((height[height < 100] - 10) / 1.8).astype(int)
        depth = sum(2e5 * step * n[layer].sum() * sigma[gas] for gas, n in densities.items())
        transmitting_mask = depth < 500
        # A step is at most 1e-5 of the half chord in the tangent layer.
        np.testing.assert_allclose(
            -np.log(transmissions[ray, transmitting_mask]), depth[transmitting_mask], rtol=3e-5
        )


def test_the_seed_sets_the_data_unless_they_are_given():
    data = build_small_problem(seed=3).data
    assert np.array_equal(build_small_problem(seed=3).data, data)
    assert np.abs(build_small_problem(seed=4).data - data).max() > 0.1
    assert np.array_equal(build_small_problem(data=data).data, data)


def test_a_table_is_sorted_interpolated_and_never_negative():
    table = [500, 300, 400, 400, 600], np.array([-0.01, 1, 3, 3, 2]) * 1e-19
    expected = np.interp(WAVELENGTHS_NM, [300, 400, 500, 600], [1, 3, 0, 2], left=0, right=0)
    np.testing.assert_allclose(1e19 * infer_cross_section("no2", table), expected, atol=1e-9)


@needs_reference_data
@pytest.mark.parametrize(
    "name", ["o3_cross_section", "no2_cross_section_davidson", "no3_cross_section"]
)
def test_real_cross_sections_are_used_and_resemble_the_built_in_ones(name):
    gas = name.split("_")[0]
    nm, cm2 = table = np.loadtxt(
        DATA_DIRECTORY / "occultation" / f"{name}.csv", delimiter=",", skiprows=1
    ).T
    expected = np.interp(WAVELENGTHS_NM, nm, cm2, left=0, right=0)
    np.testing.assert_allclose(infer_cross_section(gas, table), expected, rtol=1e-6, atol=1e-30)
    assert np.abs(atmosphere.compute_smooth_cross_sections(nm)[gas] - cm2).mean() < 0.3 * cm2.mean()


@needs_reference_data
@pytest.mark.parametrize(("gas", "name"), [("air", "air"), ("o3", "ozone")])
def test_the_prior_is_centred_near_the_standard_atmosphere(gas, name):
    path = DATA_DIRECTORY / "occultation" / f"ussa1976_{name}.csv"
    km, density = np.loadtxt(path, delimiter=",", skiprows=1).T
    errors = np.log(atmosphere.compute_typical_densities(km)[gas] / density)[
        (km >= 10) & (km <= 100)
    ]
    assert np.abs(errors).max() < 2 * atmosphere.LOG_SD[gas]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (([300, 400], [1e-19, np.nan]), "400 nm in row 2"),
        (([300, 400, 500], [1e-19, 2e-19]), r"shape \(3,\) and .* shape \(2,\)"),
        (([], []), "two or more"),
        (([300, 400, 300], [1e-19, 2e-19, 3e-19]), "both 1e-19 and 3e-19 cm² at 300 nm"),
        (([3e-7, 4e-7], [1e-19, 2e-19]), "in nm"),
        (([0.3, 0.4], [1e-19, 2e-19]), "in nm"),
        (([3000, 4000], [1e-19, 2e-19]), "in nm"),
        (([300, 400], [1e-19, -999]), "-999 at 400 nm"),
        (([300, 400], [13.0, 64.0]), "factor such as 1e-20"),
        (np.ones((5, 2)), "Transpose"),
        ("o3.csv", "pair of vectors"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(rd.InputError, match=rf"(?s)cross_sections\['o3'\].*{message}"):
        build_small_problem(cross_sections={"o3": table})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cross_sections": {"O3": ([300, 400], [0, 0])}}, "'O3', but the gases are o3, no2"),
        ({"cross_sections": [1, 2]}, "cross_sections must be like"),
        ({"data": np.ones((1416, 50))}, r"must have shape \(50, 1416\)"),
        ({"layers": 1}, "layers must be"),
        ({"wavelengths": WAVELENGTHS_NM}, "wavelengths must be a whole number"),
        ({"noise_sd": 0}, "must be positive"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(rd.InputError, match=message):
        occultation(**options)


@pytest.fixture
def groups():
    """A result's groups, with draws from a prior made half as wide."""
    problem = build_small_problem()
    x = problem.joint.transform_latent(0.5 * np.random.default_rng(0).normal(size=(4, 200, 24)))
    posterior = datasets.build_parameter_group(
        (problem.joint.layout, x), axes=resolve_parameter_axes(problem), scratch=ScratchAllocator()
    )
    return rd.Result(
        {"posterior": posterior, **fields.build_field_groups(problem, x, None, None)}, {}
    ).groups


def test_profiles_share_a_figure_with_the_bands_of_the_draws_and_of_the_prior(groups):
    figure = plot_field(groups)
    assert [axes.get_ylabel() for axes in figure.axes[::3]] == ["o3", "no2", "no3", "air"]
    axes, draws = figure.axes[0], groups["posterior"]["o3"].values
    assert axes.get_yscale() == "log"
    prior = stats.lognorm(0.7, scale=np.exp(build_small_problem().prior["o3"].mean)).ppf(
        [[0.05], [0.95]]
    )
    posterior = np.quantile(draws, [[0.05, 0.95], [0.25, 0.75]], axis=(0, 1))
    for band, edges in zip(axes.collections, [prior, *posterior], strict=True):
        plotted_edges = np.unique(band.get_paths()[0].vertices[:, 1])
        np.testing.assert_allclose(plotted_edges, np.sort(edges.ravel()), rtol=1e-8)
    np.testing.assert_allclose(axes.lines[-1].get_ydata(), np.median(draws, axis=(0, 1)))


def test_a_profile_is_drawn_without_its_prior(groups):
    groups["field_o3"] = groups["field_o3"].drop_dims("level")
    (axes,) = plot_field(groups, "o3").axes
    assert len(axes.collections) == 2


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        (rd.Brownian([1, 4], sd=3), stats.norm(0, [3, 6])),
        (rd.MultivariateNormal(1, [[4, 5], [5, 9]]), stats.norm(1, [2, 3])),
        (rd.LogNormal([1, 2], 3), stats.norm(np.log([1, 2]), 3)),
        (rd.LogUniform(1, np.exp([1, 2])), stats.uniform(0, [1, 2])),
    ],
)
def test_the_stored_quantiles_of_any_prior_are_its_marginal_ones(prior, exact):
    quantiles = fields._compute_prior_quantiles(JointPrior({"f": prior}), "f")
    expected = exact.ppf([[0.05], [0.5], [0.95]])
    np.testing.assert_allclose(quantiles, expected, atol=1e-12)
