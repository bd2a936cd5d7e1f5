"""The claims of an answer, each with its sources and the model's verdict on it.

A token's *gain* is its log-probability with the context, minus that without any.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from captum_amortized.files.prompts import THOUGHT, Origin
from captum_amortized.text.spans import Span, sentence_spans, thought_end, word_spans

if TYPE_CHECKING:
    from captum_amortized.display.explanation import Explanation

SUPPORTED, CONFLICT, NO_SOURCE = "supported", "conflict", "no source"
#: What each verdict measures.
VERDICTS = {
    SUPPORTED: "the context states it, or makes it at least twice as likely",
    CONFLICT: "the context makes some of its words unlikely, or lacks its number, name or negation",
    NO_SOURCE: "it is at least half as likely with no context",
}
#: The context supports a claim if it makes it at least twice as likely.
SMALLEST_GAIN = math.log(2)

# A word is in conflict below the first gain. A number or a name that the claim's sources lack needs
# only the second. One that the whole context lacks, or a negation of sources that have none, needs
# the third. They were chosen on XQuAD's training and validation articles.
_CONFLICT, _CONFLICT_OF_FACT, _CONFLICT_OF_NEW_FACT = -6.0, -1.0, 3.0
# A feature is cited if it has this share of the top feature's score.
_SMALLEST_SHARE, _MOST_SOURCES = 0.25, 3
# A shorter claim has no other words to find a source by.
_FEWEST_WORDS = 3

# Code, tool calls, tags, headings, a table's header, the marks before a list's items, and bold.
_MARKUP = re.compile(
    r"```.*?(?:```|\Z)|<tool_call>.*?</tool_call>|\A\s*\{\".*\}\s*\Z|</?[\w:|]+>|^ *#{1,6} [^\n]*"
    r"|^ *\*\*[^*\n.]*\*\*:? *(?=\n)|^[^\n]*\n[ |:]*-{3}[-|: ]*\|[-|: ]*$"
    r"|^[ \t>]*(?:[-*+\u2022]|\(?[a-z]\)|[a-z]\.)[ \t]+(?=\S)|\*\*",
    re.MULTILINE | re.DOTALL,
)
_ITEM = re.compile(r"^[ \t>*]*(?:Step |\()?(\d{1,3})(?:[.):]\**[ \t]+|\uff0e)(?=\S)", re.MULTILINE)
_PHRASES = (
    r"sure|certainly|of course|absolutely|okay|hello|hi|hey|there|thing|good luck|no problem",
    r"(?:that's a |what a )?(?:great|good) question|(?:you're (?:very )?)?welcome",
    r"(?:thanks|thank you)(?: so much)?(?: for (?:asking|reaching out|contacting us|your \w+))?",
    r"(?:i(?:'m| am|'d be) )?(?:happy|glad) to help|i can help|(?:you )?with that",
    r"(?:i(?:'m| am) )?sorry|i apologi[sz]e|for (?:the|any) (?:confusion|inconvenience|delay)",
    r"(?:i )?hope (?:this|that|it) (?:helps|answers your question)|have a (?:nice|great|good) \w+",
    r"(?:if you (?:have|need) [^\d,]*, )?(?:please |just )?"
    r"(?:let me know|(?:feel free|do(?:n't| not) hesitate) to (?:ask|reach out|let me know))\D*",
)
_COURTESY = re.compile(rf"\W*+(?:(?:{'|'.join(_PHRASES)})\b\W*+)+", re.IGNORECASE)
_DIGITS = re.compile(r"\d+(?:[.,]\d+)+")
_NEGATION = re.compile(r"(?i:not?|never|none|nor|neither|cannot|without|\w+n['\u2019]t)")
_NUMBER = re.compile(
    r".*\d.*|(?i:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion)"
)


@dataclass(frozen=True)
class Citation:
    """One claim of an answer, and the parts of the context that led to it or speak against it.

    Attributes:
        text: The claim, which is a sentence.
        span: Its ``(start, end)`` characters in the answer.
        sources: The indices of up to three features, strongest first.
        gain: Its log-probability with the context minus that without any, both from the model.
        is_supported: Whether the verdict is ``"supported"``.
        verdict: ``"supported"``, ``"conflict"`` or ``"no source"``.
        conflicts: The spans of the answer that the context speaks against.
        origins: Where each source stands, with its document or message.
        is_confirmed: With ``verify=True``, whether real queries confirmed its sources.
    """

    text: str
    span: Span
    sources: tuple[int, ...]
    gain: float
    is_supported: bool
    verdict: str
    conflicts: tuple[Span, ...] = ()
    origins: tuple[Origin, ...] = ()
    is_confirmed: bool | None = None


class Claim(NamedTuple):
    """A citation before any check, and the weight of each of the answer's tokens in it."""

    span: Span
    verdict: str
    sources: list[int]
    conflicts: tuple[Span, ...]
    gain: float
    weights: np.ndarray
    copied_from: int | None


