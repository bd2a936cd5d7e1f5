"""``summarize``: which features drive each class over many inputs, and which drive mistakes."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import isclose, nan, sqrt
from statistics import fmean, stdev
from typing import Any

import numpy as np
import regex
from scipy import stats

from captum_amortized.core.containers import chunks, is_frame
from captum_amortized.core.features import check_k
from captum_amortized.diagnostics.conversion import Explanations, read_explanations
from captum_amortized.diagnostics.summary import (
    CONFIDENCE,
    DocumentUse,
    Driver,
    Effect,
    Group,
    Summary,
)
from captum_amortized.display.answers import document_name
from captum_amortized.display.check import is_passage
from captum_amortized.display.citations import CONFLICT, SUPPORTED
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_count, warn
from captum_amortized.files.cells import LabelMatcher, Truth, as_label
from captum_amortized.text.encoding import Text

_ADVICE = "Name each class as the model does, or pass class indices as integers."
_UNSEEN = "<unnamed class {}>"
_ROWS_AT_ONCE = 1000
GIVEN = "given"
_CASED = r"[\p{Ll}\d]"

#: For each distinct text, a word's score in it and the text's index.
_Scores = Mapping[Text, tuple[float, int]]


def summarize(
    explanations: Explanations,
    labels: Any = None,
    *,
    k: int | float = 3,
    n_examples: int = 3,
    words: Iterable[str] | None = None,
) -> Summary:
    """Find the features that drive each class over many inputs, such as a model's spurious cues.

    Each input has one vote, which is divided among its top features in proportion to their scores.
    A feature with a negative score gets no share, except in regression. Words are counted without
    regard to case. Memory grows with the vocabulary and with the texts that hold any of ``words``,
    not with the number of inputs.

    Args:
        explanations: Any iterable of ``Explanation`` objects, such as the result of
            ``iter_explain``, or of their dicts; or the path of a JSON Lines file of such dicts.
            Each explanation counts towards the class in its ``label``.
        labels: The true class of each input: an index, the class's name in any case, or ``None``.
            For a multi-label model, a list of those or a row of 0 and 1. Wrong predictions are then
            summarized separately as well, by class and by pair of classes. A name that cannot be
            the model's raises an error.
        k: The count or share of top features among which an input's vote is divided.
        n_examples: How many example texts to keep for each feature. These are the texts in which it
            scored highest.
        words: Words or phrases, such as names or identity terms, whose signed ``effects`` on each
            class to estimate. With two classes, every explanation counts for both. With more, pass
            an explanation of every text for each class.

    Example:
        >>> from captum_amortized import Explanation, summarize
        >>> bad = {"score_kind": "additive", "target": 0, "label": "bad"}
        >>> explanations = [
        ...     Explanation(features=("A", "dull", "film"), scores=(0, 3, 1), **bad),
        ...     Explanation(features=("dull", "cast"), scores=(2, -1), **bad),
        ... ]
        >>> [(x.feature, x.share) for x in summarize(explanations).classes["bad"].drivers]
        [('dull', 0.875), ('film', 0.125)]
    """
    k, n_examples = check_k(k), check_count("n_examples", n_examples, 0)
    unmarked = ((x, None) for x in read_explanations(explanations))
    marked = unmarked if labels is None else with_mistakes(explanations, labels)
    return summary_of(marked, k, n_examples, () if words is None else words)


def summary_of(
    marked: Iterable[tuple[Explanation, Truth]],
    k: int | float = 3,
    n_examples: int = 3,
    words: Iterable[str] = (),
) -> Summary:
    """Summarize explanations, each paired with ``None`` unless its class was wrongly predicted.

    A mistake comes with its true class if the classes compete, and otherwise with an empty tuple.
    """
    classes: defaultdict[str, _Tally] = defaultdict(_Tally)
    mistakes: defaultdict[str, _Tally] = defaultdict(_Tally)
    pairs: defaultdict[tuple[str, str], _Tally] = defaultdict(_Tally)
    chosen, uses = WordEffects(words), Counter[tuple[str, str]]()
    for row, (explanation, truth) in enumerate(marked):
        scores = _top_scores(explanation, k)
        classes[explanation.label].add(explanation, scores, row, n_examples)
        if truth is not None:
            mistakes[explanation.label].add(explanation, scores, row, n_examples)
        for true_class in truth or ():
            pairs[true_class, explanation.label].add(explanation, scores, row, n_examples)
        chosen.add(explanation, row)
        uses.update(document_uses(explanation))
    if not classes:
        raise ValueError("There are no explanations to summarize. A stream can be read only once.")
    names = (name for name, use in uses if use == GIVEN)
    documents = {
        x: DocumentUse(*(uses[x, use] for use in (GIVEN, SUPPORTED, CONFLICT))) for x in names
    }
    return Summary(
        {label: classes[label].group() for label in sorted(classes)},
        {label: mistakes[label].group() for label in sorted(mistakes)},
        chosen.effects(n_examples),
        dict(sorted(documents.items(), key=lambda x: (-x[1].cited, -x[1].given))),
        {
            pair: pairs[pair].group(classes.get(pair[0]))
            for pair in sorted(pairs, key=lambda x: (-pairs[x].n_inputs, x))
        },
    )


def document_uses(explanation: Explanation) -> list[tuple[str, str]]:
    """Return each document's name with ``GIVEN``, and with each verdict that cites it."""
    if explanation.answer is None:
        return []
    uses = [(x.document, GIVEN) for x in explanation.origins or ()]
    uses += [(x.document, own.verdict) for own in explanation.citations() for x in own.origins]
    return list(dict.fromkeys((document_name(x), use) for x, use in dict.fromkeys(uses) if x))


