"""Explanations from a stream, from their dicts, or from a file of those."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from math import isfinite
from os import PathLike
from pathlib import Path
from typing import Any

from captum_amortized.display.explanation import Explanation
from captum_amortized.files.encoding import detect_encoding
from captum_amortized.files.limits import bounded_lines, parse_json

#: Explanations or their dicts, or the path of a JSON Lines file with a dict on each line.
Explanations = Iterable[Explanation | Mapping[str, Any]] | str | PathLike[str]


def read_explanations(source: Explanations) -> Iterator[Explanation]:
    """Read one at a time. A fault names the place where it is."""
    if isinstance(source, str | PathLike):
        return _from_file(Path(source))
    if isinstance(source, Explanation | Mapping) or not isinstance(source, Iterable):
        raise TypeError(f"Expected several explanations, or a file; got {type(source).__name__}.")
    return (_checked(item, f"Item {i}") for i, item in enumerate(source))


def _from_file(path: Path) -> Iterator[Explanation]:
    with path.open(encoding=detect_encoding(path, "Save it as UTF-8.")) as file:
        for number, line in enumerate(bounded_lines(file, path), start=1):
            if text := line.strip("\ufeff \t\n"):
                place = f"Line {number} of {path}"
                yield _checked(parse_json(text, place), place)


def _own_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """A stored result may have more, such as its input's id."""
    return {field.name: values[field.name] for field in fields(Explanation) if field.name in values}


def _checked(item: object, place: str) -> Explanation:
    if not isinstance(item, Explanation | Mapping):
        raise TypeError(f"{place} must be an Explanation or its dict; got {item!r:.60}.")
    try:
        found = item if isinstance(item, Explanation) else Explanation.from_dict(_own_keys(item))
        has_words = not isinstance(found.features, str) and len(found.features) == len(found.scores)
        names = (*found.features, found.label, found.predicted_label or "")
        numbers = (*found.scores, *(found.probabilities or ()), found.probability or 0)
        if has_words and all(isinstance(x, str) for x in names) and all(map(isfinite, numbers)):
            return found
    except TypeError as error:
        raise ValueError(f"{place} is not an explanation: {error}.") from None
    raise ValueError(f"{place} must have a finite score for each feature, and strings for names.")
