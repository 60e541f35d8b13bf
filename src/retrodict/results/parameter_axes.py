"""The axes of a problem's unknowns in a result."""

from retrodict.models.axes import Axes
from retrodict.probability.problem import Problem
from retrodict.results.coordinates import resolve_axes


def resolve_parameter_axes(problem: Problem) -> dict[str, Axes]:
    """Return the resolved axes of each parameter and of each unknown of the noise."""
    likelihood = problem.likelihood
    axes = problem.parameter_axes | dict.fromkeys(likelihood.unknowns, Axes(()))
    for name, labels in likelihood.unknown_labels.items():
        axes[name] = Axes.from_labels(labels.dimension, labels.values)
    return resolve_axes(axes, ())