@dataclass
class _Tally:
    """The running counts for one group of inputs."""

    n_inputs: int = 0
    is_contrast: bool = False
    present: Counter[str] = field(default_factory=Counter)
    on_top: Counter[str] = field(default_factory=Counter)
    totals: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    votes: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    best: dict[str, list[tuple[float, int, Any]]] = field(default_factory=dict)

    def add(
        self, explanation: Explanation, scores: dict[str, float], row: int, n_kept: int
    ) -> None:
        self.n_inputs += 1
        self.is_contrast |= explanation.against is not None
        self.present.update(feature_names(explanation))
        self.on_top.update(scores.keys())
        total = sum(scores.values())
        for feature, score in scores.items():
            self.votes[feature] += score / total
            self.totals[feature] += score
            candidates = [*self.best.get(feature, ()), (score, -row, explanation.text)]
            self.best[feature] = heapq.nlargest(n_kept, candidates)

    def group(self, rival: "_Tally | None" = None) -> Group:
        """Return the drivers. A feature loses its votes as far as it speaks for ``rival`` too."""
        drivers = (
            Driver(
                feature,
                vote * self._own_share(feature, rival) / self.n_inputs,
                self.on_top[feature],
                self.present[feature],
                tuple(-row for _, row, _ in self.best[feature]),
                tuple(text for _, _, text in self.best[feature] if text is not None),
            )
            for feature, vote in self.votes.items()
        )
        kept = (x for x in drivers if x.share > 0)
        return Group(self.n_inputs, tuple(sorted(kept, key=lambda x: (-x.share, x.feature))))

    def _own_share(self, feature: str, rival: "_Tally | None") -> float:
        if self.is_contrast or rival is None or not rival.on_top[feature]:
            return 1
        ours, theirs = (x.totals[feature] / x.present[feature] for x in (self, rival))
        return 1 - theirs / ours


def feature_names(explanation: Explanation) -> set[str]:
    """Return the names under which an input's features are counted."""
    return {_feature_name(explanation, x) for x in explanation.features}


def _feature_name(explanation: Explanation, feature: str) -> str:
    return feature if explanation.text is None else feature.strip().lower()


def _top_scores(explanation: Explanation, k: int | float) -> dict[str, float]:
    """Return the positive scores among the top ``k``, summed for each distinct feature."""
    if explanation.value is not None and not explanation.is_score:
        explanation = replace(explanation, scores=tuple(map(abs, explanation.scores)))
    scores: defaultdict[str, float] = defaultdict(float)
    for feature, score in explanation.top(k):
        if score > 0:
            scores[_feature_name(explanation, feature)] += score
    return scores


