"""Generate `reference/api.md` from signatures and docstrings: python docs/build_reference.py"""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import reduce
from pathlib import Path

import retrodict as rd
from retrodict.models.base import Traceable

PAGE_PATH = Path(__file__).resolve().parent / "reference" / "api.md"
INTRODUCTION = """# Python API

<!-- Generated from the docstrings by docs/build_reference.py -->

Every public name, after `import retrodict as rd`. Calling a class returns an instance of it,
and `Floats` is a NumPy array of float64.
Members that are not listed are internal. `rd.__version__` is the release, as a string."""

# For each section: its public names, and links to the pages that explain them.
SECTIONS = {
    "Inversion": (
        "invert approximate_posterior Result load sample_prior PriorSample best_fit BestFit "
        "UniformBox StretchedGaussian",
        "[Inversion](invert.md) and [Which method runs when](strategies.md)",
    ),
    "Problems": (
        "Problem read_problem Normal LogNormal Uniform LogUniform MultivariateNormal "
        "GaussianNoise StudentNoise LogNormalNoise PoissonNoise NegativeBinomialNoise Likelihood "
        "Forecast",
        "[Problems](problems.md) and [Noise and forecasts](noise-and-forecasts.md)",
    ),
    "Functions and programs": (
        "BlackBox Differentiable Executable Output UMBridge",
        "[Models](problems.md#models) and [A simulator's outputs](outputs.md)",
    ),
    "Fields": (
        "Matern KernelField Brownian check_derivatives laplace Gaussian parameter_subspace "
        "Subspace InSubspace",
        "[Fields](fields.md)",
    ),
    "Grids and files": (
        "Grid PilotPoints read_array read_points read_covariance correlate_priors",
        "[Grids, pilot points and array files](grids.md)",
    ),
    "Meshes": (
        "fem.mesh fem.pde fem.PointSource fem.Points fem.Average fem.Outflow "
        "fem.Difference fem.Total fem.sensors "
        "fem.model fem.Integral fem.Fixed fem.Sliding "
        "fem.extrude fem.extruded_model fem.Lagrange fem.Discharge",
        "[Balance laws](meshes.md) and [Weak forms](equations.md#weak-forms)",
    ),
    "Equations": (
        "from_matrices Factor ResidualModel Term Geometry Time UnsteadyModel Krylov Kronecker "
        "FastDiagonalisation",
        "[Matrices](equations.md#matrices) and [Time steps](time.md)",
    ),
    "Finite volumes": (
        "fvm.build_grid fvm.Grid fvm.build_model fvm.VolumeModel fvm.Source fvm.Sensor "
        "fvm.select_upwind fvm.compute_harmonic_mean fvm.build_reservoir fvm.Well "
        "fvm.compute_corey_permeabilities fvm.compute_van_genuchten_permeabilities "
        + " ".join(f"fvm.water.{name}" for name in rd.fvm.water.__all__),
        "[Finite volumes](finite-volumes.md)",
    ),
    "Reduced models": (
        "reduce ReducedModel ReducedTrajectory Joint JointModel",
        "[Reduced models](reduced-models.md)",
    ),
    "Errors": (
        "RetrodictError NotConverged InputError ModelError StorageError OutOfMemoryError "
        "SolveError UnexpectedError",
        "[Errors](invert.md#errors)",
    ),
    "Examples": (
        " ".join(f"examples.{name}" for name in rd.examples.__all__),
        "[Built-in examples](examples.md)",
    ),
}

# Every member of these classes is public, unless `INTERNAL_MEMBERS` or the model interface has it.
ENUMERATED_CLASSES = ("Result", "PriorSample", "ReducedModel", "ReducedTrajectory", "JointModel")
INTERNAL_MEMBERS = """
    build_initial_guesses compute_outputs coordinates domain estimate_truncation_errors frame
    from_trajectory_model full get_guess_function build_selector gradient_model layout
    output_map pad_arrays parameter_map read_file solve_coefficients solve_state_columns
    solve_states solver state_map unrestricted_notes with_layout data_shape stored_data_shape
"""
LISTED_MEMBERS = {
    "Result": "summary reduced_model subspace",
    "PriorSample": "summary",
    "BestFit": "parameters prediction misfit full_solves",
    "Matern": "sample",
    "KernelField": "sample",
    "Brownian": "sample",
    "Grid": "centres volumes select_points",
    "PilotPoints": "sample interpolate",
    "Gaussian": "parameters mean sd variance subspace_variance complement_variance eigenvalues "
    "covariance sample",
    "Subspace": "rank eigenvalues directions bound bounds certified with_rank within moments",
    "ResidualModel": "state sensitivities",
    "UnsteadyModel": "state states sensitivities observing",
    "ReducedModel": "__call__",
    "fvm.Grid": "shape cell_count axes centres volumes find_cells",
    "fvm.VolumeModel": "grid observing with_warm_start",
}
# Users receive instances of these classes, and do not construct them.
RETURNED_CLASSES = (
    *ENUMERATED_CLASSES,
    "BestFit",
    "Gaussian",
    "Subspace",
    "fvm.Grid",
    "fvm.VolumeModel",
)
# Descriptions of the members that have no docstring.
DESCRIPTIONS = {
    "Result.summary": "The dictionary that is saved as [`summary.json`](formats.md#summaryjson).",
    "Result.reduced_model": "The reduced model that was sampled or made the proposals, or None.",
    "Result.subspace": "The `Subspace` that was sampled, or None.",
    "PriorSample.summary": "The verdict and its counts, as in [`prior.nc`](formats.md#priornc).",
    "BestFit.parameters": "The best fit by parameter name, in the user's units.",
    "BestFit.prediction": "The model's outputs at the best fit.",
    "BestFit.misfit": "Minus the log-likelihood at the best fit, up to a constant.",
    "BestFit.full_solves": "The number of solves that the search took.",
    "Subspace.rank": "The number of directions.",
    "Subspace.eigenvalues": "The importance of each direction, the largest first.",
    "Subspace.bounds": "The bound on the KL divergence, for every rank.",
    "Subspace.certified": "Whether `bounds` was estimated on posterior draws.",
    "fvm.Grid.shape": "The number of cells along each divided axis.",
    "fvm.Grid.centres": "A row of coordinates for each cell.",
    "fvm.Grid.volumes": "The volume of each cell.",
    "fvm.VolumeModel.grid": "The model's `Grid`.",
    "ReducedModel.shape": "The shape of the predicted data.",
    "ReducedModel.spectra": "The snapshots' singular values, by basis.",
    "ReducedModel.errors": "For a `JointModel`, each size's estimated share of `model_error`.",
    "ReducedModel.notes": "Sentences on the model's limits, such as where it has no solution.",
}


