"""Reading stored explanations, and converting explanations for pandas and for shap."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from math import isclose, isfinite
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from captum_amortized.display.explanation import Explanation
from captum_amortized.files.access import TextFile, detect_encoding, json_items
from captum_amortized.text.encoding import text_parts

if TYPE_CHECKING:
    import pandas

#: Explanations or their dicts, or the path of a file of such dicts: JSON Lines or a JSON array.
Explanations = Iterable[Explanation | Mapping[str, Any]] | str | PathLike[str]

_COLUMNS = ("input", "position", "feature", "score", "label")
# A probability that was rounded to 0 or 1 is taken to be this far from it.
_FLOOR, _ROUNDING = 1e-300, 2**-54


def to_frame(explanations: Explanations | Explanation) -> "pandas.DataFrame":
    """Return a data frame with a row for each feature of each input.

    The columns are ``input`` and ``position``, which count from 0, ``feature``, ``score`` and
    ``label``. Where they apply, ``probability`` or ``value``, ``predicted_label``, ``against``, a
    table's ``cell``, a text's ``start``, ``end`` and ``segment``, and a chat's ``message``,
    ``role``, ``document_id`` and ``document_title`` follow.

    Args:
        explanations: One explanation, or anything that :func:`summarize` takes.

    Example:
        >>> from captum_amortized import Explanation, to_frame
        >>> to_frame([Explanation(features=("age", "income"), scores=(0.5, -1.0), label="yes")])
           input  position feature  score label
        0      0         0     age    0.5   yes
        1      0         1  income   -1.0   yes
    """
    import pandas

    rows = [
        dict(zip(_COLUMNS, (number, i, feature, x.scores[i], x.label), strict=True)) | _about(x, i)
        for number, x in enumerate(_listed(explanations))
        for i, feature in enumerate(x.features)
    ]
    return pandas.DataFrame(rows, columns=None if rows else _COLUMNS)


def _about(explanation: Explanation, index: int) -> dict[str, object]:
    """Return the optional cells of one feature's row."""
    names = ("probability", "value", "predicted_label", "against")
    cells = {name: getattr(explanation, name) for name in names}
    if explanation.values:
        cells["cell"] = explanation.values[index]
    if explanation.offsets:
        cells["start"], cells["end"] = explanation.offsets[index]
        cells["segment"] = explanation.segments[index] if explanation.segments else 0
    if explanation.origins:
        origin = explanation.origins[index]
        cells |= {"message": origin.message, "role": origin.role}
        cells |= {f"document_{x}": getattr(origin.document, x, None) for x in ("id", "title")}
    return {name: cell for name, cell in cells.items() if cell is not None}


def to_shap(explanations: Explanations | Explanation) -> Any:
    """Return a ``shap.Explanation``, for ``shap.plots.text``, ``bar`` and ``waterfall``.

    It has a row for each input, which is explained for its own class. A base value is the model's
    output minus the sum of the scores, so a plot ends at the real log-odds or value. With
    ``readout="shapley"``, that is the output for an empty input. It is 0 for selection scores, and
    where the model was not called. This needs the package ``shap``.

    Args:
        explanations: One explanation, for a single row, or anything that :func:`summarize` takes.
    """
    import shap

    if not (listed := list(_listed(explanations))):
        raise ValueError("There are no explanations to convert. A stream can be read only once.")
    # shap cannot draw a text that has no feature.
    listed = [x if x.features else replace(x, features=("",), scores=(0.0,)) for x in listed]
    names = [list(x.features) for x in listed]
    is_table = all(x.text is None for x in listed) and names.count(names[0]) == len(names)
    cells = [np.array(x.values or _with_gaps(x), dtype=object) for x in listed]
    converted = shap.Explanation(
        _stacked([np.array(x.scores, dtype=float) for x in listed]),
        np.array(list(map(_base_value, listed))),
        _stacked(cells) if any(x.text is not None or x.values for x in listed) else None,
        feature_names=names[0] if is_table else names,
    )
    return converted[0] if isinstance(explanations, Explanation) else converted


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    """Return a matrix or, for rows of several lengths, an array of arrays, as shap's own are."""
    is_even = len(set(map(len, rows))) == 1
    return np.stack(rows) if is_even else np.fromiter(rows, dtype=object)


def _with_gaps(explanation: Explanation) -> list[str]:
    """Return each feature with the text up to the next, so that together they spell the text."""
    if explanation.text is None or not explanation.offsets:
        return list(explanation.features)
    parts, offsets = text_parts(explanation.text), explanation.offsets
    segments = explanation.segments or (0,) * len(offsets)
    shifts = (0, len(parts[0]) + 1)
    starts = [
        shifts[segment] + start for segment, (start, _) in zip(segments, offsets, strict=True)
    ]
    whole = " ".join(parts)
    end = shifts[segments[-1]] + offsets[-1][1] if explanation.truncated else len(whole)
    return [whole[a:b] for a, b in zip([0, *starts[1:]], [*starts[1:], end], strict=True)]


def _base_value(explanation: Explanation) -> float:
    output, share, known = explanation.value, explanation.probability, explanation.probabilities
    if share is not None and known is not None:
        rest = max(1 - share, _ROUNDING)
        if explanation.against is not None and len(known) > 2:
            if explanation.classes is None:
                raise ValueError(
                    "A dict does not say which output against= named. Pass the object."
                )
            rest = known[explanation.classes.index(explanation.against)]
        elif len(known) > 1 and isclose(sum(known), 1, abs_tol=1e-5):
            rest = sum(x for i, x in enumerate(known) if i != explanation.target)
        output = float(np.log(max(share, _FLOOR) / max(rest, _FLOOR)))
    is_known = output is not None and explanation.score_kind == "additive"
    return (output or 0.0) - sum(explanation.scores) if is_known else 0.0


def _listed(source: Explanations | Explanation) -> Iterator[Explanation]:
    return read_explanations([source] if isinstance(source, Explanation) else source)


def read_explanations(source: Explanations) -> Iterator[Explanation]:
    """Yield the explanations one at a time. An error names the item or the line that is wrong."""
    if isinstance(source, str | PathLike):
        return _from_file(Path(source))
    if isinstance(source, Explanation | Mapping) or not isinstance(source, Iterable):
        raise TypeError(f"Expected several explanations, or a file; got {type(source).__name__}.")
    return (_checked(item, f"Item {i}") for i, item in enumerate(source))


def _from_file(path: Path) -> Iterator[Explanation]:
    lines = TextFile(path, str(path), detect_encoding(path), advice="Save it as UTF-8.")
    return (_checked(item, place) for place, item in json_items(lines, lines.name))


def _fields_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys that are not fields of ``Explanation``, such as an id that the user added."""
    names = [field.name for field in fields(Explanation)] + ["documents"] * ("origins" in values)
    return {name: values[name] for name in names if name in values}


def _checked(item: object, place: str) -> Explanation:
    if not isinstance(item, Explanation | Mapping):
        raise TypeError(f"{place} must be an Explanation or its dict; got {item!r:.60}.")
    try:
        found = item if isinstance(item, Explanation) else Explanation.from_dict(_fields_of(item))
        has_scores = not isinstance(found.features, str) and len(found.features) == len(
            found.scores
        )
        names = (*found.features, found.label, found.predicted_label or "")
        numbers = (*found.scores, *(found.probabilities or ()), found.probability or 0)
        if has_scores and all(isinstance(x, str) for x in names) and all(map(isfinite, numbers)):
            return found
    except TypeError as error:
        raise ValueError(f"{place} is not an explanation: {error}.") from None
    raise ValueError(f"{place} must have a finite score for each feature, and strings for names.")
