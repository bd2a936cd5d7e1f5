"""Showing many explanations: as a self-contained HTML page, or as text for a terminal."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files
from itertools import groupby
from typing import Any, NamedTuple

from captum_amortized.display.check import caption, findings
from captum_amortized.display.explanation import Explanation, lines
from captum_amortized.display.layout import AGAINST_TARGET, FOR_TARGET, Piece
from captum_amortized.display.markup import TEMPLATES
from captum_amortized.files.access import printable

_N_LEVELS = 10
_SIGNS = {FOR_TARGET: "p", AGAINST_TARGET: "n"}


#: Plain text; text with its CSS classes and its score; or a link with its id and its target.
_Part = str | tuple[str, ...]
TEMPLATES.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
TEMPLATES.filters.update(
    {
        "count": "{:,}".format,
        "anchor": lambda text: "-".join(re.findall(r"\w+", text.lower())),
        "sha256": lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
    }
)


class Article(NamedTuple):
    """What a page shows for one text. ``filters.js`` reads the fields in this order.

    Attributes:
        header: The text's number, its caption and any notes.
        lines: The label and the parts of each text, such as those of a pair or a chat.
        footers: The lines below the text.
        is_flagged: Whether to draw attention to it, as to a mistake.
    """

    header: list[str]
    lines: list[tuple[str, list[_Part]]]
    footers: list[str]
    is_flagged: bool

    @classmethod
    def of(
        cls, number: int, explanation: Explanation, *notes: str, is_flagged: bool = False
    ) -> "Article":
        """Return the article for an explanation. Empty notes are left out."""
        header = [f"{number:,}", caption(explanation), *filter(None, notes)]
        parts = [_labelled(line, f"t{number}") for line in lines(explanation)]
        return cls(header, parts, list(findings(explanation)), is_flagged)


def _labelled(line: list[Piece], prefix: str) -> tuple[str, list[_Part]]:
    """Return a line's label and parts. Gaps and words too faint to shade are joined into runs."""
    label = line.pop(0).text if line and "label" in line[0].marks else ""
    parts: list[_Part] = []
    for classes, pieces in groupby((x for x in line if x.text), _classes):
        if not classes:
            parts.append("".join(x.text for x in pieces))
        for x in pieces if classes else ():
            rest = [y and prefix + y for y in x.link or ()] or [f"{x.score:.3g}" if x.score else ""]
            parts.append((x.text, classes, *rest))
    return label, parts


def _classes(piece: Piece) -> str:
    level = round(piece.strength * _N_LEVELS)
    return " ".join([f"{_SIGNS[piece.colour]}{level}", *piece.marks] if level else piece.marks)


def document(template: str, title: str, *, script: str = "", **values: Any) -> Iterator[str]:
    """Yield the parts of a page, which may hold thousands of texts. ``script`` names a file."""
    code = script and (files(__package__) / "templates" / script).read_text(encoding="utf-8")
    return TEMPLATES.get_template(template).generate(
        title=title, script=code, signs=_SIGNS, n_levels=_N_LEVELS, **values
    )


def explanation_ansi(explanation: Explanation, *, colour: bool = True) -> str:
    """Return the caption, the shaded text and any findings.

    Without ``colour``, top features get brackets. The line that says what the scores mean is the
    same for a whole list, so the caller prints it once.
    """
    body = ("".join(_piece_ansi(piece, colour) for piece in line) for line in lines(explanation))
    below = (f"  {line}" for line in (*body, *map(printable, findings(explanation))))
    return "\n".join([printable(caption(explanation)), *below])


def _piece_ansi(piece: Piece, colour: bool) -> str:
    text = printable(piece.text)
    if not colour:
        return f"[{text}]" if piece.strength >= 0.5 and (piece.score or 0) > 0 else text
    if "focus" in piece.marks:
        return f"\x1b[1m{text}\x1b[0m"
    if piece.strength < 0.15:
        return text
    red, green, blue = (round(255 + (x - 255) * piece.strength * 0.8) for x in piece.colour)
    return f"\x1b[38;2;0;0;0;48;2;{red};{green};{blue}m{text}\x1b[0m"
