"""The text of `summary.json`."""

import json
from collections.abc import Mapping
from typing import Any

MAX_INDENTED_BYTES = 2**16  # indentation takes several times as long as compact encoding


def format_json(summary: Mapping[str, Any]) -> str:
    """Return `summary` as strict JSON: indented, or if it is large, with a line for each name."""
    encode = json.JSONEncoder(allow_nan=False).encode

    def format_entries(value: Any, depth: int) -> str:
        """Return `value` with a line for each key, down to two levels."""
        if depth == 2 or not (isinstance(value, dict) and value):
            return encode(value)
        indent = "  " * depth
        lines = [f"{indent}  {encode(k)}: {format_entries(v, depth + 1)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    text = format_entries(summary, 0)
    return (text if len(text) > MAX_INDENTED_BYTES else json.dumps(summary, indent=2)) + "\n"
