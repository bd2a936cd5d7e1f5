"""A language model's answer: the scores for a span of it, and its lines in a display."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import index
from typing import TYPE_CHECKING

import numpy as np

from captum_amortized.display.citations import (
    CONFLICT,
    NO_SOURCE,
    VERDICTS,
    Citation,
    citations,
    tokens_in,
)
from captum_amortized.display.layout import Piece, scored_pieces
from captum_amortized.files.prompts import Document, Origin
from captum_amortized.text.spans import thought_end

if TYPE_CHECKING:
    from captum_amortized.display.explanation import Explanation

_NOTES = {CONFLICT: "[conflict]", NO_SOURCE: "[no source]"}
_LONGEST_NAME = 60


def for_answer(explanation: "Explanation", start: int, end: int) -> "Explanation":
    """Return the explanation of the tokens that overlap ``answer[start:end]``."""
    answer, offsets = explanation.answer, explanation.answer_offsets
    scores, values = explanation.token_scores, explanation.token_log_probabilities
    if answer is None or offsets is None:
        raise ValueError("for_answer needs the explanation of a LanguageModel's answer.")
    if scores is None or values is None or explanation.token_gains is None:
        raise ValueError("This explanation has no scores for single tokens. Use FastAblation.")
    if not 0 <= index(start) < index(end) <= len(answer):
        raise ValueError(
            f"start and end must mark some of the answer's {len(answer)} characters; "
            f"got {start} and {end}."
        )
    if not (tokens := np.flatnonzero(tokens_in(offsets, (start, end))).tolist()):
        raise ValueError(f"{answer[start:end]!r} holds none of the answer's tokens.")
    first, last = min(offsets[i][0] for i in tokens), max(offsets[i][1] for i in tokens)
    first += len(answer[first:start]) - len(answer[first:start].lstrip())
    return replace(
        explanation,
        scores=tuple(np.sum([scores[i] for i in tokens], axis=0).tolist()),
        value=sum(values[i] for i in tokens),
        answer=answer[first:last],
        answer_offsets=tuple(
            (max(offsets[i][0] - first, 0), offsets[i][1] - first) for i in tokens
        ),
        token_scores=tuple(scores[i] for i in tokens),
        token_log_probabilities=tuple(values[i] for i in tokens),
        token_gains=tuple(explanation.token_gains[i] for i in tokens),
        interactions=None,
        confidence=None,
        check=None,
        confirmed=None,
    )


def prompt_lines(explanation: "Explanation") -> list[list[Piece]]:
    """Return the question, any answer with its citations, and each shaded part of the context."""
    cited, question = citations(explanation), explanation.question
    order = dict.fromkeys(source for citation in cited for source in citation.sources)
    numbers = {source: f"[{number}]" for number, source in enumerate(order, start=1)}
    lines = [[_label("Question"), Piece(question)]] if question else []
    if explanation.answer is not None:
        lines.append(list(_answer_line(explanation, cited, numbers)))
    return lines + list(_context_lines(explanation, numbers))


def document_name(document: Document) -> str:
    """Return a document's title and id. One with neither is named by its first words."""
    if document.title and document.id:
        return f"{document.title} ({document.id})"
    start = " ".join(document.text[: 2 * _LONGEST_NAME].split())
    shortened = start if len(start) <= _LONGEST_NAME else f"{start[: _LONGEST_NAME - 1]}…"
    return document.title or document.id or shortened


def support_findings(explanation: "Explanation") -> Iterator[str]:
    """Yield a line for each verdict on the answer's claims other than support."""
    counts = Counter(citation.verdict for citation in citations(explanation))
    for verdict, state in ((CONFLICT, "in conflict"), (NO_SOURCE, "without a source")):
        if count := counts[verdict]:
            subject = "One claim is" if count == 1 else f"{count} claims are"
            yield f"{subject} {state}: {VERDICTS[verdict]}."


def _label(name: str) -> Piece:
    return Piece(f"{name}: ", marks=("label",))


def _answer_line(
    explanation: "Explanation", cited: list[Citation], numbers: dict[int, str]
) -> Iterator[Piece]:
    answer, linked = explanation.answer or "", set[int]()
    yield _label("Answer, generated" if explanation.is_generated else "Answer")
    yield Piece(answer[: (position := thought_end(answer))], marks=("faint",))
    for citation in cited:
        for start, end in citation.conflicts:
            yield Piece(answer[position:start])
            yield Piece(answer[start : (position := end)], marks=("conflict",))
        yield Piece(f"{answer[position : (position := citation.span[1])]} ")
        if not citation.is_supported:
            yield Piece(_NOTES[citation.verdict], marks=("verdict",))
        for source in citation.sources:
            own = "" if source in linked else f"c{source}"
            yield Piece(numbers[source], marks=("citation",), link=(own, f"s{source}"))
            linked.add(source)
    yield Piece(answer[position:]) if answer else Piece("(empty)", marks=("faint",))


def _context_lines(explanation: "Explanation", numbers: dict[int, str]) -> Iterator[list[Piece]]:
    """Yield a named line for each document or message that has features."""
    text, offsets = str(explanation.text), explanation.offsets or ()
    origins = explanation.origins or [Origin(None, None, None, *x) for x in offsets]
    shaded = scored_pieces(explanation.features, explanation.scores)
    checked = explanation.check.features if explanation.check else ()
    parts = groupby(range(len(offsets)), key=lambda i: offsets[i][0] - origins[i].start)
    n_documents = 0
    for start, run in parts if offsets else ():
        origin = origins[(own := list(run))[0]]
        if (document := origin.document) is not None:
            n_documents += 1
            name = document_name(document) if document.title or document.id else ""
            name, end = name or f"Document {n_documents}", start + len(document.text)
        elif origin.role is not None:
            name = origin.role.capitalize()
            name += "" if origin.message is None else f", message {origin.message + 1}"
            start, end = offsets[own[0]][0], offsets[own[-1]][1]
        else:
            name, end = "Context", offsets[own[-1]][1] if own[-1] + 1 < len(offsets) else len(text)
        line, position = [_label(name)], start
        for i in own:
            line.append(Piece(text[position : offsets[i][0]]))
            if i in numbers:
                line += [
                    Piece(numbers[i], marks=("citation",), link=(f"s{i}", f"c{i}")),
                    Piece(" "),
                ]
            line.append(shaded[i]._replace(marks=("checked",) * (i in checked)))
            position = offsets[i][1]
        yield [*line, Piece(text[position:end])]