def citations(explanation: "Explanation") -> list[Citation]:
    """Return a citation for each claim. After a check, only confirmed sources are cited."""
    found, confirmed, origins = [], explanation.confirmed, explanation.origins
    for number, claim in enumerate(claims(explanation)):
        sources, verdict, is_confirmed = claim.sources, claim.verdict, None
        if confirmed is not None:
            sources = [x for x in sources if x in confirmed[number] or x == claim.copied_from]
            is_confirmed = bool(confirmed[number])
            verdict = NO_SOURCE if verdict == SUPPORTED and not sources else verdict
        found.append(
            Citation(
                (explanation.answer or "")[slice(*claim.span)],
                claim.span,
                tuple(sources),
                claim.gain,
                verdict == SUPPORTED,
                verdict,
                claim.conflicts,
                tuple(origins[x] for x in sources) if origins else (),
                is_confirmed,
            )
        )
    return found


def claims(explanation: "Explanation") -> Iterator[Claim]:
    """Judge each sentence that claims something. Without token scores, all cite the same."""
    answer, offsets = explanation.answer, explanation.answer_offsets
    if not answer or offsets is None or explanation.token_gains is None:
        return
    gains, edges = np.array(explanation.token_gains), np.array(offsets).reshape(-1, 2)
    scores = None if explanation.token_scores is None else np.array(explanation.token_scores)
    context = _Wording(explanation)
    # After a thought, the model copies from that. It read the context where it first wrote a word.
    thought = answer[: thought_end(answer)]
    first_written = {thought[a:b].casefold(): (a, b) for a, b in reversed(_word_spans(thought))}

    def tokens(span: Span) -> np.ndarray:
        return tokens_in(edges, first_written.get(answer[slice(*span)].casefold(), span))

    def cited(weights: np.ndarray) -> list[int]:
        own = np.array(explanation.scores) if scores is None else weights @ scores
        ranked = np.argsort(-own, kind="stable")[:_MOST_SOURCES].tolist()
        return [i for i in ranked if own[i] > max(_SMALLEST_SHARE * own.max(), 0)]

    for span in claim_spans(answer, context.sentences):
        spans = ((a + span[0], b + span[0]) for a, b in _word_spans(answer[slice(*span)]))
        words = {x: tokens(x) for x in spans}
        whole = np.any([tokens_in(edges, span), *words.values()], axis=0)
        if not whole.any():
            continue
        gain, sources = float(gains[whole].sum()), cited(whole * 1.0)
        if (copied := context.sentences.get(_plain(answer[slice(*span)]))) is not None:
            sources = list(dict.fromkeys([copied, *sources * (gain >= SMALLEST_GAIN)]))
            yield Claim(span, SUPPORTED, sources[:_MOST_SOURCES], (), gain, whole * 1.0, copied)
            continue
        near, is_short = context.words_of(sources), len(words) < _FEWEST_WORDS
        conflicts = tuple(
            x
            for x, own in words.items()
            if gains[own].min(initial=np.inf)
            < context.bar(answer[slice(*x)], x[0] == span[0], near)
        )
        marked = np.any([whole & False, *map(words.__getitem__, conflicts)], axis=0)
        weights, rest = whole - 2.0 * (marked & (gains < 0)), gains[whole & ~marked].sum()
        if conflicts and (rest >= SMALLEST_GAIN or (is_short and gain < _CONFLICT_OF_FACT)):
            yield Claim(span, CONFLICT, cited(weights), conflicts, gain, weights, None)
        elif gain >= SMALLEST_GAIN and (is_short or not conflicts):
            yield Claim(span, SUPPORTED, sources, (), gain, weights, None)
        else:
            yield Claim(span, NO_SOURCE, [], (), gain, weights, None)


