"""What the names, cells and labels of a user's table mean, for Python and for the command."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import TypeVar

T = TypeVar("T")


_TEXT_NAMES = frozenset(
    name + ending
    for name in ("text", "review", "sentence", "comment", "content", "body", "message", "tweet")
    for ending in ("", "s", " text")
)
_BESIDE_TEXTS = re.compile(
    r"(label|target|class|category|sentiment)(s| ?name| ?text)?|rating|score|stars|date"
    r"|(.* )?(ids?|idx|index|uuid|key|number|mask)|unnamed: \d+"
)
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_GAP = "None|nan|NaN|null|<NA>"
# NumPy prints an array without commas.
_LIST = re.compile(rf"[\[(]\s*+(?:(?:{_STRING}|{_GAP})\s*+,?\s*+)*+[\])]")

#: The true classes of one input, or ``None`` if it has no label.
Truth = tuple[str, ...] | None

# NumPy prints a row of numbers with only spaces between them.
_SEPARATOR = re.compile(r"[,;|]|(?<=\b\d) +(?=\d\b)")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0*")


def normalized(name: object) -> str:
    """Spell a name so that case, underscores, extra spaces and byte-order marks do not matter."""
    return " ".join(str(name).replace("_", " ").replace("\ufeff", "").casefold().split())


def is_text_name(name: object) -> bool:
    """Whether a column's name, such as "review", suggests that it holds texts."""
    return normalized(name) in _TEXT_NAMES


def is_beside_texts(name: object) -> bool:
    """Whether a column's name, such as "ticket_id" or "label", shows that it holds no texts."""
    return bool(_BESIDE_TEXTS.fullmatch(normalized(re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name)))))


def columns_named(names: Iterable[T], wanted: object) -> list[T]:
    """Return the columns with exactly that name, or else those with another spelling of it."""
    alike = [name for name in names if normalized(name) == normalized(wanted)]
    return [name for name in alike if name == wanted] or alike


def is_missing(cell: object) -> bool:
    """Whether a cell is ``None``, NaN or one of pandas' missing values."""
    is_nan = isinstance(cell, Real) and cell != cell
    return cell is None or is_nan or type(cell).__name__ in ("NAType", "NaTType")


def spelled(cell: object) -> str:
    """Return a cell as text. A whole number loses the ".0" that a column with gaps gives it."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def listed_strings(cell: str) -> list[str] | None:
    """Return the strings of a list that JSON, Python or NumPy wrote into a cell, if it is one."""
    if not _LIST.fullmatch(cell.strip()):
        return None
    with suppress(ValueError):
        return ["" if is_missing(x) else x for x in json.loads(cell)]
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(x or "''") for x in re.findall(f"({_STRING})|{_GAP}", cell)]
    return None


class LabelMatcher:
    """Reads a column of labels: names in any spelling, indices, lists of either, or rows of flags.

    Args:
        classes: The model's class names.
        is_exclusive: Whether each input has one class. Otherwise a cell lists any number.
        renamed: The class that each of the user's own labels stands for, if any.
        advice: How to say which class an unknown label is.

    Attributes:
        numbered: The classes that the cells gave by their index.
    """

    def __init__(
        self,
        classes: Sequence[str],
        *,
        is_exclusive: bool,
        renamed: Mapping[str, str | None] | None = None,
        advice: str,
    ) -> None:
        self._classes, self._is_exclusive, self._advice = classes, is_exclusive, advice
        self._renamed = {as_label(label): name for label, name in (renamed or {}).items()}
        counts = Counter(map(as_label, classes))
        self._known = {as_label(x): x for x in classes if counts[as_label(x)] == 1}
        # Classes that differ only in spelling must be given exactly.
        self._exact = {x: f"#{i}" for i, x in enumerate(classes) if counts[as_label(x)] > 1}
        self.numbered: dict[int, str] = {}

    def read(self, cells: Sequence[tuple[str, object]], *, takes_indices: bool) -> list[Truth]:
        """Return the classes of each cell, which comes after its place for error messages.

        Numbers are names if all of them are names, and otherwise indices if that is allowed.
        """
        rows = self.labels_in([cell for _, cell in cells])
        numbers = {x for row in rows for x in row or () if x.isdecimal()} - self._renamed.keys()
        known = dict(self._known)
        if takes_indices and not numbers <= known.keys():
            indices = (int(x) for x in numbers if int(x) < len(self._classes))
            self.numbered = {i: self._classes[i] for i in indices}
            known = {x: y for x, y in known.items() if x not in numbers}
            known |= {str(i): name for i, name in self.numbered.items()}
        known |= {f"#{i}": name for i, name in enumerate(self._classes)}
        meanings: dict[str, str | None] = {**known, **self._renamed}
        truths: list[Truth] = []
        for (place, cell), row in zip(cells, rows, strict=True):
            if not meanings.keys() >= set(row or ()):
                raise ValueError(
                    f"{place} has the label {cell!r:.60}, and the model's classes are "
                    f"{list(self._classes)!r:.400}. {self._advice}"
                )
            found = {meanings[x] for x in row or ()}
            truth = tuple(name for name in self._classes if name in found)
            truths.append(None if row is None or (self._is_exclusive and not truth) else truth)
        return truths

    def labels_in(self, cells: Sequence[object]) -> list[list[str] | None]:
        """Return each cell's labels, or ``None`` if it is missing. A flag becomes ``"#index"``."""
        rows = [None if is_missing(cell) else self._split(cell) for cell in cells]
        size = len(self._classes)
        are_flags = [len(row or ()) == size > 1 and set(row or ()) <= {"0", "1"} for row in rows]
        # With two classes, [0, 1] may list both. The other rows show whether they are flags.
        if size == 2 and not self._is_exclusive:
            are_lists = any(len(row) < 2 and set(row) <= {"0", "1"} for row in rows if row)
            are_lists |= any(str(cell) in ("[]", "()") for cell in cells)
            are_flags = [x and not are_lists for x in are_flags]
        return [
            [f"#{i}" for i, flag in enumerate(row) if flag == "1"] if row and is_flags else row
            for row, is_flags in zip(rows, are_flags, strict=True)
        ]

    def _split(self, cell: object) -> list[str]:
        parts = cell if isinstance(cell, list | tuple) else [cell]
        if isinstance(cell, str) and not self._is_exclusive and cell not in self._classes:
            parts = listed_strings(cell) or _SEPARATOR.split(cell.strip("[] "))
        return [label for x in parts if (label := self._exact.get(str(x)) or as_label(x))]


def as_label(cell: object) -> str:
    """Spell a cell so that case, spacing, hyphens and a spreadsheet's ".0" make no difference."""
    text = normalized(re.sub(r"(?<=\w)-", " ", str(cell)))
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text