def get_public_object(name: str) -> object:
    """Return the object that `rd.<name>` refers to."""
    return reduce(getattr, name.split("."), rd)


def list_members(name: str) -> list[str]:
    """Return the public members of `rd.<name>`."""
    members = LISTED_MEMBERS.get(name, "").split()
    if name in ENUMERATED_CLASSES:
        cls = get_public_object(name)
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        candidates = {*dir(cls), *(field.name for field in fields)}
        candidates -= {*INTERNAL_MEMBERS.split(), *dir(Traceable)}
        members += sorted(member for member in candidates if not member.startswith("_"))
    return members


def get_return_annotation(function: object) -> str:
    """Return " -> " and the annotation as the source spells it; "" for a class or for `Any`."""
    if not inspect.isfunction(function):
        return ""
    # The repr of an annotation depends on the version of Python, and its source does not.
    annotation = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].returns
    text = ast.unparse(annotation).replace("'", "")
    return "" if text == "Any" else f" -> {text}"


def format_signature(label: str, function: object) -> str:
    """Return the signature of `function` under the name `label`, without the parameters' types."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    text = f"{label}{inspect.Signature(parameters)}{get_return_annotation(function)}"
    return text.replace("=<factory>", "={}")


def format_docstring(value: object) -> str:
    """Return the docstring of `value` as Markdown, with each `name: text` line as a list item."""
    paragraphs = []
    for paragraph in inspect.getdoc(value).split("\n\n"):
        unwrapped = re.sub(r"\n +", " ", paragraph)
        paragraphs.append(
            re.sub(
                r"(?:\A|(?<=\.\n))([a-z_]\w*(?:, \w+)*): ",
                lambda match: f"- `{match[1].replace(', ', '`, `')}`: ",
                unwrapped,
            )
        )
    return "\n\n".join(paragraphs)


def format_member(name: str, member: str) -> str:
    """Return the table row of `member`, which belongs to the class `rd.<name>`."""
    value = inspect.getattr_static(get_public_object(name), member, None)
    description = DESCRIPTIONS.get(f"{name}.{member}")
    if description is None:
        if not hasattr(value, "__get__") or not value.__doc__:
            raise ValueError(f"{name}.{member} needs a docstring or an entry in DESCRIPTIONS.")
        description = " ".join(value.__doc__.split())
    label = format_signature(member, value) if inspect.isfunction(value) else member
    cells = [cell.replace("|", "\\|") for cell in (f"`.{label}`", description)]
    return f"| {' | '.join(cells)} |"


def format_entry(name: str) -> str:
    """Return the heading, signature, docstring and members of `rd.<name>`."""
    value, members = get_public_object(name), list_members(name)
    blocks = [f"### rd.{name}"]
    if inspect.isclass(value) and issubclass(value, Exception):
        blocks.append(f"Bases: {', '.join(f'`{base.__name__}`' for base in value.__bases__)}.")
    elif name not in RETURNED_CLASSES:
        signature = textwrap.fill(
            format_signature(f"rd.{name}", value),
            width=100,
            subsequent_indent="    ",
            break_on_hyphens=False,
        )
        blocks.append(f"```text\n{signature}\n```")
    blocks.append(format_docstring(value))
    if name in ("ReducedTrajectory", "JointModel"):
        blocks.append("It has every member of [`rd.ReducedModel`](#rdreducedmodel).")
        members = [member for member in members if member not in list_members("ReducedModel")]
    if members:
        rows = [format_member(name, member) for member in members]
        blocks.append("\n".join(["| Member | Description |", "| --- | --- |", *rows]))
    return "\n\n".join(blocks)


def render_reference() -> str:
    """Return the text of the page."""
    blocks, index_rows = [], ["| Section | Names |", "| --- | --- |"]
    for title, (names, links) in SECTIONS.items():
        entry_links = [f"[`{name}`](#rd{name.lower().replace('.', '')})" for name in names.split()]
        index_rows.append(f"| {title} | {', '.join(entry_links)} |")
        blocks += [f"## {title}", f"See also {links}.", *map(format_entry, names.split())]
    return "\n\n".join([INTRODUCTION, "\n".join(index_rows), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_reference(), encoding="utf-8")
