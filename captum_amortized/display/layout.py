"""Arranging features and their scores as lines of shaded text, and rows of text as a table."""

from bisect import bisect
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from captum_amortized.files.access import printable
from captum_amortized.text.encoding import Text, text_parts
from captum_amortized.text.spans import Span

if TYPE_CHECKING:
    from captum_amortized.display.explanation import Explanation

# Colour-blind readers can tell blue from orange, and both show on white and on black.
FOR_TARGET = (40, 130, 240)
AGAINST_TARGET = (240, 120, 20)

#: How many features are listed for an input that is not a text.
MAX_LISTED_FEATURES = 30

# Neighbours are joined if their interaction is at least this share of the largest score.
_STRONG_INTERACTION = 0.25

#: Rows of cells, all equally long.
Cells = Sequence[Sequence[str]]


class Piece(NamedTuple):
    """A feature to display, or the plain text between two features.

    Attributes:
        text: The characters to show.
        score: The feature's score. Plain text has ``None``.
        strength: The score's magnitude as a share of the largest in the explanation.
        marks: ``"joined"`` for a phrase of features that interact, ``"checked"`` if a check
            removed any of it, and ``"focus"`` for the entity or answer that is explained. A
            ``"label"`` names the line that it starts.
        link: For a citation, its own anchor within the explanation and the one that it leads to.
    """

    text: str
    score: float | None = None
    strength: float = 0.0
    marks: tuple[str, ...] = ()
    link: tuple[str, str] | None = None

    @property
    def colour(self) -> tuple[int, int, int]:
        """The RGB colour for the score's sign."""
        return AGAINST_TARGET if (self.score or 0) < 0 else FOR_TARGET


def scored_pieces(names: Sequence[str], scores: Sequence[float]) -> list[Piece]:
    """Return a piece for each feature of one explanation."""
    largest = max(map(abs, scores), default=0) or 1
    return [Piece(name, x, abs(x) / largest) for name, x in zip(names, scores, strict=True)]


def strongest(pieces: Sequence[Piece]) -> list[Piece]:
    """Return the pieces with the largest scores by magnitude, largest first."""
    return sorted(pieces, key=lambda piece: -piece.strength)[:MAX_LISTED_FEATURES]


def listing_line(pieces: Sequence[Piece]) -> list[Piece]:
    """Return one line that lists the features, each followed by its score."""
    labelled = (piece._replace(text=f"{piece.text}: {piece.score:.3g}") for piece in pieces)
    return [part for piece in labelled for part in (piece, Piece("  "))]


def text_lines(
    text: Text, pieces: Sequence[Piece], offsets: Sequence[Span], segments: Sequence[int] | None
) -> list[list[Piece]]:
    """Return a line for the text, or for each text of a pair, with the features in their places."""
    located = list(zip(segments or (0,) * len(pieces), offsets, pieces, strict=True))
    return [
        list(_with_gaps(part, [(span, piece) for owner, span, piece in located if owner == index]))
        for index, part in enumerate(text_parts(text))
    ]


def _with_gaps(text: str, located: list[tuple[Span, Piece]]) -> Iterator[Piece]:
    position = 0
    for (start, end), piece in located:
        yield Piece(text[position:start])
        yield piece
        position = end
    yield Piece(text[position:])


class Phrase(NamedTuple):
    """The features from ``first`` to ``last`` inclusive, and their joint score."""

    first: int
    last: int
    score: float


def phrases(explanation: "Explanation") -> list[Phrase]:
    """Return the features in order, with strongly interacting neighbours joined in pairs.

    A pair's score is the sum of its features' scores. For the ablation read-out it is the effect of
    removing both, which is that sum less their interaction.
    """
    scores = explanation.scores
    threshold = _STRONG_INTERACTION * max(map(abs, scores), default=0)
    alone, joined = dict(enumerate(scores)), []
    for pair, effect in sorted(explanation.interactions or (), key=lambda x: -abs(x[1])):
        first, last = sorted(pair)
        is_strong = abs(effect) >= threshold and first in alone and last in alone
        if is_strong and _are_neighbours(explanation, first, last):
            overlap = effect if explanation.readout == "ablation" else 0
            joined.append(Phrase(first, last, alone.pop(first) + alone.pop(last) - overlap))
    return sorted([*joined, *(Phrase(i, i, score) for i, score in alone.items())])


def shaded_text(explanation: "Explanation", text: Text) -> list[list[Piece]]:
    """Return a line of pieces for the text, or for each text of a pair."""
    found, offsets, parts = phrases(explanation), explanation.offsets or (), text_parts(text)
    if len(offsets) != len(explanation.features):
        raise ValueError("To show a text, its explanation must have offsets for each feature.")
    spans = [(offsets[x.first][0], offsets[x.last][1]) for x in found]
    segments = [explanation.segments[x.first] if explanation.segments else 0 for x in found]
    names = [parts[i][start:end] for i, (start, end) in zip(segments, spans, strict=True)]
    checked = set(explanation.check.features if explanation.check else ())
    pieces = [
        piece._replace(marks=_marks(x, checked))
        for piece, x in zip(scored_pieces(names, [x.score for x in found]), found, strict=True)
    ]
    if explanation.focus is not None:
        segment, (start, end) = len(parts) - 1, explanation.focus
        places = list(zip(segments, spans, strict=True))
        # A sentence may hold the focus, and is then shaded as a whole.
        if not any(i == segment and a < end and start < b for i, (a, b) in places):
            place = bisect(places, (segment, (start, end)))
            pieces.insert(place, Piece(parts[segment][start:end], marks=("focus",)))
            spans.insert(place, (start, end))
            segments.insert(place, segment)
    lines = text_lines(text, pieces, spans, segments)
    return list(map(_with_cuts, lines)) if explanation.truncated else lines


def _with_cuts(line: list[Piece]) -> list[Piece]:
    """Mark where the model began and stopped reading, if words lie before or after the features."""
    if len(line) == 1:
        return line
    first, *read, last = line
    start, end = [first], [last]
    if any(map(str.isalnum, first.text)):
        start = [first._replace(marks=("faint",)), Piece("[read from here] ", marks=("verdict",))]
    if any(map(str.isalnum, last.text)):
        end = [Piece(" [read up to here]", marks=("verdict",)), last._replace(marks=("faint",))]
    return [*start, *read, *end]


def _are_neighbours(explanation: "Explanation", first: int, last: int) -> bool:
    """Whether two features follow each other in one text, without the focus between them."""
    segments, offsets, focus = explanation.segments, explanation.offsets, explanation.focus
    if last != first + 1 or (segments and segments[first] != segments[last]):
        return False
    return not (focus and offsets and offsets[first][1] <= focus[0] < offsets[last][0])


def _marks(phrase: Phrase, checked: set[int]) -> tuple[str, ...]:
    is_checked = not checked.isdisjoint((phrase.first, phrase.last))
    return ("joined",) * (phrase.first != phrase.last) + ("checked",) * is_checked


def text_table(cells: Cells, left: Collection[int] = (0,)) -> list[str]:
    """Return the table's lines. Columns in ``left`` are aligned left, and the others right."""
    rows = [[printable(cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (
            cell.ljust(widths[i]) if i in left else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        for row in rows
    )
    return ["   ".join(row).rstrip() for row in aligned]
