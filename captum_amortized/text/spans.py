"""Finding a text's features as character spans, and the tokens that make up each one."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from operator import index

import regex
import sentencex

Span = tuple[int, int]
Splitter = Callable[[str], Iterable[Span]]

#: The version of the rules that turn inputs into tokens and features. A saved explainer keeps its
#: own. Rule 2 keeps links, addresses, hashtags and mentions whole, and never makes a feature of a
#: typed separator token. Rule 3 takes sentences from ``sentencex``, and follows a retrieval model's
#: roles, a tagger's stride, and how a language model begins an answer and ends a label.
WORD_RULE = 3

# Each character of a script without spaces is a span, so its features end up being tokens.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]"
_CONTRACTIONS = rf"(?:\s*['\u2019]\s*(?i:s|t|d|m|re|ve|ll)(?!{_LETTER}))*"
# Spaces around punctuation never decide these boundaries, because WordPiece drops them and words
# must be the same when they are rebuilt from token ids. Invisible characters are ignored too.
_PLAIN_WORD = (
    rf"{_LETTER}+(?:[\u00ad\u200b-\u200d\u2060\ufeff]+{_LETTER}+)*{_CONTRACTIONS}"
    r"|([-.!?*])(?:\s*\1)+"
    r"|(?=\S)\X"
)
_NAME = rf"(?:{_LETTER}|_)"
_IN_URL = rf"(?:{_LETTER}|[-_/=&%#~+@$])"
_DOMAIN = r"(?:[a-z\d-]{1,63}\.){1,4}(?:(?:com|org|net|edu|gov|io)\b|[a-z]{2,12}(?=/\w))"
# Repeats before the deciding character are bounded, so that matching takes linear time.
_LINK = "|".join(
    (
        rf"(?:{_NAME}[-.+]?){{1,64}}+@{_NAME}+(?:[-.]{_NAME}+)+",  # An e-mail address.
        # A URL leaves closing punctuation to the sentence, unless it opened the bracket itself.
        rf"(?i:[a-z][a-z\d+]{{1,15}}://|www\.(?=\w)|mailto:(?=\w)|{_DOMAIN})"
        rf"(?:[.,:;!?*'|]{{0,3}}{_IN_URL}|\((?:{_IN_URL}|[.,:'])*+\))*+",
        rf"(?<!{_NAME})(?:#\w+|@{_NAME}+(?:[-.@]{_NAME}+)*|\$[A-Za-z]+|[ru]/\w{{2,}})",
    )
)
# The same links in text decoded from WordPiece, where punctuation may have gained spaces.
_SPACED_LINK = "|".join(
    (
        r"\w+(?: ?[-.+_] ?\w+){0,4} ?@ ?\w+(?: ?[-.] ?\w+)+",
        r"(?i:[a-z]\w+ ?: ?/ ?/ ?|www ?\. ?|(?=\w+ ?\. ?(?:com|org|net|edu|gov|io)\b))"
        r"\w+(?:(?: ?[-_/=&%~+.?:])+ ?\w+)*(?: ?/)?",
        r"(?:[#@] ?|\$ ?(?=[A-Za-z])|[ru] ?/ ?)\w+(?: ?_ ?\w+)*",
    )
)
_WORDS = {
    name: regex.compile(
        rf"(?:{link}){_CONTRACTIONS}|{_PLAIN_WORD}" if link else _PLAIN_WORD, regex.V1
    )
    for name, link in (("split", ""), ("whole", _LINK), ("spaced", _SPACED_LINK))
}
# A line break ends a sentence, unless it wraps a long line in the middle of one. So does a mark
# that stands alone, as in tokenized text.
_LINE_END = regex.compile(r"\n(?!\p{Ll})|(?<![^\n]{40})\n|(?<=\w [.!?]) (?=\w)")
# The ends of sentences under rules 1 and 2.
_SENTENCE_END = regex.compile(
    r"(?<!\b(?:(?i:mrs?|ms|dr|prof|st|jr|sr|vs|e\.g|i\.e)|\p{Lu}))[.!?\u2026]+[\"'\p{Pe}\p{Pf}]*(?=\s)"
    r"|[\u3002\uff01\uff1f]+[\p{Pe}\p{Pf}]*"
    r"|\n"
)

#: The tags around a reasoning model's thought. A chat template may have written the first.
START_OF_THOUGHT = re.compile(r"<[\w:]*think\w*>|\[THINK\]")
END_OF_THOUGHT = re.compile(r"</[\w:]*think\w*>|\[/THINK\]")

# Tokens near a cut may differ from those of the whole text. A word has at most about 100.
_SPARE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 8
_TOKENS_AHEAD = 16


def word_spans(text: str, links: str = "whole") -> list[Span]:
    """Return the spans of words, with their English contractions, and of punctuation marks.

    Args:
        text: The text.
        links: How to treat URLs, e-mail addresses, hashtags and mentions. ``"whole"`` makes each
            one word, ``"split"`` breaks them at punctuation, and ``"spaced"`` guesses where they
            are in a text whose spaces around punctuation mean nothing.
    """
    return [match.span() for match in _WORDS[links].finditer(text)]


def sentence_spans(text: str, rule: int = WORD_RULE) -> list[Span]:
    """Return the spans of sentences. Line breaks end them, and abbreviations do not."""
    pattern = _LINE_END if rule >= 3 else _SENTENCE_END
    cuts = {0, *(match.end() for match in pattern.finditer(text)), len(text)}
    if rule >= 3:  # Its English rules know the full stops of other scripts too.
        cuts |= {x["end_index"] for x in sentencex.get_sentence_boundaries("en", text)}
    return _trim_all(text, pairwise(sorted(cuts)))


def thought_end(answer: str) -> int:
    """Return where an answer's own words start, after any thought. That may not have ended."""
    if (end := END_OF_THOUGHT.search(answer)) is not None:
        return len(answer) - len(answer[end.end() :].lstrip())
    return len(answer) if START_OF_THOUGHT.match(answer.lstrip()) else 0


