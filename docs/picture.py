"""Draw the manual's pictures into `images/`: python docs/picture.py [NAME ...]

Each picture but the README's comes from a run of the example on its own page. That of Pine Island
needs its data in `../shared/`, and is skipped without them.
"""

import re
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import skfem
from matplotlib.figure import Figure
from PIL import Image

import retrodict as rd
from retrodict.examples import reservoir_slice
from retrodict.examples.combustor import TRUTH

DOCS_DIRECTORY = Path(__file__).resolve().parent
PINE_ISLAND_DATA = DOCS_DIRECTORY.parents[1] / "shared/data/pine_island/pine_island.npz"
DRAW_DIMENSIONS = ["chain", "draw"]


def run_project(page):
    """Return the problem and the result of the project whose files are listed on `page`."""
    text = (DOCS_DIRECTORY / page).read_text("utf-8")
    for name, content in re.findall(r"^`(\S+)`\n```\w+\n(.*?)```", text, re.DOTALL | re.MULTILINE):
        Path(name).write_text(content, encoding="utf-8")
    problem = rd.read_problem("problem.toml")
    return problem, rd.invert(problem, seed=0)


def run_python_blocks(page, last_variable="result"):
    """Return the variables of the Python blocks on `page`, until one sets `last_variable`."""
    text, variables = (DOCS_DIRECTORY / page).read_text("utf-8"), {}
    for block in re.findall(r"```py(?:thon)?\n(.*?)```", text, re.DOTALL):
        if last_variable not in variables:
            exec(block, variables)
    return variables


def plot_fit(axes, positions, problem, result):
    """Plot the data and the mean prediction against `positions`, which has one for each datum."""
    prediction = result.groups["posterior_predictive"]["prediction"].mean(DRAW_DIMENSIONS).values
    order = np.argsort(positions)
    axes.plot(np.sort(positions), prediction[order], label="fit")
    axes.plot(positions, problem.data, ".", color="k", label="measured")
    axes.legend(frameon=False)


def plot_draws(axes, result, names):
    """Plot the posterior draws of the two parameters in `names`."""
    axes.plot(*(result.posterior[name].values.ravel() for name in names), ".", ms=2, alpha=0.3)


def plot_field_maps(figure, mesh, true_field, result, sensors):
    """Map ln `true_field`, and the posterior mean and standard deviation of ln k, on `mesh`."""
    draws, truth = np.log(result.posterior["k"]), np.log(true_field)
    mean, sd = draws.mean(DRAW_DIMENSIONS).values, draws.std(DRAW_DIMENSIONS).values
    shared_scale = {"vmin": min(truth.min(), mean.min()), "vmax": max(truth.max(), mean.max())}
    panels = [
        ("True ln k, and the sensors", truth, shared_scale),
        ("Posterior mean", mean, shared_scale),
        ("Posterior standard deviation", sd, {"cmap": "magma"}),
    ]
    for axes, (title, values, style) in zip(figure.subplots(1, 3), panels, strict=True):
        image = axes.tripcolor(*mesh.p, mesh.t.T, values, shading="gouraud", **style)
        axes.plot(*np.transpose(sensors), "o", ms=3, mfc="w", mec="k", mew=0.5)
        axes.set(title=title, aspect="equal")
        figure.colorbar(image, shrink=0.8)


def draw_combustor(figure):
    """Draw the README's picture."""
    problem = rd.examples.combustor_2d()
    result = rd.invert(problem, seed=0, ess=2000)
    state = result.groups["field"]
    model, data, answer = figure.subplots(1, 3, width_ratios=[1.45, 1, 1])
    x, y = state["points"].values / state["points"].values.max() * 18
    fuel = state["mean"].values[state["vertex_unknowns"].values[0]]
    model.tricontourf(x, y, state["cells"].values.T, fuel.clip(0), 24, cmap="magma")
    model.set(title="A model: fuel in a burner", xlabel="mm", ylabel="mm")
    plot_fit(data, np.arange(1, 1 + problem.data.size), problem, result)
    data.set(title="Its data", xlabel="mm", ylabel="mean fuel")
    plot_draws(answer, result, TRUTH)
    answer.plot(*TRUTH.values(), "+", color="C3", ms=12, mew=2, label="truth")
    title = f"The answer, from {result.summary['full_solves']} solves"
    answer.set(title=title, xlabel="ln A", ylabel="E")
    answer.legend(frameon=False)