def claim_spans(answer: str, quoted: Container[str] = ()) -> Iterator[Span]:
    """Yield the sentences after any thought that are no markup, courtesy, question or lead-in.

    A question that is ``quoted`` from the context has a source, and counts.
    """
    start = thought_end(answer)
    plain = " " * start + _MARKUP.sub(lambda x: re.sub(r"[^\n]", " ", x[0]), answer[start:])
    numbers = [int(x) for x in _ITEM.findall(plain)]
    if len(numbers) > 1 or numbers == [1]:  # Another lone number is an answer.
        plain = _ITEM.sub(lambda x: " " * len(x[0]), plain)
    for first, end in sentence_spans(plain):
        sentence = plain[first:end].replace("\u2019", "'")
        ending = sentence.rstrip("*_ ")[-1:]
        is_lead_in = ending in ":\uff1a" and not re.search(r"\d", sentence)
        is_open = is_lead_in or (ending in "?\uff1f\u061f" and _plain(sentence) not in quoted)
        if _words(sentence) and not (is_open or _COURTESY.fullmatch(sentence)):
            yield first, end


def tokens_in(offsets: np.ndarray | Sequence[Span], span: Span) -> np.ndarray:
    """Return which tokens overlap a span. One with no characters belongs to the next one."""
    starts, ends = np.asarray(offsets).reshape(-1, 2).T
    found: np.ndarray = (starts < span[1]) & (span[0] < np.maximum(ends, starts + 1))
    return found


class _Wording:
    """What a context says. A thought among its features says nothing of its own accord.

    Attributes:
        sentences: The first feature of each of its sentences, by that sentence's plain form.
    """

    def __init__(self, explanation: "Explanation") -> None:
        text, offsets = str(explanation.text or ""), explanation.offsets or ()
        origins = zip(explanation.origins or (), offsets, strict=False)
        end = min((x[0] for origin, x in origins if origin.role == THOUGHT), default=len(text))
        ends = [last for _, last in offsets]
        self.sentences = {
            _plain(text[a:b]): i
            for a, b in reversed(sentence_spans(text[:end]))
            if (i := bisect_right(ends, a)) < len(ends)
        }
        self._features = [x for x, y in zip(explanation.features, ends, strict=False) if y <= end]
        self._known = {*_words(text[:end]), *_words(explanation.question or "")}
        self._thought = set(_words(text[end:]))

    def words_of(self, features: list[int]) -> set[str]:
        return {x for i in features if i < len(self._features) for x in _words(self._features[i])}

    def bar(self, word: str, is_first: bool, cited: set[str]) -> float:
        """Return the gain below which a word is in conflict, given the words of its sources."""
        if _NEGATION.fullmatch(word):
            return _CONFLICT if any(map(_NEGATION.fullmatch, cited)) else _CONFLICT_OF_NEW_FACT
        is_name, [own] = word[0].isupper() and len(word) > 1 and not is_first, _words(word)[:1]
        if own in cited or not (is_name or _NUMBER.fullmatch(word)):
            return _CONFLICT
        if own in self._known:
            return _CONFLICT_OF_FACT
        return math.inf if own in self._thought else _CONFLICT_OF_NEW_FACT


def _plain(sentence: str) -> str:
    return " ".join(sentence.casefold().split()).strip("*_.!\u3002")


def _word_spans(text: str) -> list[Span]:
    """Return the spans of words, without punctuation. A number such as 10,000 is one word."""
    joined = _DIGITS.sub(lambda x: "0" * len(x[0]), text)
    return [(a, b) for a, b in word_spans(joined) if any(map(str.isalnum, text[a:b]))]


def _words(text: str) -> list[str]:
    return [re.sub("['\u2019]s$|,", "", text[a:b].casefold()) for a, b in _word_spans(text)]
