"""The first line of a template or an instruction file, which declares the delimiter."""

from retrodict.errors import InputError


def parse_delimiter(line: str, file_name: str, keywords: tuple[str, str], reserved: str) -> str:
    """Return the delimiter that follows one of `keywords` in `line`.

    It is one character, and neither a letter, a digit nor one of `reserved`.
    """
    words = line.split()
    if len(words) != 2 or words[0].lower() not in keywords or len(words[1]) != 1:
        raise InputError(
            f"{file_name}, line 1: expected {keywords[0]!r}, a space and one delimiter character, "
            f"as in '{keywords[0]} ~', not {line.strip()!r:.60}."
        )
    if words[1].isalnum() or words[1] in reserved:
        raise InputError(
            f"{file_name}, line 1: {words[1]!r} cannot be the delimiter. Use a character such as ~."
        )
    return words[1]