def draw_pumping_test(figure):
    """Draw the fit, the posterior and the forecast of the pumping test."""
    problem, result = run_project("tutorials/pumping-test.md")
    data, posterior, forecast = figure.subplots(1, 3)
    minutes = re.findall(r"^(\d+);\S", Path("piezometer.csv").read_text("utf-8"), re.MULTILINE)
    plot_fit(data, np.array(minutes, float), problem, result)
    data.set(title="The piezometer", xlabel="minutes", ylabel="drawdown (m)", xscale="log")
    plot_draws(posterior, result, ["transmissivity", "storage"])
    posterior.set(title="The posterior", xlabel="transmissivity (m²/day)", ylabel="storage")
    bands = result.summary["forecasts"]["neighbour"]
    forecast.fill_between(bands["at"], bands["q05"], bands["q95"], alpha=0.3, label="90% band")
    forecast.plot(bands["at"], bands["q50"], label="median")
    forecast.set(title="The neighbour's well", xlabel="days", ylabel="drawdown (m)", xscale="log")
    forecast.legend(frameon=False)


def draw_executable(figure):
    """Draw the fit, the posterior and the forecast of the river."""
    problem, result = run_project("tutorials/executable.md")
    data, posterior, forecast = figure.subplots(1, 3)
    stations = re.findall(r"^S(\d+)", Path("oxygen.csv").read_text("utf-8"), re.MULTILINE)
    plot_fit(data, np.array(stations, int), problem, result)
    data.set(title="The river", xlabel="station", ylabel="oxygen")
    plot_draws(posterior, result, ["decay", "aeration"])
    posterior.set(title="The posterior", xlabel="decay (1/day)", ylabel="aeration (1/day)")
    forecast.hist(result.forecasts["minimum"].values.ravel(), 25)
    forecast.set(title="The forecast", xlabel="lowest oxygen", ylabel="draws")


def draw_mesh(figure):
    """Draw the plate's conductivity."""
    shutil.copy(DOCS_DIRECTORY / "tutorials" / "plate.msh", ".")
    variables = run_python_blocks("tutorials/mesh.md")
    figure.set_figheight(1.8)
    plot_field_maps(figure, *map(variables.get, ["mesh", "truth", "result", "thermometers"]))


def draw_fields(figure):
    """Draw the aquifer's conductivity."""
    variables = run_python_blocks("how-to/fields.md")
    plot_field_maps(figure, *map(variables.get, ["mesh", "truth", "result", "wells"]))


def draw_geothermal(figure):
    """Draw the reservoir's permeability, plume, steam zone and forecasts beside the truth."""
    variables = run_python_blocks("tutorials/geothermal.md", last_variable="plume")
    problem, result = variables["problem"], variables["result"]
    truth = {"log_k": problem.prior["log_k"].sample(seed=0), **reservoir_slice.TRUTH}
    true_maps = variables["maps"](**truth)
    mean_log_k = result.posterior["log_k"].mean(DRAW_DIMENSIONS).values
    columns = [
        ("log₁₀ k (m²)", truth["log_k"], "mean", mean_log_k, "cividis"),
        ("natural T (°C)", true_maps["temperature"], "mean", variables["plume"], "inferno"),
        (
            "steam",
            true_maps["steam"] > 0.01,
            "probability",
            variables["steam_probability"],
            "Blues",
        ),
    ]
    figure.set_figheight(4.4)
    panels = figure.subplots(2, 4)
    for pair, (name, true_values, statistic, values, colours) in zip(
        panels.T, columns, strict=False
    ):
        style = {"cmap": colours, "vmin": true_values.min(), "vmax": true_values.max()}
        for axes, title, array in zip(
            pair, [f"True {name}", f"Posterior {statistic}"], [true_values, values], strict=True
        ):
            image = axes.imshow(array.T, origin="lower", extent=(0, 1500, 1500, 0), **style)
            axes.plot(reservoir_slice.WELL_POSITIONS, [500] * 5, "o", ms=3, mfc="w", mec="k")
            axes.set(title=title, xticks=[], yticks=[0, 500, 1000, 1500] * (colours == "cividis"))
        figure.colorbar(image, ax=pair, location="bottom", shrink=0.8, pad=0.02)
    units = {"later_pressure": ("Pressure (MPa)", 1e6), "later_enthalpy": ("Enthalpy (kJ/kg)", 1e3)}
    weeks = reservoir_slice.FORECAST_TIMES / reservoir_slice.WEEK
    for axes, (name, (title, unit)) in zip(panels[:, 3], units.items(), strict=True):
        bands = result.forecasts[name].quantile([0.05, 0.95], DRAW_DIMENSIONS).values / unit
        for well, true_values in enumerate(problem.forecasts[name](truth).T / unit):
            axes.fill_between(weeks, *bands[..., well], alpha=0.3, color=f"C{well}", lw=0)
            axes.plot(weeks, true_values, ".", color=f"C{well}")
        axes.set(title=title, xlabel="weeks")


