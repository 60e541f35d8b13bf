"""The parts of an output file that `after`, `until` and `on` select."""

import re
from functools import cache
from typing import NamedTuple

from retrodict.errors import ModelError

# After `on`: the quote that closes a JSON key, and a unit such as "(m3/s)" or an index.
_MARKER_SUFFIX = re.compile(
    r"""(?:["'](?=\s*+[:=,;\t]))?"""
    r"(?:\s*+(?:\((?![\d\s.,eE+-]*+\)\s*+[^=:\s])[^)]*+\)|\[[^]]*+\])(?=\s*+[=:\d+-]))?"
)
_BORDERED = re.compile(r"\|(.*)\|")


class Block(NamedTuple):
    """Consecutive lines of an output, the first of which has the number `first_line`."""

    first_line: int
    lines: list[str]
    after: str | None = None  # the marker, which is in `marker_line`, directly above `lines`
    on: str | None = None  # the marker, whose line's remainder is the only one of `lines`
    marker_line: str = ""
    is_open_ended: bool = False  # whether only a line without data ends its table


def find_blocks(
    file: str, lines: list[str], after: str | None, until: str | None, on: str | None
) -> list[Block]:
    """Return the marked parts of `lines`, or all of them as one block if there is no marker."""
    if not (marker := after or on):
        return [Block(1, lines)]
    if not (matches := _find_marker(marker, lines)):
        similar = re.search(_compile_marker(marker).pattern, "\n".join(lines), re.IGNORECASE)
        advice = f". Did you mean {similar[0]!r}? Case matters" if similar else ""
        raise ModelError(f"{file} has no line with {marker!r}{advice}")
    if on:
        return [
            Block(i + 1, [_MARKER_SUFFIX.sub("", lines[i][end:], count=1)], on=on)
            for i, end in matches.items()
        ]
    ends = _find_marker(until, lines) if until else {}
    blocks, starts = [], list(matches)
    for start, limit in zip(starts, [*starts[1:], len(lines)], strict=True):
        end = next((i for i in range(start + 1, limit) if i in ends), limit) if ends else limit
        blocks.append(Block(start + 2, lines[start + 1 : end], after, None, lines[start], not ends))
    return blocks


def strip_borders(block: Block) -> Block:
    """Return `block` without the outer bars of its table, unless they may be empty fields."""
    if block.on or "|" not in "".join(block.lines):
        return block
    matches = {line: _BORDERED.fullmatch(line.strip()) for line in block.lines if "|" in line}
    open_widths = {line.count("|") for line, match in matches.items() if not match}
    if open_widths & {line.count("|") for line, match in matches.items() if match}:
        return block
    lines = [match[1] if (match := matches.get(line)) else line for line in block.lines]
    return block._replace(lines=lines)


def _find_marker(marker: str, lines: list[str]) -> dict[int, int]:
    """Map the index of each line that has `marker` to the offset at which the marker ends."""
    search = _compile_marker(marker).search
    return {
        i: match.end() for i, line in enumerate(lines) if marker in line and (match := search(line))
    }


@cache
def _compile_marker(text: str) -> re.Pattern[str]:
    """Match whole words, so that STEP 1 is not found in STEP 10."""
    before, after = r"(?<!\w)" * text[0].isalnum(), r"(?!\w|\.\d)" * text[-1].isalnum()
    return re.compile(before + re.escape(text) + after)
