"""The sentences on an approximate answer: its method, its error, and the cost of a trusted one."""

from collections.abc import Mapping
from typing import Any

from retrodict.results.names import format_duration

# The sources of draws that are no chains, by the summary's `method`.
SOURCE_DESCRIPTIONS = {
    "emulated-ensemble": "an emulator",
    "ensemble": "an ensemble smoother",
    "laplace": "a normal approximation at the best fit so far",
    "importance": "a rough importance sample",
    "prior": "the prior",
}


def describe_approximation(summary: Mapping[str, Any]) -> list[str]:
    """Return the sentences on the entry `approximation` of `summary`."""
    entry = summary["approximation"]
    source = SOURCE_DESCRIPTIONS.get(entry["method"], f"unfinished chains ({entry['method']})")
    if entry["mean_error"] is None:
        sentences = [
            f"These numbers come from {source}, unchecked.",
            f"Their error cannot be estimated, because {entry['obstacle']}.",
        ]
    else:
        sentences = [
            f"These numbers come from {source}.",
            f"Means are probably within {entry['mean_error']:.2g} standard deviations of the "
            f"posterior's, and standard deviations within {entry['sd_error']:.0%}.",
        ]
    seconds = entry["seconds_to_trusted"]
    duration = f" ({format_duration(float(f'{seconds:.1g}'))})" if seconds else ""
    cost = f"about {entry['solves_to_trusted']:,} solves{duration}"
    return [*sentences, f"A trusted answer would take {cost}."]