def find_spans(
    text: str, tokens: Sequence[Span], granularity: str | Splitter, rule: int, links: str = ""
) -> list[Span]:
    """Return the ordered, disjoint spans that ``granularity`` finds in ``text``."""
    if granularity == "word":
        return word_spans(text, links or ("split" if rule == 1 else "whole"))
    if granularity == "sentence":
        return sentence_spans(text, rule)
    if isinstance(granularity, str):
        cuts = sorted({edge for token in tokens for edge in token})
        return _trim_all(text, pairwise(cuts))
    return _checked_spans(text, granularity)


def group_tokens(
    text: str, tokens: Sequence[Span], spans: Sequence[Span]
) -> tuple[list[int], list[Span]]:
    """Return each token's feature index (-1 for none), and each feature's span.

    Spans that share a token become one feature, and a span without tokens becomes none.
    A token of white space alone joins the next token, or the previous one at the end of the text.
    """
    starts, ends = [span[0] for span in spans], [span[1] for span in spans]
    groups: list[int] = []
    features: list[Span] = []
    reached = -1
    for position, token in enumerate(tokens):
        start, end = token
        if text[start : start + 1].isspace() or text[end - 1 : end].isspace():
            start, end = _trim(text, token)
        elif len(groups) == position and reached + 1 < len(spans) and token == spans[reached + 1]:
            reached += 1  # Most tokens are exactly the next word, and need no search.
            groups.append(len(features))
            features.append(token)
            continue
        if start >= end:
            continue
        first, last = bisect_right(ends, start), bisect_left(starts, end) - 1
        if first <= last:
            end = min(end, ends[last])
            if first > reached:
                features.append((max(start, starts[first]), end))
            else:
                features[-1] = (features[-1][0], max(features[-1][1], end))
            reached = max(reached, last)
        groups += [len(features) - 1 if first <= last else -1] * (position + 1 - len(groups))
    return groups + (groups[-1:] or [-1]) * (len(tokens) - len(groups)), features


def _trim(text: str, span: Span) -> Span:
    piece = text[span[0] : span[1]]
    return span[1] - len(piece.lstrip()), span[0] + len(piece.rstrip())


def _trim_all(text: str, spans: Iterable[Span]) -> list[Span]:
    return [(start, end) for start, end in (_trim(text, span) for span in spans) if start < end]


def _checked_spans(text: str, splitter: Splitter) -> list[Span]:
    found = list(splitter(text))
    problem = (
        "The granularity function must return (start, end) character spans that lie inside the "
        f"text and do not overlap; for {text[:40]!r} it returned {found[:6]}."
    )
    try:
        spans = sorted((index(start), index(end)) for start, end in found)
    except (TypeError, ValueError):
        raise ValueError(problem) from None
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    if edges != sorted(edges):
        raise ValueError(problem)
    return [(start, end) for start, end in spans if start < end]


def needed_spans(
    parts: Sequence[str], tokenize: Callable[[str], list[Span]], limit: int, *, keep_end: bool
) -> list[Span]:
    """Return the span of each part of a text that truncates to the same ``limit`` tokens."""
    count = limit + _SPARE_TOKENS
    if max(map(len, parts)) <= _CHARACTERS_PER_TOKEN * count:
        return [(0, len(part)) for part in parts]
    found = [_end_tokens(part, tokenize, count + _TOKENS_AHEAD, keep_end) for part in parts]
    # Truncating a pair gives an odd token to the longer text, which must therefore stay longer.
    longer = int(found[-1][1] >= found[0][1]) * (len(parts) - 1)
    spans = []
    for segment, (part, (tokens, _)) in enumerate(zip(parts, found, strict=True)):
        n_kept = count + _TOKENS_AHEAD * (segment == longer)
        if len(tokens) <= n_kept:
            spans.append((0, len(part)))
        else:
            spans.append((tokens[-n_kept][0], len(part)) if keep_end else (0, tokens[n_kept][0]))
    return spans


def _end_tokens(
    text: str, tokenize: Callable[[str], list[Span]], count: int, keep_end: bool
) -> tuple[list[Span], float]:
    """Return over ``count`` tokens from one end, or all; and an estimate of the text's total."""
    size = _CHARACTERS_PER_TOKEN * count
    while True:
        start = max(len(text) - size, 0) if keep_end else 0
        tokens = tokenize(text[start : start + size])
        if len(tokens) > count or size >= len(text):
            return [(a + start, b + start) for a, b in tokens], len(tokens) * max(
                len(text) / size, 1
            )
        size *= 4