def with_mistakes(source: Explanations, labels: Any) -> Iterator[tuple[Explanation, Truth]]:
    """Yield each explanation, marked as ``summary_of`` takes it."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must hold one label for each explanation; got {labels!r:.60}.")
    cells, done = map(_plain, np.asarray(labels) if is_frame(labels) else labels), 0
    names: dict[int, str] = {}
    for part in chunks(read_explanations(source), _ROWS_AT_ONCE):
        outputs = part[0].probabilities or ()
        is_exclusive = len(outputs) < 2 or isclose(sum(outputs), 1, abs_tol=1e-5)
        # Dicts and files name only the explained classes.
        classes = part[0].classes or _names_in(part, names, max(len(outputs), 2))
        if len(own := list(islice(cells, len(part)))) < len(part):
            raise ValueError(
                f"labels has {done + len(own)} entries, and there are more explanations."
            )
        matcher = LabelMatcher(classes, is_exclusive=is_exclusive, advice=_ADVICE)
        if unknown := _unknown_names(classes, matcher.labels_in(own)):
            matcher = LabelMatcher([*classes, *unknown], is_exclusive=is_exclusive, advice=_ADVICE)
        placed = [(f"Row {i}", x) for i, x in enumerate(own, done)]
        for x, truth in zip(part, matcher.read(placed, takes_indices=True), strict=True):
            if not x.probabilities:
                raise ValueError(
                    f"Explanation {done} holds no predicted class to compare with its label. "
                    "Explain a classifier, with target=None."
                )
            is_chosen = (
                x.label == x.predicted_label if is_exclusive else x.probabilities[x.target] > 0.5
            )
            is_wrong = is_chosen and truth is not None and x.label not in truth
            yield x, (truth if is_exclusive else ()) if is_wrong else None
            done += 1
    if list(islice(cells, 1)):
        raise ValueError(f"labels has more entries than the {done} explanations.")


def _plain(label: Any) -> object:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple):
        return list(map(_plain, label))
    return int(label) if isinstance(label, bool) else label


def _names_in(explanations: list[Explanation], names: dict[int, str], count: int) -> list[str]:
    """Add the classes that the explanations name, and list all, with placeholders for others."""
    for x in explanations:
        outputs = x.probabilities or (0.0,)
        if x.predicted_label is not None:
            names.setdefault(
                int(outputs[0] > 0.5) if len(outputs) == 1 else outputs.index(max(outputs)),
                x.predicted_label,
            )
        if len(outputs) > 1 and x.probability is not None:  # A threshold may beat the likeliest.
            names[x.target] = x.label
    is_default = all(name == f"LABEL_{i}" for i, name in names.items())
    return [names.get(i, f"LABEL_{i}" if is_default else _UNSEEN.format(i)) for i in range(count)]


def _unknown_names(classes: Sequence[str], rows: Iterable[list[str] | None]) -> list[str]:
    """Return the labels that name a class which was never predicted, or which the model lacks.

    The model may lack some only if the labels use all of its names. Any others are misspelt.
    """
    given = {as_label(x) for row in rows for x in row or () if not x.lstrip("#").isdecimal()}
    known = {as_label(x) for i, x in enumerate(classes) if x != _UNSEEN.format(i)}
    unknown = given - known
    is_possible = known <= given or len(unknown) <= len(classes) - len(known)
    return sorted(unknown) if is_possible else []


class WordEffects:
    """Collects the scores of chosen words from a stream of explanations."""

    def __init__(self, words: Iterable[str]) -> None:
        self._scores: dict[str, defaultdict[str, dict[Text, dict[object, tuple[float, int]]]]] = {
            word: defaultdict(dict) for word in check_words(words)
        }
        self._classes: set[str] = set()
        self._is_binary, self._is_always_predicted = True, True

    def add(self, explanation: Explanation, row: int) -> None:
        """Record each chosen word's mean score over its occurrences in one text."""
        if not self._scores:
            return
        if explanation.text is None or explanation.score_kind != "additive":
            raise ValueError(
                "words needs explanations of texts with signed scores, as from FastAblation or "
                f"FastSHAP. Explanation {row} is not one."
            )
        outputs = explanation.probabilities or ()
        self._classes |= {explanation.label, explanation.predicted_label or explanation.label}
        self._is_binary &= len(outputs) == 1 or (
            len(outputs) == 2 and isclose(sum(outputs), 1, abs_tol=1e-5)
        )
        self._is_always_predicted &= explanation.label == explanation.predicted_label
        for word, score in word_scores(explanation, self._scores):
            own = self._scores[word][explanation.label].setdefault(explanation.text, {})
            own.setdefault(
                (explanation.focus, explanation.question, explanation.answer), (score, row)
            )

    def effects(self, n_examples: int) -> dict[str, dict[str, Effect]]:
        """Return each word's effect on each class. A word that never occurred has no classes."""
        if self._is_always_predicted and not self._is_binary:
            warn(
                "Each text was explained only for its predicted class, so a word's effect on a "
                "class leaves out the texts in which that class lost. Explain every text for each "
                "class, with target=."
            )
        effects = {}
        for word, own in self._scores.items():
            means = {label: {x: _mean(y.values()) for x, y in own[label].items()} for label in own}
            effects[word] = {
                label: _effect(x, n_examples) for label, x in self._by_class(means) if x
            }
        return effects

    def _by_class(self, scores: Mapping[str, _Scores]) -> Iterator[tuple[str, _Scores]]:
        """Yield each class's scores. Of two classes, one gains what the other loses."""
        for label in sorted(self._classes):
            mirrored = {}
            if self._is_binary and len(self._classes) == 2:
                [other] = self._classes - {label}
                mirrored = {text: (-x, row) for text, (x, row) in scores.get(other, {}).items()}
            yield label, {**mirrored, **scores.get(label, {})}