def draw_pine_island(figure):
    """Draw the glacier's measured speed, and the Laplace approximation of its friction."""
    shutil.copy(PINE_ISLAND_DATA, ".")
    plot_glacier_maps(figure, run_python_blocks("tutorials/pine-island.md"))


def plot_glacier_maps(figure, variables):
    """Map the speed, log10 β and its standard deviation, from the tutorial's `variables`."""
    plan, friction_mesh = variables["plan"], variables["friction_mesh"]
    to_plan = skfem.Basis(friction_mesh, skfem.ElementQuad1()).probes(plan.p) / np.log(10)
    speed = variables["speed"][variables["nodes"]]
    panels = [
        ("Measured speed (m/a), and the gate", speed, "viridis"),
        ("Most probable log₁₀ β (kPa a/m)", to_plan @ variables["log_beta"], "cividis"),
        ("Its standard deviation", to_plan @ variables["log_beta_sd"], "magma"),
    ]
    figure.set_figheight(3.6)
    for axes, (title, values, colours) in zip(figure.subplots(1, 3), panels, strict=True):
        image = axes.tripcolor(*plan.p / 1e3, plan.t.T, values, shading="gouraud", cmap=colours)
        axes.set(title=title, aspect="equal", xlabel="km", xticks=[-1650, -1600, -1550])
        figure.colorbar(image, shrink=0.8)
    figure.axes[0].plot(*np.transpose(variables["gate"]) / 1e3, color="C3")


def draw_plots(_):
    """Return the figure that the guide to plots makes."""
    return run_python_blocks("how-to/plots.md")["result"].plot_fit(residuals=True)


PICTURES = {
    "combustor": draw_combustor,
    "pumping-test": draw_pumping_test,
    "executable": draw_executable,
    "mesh": draw_mesh,
    "fields": draw_fields,
    "geothermal": draw_geothermal,
    "pine-island": draw_pine_island,
    "plots": draw_plots,
}


def compress_picture(path):
    """Rewrite the PNG file at `path` with a palette of 256 colours."""
    with Image.open(path) as image:
        quantised = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    quantised.save(path, optimize=True)


def main(names):
    """Draw the pictures in `names`, each in an empty working directory."""
    if unknown_names := sorted(set(names) - set(PICTURES)):
        raise SystemExit(f"Unknown pictures {unknown_names}: choose from {list(PICTURES)}.")
    for name in names:
        if name == "pine-island" and not PINE_ISLAND_DATA.exists():
            print(f"Skipped {name}: {PINE_ISLAND_DATA} is missing.")
            continue
        figure = Figure(figsize=(10, 2.7), layout="constrained")
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            figure = PICTURES[name](figure) or figure
        figure.savefig(
            path := DOCS_DIRECTORY / "images" / f"{name}.png", dpi=900 / figure.get_figwidth()
        )
        compress_picture(path)


if __name__ == "__main__":
    main(sys.argv[1:] or list(PICTURES))
