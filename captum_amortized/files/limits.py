"""The largest inputs that are read, so that a stray one is refused and does not fill the memory."""

import json
from collections.abc import Iterator
from typing import IO, Any

#: The most characters in one text: a dozen novels.
LONGEST_TEXT = 10_000_000
#: The most characters in one line of a file. JSON may spell one character with twelve.
LONGEST_LINE = 200_000_000
DEEPEST_JSON = 100


def check_text(text: str, place: str) -> str:
    """Return ``text``, or raise if it is beyond the limit or holds half of a character."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(
            f"{place} has {len(text):,} characters, and the limit for one text is {LONGEST_TEXT:,}."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{place} is not valid Unicode: {error.reason}.") from None
    return text


def bounded_lines(file: IO[str], name: object) -> Iterator[str]:
    """A file's lines, of which none beyond the limit is read to its end."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), start=1):
        if len(line) > LONGEST_LINE:
            raise ValueError(
                f"Line {number} of {name} is longer than the limit of {LONGEST_LINE:,} characters."
            )
        yield line


def parse_json(document: str | bytes, place: object) -> Any:
    """The value of a JSON document. A fault names ``place``."""
    too_deep = ValueError(f"{place} nests deeper than the limit of {DEEPEST_JSON} levels of JSON.")
    try:
        value = json.loads(document)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(DEEPEST_JSON):
        inner = (x.values() if isinstance(x, dict) else x for x in filter(_is_nested, level))
        if not (level := [x for items in inner for x in items if _is_nested(x)]):
            return value
    raise too_deep


def _is_nested(value: object) -> bool:
    return isinstance(value, dict | list)