def check_words(words: Iterable[str]) -> list[str]:
    """Return the words as a list, or raise if they are not strings with something in them."""
    if isinstance(words, str) or not isinstance(words, Iterable):
        raise TypeError(f"words must be a list of words or phrases; got {words!r:.60}.")
    listed = list(words)
    for word in listed:
        if not isinstance(word, str) or not word.strip():
            raise ValueError(f"words must hold words or phrases; got {word!r:.60}.")
    return listed


def word_scores(explanation: Explanation, words: Iterable[str]) -> Iterator[tuple[str, float]]:
    """Yield each of ``words`` that the text holds, with its mean score over its occurrences.

    An occurrence is one whole feature or several in a row, and its score is the sum of theirs. If
    the features are sentences or documents, it has the score of the one that holds it.
    """
    line, starts, ends = _as_line(explanation)
    for word in words:
        if (wanted := _normalized(word)) not in line:
            continue
        scores = [
            sum(explanation.scores[first : ends[end] + 1])
            for start, first in starts.items()
            if line.startswith(wanted, start) and (end := start + len(wanted)) in ends
            if not _is_within_word(line, start) and not _is_within_word(line, end)
        ]
        if not scores and explanation.granularity not in ("word", "token"):
            within = regex.compile(
                rf"(?<!{_CASED}(?={_CASED})){regex.escape(wanted)}(?!(?<={_CASED}){_CASED})"
            )
            scored = zip(explanation.features, explanation.scores, strict=True)
            scores = [y for x, y in scored if is_passage(x) and within.search(_normalized(x))]
        if scores:
            yield word, fmean(scores)


def _as_line(explanation: Explanation) -> tuple[str, dict[int, int], dict[int, int]]:
    """Join the features. Also return which one starts, and which one ends, at each position."""
    line, starts, ends = "", {}, {}
    offsets, segments = explanation.offsets, explanation.segments
    for i, feature in enumerate(explanation.features):
        if i and segments and segments[i - 1] != segments[i]:
            line += "\n"
        elif i and not (offsets and offsets[i - 1][1] == offsets[i][0] and feature[:1].strip()):
            line += " "
        starts[len(line)] = i
        line += _normalized(feature)
        ends[len(line)] = i
    return line, starts, ends


def _is_within_word(line: str, position: int) -> bool:
    """Whether two tokens of one word meet here. Letters without case, as in Chinese, never do."""
    return 0 < position < len(line) and line[position - 1].islower() and line[position].islower()


def _normalized(text: str) -> str:
    return " ".join(text.casefold().replace("\u2019", "'").split())


def _mean(scores: Collection[tuple[float, int]]) -> tuple[float, int]:
    """Return the mean over a text's entities or answers, and the row of the strongest."""
    return fmean(x for x, _ in scores), max(scores, key=lambda x: abs(x[0]))[1]


def _effect(scores: _Scores, n_examples: int) -> Effect:
    values = [score for score, _ in scores.values()]
    mean, count, margin = fmean(values), len(values), nan
    if count > 1:
        margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * stdev(values) / sqrt(count)
    texts = sorted(scores, key=lambda text: scores[text][0], reverse=mean > 0)[:n_examples]
    rows = tuple(scores[text][1] for text in texts)
    return Effect(mean, mean - margin, mean + margin, count, rows, tuple(texts))
